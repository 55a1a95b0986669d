"""Random runs of random graphs and of stock agents, which must read as in `get_state` and `get_state_history`."""

import itertools
import operator
import random
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.errors import EmptyInputError
from langgraph.graph import START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES, _messages_delta_reducer
from langgraph.types import Command, Overwrite, Send, interrupt

from langgraph_compat import SQLSaver
from langgraph_compat.cli.options import reading
from langgraph_compat.thread import checkpoints, state
from langgraph_compat.thread.brief import in_brief
from langgraph_compat.thread.thread import Thread
from tests.support.situations import agent, decide

ROLES = {"human": "user", "ai": "assistant", "tool": "tool"}
KEYS = "messages", "log", "last", "files"
SEEDS = 7


def sending_twice(name):
    def send(values):
        return [Send(name, values)] * 2

    send.__name__ = name
    return send


def random_graph(generator, saver):
    """Two or three layers of nodes that run side by side. Each does one thing, some after an interrupt or an error."""
    delta = DeltaChannel(_messages_delta_reducer, snapshot_frequency=generator.choice([2, 5, 100]))
    reducer, numbers = generator.choice([add_messages, delta]), itertools.count()

    class State(TypedDict):
        messages: Annotated[list, reducer]
        log: Annotated[list, operator.add]
        last: str

    def said(name):
        return AIMessage(f"{name} {(number := next(numbers))}", id=f"m{number}")

    acts = {
        "say": lambda name, held: {"messages": [said(name)], "log": [name]},
        "log": lambda name, held: {"log": [name]},
        "nothing": lambda name, held: {},
    }
    # At most one node of a layer does one of these, since two would conflict.
    alone = {
        "set": lambda name, held: {"last": f"{name} {len(held)}"},
        "remove": lambda name, held: {"messages": [RemoveMessage(message.id) for message in held[-1:]]},
        "replace": lambda name, held: {"messages": [AIMessage(name, id=message.id) for message in held[:1]]},
        "trim": lambda name, held: {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *held[-2:]]},
        "overwrite": lambda name, held: {"messages": Overwrite([said(name)])},
    }

    def node(name, act, stop):
        tries = itertools.count()

        def run(values):
            if stop == "ask":
                interrupt(name)
            if stop == "raise" and next(tries) % 2 == 0:
                raise TimeoutError(name)
            return act(name, values["messages"])

        return run

    builder, before = StateGraph(State), [START]
    for layer in range(generator.randint(2, 3)):
        names = [f"n{layer}{place}" for place in range(generator.randint(1, 3))]
        special = generator.choice(names)
        for name in names:
            act = generator.choice(list((alone if name == special else acts).values()))
            builder.add_node(name, node(name, act, generator.choice(["ask", "raise", None, None, None])))
            if name != special and len(before) == 1 and generator.random() < 0.4:
                builder.add_conditional_edges(before[0], sending_twice(name))
            else:
                builder.add_edge(before if len(before) > 1 else before[0], name)
        before = names
    return builder.compile(saver, interrupt_before=generator.choice([[], [], before[:1]]))


def graph_move(generator, graph, config, number):
    now, message = graph.get_state(config), HumanMessage(f"input {number}", id=f"h{number}")
    if now.interrupts and generator.random() < 0.7:
        return Command(resume={generator.choice(now.interrupts).id: "yes"})
    if now.next and not now.interrupts and generator.random() < 0.7:
        return None
    return {"messages": generator.choice([[message], message, [("user", message.text)]])}


def agent_move(generator, graph, config, number):
    if graph.get_state(config).interrupts and generator.random() < 0.75:
        edit = decide("edit", edited_action={"name": "pay", "args": {"amount": 1}})
        return generator.choice([decide("approve"), decide("reject"), decide("respond", message="ok"), edit])
    given = {
        "messages": [HumanMessage("Please: " + generator.choice(["look", "look pay", "gamble", "look crash", ""]))]
    }
    if "files" in graph.channels:
        held = graph.get_state(config).values.get("files", {})
        file = {"content": f"top\nline {number}\nend", "encoding": "utf-8"}
        given["files"] = {
            (path := generator.choice(["/a", "/b"])): generator.choice([file, None if path in held else file])
        }
    return given


def play(generator, graph, move, config):
    """Yields after each run. Some runs start from an earlier checkpoint."""
    for number in range(5):
        start, history = config, list(graph.get_state_history(config))
        if history and generator.random() < 0.2:
            start = generator.choice(history).config
        given = move(generator, graph, config, number)
        with suppress(TimeoutError, EmptyInputError):
            if isinstance(given, dict) or start is config:
                graph.invoke(given, start, durability=generator.choice(["sync", "async", "exit"]))
            else:
                graph.invoke(None, start)
        yield


def as_shown(message):
    kind = f"tool {message.name} ({message.status})" if message.type == "tool" else message.type
    return f"{kind}: {message.text}"


def check_messages(found, values):
    assert [(m["role"], m["text"], [call["id"] for call in m["tool_calls"]]) for m in found] == [
        (ROLES[m.type], m.text, [call["id"] for call in getattr(m, "tool_calls", ())])
        for m in values.get("messages", ())
    ]


def check_latest(saver, graph, config):
    now, info = graph.get_state(config), saver.get_thread(thread_id := config["configurable"]["thread_id"])
    check_messages(saver.get_messages(thread_id), now.values)
    open_tasks = [task for task in now.tasks if task.name in now.next and task.result is None]
    errors, asked = (
        [t.error for t in open_tasks if t.error],
        [i.id for t in open_tasks if not t.error for i in t.interrupts],
    )
    assert (sorted(info.next), sorted(i["id"] for i in info.interrupts)) == (sorted(now.next), sorted(asked))
    assert info.status == ("interrupted" if asked else "failed" if errors else "unfinished" if now.next else "finished")
    assert bool(info.errors) == bool(errors)


def check_history(saver, thread, history, is_as_python):
    values = {snapshot.config["configurable"]["checkpoint_id"]: snapshot.values for snapshot in history}
    for snapshot in history:
        record = checkpoints.find(thread, "", checkpoint_id := snapshot.config["configurable"]["checkpoint_id"])
        shown = checkpoints.describe(thread, record, is_named=True)
        check_messages(saver.get_messages(thread.thread_id, checkpoint_id=checkpoint_id), snapshot.values)
        assert not is_as_python or sorted(shown["next"]) == sorted(snapshot.next)
        assert (shown["status"] == "finished") == (not snapshot.next)
        known = [key for key in KEYS if "$delta" not in str(shown["values"].get(key))[:10]]
        assert "files" not in snapshot.values or known == list(KEYS)
        for key in known:
            ours, theirs = shown["values"].get(key) or [], snapshot.values.get(key) or []
            if key == "messages":
                ours, theirs = [in_brief(m).partition(" [calls")[0] for m in ours], list(map(as_shown, theirs))
            if key == "files":
                ours, theirs = ({path: file["content"] for path, file in dict(side).items()} for side in (ours, theirs))
            assert ours == theirs
        if (before := values.get(record.parent_id)) is None:
            continue
        for_parent = state.parent_values(thread, record)
        changes = {change["channel"]: change for change in state.changes(for_parent, shown["values"])}
        for key in (key for key in known if "$delta" not in str(for_parent.get(key))[:10]):
            old, new = before.get(key) or [], snapshot.values.get(key) or []
            if key == "messages":
                old, new = ([(message.id, message.text) for message in side] for side in (old, new))
            change = changes.get(key, {})
            assert not is_as_python or (old != new) == ((change.get("old") or []) != (change.get("new") or []))
            if key == "messages" and change and is_as_python:
                added = [item for hunk in state.hunks(change) for _, item in hunk.added if item]
                assert len(added) == len(set(new) - set(old))
            if key == "files":
                edited = sorted(path for path in {*old, *new} if dict(old).get(path) != dict(new).get(path))
                assert [file["path"] for file in change.get("files", ())] == edited


@pytest.mark.parametrize("layout", ["python", "compact", "js"])
def test_every_checkpoint_reads_as_langgraph_reads_it(database, kind, layout):
    with SQLSaver(database, layout=layout) as saver:
        for seed in range(SEEDS):
            generator, config = (
                random.Random(f"{kind} {layout} {seed}"),
                {"configurable": {"thread_id": f"seed {seed}"}},
            )
            is_agent = seed % 5 > 2
            graph = agent(saver, deep=seed % 5 == 4) if is_agent else random_graph(generator, saver)
            for _ in play(generator, graph, agent_move if is_agent else graph_move, config):
                check_latest(saver, graph, config)
            history = list(graph.get_state_history(config))
            with reading(database, None) as db:
                # The commands show a stock agent's nodes and edited calls in the form of LangGraph.js.
                options = history, not (is_agent and layout == "js")
                db.snapshot(lambda conn: check_history(saver, Thread(conn, f"seed {seed}"), *options))  # noqa: B023
