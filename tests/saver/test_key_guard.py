"""A worker that has no key adds no plaintext to a database of encrypted threads."""

import pytest

from fixtures.python.scenarios import chain, encrypting, thread
from langgraph_compat import Sessions, SQLSaver, copy_threads, export_archive, import_archive
from langgraph_compat.errors import CompatError, RefusedError
from tests.support.goldens import rows_of
from tests.support.graphs import State, chat_graph, talk
from tests.support.official import official_saver
from tests.support.savers import config, put


@pytest.mark.parametrize("writer", ["official", "python", "compact"])
@pytest.mark.parametrize("own", ["python", "compact", "js"])
async def test_nothing_runs_and_nothing_is_stored(database, writer, own):
    ours = SQLSaver(database, serde=encrypting(), layout=writer.replace("official", "python"))
    with official_saver(database, encrypting()) as official, ours:
        ours.setup()
        talk(chat_graph(official if writer == "official" else ours), 2, "m")
        latest = ours.get_tuple(config("m")).config
    ran, before = [], rows_of(database)
    with SQLSaver(database, layout=own) as saver:
        graph = chain(State, step=ran.append).compile(saver)
        for name in "a", "z":
            with pytest.raises(RefusedError, match=r"has no key.*require_encryption=False"):
                graph.invoke({"value": "private"}, thread(name))
            with pytest.raises(RefusedError, match="has no key"):
                await graph.ainvoke({"value": "private"}, thread(name), durability="exit")
            with pytest.raises(RefusedError, match="has no key"):
                graph.update_state(thread(name), {"value": "private"}, as_node="step")
        with pytest.raises(CompatError):
            put(saver, {"value": "private"}, latest)
        with pytest.raises(CompatError):
            saver.put_writes(latest, [("value", "private")], "task")
    assert (ran, rows_of(database)) == ([], before)


def test_a_session_is_not_saved_in_the_clear(saver, database):
    with SQLSaver(database, serde=encrypting()) as keyed:
        Sessions(keyed).save("a", {"n": [1]})
    before = rows_of(database)
    with pytest.raises(RefusedError, match="has no key"):
        Sessions(saver).save("b", {"text": "private"})
    with pytest.raises(RefusedError, match="has no key"):
        Sessions(saver).save_pending("b", ["private"])
    assert rows_of(database) == before


def test_a_state_of_primitives_does_not_hide_that_a_thread_is_encrypted(postgres_url):
    builder = chain(State, step=lambda state: {"other": 1})
    with official_saver(postgres_url, encrypting()) as official:
        builder.compile(official).invoke({"value": "text"}, thread("t"))
    with SQLSaver(postgres_url) as saver, pytest.raises(RefusedError, match="it is encrypted"):
        builder.compile(saver).invoke({"value": "private"}, thread("t"))


def test_a_running_worker_notices_that_the_database_was_encrypted(saver, database):
    talk(chat_graph(saver), 1, "before")
    with SQLSaver(database, serde=encrypting()) as keyed:
        copy_threads(saver, keyed)
    for attempt in range(40):
        with pytest.raises(RefusedError, match="has no key"):
            talk(chat_graph(saver), 1, f"after-{attempt}")


def test_plaintext_threads_go_on_and_new_ones_can_be_allowed(saver, database):
    talk(chat_graph(saver), 1, "plain")
    with SQLSaver(database, serde=encrypting()) as keyed:
        talk(chat_graph(keyed), 1, "encrypted")
    chat_graph(saver).invoke({"messages": ["again"]}, thread("plain"))
    chat_graph(saver).update_state(thread("plain"), {"messages": ["more"]})
    assert len(saver.get_messages("plain")) == 5
    with pytest.raises(RefusedError, match="has no key"):
        talk(chat_graph(saver), 1, "z")
    with SQLSaver(database, require_encryption=False) as allowed:
        talk(chat_graph(allowed), 1, "z")
    assert len(saver.get_messages("z")) == 2


@pytest.fixture
def mixed(tmp_path, layout):
    """A database with the encrypted thread "a" and the plaintext thread "b"."""
    path = tmp_path / "mixed.db"
    for name, serde in ("a", encrypting()), ("b", None):
        with SQLSaver(path, layout=layout, serde=serde, require_encryption=False) as saver:
            talk(chat_graph(saver), 1, name)
    return path


def test_a_copy_or_an_import_adds_no_plaintext(saver, database, mixed, tmp_path):
    with SQLSaver(database, serde=encrypting()) as keyed:
        talk(chat_graph(keyed), 1, "m")
    export_archive(mixed, archive := tmp_path / "mixed.jsonl")
    for target in database, saver:
        with pytest.raises(RefusedError, match="'b' would be stored in the clear"):
            copy_threads(mixed, target)
        with pytest.raises(RefusedError, match="'b' would be stored in the clear") as refusal:
            import_archive(target, archive)
        assert list(refusal.value.report.failed) == ["b"]
    assert [info.thread_id for info in saver.list_threads()] == ["a", "m"]
    with SQLSaver(database, require_encryption=False) as allowed:
        assert import_archive(allowed, archive).written == 1
    saver.delete_thread("b")
    assert copy_threads(mixed, database, thread_ids=["b"], decrypt=True).written == 1


def test_a_database_with_both_kinds_of_thread_is_backed_up_whole(database, mixed):
    assert copy_threads(mixed, database).written == 2
    with SQLSaver(mixed, require_encryption=False) as saver:
        talk(chat_graph(saver), 1, "c")
    assert copy_threads(mixed, database).stored == 3
