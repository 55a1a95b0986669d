"""Runs that are stopped, killed or frozen, as other processes see them."""

import asyncio
import time

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph

from langgraph_compat import SQLSaver
from langgraph_compat.errors import DuplicateRunError, RunStoppedError, ThreadBusyError
from langgraph_compat.runs import heartbeat
from langgraph_compat.runs.run import run_of
from tests.runs.desk import PATIENCE, on, payments, say, turn
from tests.support import run_sql
from tests.support.processes import Child, in_processes, needs_fork, wait_until
from tests.support.targets import EVERY_FORM, saver_on


def states(saver):
    return {info.thread_id: info.run for info in saver.list_threads()}


def age_claims(database):
    """As if the ten seconds had passed in which a claim runs out."""
    run_sql(database, f"UPDATE compat_runs SET expires_at = {time.time() - 0.1}, yields_at = 0")


def test_a_stopped_run_ends_before_its_next_node_and_can_be_resumed(desk):
    desk.run(say("first"))
    desk.run(say("other"), on("other"))
    assert not desk.call(desk.saver, "stop_run", "t").result(PATIENCE)
    run, gate = desk.hold(say("a"), at="think a")
    assert states(desk.saver) == {"t": "running", "other": None}
    assert desk.call(desk.saver, "stop_run", "t").result(PATIENCE)
    gate.open()
    assert type(run.exception(PATIENCE)) is RunStoppedError
    assert desk.done[-1] == desk.log()[-1] == "think a"
    assert [info.thread_id for info in desk.saver.list_threads(run="stopped")] == ["t"]
    assert desk.run(None)["log"] == turn("first") + turn("a")
    assert (states(desk.saver), desk.done.count("think a")) == ({"t": None, "other": None}, 1)


def test_a_stop_reaches_into_a_subgraph(plain):
    inner = payments(None, plain.did)
    outer = StateGraph(inner.builder.state_schema).add_node("inner", inner).add_edge(START, "inner")
    plain.graph = outer.compile(checkpointer=plain.saver)
    run, gate = plain.hold(say("a"), at="think a")
    plain.saver.stop_run("t")
    gate.open()
    assert type(run.exception(PATIENCE)) is RunStoppedError
    assert plain.done == ["think a"]
    plain.run(None)
    assert plain.done == ["think a", "reply a"]


def test_a_stop_comes_between_tasks_of_the_functional_api(plain):
    step = task(lambda name: plain.did(name), name="step")

    @entrypoint(checkpointer=plain.saver)
    def workflow(names):
        return [step(name).result() or name for name in names]

    plain.graph = workflow
    run, gate = plain.hold(["a", "b"], at="a")
    plain.saver.stop_run("t")
    gate.open()
    assert type(run.exception(PATIENCE)) is RunStoppedError
    assert (list(plain.done), plain.run(None), plain.done) == (["a"], ["a", "b"], ["a", "b"])


def run_until_told(database, **options):
    """A process whose run stands in `think` until it is sent something."""

    def work(parent):
        def did(entry):
            if entry == "think a":
                parent.send("running")
                parent.recv()

        with SQLSaver(database) as saver:
            try:
                return payments(saver, did).invoke(say("a"), on(**options), durability="sync")
            except RunStoppedError as error:
                return str(error)

    child = Child(work)
    assert child.receive() == "running"
    return child


@needs_fork
def test_a_run_is_stopped_from_another_process(database):
    with run_until_told(database) as child, SQLSaver(database) as saver:
        assert saver.stop_run("t")
        child.send("go on")
        assert "stopped by `stop_run`" in child.receive()
        assert payments(saver, print).get_state(on()).next == ("reply",)


@needs_fork
def test_a_killed_run_is_abandoned_and_then_recovered_once(database):
    with run_until_told(database, idempotency_key="k") as child:
        child.kill()
    with SQLSaver(database) as saver:
        assert states(saver) == {"t": "running"}
        age_claims(database)
        assert [info.thread_id for info in saver.list_threads(run="abandoned")] == ["t"]

    def recover(_):
        done = []
        with SQLSaver(database) as saver:
            try:
                payments(saver, lambda entry: (done.append(entry), time.sleep(0.1))).invoke(None, on())
            except ThreadBusyError:
                assert done == []
        return done

    assert sorted(in_processes(recover, 3)) == [[], [], ["think a", "reply a"]]
    with SQLSaver(database) as saver:
        assert states(saver) == {"t": None}
        with pytest.raises(DuplicateRunError):
            payments(saver, print).invoke(say("a"), on(idempotency_key="k"))


@needs_fork
def test_a_killed_request_that_nobody_has_resumed_can_be_sent_again(database):
    with run_until_told(database, idempotency_key="k") as child:
        child.kill()
    age_claims(database)
    with SQLSaver(database) as saver:
        assert payments(saver, print).invoke(say("a"), on(idempotency_key="k"))["log"] == ["a", *turn("a")]


@needs_fork
def test_a_run_that_has_lost_its_claim_cannot_write(database):
    with run_until_told(database) as child, SQLSaver(database) as saver:
        child.freeze()
        age_claims(database)
        graph = payments(saver, print)
        graph.invoke(say("b"), on())
        before = list(saver.list(on()))
        child.thaw()
        child.send("go on")
        assert "has lost thread" in child.receive()
        assert list(saver.list(on())) == before


@pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
async def test_a_claim_is_renewed_while_the_event_loop_is_blocked(kind, form, database, monkeypatch):
    monkeypatch.setattr(heartbeat, "_BEAT", 0.1)

    async def block(state, config):
        # An async engine's write that is under way would keep SQLite locked.
        await asyncio.gather(*run_of(config).loop.unfinished())
        [(before,)] = run_sql(database, "SELECT expires_at FROM compat_runs")
        wait_until(lambda: run_sql(database, "SELECT expires_at FROM compat_runs")[0][0] > before, 5)
        return say("renewed")

    async with saver_on(kind, form, database) as saver:
        graph = StateGraph(payments(None, print).builder.state_schema).add_node(block).add_edge(START, "block")
        result = await graph.compile(checkpointer=saver).ainvoke(say("a"), on(), durability="sync")
        assert result["log"] == ["a", "renewed"]


@pytest.mark.parametrize("earlier", [[], ["first"]])
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_claim_that_a_crash_of_the_database_has_lost_is_made_again(desk, earlier, has_rival):
    for text in earlier:
        desk.run(say(text))
    desk.durability = "exit"  # so that no write takes the claim to disk
    run, gate = desk.hold(say("a"), at="think a")
    run_sql(desk.database, "DELETE FROM compat_runs")
    if has_rival:
        desk.run(say("b"))
    gate.open()
    assert isinstance(run.exception(PATIENCE), RunStoppedError) == has_rival
    assert desk.log() == [entry for text in [*earlier, "b" if has_rival else "a"] for entry in turn(text)]
