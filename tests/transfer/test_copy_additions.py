"""Rewriting a thread keeps what an application has added to the tables, or is refused."""

import io
import sqlite3
from contextlib import closing

import pytest

from fixtures.compact.key_rings import with_key
from langgraph_compat import SQLSaver, copy_threads, export_archive, import_archive
from langgraph_compat.errors import RefusedError
from langgraph_compat.sqlite import SqliteSaver
from tests.support import run_sql
from tests.support.copies import WRITES
from tests.support.goldens import rows_of
from tests.support.graphs import log_graph, talk
from tests.support.savers import put

NOTES = """CREATE TABLE notes (thread_id TEXT, checkpoint_ns TEXT, checkpoint_id TEXT,
FOREIGN KEY (thread_id, checkpoint_ns, checkpoint_id) REFERENCES checkpoints ON DELETE {})"""
A_NOTE = "INSERT INTO notes SELECT thread_id, checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = 't'"


def compacted(database):
    return copy_threads(database, database, layout="compact")


def encrypted(database):
    with SQLSaver(database, serde=with_key("new")) as target:
        return copy_threads(database, target)


def restored(database):
    export_archive(database, archive := io.BytesIO())
    return import_archive(database, io.BytesIO(archive.getvalue()), replace=True)


def prepare(database, *statements):
    with SQLSaver(database) as saver:
        talk(log_graph(saver), 3)
    for statement in statements:
        run_sql(database, statement)


def check_refused(database, rewrite, reason):
    rows = rows_of(database)
    with pytest.raises(RefusedError, match=reason):
        rewrite(database)
    assert rows_of(database) == rows


@pytest.mark.parametrize("rewrite", [compacted, encrypted, restored])
def test_added_columns_keep_their_values(database, kind, rewrite):
    is_postgres = kind == "postgres"
    prepare(
        database,
        "ALTER TABLE checkpoints ADD tenant TEXT NOT NULL DEFAULT 'nobody'",
        f"ALTER TABLE checkpoints ADD created_at TIMESTAMP DEFAULT {'now()' if is_postgres else 0}",
        f"ALTER TABLE checkpoints ADD \"my label\" {'JSONB' if is_postgres else 'TEXT'} DEFAULT '1'",
        f"ALTER TABLE checkpoints ADD loud TEXT GENERATED ALWAYS AS (upper(tenant)) {'STORED' if is_postgres else ''}",
        f"ALTER TABLE {WRITES[kind]} ADD place INTEGER",
        "UPDATE checkpoints SET tenant = 'acme', created_at = '2020-01-02 03:04:05.678', \"my label\" = NULL",
        f"UPDATE {WRITES[kind]} SET place = idx + length(channel)",
    )
    queries = (
        'SELECT checkpoint_id, tenant, created_at, "my label", loud FROM checkpoints ORDER BY 1',
        f"SELECT checkpoint_id, task_id, idx, place FROM {WRITES[kind]} ORDER BY 1, 2, 3",
    )
    before = [run_sql(database, query) for query in queries]
    assert rewrite(database).replaced == 1
    assert [run_sql(database, query) for query in queries] == before


def test_a_new_row_that_would_get_another_tenant_is_refused(database):
    prepare(
        database,
        *(f"ALTER TABLE {table} ADD tenant TEXT DEFAULT 'nobody'" for table in ("checkpoints", "compat_pieces")),
    )
    with SQLSaver(database) as saver:
        put(saver, {"large": ["x" * 5000]})
    run_sql(database, "UPDATE checkpoints SET tenant = 'acme'")
    check_refused(database, compacted, r"compat_pieces\.tenant would differ")


def test_a_generated_column_that_would_change_is_refused(sqlite_path):
    prepare(sqlite_path, "ALTER TABLE checkpoints ADD form TEXT GENERATED ALWAYS AS (type)")
    check_refused(sqlite_path, compacted, r"checkpoints\.form would change")


def test_a_required_column_without_a_default_is_refused(postgres_url):
    alter = "ALTER TABLE checkpoints"
    prepare(postgres_url, f"{alter} ADD tenant TEXT NOT NULL DEFAULT 'a'", f"{alter} ALTER tenant DROP DEFAULT")
    check_refused(postgres_url, compacted, "has no default")


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL", "RESTRICT"])
def test_rows_that_refer_to_ours_are_not_lost(postgres_url, action):
    prepare(postgres_url, NOTES.format(action))
    assert compacted(postgres_url).replaced == 1
    run_sql(postgres_url, A_NOTE)
    for rewrite in (encrypted, restored):
        check_refused(postgres_url, rewrite, "rows of notes refer")


def test_sqlite_foreign_keys_count_on_a_connection_that_enforces_them(sqlite_path):
    prepare(sqlite_path, NOTES.format("CASCADE"), A_NOTE)
    notes = run_sql(sqlite_path, "SELECT * FROM notes")
    with closing(sqlite3.connect(sqlite_path, check_same_thread=False)) as connection:
        connection.execute("PRAGMA foreign_keys = ON")
        target = SqliteSaver(connection)
        check_refused(sqlite_path, lambda source: copy_threads(source, target, layout="compact"), '"notes" refer')
    assert compacted(sqlite_path).replaced == 1
    assert run_sql(sqlite_path, "SELECT * FROM notes") == notes != []


def test_a_trigger_on_delete_is_not_fired(database, kind):
    trigger = "CREATE TRIGGER tidy AFTER DELETE ON checkpoints FOR EACH ROW"
    statements = {
        "sqlite": [f"{trigger} BEGIN DELETE FROM titles; END"],
        "postgres": [
            "CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM titles; RETURN OLD; END'",
            f"{trigger} EXECUTE FUNCTION tidy()",
        ],
    }
    prepare(database, "CREATE TABLE titles (title TEXT)", "INSERT INTO titles VALUES ('a')", *statements[kind])
    check_refused(database, compacted, "the trigger tidy")
