"""How well a serializer hides what it is given, so that a copy never hides less than its source unasked."""

from enum import IntEnum
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import maybe_add_typed_methods
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

DECRYPT = "To store it decrypted, pass decrypt=True. To keep it encrypted, give a target saver whose `serde` encrypts."
# Long, since a serializer may leave short values as they are.
_SAMPLE = "text that a serializer may hide " * 128


class Secrecy(IntEnum):
    READABLE = 0
    # Compressed, encoded or encrypted without a nonce. From outside these look alike.
    OPAQUE = 1
    ENCRYPTED = 2


def secrecy_of(serde: Any) -> Secrecy:
    """A custom serializer does not say whether it encrypts, so it is given a sample twice."""
    if isinstance(serde, EncryptedSerializer):
        return Secrecy.ENCRYPTED
    try:
        one, other = (bytes(maybe_add_typed_methods(serde).dumps_typed([_SAMPLE])[1]) for _ in range(2))
    except Exception:  # it takes only its application's values
        return Secrecy.OPAQUE
    if _SAMPLE.encode() in one:
        return Secrecy.READABLE
    return Secrecy.OPAQUE if one == other else Secrecy.ENCRYPTED


def wrapped_serdes(saver: Any) -> list[Any]:
    """The serializers of the savers that this one wraps, which decrypt whatever its own `serde` is."""
    savers = [saver]
    for outer in savers:
        for held in getattr(outer, "__dict__", {}).values():
            members = held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else [held]
            savers += [one for one in members if isinstance(one, BaseCheckpointSaver) and one not in savers]
    return [inner.serde for inner in savers[1:]]
