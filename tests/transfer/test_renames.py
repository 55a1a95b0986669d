"""Threads that were paused in one graph, renamed, and resumed in the graph with the new names."""

import operator
from typing import Annotated, TypedDict
from unittest.mock import patch

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_compat import Hints, Renames, SQLSaver, copy_threads
from langgraph_compat.errors import InvalidInputError, RefusedError
from tests.js import twins
from tests.js.agent_scenarios import AT_TOOLS, act, pay, say
from tests.js.agents import Model, python_act
from tests.js.crossing import play, shared_database
from tests.js.scenarios import SCENARIOS, start, take_turn, uncrossed
from tests.js.sides import JsSide, PythonSide, needs_node
from tests.support import KINDS, goldens, official_saver
from tests.support.cli import run
from tests.support.savers import config

EVERY_LAYOUT = pytest.mark.parametrize("layout", ["python", "compact", "js"])
THREAD = config()


def new(node):
    """The prefix keeps the nodes' order, in which parallel writes are applied."""
    match node:
        case Send():
            return Send(new(node.node), node.arg)
        case list():
            return list(map(new, node))
    return node if node in (START, END) else f"new_{node}"


class RenamedSide(PythonSide):
    """A twin graph in which every node has a new name. It takes and reports the old ones."""

    def __init__(self, saver, graph, thread):
        self.nodes, build = set(), twins.build

        def renamed(nodes, edges, state=twins.State, **options):
            self.nodes.update(nodes)
            ends = [
                (new(start), (lambda s, end=end: new(end(s))) if callable(end) else new(end)) for start, end in edges
            ]
            return build(
                {new(n): node for n, node in nodes.items()}, ends, state, **{new(n): o for n, o in options.items()}
            )

        with patch.object(twins, "build", renamed):
            super().__init__(saver, graph, thread)
        self.forward = Renames({node: new(node) for node in self.nodes})
        self.back = Renames({new(node): node for node in self.nodes})

    def act(self, act):
        act = act | {key: new(act[key]) for key in ("as_node", "back_to") if key in act}
        if "updates" in act:
            act["updates"] = [[values, new(node)] for values, node in act["updates"]]
        if "goto" in act.get("command", ()):
            act["command"] = {"goto": new(act["command"]["goto"])}
        if "sends" in act.get("command", ()):
            act["command"] = {"sends": [[new(node), argument] for node, argument in act["command"]["sends"]]}
        return super().act(act)

    def state(self):
        return with_old_names(super().state())


def with_old_names(value):
    if isinstance(value, dict):
        return {key: with_old_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_old_names, value))
    return value.replace("new_", "") if isinstance(value, str) else value


# The others have no nodes, or name them outside `build`.
WITH_NODES = [name for name in SCENARIOS if not name.startswith(("functional", "static"))]


@pytest.fixture(scope="module")
def shared(request):
    with shared_database(request, "postgres") as postgres, shared_database(request, "sqlite") as sqlite:
        yield {"postgres": postgres, "sqlite": sqlite}


@pytest.mark.parametrize("name", WITH_NODES)
def test_every_node_is_renamed_between_any_two_acts(shared, name):
    graph, acts, needs_graph, _ = SCENARIOS[name]
    turns, history = uncrossed(name, "python")
    number = WITH_NODES.index(name)
    for kind, layout in zip(KINDS, ["compact", None] if number % 2 else [None, "compact"], strict=True):
        target = shared[kind]
        with SQLSaver(target, layout=layout) if layout else official_saver(target) as saver:
            sides = [PythonSide(saver, graph, name), renamed := RenamedSide(saver, graph, name)]
            for turn, given in enumerate(acts):
                assert take_turn(sides[turn % 2], given) == turns[turn], (kind, turn)
                asked, following = sides[turn % 2].interrupt_ids(), sides[1 - turn % 2]
                renames, hints = renamed.back if turn % 2 else renamed.forward, following.graph if needs_graph else None
                report = copy_threads(target, target, thread_ids=[name], renames=renames, graph=hints, replace=True)
                ids = {change.old_id: change.new_id for change in report.interrupts}
                assert sorted(ids[old] for old in asked) == sorted(following.interrupt_ids())
            assert following.history() == history


@needs_node
@pytest.mark.parametrize("name", [name for name in WITH_NODES if not name.startswith("unwritten")])
def test_a_thread_in_js_form_is_renamed_for_both_languages(shared, name):
    """Stock JS runs the old graph, and `layout="js"` the new one."""
    (graph, _, needs_graph, _), thread = SCENARIOS[name], f"js-{name}"
    kind = KINDS[WITH_NODES.index(name) % 2]
    target, hints = shared[kind], Hints(tasks=["double", "delegate"]) if needs_graph else None
    with SQLSaver(target, layout="js", graph=hints) as saver:
        python = RenamedSide(saver, graph, thread)

        def side_for(language, number):
            if number:
                renames = python.back if language == "js" else python.forward
                copy_threads(target, target, thread_ids=[thread], renames=renames, graph=hints, replace=True)
            return python if language == "python" else JsSide(target, graph, thread)

        play(name, "js", side_for, kind)


def shop(saver, ran, ask="ask", a="a", b="b", key="log", delta=False):
    """Two parallel writers, then a question inside a subgraph and one in each of two Sends."""
    channel = Annotated[list, DeltaChannel(twins.extend, snapshot_frequency=100) if delta else operator.add]

    def says(text):
        return lambda state: ran.append(text) or {key: [text]}

    def asks(state):
        return {key: [f"{state[key]}: {interrupt('sure?')}"]}

    inner = StateGraph(TypedDict("Inner", {key: list})).add_node(ask, asks).add_edge(START, ask).compile()
    builder = StateGraph(TypedDict("Shop", {key: channel}))
    builder.add_node(a, says("A")).add_node(b, says("B")).add_edge(START, a).add_edge(START, b)
    builder.add_node("sub", lambda state: inner.invoke({key: ["inside"]})).add_edge([a, b], "sub")
    builder.add_node(ask, asks).add_conditional_edges("sub", lambda _: [Send(ask, {key: [n]}) for n in (1, 2)])
    return builder.compile(saver)


FINISHED = ["in", "A", "B", "['inside']: yes", "[1]: yes", "[2]: yes"]


def answer_all(graph):
    return graph.invoke(Command(resume={asked.id: "yes" for asked in graph.get_state(THREAD).interrupts}), THREAD)


@EVERY_LAYOUT
@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("pause", [0, 1, 2])
def test_keys_and_nodes_are_renamed_at_any_pause(database, layout, delta, pause):
    """`a` and `b` swap names, which must not change the order in which their writes are replayed."""
    ran = []
    with SQLSaver(database, layout=layout) as saver:
        old = shop(saver, ran, delta=delta)
        old.invoke({"log": ["in"]}, THREAD, interrupt_before=["sub"])
        for step in [lambda: old.invoke(None, THREAD), lambda: answer_all(old)][:pause]:
            step()
        history = [state.values["log"] for state in old.get_state_history(THREAD)]
        renames = Renames(nodes={"ask": "confirm", "a": "b", "b": "a"}, keys={"log": "items"})
        assert copy_threads(database, database, renames=renames, replace=True).renamed == ["t"]
    with SQLSaver(database, layout=layout) as saver:
        graph = shop(saver, ran, ask="confirm", a="b", b="a", key="items", delta=delta)
        assert [state.values["items"] for state in graph.get_state_history(THREAD)] == history
        result = None if pause else graph.invoke(None, THREAD)
        for _ in range(1 if pause == 2 else 2):
            result = answer_all(graph)
        assert (result, sorted(ran)) == ({"items": FINISHED}, ["A", "B"])
        assert saver.verify() == []


def paused(saver):
    shop(saver, []).invoke({"log": ["in"]}, THREAD)


def test_a_dry_run_reports_what_the_real_one_does_and_writes_nothing(database):
    with SQLSaver(database) as saver:
        paused(saver)
        twins.compiled("static", saver).invoke({"log": []}, config("other"))
        before, renames = goldens.rows_of(database), Renames({"ask": "confirm"})
        dry = copy_threads(database, database, renames=renames, replace=True, dry_run=True)
        assert goldens.rows_of(database) == before
        real = copy_threads(database, database, renames=renames, replace=True)
        assert (dry.renamed, dry.interrupts) == (real.renamed, real.interrupts)
        assert (real.renamed, len(real.interrupts)) == (["t"], 1)
        renamed = goldens.rows_of(database)
        again = copy_threads(database, database, renames=renames, replace=True)
        assert (again.renamed, again.interrupts, goldens.rows_of(database)) == ([], [], renamed)
        graph = shop(saver, [], ask="confirm")
        assert graph.invoke(Command(resume={real.interrupts[0].new_id: "yes"}), THREAD)["log"] == FINISHED[:4]


def test_a_path_limits_a_name_to_one_graph(sqlite_path, make_database):
    with SQLSaver(sqlite_path) as saver:
        paused(saver)
        answer_all(shop(saver, []))
    for nodes, root, inside in [
        ({"|ask": "x"}, "x", "ask"),
        ({"sub|ask": "x", "sub": "y"}, "ask", "x"),
        ({"ask": "x", "sub|ask": "ask"}, "x", "ask"),
    ]:
        copy_threads(sqlite_path, target := make_database("sqlite"), renames=Renames(nodes))
        with SQLSaver(target) as saver:
            inner = next(found for found in saver.list(None) if found.config["configurable"]["checkpoint_ns"])
            assert {send.node for send in saver.get(THREAD)["channel_values"]["__pregel_tasks"]} == {root}
            assert inside in inner.checkpoint["versions_seen"]


@pytest.mark.parametrize(
    ("renames", "words"),
    [
        (Renames(nodes={"a": "b"}), "both a node 'a' and a node 'b'"),
        (Renames(nodes={"sub": "ask"}), "both a node 'sub' and a node 'ask'"),
        (Renames(keys={"log": "note"}), "both a state key 'log' and a state key 'note'"),
    ],
)
def test_a_collision_is_refused_and_changes_nothing(database, renames, words):
    with SQLSaver(database) as saver:
        paused(saver)
        answer_all(shop(saver, []))
        PythonSide(saver, "single", "noted").act(start())
    before = goldens.rows_of(database)
    thread = "noted" if renames.keys else "t"
    for dry_run in (True, False):
        with pytest.raises(RefusedError, match=words):
            copy_threads(database, database, thread_ids=[thread], renames=renames, replace=True, dry_run=dry_run)
    assert goldens.rows_of(database) == before


@pytest.mark.parametrize(
    "given",
    [
        {"nodes": {"a": "c", "b": "c"}},
        {"nodes": {"a": "c", "sub|b": "c"}},
        {"nodes": {"a": "b:c"}},
        {"nodes": {"a": "sub|b"}},
        {"nodes": {"__start__": "a"}},
        {"keys": {"log": "__pregel_tasks"}},
        {"keys": {"log": ""}},
        {"keys": {"log": None}},
        {"keys": ["log"]},
    ],
)
def test_impossible_names_are_refused_at_once(given):
    with pytest.raises(InvalidInputError):
        Renames(**given)


def encrypted(database, layout):
    return SQLSaver(database, layout=layout, serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16))


def test_an_encrypted_thread_needs_the_key_at_both_ends(database, layout):
    renames = Renames({"ask": "confirm"}, {"log": "items"})
    with encrypted(database, layout) as source, encrypted(database, layout) as target:
        paused(source)
        before = goldens.rows_of(database)
        for ends in (database, database), (source, database):
            with pytest.raises(RefusedError, match="give both ends as savers with the key"):
                copy_threads(*ends, renames=renames, replace=True)
        assert goldens.rows_of(database) == before
        copy_threads(source, target, renames=renames, replace=True)
        assert "inside" not in str(goldens.rows_of(database))
        graph = shop(target, [], ask="confirm", key="items")
        answer_all(graph)
        assert answer_all(graph) == {"items": FINISHED}


def test_a_join_that_the_rows_do_not_show_needs_the_graph(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        PythonSide(saver, "unwritten_join", "t").act(start())
        with pytest.raises(RefusedError, match="node 'sub', whose id depends on a join"):
            copy_threads(sqlite_path, sqlite_path, renames=Renames({"x": "z"}), replace=True)
        side = RenamedSide(saver, "unwritten_join", "t")
        copy_threads(
            sqlite_path, sqlite_path, renames=side.forward, graph=Hints(joins=["new_x+new_y:new_sub"]), replace=True
        )
        assert side.state() == uncrossed("unwritten_join", "python")[0][0].after


def workflow(saver, ran, outer, inner):
    call = task(name=inner)(lambda: ran.append(inner) or "fetched")

    def body(_):
        return [call().result(), interrupt("sure?")]

    body.__name__ = outer
    return entrypoint(checkpointer=saver)(body)


def rename(database, nodes=(), keys=(), **options):
    return copy_threads(database, database, renames=Renames(dict(nodes), dict(keys)), replace=True, **options)


def test_a_task_function_is_found_by_its_old_name(database):
    ran = []
    with official_saver(database) as saver:
        workflow(saver, ran, "flow", "fetch").invoke(1, THREAD)
        with pytest.raises(RefusedError, match="names of its @task"):
            rename(database, {"flow": "order"})
        assert rename(database, {"flow": "order", "fetch": "load"}).notes == []
        assert rename(database, {"load": "get"}).renamed == ["t"]
        assert (answer_all(workflow(saver, ran, "order", "get")), ran) == (["fetched", "yes"], ["fetch"])


def sends(saver, argument, worker=lambda sent: {"got": sent}):
    builder = StateGraph(TypedDict("State", {"got": object})).add_node("work", worker)
    return builder.add_conditional_edges(START, lambda _: Send("work", argument)).compile(saver)


def test_a_collision_inside_a_send_is_refused(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        graph = sends(saver, {"log": 1, "items": 2})
        graph.invoke({}, THREAD, interrupt_before=["work"])
        with pytest.raises(RefusedError, match="'log' and a state key 'items' in a Send to 'work'"):
            rename(sqlite_path, keys={"log": "items"})
        assert graph.invoke(None, THREAD) == {"got": {"log": 1, "items": 2}}


@pytest.mark.parametrize("layout", ["python", "js"])
@pytest.mark.parametrize(
    "argument", [HumanMessage("hi", name="ann", id="1"), {"type": "tool_call", "name": "pay", "args": {}, "id": "1"}]
)
def test_the_fields_of_a_message_or_a_call_are_not_state_keys(sqlite_path, layout, argument):
    with SQLSaver(sqlite_path, layout=layout) as saver:
        sends(saver, argument).invoke({}, THREAD, interrupt_before=["work"])
        rename(sqlite_path, keys={"name": "customer", "id": "order_id"})
        assert sends(saver, argument).invoke(None, THREAD) == {"got": argument}


@pytest.mark.parametrize(
    ("keys", "key"), [({"work|topic": "subject"}, "subject"), ({"topic": "x", "work|topic": "topic"}, "topic")]
)
def test_a_send_to_a_subgraph_has_the_subgraphs_keys(sqlite_path, keys, key):
    def graph(saver, key):
        inner = StateGraph(TypedDict("Inner", {key: str, "got": str})).add_node("read", lambda s: {"got": s.get(key)})
        return sends(saver, {key: "cats"}, inner.add_edge(START, "read").compile())

    with SQLSaver(sqlite_path) as saver:
        graph(saver, "topic").invoke({}, THREAD, interrupt_before=["work"])
        assert rename(sqlite_path, keys=keys).renamed == (["t"] if key == "subject" else [])
        assert graph(saver, key).invoke(None, THREAD) == {"got": "cats"}


@pytest.mark.parametrize(
    ("nodes", "keys", "words"),
    [
        ({"ask": "confrim"}, {}, "no node 'confrim' in the subgraph 'sub'"),
        ({}, {"log": "itmes"}, "no state key 'itmes'"),
    ],
)
def test_a_new_name_that_the_graph_lacks_is_refused(sqlite_path, nodes, keys, words):
    with SQLSaver(sqlite_path) as saver:
        paused(saver)
    graph, before = shop(None, [], ask="confirm", key="items"), goldens.rows_of(sqlite_path)
    with pytest.raises(RefusedError, match=words):
        rename(sqlite_path, nodes, keys, graph=graph)
    assert goldens.rows_of(sqlite_path) == before
    assert rename(sqlite_path, {"ask": "confirm"}, {"log": "items"}, graph=graph).renamed == ["t"]


def test_an_old_name_that_no_thread_has_is_reported(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        paused(saver)
    report = rename(sqlite_path, {"sub": "new", "new|ask": "x", "aks": "y"}, {"log": "items", "lgo": "z"}, dry_run=True)
    assert [note.split("'")[1] for note in report.notes] == ["new|ask", "aks", "lgo"]


@EVERY_LAYOUT
def test_a_stock_agent_inside_the_graph_is_not_renamed_by_accident(sqlite_path, layout):
    def graph(saver, name):
        builder = StateGraph(MessagesState).add_sequence([(name, lambda _: {}), ("sub", agent)])
        return builder.add_edge(START, name).compile(saver)

    def ask(request, handler):
        return interrupt("sure?") and handler(request)

    agent = create_agent(Model(always="done"), middleware=[wrap_model_call(ask)])
    with SQLSaver(sqlite_path, layout=layout) as saver:
        graph(saver, "model").invoke({"messages": ["hi"]}, THREAD)
        for nodes, keys in [({}, {"messages": "history"}), ({"model": "route", "model_request": "other"}, {})]:
            with pytest.raises(RefusedError, match="of a stock agent in the subgraph 'sub'"):
                rename(sqlite_path, nodes, keys)
        rename(sqlite_path, {"|model": "route"})
        assert answer_all(graph(saver, "route"))["messages"][-1].text == "done"


@EVERY_LAYOUT
@pytest.mark.filterwarnings("ignore:create_react_agent has been moved")
def test_create_agent_takes_over_from_create_react_agent(sqlite_path, layout):
    with SQLSaver(sqlite_path, layout=layout) as saver:
        python_act(saver, "react_v2", "t", say("one", pay(1, 2), **AT_TOOLS))
        rename(sqlite_path, {"agent": "model"})
        turn = python_act(saver, "plain", "t", act("done"))
    assert (sorted(args["amount_eur"] for _, args in turn["ran"]), turn["replies"]) == ([1, 2], [])


def test_pythons_interrupt_ids_are_reported_for_a_thread_in_js_form(database):
    with SQLSaver(database, layout="js") as saver:
        paused(saver)
        [asked] = shop(saver, []).get_state(THREAD).interrupts
        ids = {change.old_id: change.new_id for change in rename(database, {"ask": "confirm"}).interrupts}
        result = shop(saver, [], ask="confirm").invoke(Command(resume={ids[asked.id]: "yes"}), THREAD)
    assert (result["log"], len(ids)) == (FINISHED[:4], 2)


@EVERY_LAYOUT
def test_a_task_function_and_its_entrypoint_are_renamed(sqlite_path, layout):
    ran = []
    with SQLSaver(sqlite_path, layout=layout, graph=Hints(tasks=["flow", "fetch"])) as saver:
        workflow(saver, ran, "flow", "fetch").invoke(1, THREAD)
    renames, hints = Renames({"flow": "order", "fetch": "load"}), Hints(tasks=["order", "load"])
    copy_threads(sqlite_path, sqlite_path, renames=renames, graph=hints, replace=True)
    with SQLSaver(sqlite_path, layout=layout, graph=hints) as saver:
        assert (answer_all(workflow(saver, ran, "order", "load")), ran) == (["fetched", "yes"], ["fetch"])


def test_tasks_that_cannot_be_named_are_refused(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        PythonSide(saver, "task_subgraph", "t").act(start())
    with pytest.raises(RefusedError, match="names of its @task"):
        copy_threads(sqlite_path, sqlite_path, renames=Renames({"outer": "other"}), replace=True)
    assert copy_threads(sqlite_path, sqlite_path, renames=Renames({"absent": "other"}), replace=True).renamed == []


def test_the_input_of_a_run_that_never_started_is_renamed(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        shop(saver, []).invoke({"log": ["in"]}, THREAD)
        first = list(saver.list(THREAD))[-1].config
        copy_threads(sqlite_path, sqlite_path, renames=Renames(keys={"log": "items"}), replace=True)
        assert shop(saver, [], key="items").invoke(None, first)["items"] == FINISHED[:3]


@needs_node
def test_a_rename_and_a_change_of_language_report_one_new_id(sqlite_path, shared):
    with SQLSaver(sqlite_path) as saver:
        python = RenamedSide(saver, "nested", "both")
        python.act(start())
        report = copy_threads(sqlite_path, shared["postgres"], renames=python.back, layout="js")
        js = JsSide(shared["postgres"], "nested", "both")
        assert [change[1:] for change in report.interrupts] == [(*python.interrupt_ids(), *js.interrupt_ids())]
    assert take_turn(js, SCENARIOS["nested"].acts[1]) == uncrossed("nested", "js")[0][1]


def test_the_command_line(sqlite_path, tmp_path):
    with SQLSaver(sqlite_path) as saver:
        paused(saver)
        flags = ["--rename-node", "ask=confirm", "--rename-key", "log=items", "--replace"]
        dry = run("copy", sqlite_path, tmp_path / "none.db", *flags, "--dry-run")
        assert dry.out.startswith("Would copy 1 thread") and "1 renamed." in dry.out
        assert not (tmp_path / "none.db").exists()
        report = run("copy", sqlite_path, sqlite_path, *flags, "--json").json
        graph = shop(saver, [], ask="confirm", key="items")
        assert report["interrupts"][0]["new_id"] == graph.get_state(THREAD).interrupts[0].id
        assert report["interrupts"][0]["new_id"] in dry.out
    for wrong in (["ask"], ["a=b", "--rename-node", "a=c"]):
        assert run("copy", sqlite_path, sqlite_path, "--rename-node", *wrong).status == 2


@pytest.mark.parametrize("layout", ["python", "js"])
def test_a_task_that_another_task_calls_does_not_run_twice(database, layout):
    def flow(saver, name):
        inner = task(name=name)(lambda: ran.append(name) or "paid")
        outer = task(name="outer")(lambda: [inner().result(), interrupt("sure?")])

        def order(_):
            return outer().result()

        return entrypoint(checkpointer=saver)(order)

    ran = []
    with SQLSaver(database, layout=layout, graph=flow(None, "pay")) as saver:
        flow(saver, "pay").invoke(1, THREAD)
    with pytest.raises(RefusedError, match="names of its @task"):
        rename(database, {"pay": "charge"})
    hints = Hints(tasks=["order", "outer", "charge"])
    assert rename(database, {"pay": "charge"}, graph=hints).renamed == ["t"]
    assert rename(database, {"pay": "charge"}, graph=hints).renamed == []
    with SQLSaver(database, layout=layout, graph=hints) as saver:
        assert (flow(saver, "charge").invoke(Command(resume="yes"), THREAD), ran) == (["paid", "yes"], ["pay"])
