"""The stock agents of both languages take turns on a thread, against runs that never crossed."""

import pytest

from langgraph_compat import SQLSaver
from tests.js.agent_scenarios import SCENARIOS, comparable, play, uncrossed
from tests.js.agents import js_act, python_act
from tests.js.crossing import LANGUAGES, copy_thread, shared_database
from tests.js.sides import needs_node
from tests.support import KINDS, official_saver

pytestmark = [needs_node, pytest.mark.filterwarnings("ignore:create_react_agent has been moved")]


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def databases(request, kind):
    with (
        shared_database(request, kind) as python,
        shared_database(request, kind) as js,
        official_saver(python) as official,
        SQLSaver(js, layout="js") as ours,
    ):
        yield {"python": python, "js": js, "official": official, "ours": ours}


@pytest.mark.parametrize("first", LANGUAGES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_one_database(databases, kind, name, first):
    agent, thread = SCENARIOS[name][0], f"live-{name}-{first}"

    def take_turn(language, number, act):
        if language == "js":
            return js_act(databases["js"], agent, thread, act)
        return python_act(databases["ours"], agent, thread, act, use_async=(first == "js") == (kind == "sqlite"))

    play(name, first, take_turn)


@pytest.mark.parametrize("first", LANGUAGES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_by_copy(databases, name, first):
    agent, thread = SCENARIOS[name][0], f"copy-{name}-{first}"

    def take_turn(language, number, act):
        if number:
            copy_thread(databases["js" if language == "python" else "python"], databases[language], thread, language)
        if language == "js":
            return js_act(databases["js"], agent, thread, act)
        return python_act(databases["official"], agent, thread, act)

    play(name, first, take_turn)


@pytest.mark.parametrize(
    "name", ["edit_then_pause", "edit_before_another_hook", "deep_edit_then_pause", "deep_files", "deep_summary"]
)
def test_python_alone_sees_no_trace_of_the_js_form(databases, name):
    agent, acts = SCENARIOS[name]
    turns = [comparable(python_act(databases["ours"], agent, f"alone-{name}", act), "python") for act in acts]
    assert turns == uncrossed(name, "python")
    stored = repr(list(databases["ours"].list({"configurable": {"thread_id": f"alone-{name}"}})))
    assert "branch:to:model'" in stored
    assert [
        word for word in ("model_request", "compat_", "mimeType", "__stock", "lg_tool_call") if word in stored
    ] == []
