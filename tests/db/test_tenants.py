"""Tenants never share rows, whether schemas, a schema map or row-level security keep them apart."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool
from sqlalchemy import create_engine, event, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import InvalidInputError, LockLostError, LockTimeoutError, SchemaError
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from tests.support import official_saver, run_sql
from tests.support.agents import converse, question, stock_agent
from tests.support.cli import run
from tests.support.savers import config, put, put_arguments, values_at
from tests.support.tenants import as_tenant, count, create_schemas, document, role, tenant, with_path
from tests.support.workload import ENTRIES_PER_TURN, WithTranscript, build, stored_length, take_turn

EXTRA = ("compat_pieces", "compat_transcripts", "compat_transcript_entries")
OFFICIAL = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")


def engine_url(url, driver="psycopg"):
    parsed = make_url(url).set(drivername=f"postgresql+{driver}")
    return parsed.difference_update_query(["sslmode"]) if driver == "asyncpg" else parsed


def as_first_release(url, schema="public"):
    run_sql(url, f"COMMENT ON TABLE {schema}.compat_schema_version IS NULL")


@pytest.mark.parametrize("first", [official_saver, SQLSaver])
@pytest.mark.parametrize("open_saver", [SQLSaver, PostgresSaver.from_conn_string])
def test_setup_makes_a_tenants_tables_although_public_has_some(first, open_saver, postgres_url, layout):
    create_schemas(postgres_url)
    with first(postgres_url) as public:
        put(public, document("public"))
    for name in "ab":
        with open_saver(with_path(postgres_url, f"{name},public"), layout=layout) as saver:
            saver.setup()
            assert saver.get_tuple(config()) is None
            put(saver, document(name))
    for name in ("a", "b", "public"):
        with SQLSaver(postgres_url, schema=name) as saver:
            assert values_at(saver) == document(name)


def test_first_use_makes_a_tenants_tables_unless_that_could_hide_threads(make_database):
    for first in (SQLSaver, official_saver):
        create_schemas(url := make_database("postgres"))
        with first(url) as public:
            put(public, document("public"))
        with SQLSaver(with_path(url, "a,public")) as saver:
            if first is SQLSaver:
                assert saver.get_tuple(config()) is None
            else:
                with pytest.raises(SchemaError, match=r"migrate DB --schema a.*schema='public'"):
                    saver.get_tuple(config())


def test_a_drop_in_without_setup_follows_the_search_path_as_the_official_one_does(postgres_url, layout):
    create_schemas(postgres_url)
    with official_saver(postgres_url) as official:
        put(official, document("public"))
    with PostgresSaver.from_conn_string(with_path(postgres_url, "a,public"), layout=layout) as saver:
        assert values_at(saver) == document("public")
        put(saver, document("more"), config("more"))
    assert run_sql(postgres_url, "SELECT count(*) FROM pg_tables WHERE schemaname = 'a'") == [(0,)]


def test_official_tenants_do_not_share_our_tables_in_public(postgres_url):
    create_schemas(postgres_url)
    with SQLSaver(postgres_url) as public:
        public.setup()
    urls = {name: with_path(postgres_url, f"{name},public") for name in "ab"}
    for name, url in urls.items():
        with official_saver(url), SQLSaver(url, layout="compact") as saver:
            put(saver, document(name))
    with SQLSaver(urls["a"]) as a, SQLSaver(urls["b"]) as b:
        b.delete_thread("t")
        assert values_at(a) == document("a")
    assert count(postgres_url, "public.compat_pieces") == 0


def leave_in_public(postgres_url):
    """As release 0.1.0 left tenants that had only the official tables. Returns how many rows are each one's."""
    create_schemas(postgres_url)
    with SQLSaver(postgres_url) as public:
        public.setup()
    own = {}
    for name in "ab":
        with SQLSaver(postgres_url, schema=name, layout="compact") as saver:
            put(saver, document(name))
            take_turn(build(saver, WithTranscript), "chat")
        own[name] = [count(postgres_url, f"{name}.{table}") for table in EXTRA]
        for table in EXTRA:
            run_sql(postgres_url, f"INSERT INTO {table} SELECT * FROM {name}.{table} ON CONFLICT DO NOTHING")
        gone = (*EXTRA, "compat_thread_locks", "compat_runs", "compat_schema_version")
        run_sql(postgres_url, f"DROP TABLE {', '.join(f'{name}.{table}' for table in gone)}")
    as_first_release(postgres_url)
    return own


def test_a_delete_in_public_spares_what_tenants_left_there(postgres_url):
    leave_in_public(postgres_url)
    with SQLSaver(postgres_url, layout="compact") as public:
        for _ in range(2):
            put(public, document("public"))
        put(public, document("public"), config("only here"))
        public.delete_thread("only here")
        for name in "ab":
            for remove in (public.delete_thread, lambda thread_id: public.prune([thread_id])):
                with pytest.raises(SchemaError, match=f"migrate DB --schema {name}"):
                    remove("t")
            # An administrator's search path need not hold the shared schema.
            run("migrate", with_path(postgres_url, "pg_catalog"), "--schema", name)
        public.delete_thread("t")
        public.delete_thread("chat")
    for name in "ab":
        with SQLSaver(postgres_url, schema=name) as saver:
            assert values_at(saver) == document(name)
            assert stored_length(build(saver, WithTranscript), "chat") == ENTRIES_PER_TURN


def test_a_mapped_schema_that_had_tables_does_not_hide_threads_in_public(postgres_url):
    for schema in ("public", "a"):
        with SQLSaver(postgres_url, schema=schema) as saver:
            put(saver, document(schema), config(schema))
        as_first_release(postgres_url, schema)
    engine = create_engine(engine_url(postgres_url), execution_options={"schema_translate_map": {None: "a"}})
    with SQLSaver(engine) as saver:
        with pytest.raises(SchemaError, match="would vanish from view"):
            saver.get_tuple(config("public"))
        run("migrate", postgres_url, "--schema", "a")
        assert values_at(saver, config("a")) == document("a")
    engine.dispose()


def test_pieces_and_transcripts_left_in_public_are_brought_to_their_tenant(postgres_url):
    own = leave_in_public(postgres_url)
    for name in "ba":
        with SQLSaver(with_path(postgres_url, f"{name},public")) as saver:
            assert values_at(saver) == document(name)
            assert stored_length(build(saver, WithTranscript), "chat") == ENTRIES_PER_TURN
            assert saver.verify() == []
            assert [count(postgres_url, f"{name}.{table}") for table in EXTRA] == own[name]
            saver.delete_thread("t")


@pytest.mark.parametrize("way", ["search path", "schema map"])
def test_threads_that_the_first_release_put_in_public_are_not_hidden(way, postgres_url):
    create_schemas(postgres_url)
    with SQLSaver(postgres_url, layout="compact") as saver:
        put(saver, document("a"))
    as_first_release(postgres_url)
    engine = create_engine(engine_url(postgres_url), execution_options={"schema_translate_map": {None: "a"}})
    with SQLSaver(engine if way == "schema map" else with_path(postgres_url, "a,public")) as saver:
        with pytest.raises(SchemaError, match="copy DB DB --source-schema public --target-schema a --thread ID"):
            saver.setup()
        run("copy", postgres_url, postgres_url, "--source-schema", "public", "--target-schema", "a", "--thread", "t")
        saver.setup()
        assert values_at(saver) == document("a")
    engine.dispose()


def test_a_schema_map_is_refused_on_sqlite(sqlite_path):
    engine = create_engine(f"sqlite:///{sqlite_path}").execution_options(schema_translate_map={None: "a"})
    with pytest.raises(InvalidInputError, match="schema_translate_map"):
        put(SQLSaver(engine), {"n": 1})
    engine.dispose()


class TenantPool(AsyncConnectionPool):
    @asynccontextmanager
    async def connection(self, timeout=None):
        async with super().connection(timeout) as connection:
            local = not connection.autocommit
            await connection.execute("SELECT set_config('search_path', %s, %s)", (f"{tenant.get()},public", local))
            yield connection


class TenantCursor(AsyncPostgresSaver):
    @asynccontextmanager
    async def _cursor(self, *, pipeline=False):
        async with super()._cursor(pipeline=pipeline) as cursor:
            await cursor.execute(f"SET search_path = {tenant.get()}, public")
            yield cursor


async def one_saver_for_all(stack, way, url, layout):
    if "pool" in way:
        pool = TenantPool(url, min_size=2, open=False, kwargs={"autocommit": "autocommit" in way})
        return AsyncPostgresSaver(await stack.enter_async_context(pool), layout=layout)
    if way == "cursor":
        return await stack.enter_async_context(TenantCursor.from_conn_string(url, layout=layout))
    driver, hook = way.split()
    engine = create_async_engine(engine_url(url, driver))
    stack.push_async_callback(engine.dispose)
    hooks = {
        "begin": lambda connection: connection.exec_driver_sql(f"SET LOCAL search_path = {tenant.get()}, public"),
        "checkout": lambda dbapi, *_: dbapi.cursor().execute(f"SET search_path = {tenant.get()}, public"),
        "engine_connect": lambda connection: connection.execution_options(schema_translate_map={None: tenant.get()}),
    }
    event.listen(engine.sync_engine, hook, hooks[hook])
    return await stack.enter_async_context(SQLSaver(engine, layout=layout))


WAYS = ["pool", "autocommit pool", "cursor", "asyncpg begin", "asyncpg checkout", "asyncpg engine_connect"]


@pytest.mark.parametrize("way", [*WAYS, "psycopg begin", "psycopg checkout"])
async def test_one_saver_serves_tenants_with_the_same_thread_id(way, postgres_url, layout):
    async def converse(name):
        with as_tenant(name):
            async with saver.alock_thread("t", timeout=0):
                await agent.ainvoke({"messages": [f"I am {name}"]}, thread("t"))
                await asyncio.sleep(0.05)
            await saver.aput(*put_arguments(document(name), config("document")))

    create_schemas(postgres_url)
    with SQLSaver(postgres_url) as public:
        public.setup()
    async with AsyncExitStack() as stack:
        saver = await one_saver_for_all(stack, way, postgres_url, layout)
        agent = stock_agent(saver)
        for name in "ab":
            with as_tenant(name):
                await saver.asetup()
        await asyncio.gather(converse("a"), converse("b"))
        with as_tenant("b"):
            await saver.adelete_thread("document")
            assert [found.thread_id for found in await saver.alist_threads()] == ["t"]
        assert (await saver.aget_tuple(config("document"))).checkpoint["channel_values"] == document("a")
    for name in "ab":
        with SQLSaver(postgres_url, schema=name) as own:
            messages = stock_agent(own).get_state(thread("t")).values["messages"]
            assert (len(messages), messages[0].content) == (4, f"I am {name}")
            assert own.verify() == []
    assert [count(postgres_url, f"public.{table}") for table in (*OFFICIAL, *EXTRA)] == [0] * 6


def test_a_lock_stays_with_its_tenant_when_the_search_path_changes(postgres_url):
    create_schemas(postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as connection, SQLSaver(postgres_url, schema="a") as rival:
        saver = PostgresSaver(connection)
        for name in "ba":
            connection.execute(f"SET search_path = {name}")
            saver.setup()
        with saver.lock_thread("t", lease=0.4):
            connection.execute("SET search_path = b")
            with pytest.raises(LockLostError, match="another tenant"), saver.lock_thread("t"):
                pass
            time.sleep(0.6)
            with pytest.raises(LockTimeoutError), rival.lock_thread("t", timeout=0):
                pass
    assert count(postgres_url, "a.compat_thread_locks") == 0


@contextmanager
def secured(url, tables, keyed=(), **options):
    """A saver whose engine's `begin` hook sets a role and a tenant, which policies on `tables` read."""
    with role(url) as name:
        run_sql(url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {name}")
        for table in tables:
            run_sql(
                url,
                f"ALTER TABLE {table} ADD tenant text DEFAULT current_setting('app.tenant', true), "
                "ENABLE ROW LEVEL SECURITY; "
                f"CREATE POLICY own ON {table} USING (tenant = current_setting('app.tenant'))",
            )
        for table in keyed:
            [(key,)] = run_sql(
                url, f"SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = '{table}_pkey'"
            )
            run_sql(url, f"ALTER TABLE {table} DROP CONSTRAINT {table}_pkey, ADD {key[:-1]}, tenant)")
        engine = create_engine(engine_url(url))

        @event.listens_for(engine, "begin")
        def enter_tenant(connection):
            connection.exec_driver_sql(f"SET LOCAL ROLE {name}")
            connection.exec_driver_sql(f"SELECT set_config('app.tenant', '{tenant.get()}', true)")

        try:
            yield SQLSaver(engine, **options)
        finally:
            engine.dispose()


def test_row_level_security_applies_to_every_call(postgres_url, layout):
    with SQLSaver(postgres_url) as owner:
        owner.setup()
    extra = EXTRA if layout == "compact" else ()
    with secured(postgres_url, (*OFFICIAL, *extra), extra, layout=layout) as saver:
        for name in "ab":
            with as_tenant(name):
                stock_agent(saver).invoke(question("t", 0), thread(name))
                put(saver, document(name))
        with as_tenant("b"):
            saver.delete_thread("t")
        assert {found.config["configurable"]["thread_id"] for found in saver.list(None)} == {"a", "t"}
        assert values_at(saver) == document("a")
        assert saver.verify() == []
        assert saver.stats().threads == 2


@pytest.mark.parametrize("extra", [(), EXTRA], ids=["no policy", "tenant outside the key"])
def test_compact_values_are_refused_where_row_level_security_would_not_part_them(extra, postgres_url):
    with SQLSaver(postgres_url) as owner:
        owner.setup()
    refused = pytest.raises(SchemaError, match="same policy")
    with secured(postgres_url, (*OFFICIAL, *extra), layout="compact") as saver, refused:
        put(saver, document("a"))
    assert count(postgres_url, "compat_pieces") == count(postgres_url, "checkpoints") == 0


def test_a_tenant_cannot_delete_pieces_that_no_policy_guards(postgres_url):
    with SQLSaver(postgres_url, layout="compact") as owner:
        put(owner, document("a"))
    with secured(postgres_url, OFFICIAL) as saver:
        for table in OFFICIAL:
            run_sql(postgres_url, f"UPDATE {table} SET tenant = 'a'")
        with as_tenant("b"), pytest.raises(SchemaError, match="same policy"):
            saver.delete_thread("t")
        assert values_at(saver) == document("a")


@pytest.mark.parametrize("way", [*WAYS, "psycopg checkout"])
async def test_a_tenant_reclaims_its_space(way, postgres_url):
    create_schemas(postgres_url)
    file_of = "SELECT pg_relation_filenode('a.checkpoints')"
    async with AsyncExitStack() as stack:
        saver = await one_saver_for_all(stack, way, postgres_url, "python")
        await saver.asetup()
        before = run_sql(postgres_url, file_of)
        await saver.areclaim_space()
        assert run_sql(postgres_url, file_of) != before


async def test_a_cancelled_call_does_not_follow_its_connection_to_the_next_tenant(postgres_url):
    create_schemas(postgres_url)
    async with await psycopg.AsyncConnection.connect(postgres_url, autocommit=True) as connection:
        saver = AsyncPostgresSaver(connection)
        for name in "ba":
            await connection.execute(f"SET search_path = {name}")
            await saver.setup()
            await saver.aput(*put_arguments(document(name)))
        async with saver.lock:
            calls = [saver.adelete_thread("t"), saver.aput(*put_arguments(document("a"), config("new")))]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*calls), 0.05)
            await connection.execute("SET search_path = b")
        await asyncio.sleep(0.1)
        assert [found.thread_id for found in await saver.alist_threads()] == ["t"]


FROZEN = """
CREATE FUNCTION {0}.frozen() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'frozen'; END$$;
CREATE TRIGGER frozen BEFORE INSERT ON {0}.checkpoints EXECUTE FUNCTION {0}.frozen()"""


@pytest.mark.parametrize("change", ["search path", "role and search path", "policy", "dropped schema"])
def test_a_compact_write_notices_that_its_connection_leads_elsewhere(change, postgres_url):
    create_schemas(postgres_url)
    with role(postgres_url) as name, psycopg.connect(postgres_url, autocommit=True) as connection:
        saver = PostgresSaver(connection, layout="compact")
        for schema in "ba":
            connection.execute(f"SET search_path = {schema}")
            saver.setup()
        converse(stock_agent(saver), 2, "first")
        pieces = count(postgres_url, "a.compat_pieces")
        connection.execute(FROZEN.format("a") if change != "policy" else "")
        for schema in "ab" if change == "policy" else "b":
            connection.execute(f"GRANT USAGE ON SCHEMA {schema} TO {name}")
            connection.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {name}")
        if change == "policy":
            connection.execute("ALTER TABLE checkpoints ENABLE ROW LEVEL SECURITY")
            connection.execute(f"CREATE POLICY everyone ON checkpoints USING (true); SET ROLE {name}")
            with pytest.raises(SchemaError, match="same policy"):
                put(saver, document("b"))
        else:
            connection.execute("SET search_path = b")
            connection.execute(
                {"role and search path": f"SET ROLE {name}", "dropped schema": "DROP SCHEMA a CASCADE"}.get(change, "")
            )
            saver.get_tuple(config("second"))
            put(saver, document("b"), config("second"))
            with SQLSaver(postgres_url, schema="b") as other:
                assert values_at(other, config("second")) == document("b")
        assert change == "dropped schema" or count(postgres_url, "a.compat_pieces") == pieces


def test_a_compact_write_does_not_use_tables_that_its_prepared_statement_found_earlier(postgres_url):
    create_schemas(postgres_url)
    with psycopg.connect(with_path(postgres_url, "a,public"), autocommit=True) as connection:
        saver = PostgresSaver(connection, layout="compact")
        for schema in "public", "a":
            with SQLSaver(postgres_url, schema=schema) as other:
                other.setup()
            for number in range(8):
                put(saver, document(schema), config(f"{schema} {number}"))
            with SQLSaver(postgres_url, schema=schema) as other:
                assert [values_at(other, config(f"{schema} {n}")) for n in range(8)] == [document(schema)] * 8
