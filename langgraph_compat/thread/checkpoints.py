"""One checkpoint in the archive's tagged JSON, and the difference between two."""

import json
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from sqlalchemy import select

from langgraph_compat.db import sql
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.thread import brief, tasks
from langgraph_compat.thread.thread import UNREADABLE, NotFoundError, Thread
from langgraph_compat.wire import codec, secrets
from langgraph_compat.wire.records import DELTA_COUNTERS, Checkpoint, CheckpointRecord, Value
from langgraph_compat.wire.tagged_json import to_json

_MOST_LISTED = 5


def _places(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, row.checkpoint_id).where(sql.in_thread(tables.checkpoints))


def _named(thread: Thread, namespace: str | None, part: str) -> tuple[str, str] | None:
    places = [row for row in thread.conn.run(_places, thread=thread.thread_id) if namespace in (None, row[0])]
    found = [row for row in places if row[1] == part] or [row for row in places if part and part in row[1]]
    if len(names := sorted({row[1] for row in found})) > 1:
        listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
        raise InvalidInputError(f"{len(names):,} checkpoints have {part!r} in their id: {listed}. Give more of the id.")
    if len(found) > 1:
        raise InvalidInputError(f"Several namespaces have a checkpoint {names[0]!r}. Choose one with --namespace.")
    return (found[0][0], found[0][1]) if found else None


def find(thread: Thread, namespace: str | None, checkpoint_id: str | None) -> CheckpointRecord:
    """The checkpoint, in any namespace, that has this id or this unique part of one. Without an id, the latest."""
    place = (namespace or "", None) if checkpoint_id is None else _named(thread, namespace, checkpoint_id)
    if place is None or (record := thread.record(*place)) is None:
        wanted = "" if checkpoint_id is None else f" {checkpoint_id!r}"
        inside = f" in namespace {namespace!r}" if namespace else ""
        raise NotFoundError(
            f"Thread {thread.thread_id!r} has no checkpoint{wanted}{inside}. `langgraph-compat history` lists them."
        )
    return record


def interrupt_json(stop: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stop.items() if name != "tagged"} | {"value": stop["tagged"]}


def task_json(task: tasks.Task) -> dict[str, Any]:
    fields = {name: value for name, value in vars(task).items() if name != "writes"}
    return fields | {"interrupts": list(map(interrupt_json, task.interrupts))}


def describe(thread: Thread, record: CheckpointRecord) -> dict[str, Any]:
    checkpoint, progress = record.checkpoint, tasks.progress(thread, record)
    nodes = {task.id: task.node for task in progress.tasks}
    return {
        **record.address._asdict(),
        "parent_id": record.parent_id,
        "time": checkpoint.ts if isinstance(checkpoint, Checkpoint) else None,
        "metadata": to_json(secrets.shown(record.metadata)),
        "status": progress.status,
        "next": list(progress.next),
        "values": channel_values(thread, record) if isinstance(checkpoint, Checkpoint) else None,
        "writes": [
            {"task_id": w.task_id, "node": nodes.get(w.task_id), "channel": w.channel, "value": thread.shown(w.value)}
            for w in record.writes
        ],
        "tasks": list(map(task_json, progress.tasks)),
        **stops_json(progress),
    }


def stops_json(progress: tasks.Progress | None) -> dict[str, Any]:
    progress = progress or tasks.Progress(None)
    return {"interrupts": list(map(interrupt_json, progress.interrupts)), "errors": progress.errors}


def channel_values(thread: Thread, record: CheckpointRecord) -> dict[str, Any]:
    """Each channel's value. A transcript shows as its messages, and a DeltaChannel as `$delta`."""
    stored, namespace = thread.checkpoint(record.checkpoint).channel_values, record.address.namespace
    resolved = thread.resolved(list(stored.values()))
    values = {channel: _shown(thread, namespace, value) for channel, value in zip(stored, resolved, strict=True)}
    counters = record.metadata.get(DELTA_COUNTERS)
    deltas = [name for name in counters if name not in values] if isinstance(counters, dict) else []
    for channel, (seed, writes) in (thread.history(record.address, deltas) if deltas else {}).items():
        parts = [_shown(thread, namespace, value) for value in (*seed, *(write.value for write in writes))]
        if parts:  # only the graph's reducer can fold them into one value
            values[channel] = {"$delta": {"snapshot": parts[0] if seed else None, "writes": parts[len(seed) :]}}
    return dict(sorted(values.items()))


def parent_values(thread: Thread, record: CheckpointRecord) -> dict[str, Any]:
    """The state before the step that made a checkpoint."""
    if record.parent_id is None:
        return {}
    if (parent := thread.record(record.address.namespace, record.parent_id)) is None:
        raise NotFoundError(f"The parent of {record.address} is no longer stored. Name two checkpoints to compare.")
    return channel_values(thread, parent)


def _shown(thread: Thread, namespace: str, value: Value) -> Any:
    try:
        opened = thread.decrypted(value)
    except UNREADABLE:
        return thread.shown(value)
    if (entries := thread.transcript(namespace, opened)) is not None:
        return list(map(thread.shown, entries))
    shown = thread.shown(value)
    return shown.get("$snapshot") if codec.is_delta_snapshot(opened) else shown


def _exact(value: Any) -> str:
    """Text that tells 1, 1.0 and true apart, as `==` would not."""
    return json.dumps(value, sort_keys=True)


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[dict[str, Any]]:
    """For two results of `channel_values`: each channel that was added, removed or changed, with its sides."""
    found = []
    for channel in sorted(before.keys() | after.keys()):
        sides = {side: held[channel] for side, held in (("old", before), ("new", after)) if channel in held}
        if len(sides) == 1 or _exact(sides["old"]) != _exact(sides["new"]):
            change = "changed" if len(sides) == 2 else "added" if "new" in sides else "removed"
            found.append({"channel": channel, "change": change, **sides})
    return found


class Run(NamedTuple):
    """A number of unchanged items, or else the items that went and came, each with its prefix."""

    unchanged: int
    removed: list[tuple[str, Any]]
    added: list[tuple[str, Any]]


def runs(change: dict[str, Any]) -> Iterator[Run]:
    old, new = (
        (brief.parts_of(change[side]) or [("", change[side])]) if side in change else [] for side in ("old", "new")
    )
    # An item is the same whether a DeltaChannel holds it in a snapshot or in a write.
    old_keys, new_keys = (
        [prefix.removeprefix("snapshot ").removeprefix("write ") + _exact(item) for prefix, item in side]
        for side in (old, new)
    )
    for action, old_start, old_end, new_start, new_end in SequenceMatcher(None, old_keys, new_keys).get_opcodes():
        if action == "equal":
            yield Run(old_end - old_start, [], [])
        else:
            yield Run(0, old[old_start:old_end], new[new_start:new_end])
