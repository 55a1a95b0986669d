"""Erasing a person's threads leaves nothing of them, and everything of the others."""

import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from copy import copy as shallow_copy

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from fixtures.python.scenarios import questions, thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import DatabaseError, InvalidInputError, RefusedError
from langgraph_compat.maintenance import batches, pruning
from tests.support import cli, goldens, official_saver, run_sql
from tests.support.graphs import log_graph, prose, states, talk, transcript_graph
from tests.support.savers import config, put
from tests.support.targets import EVERY_FORM, saver_on

HERS = {"user_id": "42"}


def as_user(thread_id, user_id="42"):
    return thread(thread_id) | {"metadata": {"user_id": user_id}}


def occurrences(path, text):
    """Counted by another process, since closing the file here would drop SQLite's locks."""
    count = f"import glob, sys; print(sum(open(f, 'rb').read().count(b{text!r}) for f in glob.glob(sys.argv[1])))"
    return int(subprocess.check_output([sys.executable, "-S", "-c", count, f"{path}*"]))


def test_every_row_of_every_matching_thread_goes(saver, database):
    log_graph(saver).invoke({"log": [prose(1, 900)]}, as_user("other", "43"))
    before = goldens.rows_of(database)
    asking = questions(saver)
    asking.invoke({"log": []}, as_user("resumed"))
    asking.invoke(Command(resume=1), thread("resumed"))
    asking.invoke(Command(resume=2), thread("resumed"))
    transcript_graph(saver).invoke({"messages": [("user", "hello")]}, as_user("transcript"))
    log_graph(saver).invoke({"log": [prose(2, 900)]}, as_user("edited"))
    log_graph(saver).update_state(thread("edited"), {"turns": 5})
    run_sql(database, "INSERT INTO compat_thread_locks VALUES ('edited', 'a dead holder', 1)")
    with_hers = goldens.rows_of(database)
    assert saver.erase_threads(metadata=HERS, dry_run=True) == ["edited", "resumed", "transcript"]
    assert goldens.rows_of(database) == with_hers
    assert saver.erase_threads(metadata=HERS) == ["edited", "resumed", "transcript"]
    assert goldens.rows_of(database) == before
    assert saver.erase_threads(metadata=HERS) == []


@pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
async def test_it_works_on_every_kind_of_connection(kind, form, database, monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", 20_000)
    async with saver_on(kind, form, database) as saver:
        for name, user in ("hers", "42"), ("hers", "42"), ("his", "43"):
            await log_graph(saver).ainvoke({"log": [f"secret of {user}"]}, as_user(name, user))
        assert await saver.aerase_threads(metadata=HERS) == ["hers"]
        assert await saver.aerase_threads(metadata=HERS, rewrite=False) == []
        assert [info.thread_id for info in await saver.alist_threads()] == ["his"]
        if kind == "sqlite":
            assert occurrences(database, "secret of 42") == 0 < occurrences(database, "secret of 43")


@pytest.mark.parametrize("metadata", [{}, None, "user_id=42", {"user": {}}, {"tags": []}])
def test_a_filter_that_names_nobody_is_refused(metadata):
    with SQLSaver(":memory:") as saver:
        put(saver, {"n": [1]}, metadata={"user": {"id": 1}, "tags": ["a"]})
        with pytest.raises(InvalidInputError):
            saver.erase_threads(metadata=metadata)
        assert saver.erase_threads(metadata={"user": {"id": 1}}) == ["t"]


def test_retention_leaves_a_thread_findable_whose_last_steps_name_nobody(saver):
    graph = log_graph(saver)
    for turn in range(3):
        graph.invoke({"log": [f"turn {turn}"]}, as_user("t"))
    graph.invoke({"log": ["resumed"]}, thread("t") | {"metadata": {"run_id": "last"}})
    before = states(graph, thread("t"))
    removed = saver.apply_retention(keep_last=1)
    assert (removed.checkpoints, removed.kept) == (len(before) - 1, ())
    assert states(graph, thread("t")).items() <= before.items()
    assert (saver.apply_retention(keep_last=1).checkpoints, saver.verify()) == (0, [])
    assert saver.erase_threads(metadata=HERS, dry_run=True) == ["t"]
    graph.invoke({"log": ["back"]}, as_user("t"))
    assert saver.apply_retention(keep_last=1).kept == ()
    assert saver.erase_threads(metadata=HERS) == ["t"]


@pytest.mark.parametrize("rewrite", [True, False])
def test_the_text_is_in_neither_file_while_the_application_has_them_open(sqlite_path, rewrite, monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", 100_000)
    with official_saver(sqlite_path) as application, SQLSaver(sqlite_path) as saver:
        application.conn.execute("PRAGMA secure_delete = OFF")  # as most builds of SQLite have it
        graph = log_graph(application)
        for turn in range(6):
            for user in "42", "43":
                graph.invoke({"log": [f"secret of {user} " * 10 * turn]}, as_user(f"thread {user}", user))
        # Its text is only in pages that are freed whole.
        put(application, {"log": [" " * 5000 + "earlier secret" * 30_000]}, config("deleted earlier"))
        application.delete_thread("deleted earlier")
        before = states(graph, thread("thread 43"))
        assert saver.erase_threads(metadata=HERS, rewrite=rewrite) == ["thread 42"]
        assert occurrences(sqlite_path, "earlier secret") == 0 < occurrences(sqlite_path, "secret of 43")
        assert not rewrite or occurrences(sqlite_path, "secret of 42") == 0
        assert states(graph, thread("thread 43")) == before
    assert run_sql(sqlite_path, "SELECT name FROM sqlite_master WHERE name = 'compat_filler'") == []
    assert run_sql(sqlite_path, "PRAGMA integrity_check") == [("ok",)]


def test_no_copy_stays_of_rows_that_sqlite_moved_between_pages(sqlite_path, monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", 2**20)
    rng = random.Random(2)
    with SQLSaver(sqlite_path) as saver, closing(sqlite3.connect(sqlite_path)) as application:
        saver.setup()
        for number in range(4000):
            user = rng.randrange(5)
            value = f"secret {user}".encode() * rng.randrange(3, rng.choice([30, 200, 900]))
            row = f"t{user}", f"{number:08}", value, b'{"user": %d, "source": "loop"}' % user
            application.execute("INSERT INTO checkpoints VALUES (?, '', ?, NULL, 'mine', ?, ?)", row)
        application.commit()
        for user in range(3):
            saver.erase_threads(metadata={"user": user}, rewrite=False)
        saver.erase_threads(metadata={"user": 3})
        assert [occurrences(sqlite_path, f"secret {user}") > 0 for user in range(5)] == [False] * 4 + [True]


def test_a_reader_that_holds_the_wal_is_reported_and_a_second_call_finishes(sqlite_path):
    with SQLSaver(sqlite_path, busy_timeout=0.2) as saver, closing(sqlite3.connect(sqlite_path)) as reader:
        put(saver, {"text": "secret of 42"}, metadata=HERS)
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM checkpoints").fetchall()
        with pytest.raises(DatabaseError, match=r"\['t'\] are deleted.*prune --reclaim"):
            saver.erase_threads(metadata=HERS)
        assert saver.reclaim_space() == 0
        reader.rollback()
        assert saver.erase_threads(metadata=HERS) == []
        assert occurrences(sqlite_path, "secret of 42") == 0


def test_it_is_refused_inside_an_applications_sqlite_transaction(sqlite_path):
    with closing(sqlite3.connect(sqlite_path)) as connection, SQLSaver(connection) as saver:
        put(saver, {"n": [1]}, metadata=HERS)
        connection.execute("CREATE TABLE orders (n)")
        connection.execute("INSERT INTO orders VALUES (1)")
        with pytest.raises(RefusedError, match="Commit or roll back"):
            saver.erase_threads(metadata=HERS)
        connection.rollback()
        assert connection.execute("SELECT count(*) FROM orders").fetchall() == [(0,)]
        assert saver.erase_threads(metadata=HERS) == ["t"]


def test_an_interrupted_erasure_of_a_large_thread_is_found_again(saver, monkeypatch):
    graph = log_graph(saver)
    graph.invoke({"log": []}, as_user("t"))
    before, batch = states(graph, talk(graph, 4)), pruning._batch

    def last_but_one(conn, thread_id, plan, budget):
        if len(plan.steps) == 1:
            raise KeyboardInterrupt
        return batch(conn, thread_id, plan, budget)

    monkeypatch.setattr(batches, "MOST_BYTES", 8000)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pruning, "_batch", last_but_one)
        saver.erase_threads(metadata=HERS)
    after = states(graph, config())
    assert len(after) == 2 and max(before) in after and all(after[name] == before[name] for name in after)
    assert saver.erase_threads(metadata=HERS) == ["t"]
    assert saver.stats().bytes == 0


def test_no_copy_of_the_saver_remembers_the_thread(database):
    with SQLSaver(database, layout="compact") as saver:
        copy = shallow_copy(saver)
        copy.serde = JsonPlusSerializer()  # as `with_allowlist` does
        log_graph(copy).invoke({"log": [prose(1, 900)]}, as_user("t"))
        assert copy._compat.writer.cache.get("t", "log")
        saver.erase_threads(metadata=HERS)
        assert copy._compat.writer.cache.get("t", "log") is None


def test_the_command_finds_a_number_and_its_text(database):
    with SQLSaver(database) as saver:
        for name, user in ("number", 12345), ("text", "12345"), ("other", "123456"):
            put(saver, {"n": [1]}, config(name), {"user_id": user})
        planned = cli.run("erase", database, "--metadata", "user_id=12345", "--dry-run", "--json").json
        assert (planned["thread_ids"], planned["checkpoints"]) == (["number", "text"], 2)
        assert cli.run("erase", database).status == 2
        assert "Erased thread 'text'." in cli.run("erase", database, "--metadata", "user_id=12345", "--reclaim").out
        assert [info.thread_id for info in saver.list_threads()] == ["other"]


def test_prune_reads_a_typed_number_as_erase_does(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        for thread_id, user_id in ("number", 42), ("text", "42"), ("other", 43):
            put(saver, {}, config(thread_id), {"user_id": user_id})
        assert cli.run("prune", sqlite_path, "--idle-for", "0s", "--metadata", "user_id=42").status == 0
        assert [one.thread_id for one in saver.list_threads()] == ["other"]


def test_a_missing_id_erases_nobody(database):
    with SQLSaver(database) as saver:
        put(saver, {}, config("anonymous"), {"user_id": ""})
        put(saver, {}, config("unnamed"))
        assert saver.erase_threads(metadata={"user_id": None}) == []
        status, _, err = cli.run("erase", database, "--metadata", "user_id=")
        assert (status, "a value is missing" in err) == (2, True)
        assert cli.run("erase", database, "--metadata", 'user_id=""', "--json").json["thread_ids"] == ["anonymous"]
