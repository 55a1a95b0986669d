"""A busy, full or read-only database gives a clear error, keeps its threads whole and gives nothing away."""

import logging
import os
import signal
import sqlite3
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Timer

import pytest
from sqlalchemy import make_url

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import DatabaseError
from tests.support import connect, run_sql
from tests.support.processes import Child, needs_fork
from tests.support.savers import config, put, values_at
from tests.support.workload import ENTRIES_PER_TURN, EVERY_LAYOUT, assert_whole, build, length_of, take_turn

# Joined here, since a traceback quotes source lines.
PRIVATE = "-".join(["private", "words"])


def test_sqlite_waits_for_a_busy_writer_and_reads_meanwhile(sqlite_path):
    with SQLSaver(sqlite_path) as saver, connect(sqlite_path) as blocker:
        put(saver, {"n": 1})
        blocker.execute("BEGIN IMMEDIATE")
        assert values_at(saver) == {"n": 1}
        Timer(0.2, blocker.rollback).start()
        put(saver, {"n": 2})
        assert values_at(saver) == {"n": 2}


def test_queued_calls_give_up_together_after_the_busy_timeout(sqlite_path):
    callers, timeout = 40, 0.25
    with SQLSaver(sqlite_path, busy_timeout=timeout) as saver, connect(sqlite_path) as blocker:
        put(saver, {"n": 1})
        blocker.execute("BEGIN IMMEDIATE")
        started = time.monotonic()
        with ThreadPoolExecutor(callers) as pool:
            errors = [call.exception() for call in [pool.submit(put, saver, {"n": 2}) for _ in range(callers)]]
        assert timeout <= time.monotonic() - started < callers * timeout
        assert all(isinstance(error, DatabaseError) and "busy_timeout" in str(error) for error in errors)
        Timer(0.02, blocker.rollback).start()
        put(saver, {"n": 3})
        assert len(list(saver.list(None))) == 2


def fill_up(graph, advice):
    """Takes turns until there is no room, and returns how many entries were acknowledged."""
    length = 0
    with pytest.raises(DatabaseError, match=advice):
        for _ in range(100):
            length = take_turn(graph, "t")
    return length


def assert_goes_on(graph, acknowledged):
    assert_whole(graph)
    length = length_of(graph.invoke(None, thread("t")))
    assert length >= acknowledged
    assert take_turn(graph, "t") == length + ENTRIES_PER_TURN
    assert_whole(graph)


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_a_full_sqlite_database(sqlite_path, layout):
    with closing(sqlite3.connect(sqlite_path, check_same_thread=False)) as connection:
        graph = build(SQLSaver(connection, layout=layout))
        first = take_turn(graph, "t")
        [(pages,)] = connection.execute("PRAGMA page_count")
        connection.execute(f"PRAGMA max_page_count = {pages + 12}")
        acknowledged = max(first, fill_up(graph, "full.*Free some disk space"))
        connection.execute("PRAGMA max_page_count = 100000")
        assert_goes_on(graph, acknowledged)


@needs_fork
@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_a_sqlite_file_that_cannot_grow(sqlite_path, layout):
    def write(_):
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        first = take_turn(graph, "t")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{sqlite_path}-wal") + 150_000, limits[1]))
        acknowledged = max(first, fill_up(graph, "free space"))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_goes_on(graph, acknowledged)

    with SQLSaver(sqlite_path, layout=layout) as saver:
        graph = build(saver)
        with Child(write) as writer:
            writer.receive()
        assert assert_whole(graph) > 8


def test_a_full_postgres_disk(postgres_url, layout):
    """A trigger raises what the server raises when it cannot extend a file."""
    with SQLSaver(postgres_url, layout=layout) as saver:
        graph = build(saver)
        acknowledged = take_turn(graph, "t")
        run_sql(
            postgres_url,
            "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';"
            "CREATE TRIGGER no_room BEFORE INSERT ON checkpoint_blobs FOR EACH ROW "
            "WHEN (NEW.channel = 'log') EXECUTE FUNCTION no_room()",
        )
        fill_up(graph, "Free some disk space")
        run_sql(postgres_url, "DROP FUNCTION no_room CASCADE")
        assert_goes_on(graph, acknowledged)


def end_sessions(url):
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    assert run_sql(url, f"SELECT pg_terminate_backend(pid, 10000) {others} AND backend_type = 'client backend'")


def test_a_database_that_turns_read_only_and_back(postgres_server, postgres_url):
    def set_read_only(value):
        name = make_url(postgres_url).database
        postgres_server.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {value}")

    with SQLSaver(postgres_url) as saver:
        graph = build(saver)
        acknowledged = take_turn(graph, "t")
        set_read_only(True)
        end_sessions(postgres_url)
        with pytest.raises(DatabaseError, match=r"read-only\. Connect to the primary"):
            take_turn(graph, "t")
        assert assert_whole(graph) == 4
        set_read_only(False)
        assert_goes_on(graph, acknowledged)


def test_no_password_or_value_reaches_a_log_or_a_traceback(postgres_url, caplog):
    url = make_url(postgres_url)
    url = url.set(password=url.password or "-".join(["pass", "phrase"]))
    with caplog.at_level(logging.DEBUG, "langgraph_compat"), SQLSaver(url) as saver:
        put(saver, {"text": PRIVATE})
        end_sessions(postgres_url)
        with saver.lock_thread("t"):
            put(saver, {"text": PRIVATE})
        # The server's report of this error quotes the row.
        run_sql(postgres_url, "ALTER TABLE checkpoints ADD CHECK (thread_id <> 'refused')")
        with pytest.raises(DatabaseError, match="violates check constraint") as raised:
            put(saver, {}, config("refused"), {"note": PRIVATE})
    told = caplog.text + "".join(traceback.format_exception(raised.value))
    assert "Migrating" in told and "Retrying" in told
    assert PRIVATE not in told and url.password not in told


def test_text_that_sqlite_cannot_decode_is_not_quoted(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        put(saver, {"n": 1})
        run_sql(sqlite_path, f"UPDATE checkpoints SET metadata = '{PRIVATE}' || CAST(x'ff' AS TEXT)")
        with pytest.raises(DatabaseError, match="metadata") as raised:
            saver.get_tuple(config())
    assert PRIVATE not in "".join(traceback.format_exception(raised.value))
