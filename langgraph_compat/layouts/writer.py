"""Storing live checkpoints and writes. The other layouts derive their writers from this one.

A write is tried twice at most. The first attempt encodes outside any lock, assumes that the rows which it builds on
are as this process last saw them, and has the storing statement check that. If they are not, the second attempt
keeps the thread's other writers out, reads the rows, and counts on nothing else.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from langchain_core.runnables import RunnableConfig

from langgraph_compat.backends.changes import Change, Fence, Put, StaleError
from langgraph_compat.db import locks
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts import lineage, transcripts
from langgraph_compat.layouts.compact import usage
from langgraph_compat.layouts.encoder import PlainEncoder
from langgraph_compat.reader.pieces import PieceCache
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire.postgres_document import version_key
from langgraph_compat.wire.records import COPIED, SPECIAL_WRITE_INDEX, Address, BlobKey, CheckpointRecord, Serialized
from langgraph_compat.wire.sqlite_document import CONTAINER_TAGS


class CheckpointWriter:
    """The python layout's writer. Its methods block, so they run inside a body given to `Database.call` or `acall`."""

    # Where reads note what a following write can share.
    cache: PieceCache | None = None

    def __init__(self, db: Database, serializer: Serializer) -> None:
        self.db, self.serializer, self.builder = db, serializer, db.backend.builder()

    def within(self, conn: Connection) -> Self:
        """The same writer, with what it remembers, inside a transaction that the caller commits."""
        twin = copy.copy(self)
        twin.db = self.db.within(conn)
        return twin

    def encoder(self, change: Change, base_id: str | None, in_full: bool) -> PlainEncoder:
        """`base_id` is the checkpoint whose values these most resemble. With `in_full`, none of those is shared."""
        return PlainEncoder(self.serializer, change.address)

    def forget(self, thread_id: str) -> None:
        """Drop all that is remembered of a thread."""
        self.builder.forget(thread_id)
        if self.cache is not None:
            self.cache.forget(thread_id)

    def put(self, put: Put) -> None:
        put, appends = transcripts.with_pointers(put)
        if appends:
            self.db.require_extra_tables("A transcript")
        holder, needs_parent = locks.current_holder(self.db, put.address.thread_id), lineage.needs_parent(put)
        try:
            if lineage.must_be_read_first(put):
                raise StaleError  # skips the first attempt
            checks_parent = needs_parent or put.needs_thread or lineage.checks_parent(put)
            change = Change(put.address, holder=holder, fence=put.fence, needs_parent=checks_parent)
            self.builder.build(change, put, encoder := self.encoder(change, put.parent_id, in_full=False))
            if appends:
                self.db.write(partial(self._store_with_transcripts, put, change, appends))
            else:
                self.store(change, put.config)
        except StaleError:
            change = Change(put.address, holder=holder, fence=put.fence, needs_parent=needs_parent)
            encoder = self.encoder(change, put.parent_id, in_full=True)
            try:
                self.store_after_reading(put, change, encoder, appends)
            except StaleError:
                raise lineage.parent_is_gone(put.address) from None
        encoder.note_stored()
        self.builder.note_stored(put, change)

    def put_writes(
        self,
        address: Address,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
        config: RunnableConfig,
        fence: Fence | None,
    ) -> None:
        holder = locks.current_holder(self.db, address.thread_id)
        # An error or an interrupt replaces the task's last one. Other output is written once and stays.
        replaces = SPECIAL_WRITE_INDEX.keys() >= dict(writes).keys()
        for in_full in False, True:
            change = Change(address, holder=holder, fence=fence, replaces=replaces)
            encoder = self.encoder(change, address.checkpoint_id, in_full)
            change.writes = encoder.writes(writes, task_id, task_path)
            try:
                self.store(change, config)
            except StaleError:
                continue
            return encoder.note_stored()
        raise lineage.parent_is_gone(address)

    def store(self, change: Change, config: RunnableConfig) -> None:
        """`JsWriter` overrides this method, and needs `config`."""
        self.db.store(change)

    def _store_with_transcripts(self, put: Put, change: Change, appends: dict[str, Any], conn: Connection) -> None:
        transcripts.insert(conn, self.serializer, put, appends)
        conn.backend.store(change)

    def store_after_reading(self, put: Put, change: Change, encoder: PlainEncoder, appends: dict[str, Any]) -> None:
        def write(conn: Connection) -> None:
            conn.backend.exclude_writers(put.address.thread_id)
            if appends:
                transcripts.insert(conn, self.serializer, put, appends)
            replaced = self.build_after_reading(conn, put, change, encoder)
            conn.backend.store(change)
            release(conn, replaced, change)

        self.db.write(write)

    def build_after_reading(
        self, conn: Connection, put: Put, change: Change, encoder: PlainEncoder
    ) -> CheckpointRecord | None:
        """Fill in `change`, and return the stored checkpoint that it replaces."""
        if put.parent_id is not None and lineage.checks_parent(put):
            lineage.check_parent(conn, change.address, put.parent_id, put.metadata)
        if put.needs_thread or put.must_be_latest:
            lineage.check_latest(conn, put)
        replaced = conn.backend.get(*change.address)
        if replaced is None and lineage.lacks_ancestors(put):
            raise RefusedError(
                f"{put.address} has a DeltaChannel that is built from its ancestors' writes, but no parent, so it "
                "would read as empty. Give its parent's config, or use `copy_thread` to copy the whole thread."
            )
        if replaced and COPIED in replaced.metadata:
            put = put._replace(metadata={**put.metadata, COPIED: True})
        self.builder.build_after_reading(conn, change, put, encoder, replaced)
        return replaced


def _blobs_of(record: CheckpointRecord | None) -> set[BlobKey]:
    if record is None or isinstance(record.checkpoint, Serialized):
        return set()
    versions = record.checkpoint.channel_versions.items()
    return {BlobKey(record.address.namespace, channel, version_key(version)) for channel, version in versions}


def release(conn: Connection, replaced: CheckpointRecord | None, change: Change) -> None:
    """Delete the rows that only a checkpoint's earlier form used, so that a redacted value does not stay behind."""
    thread_id, unused = change.address.thread_id, _blobs_of(replaced) - _blobs_of(change.record)
    if unused:
        unused.difference_update(*(entry.blobs for entry in ThreadIndex(conn, thread_id).checkpoints.values()))
        conn.backend.remove_blobs(thread_id, unused)
    if unused or getattr(replaced and replaced.checkpoint, "tag", None) in CONTAINER_TAGS:
        usage.delete_unused_pieces(conn, thread_id)
