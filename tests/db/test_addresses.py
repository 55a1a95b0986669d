"""A Postgres address means what it means to libpq, and no other address becomes a file or is printed."""

import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, make_url

from langgraph_compat import SQLSaver
from langgraph_compat.backends.postgres.conninfo import parse
from langgraph_compat.errors import DatabaseError, InvalidInputError
from langgraph_compat.postgres import PostgresSaver
from tests.support import PostgresServer
from tests.support.postgres import free_port
from tests.support.savers import put, values_at
from tests.support.standby import Standby

# Joined here, since a traceback quotes source lines.
SECRET = "".join(["hunter", "2"])


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "app:pw@db:5432/agents?application_name=app@host",
        "app:pw@db/agents?application_name=app@host:1/other&sslmode=require",
        "app:pw@db?application_name=app@host",
        "app@db:5432/agents?application_name=a:b@host",
        "db:5432/agents?user=app@corp&password=p@ss",
        "[::1]:5432,db2/agents?application_name=app@host",
        "app:pw@db/my%40agents",
        "app:p?s=s#@db/agents",
        "app:p%40ss+@%2Frun%2Fpostgresql/a%20b",
        "app:old@db/agents?password=n+ew&user=other",
        "app:@db/agents?ssl=true&",
        "/agents?host=/cloudsql/project:region:name",
        "/agents?host=::1&port=5433",
        "/agents?host=a&host=b",
        "/agents?host=a,b&port=1,2&application_name=a+b&sslmode=",
        "db/agents?options=-c%20search_path%3Da",
    ],
)
def test_a_url_is_read_as_libpq_reads_it(rest):
    assert parse(f"postgresql://{rest}") == conninfo_to_dict(f"postgresql://{rest}")


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+asyncpg"])
@pytest.mark.parametrize("form", ["p@{}", "{}@", "{}@s/s", "p@s?{}=1", "@:/?#[]{}", "p@{}:s", "p/{}@"])
@pytest.mark.parametrize("query", ["", "?application_name=app@host"])
def test_a_password_with_an_unescaped_at_sign_is_refused_unprinted(scheme, form, query):
    password = form.format(SECRET)
    with pytest.raises(InvalidInputError, match="write @ as %40") as raised:
        parse(f"{scheme}://app:{password}@db:5432/agents{query}")
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert parse(f"{scheme}://app:{quote(password, safe='')}@db:5432/agents{query}")["password"] == password


@pytest.mark.parametrize("password", ["p/ss", "12/ss", "50%"])
def test_only_sqlalchemy_takes_a_slash_or_a_percent_sign_unescaped(password):
    assert parse(f"postgresql+psycopg://app:{password}@db/agents")["password"] == password
    with pytest.raises(InvalidInputError, match="/ as %2F"):
        parse(f"postgresql://app:{password}@db/agents")


def test_an_unknown_option_is_named():
    with pytest.raises(InvalidInputError, match="no option 'pgbouncer'"):
        parse("postgresql://app:pw@db/agents?sslmode=require&pgbouncer=true")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("host=a:1&host=b%3A2", "host=a,b port=1,2"),
        ("host=a&host=b:2", "host=a,b port=,2"),
        ("host=a&host=b", "host=a,b port=,"),
        ("ssl=verify-full", "sslmode=verify-full"),
        ("ssl=False", "sslmode=disable"),
        ("options=-c+statement_timeout%3D5000&password=a%2Bb", "options='-c statement_timeout=5000' password=a+b"),
        ("prepared_statement_cache_size=0&timeout=2.5&database=d", "connect_timeout=3 dbname=d"),
        ("command_timeout=1.5&options=-cjit=off", "options='-c statement_timeout=1500 -cjit=off'"),
    ],
)
def test_sqlalchemys_and_asyncpgs_spellings(query, expected):
    assert parse(f"postgresql+asyncpg://?{query}") == conninfo_to_dict(expected)


def test_sqlalchemys_spellings_need_no_driver():
    assert parse("postgresql:///d?host=a:1&host=b:2&ssl=true") == conninfo_to_dict(
        "dbname=d host=a,b port=1,2 sslmode=require"
    )
    assert parse("postgresql+asyncpg://db:5432/d?application_name=a@b")["host"] == "db"


def test_a_url_object_keeps_every_character():
    odd = "a b+c@d/e?f%20&="
    url = URL.create("postgresql", odd, odd, "::1", 5, odd, {"application_name": odd, "sslkey": odd})
    expected = dict.fromkeys(["user", "password", "dbname", "application_name", "sslkey"], odd)
    assert parse(url) == expected | {"host": "::1", "port": "5"}


def test_options_reach_the_server(postgres_url):
    url = make_url(postgres_url).set(query={"options": "-c default_transaction_read_only=on"})
    for target in url, url.render_as_string(hide_password=False):
        with SQLSaver(postgres_url) as writer, SQLSaver(target) as saver:
            writer.setup()
            with pytest.raises(DatabaseError, match="read-only"):
                put(saver, {"n": 1})
    with PostgresSaver.from_conn_string(f"{postgres_url}?statement_cache_size=0&application_name=a@b") as saver:
        assert saver.conn.prepare_threshold is None
        assert saver.conn.info.parameter_status("application_name") == "a@b"


@pytest.mark.parametrize(
    "target",
    [
        f"Host=db;Database=d;Username=app;Password={SECRET}",
        f"host=db;database=d;password={SECRET}",
        f"host=db; port=5432; password={SECRET}",
        f"Driver={{PostgreSQL}};Server=db;Pwd={SECRET}",
        f"User ID=app;Password={SECRET}/x;Host=db",
        f"Host=db Password={SECRET}",
        "Data Source=agents.db",
        f'"postgresql://app:{SECRET}@db/agents"',
        f"'host=db password={SECRET}'",
        "'sqlite:///agents.db'",
        f"jdbc:postgresql://db/agents?user=app&password={SECRET}",
        "jdbc:sqlite:agents.db",
        f"DATABASE_URL=postgresql://app:{SECRET}@db/agents",
        f"//app:{SECRET}@db/agents",
        f"sqlite://app:{SECRET}/agents",
        f"postgresql://app:{SECRET}/agents",
        f"postgresql://db:5432?password=p@{SECRET}",
        f"postgresql://db?user=app@corp&password={SECRET}",
        f"//app:{SECRET}@db",
        f"sslmode=require;Host=db;Password={SECRET}",
        f"postgresql://app:{SECRET}@db/agents?aplication_name=app@host",
        f"postgresql://app:{SECRET}@db/agents?no_such=1&application_name=app@host/db",
        Path(f"postgresql://app:{SECRET}@db/agents"),
    ],
)
def test_another_kind_of_address_is_refused_unprinted(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError) as raised:
        SQLSaver(target)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_a_semicolon_can_be_in_a_password_or_a_file_name(tmp_path, monkeypatch):
    assert parse("host=db password=a;user=b") == {"host": "db", "password": "a;user=b"}
    monkeypatch.chdir(tmp_path)
    with SQLSaver("./Host=db;Database=d") as saver:
        saver.setup()
    assert (tmp_path / "Host=db;Database=d").exists()


@pytest.mark.usefixtures("postgres_server")
def test_a_list_of_standbys_is_read_but_never_stands_in_for_a_primary():
    def url(*ports):
        return f"postgresql://postgres@{','.join(f'127.0.0.1:{port}' for port in ports)}/postgres"

    with (
        PostgresServer(fsync=False, settings={"synchronous_commit": "remote_apply"}) as primary,
        Standby(primary) as standby,
        SQLSaver(url(standby.port, primary.port), retry_timeout=0.1) as writer,
    ):
        put(writer, {"n": 1})
        with PostgresSaver.from_conn_string(url(standby.port, standby.port)) as saver:
            assert values_at(saver) == {"n": 1}
        with SQLSaver(url(free_port(), standby.port)) as reader:
            assert values_at(reader) == {"n": 1}
            with pytest.raises(DatabaseError, match="Connect to the primary"):
                put(reader, {"n": 2})
            assert values_at(reader) == {"n": 1}
            primary.stop()
            with SQLSaver(url(standby.port, primary.port), retry_timeout=0.1) as newcomer:
                for saver in writer, newcomer:
                    with pytest.raises(DatabaseError, match="target_session_attrs"):
                        values_at(saver)
            standby.promote()
            put(reader, {"n": 3})
            assert values_at(reader) == values_at(writer) == {"n": 3}
