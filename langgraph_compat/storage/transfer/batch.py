"""Rows on their way into a database, sent in bulk."""

from collections import defaultdict
from collections.abc import Iterable

from langgraph_compat.errors import DatabaseError, RefusedError, SchemaError
from langgraph_compat.storage import failures, piece_rows, postgres_rows, sqlite_rows
from langgraph_compat.storage.compacting import Compactor
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import Needs, write_rows
from langgraph_compat.storage.sql import Row
from langgraph_compat.storage.transfer import paging
from langgraph_compat.storage.transfer.shaping import Shaper
from langgraph_compat.wire import codec, whole
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.records import (
    Checkpoint,
    CheckpointRecord,
    Stored,
    ThreadItem,
    Transcript,
    TranscriptEntry,
    Value,
)

_OFFICIAL = ("checkpoints", "blobs", "writes")
_UNSTORABLE_TEXT = ("22P05", "22P02")


class _Packer:
    """Gives values their compact form. A bundle has no other, so it takes that form in every layout."""

    def __init__(self, needs: Needs, compact: bool) -> None:
        self._compact = compact
        self._compactor: Compactor = Compactor(needs, lambda channel: self._compactor.trees.get(channel))
        self._last: dict[str, tuple[Stored, Stored]] = {}

    def __call__(self, channel: str, value: Stored) -> Stored:
        if not self._compact and value.tag != tree.BUNDLE_TAG:
            return value
        if (last := self._last.get(channel)) is None or last[0] != value:
            last = self._last[channel] = value, self._compactor(channel, value)
        return last[1]


class Batch:
    """Takes each item straight after `shaper` has shaped it."""

    def __init__(self, link: Link, thread_id: str, shaper: Shaper) -> None:
        self._link, self._thread_id, self._shaper = link, thread_id, shaper
        self._rows = defaultdict[str, list[Row]](list)
        self._count = self._bytes = 0
        self._needs = Needs()
        # Apart, so that a small write does not displace the pieces known for its channel's value.
        self._pack_value, self._pack_write = _Packer(self._needs, shaper.compact), _Packer(self._needs, shaper.compact)
        # Whether an encrypted or custom value took a form that the official savers cannot read.
        self.needs_our_saver = False

    def add(self, item: ThreadItem) -> None:
        if isinstance(item, Transcript):
            self._queue("transcripts", [item])
        elif isinstance(item, TranscriptEntry):
            self._queue("entries", [(*item[:-1], *item.value)])
        else:
            if isinstance(item, CheckpointRecord):
                (self._add_to_postgres if self._shaper.postgres else self._add_to_sqlite)(item)
            rows = write_rows(item.address, item.writes)
            self._queue("writes", [(*row[:-2], *self._pack_write(row[-3], Stored(*row[-2:]))) for row in rows])
            if self._needs.new_pieces:
                self.needs_our_saver |= not self._shaper.compact
                self._queue("pieces", piece_rows.rows_of(self._thread_id, self._needs.new_pieces))
                self._needs.new_pieces.clear()
                self._needs.old_pieces.clear()
        if self._bytes >= paging.PAGE_BYTES or self._count >= 4 * paging.PAGE_ROWS:
            self.flush()

    def _add_to_postgres(self, record: CheckpointRecord) -> None:
        row, blobs = postgres_rows.rows_of(self._shaper.sends.as_stored(record))
        if isinstance(record.checkpoint, Stored):
            self.needs_our_saver = True
        else:
            new = self._shaper.new_blobs
            blobs = [(*blob[:4], *self._pack_value(blob[2], Stored(*blob[4:]))) for blob in blobs if blob[2] in new]
        self._queue("checkpoints", [row])
        self._queue("blobs", blobs)

    def _add_to_sqlite(self, record: CheckpointRecord) -> None:
        if isinstance(checkpoint := record.checkpoint, Checkpoint):
            self.needs_our_saver |= not self._shaper.compact
            values: dict[str, Value] = {
                channel: self._pack_value(channel, codec.as_stored(value))
                for channel, value in checkpoint.channel_values.items()
            }
            joined = whole.join_apart(Checkpoint(checkpoint.fields, values))
            record = CheckpointRecord(record.address, record.parent_id, joined, record.metadata)
        self._queue("checkpoints", [sqlite_rows.row_of(record)])

    def _queue(self, table: str, rows: Iterable[Row]) -> None:
        for row in rows:
            self._rows[table].append(row)
            self._count += 1
            # What can be large is in the last two columns.
            self._bytes += len(row[-1]) + len(row[-2]) if table != "transcripts" else 0

    def flush(self) -> None:
        for table, rows in self._rows.items():
            if table not in _OFFICIAL and not self._link.has_extra_tables:
                raise SchemaError(
                    f"Thread {self._thread_id!r} needs the compat_* tables, which this role may not create or use. "
                    "Run `langgraph-compat migrate` once with a role that may, and grant this one access to them."
                )
            try:
                self._link.insert(table, rows)
            except DatabaseError as error:
                if failures.code(error.__context__) not in _UNSTORABLE_TEXT:
                    raise
                raise RefusedError(
                    f"Thread {self._thread_id!r} has a NUL or an unpaired surrogate in an id or a channel's name, "
                    "which Postgres cannot store. Keep this thread on SQLite."
                ) from None
        self._rows.clear()
        self._count = self._bytes = 0
