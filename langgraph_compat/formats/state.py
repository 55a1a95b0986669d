"""Between a file's state and a thread: new checkpoints for an import, and a snapshot for an export."""

import ast
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.formats import validation
from langgraph_compat.formats.validation import Note
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.state import state_at
from langgraph_compat.thread.thread import Thread
from langgraph_compat.wire import codec, ids
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import INTERRUPT, Address, Checkpoint, CheckpointRecord, Metadata, Value
from langgraph_compat.wire.session_format import IMPORT_MARK, KEYS, LITERAL, channel_of, spell_text
from langgraph_compat.wire.triggers import BRANCH_PREFIX

IMPORT_VERSION = 1


def channel_for(key: str) -> str:
    return channel_of(spell_text(key))


def clamped(text: str) -> int:
    """A file's time in whole microseconds, and no later than now, as a graph cannot go on from an id in the future."""
    return min(max(validation.nanoseconds(text) or 0, 0), time.time_ns()) // 1000 * 1000


class Builder:
    """Builds the records of an imported thread from its states, which are added oldest first."""

    def __init__(self, thread_id: str, format_name: str) -> None:
        self._thread_id, self._format_name = thread_id, format_name
        self.records: list[CheckpointRecord] = []
        self._checkpoints: list[Checkpoint] = []

    def add(
        self,
        state: dict[str, Any],
        unix_ns: int,
        mark: Metadata,
        parent: int | None = None,
        given_id: str | None = None,
    ) -> Checkpoint:
        """`parent` is the position of an earlier checkpoint."""
        step = len(self.records)
        checkpoint_id = given_id or ids.mint(unix_ns, self.records[-1].address.checkpoint_id if step else None)
        before = Checkpoint({}, {}) if parent is None else self._checkpoints[parent]
        values: dict[str, Value] = {
            channel_for(key): codec.NULL if value is None else codec.dump("msgpack", value)
            for key, value in state.items()
        }
        changed = sorted(name for name, value in values.items() if before.channel_values.get(name) != value)
        versions = {name: before.channel_versions.get(name) for name in values}
        stored_fields = {
            "v": 4,
            "id": checkpoint_id,
            "ts": validation.utc_text(unix_ns, "+00:00"),
            "channel_values": None,
            "channel_versions": versions | dict.fromkeys(changed, f"{step + 1:032}.0.0"),
            "versions_seen": {},
            "updated_channels": changed,
        }
        metadata: Metadata = {"source": "update", "step": step, "parents": {}}
        metadata[IMPORT_MARK] = {"version": IMPORT_VERSION, "format": self._format_name, **mark}
        parent_id = None if parent is None else before.id
        self._checkpoints.append(checkpoint := Checkpoint(stored_fields, values))
        self.records.append(
            CheckpointRecord(Address(self._thread_id, "", checkpoint_id), parent_id, checkpoint, metadata)
        )
        return checkpoint


@dataclass
class Snapshot:
    """One checkpoint's state, without the channels that only schedule nodes."""

    thread_id: str
    state: dict[str, Any]
    # Unix nanoseconds, of this checkpoint and of the thread's first.
    time: int
    started: int
    step: int = 0
    # Channels with a version and no value: cleared, or rebuilt from writes by the user's reducer.
    unstored: list[str] = field(default_factory=list)

    @property
    def messages(self) -> Any:
        return self.state.get(MESSAGES, self.state.get("__root__"))


def snapshot_of(thread: Thread, record: CheckpointRecord, note: Note) -> Snapshot:
    checkpoint = thread.checkpoint(record.checkpoint)
    # A session lists its keys in order, and escapes those that cannot be a channel's name.
    spellings = {channel_of(spelling): spelling for spelling in checkpoint.fields.get(KEYS, ())}
    for channel in spellings:
        if channel not in checkpoint.channel_values:
            raise DamagedDataError(f"Channel {channel!r} of {record.address} is missing. Restore it from a backup.")
    values, unstored, folded = state_at(thread, record)
    for channel in folded:
        note(f"{channel!r} is a DeltaChannel, and is rebuilt as `add_messages` would, not by its own reducer")
    state = {_key(spellings.get(name, name)): values[name] for name in (*spellings, *values) if name in values}
    time = validation.nanoseconds(checkpoint.ts) or _time_in(record.address)
    step = record.metadata.get("step")
    started = min(time, _time_in(thread.roots[0]) or time)
    return Snapshot(thread.thread_id, state, time, started, step if type(step) is int else 0, unstored)


def _time_in(address: Address) -> int:
    return max(0, round((ids.time_of(address.checkpoint_id) or 0) * 10**6) * 1000)


def _key(spelling: str) -> str:
    return str(ast.literal_eval(spelling.removeprefix(LITERAL))) if spelling.startswith(LITERAL) else spelling


def import_mark(thread: Thread, address: Address, format_name: str) -> Metadata | None:
    """What an import from this format recorded in a checkpoint's metadata, if that made the checkpoint."""
    mark = thread.index.checkpoints[address].metadata.get(IMPORT_MARK)
    if not isinstance(mark, dict) or mark.get("format") != format_name:
        return None
    if mark.get("version") != IMPORT_VERSION:
        raise RefusedError(
            f"Thread {thread.thread_id!r} was imported in version {mark.get('version')!r} of our stored form, and "
            f"this release reads version {IMPORT_VERSION}. Upgrade langgraph-compat."
        )
    return mark


def pause_losses(thread_id: str, next_nodes: Iterable[str], is_asking: bool) -> Losses:
    """A file holds a run's state, and not the place where the run would go on."""
    losses = Losses(thread_id)
    for node in next_nodes:
        losses.add(BRANCH_PREFIX + node, f"a run that stopped at {node!r}, which would not go on; finish it first")
    if is_asking:
        losses.add(INTERRUPT, "a question that waits for its answer, which could no longer be given")
    return losses


def note_dropped_rows(thread: Thread, note: Note, *, history: bool) -> None:
    """With `history`, the export holds every root checkpoint. Without, it holds the latest."""
    roots, written = thread.roots, thread.index.writes
    if not history and len(roots) > 1:
        note(f"earlier checkpoints are dropped: {len(roots) - 1}")
    if subgraphs := len(thread.index.checkpoints) - len(roots):
        note(f"checkpoints of subgraphs, in other namespaces, are dropped: {subgraphs}")
    if pending := sum(totals.rows for totals in written[roots[-1]].values()):
        note(f"pending writes of the unfinished step are dropped, interrupts among them: {pending}")
    if history and (applied := sum(totals.rows for address in roots[:-1] for totals in written[address].values())):
        note(f"writes of finished steps are dropped; the next checkpoint has their effect: {applied}")
