"""Live values as compact heads, with the pieces that their thread lacks."""

from typing import Any

from langgraph_compat.backends.changes import Change
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.layouts.compact.compactor import SMALLEST_TREE, Compactor, is_worth_sharing
from langgraph_compat.layouts.encoder import PlainEncoder
from langgraph_compat.layouts.writer import CheckpointWriter
from langgraph_compat.reader import pieces
from langgraph_compat.reader.pieces import KnownTree, PieceCache
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.records import Serialized


class CompactEncoder(PlainEncoder):
    def __init__(self, writer: "CompactWriter", change: Change, base_id: str | None, in_full: bool) -> None:
        super().__init__(writer.serializer, change.address)
        self._compactor = Compactor(change.pieces, self.serializer.cipher, self._base)
        self._db, self._cache, self._unread_base, self._in_full = writer.db, writer.cache, base_id, in_full
        self._has_writes = False

    def value(self, channel: str, value: Any) -> Serialized:
        return self._compactor.encode(channel, self.serializer.dumps_plain(value, self.address, channel))

    def written(self, channel: str, value: Any) -> Serialized:
        self._has_writes = True
        plain = self.serializer.dumps_plain(value, self.address, channel)
        # A piece may cost a statement, which is more than a compressed second copy costs. With a cipher it saves a
        # call, and the second copy would not be compressed.
        shares = self._db.backend.statements_per_piece == 0 or self.serializer.cipher is not None
        if len(plain.data) < SMALLEST_TREE and not (shares and is_worth_sharing(plain) and self._lists(channel)):
            return self._compactor.whole(plain)
        return self._compactor.encode(channel, plain)

    def whole(self, checkpoint: dict[str, Any]) -> Serialized:
        self._compactor.compresses = False
        return sqlite_document.join_container(self.apart(checkpoint, (), ()), is_compact=True)

    def _lists(self, channel: str) -> bool:
        """Whether the next checkpoint will repeat a written message. That of a DeltaChannel will not."""
        known = self._cache.get(self.address.thread_id, channel)
        if known is None or known.is_write or known.leaves is None:
            return False
        return is_worth_sharing(Serialized(known.head.tag, known.leaves.data))

    def _base(self, channel: str, value: Serialized) -> KnownTree | None:
        if self._in_full:
            return None
        known = self._cache.get(self.address.thread_id, channel)
        # A run reads its thread first, which fills the cache. Other writers pay for one look at the parent.
        if known is None and self._unread_base is not None and len(value.data) >= SMALLEST_TREE:
            self._db.read(self._learn_base)
            self._unread_base = None
            return self._cache.get(self.address.thread_id, channel)
        return known

    def _learn_base(self, conn: Connection) -> None:
        if base := conn.backend.get(self.address.thread_id, self.address.namespace, self._unread_base):
            pieces.learn(conn, base, self._cache)

    def note_stored(self) -> None:
        for channel, tree in self._compactor.trees.items():
            # A write in full follows a stale hint, which must go even if it is the channel's own.
            tree.is_write = self._has_writes
            self._cache.set(self.address.thread_id, channel, tree, self._in_full)


class CompactWriter(CheckpointWriter):
    cache: PieceCache

    def __init__(self, db: Database, serializer: Serializer) -> None:
        super().__init__(db, serializer)
        self.cache = PieceCache()

    def encoder(self, change: Change, base_id: str | None, in_full: bool) -> PlainEncoder:
        self.db.require_extra_tables("The compact layout")
        return CompactEncoder(self, change, base_id, in_full)
