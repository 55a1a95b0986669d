"""The little of a checkpoint that its tasks' ids depend on, read from either language's rows."""

from dataclasses import dataclass
from typing import Any

from langgraph_compat.wire import codec
from langgraph_compat.wire.js import extras
from langgraph_compat.wire.js.shapes import JOIN_PREFIX, is_deferred_barrier, is_undefined
from langgraph_compat.wire.js.tasks import NULL_TASK
from langgraph_compat.wire.records import INTERRUPT, RESUME, TASKS, Checkpoint, CheckpointRecord, Value, Write
from langgraph_compat.wire.values import Ext

START = "__start__"
BRANCH_PREFIX = "branch:to:"


@dataclass(frozen=True, slots=True)
class Outline:
    checkpoint_id: str
    step: int  # The number of the step that follows.
    parents: dict[str, str]
    nodes: frozenset[str]  # Those that have run.
    channels: frozenset[str]
    ready: frozenset[str]  # The channels whose value can trigger a node.
    fired: frozenset[str]  # Those of them that their node has not seen yet.
    sends: tuple[tuple[int, str], ...]
    python_ids: dict[str, str]  # By node; see `extras.id_note`.
    writers: dict[str, str]  # Task id to task path.
    answers: dict[str, int]  # For each task that was interrupted, how many answers it holds.


def target_of(channel: str) -> str | None:
    """The node that a `StateGraph` triggers through this channel."""
    if channel.startswith((BRANCH_PREFIX, JOIN_PREFIX)):
        return channel.rpartition(":")[2]
    return START if channel == START else None


def parents_of(metadata: dict[str, Any]) -> dict[str, str]:
    parents = metadata.get("parents")
    return parents if isinstance(parents, dict) else {}


def answers_of(writes: tuple[Write, ...]) -> dict[str, int]:
    answers = {write.task_id: 0 for write in writes if write.channel == INTERRUPT}
    for write in writes:
        if write.channel == RESUME and write.task_id in answers:
            given = codec.load(write.value)
            answers[write.task_id] = len(given) if isinstance(given, list) else 1
    return answers


def outline_of(record: CheckpointRecord) -> Outline:
    checkpoint = record.checkpoint
    assert isinstance(checkpoint, Checkpoint)
    values, versions = checkpoint.channel_values, checkpoint.channel_versions
    ready = {channel for channel, value in values.items() if _is_ready(channel, value)}
    fired = {
        channel
        for channel in ready
        if (node := target_of(channel)) and checkpoint.versions_seen.get(node, {}).get(channel) != versions.get(channel)
    }
    # A `Command(goto=...)` starts tasks from these writes alone, with no checkpoint in between.
    commands = [write for write in record.writes if write.task_id == NULL_TASK]
    gotos = {write.channel for write in commands if write.channel.startswith(BRANCH_PREFIX)}
    stored_sends = _send_targets(codec.load(values.get(TASKS)))
    command_sends = _send_targets([codec.load(write.value) for write in commands if write.channel == TASKS])
    step = record.metadata.get("step")
    return Outline(
        checkpoint_id=record.address.checkpoint_id,
        step=step + 1 if isinstance(step, int) else 0,
        parents=parents_of(record.metadata),
        nodes=frozenset(node for node in checkpoint.versions_seen if not node.startswith("__")),
        channels=frozenset({*versions, *values, *gotos}),
        ready=frozenset(ready | gotos),
        fired=frozenset(fired | gotos),
        sends=(*stored_sends, *command_sends),
        python_ids=extras.noted_ids(record.writes),
        writers={write.task_id: write.task_path for write in record.writes if not extras.is_note(write)},
        answers=answers_of(record.writes),
    )


def _is_ready(channel: str, stored: Value) -> bool:
    if not channel.startswith((BRANCH_PREFIX, JOIN_PREFIX)):
        return True
    value = codec.load(stored)
    if is_deferred_barrier(value):
        value, finished = value
        if not finished:
            return False
    if channel.startswith(BRANCH_PREFIX):
        return not is_undefined(value)
    match value:
        case Ext(payload=[_, _, list(seen)]) | list(seen):
            # Compared piece by piece, since a node's own name may contain a plus.
            sources = channel.removeprefix(JOIN_PREFIX).rpartition(":")[0]
            return set("+".join(map(str, seen)).split("+")) == set(sources.split("+"))
    return False


def _send_targets(sends: Any) -> list[tuple[int, str]]:
    match sends:
        case [[], list(values)]:
            sends = values
    targets = []
    for index, send in enumerate(sends if isinstance(sends, list) else ()):
        match send:
            case {"node": str(node)} | Ext(payload=[_, "Send", [str(node), *_]]):
                targets.append((index, node))
    return targets
