"""rust-langgraph's checkpoints, into real graphs and out of them."""

import itertools
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import MessagesState

from fixtures.python.scenarios import chain
from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from tests.support import goldens
from tests.support.formats import exported, imported, memory_saver, sample  # noqa: F401
from tests.support.savers import config, exact, put, values_at


def checkpoint(name, second, parent=None, **values):
    when = {"id": name, "ts": f"2026-04-14T09:30:{second}+00:00", "parent_id": parent}
    return sample("rust-checkpoint") | when | {"channel_values": values}


def lineage(saver, thread="t"):
    """Newest first: each checkpoint's `n`, with its parent's."""
    found = {t.checkpoint["id"]: t for t in saver.list(config(thread))}
    n = {name: t.checkpoint["channel_values"]["n"] for name, t in found.items()}
    return [
        (n[name], t.parent_config and n[t.parent_config["configurable"]["checkpoint_id"]]) for name, t in found.items()
    ]


def test_a_graph_goes_on_from_the_engines_channels(saver):
    class State(MessagesState):
        count: int

    def reply(state):
        return {"count": state["count"] + 1, "messages": [("ai", f"It is {state['messages'][-1].content}.")]}

    assert "from the channel 'tools_output'" in imported(saver, sample("rust-tuples")).notes[0]
    graph = chain(State, reply=reply).compile(saver)
    assert [(state.values["count"], state.next) for state in graph.get_state_history(config())] == [(2, ()), (1, ())]
    result = graph.invoke({"messages": []}, config())
    assert [message.type for message in result["messages"]] == ["human", "ai", "tool", "ai"]
    assert result["messages"][1].tool_calls[0]["args"] == {"city": "Oslo"}
    assert (result["count"], result["messages"][-1].content) == (3, "It is -3 °C.")

    newest, *_, first_in_python, second, first = exported(saver, "rust")[0]
    assert [second, first] == sample("rust-tuples")
    assert first_in_python["checkpoint"]["parent_id"] == second["checkpoint"]["id"]
    state = newest["checkpoint"]["channel_values"]["__state__"]
    assert state["messages"][:3] == second["checkpoint"]["channel_values"]["tools_output"]["messages"]
    assert newest["checkpoint"]["channel_values"] == state | {"__state__": state}


@pytest.mark.parametrize("year", ["0001", "2026", "2999"])
def test_a_graph_goes_on_from_plain_channels_of_any_date(memory, year):
    class State(TypedDict):
        count: int
        log: Annotated[list, operator.add]
        draft: Annotated[list, operator.add]

    document = sample("rust-checkpoint") | {"ts": f"{year}-01-01T00:00:00+00:00"}
    imported(memory, document)
    assert exported(memory, "rust")[0] == document
    graph = chain(State, send=lambda state: {"log": ["sent"], "draft": ["x"]}).compile(memory)
    graph.invoke({"count": 5}, config())
    assert graph.get_state(config()).values == {"count": 5, "log": ["planned", "drafted", "sent"], "draft": ["x"]}


def test_order_comes_from_time_to_the_nanosecond_not_from_ids(memory):
    entries = [checkpoint(name, f"00.00000000{n}", n=n) for n, name in enumerate("zam", 1)]
    for number, document in enumerate(map(list, itertools.permutations(entries))):
        imported(memory, document, str(number))
        assert lineage(memory, str(number)) == [(3, 2), (2, 1), (1, None)]
        assert exported(memory, "rust", str(number))[0] == document
    assert [t.metadata["compat_import"]["original_id"] for t in memory.list(config("0"))] == ["m", "a", "z"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ([checkpoint("a", "01", n=2), checkpoint("a", "01", n=1)], [(2, 1), (1, None)]),
        (
            [checkpoint("a", "01", n=1), checkpoint("b", "02", n=2), checkpoint("b", "02", n=3)],
            [(3, 2), (2, 1), (1, None)],
        ),
        (
            [checkpoint("a", "01", n=1), *(checkpoint(f"{n}", f"0{n}", "a", n=n) for n in (2, 3))],
            [(3, 1), (2, 1), (1, None)],
        ),
        ([checkpoint("a", "09", n=1), checkpoint("b", "01", "a", n=2)], [(2, 1), (1, None)]),
        ([checkpoint("a", "01", "b", n=2), checkpoint("b", "02", "a", n=1)], [(2, 1), (1, None)]),
    ],
    ids=["tie", "repeated id", "fork", "parent from a fast clock", "loop"],
)
def test_lineage(memory, document, expected):
    imported(memory, document)
    assert lineage(memory) == expected
    assert exported(memory, "rust")[0] == document


def test_a_tuple_with_its_parent_inside(memory):
    newer, older = sample("rust-tuples")
    for thread, document in [("t", newer | {"parent": older}), ("alone", newer)]:
        imported(memory, document, thread)
        assert exact(exported(memory, "rust", thread)[0]) == exact(document)
    assert [t.checkpoint["channel_values"]["count"] for t in memory.list(config())] == [2, 1]
    memory.prune(["t"])
    assert exported(memory, "rust")[0] == [newer]


def test_the_newest_whole_state_is_taken_and_a_guess_is_reported(memory):
    steps = [
        {"__start__": {"n": 0}},
        {"__start__": {"n": 0}, "b_output": {"n": 1}},
        {"__start__": {"n": 0}, "b_output": {"n": 1}, "a_output": {"n": 2}, "__end__": {"n": 3}},
        {"__start__": {"n": 4}, "b_output": {"n": 1}, "a_output": {"n": 2}, "__end__": {"n": 3}},
    ]
    imported(memory, [checkpoint(f"{n}", f"0{n}", **values) for n, values in enumerate(steps)])
    assert [n for n, _ in lineage(memory)] == [4, 3, 1, 0]
    report = imported(memory, checkpoint("x", "00", **steps[2] | {"__end__": None}), "guess")
    assert "which of 'a_output', 'b_output' is newest" in report.notes[0]
    imported(memory, checkpoint("x", "00", __start__={"n": 0}, n=7), "own channel")
    assert lineage(memory, "own channel") == [(7, None)]


def compared(versions):
    return [(a > b) - (a < b) for a, b in itertools.combinations(versions, 2)]


def versions_in(checkpoints):
    maps = [
        m for c in checkpoints for m in (c["channel_versions"], *(v for _, v in sorted(c["versions_seen"].items())))
    ]
    return [version for versions in maps for name, version in sorted(versions.items()) if name != "__state__"]


@pytest.mark.parametrize("release", ["langgraph-0.2.60", goldens.CURRENT])
def test_exporting_the_official_savers_threads(database, release):
    with SQLSaver(goldens.restore(release, database), require_encryption=False) as saver:
        notes = {}
        for thread in ("chat", "fork", "failed-send", "subgraphs", "join"):
            document, notes[thread] = exported(saver, "rust", thread, accept_loss=True)
            stored = [entry.checkpoint for entry in saver.list(config(thread))]
            written = [entry["checkpoint"] for entry in document]
            assert {type(version) for version in versions_in(written)} == {int}
            if release == goldens.CURRENT:
                assert compared(versions_in(written)) == compared(versions_in(stored))
            assert [entry["id"] for entry in written] == [entry["id"] for entry in stored]
            assert document[-1]["metadata"]["step"] == 0
            assert written[0]["channel_values"].keys() - {"__state__"} in ({"log"}, {"messages"})
            imported(saver, document, f"again-{thread}")
            assert exported(saver, "rust", f"again-{thread}")[0] == document
        assert values_at(saver, config("again-fork"))["log"] == values_at(saver, config("fork"))["log"]
    assert "pending writes" in notes["failed-send"]
    assert "subgraphs" in notes["subgraphs"]
    assert "subgraphs" not in notes["chat"]
    assert "a paused run does not resume" in notes["chat"]


def test_what_json_cannot_hold_is_reported(sqlite_path):
    goldens.restore(goldens.CURRENT, sqlite_path)
    assert "'log' is left out" in exported(sqlite_path, "rust", "delta", accept_loss=True)[1]
    with pytest.raises(RefusedError, match="'pickle'"):
        exported(sqlite_path, "rust", "pickle")
    document, notes = exported(sqlite_path, "rust", "types")
    values = document[0]["checkpoint"]["channel_values"]
    assert (values["raw"], values["text"], "nothing" in values) == ("AP8=", "é 🙂", False)
    assert "in 'raw', bytes are written as base64 text" in notes
    assert "in 'samples', a uuid.UUID is written without its class" in notes
    with SQLSaver(sqlite_path, require_encryption=False) as saver:
        put(saver, {"ratio": float("nan"), "by_number": {1: "a"}})
    document, notes = exported(sqlite_path, "rust")
    assert document[0]["checkpoint"]["channel_values"]["__state__"] == {"ratio": None, "by_number": {"1": "a"}}
    assert "in 'ratio', NaN" in notes
