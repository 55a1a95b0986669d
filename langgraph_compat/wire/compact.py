"""The compact format: a head, which stands where the value stood, and a tree of pieces named by their hashes."""

import hmac
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b, sha256, shake_256
from typing import NamedTuple, TypeGuard

import msgpack
import zstandard

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import msgpack_codec
from langgraph_compat.wire.records import PIECE_ID_SIZE, Cipher, PieceId, Serialized, Value

_PLAIN, _ZSTD = b"\x00", b"\x01"
# Above any piece that we cut. It bounds what a damaged frame can make a reader allocate.
MAX_PIECE = 2**20


class _Contexts(threading.local):
    """zstandard's contexts are costly to make and cannot be shared between threads."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_contexts = _Contexts()


def frame(data: bytes, compress: bool = True) -> bytes:
    if compress and 128 < len(data) <= MAX_PIECE and len(smaller := _contexts.compress(data)) < len(data):
        return _ZSTD + smaller
    return _PLAIN + data


def unframe(framed: bytes) -> bytes:
    method, data = framed[:1], framed[1:]
    if method == _PLAIN:
        return data
    try:
        if method == _ZSTD and 0 < zstandard.frame_content_size(data) <= MAX_PIECE:
            return _contexts.decompress(data)
    except zstandard.ZstdError:
        pass
    raise DamagedDataError("A compact piece does not decompress. Restore the thread from a backup.")


# Encrypting pieces under a value's own data key, which its head holds encrypted by the user's cipher.
#
# A cipher may decrypt with several keys and not tell which one worked. A piece that it encrypted earlier could
# then need a retired key, so only the head, which each write makes anew, may depend on that cipher.

_STOCK_CIPHER = (
    "langgraph.checkpoint.serde.encrypted",
    "EncryptedSerializer.from_pycryptodome_aes.<locals>.PycryptodomeAesCipher",
)


def has_one_key(cipher: object) -> bool:
    """Whether whatever this cipher decrypts is known to be under the key with which it encrypts."""
    return (type(cipher).__module__, type(cipher).__qualname__) == _STOCK_CIPHER and not vars(cipher)


class DataKey:
    """AES-SIV, which needs no nonce: a piece's name already tells which pieces are equal."""

    def __init__(self, key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV  # few savers need it

        # Not by HMAC, which names the leaves under this key: a leaf's id must never equal a derived key.
        self._cipher = AESSIV(shake_256(b"compat data key 1" + key).digest(64))

    def encrypt(self, plain: bytes) -> bytes:
        return self._cipher.encrypt(plain, None)

    def decrypt(self, data: bytes) -> bytes | None:
        """None if the data was changed, or is under another key."""
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(data, None)
        except (InvalidTag, ValueError):
            return None


TAG = "compact-1"
# An encrypted value with all its pieces: how it travels when there is no key to open it with.
BUNDLE_TAG = "compact-bundle-1"
BUNDLE_TAGS = (BUNDLE_TAG,)
KEY_SIZE = 32
# A read takes one query per level, so the height is bounded and the head takes any excess.
MAX_HEIGHT = 4
SMALLEST_TREE = 2048
MAX_VALUE = 2**30  # what one Postgres value holds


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


class Leaf(NamedTuple):
    """A leaf that has been checked. Reading the same stored bytes again needs no second check."""

    stored: bytes | None
    plain: bytes


def is_compact(value: Value) -> TypeGuard[Serialized]:
    return type(value) is Serialized and value.tag == TAG


def _damaged(what: str) -> DamagedDataError:
    return DamagedDataError(f"{what}. Restore the thread from a backup; `langgraph-compat verify` lists damage.")


def ids_in(children: bytes) -> list[PieceId]:
    return [children[at : at + PIECE_ID_SIZE] for at in range(0, len(children), PIECE_ID_SIZE)]


def leaf_namer(key: bytes | None) -> Callable[[bytes], PieceId]:
    if key is None:
        return lambda plain: sha256(plain).digest()[:PIECE_ID_SIZE]
    return lambda plain: hmac.digest(key, plain, "sha256")[:PIECE_ID_SIZE]


def node_id(children: bytes) -> PieceId:
    return blake2b(children, digest_size=PIECE_ID_SIZE).digest()


def write_head(head: Head | Small) -> Serialized:
    return Serialized(TAG, msgpack.packb(head if isinstance(head, Small) or head.has_data_key else head[:-1]))


def read_head(data: bytes) -> Head | Small:
    try:
        fields = msgpack.unpackb(data)
    except msgpack_codec.PARSE_ERRORS:
        fields = None
    match fields:
        case [str(tag), bytes(framed)]:
            return Small(tag, framed)
        case [str(tag), int(size), bytes(prefix), int(height), bytes(top), str() | None as cipher, *rest] if (
            0 <= height <= MAX_HEIGHT
            and 0 <= size <= MAX_VALUE
            and len(top) % PIECE_ID_SIZE == 0
            and (not rest or (rest == [True] and cipher is not None))
        ):
            return Head(tag, size, prefix, height, top, cipher, bool(rest))
    raise _damaged("A compact value's head does not parse")


def children_of(ids: list[PieceId], pieces: Mapping[PieceId, bytes]) -> list[PieceId]:
    """The next level down, each node checked against its name."""
    children: list[PieceId] = []
    for piece_id in ids:
        data = _piece(pieces, piece_id)
        if node_id(data) != piece_id or len(data) % PIECE_ID_SIZE:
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


def _leaf_opener(
    head: Head, cipher: Cipher | None, key: bytes | None, other_names: Iterable[str]
) -> Callable[[PieceId, bytes], bytes]:
    name = leaf_namer(key)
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
) -> Serialized:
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
    return Serialized(head.tag, b"".join(parts))


def bundle(head: Head, pieces: Mapping[PieceId, bytes]) -> Serialized:
    used = sorted({piece_id for level in levels(head, pieces) for piece_id in level})
    contents = [[piece_id, _piece(pieces, piece_id)] for piece_id in used]
    return Serialized(BUNDLE_TAG, msgpack.packb([write_head(head).data, contents]))


def unbundle(data: bytes) -> tuple[Head, dict[PieceId, bytes]]:
    match msgpack_codec.unpack(data):
        case [bytes(head_data), list(contents)] if isinstance(head := read_head(head_data), Head) and all(
            type(pair) is list and list(map(type, pair)) == [bytes, bytes] for pair in contents
        ):
            pieces = dict(contents)
            if bundle(head, pieces).data == data:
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
    return Serialized(head.tag if head.cipher is None else f"{head.tag}+{head.cipher}", head.prefix)
