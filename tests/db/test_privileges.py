"""A current schema needs no DDL, so roles and files that allow none still work."""

import sqlite3
import uuid
from contextlib import closing

import pytest
from sqlalchemy import make_url

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import CompatError, SchemaError
from langgraph_compat.sqlite import SqliteSaver
from tests.support import official_saver, run_sql
from tests.support.exercise import exercise
from tests.support.goldens import CURRENT, goldens, restore, schema_of
from tests.support.savers import put, values_at

READ_WRITE = "SELECT, INSERT, UPDATE, DELETE"


@pytest.fixture
def login(postgres_url):
    """`login(privileges)` gives the URL of a role that has them on the present tables, and nothing else."""
    role = f"role_{uuid.uuid4().hex[:12]}"
    run_sql(postgres_url, f"CREATE ROLE {role} LOGIN PASSWORD 'test'; REVOKE CREATE ON SCHEMA public FROM PUBLIC")

    def grant(privileges):
        run_sql(postgres_url, f"GRANT {privileges} ON ALL TABLES IN SCHEMA public TO {role}")
        return make_url(postgres_url).set(username=role, password="test").render_as_string(hide_password=False)

    yield grant
    run_sql(postgres_url, f"DROP OWNED BY {role}; DROP ROLE {role}")


def assert_reads_only(saver):
    saver.setup()
    assert values_at(saver) == {"n": [1]}
    with pytest.raises(CompatError, match=r"read-only|Grant"):
        put(saver, {"n": [2]})
    assert values_at(saver) == {"n": [1]}


@pytest.fixture(params=["ours", "official"])
def fill(request):
    def store(database):
        with (SQLSaver if request.param == "ours" else official_saver)(database) as saver:
            put(saver, {"n": [1]})

    return store


def test_a_role_that_may_only_change_rows(postgres_url, login, layout):
    with SQLSaver(postgres_url) as owner:
        owner.setup()
    with SQLSaver(login(READ_WRITE), layout=layout) as saver:
        saver.setup()
        exercise(saver, postgres_url)


def test_a_role_that_served_the_official_saver_serves_ours(postgres_url, login):
    before = schema_of(restore(CURRENT, postgres_url))
    with SQLSaver(login(READ_WRITE), require_encryption=False) as saver:  # some of these threads are encrypted
        exercise(saver)
    assert schema_of(postgres_url) == before


def test_a_role_that_may_only_read(postgres_url, login, fill):
    fill(postgres_url)
    with SQLSaver(login("SELECT")) as saver:
        assert_reads_only(saver)


def test_a_read_only_server(postgres_url, fill):
    fill(postgres_url)
    name = make_url(postgres_url).database
    run_sql(postgres_url, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with SQLSaver(postgres_url) as saver:
        assert_reads_only(saver)


def test_a_role_that_may_not_create_the_tables_is_told_who_can(login):
    with SQLSaver(login(READ_WRITE)) as saver, pytest.raises(SchemaError, match="migrate"):
        put(saver, {"n": 1})


def test_a_read_only_sqlite_file(sqlite_path, fill):
    fill(sqlite_path)
    with closing(sqlite3.connect(f"file:{sqlite_path}?mode=ro", uri=True)) as connection:
        assert_reads_only(SqliteSaver(connection))


def test_a_read_only_sqlite_file_from_before_task_paths(sqlite_path):
    release = "langgraph-0.6.11"
    rows = goldens(release, "sqlite")["join"]["rows"]
    with closing(sqlite3.connect(f"file:{restore(release, sqlite_path)}?mode=ro", uri=True)) as connection:
        listed = list(SqliteSaver(connection).list(thread("join")))
    assert len(listed) == len(rows["checkpoints"])
    assert sum(len(one.pending_writes) for one in listed) == len(rows["writes"])


def test_a_current_sqlite_schema_gets_no_ddl(sqlite_path):
    statements = []
    for _ in range(2):
        with SqliteSaver.from_conn_string(sqlite_path) as saver:
            statements.append(traced := [])
            saver.conn.set_trace_callback(traced.append)
            saver.setup()
            put(saver, {"n": 1})
    first, second = ({text.split()[0].upper() for text in traced} for traced in statements)
    assert "CREATE" in first
    assert "INSERT" in second
    assert not second & {"CREATE", "ALTER", "DROP"}
