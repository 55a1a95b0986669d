"""What overlapping runs do with no code in the application."""

import asyncio
import time
from concurrent.futures import wait
from typing import TypedDict

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import ToolMessage
from langgraph.errors import InvalidUpdateError, UnknownInterruptError
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError, RunStoppedError, ThreadBusyError
from langgraph_compat.serde import upstream
from tests.runs.desk import PATIENCE, Desk, answer, on, payments, say, turn
from tests.support import agents


@pytest.mark.parametrize("earlier", [[], ["first"]])
def test_overlapping_turns_are_all_kept_in_order(desk, earlier):
    for text in earlier:
        desk.run(say(text))
    first, gate = desk.hold(say("a"), at="think a")
    second = desk.queued(desk.start(say("b")))
    third = desk.queued(desk.start(say("c")), 2)
    gate.open()
    expected = [entry for text in [*earlier, *"abc"] for entry in turn(text)]
    assert third.result(PATIENCE)["log"] == desk.log() == expected
    assert (first.result()["log"], second.result()["log"]) == (expected[:-6], expected[:-3])


def test_turns_that_are_sent_at_one_moment_are_all_kept(desk):
    for run in [desk.start(say(text)) for text in "abcdef"]:
        run.result(PATIENCE)
    log = desk.log()
    assert sorted(log[start : start + 3] for start in range(0, len(log), 3)) == [turn(text) for text in "abcdef"]


def test_the_wait_is_bounded(database):
    with Desk(database, max_wait=0.2) as desk:
        first, gate = desk.hold(say("a"), at="think a")
        with pytest.raises(ThreadBusyError, match=r"0\.2 s.*max_wait"):
            desk.run(say("b"))
        gate.open()
        first.result(PATIENCE)
        assert desk.run(say("c"))["log"] == turn("a") + turn("c")


def test_a_second_answer_is_refused_and_the_thread_agrees_with_what_ran(desk):
    desk.run(say("pay"))
    approval, gate = desk.hold(answer("yes"), at="yes pay")
    rejection = desk.queued(desk.start(answer("no")))
    gate.open()
    assert isinstance(rejection.exception(PATIENCE), ThreadBusyError)
    assert approval.result()["log"] == desk.log() == ["pay", "think pay", "yes pay", "reply pay"]
    assert desk.done == desk.log()[1:]


@pytest.mark.parametrize("by_id", [False, True])
def test_the_losers_answer_never_goes_to_the_next_question(desk, by_id, monkeypatch):
    [question] = desk.run(say("pay+"))["__interrupt__"]
    given, gate = answer({question.id: "yes"} if by_id else "yes"), desk.gate("save")
    core = type(desk.saver._compat)
    put_writes = core.put_writes
    monkeypatch.setattr(core, "put_writes", lambda *args: (gate.pass_through(), put_writes(*args))[1])
    first = desk.start(given)
    gate.wait()
    second = desk.start(given)
    wait([second], 0.1)
    gate.open()
    first.result(PATIENCE)
    assert isinstance(second.exception(PATIENCE), ThreadBusyError)
    assert (desk.asks(), desk.done) == (["pay+? 1"], ["think pay+"])


def test_an_update_during_a_run_is_kept(desk):
    run, gate = desk.hold(say("a"), at="think a")
    update = desk.queued(desk.call(desk.graph, "update_state", on(), say("note"), as_node="reply"))
    gate.open()
    run.result(PATIENCE), update.result(PATIENCE)
    assert desk.log() == [*turn("a"), "note"]


def test_an_update_of_the_checkpoint_that_a_run_goes_on_from_is_refused(desk):
    desk.run(say("pay"))
    seen = desk.graph.get_state(on()).config
    run, gate = desk.hold(answer("yes"), at="yes pay")
    update = desk.queued(desk.call(desk.graph, "update_state", seen, say("note")))
    gate.open()
    assert isinstance(update.exception(PATIENCE), ThreadBusyError)
    assert run.result()["log"] == desk.log()


@pytest.mark.parametrize("earlier", [[], ["first"]])
@pytest.mark.parametrize("how", ["delete", "erase"])
def test_a_thread_that_is_deleted_during_a_run_stays_gone(desk, earlier, how):
    for text in earlier:
        desk.run(say(text), user_id="ann")
    run, gate = desk.hold(say("a"), at="think a", user_id="ann")
    with SQLSaver(desk.database) as other:
        other.delete_thread("t") if how == "delete" else other.erase_threads(metadata={"user_id": "ann"})
    gate.open()
    assert isinstance(run.exception(PATIENCE), RunStoppedError)
    assert desk.rows() == 0
    assert desk.run(say("b"))["log"] == turn("b")


class SlowSaver(SQLSaver):
    def put(self, *args):
        time.sleep(0.03)
        return super().put(*args)

    async def aput(self, *args):
        await asyncio.sleep(0.03)
        return await super().aput(*args)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("where", ["inside", "after a break", "with the stream kept"])
class TestResumeAsSoonAsTheStreamShowsTheInterrupt:
    PAID = ("pay", "think pay", "yes pay", "reply pay")

    def test_sync(self, database, durability, where):
        with SlowSaver(database, max_wait=5) as saver:
            graph = payments(saver, (done := []).append)
            streams = [graph.stream(say("pay"), on(), durability=durability)]
            for chunk in streams[0] if where == "with the stream kept" else streams.pop():
                if "__interrupt__" in chunk:
                    if where != "inside":
                        break
                    graph.invoke(answer("yes"), on(), durability=durability)
            if where != "inside":
                graph.invoke(answer("yes"), on(), durability=durability)
            streams.clear()
            assert (*graph.get_state(on()).values["log"],) == ("pay", *done) == self.PAID

    async def test_async(self, database, durability, where):
        async with SlowSaver(database, max_wait=5) as saver:
            graph = payments(saver, (done := []).append)
            streams = [graph.astream(say("pay"), on(), durability=durability)]
            async for chunk in streams[0] if where == "with the stream kept" else streams.pop():
                if "__interrupt__" in chunk:
                    if where != "inside":
                        break
                    await graph.ainvoke(answer("yes"), on(), durability=durability)
            if where != "inside":
                await graph.ainvoke(answer("yes"), on(), durability=durability)
            for stream in streams:
                await stream.aclose()
            assert (*(await graph.aget_state(on())).values["log"],) == ("pay", *done) == self.PAID


def test_an_answer_to_an_interrupt_that_the_thread_does_not_have_is_refused(desk):
    [question] = desk.run(say("pay"))["__interrupt__"]
    before = list(desk.saver.list(on()))
    with pytest.raises(RefusedError, match=f"'{'0' * 32}'.*{question.id}"):
        desk.run(answer({"0" * 32: "yes"}))
    assert list(desk.saver.list(on())) == before
    desk.run(answer({question.id: "yes"}))
    with pytest.raises(RefusedError, match="answered already"):
        desk.run(answer({question.id: "yes"}))
    assert desk.done.count("yes pay") == 1


@pytest.mark.parametrize("given", [answer("yes"), None])
def test_a_resume_after_the_paused_node_was_renamed_is_refused(desk, given):
    desk.run(say("pay"))
    before, old = list(desk.saver.list(on())), desk.graph
    desk.graph = payments(desk.saver, desk.did, desk.channel, pay="charge")
    with pytest.raises(RefusedError, match="the node 'pay'"):
        desk.run(given)
    assert list(desk.saver.list(on())) == before
    desk.graph = old
    assert desk.run(answer("yes"))["log"][-1] == "reply pay"


def test_a_resume_after_a_subgraphs_paused_node_was_renamed_is_refused(plain):
    def deployed(name):
        inner = payments(None, plain.did, pay=name)
        outer = StateGraph(inner.builder.state_schema).add_node("inner", inner).add_edge(START, "inner")
        return outer.compile(checkpointer=plain.saver)

    deployed("pay").invoke(say("pay"), on())
    with pytest.raises(RefusedError, match="the node 'pay'"):
        deployed("charge").invoke(answer("no"), on())
    assert plain.asks() == [] and [one.value for one in deployed("pay").get_state(on()).interrupts] == ["pay? 0"]
    assert deployed("pay").invoke(answer("yes"), on())["log"][-2:] == ["yes pay", "reply pay"]


@pytest.mark.parametrize("make", [agents.stock_agent, agents.deep_agent])
def test_an_agent_keeps_both_turns_and_pays_once(desk, make, monkeypatch):
    monkeypatch.setattr(agents.search, "func", lambda query: desk.did("search") or "paid")
    monkeypatch.setattr(agents.search, "coroutine", None)
    desk.graph = make(desk.saver, middleware=[HumanInTheLoopMiddleware({"search": True})])
    desk.run(agents.question("t", 0))
    approval, gate = desk.hold(answer({"decisions": [{"type": "approve"}]}), at="search")
    rejection = desk.queued(desk.start(answer({"decisions": [{"type": "reject"}]})))
    following = desk.queued(desk.start(agents.question("t", 1)), 2)
    gate.open()
    assert isinstance(rejection.exception(PATIENCE), ThreadBusyError)
    messages = following.result(PATIENCE)["messages"]
    assert [one.id for one in messages[:4]] == [one.id for one in approval.result()["messages"]]
    assert [one.type for one in desk.graph.get_state(on()).values["messages"]] == [
        "human",
        "ai",
        "tool",
        "ai",
        "human",
        "ai",
    ]
    assert ([one.content for one in messages if isinstance(one, ToolMessage)], desk.done) == (["paid"], ["search"])


def test_an_error_outside_any_task_is_stored_as_the_runs_failure(desk):
    graph = StateGraph(TypedDict("State", {"total": int}))
    for name in "ab":
        graph.add_node(name, lambda state: {"total": 1}).add_edge(START, name)
    desk.graph = graph.compile(checkpointer=desk.saver)
    with pytest.raises(InvalidUpdateError):
        desk.run({"total": 0})
    [info] = desk.saver.list_threads(status="failed")
    assert "Can receive only one value" in str(info.errors)


def test_a_resume_after_an_entrypoint_was_renamed_is_refused(plain):
    def deployed(name):
        def flow(_):
            pay().result()
            return interrupt("Was that right?")

        flow.__name__ = name
        return entrypoint(checkpointer=plain.saver)(flow)

    paid = []
    pay = task(lambda: paid.append(1), name="pay")
    deployed("refund").invoke(1, on())
    with pytest.raises(RefusedError, match="the node 'refund'"):
        deployed("repay").invoke(answer("no"), on())
    assert (deployed("refund").invoke(answer("yes"), on()), paid) == ("yes", [1])


def test_langgraphs_strict_resume_keeps_its_own_error(plain):
    plain.run(say("pay"))
    with pytest.raises(UnknownInterruptError):
        plain.run(answer({"0" * 32: "yes"}), **{upstream.STRICT_RESUME_KEY: True})
