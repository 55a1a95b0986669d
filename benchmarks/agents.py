"""Stock agents over a scripted model, at the default durability."""

from collections.abc import Callable
from typing import Any

from benchmarks.savers import Contender
from benchmarks.workloads import timed, timed_users
from tests.support.agents import MESSAGES_PER_TURN, aconverse, converse, stock_agent


def long_thread(
    contender: Contender, turns: int, build: Callable[..., Any] = stock_agent, provider: str = "anthropic"
) -> float:
    with contender.open() as saver:
        agent = build(saver, provider)
        return timed(lambda: len(converse(agent, turns)) == MESSAGES_PER_TURN * turns)


def short_threads(contender: Contender, threads: int, turns: int = 3) -> float:
    with contender.open() as saver:
        agent = stock_agent(saver)
        lengths = (len(converse(agent, turns, str(thread))) for thread in range(threads))
        return timed(lambda: set(lengths) == {MESSAGES_PER_TURN * turns})


def async_users(contender: Contender, turns: int, users: int = 16) -> float:
    async def user(agent: Any, thread_id: str) -> bool:
        return len(await aconverse(agent, turns, thread_id)) == MESSAGES_PER_TURN * turns

    return timed_users(contender, stock_agent, user, users)


def new_savers(contender: Contender, turns: int) -> float:
    agent = stock_agent(None)

    def run() -> bool:
        for turn in range(turns):
            with contender.open() as agent.checkpointer:
                messages = converse(agent, 1, start=turn)
        return len(messages) == MESSAGES_PER_TURN * turns

    return timed(run)
