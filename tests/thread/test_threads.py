"""`list_threads` and `get_messages`, against what the graph itself says of each thread."""

import json
import random
from contextlib import suppress
from datetime import datetime

import pytest
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt

from fixtures.js.generate import STOCK, THREADS
from fixtures.python.scenarios import SCENARIOS, Log, chain, encrypting, say, thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.thread import ordering
from tests.js import agents, scenarios, sides
from tests.support import goldens, js_goldens, official_saver, run_sql
from tests.support.cli import run
from tests.support.graphs import chat_graph, talk, transcript_graph
from tests.support.savers import config, put
from tests.support.serializers import PickleSerializer, ReversingSerializer, stored_bytes
from tests.support.situations import DELEGATED, SITUATIONS, agent, leave

ROLES = {"human": "user", "ai": "assistant", "tool": "tool"}


def names(infos):
    return [info.thread_id for info in infos]


def first_seen(graph, thread_id):
    """The time of the first checkpoint on the thread's line that has each message, by its place in the end."""
    where, states = graph.get_state(thread(thread_id)).config, []
    while where:
        states.insert(0, state := graph.get_state(where))
        where = state.parent_config
    held = [([m.id or m.content for m in s.values.get("messages", [])], s.created_at) for s in states]
    return [next(time for ids, time in held if name in ids) for name in held[-1][0]]


def check_times(saver, graph, thread_id):
    found = [message["created_at"] for message in saver.get_messages(thread_id)]
    for ours, expected in zip(found, first_seen(graph, thread_id), strict=True):
        assert abs((datetime.fromisoformat(ours) - datetime.fromisoformat(expected)).total_seconds()) < 0.05
    # An id and a `ts` are two readings of the clock, so the exact check is which messages share a checkpoint.
    assert list(map(found.index, found)) == list(map((times := first_seen(graph, thread_id)).index, times))


WRITERS = {
    "official": ("official", None, False, "sync"),
    "official encrypted deep": ("official", encrypting, True, "sync"),
    "python exit": ("python", None, False, "exit"),
    "compact encrypted deep": ("compact", encrypting, True, "async"),
    "js deep": ("js", None, True, "sync"),
}


@pytest.mark.parametrize("writer", WRITERS)
async def test_each_state_of_a_stock_agent(database, writer):
    layout, serde, deep, durability = WRITERS[writer]
    serde, situations = serde and serde(), SITUATIONS | (DELEGATED if deep else {})
    with SQLSaver(database, layout=layout.replace("official", "python"), serde=serde) as saver:
        saver.setup()
        with official_saver(database, serde) as official:
            leave(agent(official if layout == "official" else saver, deep), situations, durability=durability)
        graph, listed = agent(saver, deep), await saver.alist_threads(order="recent")
        assert [(info.thread_id, info.status) for info in reversed(listed)] == [
            (n, s[2]) for n, s in situations.items()
        ]
        for info in listed:
            state, said = graph.get_state(thread(info.thread_id)), await saver.aget_messages(info.thread_id)
            assert (info.next, info.metadata) == (
                state.next,
                {"user_id": "42" if "pay" in situations[info.thread_id][0] else "7"},
            )
            if info.status != "failed":
                assert [(i["id"], i["value"]) for i in info.interrupts] == [(i.id, i.value) for i in state.interrupts]
            assert [error["error"] for error in info.errors] == [task.error for task in state.tasks if task.error]
            assert [(m["role"], m["content"], [call["id"] for call in m["tool_calls"]]) for m in said] == [
                (ROLES[m.type], m.content, [call["id"] for call in getattr(m, "tool_calls", ())])
                for m in state.values["messages"]
            ]
            assert json.loads(json.dumps(said)) == said and info.created_at <= info.last_activity
            assert (info.title, info.preview) == (said[0]["content"], said[-1]["content"])
        for status in "finished", "interrupted", "failed", "unfinished":
            assert saver.list_threads(order="recent", status=status) == [i for i in listed if i.status == status]
        theirs = saver.list_threads(metadata={"user_id": "42"}, status="finished", search="STRASSE")
        assert names(theirs) == ["edited", "rejected"]
        assert names(saver.list_threads(search="too MUCH")) == ["rejected"]
        assert saver.list_threads(search="tool_call_id") == []
        check_times(saver, graph, "edited")
    assert serde is None or b"Please" not in stored_bytes(database)


@pytest.mark.parametrize("release", ["langgraph-0.4.10", "langgraph-0.6.11", goldens.CURRENT])
def test_threads_of_earlier_releases(database, release):
    with SQLSaver(goldens.restore(release, database), serde=encrypting()) as saver:
        for info in saver.list_threads():
            if info.thread_id != "pickle":
                expected = {"interrupts": "interrupted", "failed-send": "failed", "types": "finished"}
                assert info.status == expected.get(info.thread_id, "unfinished"), info.thread_id
                assert info.next == SCENARIOS[info.thread_id].build(saver).get_state(thread(info.thread_id)).next
        assert [message["text"] for message in saver.get_messages("encrypted")] == ["Weather in Oslo?", "", "-3 °C"]


def test_sends_from_before_format_4(database):
    with SQLSaver(goldens.restore("langgraph-0.2.60", database)) as saver:
        [failed] = saver.list_threads(status="failed")
        assert (failed.thread_id, failed.next, failed.errors[0]["node"]) == ("failed-send", ("work",), "work")


def test_threads_of_langgraph_js(database, kind):
    js_goldens.restore(STOCK, kind, database)
    with SQLSaver(database) as saver:
        listed = {info.thread_id: info for info in saver.list_threads()}
        said = saver.get_messages("chat")
    assert {name: info.status for name, info in listed.items() if info.status != "interrupted"} == {
        "send_failure": "failed"
    }
    for name, info in listed.items():
        if name != "functional":  # no row has the name of its entrypoint
            side = sides.PythonSide(SQLSaver(database, layout="js"), scenarios.SCENARIOS[name].graph, name)
            with side.graph.checkpointer as saver:
                state, [resumable] = (
                    side.graph.get_state(thread(name)),
                    [i for i in saver.list_threads() if i.thread_id == name],
                )
            assert info.next == state.next, name
            assert len(info.interrupts) == len(state.interrupts)
            assert {i["id"]: i["value"] for i in resumable.interrupts} == {i.id: i.value for i in state.interrupts}
    assert listed.keys() == THREADS[STOCK].keys() and listed["chat"].title == "Weather 1?"
    assert [message["role"] for message in said][:3] == ["user", "assistant", "tool"] and said[1]["tool_calls"]
    assert said[0]["created_at"] < said[1]["created_at"] < said[2]["created_at"]


def test_a_thread_that_cannot_be_translated_hides_no_other(sqlite_path):
    with SQLSaver(sqlite_path, layout="js") as saver:
        leave(agent(saver), {name: SITUATIONS[name] for name in ("approval", "raised")})
        run_sql(sqlite_path, "UPDATE writes SET type = 'json+aes' WHERE channel = '__error__'")
        paused, failed = saver.list_threads()
        state = agent(saver).get_state(thread("approval"))
    assert (paused.next, [i["id"] for i in paused.interrupts]) == (state.next, [i.id for i in state.interrupts])
    assert (failed.status, failed.title) == ("failed", "Please: crash")


@pytest.mark.parametrize("writer", ["python", pytest.param("js", marks=sides.needs_node)])
def test_a_deferred_node_that_has_run_in_js_form_is_not_next(database, writer):
    graph, acts, *_ = scenarios.SCENARIOS["deferred_node"]
    with SQLSaver(database, layout="js") as saver:
        side = sides.JsSide(database, graph, "t") if writer == "js" else sides.PythonSide(saver, graph, "t")
        seen = []
        for act in acts:
            side.act(act)
            seen += [(info.status, info.next) for info in saver.list_threads()]
    assert seen == [("interrupted", ("wait",)), ("interrupted", ("end",)), ("finished", ())]


def test_a_summary_is_no_title():
    with SQLSaver(":memory:") as saver:
        for turn in range(4):
            agents.python_act(saver, "summary", "t", {"say": f"turn {turn}", "replies": ["reply"]})
        assert saver.get_messages("t")[0]["text"].startswith("Here is a summary")
        assert saver.list_threads()[0].title == "turn 0"
        saver.prune(["t"])
        assert saver.list_threads()[0].title == "turn 0"


def test_require_encryption_holds_for_queries(database, layout):
    with SQLSaver(database, layout=layout) as plain:
        put(plain, {"messages": [HumanMessage("planted")]}, config("planted"))
    with SQLSaver(database, layout=layout, serde=encrypting(), require_encryption=True) as saver:
        leave(agent(saver), {"approval": SITUATIONS["approval"]})
        talk(transcript_graph(saver), 1)
        approval, planted, transcript = saver.list_threads()
        assert (approval.title, planted.title, transcript.title) == ("Please: look pay", None, "question 0")
        assert approval.interrupts[0]["value"]["action_requests"] and len(saver.get_messages("approval")) == 2
        with pytest.raises(RefusedError, match="require_encryption"):
            saver.get_messages("planted")


def test_the_last_thing_that_a_task_did_decides():
    script = iter(["raise", "ask", "ask", "raise", "ask", "ask"])

    def node(state):
        interrupt("sure?") if (act := next(script)) == "ask" else None
        if act == "raise" or next(script) == "raise":
            raise TimeoutError
        interrupt("really?"), interrupt("really?")  # a retry gives the last answer once more

    with SQLSaver(":memory:") as saver:
        graph, seen = chain(Log, node=node).compile(saver), []
        for given in {"log": []}, None, Command(resume=1), None:
            with suppress(TimeoutError):
                graph.invoke(given, config())
            seen += [(info.status, [i["value"] for i in info.interrupts]) for info in saver.list_threads()]
    assert seen == [("failed", []), ("interrupted", ["sure?"]), ("failed", []), ("interrupted", ["really?"])]


def test_a_failed_edge_a_killed_run_and_the_functional_api(sqlite_path):
    @task
    def ask():
        return interrupt("sure?")

    with SQLSaver(sqlite_path) as saver:
        with pytest.raises(ZeroDivisionError):
            builder = chain(Log, a=say("a")).add_conditional_edges("a", lambda _: 1 / 0)
            builder.compile(saver).invoke({"log": []}, config("edge"))
        chain(Log, a=say("a"), b=say("b")).compile(saver).invoke({"log": []}, config("killed"))
        workflow = entrypoint(checkpointer=saver)(lambda _: ask().result())
        for name in "asking", "answered":
            workflow.invoke(1, config(name))
        workflow.invoke(Command(resume=1), config("answered"))
        for history in list(saver.list(config("killed")))[:2]:
            run_sql(sqlite_path, f"DELETE FROM checkpoints WHERE checkpoint_id = '{history.checkpoint['id']}'")
        assert {info.thread_id: (info.status, info.next, len(info.interrupts)) for info in saver.list_threads()} == {
            "edge": ("failed", (), 0),
            "killed": ("unfinished", ("b",), 0),
            "asking": ("interrupted", ("<lambda>",), 1),
            "answered": ("finished", (), 0),
        }


@pytest.mark.parametrize("build", [chat_graph, transcript_graph])
def test_times_across_durabilities_a_fork_and_a_prune(saver, build):
    graph = build(saver)
    start = graph.get_state(talk(graph, 2, durability="exit")).config
    talk(graph, 1)
    graph.invoke({"messages": ["another way"]}, start)
    talk(graph, 2)
    talk(graph, 1, durability="exit")
    check_times(saver, graph, "t")
    assert len(saver.get_messages("t", checkpoint_id=start["configurable"]["checkpoint_id"])) == 4
    saver.prune(["t"])
    [info] = saver.list_threads()
    assert {message["created_at"] for message in saver.get_messages("t")} == {info.created_at.isoformat()}


def test_a_subgraph_that_writes_old_messages_again_does_not_date_them():
    with SQLSaver(":memory:") as saver:
        inner = chain(MessagesState, reply=lambda _: {"messages": [AIMessage("hi")]}).compile()
        graph = chain(MessagesState, inner=inner).compile(saver)
        talk(graph, 2, durability="exit")
        talk(graph, 1)
        graph.update_state(config(), {"messages": [RemoveMessage(saver.get_messages("t")[0]["id"])]})
        check_times(saver, graph, "t")


def test_other_shapes_of_messages():
    blocks = [{"type": "image", "url": "a.png"}, {"type": "text", "text": "  Cafe\u0301\n\nmenu " + "x" * 5_000_000}]
    call = {"name": "find", "args": {"where": ["Åre", "İzmir", 4711]}, "id": "1"}
    chat = [ChatMessage("hm", role="critic"), HumanMessage(blocks), 7, AIMessage("", tool_calls=[call])]
    picture = [HumanMessage(blocks[:1]), HumanMessage("What is this?")]
    with SQLSaver(":memory:") as saver:
        put(saver, {"messages": chat, "notes": [{"role": "user", "content": "plain"}]})
        put(saver, {"messages": 3}, config("none"))
        [info], said = saver.list_threads(search="CAFÉ\n"), saver.get_messages("t")
        assert (info.title[:11], len(info.title), info.preview) == ("Cafe\u0301 menu ", 120, "[calls find]")
        assert [message["role"] for message in said] == ["critic", "user", "assistant"] and said[1]["content"] == blocks
        for text in "åre", "IZMIR", "4711", "Find":
            assert saver.list_threads(search=text) == [info] and len({info, info}) == 1
        put(saver, {"messages": picture}, config("z"))
        assert saver.list_threads(search="4712") == [] and saver.list_threads()[-1].title == "What is this?"
        assert saver.get_messages("t", channel="notes")[0]["text"] == "plain"
        assert saver.get_messages("none") == saver.get_messages("absent") == []


@pytest.mark.parametrize("serde", [PickleSerializer(), ReversingSerializer(), JsonPlusSerializer(pickle_fallback=True)])
def test_a_serializer_of_the_applications_own(database, serde):
    with official_saver(database, serde) as official:
        talk(chat_graph(official), 1)
        put(
            official,
            {"messages": [HumanMessage("odd")], "odd": range(3) if getattr(serde, "pickle_fallback", True) else 1},
            config("u"),
        )
    with SQLSaver(database, serde=serde) as saver:
        assert [(info.status, info.title) for info in saver.list_threads()] == [
            ("finished", "question 0"),
            ("finished", "odd"),
        ]


@pytest.mark.parametrize("key", [None, b"another 16 bytes"])
def test_without_the_key_nothing_is_made_up(database, key):
    with official_saver(database, encrypting()) as official:
        leave(agent(official), {name: SITUATIONS[name] for name in ("approval", "limit", "raised")})
    with SQLSaver(database, serde=key and EncryptedSerializer.from_pycryptodome_aes(key=key)) as saver:
        approval, limit, raised = saver.list_threads()
        assert (approval.status, raised.status) == ("interrupted", "failed")
        assert limit.status in ("unfinished", None) and {approval.title, limit.preview} == {None}
        with pytest.raises(RefusedError, match=r"whether thread 'approval' matches.* is encrypted"):
            saver.list_threads(search="please")
        assert saver.list_threads(search="please", skip_unreadable=True) == []
        with pytest.raises(RefusedError, match="does not open it" if key else "is encrypted. Set"):
            saver.get_messages("limit")


@pytest.mark.parametrize("key", [None, b"another 16 bytes"])
def test_without_the_key_a_filter_is_right_or_raises(database, layout, key):
    def found(saver, status):
        return [info.thread_id for info in saver.list_threads(status=status)]

    with SQLSaver(database, layout=layout, serde=encrypting()) as keyed:
        leave(agent(keyed))
        with SQLSaver(database, serde=key and EncryptedSerializer.from_pycryptodome_aes(key=key)) as saver:
            for status in "finished", "interrupted", "failed", "unfinished":
                assert (expected := found(keyed, status))
                try:
                    assert found(saver, status) == expected
                except RefusedError as error:
                    assert "is encrypted" in str(error)


@pytest.mark.parametrize("indexed", [False, True])
def test_paging_neither_skips_nor_repeats_while_others_are_written(database, indexed, monkeypatch):
    monkeypatch.setattr(ordering, "_FIRST_ALLOWANCE", 1)
    choose, latest = random.Random(0), {}
    with SQLSaver(database) as saver:

        def write(name):
            latest[name] = put(saver, {}, latest.pop(name, config(name)), {"user": len(name) % 2, "all": True})

        for _ in range(250):
            write(choose.choice("aB_é ") + str(choose.randrange(14)))
        for name in "Copy", "copy", "_copy":  # these tie with their source
            saver.copy_thread(next(iter(latest)), name)
        if indexed:
            assert run("migrate", database, "--index-recent", "--index-metadata", "user").status == 0
        for order, wanted in ("recent", {}), ("recent", {"user": 1}), ("recent", {"all": True}), ("id", {"user": 0}):
            everyone = saver.list_threads()
            matching = [info for info in everyone if wanted.items() <= info.metadata.items()]
            if order == "recent":
                matching.sort(key=lambda info: (info.last_activity, info.thread_id), reverse=True)
            seen, changed, after = [], set(), None
            while page := saver.list_threads(order=order, metadata=wanted, after=after, limit=7):
                seen, after = seen + names(page), page[-1].cursor
                changed.add(name := choose.choice(sorted(latest)))
                write(name)
            assert [name for name in seen if name not in changed] == [n for n in names(matching) if n not in changed]
            assert len(set(seen)) == len(seen) > 14


@pytest.mark.parametrize(
    "wrong",
    [{"order": "new"}, {"status": "done"}, {"search": 1}, {"metadata": "a"}, {"order": "recent", "after": "é"}],
)
def test_a_wrong_argument_is_named(wrong):
    with SQLSaver(":memory:") as saver, pytest.raises(InvalidInputError, match=list(wrong)[-1]):
        saver.list_threads(**wrong)
