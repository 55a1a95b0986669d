"""Writing in the compact layout."""

from typing import Any

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.layouts.base import Layout
from langgraph_compat.layouts.compact.compactor import SMALLEST_TREE, Compactor, is_worth_sharing
from langgraph_compat.layouts.python.writer import CheckpointWriter, WriteAttempt, raw_fields
from langgraph_compat.reader import pieces
from langgraph_compat.reader.pieces import KnownTree, PieceCache
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.records import Address, Checkpoint, Serialized, Value


class _CompactAttempt(WriteAttempt, Compactor):
    _has_writes = False

    def __init__(self, writer: "CompactWriter", address: Address, base_id: str | None, in_full: bool) -> None:
        WriteAttempt.__init__(self, writer.serializer, address, in_full)
        Compactor.__init__(self, self.preconditions, self.serializer.cipher)
        self._database, self._cache, self._unread_base = writer.db, writer.cache, base_id

    def value(self, channel: str, value: Any) -> Serialized:
        return self.encode(channel, self.serializer.dumps_plain(value, self.address, channel))

    def written(self, channel: str, value: Any) -> Serialized:
        self._has_writes = True
        plain = self.serializer.dumps_plain(value, self.address, channel)
        # A piece adds a statement to a write in a local file, which costs more than a compressed second copy. It adds
        # none on a server. With a cipher it saves a call, and the second copy would not be compressed.
        shares = self._database.backend.is_server or self.serializer.cipher is not None
        if len(plain.data) < SMALLEST_TREE and not (shares and is_worth_sharing(plain) and self._lists(channel)):
            return self.whole(plain)
        return self.encode(channel, plain)

    def document(self, checkpoint: dict[str, Any]) -> Serialized:
        self.compresses = False
        values: dict[str, Value] = {name: self.value(name, v) for name, v in checkpoint["channel_values"].items()}
        fields = raw_fields(self.serializer, checkpoint, self.address)
        return sqlite_document.join_container(Checkpoint(fields, values), is_compact=True)

    def _lists(self, channel: str) -> bool:
        """Whether the next checkpoint will repeat a written message. That of a DeltaChannel will not."""
        known = self._cache.get(self.address.thread_id, channel)
        if known is None or known.is_write or known.leaves is None:
            return False
        return is_worth_sharing(Serialized(known.head.tag, known.leaves.data))

    def _base(self, channel: str, value: Serialized) -> KnownTree | None:
        if self.in_full:
            return None
        known = self._cache.get(self.address.thread_id, channel)
        # A run reads its thread first, which fills the cache. Other writers pay for one look at the parent.
        if known is None and self._unread_base is not None and len(value.data) >= SMALLEST_TREE:
            self._database.read(self._learn_base)
            self._unread_base = None
            return self._cache.get(self.address.thread_id, channel)
        return known

    def _learn_base(self, conn: Connection) -> None:
        if base := conn.backend.get(self.address.thread_id, self.address.namespace, self._unread_base):
            pieces.learn(conn, base, self._cache)

    def on_commit(self) -> None:
        for channel, tree in self.trees.items():
            # A write in full follows a stale hint, which must go even if it is the channel's own.
            tree.is_write = self._has_writes
            self._cache.set(self.address.thread_id, channel, tree, self.in_full)


class CompactWriter(CheckpointWriter):
    cache: PieceCache

    def __init__(self, layout: Layout, db: Database, serializer: Serializer) -> None:
        super().__init__(layout, db, serializer)
        self.cache = PieceCache()

    def attempt(self, address: Address, base_id: str | None, in_full: bool) -> WriteAttempt:
        self.db.require_extra_tables("The compact layout")
        return _CompactAttempt(self, address, base_id, in_full)
