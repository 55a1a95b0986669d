"""The state's values at a checkpoint, and the differences between two states."""

import json
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher, unified_diff
from typing import Any, NamedTuple

from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.thread import brief, messages
from langgraph_compat.thread.deltas import FILES, is_deep_agent, merge, whole_value
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.thread import UNREADABLE, NotFoundError, SealedError, Thread
from langgraph_compat.wire.records import DELTA_COUNTERS, TASKS, CheckpointRecord, Value
from langgraph_compat.wire.tagged_json import to_json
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
    """Each channel's value in tagged JSON. A DeltaChannel that only the application's reducer can fold is `$delta`."""
    checkpoint, namespace = thread.checkpoint(record.checkpoint), record.address.namespace
    stored = checkpoint.channel_values
    values = {channel: _shown(thread, namespace, channel, value) for channel, value in thread.resolved(stored).items()}
    counters = record.metadata.get(DELTA_COUNTERS)
    deltas = [name for name in counters if name not in values] if isinstance(counters, dict) else []
    histories = thread.history(record.address, deltas) if deltas else {}
    is_deep = bool(histories) and is_deep_agent(thread.index, record.address, checkpoint.channel_versions)
    for channel, history in histories.items():
        if is_deep and (history.seed or history.writes) and channel in (MESSAGES, FILES):
            with suppress(SealedError):
                values[channel] = _folded(thread, namespace, channel, history)
                continue
        seed, writes = [_shown(thread, namespace, channel, value) for value in history.seed], history.writes
        if writes:
            shown = [_shown(thread, namespace, channel, write.value) for write in writes]
            values[channel] = {"$delta": {"snapshot": seed[0] if seed else None, "writes": shown}}
        elif seed:
            values[channel] = seed[0]
    return dict(sorted(values.items()))


def _folded(thread: Thread, namespace: str, channel: str, history: ChannelHistory) -> Any:
    """A deep agent's messages or files, by the rules of its reducers."""
    if channel == MESSAGES:
        return [to_json(entry.as_object) for entry in messages.replayed(thread, namespace, channel, history)]
    files: dict[object, Any] = {}
    for value in (*history.seed, *(write.value for write in history.writes)):
        if whole := whole_value(raw := thread.raw(channel, value)):
            files, raw = {}, whole[0]
        merge(files, raw.items() if isinstance(raw, dict) else (), are_files=True)
    return to_json(files)


def parent_values(thread: Thread, record: CheckpointRecord) -> dict[str, Any]:
    """The state before the step that made a checkpoint."""
    if record.parent_id is None:
        return {}
    if (parent := thread.record(record.address.namespace, record.parent_id)) is None:
        raise NotFoundError(f"The parent of {record.address} is no longer stored. Name two checkpoints to compare.")
    return shown_values(thread, parent)


def _shown(thread: Thread, namespace: str, channel: str, value: Value) -> Any:
    try:
        opened = thread.decrypted(value)
    except UNREADABLE:
        return thread.shown(value)
    if (entries := thread.transcript(namespace, opened)) is not None:
        return list(map(thread.shown, entries))
    match shown := thread.shown(value):
        case {"$snapshot": _} | {"lc": 2, "type": "delta_snapshot"}:
            return to_json(thread.raw(channel, opened))  # in Python's form, as the values that are folded from it are
    return shown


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
            if channel == FILES and (files := list(_file_changes(sides.get("old", {}), sides.get("new", {})))):
                found[-1]["files"] = files
    return found


def _lines(file: Any) -> list[str] | None:
    """A text file's lines. Earlier releases of deepagents store them as a list."""
    match file:
        case {"encoding": "base64"}:
            return None
        case {"content": str(text)} | str(text):
            return text.split("\n")
        case {"content": [*lines]} if all(isinstance(line, str) for line in lines):
            return lines
    return None


def _file_changes(old: Any, new: Any) -> Iterator[dict[str, Any]]:
    """Each text file whose lines differ, with a unified diff."""
    for path in sorted(old.keys() | new.keys()) if isinstance(old, dict) and isinstance(new, dict) else ():
        before, after = (_lines(side[path]) if path in side else [] for side in (old, new))
        if before is not None and after is not None and before != after:
            change = "added" if path not in old else "removed" if path not in new else "changed"
            yield {"path": path, "change": change, "lines": list(unified_diff(before, after, lineterm=""))[2:]}


class Hunk(NamedTuple):
    """Part of a diff: a count of unchanged items, or else the removed and added items, each with its prefix."""

    unchanged: int
    removed: list[tuple[str, Any]]
    added: list[tuple[str, Any]]


def hunks(change: dict[str, Any]) -> Iterator[Hunk]:
    """The difference in a channel, without the files that `change["files"]` has line by line."""
    files = {f"{brief.as_json(file['path'])}: " for file in change.get("files", ())}

    def parts(value: Any) -> list[tuple[str, Any]]:
        alone = [] if value in ([], {}) and change["change"] == "changed" else [("", value)]
        return [part for part in brief.parts_of(value) or alone if part[0] not in files]

    old, new = (parts(change[side]) if side in change else [] for side in ("old", "new"))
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
