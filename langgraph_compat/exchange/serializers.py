"""Which serializer, if any, each end of a copy has. LangGraph is imported only if an end is a saver."""

from typing import TYPE_CHECKING, Any

from langgraph_compat.storage.transfer.recoding import Recoding

if TYPE_CHECKING:
    from langgraph_compat.saver.serializer import Serializer


class Serializers:
    """Each end is a saver, or anything else that stands for a database."""

    def __init__(self, source: Any = None, target: Any = None) -> None:
        self._source, self._target = _serializer_of(source), _serializer_of(target)
        # With no `serde` at either end, a saver stands for its database, as in a backup made without the key.
        if self._target is not None and _is_default(target.serde) and getattr(self._source, "is_transparent", True):
            self._target = None

    def recoding(self, thread_id: str, postgres: bool) -> Recoding:
        if self._target is None:
            return Recoding()
        from langgraph_compat.saver.recoding import SerializerRecoding

        return SerializerRecoding(self._source, self._target, thread_id, postgres)


def _serializer_of(database: Any) -> "Serializer | None":
    if (serde := getattr(database, "serde", None)) is None:
        return None
    from langgraph_compat.saver.serializer import Serializer

    return Serializer(serde, False)


def _is_default(serde: object) -> bool:
    from langgraph.checkpoint.base import BaseCheckpointSaver

    return serde is BaseCheckpointSaver.serde
