"""A thread's own metadata, title and pin, whoever wrote the thread and whatever is done to it."""

import json
import threading
import uuid
from datetime import timedelta
from functools import partial

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt

from fixtures.marked.generate import FOLDER
from fixtures.python.scenarios import chain
from langgraph_compat import SQLSaver, copy_threads, export_archive, import_archive
from langgraph_compat.errors import InvalidInputError, RefusedError
from tests.support import cli, goldens, official_saver, run_sql
from tests.support.crowds import INDEX_FLAGS
from tests.support.graphs import chat_graph, delta_graph, transcript_graph
from tests.support.savers import config, put
from tests.support.serializers import PickleSerializer, stored_bytes

ADA, BOB, REVIEWER = ({"user_id": name} for name in ("ada", "bob", "reviewer"))
OLD, NEW = (EncryptedSerializer.from_pycryptodome_aes(key=letter * 32) for letter in (b"o", b"n"))
LONG = "é" * 3000


def given(thread_id, metadata):
    return {"configurable": {"thread_id": thread_id}, "metadata": metadata}


def say(saver, thread_id, metadata, text="hello", **options):
    return chat_graph(saver).invoke({"messages": [("user", text)]}, given(thread_id, metadata), **options)


def approved(saver, thread_id="t", **options):
    graph = chain(MessagesState, ask=lambda state: {"messages": [("ai", interrupt("Sure?"))]}).compile(saver)
    graph.invoke({"messages": [("user", "refund")]}, given(thread_id, ADA), **options)
    graph.invoke(Command(resume="yes"), given(thread_id, REVIEWER | {"desk": 3}), **options)


def found(saver, metadata=None, **options):
    return [one.thread_id for one in saver.list_threads(metadata=metadata, **options)]


def own(saver, thread_id="t"):
    info = saver.get_thread(thread_id)
    return info.title, info.metadata, info.pinned


@pytest.mark.parametrize("writer", ["official", "python", "compact", "js"])
def test_the_first_run_that_gives_a_key_sets_it_and_no_prune_changes_that(database, writer):
    with SQLSaver(database, layout="python" if writer == "official" else writer) as saver:
        with official_saver(database) as official:
            approved(official if writer == "official" else saver)
        for clean_up in (int, partial(saver.apply_retention, keep_last=2), partial(saver.prune, ["t"])):
            clean_up()
            assert own(saver) == ("refund", ADA | {"desk": 3}, False)
            assert (found(saver, ADA | {"desk": 3}), found(saver, REVIEWER)) == (["t"], [])
            assert (saver.count_threads(metadata=ADA), saver.count_threads(metadata=REVIEWER)) == (1, 0)
            assert saver.apply_retention(idle_for=timedelta(), metadata=REVIEWER).thread_ids == []
            assert saver.apply_retention(idle_for=timedelta(), metadata=ADA, dry_run=True).thread_ids == ["t"]
            with pytest.raises(RefusedError, match='others="keep"'):
                saver.erase_threads(metadata=REVIEWER)
        assert run_sql(database, "SELECT count(*) FROM checkpoints") == [(1,)]
        assert saver.erase_threads(metadata=ADA) == ["t"] and saver.get_thread("t") is None


def test_an_erasure_is_told_what_to_do_with_others_threads(saver):
    approved(saver, durability="exit")
    say(saver, "own", REVIEWER)
    with pytest.raises(RefusedError, match=r"Nothing was erased.*'t'"):
        saver.erase_threads(metadata=REVIEWER)
    assert (erased := saver.erase_threads(metadata=REVIEWER, others="keep")) == ["own"] and "'t'" in erased.notes[0]
    assert saver.erase_threads(metadata=REVIEWER, others="erase") == ["t"] and saver.count_threads() == 0


def test_a_pruned_thread_remembers_everyone_who_took_part():
    with SQLSaver(":memory:") as saver:
        place = config()
        for number in range(150):
            place = put(saver, {}, place, {"user_id": number})
        met = partial(saver.erase_threads, others="erase", dry_run=True)
        assert met(metadata={"user_id": 140}) == ["t"]
        saver.prune(["t"])
        assert [met(metadata={"user_id": number}) for number in (0, 100, 101, 149)] == [["t"]] * 4


def asks_twice_in_a_node(saver):
    return chain(MessagesState, ask=lambda state: {"messages": [interrupt(1) + interrupt(2)]}).compile(saver)


def asks_twice_in_a_subgraph(saver):
    ask = {name: lambda state: {"messages": [interrupt("Sure?")]} for name in "ab"}
    return chain(MessagesState, inner=chain(MessagesState, **ask).compile()).compile(saver)


@pytest.mark.parametrize(
    ("build", "is_ours"),
    [(asks_twice_in_a_node, True), (asks_twice_in_a_subgraph, True), (asks_twice_in_a_subgraph, False)],
)
def test_an_erasure_meets_a_reviewer_who_stored_no_root_checkpoint(database, build, is_ours):
    with SQLSaver(database) as saver, official_saver(database) as official:
        graph = build(saver if is_ours else official)
        graph.invoke({"messages": ["refund"]}, given("t", ADA))
        graph.invoke(Command(resume="yes"), given("t", REVIEWER))
        finish = partial(graph.invoke, Command(resume="yes"), given("t", ADA))
        for step in int, finish, partial(saver.prune, ["t"]):
            step()
            assert (found(saver, ADA), found(saver, REVIEWER)) == (["t"], [])
            with pytest.raises(RefusedError, match="took part"):
                saver.erase_threads(metadata=REVIEWER)
        assert saver.erase_threads(metadata=REVIEWER, others="erase") == ["t"]


def test_an_erasure_finds_a_first_run_that_was_killed_inside_a_subgraph(database):
    with SQLSaver(database) as saver, official_saver(database) as official:
        asks_twice_in_a_subgraph(official).invoke({"messages": ["refund"]}, given("t", ADA), durability="exit")
        run_sql(database, "DELETE FROM checkpoints WHERE checkpoint_ns = ''")
        assert saver.erase_threads(metadata=ADA) == ["t"] and saver.count_threads() == 0


async def test_an_update_changes_what_is_given_and_no_checkpoint(saver, database, layout):
    say(saver, "t", ADA | {"plan": "free", "folder": "a"})
    before, info = list(saver.list(config())), saver.get_thread("t")
    await saver.aupdate_thread(
        "t", title="password=swordfish", metadata={"plan": "paid", "folder": None, "tags": ["x"]}
    )
    saver.update_thread("t", pinned=True)
    assert list(saver.list(config())) == before and (await saver.aget_thread("t")).last_activity == info.last_activity
    saver.put(before[0].parent_config, before[0].checkpoint, before[0].metadata, {})
    saver.put(
        before[0].parent_config, before[0].checkpoint, before[0].metadata, before[0].checkpoint["channel_versions"]
    )
    assert own(saver)[::2] == ("password=swordfish", True)
    with official_saver(database) as official:
        say(official if layout == "python" else saver, "t", BOB | {"plan": "free", "folder": "b", "run_id": "r"})
    saver.update_thread("t", metadata={"n": 1})
    saver.delete_for_runs(["r"])
    saver.prune(["t"])
    assert own(saver) == ("password=swordfish", ADA | {"plan": "paid", "tags": ["x"], "n": 1}, True)
    assert [await saver.acount_threads(metadata=one) for one in ({"plan": "free"}, {"tags": ["x"]})] == [0, 1]
    saver.update_thread("t", title="", pinned=False)
    assert own(saver)[::2] == ("hello", False) and b"swordfish" not in stored_bytes(database)


def prune_as_another_program(database):
    newer = "SELECT 1 FROM checkpoints c WHERE c.thread_id = checkpoints.thread_id AND c.checkpoint_id > "
    run_sql(database, f"DELETE FROM checkpoints WHERE EXISTS ({newer} checkpoints.checkpoint_id)")


@pytest.mark.parametrize("layout", ["python", "compact", "js"])
def test_the_owner_title_and_pin_outlast_a_prune_by_another_program(database, layout):
    with SQLSaver(database, layout=layout, serde=None if layout == "js" else OLD) as saver:
        approved(saver)
        for name in "renamed", "updated", "anonymous":
            say(saver, name, ADA)
        first = saver.get_messages("renamed")[-1]["fork_from"]
        saver.copy_thread("renamed", "copy")
        say(saver, "copy", BOB)
        chat_graph(saver).invoke(None, config("copy", "", first) | {"metadata": REVIEWER})
        saver.update_thread("renamed", title="swordfish", pinned=True, metadata=BOB)
        say(saver, "renamed", ADA, durability="exit")
        say(saver, "anonymous", {})
        chat_graph(saver).update_state(given("updated", REVIEWER), {"messages": ["noted"]})
        prune_as_another_program(database)
        assert own(saver, "renamed") == ("swordfish", BOB, True)
        assert (found(saver, ADA), found(saver, BOB)) == (["anonymous", "t", "updated"], ["copy", "renamed"])
        assert saver.erase_threads(metadata=REVIEWER, others="keep") == []
        say(saver, "renamed", ADA)
        saver.update_thread("renamed", title="", pinned=False, metadata=ADA)
        assert own(saver, "renamed") == ("hello", ADA, False) and b"swordfish" not in stored_bytes(database)


@pytest.mark.parametrize("is_our_prune", [True, False])
def test_a_change_during_a_run_is_not_undone_by_the_run(saver, database, is_our_prune):
    say(saver, "t", ADA)
    saver.update_thread("t", title="Old", pinned=True)
    rename = partial(saver.update_thread, "t", title="New", pinned=False, metadata=BOB)
    graph = chain(MessagesState, rename=lambda state: rename(), after=lambda state: None).compile(saver)
    graph.invoke({"messages": ["hi"]}, given("t", ADA), durability="sync")
    again = partial(say, saver, "t", ADA)
    by_others = again, again, partial(prune_as_another_program, database)
    for step in int, *([partial(saver.prune, ["t"])] if is_our_prune else by_others):
        step()
        assert own(saver) == ("New", BOB, False) and found(saver, ADA) == []


def test_a_rollback_of_the_first_run_keeps_the_owner_title_and_pin(saver):
    def roll_back(state):
        saver.update_thread("t", title="Tea", pinned=True)
        second = {"configurable": {"thread_id": "t", "on_busy": "rollback"}, "metadata": REVIEWER}
        (other := threading.Thread(target=chat_graph(saver).invoke, args=({"messages": ["two"]}, second))).start()
        other.join()

    graph = chain(MessagesState, roll_back=roll_back).compile(saver)
    with pytest.raises(RefusedError):
        graph.invoke({"messages": ["one"]}, given("t", ADA), durability="sync")
    assert own(saver) == ("Tea", ADA, True) and saver.get_messages("t")[0]["text"] == "two"


def test_an_id_that_others_sql_freed_is_a_new_thread(database):
    with SQLSaver(database) as saver, official_saver(database) as official:
        say(saver, "t", ADA)
        saver.update_thread("t", title="Ada's", metadata={"archived": True}, pinned=True)
        run_sql(database, "DELETE FROM checkpoints")
        assert saver.get_thread("t") is None
        say(official, "t", BOB)
        assert own(saver) == ("hello", BOB, False) and saver.erase_threads(metadata=ADA) == []


def test_a_copy_is_whoever_is_named_or_first_runs_it(saver):
    say(saver, "t", ADA)
    saver.update_thread("t", title="Tea", pinned=True)
    for name in "shared", "again", "named":
        saver.copy_thread("t", name, metadata=BOB if name == "named" else None)
    assert own(saver, "shared") == ("Tea", {}, False)
    for name, user in {"shared": BOB, "again": ADA, "named": ADA}.items():
        say(saver, name, user)
    for _ in range(2):
        assert (found(saver, ADA), found(saver, BOB)) == (["again", "t"], ["named", "shared"])
        with pytest.raises(RefusedError, match="'named', 'shared'"):
            saver.erase_threads(metadata=ADA)
        saver.apply_retention(keep_last=1)
    assert saver.erase_threads(metadata=ADA, others="keep") == ["again", "t"]


def test_a_copy_that_an_earlier_release_marked_goes_to_its_first_run(saver):
    parent = put(saver, {}, config(), ADA | {"run_id": "r", "compat_copied_1": True})
    assert found(saver, ADA) == ["t"]
    put(saver, {}, parent, BOB)
    assert (found(saver, ADA), found(saver, BOB)) == ([], ["t"])


@pytest.mark.parametrize("build", [chat_graph, transcript_graph, partial(delta_graph, snapshot_frequency=3)])
def test_a_copy_can_end_at_an_earlier_checkpoint(saver, database, build):
    graph = build(saver)
    key = "log" if "log" in graph.channels else "messages"
    ends = []
    for text in "one", "two", "swordfish":
        graph.invoke({key: [text]}, given("t", ADA))
        ends.append(graph.get_state(given("t", {})))
    at = ends[1].config["configurable"]["checkpoint_id"]
    for _ in range(2):
        saver.copy_thread("t", "u", at=at, metadata=BOB)
    with pytest.raises(InvalidInputError, match="no root checkpoint"):
        saver.copy_thread("t", "v", at="unknown")
    with pytest.raises(RefusedError, match="mix the two"):
        saver.copy_thread("t", "u", at=ends[0].config["configurable"]["checkpoint_id"])
    assert graph.get_state(given("t", {})).values == ends[2].values
    saver.delete_thread("t")
    assert graph.get_state(given("u", {})).values == ends[1].values and b"swordfish" not in stored_bytes(database)
    assert len(graph.invoke({key: ["three"]}, given("u", {}))[key]) == 6
    assert found(saver) == found(saver, BOB) == ["u"] and saver.verify() == []


def test_an_id_is_found_however_it_was_spelled(database):
    person = uuid.uuid4()
    values = {"text": "12", "number": 12, "float": 12.0, "padded": "012", "flag": True, "one": 1, "uuid": person}
    with SQLSaver(database) as saver:
        for name, value in (values | {"long": LONG, "longer": LONG + "!"}).items():
            put(saver, {}, config(name) | {"metadata": {"user": value}}, {"it's": [name, 0]})
        put(saver, {}, config("upper"), {"user": str(person).upper()})
        chat_graph(saver).invoke({"messages": ["hi"]}, {"configurable": {"thread_id": person, "user": person}})
        assert found(saver, {"user": "12"}) == found(saver, {"user": 12}) == ["float", "number", "text"]
        assert [found(saver, {"user": one}) for one in (True, 1, LONG, None)] == [["flag"], ["one"], ["long"], []]
        assert found(saver, {"user": 12, "it's": ["float"]}) == ["float"]
        assert saver.erase_threads(metadata={"user": 12}) == ["float", "number", "text"]
        assert saver.erase_threads(metadata={"user": person}) == [str(person), "upper", "uuid"]


def test_metadata_that_sqlite_cannot_parse_is_still_found(sqlite_path):
    with official_saver(sqlite_path) as official:
        for name in "ab":
            put(official, {}, put(official, {}, config(name), {"user": name, "score": float("nan")}))
    with SQLSaver(sqlite_path) as saver:
        saver.update_thread("b", pinned=True)
        assert found(saver, {"user": "a"}) == ["a"] and found(saver, order="recent") == ["b", "a"]
        saver.prune(["a", "b"])
        assert found(saver, {"user": "a"}) == ["a"] and found(saver, order="recent") == ["b", "a"]


@pytest.mark.parametrize("flags", [[], INDEX_FLAGS])
def test_pinned_threads_come_first_on_every_page(database, flags):
    assert cli.run("migrate", database, *flags).status == 0
    with SQLSaver(database) as saver:
        for name in "abcdef":
            put(saver, {}, config(name), BOB if name in "ce" else ADA)
        for name in "ace":
            saver.update_thread(name, pinned=True, metadata=ADA if name == "c" else None)
        for metadata, expected in (None, "ecafdb"), (ADA, "cafdb"), (BOB, "e"):
            listed, after = "", None
            while page := saver.list_threads(order="recent", metadata=metadata, limit=2, after=after):
                listed, after = listed + "".join(one.thread_id for one in page), page[-1].cursor
            assert listed == expected


@pytest.mark.parametrize("new", [NEW, PickleSerializer()], ids=["key", "custom"])
def test_a_title_is_as_private_as_the_messages_through_every_move(database, layout, new, sqlite_path, tmp_path):
    expected, opened = ("swordfish", ADA | {"archived": True}, True), partial(SQLSaver, database, layout=layout)
    with opened() as plain, opened(serde=OLD) as old, opened(serde=new) as newer:
        say(plain, "t", ADA)
        plain.update_thread("t", title="swordfish", metadata={"archived": True}, pinned=True)
        copy_threads(plain, old)
        assert own(old) == expected and own(plain) == (None, *expected[1:])
        for keyless in plain, opened(serde=NEW):
            with pytest.raises(RefusedError, match="encrypted"):
                keyless.update_thread("t", title="swordfish")
            keyless.update_thread("t", pinned=True)
            keyless.close()
        old.update_thread("t", title="swordfish")
        assert b"swordfish" not in stored_bytes(database)
        copy_threads(old, newer, decrypt=new is not NEW)
        assert own(newer) == expected and b"swordfish" not in stored_bytes(database)
        export_archive(database, tmp_path / "archive.jsonl")
        import_archive(sqlite_path, tmp_path / "archive.jsonl")
    with SQLSaver(sqlite_path, serde=new) as restored, SQLSaver(":memory:") as decrypted, SQLSaver(":memory:") as in_js:
        copy_threads(restored, decrypted, decrypt=True)
        copy_threads(decrypted, in_js, layout="js")
        assert own(restored) == own(decrypted) == own(in_js) == expected


def test_a_secret_stays_out_of_the_mark(database):
    with official_saver(database) as official:
        say(official, "t", ADA | {"api_key": "swordfish-0123456789", "email": "ada@example.com"})
        say(official, "t", {})
    with SQLSaver(database, keep_metadata=["page_token"]) as saver:
        saver.update_thread("t", metadata={"password": "swordfish-9876543210", "page_token": "next"})
        saver.prune(["t"])
    with SQLSaver(database, exclude_metadata=["email"]) as saver:
        saver.redact_metadata()
        assert not any(text in stored_bytes(database) for text in (b"swordfish", b"example.com"))
        assert found(saver, {"api_key": "swordfish-0123456789"}) == ["t"] and own(saver)[1]["page_token"] == "next"


def test_reports_say_that_the_store_was_not_covered(database, kind):
    store = pytest.importorskip(f"langgraph.store.{kind}")
    with SQLSaver(database) as saver:
        say(saver, "t", ADA)
        assert copy_threads(saver, ":memory:").notes == [] == saver.erase_threads(metadata=BOB).notes
        with getattr(store, f"{kind.capitalize()}Store").from_conn_string(database) as memories:
            memories.setup()
        assert (
            "Store" in copy_threads(saver, ":memory:").notes[0]
            and "Store" in saver.erase_threads(metadata=BOB).notes[0]
        )
    assert "Store" in cli.run("erase", database, "--metadata", "user_id=ada").out


def test_an_erasure_says_how_many_threads_name_nobody(database):
    with SQLSaver(database) as saver, official_saver(database) as official:
        say(official, "t", {"user_id": (person := uuid.uuid4())})
        say(official, "other", BOB)
        [note] = saver.erase_threads(metadata={"user_id": person}).notes
        assert "no 'user_id' were not covered (1)" in note
        saver.update_thread("t", metadata={"user_id": person})
        assert saver.erase_threads(metadata=BOB).notes == []


def test_the_commands_follow_the_same_rule(database, monkeypatch):
    with SQLSaver(database, serde=OLD) as saver:
        approved(saver)
    assert "LANGGRAPH_AES_KEY" in cli.run("update", database, "t", "--title", "swordfish").err
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "o" * 32)
    assert cli.run("update", database, "t", "--title", "swordfish", "--pin", "--metadata", "desk=null").status == 0
    info = json.loads(cli.run("thread", database, "t", "--json").out)
    assert (info["title"], info["metadata"], info["pinned"]) == ("swordfish", ADA, True)
    assert "title: swordfish" in cli.run("thread", database, "t").out and b"swordfish" not in stored_bytes(database)
    counts = (cli.run("threads", database, "--count", "--metadata", f"user_id={name}") for name in ("ada", "reviewer"))
    assert [int(one.out) for one in counts] == [1, 0]
    erase = partial(cli.run, "erase", database, "--metadata", "user_id=reviewer", "--json")
    assert erase().status == 1 and json.loads(erase("--others", "erase").out)["thread_ids"] == ["t"]


@pytest.mark.parametrize(
    "call",
    [
        lambda saver: saver.update_thread("unknown", pinned=True),
        lambda saver: saver.update_thread("t", title=1),
        lambda saver: saver.update_thread("t", title="\0"),
        lambda saver: saver.update_thread("t", pinned="no"),
        lambda saver: saver.update_thread("t", metadata={"step": 1}),
        lambda saver: saver.copy_thread("t", "u", metadata={"compat_thread_1": {}}),
        lambda saver: saver.list_threads(metadata={"run_id": "r"}),
        lambda saver: saver.count_threads(status="waiting"),
        lambda saver: saver.erase_threads(metadata=ADA, others="all"),
    ],
)
def test_bad_input_changes_nothing(call):
    with SQLSaver(":memory:") as saver:
        say(saver, "t", ADA)
        with pytest.raises(InvalidInputError):
            call(saver)
        assert found(saver) == ["t"] and own(saver) == ("hello", ADA, False)


def test_the_golden_marks_open(database, kind):
    with SQLSaver(database, serde=OLD) as saver:
        saver.setup()
        goldens.load(database, {"schema": {}, "rows": json.loads((FOLDER / f"marks-1-{kind}.json").read_text())})
        for name in "plain", "encrypted":
            assert own(saver, name) == ("Refund", ADA | {"archived": True}, True)
        assert saver.erase_threads(metadata=REVIEWER, others="erase") == ["encrypted", "plain"]
