"""msgpack bytes to raw values and back."""

from contextlib import suppress
from typing import Any

import msgpack
import ormsgpack

from langgraph_compat.errors import DamagedDataError, SerializationError
from langgraph_compat.wire.values import MAX_DEPTH, Code, Ext, Pairs, RawExt, too_deep

CODES = {int(code): code for code in Code}
# The first bytes of a map.
MAP_MARKERS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
PARSE_ERRORS = (ValueError, OverflowError, msgpack.UnpackException)


def damaged(error: Exception) -> DamagedDataError:
    if isinstance(error, msgpack.StackError):
        return too_deep()
    # Only the kind is named: the parser's own message can quote the data.
    return DamagedDataError(f"The bytes are not valid msgpack ({type(error).__name__}). Restore the row from a backup.")


def unpack(data: bytes) -> Any:
    # Plain data that packs to the same bytes has no extension, no repeated key and no great depth.
    with suppress(*PARSE_ERRORS, TypeError):
        if ormsgpack.packb(plain := msgpack.unpackb(data)) == data:
            return plain
    return _unpack(data, 0)


def parses(data: bytes, nesting: int = 0) -> bool:
    """A quick test that is sure only when it says yes."""

    def hook(code: int, payload: bytes) -> None:
        if code in CODES and not (nesting < 4 and parses(payload, nesting + 1)):
            raise ValueError

    try:
        msgpack.unpackb(data, ext_hook=hook)
    except PARSE_ERRORS:
        return False
    return True


def _unpack(data: bytes, depth: int) -> Any:
    # Extensions are opened afterwards, not in the hook: each nested call would take C stack.
    try:
        parsed = msgpack.unpackb(data, ext_hook=RawExt, object_pairs_hook=Pairs, strict_map_key=False)
    except PARSE_ERRORS as error:
        raise damaged(error) from None
    return _opened(parsed, depth)


def _opened(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth >= MAX_DEPTH:
        raise too_deep()
    depth += 1
    if kind is list:
        return [item if type(item) in _SCALARS else _opened(item, depth) for item in value]
    if kind is Pairs:
        items = [(_opened(key, depth), _opened(item, depth)) for key, item in value.items]
        if all(type(key) in _SCALARS for key, _ in items) and len(mapping := dict(items)) == len(items):
            return mapping
        return Pairs(items)
    if kind is RawExt:
        code = CODES.get(value.code)
        return value if code is None else Ext(code, _unpack(value.data, depth))
    return RawExt(-1, value.to_bytes())  # msgpack's own timestamp, which it always parses


def pack(value: Any) -> bytes:
    parts: list[bytes] = []
    try:
        _pack(value, parts, msgpack.Packer(), 0)
    except (TypeError, OverflowError, UnicodeEncodeError) as error:
        raise SerializationError(
            f"msgpack cannot hold this value ({type(error).__name__}). Use integers of at most 64 bits, "
            "valid Unicode text and plain containers."
        ) from None
    return b"".join(parts)


def _pack(value: Any, parts: list[bytes], packer: Any, depth: int) -> None:
    kind = type(value)
    if kind in _SCALARS:
        parts.append(packer.pack(value))
        return
    if depth >= MAX_DEPTH:
        raise too_deep()
    if kind is list or kind is tuple:
        parts.append(packer.pack_array_header(len(value)))
        for item in value:
            _pack(item, parts, packer, depth + 1)
    elif kind is dict or kind is Pairs:
        items = value.items() if kind is dict else value.items
        parts.append(packer.pack_map_header(len(items)))
        for key, item in items:
            _pack(key, parts, packer, depth + 1)
            _pack(item, parts, packer, depth + 1)
    elif kind is Ext:
        payload: list[bytes] = []
        _pack(value.payload, payload, packer, depth + 1)
        parts.append(_extension(int(value.code), b"".join(payload), packer))
    elif kind is RawExt:
        parts.append(_extension(value.code, value.data, packer))
    else:
        parts.append(packer.pack(value))


def _extension(code: int, data: bytes, packer: Any) -> bytes:
    # `_make` skips the constructor's check, which rejects the negative codes that a parser accepts.
    return bytes(packer.pack(msgpack.ExtType._make((code, data))))


def cursor(data: bytes | memoryview) -> Any:
    """A reader that steps over `data` item by item, for callers that need offsets."""
    reader = msgpack.Unpacker(max_buffer_size=max(len(data), 1))
    reader.feed(data)
    return reader
