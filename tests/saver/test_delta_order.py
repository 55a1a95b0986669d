"""A DeltaChannel is rebuilt in the order in which the live run applied its writes."""

import subprocess

from tests.support import ROOT
from tests.support.delta_sequences import first_difference
from tests.support.venvs import make_venv

ON_ANY_RELEASE = ["run", "update", "fork", "prune", "pause", "pause edit"]
# For these, LangGraph 1.2.0 gives a saver writes that are repeated, missing or without their task's path.
ON_TODAYS = ["exit", "fork update", "fork exit", "pause exit", "pause late", "pause edit exit"]


def test_random_sequences_read_as_they_ran(saver):
    assert [first_difference(saver, seed, ON_ANY_RELEASE + ON_TODAYS) for seed in range(3)] == [None] * 3


COMPARING = f"""
import runpy, sys
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph_compat import SQLSaver

first_difference = runpy.run_path("{ROOT.as_posix()}/tests/support/delta_sequences.py")["first_difference"]
with PostgresSaver.from_conn_string(sys.argv[1]) as official:
    official.setup()
    print(any(first_difference(official, seed, ["run"]) for seed in range(10, 13)))
for seed, database in enumerate(sys.argv[1:] * 2):
    with SQLSaver(database, layout="compact" if seed < 2 else "python") as saver:
        print(first_difference(saver, seed, {ON_ANY_RELEASE}))
"""


def test_on_langgraph_1_2_0_whose_official_saver_orders_by_random_task_ids(tmp_path, postgres_url, sqlite_path):
    python = make_venv(
        tmp_path / "venv", f"{ROOT}[postgres]", "langgraph==1.2.0", "langgraph-checkpoint-postgres==3.1.0"
    )
    result = subprocess.run([python, "-c", COMPARING, postgres_url, sqlite_path], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["True", *["None"] * 4], result.stderr
