"""Turning values into heads, and into the few pieces that a thread lacks."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeAlias
from weakref import WeakKeyDictionary

from langgraph_compat.backends.changes import Pieces
from langgraph_compat.layouts.compact import chunker
from langgraph_compat.reader.pieces import KnownTree, Leaves
from langgraph_compat.wire import codec, compact
from langgraph_compat.wire.compact import ID_SIZE, KEY_SIZE, MAX_HEIGHT, DataKey, Head, Small
from langgraph_compat.wire.compact_frames import frame
from langgraph_compat.wire.records import Cipher, PieceId, Serialized, encrypted

# Gives the stored tree that a channel's new value most resembles.
FindBase: TypeAlias = Callable[[str, Serialized], KnownTree | None]

SMALLEST_TREE = 2048
# A level with no more ids than this stays in the head.
_HEAD_WIDTH = 12
# A node has 4 to 32 ids, and ends at the first whose hash starts low. What is left over stays in the head.
_NODE = re.compile(rb"((?:.{17}){3}(?:.[\x40-\xff].{15}){0,28}+.{17})|.+", re.DOTALL)


def _naming(key: DataKey | None) -> tuple[Callable[[bytes], PieceId], int]:
    """How leaves are named, and the seed of the places of the cuts."""
    if key is None:
        return compact.leaf_id, 0
    name = partial(compact.leaf_id, secret=key.secret)
    return name, int.from_bytes(name(b"cuts")[-8:])


def _grouped(levels: list[bytes], known: Mapping[bytes, PieceId]) -> tuple[bytes, dict[bytes, PieceId]]:
    """A head's ids and the nodes that this makes, for the joined ids of each height, from 0, that no node holds."""
    nodes: dict[bytes, PieceId] = {}
    for height, level in enumerate(levels):
        is_top = height == len(levels) - 1
        if height == MAX_HEIGHT or (is_top and len(level) <= _HEAD_WIDTH * ID_SIZE):
            break
        if groups := list(filter(None, _NODE.findall(level))):
            ids = [known.get(group) or compact.node_id(group) for group in groups]
            nodes.update(zip(groups, ids, strict=True))
            levels[height] = level[sum(map(len, groups)) :]
            levels[height + 1 : height + 2] = [b"".join((*levels[height + 1 : height + 2], *ids))]
    return b"".join(reversed(levels)), nodes


def _tree(value: Serialized, leaves: Leaves, top: bytes, nodes: dict[bytes, PieceId], key: DataKey | None) -> KnownTree:
    return KnownTree(
        Head(value.tag, len(value.data), value.data[: leaves.start], top[0] if top else 0, top), nodes, leaves, key
    )


def build(value: Serialized, key: DataKey | None = None, earlier: KnownTree | None = None) -> KnownTree:
    """Cut a value. `key` keys both the leaves' names and the places of the cuts. The head is not sealed yet.

    `earlier` is another version under the same key. It only saves time.
    """
    leaves = chunker.cut(value, *_naming(key), earlier.leaves if earlier else None)
    return _tree(value, leaves, *_grouped([b"".join(leaves.ids)], earlier.nodes if earlier else {}), key)


def extend(value: Serialized, earlier: KnownTree) -> tuple[KnownTree, dict[PieceId, bytes]] | None:
    """What `build` gives for a list that only grew, and its new pieces as they are stored. Else None.

    Apart from copies in C, it costs what was added.
    """
    old, key, top = earlier.leaves, earlier.key, earlier.head.top
    if old is None or value.tag != "msgpack" or not (cut := chunker.appended(value.data, *_naming(key), old)):
        return None
    leaves, new = cut
    heights, levels = top[::ID_SIZE], []
    for height in range(top[0] + 1):
        start = len(top) - heights.count(height) * ID_SIZE
        levels.append(top[start:])
        top = top[:start]
    in_nodes = len(old.ids) - len(levels[0]) // ID_SIZE
    if leaves.ids[:in_nodes] != old.ids[:in_nodes]:
        return None
    levels[0] = b"".join(leaves.ids[in_nodes:])
    top, nodes = _grouped(levels, earlier.nodes)
    for piece_id, content in new.items():
        new[piece_id] = compact.stored_leaf(content, key)
    new.update(zip(nodes.values(), nodes, strict=True))
    return _tree(value, leaves, top, earlier.nodes | nodes if nodes else earlier.nodes, key), new


def stored_pieces(tree: KnownTree, ids: Iterable[PieceId]) -> dict[PieceId, bytes]:
    """These pieces of a tree that `build` made, as they are stored."""
    assert tree.leaves is not None
    wanted = set(ids)
    found = {leaf: compact.stored_leaf(tree.leaves.content(leaf), tree.key) for leaf in wanted if not leaf[0]}
    if len(found) < len(wanted):
        found |= {node: children for children, node in tree.nodes.items() if node in wanted}
    return found


def is_worth_sharing(value: Serialized) -> bool:
    """Whether it holds messages, which other values of the thread are likely to repeat."""
    return len(value.data) > chunker.SMALLEST_MESSAGE and value.tag == "msgpack" and chunker.holds_messages(value.data)


_sealed_nulls = WeakKeyDictionary[Cipher, Serialized]()


def _sealed_null(cipher: Cipher) -> Serialized:
    """Most steps store a None, and the stock cipher is slow to start. The tag already tells that it is None."""
    if not compact.has_one_key(cipher):
        return encrypted(codec.NULL, cipher)
    return _sealed_nulls.get(cipher) or _sealed_nulls.setdefault(cipher, encrypted(codec.NULL, cipher))


def _last_tree(trees: dict[str, KnownTree], channel: str, value: Serialized) -> KnownTree | None:
    return trees.get(channel)


class Compactor:
    """Turns the values of one write into heads, and adds the pieces that they lack to `pieces`."""

    # False for values that are about to be compressed together.
    compresses = True

    def __init__(self, pieces: Pieces, cipher: Cipher | None = None, find_base: FindBase | None = None) -> None:
        """By default, a value builds on the last one of its channel that was encoded here."""
        self._pieces, self._cipher = pieces, cipher
        self.trees: dict[str, KnownTree] = {}
        self._base: FindBase = find_base or partial(_last_tree, self.trees)

    def encode(self, channel: str, value: Serialized) -> Serialized:
        """`value` is plain; it is encrypted here if there is a cipher."""
        if value.tag in compact.BUNDLE_TAGS:
            return self._unbundled(channel, value)
        if len(value.data) < SMALLEST_TREE and not is_worth_sharing(value):
            return self.whole(value)
        return self._cut(channel, value, self._base(channel, value))

    def whole(self, value: Serialized) -> Serialized:
        """A head with no pieces."""
        if self._cipher is not None:
            tag, data = _sealed_null(self._cipher) if value == codec.NULL else encrypted(value, self._cipher)
            return compact.write_head(Small(tag, frame(data, compress=False)))
        if value == codec.NULL:
            return value
        return compact.write_head(Small(value.tag, frame(value.data, self.compresses)))

    def _cut(self, channel: str, value: Serialized, base: KnownTree | None) -> Serialized:
        cipher, key, sealing = self._cipher, None, None
        if base is not None and (base.head.version == 1 or (base.head.cipher is None) != (cipher is None)):
            base = None
        if cipher is not None:
            base, key, sealing = _keyed(base, cipher)
        earlier = base if base is not None and base.key is key else None
        new: dict[PieceId, bytes] = {}
        if earlier and earlier.leaves and key is None and (earlier.head.tag, earlier.leaves.data) == value:
            # SQLite stores every channel at each step, changed or not.
            tree = KnownTree(earlier.head, earlier.nodes, earlier.leaves, stored=earlier.stored)
            self._count_on(earlier)
        elif earlier and (grown := extend(value, earlier)):
            tree, new = grown
            self._count_on(earlier)
        else:
            tree = build(value, key, earlier if len(value.data) >= SMALLEST_TREE else None)
            new = stored_pieces(tree, self._missing(tree.ids, base))
        if key is not None and sealing is not None:
            prefix = key.encrypt(frame(tree.head.prefix, compress=False))
            tree.head = tree.head._replace(prefix=prefix, cipher=sealing[0], sealed_key=sealing[1])
        self._pieces.new |= new
        self.trees[channel] = tree
        tree.stored = tree.stored or compact.write_head(tree.head)
        return tree.stored

    def _unbundled(self, channel: str, value: Serialized) -> Serialized:
        head, pieces = compact.unbundle(value.data)
        new = self._missing(set(pieces), self._base(channel, value))
        self.trees[channel] = KnownTree(head, {}, unread=set(pieces))
        self._pieces.new |= {piece_id: pieces[piece_id] for piece_id in new}
        return compact.write_head(head)

    def _missing(self, ids: set[PieceId], base: KnownTree | None) -> set[PieceId]:
        if base is None or len(missing := base.lacking(ids)) == len(ids):
            return ids
        self._count_on(base)
        return missing

    def _count_on(self, base: KnownTree) -> None:
        """Pieces are deleted only when nothing reaches them, so a tree's top vouches for all of it."""
        self._pieces.old.update(base.head.top_ids)


def _keyed(base: KnownTree | None, cipher: Cipher) -> tuple[KnownTree | None, DataKey, tuple[str, bytes]]:
    """`base` if its data key can stay, the data key, and that key as the cipher encrypts it."""
    if base is not None and (key := base.key_for(base.head, cipher)) is not None:
        if compact.has_one_key(cipher):
            return base, key, (base.head.cipher or "", base.head.sealed_key)
        # A retired key must not open what is written from now on.
        if (sealing := cipher.encrypt(key.secret))[0] == base.head.cipher:
            return base, key, sealing
    key = DataKey(os.urandom(KEY_SIZE))
    return None, key, cipher.encrypt(key.secret)
