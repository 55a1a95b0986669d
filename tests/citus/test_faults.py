"""Races, restarts and moving shards under live writers."""

import os
import shlex
import subprocess
import time

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.db.connection import Connection
from tests.faults import rounds
from tests.faults.test_interleavings import *  # noqa: F403
from tests.faults.test_races import (  # noqa: F401
    race,
    test_a_fork_that_races_with_pruning_is_right_or_refused,
    test_a_run_that_races_with_deletion_is_right_or_refused,
    test_pruning_and_copying_never_disturb_a_writer,
)
from tests.faults.test_restarts import run_through
from tests.support import run_sql
from tests.support.citus import RESTART_VARIABLE
from tests.support.processes import wait_until
from tests.support.savers import put, values_at
from tests.support.workload import ENTRIES_PER_TURN, JournalingSaver, assert_whole, build, stored_length, take_turn

END_OPEN_TRANSACTIONS = """
SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
WHERE datname = current_database() AND state = 'idle in transaction'"""


def wait_for_writes(journal):
    size = journal.stat().st_size if journal.exists() else 0
    wait_until(lambda: journal.exists() and journal.stat().st_size > size + 2000)


def test_prunes_through_other_nodes_never_disturb_a_writer(cluster, database, layout, state, rng, tally):
    turns = rounds(5, 30)
    near, far = (cluster.through(worker, database) for worker in rng.sample(cluster.workers, 2))

    def write():
        for turn in range(1, turns + 1):
            assert take_turn(graph, "t", durability=rng.choice(["async", "sync"])) == turn * ENTRIES_PER_TURN

    def pruner(janitor):
        return lambda: janitor.prune(["t"]) or "prunes through another node than the writer's"

    with SQLSaver(near, layout=layout) as saver, SQLSaver(far) as one, SQLSaver(database) as another:
        graph = build(saver, state)
        tally.update(race(write, pruner(one), pruner(another)))
        assert stored_length(graph, "t") == turns * ENTRIES_PER_TURN
        assert_whole(graph)


def test_runs_survive_restarts_and_crashes_of_workers(cluster, database, layout, state, journal, rng, tally):
    if not (command := os.environ.get(RESTART_VARIABLE)):
        pytest.skip(f"set {RESTART_VARIABLE} to a command that restarts the worker at {{host}}, {{port}} in {{mode}}")

    def restart():
        for number in range(rounds(4, 12)):
            wait_for_writes(journal)
            time.sleep(rng.uniform(0, 0.2))
            (host, port), mode = cluster.workers[number // 2 % len(cluster.workers)], ["immediate", "fast"][number % 2]
            subprocess.run(shlex.split(command.format(host=host, port=port, mode=mode)), check=True)
            tally["restarts and crashes of a worker"] += 1

    with JournalingSaver(database, journal, layout=layout) as saver:
        run_through(restart, saver, state, tally)


def test_runs_lose_nothing_while_their_shards_move(cluster, database, layout, state, journal, tally):
    def move():
        for number in range(rounds(2, 6)):
            wait_for_writes(journal)
            # The latest write's shard is in use.
            busy = next(saver.list(None, limit=1)).config["configurable"]["thread_id"]
            cluster.move(database, busy, ["force_logical", "block_writes"][number % 2])
            tally["shard moves"] += 1

    entrance = cluster.through(cluster.workers[0], database) if layout == "compact" else database
    with JournalingSaver(entrance, journal, layout=layout) as saver:
        run_through(move, saver, state, tally)


def test_a_write_whose_worker_dies_just_before_the_commit_is_repeated(cluster, database, monkeypatch):
    """Citus commits on one worker without preparing, and reports that failure with no code of its own."""
    owner = cluster.through(cluster.node_of(database, "t")[1], database)
    end, ended = Connection.end, []

    def end_too_late(conn, *, commit):
        if commit and not ended:
            ended.extend(run_sql(owner, END_OPEN_TRANSACTIONS))
        end(conn, commit=commit)

    with SQLSaver(database) as saver:
        saver.setup()
        monkeypatch.setattr(Connection, "end", end_too_late)
        put(saver, {"log": ["kept"]})
        assert ended == [(True,)]
        assert values_at(saver) == {"log": ["kept"]}
