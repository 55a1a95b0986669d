"""Writes that queue for a SQLite connection share a commit, and none harms another."""

import asyncio
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import ContextVar

import aiosqlite
import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.backends.sqlite.connect import SqliteConnection
from langgraph_compat.errors import DatabaseError
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from tests.support import connect, run_sql
from tests.support.graphs import prose
from tests.support.savers import config, put, put_arguments, values_at

NAMES = [f"thread {number}" for number in range(6)]


def stored(path):
    return {thread_id for (thread_id,) in run_sql(path, "SELECT thread_id FROM checkpoints")} - {"t"}


def wait_until_queued(saver, count):
    deadline = time.monotonic() + 30
    while len(saver._compat.db._current().waiting[os.getpid()]) < count:
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def held_up(path):
    with connect(path) as blocker:
        blocker.execute("BEGIN IMMEDIATE")
        yield
        blocker.execute("COMMIT")


def put_together(saver, path, write=None):
    """Each call's future. A call that returns has checked that another connection sees its checkpoint."""

    def put_and_look(name):
        (write or put)(saver, {"text": [prose(name, 600)]}, config(name))
        assert name in stored(path)

    with ThreadPoolExecutor(len(NAMES)) as threads, held_up(path):
        calls = {name: threads.submit(put_and_look, name) for name in NAMES}
        wait_until_queued(saver, len(NAMES))
    return calls


@pytest.fixture(params=["own", "lent"])
def watched(request, sqlite_path, layout, monkeypatch):
    """A saver, and the statements that it has sent since its first write."""
    sent, execute = [], SqliteConnection.execute
    monkeypatch.setattr(SqliteConnection, "execute", lambda *given: sent.append(given[1]) or execute(*given))
    with closing(sqlite3.connect(sqlite_path, timeout=30, check_same_thread=False)) as connection:
        connection.set_trace_callback(sent.append)
        kind, target = (SQLSaver, sqlite_path) if request.param == "own" else (SqliteSaver, connection)
        with kind(target, layout=layout, require_encryption=False) as saver:
            put(saver, {})
            for name in NAMES:
                saver.get_tuple(config(name))
            sent.clear()
            yield saver, sent


def test_queued_writes_share_one_commit(watched, sqlite_path):
    saver, sent = watched
    for call in put_together(saver, sqlite_path).values():
        call.result()
    assert sent.count("COMMIT") == 1
    assert [values_at(saver, config(name)) for name in NAMES] == [{"text": [prose(name, 600)]} for name in NAMES]


@pytest.mark.parametrize("how", ["FAIL", "ROLLBACK"])
@pytest.mark.parametrize("bad", [NAMES[0], NAMES[3]])
def test_only_the_write_at_fault_fails(watched, sqlite_path, how, bad):
    reject = f"WHEN NEW.thread_id = '{bad}' BEGIN SELECT RAISE({how}, 'rejected'); END"
    run_sql(sqlite_path, f"CREATE TRIGGER reject AFTER INSERT ON checkpoints {reject}")
    calls = put_together(watched[0], sqlite_path)
    with pytest.raises(DatabaseError, match="rejected"):
        calls.pop(bad).result()
    for call in calls.values():
        call.result()
    assert stored(sqlite_path) == calls.keys()
    assert run_sql(sqlite_path, f"SELECT 1 FROM compat_pieces WHERE thread_id = '{bad}'") == []


def test_no_call_returns_from_a_commit_that_failed(sqlite_path, monkeypatch):
    def execute(conn, text, *args, run=SqliteConnection.execute):
        if text == "COMMIT":
            raise sqlite3.OperationalError("database or disk is full")
        return run(conn, text, *args)

    with SQLSaver(sqlite_path, layout="compact") as saver:
        put(saver, {})
        for name in NAMES:
            saver.get_tuple(config(name))
        monkeypatch.setattr(SqliteConnection, "execute", execute)
        calls = put_together(saver, sqlite_path)
    assert all(isinstance(call.exception(), DatabaseError) for call in calls.values())
    assert stored(sqlite_path) == set()


async def test_a_cancelled_caller_leaves_the_others_their_commit(sqlite_path):
    async with aiosqlite.connect(sqlite_path, timeout=30) as connection, SQLSaver(sqlite_path) as own:
        for saver, names in (AsyncSqliteSaver(connection), NAMES[:3]), (own, NAMES[3:]):
            await saver.aput(*put_arguments({}))
            for name in names:
                await saver.aget_tuple(config(name))
            with held_up(sqlite_path):
                calls = [asyncio.create_task(saver.aput(*put_arguments({"n": 1}, config(name)))) for name in names]
                await asyncio.to_thread(wait_until_queued, saver, 3)
                calls[1].cancel()
                await asyncio.wait([calls[1]])
            await asyncio.gather(calls[0], calls[2])
            assert {names[0], names[2]} <= stored(sqlite_path)
    assert NAMES[1] not in stored(sqlite_path)  # a lent connection may serve another request by then


def test_a_cursor_of_the_application_stores_only_its_own_request(sqlite_path):
    request, cursors = ContextVar("request", default="t"), []

    class Audited(SqliteSaver):
        @contextmanager
        def cursor(self, transaction=True):
            with super().cursor(transaction) as cursor:
                before = stored(sqlite_path)
                yield cursor
                cursors.append((request.get(), stored(sqlite_path) - before))

    def write(saver, values, where):
        request.set(where["configurable"]["thread_id"])
        put(saver, values, where)

    with closing(sqlite3.connect(sqlite_path, timeout=30, check_same_thread=False)) as connection:
        put(saver := Audited(connection, require_encryption=False), {})
        for name in NAMES:
            saver.get_tuple(config(name))
        put_together(saver, sqlite_path, write)
    assert sorted((name, new) for name, new in cursors if new) == [(name, {name}) for name in NAMES]


def test_a_transaction_that_is_rolled_back_takes_no_other_write_with_it(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        for name in NAMES[:2]:
            saver.get_tuple(config(name))
        other = threading.Thread(target=put, args=(saver, {}, config(NAMES[0])))
        with pytest.raises(KeyError), saver._compat.db.transaction(write=True):
            other.start()
            wait_until_queued(saver, 1)
            put(saver, {}, config(NAMES[1]))
            raise KeyError
        other.join()
    assert stored(sqlite_path) == {NAMES[0]}


def test_an_earlier_borrow_that_is_collected_late_leaves_a_running_insert_alone():
    class Collecting:
        def __conform__(self, protocol):
            earlier.clear()  # as the garbage collector may do, in another thread
            return 2

    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        connection.execute("CREATE TABLE numbers (n)")
        earlier = [SqliteConnection(connection)]
        earlier[0].execute_many("INSERT INTO numbers VALUES (?)", [(1,)])
        SqliteConnection(connection).execute_many("INSERT INTO numbers VALUES (?)", [(Collecting(),), (3,)])
        assert connection.execute("SELECT n FROM numbers").fetchall() == [(1,), (2,), (3,)]
