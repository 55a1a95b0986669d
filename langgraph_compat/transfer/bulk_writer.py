"""Records in the form that the target database and layout expect, sent in bulk."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from langgraph_compat.backends.base import Backend
from langgraph_compat.backends.changes import Pieces
from langgraph_compat.db import driver_errors, paging, piece_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import in_order, write_rows
from langgraph_compat.db.sql import Row
from langgraph_compat.errors import DamagedDataError, DatabaseError, RefusedError, SchemaError
from langgraph_compat.layouts.base import Layout, layout_named
from langgraph_compat.reader.stream import opened
from langgraph_compat.transfer.blob_versions import BlobVersions
from langgraph_compat.transfer.recoding import Recoding
from langgraph_compat.transfer.sends import SendPlacer, has_sends
from langgraph_compat.wire import codec, compact, postgres_document, sqlite_document
from langgraph_compat.wire.language import Language, is_js_value, language_of
from langgraph_compat.wire.records import (
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Serialized,
    ThreadItem,
    Transcript,
    TranscriptEntry,
    Value,
)

_NOT_IN_JSONB = re.compile("[\0\ud800-\udfff]")
_METADATA = "(metadata)"
# The first bytes of msgpack's containers, extensions and byte strings.
_NOT_PRIMITIVE = frozenset([*range(0x80, 0xA0), *range(0xC4, 0xCA), *range(0xD4, 0xD9), *range(0xDC, 0xE0)])


class Shaper:
    """Follows one thread. What it returns is what reading the target will give."""

    def __init__(
        self, backend: type[Backend], layout: Layout, lose: Callable[[str, str], None], hides: bool = False
    ) -> None:
        """With `hides`, every value is to pass through a cipher or a custom serializer."""
        self.backend, self.layout, self._lose, self._hides = backend, layout, lose, hides
        self.sends = SendPlacer(backend.keeps_sends_on_parent, lose)
        self.language: Language | None = None
        # Postgres: the channels of the last record whose blobs no earlier record had.
        self.new_blobs: set[str] = set()
        self._versions = BlobVersions()

    def close(self) -> None:
        self._versions.close()

    def shaped(self, item: ThreadItem) -> ThreadItem:
        if isinstance(item, LooseWrites):
            return LooseWrites(item.address, in_order(item.writes))
        if not isinstance(item, CheckpointRecord):
            return item
        is_js = self._language_of(item) == "js" and not self._hides
        if self._hides and self.language == "js":
            raise RefusedError(
                f"Thread {item.address.thread_id!r} would be in LangGraph.js form, which cannot hold what the "
                'target\'s serializer writes. Convert it with layout="python", or give the target as a URL or path.'
            )
        if len(item.writes) > 1:
            item = CheckpointRecord(item.address, item.parent_id, item.checkpoint, item.metadata, in_order(item.writes))
        record = self.sends.placed(
            opened(item) if self.backend.stores_blobs_separately or self.layout.encodes_each_value else item
        )
        checkpoint, metadata = record.checkpoint, record.metadata
        if not self.backend.stores_any_text:
            metadata = self._for_jsonb(metadata)
        if self.backend.stores_blobs_separately:
            if isinstance(checkpoint, Checkpoint):
                placed = _as_blobs(checkpoint) if self._hides else _with_blobs(checkpoint, is_js)
                checkpoint, self.new_blobs = self._versions.distinct(record.address, placed)
        # The compact layout keeps a checkpoint's fields in the clear, and old Sends are among them.
        elif isinstance(checkpoint, Checkpoint) and (
            not self.layout.encodes_each_value or (self._hides and has_sends(checkpoint))
        ):
            checkpoint = _as_one_value(checkpoint, is_js)
        return CheckpointRecord(record.address, record.parent_id, checkpoint, metadata, record.writes)

    def _language_of(self, record: CheckpointRecord) -> Language:
        language = language_of(record)
        if language is None:
            has_values = isinstance(record.checkpoint, Checkpoint) and record.checkpoint.channel_values
            return self.language or ("python" if has_values or self.layout.encodes_each_value else "js")
        has_python_writes = language == "js" and not all(is_js_value(write.value) for write in record.writes)
        if has_python_writes or self.language not in (None, language):
            raise RefusedError(
                f"Thread {record.address.thread_id!r} mixes rows of LangGraph and LangGraph.js. Choose one "
                'language for it with --layout python or --layout js (layout="python" or "js").'
            )
        self.language = language
        return language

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
            self._lose(_METADATA, "a NUL or an unpaired surrogate, which Postgres cannot store and would drop")
            return _NOT_IN_JSONB.sub("", value)
        if not math.isfinite(value):
            self._lose(_METADATA, "NaN or an infinity, which Postgres would store as null")
            return None
        return int(Decimal(repr(value))) if value else 0.0  # the same number, as JSONB prints it


def _as_blobs(checkpoint: Checkpoint) -> Checkpoint:
    return Checkpoint(
        checkpoint.fields, {name: codec.as_serialized(v) for name, v in checkpoint.channel_values.items()}
    )


def _with_blobs(checkpoint: Checkpoint, is_js: bool) -> Checkpoint:
    if is_js:
        fields = {key: field for key, field in checkpoint.fields.items() if key != "channel_values"}
        return Checkpoint(fields, checkpoint.channel_values)
    if "channel_values" not in checkpoint.fields:  # written by a release that had no inline values
        return checkpoint
    versions = checkpoint.channel_versions
    values = {name: _placed(value, name in versions) for name, value in checkpoint.channel_values.items()}
    return Checkpoint(checkpoint.fields, values)


def _placed(value: Value, has_version: bool) -> Value:
    """A primitive inline, and anything else as a blob. Without a version there can be no blob."""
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


def _as_one_value(checkpoint: Checkpoint, is_js: bool) -> Checkpoint | Serialized:
    tags = {value.tag for value in checkpoint.channel_values.values() if isinstance(value, Serialized)}
    # The first Python savers wrote JSON too.
    joined = sqlite_document.join(checkpoint, js=is_js or tags == {"json"})
    return checkpoint if joined.tag == sqlite_document.CONTAINER_TAG else joined


_OFFICIAL = ("checkpoints", "blobs", "writes")
_UNSTORABLE_TEXT = ("22P05", "22P02")


class _Packer:
    """Gives values their stored form. A bundle has only the compact one, so it takes that in every layout."""

    def __init__(self, pieces: Pieces, layout: Layout, recoding: Recoding) -> None:
        self._recoding = recoding
        self._encode = layout.encoder(pieces, recoding.cipher)
        self._unbundle = layout_named("compact").encoder(pieces, recoding.cipher)
        self._last: dict[str, tuple[Serialized, Serialized]] = {}

    def __call__(self, channel: str, value: Serialized) -> Serialized:
        if (last := self._last.get(channel)) is None or last[0] != value:
            encode = self._unbundle if value.tag in compact.BUNDLE_TAGS else self._encode
            last = self._last[channel] = value, encode(channel, self._recoding.serialized(channel, value))
        return last[1]


class Batch:
    """Takes each item straight after `shaper` has shaped it."""

    def __init__(self, conn: Connection, thread_id: str, shaper: Shaper, recoding: Recoding) -> None:
        self._conn, self._thread_id, self._shaper, self._recoding = conn, thread_id, shaper, recoding
        self._rows = defaultdict[str, list[Row]](list)
        self._count = self._bytes = 0
        self._pieces = Pieces()
        # Apart, so that a small write does not displace the pieces known for its channel's value.
        self._pack_value, self._pack_write = (_Packer(self._pieces, shaper.layout, recoding) for _ in range(2))
        # Whether an encrypted or custom value took a form that the official savers cannot read.
        self.needs_our_saver = False

    def add(self, item: ThreadItem) -> None:
        if isinstance(item, Transcript):
            self._queue("transcripts", [item])
        elif isinstance(item, TranscriptEntry):
            self._queue("entries", [(*item[:-1], *self._recoding.finished("entries", item.value))])
        else:
            if isinstance(item, CheckpointRecord):
                (self._add_with_blobs if self._conn.backend.stores_blobs_separately else self._add_as_one_value)(item)
            rows = write_rows(item.address, item.writes)
            self._queue("writes", [(*row[:-2], *self._pack_write(row[-3], Serialized(*row[-2:]))) for row in rows])
            if self._pieces.new:
                self.needs_our_saver |= not self._shaper.layout.encodes_each_value
                self._queue("pieces", piece_queries.rows_of(self._thread_id, self._pieces.new))
                self._pieces.new.clear()
                self._pieces.old.clear()
        if self._bytes >= paging.PAGE_BYTES or self._count >= 4 * paging.PAGE_ROWS:
            self.flush()

    def _add_with_blobs(self, record: CheckpointRecord) -> None:
        stored = self._shaper.sends.as_serialized(record)
        row, blobs = self._conn.backend.rows_of(self._with_document_sealed(stored) if self._recoding.hides else stored)
        if isinstance(record.checkpoint, Serialized):
            self.needs_our_saver = True
        else:
            new = self._shaper.new_blobs
            blobs = [(*blob[:4], *self._pack_value(blob[2], Serialized(*blob[4:]))) for blob in blobs if blob[2] in new]
        self._queue("checkpoints", [row])
        self._queue("blobs", blobs)

    def _with_document_sealed(self, record: CheckpointRecord) -> CheckpointRecord:
        """Postgres: the record with whatever gets no blob of its own sealed."""
        if isinstance(checkpoint := record.checkpoint, Serialized):
            return replace(record, checkpoint=self._recoding.finished_document(checkpoint))
        self._refuse_sends(checkpoint)
        values: dict[str, Value] = {
            name: value
            if name in checkpoint.channel_versions
            else self._recoding.finished(name, codec.as_serialized(value))
            for name, value in checkpoint.channel_values.items()
        }
        return replace(record, checkpoint=Checkpoint(checkpoint.fields, values))

    def _refuse_sends(self, checkpoint: Checkpoint) -> None:
        if has_sends(checkpoint):
            raise RefusedError(
                f"Thread {self._thread_id!r} has the Sends of a format below 4 where the target's serializer would "
                "not cover them. Finish the thread's run, prune it, and copy it again."
            )

    def _add_as_one_value(self, record: CheckpointRecord) -> None:
        if self._recoding.hides:
            if (
                isinstance(record.checkpoint, Serialized)
                or not self._shaper.layout.encodes_each_value
                or has_sends(record.checkpoint)
            ):
                record = replace(record, checkpoint=self._recoding.finished_document(record.checkpoint))
            if isinstance(record.checkpoint, Checkpoint):
                self._refuse_sends(record.checkpoint)
        if isinstance(checkpoint := record.checkpoint, Checkpoint):
            self.needs_our_saver |= not self._shaper.layout.encodes_each_value
            values: dict[str, Value] = {
                channel: self._pack_value(channel, codec.as_serialized(value))
                for channel, value in checkpoint.channel_values.items()
            }
            joined = sqlite_document.join_container(Checkpoint(checkpoint.fields, values))
            record = CheckpointRecord(record.address, record.parent_id, joined, record.metadata)
        self._queue("checkpoints", [self._conn.backend.rows_of(record)[0]])

    def _queue(self, table: str, rows: Iterable[Row]) -> None:
        for row in rows:
            self._rows[table].append(row)
            self._count += 1
            # What can be large is in the last two columns.
            self._bytes += len(row[-1]) + len(row[-2]) if table != "transcripts" else 0

    def flush(self) -> None:
        for table, rows in self._rows.items():
            if table not in _OFFICIAL and not self._conn.has_extra_tables:
                raise SchemaError(
                    f"Thread {self._thread_id!r} needs the compat_* tables, which this role may not create or use. "
                    "Run `langgraph-compat migrate` once with a role that may, and grant this one access to them."
                )
            try:
                self._conn.insert(table, rows)
            except DatabaseError as error:
                if driver_errors.code(error.__context__) not in _UNSTORABLE_TEXT:
                    raise
                raise RefusedError(
                    f"Thread {self._thread_id!r} has a NUL or an unpaired surrogate in an id or a channel's name, "
                    "which Postgres cannot store. Keep this thread on SQLite."
                ) from None
        self._rows.clear()
        self._count = self._bytes = 0
