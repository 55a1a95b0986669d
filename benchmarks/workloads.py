"""Bare graphs at `durability="sync"`. Each workload takes a saver and a size, and returns the seconds that it took."""

import asyncio
import gc
import operator
import random
import string
import time
from collections.abc import Awaitable, Callable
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
    gc.collect()  # or the first saver to allocate a little more would pay for the garbage of the imports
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
        return timed(lambda: _talk(graph, questions) == min(window or 2 * turns, 2 * turns))


def chat_with_new_savers(contender: Contender, turns: int) -> float:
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


def counter(contender: Contender, steps: int) -> float:
    return _loop(contender, lambda state: {"count": state["count"] + 1}, {"count": 0}, steps)


def files(contender: Contender, steps: int) -> float:
    contents = texts(200 + steps, 300)

    def edit(state: Any) -> Any:
        count = state["count"]
        return {"count": count + 1, "files": {**state["files"], f"file{count * 7 % 200}": contents[200 + count]}}

    return _loop(contender, edit, {"count": 0, "files": {f"file{n}": contents[n] for n in range(200)}}, steps)


def fan_out(contender: Contender, runs: int) -> float:
    class State(TypedDict):
        results: Annotated[list[str], operator.add]

    inputs = texts(100, 40)
    builder = StateGraph(State).add_node("work", lambda text: {"results": [text.upper()]})
    builder.add_conditional_edges(START, lambda state: [Send("work", text) for text in inputs])
    with contender.open() as saver:
        invoke = partial(builder.compile(saver).invoke, {"results": []}, durability="sync")
        configs = [{"configurable": {"thread_id": str(run)}} for run in range(runs)]
        return timed(lambda: all(len(invoke(config)["results"]) == 100 for config in configs))


def history(contender: Contender, turns: int) -> float:
    with contender.open() as saver:
        graph = _chat_graph(turns).compile(saver)
        _talk(graph, texts(turns, 40))
        return timed(lambda: sum(1 for _ in graph.get_state_history(THREAD)) == 3 * turns)


def timed_users(
    contender: Contender, build: Callable[[Any], Any], user: Callable[[Any, str], Awaitable[bool]], users: int
) -> float:
    """Runs `user(graph, thread_id)` for all users at once. Each says whether it ended in the right state."""

    async def everyone(graph: Any) -> bool:
        return all(await asyncio.gather(*(user(graph, str(number)) for number in range(users))))

    with asyncio.Runner() as runner, contender.open_on(runner) as saver:
        graph = build(saver)
        return timed(lambda: runner.run(everyone(graph)))


def concurrent(contender: Contender, threads: int, turns: int = 10) -> float:
    builder, questions = _chat_graph(threads * turns, is_async=True), texts(turns, 40)

    async def talk(graph: Any, thread_id: str) -> bool:
        for question in questions:
            config = {"configurable": {"thread_id": thread_id}}
            state = await graph.ainvoke({"messages": [HumanMessage(question)]}, config, durability="sync")
        return len(state["messages"]) == 2 * turns

    return timed_users(contender, builder.compile, talk, threads)
