"""Threads that old Python releases began, copied for LangGraph.js and read by it."""

import pytest

from langgraph_compat import SQLSaver
from tests.js.crossing import copy_thread
from tests.js.sides import ask_node, needs_node, plain
from tests.support import goldens
from tests.support.graphs import chat_graph, talk

pytestmark = needs_node


def read_by_js(target):
    try:
        return [values.get("messages", []) for values in ask_node("history", target, graph="chat", thread="chat")]
    finally:
        ask_node("close", target)


@pytest.mark.parametrize("release", ["langgraph-0.2.20", "langgraph-0.2.76", "langgraph-0.4.10"])
def test_a_thread_that_an_old_release_began_crosses_with_no_loss(make_database, kind, database, release):
    source = goldens.restore(release, make_database(kind))
    with SQLSaver(source) as saver:
        graph = chat_graph(saver)
        history = graph.get_state_history(talk(graph, 1, "chat"))
        expected = [plain(state.values["messages"]) for state in history]
    assert copy_thread(source, database, "chat", "js").losses == []
    assert read_by_js(database) == expected
