"""The indexes that `migrate` builds on request."""

import re

import psycopg
import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from tests.support import connect, official_saver, run_sql
from tests.support.cli import run
from tests.support.crowds import INDEX_FLAGS, add_crowd
from tests.support.graphs import prose
from tests.support.savers import config, put

SCAN = re.compile(
    r"Seq Scan on checkpoint(s|_writes|_blobs)|SCAN (checkpoints|writes)(?! USING COVERING INDEX compat_by_recency)"
)


def plans_of(saver, monkeypatch, kind, **query):
    """The threads of a first page, and the plan of each statement that it took."""
    plans, original = [], Connection.run

    def explained(conn, statement, *options, **params):
        text, names, constants, *_ = sql.compiled(statement, conn.tables, options)
        explain = "EXPLAIN" if kind == "postgres" else "EXPLAIN QUERY PLAN"
        plans.extend(row[-1] for row in conn.execute(f"{explain} {text}", [(constants | params)[n] for n in names]))
        return original(conn, statement, *options, **params)

    with monkeypatch.context() as patched:
        patched.setattr(Connection, "run", explained)
        found = [int(info.thread_id) for info in saver.list_threads(order="recent", limit=3, **query)]
    return found, "\n".join(plans)


def test_a_first_page_scans_no_table_though_another_saver_wrote_the_rows(database, kind, monkeypatch):
    assert run("migrate", database, *INDEX_FLAGS).status == 0
    add_crowd(database, 5000)
    expected = [
        ({}, [4999, 4998, 4997], "compat_by_recency"),
        ({"metadata": {"user_id": "7"}}, [4907, 4807, 4707], "compat_metadata_user_id"),
        ({"status": "failed"}, [], "compat_by_stop"),
    ]
    with SQLSaver(database) as saver:
        for query, threads, index in expected:
            found, plans = plans_of(saver, monkeypatch, kind, **query)
            assert found == threads and index in plans
            assert not SCAN.search(plans)
        assert plans_of(saver, monkeypatch, kind, metadata={"region": "0"})[0] == [4998, 4996, 4994]


def test_no_metadata_makes_an_indexed_put_fail(database):
    run("migrate", database, "--index-metadata", "user_id")
    odd = [prose(0, 5000), {"a": 1}, None, *([float("nan")] if "postgres" not in database else [])]
    with official_saver(database) as official:
        for number, value in enumerate(odd):
            put(official, {}, config(str(number)), {"user_id": value})
    with SQLSaver(database) as saver:
        assert [info.thread_id for info in saver.list_threads(metadata={"user_id": odd[0]})] == ["0"]


def test_only_the_owner_builds_them_and_the_revision_stays(database, kind):
    plain = run("migrate", database, "--json").json
    assert "indexes" not in plain
    script = run("migrate", database, "--sql", "--index-recent", "--index-metadata", "userId").out
    assert script.count("CONCURRENTLY") == (4 if kind == "postgres" else 0) and "BEGIN" not in script
    assert run("migrate", database, "--status", "--index-recent", "--json").json["indexes"] == []
    for statement in script.splitlines():
        run_sql(database, statement)
    built = run("migrate", database, "--index-recent", "--json").json
    assert built == plain | {
        "indexes": ["compat_by_pin", "compat_by_recency", "compat_metadata_userId", "compat_thread_key_userId"]
    }
    assert "cannot be indexed" in run("migrate", database, "--index-metadata", "a'b").err


def test_a_failed_build_is_redone_in_its_schema(postgres_url):
    with SQLSaver(postgres_url, schema="My app") as saver:
        put(saver, {}, put(saver, {}))
    with pytest.raises(psycopg.errors.UniqueViolation):
        run_sql(postgres_url, 'CREATE UNIQUE INDEX CONCURRENTLY compat_by_recency ON "My app".checkpoints (thread_id)')
    built = run("migrate", postgres_url, "--schema", "My app", "--index-recent", "--json").json
    assert built["indexes"] == ["compat_by_pin", "compat_by_recency"]


def test_partitions_are_indexed_one_by_one(postgres_url):
    run("migrate", postgres_url)
    with connect(postgres_url) as connection:
        connection.execute("ALTER TABLE checkpoints RENAME TO plain")
        connection.execute("CREATE TABLE checkpoints (LIKE plain INCLUDING ALL) PARTITION BY HASH (thread_id)")
        for n in 0, 1:
            connection.execute(f"CREATE TABLE p{n} PARTITION OF checkpoints FOR VALUES WITH (MODULUS 2, REMAINDER {n})")
    assert run("migrate", postgres_url, "--index-recent", "--json").json["indexes"] == [
        "compat_by_pin",
        "compat_by_recency",
    ]
    assert run_sql(postgres_url, """SELECT count(*) FROM pg_indexes WHERE indexdef LIKE '%COLLATE "C"%'""") == [(3,)]
