"""Prune, copy and delete race with writers in other processes. A run may be refused, but never be wrong."""

import time
from collections import Counter
from contextlib import ExitStack

import pytest

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import DamagedDataError, RefusedError, RunStoppedError
from tests.faults import rounds
from tests.support.processes import Child, needs_fork, wait_until
from tests.support.workload import (
    ENTRIES_PER_TURN,
    Plain,
    assert_no_damage,
    assert_whole,
    build,
    length_of,
    stored_length,
    take_turn,
)

pytestmark = needs_fork
TURNS = rounds(5, 30)


def repeating(action):
    """A child that repeats `action` until it is told to stop, and then counts what `action` returned."""

    def repeat(parent):
        outcomes = Counter()
        parent.send("started")
        while not (outcomes and parent.poll(0.002)):
            outcomes[action()] += 1
        return outcomes

    child = Child(repeat)
    child.receive()
    return child


def race(work, *rivals):
    with ExitStack() as stack:
        children = [stack.enter_context(repeating(rival)) for rival in rivals]
        work()
        for child in children:
            child.send("stop")
        return sum((child.receive() for child in children), Counter())


def test_pruning_and_copying_never_disturb_a_writer(database, layout, state, rng, tally):
    def write():
        for turn in range(2, TURNS + 2):
            assert take_turn(graph, "t", durability=rng.choice(["async", "sync", "exit"])) == turn * ENTRIES_PER_TURN
        wait_until(lambda: saver.get_tuple(first) is None)

    def prune():
        removed = saver.apply_retention(keep_last=rng.choice([1, 1, 3]), thread_ids=["t"])
        return "racing prunes that deleted" if removed.checkpoints else "racing prunes with nothing to do"

    def copy():
        saver.delete_thread("copy")
        saver.copy_thread("t", "copy")
        assert stored_length(graph, "copy") >= ENTRIES_PER_TURN
        assert_no_damage(saver)
        return "racing copies"

    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, state)
        take_turn(graph, "t")
        first = saver.get_tuple(thread("t")).config
        outcomes = race(write, prune, copy)
        assert stored_length(graph, "t") == (TURNS + 1) * ENTRIES_PER_TURN
        assert_whole(graph)
    tally.update(outcomes)


def attempt(run):
    try:
        run()
    except RunStoppedError as error:
        assert "was deleted" in str(error)
        return "racing runs that lost their thread"
    except RefusedError as error:
        assert "deleted" in str(error)
        return "racing runs refused"
    except DamagedDataError as error:  # a transcript is read after its checkpoint, and may be gone by then
        assert str(error).startswith("Transcript")
        return "racing runs refused"
    return "racing runs finished"


@pytest.mark.parametrize("channels", ["plain", "every kind"])
def test_a_fork_that_races_with_pruning_is_right_or_refused(database, layout, state, channels, rng, tally):
    def fork():
        for _ in range(TURNS):
            history = list(saver.list(thread("t"), filter={"source": "loop"}, limit=3)) or [None]
            start = rng.choice(history)
            where = thread("t") if start is None else start.config
            tally[attempt(lambda where=where: length_of(graph.invoke({"turn": 1}, where)))] += 1
            attempt(lambda: stored_length(graph, "t"))
            assert_no_damage(saver)

    def prune():
        time.sleep(rng.uniform(0, 0.02))
        saver.prune(["t"])
        return "prunes racing with forks"

    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, Plain if channels == "plain" else state)
        take_turn(graph, "t")
        tally.update(race(fork, prune))
        assert_whole(graph)


@pytest.mark.parametrize("channels", ["plain", "every kind"])
def test_a_run_that_races_with_deletion_is_right_or_refused(database, layout, state, channels, rng, tally):
    def write():
        for _ in range(TURNS):
            # With "async", writes can overtake a new thread's very first checkpoint, and nothing that is
            # stored would then show that a delete took them. `verify` reports that gap.
            outcome = attempt(lambda: take_turn(graph, "t", durability="async" if channels == "plain" else "sync"))
            assert channels != "plain" or outcome != "racing runs refused"
            tally[outcome] += 1
            attempt(lambda: stored_length(graph, "t"))
            assert_no_damage(saver)

    def delete():
        time.sleep(rng.uniform(0, 0.1))
        saver.delete_thread("t")
        return "racing deletes"

    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, Plain if channels == "plain" else state)
        take_turn(graph, "t")
        tally.update(race(write, delete))
        assert_whole(graph)
