"""A thread's shape: its checkpoints, lineage and sizes, without their values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import func, null, select

from langgraph_compat.storage import compacting, listing, sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import metadata_of
from langgraph_compat.storage.sql import stored_size
from langgraph_compat.storage.store import rows
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire import jsontext, postgres_form
from langgraph_compat.wire.records import Address, CheckpointRecord, Metadata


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
    versions = row.checkpoint.op("->>")(sql.constant("'channel_versions'")) if tables.postgres else null()
    size = stored_size(tables, row.checkpoint) + stored_size(tables, row.metadata)
    columns = (
        row.checkpoint_ns,
        row.checkpoint_id,
        row.parent_checkpoint_id,
        sql.as_text(tables, row.metadata),
    )
    return select(*columns, size, versions).where(sql.in_thread(tables.checkpoints))


def _writes(tables: Tables) -> Any:
    key = tables.writes.c.checkpoint_ns, tables.writes.c.checkpoint_id, tables.writes.c.channel
    totals = func.count(), func.sum(stored_size(tables, tables.write_data))
    return select(*key, *totals).where(sql.in_thread(tables.writes)).group_by(*key)


def _blobs(tables: Tables) -> Any:
    row = tables.blobs.c
    columns = row.checkpoint_ns, row.channel, row.version, stored_size(tables, row.blob)
    return select(*columns).where(sql.in_thread(tables.blobs))


def _blob_keys(namespace: str, versions: str | None) -> frozenset[BlobKey]:
    parsed = jsontext.parse(versions) if versions else None
    items = parsed.items() if isinstance(parsed, dict) else ()
    return frozenset(BlobKey(namespace, channel, postgres_form.version_key(version)) for channel, version in items)


class Outline:
    def __init__(self, link: Link, thread_id: str) -> None:
        self.link = link
        self.thread_id = thread_id
        self.checkpoints: dict[Address, Entry] = {}
        for ns, checkpoint_id, parent_id, metadata, size, versions in sorted(
            link.run(_checkpoints, thread=thread_id), key=lambda row: row[:2]
        ):
            parent = Address(thread_id, ns, parent_id) if parent_id else None
            entry = Entry(parent, metadata_of(metadata), size, _blob_keys(ns, versions))
            self.checkpoints[Address(thread_id, ns, checkpoint_id)] = entry
        self.writes = defaultdict[Address, dict[str, WriteTotals]](dict)
        for ns, checkpoint_id, channel, count, size in link.run(_writes, thread=thread_id):
            self.writes[Address(thread_id, ns, checkpoint_id)][channel] = WriteTotals(count, int(size))

    def by_namespace(self) -> dict[str, list[Address]]:
        """Oldest first."""
        found = defaultdict[str, list[Address]](list)
        for address in self.checkpoints:
            found[address.namespace].append(address)
        return found

    def blob_sizes(self) -> dict[BlobKey, int]:
        found = self.link.run(_blobs, thread=self.thread_id) if self.link.tables.postgres else []
        return {BlobKey(*row[:3]): row[3] for row in found}

    def records(self, addresses: Iterable[Address]) -> Iterator[CheckpointRecord]:
        """These checkpoints as they are stored, a bounded page at a time."""
        wanted, start, size = list(addresses), 0, listing.FIRST_PAGE
        while start < len(wanted):
            page = rows(self.link).load(wanted[start : start + size])
            start, size = start + size, listing.next_page_size(size, page)
            yield from map(compacting.apart, page)
