"""A thread's checkpoints, lineage and sizes without their values, and which ancestors each state is read from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import func, null, select

from langgraph_compat.db import paging, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.queries import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.reader import pieces
from langgraph_compat.wire import codec, compact, json_codec, postgres_document, sqlite_document
from langgraph_compat.wire.records import DELTA_COUNTERS, TASKS, Address, CheckpointRecord, Metadata, Serialized


class BlobKey(NamedTuple):
    namespace: str
    channel: str
    version: str


class Entry(NamedTuple):
    parent: Address | None
    metadata: Metadata
    size: int
    # Postgres: the blobs that the checkpoint would read, whether or not they exist.
    blobs: frozenset[BlobKey]


class WriteTotals(NamedTuple):
    rows: int
    size: int


def _checkpoints(tables: Tables) -> Any:
    row = tables.checkpoints.c
    versions = (
        tables.dialect.json_text_at(row.checkpoint, "channel_versions")
        if tables.dialect.stores_blobs_separately
        else null()
    )
    size = tables.dialect.stored_size(row.checkpoint) + tables.dialect.stored_size(row.metadata)
    columns = (
        row.checkpoint_ns,
        row.checkpoint_id,
        row.parent_checkpoint_id,
        tables.dialect.as_text(row.metadata),
    )
    return select(*columns, size, versions).where(sql.in_thread(tables.checkpoints))


def _writes(tables: Tables) -> Any:
    key = tables.writes.c.checkpoint_ns, tables.writes.c.checkpoint_id, tables.writes.c.channel
    totals = func.count(), func.sum(tables.dialect.stored_size(tables.write_data))
    return select(*key, *totals).where(sql.in_thread(tables.writes)).group_by(*key)


def _blobs(tables: Tables) -> Any:
    row = tables.blobs.c
    columns = row.checkpoint_ns, row.channel, row.version, tables.dialect.stored_size(row.blob)
    return select(*columns).where(sql.in_thread(tables.blobs))


def _blob_keys(namespace: str, versions: str | None) -> frozenset[BlobKey]:
    parsed = json_codec.parse(versions) if versions else None
    items = parsed.items() if isinstance(parsed, dict) else ()
    return frozenset(BlobKey(namespace, channel, postgres_document.version_key(version)) for channel, version in items)


class ThreadIndex:
    def __init__(self, conn: Connection, thread_id: str) -> None:
        self.conn = conn
        self.thread_id = thread_id
        self.checkpoints: dict[Address, Entry] = {}
        for ns, checkpoint_id, parent_id, metadata, size, versions in sorted(
            conn.run(_checkpoints, thread=thread_id), key=lambda row: row[:2]
        ):
            parent = Address(thread_id, ns, parent_id) if parent_id else None
            entry = Entry(parent, metadata_of(metadata), size, _blob_keys(ns, versions))
            self.checkpoints[Address(thread_id, ns, checkpoint_id)] = entry
        self.writes = defaultdict[Address, dict[str, WriteTotals]](dict)
        for ns, checkpoint_id, channel, count, size in conn.run(_writes, thread=thread_id):
            self.writes[Address(thread_id, ns, checkpoint_id)][channel] = WriteTotals(count, int(size))

    def by_namespace(self) -> dict[str, list[Address]]:
        """Oldest first."""
        found = defaultdict[str, list[Address]](list)
        for address in self.checkpoints:
            found[address.namespace].append(address)
        return found

    def blob_sizes(self) -> dict[BlobKey, int]:
        found = self.conn.run(_blobs, thread=self.thread_id) if self.conn.dialect.stores_blobs_separately else []
        return {BlobKey(*row[:3]): row[3] for row in found}

    def records(self, addresses: Iterable[Address]) -> Iterator[CheckpointRecord]:
        """These checkpoints as they are stored, a bounded page at a time."""
        wanted, start, size = list(addresses), 0, paging.FIRST_PAGE
        while start < len(wanted):
            page = self.conn.checkpoints.load(wanted[start : start + size])
            start, size = start + size, paging.next_page_size(size, page)
            yield from map(pieces.with_open_container, page)


# Channels that only schedule nodes. They are often empty, and are never rebuilt from writes.
SCHEDULING = ("branch:", "join:", "start:", "__")


class ChannelSummary(NamedTuple):
    """What a checkpoint stores. For one that is encrypted whole, only `counted` is known."""

    is_known: bool
    # Channels that LangGraph itself lists as rebuilt from ancestors' writes.
    counted: frozenset[str]
    versioned: frozenset[str] = frozenset()
    valued: frozenset[str] = frozenset()
    snapshots: frozenset[str] = frozenset()
    # Before format 4, a checkpoint's Sends are its parent's writes.
    borrows_sends: bool = False


def summary_of(record: CheckpointRecord) -> ChannelSummary:
    counters = record.metadata.get(DELTA_COUNTERS)
    counted = frozenset(counters if isinstance(counters, dict) else ())
    checkpoint = sqlite_document.split(record.checkpoint)
    if isinstance(checkpoint, Serialized):
        return ChannelSummary(False, counted)
    values = checkpoint.channel_values
    snapshots = frozenset(name for name, value in values.items() if codec.is_delta_snapshot(compact.peek(value)))
    return ChannelSummary(
        True, counted, frozenset(checkpoint.channel_versions), frozenset(values), snapshots, checkpoint.v < 4
    )


class AncestorDependencies:
    def __init__(self, index: ThreadIndex) -> None:
        self._index = index
        self._shapes: dict[Address, ChannelSummary] = {}
        self._rebuilt: dict[tuple[Address, str], bool] = {}

    def shape(self, address: Address) -> ChannelSummary:
        if address not in self._shapes:
            self.note(self._index.records([address]))
        return self._shapes.get(address, ChannelSummary(False, frozenset()))

    def note(self, records: Iterable[CheckpointRecord]) -> None:
        self._shapes.update((record.address, summary_of(record)) for record in records)

    def _parent(self, address: Address) -> Address | None:
        parent = self._index.checkpoints[address].parent
        return parent if parent in self._index.checkpoints else None

    def reason_to_keep_parent(self, address: Address, *, for_sends: bool = True) -> str | None:
        """The channel whose value here would change if the parent were deleted."""
        if (parent := self._parent(address)) is None:
            return None
        shape = self.shape(address)
        if for_sends and shape.borrows_sends and TASKS in self._index.writes[parent]:
            return TASKS
        if not shape.is_known:
            return min(shape.counted, default=None)
        empty = sorted(name for name in shape.versioned - shape.valued if not name.startswith(SCHEDULING))
        return next((name for name in empty if self._is_rebuilt(address, name)), None)

    def _is_rebuilt(self, address: Address, channel: str) -> bool:
        """Whether an empty channel is rebuilt from ancestors, or was simply cleared.

        LangGraph asks for the history of any empty reducer channel, listed or not. What gives one away
        is a write that the next checkpoint does not hold a value for, or a snapshot.
        """
        walked: dict[Address, None] = {}
        while (answer := self._rebuilt.get((address, channel))) is None and address not in walked:
            walked[address] = None
            shape, parent = self.shape(address), self._parent(address)
            if channel in shape.counted:
                answer = True
            elif parent is None or channel not in shape.versioned:
                answer = False
            elif channel in self._index.writes[parent] or channel in self.shape(parent).snapshots:
                answer = True
            elif channel in self.shape(parent).valued:
                answer = False
            else:
                address = parent
                continue
            break
        self._rebuilt.update(((visited, channel), bool(answer)) for visited in walked)
        return bool(answer)

    def with_ancestors(self, addresses: Iterable[Address]) -> set[Address]:
        """These checkpoints, and every ancestor that their state is read from.

        An ancestor's own Sends are no reason to keep its parent, or a thread of Sends could never be pruned.
        """
        wanted = set(addresses)
        kept, unchecked = set(wanted), list(wanted)
        while unchecked:
            parent = self._parent(address := unchecked.pop())
            if parent is None or parent in kept:
                continue
            if self.reason_to_keep_parent(address, for_sends=address in wanted):
                kept.add(parent)
                unchecked.append(parent)
        return kept
