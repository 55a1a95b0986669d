"""Encodes what an application's own serializer loaded as LangGraph would, so that it reads like any other value."""

from typing import Any

import ormsgpack

from langgraph_compat.errors import SerializationError
from langgraph_compat.serde import upstream
from langgraph_compat.wire.records import Serialized


def as_msgpack(live: Any) -> Serialized:
    """An object that LangGraph cannot encode becomes its `repr`, and the rest of the value stays."""
    default, option = upstream.packed_object, upstream.packing_option()

    def packed(value: Any) -> bytes:
        return ormsgpack.packb(value, default=default, option=option)

    def encodable(value: Any) -> Any:
        try:
            packed(value)
        except TypeError:
            if isinstance(value, dict):
                return {key: encodable(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(encodable, value))
            return encodable(dict(value)) if hasattr(value, "model_dump") else repr(value)
        return value

    try:
        return Serialized("msgpack", packed(encodable(live)))
    except (TypeError, RecursionError) as error:
        raise SerializationError(f"A {type(live).__name__} cannot be shown. Read it with `get_tuple`.") from error
