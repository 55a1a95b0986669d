"""What storing a thread asks of the serializers at both ends. This one is for a target that has none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_hexdigest, xxh3_128_intdigest

from langgraph_compat._json import orjson
from langgraph_compat.transfer.masking import Masking
from langgraph_compat.wire import codec
from langgraph_compat.wire.records import (
    Checkpoint,
    CheckpointRecord,
    Cipher,
    LooseWrites,
    Serialized,
    ThreadItem,
    Transcript,
    Value,
)


@dataclass
class Staleness:
    """What reading the target's thread showed about how it is stored."""

    # Some of it is not as the target's serializer would write it, or has a secret in its metadata.
    is_stale: bool = False
    # Some of it may be under an earlier key, which the target's cipher accepts without saying so.
    may_be_stale: bool = False


class Recoding:
    """Follows one thread. Values are opened first and sealed last, since equal values have unequal ciphertexts."""

    # Whether no value may be stored around the target's serializer: inline, or in metadata.
    hides = False
    # Whether that serializer may be an encrypting one, so that what it replaces must not stay on the disk.
    encrypts = False
    cipher: Cipher | None = None

    def __init__(self, masking: Masking | None = None) -> None:
        self._masking = masking or Masking()

    def from_source(self, items: Iterable[ThreadItem]) -> Iterator[ThreadItem]:
        return map(self._masking.item, items)

    def from_target(self, items: Iterable[ThreadItem], staleness: Staleness | None = None) -> Iterator[ThreadItem]:
        masking = Masking(self._masking.keep)
        for item in items:
            if (masked := masking.item(item)) is not item and staleness is not None:
                staleness.is_stale = True
            yield masked

    def is_in_place(self) -> bool:
        """Whether source and target began with the same stored bytes. Ask once an item of each has been read."""
        return False

    def serialized(self, channel: str, value: Serialized) -> Serialized:
        """An opened value as the target's serializer writes it, before its cipher."""
        return value

    def sealed(self, channel: str, value: Serialized) -> Serialized:
        return value

    def sealed_checkpoint(self, checkpoint: Checkpoint | Serialized) -> Checkpoint | Serialized:
        """The checkpoint in one piece. It stays a `Checkpoint`, unsealed, if its values cannot share a document."""
        return checkpoint

    def fingerprint(self, item: ThreadItem) -> int:
        """Of an opened item."""
        return fingerprint(item)


_CANONICAL = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS


def _value(value: Value) -> tuple[str, str]:
    tag, data = value if type(value) is Serialized else codec.as_serialized(value)
    # Inside a whole checkpoint, msgpack has one type for both.
    return "bytes" if tag == "bytearray" else tag, xxh3_128_hexdigest(data)


def _parts(item: ThreadItem) -> list[Any]:
    if isinstance(item, Transcript):
        return list(item)
    if not isinstance(item, CheckpointRecord | LooseWrites):
        return [*item[:-1], _value(item.value)]
    parts: list[Any] = [*item.address, [(*write[:4], _value(write.value)) for write in item.writes]]
    if isinstance(item, LooseWrites):
        return parts
    parts += item.parent_id, item.metadata
    if isinstance(checkpoint := item.checkpoint, Serialized):
        return [*parts, _value(checkpoint)]
    values = {channel: _value(value) for channel, value in checkpoint.channel_values.items()}
    return [*parts, {**checkpoint.fields, "channel_values": values}]


def spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(sorted([f"{key!r}:{spelled(item)}" for key, item in value.items()])) + "}"
    return "[" + ",".join(map(spelled, value)) + "]" if isinstance(value, list | tuple) else repr(value)


def fingerprint(item: ThreadItem) -> int:
    """Add these up to compare two threads."""
    parts = _parts(item)
    try:
        return xxh3_128_intdigest(orjson.dumps(parts, repr, _CANONICAL))
    except orjson.JSONEncodeError:  # a huge integer, a lone surrogate, a key that is not text, or great depth
        return xxh3_128_intdigest(spelled(parts).encode())
