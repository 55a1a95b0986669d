"""A stored thread as a stream of records that depend on no database."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, TypeAlias

from sqlalchemy import select

from langgraph_compat.db import paging, sql, transcript_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.preloaded import rows_in_memory
from langgraph_compat.db.rows import in_order, metadata_of, serialized_of, write_of
from langgraph_compat.db.sql import Row
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.wire import codec, compact, postgres_document, sqlite_document
from langgraph_compat.wire.records import (
    TASKS,
    Address,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Serialized,
    ThreadItem,
    TranscriptEntry,
    Write,
    values_in,
    with_values,
)

_Item: TypeAlias = CheckpointRecord | LooseWrites
_parse_numbers_as_text = json.JSONDecoder(parse_float=str, parse_int=str).decode


def _send_writes(tables: Tables) -> Any:
    row = tables.writes.c
    statement = select(row.checkpoint_ns, row.checkpoint_id, *sql.write_columns(tables))
    return statement.where(sql.in_thread(tables.writes), row.channel == sql.constant(f"'{TASKS}'"))


class ParentSends:
    """Before format 4, Postgres keeps Sends only as writes of the parent. A record that travels has them itself.

    It lacks the key if they cannot be read, as encrypted ones cannot.
    This asks the database only if it meets an old checkpoint.
    """

    def __init__(self, conn: Connection, thread_id: str) -> None:
        self._conn, self._thread_id = conn, thread_id
        self._writes: dict[tuple[str, str], list[Write]] | None = None

    def gathered(self, record: CheckpointRecord) -> CheckpointRecord:
        checkpoint = record.checkpoint
        if (
            isinstance(checkpoint, Serialized)
            or checkpoint.v >= 4
            or not record.parent_id
            or checkpoint.fields.get("pending_sends")
        ):
            return record
        if self._writes is None:
            self._writes = defaultdict(list)
            for row in self._conn.run(_send_writes, thread=self._thread_id):
                self._writes[row[:2]].append(write_of(*row[2:]))
        stored = [w.value for w in in_order(self._writes.get((record.address.namespace, record.parent_id), []))]
        if not stored:
            return record
        sends = ThreadReader(self._conn, self._thread_id).values(stored)
        fields = dict(checkpoint.fields)
        if all(codec.is_readable(send.tag) for send in sends):
            fields["pending_sends"] = [codec.load(send) for send in sends]
        else:
            fields.pop("pending_sends", None)
        return replace(record, checkpoint=Checkpoint(fields, checkpoint.channel_values))


def read_thread(conn: Connection, thread_id: str, *, split: bool = True, expand: bool = True) -> Iterator[ThreadItem]:
    """Everything in a thread, by namespace and oldest first, then its transcripts. `conn` holds a snapshot.

    Without `expand`, compact values stay heads. Without `split`, a checkpoint that SQLite holds in one piece stays so.
    """
    conn.check_not_shared(thread_id)
    sends = ParentSends(conn, thread_id)
    try:
        stored = _with_writes(conn, thread_id)
        for item in _expanded(conn, stored) if expand else stored:
            if isinstance(item, CheckpointRecord):
                item = sends.gathered(item) if conn.backend.keeps_sends_on_parent else opened(item) if split else item
            yield item
    except DamagedDataError as error:
        if f"thread {thread_id!r}" in str(error):
            raise
        raise DamagedDataError(f"In thread {thread_id!r}: {error}") from None
    if rows_in_memory(conn, "transcripts", thread_id) == []:
        return
    if transcripts := transcript_queries.in_thread(conn, thread_id):
        yield from transcripts
        for page, _ in paging.pages(conn, "entries", thread_id):
            for namespace, transcript_id, seq, message_id, tag, data, _ in page:
                yield TranscriptEntry(thread_id, namespace, transcript_id, seq, message_id, serialized_of(tag, data))


def opened(record: CheckpointRecord) -> CheckpointRecord:
    """The record with its values apart, unless only the user's serializer can open it."""
    if isinstance(record.checkpoint, Checkpoint):
        return record
    checkpoint = sqlite_document.split(record.checkpoint)
    return CheckpointRecord(record.address, record.parent_id, checkpoint, record.metadata, record.writes)


def _with_writes(conn: Connection, thread_id: str) -> Iterator[_Item]:
    after: Row = ()
    for page, is_last in paging.pages(conn, "checkpoints", thread_id):
        until = () if is_last else page[-1][:2]
        # Both come in the database's order, which its collation decides, so only equality is tested here.
        stored = {row[:2] for row in page}
        groups = _write_groups(conn, thread_id, after, until)
        group = next(groups, None)
        for row, checkpoint in zip(page, _checkpoints(conn, thread_id, page), strict=True):
            while group is not None and group.address[1:] not in stored:
                yield group
                group = next(groups, None)
            address, writes = Address(thread_id, row[0], row[1]), tuple[Write, ...]()
            if group is not None and group.address == address:
                writes, group = group.writes, next(groups, None)
            yield CheckpointRecord(address, row[2], checkpoint, metadata_of(row[5]), writes)
        if group is not None:
            yield group
            yield from groups
        after = until


def _write_groups(conn: Connection, thread_id: str, after: Row, until: Row) -> Iterator[LooseWrites]:
    rows = (row for page, _ in paging.pages(conn, "writes", thread_id, after, until) for row in page)
    for key, group in groupby(rows, lambda row: row[:2]):
        writes = [Write(row[4], row[2], row[3], row[5], serialized_of(row[6], row[7])) for row in group]
        yield LooseWrites(Address(thread_id, *key), in_order(writes))


def _checkpoints(conn: Connection, thread_id: str, page: list[Row]) -> Iterator[Checkpoint | Serialized]:
    if not conn.backend.stores_blobs_separately:
        for row in page:
            stored = serialized_of(row[3], row[4])
            yield sqlite_document.split(stored) if stored.tag in sqlite_document.CONTAINER_TAGS else stored
        return
    # Most blobs are shared with the checkpoint before, and are fetched once.
    keys = [_blob_keys(row[0], row[4]) for row in page]
    new = [key for own, before in zip(keys, [{}, *keys], strict=False) for key in own if key not in before]
    fetched = paging.blobs(conn, thread_id, new)
    held: dict[tuple[str, str, str], Serialized | None] = {}
    for row, own in zip(page, keys, strict=True):
        held = {key: held[key] if key in held else _blob(next(fetched)) for key in own}
        blobs = [(key[1], value) for key, value in held.items() if value is not None]
        checkpoint = postgres_document.from_rows(row[4], blobs)
        conn.backend.check_blobs(Address(thread_id, *row[:2]), checkpoint, metadata_of(row[5]), blobs)
        yield checkpoint


def _blob(row: Row | None) -> Serialized | None:
    return None if row is None else serialized_of(*row)


def _blob_keys(namespace: str, document: str) -> dict[tuple[str, str, str], None]:
    # Numbers stay as Postgres printed them, which is how a blob is looked up.
    fields = _parse_numbers_as_text(document)
    versions = fields.get("channel_versions") if isinstance(fields, dict) else None
    found = versions.items() if isinstance(versions, dict) else ()
    return {(namespace, channel, str(version)): None for channel, version in found}


def _expanded_size(item: _Item) -> int:
    size = (
        len(item.checkpoint.data) if isinstance(item, CheckpointRecord) and type(item.checkpoint) is Serialized else 0
    )
    for _, value in values_in(item):
        if isinstance(value, Serialized):
            head = compact.read_head(value.data) if value.tag in compact.TAGS else None
            size += head.size if isinstance(head, compact.Head) else len(value.data)
    return size


def _compact_values(item: _Item) -> list[Serialized]:
    return [value for _, value in values_in(item) if compact.is_compact(value)]


def _expanded(conn: Connection, items: Iterator[_Item]) -> Iterator[_Item]:
    """From the first compact value on, items go in batches that fetch their pieces together."""
    for first in items:
        if not _compact_values(first):
            yield first
            continue
        for batch in paging.batches(chain([first], items), _expanded_size):
            values = [value for item in batch for value in _compact_values(item)]
            resolver = ThreadReader(conn, first.address.thread_id).resolver(values)
            yield from (with_resolved_values(item, resolver) for item in batch)


def with_resolved_values(item: _Item, resolver: Callable[[Serialized], Serialized]) -> _Item:
    if isinstance(item, CheckpointRecord):
        return with_values(item, lambda _, value: resolver(value))
    return LooseWrites(item.address, tuple(write._replace(value=resolver(write.value)) for write in item.writes))
