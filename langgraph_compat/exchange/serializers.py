"""Which serializer, if any, each end of a copy has."""

from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from langgraph_compat.saver.serializer import Serializer


def serializer_of(database: Any) -> Serializer | None:
    return Serializer(database.serde, False) if isinstance(database, BaseCheckpointSaver) else None


def target_serializer(target: Any, source: Serializer | None = None) -> Serializer | None:
    """None if values are to land as the source stores them."""
    # With no `serde` at either end, a saver stands for its database, as in a backup made without the key.
    is_unset = getattr(target, "serde", None) is BaseCheckpointSaver.serde
    return None if is_unset and (source is None or source.is_transparent) else serializer_of(target)
