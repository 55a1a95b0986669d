"""Rust's checkpoints as a thread: put in order, given ids that sort, and spread into state keys."""

import json
from collections import Counter
from typing import Any

from langgraph_compat.exchange.formats import patches
from langgraph_compat.exchange.formats.building import Builder, channel_for, clamped
from langgraph_compat.exchange.formats.documents import Note, ignore, storable
from langgraph_compat.exchange.formats.fields import nanoseconds
from langgraph_compat.exchange.formats.rust import shapes
from langgraph_compat.exchange.formats.rust.shapes import KEPT, WHOLE_STATE, checkpoint_of, is_tuple
from langgraph_compat.exchange.formats.stored import MESSAGES
from langgraph_compat.wire.postgres_form import survives_jsonb
from langgraph_compat.wire.records import CheckpointRecord
from langgraph_compat.wire.session_marks import is_plain_key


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
    entries, builder = shapes.entries_of(document), Builder(thread_id, shapes.NAME)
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
            state[MESSAGES] = shapes.as_langchain(state[MESSAGES], thread_id, note)
        derived = {name: shapes.as_json(state[key], ignore) for name, key in keys.items()}
        mark = {
            "original_id": checkpoint["id"] if survives_jsonb(checkpoint["id"]) else ascii(checkpoint["id"]),
            "file": {"list": type(document) is list, "entries": len(entries), "place": place, "tuple": is_tuple(entry)},
            "channels": json.dumps({name: channel_for(key) for name, key in keys.items()}),
            "patch": patches.between(shapes.patched_part(derived, is_tuple(entry)), entry),
        }
        done[place] = len(builder.records), values, source
        builder.add(state, clamped(checkpoint["ts"]), mark, parent_position)
    if source is not None:
        note(f"the latest state is taken from the channel {source!r}")
    note("only data crosses: a paused Rust run does not resume, and a graph starts from its entry point")
    return builder.records
