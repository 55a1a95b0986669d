"""Reading checkpoints of any layout as live objects, and writing them as the official Python savers do."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, CheckpointTuple

from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.saver import lineage, transcripts
from langgraph_compat.saver.arguments import config_of, is_run
from langgraph_compat.saver.serializer import Serializer
from langgraph_compat.saver.sharing import Comparison, KnownPrimitives, is_primitive, is_snapshot
from langgraph_compat.storage import compacting, locks
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import ChannelHistory, Needs, StaleError
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.storage.upkeep import removal
from langgraph_compat.storage.upkeep.outline import Outline
from langgraph_compat.wire import codec, packed
from langgraph_compat.wire.postgres_form import belongs_inline, version_key
from langgraph_compat.wire.records import (
    COPIED,
    DELTA_COUNTERS,
    SPECIAL_WRITE_INDEX,
    TASKS,
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Stored,
    Value,
    Version,
    Write,
    updates_in,
    with_values,
)
from langgraph_compat.wire.whole import has_field_types

# Forks are told apart by a version's random part, so a program's `random.seed` must not reach it.
_random = random.SystemRandom().random

# Carries out a put, given the address in its stored form and the function that stores a record.
Plan: TypeAlias = Callable[[Link, Address, Callable[[CheckpointRecord], None]], None]


class Put(NamedTuple):
    """One call of `put`, with its arguments checked."""

    address: Address
    parent_id: str | None
    checkpoint: dict[str, Any]
    metadata: Metadata
    new_versions: ChannelVersions
    config: RunnableConfig

    @property
    def checks_parent(self) -> bool:
        """A run stores its checkpoints in order, so only the one that it starts from can be made up."""
        return self.parent_id is not None and (not is_run(self.config) or lineage.starts_empty(self.metadata))

    @property
    def lacks_ancestors(self) -> bool:
        """Whether it names no parent although a DeltaChannel is built from one."""
        counters, values = self.metadata.get(DELTA_COUNTERS), self.checkpoint["channel_values"]
        if self.parent_id is not None or not isinstance(counters, dict):
            return False
        return any(channel not in values and updates_in(self.metadata, channel) for channel in counters)


class Encoding:
    """One attempt at a write. The second is `in_full`: it counts on no stored value."""

    def __init__(self, serializer: Serializer, address: Address, in_full: bool) -> None:
        self.serializer = serializer
        self.address = address
        self.in_full = in_full
        self.needs = Needs()

    def value(self, channel: str, value: Any) -> Stored:
        return self.serializer.dumps(value, self.address, channel)

    def writes(self, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str) -> list[Write]:
        return [
            Write(task_path, task_id, SPECIAL_WRITE_INDEX.get(name, idx), name, self.value(name, value))
            for idx, (name, value) in enumerate(writes)
        ]

    def whole(self, checkpoint: dict[str, Any]) -> Stored:
        return self.serializer.dumps_checkpoint(checkpoint, self.address)

    def stored(self) -> None:
        """Called once the write is committed."""


class Form:
    """The python layout. Its methods block, so they run inside a body given to `Store.call` or `acall`."""

    def __init__(self, store: Store, serializer: Serializer) -> None:
        self.store = store
        self.serializer = serializer
        self._primitives = KnownPrimitives()

    def next_version(self, current: Version | None) -> Version:
        if isinstance(current, int | float):
            # A thread's versions must stay comparable, so one that counts in numbers goes on doing so.
            return int(current) + 1 + _random()
        counter = 0 if current is None else int(current.partition(".")[0])
        return f"{counter + 1:032}.{_random():016}"

    def get(self, thread_id: str, namespace: str, checkpoint_id: str | None) -> CheckpointRecord | None:
        def read(link: Link) -> CheckpointRecord | None:
            found = rows(link).get(thread_id, namespace, checkpoint_id)
            return None if found is None else self.complete(link, [found], to_continue=True)[0]

        return self.store.read(read)

    def complete(self, link: Link, records: list[CheckpointRecord], to_continue: bool) -> list[CheckpointRecord]:
        """Add what `to_tuple` needs from other rows. `to_continue` says that a write may follow."""
        return [self._with_pending_sends(link, record) for record in self.expand(link, records, to_continue)]

    def expand(self, link: Link, records: list[CheckpointRecord], to_continue: bool) -> list[CheckpointRecord]:
        return self.recovered(link, compacting.expand(link, records))

    def recovered(self, link: Link, records: list[CheckpointRecord]) -> list[CheckpointRecord]:
        """The records with each value opened whose pieces may be under several keys."""

        def opened(record: CheckpointRecord) -> CheckpointRecord:
            return with_values(record, lambda _, v: self.serializer.recovered(link, record.address.thread_id, v))

        return records if self.serializer.cipher is None else list(map(opened, records))

    def _with_pending_sends(self, link: Link, record: CheckpointRecord) -> CheckpointRecord:
        """Before format 4, Postgres kept a checkpoint's Sends only as writes of its parent."""
        checkpoint, address = record.checkpoint, record.address
        if not self.store.postgres or isinstance(checkpoint, Stored) or checkpoint.v >= 4 or not record.parent_id:
            return record
        parent = rows(link).get(address.thread_id, address.namespace, record.parent_id)
        sends = [write.value for write in (parent.writes if parent else ()) if write.channel == TASKS]
        if not sends:
            return record
        whole_value = compacting.Expander(link, address.thread_id, sends)
        live = [self.serializer.loads(whole_value(send), address, TASKS) for send in sends]
        versions = checkpoint.channel_versions
        versions = {**versions, TASKS: max(versions.values()) if versions else self.next_version(None)}
        values = {**checkpoint.channel_values, TASKS: self.serializer.dumps(live, address, TASKS)}
        return replace(record, checkpoint=Checkpoint({**checkpoint.fields, "channel_versions": versions}, values))

    def to_tuple(self, record: CheckpointRecord) -> CheckpointTuple:
        """Does no I/O, so that a listing can decode each checkpoint only when it is asked for."""
        address, loads = record.address, self.serializer.loads
        metadata = record.metadata
        if COPIED in metadata:
            metadata = {key: value for key, value in metadata.items() if key != COPIED}
        return CheckpointTuple(
            config_of(*address),
            cast(Any, self._live_checkpoint(record)),
            cast(Any, metadata),
            config_of(*address[:2], record.parent_id) if record.parent_id else None,
            [(write.task_id, write.channel, loads(write.value, address, write.channel)) for write in record.writes],
        )

    def _live_checkpoint(self, record: CheckpointRecord) -> dict[str, Any]:
        stored, address, loads = record.checkpoint, record.address, self.serializer.loads
        if isinstance(stored, Stored):
            live = loads(stored, address, None)
            if not (
                isinstance(live, dict) and isinstance(live.get("channel_values", {}), dict) and has_field_types(live)
            ):
                raise DamagedDataError(f"The row of {address} holds no checkpoint. Restore it from a backup.")
            return live
        values = {name: loads(value, address, name) for name, value in stored.channel_values.items()}
        live = {**stored.fields, "channel_values": values}
        if live.get("pending_sends"):
            live["pending_sends"] = loads(codec.dump("msgpack", live["pending_sends"]), address, TASKS)
        return live

    def history(self, address: Address, channels: Sequence[str]) -> dict[str, ChannelHistory]:
        def read(link: Link) -> dict[str, ChannelHistory]:
            found = rows(link).history(address, channels, partial(self.serializer.open, address=address))
            values = [value for seed, writes in found.values() for value in (*seed, *(w.value for w in writes))]
            expander = compacting.Expander(link, address.thread_id, values)

            def whole_value(value: Stored) -> Stored:
                return self.serializer.recovered(link, address.thread_id, expander(value))

            return {
                channel: ChannelHistory(
                    tuple(whole_value(value) if isinstance(value, Stored) else value for value in seed),
                    [Write(*write[:4], whole_value(write.value)) for write in writes],
                )
                for channel, (seed, writes) in found.items()
            }

        return self.store.read(read)

    def encoding(self, address: Address, base_id: str | None, in_full: bool) -> Encoding:
        """`base_id` is the checkpoint whose values these ones most resemble."""
        return Encoding(self.serializer, address, in_full)

    def note(self, record: CheckpointRecord, live: Mapping[str, Any]) -> None:
        """Remember a checkpoint that was read, and that a put may build on."""
        if self.store.postgres and isinstance(record.checkpoint, Checkpoint):
            values = record.checkpoint.channel_values.items()
            self._primitives.note(record.address, live, {name for name, value in values if isinstance(value, Stored)})

    def _is_inline(self, value: Any) -> bool:
        return self.serializer.is_transparent and belongs_inline(value)

    def _readable(self, link: Link, thread_id: str, channel: str, blob: Stored) -> Stored:
        """A blob as the serializer reads it."""
        return compacting.Expander(link, thread_id, [blob])(blob)

    def put(self, put: Put) -> None:
        values, pointers = transcripts.replace_writes(put.checkpoint["channel_values"])
        put = put._replace(checkpoint={**put.checkpoint, "channel_values": values})
        if pointers:
            self.store.require_extra_tables("A transcript")

        def attempt(encoding: Encoding) -> None:
            plan = self._plan(put, encoding)

            def write(link: Link) -> None:
                if pointers:
                    transcripts.store(link, self.serializer, put.address, put.parent_id, pointers, put.new_versions)
                plan(link, put.address, lambda record: rows(link).put(record, encoding.needs))

            self.store.write(write, atomic=bool(pointers) or encoding.in_full)

        self._write(put.address, put.parent_id, attempt)

    def _plan(self, put: Put, encoding: Encoding) -> Plan:
        """The first attempt lists what it assumes in `needs`. The second reads the rows instead."""
        needs = encoding.needs
        needs.parent = put.parent_id is not None and builds_on_ancestors(put.checkpoint, put.metadata)
        if encoding.in_full:
            return partial(self._put_after_reading, put, encoding)
        # A script's put with no new version is an edit: any value may have changed, and the id may be stored.
        is_edit = not put.new_versions and bool(put.checkpoint["channel_versions"]) and not is_run(put.config)
        if is_edit or put.lacks_ancestors:
            raise StaleError
        needs.parent |= put.checks_parent
        if self.store.postgres:
            self._assume_blobs(put, needs)
        stored = self._encoded(put, put.checkpoint, needs.blobs, encoding)

        def plan(link: Link, address: Address, store: Callable[[CheckpointRecord], None]) -> None:
            store(CheckpointRecord(address, put.parent_id, stored, put.metadata))
            self._note_put(put, put.checkpoint, needs.blobs)

        return plan

    def _in_blobs(self, put: Put) -> set[str]:
        return {name for name, value in put.checkpoint["channel_values"].items() if not self._is_inline(value)}

    def _note_put(self, put: Put, checkpoint: Mapping[str, Any], shared: Collection[str]) -> None:
        if self.store.postgres:
            self._primitives.forget(put.address._replace(checkpoint_id=put.parent_id or ""))
            self._primitives.note(put.address, checkpoint, self._in_blobs(put).union(shared))

    def _compared(self, put: Put) -> list[str]:
        """The channels that must not read another value's blob. A run leaves out none that it has a value for."""
        values, versions = put.checkpoint["channel_values"], put.checkpoint["channel_versions"]
        if is_run(put.config):
            return [channel for channel in values if channel in versions]
        counters = put.metadata.get(DELTA_COUNTERS)
        rebuilt = counters if isinstance(counters, dict) else ()
        return [channel for channel in versions if channel in values or channel not in rebuilt]

    def _assume_blobs(self, put: Put, needs: Needs) -> None:
        values, versions = put.checkpoint["channel_values"], put.checkpoint["channel_versions"]
        parent, running = put.address._replace(checkpoint_id=put.parent_id or ""), is_run(put.config)
        for channel in self._compared(put):
            value, key = values.get(channel), version_key(versions[channel])
            if channel in values and self._primitives.has(parent, channel, versions[channel], value):
                needs.blobs[channel] = key
            elif channel not in values or self._is_inline(value) or is_snapshot(value):
                needs.no_blobs[channel] = key
            elif channel in put.new_versions:
                needs.no_blobs[channel] = key
                if not running:
                    needs.unused[channel] = key
            elif put.parent_id and not is_primitive(value):
                needs.blobs[channel] = key
            else:
                raise StaleError

    def _put_after_reading(
        self, put: Put, encoding: Encoding, link: Link, address: Address, store: Callable[[CheckpointRecord], None]
    ) -> None:
        rows(link).exclude_writers(address.thread_id)
        if put.parent_id is not None and put.checks_parent:
            lineage.check_parent(link, address, put.parent_id, put.metadata)
        replaced, metadata = rows(link).get(*address), put.metadata
        if put.lacks_ancestors and replaced is None:
            raise RefusedError(
                f"{put.address} has a DeltaChannel that is built from its ancestors' writes, but no parent, so it "
                "would read as empty. Give its parent's config, or use `copy_thread` to copy the whole thread."
            )
        if replaced and COPIED in replaced.metadata:
            metadata = {**metadata, COPIED: True}
        checkpoint, shared, moved = put.checkpoint, set[str](), set[str]()
        if self.store.postgres:
            readable = partial(self._readable, link, address.thread_id)
            comparison = Comparison(link, self.serializer, address, readable, checkpoint)
            checkpoint = comparison.settle(self._compared(put), self._in_blobs(put))
            shared, moved = comparison.shared, set(comparison.moved)
        stored = self._encoded(put, checkpoint, shared, encoding)
        if self.store.postgres and isinstance(stored, Checkpoint):
            # A value that the caller removed is recorded as such, or `verify` would take it for a lost blob.
            earlier = replaced.checkpoint if replaced else None
            held = moved.union(earlier.channel_values if isinstance(earlier, Checkpoint) else ())
            for channel in held.intersection(self._compared(put)).difference(checkpoint["channel_values"], shared):
                stored.channel_values[channel] = Stored("empty", b"")
        store(CheckpointRecord(address, put.parent_id, stored, metadata))
        if replaced and moved:
            removal.release(Outline(link, address.thread_id), replaced)
        self._note_put(put, checkpoint, shared)

    def _encoded(
        self, put: Put, checkpoint: dict[str, Any], shared: Collection[str], encoding: Encoding
    ) -> Checkpoint | Stored:
        if not self.store.postgres:
            return encoding.whole(checkpoint)
        values: dict[str, Value] = {}
        for channel, value in checkpoint["channel_values"].items():
            if self._is_inline(value):
                values[channel] = value
            elif channel not in shared:
                values[channel] = encoding.value(channel, value)
            elif is_snapshot(value):
                values[channel] = True  # the official saver's mark for a snapshot
        return Checkpoint(inert_fields(self.serializer, checkpoint, put.address), values)

    def put_writes(
        self,
        address: Address,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
        config: RunnableConfig,
    ) -> None:
        replaces = replaces_stored(writes)

        def attempt(encoding: Encoding) -> None:
            stored = encoding.writes(writes, task_id, task_path)
            self.store.write(
                lambda link: rows(link).put_writes(address, stored, replaces, encoding.needs), atomic=False
            )

        self._write(address, address.checkpoint_id, attempt)

    def _write(self, address: Address, base_id: str | None, attempt: Callable[[Encoding], None]) -> None:
        for in_full in (False, True):
            encoding = self.encoding(address, base_id, in_full)
            encoding.needs.holder = locks.current_holder(self.store, address.thread_id)
            try:
                attempt(encoding)
            except StaleError:
                continue
            return encoding.stored()
        raise RefusedError(
            f"The parent of {address} was deleted or pruned during the run, and a DeltaChannel or a transcript "
            "builds on it. The checkpoint was not stored; start the run again from the thread's latest checkpoint."
        )


def replaces_stored(writes: Sequence[tuple[str, Any]]) -> bool:
    """An error or an interrupt replaces the task's last one. Other output is written once and stays."""
    return all(channel in SPECIAL_WRITE_INDEX for channel, _ in writes)


def builds_on_ancestors(checkpoint: Mapping[str, Any], metadata: Metadata) -> bool:
    # Even with a snapshot or no value yet: if the thread was just deleted, so were the writes that arrived first.
    return bool(metadata.get(DELTA_COUNTERS)) or any(map(is_snapshot, checkpoint["channel_values"].values()))


def inert_fields(serializer: Serializer, checkpoint: Mapping[str, Any], address: Address) -> dict[str, Any]:
    """A live checkpoint's fields without its values."""
    fields = {**checkpoint, "channel_values": None}
    if fields.get("pending_sends"):
        sends = serializer.dumps(fields["pending_sends"], address, TASKS)
        if sends.tag != "msgpack":
            raise RefusedError(
                f"{address} has the `pending_sends` of a format below 4, which this layout cannot store with "
                "this serializer. Upgrade LangGraph to 0.5 or later."
            )
        fields["pending_sends"] = packed.unpack(sends.data)
    return fields
