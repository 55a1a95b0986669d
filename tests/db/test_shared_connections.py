"""An application's engine, pool or connection stays the application's."""

import asyncio
import sqlite3
import sys
import threading
import time
import uuid
from contextlib import closing, suppress
from typing import TypedDict

import aiosqlite
import asyncpg
import psycopg
import pytest
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from psycopg_pool import ConnectionPool
from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from fixtures.python.scenarios import chain, thread
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.errors import DatabaseError
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from tests.support import connect, official_saver, run_sql
from tests.support.agents import question, stock_agent
from tests.support.exercise import aexercise, exercise
from tests.support.savers import config, put, put_arguments, values_at
from tests.support.targets import EVERY_FORM, saver_on
from tests.support.tenants import count, document

# Python 3.12 added a mode in which a transaction is always open.
SQLITE_MODES = [{}, *([{"autocommit": False}] if sys.version_info >= (3, 12) else [])]
sqlite_modes = pytest.mark.parametrize("mode", SQLITE_MODES, ids=str)
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


class Orders(TypedDict):
    log: list


def engine_url(url, driver):
    parsed = make_url(url).set(drivername=f"postgresql+{driver}")
    return parsed.difference_update_query(["sslmode"])


async def until_waiting(url):
    while run_sql(url, WAITING) == [(0,)]:
        await asyncio.sleep(0.005)


@sqlite_modes
async def test_requests_keep_their_own_table_on_the_savers_aiosqlite_connection(mode, sqlite_path, layout):
    async def order(state):
        await connection.execute("INSERT INTO orders VALUES (1)")
        await asyncio.sleep(0)
        await connection.commit()
        return {"log": [*state["log"], "ordered"]}

    async with aiosqlite.connect(sqlite_path, **mode) as connection:
        await connection.execute("CREATE TABLE orders (n)")
        saver = AsyncSqliteSaver(connection, layout=layout)
        graph = chain(Orders, first=order, second=order).compile(saver)
        await asyncio.gather(*(graph.ainvoke({"log": document("a")["log"]}, thread(str(n))) for n in range(20)))
        await asyncio.to_thread(copy_threads, saver, sqlite_path + ".copy")
    assert count(sqlite_path, "orders") == 40
    with SQLSaver(sqlite_path + ".copy") as other:
        assert {tuple(values_at(other, config(str(n)))["log"][-2:]) for n in range(20)} == {("ordered", "ordered")}


@pytest.mark.parametrize("end", ["commit", "rollback"])
@pytest.mark.parametrize("moment", range(1, 5))
def test_another_thread_ends_the_transaction_between_two_statements_of_a_write(end, moment, sqlite_path):
    class Interrupted(sqlite3.Cursor):
        def execute(self, *args):
            if (next(countdown, None)) == moment:
                with suppress(sqlite3.OperationalError):
                    getattr(self.connection, end)()
            return super().execute(*args)

    class Connection(sqlite3.Connection):
        def cursor(self):
            return super().cursor(Interrupted)

    countdown = iter(())
    with closing(sqlite3.connect(sqlite_path, factory=Connection)) as connection:
        put(saver := SqliteSaver(connection, layout="compact"), {"n": 1})
        countdown = iter(range(1, 6))
        put(saver, document("a"))
        assert not connection.in_transaction
    with SQLSaver(sqlite_path) as other:
        assert values_at(other) == document("a")


@sqlite_modes
def test_neither_a_read_nor_a_failed_write_ends_the_applications_transaction(mode, sqlite_path, layout):
    with closing(sqlite3.connect(sqlite_path, **mode)) as connection:
        put(saver := SqliteSaver(connection, layout=layout), document("a"))
        connection.execute("CREATE TABLE orders (n)")
        connection.execute("CREATE TRIGGER no BEFORE INSERT ON checkpoints BEGIN SELECT RAISE(ABORT, 'no'); END")
        connection.commit()
        connection.execute("INSERT INTO orders VALUES (1)")
        assert values_at(saver) == document("a")
        with pytest.raises(DatabaseError):
            put(saver, document("b"))
        assert count(sqlite_path, "orders") == 0
        connection.commit()
        assert count(sqlite_path, "orders") == 1
        assert saver.verify() == []


@sqlite_modes
@pytest.mark.parametrize("form", ["connection", "engine"])
def test_locked_runs_beside_another_writer(form, mode, sqlite_path, layout):
    def work(name):
        options = {"check_same_thread": False, **mode}
        engine = create_engine(f"sqlite:///{sqlite_path}", connect_args=options)
        with closing(sqlite3.connect(sqlite_path, **options)) as connection:
            saver = SQLSaver(engine if form == "engine" else connection, layout=layout)
            for turn in range(3):
                with saver.lock_thread("t"):
                    stock_agent(saver).invoke(question("t", turn), thread("t"))
        engine.dispose()

    with SQLSaver(sqlite_path) as saver:
        saver.setup()
        workers = [threading.Thread(target=work, args=(name,)) for name in "ab"]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert len(values_at(saver)["messages"]) == 24


@pytest.mark.parametrize("has_tables", [False, True])
def test_a_sqlite_file_first_used_inside_a_transaction_gets_wal(has_tables, sqlite_path):
    if has_tables:
        with SQLSaver(sqlite_path) as saver:
            saver.setup()
    with closing(sqlite3.connect(sqlite_path)) as connection:
        connection.execute("PRAGMA journal_mode = DELETE")
        connection.execute("CREATE TABLE orders (n)")
        connection.execute("INSERT INTO orders VALUES (1)")
        saver = SqliteSaver(connection)
        put(saver, {"n": 2}, put(saver, {"n": 1}))
    assert run_sql(sqlite_path, "PRAGMA journal_mode") == [("wal",)]
    assert count(sqlite_path, "orders") == 1


def test_setup_on_an_official_file_needs_no_write_lock(sqlite_path):
    with official_saver(sqlite_path), connect(sqlite_path) as writer:
        writer.execute("BEGIN IMMEDIATE")
        with closing(sqlite3.connect(sqlite_path, timeout=0)) as connection:
            (saver := SqliteSaver(connection)).setup()
            assert saver.get_tuple(config()) is None


async def test_an_insert_made_during_a_call_is_the_applications_to_roll_back(postgres_url, layout):
    run_sql(postgres_url, "CREATE TABLE orders (n int)")
    async with await psycopg.AsyncConnection.connect(postgres_url) as connection:
        saver = AsyncPostgresSaver(connection, layout=layout)
        stored = await saver.aput(*put_arguments({"n": 1}))
        with connect(postgres_url) as blocker:
            blocker.execute("BEGIN; LOCK TABLE checkpoint_writes")
            writing = asyncio.create_task(saver.aput_writes(stored, [("n", 2)], "task"))
            await until_waiting(postgres_url)
            inserting = asyncio.create_task(connection.execute("INSERT INTO orders VALUES (1)"))
            await asyncio.sleep(0.01)
            assert connection.autocommit is False
            blocker.execute("ROLLBACK")
        await asyncio.gather(writing, inserting)
        await connection.rollback()
    assert (count(postgres_url, "orders"), count(postgres_url, "checkpoint_writes")) == (0, 1)


async def test_a_query_in_flight_is_not_an_open_transaction(postgres_url):
    async with AsyncPostgresSaver.from_conn_string(postgres_url) as saver:
        await saver.aput(*put_arguments({"n": 1}))
        sleeping = asyncio.create_task(saver.conn.execute("SELECT pg_sleep(0.1)"))
        await asyncio.sleep(0.02)
        await saver.adelete_thread("t")
        await sleeping
    assert count(postgres_url, "checkpoints") == 0


@pytest.mark.parametrize("autocommit", [True, False])
async def test_a_cancelled_read_frees_the_connection(autocommit, postgres_url):
    async with await psycopg.AsyncConnection.connect(postgres_url, autocommit=autocommit) as connection:
        await (saver := AsyncPostgresSaver(connection)).setup()
        with connect(postgres_url) as blocker:
            blocker.execute("BEGIN; LOCK TABLE checkpoints")
            reading = asyncio.create_task(saver.aget_tuple(config()))
            await until_waiting(postgres_url)
            reading.cancel()
            cursor = await asyncio.wait_for(connection.execute("SELECT 1"), 10)
            assert await cursor.fetchall() == [(1,)]


@pytest.mark.parametrize("factory", [psycopg.ClientCursor, psycopg.RawCursor])
def test_any_cursor_factory(factory, postgres_url, layout):
    with psycopg.connect(postgres_url, cursor_factory=factory) as connection:
        exercise(PostgresSaver(connection, layout=layout, schema="100% $1"))


def test_opentelemetry_sees_each_statement(postgres_url):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        PsycopgInstrumentor.instrument_connection(connection, tracer_provider=provider)
        (saver := PostgresSaver(connection)).setup()
        exporter.clear()
        put(saver, {"n": 1})
        assert values_at(saver) == {"n": 1}
    statements = [span.attributes["db.statement"] for span in exporter.get_finished_spans()]
    assert ["INSERT INTO" in statement for statement in statements[-2:]] == [True, False]


def test_a_restart_costs_no_pause_for_each_dead_connection_of_a_pool(postgres_url, monkeypatch):
    with ConnectionPool(postgres_url, min_size=20) as pool:
        pool.wait()
        put(saver := PostgresSaver(pool), {"n": 1})
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        run_sql(postgres_url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        pauses = []
        monkeypatch.setattr(time, "sleep", pauses.append)
        assert values_at(saver) == {"n": 1}
    assert not any(pauses)


@pytest.mark.parametrize("write", ["put", "delete"])
def test_one_transaction_holds_few_locks_however_many_threads_it_writes(write, postgres_url, monkeypatch):
    monkeypatch.setattr("langgraph_compat.backends.postgres.advisory_locks.MOST_PER_TRANSACTION", 5)
    with PostgresSaver.from_conn_string(postgres_url) as saver, connect(postgres_url) as connection:
        put(saver, {"n": 1}, put(saver, {"n": 0}, config("29")))  # a prune with nothing to remove takes no lock
        connection.execute("SET lock_timeout = '50ms'")
        with saver.conn.transaction():
            for number in range(30):
                put(saver, {"n": 2}, config(str(number))) if write == "put" else saver.delete_thread(str(number))
            assert (
                count(
                    postgres_url, "pg_locks WHERE locktype = 'advisory' AND pid = " + str(saver.conn.info.backend_pid)
                )
                < 12
            )
            with pytest.raises(DatabaseError, match="lock timeout"):
                PostgresSaver(connection).prune(["29"]) if write == "put" else put(
                    PostgresSaver(connection), {}, config("29")
                )
            if write == "put":
                put(PostgresSaver(connection), {"n": 3}, config("other"))


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT", "SERIALIZABLE"])
def test_an_engines_cursor_events_see_each_statement(isolation, kind, database, layout):
    url = engine_url(database, "psycopg") if kind == "postgres" else f"sqlite:///{database}"
    engine, seen = create_engine(url, isolation_level=isolation).execution_options(tag="mine"), []
    event.listen(engine, "before_cursor_execute", lambda conn, _, sent, *rest: seen.append((conn, sent)))
    exercise(saver := SQLSaver(engine, layout=layout), database)
    saver.reclaim_space()
    assert {conn.get_execution_options()["tag"] for conn, sent in seen if "INSERT INTO" in sent} == {"mine"}
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT 1")) == 1
        assert kind == "sqlite" or connection.connection.driver_connection.autocommit == (isolation == "AUTOCOMMIT")
    engine.dispose()


def test_an_async_creator_runs_on_the_applications_loop(postgres_url):
    async def create():
        loops.append(asyncio.get_running_loop())
        return await asyncpg.connect(postgres_url)

    async def serve():
        loops.clear()
        await aexercise(saver, thread_id=uuid.uuid4().hex)
        await asyncio.to_thread(put, saver, {"n": 1})
        assert set(loops) == {asyncio.get_running_loop()}

    async def serve_and_stop():
        await serve()
        await engine.dispose()

    loops, engine = [], create_async_engine("postgresql+asyncpg://", async_creator=create)
    saver = SQLSaver(engine)
    asyncio.run(serve_and_stop())
    asyncio.run(serve_and_stop())


@pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
async def test_space_is_reclaimed_on_every_kind_of_target(kind, form, database):
    async with saver_on(kind, form, database) as saver:
        await saver.aput(*put_arguments({"noise": [uuid.uuid4().bytes for _ in range(20_000)]}))
        await saver.adelete_thread("t")
        assert await saver.areclaim_space() > 200_000


def test_a_pipeline_that_has_answered_without_a_sync_is_not_taken_for_idle(postgres_url):
    with PostgresSaver.from_conn_string(postgres_url, pipeline=True) as saver:
        put(saver, {"n": 1}, put(saver, {"n": 0}))
        assert saver.conn.execute("SELECT 1").fetchall()
        saver.prune(["t"])
        assert count(postgres_url, "checkpoints") == 1

        saver.conn.execute("BEGIN")
        assert saver.conn.execute("DELETE FROM checkpoints RETURNING 1").fetchall()
        saver.get_tuple(config())
        saver.conn.rollback()
    assert count(postgres_url, "checkpoints") == 1
