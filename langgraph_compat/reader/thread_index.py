"""A thread's checkpoints, lineage and sizes without their values, and which ancestors each state is read from."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import func, select

from langgraph_compat.db import paging, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import SerializationError
from langgraph_compat.reader import pieces
from langgraph_compat.wire import codec, compact, json_codec, postgres_document, sqlite_document
from langgraph_compat.wire.language import MARK, language_of
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    TASKS,
    Address,
    BlobKey,
    CheckpointRecord,
    Metadata,
    Serialized,
    Version,
    updates_in,
)

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer


class Entry(NamedTuple):
    parent: Address | None
    metadata: Metadata
    size: int
    # Postgres: the blobs that the checkpoint would read, whether or not they exist.
    blobs: frozenset[BlobKey]


class WriteTotals(NamedTuple):
    rows: int
    size: int


def _checkpoints(tables: Tables, listed: bool) -> Any:
    row = tables.checkpoints.c
    size = tables.dialect.stored_size(row.checkpoint) + tables.dialect.stored_size(row.metadata)
    columns = (
        row.checkpoint_ns,
        row.checkpoint_id,
        row.parent_checkpoint_id,
        tables.dialect.as_text(row.metadata),
    )
    statement = select(*columns, size, tables.backend.blob_versions(tables))
    if listed:
        return statement.where(sql.in_namespace(tables.checkpoints), tables.dialect.one_of(row.checkpoint_id, "ids"))
    return statement.where(sql.in_thread(tables.checkpoints))


def _parents(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, row.checkpoint_id, row.parent_checkpoint_id).where(
        sql.in_thread(tables.checkpoints)
    )


def parents_in(conn: Connection, thread_id: str) -> dict[Address, Address | None]:
    return {
        Address(thread_id, ns, checkpoint_id): Address(thread_id, ns, parent_id) if parent_id else None
        for ns, checkpoint_id, parent_id in conn.run(_parents, thread=thread_id)
    }


def ids_by_namespace(addresses: Iterable[Address]) -> Iterator[dict[str, str]]:
    """The parameters of one statement for each namespace."""
    for (thread_id, ns), group in groupby(sorted(addresses), lambda address: address[:2]):
        yield {"thread": thread_id, "ns": ns, "ids": sql.json_text([address.checkpoint_id for address in group])}


def _writes(tables: Tables) -> Any:
    key = tables.writes.c.checkpoint_ns, tables.writes.c.checkpoint_id, tables.writes.c.channel
    totals = func.count(), func.sum(tables.dialect.stored_size(tables.write_data))
    return select(*key, *totals).where(sql.in_thread(tables.writes)).group_by(*key)


def _blob_keys(namespace: str, versions: str | None) -> frozenset[BlobKey]:
    parsed = json_codec.parse(versions) if versions else None
    items = parsed.items() if isinstance(parsed, dict) else ()
    return frozenset(BlobKey(namespace, channel, postgres_document.version_key(version)) for channel, version in items)


class ThreadIndex:
    def __init__(self, conn: Connection, thread_id: str, only: Collection[Address] | None = None) -> None:
        """With `only`, it has those checkpoints and no writes."""
        self.conn = conn
        self.thread_id = thread_id
        self.checkpoints: dict[Address, Entry] = {}
        if only is None:
            rows = conn.run(_checkpoints, False, thread=thread_id)
        else:
            rows = [row for params in ids_by_namespace(only) for row in conn.run(_checkpoints, True, **params)]
        for ns, checkpoint_id, parent_id, metadata, size, versions in sorted(rows, key=lambda row: row[:2]):
            parent = Address(thread_id, ns, parent_id) if parent_id else None
            entry = Entry(parent, metadata_of(metadata), size, _blob_keys(ns, versions))
            self.checkpoints[Address(thread_id, ns, checkpoint_id)] = entry
        self.writes = defaultdict[Address, dict[str, WriteTotals]](dict)
        for ns, checkpoint_id, channel, count, size in conn.run(_writes, thread=thread_id) if only is None else ():
            self.writes[Address(thread_id, ns, checkpoint_id)][channel] = WriteTotals(count, int(size))

    def by_namespace(self) -> dict[str, list[Address]]:
        """Oldest first."""
        found = defaultdict[str, list[Address]](list)
        for address in self.checkpoints:
            found[address.namespace].append(address)
        return found

    def blob_sizes(self) -> dict[BlobKey, int]:
        return self.conn.backend.blob_sizes(self.thread_id)

    def records(self, addresses: Iterable[Address]) -> Iterator[CheckpointRecord]:
        """These checkpoints as they are stored, a bounded page at a time."""
        for page in paging.checkpoint_pages(self.conn, list(addresses)):
            yield from map(pieces.with_open_container, self.conn.backend.load_unchecked(page))


# Channels that only schedule nodes. They are often empty, and are never rebuilt from writes.
SCHEDULING = ("branch:", "join:", "start:", "__")


class ChannelSummary(NamedTuple):
    """What a checkpoint stores. For one that is encrypted whole, only `counted` is known."""

    is_known: bool
    # Channels that LangGraph itself lists as rebuilt from ancestors' writes.
    counted: frozenset[str]
    versions: Mapping[str, Version] = {}
    valued: frozenset[str] = frozenset()
    snapshots: frozenset[str] = frozenset()
    # Before format 4, a checkpoint's Sends are its parent's writes.
    borrows_sends: bool = False
    is_js: bool = False
    is_by_stock_js: bool = False


def summary_of(record: CheckpointRecord) -> ChannelSummary:
    counters = record.metadata.get(DELTA_COUNTERS)
    counted = frozenset(counters if isinstance(counters, dict) else ())
    checkpoint = sqlite_document.split(record.checkpoint)
    if isinstance(checkpoint, Serialized):
        return ChannelSummary(False, counted)
    values = checkpoint.channel_values
    snapshots = frozenset(name for name, value in values.items() if codec.is_delta_snapshot(compact.peek(value)))
    is_js = language_of(replace(record, checkpoint=checkpoint)) == "js"
    is_by_stock_js = is_js and MARK not in checkpoint.fields
    return ChannelSummary(
        True,
        counted,
        checkpoint.channel_versions,
        frozenset(values),
        snapshots,
        checkpoint.v < 4,
        is_js,
        is_by_stock_js,
    )


class AncestorDependencies:
    """With a `serializer` that has the key, it sees into checkpoints that are encrypted whole."""

    def __init__(self, index: ThreadIndex, serializer: "Serializer | None" = None) -> None:
        self._index, self._serializer = index, serializer
        self._addresses = list(index.checkpoints)
        self._shapes: dict[Address, ChannelSummary] = {}
        self._rebuilt: dict[tuple[Address, str], bool] = {}
        self._page_size = 1

    def shape(self, address: Address) -> ChannelSummary:
        if address not in self._shapes and address in self._index.checkpoints:
            # Walks lead to older checkpoints, so a long one reads further and further ahead.
            end = bisect_right(self._addresses, address)
            page = self._addresses[max(0, end - self._page_size) : end]
            self._page_size = min(self._page_size + 1 + self._page_size // 2, 256)
            for record in self._index.records(a for a in page if a not in self._shapes):
                self._shapes[record.address] = summary_of(self._opened(record))
        return self._shapes.get(address, ChannelSummary(False, frozenset()))

    def _opened(self, record: CheckpointRecord) -> CheckpointRecord:
        if self._serializer is not None and isinstance(record.checkpoint, Serialized):
            with suppress(SerializationError):  # it is under another key
                return replace(record, checkpoint=self._serializer.open(record.checkpoint, record.address))
        return record

    def parent(self, address: Address) -> Address | None:
        parent = self._index.checkpoints[address].parent
        return parent if parent in self._index.checkpoints else None

    def is_uncertain(self, address: Address) -> bool:
        """Whether neither its values nor LangGraph's counters show which snapshots it holds."""
        shape, source = self.shape(address), self._index.checkpoints[address].metadata.get("source")
        return not shape.is_known and not shape.counted and source != "loop"

    def stored_channels(self, address: Address, channels: frozenset[str]) -> frozenset[str]:
        """Those of the delta channels whose history ends here. A snapshot takes its channel off the counters."""
        if (shape := self.shape(address)).is_known:
            return channels & shape.valued
        return frozenset() if self.is_uncertain(address) else channels - shape.counted

    def rebuilt_channels(self, address: Address) -> frozenset[str]:
        """The channels whose value here is read from ancestors."""
        if not (shape := self.shape(address)).is_known:
            while self.is_uncertain(address) and (parent := self.parent(address)) and parent < address:
                address = parent
            return self.shape(address).counted
        metadata = self._index.checkpoints[address].metadata
        # Old releases of LangGraph.js gave a written DeltaChannel no version.
        written = set(shape.versions).union(name for name in shape.counted if updates_in(metadata, name))
        empty = (name for name in written - shape.valued if name in shape.counted or not name.startswith(SCHEDULING))
        return frozenset(name for name in empty if self._is_rebuilt(address, name))

    def reason_to_keep_parent(self, address: Address) -> str | None:
        """The channel whose value here would change if the parent were deleted."""
        if (parent := self.parent(address)) is None:
            return None
        if self.shape(address).borrows_sends and TASKS in self._index.writes[parent]:
            return TASKS
        return min(self.rebuilt_channels(address), default=None)

    def _is_rebuilt(self, address: Address, channel: str) -> bool:
        """Whether an empty channel is rebuilt from ancestors, or was simply cleared.

        LangGraph asks for the history of any empty reducer channel, listed or not. What gives one away
        is a write that the next checkpoint does not hold a value for, or a snapshot.
        """
        walked: dict[Address, None] = {}
        while (answer := self._rebuilt.get((address, channel))) is None and address not in walked:
            walked[address] = None
            shape, parent = self.shape(address), self.parent(address)
            if channel in shape.counted:
                answer = True
            elif parent is None or channel not in shape.versions:
                answer = False
            elif channel in self._index.writes[parent] or channel in self.shape(parent).snapshots:
                answer = True
            elif channel in self.shape(parent).valued:
                # Clearing a channel gives it a new version. This finds a snapshot in a custom serializer's bytes.
                answer = self.shape(parent).versions.get(channel) == shape.versions[channel]
            else:
                address = parent
                continue
            break
        self._rebuilt.update(((visited, channel), bool(answer)) for visited in walked)
        return bool(answer)
