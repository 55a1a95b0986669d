"""A small graph that takes payments, and a way to hold its runs still while others arrive."""

import asyncio
import operator
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Annotated, TypedDict

from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_compat import SQLSaver
from tests.support import run_sql
from tests.support.graphs import extend
from tests.support.processes import wait_until

PATIENCE = 20
# Database, layout, caller, durability and kind of channel. Each two values of the first four meet in some row.
PAIRWISE = [
    ("postgres", "python", "sync", "async", "list"),
    ("postgres", "compact", "async", "sync", "delta"),
    ("postgres", "js", "async", "exit", "list"),
    ("sqlite", "python", "async", "sync", "list"),
    ("sqlite", "compact", "sync", "exit", "delta"),
    ("sqlite", "js", "sync", "async", "list"),
    ("postgres", "python", "sync", "exit", "delta"),
    ("sqlite", "compact", "async", "async", "delta"),
    ("sqlite", "js", "sync", "sync", "list"),
]


def on(thread_id="t", **options):
    return {"configurable": {"thread_id": thread_id, **options}}


def say(text):
    return {"log": [text]}


def answer(value):
    return Command(resume=value)


class Gate:
    """A node that passes it stands still until the test opens it."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()
        self.open = self._open.set

    def pass_through(self):
        self._reached.set()
        assert self._open.wait(PATIENCE), "the gate was never opened"

    def wait(self):
        assert self._reached.wait(PATIENCE), "no run came to the gate"


def payments(saver, did, channel="list", pay="pay"):
    """`think` and `reply` follow each input. An input "pay…" is asked about first, once for each "+" and once more."""
    log = DeltaChannel(extend, snapshot_frequency=3) if channel == "delta" else operator.add
    graph = StateGraph(TypedDict("State", {"log": Annotated[list, log]}))

    def step(name):
        def node(state):
            did(entry := f"{name} {state['log'][-1].split()[-1]}")
            return say(entry)

        return node

    def ask(state):
        request = state["log"][-1].split()[-1]
        answers = [interrupt(f"{request}? {number}") for number in range(request.count("+") + 1)]
        did(entry := f"{'/'.join(answers)} {request}")
        return say(entry)

    graph.add_node("think", step("think")).add_node(pay, ask).add_node("reply", step("reply"))
    graph.add_edge(START, "think").add_edge(pay, "reply").add_edge("reply", END)
    graph.add_conditional_edges("think", lambda state: pay if " pay" in state["log"][-1] else "reply", [pay, "reply"])
    return graph.compile(checkpointer=saver)


def turn(text):
    return [text, f"think {text}", f"reply {text}"]


class Desk:
    """`start` makes a call in the background, in a thread or on one event loop, and returns its future."""

    def __init__(self, database, mode="sync", durability=None, channel="list", *, saver=None, **options):
        self.database, self.mode, self.durability, self.channel = database, mode, durability, channel
        self._stack, self._gates, self._calls, self.done = ExitStack(), {}, [], []
        self.saver = saver or self._stack.enter_context(SQLSaver(database, **options))
        self.graph = payments(self.saver, self.did, channel)
        self.loop = asyncio.new_event_loop()
        self._stack.callback(self.loop.close)
        self._threads = self._stack.enter_context(ThreadPoolExecutor(16))
        self._threads.submit(self.loop.run_forever)
        self._stack.callback(self.loop.call_soon_threadsafe, self.loop.stop)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for gate in self._gates.values():
            gate.open()
        wait(self._calls, PATIENCE)
        self._stack.close()

    def did(self, entry):
        self.done.append(entry)
        if entry in self._gates:
            self._gates[entry].pass_through()

    def gate(self, entry):
        return self._gates.setdefault(entry, Gate())

    def call(self, owner, method, *args, **options):
        if self.mode == "sync":
            self._calls.append(self._threads.submit(getattr(owner, method), *args, **options))
        else:
            self._calls.append(self.on_loop(getattr(owner, f"a{method}")(*args, **options)))
        return self._calls[-1]

    def on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def start(self, given, config=None, **options):
        return self.call(self.graph, "invoke", given, config or on(**options), durability=self.durability)

    def run(self, given, config=None, **options):
        return self.start(given, config, **options).result(PATIENCE)

    def hold(self, given, at, config=None, **options):
        """Start a run, and return it with the gate at which it stands."""
        gate, run = self.gate(at), self.start(given, config, **options)
        gate.wait()
        return run, gate

    def queued(self, future, count=1):
        """Returns once `count` calls wait for their turn."""
        waiting = "SELECT count(*) FROM compat_runs WHERE state = 'waiting'"
        wait_until(lambda: future.done() or run_sql(self.database, waiting) == [(count,)], PATIENCE)
        assert not future.done(), future.exception() or "it did not wait"
        return future

    def log(self, thread_id="t"):
        return self.graph.get_state(on(thread_id)).values.get("log")

    def asks(self, thread_id="t"):
        return [one.value for one in self.graph.get_state(on(thread_id)).interrupts]

    def rows(self):
        names = ["checkpoints", "compat_pieces", "compat_runs"]
        names += ["checkpoint_writes", "checkpoint_blobs"] if "://" in self.database else ["writes"]
        return sum(run_sql(self.database, f"SELECT count(*) FROM {name}")[0][0] for name in names)
