"""Writing in the compact layout."""

from typing import Any

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.layouts.base import Layout
from langgraph_compat.layouts.compact.compactor import SMALLEST_TREE, Compactor, is_worth_sharing
from langgraph_compat.layouts.python.writer import CheckpointWriter, WriteAttempt
from langgraph_compat.reader import pieces
from langgraph_compat.reader.pieces import KnownTree, PieceCache
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire.records import Address, Serialized


class _CompactAttempt(WriteAttempt):
    def __init__(self, writer: "CompactWriter", address: Address, base_id: str | None, in_full: bool) -> None:
        super().__init__(writer, address, in_full)
        self._database, self._cache = writer.db, writer.cache
        self._unread_base = base_id
        self._has_writes = False
        # A piece adds a statement to a write in a local file, which costs more than a compressed second copy. It adds
        # none on a server. With a cipher it saves a call, and the second copy would not be compressed.
        self._shares = writer.db.dialect.is_server or self.serializer.cipher is not None
        self._encode = self._compactor = Compactor(self.preconditions, self._base, self.serializer.cipher)

    def written(self, channel: str, value: Any) -> Serialized:
        self._has_writes = True
        plain = self.serializer.dumps_plain(value, self.address, channel)
        if len(plain.data) < SMALLEST_TREE and not (self._shares and is_worth_sharing(plain) and self._lists(channel)):
            return self._compactor.whole(plain)
        return self._compactor(channel, plain)

    def document(self, checkpoint: dict[str, Any]) -> Serialized:
        self._compactor.compresses = False
        return super().document(checkpoint)

    def _lists(self, channel: str) -> bool:
        """Whether the next checkpoint will repeat a written message. That of a DeltaChannel will not."""
        known = self._cache.get(self.address.thread_id, channel)
        if known is None or known.is_write or known.leaves is None:
            return False
        return is_worth_sharing(Serialized(known.head.tag, known.leaves.data))

    def _base(self, channel: str, value: Serialized) -> KnownTree | None:
        if self.in_full:
            return None
        known, thread_id = self._cache, self.address.thread_id
        # A run reads its thread first, which fills `known`. Other writers pay for one look at the parent.
        if known.get(thread_id, channel) is None and self._unread_base is not None and len(value.data) >= SMALLEST_TREE:
            self._database.read(self._learn_base)
            self._unread_base = None
        return known.get(thread_id, channel)

    def _learn_base(self, conn: Connection) -> None:
        if base := conn.checkpoints.get(self.address.thread_id, self.address.namespace, self._unread_base):
            pieces.learn(conn, base, self._cache)

    def on_commit(self) -> None:
        for channel, tree in self._compactor.trees.items():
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
