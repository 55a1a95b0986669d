"""What one database can hold and the other cannot: shared versions, old Sends, odd metadata."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.js.generate import STOCK, THREADS
from fixtures.python.scenarios import SCENARIOS, thread
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.backends.postgres import blob_versions
from langgraph_compat.errors import RefusedError
from tests.js.scenarios import SCENARIOS as TWINS
from tests.js.sides import JsSide, ask_node, needs_node
from tests.support import official_saver, run_sql
from tests.support.copies import OTHER
from tests.support.goldens import restore
from tests.support.js_goldens import finish
from tests.support.js_goldens import restore as restore_js
from tests.support.resuming import resuming
from tests.support.savers import config, exact, put, put_arguments

ABSENT = object()
CHANNEL = st.tuples(st.integers(1, 3), st.sampled_from([ABSENT, "inline", "other", [1], [2], b"1"]))
SPELLINGS = [lambda n: n, lambda n: n + 0.25, lambda n: f"{n:032}.0.5", lambda n: f"{n:032}"]


def comparisons(checkpoint):
    seen = checkpoint["versions_seen"]["node"]
    every = [*(v for _, v in sorted(checkpoint["channel_versions"].items())), *(v for _, v in sorted(seen.items()))]
    return [(a < b, a == b) for a, b in itertools.combinations(every, 2)], [int(str(v).split(".")[0]) for v in every]


def test_values_that_share_a_version_stay_apart_on_postgres(postgres_url, monkeypatch):
    monkeypatch.setattr(blob_versions, "_IN_MEMORY", 3)
    names = map(str, itertools.count())

    @settings(max_examples=40)
    @given(
        st.lists(st.tuples(CHANNEL, CHANNEL, st.integers(1, 3)), min_size=2, max_size=8),
        st.sampled_from(SPELLINGS),
        st.sampled_from(["python", "compact"]),
    )
    def check(steps, spell, layout):
        where = config(next(names))
        with SQLSaver(":memory:") as source:
            for a, b, seen in steps:
                channels = {"a": a, "b": b}
                _, checkpoint, *_ = put_arguments(
                    {c: value for c, (_, value) in channels.items() if value is not ABSENT}
                )
                checkpoint["channel_versions"] = {c: spell(version) for c, (version, _) in channels.items()}
                checkpoint["versions_seen"] = {"node": {"a": spell(seen), "b": spell(b[0])}}
                source.put(where, checkpoint, {}, {})
            copy_threads(source, ours, layout=layout)
            assert copy_threads(source, ours).unchanged == 1
            reader = official if layout == "python" else ours
            for original, copy in zip(source.list(where), reader.list(where), strict=True):
                assert copy.checkpoint["channel_values"] == original.checkpoint["channel_values"]
                assert comparisons(copy.checkpoint) == comparisons(original.checkpoint)

    with SQLSaver(postgres_url) as ours, official_saver(postgres_url) as official:
        check()


@needs_node
def test_stock_js_reads_both_forks_of_its_sqlite_thread_on_postgres(sqlite_path, postgres_url):
    side = JsSide(sqlite_path, "static", "t")
    side.act(TWINS["static"].acts[0])
    [(paused,)] = run_sql(sqlite_path, "SELECT max(checkpoint_id) FROM checkpoints")
    side.act({"update": {"note": "one"}, "as_node": "a", "stay": True})
    # Hiding the first edit for a moment makes the second a fork, which JS gives the same versions.
    run_sql(sqlite_path, f"UPDATE checkpoints SET thread_id = 'hidden' WHERE checkpoint_id > '{paused}'")
    side.act({"update": {"note": "two"}, "as_node": "a", "stay": True})
    run_sql(sqlite_path, "UPDATE checkpoints SET thread_id = 't'")
    copy_threads(sqlite_path, postgres_url)
    notes = run_sql(postgres_url, "SELECT version, blob FROM checkpoint_blobs WHERE channel = 'note' ORDER BY 1")
    assert notes[-2:] == [(notes[-2][0], b'"one"'), (f"{notes[-2][0]}.000001", b'"two"')]
    copy = JsSide(postgres_url, "static", "t")
    assert copy.history() == side.history()
    assert (copy.act({}), copy.state()) == (side.act({}), side.state())
    for target in sqlite_path, postgres_url:
        ask_node("close", target)


@needs_node
def test_a_js_thread_stays_one_that_stock_js_finishes(database, kind, make_database):
    restore_js(STOCK, kind, database)
    copy_threads(database, target := make_database(OTHER[kind]))
    for name in "chat", "send_failure":
        finish(JsSide(target, TWINS[name].graph, name), name, THREADS[STOCK][name])
    ask_node("close", target)


def test_a_thread_in_both_languages_needs_a_layout(sqlite_path):
    restore_js(STOCK, "sqlite", sqlite_path)
    with official_saver(sqlite_path) as official:
        put(official, {"log": [1]}, config("chat"))
        official.put_writes(official.get_tuple(config("nested")).config, [("log", [1])], "task")
    for name in "chat", "nested":
        with pytest.raises(RefusedError, match=rf"'{name}' mixes.*--layout"):
            copy_threads(sqlite_path, ":memory:", thread_ids=[name])


def test_a_name_that_postgres_cannot_hold_is_refused(sqlite_path, postgres_url):
    with official_saver(sqlite_path) as saver:
        put(saver, {"a\0b": [1]}, config("channel"))
        put(saver, {}, config("a\0b"))
        put(saver, {}, config("fine"))
    with pytest.raises(RefusedError, match="has a NUL") as refusal:
        copy_threads(sqlite_path, postgres_url)
    assert (refusal.value.report.written, list(refusal.value.report.failed)) == (1, ["a\0b", "channel"])


OLD, SENDS = "langgraph-0.4.10", "failed-send"


def test_old_sends_whose_parent_was_pruned_still_run(sqlite_path, postgres_url):
    restore(OLD, sqlite_path)
    latest = f"(SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = '{SENDS}')"
    for table in "writes", "checkpoints":
        run_sql(sqlite_path, f"DELETE FROM {table} WHERE checkpoint_id <> {latest}")
    copy_threads(sqlite_path, postgres_url)
    with official_saver(sqlite_path) as original, official_saver(postgres_url) as copy:
        assert SCENARIOS[SENDS].build(copy).get_state(thread(SENDS)).next == ("work",)
        assert resuming(copy, SENDS) == resuming(original, SENDS)


def test_old_sends_that_postgres_would_find_differently_are_a_loss(sqlite_path, postgres_url):
    restore(OLD, sqlite_path)
    run_sql(sqlite_path, "DELETE FROM writes WHERE rowid = (SELECT max(rowid) FROM writes WHERE channel LIKE '%tasks')")
    with pytest.raises(RefusedError, match="Sends are not those that its parent wrote"):
        copy_threads(sqlite_path, postgres_url, thread_ids=[SENDS])
    assert len(copy_threads(sqlite_path, postgres_url, thread_ids=[SENDS], accept_loss=True).losses) == 1


def test_old_encrypted_sends_stay_on_postgres(postgres_url, make_database):
    restore(OLD, postgres_url)
    run_sql(postgres_url, "UPDATE checkpoint_writes SET type = 'msgpack+aes' WHERE channel = '__pregel_tasks'")
    assert copy_threads(postgres_url, make_database("postgres"), thread_ids=[SENDS]).losses == []
    with pytest.raises(RefusedError, match="encrypted Sends"):
        copy_threads(postgres_url, ":memory:", thread_ids=[SENDS])


def test_metadata_that_jsonb_cannot_hold_is_a_loss(sqlite_path, postgres_url):
    with official_saver(sqlite_path) as saver:
        put(saver, {}, config("fits"), {"large": 1e22, "zero": -0.0, "huge": 10**30, "text": "é"})
        put(saver, {}, config("odd"), {"score": float("nan"), "nested": {"a\0": "b\0"}})
    with pytest.raises(RefusedError, match=r"(?s)thread 'odd'.*NaN.*NUL.*--accept-loss"):
        copy_threads(sqlite_path, postgres_url)
    assert len(copy_threads(sqlite_path, postgres_url, accept_loss=True).losses) == 2
    with official_saver(postgres_url) as copy:
        assert copy.get_tuple(config("fits")).metadata == {"large": 1e22, "zero": 0, "huge": 10**30, "text": "é"}
        assert exact(copy.get_tuple(config("odd")).metadata) == exact({"score": None, "nested": {"a": "b"}})
