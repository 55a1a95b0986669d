"""Writing in the compact layout."""

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.layouts.base import Layout
from langgraph_compat.layouts.compact.compactor import Compactor
from langgraph_compat.layouts.python.writer import CheckpointWriter, WriteAttempt
from langgraph_compat.reader import pieces
from langgraph_compat.reader.pieces import KnownTree, PieceCache
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire.records import Address


class _CompactAttempt(WriteAttempt):
    def __init__(self, writer: "CompactWriter", address: Address, base_id: str | None, in_full: bool) -> None:
        super().__init__(writer, address, in_full)
        self._database, self._cache = writer.db, writer.cache
        self._unread_base = base_id
        self._encode = self._compactor = Compactor(self.preconditions, self._base, self.serializer.cipher)

    def _base(self, channel: str) -> KnownTree | None:
        if self.in_full:
            return None
        known, thread_id = self._cache, self.address.thread_id
        # A run reads its thread first, which fills `known`. Other writers pay for one look at the parent.
        if known.get(thread_id, channel) is None and self._unread_base is not None:
            self._database.read(self._learn_base)
            self._unread_base = None
        return known.get(thread_id, channel)

    def _learn_base(self, conn: Connection) -> None:
        if base := conn.checkpoints.get(self.address.thread_id, self.address.namespace, self._unread_base):
            pieces.learn(conn, base, self._cache)

    def on_commit(self) -> None:
        known, thread_id = self._cache, self.address.thread_id
        for channel, tree in self._compactor.trees.items():
            # A write that is a small part of its channel must not displace the channel's own tree.
            old = known.get(thread_id, channel)
            if old is None or self.in_full or 2 * tree.head.size >= old.head.size or tree.ids & old.ids:
                known.set(thread_id, channel, tree)


class CompactWriter(CheckpointWriter):
    cache: PieceCache

    def __init__(self, layout: Layout, db: Database, serializer: Serializer) -> None:
        super().__init__(layout, db, serializer)
        self.cache = PieceCache()

    def attempt(self, address: Address, base_id: str | None, in_full: bool) -> WriteAttempt:
        self.db.require_extra_tables("The compact layout")
        return _CompactAttempt(self, address, base_id, in_full)
