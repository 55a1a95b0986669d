"""The state of each stock middleware, and a JS key's default, cross or are reported."""

import inspect
import pkgutil
from fnmatch import fnmatchcase
from importlib import import_module
from typing import NotRequired, TypedDict

import pytest
from langchain.agents.middleware import AgentMiddleware, AgentState
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.js.stock import differences
from tests.js.agent_scenarios import AT_MODEL, LANGUAGES, act, before, call, pay, say
from tests.js.agents import AGENTS, agent, js_act, python_act
from tests.js.crossing import shared_database
from tests.js.sides import ask_node, needs_node
from tests.support import KINDS
from tests.support.savers import config

pytestmark = [needs_node, pytest.mark.filterwarnings("ignore:.*is in beta")]


@pytest.fixture(scope="module", params=KINDS)
def shared(request):
    with shared_database(request, request.param) as target:
        yield target


@pytest.fixture
def thread(request):
    return request.node.name


@pytest.fixture
def turn(shared, thread, first):
    """Takes a turn in a language. Each direction is live on one database, and by a copy in place on the other."""
    is_live = shared.startswith("postgres") == (first == "python")

    def take(language, name, given):
        if not is_live and taken:
            copy_threads(shared, shared, thread_ids=[thread], layout=language, replace=True)
        taken.append(language)
        if language == "js":
            return js_act(shared, name, thread, given)
        with SQLSaver(shared, layout="js" if is_live else "python") as saver:
            return python_act(saver, name, thread, given)

    taken = []
    return take


def other(language):
    return LANGUAGES[language == "python"]


@pytest.mark.parametrize("first", LANGUAGES)
def test_async_tasks_cross(turn, first):
    key, task = {
        "python": (
            "async_tasks",
            {"task_id": "job_7", "agent_name": "far", "thread_id": "job_7", "run_id": "r"}
            | dict.fromkeys(("created_at", "last_checked_at", "last_updated_at"), "2026-01-01T00:00:00Z"),
        ),
        "js": (
            "asyncTasks",
            {"taskId": "job_7", "agentName": "far", "threadId": "job_7", "runId": "r", "createdAt": "2026-01-01"},
        ),
    }[first]
    turn(first, "deep_async", say("one", "started", state={key: {"job_7": task | {"status": "success"}}}))
    for language in other(first), first:
        listed = turn(language, "deep_async", say("list", call("list_async_tasks", language), "done"))["seen"][1][-1][1]
        assert all(word in listed for word in ("job_7", "far", "success"))


@pytest.mark.parametrize("first", LANGUAGES)
def test_skills_cross(turn, shared, thread, first):
    files = {"/skills/refund/SKILL.md": "---\nname: refund\ndescription: Refunds\nallowed-tools: pay\n---\nBe kind."}
    turn(first, "deep_skills", say("one", files=files, **AT_MODEL))
    assert turn(other(first), "deep_skills", act("done"))["replies"] == []
    if first == "python":
        [skill] = ask_node("agent_value", shared, agent="deep_skills", thread=thread, key="skillsMetadata")
    else:
        with SQLSaver(shared) as saver:
            [skill] = saver.get(config(thread))["channel_values"]["skills_metadata"]
    assert (skill["name"], skill["allowedTools" if first == "python" else "allowed_tools"]) == ("refund", ["pay"])


@pytest.mark.parametrize("first", LANGUAGES)
def test_a_run_keeps_its_route(turn, first):
    assert turn(first, "routed", say("one", **AT_MODEL))["ran"] == [["classify", {}]]
    resumed = turn(other(first), "routed", act("done"))
    assert (resumed["ran"], resumed["replies"]) == ([], [])


def test_js_fails_on_a_pause_at_a_node_that_it_lacks(shared, thread, sqlite_path):
    node = "SkillsMiddleware.before_agent"
    with SQLSaver(shared, layout="js") as saver:
        python_act(saver, "deep_skills", thread, say("one", **before(node)))
        assert saver.get_thread(thread).status == "unfinished"
        for given in act("done"), act("done", decisions=[]):
            with pytest.raises(AssertionError, match='Expected node "__start__"'):
                js_act(shared, "deep_skills", thread, given)
        copy_threads(shared, sqlite_path, thread_ids=[thread], layout="python")
        assert python_act(saver, "deep_skills", thread, act("done"))["seen"] == [[["human", "one", []]]]
        assert js_act(shared, "deep_skills", thread, say("two", "bye"))["replies"] == []
    with SQLSaver(sqlite_path) as saver:
        assert python_act(saver, "deep_skills", thread, act("done"))["seen"] == [[["human", "one", []]]]


def test_python_refuses_a_pause_before_js_has_loaded_the_skills(shared, thread):
    js_act(shared, "deep_skills", thread, say("one", **before("SkillsMiddleware.before_model")))
    with SQLSaver(shared, layout="js") as saver, pytest.raises(RefusedError, match="no skills loaded"):
        python_act(saver, "deep_skills", thread, act("done"))


class ToolSearchMiddleware(AgentMiddleware):
    """Has the name and the key of the stock class, and also a node that follows the tools' Sends."""

    class state_schema(AgentState):
        tool_search_loaded: NotRequired[dict]

    def before_agent(self, state, runtime):
        return {"tool_search_loaded": {"pay": "1"}}

    def before_model(self, state, runtime):
        return None


def test_state_that_js_has_no_middleware_for_is_reported(database, monkeypatch):
    monkeypatch.setitem(AGENTS, "searching", lambda: agent(ToolSearchMiddleware()))
    with SQLSaver(database, layout="js") as saver, pytest.raises(RefusedError, match="state of ToolSearchMiddleware"):
        python_act(saver, "searching", "refused", say("one", "done"))
    with SQLSaver(database, layout="js", accept_loss=True) as saver:
        assert python_act(saver, "searching", "t", say("one", pay(1), "done"))["ran"] == [["pay", {"amount_eur": 1}]]
        assert python_act(saver, "searching", "t", say("two", "bye"))["ran"] == []
        assert [finding for finding in saver.verify() if finding.thread_id == "t"] == []
    with SQLSaver(":memory:") as source, SQLSaver(":memory:") as target:
        python_act(source, "searching", "t", say("one", "done"))
        report = copy_threads(source, target, layout="js", accept_loss=True)
    assert [loss.channel for loss in report.losses] == ["tool_search_loaded"]


def test_every_key_of_pythons_stock_middleware_is_known():
    """Fails when a new release adds state, until differences.py says how it crosses."""
    same = ["messages", differences.FILES, differences.TODOS, differences.EDITS]
    never_stored = ["run_*_call_count", "shell_session_resources", "_blob_payloads"]
    caches = ["pii_input_fingerprints", "skills_load_errors"]
    reported = [key for keys in differences.STATE_ONLY_IN.python.values() for key in keys]
    known = [*differences.KEYS, *differences.KEYS_ONLY_IN.python, *reported, *same, *never_stored, *caches]
    keys = set()
    for package in map(import_module, ("langchain.agents.middleware", "deepagents.middleware")):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for _, cls in inspect.getmembers(import_module(module.name), inspect.isclass):
                keys.update(cls.__annotations__ if "jump_to" in getattr(cls, "__annotations__", ()) else ())
    assert "async_tasks" in keys
    assert [key for key in keys if not any(fnmatchcase(key, pattern) for pattern in known)] == []


@pytest.mark.parametrize("layout", ["python", "compact", "js"])
def test_a_default_that_js_never_wrote_over_reaches_python(tmp_path, database, layout):
    def asks(name):
        return lambda state: {"paid": state["limit"] * interrupt(name)}

    builder = StateGraph(TypedDict("State", {"limit": int, "paid": int}))
    builder.add_sequence([(name, asks(name)) for name in ("ask", "again")]).add_edge(START, "ask")
    ask_node("act", source := str(tmp_path / "js.db"), graph="defaults", thread="t", act={"input": {"paid": 0}})
    ask_node("close", source)
    assert copy_threads(source, database, layout=layout).losses == []
    with SQLSaver(database, layout=layout) as saver:
        graph = builder.compile(saver)
        graph.invoke(Command(resume=1), config())
        assert graph.invoke(Command(resume=2), config()) == {"limit": 250, "paid": 500}
        assert list(saver.verify()) == []


def test_state_that_an_earlier_release_stored_in_pythons_spelling_reaches_js(shared, thread, monkeypatch):
    task = {"task_id": "job_7", "agent_name": "far", "thread_id": "job_7", "run_id": "r", "status": "success"}
    with monkeypatch.context() as earlier, SQLSaver(shared, layout="js") as saver:
        for table in differences.KEYS, differences.FIELDS:
            earlier.delitem(table, "async_tasks")
        state = {"async_tasks": {"job_7": task | {"created_at": "2026-01-01"}}}
        python_act(saver, "deep_async", thread, say("one", "started", state=state))
    with SQLSaver(shared, layout="js") as saver:
        python_act(saver, "deep_async", thread, say("two", "running"))
    assert (
        "job_7" in js_act(shared, "deep_async", thread, say("list", call("list_async_tasks"), "done"))["seen"][1][-1][1]
    )
