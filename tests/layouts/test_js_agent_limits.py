"""Stock agents at the edges: pauses with no counterpart, graphs that only look like one, and stored versions."""

from functools import partial
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from fixtures.js.agents import THREADS
from langgraph_compat import Renames, SQLSaver, copy_threads
from langgraph_compat.errors import RefusedError
from tests.js.agent_scenarios import (
    APPROVE,
    AT_TOOLS,
    EDIT,
    LANGUAGES,
    REJECT,
    SCENARIOS,
    act,
    before,
    call,
    check_turn,
    pay,
    say,
)
from tests.js.agents import Model, built, js_act, python_act
from tests.js.sides import ask_node, needs_node
from tests.support import goldens, js_goldens, run_sql
from tests.support.agents import PROVIDERS, converse, deep_agent, without_ids
from tests.support.savers import config

pytestmark = [needs_node, pytest.mark.filterwarnings("ignore:create_react_agent has been moved")]


@pytest.fixture
def shared(database):
    yield database
    ask_node("close", database)


@pytest.mark.parametrize(
    ("agent", "node"),
    [("deep", "FilesystemMiddleware.before_agent"), ("model_limit", "ModelCallLimitMiddleware.after_agent")],
)
def test_a_pause_at_a_node_that_python_lacks_is_refused(shared, make_database, agent, node):
    js_act(shared, agent, "t", say("one", "done", **before(node)))
    with pytest.raises(RefusedError, match=f"stopped at '{node}'"):
        copy_threads(shared, make_database("sqlite"), layout="python")
    with SQLSaver(shared, layout="js") as saver:
        with pytest.raises(RefusedError, match=f"stopped at '{node}'"):
            python_act(saver, agent, "t", act("done"))
        js_act(shared, agent, "t", act("done"))
        assert python_act(saver, agent, "t", say("two", "bye"))["seen"][0][1] == ["ai", "done", []]


def test_a_pause_at_a_node_that_js_lacks_is_refused(sqlite_path, make_database):
    with SQLSaver(sqlite_path) as saver:
        python_act(saver, "deep_skills", "t", say("one", **before("SkillsMiddleware.before_agent")))
    with pytest.raises(RefusedError, match=r"stopped at 'SkillsMiddleware\.before_agent'"):
        copy_threads(sqlite_path, make_database("sqlite"), layout="js")


def test_python_never_runs_a_call_that_js_rejected(shared):
    """With `version: "v1"`, JS has one task for all calls, and leaves out those that have an answer."""
    js_act(shared, "review_v1", "t", say("one", pay(1, 2)))
    js_act(shared, "review_v1", "t", act(decisions=[REJECT, APPROVE], **AT_TOOLS))
    with SQLSaver(shared, layout="js") as saver, pytest.raises(RefusedError, match="stopped at 'tools'"):
        python_act(saver, "review", "t", act("done"))


def test_what_python_left_in_its_own_keys_does_not_return_later(shared):
    """Python's `jump_to: "end"` is still in Postgres when JS has begun the next turn."""
    with SQLSaver(shared, layout="js") as saver:
        python_act(saver, "run_limit", "t", say("one", pay(1), pay(2)))
        assert saver.get(config())["channel_values"]["jump_to"] == "end"
        js_act(shared, "run_limit", "t", say("two", pay(3), **before("ModelCallLimitMiddleware.after_model")))
        assert python_act(saver, "run_limit", "t", act("done"))["ran"] == [["pay", {"amount_eur": 3}]]


def test_an_edit_is_not_applied_to_a_later_call_with_the_same_id(shared):
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount_eur": 5}}}
    with SQLSaver(shared, layout="js") as saver:
        python_act(saver, "review", "t", say("one", pay(42)))
        python_act(saver, "review", "t", act(pay(42), decisions=[edit]))
        turn = js_act(shared, "review", "t", act(decisions=[APPROVE], **AT_TOOLS))
    assert turn["asked"][0]["actionRequests"][0]["args"] == {"amount_eur": 42}


@pytest.mark.parametrize("node", ["model", "model_request"])
def test_a_graph_that_only_shares_names_is_stored_as_it_is(database, make_database, node):
    request, answer = {"action_requests": [{"name": "pay"}]}, {"decisions": [{"edited_action": 1}]}
    call = {"name": "pay", "args": {}, "id": "c", "type": "tool_call"}

    class State(MessagesState):
        thread_tool_call_count: int
        files: dict
        got: list

    builder = StateGraph(State).add_node(node, lambda _: {"got": [interrupt(request)]}).add_edge(START, node)
    builder.add_node("tools", lambda sent: {"files": {"sent": sent}})
    builder.add_conditional_edges(node, lambda _: Send("tools", [call]))
    given = {"messages": ["hi"], "thread_tool_call_count": 1, "files": {"a": {"content": "", "encoding": "utf-8"}}}
    with SQLSaver(database, layout="js") as saver:
        graph = builder.compile(saver)
        graph.invoke(given, config())
        graph.invoke(Command(resume=answer), config(), interrupt_before=["tools"])
    copy_threads(database, python := make_database("sqlite"), layout="python")
    copy_threads(python, js := make_database("sqlite"), layout="js")
    for target in database, js:
        stored = str(goldens.rows_of(target))
        words = ["actionRequests", "editedAction", "threadToolCallCount", "mimeType", "lg_tool_call", "__stock_agent__"]
        assert [word for word in words if word in stored] == []
        assert ("model_request" in stored) == (node == "model_request")
        with SQLSaver(target, layout="js") as saver:
            result = builder.compile(saver).invoke(None, config())
        assert (result["got"], result["files"]) == ([answer], {"sent": [call]})


def test_the_graph_decides_where_the_rows_cannot(postgres_url, make_database):
    """Before its first reply, an agent without middleware leaves the same rows in Postgres as this graph."""
    js_act(postgres_url, "own_model_request", "t", say("one"))
    ask_node("close", postgres_url)
    copy_threads(postgres_url, copied := make_database("sqlite"), layout="python", graph=built("own_model_request"))
    for target, layout in (copied, "python"), (postgres_url, "js"):
        with SQLSaver(target, layout=layout) as saver:
            assert python_act(saver, "own_model_request", "t", act("done"))["seen"] == [[["human", "one", []]]]


def test_a_graph_that_a_middleware_runs_on_its_own_thread_keeps_its_names(sqlite_path):
    builder = StateGraph(MessagesState).add_sequence([("first", lambda _: {}), ("model", lambda _: {})])
    with SQLSaver(sqlite_path, layout="js") as saver:
        graph = builder.add_edge(START, "first").compile(saver)
        hook = before_model(lambda *_: graph.invoke({"messages": []}, config()) and None)
        create_agent(Model(always="done"), middleware=[hook]).invoke({"messages": ["hi"]})
        assert saver.get_tuple(config()).metadata["ls_integration"] == "langchain_create_agent"
    assert "model_request" not in str(goldens.rows_of(sqlite_path))


def test_the_graph_shows_an_agent_whose_metadata_does_not(sqlite_path, shared):
    """As in the rows of langchain 1.2 and older."""
    with SQLSaver(sqlite_path) as saver:
        unnamed = built("plain").copy({"checkpointer": saver, "config": None})
        unnamed.invoke({"messages": ["one"]}, config(), interrupt_before=["model"])
    copy_threads(sqlite_path, shared, layout="js", graph=built("plain"))
    assert js_act(shared, "plain", "t", act("done"))["seen"] == [[["human", "one", []]]]


def test_older_sends_show_an_agent_whose_metadata_does_not(sqlite_path, shared):
    """A renamed `create_react_agent` has the rows that `create_agent` had up to langchain 1.2."""
    with SQLSaver(sqlite_path) as saver:
        python_act(saver, "react_v2", "t", say("one", pay(1)))
    copy_threads(sqlite_path, shared, layout="js", renames=Renames({"agent": "model"}))
    turn = js_act(shared, "plain", "t", act("done"))
    assert (turn["ran"], turn["replies"]) == ([], [])


def test_a_react_agents_structured_response_crosses(shared):
    builder = StateGraph(TypedDict("State", {"structured_response": dict}))
    builder.add_node("generate_structured_response", lambda _: {"structured_response": {"total": 5}})
    with SQLSaver(shared, layout="js") as saver:
        graph = builder.add_edge(START, "generate_structured_response").compile(saver)
        graph.invoke({}, config())
        assert graph.get_state(config()).values == {"structured_response": {"total": 5}}
    assert ask_node("agent_value", shared, agent="react_v2", thread="t", key="structuredResponse") == {"total": 5}


def test_an_edit_reaches_a_streamed_message(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        python_act(saver, "deep_streamed", "t", say("one", pay(42)))
        python_act(saver, "deep_streamed", "t", act(decisions=[EDIT], **AT_TOOLS))
    copy_threads(sqlite_path, sqlite_path, layout="js", replace=True)
    turn = js_act(sqlite_path, "deep_streamed", "t", act("done"))
    ask_node("close", sqlite_path)
    assert turn["seen"][0][1] == ["ai", "", [["pay-42", "pay", {"amount_eur": 5}]]]


@pytest.mark.filterwarnings("ignore:The feature `forked subagents` is in beta")
@pytest.mark.parametrize("first", LANGUAGES)
def test_a_forked_subagent_still_cannot_delegate(sqlite_path, first):
    delegate = call("task", description="refund", subagent_type="twin")
    again = call("task", "again", description="refund", subagent_type="twin")
    with SQLSaver(sqlite_path, layout="js") as saver:
        sides = [partial(python_act, saver), partial(js_act, sqlite_path)][:: 1 if first == "python" else -1]
        sides[0]("deep_fork", "t", say("one", delegate, call("ask", question="Who?")))
        turn = sides[1]("deep_fork", "t", act(again, "refunded", "done", answers=["Ann"]))
    ask_node("close", sqlite_path)
    assert "cannot delegate" in turn["seen"][1][-1][1]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_providers_messages_survive_a_snapshot_in_js_form(sqlite_path, provider):
    turns = 14 if provider == "anthropic" else 1  # deepagents takes a snapshot every 50 updates
    with SQLSaver(sqlite_path, layout="js") as saver:
        got = converse(deep_agent(saver, provider), turns)
    assert without_ids(got) == without_ids(converse(deep_agent(InMemorySaver(), provider), turns))


@pytest.mark.parametrize("language", ["python", "js"])
@pytest.mark.parametrize("version", [1, 2])
def test_stored_agents_resume(shared, kind, version, language):
    """Version 1 has Python's names, so JS needs a copy first."""
    js_goldens.restore(f"agents-{version}", kind, shared)
    if kind == "sqlite":  # Every saver sets this, and a golden does not record it.
        run_sql(shared, "PRAGMA journal_mode = WAL")
    if (version, language) == (1, "js"):
        assert copy_threads(shared, shared, layout="js", replace=True).interrupts == []
    with SQLSaver(shared, layout="js") as saver:
        for name, done in THREADS.items():
            agent, acts = SCENARIOS[name]
            for number in range(done, min(done + 2, len(acts))):
                if language == "js":
                    turn = js_act(shared, agent, name, acts[number])
                else:
                    turn = python_act(saver, agent, name, acts[number])
                check_turn(name, number, language, turn)
