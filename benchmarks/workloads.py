"""Real graphs. Each workload prepares its inputs, then returns the function that is timed."""

import asyncio
import operator
import random
import string
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send

from benchmarks.savers import Contender

THREAD: Any = {"configurable": {"thread_id": "benchmark"}, "recursion_limit": 10_000}
_random = random.Random(0)
_WORDS = ["".join(_random.choices(string.ascii_lowercase, k=_random.randint(2, 9))) for _ in range(20_000)]


def texts(count: int, words: int) -> list[str]:
    choose = random.Random(words)
    return [" ".join(choose.choices(_WORDS, k=words)) for _ in range(count)]


def timed(run: Callable[[], bool]) -> float:
    """`run` says whether it ended in the right state."""
    started = time.perf_counter()
    if not run():
        raise AssertionError("the workload ended in the wrong state")
    return time.perf_counter() - started


def _extend(messages: list[Any], batches: list[list[Any]]) -> list[Any]:
    return [*messages, *(message for batch in batches for message in batch)]


class DeltaState(TypedDict):
    messages: Annotated[list[Any], DeltaChannel(_extend)]


def _chat_graph(turns: int, state: type = MessagesState, window: int | None = None, is_async: bool = False) -> Any:
    answers = iter(texts(turns, 150))

    def reply(state: Any) -> Any:
        dropped = state["messages"][: -window + 1] if window else []
        return {"messages": [*(RemoveMessage(message.id) for message in dropped), AIMessage(next(answers))]}

    async def areply(state: Any) -> Any:
        return reply(state)

    return StateGraph(state).add_node("reply", areply if is_async else reply).add_edge(START, "reply")


def _talk(graph: Any, questions: list[str]) -> int:
    for question in questions:
        state = graph.invoke({"messages": [HumanMessage(question)]}, THREAD, durability="sync")
    return len(state["messages"])


def chat(contender: Contender, turns: int, state: type = MessagesState, window: int | None = None) -> float:
    with contender.open() as saver:
        graph, questions = _chat_graph(turns, state, window).compile(saver), texts(turns, 40)
        return timed(lambda: _talk(graph, questions) == (window or 2 * turns))


def chat_with_new_savers(contender: Contender, turns: int = 200) -> float:
    graph, questions = _chat_graph(turns).compile(), texts(turns, 40)

    def run() -> bool:
        for question in questions:
            with contender.open() as graph.checkpointer:
                length = _talk(graph, [question])
        return length == 2 * turns

    return timed(run)


def _loop(contender: Contender, step: Callable[[Any], Any], start: dict[str, Any], steps: int) -> float:
    builder = StateGraph(TypedDict("State", dict.fromkeys(start, Any))).add_node("step", step).add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["count"] < steps else END)
    with contender.open() as saver:
        graph = builder.compile(saver)
        return timed(lambda: graph.invoke(start, THREAD, durability="sync")["count"] == steps)


def counter(contender: Contender) -> float:
    return _loop(contender, lambda state: {"count": state["count"] + 1}, {"count": 0}, 500)


def files(contender: Contender) -> float:
    contents = texts(400, 300)

    def edit(state: Any) -> Any:
        count = state["count"]
        return {"count": count + 1, "files": {**state["files"], f"file{count * 7 % 200}": contents[200 + count]}}

    return _loop(contender, edit, {"count": 0, "files": {f"file{n}": contents[n] for n in range(200)}}, 200)


def fan_out(contender: Contender, runs: int = 10) -> float:
    class State(TypedDict):
        results: Annotated[list[str], operator.add]

    inputs = texts(100, 40)
    builder = StateGraph(State).add_node("work", lambda text: {"results": [text.upper()]})
    builder.add_conditional_edges(START, lambda state: [Send("work", text) for text in inputs])
    with contender.open() as saver:
        invoke = partial(builder.compile(saver).invoke, {"results": []}, durability="sync")
        configs = [{"configurable": {"thread_id": str(run)}} for run in range(runs)]
        return timed(lambda: all(len(invoke(config)["results"]) == 100 for config in configs))


def history(contender: Contender, turns: int = 100) -> float:
    with contender.open() as saver:
        graph = _chat_graph(turns).compile(saver)
        _talk(graph, texts(turns, 40))
        return timed(lambda: sum(1 for _ in graph.get_state_history(THREAD)) == 3 * turns)


def concurrent(contender: Contender, threads: int = 32, turns: int = 10) -> float:
    builder, questions = _chat_graph(threads * turns, is_async=True), texts(turns, 40)

    async def talk(graph: Any, number: int) -> int:
        for question in questions:
            config = {"configurable": {"thread_id": str(number)}}
            state = await graph.ainvoke({"messages": [HumanMessage(question)]}, config, durability="sync")
        return len(state["messages"])

    with asyncio.Runner() as runner:
        opened = contender.aopen()
        graph = builder.compile(runner.run(opened.__aenter__()))

        async def everyone() -> bool:
            return set(await asyncio.gather(*(talk(graph, number) for number in range(threads)))) == {2 * turns}

        try:
            return timed(lambda: runner.run(everyone()))
        finally:
            runner.run(opened.__aexit__(None, None, None))


@dataclass(frozen=True)
class Workload:
    title: str
    run: Callable[[Contender], float]
    # Milliseconds added to each round trip to Postgres.
    distance: int = 0
    is_long: bool = False


WORKLOADS = {
    "chat": Workload("chat, 200 turns", partial(chat, turns=200)),
    "chat-100": Workload("chat, 100 turns", partial(chat, turns=100)),
    "chat-1000": Workload("chat, 1,000 turns", partial(chat, turns=1000), is_long=True),
    "new-savers": Workload("chat, new saver each turn", chat_with_new_savers),
    "counter": Workload("counter loop, 500 steps", counter),
    "files": Workload("200 files, one edited per step", files),
    "trimmed": Workload("chat trimmed to 100 messages", partial(chat, turns=200, window=100)),
    "delta": Workload("chat in a DeltaChannel", partial(chat, turns=200, state=DeltaState)),
    "send": Workload("100-way Send, 10 runs", fan_out),
    "history": Workload("history of 300 checkpoints", history),
    "concurrent": Workload("32 async threads (Postgres 4 ms away)", concurrent, distance=4),
}
