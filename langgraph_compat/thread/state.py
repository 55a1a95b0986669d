"""The state's values at a checkpoint, and the differences between two states."""

import json
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from langgraph_compat.thread import brief, messages
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.thread import UNREADABLE, NotFoundError, Thread
from langgraph_compat.wire import codec
from langgraph_compat.wire.records import DELTA_COUNTERS, TASKS, CheckpointRecord, Value
from langgraph_compat.wire.triggers import START, TRIGGER_PREFIXES


class State(NamedTuple):
    """The channels that hold the application's data, without those that only schedule nodes."""

    # Raw values by channel, in the order of their names.
    values: dict[str, Any]
    # Channels with a version and no value. They were cleared, or only the application's reducer can rebuild them.
    unstored: list[str]
    # Delta channels whose writes were folded by LangGraph's usual reducer, which the graph's own may differ from.
    folded: list[str]


def state_at(thread: Thread, record: CheckpointRecord) -> State:
    checkpoint, namespace = thread.checkpoint(record.checkpoint), record.address.namespace
    stored, state = thread.resolved(checkpoint.channel_values), State({}, [], [])
    for channel in sorted({*stored, *checkpoint.channel_versions}):
        if channel.startswith(TRIGGER_PREFIXES) or channel in (START, TASKS):
            continue
        if channel in stored:
            value = _raw(thread, namespace, channel, stored[channel])
            # Before LangGraph 0.4, a node that has just run holds its own name in a channel of that name.
            if checkpoint.v >= 4 or channel not in checkpoint.versions_seen or value != channel:
                state.values[channel] = value
        elif channel == MESSAGES:
            history = thread.history(record.address, [channel])[channel]
            state.values[channel] = [entry.raw for entry in messages.replayed(thread, namespace, channel, history)]
            state.folded.extend([channel] if history.writes else [])
        elif channel not in checkpoint.versions_seen:
            state.unstored.append(channel)
    return state


def _raw(thread: Thread, namespace: str, channel: str, value: Value) -> Any:
    entries = thread.transcript(namespace, value := thread.decrypted(value))
    return thread.raw(channel, value) if entries is None else [thread.raw(channel, entry) for entry in entries]


def shown_values(thread: Thread, record: CheckpointRecord) -> dict[str, Any]:
    """Each channel's value in tagged JSON. A transcript shows as its messages, and a DeltaChannel as `$delta`."""
    stored, namespace = thread.checkpoint(record.checkpoint).channel_values, record.address.namespace
    values = {channel: _shown(thread, namespace, value) for channel, value in thread.resolved(stored).items()}
    counters = record.metadata.get(DELTA_COUNTERS)
    deltas = [name for name in counters if name not in values] if isinstance(counters, dict) else []
    for channel, (seed, writes) in (thread.history(record.address, deltas) if deltas else {}).items():
        parts = [_shown(thread, namespace, value) for value in (*seed, *(write.value for write in writes))]
        if parts:  # they stay apart, since only the graph's reducer can fold them into one value
            values[channel] = {"$delta": {"snapshot": parts[0] if seed else None, "writes": parts[len(seed) :]}}
    return dict(sorted(values.items()))


def parent_values(thread: Thread, record: CheckpointRecord) -> dict[str, Any]:
    """The state before the step that made a checkpoint."""
    if record.parent_id is None:
        return {}
    if (parent := thread.record(record.address.namespace, record.parent_id)) is None:
        raise NotFoundError(f"The parent of {record.address} is no longer stored. Name two checkpoints to compare.")
    return shown_values(thread, parent)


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
    """Each channel that differs between two results of `shown_values`, with its `old` and `new` value."""
    found = []
    for channel in sorted(before.keys() | after.keys()):
        sides = {side: held[channel] for side, held in (("old", before), ("new", after)) if channel in held}
        if len(sides) == 1 or _exact(sides["old"]) != _exact(sides["new"]):
            change = "changed" if len(sides) == 2 else "added" if "new" in sides else "removed"
            found.append({"channel": channel, "change": change, **sides})
    return found


class Hunk(NamedTuple):
    """Part of a diff: a count of unchanged items, or else the removed and added items, each with its prefix."""

    unchanged: int
    removed: list[tuple[str, Any]]
    added: list[tuple[str, Any]]


def hunks(change: dict[str, Any]) -> Iterator[Hunk]:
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
            yield Hunk(old_end - old_start, [], [])
        else:
            yield Hunk(0, old[old_start:old_end], new[new_start:new_end])
