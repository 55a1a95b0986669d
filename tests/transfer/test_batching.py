"""Small threads share statements and commits, and each ends as if it had been copied alone."""

import threading

import psycopg
import pytest

from fixtures.python.scenarios import encrypting
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.backends.postgres.libpq import PsycopgConnection
from langgraph_compat.backends.sqlite.connect import SqliteConnection
from langgraph_compat.db import paging
from langgraph_compat.errors import RefusedError
from langgraph_compat.postgres import PostgresSaver
from langgraph_compat.transfer import batching, copy
from tests.support import official_saver, run_sql
from tests.support.agents import converse, stock_agent
from tests.support.copies import OTHER
from tests.support.goldens import rows_of
from tests.support.graphs import damage, delta_graph, prose, talk, transcript_graph
from tests.support.savers import config, put, values_at


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, the clock would cut a batch short."""
    monkeypatch.setattr(batching, "ENCODING_TIME", 60)


@pytest.fixture
def sent(monkeypatch):
    statements = []
    for kind in (PsycopgConnection, SqliteConnection):
        monkeypatch.setattr(
            kind, "execute", lambda *given, run=kind.execute: statements.append(given[1]) or run(*given)
        )
    return statements


def writes_begun(statements):
    return sum(text.startswith(("BEGIN IMMEDIATE", "BEGIN ISOLATION LEVEL READ COMMITTED")) for text in statements)


def filled(database, names, **options):
    with SQLSaver(database, **options) as saver:
        saver.setup()
        for name in names:
            put(saver, {"text": [prose(name, 600)]}, config(name))
    return database


def stored_ids(database):
    return {thread_id for (thread_id,) in run_sql(database, "SELECT thread_id FROM checkpoints")}


def before_commit(monkeypatch, action):
    write = copy.write_threads

    def write_after_action(*given, **options):
        if "read_from" in options:
            action()
        return write(*given, **options)

    monkeypatch.setattr(copy, "write_threads", write_after_action)


@pytest.mark.parametrize("to", [None, "compact"])
def test_a_batch_stores_what_single_copies_do(saver, kind, make_database, to, sent):
    converse(stock_agent(saver), 1, "agent")
    talk(delta_graph(saver), 3, "delta")
    talk(transcript_graph(saver), 2, "transcript")
    saver.put_writes(config("loose", checkpoint_id="1"), [("early", prose(0, 900))], "task")
    together, alone = (filled(make_database(OTHER[kind]), []) for _ in range(2))
    sent.clear()
    done = []
    report = copy_threads(saver, together, layout=to, progress=done.append)
    assert writes_begun(sent) == 1
    reports = [copy_threads(saver, alone, layout=to, thread_ids=[t]) for t in ("agent", "delta", "loose", "transcript")]
    assert rows_of(together) == rows_of(alone)
    assert (report.written, report.writes) == (4, sum(single.writes for single in reports))
    assert sum(done) == report.checkpoints == sum(single.checkpoints for single in reports)


def test_more_threads_take_no_more_statements(database, kind, make_database, sent):
    filled(database, map(str, range(12)), layout="compact")
    counts = []
    for number in (3, 12):
        source, target = filled(make_database(kind), []), filled(make_database(kind), [])
        copy_threads(database, source, thread_ids=map(str, range(number)))
        sent.clear()
        assert copy_threads(source, target, layout="compact").written == number
        counts.append(len(sent))
    assert counts[0] == counts[1]


def test_a_batch_changes_the_key(database, kind, make_database, layout, sent):
    filled(database, "abc")
    with SQLSaver(filled(make_database(kind), []), serde=encrypting()) as target:
        sent.clear()
        assert copy_threads(database, target, layout=layout).written == 3
        assert writes_begun(sent) == 1
        assert values_at(target, config("b")) == {"text": [prose("b", 600)]}
        assert damage(target) == []


def test_threads_that_are_refused_or_large_hold_up_no_other(sqlite_path, postgres_url, monkeypatch):
    filled(sqlite_path, "ace")
    filled(postgres_url, "c")
    with official_saver(sqlite_path) as saver:
        put(saver, {"a\0b": 1}, config("b"))
        put(saver, {"text": [prose(0, 30_000)]}, config("large"))
    monkeypatch.setattr(paging, "PAGE_BYTES", 200_000)
    load, asked = paging.load_threads, set()
    monkeypatch.setattr(paging, "load_threads", lambda conn, ids: asked.update(ids) or load(conn, ids))
    with pytest.raises(RefusedError) as refusal:
        copy_threads(sqlite_path, postgres_url, thread_ids=["a", "b", "c", "e", "large"])
    assert (refusal.value.report.written, sorted(refusal.value.report.failed)) == (3, ["b", "c"])
    assert stored_ids(postgres_url) == {"a", "c", "e", "large"}
    assert asked == {"a", "b", "e"}


def test_a_nul_in_an_id_is_not_taken_for_its_end(sqlite_path, make_database):
    with official_saver(filled(sqlite_path, "ac")) as saver:
        put(saver, {"text": "x"}, config("a\0b"))
    assert copy_threads(sqlite_path, target := make_database("sqlite")).written == 3
    assert rows_of(target) == rows_of(sqlite_path)


@pytest.mark.parametrize(("limit", "value"), [("MOST_THREADS", 2), ("ENCODING_TIME", 0)])
def test_a_transaction_is_limited(sqlite_path, make_database, monkeypatch, sent, limit, value):
    filled(sqlite_path, "abcdef")
    target = filled(make_database("sqlite"), [])
    monkeypatch.setattr(batching, limit, value)
    sent.clear()
    assert copy_threads(sqlite_path, target).written == 6
    assert writes_begun(sent) == (3 if value else 6)


def test_a_thread_that_starts_in_the_target_meanwhile_is_kept(database, make_database, monkeypatch):
    source = filled(make_database("sqlite"), "abc")
    with SQLSaver(database) as live:
        before_commit(monkeypatch, lambda: put(live, {"text": "live"}, config("b")))
        with pytest.raises(RefusedError, match="different thread 'b'"):
            copy_threads(source, database)
        assert [found.checkpoint["channel_values"] for found in live.list(config("b"))] == [{"text": "live"}]
    assert stored_ids(database) == set("abc")


def test_a_thread_deleted_since_it_was_read_does_not_come_back(database, make_database, monkeypatch):
    with SQLSaver(filled(database, "abc")) as source:
        before_commit(monkeypatch, lambda: source.delete_thread("b"))
        assert copy_threads(source, target := make_database("sqlite")).written == 2
    assert stored_ids(target) == {"a", "c"}


def test_a_batch_does_not_wait_for_a_thread_that_is_being_written(sqlite_path, postgres_url):
    filled(sqlite_path, "abc")
    filled(postgres_url, [])
    progressed = threading.Event()
    options = {"progress": lambda _: progressed.set()}
    copying = threading.Thread(target=copy_threads, args=(sqlite_path, postgres_url), kwargs=options)
    with psycopg.connect(postgres_url, autocommit=True) as connection, connection.transaction(force_rollback=True):
        put(PostgresSaver(connection), {"text": "live"}, config("b"))
        copying.start()
        assert progressed.wait(30)
        assert stored_ids(postgres_url) == {"a", "c"}
    copying.join()
    assert stored_ids(postgres_url) == set("abc")
