"""Each database error gets the advice that fits it, and keeps the driver's error as a printable cause."""

import asyncio
import sqlite3
import traceback
import uuid
from contextlib import closing

import psycopg
import psycopg_pool
import pytest
from sqlalchemy import NullPool, create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from langgraph_compat import SQLSaver
from langgraph_compat.db import driver_errors
from langgraph_compat.errors import DatabaseError
from tests.support import connect, run_sql
from tests.support.postgres import free_port
from tests.support.savers import config, put

# Joined here, since a traceback quotes source lines.
PRIVATE = "-".join(["private", "words"])


def printed(error):
    return "".join(traceback.format_exception(error))


def explained(action, *secrets, lent=False):
    with pytest.raises(DatabaseError) as raised, driver_errors.translate_errors("it", secrets, lent=lent):
        action()
    return raised.value


def through_engine(url, driver, statements, **options):
    """Runs the statements through SQLAlchemy, with a stored value for each `?`."""

    async def run():
        engine = create_async_engine(url.replace("://", f"+{driver}://"), poolclass=NullPool, connect_args=options)
        async with engine.connect() as connection:
            for text in statements:
                mark = "$1" if driver == "asyncpg" else "%s"
                await connection.exec_driver_sql(text.replace("?", mark), (PRIVATE,) * text.count("?"))

    asyncio.run(run())


@pytest.fixture
def role(postgres_url):
    name = f"role_{uuid.uuid4().hex[:12]}"
    run_sql(postgres_url, f"CREATE ROLE {name} LOGIN")
    yield name
    run_sql(postgres_url, f"DROP OWNED BY {name}; DROP ROLE {name}")


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_each_rejected_statement_has_its_own_advice(postgres_url, role, driver):
    run_sql(
        postgres_url,
        "CREATE TABLE notes (note text CHECK (note = '')); CREATE TABLE busy (); CREATE SCHEMA closed;"
        "CREATE TABLE fenced (note text); ALTER TABLE fenced ENABLE ROW LEVEL SECURITY;"
        f"GRANT ALL ON fenced TO {role}",
    )
    as_role = f"SET ROLE {role}"
    cases = [
        ("57014", "statement_timeout", "SET statement_timeout = 100", "SELECT pg_sleep(9), ?::text"),
        ("55P03", "lock_timeout", "SET lock_timeout = 10", "SELECT FROM busy"),
        ("3F000", "search_path", "SET search_path = ''", "CREATE TABLE other ()"),
        ("42501", "Check the policy", as_role, "INSERT INTO fenced VALUES (?)"),
        ("42501", "USAGE on the schema", as_role, "SELECT FROM closed.notes"),
        ("42501", "SELECT, INSERT", as_role, "SELECT FROM notes"),
        ("42501", "owner may", as_role, "ALTER TABLE notes ADD more int"),
        ("23514", "constraint or a trigger", "INSERT INTO notes VALUES (?)"),
        ("22P02", "cannot take a value", "SELECT ?::text::int"),
        ("22P02", "cannot take a value", "SELECT ?::text::json"),
    ]
    with connect(postgres_url) as blocker, blocker.transaction():
        blocker.execute("LOCK busy")
        for state, advice, *statements in cases:
            error = explained(lambda: through_engine(postgres_url, driver, statements))  # noqa: B023
            assert advice in str(error) and "is up" not in str(error)
            assert type(error.__cause__).__module__.startswith(driver)
            assert error.__cause__.sqlstate == driver_errors.code(error.__context__) == state
            assert PRIVATE not in printed(error) + printed(error.__context__)


def test_asyncpgs_own_errors(postgres_url):
    slow = explained(lambda: through_engine(postgres_url, "asyncpg", ["SELECT pg_sleep(9)"], command_timeout=0.2))
    assert "command_timeout" in str(slow) and not driver_errors.is_disconnect(slow.__cause__)
    mistyped = explained(lambda: through_engine(postgres_url, "asyncpg", ["SELECT ?::bytea"]))
    assert PRIVATE not in printed(mistyped)


def test_an_exhausted_or_closed_pool(postgres_url):
    with psycopg_pool.ConnectionPool(postgres_url, min_size=1, max_size=1, timeout=0.05) as pool:
        pool.wait()
        with pool.connection():
            assert "max_size" in str(explained(pool.getconn, lent=True))
    assert "Open the pool" in str(explained(pool.getconn, lent=True))
    engine = create_engine(postgres_url.replace("://", "+psycopg://"), pool_size=1, max_overflow=0, pool_timeout=0.01)
    with engine.connect():
        assert "`pool_size`" in str(explained(engine.connect))
        assert "`pool_timeout`" in str(explained(engine.connect, lent=True))
    engine.dispose()


def test_a_locked_file_names_the_setting_that_applies(sqlite_path):
    with connect(sqlite_path) as blocker, closing(sqlite3.connect(sqlite_path, timeout=0)) as waiter:
        blocker.execute("BEGIN IMMEDIATE")
        own, lent = (explained(lambda: waiter.execute("BEGIN IMMEDIATE"), lent=lent) for lent in (False, True))
    assert "busy_timeout" in str(own)
    assert "`timeout`" in str(lent) and "busy_timeout" not in str(lent)
    assert lent.__cause__.sqlite_errorname == "SQLITE_BUSY"


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_login_that_is_refused_for_good_is_no_disconnect(postgres_server, postgres_url, role, driver):
    url = make_url(postgres_url)

    def refusal(target, **options):
        error = explained(lambda: through_engine(target.render_as_string(False), driver, [], **options))
        assert not driver_errors.is_disconnect(error.__cause__)
        assert "is up" not in str(error)
        return str(error)

    assert "create the database" in refusal(url.set(database="absent"))
    assert "user name" in refusal(url.set(username="absent"))
    if driver == "psycopg":
        assert "Correct that option" in refusal(url, options="-c absent=1")
        assert "Correct that option" in refusal(url, sslmode="sometimes")
    assert "sslmode" in refusal(url, **{"sslmode" if driver == "psycopg" else "ssl": "require"})
    postgres_server.execute(f"REVOKE CONNECT ON DATABASE {url.database} FROM PUBLIC")
    assert "CONNECT" in refusal(url.set(username=role))
    postgres_server.execute(f"ALTER ROLE {role} NOLOGIN")
    assert "LOGIN" in refusal(url.set(username=role))
    postgres_server.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS false")
    try:
        assert "ALLOW_CONNECTIONS" in refusal(url)
    finally:
        postgres_server.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS true")


def test_every_hosts_error_is_shown(postgres_url):
    url, dead = make_url(postgres_url), free_port()
    hosts = f"host={url.host},127.0.0.1 port={url.port},{dead} user=absent"
    with SQLSaver(hosts) as saver, pytest.raises(DatabaseError, match=f'"absent".*{dead}.*refused.*user name'):
        saver.setup()
    down = explained(lambda: psycopg.connect(f"host=127.0.0.1,127.0.0.1 port={dead},{free_port()}"))
    assert "is up" in str(down) and driver_errors.is_disconnect(down.__cause__)


def test_a_password_that_is_also_a_name_is_not_pointed_out(postgres_url):
    def told(password):
        url = make_url(postgres_url).set(username="absent", password=password)
        with SQLSaver(url) as saver, pytest.raises(DatabaseError) as raised:
            saver.setup()
        return str(raised.value), str(raised.value.__cause__)

    assert told("absent") == told("role") == told("unrelated")


def test_a_connection_string_that_does_not_parse_is_not_quoted():
    error = explained(lambda: psycopg.connect(f"postgresql://app:{PRIVATE}%@127.0.0.1:{free_port()}/agents"))
    assert PRIVATE not in printed(error)


def test_the_cause_of_a_rejected_put_has_its_fields_but_does_not_print_the_row(postgres_url):
    with SQLSaver(postgres_url) as saver:
        saver.setup()
        run_sql(postgres_url, "ALTER TABLE checkpoints ADD CONSTRAINT never CHECK (false)")
        with pytest.raises(DatabaseError) as raised:
            put(saver, {}, config(), {"note": PRIVATE})
    assert isinstance(raised.value.__cause__, psycopg.errors.CheckViolation)
    assert raised.value.__cause__.diag.constraint_name == "never"
    assert PRIVATE not in printed(raised.value)
