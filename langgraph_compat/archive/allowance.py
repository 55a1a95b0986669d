"""Holding an archive's record to the limits for what its text does not show: base64, frames and trees of pieces."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from langgraph_compat.archive.limits import Bounds, json_values
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.wire import codec, compact, msgpack_codec, sqlite_document
from langgraph_compat.wire.msgpack_codec import CODES, MAP_MARKERS
from langgraph_compat.wire.records import (
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    PieceId,
    Serialized,
    ThreadItem,
    TranscriptEntry,
    Value,
    values_in,
)
from langgraph_compat.wire.tagged_json import bytes_of
from langgraph_compat.wire.values import MAX_DEPTH

_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_PACKED_TAGS = ("msgpack", sqlite_document.CONTAINER_TAG, *compact.TAGS, *compact.BUNDLE_TAGS)
_COUNTS_KEPT = 2**17
_WORTH_KEEPING = 128


class Allowance:
    """Each method raises `InvalidInputError` with the phrase for the limit that the record passes."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._length = self._size = self._pieces = 0
        # Counts of values are cached by hash, since each checkpoint repeats most of the one before.
        self._counts: dict[int, int] = {}

    def start(self, line: dict[str, Any], length: int) -> None:
        """Start on a record whose line has this length, and count its base64 values before anything decodes them."""
        self._length, self._size, self._pieces = length, 0, 0
        if length <= self._bounds.record_values:
            return
        checkpoint, writes = line.get("checkpoint"), line.get("writes")
        channels = checkpoint.get("channel_values") if type(checkpoint) is dict else None
        stored = [line, line.get("sealed"), *(writes if type(writes) is list else ())]
        found = []
        for value in [*stored, *(channels.values() if type(channels) is dict else ())]:
            if type(value) is dict and type(value.get("base64")) is type(value.get("encoding")) is str:
                with suppress(InvalidInputError):  # the line's reader names bad base64
                    found.append(Serialized(value["encoding"], bytes_of(value["base64"])))
        self._count(found)

    def add_bytes(self, size: int) -> None:
        self._size += size
        if self._size > self._bounds.record_size:
            raise InvalidInputError(self._bounds.refusal_for("record_size"))

    def add_tree(self, head: compact.Head, pieces: Mapping[PieceId, bytes]) -> None:
        """Count each use of a piece as a value, since a few pieces can name each other billions of times."""
        self.add_bytes(head.size)
        level = Counter[PieceId]()
        for height, own in reversed(list(enumerate(head.tops))):
            level.update(own)
            self._pieces += level.total()
            if self._pieces > self._bounds.record_values:
                raise self._too_many()
            above, level = level, Counter()
            for piece_id, uses in above.items() if height else ():
                for child in compact.children_of([piece_id], pieces):
                    level[child] += uses

    def count_values(self, item: ThreadItem) -> None:
        """Counts the record's values as they stand, with what a container or an `$ext` held."""
        if self._length + self._size > self._bounds.record_values:  # a value takes a byte at least
            values = _values_of(item)
            if isinstance(item, CheckpointRecord) and isinstance(item.checkpoint, Checkpoint):
                values.append(codec.dump("msgpack", item.checkpoint.fields))
            self._count(values)

    def add_bundles(self, item: ThreadItem) -> None:
        """Count the pieces of the item's bundles. It raises `DamagedDataError` for a bundle that is not whole."""
        for value in _values_of(item):
            if isinstance(value, Serialized) and value.tag in compact.BUNDLE_TAGS:
                self._add_bundle(value.data)

    def _add_bundle(self, data: bytes) -> None:
        head_data, pieces = compact.bundle_parts(data)
        self._count([Serialized(compact.TAG_2, head_data)])
        if isinstance(head := compact.read_head(head_data), compact.Head):
            if head.cipher is None:
                raise InvalidInputError("a bundled compact value is not encrypted. Export again")
            self.add_tree(head, pieces)
        compact.unbundle(data)

    def _too_many(self) -> InvalidInputError:
        return InvalidInputError(self._bounds.refusal_for("record_values"))

    def _count(self, values: Iterable[Value]) -> None:
        left = self._bounds.record_values
        for value in values:
            if isinstance(value, Serialized) and value.tag in _PACKED_TAGS:
                left -= self._packed_values(value.data, left)
            elif isinstance(value, Serialized) and value.tag == "json":
                left -= json_values(value.data.decode("latin-1"), left)
            if left < 0:
                raise self._too_many()

    def _packed_values(self, data: bytes, limit: int, depth: int = 0) -> int:
        """The values in msgpack, without building them. It stops counting once past `limit`."""
        if (known := self._counts.get(hash(data))) is not None:
            return known
        reader, count, unread = msgpack_codec.cursor(data), 0, 1
        with suppress(*msgpack_codec.PARSE_ERRORS, IndexError):  # a user's serializer may put anything under this tag
            while unread and count <= limit:
                first, unread = data[start := reader.tell()], unread - 1
                if first in _ARRAYS or first in MAP_MARKERS:
                    size = reader.read_array_header() if first in _ARRAYS else reader.read_map_header()
                    count, unread = count + size, unread + size * (1 if first in _ARRAYS else 2)
                    continue
                reader.skip()
                offset = codec.EXT_CODE_OFFSET.get(first)
                if offset and data[start + offset] in CODES and depth < MAX_DEPTH:
                    count += self._packed_values(data[start + offset + 1 : reader.tell()], limit - count, depth + 1)
        if len(data) >= _WORTH_KEEPING and count <= limit:
            if len(self._counts) >= _COUNTS_KEPT:
                self._counts.clear()
            self._counts[hash(data)] = count
        return count


def _values_of(item: ThreadItem) -> list[Value]:
    if isinstance(item, TranscriptEntry):
        return [item.value]
    if not isinstance(item, CheckpointRecord | LooseWrites):
        return []
    sealed = [item.checkpoint] if isinstance(item, CheckpointRecord) and isinstance(item.checkpoint, Serialized) else []
    return [*sealed, *(value for _, value in values_in(item))]
