"""Subclasses, patches and attributes that applications use on the official savers, on those and on ours."""

import asyncio
import copy
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager

import aiosqlite
import psycopg
import pytest
import wrapt
from langgraph.checkpoint import postgres as official_postgres
from langgraph.checkpoint import sqlite as official_sqlite
from langgraph.checkpoint.postgres import aio as official_async_postgres
from langgraph.checkpoint.sqlite import aio as official_async_sqlite
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from sqlalchemy.ext.asyncio import create_async_engine

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import CompatError
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from tests.support import run_sql
from tests.support.agents import question, stock_agent
from tests.support.exercise import aexercise, exercise
from tests.support.goldens import schema_of
from tests.support.savers import config, put, put_arguments, values_at
from tests.support.tenants import count, create_schemas, document


def both(ours, official):
    return pytest.mark.parametrize("base", [ours, official], ids=["ours", "official"])


sync_postgres = both(PostgresSaver, official_postgres.PostgresSaver)
async_postgres = both(AsyncPostgresSaver, official_async_postgres.AsyncPostgresSaver)
sync_sqlite = both(SqliteSaver, official_sqlite.SqliteSaver)
async_sqlite = both(AsyncSqliteSaver, official_async_sqlite.AsyncSqliteSaver)
ASYNC_CLASSES = {
    "postgres": (AsyncPostgresSaver, official_async_postgres.AsyncPostgresSaver),
    "sqlite": (AsyncSqliteSaver, official_async_sqlite.AsyncSqliteSaver),
}


@pytest.mark.parametrize("scope", ["pipeline", "transaction", "no autocommit"])
async def test_a_local_setting_from_a_rewritten_cursor_holds_for_every_statement(scope, postgres_url, layout):
    class Scoped(AsyncPostgresSaver):
        @asynccontextmanager
        async def _cursor(self, *, pipeline=False):
            async with self.lock, self.conn.connection() as connection:
                block = connection.pipeline() if scope == "pipeline" else connection.transaction()
                if scope == "no autocommit":
                    block = connection.cursor()
                async with block, connection.cursor(binary=True, row_factory=dict_row) as cursor:
                    await cursor.execute("SELECT set_config('search_path', 'a', true)")
                    yield cursor

    create_schemas(postgres_url)
    options = {"autocommit": scope != "no autocommit"}
    async with AsyncConnectionPool(postgres_url, min_size=1, kwargs=options, open=False) as pool:
        saver = Scoped(pool, layout=layout)
        await saver.setup()
        await aexercise(saver)
        await saver.aput(*put_arguments(document("a"), config("document")))
        await saver.acopy_thread("document", "copy")
        await saver.aprune(["copy"])
        assert await saver.averify() == []
    with SQLSaver(postgres_url, schema="a") as other:
        assert values_at(other, config("copy")) == document("a")
    assert run_sql(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


@sync_postgres
def test_a_check_after_the_cursors_yield_undoes_the_write(base, postgres_url):
    class Fenced(base):
        is_stale = False

        @contextmanager
        def _cursor(self, *, pipeline=False):
            with super()._cursor() as cursor, cursor.connection.transaction() if pipeline else closing(cursor):
                yield cursor
                assert cursor.execute("SELECT 1 AS one").fetchone() == {"one": 1}
                if pipeline and self.is_stale:
                    raise PermissionError

    with Fenced.from_conn_string(postgres_url) as saver:
        saver.setup()
        put(saver, {"n": 1})
        saver.is_stale = True
        with pytest.raises(PermissionError):
            put(saver, {"n": 2})
        assert values_at(saver) == {"n": 1}


@sync_postgres
def test_the_cursor_serves_an_applications_own_queries(base, postgres_url):
    with ConnectionPool(postgres_url, min_size=1, kwargs={"autocommit": True}) as pool:
        (saver := base(pool)).setup()
        put(saver, {"n": 1})
        with saver._cursor(pipeline=True) as cursor:
            cursor.execute("UPDATE checkpoints SET thread_id = %s", ("moved",))
        with saver._cursor() as cursor:
            assert cursor.execute("SELECT thread_id FROM checkpoints").fetchall() == [{"thread_id": "moved"}]
        assert saver.supports_pipeline is True


@sync_postgres
def test_a_copy_has_its_own_attributes_and_connection(base, make_database):
    class Scoped(base):
        schema = "a"

        @contextmanager
        def _cursor(self, *, pipeline=False):
            with super()._cursor(pipeline=pipeline) as cursor:
                cursor.execute(f"SET search_path = {self.schema}")
                yield cursor

    create_schemas(url := make_database("postgres"))
    with Scoped.from_conn_string(url) as a, psycopg.connect(make_database("postgres"), autocommit=True) as elsewhere:
        b, c = copy.copy(a), copy.copy(a)
        b.schema, c.schema, c.conn = "b", "public", elsewhere
        for saver in (a, b, c):
            saver.setup()
            assert saver.get_tuple(config()) is None
            put(saver, {"owner": saver.schema})
        assert [values_at(saver)["owner"] for saver in (a, b, c)] == ["a", "b", "public"]


@sync_sqlite
def test_an_overridden_sqlite_cursor_chooses_the_file(base, make_database):
    class PerTenant(base):
        @contextmanager
        def cursor(self, transaction=True):
            with self.lock, closing(sqlite3.connect(self.path)) as connection:
                official_sqlite.SqliteSaver(connection).setup()
                self.conn = connection
                yield connection.cursor()
                connection.commit()

    saver, paths = PerTenant(None), [make_database("sqlite") for _ in range(2)]
    for saver.path in paths:
        put(saver, {"path": saver.path})
    saver.delete_thread("t")
    assert [count(path, "checkpoints") for path in paths] == [1, 0]


@sync_sqlite
def test_sqlite_attributes(base, sqlite_path):
    class Audited(base):
        def setup(self):
            if not self.is_setup:
                super().setup()
                self.conn.execute("CREATE TABLE audit (is_write)")

        @contextmanager
        def cursor(self, transaction=True):
            with super().cursor(transaction) as cursor:
                assert self.lock.locked()
                seen.add(transaction)
                yield cursor

    seen = set()
    with Audited.from_conn_string(sqlite_path) as saver:
        assert saver.is_setup is False
        stock_agent(saver).invoke(question("t", 0), thread("t"))
        assert (saver.is_setup, seen) == (True, {True, False})
        with saver.cursor() as cursor:
            cursor.execute("INSERT INTO audit VALUES (1)")
        assert count(sqlite_path, "audit") == 1


@async_sqlite
async def test_an_overridden_async_setup_runs_on_first_use(base, sqlite_path):
    class WithTitles(base):
        async def setup(self):
            await super().setup()
            await self.conn.execute("CREATE TABLE IF NOT EXISTS titles (title)")

    async with WithTitles.from_conn_string(sqlite_path) as saver:
        assert await saver.aget_tuple(config()) is None
        assert saver.loop is asyncio.get_running_loop()
    assert count(sqlite_path, "titles") == 0


@pytest.mark.parametrize("side", [0, 1], ids=["ours", "official"])
async def test_sync_methods_call_overridden_async_ones(side, kind, database):
    calls = []

    def audited(name):
        async def method(self, *args, **kwargs):
            calls.append(name)
            return await getattr(base, name)(self, *args, **kwargs)

        return method

    async def alist(self, *args, **kwargs):
        calls.append("alist")
        async for found in base.alist(self, *args, **kwargs):
            yield found

    def work():
        saver.put_writes(put(saver, {"n": 1}), [("n", 2)], "task")
        assert [found.pending_writes for found in saver.list(config())] == [[("task", "n", 2)]]
        saver.delete_thread("t")
        assert saver.get_tuple(config()) is None

    base, names = ASYNC_CLASSES[kind][side], ["aput", "aput_writes", "alist", "adelete_thread", "aget_tuple"]
    subclass = type("Audited", (base,), {name: audited(name) for name in names} | {"alist": alist})
    async with subclass.from_conn_string(database) as saver:
        await saver.setup()
        await asyncio.to_thread(work)
    assert calls == names


async def test_async_methods_call_overridden_sync_ones(kind, database):
    class Redacting(PostgresSaver if kind == "postgres" else SqliteSaver):
        def put(self, config, checkpoint, *rest):
            return super().put(config, checkpoint | {"channel_values": {"card": "redacted"}}, *rest)

        def list(self, config, **options):
            return iter(())

    with Redacting.from_conn_string(database) as saver:
        await saver.aput(*put_arguments({"card": "4242"}))
        assert values_at(saver) == {"card": "redacted"}
        assert [found async for found in saver.alist(None)] == []


@pytest.mark.parametrize("side", [0, 1], ids=["ours", "official"])
async def test_a_new_connection_replaces_a_closed_one_and_the_lock_keeps_the_saver_out(side, kind, database):
    def connect():
        if kind == "sqlite":
            return aiosqlite.connect(database)
        return psycopg.AsyncConnection.connect(database, autocommit=True)

    saver = ASYNC_CLASSES[kind][side](await connect())
    await saver.setup()
    await saver.conn.close()
    saver.conn = await connect()
    async with saver.lock:
        writing = asyncio.create_task(saver.aput(*put_arguments({"n": 1})))
        await asyncio.sleep(0.05)
        assert count(database, "checkpoints") == 0
    await writing
    await saver.conn.close()
    assert count(database, "checkpoints") == 1


def test_a_connection_for_each_thread(make_database):
    class PerThread(SqliteSaver):
        conn = property(lambda self: getattr(local, "conn", None), lambda self, conn: None)

    def work(path):
        with closing(sqlite3.connect(path)) as local.conn:
            for number in range(20):
                put(saver, {"n": number})

    local, saver, paths = threading.local(), None, [make_database("sqlite") for _ in range(3)]
    saver = PerThread(None)
    threads = [threading.Thread(target=work, args=(path,)) for path in paths]
    for worker in threads:
        worker.start()
    for worker in threads:
        worker.join()
    assert [count(path, "checkpoints") for path in paths] == [20] * 3


def test_the_listed_migrations_make_the_official_tables(make_database):
    urls = []
    for base in (PostgresSaver, official_postgres.PostgresSaver):
        urls.append(url := make_database("postgres"))
        for statement in base.MIGRATIONS:
            run_sql(url, statement)
    assert schema_of(urls[0]) == schema_of(urls[1])
    assert len(PostgresSaver.MIGRATIONS) == len(official_postgres.PostgresSaver.MIGRATIONS)


@async_postgres
async def test_overridden_migrations_are_run(base, postgres_url):
    class Extended(base):
        MIGRATIONS = [*base.MIGRATIONS, "ALTER TABLE checkpoints ADD made timestamptz DEFAULT now()"]  # noqa: RUF012

    for _ in range(2):
        async with Extended.from_conn_string(postgres_url) as saver:
            await saver.setup()
            await saver.aput(*put_arguments({"n": 1}))
    assert run_sql(postgres_url, "SELECT count(made), (SELECT max(v) FROM checkpoint_migrations) FROM checkpoints") == [
        (2, 10)
    ]


@async_postgres
async def test_an_overridden_row_loader_sees_each_checkpoint(base, postgres_url):
    class Tagging(base):
        async def _load_checkpoint_tuple(self, value):
            value["metadata"]["seen"] = value["thread_id"]
            return await super()._load_checkpoint_tuple(value)

    async with Tagging.from_conn_string(postgres_url) as saver:
        await saver.setup()
        await saver.aput_writes(await saver.aput(*put_arguments(document("a"))), [("n", [1])], "task")
        for found in [await saver.aget_tuple(config()), *[found async for found in saver.alist(None)]]:
            assert (found.metadata["seen"], found.checkpoint["channel_values"]) == ("t", document("a"))
            assert found.pending_writes == [("task", "n", [1])]


@pytest.mark.parametrize("name", ["SELECT_SQL", "UPSERT_CHECKPOINTS_SQL", "_dump_blobs", "_search_where"])
def test_an_override_that_would_have_no_effect_is_refused(name, postgres_url):
    with pytest.raises(CompatError, match=name):
        type("Mixed", (type("Mixin", (), {name: "mine"}), AsyncPostgresSaver), {})
    with PostgresSaver.from_conn_string(postgres_url) as saver:
        with pytest.raises(CompatError, match=name):
            setattr(saver, name, "mine")
        exercise(saver)


@sync_postgres
def test_a_hook_that_wrapt_patched_is_called(base, postgres_url):
    def traced(wrapped, instance, args, kwargs):
        calls.append(kwargs)
        return wrapped(*args, **kwargs)

    calls, patched = [], type("Patched", (base,), {})
    patched._cursor = wrapt.FunctionWrapper(base._cursor, traced)
    with patched.from_conn_string(postgres_url) as saver:
        saver.setup()
        put(saver, {"n": 1})
    assert {"pipeline": True} in calls


@sync_sqlite
def test_a_subclass_with_its_own_constructor_and_private_names(base, sqlite_path):
    class Own(base):
        _prune = _setup = _store = _put = _database = None

        def __init__(self, conn):
            self.conn, self.lock, self.is_setup = conn, threading.Lock(), False

    with closing(sqlite3.connect(sqlite_path, check_same_thread=False)) as connection:
        put(saver := Own(connection), {"n": 1})
        assert values_at(saver) == {"n": 1}
        saver.delete_thread("t")
        assert saver.get_tuple(config()) is None


@sync_sqlite
def test_an_overridden_setup_runs_once_under_the_lock(base, sqlite_path):
    class WithTitles(base):
        def setup(self):
            if not self.is_setup:
                held.append(self.lock.locked())
                time.sleep(0.05)
                super().setup()

    held = []
    with WithTitles.from_conn_string(sqlite_path) as saver, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(saver.get_tuple, [config()] * 4)) == [None] * 4
    assert held == [True]


def test_own_migrations_are_refused_where_they_would_miss_the_schema(postgres_url):
    extended = type("Extended", (PostgresSaver,), {"MIGRATIONS": [*PostgresSaver.MIGRATIONS, "SELECT 1"]})
    with pytest.raises(CompatError, match="search path"), extended.from_conn_string(postgres_url, schema="a"):
        pass


async def test_a_sync_run_that_would_block_its_overridden_writes_is_refused(sqlite_path):
    class Audited(AsyncSqliteSaver):
        async def aput(self, *args):
            return await super().aput(*args)

    engine = create_async_engine(f"sqlite+aiosqlite:///{sqlite_path}")
    agent = stock_agent(Audited(engine))
    with pytest.raises(asyncio.InvalidStateError):
        agent.invoke(question("t", 0), thread("t"))
    assert len((await asyncio.to_thread(agent.invoke, question("t", 0), thread("t")))["messages"]) == 4
    await engine.dispose()


@pytest.mark.parametrize("keeps", [lambda step: step % 3 == 0, lambda step: step != -1, lambda step: step % 5 == 3])
def test_a_put_that_skips_checkpoints_stores_what_the_official_one_does(keeps, sqlite_path):
    def history(base, thread_id):
        class Skipping(base):
            def put(self, given, checkpoint, metadata, versions):
                place = {key: given["configurable"].get(key) for key in ("thread_id", "checkpoint_ns", "checkpoint_id")}
                if keeps(metadata["step"]):
                    return super().put(given, checkpoint, metadata, versions)
                return {"configurable": place | {"checkpoint_id": checkpoint["id"]}}

        with Skipping.from_conn_string(sqlite_path) as saver:
            for turn in range(3):
                stock_agent(saver).invoke(question("t", turn), thread(thread_id))
            return [found.metadata["step"] for found in saver.list(thread(thread_id))]

    assert history(SqliteSaver, "ours") == history(official_sqlite.SqliteSaver, "official") != []
