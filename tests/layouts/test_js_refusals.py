"""A thread stays in one language, and nothing that would change on the way crosses unasked."""

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START
from langgraph.types import interrupt

from langgraph_compat import SQLSaver
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.layouts.js.hints import Hints
from tests.js import twins
from tests.js.crossing import shared_database
from tests.js.scenarios import SCENARIOS, resume, start, uncrossed
from tests.js.sides import JsSide, PythonSide, ask_node, needs_node
from tests.support import KINDS
from tests.support.goldens import rows_of
from tests.support.savers import config, put

pytestmark = needs_node


@pytest.fixture(scope="module", params=KINDS)
def shared(request):
    with shared_database(request, request.param) as target:
        with SQLSaver(target) as saver:
            saver.setup()
        yield target


@pytest.fixture
def thread(request):
    return request.node.name


@pytest.mark.parametrize("name", ["chat", "parallel", "send_subgraph", "nested", "delta"])
def test_the_default_layout_reads_a_js_thread(shared, thread, name):
    graph, acts, *_ = SCENARIOS[name]
    for act in acts:
        JsSide(shared, graph, thread).act(act)
        if act is acts[0]:
            with SQLSaver(shared) as saver:
                assert PythonSide(saver, graph, thread).state() == uncrossed(name, "python")[0][0].after
    with SQLSaver(shared) as saver:
        assert PythonSide(saver, graph, thread).history() == uncrossed(name, "python")[1]


WRITING_ACTS = [resume("one"), {}, start(), {"update": {"note": 1}, "stay": True}, {"back_to": "first"}]


@pytest.mark.parametrize("layout", ["python", "compact", "js"])
def test_a_thread_in_the_other_language_is_refused_before_any_node_runs(shared, thread, layout):
    with SQLSaver(shared) as saver:
        (PythonSide(saver, "subgraph", thread) if layout == "js" else JsSide(shared, "subgraph", thread)).act(start())
    before = rows_of(shared)
    advice = 'layout="python"' if layout == "js" else 'layout="js"'
    for number, act in enumerate(WRITING_ACTS):
        with SQLSaver(shared, layout=layout) as saver:
            python = PythonSide(saver, "subgraph", thread, use_async=bool(number % 2))
            with pytest.raises(RefusedError, match=advice):
                python.act(act)
            assert twins.RAN == []
            assert python.state() == uncrossed("subgraph", "python")[0][0].after
    with SQLSaver(shared, layout=layout) as saver, pytest.raises(RefusedError, match=advice):
        put(saver, {"note": 1}, config(thread))
    with SQLSaver(shared, layout=layout) as saver, pytest.raises(RefusedError, match=advice):
        saver.put_writes(config(thread, "", "any"), [("note", 1)], "task")
    assert rows_of(shared) | {"compat_runs": []} == before | {"compat_runs": []}


def test_a_deleted_js_thread_can_start_again_in_python(shared, thread):
    JsSide(shared, "single", thread).act(start())
    with SQLSaver(shared) as saver:
        python = PythonSide(saver, "single", thread)
        python.state()
        saver.delete_thread(thread)
        put(saver, {"note": 1}, config(thread))
        assert saver.get_tuple(config(thread)).checkpoint["channel_values"] == {"note": 1}


def test_a_value_that_js_would_change_is_refused_unless_accepted(shared, thread):
    with SQLSaver(shared, layout="js") as saver:
        with pytest.raises(RefusedError, match=r"(?s)channel 'note': an integer above 2\^53.*accept_loss"):
            put(saver, {"note": [2**53 + 1]}, config(thread))
        assert saver.get_tuple(config(thread)) is None
    with SQLSaver(shared, layout="js", accept_loss=True) as saver:
        put(saver, {"note": [2**53 + 1]}, config(thread))
    assert ask_node("inspect", shared, thread=thread, source="note[0] === 2 ** 53")


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_refusal_inside_a_subgraph_that_pauses_is_not_swallowed(shared, thread, durability):
    subgraph = twins.chain(bad=lambda _: {"note": float("nan")}, ask=lambda _: interrupt("?")).compile()
    with SQLSaver(shared, layout="js") as saver, pytest.raises(RefusedError, match="NaN"):
        twins.chain(sub=subgraph).compile(saver).invoke({"log": []}, config(thread), durability=durability)


def test_a_value_that_python_would_change_is_shown_but_not_continued(shared, thread):
    ask_node("store", shared, thread=thread, source="new Map([['a', 1]])")
    with SQLSaver(shared, layout="js") as saver:
        python = PythonSide(saver, "single", thread)
        assert python.state()["values"]["note"] == {"a": 1}
        for act in (start(), {"update": {"log": ["x"]}, "as_node": "before", "stay": True}):
            with pytest.raises(RefusedError, match="channel 'note': a JS Map"):
                python.act(act)
            assert twins.RAN == []
    assert ask_node("inspect", shared, thread=thread, source="note.get('a')") == 1


def test_js_tasks_without_names_are_refused_before_they_run_again(shared, thread):
    JsSide(shared, "functional", thread).act(start())
    with SQLSaver(shared, layout="js") as saver, pytest.raises(RefusedError, match="@task"):
        PythonSide(saver, "functional", thread).act(resume("one"))
    assert twins.RAN == []
    with SQLSaver(shared, layout="js", graph=Hints(tasks=["workflow", "double", "confirm"])) as saver:
        outcome = PythonSide(saver, "functional", thread).act(resume("one"))
    assert outcome == uncrossed("functional", "python")[0][1].outcome


def test_python_tasks_without_names_are_refused_but_their_results_are_kept(shared, thread):
    with SQLSaver(shared, layout="js") as saver, pytest.raises(RefusedError, match="@task"):
        PythonSide(saver, "functional", thread).act(start())
    with SQLSaver(shared, layout="js", graph=lambda: python.graph) as saver:
        python = PythonSide(saver, "functional", thread)
        assert python.act(resume("one")) == uncrossed("functional", "python")[0][1].outcome
    assert JsSide(shared, "functional", thread).act(resume("two"))["ran"] == ["confirm", "workflow"]


def test_joins_that_fire_together_need_their_order(shared, thread):
    nodes = {name: twins.says(name) for name in "abc"} | {"end": twins.asks("end")}
    builder = twins.build(nodes, [*((START, name) for name in "abc"), (["b", "c"], "end"), (["a", "b"], "end")])
    with SQLSaver(shared, layout="js") as saver, pytest.raises(RefusedError, match="several joins"):
        builder.compile(saver).invoke({"log": []}, config(thread))
    with SQLSaver(shared, layout="js", graph=Hints(joins=["b+c:end", "a+b:end"])) as saver:
        assert "__interrupt__" in builder.compile(saver).invoke({"log": []}, config(f"{thread}-told"))


def test_encryption_is_refused_before_any_node_runs():
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    with SQLSaver(":memory:", layout="js", serde=serde) as saver, pytest.raises(InvalidInputError, match="ncrypted"):
        PythonSide(saver, "single", "t").act(start())
    assert twins.RAN == []


@pytest.mark.parametrize("hints", [{"joins": ["a+b"]}, {"joins": ["a+b:"]}, {"tasks": [len]}])
def test_malformed_hints_are_refused(hints):
    with pytest.raises(InvalidInputError):
        Hints(**hints)


def test_only_a_graph_is_taken_for_a_graph():
    with pytest.raises(InvalidInputError, match="not a graph"):
        SQLSaver(":memory:", layout="js", graph="app:graph")
