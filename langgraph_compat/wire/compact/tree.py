"""A value as a head, which stands where the value stood, and a tree of pieces named by their hashes."""

import hmac
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b, sha256
from itertools import islice, takewhile
from operator import is_
from typing import NamedTuple, Protocol, TypeAlias, TypeGuard

import msgpack

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import packed
from langgraph_compat.wire.compact.cutting import cut
from langgraph_compat.wire.compact.data_keys import DataKey, has_one_key
from langgraph_compat.wire.compact.frames import frame, unframe
from langgraph_compat.wire.records import Stored, Value

TAG = "compact-1"
# An encrypted value with all its pieces: how it travels when there is no key to open it with.
BUNDLE_TAG = "compact-bundle-1"
ID_SIZE = 16
KEY_SIZE = 32
# A read takes one query per level, so the height is bounded and the head takes any excess.
MAX_HEIGHT = 4
SMALLEST_TREE = 2048
MAX_VALUE = 2**30  # what one Postgres value holds
_HEAD_WIDTH, _NODE_WIDTH, _WIDEST_NODE = 16, 12, 64

PieceId: TypeAlias = bytes


class Cipher(Protocol):
    def encrypt(self, plaintext: bytes) -> tuple[str, bytes]: ...
    def decrypt(self, ciphername: str, ciphertext: bytes) -> bytes: ...


class PieceKeyError(Exception):
    """The cipher opens a value's head, but not one of its pieces."""


class Small(NamedTuple):
    """The head of a value that is too small to cut."""

    tag: str
    framed: bytes


class Head(NamedTuple):
    tag: str
    size: int
    # The bytes before the first piece. With a cipher: the ciphertext of the hashing key and those bytes.
    prefix: bytes
    # 0 if `top` names the leaves themselves.
    height: int
    top: bytes
    cipher: str | None
    # Whether the hashing key encrypts the leaves too, instead of the cipher.
    has_data_key: bool = False


class Tree(NamedTuple):
    """A value that has been cut. Leaves are still plain, as only the new ones need compressing."""

    head: Head
    leaves: dict[PieceId, bytes]
    nodes: dict[PieceId, bytes]


class Leaf(NamedTuple):
    """A leaf that has been checked. Reading the same stored bytes again needs no second check."""

    stored: bytes | None
    plain: bytes


def is_compact(value: Value) -> TypeGuard[Stored]:
    return type(value) is Stored and value.tag == TAG


def _damaged(what: str) -> DamagedDataError:
    return DamagedDataError(f"{what}. Restore the thread from a backup; `langgraph-compat verify` lists damage.")


def ids_in(children: bytes) -> list[PieceId]:
    return [children[at : at + ID_SIZE] for at in range(0, len(children), ID_SIZE)]


def _leaf_namer(key: bytes | None) -> Callable[[bytes], PieceId]:
    if key is None:
        return lambda plain: sha256(plain).digest()[:ID_SIZE]
    return lambda plain: hmac.digest(key, plain, "sha256")[:ID_SIZE]


def node_id(children: bytes) -> PieceId:
    return blake2b(children, digest_size=ID_SIZE).digest()


def write_head(head: Head | Small) -> Stored:
    return Stored(TAG, msgpack.packb(head if isinstance(head, Small) or head.has_data_key else head[:-1]))


def read_head(data: bytes) -> Head | Small:
    try:
        fields = msgpack.unpackb(data)
    except packed.PARSE_ERRORS:
        fields = None
    match fields:
        case [str(tag), bytes(framed)]:
            return Small(tag, framed)
        case [str(tag), int(size), bytes(prefix), int(height), bytes(top), str() | None as cipher, *rest] if (
            0 <= height <= MAX_HEIGHT
            and 0 <= size <= MAX_VALUE
            and len(top) % ID_SIZE == 0
            and (not rest or (rest == [True] and cipher is not None))
        ):
            return Head(tag, size, prefix, height, top, cipher, bool(rest))
    raise _damaged("A compact value's head does not parse")


def build(
    value: Stored, cipher: Cipher | None = None, key: bytes | None = None, earlier: Mapping[PieceId, Leaf] = {}
) -> Tree:
    """Cut a value. With a cipher, `key` keys both the pieces' names and the places of the cuts.

    `earlier` has another version's leaves in order, under the same key. It only saves time.
    """
    name = _leaf_namer(key)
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


def children_of(ids: list[PieceId], pieces: Mapping[PieceId, bytes]) -> list[PieceId]:
    """The next level down, each node checked against its name."""
    children: list[PieceId] = []
    for piece_id in ids:
        data = _piece(pieces, piece_id)
        if node_id(data) != piece_id or len(data) % ID_SIZE:
            raise _damaged(f"The compact piece {piece_id.hex()} is damaged")
        children += ids_in(data)
    return children


def levels(head: Head, pieces: Mapping[PieceId, bytes]) -> list[list[PieceId]]:
    """The ids on each level from the top; the last are the leaves, in order."""
    found = [ids_in(head.top)]
    for _ in range(head.height):
        found.append(children_of(found[-1], pieces))
        if len(found[-1]) > head.size:
            raise _damaged("A compact value has more pieces than bytes")
    return found


def _piece(pieces: Mapping[PieceId, bytes], piece_id: PieceId) -> bytes:
    if (data := pieces.get(piece_id)) is None:
        raise _damaged(f"The compact piece {piece_id.hex()} is missing")
    return data


def key_to_share(head: Head, cipher: Cipher) -> bytes | None:
    """The head's hashing key, if a value that this cipher encrypts now may use the head's pieces."""
    if head.cipher is not None and head.has_data_key != has_one_key(cipher):
        with suppress(Exception):  # each cipher has its own error for another key
            if len(key := cipher.decrypt(head.cipher, head.prefix)[:KEY_SIZE]) == KEY_SIZE:
                return key
    return None


def _leaf_opener(
    head: Head, cipher: Cipher | None, key: bytes | None, other_names: Iterable[str]
) -> Callable[[PieceId, bytes], bytes]:
    name = _leaf_namer(key)
    data_key = DataKey(key) if key is not None and head.has_data_key else None

    def checked(piece_id: PieceId, data: bytes) -> bytes:
        framed = data if data_key is None else data_key.decrypt(data)
        if framed is None or name(plain := unframe(framed)) != piece_id:
            raise _damaged(f"The compact piece {piece_id.hex()} is damaged")
        return plain

    if cipher is None or head.cipher is None or data_key is not None:
        return checked
    names = list(dict.fromkeys([head.cipher, *other_names]))

    def decrypted(piece_id: PieceId, data: bytes) -> bytes:
        """An early release shared pieces across a change of key, so a piece may be under another name."""
        for at, cipher_name in enumerate(names):
            with suppress(Exception):
                plain = checked(piece_id, cipher.decrypt(cipher_name, data))
                names.insert(0, names.pop(at))
                return plain
        raise PieceKeyError(piece_id.hex())

    return decrypted


def assemble(
    head: Head,
    pieces: Mapping[PieceId, bytes],
    opened: dict[PieceId, Leaf],
    cipher: Cipher | None = None,
    other_names: Iterable[str] = (),
) -> Stored:
    """The whole value, or an error. `opened` collects checked leaves, for values that share them."""
    key, prefix = None, head.prefix
    if cipher is not None and head.cipher is not None:
        secret = cipher.decrypt(head.cipher, prefix)
        key, prefix = secret[:KEY_SIZE], secret[KEY_SIZE:]
    open_leaf, parts, size = _leaf_opener(head, cipher, key, other_names), [prefix], len(prefix)
    for piece_id in levels(head, pieces)[-1]:
        data, plain = opened.get(piece_id) or (None, b"")
        if data is None or data != pieces.get(piece_id):
            data = _piece(pieces, piece_id)
            plain = open_leaf(piece_id, data)
            opened[piece_id] = Leaf(data, plain)
        parts.append(plain)
        size += len(plain)
    if size != head.size:
        raise _damaged(f"A compact value's pieces hold {size} bytes where its head says {head.size}")
    return Stored(head.tag, b"".join(parts))


def bundle(head: Head, pieces: Mapping[PieceId, bytes]) -> Stored:
    used = sorted({piece_id for level in levels(head, pieces) for piece_id in level})
    contents = [[piece_id, _piece(pieces, piece_id)] for piece_id in used]
    return Stored(BUNDLE_TAG, msgpack.packb([write_head(head).data, contents]))


def unbundle(data: bytes) -> tuple[Head, dict[PieceId, bytes]]:
    match packed.unpack(data):
        case [bytes(head_data), list(contents)] if isinstance(head := read_head(head_data), Head) and all(
            type(pair) is list and list(map(type, pair)) == [bytes, bytes] for pair in contents
        ):
            pieces = dict(contents)
            if bundle(head, pieces).data == data:
                return head, pieces
    raise _damaged("A bundled compact value does not parse")


def bundled_head(data: bytes) -> Head:
    """The head of a bundle that has been checked, without parsing its pieces."""
    reader = packed.cursor(data)
    reader.read_array_header()
    head = read_head(reader.unpack())
    assert isinstance(head, Head)
    return head


def peek(value: Value) -> Value:
    """A small compact value in full, or the first bytes of a large one: enough to tell what kind it is."""
    if not is_compact(value):
        return value
    head = read_head(value.data)
    if isinstance(head, Small):
        return Stored(head.tag, unframe(head.framed))
    return Stored(head.tag if head.cipher is None else f"{head.tag}+{head.cipher}", head.prefix)
