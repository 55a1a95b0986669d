"""Cutting a value's bytes where their content says, so that an edit moves no cut but its own.

Readers never depend on where the cuts are, so these rules can change without a new format version.
"""

from collections.abc import Callable, Iterator
from hashlib import sha256
from io import BytesIO
from typing import Any

import msgpack
from xxhash import xxh3_64_intdigest

from langgraph_compat.reader.pieces import Leaves
from langgraph_compat.wire import msgpack_codec
from langgraph_compat.wire.codec import EXT_CODE_OFFSET
from langgraph_compat.wire.msgpack_codec import CODES, MAP_MARKERS
from langgraph_compat.wire.records import PieceId, Serialized

# Smaller pieces waste less when the last one is rewritten by each append; larger ones mean fewer rows.
TYPICAL = 2048
LARGEST_GROUP = 8192
LARGEST_ITEM = 12288
# From this size a message is a piece by itself, which a pending write and the channel's list then share.
SMALLEST_MESSAGE = 256
_MAX_NESTING = 16
# Stepping over millions of tiny items in Python costs more than cutting their bytes blindly.
_SMALLEST_AVERAGE_ITEM = 16

# Each byte maps to one bit, and a cut follows each place where the bits spell the anchor.
_BITS = bytes(sha256(bytes([byte])).digest()[0] & 1 for byte in range(256))
_ANCHOR = bytes([1, 1, 0, 1, 0, 0, 1, 0, 0, 0, 0])

_LIST_HEADERS = {**dict.fromkeys(range(0x90, 0xA0), 1), 0xDC: 3, 0xDD: 5}
_LIST_OF_ONE = 0x91
_CONTAINER_HEADERS = {**_LIST_HEADERS, **dict.fromkeys(range(0x80, 0x90), 1), 0xDE: 3, 0xDF: 5}
_STRING_HEADERS = {0xC5: 3, 0xC6: 5, 0xDA: 3, 0xDB: 5}
_MESSAGE_MODULES = b"langchain_core.messages."


def _is_message(data: bytes, at: int) -> bool:
    """After the extension's code come the headers of its array and of the module's name."""
    offset = EXT_CODE_OFFSET.get(data[at])
    return offset is not None and data.startswith(_MESSAGE_MODULES, at + offset + 3)


def holds_messages(data: bytes) -> bool:
    """Whether msgpack bytes are a message, or a list that starts with one."""
    return len(data) > 5 and _is_message(data, _LIST_HEADERS.get(data[0], 0))


def cut(value: Serialized, name: Callable[[bytes], PieceId], seed: int = 0, earlier: Leaves | None = None) -> Leaves:
    """Leaves, after a short prefix that holds a length which each append changes.

    `earlier` is another version, with leaves of the same naming. It only saves time: wherever it has the same bytes,
    its cuts and names are taken over after one comparison.
    """
    data = value.data
    if value.tag == "msgpack":
        if 1 < len(data) <= LARGEST_ITEM and data[0] == _LIST_OF_ONE:  # as most writes are
            return Leaves(data, 1, [name(data[1:])], [0, len(data) - 1], b"\1\1")
        try:
            if _has_items(data):
                return _Cutter(data, name, seed, earlier).run()
            header, *pieces = _cut_item(data, seed, 0)
            return _named(data, header, pieces, name)
        except (*msgpack_codec.PARSE_ERRORS, IndexError):
            pass  # another serializer's bytes under the same tag
    return _named(data, b"", list(_cut_bytes(data)), name)


def appended(
    data: bytes, name: Callable[[bytes], PieceId], seed: int, old: Leaves
) -> tuple[Leaves, dict[PieceId, bytes]] | None:
    """What `cut` gives for a MessagePack list that starts with all of `old`'s items, and the new leaves' contents."""
    start = _LIST_HEADERS.get(data[0])
    if not (
        start
        and old.ids
        and old.start == _LIST_HEADERS.get(old.data[0])
        and data.startswith(memoryview(old.data)[old.start :], start)
        and _has_items(data)
        and (between := _item_ends(old))
    ):
        return None
    # Where a leaf ends can depend on the item after it, so the last ones are cut again.
    kept = between.rindex(1, 0, -1)
    ids, bounds, between, new = old.ids[:kept], old.bounds[: kept + 1], between[: kept + 1], {}
    try:
        for piece, ends_item in _cut_items(data, start + bounds[-1], seed, 0):
            at, end = len(ids), bounds[-1] + len(piece)
            if old.bounds[at : at + 2] == [bounds[-1], end]:
                ids.append(old.ids[at])
            else:
                ids.append(piece_id := name(piece))
                new[piece_id] = piece
            bounds.append(end)
            between += b"\1" if ends_item else b"\0"
    except (*msgpack_codec.PARSE_ERRORS, IndexError):
        return None
    return Leaves(data, start, ids, bounds, between), new


def _named(data: bytes, header: bytes, pieces: list[bytes], name: Callable[[bytes], PieceId]) -> Leaves:
    pieces = [piece for piece in pieces if piece]
    return Leaves.of(data, len(header), list(map(name, pieces)), pieces)


def _has_items(data: bytes) -> bool:
    """Whether it is a list or a map whose items are worth stepping over."""
    if (header := _CONTAINER_HEADERS.get(data[0])) is None or header > len(data):
        return False
    count = int.from_bytes(data[1:header])
    return count <= 1024 or len(data) >= count * _SMALLEST_AVERAGE_ITEM


def _cursor(data: bytes, start: int) -> Any:
    """Unlike `msgpack_codec.cursor`, it copies only what it steps over."""
    file = BytesIO(data)
    file.seek(start)
    return msgpack.Unpacker(file, read_size=min(len(data), 16384), max_buffer_size=len(data))


class _Cutter:
    """Cuts a list or a map. Work is in proportion to the items that `earlier` lacks."""

    def __init__(self, data: bytes, name: Callable[[bytes], PieceId], seed: int, earlier: Leaves | None) -> None:
        self._data, self._name, self._seed = data, name, seed
        self._start = _CONTAINER_HEADERS[data[0]]
        self._ids: list[PieceId] = []
        self._bounds = [0]
        self._between_items = bytearray(b"\1")
        is_alike = (
            earlier is not None
            and earlier.start == _CONTAINER_HEADERS.get(earlier.data[0] if earlier.data else -1)
            and (earlier.data[0] in MAP_MARKERS) == (data[0] in MAP_MARKERS)
            and _item_ends(earlier)
        )
        self._earlier = earlier if is_alike else None

    def run(self) -> Leaves:
        self._take_over(0)
        while self._cut_until_known():
            pass
        return Leaves(self._data, self._start, self._ids, self._bounds, bytes(self._between_items))

    def _cut_until_known(self) -> bool:
        """False once the data ends."""
        places = self._earlier.places if self._earlier else {}
        for piece, ends_item in _cut_items(self._data, self._start + self._bounds[-1], self._seed, 0):
            self._ids.append(piece_id := self._name(piece))
            self._bounds.append(self._bounds[-1] + len(piece))
            self._between_items.append(ends_item)
            if ends_item and piece_id in places and self._take_over(places[piece_id] + 1):
                return True
        return False

    def _take_over(self, first: int) -> bool:
        """Append the earlier leaves from `first` on, as far as the data continues with them."""
        if (old := self._earlier) is None or old.between_items is None or not old.between_items[first]:
            return False
        view, bounds, shift = memoryview(old.data)[old.start :], old.bounds, self._bounds[-1] - old.bounds[first]
        same, most, tried = first, len(old.ids), len(old.ids)
        while same < most:
            if self._data.startswith(view[bounds[same] : bounds[tried]], self._start + shift + bounds[same]):
                same = tried
            else:
                most = tried - 1
            tried = (same + most + 1) // 2
        # Where a leaf ends can depend on the item after it, so the last one that matches is cut again.
        last = old.between_items.rfind(1, first, same)
        if last <= first:
            return False
        self._ids += old.ids[first:last]
        self._bounds += map(shift.__add__, bounds[first + 1 : last + 1]) if shift else bounds[first + 1 : last + 1]
        self._between_items += old.between_items[first + 1 : last + 1]
        return True


def _item_ends(leaves: Leaves) -> bytes | None:
    """Leaves that were read do not say which of their cuts fall between items. None if they are not cut by items."""
    if leaves.between_items is None and _has_items(leaves.data):
        reader, size, ends = _cursor(leaves.data, leaves.start), leaves.bounds[-1], [0]
        try:
            while ends[-1] < size:
                reader.skip()
                ends.append(reader.tell())
        except msgpack_codec.PARSE_ERRORS:
            return None
        between = set(ends[:: 2 if leaves.data[0] in MAP_MARKERS else 1])
        leaves.between_items = bytes(map(between.__contains__, leaves.bounds))
    return leaves.between_items


def _cut_item(data: bytes, seed: int, nesting: int) -> list[bytes]:
    """The item's header, then the pieces of its content."""
    first = data[0]
    if len(data) <= LARGEST_ITEM and _is_message(data, 0):
        return [b"", data]
    if nesting < _MAX_NESTING:
        if _has_items(data):
            header = _CONTAINER_HEADERS[first]
            return [data[:header], *(piece for piece, _ in _cut_items(data, header, seed, nesting))]
        if (offset := EXT_CODE_OFFSET.get(first)) and data[offset] in CODES and len(data) > offset + 1:
            inner, *pieces = _cut_item(data[offset + 1 :], seed, nesting + 1)
            return [data[: offset + 1] + inner, *pieces]
    header = _STRING_HEADERS.get(first) or _CONTAINER_HEADERS.get(first, 0)
    return [data[:header], *_cut_bytes(data[header:])]


def _cut_items(data: bytes, offset: int, seed: int, nesting: int) -> Iterator[tuple[bytes, bool]]:
    """The pieces of a list or a map from one of its items on, each with whether an item ends with it."""
    reader, is_map, view = _cursor(data, offset), data[0] in MAP_MARKERS, memoryview(data)
    skip, tell = reader.skip, reader.tell
    group = end = offset
    while end < len(data):
        start = value_start = end
        if is_map:
            skip()
            value_start = offset + tell()
        skip()
        end = offset + tell()
        if end - value_start > LARGEST_ITEM:
            header, *inner = _cut_item(data[value_start:end], seed, nesting + 1)
            *pieces, last = filter(None, [data[group:value_start] + header, *inner])
            yield from ((piece, False) for piece in pieces)
            yield last, True
        elif end - start >= SMALLEST_MESSAGE and _is_message(data, start):
            if group < start:
                yield data[group:start], True
            yield data[start:end], True
        elif (
            xxh3_64_intdigest(view[start:end], seed) % TYPICAL < end - start
            or end - group > LARGEST_GROUP
            or end == len(data)
        ):
            yield data[group:end], True
        else:
            continue
        group = end


def _cut_bytes(data: bytes) -> Iterator[bytes]:
    bits, start = data.translate(_BITS), 0
    while start < len(data):
        found = bits.find(_ANCHOR, start + TYPICAL // 2, start + LARGEST_ITEM)
        end = start + LARGEST_ITEM if found < 0 else found + len(_ANCHOR)
        yield data[start:end]
        start = end
