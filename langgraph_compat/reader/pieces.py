"""Putting compact values together from their pieces, and remembering the pieces of recent ones."""

import os
import threading
from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count
from typing import NamedTuple

from langgraph_compat.db import piece_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import compact, sqlite_document
from langgraph_compat.wire.compact import DataKey, Decrypted, Head, Small
from langgraph_compat.wire.compact_frames import unframe
from langgraph_compat.wire.records import CheckpointRecord, Cipher, PieceId, Serialized, Value, values_in

CACHE_BYTES = 32 * 2**20
_BYTES_PER_ID, _BYTES_PER_TREE = 320, 1024


@dataclass
class Leaves:
    """A value's bytes, and how they are cut."""

    data: bytes
    # Where the prefix ends.
    start: int
    ids: list[PieceId]
    # From `start`: where each leaf begins, and where the last one ends.
    bounds: list[int]
    # For each bound, whether it falls between two items of the value. None if nobody has looked.
    between_items: bytes | None = None

    @classmethod
    def of(cls, data: bytes, start: int, ids: list[PieceId], contents: list[bytes]) -> "Leaves":
        return cls(data, start, ids, list(accumulate(map(len, contents), initial=0)))

    @cached_property
    def places(self) -> dict[PieceId, int]:
        return dict(zip(self.ids, count(), strict=False))

    def content(self, piece_id: PieceId) -> bytes:
        at = self.places[piece_id]
        return self.data[self.start + self.bounds[at] : self.start + self.bounds[at + 1]]


class KnownTree(NamedTuple):
    head: Head
    ids: set[PieceId]
    # The id of each inner piece, by its data.
    nodes: dict[bytes, PieceId]
    # None if only the inner pieces were read.
    leaves: Leaves | None = None
    # The key that named `leaves`, if they are encrypted.
    key: DataKey | None = None
    # Whether it is a pending write's, and not the channel's value.
    is_write: bool = False

    def key_for(self, head: Head, cipher: Cipher) -> DataKey | None:
        """The data key of this or another head, or None if the cipher does not open it."""
        if self.key is not None and head.sealed == self.head.sealed and compact.has_one_key(cipher):
            return self.key
        return _data_key(head, cipher, self.key)  # any other cipher may have dropped a key since


def _data_key(head: Head, cipher: Cipher, known: DataKey | None = None) -> DataKey | None:
    try:
        key = compact.data_key_of(head, cipher, known)
        compact.prefix_of(head, key)
    except Exception:  # each cipher has its own error for another key
        return None
    return key


class PieceCache:
    """Each channel's last value. A piece is named by its content, so none is stale; but any may have been deleted."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._trees: OrderedDict[tuple[str, str], KnownTree] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def _locked(self) -> threading.Lock:
        if self._pid != os.getpid():
            self._reset()  # another thread may have held the lock when the process forked
        return self._lock

    @staticmethod
    def _cost(known: KnownTree | None) -> int:
        if known is None:
            return 0
        return _BYTES_PER_TREE + _BYTES_PER_ID * len(known.ids) + (known.head.size if known.leaves else 0)

    def get(self, thread_id: str, channel: str) -> KnownTree | None:
        return self._trees.get((thread_id, channel))

    def set(self, thread_id: str, channel: str, known: KnownTree, always: bool = False) -> None:
        """A write is mostly a small part of its channel, so it does not displace the channel's own value."""
        with self._locked():
            old = self._trees.get((thread_id, channel))
            if known.is_write and old is not None and not old.is_write and not always:
                return
            self._bytes += self._cost(known) - self._cost(self._trees.pop((thread_id, channel), None))
            self._trees[thread_id, channel] = known
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._cost(self._trees.popitem(last=False)[1])

    def forget(self, thread_id: str) -> None:
        with self._locked():
            for place in [place for place in self._trees if place[0] == thread_id]:
                self._bytes -= self._cost(self._trees.pop(place))


def with_open_container(record: CheckpointRecord) -> CheckpointRecord:
    """The record with our own SQLite container opened, so that its values can be seen."""
    if isinstance(record.checkpoint, Serialized) and record.checkpoint.tag in sqlite_document.CONTAINER_TAGS:
        return replace(record, checkpoint=sqlite_document.split(record.checkpoint))
    return record


def heads_of(values: Iterable[Value]) -> list[Head]:
    heads = (compact.read_head(value.data) for value in values if compact.is_compact(value))
    return [head for head in heads if isinstance(head, Head)]


def fetch_trees(
    conn: Connection,
    thread_id: str,
    heads: Iterable[Head],
    *,
    leaves: bool = True,
    known_nodes: Mapping[PieceId, bytes] = {},
    known_leaves: Container[PieceId] = (),
) -> tuple[dict[PieceId, bytes], set[PieceId]]:
    """The pieces under these heads but for `known_leaves`, one query per level, and the ids of all their leaves."""
    by_height: list[set[PieceId]] = [set() for _ in range(compact.MAX_HEIGHT + 1)]
    for head in heads:
        for level, own in zip(by_height, head.tops, strict=False):
            level.update(own)
    pieces: dict[PieceId, bytes] = {}
    for height in range(compact.MAX_HEIGHT, 0, -1):
        if ids := by_height[height]:
            pieces |= {piece_id: known_nodes[piece_id] for piece_id in ids if piece_id in known_nodes}
            pieces |= piece_queries.fetch(conn, thread_id, [piece_id for piece_id in ids if piece_id not in pieces])
            by_height[height - 1].update(compact.children_of(ids, pieces))
    if leaves:
        pieces |= piece_queries.fetch(conn, thread_id, [leaf for leaf in by_height[0] if leaf not in known_leaves])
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
        self.opened: dict[PieceId, bytes] = {}

    def __call__(self, value: Serialized) -> Serialized:
        """The serializer's own bytes or, if they are encrypted, a bundle."""
        if not compact.is_compact(value):
            return value
        try:
            return self._whole(compact.read_head(value.data))
        except DamagedDataError as error:
            raise _in_thread(self._thread_id, error) from None

    def _whole(self, head: Head | Small) -> Serialized:
        if isinstance(head, Small):
            return Serialized(head.tag, unframe(head.framed))
        return compact.bundle(head, self.pieces) if head.cipher else compact.assemble(head, self.pieces, self.opened)


class _Stored(NamedTuple):
    """A value of a checkpoint that has pieces, and that a write can build on."""

    channel: str
    value: Serialized
    head: Head
    is_write: bool


def _trees_in(record: CheckpointRecord) -> list[_Stored]:
    values = list(values_in(record))
    return [
        _Stored(channel, value, head, at >= len(values) - len(record.writes))
        for at, (channel, value) in enumerate(values)
        if compact.is_compact(value) and isinstance(head := compact.read_head(value.data), Head) and head.version > 1
    ]


def _outline(stored: _Stored, pieces: Mapping[PieceId, bytes]) -> KnownTree:
    *inner, leaves = compact.levels(stored.head, pieces)
    nodes = {pieces[node]: node for level in inner for node in level}
    return KnownTree(stored.head, {*leaves, *nodes.values()}, nodes, is_write=stored.is_write)


def read_through(
    conn: Connection, record: CheckpointRecord, cache: PieceCache, cipher: Cipher | None
) -> dict[Serialized, Serialized]:
    """The whole values of an open record's heads, fetching only what `cache` lacks, and noting them there.

    It leaves out what `PieceResolver` must do: small values, format 1, and what the cipher does not open.
    """
    try:
        return _read_through(conn, record, cache, cipher)
    except DamagedDataError as error:
        raise _in_thread(record.address.thread_id, error) from None


def _read_through(
    conn: Connection, record: CheckpointRecord, cache: PieceCache, cipher: Cipher | None
) -> dict[Serialized, Serialized]:
    thread_id = record.address.thread_id
    found: list[tuple[_Stored, KnownTree]] = []
    unknown: list[tuple[_Stored, DataKey | None]] = []
    nodes: dict[PieceId, bytes] = {}
    # A leaf's id is a hash under its key, so leaves under different keys cannot be mistaken for each other.
    opened: dict[PieceId, bytes] = {}
    for stored in _trees_in(record):
        head, known, key = stored.head, cache.get(thread_id, stored.channel), None
        if head.cipher is not None:
            if cipher is not None:
                key = _data_key(head, cipher) if known is None else known.key_for(head, cipher)
            if key is None:
                continue
        if known is not None and known.leaves is not None and known.key is key:
            if known.head == head:
                found.append((stored, known._replace(is_write=stored.is_write)))
                continue
            if not stored.is_write:
                nodes |= {node: children for children, node in known.nodes.items()}
                opened |= {leaf: known.leaves.content(leaf) for leaf in known.leaves.places}
        unknown.append((stored, key))
    if unknown:
        heads = (stored.head for stored, _ in unknown)
        pieces, _ = fetch_trees(conn, thread_id, heads, known_nodes=nodes, known_leaves=opened)
        for stored, key in unknown:
            prefix = compact.prefix_of(stored.head, key)
            ids, contents = compact.leaves_of(stored.head, pieces, opened, compact.leaf_opener(key), prefix)
            leaves = Leaves.of(b"".join([prefix, *contents]), len(prefix), ids, contents)
            found.append((stored, _outline(stored, pieces)._replace(leaves=leaves, key=key)))
    whole: dict[Serialized, Serialized] = {}
    for stored, tree in found:
        assert tree.leaves is not None
        cache.set(thread_id, stored.channel, tree)
        whole[stored.value] = (Serialized if tree.key is None else Decrypted)(tree.head.tag, tree.leaves.data)
    return whole


def learn(conn: Connection, record: CheckpointRecord, cache: PieceCache) -> None:
    """Note which pieces a stored checkpoint uses, without reading the leaves."""
    thread_id = record.address.thread_id
    trees = [stored for stored in _trees_in(with_open_container(record)) if not cache.get(thread_id, stored.channel)]
    nodes, _ = fetch_trees(conn, thread_id, (stored.head for stored in trees), leaves=False)
    for stored in trees:
        cache.set(thread_id, stored.channel, _outline(stored, nodes))
