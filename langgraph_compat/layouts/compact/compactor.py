"""Turning values into heads, and into the few pieces that a thread lacks."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from weakref import WeakKeyDictionary

from langgraph_compat.db.queries import Preconditions
from langgraph_compat.layouts.compact import chunker
from langgraph_compat.reader.pieces import KnownTree
from langgraph_compat.wire import codec, compact
from langgraph_compat.wire.compact import ID_SIZE, KEY_SIZE, MAX_HEIGHT, DataKey, Head, Small
from langgraph_compat.wire.compact_frames import frame
from langgraph_compat.wire.records import Cipher, PieceId, Serialized, encrypted

SMALLEST_TREE = 2048
# A level with no more ids than this stays in the head.
_HEAD_WIDTH = 12
# A node has 4 to 32 ids, and ends at the first whose hash starts low. What is left over stays in the head.
_NODE = re.compile(rb"((?:.{17}){3}(?:.[\x40-\xff].{15}){0,28}+.{17})|.+", re.DOTALL)


def build(value: Serialized, key: DataKey | None = None, earlier: KnownTree | None = None) -> KnownTree:
    """Cut a value. `key` keys both the leaves' names and the places of the cuts. The head is not sealed yet.

    `earlier` is another version under the same key. It only saves time.
    """
    name = compact.leaf_id if key is None else partial(compact.leaf_id, secret=key.secret)
    seed = 0 if key is None else int.from_bytes(name(b"cuts")[-8:])
    leaves = chunker.cut(value, name, seed, earlier.leaves if earlier else None)
    known_nodes = earlier.nodes if earlier else {}
    level, lower, nodes = b"".join(leaves.ids), b"", dict[bytes, PieceId]()
    while len(level) > _HEAD_WIDTH * ID_SIZE and level[0] < MAX_HEIGHT:
        if not (groups := list(filter(None, _NODE.findall(level)))):
            break
        ids = [known_nodes.get(group) or compact.node_id(group) for group in groups]
        nodes.update(zip(groups, ids, strict=True))
        level, lower = b"".join(ids), level[sum(map(len, groups)) :] + lower
    head = Head(value.tag, len(value.data), value.data[: leaves.start], level[0] if level else 0, level + lower)
    return KnownTree(head, leaves.places.keys() | nodes.values(), nodes, leaves, key)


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


class Compactor:
    """Turns the values of one write into heads, and adds the pieces that they lack to `preconditions`."""

    def __init__(
        self,
        preconditions: Preconditions,
        base: Callable[[str, Serialized], KnownTree | None],
        cipher: Cipher | None = None,
    ) -> None:
        """`base` gives the stored tree that a channel's new value most resembles."""
        self._preconditions = preconditions
        self._base = base
        self._cipher = cipher
        self.trees: dict[str, KnownTree] = {}
        # False for values that are about to be compressed together.
        self.compresses = True

    def __call__(self, channel: str, value: Serialized) -> Serialized:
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
        cipher, key = self._cipher, None
        if base is not None and (base.head.version == 1 or (base.head.cipher is None) != (cipher is None)):
            base = None
        if cipher is not None:
            key = None if base is None else base.key_for(base.head, cipher)
            if key is None:
                base, key = None, DataKey(os.urandom(KEY_SIZE))
        earlier = base if base is not None and base.key is key else None
        if earlier and earlier.leaves and key is None and (earlier.head.tag, earlier.leaves.data) == value:
            tree = earlier  # SQLite stores every channel at each step, changed or not
        else:
            tree = build(value, key, earlier if len(value.data) >= SMALLEST_TREE else None)
        if cipher is not None and key is not None:
            if base is not None and compact.has_one_key(cipher):
                name, sealed_key = base.head.cipher, base.head.sealed_key
            else:
                name, sealed_key = cipher.encrypt(key.secret)
            if base is not None and name != base.head.cipher:
                return self._cut(channel, value, None)  # the retired key must not open what is written from now on
            prefix = key.encrypt(frame(tree.head.prefix, compress=False))
            tree = tree._replace(head=tree.head._replace(prefix=prefix, cipher=name, sealed_key=sealed_key))
        self._preconditions.new_pieces |= stored_pieces(tree, self._missing(tree.ids, base))
        self.trees[channel] = tree
        return compact.write_head(tree.head)

    def _unbundled(self, channel: str, value: Serialized) -> Serialized:
        head, pieces = compact.unbundle(value.data)
        new = self._missing(set(pieces), self._base(channel, value))
        self.trees[channel] = KnownTree(head, set(pieces), {})
        self._preconditions.new_pieces |= {piece_id: pieces[piece_id] for piece_id in new}
        return compact.write_head(head)

    def _missing(self, ids: set[PieceId], base: KnownTree | None) -> set[PieceId]:
        if base is None or len(missing := ids - base.ids) == len(ids):
            return ids
        # Pieces are deleted only when nothing reaches them, so a tree's top vouches for all of it.
        self._preconditions.old_pieces.update(base.head.top_ids)
        return missing
