"""Tables of `ShallowPostgresSaver`, and SQLite files keyed by `thread_ts`, as their own releases wrote them."""

import json
import pickle
from pathlib import Path

import pytest
from langgraph.checkpoint.postgres import ShallowPostgresSaver

from fixtures.other_tables import graphs
from fixtures.python.scenarios import SCENARIOS, encrypting, plain, thread
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError, SchemaError
from tests.support import ROOT, connect, official_saver, run_sql
from tests.support.cli import run
from tests.support.goldens import load, rows_of, schema_of

THREAD_TS = ["thread-ts-0.0.32", "thread-ts-0.0.48", "thread-ts-0.0.69", "thread-ts-0.1.19"]
SHALLOW = ["shallow-0.4.10", "shallow-1.3.6"]


def golden(name):
    return json.loads((ROOT / "fixtures" / "other_tables" / f"{name}.json").read_text(encoding="utf-8"))


@pytest.fixture
def restored(make_database):
    return lambda name: load(make_database("postgres" if name in SHALLOW else "sqlite"), golden(name))


@pytest.mark.parametrize(
    ("name", "words"), [(THREAD_TS[0], "before 0.2"), (THREAD_TS[-1], "before 0.2"), (SHALLOW[1], "ShallowPostgres")]
)
def test_savers_and_commands_name_the_tables_and_leave_them(restored, make_database, name, words):
    old, new = restored(name), make_database("sqlite")
    before = schema_of(old), rows_of(old)
    with SQLSaver(old) as saver, pytest.raises(SchemaError, match=f"{words}.*langgraph-compat copy OLD NEW") as raised:
        saver.get_tuple(thread("chat"))
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    for command in ["threads", old], ["export", old], ["migrate", old], ["copy", old, old, "--allow-pickle"]:
        result = run(*command)
        assert (result.status, words in result.err) == (1, True), command
    assert run("copy", old, new, "-t", "chat", "--allow-pickle", "--json").json["written"] == 1
    with pytest.raises(InvalidInputError, match="has no thread 'absent'"):
        copy_threads(old, new, thread_ids=["absent"])
    assert (schema_of(old), rows_of(old)) == before


@pytest.mark.parametrize(("name", "layout"), [*((name, "python") for name in THREAD_TS), (THREAD_TS[-1], "compact")])
def test_threads_from_before_checkpoint_ids_go_on(restored, name, database, layout):
    old, expected, options = restored(name), golden(name), {"thread_ids": ["chat", "paused"], "allow_pickle": True}
    report = copy_threads(old, database, layout=layout, **options)
    assert report.checkpoints == sum(row["thread_id"] != "failed" for row in expected["rows"]["checkpoints"])
    assert copy_threads(old, database, layout=layout, **options).unchanged == 2
    with SQLSaver(database, layout=layout) as saver:
        for thread_id in options["thread_ids"]:
            graph = graphs.GRAPHS[thread_id](saver)
            assert graphs.plain(graph.get_state(thread(thread_id)).values) == expected["paused"][thread_id]
            assert graphs.plain(graphs.resume(graph, thread_id)) == expected["resumed"][thread_id]
            assert graphs.plain(graph.get_state(thread(thread_id)).values) == expected["resumed"][thread_id]


def test_a_finished_task_that_would_run_again_needs_consent(restored, sqlite_path):
    old = restored(THREAD_TS[-1])
    with pytest.raises(RefusedError, match=r"thread 'failed', channel 'messages'.*would run it again") as raised:
        copy_threads(old, sqlite_path)
    assert raised.value.report.written == 2
    assert {loss.thread_id for loss in copy_threads(old, sqlite_path, accept_loss=True).losses} == {"failed"}
    with SQLSaver(sqlite_path) as saver:
        state = graphs.resume(graphs.failed(saver), "failed")
    assert sorted(graphs.plain(state)) == sorted(golden(THREAD_TS[-1])["resumed"]["failed"])


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_is_loaded_unless_the_user_asks(restored, sqlite_path, tmp_path):
    with connect(old := restored(THREAD_TS[0])) as connection:
        connection.execute("UPDATE checkpoints SET checkpoint = ?", [pickle.dumps(Touch(mark := tmp_path / "loaded"))])
    with pytest.raises(RefusedError, match="allow_pickle=True"):
        copy_threads(old, sqlite_path, accept_loss=True)
    assert "--allow-pickle" in run("copy", old, sqlite_path).err
    assert not mark.exists()
    with pytest.raises(DamagedDataError):
        copy_threads(old, sqlite_path, allow_pickle=True)
    assert mark.exists()


@pytest.mark.parametrize("damage", ["checkpoint = x'7b'", "metadata = x'7b'", "thread_ts = 'then' || thread_ts"])
def test_a_damaged_thread_does_not_stop_the_others(restored, sqlite_path, damage):
    run_sql(old := restored(THREAD_TS[2]), f"UPDATE checkpoints SET {damage} WHERE thread_id = 'chat'")
    with pytest.raises(DamagedDataError, match="hread 'chat'") as raised:
        copy_threads(old, sqlite_path)
    assert (raised.value.report.written, list(raised.value.report.failed)) == (1, ["chat"])


@pytest.mark.parametrize("name", SHALLOW)
def test_shallow_threads_go_on_as_in_their_own_release(restored, name, database):
    old, expected = restored(name), golden(name)
    report = copy_threads(old, database)
    assert report.checkpoints == len(expected["rows"]["checkpoints"])
    assert "only each thread's latest checkpoint" in report.notes[0]
    assert any("DeltaChannel" in note for note in report.notes) == ("delta" in expected["paused"])
    assert copy_threads(old, database).unchanged == len(expected["paused"])
    for thread_id, paused in expected["paused"].items():
        scenario = SCENARIOS[thread_id]
        opened = SQLSaver if thread_id in report.needs_our_saver else official_saver
        with opened(database, serde=scenario.serde()) as saver:
            graph = scenario.build(saver)
            assert plain(graph.get_state(thread(thread_id)).values) == paused, thread_id
            assert plain(scenario.resume(graph, thread(thread_id))) == expected["resumed"][thread_id], thread_id


def test_shallow_tables_move_to_another_schema_under_a_key(restored):
    old = restored(SHALLOW[1])
    with SQLSaver(old, serde=encrypting()) as source, SQLSaver(old, schema="new", serde=encrypting()) as target:
        copy_threads(source, target, thread_ids=["chat", "encrypted"])
        assert "Oslo" not in repr(rows_of(old, ["new.checkpoint_blobs", "new.checkpoints"]))
        for name in "chat", "encrypted":
            assert (
                plain(SCENARIOS[name].build(target).invoke(None, thread(name))) == golden(SHALLOW[1])["resumed"][name]
            )


@pytest.mark.filterwarnings("ignore:ShallowPostgresSaver")
def test_the_shallow_saver_itself_is_a_source(restored, sqlite_path):
    names = ["chat", "failed-send", "interrupts", "subgraphs"]
    with ShallowPostgresSaver.from_conn_string(restored(SHALLOW[1])) as source:
        assert "no earlier checkpoints" in copy_threads(source, sqlite_path, thread_ids=names).notes[0]
    with SQLSaver(sqlite_path) as saver:
        for name in names:
            state = SCENARIOS[name].resume(SCENARIOS[name].build(saver), thread(name))
            assert plain(state) == golden(SHALLOW[1])["resumed"][name]
