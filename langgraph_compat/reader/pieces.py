"""Putting compact values together from their pieces, and remembering the pieces of recent ones."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count
from typing import NamedTuple, TypeAlias

from langgraph_compat._util import ThreadCache
from langgraph_compat.db import piece_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import compact, sqlite_document
from langgraph_compat.wire.compact import DataKey, Decrypted, Head, Small
from langgraph_compat.wire.compact_frames import unframe
from langgraph_compat.wire.records import Checkpoint, CheckpointRecord, Cipher, PieceId, Serialized, Value, Write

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


@dataclass(slots=True)
class KnownTree:
    head: Head
    # The id of each inner piece, by its data.
    nodes: dict[bytes, PieceId]
    # None if only the inner pieces were read. The leaves' ids are then in `unread`.
    leaves: Leaves | None = None
    # The key that named `leaves`, if they are encrypted.
    key: DataKey | None = None
    unread: Collection[PieceId] = ()
    # Whether it is a pending write's, and not the channel's value.
    is_write: bool = False
    # `head` as it is stored.
    stored: Serialized | None = None

    @property
    def ids(self) -> set[PieceId]:
        return {*(self.unread if self.leaves is None else self.leaves.ids), *self.nodes.values()}

    def lacking(self, ids: set[PieceId]) -> set[PieceId]:
        return ids.difference(self.unread if self.leaves is None else self.leaves.ids, self.nodes.values())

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
        self._trees = ThreadCache[KnownTree](CACHE_BYTES)
        self.forget = self._trees.forget

    def get(self, thread_id: str, channel: str) -> KnownTree | None:
        return self._trees.get((thread_id, channel))

    def set(self, thread_id: str, channel: str, known: KnownTree, always: bool = False) -> None:
        """A write is mostly a small part of its channel, so it does not displace the channel's own value."""
        if known.is_write and not always and (old := self._trees.get((thread_id, channel))) and not old.is_write:
            return
        count, size = (len(known.unread), 0) if known.leaves is None else (len(known.leaves.ids), known.head.size)
        self._trees.set((thread_id, channel), known, _BYTES_PER_TREE + _BYTES_PER_ID * count + size)


def with_open_container(record: CheckpointRecord) -> CheckpointRecord:
    """The record with our own SQLite container opened, so that its values can be seen."""
    if isinstance(record.checkpoint, Serialized) and record.checkpoint.tag in sqlite_document.CONTAINER_TAGS:
        opened = sqlite_document.split(record.checkpoint)
        return CheckpointRecord(record.address, record.parent_id, opened, record.metadata, record.writes)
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


class PieceResolver:
    """Fetches the pieces of some of a thread's values together, then makes each value whole on demand."""

    def __init__(
        self, conn: Connection, thread_id: str, values: Iterable[Value], known: Mapping[PieceId, bytes] = {}
    ) -> None:
        """`known` has pieces of the thread that need not be fetched."""
        self._thread_id = thread_id
        try:
            self.pieces = {
                **known,
                **fetch_trees(conn, thread_id, heads_of(values), known_nodes=known, known_leaves=known)[0],
            }
        except DamagedDataError as error:
            raise error.in_thread(thread_id) from None
        self.opened: dict[PieceId, bytes] = {}

    def __call__(self, value: Serialized) -> Serialized:
        """The serializer's own bytes or, if they are encrypted, a bundle."""
        if not compact.is_compact(value):
            return value
        try:
            return self._whole(compact.read_head(value.data))
        except DamagedDataError as error:
            raise error.in_thread(self._thread_id) from None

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


def _outline(stored: _Stored, pieces: Mapping[PieceId, bytes]) -> KnownTree:
    *inner, leaves = compact.levels(stored.head, pieces)
    nodes = {pieces[node]: node for level in inner for node in level}
    return KnownTree(stored.head, nodes, unread=leaves, is_write=stored.is_write, stored=stored.value)


def _whole(tree: KnownTree) -> Serialized:
    assert tree.leaves is not None
    return (Serialized if tree.key is None else Decrypted)(tree.head.tag, tree.leaves.data)


# A compact value with its channel, and whether it is a write's.
Found: TypeAlias = tuple[str, Serialized, bool]


def compact_values(held: Iterable[tuple[str, Value]], writes: Iterable[Write]) -> list[Found]:
    found = [(channel, value, False) for channel, value in held if compact.is_compact(value)]
    return found + [(write.channel, write.value, True) for write in writes if compact.is_compact(write.value)]


def compact_values_of(record: CheckpointRecord) -> list[Found]:
    """For an open record."""
    held = record.checkpoint.channel_values.items() if isinstance(record.checkpoint, Checkpoint) else ()
    return compact_values(held, record.writes)


def whole_size(record: CheckpointRecord) -> int:
    """For an open record: the bytes that its pieces add up to."""
    try:
        return sum(head.size for head in heads_of(value for _, value, _ in compact_values_of(record)))
    except DamagedDataError as error:
        raise error.in_thread(record.address.thread_id) from None


def read_through(
    conn: Connection, thread_id: str, values: Iterable[Found], cache: PieceCache, cipher: Cipher | None
) -> tuple[dict[Serialized, Serialized], list[Serialized]]:
    """The whole values of these heads, fetching only what `cache` lacks, and noting them there.

    Second come those that `PieceResolver` must do: format 1, and what the cipher does not open.
    """
    whole: dict[Serialized, Serialized] = {}
    left: list[Serialized] = []
    unknown: list[tuple[_Stored, DataKey | None, KnownTree | None]] = []
    try:
        for channel, value, is_write in values:
            known, key = cache.get(thread_id, channel), None
            is_known = known is not None and known.stored == value
            head = known.head if known and is_known else compact.read_head(value.data)
            if isinstance(head, Small):
                whole[value] = Serialized(head.tag, unframe(head.framed))
                continue
            if head.cipher is not None and cipher is not None and head.version > 1:
                key = _data_key(head, cipher) if known is None else known.key_for(head, cipher)
            if head.version == 1 or (head.cipher is not None and key is None):
                left.append(value)
            elif known is None or known.leaves is None or known.key is not key:
                unknown.append((_Stored(channel, value, head, is_write), key, None))
            elif is_known:
                whole[value] = _whole(known)
                if known.is_write and not is_write:
                    known.is_write = False
            else:
                unknown.append((_Stored(channel, value, head, is_write), key, None if is_write else known))
        for stored, tree in _fetched(conn, thread_id, unknown) if unknown else ():
            cache.set(thread_id, stored.channel, tree)
            whole[stored.value] = _whole(tree)
    except DamagedDataError as error:
        raise error.in_thread(thread_id) from None
    return whole, left


def _fetched(
    conn: Connection, thread_id: str, wanted: list[tuple[_Stored, DataKey | None, KnownTree | None]]
) -> Iterator[tuple[_Stored, KnownTree]]:
    """Each value comes with its key, and with another version whose pieces need no fetching."""
    nodes: dict[PieceId, bytes] = {}
    # A leaf's id is a hash under its key, so leaves under different keys cannot be mistaken for each other.
    opened: dict[PieceId, bytes] = {}
    for *_, known in wanted:
        if known is not None and known.leaves is not None:
            nodes |= {node: children for children, node in known.nodes.items()}
            opened |= {leaf: known.leaves.content(leaf) for leaf in known.leaves.places}
    heads = (stored.head for stored, *_ in wanted)
    pieces, _ = fetch_trees(conn, thread_id, heads, known_nodes=nodes, known_leaves=opened)
    for stored, key, _ in wanted:
        prefix = compact.prefix_of(stored.head, key)
        ids, contents = compact.leaves_of(stored.head, pieces, opened, compact.leaf_opener(key), prefix)
        leaves = Leaves.of(b"".join([prefix, *contents]), len(prefix), ids, contents)
        yield stored, replace(_outline(stored, pieces), leaves=leaves, key=key, unread=())


def learn(conn: Connection, record: CheckpointRecord, cache: PieceCache) -> None:
    """Note which pieces a stored checkpoint uses, without reading the leaves."""
    thread_id = record.address.thread_id
    trees = [
        _Stored(channel, value, head, is_write)
        for channel, value, is_write in compact_values_of(with_open_container(record))
        if isinstance(head := compact.read_head(value.data), Head)
        and head.version > 1
        and not cache.get(thread_id, channel)
    ]
    nodes, _ = fetch_trees(conn, thread_id, (stored.head for stored in trees), leaves=False)
    for stored in trees:
        cache.set(thread_id, stored.channel, _outline(stored, nodes))
