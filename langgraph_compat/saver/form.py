"""Reading checkpoints of any layout as live objects, and writing them as the official Python savers do."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, CheckpointTuple

from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.saver import transcripts
from langgraph_compat.saver.arguments import config_of
from langgraph_compat.saver.serializer import Serializer
from langgraph_compat.storage import compacting, locks
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import ChannelHistory, Needs, StaleError
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.wire import codec, packed
from langgraph_compat.wire.postgres_form import belongs_inline, version_key
from langgraph_compat.wire.records import (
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
)

# Forks are told apart by a version's random part, so a program's `random.seed` must not reach it.
_random = random.SystemRandom().random


class Put(NamedTuple):
    """One call of `put`, with its arguments checked."""

    address: Address
    parent_id: str | None
    checkpoint: dict[str, Any]
    metadata: Metadata
    new_versions: ChannelVersions
    config: RunnableConfig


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
        return compacting.expand(link, records)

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
        return CheckpointTuple(
            config_of(*address),
            cast(Any, self._live_checkpoint(record)),
            cast(Any, record.metadata),
            config_of(*address[:2], record.parent_id) if record.parent_id else None,
            [(write.task_id, write.channel, loads(write.value, address, write.channel)) for write in record.writes],
        )

    def _live_checkpoint(self, record: CheckpointRecord) -> dict[str, Any]:
        stored, address, loads = record.checkpoint, record.address, self.serializer.loads
        if isinstance(stored, Stored):
            live = loads(stored, address, None)
            if not isinstance(live, dict) or not isinstance(live.get("channel_values"), dict):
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
            whole_value = compacting.Expander(link, address.thread_id, values)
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

    def put(self, put: Put) -> None:
        values, pointers = transcripts.replace_writes(put.checkpoint["channel_values"])
        checkpoint = {**put.checkpoint, "channel_values": values}
        if pointers:
            self.store.require_extra_tables("A transcript")

        def attempt(encoding: Encoding) -> None:
            encoding.needs.parent = put.parent_id is not None and builds_on_ancestors(checkpoint, put.metadata)
            stored = (
                self._for_postgres(put, checkpoint, encoding) if self.store.postgres else encoding.whole(checkpoint)
            )
            record = CheckpointRecord(put.address, put.parent_id, stored, put.metadata)

            def write(link: Link) -> None:
                if pointers:
                    transcripts.store(link, self.serializer, put.address, put.parent_id, pointers, put.new_versions)
                rows(link).put(record, encoding.needs)

            self.store.write(write, atomic=bool(pointers))

        self._write(put.address, put.parent_id, attempt)

    def _for_postgres(self, put: Put, checkpoint: dict[str, Any], encoding: Encoding) -> Checkpoint:
        versions, values = checkpoint["channel_versions"], dict[str, Value]()
        may_share = put.parent_id is not None and not encoding.in_full
        for channel, value in checkpoint["channel_values"].items():
            if self.serializer.is_transparent and belongs_inline(value):
                values[channel] = value
            elif may_share and channel in versions and channel not in put.new_versions and not _is_snapshot(value):
                encoding.needs.blobs[channel] = version_key(versions[channel])
            else:
                values[channel] = encoding.value(channel, value)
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


def _is_snapshot(value: Any) -> bool:
    return type(value).__name__ == "_DeltaSnapshot"


def builds_on_ancestors(checkpoint: Mapping[str, Any], metadata: Metadata) -> bool:
    # Even with a snapshot or no value yet: if the thread was just deleted, so were the writes that arrived first.
    return bool(metadata.get(DELTA_COUNTERS)) or any(map(_is_snapshot, checkpoint["channel_values"].values()))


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
