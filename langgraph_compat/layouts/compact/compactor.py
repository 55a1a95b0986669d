"""Turning values into heads, and into the few pieces that a thread lacks."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice, takewhile
from operator import is_
from typing import NamedTuple

from langgraph_compat.db.queries import Preconditions
from langgraph_compat.layouts.compact.chunker import cut
from langgraph_compat.reader.pieces import KnownTree
from langgraph_compat.wire import compact
from langgraph_compat.wire.compact import (
    KEY_SIZE,
    MAX_HEIGHT,
    DataKey,
    Head,
    Leaf,
    Small,
    frame,
    has_one_key,
    leaf_namer,
    node_id,
)
from langgraph_compat.wire.records import (
    Cipher,
    PieceId,
    Serialized,
    encrypted,
)

_HEAD_WIDTH, _NODE_WIDTH, _WIDEST_NODE = 16, 12, 64


class Tree(NamedTuple):
    """A value that has been cut. Leaves are still plain, as only the new ones need compressing."""

    head: Head
    leaves: dict[PieceId, bytes]
    nodes: dict[PieceId, bytes]


def build(
    value: Serialized, cipher: Cipher | None = None, key: bytes | None = None, earlier: Mapping[PieceId, Leaf] = {}
) -> Tree:
    """Cut a value. With a cipher, `key` keys both the pieces' names and the places of the cuts.

    `earlier` has another version's leaves in order, under the same key. It only saves time.
    """
    name = leaf_namer(key)
    old = [leaf.plain for leaf in earlier.values()]
    prefix, plain = cut(value, 0 if key is None else int.from_bytes(name(b"cuts")[:8]), old)
    ids = list(islice(earlier, sum(takewhile(bool, map(is_, plain, old)))))
    ids += map(name, plain[len(ids) :])
    leaves, height = dict(zip(ids, plain, strict=True)), 0
    nodes: dict[PieceId, bytes] = {}
    while len(ids) > _HEAD_WIDTH and height < MAX_HEIGHT:
        groups = _grouped(ids)
        ids, height = list(map(node_id, groups)), height + 1
        nodes.update(zip(ids, groups, strict=True))
    cipher_name = None
    if cipher is not None and key is not None:
        cipher_name, prefix = cipher.encrypt(key + prefix)
    has_data_key = cipher_name is not None and not has_one_key(cipher)
    head = Head(value.tag, len(value.data), prefix, height, b"".join(ids), cipher_name, has_data_key)
    return Tree(head, leaves, nodes)


def _grouped(ids: list[PieceId]) -> list[bytes]:
    groups, start = [], 0
    for end, piece_id in enumerate(ids, start=1):
        if (piece_id[0] % _NODE_WIDTH == 0 and end - start > 1) or end - start == _WIDEST_NODE or end == len(ids):
            groups.append(b"".join(ids[start:end]))
            start = end
    return groups


def stored_leaf(plain: bytes, cipher: Cipher | DataKey | None) -> bytes:
    if isinstance(cipher, DataKey):
        return cipher.encrypt(frame(plain))
    return frame(plain) if cipher is None else cipher.encrypt(frame(plain))[1]


def key_to_share(head: Head, cipher: Cipher) -> bytes | None:
    """The head's hashing key, if a value that this cipher encrypts now may use the head's pieces."""
    if head.cipher is not None and head.has_data_key != has_one_key(cipher):
        with suppress(Exception):  # each cipher has its own error for another key
            if len(key := cipher.decrypt(head.cipher, head.prefix)[:KEY_SIZE]) == KEY_SIZE:
                return key
    return None


class Compactor:
    """Turns the values of one write into heads, and adds the pieces that they lack to `preconditions`."""

    def __init__(
        self, preconditions: Preconditions, base: Callable[[str], KnownTree | None], cipher: Cipher | None = None
    ) -> None:
        self._preconditions = preconditions
        self._base = base
        self._cipher = cipher
        self.trees: dict[str, KnownTree] = {}

    def __call__(self, channel: str, value: Serialized) -> Serialized:
        """`value` is plain; it is encrypted here if there is a cipher."""
        cipher = self._cipher
        if value.tag == compact.BUNDLE_TAG:
            return self._unbundled(channel, value)
        if len(value.data) < compact.SMALLEST_TREE:
            value = encrypted(value, cipher)
            # Compressing a small value takes longer than the rest of its write, for a few hundred bytes.
            return compact.write_head(Small(value.tag, compact.frame(value.data, compress=False)))
        return self._cut(channel, value, self._base(channel))

    def _cut(self, channel: str, value: Serialized, base: KnownTree | None) -> Serialized:
        cipher, key = self._cipher, None
        if cipher is not None:
            key = None if base is None else key_to_share(base.head, cipher)
            if key is None:
                base, key = None, os.urandom(compact.KEY_SIZE)
        elif base is not None and base.head.cipher is not None:
            base = None
        earlier = base.leaves if base is not None and base.key == key else {}
        head, plain, nodes = build(value, cipher, key, earlier)
        if base is not None and head.cipher != base.head.cipher:
            return self._cut(channel, value, None)  # the retired key must not open what is written from now on
        ids = frozenset(plain).union(nodes)
        leaf_cipher = DataKey(key) if key is not None and head.has_data_key else cipher
        new = {i: nodes.get(i) or stored_leaf(plain[i], leaf_cipher) for i in self._missing(ids, base)}
        self._preconditions.new_pieces |= new
        leaves = {i: earlier.get(i) or Leaf(new.get(i), data) for i, data in plain.items()}
        self.trees[channel] = KnownTree(head, ids, leaves, key)
        return compact.write_head(head)

    def _unbundled(self, channel: str, value: Serialized) -> Serialized:
        head, pieces = compact.unbundle(value.data)
        new = self._missing(frozenset(pieces), self._base(channel))
        self.trees[channel] = KnownTree(head, frozenset(pieces), {})
        self._preconditions.new_pieces |= {piece_id: pieces[piece_id] for piece_id in new}
        return compact.write_head(head)

    def _missing(self, ids: frozenset[PieceId], base: KnownTree | None) -> frozenset[PieceId]:
        if base is None or ids.isdisjoint(base.ids):
            return ids
        # Pieces are deleted only when nothing reaches them, so a tree's top vouches for all of it.
        self._preconditions.old_pieces.update(compact.ids_in(base.head.top))
        return ids - base.ids
