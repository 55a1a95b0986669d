"""The Node reader on what no golden holds: pruned threads, and a deep agent's channels. The graph is the judge."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, convert_to_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from tests.spec.readings import assert_same, built, comparable, read_with
from tests.support.agents import converse, deep_agent
from tests.support.goldens import rows_of
from tests.support.graphs import delta_graph, extend, talk
from tests.support.savers import config

FILE = {"content": "text", "encoding": "utf-8"}


def read_history(node, saver, database):
    thread = node.read(rows_of(database))["t"]
    assert_same(thread, read_with(saver, "t"), "t")
    return built(thread["namespaces"][""])


def stored_or(state, channel, folded):
    """A checkpoint holds a snapshot, or has writes to fold, or came before the channel's first write."""
    if channel in state["values"]:
        return state["values"][channel].value
    return folded() if channel in state["deltas"] else []


def log_of(state):
    delta = state["deltas"].get("log", {})
    return stored_or(state, "log", lambda: extend(delta["seed"].value if "seed" in delta else [], delta["writes"]))


def at(graph, state):
    return graph.get_state(config(checkpoint_id=state["fields"]["id"])).values


@pytest.mark.parametrize("snapshot_frequency", [7, 1000])
def test_a_pruned_delta_thread_is_as_the_docs_describe(node, saver, database, snapshot_frequency):
    graph = delta_graph(saver, snapshot_frequency)
    whole = graph.get_state(talk(graph, 6)).values["log"]
    saver.apply_retention(keep_last=1)
    history = read_history(node, saver, database)
    assert log_of(history[0]) == whole and len(whole) == 12
    assert len(history) <= 3
    rows = rows_of(database)
    moved = [row for row in rows.get("writes") or rows["checkpoint_writes"] if row["task_path"] == "~~4294967295"]
    assert len(moved) > 1
    assert sorted((row["task_id"], row["idx"]) for row in moved) == [
        (f"ffffffff-ffff-ffff-ffff-{number + 1:012x}", 0) for number in range(len(moved))
    ]
    talk(graph, 2)
    saver.apply_retention(keep_last=2)
    history = read_history(node, saver, database)
    assert log_of(history[0])[:12] == whole
    assert [log_of(state) for state in history] == [at(graph, state).get("log", []) for state in history]


def test_a_deep_agents_messages_and_files_fold_as_in_the_graph(node, saver, database):
    agent, where = deep_agent(saver), config()

    def check():
        history = read_history(node, saver, database)
        for state in history:
            folded = convert_to_messages(stored_or(state, "messages", lambda: state["folded"]["messages"]))  # noqa: B023
            values = at(agent, state)
            assert comparable(folded) == comparable(values.get("messages", []))
            assert state["folded"].get("files", {}) == values.get("files", {}) or "files" in state["values"]
        return history

    first, *_, last = converse(agent, 1)
    fork = agent.get_state(where).config
    agent.invoke({"messages": [{"role": "user", "content": "as a dict"}]}, where, durability="exit")
    agent.invoke({"messages": [HumanMessage("edited", id=first.id), RemoveMessage(last.id), ("user", "a pair")]}, where)
    agent.invoke({"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage("afresh")]}, where)
    agent.update_state(where, {"messages": Overwrite([AIMessage("replaced", id="new")])}, as_node="model")
    agent.invoke({"messages": "as text", "files": {"/a": FILE, "/b": FILE}}, where)
    agent.invoke({"messages": "one file less", "files": {"/a": None}}, where)
    assert check()[0]["folded"]["files"] == {"/b": FILE}
    agent.invoke({"messages": [HumanMessage("on a fork")]}, fork)
    before = read_history(node, saver, database)
    saver.apply_retention(keep_last=1)
    after = check()
    assert len(after) < len(before) / 4 and len(after[0]["folded"]["messages"]) == 8
