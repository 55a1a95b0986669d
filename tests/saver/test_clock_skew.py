"""A worker whose clock is behind makes ids that sort before their parents'."""

import time

import pytest
from langgraph.checkpoint.base import id as ids

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from tests.support.savers import put_arguments
from tests.support.workload import ENTRIES_PER_TURN, EVERY_LAYOUT, assert_whole, atake_turn, build, take_turn


@pytest.fixture(params=EVERY_LAYOUT)
def graph(database, request):
    with SQLSaver(database, layout=request.param) as saver:
        saver.setup()
        yield build(saver)


def take_turn_ahead(graph, seconds):
    true_time, true_time_ns = time.time, time.time_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + seconds)
        patch.setattr(time, "time_ns", lambda: true_time_ns() + int(seconds * 1e9))
        patch.setattr(ids, "_last_v6_timestamp", None)  # LangGraph never lets one process's ids go back
        return take_turn(graph, "t")


async def test_a_small_skew_is_waited_out(graph):
    take_turn_ahead(graph, 0.15)
    assert take_turn(graph, "t") == 2 * ENTRIES_PER_TURN
    take_turn_ahead(graph, 0.15)
    assert await atake_turn(graph, "t") == 4 * ENTRIES_PER_TURN
    assert assert_whole(graph) == 16


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_large_skew_is_refused_and_logged(graph, durability, caplog):
    take_turn_ahead(graph, 600)
    before = graph.get_state(thread("t")).values
    with pytest.raises(RefusedError, match="synchronize the clocks"):
        take_turn(graph, "t", durability=durability)
    assert "synchronize the clocks" in caplog.text
    assert graph.get_state(thread("t")).values == before
    assert take_turn_ahead(graph, 601) == 2 * ENTRIES_PER_TURN
    assert_whole(graph)


def test_an_id_that_holds_no_time_must_sort_after_its_parent(saver):
    def put(checkpoint_id, parent):
        config, checkpoint, *rest = put_arguments({"n": 1}, parent)
        return saver.put(config, checkpoint | {"id": checkpoint_id}, *rest)

    parent = put("9", None)
    with pytest.raises(RefusedError, match="sorts before its parent's, '9'"):
        put("10", parent)
    put("90", parent)
    assert [found.checkpoint["id"] for found in saver.list(None)] == ["90", "9"]
