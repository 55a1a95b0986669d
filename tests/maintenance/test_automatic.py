"""Retention that runs by itself."""

import asyncio
import gc
import logging
import os
import sqlite3
import threading
import time
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest
from langgraph.checkpoint.base import empty_checkpoint

from fixtures.python.scenarios import encrypting, thread
from langgraph_compat import Retention, SQLSaver
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.maintenance import automatic, retention
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from langgraph_compat.wire import ids
from tests.support import run_sql
from tests.support.agents import deep_agent, question, stock_agent
from tests.support.savers import config, put
from tests.support.targets import saver_on
from tests.support.tenants import create_schemas

OFTEN = timedelta(milliseconds=30)
DAY = timedelta(days=1)
KEEP_ONE = Retention(keep_last=1, every=OFTEN)


def sizes(database, table="checkpoints"):
    return dict(run_sql(database, f"SELECT thread_id, count(*) FROM {table} GROUP BY thread_id"))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def grow(saver, thread_id, count=3):
    place = config(thread_id)
    for number in range(count):
        place = put(saver, {"n": number}, place)


def put_aged(saver, thread_id, age):
    made = empty_checkpoint() | {"id": ids.mint(time.time_ns() - int(age.total_seconds() * 1e9))}
    return saver.put(config(thread_id), made, {}, {})


def workers():
    return [one for one in threading.enumerate() if one.name == "langgraph-compat-retention"]


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    gc.collect()
    until(lambda: not workers())


@pytest.mark.parametrize(("agent", "serde"), [(stock_agent, lambda: None), (deep_agent, encrypting)])
async def test_agents_converse_while_it_prunes(database, layout, agent, serde, caplog):
    async def chat(thread_id):
        for turn in range(4):
            result = await graph.ainvoke(question(thread_id, turn), thread(thread_id))
        return [message.content for message in result["messages"]]

    caplog.set_level(logging.INFO, "langgraph_compat.retention")
    async with SQLSaver(database, layout=layout, serde=serde(), retention=KEEP_ONE) as saver:
        graph = agent(saver)
        chats = await asyncio.gather(chat("a"), chat("b"))
        await asyncio.to_thread(until, lambda: max(sizes(database).values()) <= 3)
        for thread_id, said in zip("ab", chats, strict=True):
            state = await graph.aget_state(thread(thread_id))
            assert (len(said), [message.content for message in state.values["messages"]]) == (16, said)
        assert [found for found in await saver.averify() if found.is_damage] == []
    assert not workers()
    assert {record.levelname for record in caplog.records} == {"INFO"}
    assert "It removed" in caplog.text


@pytest.mark.parametrize("spares", [True, False])
def test_idle_threads_go_unless_they_wait_or_are_locked(database, spares):
    policy = Retention(idle_for=DAY, every=OFTEN, spare_interrupted=spares)
    with SQLSaver(database) as other, SQLSaver(database, retention=policy) as saver:
        for thread_id in ("old", "locked"):
            put_aged(other, thread_id, 2 * DAY)
        other.put_writes(put_aged(other, "waits", 2 * DAY), [("__interrupt__", "Pay?")], "task")
        put_aged(other, "new", DAY / 2)
        kept = {"new", "waits"} if spares else {"new"}
        with other.lock_thread("locked"):
            saver.setup()
            until(lambda: {*sizes(database)} == kept | {"locked"})
            put_aged(other, "expiring", DAY - timedelta(seconds=0.3))
            until(lambda: {*sizes(database)} == kept | {"locked"})
        until(lambda: {*sizes(database)} == kept)


def test_a_run_keeps_the_idle_thread_that_it_has_read(sqlite_path):
    with SQLSaver(sqlite_path, retention=Retention(idle_for=timedelta(seconds=1), every=OFTEN)) as saver:
        put_aged(saver, "witness", timedelta())
        put_aged(saver, "t", timedelta(seconds=0.2))
        saver.get_tuple({"configurable": {"thread_id": "t", "__pregel_runtime": None}})
        until(lambda: "witness" not in sizes(sqlite_path))
        assert sizes(sqlite_path) == {"t": 1}


def test_a_restarted_worker_waits_its_turn_and_visits_only_what_changed(database, monkeypatch):
    visited, visit = [], automatic._Pass._visit
    monkeypatch.setattr(automatic, "_OVERLAP", 0)
    monkeypatch.setattr(automatic._Pass, "_visit", lambda self, *args: (visited.append(args[0]), visit(self, *args)))
    hourly = Retention(keep_last=1, every=timedelta(hours=1))
    with SQLSaver(database) as other:
        grow(other, "a")
        grow(other, "short", 1)
        with SQLSaver(database, retention=hourly) as saver:
            saver.setup()
            until(lambda: is_saved(database))
        grow(other, "b")
    with SQLSaver(database, retention=hourly) as saver:
        saver.setup()
        time.sleep(0.3)
        assert visited == ["a"]
    run_sql(database, "UPDATE compat_thread_locks SET expires_at = 0")
    with SQLSaver(database, retention=hourly) as saver:
        saver.setup()
        until(lambda: sizes(database)["b"] == 1)
    assert visited == ["a", "b"]


def is_saved(database):
    return any(holder.startswith("[") for (holder,) in run_sql(database, "SELECT holder FROM compat_thread_locks"))


def test_one_worker_works_at_a_time(database, monkeypatch):
    def slowly(*args, **options):
        overlaps.append(not working.acquire(blocking=False))
        time.sleep(0.05)
        working.release()
        return prune(*args, **options)

    overlaps, working, prune = [], threading.Lock(), retention.prune_thread
    monkeypatch.setattr(retention, "prune_thread", slowly)
    savers = [SQLSaver(database, retention=KEEP_ONE) for _ in range(4)]
    for number, saver in enumerate(savers):
        grow(saver, f"t{number}")
    until(lambda: {*sizes(database).values()} == {1})
    for saver in savers:
        saver.close()
    assert set(overlaps) == {False}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_a_worker_of_its_own(database):
    with SQLSaver(database, retention=KEEP_ONE) as saver:
        saver.setup()
        if (child := os.fork()) == 0:
            try:
                grow(saver, "t")
                until(lambda: workers() and len(list(saver.list(config("t")))) == 1)
                saver.close()
                os._exit(0)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


async def test_the_drop_in_classes_run_it_until_their_block_ends(kind, make_database):
    sync_class, async_class = (
        (PostgresSaver, AsyncPostgresSaver) if kind == "postgres" else (SqliteSaver, AsyncSqliteSaver)
    )
    with sync_class.from_conn_string(database := make_database(kind), retention=KEEP_ONE) as saver:
        grow(saver, "t")
        until(lambda: sizes(database) == {"t": 1})
    assert not workers()
    async with async_class.from_conn_string(database, retention=KEEP_ONE) as saver:
        await stock_agent(saver).ainvoke(question("u", 0), thread("u"))
        await asyncio.to_thread(until, lambda: sizes(database) == {"t": 1, "u": 1})
    assert not workers()


def test_it_never_commits_the_applications_transaction(sqlite_path):
    with closing(sqlite3.connect(sqlite_path, check_same_thread=False)) as connection:
        connection.execute("CREATE TABLE orders (item)")
        with SqliteSaver(connection, retention=Retention(keep_last=1, every=OFTEN)) as saver:
            grow(saver, "t")
            with saver.lock:
                connection.execute("INSERT INTO orders VALUES ('tea')")
            time.sleep(0.4)
            with saver.lock:
                connection.rollback()
            until(lambda: sizes(sqlite_path) == {"t": 1})
    assert run_sql(sqlite_path, "SELECT * FROM orders") == []


def test_each_schema_that_the_saver_served_is_kept(postgres_url):
    create_schemas(postgres_url)
    with (
        psycopg.connect(postgres_url, autocommit=True) as connection,
        PostgresSaver(connection, retention=KEEP_ONE) as saver,
    ):
        for name in "ab":
            connection.execute(f"SET search_path = {name}")
            saver.setup()
            grow(saver, "t")
        until(lambda: [sizes(postgres_url, f"{name}.checkpoints") for name in "ab"] == [{"t": 1}] * 2)
    assert run_sql(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


def test_a_damaged_thread_or_a_failed_hook_is_logged_and_holds_nothing_up(sqlite_path, monkeypatch, caplog):
    def fail_once(*args, **options):
        monkeypatch.undo()
        raise RuntimeError("secret")

    with SQLSaver(sqlite_path) as other:
        for thread_id in ("damaged", "whole"):
            grow(other, thread_id)
    run_sql(sqlite_path, "UPDATE checkpoints SET checkpoint = x'c1' WHERE thread_id = 'damaged'")
    monkeypatch.setattr(retention, "prune_thread", fail_once)
    with SQLSaver(sqlite_path, retention=KEEP_ONE) as saver:
        saver.setup()
        until(lambda: sizes(sqlite_path)["whole"] == 1)
    assert "as it is: RuntimeError" in caplog.text
    assert "secret" not in caplog.text


def test_a_thread_that_the_database_refuses_to_prune_holds_up_no_other(sqlite_path, caplog):
    with SQLSaver(sqlite_path) as other:
        for thread_id in "ab":
            grow(other, thread_id)
    run_sql(
        sqlite_path,
        "CREATE TRIGGER hold BEFORE DELETE ON checkpoints WHEN old.thread_id = 'a' "
        "BEGIN SELECT RAISE(ABORT, 'on hold'); END",
    )
    with SQLSaver(sqlite_path, retention=KEEP_ONE) as saver:
        saver.setup()
        until(lambda: sizes(sqlite_path) == {"a": 3, "b": 1})
        run_sql(sqlite_path, "DROP TRIGGER hold")
        until(lambda: sizes(sqlite_path) == {"a": 1, "b": 1})
    assert "left thread 'a' as it is" in caplog.text


async def test_it_does_not_inherit_the_lock_of_the_call_that_started_it(database, caplog):
    async with SQLSaver(database, retention=KEEP_ONE) as saver:
        async with saver.alock_thread("t"):
            await asyncio.to_thread(grow, saver, "t")
        await asyncio.to_thread(grow, saver, "t")
        await asyncio.to_thread(until, lambda: sizes(database) == {"t": 1})
    assert not caplog.records


@pytest.mark.parametrize("form", ["connection", "async connection"])
async def test_it_does_not_inherit_the_cancellation_of_the_call_that_started_it(sqlite_path, form):
    with SQLSaver(sqlite_path) as other:
        grow(other, "t")
    async with saver_on("sqlite", form, sqlite_path, retention=KEEP_ONE) as saver:
        first = asyncio.create_task(saver.aget_tuple(config("t")))
        await asyncio.sleep(0)
        assert first.cancel()
        await saver.asetup()
        await asyncio.to_thread(until, lambda: sizes(sqlite_path) == {"t": 1})


def test_a_run_that_starts_while_the_pass_plans_keeps_its_idle_thread(sqlite_path, monkeypatch):
    def after_a_run_starts(db, thread_id, **options):
        if thread_id == "t":
            saver.get_tuple({"configurable": {"thread_id": "t", "__pregel_runtime": None}})
        return delete(db, thread_id, **options)

    delete = retention.delete_counting
    monkeypatch.setattr(retention, "delete_counting", after_a_run_starts)
    with SQLSaver(sqlite_path) as other:
        for thread_id in ("t", "witness"):
            put_aged(other, thread_id, 2 * DAY)
    with SQLSaver(sqlite_path, retention=Retention(idle_for=DAY, every=OFTEN)) as saver:
        saver.setup()
        until(lambda: "witness" not in sizes(sqlite_path))
    assert sizes(sqlite_path) == {"t": 1}


def test_a_dropped_saver_takes_its_worker_with_it():
    saver = SQLSaver(":memory:", retention=Retention(keep_last=1))
    assert not workers()
    saver.setup()
    assert len(workers()) == 1


@pytest.mark.parametrize(
    "options", [{}, {"keep_last": 0}, {"keep_last": "2"}, {"idle_for": 90}, {"keep_last": 1, "every": timedelta()}]
)
def test_a_wrong_policy_is_refused(options):
    with pytest.raises(InvalidInputError, match="Give"):
        Retention(**options)
