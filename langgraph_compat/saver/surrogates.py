"""LangGraph's serializer writes "?" for a lone surrogate in a value, but fails on one in a dict's key."""

import io
import pickle
from typing import Any


class _Replacing(pickle.Pickler):
    """Pickle is the one walker that reaches every string in any object. Its bytes never leave this module."""

    replaced = False

    def persistent_id(self, obj: Any) -> bytes | None:
        if type(obj) is not str or (data := obj.encode(errors="replace")).decode() == obj:
            return None
        self.replaced = True
        return data


class _Rebuilding(pickle.Unpickler):
    def persistent_load(self, pid: bytes) -> str:
        return pid.decode()


def without_surrogates(value: Any) -> Any:
    """A copy with "?" for each lone surrogate, or `value` itself if it has none or cannot be copied."""
    pickler = _Replacing(buffer := io.BytesIO())
    try:
        pickler.dump(value)
        return _Rebuilding(io.BytesIO(buffer.getvalue())).load() if pickler.replaced else value
    except Exception:  # the caller reports the serializer's own error
        return value
