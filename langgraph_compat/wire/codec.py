"""A stored `(type tag, bytes)` to a raw value and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import json_codec, msgpack_codec
from langgraph_compat.wire.records import Serialized, Value
from langgraph_compat.wire.values import MAX_DEPTH, Code, Opaque, too_deep

NULL = Serialized("null", b"")
# How far into a msgpack extension its code is, by the extension's first byte.
EXT_CODE_OFFSET = {0xD4: 1, 0xD5: 1, 0xD6: 1, 0xD7: 1, 0xD8: 1, 0xC7: 2, 0xC8: 3, 0xC9: 5}


def _parse_json(data: bytes) -> Any:
    value = json_codec.parse(data)
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return value
        level = [child for item in containers for child in (item.values() if type(item) is dict else item)]
    raise too_deep()


_TAGS: dict[str, tuple[Callable[[bytes], Any], Callable[[Any], bytes]]] = {
    "null": (lambda _: None, lambda _: b""),
    "bytes": (bytes, bytes),
    "bytearray": (bytes, bytes),
    "msgpack": (msgpack_codec.unpack, msgpack_codec.pack),
    "json": (_parse_json, json_codec.render),
}
_UNKNOWN_TAG: tuple[Callable[[bytes], Any], Callable[[Any], bytes]] = (Opaque, lambda value: value.data)


@dataclass(frozen=True, slots=True)
class Decoded:
    """A value with what it takes to write the same bytes again.

    `spelling` is set only if the writer spelled the value differently from us, as JSON with spaces is.
    """

    tag: str
    value: Any
    spelling: bytes | None = None


def is_readable(tag: str) -> bool:
    """Whether bytes under this tag can be read without the user's serializer."""
    return tag in _TAGS


def load(value: Value) -> Any:
    """The raw value. Bytes under an unknown tag come back as `Opaque`."""
    if not isinstance(value, Serialized):
        return value
    return _TAGS.get(value.tag, _UNKNOWN_TAG)[0](value.data)


def check(value: Serialized) -> None:
    """Raise if the bytes do not parse. It is several times faster than `load` when they do."""
    if value.tag != "msgpack" or not msgpack_codec.parses(value.data):
        load(value)


def dump(tag: str, value: Any) -> Serialized:
    return Serialized(tag, _TAGS.get(tag, _UNKNOWN_TAG)[1](value))


def decode(stored: Serialized) -> Decoded:
    value = load(stored)
    return Decoded(stored.tag, value, None if dump(stored.tag, value) == stored else stored.data)


def encode(decoded: Decoded) -> Serialized:
    if decoded.spelling is not None:
        return Serialized(decoded.tag, decoded.spelling)
    return dump(decoded.tag, decoded.value)


def as_serialized(value: Value) -> Serialized:
    """An inline primitive as LangGraph's serializer would have written it."""
    if isinstance(value, Serialized):
        return value
    if value is None:
        return NULL
    too_large = type(value) is int and not -(2**63) <= value < 2**64
    return dump("json" if too_large else "msgpack", value)


def extension_code(value: Value) -> int | None:
    """The code of the extension that is the whole value, read without decoding it."""
    if not isinstance(value, Serialized) or value.tag != "msgpack" or not value.data:
        return None
    offset = EXT_CODE_OFFSET.get(value.data[0])
    return value.data[offset] if offset is not None and offset < len(value.data) else None


def is_delta_snapshot(value: Value) -> bool:
    return extension_code(value) == Code.DELTA_SNAPSHOT


def transcript_ref(value: Value) -> tuple[str, int] | None:
    """The transcript id and head that a channel points at, if it holds a pointer."""
    if extension_code(value) != Code.TRANSCRIPT_REF:
        return None
    match load(value).payload:
        case [str(transcript_id), int(head)]:
            return transcript_id, head
    raise DamagedDataError("A transcript pointer is not an id and a head. Restore the row from a backup.")
