"""`copy_threads` between the two databases, checked by what the official savers read and resume."""

import asyncio
import sqlite3

import pytest

from fixtures.python.scenarios import SCENARIOS, encrypting, thread
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.db import paging
from langgraph_compat.errors import DamagedDataError, DatabaseError, InvalidInputError, RefusedError
from tests.support import official_saver, run_sql
from tests.support.copies import OTHER, WRITES
from tests.support.goldens import CURRENT, RELEASES, goldens, restore, rows_of, schema_of
from tests.support.graphs import chat_graph, damage, delta_graph, log_graph, prose, states, talk, transcript_graph
from tests.support.resuming import resuming
from tests.support.savers import config, exact, put, values_at
from tests.support.targets import EVERY_FORM, saver_on


def listing(saver, thread_id):
    return exact(sorted(saver.list(thread(thread_id)), key=lambda found: found.checkpoint["id"]))


@pytest.mark.parametrize("release", RELEASES)
def test_the_official_saver_resumes_a_copy_as_it_does_the_original(release, kind, make_database):
    source, target = restore(release, make_database(kind)), make_database(OTHER[kind])
    before = schema_of(source), rows_of(source)
    report = copy_threads(source, target)
    assert (schema_of(source), rows_of(source)) == before
    assert (report.written, report.checkpoints) == (len(goldens(release, kind)), len(before[1]["checkpoints"]))
    assert set(report.needs_our_saver) <= {"encrypted", "pickle"}
    for name, golden in goldens(release, kind).items():
        if "resumed" in golden:
            serde = SCENARIOS[name].serde()
            on_copy = SQLSaver(target, serde=serde) if name in report.needs_our_saver else official_saver(target, serde)
            with official_saver(source, serde) as original, on_copy as copy:
                assert resuming(copy, name) == resuming(original, name), name


def test_a_copy_to_the_same_kind_has_the_same_rows(kind, make_database):
    source, target = restore(CURRENT, make_database(kind)), make_database(kind)
    assert copy_threads(source, target).needs_our_saver == []
    original = rows_of(source)
    assert rows_of(target, original) == original


def test_there_and_back_through_compact_changes_nothing(kind, make_database):
    source, middle, end = restore(CURRENT, make_database(kind)), make_database(OTHER[kind]), make_database(kind)
    copy_threads(source, middle, layout="compact")
    copy_threads(middle, end, layout="python")
    for name in goldens(CURRENT, kind).keys() - {"types"}:
        serde = SCENARIOS[name].serde()
        with official_saver(source, serde) as original, official_saver(end, serde) as copy:
            assert listing(copy, name) == listing(original, name), name
    assert copy_threads(end, source).unchanged == len(goldens(CURRENT, kind))


def test_primitives_go_inline_on_postgres_as_the_official_saver_puts_them(sqlite_path, make_database):
    values = {"text": "é", "count": 3, "ratio": 0.5, "flag": True, "none": None, "items": [1], "raw": b"1"}
    awkward = {"nul": "a\0b", "large": 1e16, "nan": float("nan"), "long": "x" * 2000}
    with official_saver(sqlite_path) as saver:
        put(saver, values | awkward)
    copy_threads(sqlite_path, target := make_database("postgres"))
    [(inline,)] = run_sql(target, "SELECT checkpoint -> 'channel_values' FROM checkpoints")
    assert inline.keys() == {"text", "count", "ratio", "flag", "none"}
    with official_saver(target) as saver:
        assert exact(values_at(saver)) == exact(values | awkward)


@pytest.mark.parametrize("build", [chat_graph, delta_graph, transcript_graph])
def test_every_state_survives_pages_of_any_size(saver, kind, layout, make_database, build, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_ROWS", 4)
    monkeypatch.setattr(paging, "PAGE_BYTES", 6000)
    graph = build(saver)
    first = graph.get_state(talk(graph, 1)).config
    where = talk(graph, 9)
    graph.update_state(first, None)
    ids = sorted(found.checkpoint["id"] for found in saver.list(where))
    for loose in ("0", ids[3] + "0", ids[5] + "0", "z"):
        saver.put_writes(config(checkpoint_id=loose), [("early", prose(loose, 2000))], "task")
    report = copy_threads(saver, target := make_database(OTHER[kind]))
    assert report.checkpoints == len(ids)
    assert run_sql(target, f"SELECT count(*) FROM {WRITES[OTHER[kind]]} WHERE channel = 'early'") == [(4,)]
    assert bool(run_sql(target, "SELECT 1 FROM compat_pieces")) == (layout == "compact")
    with SQLSaver(target) as copy:
        assert states(build(copy), where) == states(graph, where)


def test_a_conversion_in_place_shrinks_a_thread_and_can_be_undone(database):
    with official_saver(database) as saver:
        where = talk(chat_graph(saver), 12)
        before = listing(saver, "t")
    assert copy_threads(database, database, layout="compact").replaced == 1
    assert copy_threads(database, database, layout="compact").unchanged == 1
    with SQLSaver(database) as saver:
        assert (listing(saver, "t"), damage(saver)) == (before, [])
    with official_saver(database) as saver, pytest.raises(NotImplementedError):
        saver.get_tuple(where)
    assert copy_threads(database, database, layout="python").replaced == 1
    assert run_sql(database, "SELECT 1 FROM compat_pieces") == []
    with official_saver(database) as saver:
        assert listing(saver, "t") == before


def test_encrypted_compact_values_cross_without_the_key(database, kind, make_database):
    with SQLSaver(database, layout="compact", serde=encrypting()) as saver:
        before = states(graph := log_graph(saver), talk(graph, 5))
    target = make_database(OTHER[kind])
    assert copy_threads(database, target, layout="python").needs_our_saver == ["t"]
    assert "question" not in str(rows_of(target))
    with SQLSaver(target, serde=encrypting()) as saver:
        assert states(log_graph(saver), config()) == before
    with pytest.raises(RefusedError, match=r"'t' cannot be translated.*encrypted"):
        copy_threads(database, make_database("sqlite"), layout="js")


@pytest.fixture
def source(make_database):
    with SQLSaver(make_database("sqlite")) as saver:
        for name in "abc":
            talk(log_graph(saver), 1, name)
        yield saver


def test_a_different_thread_under_the_same_id_is_refused_unless_replaced(source, saver):
    talk(log_graph(saver), 2, "b")
    theirs = listing(saver, "b")
    with pytest.raises(RefusedError, match=r"(?s)different thread 'b'.*--replace.*other threads \(2\)") as refusal:
        copy_threads(source, saver)
    assert (refusal.value.report.written, list(refusal.value.report.failed)) == (2, ["b"])
    assert listing(saver, "b") == theirs
    assert copy_threads(source, saver, thread_ids=["b"], replace=True).replaced == 1
    assert [listing(saver, name) for name in "abc"] == [listing(source, name) for name in "abc"]


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE writes SET value = x'90' WHERE channel = 'log'",
        "UPDATE writes SET task_path = 'other'",
        "DELETE FROM writes WHERE channel = 'turns'",
        "UPDATE checkpoints SET metadata = '{}'",
        "UPDATE checkpoints SET parent_checkpoint_id = NULL",
        "UPDATE checkpoints SET checkpoint = CAST(replace(checkpoint, 'question 0', 'question 1') AS BLOB)",
    ],
)
@pytest.mark.parametrize("layout", [None, "compact"])
def test_any_difference_counts(source, sqlite_path, change, layout):
    copy_threads(source, sqlite_path, thread_ids=["a"])
    run_sql(sqlite_path, change)
    before = rows_of(sqlite_path)
    with pytest.raises(RefusedError, match="different thread 'a'"):
        copy_threads(source, sqlite_path, thread_ids=["a"], layout=layout)
    assert rows_of(sqlite_path) == before


def test_an_interrupted_copy_leaves_whole_threads_and_is_finished_by_the_next(source, database, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_BYTES", 1)
    left = iter(range(4))

    def stop_in_the_second_thread(_):
        if next(left, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        copy_threads(source, database, progress=stop_in_the_second_thread)
    assert {row["thread_id"] for rows in rows_of(database).values() for row in rows if "thread_id" in row} == {"a"}
    report = copy_threads(source, database)
    assert (report.unchanged, report.written, report.checkpoints) == (1, 2, 6)


def test_a_thread_that_does_not_read_back_is_not_stored(source, sqlite_path):
    copy_threads(source, sqlite_path, thread_ids=[])
    run_sql(
        sqlite_path,
        "CREATE TRIGGER meddle AFTER INSERT ON writes WHEN new.thread_id = 'b' "
        "BEGIN UPDATE writes SET value = x'c0' WHERE rowid = new.rowid; END",
    )
    with pytest.raises(DamagedDataError, match="'b' did not read back"):
        copy_threads(source, sqlite_path)
    assert run_sql(sqlite_path, "SELECT DISTINCT thread_id FROM checkpoints") == [("a",), ("c",)]


def test_a_thread_is_read_as_it_stood_at_one_moment(saver, make_database, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_ROWS", 2)
    talk(log_graph(saver), 3)
    before, target = listing(saver, "t"), make_database("sqlite")
    copy_threads(saver, target, progress=lambda _: saver.delete_thread("t"))
    with SQLSaver(target) as copy:
        assert (listing(copy, "t"), listing(saver, "t")) == (before, exact([]))


def test_a_damaged_thread_is_named_and_the_others_are_copied(database, make_database):
    with SQLSaver(database, layout="compact") as saver:
        for name in "ab":
            put(saver, {"text": [prose(name, 1000)]}, config(name))
    run_sql(database, "DELETE FROM compat_pieces WHERE thread_id = 'a'")
    with pytest.raises(DamagedDataError, match=r"thread 'a'.*is missing") as error:
        copy_threads(database, make_database("sqlite"))
    assert error.value.report.written == 1


def test_a_blob_left_by_a_deleted_thread_does_not_show_through(source, postgres_url):
    copy_threads(source, postgres_url, thread_ids=["a"])
    for statement in (
        "DELETE FROM checkpoints",
        "DELETE FROM checkpoint_writes",
        "UPDATE checkpoint_blobs SET blob = ''",
    ):
        run_sql(postgres_url, statement)
    assert copy_threads(postgres_url, ":memory:").stored == 0
    copy_threads(source, postgres_url, thread_ids=["a"])
    with official_saver(postgres_url) as copy:
        assert listing(copy, "a") == listing(source, "a")


@pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
async def test_savers_on_any_driver_are_source_and_target(kind, form, source, make_database):
    async with (
        saver_on(kind, form, make_database(kind)) as one,
        saver_on("sqlite", "async engine", make_database("sqlite")) as two,
    ):
        await asyncio.to_thread(copy_threads, source, one)
        await asyncio.to_thread(copy_threads, one, two)
        assert await asyncio.to_thread(listing, two, "c") == listing(source, "c")


def test_two_savers_on_one_connection_cannot_erase_the_source(source):
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    one, two = SQLSaver(connection), SQLSaver(connection)
    copy_threads(source, one)
    with pytest.raises(InvalidInputError, match="own connection"):
        copy_threads(one, two, replace=True)
    assert listing(one, "a") == listing(source, "a")
    connection.close()


def test_wrong_arguments_create_nothing(source, tmp_path):
    target = tmp_path / "target.db"
    for wrong, words in (
        ({"thread_ids": ["a", "nobody"]}, "no thread 'nobody'"),
        ({"layout": "java"}, "no layout 'java'"),
    ):
        with pytest.raises(InvalidInputError, match=words):
            copy_threads(source, target, **wrong)
    with pytest.raises(InvalidInputError, match="does not exist"):
        copy_threads(tmp_path / "absent.db", target)
    with pytest.raises(InvalidInputError, match="one saver"):
        copy_threads(source, source)
    assert not target.exists() and not (tmp_path / "absent.db").exists()


def test_an_error_names_the_database_that_failed(postgres_url, sqlite_path, source):
    copy_threads(source, postgres_url)

    def hang_up(_):
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        run_sql(postgres_url, f"SELECT pg_terminate_backend(pid, 5000) {others}")

    with pytest.raises(DatabaseError, match="Could not use Postgres"):
        copy_threads(postgres_url, sqlite_path, thread_ids=["a"], progress=hang_up)
    assert run_sql(sqlite_path, "SELECT 1 FROM checkpoints") == []
