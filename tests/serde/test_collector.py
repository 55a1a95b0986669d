"""Decoding defers the garbage collector, and leaves it as the application set it."""

import gc

import pytest
from langchain_core.messages import HumanMessage

from langgraph_compat import SQLSaver
from langgraph_compat.serde import collector
from tests.support.savers import put


@pytest.fixture(autouse=True)
def usual_collector():
    before = gc.get_threshold()
    gc.set_threshold(700, 11, 12)
    yield
    gc.set_threshold(*before)
    gc.enable()


def test_a_long_conversation_is_read_with_few_collections():
    messages, started = [HumanMessage("hello", id=str(number)) for number in range(5000)], []

    def count(phase, _):
        started.append(phase == "start")

    with SQLSaver(":memory:") as saver:
        where = put(saver, {"messages": messages})
        gc.callbacks.append(count)
        try:
            found = saver.get_tuple(where)
        finally:
            gc.callbacks.remove(count)
    assert found.checkpoint["channel_values"]["messages"] == messages
    assert sum(started) < 10  # 30,000 containers would start about 40
    assert gc.get_threshold() == (700, 11, 12)


def test_overlapping_reads_that_fail_restore_the_threshold():
    first, second = collector.deferred(), collector.deferred()
    first.__enter__()
    with pytest.raises(KeyError), second:
        first.__exit__(None, None, None)
        with collector.deferred():
            raise KeyError
    assert gc.get_threshold() == (700, 11, 12)


def test_what_the_application_sets_meanwhile_stays():
    with collector.deferred():
        gc.set_threshold(900)
        gc.disable()
    assert (gc.get_threshold(), gc.isenabled()) == ((900, 11, 12), False)


@pytest.mark.parametrize("threshold", [0, 100_000])
def test_a_collector_that_runs_seldom_or_never_is_left_alone(threshold):
    gc.set_threshold(threshold)
    with collector.deferred():
        assert gc.get_threshold()[0] == threshold
