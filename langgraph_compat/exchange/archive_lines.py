"""One record as one line of an archive, and back. `docs/archive.md` is the specification."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from langgraph_compat.errors import DamagedDataError, InvalidInputError
from langgraph_compat.exchange.tagged import base64_of, bytes_of, from_json, to_json
from langgraph_compat.wire import codec, whole
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Stored,
    ThreadItem,
    Transcript,
    TranscriptEntry,
    Value,
    Write,
    values_in,
)

T = TypeVar("T")
Line = dict[str, Any]

_VALUES = "channel_values"
_KIND_NAMES = {str: "a string", int: "an integer", dict: "an object", list: "an array"}


def value_json(value: Value) -> Line:
    """The value readable if it can be, and its bytes if they cannot be made from that."""
    stored = codec.as_stored(value)
    try:
        if codec.is_readable(stored.tag):
            decoded = codec.decode(stored)
            exact = {} if decoded.spelling is None else {"base64": base64_of(stored.data)}
            return {"encoding": stored.tag, "value": to_json(decoded.value), **exact}
    except DamagedDataError:
        pass  # a user's serializer may put anything under these tags
    return {"encoding": stored.tag, "base64": base64_of(stored.data)}


def write_json(write: Write) -> Line:
    place = {"task_id": write.task_id, "task_path": write.task_path, "index": write.idx, "channel": write.channel}
    return place | value_json(write.value)


def line_of(item: ThreadItem, channel_json: Callable[[str, Value], Line]) -> Line:
    if isinstance(item, Transcript):
        return {"type": "transcript", **item._asdict()}
    if isinstance(item, TranscriptEntry):
        place = item._asdict()
        value = value_json(place.pop("value"))
        return {"type": "transcript_entry", **place, **value}
    writes = list(map(write_json, item.writes))
    if isinstance(item, LooseWrites):
        return {"type": "writes", **item.address._asdict(), "writes": writes}
    line = {"type": "checkpoint", **item.address._asdict(), "parent_id": item.parent_id}
    if isinstance(checkpoint := item.checkpoint, Stored):
        line["sealed"] = value_json(checkpoint)
    else:
        fields = {key: to_json(field) for key, field in checkpoint.fields.items()}
        values = {channel: channel_json(channel, value) for channel, value in checkpoint.channel_values.items()}
        line["checkpoint"] = fields | {_VALUES: values}
    return line | {"metadata": to_json(item.metadata), "writes": writes}


def field_of(line: Line, key: str, kind: type[T]) -> T:
    """Like every reader here, raises `InvalidInputError` with a phrase that the caller gives a line number."""
    value = line.get(key)
    if type(value) is not kind:
        problem = "is missing" if key not in line else f"is not {_KIND_NAMES[kind]}"
        raise InvalidInputError(f'"{key}" {problem}. Correct the line, or export again')
    if isinstance(value, str):
        _check_name(value, key)
    elif isinstance(value, int) and not -(2**31) <= value < 2**31:
        raise InvalidInputError(f'"{key}" does not fit in 32 bits. Correct the line, or export again')
    return value


def _check_name(name: str, what: str) -> None:
    if not name.isascii() and name != name.encode(errors="replace").decode():
        raise InvalidInputError(f'"{what}" has an unpaired surrogate, which no database stores. Correct the line')


def _nullable(line: Line, key: str, kind: type[T]) -> T | None:
    return None if line.get(key, ...) is None else field_of(line, key, kind)


def _value(line: Any) -> Stored:
    if type(line) is not dict or not line.keys() & {"value", "base64"}:
        raise InvalidInputError('a stored value is not an object with "encoding", and "value" or "base64". Correct it')
    tag = field_of(line, "encoding", str)
    if "base64" not in line:
        return _encoded(tag, from_json(line["value"]))
    stored = Stored(tag, bytes_of(line["base64"]))
    if "value" in line and value_json(stored).get("value", ...) != to_json(from_json(line["value"])):
        raise InvalidInputError('"value" and "base64" disagree. If you edited "value", delete "base64"')
    if tag == tree.BUNDLE_TAG:
        tree.unbundle(stored.data)
    return stored


def _encoded(tag: str, value: Any) -> Stored:
    holds = {"msgpack": True, "null": value is None, "bytes": type(value) is bytes, "bytearray": type(value) is bytes}
    if not (_is_plain(value, finite=True) if tag == "json" else holds.get(tag)):
        raise InvalidInputError(f'the encoding {tag[:40]!r} cannot hold this "value". Use "msgpack", or give "base64"')
    return codec.dump(tag, value)


def _is_plain(value: Any, finite: bool) -> bool:
    pending = [value]
    while pending:
        kind = type(item := pending.pop())
        if kind is list:
            pending += item
        elif kind is dict and all(type(key) is str for key in item):
            pending += item.values()
        elif kind not in (str, int, bool, type(None)) and not (kind is float and (math.isfinite(item) or not finite)):
            return False
    return True


def _writes(line: Line) -> tuple[Write, ...]:
    writes = []
    for write in field_of(line, "writes", list):
        value = _value(write)
        task_path, task_id, channel = (field_of(write, key, str) for key in ("task_path", "task_id", "channel"))
        writes.append(Write(task_path, task_id, field_of(write, "index", int), channel, value))
    if len({write[1:3] for write in writes}) < len(writes):
        raise InvalidInputError('two writes have the same "task_id" and "index". Remove one')
    return tuple(writes)


def _checkpoint(line: Line) -> Checkpoint | Stored:
    if "sealed" in line and "checkpoint" not in line:
        return whole.split(_value(line["sealed"]))
    given = field_of(line, "checkpoint", dict)
    values: dict[str, Value] = {channel: _value(value) for channel, value in field_of(given, _VALUES, dict).items()}
    checkpoint = Checkpoint({key: None if key == _VALUES else from_json(field) for key, field in given.items()}, values)
    for name in (*given, *values):
        _check_name(name, "checkpoint")
    whole.checked(checkpoint)
    if not _is_plain([checkpoint.fields.get("id"), checkpoint.fields.get("ts")], finite=True):
        raise InvalidInputError('"id" or "ts" holds more than JSON. Correct the line')
    for versions in (checkpoint.channel_versions, *checkpoint.versions_seen.values()):
        if not _is_plain(versions, finite=True) or not {*map(type, versions.values())} <= {str, int, float, type(None)}:
            raise InvalidInputError("a channel version is neither a string nor a number. Correct the line")
    return checkpoint


def _record(line: Line, address: Address) -> CheckpointRecord:
    metadata = from_json(field_of(line, "metadata", dict))
    if type(metadata) is not dict or not _is_plain(metadata, finite=False):
        raise InvalidInputError('"metadata" holds more than JSON, large integers and floats. Correct the line')
    return CheckpointRecord(address, _nullable(line, "parent_id", str), _checkpoint(line), metadata, _writes(line))


def item_of(line: Line) -> ThreadItem:
    kind = line["type"]
    place = field_of(line, "thread_id", str), field_of(line, "namespace", str)
    if kind == "transcript":
        origin = _nullable(line, "parent_transcript_id", str), _nullable(line, "fork_seq", int)
        return Transcript(*place, field_of(line, "transcript_id", str), *origin)
    if kind == "transcript_entry":
        entry = field_of(line, "transcript_id", str), field_of(line, "seq", int), field_of(line, "message_id", str)
        return TranscriptEntry(place[0], place[1], *entry, _value(line))
    address = Address(*place, field_of(line, "checkpoint_id", str))
    item = LooseWrites(address, _writes(line)) if kind == "writes" else _record(line, address)
    if isinstance(item, LooseWrites) and not item.writes:
        raise InvalidInputError('a line of the type "writes" has no write. Remove it')
    if any(tree.is_compact(value) for _, value in values_in(item)):
        raise InvalidInputError(f"a value is in the encoding {tree.TAG!r}, which needs its database. Export again")
    return item
