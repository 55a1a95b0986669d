"""A checkpoint as Postgres holds it: one JSON document, and a blob for each value that JSON cannot hold."""

import math
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import codec, json_codec, msgpack_codec
from langgraph_compat.wire.records import Checkpoint, Serialized, Value, Version
from langgraph_compat.wire.sqlite_document import checked, split_container

# A longer string goes to a blob, which later checkpoints share instead of repeating.
LONGEST_INLINE = 1024
_NOT_IN_JSONB = re.compile("[\0\ud800-\udfff]")
# What the official form has no place for: values without a version, and fields that are not JSON.
STOWED = "compat_stowed_1"
# A checkpoint that SQLite held encrypted in one piece stays so, as the one blob of this channel.
SEALED = "compat-sealed-1"


class Blob(NamedTuple):
    channel: str
    version: str
    value: Serialized


def survives_jsonb(value: Any) -> bool:
    """Whether this is a primitive that comes back from JSONB with the same type and value."""
    kind = type(value)
    if kind is str:
        return not _NOT_IN_JSONB.search(value)
    if kind is float:
        # JSONB prints 1e16 as an integer, and has no NaN, infinity or negative zero.
        return bool(abs(value) < 1e16 and (value != 0 or math.copysign(1, value) > 0))
    return value is None or kind is bool or kind is int


def belongs_inline(value: Any) -> bool:
    return not (type(value) is str and len(value) > LONGEST_INLINE) and survives_jsonb(value)


def version_key(version: Version) -> str:
    """The version as JSONB prints it, which is what readers look a blob up by."""
    return format(Decimal(repr(version)), "f") if isinstance(version, float) else str(version)


def version_above(version: Version, number: int) -> Version:
    """The `number`th version just above this one, below any that a later step gives the channel."""
    if isinstance(version, str):
        return f"{version}{'' if '.' in version else '.'}{number:07}"
    return version + number * max(math.ulp(version), 2**-30)


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and survives_jsonb(key) and _is_json(item) for key, item in value.items())
    return all(map(_is_json, value)) if type(value) in (list, tuple) else survives_jsonb(value)


def to_rows(checkpoint: Checkpoint | Serialized, checkpoint_id: str) -> tuple[str, list[Blob]]:
    if isinstance(checkpoint, Serialized):
        # The tag is wrapped so that an official saver fails instead of reading it as a channel.
        value = Serialized(f"{SEALED}:{checkpoint.tag}", checkpoint.data)
        fields = {"v": 4, "id": checkpoint_id, "channel_versions": {SEALED: checkpoint_id}}
        checkpoint = Checkpoint({**fields, "channel_values": None}, {SEALED: value})
    document, versions = dict(checkpoint.fields), checkpoint.channel_versions
    inline: dict[str, Any] = {}
    blobs, unversioned = [], {}
    for channel, held in checkpoint.channel_values.items():
        if not isinstance(held, Serialized):
            inline[channel] = held
        elif channel not in versions:
            unversioned[channel] = tuple(held)
        else:
            blobs.append(Blob(channel, version_key(versions[channel]), held))
            if codec.is_delta_snapshot(held):
                inline[channel] = True  # the official saver's mark for a snapshot
    if inline or "channel_values" in document:
        document["channel_values"] = inline
    extras = document.keys() - {"v", "id", "ts", "channel_values", "channel_versions", "versions_seen"}
    objects = {key: document.pop(key) for key in sorted(extras) if not _is_json(document[key])}
    if unversioned or objects:
        document[STOWED] = b64encode(msgpack_codec.pack([objects, unversioned])).decode()
    return json_codec.render(document).decode(), blobs


def _unstowed(text: Any) -> Checkpoint:
    try:
        data = b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise DamagedDataError(f"The checkpoint's {STOWED} is not base64. Restore it from a backup.") from None
    return split_container(data)


def from_rows(document: str, blobs: Iterable[tuple[str, Serialized]]) -> Checkpoint | Serialized:
    fields = json_codec.parse(document)
    if not isinstance(fields, dict) or not isinstance(inline := fields.get("channel_values") or {}, dict):
        raise DamagedDataError("The stored JSON does not have a checkpoint's shape. Restore it from a backup.")
    values: dict[str, Value] = inline
    if "channel_values" in fields:
        fields["channel_values"] = None
    for channel, value in blobs:
        if channel == SEALED:
            return Serialized(value.tag.removeprefix(f"{SEALED}:"), value.data)
        if value.tag != "empty":  # how some writers record a cleared channel
            values[channel] = value
    if STOWED in fields:
        stowed = _unstowed(fields.pop(STOWED))
        fields |= stowed.fields
        values |= stowed.channel_values
    checkpoint = checked(Checkpoint(fields, values))
    if SEALED in checkpoint.channel_versions:
        raise DamagedDataError("An encrypted checkpoint's blob is missing. Restore it from a backup.")
    return checkpoint
