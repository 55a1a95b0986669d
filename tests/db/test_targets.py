"""Everything that `SQLSaver` takes as a database, for sync and async callers."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from psycopg.conninfo import make_conninfo
from sqlalchemy import StaticPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from langgraph_compat import SQLSaver
from langgraph_compat.errors import CompatError, InvalidInputError
from tests.support.exercise import aexercise, exercise
from tests.support.savers import config, put, values_at


def engine_url(database, driver):
    if "sqlite" in driver:
        return f"sqlite+{driver}:///{database}"
    return make_url(database).set(drivername=f"postgresql+{driver}")


def with_scheme(scheme):
    return lambda url: f"{scheme}://{url.partition('://')[2]}"


SPELLINGS = {
    "postgres://": ("postgres", with_scheme("postgres")),
    "postgresql+psycopg://": ("postgres", with_scheme("postgresql+psycopg")),
    "postgresql+asyncpg://": ("postgres", with_scheme("postgresql+asyncpg")),
    "libpq": ("postgres", lambda url: make_conninfo(url, application_name="a b")),
    "URL object": ("postgres", make_url),
    "Path": ("sqlite", Path),
    "sqlite:///": ("sqlite", "sqlite:///{}".format),
    "sqlite+aiosqlite:///": ("sqlite", "sqlite+aiosqlite:///{}".format),
}
SHARED = {
    "postgres": ("postgres", str),
    "psycopg engine": ("postgres", lambda url: create_engine(engine_url(url, "psycopg"))),
    "async psycopg engine": ("postgres", lambda url: create_async_engine(engine_url(url, "psycopg"))),
    "asyncpg engine": ("postgres", lambda url: create_async_engine(engine_url(url, "asyncpg"))),
    "sqlite": ("sqlite", str),
    "sqlite engine": ("sqlite", lambda path: create_engine(engine_url(path, "pysqlite"))),
    "aiosqlite engine": ("sqlite", lambda path: create_async_engine(engine_url(path, "aiosqlite"))),
    "memory": (None, lambda _: ":memory:"),
    "memory engine": (
        None,
        lambda _: create_engine("sqlite:///:memory:", poolclass=StaticPool, connect_args={"check_same_thread": False}),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_reaches_the_same_database(name, make_database):
    kind, spell = SPELLINGS[name]
    database = make_database(kind)
    with SQLSaver(spell(database)) as saver, SQLSaver(database) as other:
        put(saver, {"n": [1]})
        assert values_at(other) == {"n": [1]}


@pytest.mark.parametrize("name", SHARED)
def test_one_saver_serves_threads_and_event_loops(name, layout, make_database):
    kind, make_target = SHARED[name]
    database = kind and make_database(kind)
    target = make_target(database)

    async def two_at_once(prefix):
        await asyncio.gather(aexercise(saver, thread_id=f"{prefix}1"), aexercise(saver, thread_id=f"{prefix}2"))

    with SQLSaver(target, layout=layout) as saver, ThreadPoolExecutor(4) as threads:
        jobs = [threads.submit(exercise, saver, thread_id=prefix) for prefix in "ab"]
        jobs += [threads.submit(asyncio.run, two_at_once(prefix)) for prefix in "cd"]
        for job in jobs:
            job.result()
        asyncio.run(aexercise(saver, database))  # The loops that it first met are closed by now.
    if not isinstance(target, str):
        getattr(target, "sync_engine", target).dispose()


def test_a_lent_engine_is_left_as_it_was(kind, database):
    engine = create_engine(engine_url(database, "psycopg" if kind == "postgres" else "pysqlite"), pool_size=1)
    pool = engine.pool
    with SQLSaver(engine) as saver:
        put(saver, {"n": 1})
    assert engine.pool is pool
    assert (pool.checkedin(), pool.checkedout()) == (1, 0)
    with engine.connect() as connection:
        connection.execute(text("DELETE FROM checkpoints"))
        connection.rollback()  # Does nothing if the saver left the connection in autocommit.
        assert connection.scalar(text("SELECT count(*) FROM checkpoints")) == 1
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg", "aiosqlite"])
async def test_an_async_engine_is_shared_with_its_owner(driver, make_database):
    database = make_database("sqlite" if driver == "aiosqlite" else "postgres")
    engine = create_async_engine(engine_url(database, driver))
    async with engine.connect() as connection:
        assert await connection.scalar(text("SELECT 1")) == 1
    async with SQLSaver(engine) as saver:
        await aexercise(saver, database)
        put(saver, {"n": 1})
    async with engine.connect() as connection:
        assert await connection.scalar(text("SELECT count(*) FROM checkpoints")) == 1
    await engine.dispose()


def test_nothing_is_opened_before_first_use(tmp_path):
    with SQLSaver(tmp_path / "later.db") as saver:
        assert not list(tmp_path.iterdir())
        saver.setup()
        assert (tmp_path / "later.db").exists()


def test_memory_savers_are_separate():
    with SQLSaver(":memory:") as one, SQLSaver(":memory:") as other:
        put(one, {"n": 1})
        assert other.get_tuple(config()) is None


@pytest.mark.parametrize("name", ["a b.db", "50%25?x=1#é.db", "user=ann.db"])
def test_a_file_name_is_taken_literally(name, tmp_path):
    with SQLSaver(str(tmp_path / name)) as saver:
        put(saver, {"n": 1})
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    "target",
    [
        None,
        7,
        "",
        "mysql://app:hunter2@localhost/agents",
        "postgresql:/app:hunter2@localhost/agents",
        "password=hunter2 no_such_option=1",
        "missing-folder/agents.db",
        ".",
    ],
)
def test_a_bad_target_is_refused_without_its_password(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError) as raised:
        SQLSaver(target).setup()
    assert "hunter2" not in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_an_unknown_layout_is_refused_with_the_choices():
    with pytest.raises(InvalidInputError, match="compact"):
        SQLSaver(":memory:", layout="tiny")


def test_a_refused_login_names_the_database_and_not_the_password(postgres_url):
    url = make_url(postgres_url).set(username="nobody_here", password="hunter2")
    with SQLSaver(url.render_as_string(hide_password=False)) as saver:
        with pytest.raises(CompatError, match=url.database) as raised:
            saver.get_tuple(config())
        assert "hunter2" not in f"{raised.value} {raised.value.__cause__} {saver!r}"


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes\n" * 100)
    with SQLSaver(path) as saver, pytest.raises(CompatError, match="not a SQLite database"):
        put(saver, {"n": 1})
    assert path.read_text() == "my notes\n" * 100
