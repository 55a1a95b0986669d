"""How a thread's values pass from the source's serializer to the target's, and fingerprints that compare threads."""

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
    Metadata,
    Serialized,
    ThreadItem,
    Transcript,
    Value,
)

DECRYPT = "To store it decrypted, pass decrypt=True. To keep it encrypted, give a target saver whose `serde` encrypts."


@dataclass
class Staleness:
    """What reading the target's thread showed about how it is stored."""

    # Some of the thread is not as the target's serializer would write it, or has a secret in its metadata.
    is_stale: bool = False
    # Some of the thread may be under an earlier key, which the target's cipher accepts without saying so.
    may_be_stale: bool = False


class Recoding:
    """The recoding of one thread. This base class is for a target with no serializer, and leaves the bytes alone.

    Values are decrypted first and encrypted last, since equal values have unequal ciphertexts.
    """

    # Whether every value must pass through the target's serializer, so that none may stay inline or in metadata.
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
        """An opened value as the target's serializer writes it, with its cipher."""
        return value

    def sealed_title(self, metadata: Metadata) -> Metadata:
        """A checkpoint's metadata, with the title in its thread's mark as the target's serializer writes it."""
        return metadata

    def sealed_checkpoint(self, checkpoint: Checkpoint | Serialized) -> Checkpoint | Serialized:
        """The checkpoint in one piece. It stays a `Checkpoint`, unsealed, if its values cannot share a document."""
        return checkpoint

    def fingerprint(self, item: ThreadItem) -> int:
        """The fingerprint of an item that has come through `from_source` or `from_target`."""
        return fingerprint(item)


_CANONICAL = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS


def _value_digest(value: Value) -> tuple[str, str]:
    tag, data = value if type(value) is Serialized else codec.as_serialized(value)
    # Inside a whole checkpoint msgpack has one type for bytes and bytearray, so the two must compare equal.
    return "bytes" if tag == "bytearray" else tag, xxh3_128_hexdigest(data)


def _fingerprint_parts(item: ThreadItem) -> list[Any]:
    if isinstance(item, Transcript):
        return list(item)
    if not isinstance(item, CheckpointRecord | LooseWrites):
        return [*item[:-1], _value_digest(item.value)]
    parts: list[Any] = [*item.address, [(*write[:4], _value_digest(write.value)) for write in item.writes]]
    if isinstance(item, LooseWrites):
        return parts
    parts += item.parent_id, item.metadata
    if isinstance(checkpoint := item.checkpoint, Serialized):
        return [*parts, _value_digest(checkpoint)]
    values = {channel: _value_digest(value) for channel, value in checkpoint.channel_values.items()}
    return [*parts, {**checkpoint.fields, "channel_values": values}]


def canonical_text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(sorted([f"{key!r}:{canonical_text(item)}" for key, item in value.items()])) + "}"
    return "[" + ",".join(map(canonical_text, value)) + "]" if isinstance(value, list | tuple) else repr(value)


def fingerprint(item: ThreadItem) -> int:
    """A hash of an item's content. Two threads are equal if the sums of their items' fingerprints are."""
    parts = _fingerprint_parts(item)
    try:
        return xxh3_128_intdigest(orjson.dumps(parts, repr, _CANONICAL))
    except orjson.JSONEncodeError:  # a huge integer, a lone surrogate, a key that is not text, or great depth
        return xxh3_128_intdigest(canonical_text(parts).encode())
