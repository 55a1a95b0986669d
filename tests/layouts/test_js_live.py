"""`layout="js"` and stock LangGraph.js on one database, against runs that never crossed."""

import time

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate

from langgraph_compat import SQLSaver
from langgraph_compat.db.readiness import Readiness
from tests.js import twins
from tests.js.crossing import LANGUAGES, play, shared_database
from tests.js.scenarios import SCENARIOS, resume, start, take_turn, uncrossed
from tests.js.sides import JsSide, PythonSide, needs_node
from tests.support import KINDS, run_sql
from tests.support.savers import config

pytestmark = needs_node


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def shared(request, kind):
    with shared_database(request, kind) as target:
        yield target


class LateSaver(SQLSaver):
    """Stores root checkpoints late, so that their writes and their subgraphs' rows come first."""

    def put(self, config, *arguments):
        if not config["configurable"]["checkpoint_ns"]:
            time.sleep(0.04)
        return super().put(config, *arguments)


def take_turns(saver_class, target, kind, name, first, thread, **options):
    graph, _, needs_graph, _ = SCENARIOS[name]
    with saver_class(target, layout="js", graph=twins.compiled(graph) if needs_graph else None) as saver:
        sides = {"python": PythonSide(saver, graph, thread, **options), "js": JsSide(target, graph, thread)}
        play(name, first, lambda language, _: sides[language], kind)
    waiting = f"SELECT * FROM checkpoints WHERE thread_id = '{thread}' AND checkpoint_ns LIKE '__unplaced%'"
    assert run_sql(target, waiting) == []


@pytest.mark.parametrize("first", LANGUAGES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_languages_take_turns_on_one_thread(shared, kind, name, first):
    # Each scenario runs sync and async on each database, and each way round in each of the two styles.
    use_async = (first == "js") == (kind == "sqlite")
    take_turns(SQLSaver, shared, kind, name, first, f"{name}-{first}", use_async=use_async)


@pytest.mark.parametrize("name", ["parallel", "send_subgraph", "nested", "unwritten_join", "functional"])
def test_rows_that_come_before_their_checkpoint_reach_js(shared, kind, name):
    take_turns(LateSaver, shared, kind, name, "python", f"{name}-late")


def test_early_rows_are_committed_and_another_process_can_finish_them(shared):
    """The root's checkpoints are held back, then stored by a saver that remembers nothing."""
    held = []

    class Holding(SQLSaver):
        def put(self, config, checkpoint, *rest):
            if config["configurable"]["checkpoint_ns"]:
                return super().put(config, checkpoint, *rest)
            return held.append((config, checkpoint, *rest))

    with Holding(shared, layout="js") as saver:
        PythonSide(saver, "nested", "held").act(start())
    with SQLSaver(shared, layout="js") as saver:
        early = list(saver.list({"configurable": {"thread_id": "held"}}))
        assert {found.config["configurable"]["checkpoint_ns"].count("|") for found in early} == {0, 1}
        assert all(saver.get_tuple(found.config).checkpoint == found.checkpoint for found in early)
        for arguments in held:
            saver.put(*arguments)
    js, (turns, _) = JsSide(shared, "nested", "held"), uncrossed("nested", "js")
    assert js.state() == turns[0].after
    assert js.act(SCENARIOS["nested"].acts[1]) == turns[1].outcome


def test_a_join_never_written_needs_no_graph_where_python_paused(shared):
    turns, _ = uncrossed("unwritten_join", "python")
    with SQLSaver(shared, layout="js") as saver:
        PythonSide(saver, "unwritten_join", "noted").act(start())
    assert JsSide(shared, "unwritten_join", "noted").act(resume("one")) == turns[1].outcome
    with SQLSaver(shared, layout="js") as saver:
        python = PythonSide(saver, "unwritten_join", "noted")
        assert python.state() == turns[1].after
        assert python.act({"answers": {"ask1": "two"}}) == turns[2].outcome


def test_a_subgraphs_config_works_in_a_saver_that_has_read_nothing(shared):
    JsSide(shared, "subgraph", "cold").act(start())
    with SQLSaver(shared, layout="js") as saver:
        inside = twins.compiled("subgraph", saver).get_state(config("cold")).tasks[0].state
    for layout in ("python", "js"):
        with SQLSaver(shared, layout=layout) as saver:
            assert twins.compiled("subgraph", saver).get_state(inside).next == ("ask",)
        with SQLSaver(shared, layout=layout) as saver:
            assert len(list(twins.compiled("subgraph", saver).get_state_history(inside))) == 3
    with SQLSaver(shared, layout="js") as saver:
        twins.compiled("subgraph", saver).update_state(inside, {"log": ["edited"]}, "ask")
    js = JsSide(shared, "subgraph", "cold")
    assert js.act({})["ran"] == ["after", "last"]
    assert "edited" in js.state()["values"]["log"]


def test_a_turn_reads_no_more_as_the_thread_grows(shared, monkeypatch):
    fetched = []
    describe = Readiness.describe

    def counting(readiness, link, *given, **options):
        describe(readiness, link, *given, **options)
        execute = type(link).execute
        link.execute = lambda *arguments: fetched.append(rows := execute(link, *arguments)) or rows

    monkeypatch.setattr(Readiness, "describe", counting)
    counts = []
    for _ in range(6):
        with SQLSaver(shared, layout="js") as saver:
            python = PythonSide(saver, "subgraph", "long")
            fetched.clear()
            for act in SCENARIOS["subgraph"].acts:
                python.act(act | {"durability": "sync"})
            counts.append(sum(map(len, fetched)))
    # Each round adds 10 checkpoints, and which of two concurrent calls comes first moves the count a little.
    assert 0 < counts[-1] < counts[0] + 25, counts


async def test_the_conformance_suite_passes(kind, make_database):
    @checkpointer_test(name=kind)
    async def new_saver():
        async with SQLSaver(make_database(kind), layout="js") as saver:
            yield saver

    results = (await validate(new_saver)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


@pytest.mark.parametrize("name", ["nested", "delta", "send_subgraph"])
def test_a_js_thread_survives_upkeep_in_python(shared, name):
    graph, acts, *_ = SCENARIOS[name]
    turns, _ = uncrossed(name, "js")
    for act in acts[:-1]:
        JsSide(shared, graph, f"{name}-kept").act(act)
    with SQLSaver(shared, layout="js") as saver:
        saver.copy_thread(f"{name}-kept", f"{name}-pruned")
        saver.prune([f"{name}-pruned"])
        assert PythonSide(saver, graph, f"{name}-pruned").state() == uncrossed(name, "python")[0][-1].before
    assert take_turn(JsSide(shared, graph, f"{name}-pruned"), acts[-1]) == turns[-1]
