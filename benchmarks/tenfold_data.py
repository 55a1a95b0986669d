"""The threads that `benchmarks.tenfold` reads. Real agents write them once, and a copy makes each other form."""

import pickle
from itertools import count
from pathlib import Path
from typing import Any

from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain.agents.middleware import SummarizationMiddleware, before_model
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver, PersistentDict

from langgraph_compat import SQLSaver
from tests.support.agents import converse, deep_agent, stock_agent, text

# A thread of one turn in each source, which a copy takes first so that its start is not timed.
WARM_UP = "warm-up"


@before_model
def trim(state: Any, runtime: Any) -> Any:
    """Drops the oldest turn at the start of each turn, once there are three."""
    return (
        {"messages": [RemoveMessage(message.id) for message in state["messages"][:4]]}
        if len(state["messages"]) > 12
        else None
    )


def _summarizing() -> dict[str, Any]:
    """A summary about every three turns."""
    model = FakeListChatModel(responses=[text(number, 150) for number in range(7)])
    return {"model": model, "trigger": ("messages", 16), "keep": ("messages", 4)}


AGENTS = {
    "`create_agent`, summarized": lambda saver: stock_agent(
        saver, middleware=[SummarizationMiddleware(**_summarizing())]
    ),
    "`create_agent`, trimmed": lambda saver: stock_agent(saver, middleware=[trim]),
    "deepagents, summarized": lambda saver: deep_agent(
        saver, middleware=[DeepSummarization(backend=StateBackend(), **_summarizing())]
    ),
    "deepagents, trimmed": lambda saver: deep_agent(saver, middleware=[trim]),
}


def write_conversation(path: str, agent: str, turns: int) -> None:
    with SQLSaver(path, layout="compact") as saver:
        converse(AGENTS[agent](saver), turns)


def write_dev_folder(folder: str, threads: int, turns: int) -> None:
    """The files of `langgraph dev`, by the saver and the dicts that it keeps them with."""
    numbers, names = count(1), [WARM_UP, *map(str, range(threads))]

    def on_disk(*default: Any) -> PersistentDict:
        return PersistentDict(*default, filename=f"{folder}/.langgraph_checkpoint.{next(numbers)}.pckl")

    with InMemorySaver(factory=on_disk) as saver:
        agent = stock_agent(saver)
        listed = [
            {"thread_id": name, "values": {"messages": converse(agent, 1 if name == WARM_UP else turns, name)}}
            for name in names
        ]
    Path(folder, ".langgraph_ops.pckl").write_bytes(pickle.dumps({"threads": listed}, 2))
