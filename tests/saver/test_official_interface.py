"""Code that was written for the official classes catches our errors, and overrides nothing in vain."""

import inspect
import sqlite3

import psycopg
import pytest
from langgraph.checkpoint import postgres, sqlite
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres import aio as postgres_aio
from langgraph.checkpoint.sqlite import aio as sqlite_aio
from psycopg_pool import ConnectionPool

from langgraph_compat import CompatError
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from tests.support import run_sql
from tests.support.savers import config, put, put_arguments

OFFICIAL = {
    PostgresSaver: postgres.PostgresSaver,
    AsyncPostgresSaver: postgres_aio.AsyncPostgresSaver,
    SqliteSaver: sqlite.SqliteSaver,
    AsyncSqliteSaver: sqlite_aio.AsyncSqliteSaver,
}
# tests/saver/test_subclasses.py shows that an override of each of these takes effect.
HONOURED = {"_cursor", "cursor", "_load_checkpoint_tuple", "MIGRATIONS", "_has_task_path", "setup", "from_conn_string"}
CALLS = [
    lambda saver: saver.get_tuple(config()),
    lambda saver: list(saver.list(config())),
    lambda saver: put(saver, {"n": [1]}),
    lambda saver: saver.put_writes(config(checkpoint_id="1"), [("n", 1)], "task"),
    lambda saver: saver.delete_thread("t"),
]


@pytest.mark.parametrize("ours", OFFICIAL)
def test_each_official_attribute_is_honoured_or_refused(ours):
    for name in set(dir(OFFICIAL[ours])) - set(dir(BaseCheckpointSaver)):
        if name in HONOURED:
            assert inspect.getattr_static(ours, name) is not None
        elif not name.startswith("__"):
            with pytest.raises(CompatError, match=name):
                type("Mine", (ours,), {name: lambda *_: None})


@pytest.mark.parametrize("ours", OFFICIAL)
async def test_an_instance_has_the_official_attributes(ours, make_database):
    database = make_database("postgres" if "Postgres" in ours.__name__ else "sqlite")
    theirs, mine = OFFICIAL[ours].from_conn_string(database), ours.from_conn_string(database)
    if ours.__name__.startswith("Async"):
        async with theirs as official, mine as saver:
            assert [name for name in vars(official) if not hasattr(saver, name)] == []
    else:
        with theirs as official, mine as saver:
            assert [name for name in vars(official) if not hasattr(saver, name)] == []


def codes(error):
    return [getattr(error, name, None) for name in ("sqlstate", "sqlite_errorcode")]


def raised(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return error
    return None


def assert_alike(error, official):
    if official is None:
        assert error is None
    else:
        assert isinstance(error, type(official)) and isinstance(error, CompatError), (error, official)
        assert codes(official) in (codes(error), [None, None])  # psycopg's pipeline can lose the server's last word


def terminate(saver, url):
    run_sql(url, f"SELECT pg_terminate_backend({saver.conn.info.backend_pid}, 10000)")


def lock_out(saver, path):
    saver.conn.execute("PRAGMA busy_timeout = 1")
    saver.blocker = sqlite3.connect(path)
    saver.blocker.execute("BEGIN IMMEDIATE")


def close_pool(saver, url):
    with ConnectionPool(url, min_size=1, kwargs={"autocommit": True}) as saver.conn:
        pass


FAULTS = {
    "postgres closed": lambda saver, _: saver.conn.close(),
    "postgres terminated": terminate,
    "postgres read-only": lambda saver, _: saver.conn.execute("SET default_transaction_read_only = on"),
    "postgres denied": lambda saver, _: saver.conn.execute("SET ROLE pg_monitor"),
    "postgres pool closed": close_pool,
    "sqlite closed": lambda saver, _: saver.conn.close(),
    "sqlite read-only": lambda saver, _: saver.conn.execute("PRAGMA query_only = on"),
    "sqlite locked": lock_out,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_matches_the_class_and_code_of_the_official_one(make_database, fault):
    database = make_database(kind := fault.split()[0])
    ours, seen = PostgresSaver if kind == "postgres" else SqliteSaver, []

    def outcome(saver_class, call):
        with saver_class.from_conn_string(database) as saver:
            saver.setup()
            FAULTS[fault](saver, database)
            error = raised(call, saver)
            if hasattr(saver, "blocker"):
                saver.blocker.close()
            return error

    for call in CALLS:
        seen.append(official := outcome(OFFICIAL[ours], call))
        assert_alike(outcome(ours, call), official)
    assert any(seen)


@pytest.mark.parametrize("ours", [AsyncPostgresSaver, AsyncSqliteSaver])
async def test_an_async_error_matches_too(make_database, ours):
    database = make_database("postgres" if ours is AsyncPostgresSaver else "sqlite")
    for call in lambda saver: saver.aget_tuple(config()), lambda saver: saver.aput(*put_arguments({"n": [1]})):
        errors = []
        for saver_class in ours, OFFICIAL[ours]:
            async with saver_class.from_conn_string(database) as saver:
                await saver.setup()
            with pytest.raises((psycopg.Error, ValueError)) as caught:
                await call(saver)
            errors.append(caught.value)
        assert_alike(*errors)


def test_an_error_at_the_start_matches_too(postgres_url, tmp_path):
    def use(saver_class, database):
        with saver_class.from_conn_string(database) as saver:
            saver.get_tuple(config())

    (text := tmp_path / "text.db").write_text("not a database " * 100)
    for ours, database in (PostgresSaver, postgres_url + "_missing"), (SqliteSaver, str(text)):
        official = raised(use, OFFICIAL[ours], database)
        assert official is not None
        assert_alike(raised(use, ours, database), official)
