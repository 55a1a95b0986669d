"""The message codec beside LangGraph's serializer, through `put` and `get_tuple` on SQLite in memory.

Each call is on a thread of its own, so that no saver can reuse an earlier call's work.
"""

from dataclasses import replace
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.savers import Contender
from benchmarks.workloads import timed
from tests.support.agents import converse, stock_agent
from tests.support.savers import config, put, values_at

TURNS = 20


def codec(contender: Contender, calls: int, provider: str, reading: bool) -> float:
    messages = converse(stock_agent(InMemorySaver(), provider), TURNS, durability="exit")
    threads = [config(str(number)) for number in range(calls)]

    def write(saver: Any) -> bool:
        return all(put(saver, {"messages": messages}, thread) for thread in threads)

    def read(saver: Any) -> bool:
        return all(len(values_at(saver, thread)["messages"]) == len(messages) for thread in threads)

    with replace(contender, target=":memory:").open() as saver:
        put(saver, {"messages": messages}, config("warm-up"))
        if values_at(saver, config("warm-up"))["messages"] != messages:
            raise AssertionError("the messages came back changed")
        seconds = timed(lambda: write(saver))
        return timed(lambda: read(saver)) if reading else seconds
