"""Writing live checkpoints. Other layouts change how values are encoded and where rows go."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions

from langgraph_compat.backends.base import Preconditions, StaleError
from langgraph_compat.db import locks
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.base import Layout
from langgraph_compat.layouts.python import blobs, lineage, transcripts
from langgraph_compat.layouts.python.blobs import Comparison, KnownPrimitives, is_primitive, is_snapshot
from langgraph_compat.reader.pieces import PieceCache
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.serde import upstream
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire import msgpack_codec
from langgraph_compat.wire.postgres_document import belongs_inline, version_key
from langgraph_compat.wire.records import (
    COPIED,
    DELTA_COUNTERS,
    SPECIAL_WRITE_INDEX,
    TASKS,
    TRIGGERS,
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Serialized,
    Value,
    Write,
    encrypted,
    updates_in,
)

_DURABILITY_KEY = "__pregel_durability"
# Carries out a put, given the address in its stored form and the function that stores a record.
Plan: TypeAlias = Callable[[Connection, Address, Callable[[CheckpointRecord], None]], None]


class Put(NamedTuple):
    """One call of `put`, with its arguments checked."""

    address: Address
    parent_id: str | None
    checkpoint: dict[str, Any]
    metadata: Metadata
    new_versions: ChannelVersions
    config: RunnableConfig
    # Whether a running graph calls.
    is_run: bool

    @property
    def parent(self) -> Address:
        return Address(self.address.thread_id, self.address.namespace, self.parent_id or "")

    @property
    def checks_parent(self) -> bool:
        """A run stores its checkpoints in order, so only the one that it starts from can be made up."""
        return self.parent_id is not None and (not self.is_run or lineage.starts_empty(self.metadata))

    @property
    def lacks_ancestors(self) -> bool:
        """Whether it names no parent although a DeltaChannel is built from one."""
        counters, values = self.metadata.get(DELTA_COUNTERS), self.checkpoint["channel_values"]
        if self.parent_id is not None or not isinstance(counters, dict):
            return False
        return any(channel not in values and updates_in(self.metadata, channel) for channel in counters)


class WriteAttempt:
    """One attempt at a write. The second is `in_full`: it counts on no stored value."""

    def __init__(self, serializer: Serializer, address: Address, in_full: bool) -> None:
        self.serializer, self.address, self.in_full = serializer, address, in_full
        self.preconditions = Preconditions()

    def value(self, channel: str, value: Any) -> Serialized:
        return encrypted(self.serializer.dumps_plain(value, self.address, channel), self.serializer.cipher)

    # The value of a pending write.
    written = value

    def writes(self, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str) -> list[Write]:
        return [
            Write(task_path, task_id, SPECIAL_WRITE_INDEX.get(name, idx), name, self.written(name, value))
            for idx, (name, value) in enumerate(writes)
        ]

    def document(self, checkpoint: dict[str, Any]) -> Serialized:
        """For a database that stores a checkpoint as one value."""
        return self.serializer.dumps_checkpoint(checkpoint, self.address)

    def on_commit(self) -> None:
        """Called once the write is committed."""


class CheckpointWriter:
    """Its methods block, so they run inside a body given to `Database.call` or `acall`."""

    # Where reads note what a following write can share.
    cache: PieceCache | None = None

    def __init__(self, layout: Layout, db: Database, serializer: Serializer) -> None:
        self.layout, self.db, self.serializer = layout, db, serializer
        self._primitives = KnownPrimitives()
        # Whether primitives stay in the checkpoint's JSON, where no serializer sees them.
        self._inlines = serializer.is_transparent

    def on(self, db: Database) -> Self:
        """The same writer, with what it remembers, on another view of its database."""
        twin = copy.copy(self)
        twin.db = db
        return twin

    def attempt(self, address: Address, base_id: str | None, in_full: bool) -> WriteAttempt:
        """`base_id` is the checkpoint whose values these ones most resemble."""
        return WriteAttempt(self.serializer, address, in_full)

    def note(self, record: CheckpointRecord, live: Mapping[str, Any]) -> None:
        """Remember a checkpoint that was read, and that a put may build on."""
        if self.db.backend.stores_blobs_separately and isinstance(record.checkpoint, Checkpoint):
            values = record.checkpoint.channel_values.items()
            self._primitives.note(
                record.address, live, {name for name, value in values if isinstance(value, Serialized)}
            )

    def forget(self, thread_id: str) -> None:
        """Drop all that is remembered of a thread."""
        self._primitives.forget_thread(thread_id)
        if self.cache is not None:
            self.cache.forget(thread_id)

    def _readable(self, conn: Connection, thread_id: str, channel: str, blob: Serialized) -> Serialized:
        """A blob as the serializer reads it."""
        return ThreadReader(conn, thread_id).values([blob])[0]

    def put(self, put: Put) -> None:
        pointers: dict[str, Any] = {}
        if transcripts.has_any(put.checkpoint["channel_values"]):
            values, pointers = transcripts.replace_writes(put.checkpoint["channel_values"])
            put = put._replace(checkpoint={**put.checkpoint, "channel_values": values})
            self.db.require_extra_tables("A transcript")

        def send(attempt: WriteAttempt) -> None:
            plan = self._plan(put, attempt)

            def write(conn: Connection) -> None:
                if pointers:
                    transcripts.insert(conn, self.serializer, put.address, put.parent_id, pointers, put.new_versions)
                plan(conn, put.address, partial(conn.backend.put, preconditions=attempt.preconditions))

            (self.db.write if pointers or attempt.in_full else self.db.write_briefly)(write)

        self._write(put.address, put.parent_id, send)

    def _plan(self, put: Put, attempt: WriteAttempt) -> Plan:
        """The first attempt lists what it assumes in `preconditions`. The second reads the rows instead."""
        preconditions, checkpoint = attempt.preconditions, put.checkpoint
        preconditions.parent = put.parent_id is not None and builds_on_ancestors(checkpoint, put.metadata)
        if attempt.in_full:
            return partial(self._put_after_reading, put, attempt)
        # A script's put with no new version is an edit: any value may have changed, and the id may be stored.
        is_edit = not (put.is_run or put.new_versions) and bool(checkpoint["channel_versions"])
        if is_edit or (put.parent_id is None and put.lacks_ancestors):
            raise StaleError
        preconditions.parent = preconditions.parent or put.checks_parent
        in_blobs = self._in_blobs(put)
        if self.db.backend.stores_blobs_separately:
            self._assume_blobs(put, in_blobs, preconditions)
            _describe_blobs(put, checkpoint, in_blobs.union(preconditions.blobs), preconditions)
        stored = self._encoded(put, checkpoint, in_blobs, preconditions.blobs, attempt)

        def plan(conn: Connection, address: Address, insert: Callable[[CheckpointRecord], None]) -> None:
            insert(CheckpointRecord(address, put.parent_id, stored, put.metadata))
            if self.db.backend.stores_blobs_separately:
                self._note_put(put, checkpoint, in_blobs.union(preconditions.blobs))

        return plan

    def _in_blobs(self, put: Put) -> set[str]:
        """The channels whose value the checkpoint's own row does not hold."""
        if not self.db.backend.stores_blobs_separately:
            return set()
        values = put.checkpoint["channel_values"]
        return {name for name, value in values.items() if not (self._inlines and belongs_inline(value))}

    def _note_put(self, put: Put, checkpoint: Mapping[str, Any], in_blobs: Collection[str]) -> None:
        self._primitives.forget(put.parent)
        self._primitives.note(put.address, checkpoint, in_blobs)

    def _compared(self, put: Put) -> list[str]:
        """The channels that must not read another value's blob. A run leaves out none that it has a value for."""
        values, versions = put.checkpoint["channel_values"], put.checkpoint["channel_versions"]
        if put.is_run:
            return list(filter(versions.__contains__, values))
        counters = put.metadata.get(DELTA_COUNTERS)
        rebuilt = counters if isinstance(counters, dict) else ()
        return [channel for channel in versions if channel in values or channel not in rebuilt]

    def _assume_blobs(self, put: Put, in_blobs: set[str], preconditions: Preconditions) -> None:
        values, versions = put.checkpoint["channel_values"], put.checkpoint["channel_versions"]
        unchanged = self._primitives.unchanged(put.parent, put.checkpoint)
        for channel in self._compared(put):
            key = version_key(versions[channel])
            if channel in unchanged:
                preconditions.blobs[channel] = key
            elif channel not in in_blobs or is_snapshot(values[channel]):
                preconditions.no_blobs[channel] = key
            elif channel in put.new_versions:
                preconditions.no_blobs[channel] = key
                if not put.is_run:
                    preconditions.unused[channel] = key
            elif put.parent_id and not is_primitive(values[channel]):
                preconditions.blobs[channel] = key
            else:
                raise StaleError

    def _put_after_reading(
        self,
        put: Put,
        attempt: WriteAttempt,
        conn: Connection,
        address: Address,
        insert: Callable[[CheckpointRecord], None],
    ) -> None:
        conn.backend.exclude_writers(address.thread_id)
        if put.parent_id is not None and put.checks_parent:
            lineage.check_parent(conn, address, put.parent_id, put.metadata)
        replaced, metadata = conn.backend.get(*address), put.metadata
        if put.lacks_ancestors and replaced is None:
            raise RefusedError(
                f"{put.address} has a DeltaChannel that is built from its ancestors' writes, but no parent, so it "
                "would read as empty. Give its parent's config, or use `copy_thread` to copy the whole thread."
            )
        if replaced and COPIED in replaced.metadata:
            metadata = {**metadata, COPIED: True}
        checkpoint, in_blobs, shared, moved = put.checkpoint, self._in_blobs(put), set[str](), set[str]()
        if self.db.backend.stores_blobs_separately:
            readable = partial(self._readable, conn, address.thread_id)
            comparison = Comparison(conn, self.serializer, address, readable, checkpoint)
            checkpoint = comparison.settle(self._compared(put), in_blobs)
            shared, moved = comparison.shared, set(comparison.moved)
            _describe_blobs(put, checkpoint, in_blobs | shared, attempt.preconditions)
        stored = self._encoded(put, checkpoint, in_blobs, shared, attempt)
        if self.db.backend.stores_blobs_separately and isinstance(stored, Checkpoint):
            # A value that the caller removed is recorded as such, or `verify` would take it for a lost blob.
            earlier = replaced.checkpoint if replaced else None
            held = moved.union(earlier.channel_values if isinstance(earlier, Checkpoint) else ())
            for channel in held.intersection(self._compared(put)).difference(checkpoint["channel_values"], shared):
                stored.channel_values[channel] = Serialized("empty", b"")
        insert(CheckpointRecord(address, put.parent_id, stored, metadata))
        if replaced and (moved or not self.db.backend.stores_blobs_separately):
            blobs.release(ThreadIndex(conn, address.thread_id), replaced)
        if self.db.backend.stores_blobs_separately:
            self._note_put(put, checkpoint, in_blobs | shared)

    def _encoded(
        self, put: Put, checkpoint: dict[str, Any], in_blobs: set[str], shared: Collection[str], attempt: WriteAttempt
    ) -> Checkpoint | Serialized:
        if not self.db.backend.stores_blobs_separately:
            return attempt.document(checkpoint)
        values: dict[str, Value] = {}
        for channel, value in checkpoint["channel_values"].items():
            if channel not in in_blobs:
                values[channel] = value
            elif channel not in shared:
                values[channel] = attempt.value(channel, value)
            elif is_snapshot(value):
                values[channel] = True  # the official saver's mark for a snapshot
        return Checkpoint(raw_fields(self.serializer, checkpoint, put.address), values)

    def put_writes(
        self,
        address: Address,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
        config: RunnableConfig,
    ) -> None:
        replaces = replaces_stored(writes)

        def send(attempt: WriteAttempt) -> None:
            stored = attempt.writes(writes, task_id, task_path)
            self.db.write_briefly(
                lambda conn: conn.backend.put_writes(address, stored, replaces, attempt.preconditions)
            )

        self._write(address, address.checkpoint_id, send)

    def _write(self, address: Address, base_id: str | None, send: Callable[[WriteAttempt], None]) -> None:
        for in_full in (False, True):
            attempt = self.attempt(address, base_id, in_full)
            attempt.preconditions.holder = locks.current_holder(self.db, address.thread_id)
            try:
                send(attempt)
            except StaleError:
                continue
            return attempt.on_commit()
        raise RefusedError(
            f"The parent of {address} was deleted or pruned during the run, and a DeltaChannel or a transcript "
            "builds on it. The checkpoint was not stored; start the run again from the thread's latest checkpoint."
        )


def _describe_blobs(put: Put, checkpoint: Mapping[str, Any], in_blobs: set[str], preconditions: Preconditions) -> None:
    """What lets a read tell a lost blob from a channel that has none."""
    versions, values = checkpoint["channel_versions"], checkpoint["channel_values"]
    counted = put.metadata.get(DELTA_COUNTERS) or ()
    for channel in put.new_versions:
        if channel in in_blobs or channel.startswith(TRIGGERS) or channel in counted:
            continue
        if channel in versions and values.get(channel, True) is True:  # True is also the mark for a snapshot
            preconditions.blobless[channel] = version_key(versions[channel])
    # The usual checkpoint needs no list, since its parent's writes show which channels have a blob.
    if put.is_run:
        has_no_trace = put.config["configurable"].get(_DURABILITY_KEY) == "exit"
    else:
        # `update_state` stores the writes of an untracked channel, and none for a thread's first checkpoint.
        is_misleading = put.parent_id is None or not preconditions.blobless.keys() <= values.keys()
        has_no_trace = is_misleading and put.metadata.get("source") == "update"
    if has_no_trace:
        preconditions.listed = {name: version_key(versions[name]) for name in sorted(in_blobs & versions.keys())}


def replaces_stored(writes: Sequence[tuple[str, Any]]) -> bool:
    """An error or an interrupt replaces the task's last one. Other output is written once and stays."""
    return SPECIAL_WRITE_INDEX.keys() >= dict(writes).keys()


def builds_on_ancestors(checkpoint: Mapping[str, Any], metadata: Metadata) -> bool:
    # Even with a snapshot or no value yet: if the thread was just deleted, so were the writes that arrived first.
    return bool(metadata.get(DELTA_COUNTERS)) or upstream.DeltaSnapshot in map(
        type, checkpoint["channel_values"].values()
    )


def raw_fields(serializer: Serializer, checkpoint: Mapping[str, Any], address: Address) -> dict[str, Any]:
    """A live checkpoint's fields without its values."""
    fields = {**checkpoint, "channel_values": None}
    if fields.get("pending_sends"):
        sends = serializer.dumps(fields["pending_sends"], address, TASKS)
        if sends.tag != "msgpack":
            raise RefusedError(
                f"{address} has the `pending_sends` of a format below 4, which this layout cannot store with "
                "this serializer. Upgrade LangGraph to 0.5 or later."
            )
        fields["pending_sends"] = msgpack_codec.unpack(sends.data)
    return fields
