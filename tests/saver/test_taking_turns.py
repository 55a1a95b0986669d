"""The official saver and ours share one thread, with real graphs."""

from contextlib import ExitStack
from itertools import cycle
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import add_messages

from fixtures.python.scenarios import SCENARIOS, chain, plain, thread
from langgraph_compat import SQLSaver
from tests.support import official_saver
from tests.support.goldens import CURRENT, read_golden
from tests.support.savers import config, exact, put

PAUSED = [name for name, scenario in SCENARIOS.items() if scenario.resume]


class Chat(TypedDict):
    messages: Annotated[list, add_messages]
    notes: str
    setting: Any


def chat(saver):
    return chain(Chat, reply=lambda state: {"messages": [AIMessage("reply " * 300)]}).compile(saver)


@pytest.mark.parametrize("first", ["official", "ours"])
def test_one_pauses_and_the_other_resumes(first, kind, database):
    for name in PAUSED:
        scenario = SCENARIOS[name]
        with ExitStack() as stack:
            official = stack.enter_context(official_saver(database, scenario.serde()))
            ours = stack.enter_context(SQLSaver(database, serde=scenario.serde()))
            starter, finisher = (official, ours) if first == "official" else (ours, official)
            scenario.start(scenario.build(starter), thread(name))
            resumed = scenario.resume(scenario.build(finisher), thread(name))
            assert plain(resumed) == read_golden(CURRENT, kind, name)["resumed"], name
            theirs = list(official.list(thread(name)))
            for found in theirs:
                found.metadata.pop("compat_thread_1", None)  # from a run whose config has other keys than the first's
            assert exact(list(ours.list(thread(name)))) == exact(theirs), name


def test_every_scenario_runs_on_ours_alone(kind, database, layout):
    for name in PAUSED:
        scenario = SCENARIOS[name]
        with SQLSaver(database, layout=layout, serde=scenario.serde()) as saver:
            scenario.start(scenario.build(saver), thread(name))
        with SQLSaver(database, layout=layout, serde=scenario.serde()) as saver:
            resumed = scenario.resume(scenario.build(saver), thread(name))
        assert plain(resumed) == read_golden(CURRENT, kind, name)["resumed"], name


def test_alternating_turns_keep_values_that_the_other_stored(database):
    # A value is set in one turn and only carried in the next, so each saver inherits the other's form of it.
    updates = [
        {"notes": "n" * 50_000},
        {},
        {"setting": True},
        {"notes": "m" * 50_000},
        {},
        {"setting": 7},
        {},
        {},
    ]
    expected = {}
    with official_saver(database) as official, SQLSaver(database) as ours:
        graphs = [chat(official), chat(ours)]
        for turn, (graph, update) in enumerate(zip(cycle(graphs), updates), 1):
            graph.invoke({"messages": [("user", f"turn {turn}")], **update}, thread("t"))
            expected |= update
            for reader in graphs:
                state = reader.get_state(thread("t")).values
                assert len(state.pop("messages")) == 2 * turn
                assert exact(state) == exact(expected)
        theirs, mine = (list(graph.get_state_history(thread("t"))) for graph in graphs)
        assert len(mine) == 3 * len(updates)
        assert mine == theirs


def test_a_thread_that_the_official_saver_deleted_is_written_whole_again(saver, database):
    graph, turn = (
        chat(saver),
        {"messages": [{"role": "user", "content": "x" * 9000, "id": "1"}], "notes": "n" * 9000},
    )
    graph.invoke(turn, thread("t"))
    with official_saver(database) as official:
        official.delete_thread("t")
    assert saver.get_tuple(thread("t")) is None
    result = graph.invoke(turn, thread("t"))
    with SQLSaver(database) as fresh:
        assert chat(fresh).get_state(thread("t")).values == result


def test_the_official_saver_fails_loudly_on_compact_rows(database):
    with SQLSaver(database, layout="compact") as saver:
        put(saver, {"count": 1, "log": [f"entry {n} " * 50 for n in range(100)]})
    with official_saver(database) as official, pytest.raises(NotImplementedError, match="serialization type"):
        official.get_tuple(config())
