"""A stored thread as a stream of records that depend on no database."""

import json
from collections.abc import Iterator
from itertools import chain, groupby
from typing import TypeAlias

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.storage import compacting, transcript_rows
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import in_order, metadata_of, stored_of
from langgraph_compat.storage.sql import Row
from langgraph_compat.storage.transfer import paging
from langgraph_compat.storage.transfer.sends import ParentSends
from langgraph_compat.wire import postgres_form, whole
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Stored,
    ThreadItem,
    TranscriptEntry,
    Write,
    values_in,
    with_values,
)

_Item: TypeAlias = CheckpointRecord | LooseWrites
_parse_numbers_as_text = json.JSONDecoder(parse_float=str, parse_int=str).decode


def read_thread(link: Link, thread_id: str, *, split: bool = True) -> Iterator[ThreadItem]:
    """Everything in a thread, by namespace and oldest first, then its transcripts. `link` holds a snapshot.

    Compact values are expanded. Without `split`, a checkpoint that SQLite holds in one piece stays so.
    """
    link.check_not_shared(thread_id)
    sends = ParentSends(link, thread_id)
    try:
        for item in _expanded(link, _with_writes(link, thread_id)):
            if isinstance(item, CheckpointRecord):
                item = sends.gathered(item) if link.tables.postgres else opened(item) if split else item
            yield item
    except DamagedDataError as error:
        if f"thread {thread_id!r}" in str(error):
            raise
        raise DamagedDataError(f"In thread {thread_id!r}: {error}") from None
    if transcripts := transcript_rows.in_thread(link, thread_id):
        yield from transcripts
        for page, _ in paging.pages(link, "entries", thread_id):
            for namespace, transcript_id, seq, message_id, tag, data, _ in page:
                yield TranscriptEntry(thread_id, namespace, transcript_id, seq, message_id, stored_of(tag, data))


def opened(record: CheckpointRecord) -> CheckpointRecord:
    """The record with its values apart, unless only the user's serializer can open it."""
    if isinstance(record.checkpoint, Checkpoint):
        return record
    checkpoint = whole.split(record.checkpoint)
    return CheckpointRecord(record.address, record.parent_id, checkpoint, record.metadata, record.writes)


def _with_writes(link: Link, thread_id: str) -> Iterator[_Item]:
    after: Row = ()
    for page, is_last in paging.pages(link, "checkpoints", thread_id):
        until = () if is_last else page[-1][:2]
        # Both come in the database's order, which its collation decides, so only equality is tested here.
        stored = {row[:2] for row in page}
        groups = _write_groups(link, thread_id, after, until)
        group = next(groups, None)
        for row, checkpoint in zip(page, _checkpoints(link, thread_id, page), strict=True):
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


def _write_groups(link: Link, thread_id: str, after: Row, until: Row) -> Iterator[LooseWrites]:
    rows = (row for page, _ in paging.pages(link, "writes", thread_id, after, until) for row in page)
    for key, group in groupby(rows, lambda row: row[:2]):
        writes = [Write(row[4], row[2], row[3], row[5], stored_of(row[6], row[7])) for row in group]
        yield LooseWrites(Address(thread_id, *key), in_order(writes))


def _checkpoints(link: Link, thread_id: str, page: list[Row]) -> Iterator[Checkpoint | Stored]:
    if not link.tables.postgres:
        for row in page:
            stored = stored_of(row[3], row[4])
            yield whole.split(stored) if stored.tag == whole.APART_TAG else stored
        return
    # Most blobs are shared with the checkpoint before, and are fetched once.
    keys = [_blob_keys(row[0], row[4]) for row in page]
    new = [key for own, before in zip(keys, [{}, *keys], strict=False) for key in own if key not in before]
    fetched = paging.blobs(link, thread_id, new)
    held: dict[tuple[str, str, str], Stored | None] = {}
    for row, own in zip(page, keys, strict=True):
        held = {key: held[key] if key in held else _blob(next(fetched)) for key in own}
        yield postgres_form.from_rows(row[4], [(key[1], value) for key, value in held.items() if value is not None])


def _blob(row: Row | None) -> Stored | None:
    return None if row is None else stored_of(*row)


def _blob_keys(namespace: str, document: str) -> dict[tuple[str, str, str], None]:
    # Numbers stay as Postgres printed them, which is how a blob is looked up.
    fields = _parse_numbers_as_text(document)
    versions = fields.get("channel_versions") if isinstance(fields, dict) else None
    found = versions.items() if isinstance(versions, dict) else ()
    return {(namespace, channel, str(version)): None for channel, version in found}


def _expanded_size(item: _Item) -> int:
    size = len(item.checkpoint.data) if isinstance(item, CheckpointRecord) and type(item.checkpoint) is Stored else 0
    for _, value in values_in(item):
        if isinstance(value, Stored):
            head = tree.read_head(value.data) if value.tag == tree.TAG else None
            size += head.size if isinstance(head, tree.Head) else len(value.data)
    return size


def _compact_values(item: _Item) -> list[Stored]:
    return [value for _, value in values_in(item) if tree.is_compact(value)]


def _expanded(link: Link, items: Iterator[_Item]) -> Iterator[_Item]:
    """From the first compact value on, items go in batches that fetch their pieces together."""
    for first in items:
        if not _compact_values(first):
            yield first
            continue
        for batch in paging.batches(chain([first], items), _expanded_size):
            compact = [value for item in batch for value in _compact_values(item)]
            expander = compacting.Expander(link, first.address.thread_id, compact)
            yield from (_with_whole_values(item, expander) for item in batch)


def _with_whole_values(item: _Item, expander: compacting.Expander) -> _Item:
    if isinstance(item, CheckpointRecord):
        return with_values(item, lambda _, value: expander(value))
    return LooseWrites(item.address, tuple(write._replace(value=expander(write.value)) for write in item.writes))
