"""A thread as Rust's checkpoint tuples, newest first, or as the file that it was imported from."""

import json
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from langgraph_compat.exchange.formats import patches
from langgraph_compat.exchange.formats.documents import ignore
from langgraph_compat.exchange.formats.fields import utc_text
from langgraph_compat.exchange.formats.plain import plain
from langgraph_compat.exchange.formats.rust import shapes
from langgraph_compat.exchange.formats.rust.shapes import KEPT, WHOLE_STATE
from langgraph_compat.exchange.formats.stored import Snapshot, StoredThread
from langgraph_compat.wire.records import DELTA_COUNTERS, CheckpointRecord, Metadata, Version
from langgraph_compat.wire.session_marks import IMPORT_MARK

_DEFAULT_RECURSION_LIMIT = 25
_NOT_EXTRA = ("source", "step", "parents", "writes", DELTA_COUNTERS, IMPORT_MARK)


def from_thread(thread: StoredThread) -> Any:
    entries: dict[str, dict[str, Any]] = {}
    files, derived = [], []
    for address in thread.roots:
        record, mark = thread.record(address), thread.import_mark(address, shapes.NAME)
        if mark is not None and (entry := _original(thread, record, mark)) is not None:
            files.append(mark["file"])
        else:
            parent = entries.get(record.parent_id or "")
            entry = _derived(thread, record, shapes.checkpoint_of(parent)["id"] if parent else None)
            derived.append(entry["checkpoint"])
        entries[address.checkpoint_id] = entry
    thread.note_what_stays_behind(history=True)
    if not derived and len(files) == files[0]["entries"]:
        return _as_imported(list(entries.values()), files)
    thread.note("only data crosses: Rust names its channels differently, so a paused run does not resume there")
    _renumber(derived)
    return [
        entry if shapes.is_tuple(entry) else _in_tuple(entry, step, entry["ts"], {}, thread.thread_id)
        for step, entry in reversed(list(enumerate(entries.values())))
    ]


def _original(thread: StoredThread, record: CheckpointRecord, mark: Metadata) -> dict[str, Any] | None:
    stored = thread.opened(record.checkpoint).channel_values
    values = {
        name: shapes.as_json(thread.value(channel, stored.get(channel)), ignore)
        for name, channel in json.loads(mark["channels"]).items()
    }
    return patches.applied(mark["patch"], shapes.patched_part(values, mark["file"]["tuple"]))


def _as_imported(entries: list[dict[str, Any]], files: list[Metadata]) -> Any:
    by_place = {file["place"]: entry for file, entry in zip(files, entries, strict=True)}
    ordered = [by_place[place] for place in sorted(by_place)]
    if files[0]["list"]:
        return ordered
    for entry, parent in pairwise(ordered):
        entry["parent"] = parent
    return ordered[0]


def _state(thread: StoredThread, snapshot: Snapshot) -> dict[str, Any]:
    def as_json(key: str) -> Any:
        return shapes.as_json(snapshot.state[key], lambda text: thread.note(f"in {key!r}, {text}"))

    for name in snapshot.unstored:
        if not name.startswith(KEPT):
            thread.note(f"{name!r} is left out where no value is stored: it is cleared, or is a DeltaChannel")
    return {key: as_json(key) for key in snapshot.state if not key.startswith(KEPT)}


def _derived(thread: StoredThread, record: CheckpointRecord, parent_id: str | None) -> dict[str, Any]:
    stored, snapshot = thread.opened(record.checkpoint), thread.snapshot(record)
    state = _state(thread, snapshot)
    versions = {name: version for name, version in stored.channel_versions.items() if not name.startswith(KEPT)}
    checkpoint = {
        "v": 1,
        "id": record.address.checkpoint_id,
        "ts": utc_text(snapshot.time, "+00:00"),
        # Rust fails to restore a null channel.
        "channel_values": {key: value for key, value in state.items() if value is not None} | {WHOLE_STATE: state},
        "channel_versions": versions | {WHOLE_STATE: max(versions.values(), key=_rank, default=1)},
        "versions_seen": {
            node: {name: version for name, version in seen.items() if not name.startswith(KEPT)}
            for node, seen in stored.versions_seen.items()
        },
        "thread_id": thread.thread_id,
        "parent_id": parent_id,
    }
    # Rust's step is unsigned, and LangGraph's starts at -1.
    step = max(0, snapshot.step + 1)
    return _in_tuple(checkpoint, step, utc_text(snapshot.time), plain(record.metadata, ignore), thread.thread_id)


def _in_tuple(checkpoint: dict[str, Any], step: int, time: str, metadata: Metadata, thread_id: str) -> dict[str, Any]:
    extra = {key: value for key, value in metadata.items() if key not in _NOT_EXTRA}
    where = {"thread_id": checkpoint.get("thread_id") or thread_id, "checkpoint_id": checkpoint["id"]}
    return {
        "checkpoint": checkpoint,
        "metadata": {
            "created_at": time,
            "step": step,
            "source": str(metadata.get("source", "unknown")),
            "extra": extra,
        },
        "config": where | {"recursion_limit": _DEFAULT_RECURSION_LIMIT, "metadata": {}, "tags": []},
        "parent": None,
    }


def _rank(version: Version) -> tuple[bool, Any]:
    return isinstance(version, str), version


def _renumber(checkpoints: Iterable[dict[str, Any]]) -> None:
    """Each version becomes its rank in the thread, so that any two compare as they did."""
    maps = [versions for c in checkpoints for versions in (c["channel_versions"], *c["versions_seen"].values())]
    ordered = sorted({version for versions in maps for version in versions.values()}, key=_rank)
    ranks = {version: rank for rank, version in enumerate(ordered, 1)}
    for versions in maps:
        versions.update({name: ranks[version] for name, version in versions.items()})
