"""Calls that follow a run while it still has the thread: from its own caller, or from work that a node has started."""

import asyncio
import time

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError, RunStoppedError, ThreadBusyError
from langgraph_compat.runs import heartbeat, run, turn
from tests.runs.desk import PATIENCE, Desk, answer, on, payments, say
from tests.runs.test_defaults import SlowSaver
from tests.runs.test_unchanged import State, one_node


@pytest.fixture(params=["this process", "another process"])
def elsewhere(request, monkeypatch):
    """A waiting run of another process knows only the rows."""
    if is_elsewhere := request.param == "another process":
        monkeypatch.setattr(turn, "local_claim", lambda row: None)
    return is_elsewhere


def asks(state):
    return say(interrupt("sure?"))


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_an_answer_after_a_break_at_a_subgraphs_interrupt(database, durability):
    async with SlowSaver(database, max_wait=5) as saver:
        graph = one_node(saver, payments(None, print))
        for given in say("pay+"), answer("yes"):
            async for _, chunk in graph.astream(given, on(), subgraphs=True, durability=durability):
                if "__interrupt__" in chunk:
                    break
        [question] = chunk["__interrupt__"]
        assert (await graph.ainvoke(answer({question.id: "sure"}), on()))["log"][-2:] == ["yes/sure pay+", "reply pay+"]


async def test_an_answer_from_another_request_while_a_sibling_is_at_work(database, elsewhere):
    async def sibling(state):
        await may_end.wait()
        return say("sibling")

    may_end = asyncio.Event()
    async with SQLSaver(database, max_wait=5) as saver:
        graph = StateGraph(State).add_node(asks).add_node(sibling).add_edge(START, "asks").add_edge(START, "sibling")
        graph = graph.compile(checkpointer=saver)
        async for chunk in graph.astream(say("a"), on(), durability="exit"):
            if "__interrupt__" in chunk:
                await asyncio.sleep(0.3)
                answered = asyncio.create_task(graph.ainvoke(answer("yes"), on()))
                asyncio.get_running_loop().call_later(0.2, may_end.set)
        assert (await answered)["log"] == ["a", "yes", "sibling"]


def test_a_repeated_answer_does_not_go_to_a_question_beside_the_payment(plain):
    graph = StateGraph(State).add_node(asks).add_node("again", asks).add_node("pay", lambda _: plain.did("pay"))
    graph.add_edge(START, "asks").add_edge("asks", "again").add_edge("asks", "pay")
    plain.graph = graph.compile(checkpointer=plain.saver)
    plain.run(say("a"))
    _, gate = plain.hold(answer("yes"), at="pay")
    time.sleep(0.1)
    second = plain.queued(plain.start(answer("yes")))
    gate.open()
    assert isinstance(second.exception(PATIENCE), ThreadBusyError)
    assert plain.asks() == ["sure?"]


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_a_resume_after_an_async_stream_is_dropped(database, durability):
    async with SlowSaver(database, max_wait=5) as saver:
        graph = payments(saver, (done := []).append)
        await graph.ainvoke(say("pay"), on())
        async for _ in graph.astream(answer("yes"), on(), durability=durability):
            break
        assert (
            (await graph.ainvoke(None, on()))["log"] == ["pay", *done] == ["pay", "think pay", "yes pay", "reply pay"]
        )


async def test_a_stream_whose_request_has_ended_gives_way(database, elsewhere, monkeypatch):
    monkeypatch.setattr(run, "_DESERTED_AFTER", 0.1)
    monkeypatch.setattr(heartbeat, "_BEAT", 0.2)
    async with SQLSaver(database, max_wait=5) as saver:
        graph = payments(saver, print)
        await asyncio.ensure_future(anext(stream := graph.astream(say("a"), on())))
        assert (await graph.ainvoke(say("b"), on()))["log"][-1] == "reply b"
        await stream.aclose()


def with_background(saver, work, started):
    """The first run's node `starts` leaves `work` running, and its next node outlasts the start of that."""

    async def starts(state):
        if not started:
            started.append(asyncio.create_task(work()))
        return say("starts")

    async def goes_on(state):
        await asyncio.sleep(0.2)
        return say("goes on")

    return StateGraph(State).add_sequence([starts, goes_on]).add_edge(START, "starts").compile(checkpointer=saver)


@pytest.mark.parametrize("call", ["update", "invoke"])
async def test_background_work_on_a_runs_own_thread_takes_its_turn(database, call, monkeypatch):
    async def work():
        await (graph.ainvoke(say("b"), on()) if call == "invoke" else graph.aupdate_state(on(), say("b"), "goes_on"))

    monkeypatch.setitem(turn._STEP_ENDS_IN, "input", 1)
    async with SQLSaver(database) as saver:
        graph = with_background(saver, work, started := [])
        await graph.ainvoke(say("a"), on())
        await started[0]
        assert (await graph.aget_state(on())).values["log"][:4] == ["a", "starts", "goes on", "b"]


async def test_a_background_subgraph_outlives_the_run(database):
    async def counts(state):
        return Command(update=say("step"), goto=[] if has_ended.is_set() else "node")

    has_ended = asyncio.Event()
    async with SQLSaver(database) as saver:
        graph = with_background(saver, lambda: one_node(None, counts).ainvoke(say("b")), started := [])
        await graph.ainvoke(say("a"), on() | {"recursion_limit": 100_000})
        has_ended.set()
        assert (await started[0])["log"][:2] == ["b", "step"]


@pytest.mark.parametrize("pauses", [["think", "reply"], ["think"]])
def test_a_command_with_no_answer_does_not_pass_a_pause_that_its_sender_has_not_seen(database, pauses):
    with Desk(database) as desk:
        desk.graph = desk.graph.builder.compile(checkpointer=desk.saver, interrupt_before=pauses)
        desk.run(say("a"))
        _, gate = desk.hold(Command(update=say("ok")), at="think ok")
        second = desk.queued(desk.start(Command(update=say("again"))))
        gate.open()
        if "reply" in pauses:
            assert isinstance(second.exception(PATIENCE), ThreadBusyError)
            assert desk.done == ["think ok"]
        else:
            assert second.result(PATIENCE)["log"] == ["a", "ok", "think ok", "reply ok", "again"]


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("layout", ["python", "js"])
def test_a_resume_after_a_paused_join_was_renamed_is_refused(sqlite_path, layout, defer):
    def deployed(name):
        graph = StateGraph(State).add_node(name, asks, defer=defer)
        for source in "ab":
            graph.add_node(source, lambda state: None).add_edge(START, source)
        return graph.add_edge(["a", "b"], name).compile(checkpointer=saver)

    with SQLSaver(sqlite_path, layout=layout) as saver:
        deployed("pay").invoke(say("a"), on())
        with pytest.raises(RefusedError, match="the node 'pay'"):
            deployed("charge").invoke(answer("no"), on())
        assert deployed("pay").invoke(answer("yes"), on())["log"] == ["a", "yes"]


async def test_a_sync_call_does_not_block_the_event_loop_of_the_run_that_it_waits_for(database):
    async def node(state):
        started.set()
        await may_end.wait()

    started, may_end = asyncio.Event(), asyncio.Event()
    async with SQLSaver(database, max_wait=3) as saver:
        graph = one_node(saver, node)
        first = asyncio.create_task(graph.ainvoke(say("a"), on()))
        await started.wait()
        with pytest.raises(ThreadBusyError, match="Use `ainvoke`"):
            graph.update_state(on(), say("b"))
        may_end.set()
        assert (await first)["log"] == ["a"]


@pytest.mark.parametrize("how", ["delete", "erase"])
def test_a_waiting_run_does_not_store_a_deleted_thread_again(plain, how):
    first, gate = plain.hold(say("a"), at="think a", user_id="ann")
    second = plain.queued(plain.start(say("b"), user_id="ann"))
    plain.saver.delete_thread("t") if how == "delete" else plain.saver.erase_threads(metadata={"user_id": "ann"})
    gate.open()
    assert [type(call.exception(PATIENCE)) for call in (first, second)] == [RunStoppedError] * 2
    assert plain.rows() == 0
