"""Seeded sequences of runs, forks, updates and prunes on DeltaChannels, checked against the state of the live run.

It imports nothing of the tests, so that it also runs beside older releases of LangGraph.
"""

import operator
import random
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt


def extend(log, batches):
    return [*log, *(item for batch in batches for item in batch)]


class State(TypedDict):
    often: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]
    never: Annotated[list, DeltaChannel(extend)]
    # A plain channel is stored whole, in the order in which the live run applied the writes.
    live: Annotated[list, operator.add]
    plan: dict


def said(word):
    return {"often": [word], "never": [word], "live": [word]}


def build(saver):
    def speaker(name):
        def node(state):
            if state["plan"]["asks"] == name:
                interrupt("Go on?")
            return said(f"{name}{state['plan']['turn']}")

        return node

    def fan_out(state):
        return [Send("sent", f"s{state['plan']['turn']}.{n}") for n in range(state["plan"]["sends"])]

    builder = StateGraph(State)
    for name in "a", "b", "c", "join":
        builder.add_node(name, speaker(name))
    builder.add_node("sent", said)
    for name in "abc":
        builder.add_edge(START, name)
    builder.add_edge(list("abc"), "join")
    builder.add_conditional_edges("join", fan_out)
    return builder.compile(saver)


def first_difference(saver, seed, moves, steps=8):
    """The first move after which a DeltaChannel reads otherwise than the live run had it, or None."""
    choose, graph, where = random.Random(seed), build(saver), {"configurable": {"thread_id": f"t{seed}"}}
    done = []
    for turn in range(steps):
        move = choose.choice(moves) if turn else "run"
        plan = {"turn": turn, "sends": choose.choice([0, 3, 12]), "asks": "b" if "pause" in move else None}
        durability = "exit" if "exit" in move else "sync"
        start = where
        if "fork" in move:
            start = choose.choice([s for s in graph.get_state_history(where) if not s.next]).config
        if move == "prune":
            saver.prune([f"t{seed}"])
        elif "update" in move:
            graph.update_state(start, said(f"u{turn}"), as_node="sent")
        else:
            graph.invoke(said(f"in{turn}") | {"plan": plan}, start, durability=durability)
            if "pause" in move:
                edit = said(f"r{turn}") if "edit" in move else None
                graph.invoke(
                    Command(resume="yes", update=edit), where, durability="exit" if "late" in move else durability
                )
        done.append(move)
        values = graph.get_state(where).values
        if not values["often"] == values["never"] == values["live"]:
            return done, values
    return None
