"""Pruning keeps a DeltaChannel's writes without the checkpoints between them."""

import random
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Overwrite

from fixtures.python.scenarios import chain, encrypting, thread
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.maintenance import batches, pruning, survivors
from langgraph_compat.types import Kept
from tests.js.scenarios import resume, start
from tests.js.sides import JsSide, PythonSide, ask_node, needs_node
from tests.support import official_saver, run_sql
from tests.support.agents import converse
from tests.support.graphs import delta_graph, extend, prose, states, talk
from tests.support.writing_agent import writing_agent

T = thread("t")


def write_file(agent, path):
    return agent.invoke({"messages": [HumanMessage(f"write {path}")]}, T)


def assert_as_before(graph, before):
    after = states(graph, T)
    assert max(before) in after
    assert after == {checkpoint_id: before[checkpoint_id] for checkpoint_id in after}
    return after


@pytest.mark.parametrize(
    ("kind", "layout", "serde"),
    [("sqlite", "python", encrypting), ("postgres", "python", None), ("sqlite", "compact", None)],
)
def test_a_deep_agent_that_wrote_files_loses_most_checkpoints(database, layout, serde):
    with SQLSaver(database, layout=layout, serde=serde and serde()) as saver:
        agent = writing_agent(saver)
        for number in range(2):
            write_file(agent, f"/{number}.md")
            converse(agent, 7, start=7 * number)
        count, before = saver.list_threads()[0].checkpoints, agent.get_state(T).values
        planned = saver.apply_retention(keep_last=1, dry_run=True)
        assert saver.apply_retention(keep_last=1) == planned
        assert planned.checkpoints >= 0.85 * count
        assert count - planned.checkpoints == 1 + sum(kept.checkpoints for kept in planned.kept)
        assert {("snapshot", "messages"), ("writes", "files")} <= {(k.reason, k.channel) for k in planned.kept}
        assert agent.get_state(T).values == before
        assert saver.verify() == []
        with official_saver(database, serde and serde()) if layout == "python" else saver as other:
            assert writing_agent(other).get_state(T).values == before
            after = write_file(writing_agent(other), "/last.md")
        assert sorted(after["files"]) == ["/0.md", "/1.md", "/last.md"]
        assert after["messages"][:-4] == before["messages"]


class Two(TypedDict):
    say: str
    often: Annotated[list, DeltaChannel(extend, snapshot_frequency=7)]
    seldom: Annotated[list, DeltaChannel(extend, snapshot_frequency=4)]
    never: Annotated[list, DeltaChannel(extend)]


def two_channels(saver, *, inner=True):
    """Parallel writers of two order-sensitive channels, around a subgraph that remembers its own."""

    def node(name):
        def run(state):
            if state["say"] == "reset" and name == "last":
                return {"often": Overwrite(["fresh"])}
            entry = [f"{name} {len(state['often'])}"]
            return {"often": entry} | ({"seldom": entry} if state["say"] in (name, "both") else {})

        return run

    builder = StateGraph(Two)
    for name in "b", "a":
        builder.add_node(name, node(name)).add_edge(START, name)
    builder.add_node("last", node("last")).add_edge(["a", "b"], "last")
    if inner:
        child = two_channels(True, inner=False)
        builder.add_node("sub", lambda state: {"say": str(len(child.invoke({"say": "a"})["seldom"]))})
        builder.add_edge("last", "sub")
    return builder.compile(saver)


def act(graph, rng):
    history = list(graph.checkpointer.list(thread("t") | {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}))
    where = rng.choice(history).config if history and rng.random() < 0.25 else T
    if history and rng.random() < 0.2:
        graph.update_state(where, {rng.choice(["often", "seldom"]): ["edit"]}, "last")
    else:
        said = rng.choice(["a", "last", "both", "reset", *["nothing"] * 5])
        graph.invoke({"say": said}, where, durability=rng.choice(["sync", "async", "exit"]))


@pytest.mark.parametrize(
    ("kind", "layout", "key"),
    [
        ("postgres", "python", "no encryption"),
        ("postgres", "compact", "no key"),
        ("sqlite", "python", "key"),
        ("sqlite", "python", "no key"),
    ],
)
def test_forks_edits_and_repeated_prunes_change_no_state(database, layout, kind, key, monkeypatch):
    rng, serde = random.Random(f"{kind} {layout} {key}"), None if key == "no encryption" else encrypting()
    with SQLSaver(database, layout=layout, serde=serde) as saver, SQLSaver(database) as keyless:
        graph, removed = two_channels(saver, inner=key != "key"), 0
        for round_ in range(3):
            for _ in range(4):
                act(graph, rng)
            before, keep_last = states(graph, T), rng.choice([1, 2, 9])
            monkeypatch.setattr(batches, "MOST_BYTES", 60_000 if round_ % 2 else 2**23)
            pruner = keyless if key == "no key" else saver
            removed += pruner.apply_retention(keep_last=keep_last).checkpoints
            assert_as_before(graph, before)
            assert saver.verify() == []
        assert removed > 10
        if layout == "python":
            with official_saver(database, serde) as official:
                assert_as_before(two_channels(official, inner=key != "key"), before)


def test_a_fork_from_a_checkpoint_that_holds_others_writes_does_not_read_them(saver):
    graph = delta_graph(saver, 1000)
    before = states(graph, talk(graph, 5))
    assert saver.apply_retention(keep_last=1).kept == (Kept("writes", "log", 1),)
    oldest = list(graph.get_state_history(T))[-1]
    assert len(assert_as_before(graph, before)) == 2
    assert graph.invoke({"log": ["anew"]}, oldest.config)["log"][:-1] == ["anew"]
    assert len(graph.get_state(T).values["log"]) == 2
    assert graph.invoke(None, oldest.config)["log"][:-1] == ["question 0"]
    assert len(graph.get_state(T).values["log"]) == 2


def test_a_dry_run_does_not_count_the_pieces_of_writes_that_move(database):
    with SQLSaver(database, layout="compact") as saver:
        graph = delta_graph(saver, 1000)
        for turn in range(3):
            graph.invoke({"log": [prose(turn, 3000)]}, T)
        planned, size = saver.apply_retention(keep_last=1, dry_run=True), saver.stats().bytes
        assert saver.apply_retention(keep_last=1) == planned
        assert planned.bytes == size - saver.stats().bytes > 0


def test_stopping_after_any_batch_leaves_every_checkpoint_whole(saver, monkeypatch):
    graph = two_channels(saver, inner=False)
    for said in "both", "nothing", "a", "nothing":
        graph.invoke({"say": said}, T)
    graph.update_state(list(graph.get_state_history(T))[3].config, {"often": ["edit"]}, "last")
    before, batch, counts = states(graph, T), pruning._batch, []

    def checked(conn, *arguments):
        if counts and not counts[-1]:
            raise KeyboardInterrupt
        counts.append(0)
        return batch(conn, *arguments)

    monkeypatch.setattr(batches, "MOST_BYTES", 30_000)
    monkeypatch.setattr(pruning, "_batch", checked)
    while saver.apply_retention(keep_last=1, dry_run=True).checkpoints:
        with suppress(KeyboardInterrupt):
            saver.prune(["t"])
        counts[-1] = len(assert_as_before(graph, before))
    assert len(counts) > 3
    assert saver.verify() == []


def test_a_fork_made_after_the_plan_is_spared(saver, monkeypatch):
    graph, write = delta_graph(saver, 1000), batches.Pacer.write
    early = list(graph.get_state_history(talk(graph, 4)))[6].config

    def late(*arguments):
        monkeypatch.undo()
        graph.invoke({"log": ["forked"]}, early)
        return write(*arguments)

    monkeypatch.setattr(batches.Pacer, "write", late)
    saver.prune(["t"])
    assert graph.get_state(T).values["log"][::2] == ["question 0", "question 1", "forked"]
    assert saver.verify() == []


def test_a_prune_in_the_middle_of_a_run_changes_nothing_for_it(saver):
    class State(TypedDict):
        log: Annotated[list, DeltaChannel(extend, snapshot_frequency=1000)]

    def step(state):
        saver.prune(["t"])
        return {"log": [len(state["log"])]}

    graph = chain(State, a=step, b=step).compile(saver)
    for durability in ["sync", "async", "exit"] * 2:
        graph.invoke({"log": []}, T, durability=durability)
    assert graph.get_state(T).values["log"] == list(range(12))
    assert saver.list_threads()[0].checkpoints < 6


def test_a_lost_write_still_shows_after_a_prune(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        graph = delta_graph(saver, 1000)
        talk(graph, 4)
        run_sql(sqlite_path, "DELETE FROM writes WHERE instr(value, CAST('question 2' AS BLOB))")
        assert Kept("unmovable", "log", 1) in saver.apply_retention(keep_last=1).kept
        with pytest.raises(DamagedDataError):
            graph.get_state(T)


def test_deleting_the_last_run_does_not_go_back_across_pruned_checkpoints(saver):
    graph = delta_graph(saver, 1000)
    talk(graph, 3)
    saver.prune(["t"])
    with pytest.raises(RefusedError, match="were pruned"):
        saver.delete_for_runs(["run-2"])


@needs_node
@pytest.mark.parametrize("writer", ["python", "js layout", "stock js"])
def test_langgraph_js_reads_and_continues_a_pruned_thread(database, make_database, writer, monkeypatch):
    source = make_database("sqlite") if writer == "python" else database
    js = JsSide(database, "delta", "t")
    with SQLSaver(source, layout="python" if writer == "python" else "js") as saver:
        side = js if writer == "stock js" else PythonSide(saver, "delta", "t")
        for turn in start(), resume("one"), start():
            side.act(turn)
        state, history = side.state(), side.history()
        if writer == "stock js":
            assert "javascript" in {kept.reason for kept in saver.apply_retention(keep_last=1, dry_run=True).kept}
            monkeypatch.setattr(survivors, "JS_QUIET_SECONDS", 0)
        saver.prune(["t"])
        if writer == "python":
            copy_threads(saver, database, layout="js")
    assert any(id_.startswith("ffffffff-ffff") for (id_,) in run_sql(database, _TASKS[database.startswith("postgres")]))
    assert js.state() == state
    assert len(js.history()) <= 3 and all(values in history for values in js.history())
    js.act(resume("three"))
    assert js.state()["values"]["log"][:-1] == state["values"]["log"]
    ask_node("close", database)


_TASKS = "SELECT task_id FROM writes", "SELECT task_id FROM checkpoint_writes"
