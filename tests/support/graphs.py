"""Small real graphs whose state is stored in each of the ways that upkeep has to respect."""

import operator
import random
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import MessagesState

from fixtures.python.scenarios import chain


def prose(seed, words=150):
    """Text that does not repeat."""
    choose = random.Random(seed)
    return " ".join(f"{choose.getrandbits(24):x}" for _ in range(words))


def extend(log, batches):
    return [*log, *(item for batch in batches for item in batch)]


def log_graph(saver, reducer=operator.add):
    class State(TypedDict):
        log: Annotated[list, reducer]
        turns: int

    def reply(state):
        return {"log": [prose(len(state["log"]))], "turns": state.get("turns", 0) + 1}

    return chain(State, reply=reply).compile(saver)


def delta_graph(saver, snapshot_frequency=5):
    return log_graph(saver, DeltaChannel(extend, snapshot_frequency=snapshot_frequency))


def _answer(state):
    return {"messages": [("ai", prose(len(state["messages"])))]}


def chat_graph(saver):
    return chain(MessagesState, reply=_answer).compile(saver)


def transcript_graph(saver):
    class State(TypedDict):
        messages: Annotated[list, TranscriptChannel]

    return chain(State, reply=_answer).compile(saver)


def talk(graph, turns, thread_id="t", **options):
    """Run some turns, the nth of them as run `run-n`, and return the thread's config."""
    config = {"configurable": {"thread_id": thread_id}}
    for turn in range(turns):
        said = (
            {"log": [f"question {turn}"]} if "log" in graph.channels else {"messages": [("user", f"question {turn}")]}
        )
        graph.invoke(said, config | {"metadata": {"run_id": f"run-{turn}"}}, **options)
    return config


def states(graph, config):
    """What the graph sees at each checkpoint, subgraphs included, by checkpoint id."""

    def seen(state):
        tasks = [(task.name, task.interrupts, task.state and seen(task.state)) for task in state.tasks]
        return state.values, state.next, tasks

    return {
        state.config["configurable"]["checkpoint_id"]: seen(graph.get_state(state.config, subgraphs=True))
        for state in graph.get_state_history(config)
    }


def damage(saver):
    return [finding for finding in saver.verify() if finding.is_damage]


class State(TypedDict):
    value: Any
    other: int
