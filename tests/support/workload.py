"""A graph whose right state follows from its length, and a journal of the saver calls that returned."""

import json
import operator
import os
from functools import cache
from hashlib import sha256, shake_128
from typing import Annotated, TypedDict

from langchain_core.messages import HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import START, StateGraph

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver

EVERY_LAYOUT = ("python", "compact", "js")
ENTRIES_PER_TURN = 2


def extend(log, batches):
    return [*log, *(item for batch in batches for item in batch)]


class Plain(TypedDict):
    turn: int
    # Written once, so later checkpoints share its blob or its pieces.
    notes: str
    log: Annotated[list, operator.add]


class WithDelta(Plain):
    delta: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]


class WithTranscript(WithDelta):
    messages: Annotated[list, TranscriptChannel(list)]


@cache
def entry(number):
    return shake_128(b"%d" % number).hexdigest(400)


NOTES = shake_128(b"notes").hexdigest(4000)


def build(saver, state=WithDelta, during_step=lambda: None):
    """Each turn adds the next two entries to every list in `state`."""

    def step(values):
        during_step()
        number = len(values["log"])
        text = entry(number)
        update = {"log": [text], "delta": [text], "messages": [HumanMessage(text, id=str(number))]}
        update |= {} if number else {"notes": NOTES}
        return {name: value for name, value in update.items() if name in state.__annotations__}

    builder = StateGraph(state)
    for previous, name in (START, "first"), ("first", "second"):
        builder.add_node(name, step)
        builder.add_edge(previous, name)
    return builder.compile(saver)


def length_of(values):
    """How many entries a state holds, after checking that it is whole."""
    expected = [entry(number) for number in range(len(values.get("log", ())))]
    found = {name: values[name] for name in ("log", "delta") if name in values}
    if "messages" in values:
        found["messages"] = [message.content for message in values["messages"]]
    wrong = {name: len(items) for name, items in found.items() if items != expected}
    assert not wrong, f"lists of these lengths differ from the first {len(expected)} entries: {wrong}"
    assert values.get("notes") == (NOTES if expected else None)
    return len(expected)


def take_turn(graph, thread_id, **options):
    return length_of(graph.invoke({"turn": 1}, thread(thread_id), **options))


async def atake_turn(graph, thread_id):
    return length_of(await graph.ainvoke({"turn": 1}, thread(thread_id)))


def stored_length(graph, thread_id):
    return length_of(graph.get_state(thread(thread_id)).values)


def assert_no_damage(saver):
    damage = [finding for finding in saver.verify() if finding.is_damage]
    assert not damage, damage


def assert_whole(graph):
    """`verify` finds no damage, and every stored checkpoint has a right state. Returns how many there are."""
    assert_no_damage(graph.checkpointer)
    thread_ids = [info.thread_id for info in graph.checkpointer.list_threads(limit=10_000)]
    return len([length_of(state.values) for name in thread_ids for state in graph.get_state_history(thread(name))])


def _digest(named_values):
    compared = sorted((name, value) for name, value in named_values if name in Plain.__annotations__)
    return sha256(json.dumps(compared).encode()).hexdigest()


class JournalingSaver(SQLSaver):
    """Notes each write after it has returned, in a file that outlives a killed process."""

    def __init__(self, target, journal, **options):
        super().__init__(target, **options)
        self.journal = journal

    def _note(self, config, task_id, named_values):
        place = config["configurable"]
        line = json.dumps([place["thread_id"], place["checkpoint_id"], task_id, _digest(named_values)])
        descriptor = os.open(self.journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"\n{line}".encode())
        os.close(descriptor)

    def put(self, config, checkpoint, metadata, new_versions):
        stored = super().put(config, checkpoint, metadata, new_versions)
        self._note(stored, None, checkpoint["channel_values"].items())
        return stored

    def put_writes(self, config, writes, task_id, task_path=""):
        super().put_writes(config, writes, task_id, task_path)
        self._note(config, task_id, writes)

    def assert_nothing_lost(self):
        """Every noted write is stored as it was given. Returns how many there are."""
        stored = {}
        for found in self.list(None):
            place = found.config["configurable"]["thread_id"], found.checkpoint["id"]
            stored[*place, None] = _digest(found.checkpoint["channel_values"].items())
            for task_id in {write[0] for write in found.pending_writes}:
                stored[*place, task_id] = _digest(write[1:] for write in found.pending_writes if write[0] == task_id)
        # A kill can cut a line short.
        noted = [json.loads(line) for line in self.journal.read_text().splitlines() if line.endswith('"]')]
        early = {finding.checkpoint_id for finding in self.verify() if finding.kind == "orphan"}
        for thread_id, checkpoint_id, task_id, digest in noted:
            # Writes whose checkpoint never arrived cannot be read, but `verify` has seen their rows.
            if task_id is None or checkpoint_id not in early:
                assert stored.get((thread_id, checkpoint_id, task_id)) == digest, (thread_id, checkpoint_id, task_id)
        return len(noted)
