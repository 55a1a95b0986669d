"""The narrow orders of a run and a clean-up, forced one by one, since a race seldom hits them."""

from contextlib import suppress

import pytest

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from tests.support.workload import (
    ENTRIES_PER_TURN,
    Plain,
    WithDelta,
    assert_no_damage,
    assert_whole,
    build,
    length_of,
    stored_length,
    take_turn,
)


def once_before(saver, method, action):
    def hooked(*arguments, **keywords):
        delattr(saver, method)
        action()
        return getattr(saver, method)(*arguments, **keywords)

    setattr(saver, method, hooked)


@pytest.fixture
def saver(database, layout):
    with SQLSaver(database, layout=layout) as saver:
        yield saver


@pytest.fixture
def janitor(database):
    with SQLSaver(database) as janitor:
        yield janitor


def early_checkpoint_of_long_thread(graph):
    take_turn(graph, "t")
    early = graph.get_state(thread("t")).config
    for _ in range(3):
        take_turn(graph, "t")
    return early


def test_a_checkpoint_pruned_between_its_two_reads_is_not_shown_empty(saver, janitor):
    graph = build(saver, WithDelta)
    early = early_checkpoint_of_long_thread(graph)
    once_before(saver, "get_delta_channel_history", lambda: janitor.prune(["t"]))
    with pytest.raises(RefusedError, match="deleted"):
        graph.get_state(early)


def test_a_fork_outlives_the_pruning_of_its_start(saver, janitor):
    graph = build(saver, Plain)
    early = early_checkpoint_of_long_thread(graph)
    once_before(saver, "put", lambda: janitor.prune(["t"]))
    assert length_of(graph.invoke({"turn": 1}, early)) == 2 * ENTRIES_PER_TURN
    assert stored_length(graph, "t") == 2 * ENTRIES_PER_TURN
    assert_whole(graph)


def test_a_run_whose_thread_is_deleted_is_refused_in_plain_words(saver, janitor, state):
    graph = build(saver, state)
    take_turn(graph, "t")
    once_before(saver, "put", lambda: janitor.delete_thread("t"))
    with pytest.raises(RefusedError, match="was deleted"):
        take_turn(graph, "t")
    assert stored_length(graph, "t") == 0
    assert_no_damage(saver)


def test_deleting_writes_that_came_before_their_checkpoint_leaves_no_gap(saver, janitor):
    """LangGraph stores a checkpoint in the background, so the next step's writes can overtake it."""
    graph, calls = build(saver, WithDelta), []
    for _ in range(2):
        take_turn(graph, "t")
    saver.put = lambda *arguments: calls.append(("put", arguments))
    saver.put_writes = lambda *arguments, **_: calls.append(("put_writes", arguments))
    take_turn(graph, "t", durability="sync")
    del saver.put, saver.put_writes
    *_, snapshot, last = [arguments for name, arguments in calls if name == "put"]
    *_, writes = [arguments for name, arguments in calls if name == "put_writes"]
    assert "delta" in snapshot[1]["channel_values"] and "delta" not in last[1]["channel_values"]
    janitor.delete_thread("t")
    with suppress(RefusedError):
        saver.put_writes(*writes)
        janitor.delete_thread("t")
        saver.put(*snapshot)
        saver.put(*last)
    assert_whole(graph)
