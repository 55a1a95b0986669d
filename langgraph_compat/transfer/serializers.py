"""The serializers at the two ends of a copy. LangGraph is imported only if an end has one."""

from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from langgraph_compat.backends.base import Backend
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.transfer.masking import Masking
from langgraph_compat.transfer.recoding import DECRYPT, Recoding

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

# The sample is long, since a serializer may leave short values as they are.
_SAMPLE = "text that a serializer may hide " * 128


class Secrecy(IntEnum):
    READABLE = 0
    # Compressed, encoded or encrypted without a nonce. The bytes do not show which.
    OPAQUE = 1
    ENCRYPTED = 2


def secrecy_of(serde: Any) -> Secrecy:
    """A custom serializer does not say whether it encrypts, so it is given a sample twice."""
    from langgraph.checkpoint.serde.base import maybe_add_typed_methods
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    if isinstance(serde, EncryptedSerializer):
        return Secrecy.ENCRYPTED
    try:
        one, other = (bytes(maybe_add_typed_methods(serde).dumps_typed([_SAMPLE])[1]) for _ in range(2))
    except Exception:  # the serializer takes only its application's values
        return Secrecy.OPAQUE
    if _SAMPLE.encode() in one:
        return Secrecy.READABLE
    return Secrecy.OPAQUE if one == other else Secrecy.ENCRYPTED


def wrapped_serdes(saver: Any) -> list[Any]:
    """The serializers of the savers that this one wraps, which decrypt whatever its own `serde` is."""
    from langgraph.checkpoint.base import BaseCheckpointSaver

    savers = [saver]
    for outer in savers:
        for held in getattr(outer, "__dict__", {}).values():
            members = held.values() if isinstance(held, dict) else held if isinstance(held, list | tuple) else [held]
            savers += [one for one in members if isinstance(one, BaseCheckpointSaver) and one not in savers]
    return [inner.serde for inner in savers[1:]]


class Serializers:
    """The `serde` at each end, or None for an end that is not a saver. `inner` are those of the source's inner savers.

    It refuses a copy that would hide less than its source does, unless `decrypt` asks for that.
    """

    def __init__(
        self, source: Any = None, target: Any = None, *, decrypt: bool = False, inner: Iterable[Any] = ()
    ) -> None:
        self._source: Serializer | None = None
        self._target: Serializer | None = None
        self.encrypts = self._guards_ciphertext = False
        self.decrypts = decrypt
        if target is None and not decrypt:
            return
        from langgraph.checkpoint.base import BaseCheckpointSaver

        from langgraph_compat.serde import serializer

        target = BaseCheckpointSaver.serde if target is None else target
        before = max((secrecy_of(serde) for serde in (source, *inner) if serde is not None), default=Secrecy.READABLE)
        after = secrecy_of(target)
        if decrypt and after == Secrecy.ENCRYPTED:
            raise InvalidInputError("decrypt=True asks for plain values, and the target's `serde` encrypts. Give one.")
        if after < before and not decrypt:
            raise RefusedError(
                f"The source's `serde` {'encrypts' if before == Secrecy.ENCRYPTED else 'may encrypt'} its data and the "
                f"target's does not, so nothing was copied. {DECRYPT}"
            )
        self.encrypts = after > Secrecy.READABLE and not decrypt
        self._guards_ciphertext = after == Secrecy.READABLE and not decrypt
        self._source = None if source is None else serializer.Serializer(source, False)
        # With no `serde` at either end, a saver stands for its database, as in a backup made without the key.
        if decrypt or target is not BaseCheckpointSaver.serde or not getattr(self._source, "is_transparent", True):
            self._target = serializer.Serializer(target, False)

    def recoding(self, thread_id: str, backend: type[Backend], masking: Masking) -> Recoding:
        if self._target is None:
            return Recoding(masking)
        from langgraph_compat.transfer.reserializing import SerializerRecoding

        return SerializerRecoding(
            self._source, self._target, thread_id, backend, masking, self.encrypts, self._guards_ciphertext
        )


def serde_of(database: Any) -> Any:
    return getattr(database, "serde", None)
