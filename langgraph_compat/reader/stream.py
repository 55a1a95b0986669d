"""A stored thread as a stream of records that depend on no database."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import TypeAlias

from langgraph_compat.backends.bulk import SENDS, BulkReader, TableRows
from langgraph_compat.db import paging, transcript_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.paging import ThreadRows
from langgraph_compat.db.rows import in_order, metadata_of, serialized_of
from langgraph_compat.db.sql import Row
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.reader.pieces import PieceResolver
from langgraph_compat.wire import codec, compact
from langgraph_compat.wire.records import (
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


def read_thread(
    conn: Connection, thread_id: str, *, split: bool = True, expand: bool = True, loaded: TableRows | None = None
) -> Iterator[ThreadItem]:
    """Everything in a thread, by namespace and oldest first, then its transcripts. `conn` holds a snapshot.

    Without `expand`, compact values stay heads. Without `split`, a checkpoint that is stored as one value stays one.
    `loaded` has the thread's rows, if they were fetched together with those of other threads.
    """
    conn.check_not_shared(thread_id)
    rows = ThreadRows(conn, thread_id, loaded)
    reader = conn.backend.bulk_reader()(rows)
    try:
        stored = _with_writes(rows, reader, split)
        for item in _expanded(rows, stored) if expand else stored:
            yield _with_parent_sends(rows, reader, item) if isinstance(item, CheckpointRecord) else item
    except DamagedDataError as error:
        raise error.in_thread(thread_id) from None
    if (loaded is None or loaded.get("transcripts")) and (transcripts := transcript_queries.in_thread(conn, thread_id)):
        yield from transcripts
        for page, _ in rows.pages("entries"):
            for namespace, transcript_id, seq, message_id, tag, data, _ in page:
                yield TranscriptEntry(thread_id, namespace, transcript_id, seq, message_id, serialized_of(tag, data))


def _with_parent_sends(rows: ThreadRows, reader: BulkReader, record: CheckpointRecord) -> CheckpointRecord:
    """A checkpoint before format 4 travels with its Sends, or without the key if they cannot be read."""
    checkpoint = record.checkpoint
    if isinstance(checkpoint, Serialized) or checkpoint.v >= 4 or not record.parent_id or checkpoint.fields.get(SENDS):
        return record
    if not (stored := reader.parent_sends(record)):
        return record
    sends, fields = list(map(_resolver(rows, stored), stored)), dict(checkpoint.fields)
    if all(codec.is_readable(send.tag) for send in sends):
        fields[SENDS] = [codec.load(send) for send in sends]
    else:
        fields.pop(SENDS, None)
    return replace(record, checkpoint=Checkpoint(fields, checkpoint.channel_values))


def _with_writes(rows: ThreadRows, reader: BulkReader, split: bool) -> Iterator[_Item]:
    after: Row = ()
    for page, is_last in rows.pages("checkpoints"):
        until = () if is_last else page[-1][:2]
        # Checkpoints and writes are sorted by the database's collation, so their keys are only tested for equality.
        stored = {row[:2] for row in page}
        groups = _write_groups(rows, after, until)
        group = next(groups, None)
        for row, checkpoint in zip(page, reader.checkpoints(page, split), strict=True):
            while group is not None and group.address[1:] not in stored:
                yield group
                group = next(groups, None)
            address, writes = Address(rows.thread_id, row[0], row[1]), tuple[Write, ...]()
            if group is not None and group.address == address:
                writes, group = group.writes, next(groups, None)
            yield CheckpointRecord(address, row[2], checkpoint, metadata_of(row[5]), writes)
        if group is not None:
            yield group
            yield from groups
        after = until


def _write_groups(rows: ThreadRows, after: Row, until: Row) -> Iterator[LooseWrites]:
    found = (row for page, _ in rows.pages("writes", after, until) for row in page)
    for key, group in groupby(found, lambda row: row[:2]):
        writes = [Write(row[4], row[2], row[3], row[5], serialized_of(row[6], row[7])) for row in group]
        yield LooseWrites(Address(rows.thread_id, *key), in_order(writes))


def _resolver(rows: ThreadRows, values: list[Serialized]) -> PieceResolver:
    loaded = rows.loaded.get("pieces", ()) if rows.loaded else ()
    known = {piece_id: data for piece_id, data, _ in loaded if isinstance(data, bytes)}
    return PieceResolver(rows.conn, rows.thread_id, values, known)


def expanded_size(item: _Item) -> int:
    """The bytes of an item's values once the compact ones are whole."""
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


def _expanded(rows: ThreadRows, items: Iterator[_Item]) -> Iterator[_Item]:
    """From the first compact value on, items go in batches that fetch their pieces together."""
    for first in items:
        if not _compact_values(first):
            yield first
            continue
        for batch in paging.batches(chain([first], items), expanded_size):
            values = [value for item in batch for value in _compact_values(item)]
            resolver = _resolver(rows, values)
            yield from (with_resolved_values(item, resolver) for item in batch)


def with_resolved_values(item: _Item, resolver: Callable[[Serialized], Serialized]) -> _Item:
    if isinstance(item, CheckpointRecord):
        return with_values(item, lambda _, value: resolver(value))
    return LooseWrites(item.address, tuple(write._replace(value=resolver(write.value)) for write in item.writes))
