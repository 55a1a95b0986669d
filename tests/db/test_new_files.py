"""A new SQLite file is its owner's alone, and only a name that asks for memory gives a database that vanishes."""

import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from sqlalchemy import StaticPool, create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.errors import CompatError, InvalidInputError
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from tests.support.savers import put, values_at

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and locks")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[0, 0o022, 0o277])
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def modes():
    return {path.name: path.stat().st_mode & 0o777 for path in Path().iterdir()}


@contextmanager
def opened_async(kind, name):
    with asyncio.Runner() as runner:
        manager = kind.from_conn_string(name)
        yield runner.run(manager.__aenter__())
        runner.run(manager.__aexit__(None, None, None))


@contextmanager
def on_engine(url, **options):
    with SQLSaver(engine := create_engine(url, **options)) as saver:
        yield saver
    engine.dispose()


OPENERS = {
    "path": lambda: SQLSaver("a b.db"),
    "URL": lambda: SQLSaver("sqlite:///a b.db"),
    "URI": lambda: SQLSaver("file:a%20b.db"),
    "URI with options": lambda: SQLSaver(f"file://localhost{Path.cwd()}/a%20b.db?mode=rwc&cache=private#x"),
    "from_conn_string": lambda: SqliteSaver.from_conn_string("a b.db"),
    "from_conn_string, URI": lambda: SqliteSaver.from_conn_string("file:a%20b.db?cache=private"),
    "async from_conn_string": lambda: opened_async(AsyncSqliteSaver, "a b.db"),
    "engine": lambda: on_engine("sqlite:///a b.db"),
    "engine, URI": lambda: on_engine("sqlite:///file:a b.db?uri=true"),
}


@posix
@pytest.mark.parametrize("name", OPENERS)
def test_a_new_database_and_its_logs_are_private(name, umask):
    with OPENERS[name]() as saver:
        put(saver, {"n": 1})
        assert modes() == dict.fromkeys(["a b.db", "a b.db-wal", "a b.db-shm"], 0o600)


@posix
@pytest.mark.parametrize("name", OPENERS)
def test_an_existing_file_keeps_its_mode(name):
    Path("a b.db").touch()
    os.chmod("a b.db", 0o664)
    with OPENERS[name]() as saver:
        put(saver, {"n": 1})
        assert set(modes().values()) == {0o664}


@posix
def test_a_copy_a_migration_and_a_links_target_are_private():
    os.symlink("real.db", "link.db")
    with SQLSaver("link.db") as saver:
        put(saver, {"n": 1})
    copy_threads("link.db", "copy.db")
    subprocess.run([sys.executable, "-m", "langgraph_compat", "migrate", "migrated.db"], check=True, umask=0)
    assert modes() == dict.fromkeys(["real.db", "link.db", "copy.db", "migrated.db"], 0o600)


@posix
def test_creating_the_file_drops_no_lock_of_a_thread_that_opens_it_at_once():
    other = []

    def lock_once_it_exists(*_):
        if not other and os.path.exists("a.db"):
            other.append(sqlite3.connect("a.db", isolation_level=None))
            other[0].execute("BEGIN IMMEDIATE")

    sys.setprofile(lock_once_it_exists)
    try:
        with SqliteSaver.from_conn_string("a.db"):
            pass
    finally:
        sys.setprofile(None)
    with closing(other[0]):
        write = "import sqlite3; sqlite3.connect('a.db', timeout=0).execute('BEGIN IMMEDIATE')"
        assert "locked" in subprocess.run([sys.executable, "-c", write], capture_output=True, text=True).stderr


@pytest.mark.parametrize("name", ["file:a.db?mode=ro", "file:a.db?mode=rw"])
def test_a_uri_that_forbids_it_creates_no_file(name):
    with SQLSaver(name) as saver, pytest.raises(CompatError, match="unable to open"):
        saver.setup()
    assert not modes()


def test_a_source_that_is_a_uri_is_not_created():
    with pytest.raises(InvalidInputError, match="does not exist"):
        copy_threads("file:absent.db?cache=private", ":memory:")
    assert not modes()


def test_a_relative_uri_stays_where_it_was_first_opened(tmp_path, monkeypatch):
    with SQLSaver("file:a.db?cache=private") as saver:
        put(saver, {"n": 1})
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with saver:
        assert values_at(saver) == {"n": 1}


URIS = ["file:", "file://", "file://localhost", "file:?x=y", "file:?cache=shared", "file:#a.db", "file:%00a.db"]
URIS += ["file:?x=:memory:", "file:?mode=memory&mode=rwc", "file:?xmode=memory", "file://?x=y"]
URLS = ["sqlite://", "sqlite:///", "sqlite+aiosqlite://", "sqlite+aiosqlite:///", "sqlite:///file:", " sqlite:/// "]


@pytest.mark.parametrize("name", [*URIS, *URLS, make_url("sqlite://"), Path("file:")], ids=repr)
def test_an_address_without_a_file_is_refused(name):
    with pytest.raises(InvalidInputError, match="names no file"):
        SQLSaver(name)
    with pytest.raises(InvalidInputError, match="names no file"):
        copy_threads(":memory:", name)


@pytest.mark.parametrize("name", ["", " ", *URIS])
def test_from_conn_string_refuses_an_address_without_a_file(name):
    for opened in SqliteSaver.from_conn_string(name), opened_async(AsyncSqliteSaver, name):
        with pytest.raises(InvalidInputError, match="names no file"), opened:
            pass
    assert not modes()


@pytest.mark.parametrize("rest", ["", "/", "/?timeout=5", "/file:?uri=true", "/file:?cache=shared&uri=true"])
def test_an_engine_without_a_file_is_refused(rest):
    for engine in (
        create_engine(f"sqlite://{rest}", poolclass=StaticPool),
        create_async_engine(f"sqlite+aiosqlite://{rest}"),
    ):
        with pytest.raises(InvalidInputError, match="names no file"):
            SQLSaver(engine)


def test_an_engine_with_a_creator_needs_no_path():
    with on_engine("sqlite://", poolclass=StaticPool, creator=lambda: sqlite3.connect("a.db")) as saver:
        put(saver, {"n": 1})
    with SQLSaver("a.db") as saver:
        assert values_at(saver) == {"n": 1}


@pytest.mark.parametrize("name", [":memory:", "file::memory:", "file:a?mode=memory", "file:?mode=memory&cache=shared"])
def test_memory_is_given_when_asked_for(name):
    for opened in SQLSaver(name), SQLSaver("sqlite:///:memory:"), SqliteSaver.from_conn_string(name):
        with opened as saver:
            put(saver, {"n": 1})
            assert values_at(saver) == {"n": 1}
    assert not modes()


@pytest.mark.parametrize("address", ["postgresql://", "postgresql://:@:/", "postgresql+asyncpg:///", "host= ", ""])
def test_a_postgres_address_that_names_nothing_is_refused(address, monkeypatch):
    for variable in "PGHOST", "PGHOSTADDR", "PGDATABASE", "PGSERVICE":
        monkeypatch.delenv(variable, raising=False)
    for driver in "Connection", "AsyncConnection":
        monkeypatch.delattr(f"psycopg.{driver}.connect")  # a failure must not reach this machine's own server
    with pytest.raises(InvalidInputError, match=r"names no host|empty string"):
        SQLSaver(address)
    for opened in PostgresSaver.from_conn_string(address), opened_async(AsyncPostgresSaver, address):
        with pytest.raises(InvalidInputError, match="names no host"), opened:
            pass


def test_libpqs_variables_may_name_the_database(postgres_url, monkeypatch):
    url = make_url(postgres_url)
    given = {"HOST": url.host, "PORT": url.port, "USER": url.username, "PASSWORD": url.password or ""}
    for name, value in (given | {"DATABASE": url.database}).items():
        monkeypatch.setenv(f"PG{name}", str(value))
    with PostgresSaver.from_conn_string("") as saver, SQLSaver(postgres_url) as other:
        put(saver, {"n": 1})
        assert values_at(other) == {"n": 1}
