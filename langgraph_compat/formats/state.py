"""A thread's state as plain JSON, whichever language and layout wrote it, and new checkpoints from such a state."""

import ast
import time
from dataclasses import dataclass, field
from typing import Any

from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError
from langgraph_compat.formats import validation
from langgraph_compat.formats.validation import Note, ignore
from langgraph_compat.layouts.js.to_python import value_to_python
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.wire import codec, ids, sqlite_document
from langgraph_compat.wire.messages import fields_of
from langgraph_compat.wire.records import TASKS, Address, Checkpoint, CheckpointRecord, Metadata, Serialized, Value
from langgraph_compat.wire.session_format import IMPORT_MARK, KEYS, LITERAL, channel_of, spell_text
from langgraph_compat.wire.values import Code, Ext


def channel_for(key: str) -> str:
    return channel_of(spell_text(key))


def clamped(text: str) -> int:
    """A file's time, to the microsecond, as one for an id. A graph cannot go on from an id in the future."""
    return min(max(validation.nanoseconds(text) or 0, 0), time.time_ns()) // 1000 * 1000


class Builder:
    """Takes a thread's checkpoints oldest first."""

    def __init__(self, thread_id: str, format_name: str) -> None:
        self._thread_id, self._format_name = thread_id, format_name
        self.records: list[CheckpointRecord] = []
        self._checkpoints: list[Checkpoint] = []

    def add(self, state: dict[str, Any], unix_ns: int, mark: Metadata, parent: int | None = None) -> Checkpoint:
        """`parent` is the position of an earlier checkpoint."""
        step = len(self.records)
        checkpoint_id = ids.mint(unix_ns, self.records[-1].address.checkpoint_id if step else None)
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


IMPORT_VERSION = 1
MESSAGES = "messages"
_SCHEDULING = ("branch:", "join:", "start:")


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


class ThreadState:
    """The root graph's checkpoints. `conn` holds a snapshot."""

    def __init__(self, conn: Connection, thread_id: str, note: Note) -> None:
        self._reader, self.thread_id, self.note = ThreadReader(conn, thread_id), thread_id, note
        self.index = ThreadIndex(conn, thread_id)
        self.roots = self.index.by_namespace()[""]
        if not self.roots:
            raise InvalidInputError(f"Thread {thread_id!r} has no checkpoint yet. Try again once it has been saved.")

    def metadata(self, address: Address) -> Metadata:
        return self.index.checkpoints[address].metadata

    def import_mark(self, address: Address, format_name: str) -> Metadata | None:
        mark = self.metadata(address).get(IMPORT_MARK)
        if not isinstance(mark, dict) or mark.get("format") != format_name:
            return None
        if mark.get("version") != IMPORT_VERSION:
            raise RefusedError(
                f"Thread {self.thread_id!r} was imported in version {mark.get('version')!r} of our stored form, and "
                f"this release reads version {IMPORT_VERSION}. Upgrade langgraph-compat."
            )
        return mark

    def record(self, address: Address) -> CheckpointRecord:
        return self._reader.resolved(self._reader.conn.backend.load([address]))[0]

    def opened(self, checkpoint: Checkpoint | Serialized) -> Checkpoint:
        if isinstance(opened := sqlite_document.split(checkpoint), Serialized):
            raise self._sealed(opened)
        return opened

    def _sealed(self, value: Serialized) -> RefusedError:
        return RefusedError(
            f"Thread {self.thread_id!r} is stored as {value.tag!r}, which is encrypted or in a custom format, so its "
            "state cannot be read here. Export it as an archive, which keeps such values as they are."
        )

    def value(self, channel: str, value: Value) -> Any:
        if isinstance(value, Serialized) and not codec.is_readable(value.tag):
            raise self._sealed(value)
        if isinstance(value, Serialized) and value.tag == "json":
            value = value_to_python(channel, value, ignore)
        loaded = codec.load(value)
        return loaded.payload if isinstance(loaded, Ext) and loaded.code == Code.DELTA_SNAPSHOT else loaded

    def snapshot(self, record: CheckpointRecord) -> Snapshot:
        checkpoint, state = self.opened(record.checkpoint), {}
        # A session lists its keys in order, and spells those that cannot be a channel's name.
        spellings = {channel_of(spelling): spelling for spelling in checkpoint.fields.get(KEYS, ())}
        unstored = []
        for channel in dict.fromkeys([*spellings, *sorted([*checkpoint.channel_values, *checkpoint.channel_versions])]):
            if channel.startswith(_SCHEDULING) or channel in ("__start__", TASKS):
                continue
            if channel in checkpoint.channel_values:
                stored = checkpoint.channel_values[channel]
                pointer = codec.transcript_ref(stored)
                value = self._transcript(channel, *pointer) if pointer else self.value(channel, stored)
                # Before LangGraph 0.4, a node that has just run holds its own name in a channel of that name.
                if checkpoint.v >= 4 or channel not in checkpoint.versions_seen or value != channel:
                    state[_key(spellings.get(channel, channel))] = value
            elif channel in spellings:
                raise DamagedDataError(f"Channel {channel!r} of {record.address} is missing. Restore it from a backup.")
            elif channel == MESSAGES:
                state[channel] = self._replayed_messages(record.address)
            elif channel not in checkpoint.versions_seen:
                unstored.append(channel)
        time = validation.nanoseconds(checkpoint.ts) or _time_in(record.address)
        step = record.metadata.get("step")
        started = min(time, _time_in(self.roots[0]) or time)
        return Snapshot(self.thread_id, state, time, started, step if type(step) is int else 0, unstored)

    def _transcript(self, channel: str, transcript_id: str, head: int) -> list[Any]:
        entries = self._reader.transcript("", transcript_id, head)
        return [self.value(channel, entry.value) for entry in entries]

    def _replayed_messages(self, address: Address) -> list[Any]:
        seed, writes = self._reader.history(address, [MESSAGES], self.opened)[MESSAGES]
        values = [*seed, *(write.value for write in writes)]
        if writes:
            self.note(f"{MESSAGES!r} is a DeltaChannel, and is rebuilt as `add_messages` would, not by its own reducer")
        return added([], [self.value(MESSAGES, value) for value in values])

    def note_what_stays_behind(self, *, history: bool) -> None:
        """With `history`, the export holds every root checkpoint. Without, it holds the latest."""
        if not history and len(self.roots) > 1:
            self.note(f"earlier checkpoints are dropped: {len(self.roots) - 1}")
        if subgraphs := len(self.index.checkpoints) - len(self.roots):
            self.note(f"checkpoints of subgraphs, in other namespaces, are dropped: {subgraphs}")
        written = self.index.writes
        if pending := sum(totals.rows for totals in written[self.roots[-1]].values()):
            self.note(f"pending writes of the unfinished step are dropped, interrupts among them: {pending}")
        if history and (applied := sum(totals.rows for a in self.roots[:-1] for totals in written[a].values())):
            self.note(f"writes of finished steps are dropped; the next checkpoint has their effect: {applied}")


def _time_in(address: Address) -> int:
    return max(0, round((ids.time_of(address.checkpoint_id) or 0) * 10**6) * 1000)


def _key(spelling: str) -> str:
    return str(ast.literal_eval(spelling.removeprefix(LITERAL))) if spelling.startswith(LITERAL) else spelling


def added(messages: list[Any], updates: list[Any]) -> list[Any]:
    """The list after these writes, by the rules of LangGraph's `add_messages`."""
    by_id = {_id_of(item): item for item in messages}
    for update in updates:
        match update:
            case (
                Ext(payload=[_, "Overwrite", {"value": value}])
                | {"__overwrite__": value}
                | {"type": "__overwrite__", "value": value}
            ):
                by_id, update = {}, value
        for item in update if type(update) is list else [] if update is None else [update]:
            if fields_of(item).get("type") != "remove":
                by_id[_id_of(item)] = item
            elif _id_of(item) == "__remove_all__":
                by_id = {}
            else:
                by_id.pop(_id_of(item), None)
    return list(by_id.values())


def _id_of(item: Any) -> object:
    message_id = fields_of(item).get("id")
    return message_id if message_id and type(message_id) is str else object()
