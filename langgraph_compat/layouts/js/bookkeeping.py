"""The rows that we add to a JS thread. LangGraph.js passes over writes of tasks that it does not know."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from xxhash import xxh3_64_intdigest

from langgraph_compat.layouts.js import checkpoints
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.records import (
    RESUME,
    TASKS,
    Checkpoint,
    CheckpointRecord,
    Serialized,
    Value,
    Write,
)
from langgraph_compat.wire.triggers import BRANCH_PREFIX, NULL_TASK

# The namespace prefix under which a subgraph's rows wait until the checkpoint that gives their JS names is stored.
UNPLACED = "__unplaced__|"
_RANKED = re.compile(r"order-\d{6}-(.+)", re.DOTALL)
_PLACEHOLDER = ("__no_writes__", Serialized("json", b"null"))


def in_apply_order(writes: Iterable[Write]) -> tuple[Write, ...]:
    return tuple(sorted(writes, key=lambda write: (write.task_path, write.task_id, write.idx)))


def ranked(writes: tuple[Write, ...], channels: Collection[str]) -> tuple[Write, ...]:
    """A finished step's writes, with those to delta `channels` under ids that sort in the right order.

    The JS SQLite saver replays writes by task id and not by task path, which shuffles parallel ones. A
    placeholder keeps each moved row's key, so that a task which runs again still cannot write twice.
    """
    moved = in_apply_order(write for write in writes if write.channel in channels and write.task_id != NULL_TASK)
    by_channel: dict[str, list[str]] = {}
    for write in moved:
        by_channel.setdefault(write.channel, []).append(write.task_id)
    if all(ids == sorted(ids) for ids in by_channel.values()):
        return writes
    ranks = {task_id: rank for rank, task_id in enumerate(dict.fromkeys(write.task_id for write in moved))}
    keys = {(write.task_id, write.idx) for write in moved}
    return in_apply_order(
        [
            *(write for write in writes if (write.task_id, write.idx) not in keys),
            *(Write(*write[:3], *_PLACEHOLDER) for write in moved),
            *(write._replace(task_id=f"order-{ranks[write.task_id]:06d}-{write.task_id}") for write in moved),
        ]
    )


def ranked_channels(writes: Iterable[Write]) -> set[str]:
    return {write.channel for write in writes if _RANKED.fullmatch(write.task_id)}


def unranked(writes: tuple[Write, ...]) -> tuple[Write, ...]:
    restored = {
        (found[1], write.idx): write._replace(task_id=found[1])
        for write in writes
        if (found := _RANKED.fullmatch(write.task_id))
    }
    if not restored:
        return writes
    rest = {(write.task_id, write.idx): write for write in writes if not _RANKED.fullmatch(write.task_id)}
    return in_apply_order((rest | restored).values())


# The two runtimes store a `Command` that is a run's input differently.
#
# Python leaves its writes pending until the step ends. JS forgets pending ones at the next resume, so a
# node that only a `goto` started would never continue.


def is_goto(write: Write) -> bool:
    return write.task_id == NULL_TASK and (write.channel == TASKS or write.channel.startswith(BRANCH_PREFIX))


def is_update(write: Write) -> bool:
    return write.task_id == NULL_TASK and write.channel != RESUME and not is_goto(write)


def with_gotos(checkpoint: Checkpoint, writes: Iterable[Write]) -> Checkpoint:
    """A JS checkpoint with its pending gotos applied. Python may apply them again, to the same effect."""
    values: dict[str, Value] = {}
    sends = []
    for write in filter(is_goto, writes):
        if write.channel == TASKS:
            sends.append(codec.load(write.value))
        else:  # A deferred node's trigger needs `[value, True]`, and other triggers accept any value.
            values[write.channel] = codec.dump("json", [codec.load(write.value), True])
    if sends:
        values[TASKS] = codec.dump("json", sends)
    values = {name: value for name, value in values.items() if checkpoint.channel_values.get(name) != value}
    if not values:
        return checkpoint
    counter = math.floor(max(map(checkpoints.as_number, checkpoint.channel_versions.values()), default=0))
    version = checkpoints.as_number(f"{counter + 1}.0.{xxh3_64_intdigest(checkpoint.id.encode())}")
    fields = {**checkpoint.fields, "channel_versions": checkpoint.channel_versions | dict.fromkeys(values, version)}
    fields.pop("updated_channels", None)
    return Checkpoint(fields, checkpoint.channel_values | values)


def opened(record: CheckpointRecord) -> CheckpointRecord:
    """The record with its checkpoint split into channels, and its writes under their own task ids."""
    checkpoint = sqlite_document.split(record.checkpoint)
    if isinstance(checkpoint, Serialized):
        checkpoints.refuse_to_open(checkpoint)
    return replace(record, checkpoint=checkpoint, writes=unranked(record.writes))
