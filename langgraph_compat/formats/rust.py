"""rust-langgraph's JSON. An entry is a checkpoint, or a tuple that holds one.

Rust's ids are random, so an import gives new ones in the order of their times. Rust keeps the whole state in each of
its channels, so the first that changed is spread into state keys, and all are kept as `rust:<name>`.

An export lists tuples newest first, with the state in `__state__`, and LangGraph's step in `extra.langgraph_step`.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, Literal

from langgraph_compat.formats import base, fields, validation
from langgraph_compat.formats.base import Format
from langgraph_compat.formats.fields import Fields, Int32, Time, UInt64, chosen_by, fits, record
from langgraph_compat.formats.state import (
    Builder,
    Snapshot,
    channel_for,
    clamped,
    import_mark,
    note_dropped_rows,
    snapshot_of,
)
from langgraph_compat.formats.validation import Note, nanoseconds, storable, utc_text
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.thread import Thread
from langgraph_compat.wire import messages
from langgraph_compat.wire.plain import plain
from langgraph_compat.wire.postgres_document import survives_jsonb
from langgraph_compat.wire.records import DELTA_COUNTERS, THREAD, CheckpointRecord, Metadata, Version
from langgraph_compat.wire.session_format import IMPORT_MARK, is_plain_key
from langgraph_compat.wire.values import ignore

NAME = "rust"
# Rust's own channels each hold a whole state, and `__start__` would start a Python graph, so they are renamed.
KEPT = "rust:"
# The first channel that Rust's `get_state` looks in.
WHOLE_STATE = "__state__"

_CHECKPOINT = {
    "v": Int32,
    "id": str,
    "ts": Time,
    "channel_values": dict,
    "channel_versions": dict[str, Int32],
    "versions_seen": dict[str, dict[str, Int32]],
    "thread_id": str | None,
    "parent_id": str | None,
}
_Checkpoint: Any = record(_CHECKPOINT)
_TUPLE: Fields = {
    "checkpoint": _Checkpoint,
    "metadata": record({"created_at": Time, "step": UInt64, "source": str, "extra": dict}),
    "config": record({"thread_id": str | None}),
    "parent": chosen_by(lambda _: _Tuple) | None,
}
_Tuple: Any = record(_TUPLE)
_Entry: Any = chosen_by(lambda entry: _Tuple if type(entry) is dict and is_tuple(entry) else _Checkpoint)
_Call: Any = record({"id": str, "name": str, "arguments": Any})
_MESSAGE = {
    "role": Literal["user", "assistant", "system", "tool"],
    "content": str,
    "name": str | None,
    "tool_calls": list[_Call] | None,
    "tool_call_id": str | None,
    "metadata": dict | None,
}
_Message: Any = record(_MESSAGE)


def is_tuple(entry: dict[str, Any]) -> bool:
    return len(_TUPLE.keys() & entry) > len(_CHECKPOINT.keys() & entry)


def checkpoint_of(entry: dict[str, Any]) -> dict[str, Any]:
    return dict(entry["checkpoint"] if is_tuple(entry) else entry)


def likeness(document: Any) -> int:
    entry = document[0] if type(document) is list and document else document
    if type(entry) is not dict:
        return 0
    inner = entry.get("checkpoint") if is_tuple(entry) else entry
    return len(_TUPLE.keys() & entry) + (len(_CHECKPOINT.keys() & inner) if type(inner) is dict else 0)


def check(document: Any) -> None:
    fields.check(document, list[_Entry] if type(document) is list else _Entry)
    if document == []:
        raise validation.FieldError("the list has no checkpoint")
    if len(named := thread_ids(document)) > 1:
        raise validation.FieldError(
            f"`thread_id` is both {named[0]!r} and {named[1]!r}, and a file must hold one thread"
        )


def entries_of(document: Any) -> list[dict[str, Any]]:
    """The entries of a list, or a tuple and its nested parents, each without the next."""
    if type(document) is list:
        return document
    entries = []
    while is_tuple(document) and (parent := document.get("parent")) is not None:
        entries.append(document | {"parent": None})
        document = parent
    return [*entries, document]


def thread_ids(document: Any) -> list[str]:
    named = (
        checkpoint_of(entry).get("thread_id") or (is_tuple(entry) and entry["config"].get("thread_id"))
        for entry in entries_of(document)
    )
    return list(dict.fromkeys(name for name in named if name))


def as_langchain(value: Any, thread_id: str, note: Note) -> Any:
    """A list of Rust's own `Message`s as LangChain messages. Any other value stays as it is."""
    if not fits(value, list[_Message]) or any(item.keys() - _MESSAGE for item in value):
        return value
    chat = messages.read_all(value, note)
    for message in chat:
        calls_fit = all(message.role == "assistant" and type(call.args) is dict for call in message.calls)
        if not calls_fit or (message.role == "tool") != (message.call_id is not None):
            note("the messages stay plain JSON, since LangChain would reject a tool call or a tool result among them")
            return value
    return [message.to_raw(thread_id, place) for place, message in enumerate(chat)]


def as_json(value: Any, note: Note) -> Any:
    """A channel's value, with each LangChain message as Rust's `Message`."""

    def convert(stored: Any) -> Any:
        if len(found := messages.read(stored, ignore)) != 1:
            return plain(stored, note)
        [message] = found
        note("messages keep their role, text, name, tool calls and response metadata, and lose the rest")
        calls = [{"id": id_, "name": name, "arguments": args} for id_, name, args in message.calls]
        written = message.role, message.text, message.name, calls or None, message.call_id, message.metadata
        return dict(zip(_MESSAGE, written, strict=True))

    return plain(value, note, convert)


def patched_part(values: dict[str, Any], in_tuple: bool) -> dict[str, Any]:
    """What the state gives of an imported entry. The entry's patch adds the rest."""
    return {"checkpoint": {"channel_values": values}} if in_tuple else {"channel_values": values}


def _age(entry: dict[str, Any]) -> tuple[int, int, int]:
    metadata = entry["metadata"] if is_tuple(entry) else {}
    made = nanoseconds(checkpoint_of(entry)["ts"]) or 0
    return made, nanoseconds(metadata.get("created_at")) or 0, metadata.get("step", 0)


def _lineage(entries: list[dict[str, Any]], is_list: bool) -> dict[int, int | None]:
    """The entries' places, oldest first, each with its parent's."""
    places = list(reversed(range(len(entries))))  # Rust's saver lists the newest first
    if not is_list:
        return dict(zip(places, [None, *places], strict=False))
    ages, checkpoints = list(map(_age, entries)), list(map(checkpoint_of, entries))
    by_time = sorted(reversed(places) if ages[0] < ages[-1] else places, key=ages.__getitem__)
    # `update_state` saves under the same id again, so only an id that appears once can name a parent.
    counts = Counter(checkpoint["id"] for checkpoint in checkpoints)
    by_id = {checkpoint["id"]: n for n, checkpoint in enumerate(checkpoints) if counts[checkpoint["id"]] == 1}
    lineage: dict[int, int | None] = {}
    for start in by_time:
        place: int | None = start
        waiting: dict[int, None] = {}
        while place is not None and place not in lineage and place not in waiting:
            waiting[place] = None
            place = by_id.get(checkpoints[place].get("parent_id"))
        parent = place if place in lineage else next(reversed(lineage), None)
        for child in reversed(waiting):
            lineage[child], parent = parent, child
    return lineage


def _source(values: dict[str, Any], before: dict[str, Any], earlier: str | None, note: Note) -> str | None:
    """The channel with the newest whole state, or None if the channels are state keys already."""
    whole = [name for name in (WHOLE_STATE, "__end__", "__start__") if type(values.get(name)) is dict]
    if not whole:
        return None
    outputs = sorted(name for name, value in values.items() if name.endswith("_output") and type(value) is dict)
    ranked = sorted([*whole, *outputs], key=lambda name: name == "__start__")
    changed = [name for name in ranked if values[name] != before.get(name)]
    source = changed[0] if changed else earlier if earlier in ranked else ranked[0]
    if source in outputs and len(rivals := [name for name in changed if name in outputs]) > 1:
        note(f"the file does not show which of {', '.join(map(repr, rivals))} is newest; {source!r} was taken")
    return source


def _state(values: dict[str, Any], source: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The state, and the key in it of each of Rust's channels. A null channel is one that is not set."""
    state, keys = dict(values[source]) if source else {}, {}
    for name, value in values.items():
        if value is not None:
            is_nodes = source and name not in state and name.endswith(("_input", "_output")) and type(value) is dict
            keys[name] = name if is_plain_key(name) and not is_nodes else KEPT + name
            state[keys[name]] = value
    return state, keys


def to_thread(document: Any, thread_id: str, note: Note) -> list[CheckpointRecord]:
    entries, builder = entries_of(document), Builder(thread_id, NAME)
    # By place in the file: the position in the thread, the channels' values and the channel that was spread.
    done: dict[int | None, tuple[int | None, dict[str, Any], str | None]] = {None: (None, {}, None)}
    source = None
    for place, parent in _lineage(entries, type(document) is list).items():
        entry, (parent_position, before, earlier) = entries[place], done[parent]
        checkpoint = checkpoint_of(entry)
        values = storable(checkpoint["channel_values"], note)
        source = _source(values, before, earlier, note)
        state, keys = _state(values, source)
        if MESSAGES in state:
            state[MESSAGES] = as_langchain(state[MESSAGES], thread_id, note)
        derived = {name: as_json(state[key], ignore) for name, key in keys.items()}
        mark = {
            "original_id": checkpoint["id"] if survives_jsonb(checkpoint["id"]) else ascii(checkpoint["id"]),
            "file": {"list": type(document) is list, "entries": len(entries), "place": place, "tuple": is_tuple(entry)},
            "channels": json.dumps({name: channel_for(key) for name, key in keys.items()}),
            "patch": base.between(patched_part(derived, is_tuple(entry)), entry),
        }
        done[place] = len(builder.records), values, source
        builder.add(state, clamped(checkpoint["ts"]), mark, parent_position)
    if source is not None:
        note(f"the latest state is taken from the channel {source!r}")
    note("only data crosses: a paused Rust run does not resume, and a graph starts from its entry point")
    return builder.records


_DEFAULT_RECURSION_LIMIT = 25
_OWN_STEP = "langgraph_step"
_NOT_EXTRA = ("source", "step", "parents", "writes", DELTA_COUNTERS, IMPORT_MARK, THREAD)


def from_thread(thread: Thread, note: Note) -> Any:
    entries: dict[str, dict[str, Any]] = {}
    files, derived = [], []
    for address in thread.roots:
        record, mark = thread.at(address), import_mark(thread, address, NAME)
        if mark is not None and (entry := _original(thread, record, mark)) is not None:
            files.append(mark["file"])
        else:
            parent = entries.get(record.parent_id or "")
            entry = _derived(thread, record, checkpoint_of(parent)["id"] if parent else None, note)
            derived.append(entry["checkpoint"])
        entries[address.checkpoint_id] = entry
    note_dropped_rows(thread, note, history=True)
    if not derived and len(files) == files[0]["entries"]:
        return _as_imported(list(entries.values()), files)
    note("only data crosses: Rust names its channels differently, so a paused run does not resume there")
    _renumber(derived)
    return [
        entry if is_tuple(entry) else _in_tuple(entry, entry["ts"], {}, thread.thread_id)
        for entry in reversed(entries.values())
    ]


def _original(thread: Thread, record: CheckpointRecord, mark: Metadata) -> dict[str, Any] | None:
    stored = thread.resolved(thread.checkpoint(record.checkpoint).channel_values)
    values = {
        name: as_json(thread.raw(channel, stored.get(channel)), ignore)
        for name, channel in json.loads(mark["channels"]).items()
    }
    return base.applied(mark["patch"], patched_part(values, mark["file"]["tuple"]))


def _as_imported(entries: list[dict[str, Any]], files: list[Metadata]) -> Any:
    by_place = {file["place"]: entry for file, entry in zip(files, entries, strict=True)}
    ordered = [by_place[place] for place in sorted(by_place)]
    if files[0]["list"]:
        return ordered
    for entry, parent in pairwise(ordered):
        entry["parent"] = parent
    return ordered[0]


def _exported_state(snapshot: Snapshot, note: Note) -> dict[str, Any]:
    def exported(key: str) -> Any:
        return as_json(snapshot.state[key], lambda text: note(f"in {key!r}, {text}"))

    for name in snapshot.unstored:
        if not name.startswith(KEPT):
            note(f"{name!r} is left out where no value is stored: it is cleared, or is a DeltaChannel")
    return {key: exported(key) for key in snapshot.state if not key.startswith(KEPT)}


def _derived(thread: Thread, record: CheckpointRecord, parent_id: str | None, note: Note) -> dict[str, Any]:
    stored, snapshot = thread.checkpoint(record.checkpoint), snapshot_of(thread, record, note)
    state = _exported_state(snapshot, note)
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
    metadata = plain(record.metadata, ignore) | {_OWN_STEP: snapshot.step}
    return _in_tuple(checkpoint, utc_text(snapshot.time), metadata, thread.thread_id)


def _in_tuple(checkpoint: dict[str, Any], time: str, metadata: Metadata, thread_id: str) -> dict[str, Any]:
    extra = {key: value for key, value in metadata.items() if key not in _NOT_EXTRA}
    where = {"thread_id": checkpoint.get("thread_id") or thread_id, "checkpoint_id": checkpoint["id"]}
    return {
        "checkpoint": checkpoint,
        "metadata": {
            "created_at": time,
            # Rust's engine counts on from here and stops at the caller's recursion limit, which is for one run.
            "step": 0,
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


class Rust(Format):
    name = NAME

    def likeness(self, document: Any) -> int:
        return likeness(document)

    def check(self, document: Any) -> None:
        check(document)

    def thread_id(self, document: Any) -> str | None:
        return next(iter(thread_ids(document)), None)

    def to_thread(self, document: Any, thread_id: str, note: Note) -> list[CheckpointRecord]:
        return to_thread(document, thread_id, note)

    def from_thread(self, thread: Thread, note: Note) -> Any:
        return from_thread(thread, note)

    def mask(self, document: Any, masked: Callable[[Metadata], Metadata]) -> None:
        for entry in document if type(document) is list else [document]:
            while entry and is_tuple(entry):
                entry["metadata"]["extra"] = masked(entry["metadata"]["extra"])
                entry["config"], entry = masked(entry["config"]), entry.get("parent")
