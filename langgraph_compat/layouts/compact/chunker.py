"""Cutting a value's bytes where their content says, so that an edit moves no cut but its own.

Readers never depend on where the cuts are, so these rules can change without a new format version.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256

from xxhash import xxh3_64_intdigest

from langgraph_compat.wire import msgpack_codec
from langgraph_compat.wire.codec import EXT_CODE_OFFSET
from langgraph_compat.wire.records import Serialized
from langgraph_compat.wire.values import Code

# Smaller pieces waste less when the last one is rewritten by each append; larger ones mean fewer rows.
TYPICAL = 2048
LARGEST_GROUP = 8192
LARGEST_ITEM = 12288
_MAX_NESTING = 16
# Stepping over millions of tiny items in Python costs more than cutting their bytes blindly.
_SMALLEST_AVERAGE_ITEM = 16

# Each byte maps to one bit, and a cut follows each place where the bits spell the anchor.
_BITS = bytes(sha256(bytes([byte])).digest()[0] & 1 for byte in range(256))
_ANCHOR = bytes([1, 1, 0, 1, 0, 0, 1, 0, 0, 0, 0])


def cut(value: Serialized, seed: int = 0, earlier: Sequence[bytes] = ()) -> tuple[bytes, list[bytes]]:
    """A short prefix, and the pieces that follow it. The prefix holds a length that each append changes.

    `earlier` is how another version was cut. Those that still lead the value are reused, the same objects.
    """
    if value.tag == "msgpack":
        try:
            header, *pieces = _cut_item(value.data, seed, 0, earlier)
            if len(header) + sum(map(len, pieces)) == len(value.data):
                return header, [piece for piece in pieces if piece]
        except (*msgpack_codec.PARSE_ERRORS, IndexError):
            pass  # another serializer's bytes under the same tag
    return b"", list(_cut_bytes(value.data))


def _cut_item(data: bytes, seed: int, nesting: int, earlier: Sequence[bytes] = ()) -> list[bytes]:
    """The item's header, then the pieces of its content."""
    first = data[0]
    if nesting < _MAX_NESTING:
        if 0x80 <= first <= 0x9F or 0xDC <= first <= 0xDF:
            return _cut_container(data, first <= 0x8F or first >= 0xDE, seed, nesting, earlier)
        if (offset := EXT_CODE_OFFSET.get(first)) and data[offset] in set(Code) and len(data) > offset + 1:
            header, *pieces = _cut_item(data[offset + 1 :], seed, nesting + 1)
            return [data[: offset + 1] + header, *pieces]
    header_size = {0xC5: 3, 0xC6: 5, 0xDA: 3, 0xDB: 5}.get(first, 0)
    return [data[:header_size], *_cut_bytes(data[header_size:])]


def _cut_container(data: bytes, is_map: bool, seed: int, nesting: int, earlier: Sequence[bytes]) -> list[bytes]:
    reader = msgpack_codec.cursor(data)
    count = reader.read_map_header() if is_map else reader.read_array_header()
    view = memoryview(data)
    group = end = reader.tell()
    pieces = [data[:group]]
    if count > 1024 and len(data) < count * _SMALLEST_AVERAGE_ITEM:
        return [*pieces, *_cut_bytes(data[group:])]
    if shared := _shared_start(data, group, earlier):
        # Cutting resumes only where both a piece and an item end.
        skip, tell = reader.skip, reader.tell
        ends = [skip() or tell() for _ in range(count * (1 + is_map))][is_map :: 1 + is_map]
        done = next((done for done in range(len(ends), 0, -1) if ends[done - 1] in shared), 0)
        if done:
            group = end = ends[done - 1]
            pieces += earlier[: shared[end]]
            count -= done
    reader = msgpack_codec.cursor(view[end:])
    skip, tell, offset = reader.skip, reader.tell, end
    for _ in range(count):
        start = value_start = end
        if is_map:
            skip()
            value_start = offset + tell()
        skip()
        end = offset + tell()
        if end - value_start > LARGEST_ITEM:
            header, *inner = _cut_item(data[value_start:end], seed, nesting + 1)
            pieces += data[group:value_start] + header, *inner
            group = end
        elif xxh3_64_intdigest(view[start:end], seed) % TYPICAL < end - start or end - group > LARGEST_GROUP:
            pieces.append(data[group:end])
            group = end
    return [*pieces, data[group:end]]


def _shared_start(data: bytes, start: int, earlier: Sequence[bytes]) -> dict[int, int]:
    """For each earlier piece that still leads the data: where it ends, and how many pieces that makes."""
    shared = {}
    # The last piece ended only because the value did.
    for count, piece in enumerate(earlier[:-1], start=1):
        if not data.startswith(piece, start):
            break
        shared[start := start + len(piece)] = count
    return shared


def _cut_bytes(data: bytes) -> Iterator[bytes]:
    bits, start = data.translate(_BITS), 0
    while start < len(data):
        found = bits.find(_ANCHOR, start + TYPICAL // 2, start + LARGEST_ITEM)
        end = start + LARGEST_ITEM if found < 0 else found + len(_ANCHOR)
        yield data[start:end]
        start = end
