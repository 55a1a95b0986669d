"""A digest of a thread's content that does not depend on the order of its records."""

from typing import Any

import orjson
from xxhash import xxh3_128_hexdigest, xxh3_128_intdigest

from langgraph_compat.wire import codec
from langgraph_compat.wire.records import CheckpointRecord, LooseWrites, Stored, ThreadItem, Transcript, Value

_CANONICAL = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS


def _value(value: Value) -> tuple[str, str]:
    tag, data = value if type(value) is Stored else codec.as_stored(value)
    # Inside a whole checkpoint, msgpack has one type for both.
    return "bytes" if tag == "bytearray" else tag, xxh3_128_hexdigest(data)


def _outline(item: ThreadItem) -> list[Any]:
    if isinstance(item, Transcript):
        return list(item)
    if not isinstance(item, CheckpointRecord | LooseWrites):
        return [*item[:-1], _value(item.value)]
    outline: list[Any] = [*item.address, [(*write[:4], _value(write.value)) for write in item.writes]]
    if isinstance(item, LooseWrites):
        return outline
    outline += item.parent_id, item.metadata
    if isinstance(checkpoint := item.checkpoint, Stored):
        return [*outline, _value(checkpoint)]
    values = {channel: _value(value) for channel, value in checkpoint.channel_values.items()}
    return [*outline, {**checkpoint.fields, "channel_values": values}]


def spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(sorted([f"{key!r}:{spelled(item)}" for key, item in value.items()])) + "}"
    return "[" + ",".join(map(spelled, value)) + "]" if isinstance(value, list | tuple) else repr(value)


def fingerprint(item: ThreadItem) -> int:
    """Add these up to compare two threads."""
    outline = _outline(item)
    try:
        return xxh3_128_intdigest(orjson.dumps(outline, repr, _CANONICAL))
    except orjson.JSONEncodeError:  # a huge integer, a lone surrogate, a key that is not text, or great depth
        return xxh3_128_intdigest(spelled(outline).encode())
