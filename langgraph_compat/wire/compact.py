"""The compact format: a head, which stands where the value stood, and a tree of pieces named by their hashes.

Format 2 is written, and formats 1 and 2 are read. docs/compact-layout.md specifies both.
"""

import hmac
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b, sha256, shake_256
from typing import NamedTuple, TypeGuard

import msgpack
import ormsgpack

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import msgpack_codec
from langgraph_compat.wire.compact_frames import frame, unframe
from langgraph_compat.wire.records import Cipher, PieceId, Serialized, Value

TAG, TAG_2 = TAGS = ("compact-1", "compact-2")
# An encrypted value with all its pieces: how it travels when there is no key to open it with.
BUNDLE_TAGS = ("compact-bundle-1", "compact-bundle-2")
# An id of format 2 is its piece's height and a hash. Release 0.1.0 cannot see which such pieces are in use, and it
# deletes only by ids of 16 bytes, so the added byte also keeps them from its prune.
HASH_SIZE, ID_SIZE = 16, 17
KEY_SIZE = 32
# A read takes one query per level, so the height is bounded and the head takes any excess.
MAX_HEIGHT = 4
MAX_VALUE = 2**30  # what one Postgres value holds

_SPLITTERS = {size: re.compile(b".{1,%d}" % size, re.DOTALL).findall for size in (HASH_SIZE, ID_SIZE)}

_STOCK_CIPHER = (
    "langgraph.checkpoint.serde.encrypted",
    "EncryptedSerializer.from_pycryptodome_aes.<locals>.PycryptodomeAesCipher",
)


def has_one_key(cipher: object) -> bool:
    """Whether whatever this cipher decrypts is known to be under the key with which it encrypts."""
    return (type(cipher).__module__, type(cipher).__qualname__) == _STOCK_CIPHER and not vars(cipher)


class DataKey:
    """The random key that names and encrypts a value's leaves. The head holds it, encrypted by the user's cipher.

    A cipher may decrypt with several keys and not tell which one worked. A piece that it encrypted earlier could
    then need a retired key, so only the head, which each write makes anew, may depend on that cipher.
    """

    def __init__(self, secret: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV  # few savers need it

        self.secret = secret
        # AES-SIV needs no nonce: a piece's name already tells which pieces are equal. Its key is not derived by
        # HMAC, which names the leaves under the same secret: a leaf's id must never equal a derived key.
        self._cipher = AESSIV(shake_256(b"compat data key 1" + secret).digest(64))

    def encrypt(self, plain: bytes) -> bytes:
        return self._cipher.encrypt(plain, None)

    def decrypt(self, data: bytes) -> bytes | None:
        """None if the data was changed, or is under another key."""
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(data, None)
        except (InvalidTag, ValueError):
            return None


class PieceKeyError(Exception):
    """The cipher opens a value's head, but not one of its pieces."""


class Decrypted(Serialized):
    """A value that is stored encrypted, and was opened with the serializer's cipher as it was read."""

    __slots__ = ()


class Small(NamedTuple):
    """The head of a value that is too small to cut."""

    tag: str
    framed: bytes


class Head(NamedTuple):
    tag: str
    size: int
    # The bytes before the first piece. With a cipher they are encrypted, in format 1 together with the hashing key.
    prefix: bytes
    # Of the highest piece in `top`. Leaves have 0.
    height: int
    # Joined ids. In format 2 lower ones may follow, so that an append rewrites no inner piece.
    top: bytes
    cipher: str | None = None
    # Format 2: the data key, as the cipher encrypted it.
    sealed_key: bytes = b""
    version: int = 2

    @property
    def top_ids(self) -> list[PieceId]:
        return ids_in(self.top, HASH_SIZE if self.version == 1 else ID_SIZE)

    @property
    def tops(self) -> list[list[PieceId]]:
        """`top_ids` by height, from 0."""
        found: list[list[PieceId]] = [[] for _ in range(self.height + 1)]
        for piece_id in self.top_ids:
            found[self.height if self.version == 1 else piece_id[0]].append(piece_id)
        return found

    @property
    def sealed(self) -> Serialized:
        """The part of an encrypted head that the user's cipher wrote."""
        return Serialized(f"{self.tag}+{self.cipher}", self.prefix if self.version == 1 else self.sealed_key)


def is_compact(value: Value) -> TypeGuard[Serialized]:
    return type(value) is Serialized and value.tag in TAGS


def _damaged(what: str) -> DamagedDataError:
    return DamagedDataError(f"{what}. Restore the thread from a backup; `langgraph-compat verify` lists damage.")


def _damaged_piece(piece_id: PieceId) -> DamagedDataError:
    return _damaged(f"The compact piece {piece_id.hex()} is damaged")


def ids_in(children: bytes, size: int = HASH_SIZE) -> list[PieceId]:
    return _SPLITTERS[size](children)


def leaf_id(plain: bytes | memoryview, secret: bytes | None = None) -> PieceId:
    return b"\0" + (sha256(plain).digest() if secret is None else hmac.digest(secret, plain, "sha256"))[:HASH_SIZE]


def node_id(children: bytes) -> PieceId:
    return bytes([children[0] + 1]) + sha256(children).digest()[:HASH_SIZE]


def write_head(head: Head | Small) -> Serialized:
    if isinstance(head, Small):
        return Serialized(TAG_2, ormsgpack.packb((head.tag, head.framed)))
    if head.version == 1:
        return Serialized(TAG, msgpack.packb(head[:6]))
    sealing = () if head.cipher is None else (head.cipher, head.sealed_key)
    return Serialized(TAG_2, ormsgpack.packb((*head[:3], head.top, *sealing)))


def read_head(data: bytes) -> Head | Small:
    """Of either format: their forms differ, except for that of a small value."""
    try:
        fields = msgpack.unpackb(data)
    except msgpack_codec.PARSE_ERRORS:
        fields = None
    match fields:
        case [str(tag), bytes(framed)]:
            return Small(tag, framed)
        case [str(tag), int(size), bytes(prefix), bytes(top), *sealing] if (
            0 <= size <= MAX_VALUE
            and len(top) % ID_SIZE == 0
            and (heights := list(top[::ID_SIZE]) or [0])[0] <= MAX_HEIGHT
            and heights == sorted(heights, reverse=True)
            and (not sealing or list(map(type, sealing)) == [str, bytes])
        ):
            return Head(tag, size, prefix, heights[0], top, *sealing)
        case [str(tag), int(size), bytes(prefix), int(height), bytes(top), str() | None as cipher] if (
            0 <= height <= MAX_HEIGHT and 0 <= size <= MAX_VALUE and len(top) % HASH_SIZE == 0
        ):
            return Head(tag, size, prefix, height, top, cipher, version=1)
    raise _damaged("A compact value's head does not parse")


def children_of(ids: Iterable[PieceId], pieces: Mapping[PieceId, bytes]) -> list[PieceId]:
    """The next level down, each node checked against its name."""
    children: list[PieceId] = []
    for piece_id in ids:
        data, size = _piece(pieces, piece_id), len(piece_id)
        if size == HASH_SIZE:
            is_named = blake2b(data, digest_size=HASH_SIZE).digest() == piece_id
        else:
            is_named = set(data[::size]) == {piece_id[0] - 1} and node_id(data) == piece_id
        if not is_named or len(data) % size:
            raise _damaged_piece(piece_id)
        children += ids_in(data, size)
    return children


def levels(head: Head, pieces: Mapping[PieceId, bytes]) -> list[list[PieceId]]:
    """The ids on each level from the top; the last are the leaves, in order."""
    *lower, highest = head.tops
    found = [highest]
    for own in reversed(lower):
        found.append(children_of(found[-1], pieces) + own)
        if len(found[-1]) > head.size:
            raise _damaged("A compact value has more pieces than bytes")
    return found


def _piece(pieces: Mapping[PieceId, bytes], piece_id: PieceId) -> bytes:
    if (data := pieces.get(piece_id)) is None:
        raise _damaged(f"The compact piece {piece_id.hex()} is missing")
    return data


def checked_leaf(piece_id: PieceId, framed: bytes | None, secret: bytes | None = None) -> bytes:
    """A leaf's content. The id of format 1 is that of format 2 without the height."""
    if framed is None or not leaf_id(plain := unframe(framed), secret).endswith(piece_id):
        raise _damaged_piece(piece_id)
    return plain


def stored_leaf(plain: bytes, key: DataKey | None) -> bytes:
    return frame(plain) if key is None else key.encrypt(frame(plain))


def data_key_of(head: Head, cipher: Cipher, known: DataKey | None = None) -> DataKey:
    """For an encrypted head of format 2. It is `known` itself if that is the key. Raises the cipher's own errors."""
    secret = cipher.decrypt(head.cipher or "", head.sealed_key)
    if len(secret) != KEY_SIZE:
        raise ValueError("The cipher did not give a data key")
    return known if known is not None and hmac.compare_digest(known.secret, secret) else DataKey(secret)


def prefix_of(head: Head, key: DataKey | None) -> bytes:
    """For a head of format 2."""
    if key is None:
        return head.prefix
    if (framed := key.decrypt(head.prefix)) is None:
        raise ValueError("The data key does not open the head")  # a cipher may not notice that its key is wrong
    return unframe(framed)


def leaves_of(
    head: Head,
    pieces: Mapping[PieceId, bytes],
    opened: dict[PieceId, bytes],
    open_leaf: Callable[[PieceId, bytes], bytes],
    prefix: bytes,
) -> tuple[list[PieceId], list[bytes]]:
    """The ids and contents of a value's leaves, in order. `opened` collects checked leaves, and is trusted."""
    ids = levels(head, pieces)[-1]
    for piece_id in ids:
        if piece_id not in opened:
            opened[piece_id] = open_leaf(piece_id, _piece(pieces, piece_id))
    parts = list(map(opened.__getitem__, ids))
    if (size := len(prefix) + sum(map(len, parts))) != head.size:
        raise _damaged(f"A compact value's pieces hold {size} bytes where its head says {head.size}")
    return ids, parts


def leaf_opener(key: DataKey | None) -> Callable[[PieceId, bytes], bytes]:
    if key is None:
        return checked_leaf
    return lambda piece_id, data: checked_leaf(piece_id, key.decrypt(data), key.secret)


def _format_1_opener(cipher: Cipher, secret: bytes, names: list[str]) -> Callable[[PieceId, bytes], bytes]:
    """Release 0.1.0 shared pieces across a change of key, so a piece may be under another name than its head."""

    def decrypted(piece_id: PieceId, data: bytes) -> bytes:
        for at, name in enumerate(names):
            with suppress(Exception):
                plain = checked_leaf(piece_id, cipher.decrypt(name, data), secret)
                names.insert(0, names.pop(at))
                return plain
        raise PieceKeyError(piece_id.hex())

    return decrypted


def opening(
    head: Head, cipher: Cipher | None, other_names: Iterable[str] = ()
) -> tuple[bytes, Callable[[PieceId, bytes], bytes]]:
    """A head's plain prefix, and the function from a leaf's id and data to its checked content."""
    if cipher is None or head.cipher is None:
        return head.prefix, checked_leaf
    if head.version == 1:
        start = cipher.decrypt(head.cipher, head.prefix)
        names = list(dict.fromkeys([head.cipher, *other_names]))
        return start[KEY_SIZE:], _format_1_opener(cipher, start[:KEY_SIZE], names)
    key = data_key_of(head, cipher)
    return prefix_of(head, key), leaf_opener(key)


def assemble(
    head: Head,
    pieces: Mapping[PieceId, bytes],
    opened: dict[PieceId, bytes],
    cipher: Cipher | None = None,
    other_names: Iterable[str] = (),
) -> Serialized:
    """The whole value, or an error. `opened` collects checked leaves, for values that share them."""
    prefix, open_leaf = opening(head, cipher, other_names)
    return Serialized(head.tag, b"".join([prefix, *leaves_of(head, pieces, opened, open_leaf, prefix)[1]]))


def bundle(head: Head, pieces: Mapping[PieceId, bytes]) -> Serialized:
    used = sorted({piece_id for level in levels(head, pieces) for piece_id in level})
    contents = [[piece_id, _piece(pieces, piece_id)] for piece_id in used]
    return Serialized(BUNDLE_TAGS[head.version - 1], msgpack.packb([write_head(head).data, contents]))


def bundle_parts(data: bytes) -> tuple[bytes, dict[PieceId, bytes]]:
    """A bundle's head and pieces, unchecked."""
    match msgpack_codec.unpack(data):
        case [bytes(head_data), list(contents)] if all(
            type(pair) is list and list(map(type, pair)) == [bytes, bytes] for pair in contents
        ):
            return head_data, dict(contents)
    raise _damaged("A bundled compact value does not parse")


def unbundle(data: bytes) -> tuple[Head, dict[PieceId, bytes]]:
    head_data, pieces = bundle_parts(data)
    if isinstance(head := read_head(head_data), Head) and bundle(head, pieces).data == data:
        return head, pieces
    raise _damaged("A bundled compact value does not parse")


def bundled_head(data: bytes) -> Head:
    """The head of a bundle that has been checked, without parsing its pieces."""
    reader = msgpack_codec.cursor(data)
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
        return Serialized(head.tag, unframe(head.framed))
    return Serialized(head.tag, head.prefix) if head.cipher is None else head.sealed
