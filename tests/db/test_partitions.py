"""Tables hash-partitioned by thread_id, as a sharded Postgres has them."""

import re
from datetime import timedelta

import pytest

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.backends import registry
from langgraph_compat.backends.postgres.admin import PostgresAdmin
from langgraph_compat.backends.postgres.citus import CitusBackend
from tests.support import connect, run_sql
from tests.support.exercise import exercise
from tests.support.routing import plans, plans_for_one_thread
from tests.support.workload import (
    ENTRIES_PER_TURN,
    EVERY_LAYOUT,
    WithDelta,
    WithTranscript,
    assert_whole,
    build,
    stored_length,
    take_turn,
)

PARTITIONS = 4
THREAD_TABLES = """
SELECT table_name FROM information_schema.columns WHERE table_schema = 'public' AND column_name = 'thread_id'"""
TOUCHED = """
SELECT DISTINCT right(relname, 1) FROM pg_stat_xact_user_tables
WHERE schemaname = 'parts' AND seq_scan + idx_scan + n_tup_ins > 0"""

pytestmark = pytest.mark.parametrize("layout", EVERY_LAYOUT)


@pytest.fixture
def partitioned(postgres_url):
    """Postgres refuses this if a table has a unique key without thread_id."""
    with SQLSaver(postgres_url) as saver:
        saver.setup()
    with connect(postgres_url) as connection:
        connection.execute("CREATE SCHEMA parts")
        for (name,) in connection.execute(THREAD_TABLES).fetchall():
            connection.execute(
                f"ALTER TABLE {name} RENAME TO whole;"
                f"CREATE TABLE {name} (LIKE whole INCLUDING ALL) PARTITION BY HASH (thread_id); DROP TABLE whole"
            )
            for part in range(PARTITIONS):
                connection.execute(
                    f"CREATE TABLE parts.{name}_{part} PARTITION OF {name} "
                    f"FOR VALUES WITH (MODULUS {PARTITIONS}, REMAINDER {part})"
                )
    return postgres_url


def graph_for(saver, layout):
    return build(saver, WithDelta if layout == "js" else WithTranscript)


@pytest.fixture(params=["plain", "as on Citus"])
def statements(request, monkeypatch):
    """The statements for Citus are valid on any Postgres, so they are tested without a cluster too."""
    if request.param != "plain":
        monkeypatch.setattr(registry, "at", lambda *_: CitusBackend)
        monkeypatch.setattr(CitusBackend, "admin", PostgresAdmin)
        monkeypatch.delattr(CitusBackend, "end_snapshot")  # like its admin, it reads Citus's catalog


def test_every_operation_works(partitioned, layout):
    names = [f"t{number}" for number in range(5)]
    with SQLSaver(partitioned, layout=layout) as saver:
        exercise(saver, partitioned)
        graph = graph_for(saver, layout)
        for name in names:
            with saver.lock_thread(name):
                take_turn(graph, name)
        assert run_sql(partitioned, "SELECT count(DISTINCT tableoid) > 1 FROM checkpoints") == [(True,)]
        assert [info.thread_id for info in saver.list_threads(after="t0", limit=3)] == names[1:4]
        assert len(list(saver.list(None, filter={"source": "input"}))) == len(names)
        for _ in range(2):
            take_turn(graph, "t0")
        graph.invoke({"turn": 1}, {**thread("t0"), "metadata": {"run_id": "undone"}})
        saver.delete_for_runs(["undone"])
        saver.copy_thread("t0", "copy")
        saver.prune(["copy"])
        assert saver.apply_retention(keep_last=1, dry_run=True) == (removed := saver.apply_retention(keep_last=1))
        assert removed.checkpoints > 0
        assert [stored_length(graph, name) for name in ("t0", "copy")] == [3 * ENTRIES_PER_TURN] * 2
        assert saver.stats().threads == len(names) + 1
        assert assert_whole(graph) and saver.verify() == []
        assert saver.apply_retention(idle_for=timedelta()).threads == len(names) + 1
        assert saver.reclaim_space() > 0
        assert saver.list_threads() == []


def test_work_on_one_thread_touches_one_partition(partitioned, layout):
    # The server counts scans per transaction, so everything runs inside one.
    with connect(partitioned) as connection, connection.transaction():
        saver = SQLSaver(connection, layout=layout, require_encryption=False)  # see `plans_for_one_thread`
        graph = graph_for(saver, layout)
        with saver.lock_thread("t"):
            for _ in range(4):
                take_turn(graph, "t")
        assert len(list(graph.get_state_history(thread("t")))) == 16
        assert saver.apply_retention(keep_last=3, thread_ids=["t"]).checkpoints > 0
        saver.prune(["t"])
        assert saver.verify(["t"]) == []
        saver.delete_thread("t")
        assert len(connection.execute(TOUCHED).fetchall()) == 1


def unpinned(explained):
    """The statements for which the planner cannot rule out all partitions but one, before it has read a row."""
    return [text for text, lines in explained.items() if len(set(re.findall(r" on \w+_(\d) ", " ".join(lines)))) > 1]


def test_each_statement_on_one_thread_pins_every_table(partitioned, layout, statements):
    """Citus routes a statement by the same rule: compare each table's `thread_id` with the parameter."""
    assert unpinned(plans_for_one_thread(partitioned, layout)) == []
    joined = (
        "SELECT (SELECT count(*) FROM checkpoint_writes WHERE thread_id = c.thread_id) FROM checkpoints c "
        "WHERE thread_id = $1"
    )
    assert unpinned(plans(partitioned, {joined: ["t"]})) == [joined]
