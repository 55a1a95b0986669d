"""Rows on their way into a database, sent in bulk."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from langgraph_compat.errors import DatabaseError, RefusedError, SchemaError
from langgraph_compat.storage import failures, piece_rows, postgres_rows, sqlite_rows
from langgraph_compat.storage.compacting import Compactor
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import Needs, write_rows
from langgraph_compat.storage.sql import Row
from langgraph_compat.storage.transfer import paging
from langgraph_compat.storage.transfer.recoding import Recoding
from langgraph_compat.storage.transfer.sends import has_sends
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
    """Gives values their stored form. A bundle has only the compact one, so it takes that in every layout."""

    def __init__(self, needs: Needs, compact: bool, recoding: Recoding) -> None:
        self._compact, self._recoding = compact, recoding
        self._compactor: Compactor = Compactor(
            needs, lambda channel: self._compactor.trees.get(channel), recoding.cipher
        )
        self._last: dict[str, tuple[Stored, Stored]] = {}

    def __call__(self, channel: str, value: Stored) -> Stored:
        if not self._compact and value.tag != tree.BUNDLE_TAG:
            return self._recoding.sealed(channel, value)
        if (last := self._last.get(channel)) is None or last[0] != value:
            last = self._last[channel] = value, self._compactor(channel, self._recoding.serialized(channel, value))
        return last[1]


class Batch:
    """Takes each item straight after `shaper` has shaped it."""

    def __init__(self, link: Link, thread_id: str, shaper: Shaper, recoding: Recoding) -> None:
        self._link, self._thread_id, self._shaper, self._recoding = link, thread_id, shaper, recoding
        self._rows = defaultdict[str, list[Row]](list)
        self._count = self._bytes = 0
        self._needs = Needs()
        # Apart, so that a small write does not displace the pieces known for its channel's value.
        self._pack_value, self._pack_write = (_Packer(self._needs, shaper.compact, recoding) for _ in range(2))
        # Whether an encrypted or custom value took a form that the official savers cannot read.
        self.needs_our_saver = False

    def add(self, item: ThreadItem) -> None:
        if isinstance(item, Transcript):
            self._queue("transcripts", [item])
        elif isinstance(item, TranscriptEntry):
            self._queue("entries", [(*item[:-1], *self._recoding.sealed("entries", item.value))])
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
        stored = self._shaper.sends.as_stored(record)
        row, blobs = postgres_rows.rows_of(self._with_document_sealed(stored) if self._recoding.hides else stored)
        if isinstance(record.checkpoint, Stored):
            self.needs_our_saver = True
        else:
            new = self._shaper.new_blobs
            blobs = [(*blob[:4], *self._pack_value(blob[2], Stored(*blob[4:]))) for blob in blobs if blob[2] in new]
        self._queue("checkpoints", [row])
        self._queue("blobs", blobs)

    def _with_document_sealed(self, record: CheckpointRecord) -> CheckpointRecord:
        """Postgres: the record with whatever gets no blob of its own sealed."""
        if isinstance(checkpoint := record.checkpoint, Stored):
            return replace(record, checkpoint=self._recoding.sealed_whole(checkpoint))
        self._refuse_sends(checkpoint)
        values: dict[str, Value] = {
            name: value if name in checkpoint.channel_versions else self._recoding.sealed(name, codec.as_stored(value))
            for name, value in checkpoint.channel_values.items()
        }
        return replace(record, checkpoint=Checkpoint(checkpoint.fields, values))

    def _refuse_sends(self, checkpoint: Checkpoint) -> None:
        if has_sends(checkpoint):
            raise RefusedError(
                f"Thread {self._thread_id!r} has the Sends of a format below 4 where the target's serializer would "
                "not cover them. Finish the thread's run, prune it, and copy it again."
            )

    def _add_to_sqlite(self, record: CheckpointRecord) -> None:
        if self._recoding.hides:
            if isinstance(record.checkpoint, Stored) or not self._shaper.compact or has_sends(record.checkpoint):
                record = replace(record, checkpoint=self._recoding.sealed_whole(record.checkpoint))
            if isinstance(record.checkpoint, Checkpoint):
                self._refuse_sends(record.checkpoint)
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
