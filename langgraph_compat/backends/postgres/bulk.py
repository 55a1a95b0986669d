"""Whole threads in Postgres, where a checkpoint is a JSONB document and its values are blobs that it shares."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeAlias

from sqlalchemy import select

from langgraph_compat.backends.bulk import (
    SENDS,
    BulkReader,
    BulkWriter,
    EncodeValue,
    Lose,
    TableRows,
    with_values_apart,
)
from langgraph_compat.backends.postgres import losses, reads
from langgraph_compat.backends.postgres.blob_versions import BlobVersions
from langgraph_compat.db import paging, sql
from langgraph_compat.db.rows import in_order, metadata_of, serialized_of, write_of
from langgraph_compat.db.sql import Row
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import codec, postgres_document
from langgraph_compat.wire.records import TASKS, Address, Checkpoint, CheckpointRecord, Serialized, Value, Write

# A blob's namespace, channel and version.
_BlobKey: TypeAlias = tuple[str, str, str]

_parse_numbers_as_text = json.JSONDecoder(parse_float=str, parse_int=str).decode
_NOT_IN_JSONB = re.compile("[\0\ud800-\udfff]")
_METADATA = "(metadata)"
# The first bytes of msgpack's containers, extensions and byte strings.
_NOT_PRIMITIVE = frozenset([*range(0x80, 0xA0), *range(0xC4, 0xCA), *range(0xD4, 0xD9), *range(0xDC, 0xE0)])
_OTHER_SENDS = (
    "a checkpoint of a format below 4 whose Sends are not those that its parent wrote, which is where "
    "Postgres savers look for them"
)


def _send_writes(tables: Tables) -> Any:
    row = tables.writes.c
    statement = select(row.checkpoint_ns, row.checkpoint_id, *sql.write_columns(tables))
    return statement.where(sql.in_thread(tables.writes), row.channel == sql.constant(f"'{TASKS}'"))


def _blob_keys(namespace: str, document: str) -> dict[_BlobKey, None]:
    # A blob is looked up by its version as Postgres prints it, so numbers stay text.
    fields = _parse_numbers_as_text(document)
    versions = fields.get("channel_versions") if isinstance(fields, dict) else None
    found = versions.items() if isinstance(versions, dict) else ()
    return {(namespace, channel, str(version)): None for channel, version in found}


class PostgresBulkReader(BulkReader):
    def checkpoints(self, page: list[Row], split: bool) -> Iterator[Checkpoint | Serialized]:
        # Most blobs are shared with the checkpoint before, and are fetched once.
        keys = [_blob_keys(row[0], row[4]) for row in page]
        new = [key for own, before in zip(keys, [{}, *keys], strict=False) for key in own if key not in before]
        fetched = (row and serialized_of(*row) for row in self._blobs(new))
        held: dict[_BlobKey, Any] = {}
        for row, own in zip(page, keys, strict=True):
            held = {key: held[key] if key in held else next(fetched) for key in own}
            blobs = [(key[1], value) for key, value in held.items() if value is not None]
            checkpoint = postgres_document.from_rows(row[4], blobs)
            losses.check(self.rows.conn, Address(self.rows.thread_id, *row[:2]), checkpoint, metadata_of(row[5]), blobs)
            yield checkpoint

    def _blobs(self, keys: Sequence[_BlobKey]) -> Iterator[Row | None]:
        """For each key in turn, the tag and bytes of its blob if it has one."""
        if self.rows.loaded is not None:
            yield from map({row[:3]: row[3:5] for row in self.rows.loaded["blobs"]}.get, keys)
            return

        def fetch(numbers: Iterable[int], largest: int | None) -> dict[int, Row]:
            if not (
                wanted := [{"n": n, "ns": keys[n][0], "channel": keys[n][1], "version": keys[n][2]} for n in numbers]
            ):
                return {}
            place = {"thread": self.rows.thread_id, "keys": sql.json_text(wanted)}
            return {row[0]: row[1:] for row in self.rows.conn.run(reads.numbered_blobs, largest, **place)}

        for start in range(0, len(keys), 4 * paging.PAGE_ROWS):
            numbers = range(start, min(start + 4 * paging.PAGE_ROWS, len(keys)))
            small = fetch(numbers, paging.SMALL_VALUE)
            sizes = [(n, small[n][-1] if n in small else 0) for n in numbers]
            for run in paging.batches(sizes, lambda sized: sized[1]):
                large = fetch([n for n, size in run if size > paging.SMALL_VALUE], None)
                for n, _ in run:
                    yield row[:2] if (row := large.get(n) or small.get(n)) else None

    def parent_sends(self, record: CheckpointRecord) -> list[Serialized]:
        return [write.value for write in in_order(self._send_writes[record.address.namespace, record.parent_id])]

    @cached_property
    def _send_writes(self) -> dict[Row, list[Write]]:
        """By namespace and checkpoint id. One statement serves the thread, and only a thread with an old checkpoint."""
        writes = defaultdict(list)
        for row in self.rows.conn.run(_send_writes, thread=self.rows.thread_id):
            writes[row[:2]].append(write_of(*row[2:]))
        return writes


class PostgresBulkWriter(BulkWriter):
    # The channels of the last shaped record whose blobs no earlier record had.
    _new_blobs: set[str]

    @cached_property
    def _versions(self) -> BlobVersions:
        return BlobVersions()

    def close(self) -> None:
        self._versions.close()

    def shaped(self, record: CheckpointRecord, is_js: bool) -> CheckpointRecord:
        record = with_values_apart(record)
        if isinstance(checkpoint := record.checkpoint, Checkpoint):
            if checkpoint.v < 4:
                checkpoint = self._with_sends_placed(checkpoint, self._inherited_sends(record))
            placed = _all_as_blobs(checkpoint) if self.recoding.hides else _with_primitives_inline(checkpoint, is_js)
            checkpoint, self._new_blobs = self._versions.distinct(record.address, placed)
        metadata = self._for_jsonb(record.metadata)
        return CheckpointRecord(record.address, record.parent_id, checkpoint, metadata, record.writes)

    def _with_sends_placed(self, checkpoint: Checkpoint, inherited: list[Serialized]) -> Checkpoint:
        if SENDS not in checkpoint.fields:
            return checkpoint
        sends, of_parent = checkpoint.fields[SENDS] or [], list(map(codec.load, inherited))
        if sends == of_parent:
            return checkpoint
        if inherited:
            self.lose(TASKS, _OTHER_SENDS)
            return Checkpoint(checkpoint.fields | {SENDS: sends or of_parent}, checkpoint.channel_values)
        # The parent is gone, so the Sends take the form that LangGraph gives them when it reads this format.
        versions = {**checkpoint.channel_versions, TASKS: max(checkpoint.channel_versions.values(), default=1)}
        is_json = any(type(value) is Serialized and value.tag == "json" for value in checkpoint.channel_values.values())
        values = {**checkpoint.channel_values, TASKS: codec.dump("json" if is_json else "msgpack", sends)}
        return Checkpoint({**checkpoint.fields, SENDS: [], "channel_versions": versions}, values)

    def _for_jsonb(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return {self._for_jsonb(key): self._for_jsonb(item) for key, item in value.items()}
        if kind is list:
            return [self._for_jsonb(item) for item in value]
        if kind is int or (kind is str and value.isascii() and "\0" not in value):
            return value
        if postgres_document.survives_jsonb(value):
            return value
        if kind is str:
            self.lose(_METADATA, "a NUL or an unpaired surrogate, which Postgres cannot store and would drop")
            return _NOT_IN_JSONB.sub("", value)
        if not math.isfinite(value):
            self.lose(_METADATA, "NaN or an infinity, which Postgres would store as null")
            return None
        return int(Decimal(repr(value))) if value else 0.0  # the same number, as JSONB prints it

    def rows(self, record: CheckpointRecord, encode: EncodeValue) -> TableRows:
        stored = self._without_parent_sends(record)
        row, blobs = self.backend.rows_of(self._with_document_sealed(stored) if self.recoding.hides else stored)
        if isinstance(record.checkpoint, Serialized):
            self.needs_our_saver = True
        else:
            new = self._new_blobs
            blobs = [(*blob[:4], *encode(blob[2], Serialized(*blob[4:]))) for blob in blobs if blob[2] in new]
        return {"checkpoints": [row], "blobs": blobs}

    def _without_parent_sends(self, record: CheckpointRecord) -> CheckpointRecord:
        """A read finds an old checkpoint's Sends among its parent's writes, so they are not stored twice."""
        checkpoint = record.checkpoint
        if isinstance(checkpoint, Serialized) or not (sends := checkpoint.fields.get(SENDS)) or checkpoint.v >= 4:
            return record
        if sends != list(map(codec.load, self._inherited_sends(record))):
            return record
        return replace(record, checkpoint=Checkpoint(checkpoint.fields | {SENDS: []}, checkpoint.channel_values))

    def _with_document_sealed(self, record: CheckpointRecord) -> CheckpointRecord:
        """A value with no version gets no blob, so it passes through the target's serializer here."""
        if isinstance(checkpoint := record.checkpoint, Serialized):
            return replace(record, checkpoint=self.recoding.sealed_checkpoint(checkpoint))
        self._refuse_plain_sends(record)
        versions = checkpoint.channel_versions
        values: dict[str, Value] = {
            name: value if name in versions else self.recoding.sealed(name, codec.as_serialized(value))
            for name, value in checkpoint.channel_values.items()
        }
        return replace(record, checkpoint=Checkpoint(checkpoint.fields, values))

    @staticmethod
    def would_split(whole: Checkpoint | Serialized) -> bool:
        return isinstance(whole, Checkpoint) or whole.tag != "pickle"

    @staticmethod
    def values_for_js(checkpoint: Checkpoint, lose: Lose) -> dict[str, Value]:
        for channel in checkpoint.channel_values:
            if channel not in checkpoint.channel_versions:
                lose(channel, "a value with no version, which the JS Postgres saver cannot find")
        return {name: value for name, value in checkpoint.channel_values.items() if name in checkpoint.channel_versions}

    @staticmethod
    def placeholder_fields() -> dict[str, Any]:
        return {}


def _all_as_blobs(checkpoint: Checkpoint) -> Checkpoint:
    values: dict[str, Value] = {name: codec.as_serialized(value) for name, value in checkpoint.channel_values.items()}
    return Checkpoint(checkpoint.fields, values)


def _with_primitives_inline(checkpoint: Checkpoint, is_js: bool) -> Checkpoint:
    """LangGraph.js, and the Python releases whose document has no `channel_values`, keep no value inline."""
    if is_js:
        fields = {key: field for key, field in checkpoint.fields.items() if key != "channel_values"}
        return Checkpoint(fields, checkpoint.channel_values)
    if "channel_values" not in checkpoint.fields:
        return checkpoint
    versions = checkpoint.channel_versions
    values = {name: _inline_or_blob(value, name in versions) for name, value in checkpoint.channel_values.items()}
    return Checkpoint(checkpoint.fields, values)


def _inline_or_blob(value: Value, has_version: bool) -> Value:
    """A primitive inline, and anything else as a blob. A value with no version can have no blob."""
    fits = postgres_document.belongs_inline if has_version else postgres_document.survives_jsonb
    if not isinstance(value, Serialized):
        return value if fits(value) else codec.as_serialized(value)
    if value.tag == "msgpack":
        may_fit = bool(value.data) and value.data[0] not in _NOT_PRIMITIVE
    else:
        may_fit = value.tag == "null" or (value.tag == "json" and value.data.lstrip(b"-").isdigit())
    try:
        loaded = codec.load(value) if may_fit else value
    except DamagedDataError:  # a user's serializer may put anything under these tags
        return value
    return loaded if may_fit and fits(loaded) and codec.as_serialized(loaded) == value else value
