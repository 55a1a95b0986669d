"""Putting compact values together from their pieces, and remembering the pieces of recent ones."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from langgraph_compat.db import piece_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import compact, sqlite_document
from langgraph_compat.wire.compact import Head, Leaf, Small
from langgraph_compat.wire.records import CheckpointRecord, PieceId, Serialized, Value, values_in

CACHE_BYTES = 32 * 2**20
_BYTES_PER_ID, _BYTES_PER_TREE = 320, 1024


class KnownTree(NamedTuple):
    head: Head
    ids: frozenset[PieceId]
    # In the value's order. Empty if only the tree's nodes were read.
    leaves: dict[PieceId, Leaf]
    # The key that named `leaves`, if they are encrypted.
    key: bytes | None = None


class PieceCache:
    """The pieces of each channel's last value. Only a hint: reads and writes check it against the database."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._trees: OrderedDict[tuple[str, str], KnownTree] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @staticmethod
    def _cost(known: KnownTree | None) -> int:
        if known is None:
            return 0
        # Each leaf is held plain and as stored, which is never much larger.
        return _BYTES_PER_TREE + _BYTES_PER_ID * len(known.ids) + (2 * known.head.size if known.leaves else 0)

    def get(self, thread_id: str, channel: str) -> KnownTree | None:
        return self._trees.get((thread_id, channel))

    def set(self, thread_id: str, channel: str, known: KnownTree) -> None:
        if self._pid != os.getpid():
            self._reset()  # another thread may have held the lock when the process forked
        with self._lock:
            self._bytes += self._cost(known) - self._cost(self._trees.pop((thread_id, channel), None))
            self._trees[thread_id, channel] = known
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._cost(self._trees.popitem(last=False)[1])


def with_open_container(record: CheckpointRecord) -> CheckpointRecord:
    """The record with our own SQLite container opened, so that its values can be seen."""
    if isinstance(record.checkpoint, Serialized) and record.checkpoint.tag == sqlite_document.CONTAINER_TAG:
        return replace(record, checkpoint=sqlite_document.split(record.checkpoint))
    return record


def heads_of(values: Iterable[Value]) -> list[Head]:
    heads = (compact.read_head(value.data) for value in values if compact.is_compact(value))
    return [head for head in heads if isinstance(head, Head)]


def fetch_trees(
    conn: Connection, thread_id: str, heads: Iterable[Head], *, leaves: bool = True
) -> tuple[dict[PieceId, bytes], set[PieceId]]:
    """The pieces under these heads, one query per level, and the ids of all their leaves."""
    by_height: list[set[PieceId]] = [set() for _ in range(compact.MAX_HEIGHT + 1)]
    for head in heads:
        by_height[head.height].update(compact.ids_in(head.top))
    pieces: dict[PieceId, bytes] = {}
    for height in range(compact.MAX_HEIGHT, 0, -1):
        if ids := list(by_height[height]):
            pieces |= piece_queries.fetch(conn, thread_id, ids)
            by_height[height - 1].update(compact.children_of(ids, pieces))
    if leaves:
        pieces |= piece_queries.fetch(conn, thread_id, list(by_height[0]))
    return pieces, by_height[0]


def _in_thread(thread_id: str, error: DamagedDataError) -> DamagedDataError:
    return DamagedDataError(f"In thread {thread_id!r}: {error}")


class PieceResolver:
    """Fetches the pieces of some of a thread's values together, then makes each value whole on demand."""

    def __init__(self, conn: Connection, thread_id: str, values: Iterable[Value]) -> None:
        self._thread_id = thread_id
        try:
            self.pieces = fetch_trees(conn, thread_id, heads_of(values))[0]
        except DamagedDataError as error:
            raise _in_thread(thread_id, error) from None
        self.opened: dict[PieceId, Leaf] = {}

    def __call__(self, value: Serialized) -> Serialized:
        """The serializer's own bytes or, if they are encrypted, a bundle."""
        if value.tag != compact.TAG:
            return value
        try:
            return self._whole(compact.read_head(value.data))
        except DamagedDataError as error:
            raise _in_thread(self._thread_id, error) from None

    def _whole(self, head: Head | Small) -> Serialized:
        if isinstance(head, Small):
            return Serialized(head.tag, compact.unframe(head.framed))
        return compact.bundle(head, self.pieces) if head.cipher else compact.assemble(head, self.pieces, self.opened)


def remember(
    known: PieceCache,
    thread_id: str,
    values: list[tuple[str, Serialized]],
    nodes: dict[PieceId, bytes],
    opened: dict[PieceId, Leaf],
) -> None:
    # Backwards, so that a channel's value wins over the writes to it.
    for channel, value in reversed(values):
        for head in heads_of([value]):
            if (old := known.get(thread_id, channel)) is None or old.head != head:
                levels = compact.levels(head, nodes)
                leaves = {piece_id: opened[piece_id] for piece_id in levels[-1] if piece_id in opened}
                old = KnownTree(head, frozenset().union(*levels), leaves)
            known.set(thread_id, channel, old)


def learn(conn: Connection, record: CheckpointRecord, known: PieceCache) -> None:
    """Note which pieces a stored checkpoint uses, without reading the leaves."""
    thread_id = record.address.thread_id
    values = [
        (channel, value) for channel, value in values_in(with_open_container(record)) if compact.is_compact(value)
    ]
    nodes, _ = fetch_trees(conn, thread_id, heads_of(value for _, value in values), leaves=False)
    remember(known, thread_id, values, nodes, {})
