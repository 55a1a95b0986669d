"""Creating, adopting and refusing schemas, beside the official `setup()`."""

import json
import re
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from alembic.script import ScriptDirectory
from langgraph.checkpoint.postgres import ShallowPostgresSaver
from langgraph.checkpoint.postgres.base import MIGRATIONS

from langgraph_compat import SQLSaver
from langgraph_compat.backends.postgres.backend import PostgresBackend
from langgraph_compat.backends.sqlite.backend import SqliteBackend
from langgraph_compat.db import revisions
from langgraph_compat.db import schema as migrating
from langgraph_compat.db.schema import REVISIONS
from langgraph_compat.db.tables import VERSION_TABLE, tables_for
from langgraph_compat.errors import InvalidInputError, SchemaError
from langgraph_compat.sqlite import SqliteSaver
from tests.support import KINDS, ROOT, connect, is_postgres, official_saver, run_sql
from tests.support.exercise import exercise
from tests.support.goldens import SCHEMA_RELEASES, load, restore, rows_of, schema_of
from tests.support.savers import config, put, values_at

JS_RELEASES = {folder.name: folder for folder in sorted((ROOT / "fixtures" / "js").glob("langgraph-js-*"))}


def shape(database):
    """Each table's columns, keys and indexes, whatever the column order and the spelling of its DDL."""
    schema = schema_of(database)
    if is_postgres(database):
        return {table: sorted(re.split(r", (?![^()]*\)[,)])", ", ".join(ddl))) for table, ddl in schema.items()}
    columns = """SELECT name, type, "notnull", dflt_value, pk FROM pragma_table_info('{}') ORDER BY name"""
    return {table: run_sql(database, columns.format(table)) + ddl[1:] for table, ddl in schema.items()}


def ledger(database):
    return [v for (v,) in run_sql(database, "SELECT v FROM checkpoint_migrations ORDER BY v")]


def set_up(database, **options):
    with SQLSaver(database, **options) as saver:
        saver.setup()
    return database


def set_up_officially(database):
    with official_saver(database):
        return database


def test_our_tables_are_the_official_ones_and_our_own(kind, make_database):
    ours, theirs = set_up(make_database(kind)), set_up_officially(make_database(kind))
    found, official = shape(ours), shape(theirs)
    assert {table: found[table] for table in official} == official
    assert all(table.startswith("compat_") for table in found.keys() - official.keys())
    if kind == "postgres":
        assert ledger(ours) == ledger(theirs) == list(range(len(MIGRATIONS)))
    else:
        assert run_sql(ours, "PRAGMA journal_mode") == run_sql(theirs, "PRAGMA journal_mode")


def test_the_migrations_make_the_tables_that_the_code_declares(kind, database):
    tables = tables_for(PostgresBackend if kind == "postgres" else SqliteBackend, None)
    with connect(set_up(database)) as connection:
        for table in [*tables.official, *tables.extra, tables.locks, tables.version]:
            described = connection.execute(f"SELECT * FROM {table.name}").description
            assert {column[0] for column in described} == set(table.c.keys())


def test_the_listed_revisions_are_alembics():
    newest_first = ScriptDirectory.from_config(revisions.config()).walk_revisions()
    assert tuple(script.revision for script in newest_first)[::-1] == REVISIONS


def test_the_official_setup_changes_nothing_after_ours(database):
    before = schema_of(set_up(database))
    with official_saver(database) as official:
        put(official, {"n": [1]})
    assert schema_of(database) == before


@pytest.mark.parametrize("release", [*SCHEMA_RELEASES, *JS_RELEASES])
def test_a_database_of_any_official_release_is_adopted(release, kind, make_database):
    if release in JS_RELEASES:
        database = load(make_database(kind), json.loads((JS_RELEASES[release] / f"{kind}.json").read_bytes()))
    else:
        database = restore(release, make_database(kind))
    before = rows_of(database)
    assert shape(set_up(database)) == shape(set_up(make_database(kind)))
    if kind == "postgres":
        assert ledger(database) == list(range(len(MIGRATIONS)))
    for table, rows in rows_of(database, before).items():
        assert [{"task_path": ""} | row for row in rows] == [{"task_path": ""} | row for row in before[table]]
    # Some of the fixtures' threads are encrypted.
    with official_saver(database) as official, SQLSaver(database, require_encryption=False) as saver:
        put(saver, {"n": [1]})
        assert values_at(official) == {"n": [1]}


def test_large_old_tables_are_not_indexed_under_a_lock(postgres_url):
    restore("savers-2.0.4", postgres_url)
    filler = "SELECT 'old', '', 'log', n, 'bytes', repeat('x', 1900)::bytea FROM generate_series(1, 35000) AS n"
    run_sql(postgres_url, f"INSERT INTO checkpoint_blobs {filler}")
    with SQLSaver(postgres_url) as saver:
        exercise(saver)
    # The ledger claims no index that is absent, so the official `setup()` still builds them, concurrently.
    assert "CREATE INDEX" not in str(schema_of(postgres_url))
    assert str(schema_of(set_up_officially(postgres_url))).count("CREATE INDEX") == 3
    assert ledger(postgres_url) == list(range(len(MIGRATIONS)))


STARTER = """
import json, sys
from langgraph.checkpoint.base import empty_checkpoint
from langgraph_compat import SQLSaver
print("ready", flush=True)
for line in sys.stdin:
    database, options = json.loads(line)
    where = {"configurable": {"thread_id": sys.argv[1], "checkpoint_ns": ""}}
    with SQLSaver(database, **options) as saver:
        saver.put(where, empty_checkpoint(), {}, {})
    print("stored", flush=True)
"""


def test_eight_processes_start_at_once(make_database):
    rounds = [(make_database(kind), {}) for kind in KINDS * 2] + [(make_database("postgres"), {"schema": "new"})]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        commands = [[sys.executable, "-c", STARTER, str(number)] for number in range(8)]
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
        for database, options in rounds:
            for process in processes:
                print(json.dumps([database, options]), file=process.stdin)
            assert [process.stdout.readline() for process in processes] == ["stored\n"] * 8
            with SQLSaver(database, **options) as saver:
                assert len(list(saver.list(None))) == 8


def test_ours_succeeds_while_the_official_setup_builds_indexes(make_database):
    database = restore("savers-2.0.4", make_database("postgres"))
    with ThreadPoolExecutor(5) as threads:
        threads.submit(set_up_officially, database)  # It has no lock, so it may lose the race and fail.
        for job in [threads.submit(set_up, database) for _ in range(4)]:
            job.result(timeout=60)
    assert ledger(set_up_officially(database)) == list(range(len(MIGRATIONS)))


@pytest.mark.parametrize("schema", ["agents", 'Odd "name"; %s :x $1'])
def test_a_schema_holds_every_table(schema, postgres_url, layout):
    run_sql(postgres_url, "CREATE TABLE checkpoints (race text)")
    with SQLSaver(postgres_url, schema=schema, layout=layout) as saver:
        exercise(saver)
        put(saver, {"n": 1})
    assert list(schema_of(postgres_url)) == ["checkpoints"]
    with SQLSaver(postgres_url, schema="another") as other:
        assert other.get_tuple(config()) is None
    with official_saver(postgres_url, setup=False) as official:
        official.conn.execute("SELECT set_config('search_path', quote_ident(%s), false)", [schema])
        official.setup()
        assert values_at(official) == {"n": 1}


def test_an_applications_own_alembic_version_is_left_alone(database):
    run_sql(database, "CREATE TABLE alembic_version AS SELECT 'abc123' AS version_num")
    assert run_sql(set_up(database), "SELECT * FROM alembic_version") == [("abc123",)]


def assert_refused_untouched(database, reason):
    before = schema_of(database), rows_of(database)
    with SQLSaver(database) as saver:
        for call in saver.setup, lambda: put(saver, {"n": 1}), lambda: saver.get_tuple(config()):
            with pytest.raises(SchemaError, match=reason):
                call()
    assert (schema_of(database), rows_of(database)) == before


def test_a_foreign_table_named_checkpoints_is_refused(database):
    run_sql(database, "CREATE TABLE checkpoints AS SELECT 'marathon' AS race, 21 AS kilometre")
    assert_refused_untouched(database, "'checkpoints'")


@pytest.mark.filterwarnings("ignore:ShallowPostgresSaver")
def test_the_shallow_savers_tables_are_refused(postgres_url):
    with ShallowPostgresSaver.from_conn_string(postgres_url) as shallow:
        shallow.setup()
    assert_refused_untouched(postgres_url, "'checkpoints'")


def test_a_lent_temporary_database_is_refused():
    with closing(sqlite3.connect("")) as connection, pytest.raises(InvalidInputError, match="names no file"):
        put(SqliteSaver(connection), {"n": 1})


def test_a_newer_schema_of_ours_is_refused(database):
    run_sql(set_up(database), f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    assert_refused_untouched(database, "newer.*9999")


def test_ours_succeeds_if_the_official_setup_adds_a_column_after_we_looked(make_database, monkeypatch):
    database, pending = restore("savers-2.0.4", make_database("postgres")), migrating.pending_statements

    def overtaken(*given, **options):
        monkeypatch.undo()
        statements = pending(*given, **options)
        run_sql(database, "ALTER TABLE checkpoint_writes ADD COLUMN task_path TEXT NOT NULL DEFAULT ''")
        return statements

    monkeypatch.setattr(migrating, "pending_statements", overtaken)
    assert ledger(set_up(database)) == list(range(len(MIGRATIONS)))
