"""Making stored compact values whole, and turning values into the few pieces that a thread lacks."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.storage import piece_rows
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import Needs
from langgraph_compat.wire import whole
from langgraph_compat.wire.compact import frames, tree
from langgraph_compat.wire.compact.data_keys import DataKey
from langgraph_compat.wire.compact.tree import Cipher, Head, Leaf, PieceId, Small
from langgraph_compat.wire.records import CheckpointRecord, Stored, Value, values_in, with_values

CACHE_BYTES = 32 * 2**20
_BYTES_PER_ID, _BYTES_PER_TREE = 320, 1024


class KnownTree(NamedTuple):
    head: Head
    ids: frozenset[PieceId]
    # In the value's order. Empty if only the tree's nodes were read.
    leaves: dict[PieceId, Leaf]
    # The key that named `leaves`, if they are encrypted.
    key: bytes | None = None


class KnownTrees:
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


def apart(record: CheckpointRecord) -> CheckpointRecord:
    """The record with our own SQLite container opened, so that its values can be seen."""
    if isinstance(record.checkpoint, Stored) and record.checkpoint.tag == whole.APART_TAG:
        return replace(record, checkpoint=whole.split(record.checkpoint))
    return record


def heads_of(values: Iterable[Value]) -> list[Head]:
    heads = (tree.read_head(value.data) for value in values if tree.is_compact(value))
    return [head for head in heads if isinstance(head, Head)]


def _in_thread(thread_id: str, error: DamagedDataError) -> DamagedDataError:
    return DamagedDataError(f"In thread {thread_id!r}: {error}")


class Expander:
    """Fetches the pieces of some of a thread's values together, then makes each value whole on demand."""

    def __init__(self, link: Link, thread_id: str, values: Iterable[Value]) -> None:
        self._thread_id = thread_id
        try:
            self.pieces = piece_rows.fetch_trees(link, thread_id, heads_of(values))[0]
        except DamagedDataError as error:
            raise _in_thread(thread_id, error) from None
        self.opened: dict[PieceId, Leaf] = {}

    def __call__(self, value: Stored) -> Stored:
        """The serializer's own bytes or, if they are encrypted, a bundle."""
        if value.tag != tree.TAG:
            return value
        try:
            return self._whole(tree.read_head(value.data))
        except DamagedDataError as error:
            raise _in_thread(self._thread_id, error) from None

    def _whole(self, head: Head | Small) -> Stored:
        if isinstance(head, Small):
            return Stored(head.tag, frames.unframe(head.framed))
        return tree.bundle(head, self.pieces) if head.cipher else tree.assemble(head, self.pieces, self.opened)


def expand(link: Link, records: list[CheckpointRecord], known: KnownTrees | None = None) -> list[CheckpointRecord]:
    """The records with no value left that depends on the pieces table."""
    records = list(map(apart, records))
    by_thread: dict[str, list[tuple[str, Stored]]] = {}
    for record in records:
        for channel, value in values_in(record):
            if tree.is_compact(value):
                by_thread.setdefault(record.address.thread_id, []).append((channel, value))
    if not by_thread:
        return records
    expanders = {thread: Expander(link, thread, (v for _, v in found)) for thread, found in by_thread.items()}
    for thread, found in by_thread.items():
        for channel, _ in found:
            if known is not None and (old := known.get(thread, channel)):
                expanders[thread].opened |= old.leaves

    def expanded(record: CheckpointRecord) -> CheckpointRecord:
        expander = expanders.get(record.address.thread_id)
        return record if expander is None else with_values(record, lambda _, value: expander(value))

    records = list(map(expanded, records))
    if known is not None:
        for thread, found in by_thread.items():
            _learn(known, thread, found, expanders[thread].pieces, expanders[thread].opened)
    return records


def _learn(
    known: KnownTrees,
    thread_id: str,
    values: list[tuple[str, Stored]],
    nodes: dict[PieceId, bytes],
    opened: dict[PieceId, Leaf],
) -> None:
    # Backwards, so that a channel's value wins over the writes to it.
    for channel, value in reversed(values):
        for head in heads_of([value]):
            if (old := known.get(thread_id, channel)) is None or old.head != head:
                levels = tree.levels(head, nodes)
                leaves = {piece_id: opened[piece_id] for piece_id in levels[-1] if piece_id in opened}
                old = KnownTree(head, frozenset().union(*levels), leaves)
            known.set(thread_id, channel, old)


def learn(link: Link, record: CheckpointRecord, known: KnownTrees) -> None:
    """Note which pieces a stored checkpoint uses, without reading the leaves."""
    thread_id = record.address.thread_id
    values = [(channel, value) for channel, value in values_in(apart(record)) if tree.is_compact(value)]
    nodes, _ = piece_rows.fetch_trees(link, thread_id, heads_of(value for _, value in values), leaves=False)
    _learn(known, thread_id, values, nodes, {})


class Compactor:
    """Turns the values of one write into heads, and adds the pieces that they lack to `needs`."""

    def __init__(self, needs: Needs, base: Callable[[str], KnownTree | None], cipher: Cipher | None = None) -> None:
        self._needs = needs
        self._base = base
        self._cipher = cipher
        self.trees: dict[str, KnownTree] = {}

    def __call__(self, channel: str, value: Stored) -> Stored:
        """`value` is plain; it is encrypted here if there is a cipher."""
        cipher = self._cipher
        if value.tag == tree.BUNDLE_TAG:
            return self._unbundled(channel, value)
        if len(value.data) < tree.SMALLEST_TREE:
            if cipher is not None:
                name, data = cipher.encrypt(value.data)
                value = Stored(f"{value.tag}+{name}", data)
            # Compressing a small value takes longer than the rest of its write, for a few hundred bytes.
            return tree.write_head(Small(value.tag, frames.frame(value.data, compress=False)))
        return self._cut(channel, value, self._base(channel))

    def _cut(self, channel: str, value: Stored, base: KnownTree | None) -> Stored:
        cipher, key = self._cipher, None
        if cipher is not None:
            key = None if base is None else tree.key_to_share(base.head, cipher)
            if key is None:
                base, key = None, os.urandom(tree.KEY_SIZE)
        elif base is not None and base.head.cipher is not None:
            base = None
        earlier = base.leaves if base is not None and base.key == key else {}
        head, plain, nodes = tree.build(value, cipher, key, earlier)
        if base is not None and head.cipher != base.head.cipher:
            return self._cut(channel, value, None)  # the retired key must not open what is written from now on
        ids = frozenset(plain).union(nodes)
        leaf_cipher = DataKey(key) if key is not None and head.has_data_key else cipher
        new = {i: nodes.get(i) or tree.stored_leaf(plain[i], leaf_cipher) for i in self._missing(ids, base)}
        self._needs.new_pieces |= new
        leaves = {i: earlier.get(i) or Leaf(new.get(i), data) for i, data in plain.items()}
        self.trees[channel] = KnownTree(head, ids, leaves, key)
        return tree.write_head(head)

    def _unbundled(self, channel: str, value: Stored) -> Stored:
        head, pieces = tree.unbundle(value.data)
        new = self._missing(frozenset(pieces), self._base(channel))
        self.trees[channel] = KnownTree(head, frozenset(pieces), {})
        self._needs.new_pieces |= {piece_id: pieces[piece_id] for piece_id in new}
        return tree.write_head(head)

    def _missing(self, ids: frozenset[PieceId], base: KnownTree | None) -> frozenset[PieceId]:
        if base is None or ids.isdisjoint(base.ids):
            return ids
        # Pieces are deleted only when nothing reaches them, so a tree's top vouches for all of it.
        self._needs.old_pieces.update(tree.ids_in(base.head.top))
        return ids - base.ids
