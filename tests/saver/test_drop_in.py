"""The four official class names, with every kind of connection that they take."""

import asyncio
import inspect
import sqlite3
from contextlib import closing

import aiosqlite
import psycopg
import pytest
from langgraph.checkpoint import postgres as official_postgres
from langgraph.checkpoint import sqlite as official_sqlite
from langgraph.checkpoint.postgres import aio as official_async_postgres
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import aio as official_async_sqlite
from psycopg.rows import dict_row, namedtuple_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from langgraph_compat.errors import CompatError, DatabaseError, RefusedError
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from tests.support import run_sql
from tests.support.exercise import aexercise, exercise
from tests.support.savers import config, put, put_arguments, values_at

PSYCOPG = {
    "as documented": {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row},
    "no autocommit": {},
    "no autocommit, dict rows": {"row_factory": dict_row},
    "named rows, unprepared": {"autocommit": True, "prepare_threshold": None, "row_factory": namedtuple_row},
}
psycopg_options = pytest.mark.parametrize("options", PSYCOPG.values(), ids=PSYCOPG)
pool_options = pytest.mark.parametrize("options", [PSYCOPG["as documented"], {}], ids=["autocommit", "plain"])


@pytest.mark.parametrize(
    ("ours", "official"),
    [
        (PostgresSaver, official_postgres.PostgresSaver),
        (AsyncPostgresSaver, official_async_postgres.AsyncPostgresSaver),
        (SqliteSaver, official_sqlite.SqliteSaver),
        (AsyncSqliteSaver, official_async_sqlite.AsyncSqliteSaver),
    ],
)
def test_signatures_extend_the_official_ones(ours, official):
    def parameters(function):
        return [(one.name, one.kind, one.default) for one in inspect.signature(function).parameters.values()]

    for name in ("__init__", "from_conn_string", "setup", "get_tuple", "list", "put", "put_writes"):
        expected, found = parameters(getattr(official, name)), parameters(getattr(ours, name))
        if found[-1][1] == inspect.Parameter.VAR_KEYWORD:  # Passes `serde` on, among other options.
            expected = [one for one in expected if one[:2] != ("serde", inspect.Parameter.KEYWORD_ONLY)]
        assert found[: len(expected)] == expected, name
    assert inspect.iscoroutinefunction(ours.setup) == inspect.iscoroutinefunction(official.setup)


@psycopg_options
def test_psycopg_connection(options, postgres_url):
    with psycopg.connect(postgres_url, **options) as connection:
        settings = connection.autocommit, connection.row_factory, connection.prepare_threshold
        saver = PostgresSaver(connection)
        saver.setup()
        exercise(saver, postgres_url)
        saver.close()
        assert saver.conn is connection
        assert (connection.autocommit, connection.row_factory, connection.prepare_threshold) == settings
        assert connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE


@psycopg_options
async def test_async_psycopg_connection(options, postgres_url):
    async with await psycopg.AsyncConnection.connect(postgres_url, **options) as connection:
        saver = AsyncPostgresSaver(connection)
        await saver.setup()
        await aexercise(saver, postgres_url)
        await asyncio.to_thread(exercise, saver, postgres_url)
        await saver.aclose()
        assert saver.conn is connection
        assert connection.autocommit == options.get("autocommit", False)
        assert connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE


@pool_options
def test_psycopg_pool(options, postgres_url, layout):
    with ConnectionPool(postgres_url, min_size=1, kwargs=options) as pool:
        with PostgresSaver(pool, layout=layout) as saver:
            exercise(saver, postgres_url)
        assert saver.conn is pool
        assert not pool.closed


@pool_options
async def test_async_psycopg_pool(options, postgres_url, layout):
    async with AsyncConnectionPool(postgres_url, min_size=1, kwargs=options, open=False) as pool:
        async with AsyncPostgresSaver(pool, layout=layout) as saver:
            await asyncio.gather(*(aexercise(saver, thread_id=str(n)) for n in range(3)))
            await aexercise(saver, postgres_url)
        assert not pool.closed


@pytest.mark.parametrize("pipeline", [False, True])
def test_postgres_from_conn_string(pipeline, postgres_url, layout):
    with PostgresSaver.from_conn_string(postgres_url, pipeline=pipeline, layout=layout) as saver:
        saver.setup()
        exercise(saver, postgres_url)
        assert saver.conn.execute("SELECT 1 AS one").fetchone() == {"one": 1}
    assert saver.conn.closed


@pytest.mark.parametrize("pipeline", [False, True])
async def test_async_postgres_from_conn_string(pipeline, postgres_url, layout):
    options = {"pipeline": pipeline, "layout": layout, "serde": JsonPlusSerializer()}
    async with AsyncPostgresSaver.from_conn_string(postgres_url, **options) as saver:
        assert saver.serde is options["serde"]
        await saver.setup()
        await aexercise(saver, postgres_url)
        assert await (await saver.conn.execute("SELECT 1 AS one")).fetchone() == {"one": 1}
    assert saver.conn.closed


@pool_options
def test_callers_own_pipeline(options, postgres_url):
    with psycopg.connect(postgres_url, **options) as connection, connection.pipeline() as pipe:
        exercise(PostgresSaver(connection, pipe), postgres_url)


@pool_options
async def test_callers_own_async_pipeline(options, postgres_url):
    connection = await psycopg.AsyncConnection.connect(postgres_url, **options)
    async with connection, connection.pipeline() as pipe:
        await aexercise(AsyncPostgresSaver(connection, pipe), postgres_url)


def test_a_transaction_that_nobody_would_commit_is_refused(postgres_url):
    with psycopg.connect(postgres_url) as connection:
        saver = PostgresSaver(connection)
        saver.setup()
        connection.execute("SELECT 1")
        with pytest.raises(RefusedError, match="autocommit"):
            put(saver, {"n": 1})


def test_checkpoints_join_an_explicit_transaction(postgres_url, layout):
    values = {"log": [f"entry {n} " * 50 for n in range(100)]}
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        saver = PostgresSaver(connection, layout=layout)
        # The rollback takes the new tables and pieces too, so the saver must not rely on having made them.
        with connection.transaction(force_rollback=True):
            put(saver, values)
            assert values_at(saver) == values
        assert saver.get_tuple(config()) is None
        with connection.transaction():
            put(saver, values)
    with PostgresSaver.from_conn_string(postgres_url) as other:
        assert values_at(other) == values


def dict_rows(cursor, row):
    return dict(zip([column[0] for column in cursor.description], row, strict=True))


@pytest.mark.parametrize("row_factory", [None, sqlite3.Row, dict_rows])
@pytest.mark.parametrize("isolation_level", ["", None, "IMMEDIATE"])
def test_sqlite3_connection(isolation_level, row_factory, sqlite_path):
    with closing(sqlite3.connect(sqlite_path, isolation_level=isolation_level, check_same_thread=False)) as conn:
        conn.row_factory = row_factory
        with SqliteSaver(conn) as saver:
            exercise(saver, sqlite_path)
        assert saver.conn is conn
        assert (conn.isolation_level, conn.row_factory) == (isolation_level, row_factory)
        assert not conn.in_transaction


@pytest.mark.parametrize("row_factory", [None, dict_rows])
async def test_aiosqlite_connection(row_factory, sqlite_path):
    async with aiosqlite.connect(sqlite_path) as connection:
        connection.row_factory = row_factory
        async with AsyncSqliteSaver(connection) as saver:
            await saver.setup()
            await aexercise(saver, sqlite_path)
            await asyncio.to_thread(exercise, saver, sqlite_path)
        assert saver.conn is connection
        assert not connection.in_transaction


async def test_aiosqlite_connection_that_was_never_awaited(sqlite_path):
    connection = aiosqlite.connect(sqlite_path)
    try:
        await aexercise(AsyncSqliteSaver(connection), sqlite_path)
    finally:
        await connection.close()


@pytest.mark.parametrize("in_memory", [False, True])
async def test_sqlite_from_conn_string(in_memory, sqlite_path, layout):
    target, shared = (":memory:", None) if in_memory else (sqlite_path, sqlite_path)
    with SqliteSaver.from_conn_string(target, layout=layout) as saver:
        exercise(saver, shared)
        await aexercise(saver, shared)
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        saver.conn.execute("SELECT 1")
    async with AsyncSqliteSaver.from_conn_string(target, layout=layout) as saver:
        await aexercise(saver, shared)


def test_an_open_sqlite_transaction_is_committed_as_the_official_saver_does(sqlite_path):
    with SqliteSaver.from_conn_string(sqlite_path) as saver:
        saver.conn.execute("CREATE TABLE orders (id)")
        saver.conn.execute("INSERT INTO orders VALUES (1)")
        put(saver, {"n": 1})
        assert run_sql(sqlite_path, "SELECT count(*) FROM orders, checkpoints") == [(1,)]


async def test_a_sync_call_on_the_connections_own_loop_fails_instead_of_hanging(sqlite_path):
    async with AsyncSqliteSaver.from_conn_string(sqlite_path) as saver:
        with pytest.raises(asyncio.InvalidStateError, match="async") as raised:
            saver.get_tuple(config())
        assert isinstance(raised.value, CompatError)


async def test_a_sqlite_connection_tied_to_one_thread_says_how_to_fix_it(sqlite_path):
    with closing(sqlite3.connect(sqlite_path)) as connection:
        saver = SqliteSaver(connection)
        with pytest.raises(DatabaseError, match="check_same_thread=False"):
            await asyncio.to_thread(put, saver, {"n": 1})


async def test_use_after_the_with_block_is_an_error_of_ours(kind, database):
    saver_class, async_class = (PostgresSaver, AsyncPostgresSaver)
    if kind == "sqlite":
        saver_class, async_class = SqliteSaver, AsyncSqliteSaver
    with saver_class.from_conn_string(database) as saver:
        put(saver, {"n": 1})
    with pytest.raises(DatabaseError):
        put(saver, {"n": 2})
    async with async_class.from_conn_string(database) as saver:
        await saver.setup()
    with pytest.raises(DatabaseError):
        await saver.aput(*put_arguments({"n": 3}))
    assert run_sql(database, "SELECT count(*) FROM checkpoints") == [(1,)]
