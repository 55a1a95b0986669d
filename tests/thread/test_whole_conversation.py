"""`get_messages(full=True)`: what a summary or a trim took out stays, and what was deleted on purpose does not."""

import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langgraph.graph import MessagesState
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite

from fixtures.pruned.generate import FOLDER
from fixtures.python.scenarios import chain, encrypting
from langgraph_compat import SQLSaver, copy_threads, export_archive, import_archive
from langgraph_compat.errors import DamagedDataError, InvalidInputError
from langgraph_compat.thread import conversation
from langgraph_compat.thread.thread import Thread
from tests.js import agents, sides
from tests.maintenance.test_erasure import occurrences
from tests.support import cli, goldens, official_saver, run_sql
from tests.support.echoing import EchoModel, said, summarizing, talk
from tests.support.serializers import PickleSerializer, ReversingSerializer, stored_bytes

T = {"configurable": {"thread_id": "t"}}
CLEAR = RemoveMessage(REMOVE_ALL_MESSAGES)


@before_model
def keep_the_ends(state, runtime):
    messages = state["messages"]
    return {"messages": [CLEAR, messages[0], *messages[-2:]]} if len(messages) > 3 else None


@before_model
def drop_the_oldest(state, runtime):
    return {"messages": [RemoveMessage(message.id) for message in state["messages"][:-3]]}


def trimming(saver):
    return create_agent(EchoModel(), middleware=[keep_the_ends], checkpointer=saver)


def sliding(saver):
    return create_agent(EchoModel(), middleware=[drop_the_oldest], checkpointer=saver)


def deep(saver):
    from deepagents import create_deep_agent

    return create_deep_agent(EchoModel(), middleware=[keep_the_ends], checkpointer=saver)


def whole(saver, thread_id="t"):
    return [message["text"] for message in saver.get_messages(thread_id, full=True) if not message["hidden"]]


def paged(saver, limit):
    found = page = saver.get_messages("t", full=True, limit=limit)
    while page := saver.get_messages("t", full=True, before=page[0]["cursor"], limit=limit):
        found = page + found
    return found


@pytest.mark.parametrize(
    ("kind", "layout", "serde", "build", "durability"),
    [
        ("sqlite", "python", None, summarizing, "sync"),
        ("sqlite", "python", encrypting, trimming, "async"),
        ("sqlite", "python", PickleSerializer, summarizing, "exit"),
        ("sqlite", "python", ReversingSerializer, sliding, "sync"),
        ("postgres", "python", ReversingSerializer, summarizing, "sync"),
        ("sqlite", "compact", encrypting, summarizing, "sync"),
        ("sqlite", "js", None, sliding, "sync"),
        ("sqlite", "python", None, deep, "exit"),
        ("postgres", "python", encrypting, summarizing, "sync"),
        ("postgres", "compact", None, deep, "sync"),
        ("postgres", "js", None, summarizing, "async"),
    ],
)
def test_every_turn_survives_summaries_trims_and_prunes(database, kind, layout, serde, build, durability):
    with SQLSaver(database, layout=layout, serde=serde and serde()) as saver:
        agent = build(saver)
        talk(agent, range(7), durability=durability)
        before = saver.get_messages("t", full=True)
        assert whole(saver) == said(range(7)) and paged(saver, 3) == before
        assert [m for m in before if not m["compacted"]] == saver.get_messages("t") and len(saver.get_messages("t")) < 8
        assert [m["created_at"] for m in before if not m["hidden"]] == sorted(
            m["created_at"] for m in before if not m["hidden"]
        )
        planned, removed = saver.apply_retention(keep_last=1, dry_run=True), saver.apply_retention(keep_last=1)
        assert (planned.checkpoints, planned.kept) == (removed.checkpoints, removed.kept)
        assert ("conversation", 1) in [(kept.reason, kept.checkpoints) for kept in removed.kept]
        after = saver.get_messages("t", full=True)
        assert [m for m in after if m["compacted"]] == [m | {"fork_from": None} for m in before if m["compacted"]]
        assert (len(list(agent.get_state_history(T))), saver.apply_retention(keep_last=1).checkpoints) == (1, 0)
        for turns, keep_last in (range(7, 10), 4), (range(10, 11), 1):
            talk(agent, turns, durability=durability)
            saver.apply_retention(keep_last=keep_last)
            assert whole(saver) == said(range(turns.stop)) and paged(saver, 4) == saver.get_messages("t", full=True)
        [info] = saver.list_threads(search="RE: QUESTION 1.")
        assert (info.title, saver.verify()) == ("question 0.", [])
        assert serde is not encrypting or b"question" not in stored_bytes(database)
        saver.delete_thread("t")
        assert b"question" not in stored_bytes(database)


def node_that(update):
    def act(saver, ids):
        chain(MessagesState, forget=lambda _: {"messages": update(ids)}).compile(saver).invoke({"messages": []}, T)

    return act


def caller_that(update, how="update_state"):
    def act(saver, ids):
        graph, given = chain(MessagesState, idle=lambda _: {}).compile(saver), {"messages": update(ids)}
        if how == "update_state":
            graph.update_state(T, given, as_node="idle")
        else:
            graph.invoke(given if how == "input" else Command(update=given, goto="idle"), T)

    return act


# Each acts on a state that holds a summary of turns 0 and 1, and then turns 2 and 3. It gives what must then be gone.
SUMMARIZED, EVERYTHING = said([0, 1]), said(range(4))
DELETIONS = {
    "by update_state": (caller_that(lambda ids: [RemoveMessage(ids[1])]), ["question 2."]),
    "by an input": (caller_that(lambda ids: list(map(RemoveMessage, ids[:3])), "input"), said(range(3))),
    "by a Command": (caller_that(lambda ids: list(map(RemoveMessage, ids[:3])), "command"), said(range(3))),
    "the summary": (caller_that(lambda ids: [RemoveMessage(ids[0])]), SUMMARIZED),
    "the summary reworded": (caller_that(lambda ids: [HumanMessage("brief", id="s", name="summary")]), ["in short"]),
    "overwritten": (caller_that(lambda ids: Overwrite([HumanMessage("anew")])), EVERYTHING),
    "redacted": (caller_that(lambda ids: [SystemMessage("redacted", id=ids[1])]), ["question 2."]),
    "the newest by a node": (node_that(lambda ids: [RemoveMessage(ids[-1])]), ["Re: question 3."]),
    "the middle by a node": (node_that(lambda ids: list(map(RemoveMessage, ids[2:4]))), EVERYTHING[5:7]),
    "cleared by a node": (node_that(lambda ids: [CLEAR, AIMessage("anew")]), EVERYTHING),
}


@pytest.mark.parametrize("is_pruned_first", [False, True])
@pytest.mark.parametrize("deletion", DELETIONS)
def test_what_was_deleted_on_purpose_stays_gone(sqlite_path, deletion, is_pruned_first):
    act, gone = DELETIONS[deletion]
    with SQLSaver(sqlite_path) as saver:
        graph = chain(MessagesState, idle=lambda _: {}).compile(saver)
        chat = [(AIMessage if at % 2 else HumanMessage)(text, id=str(at)) for at, text in enumerate(EVERYTHING)]
        graph.invoke({"messages": chat}, T)
        summary = HumanMessage("in short", id="s", additional_kwargs={"lc_source": "summarization"})
        graph.update_state(T, {"messages": [CLEAR, summary, *chat[4:]]})
        if is_pruned_first:
            saver.apply_retention(keep_last=1)
        assert whole(saver) == EVERYTHING
        act(saver, ["s", "4", "5", "6", "7"])
        for _ in range(2):
            assert [text for text in whole(saver) if text != "anew"] == [t for t in EVERYTHING if t not in gone]
            assert saver.list_threads(search=gone[-1]) == [] or gone[-1].startswith("question")
            assert saver.list_threads()[0].title not in gone
            saver.apply_retention(keep_last=1)
        saver.reclaim_space()
    assert occurrences(sqlite_path, gone[-1]) == sum(gone[-1] in text for text in EVERYTHING if text not in gone)


def test_a_deletion_does_not_pass_for_a_trim_beside_a_snapshot_that_stays():
    from typing import Annotated, TypedDict

    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph.message import _messages_delta_reducer

    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(_messages_delta_reducer, snapshot_frequency=6)]

    with SQLSaver(":memory:") as saver:
        graph = chain(State, reply=lambda s: {"messages": [AIMessage(f"Re: {s['messages'][-1].text}")]}).compile(saver)
        talk(graph, range(3))
        graph.update_state(T, {"messages": [RemoveMessage(saver.get_messages("t")[0]["id"])]})
        talk(graph, [3])
        assert "snapshot" in [kept.reason for kept in saver.apply_retention(keep_last=1).kept]
        assert whole(saver) == said(range(4))[1:]


@pytest.mark.parametrize(
    ("kind", "layout", "build"),
    [("sqlite", "js", deep), ("postgres", "python", deep), ("sqlite", "compact", summarizing)],
)
def test_invoking_from_fork_from_replaces_the_message_and_what_follows(database, kind, layout, build):
    def start(at):
        message = [message for message in saver.get_messages("t", full=True) if not message["hidden"]][at]
        return {"configurable": {"thread_id": "t", "checkpoint_id": message["fork_from"]}}

    with SQLSaver(database, layout=layout) as saver:
        agent = build(saver)
        talk(agent, range(6))
        replaced = saver.get_messages("t")[-1]["id"]
        agent.invoke(None, start(-1))
        assert whole(saver) == said(range(6)) and saver.get_messages("t")[-1]["id"] != replaced
        for at, turn in (8, 40), (2, 10), (2, 11), (0, 20), (0, 21):
            agent.invoke({"messages": [("user", f"question {turn}.")]}, start(at))
            assert whole(saver) == said([*range(at // 2), turn])
        assert saver.list_threads()[0].title == "question 21."
        saver.copy_thread("t", "u", at=start(0)["configurable"]["checkpoint_id"])
        agent.invoke({"messages": ["question 30."]}, {"configurable": {"thread_id": "u"}})
        assert whole(saver, "u") == said([30])


def test_a_deep_agent_that_is_told_the_same_again_and_again():
    with SQLSaver(":memory:") as saver:
        talk(deep(saver), [0, 1, 1, 0, 0, 1])
        assert whole(saver) == said([0, 1, 1, 0, 0, 1])
        found = saver.get_messages("t", full=True)
        assert paged(saver, 3) == found
        for at, message in enumerate(found):
            assert len(saver.get_messages("t", full=True, checkpoint_id=message["fork_from"])) == at


def test_there_is_no_fork_point_that_would_also_replace_an_earlier_message():
    with SQLSaver(":memory:") as saver:
        talk(summarizing(saver), range(2), durability="exit")
        assert [bool(message["fork_from"]) for message in saver.get_messages("t")] == [False, False, True, False]
        assert saver.get_messages("t", limit=1)[0]["fork_from"] is None


def test_a_page_reads_few_states_and_a_wrong_cursor_is_named(monkeypatch):
    with SQLSaver(":memory:") as saver:
        talk(sliding(saver), range(40))
        read, record = [], Thread.record
        monkeypatch.setattr(Thread, "record", lambda *args: read.append(args) or record(*args))
        assert [m["text"] for m in saver.get_messages("t", full=True, limit=6)] == said(range(37, 40))
        assert len(read) < 25 and saver.get_messages("t", limit=0) == []
        with pytest.raises(InvalidInputError, match="full"):
            saver.get_messages("t", before=saver.get_messages("t", full=True)[0]["id"])
        with pytest.raises(InvalidInputError, match="limit"):
            saver.get_messages("t", limit=-1)


def windowed(saver, size):
    """A chat that keeps its last `size` messages."""

    def reply(state):
        gone = [RemoveMessage(message.id) for message in state["messages"][: 1 - size]]
        return {"messages": [*gone, AIMessage(f"Re: {state['messages'][-1].text}")]}

    return chain(MessagesState, reply=reply).compile(saver)


def test_the_whole_conversation_is_not_gone_through_again_for_each_trim(monkeypatch):
    with SQLSaver(":memory:") as saver:
        talk(windowed(saver, 4), range(100))
        seen, cursor = [], conversation._cursor
        monkeypatch.setattr(conversation, "_cursor", lambda *args: seen.append(args) or cursor(*args))
        assert whole(saver) == said(range(100)) and len(seen) < 12 * 200


def test_a_title_reads_a_state_for_each_window_and_not_for_each_trim(monkeypatch):
    with SQLSaver(":memory:") as saver:
        talk(windowed(saver, 30), range(100))
        read, record = [], Thread.record
        monkeypatch.setattr(Thread, "record", lambda *args: read.append(args) or record(*args))
        assert saver.get_thread("t").title == "question 0." and len(read) < 40


@pytest.mark.parametrize("how", ["input", "update_state", "put back", "summary", "the first alone"])
@pytest.mark.parametrize("turn", [9, 14])
def test_a_title_that_was_trimmed_and_then_deleted_stays_gone(how, turn):
    with SQLSaver(":memory:") as saver:
        talk(graph := windowed(saver, 40 if how == "the first alone" else 12), range(turn))
        held = graph.get_state(T).values["messages"]
        updates = {
            "update_state": [[CLEAR]],
            "put back": [[CLEAR], held],
            "summary": [[CLEAR, HumanMessage("brief", id="s", name="summary"), *held[2:]], [RemoveMessage("s")]],
            "the first alone": [[RemoveMessage(held[0].id)]],
        }
        for update in updates.get(how, ()):
            graph.update_state(T, {"messages": update})
        if how == "input":
            graph.invoke({"messages": [CLEAR, "question anew."]}, T)
        talk(graph := windowed(saver, 12), range(turn, 25))
        first = next(text for text in whole(saver) if text.startswith("question"))
        assert saver.get_thread("t").title == first != "question 0."


@sides.needs_node
def test_langgraph_js_summarizes_and_goes_on_after_a_prune(sqlite_path):
    with SQLSaver(sqlite_path, layout="js") as saver:
        for turn in range(6):
            agents.js_act(sqlite_path, "summary", "t", {"say": f"turn {turn}", "replies": ["reply"]})
            assert turn != 3 or saver.apply_retention(keep_last=1).checkpoints
        assert whole(saver) == [text for turn in range(6) for text in (f"turn {turn}", "reply")]
        assert paged(saver, 1) == saver.get_messages("t", full=True) and saver.get_thread("t").title == "turn 0"


@pytest.fixture
def golden(database, kind):
    with SQLSaver(database) as saver:
        saver.setup()
    return goldens.load(
        database, {"schema": {}, "rows": json.loads((FOLDER / f"conversation-1-{kind}.json").read_text())}
    )


def test_the_golden_travels_and_the_official_saver_continues_it(golden, kind, make_database, tmp_path):
    export_archive(golden, tmp_path / "archive.jsonl")
    import_archive(imported := make_database("sqlite"), tmp_path / "archive.jsonl")
    for layout, serde in ("js", None), ("compact", encrypting()):
        with SQLSaver(
            make_database("sqlite" if kind == "postgres" else "postgres"), layout=layout, serde=serde
        ) as saver:
            copy_threads(imported, saver, layout=layout)
            talk(summarizing(saver), [5])
            saver.copy_thread("t", "u", at=saver.get_messages("t")[-2]["fork_from"])
            assert whole(saver, "u") == said(range(5)) and saver.verify() == []
    with official_saver(golden) as official, SQLSaver(golden) as saver:
        talk(summarizing(official), range(5, 9))
        assert whole(saver) == said(range(9)) and saver.verify() == []
        assert "question 0." in cli.run("messages", golden, "t", "--full").out
        last = cli.run("messages", golden, "t", "--limit", "1", "--json").json
        assert cli.run("messages", golden, "t", "--limit", "1", "--before", last[0]["id"]).out.endswith(
            " question 8.\n"
        )
        run_sql(
            golden, f"DELETE FROM {'writes' if kind == 'sqlite' else 'checkpoint_writes'} WHERE channel LIKE 'compat%'"
        )
        with pytest.raises(DamagedDataError, match="earlier messages"):
            whole(saver)


def test_a_prune_without_the_key_spares_a_summarized_thread(database):
    with SQLSaver(database, serde=encrypting()) as saver:
        talk(summarizing(saver), range(5))
        assert "Without the key" in cli.run("prune", database, "--keep-last", "1").out
        assert whole(saver) == said(range(5))


def test_a_prune_with_a_key_does_not_encrypt_a_plain_thread(sqlite_path):
    with SQLSaver(sqlite_path) as plain, SQLSaver(sqlite_path, serde=encrypting()) as keyed:
        talk(summarizing(plain), range(5))
        assert keyed.apply_retention(keep_last=1).checkpoints and whole(plain) == said(range(5))
