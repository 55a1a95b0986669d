"""A checkpoint serialized in one piece, as SQLite holds it, to one with its values apart and back."""

from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any

import msgpack
import ormsgpack

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import codec, compact, json_codec, msgpack_codec
from langgraph_compat.wire.compact_frames import frame, unframe
from langgraph_compat.wire.records import Checkpoint, Serialized, Value
from langgraph_compat.wire.values import RawExt

# Our own container, for values that cannot share one document: ciphertexts, pickles, compact values.
CONTAINER_TAG = "compat-apart-1"
# The same in a frame, for a checkpoint with values of compact format 2.
COMPACT_CONTAINER_TAG = "compact-checkpoint-2"
CONTAINER_TAGS = (CONTAINER_TAG, COMPACT_CONTAINER_TAG)
_VALUES = "channel_values"
_BIN_HEADER = {0xC4: 2, 0xC5: 3, 0xC6: 5}
_PLAIN_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_JS_BYTES = {"lc": 2, "type": "constructor", "id": ["Uint8Array"], "method": "from"}


def split(checkpoint: Checkpoint | Serialized) -> Checkpoint | Serialized:
    """The checkpoint with its values apart. It stays a `Serialized` if only the user's serializer can open it."""
    if isinstance(checkpoint, Checkpoint):
        return checkpoint
    if checkpoint.tag == "msgpack":
        return checked(_split_packed(checkpoint.data))
    if checkpoint.tag == "json":
        return checked(_split_json(checkpoint))
    if checkpoint.tag in CONTAINER_TAGS:
        return checked(contents(checkpoint))
    return checkpoint


def value_of(checkpoint: Serialized, channel: str, opener: Callable[[Serialized], Checkpoint]) -> tuple[Value, ...]:
    """The channel's value, or nothing. A long walk calls this for each ancestor, so absence is found cheaply."""
    if checkpoint.tag == COMPACT_CONTAINER_TAG:
        checkpoint = Serialized(CONTAINER_TAG, unframe(checkpoint.data))
    if checkpoint.tag in ("msgpack", CONTAINER_TAG):
        try:
            document = ormsgpack.unpackb(checkpoint.data, ext_hook=RawExt)
            if channel not in document[_VALUES if checkpoint.tag == "msgpack" else 1]:
                return ()
        except (ValueError, LookupError, TypeError):
            pass  # `split` reads what this parser cannot, and names real damage
    try:
        opened = split(checkpoint)
    except DamagedDataError:  # a custom serializer may put anything under LangGraph's tags
        opened = checkpoint
    values = (opener(opened) if isinstance(opened, Serialized) else opened).channel_values
    return (values[channel],) if channel in values else ()


def join(checkpoint: Checkpoint | Serialized, *, js: bool = False) -> Serialized:
    """One document as the official SQLite savers write it, or our container if the values allow no other."""
    if isinstance(checkpoint, Serialized):
        return checkpoint
    tags = {codec.as_serialized(value).tag for value in checkpoint.channel_values.values()}
    if js and tags <= {"json", "bytes"}:
        values = {name: _as_json(value) for name, value in checkpoint.channel_values.items()}
        sources = (codec.as_serialized(value).data for value in checkpoint.channel_values.values())
        return Serialized("json", _json_writer(*sources)({**checkpoint.fields, _VALUES: values}))
    if tags <= {"msgpack", "null", "bytes", "bytearray"}:
        return Serialized("msgpack", _join_packed(checkpoint))
    return join_container(checkpoint)


def join_container(checkpoint: Checkpoint, *, is_compact: bool = False) -> Serialized:
    values = {name: tuple(codec.as_serialized(value)) for name, value in checkpoint.channel_values.items()}
    try:
        data = ormsgpack.packb([checkpoint.fields, values], None, _PLAIN_ONLY)
    except TypeError:  # Old checkpoints keep objects in `pending_sends`, which only our packer knows.
        data = msgpack_codec.pack([checkpoint.fields, values])
    if is_compact or any(tag == compact.TAG_2 for tag, _ in values.values()):
        return Serialized(COMPACT_CONTAINER_TAG, frame(data))
    return Serialized(CONTAINER_TAG, data)


def has_field_types(fields: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's fields have the types that readers rely on."""
    seen = fields.get("versions_seen", {})
    return (
        isinstance(fields.get("v", 1), int)
        and isinstance(fields.get("channel_versions", {}), dict)
        and isinstance(seen, dict)
        and all(map(isinstance, seen.values(), repeat(dict)))
    )


def checked(checkpoint: Checkpoint) -> Checkpoint:
    if not has_field_types(checkpoint.fields):
        raise _not_a_checkpoint()
    return checkpoint


def _not_a_checkpoint() -> DamagedDataError:
    return DamagedDataError("The stored value does not have a checkpoint's shape. Restore it from a backup.")


def _split_packed(data: bytes) -> Checkpoint:
    fields: dict[str, Any] = {}
    values: dict[str, Value] = {}
    for key, item in _entries(data):
        if key == _VALUES:
            fields[key] = None
            values = {name: _as_value(value) for name, value in _entries(item)}
        else:
            fields[key] = msgpack_codec.unpack(item)
    return Checkpoint(fields, values)


def _entries(data: bytes) -> list[tuple[str, bytes]]:
    """The keys of a msgpack map, each with the bytes of its value."""
    reader, entries = msgpack_codec.cursor(data), []
    try:
        for _ in range(reader.read_map_header()):
            key, start = reader.unpack(), reader.tell()
            reader.skip()
            entries.append((key, data[start : reader.tell()]))
    except (*msgpack_codec.PARSE_ERRORS, TypeError) as error:
        raise msgpack_codec.damaged(error) from None
    if reader.tell() != len(data) or not all(type(key) is str for key, _ in entries):
        raise _not_a_checkpoint()
    return entries


def _as_value(data: bytes) -> Serialized:
    if data == b"\xc0":
        return codec.NULL
    header = _BIN_HEADER.get(data[0])
    return Serialized("msgpack", data) if header is None else Serialized("bytes", data[header:])


def _join_packed(checkpoint: Checkpoint) -> bytes:
    packer = msgpack.Packer()
    fields = {**checkpoint.fields, _VALUES: None}
    parts = [packer.pack_map_header(len(fields))]
    for key, field in fields.items():
        parts.append(packer.pack(key))
        if key != _VALUES:
            parts.append(msgpack_codec.pack(field))
            continue
        parts.append(packer.pack_map_header(len(checkpoint.channel_values)))
        for name, value in checkpoint.channel_values.items():
            tag, data = stored = codec.as_serialized(value)
            parts += packer.pack(name), data if tag == "msgpack" else packer.pack(codec.load(stored))
    return b"".join(parts)


def _json_writer(*sources: bytes) -> Callable[[Any], bytes]:
    """One that keeps NaN and the infinities, if the sources may hold any."""
    may_hold = any(b"NaN" in source or b"Infinity" in source for source in sources)
    return json_codec.render_as_python if may_hold else json_codec.render


def _split_json(whole: Serialized) -> Checkpoint:
    document = codec.load(whole)
    if not isinstance(document, dict) or not isinstance(values := document.get(_VALUES, {}), dict):
        raise _not_a_checkpoint()
    render = _json_writer(whole.data)
    separate: dict[str, Value] = {name: Serialized("json", render(value)) for name, value in values.items()}
    return Checkpoint({**document, _VALUES: None}, separate)


def _as_json(value: Value) -> Any:
    loaded = codec.load(value)
    return {**_JS_BYTES, "args": [list(loaded)], "kwargs": {}} if isinstance(loaded, bytes) else loaded


def contents(container: Serialized) -> Checkpoint:
    """For a value with one of `CONTAINER_TAGS`."""
    if container.tag == CONTAINER_TAG:
        return split_container(container.data)
    data = unframe(container.data)
    try:
        parsed = msgpack.unpackb(data, max_ext_len=0)
    except msgpack_codec.PARSE_ERRORS:
        return split_container(data)  # it reads the objects of old Sends, and names real damage
    return _as_checkpoint(parsed)


def split_container(data: bytes) -> Checkpoint:
    return _as_checkpoint(msgpack_codec.unpack(data))


def _as_checkpoint(parsed: Any) -> Checkpoint:
    match parsed:
        case [dict(fields), dict(values)] if {*map(type, fields), *map(type, values)} <= {str}:
            return Checkpoint(fields, {name: _pair(value) for name, value in values.items()})
    raise _not_a_checkpoint()


def _pair(value: Any) -> Serialized:
    match value:
        case [str(tag), bytes(data)]:
            return Serialized(tag, data)
    raise _not_a_checkpoint()
