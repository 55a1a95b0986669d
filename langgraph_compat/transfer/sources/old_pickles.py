"""Loading the pickles of LangGraph's first releases, whose classes have changed since. It needs `allow_pickle`."""

import io
import pickle
from collections import defaultdict
from functools import cache
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from pydantic import BaseModel

from langgraph_compat.errors import SerializationError
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire.records import Address, Serialized


@cache
def _from_pydantic_1(model: type[BaseModel]) -> type[BaseModel]:
    """A stand-in that becomes `model`, with defaults for the fields that it has gained since."""

    def set_state(self: BaseModel, state: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", model)
        if "__fields_set__" in state:
            model.__init__(self, **state["__dict__"])
        else:
            model.__setstate__(self, state)

    return type(model.__name__, (model,), {"__setstate__": set_state, "__module__": __name__})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("langgraph.checkpoint.base", "_seen_dict"):
            return defaultdict
        found = super().find_class(module, name)
        return _from_pydantic_1(found) if isinstance(found, type) and issubclass(found, BaseModel) else found


def repacked(data: bytes, address: Address) -> Serialized:
    """What a pickle holds, as LangGraph's serializer writes it today."""
    try:
        value = _Unpickler(io.BytesIO(data)).load()
    except Exception as error:
        named = f": {error}" if isinstance(error, ImportError | AttributeError) else ""
        raise SerializationError(
            f"The pickle of {address} does not load ({type(error).__name__}{named}). Make its classes importable "
            "under the names that they had."
        ) from error
    return Serializer(BaseCheckpointSaver.serde, False).dumps_plain(value, address, "(any)")
