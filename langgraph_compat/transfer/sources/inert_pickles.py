"""Reading a pickle as data. Nothing that it names is imported or called."""

import io
import pickle
import uuid
from typing import Any


class StandIn(dict[Any, Any]):
    """Stands for any class or function, and for what that would have made. It keeps the items of a dict."""

    name = ""
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *_: Any) -> "StandIn":
        return type(self)()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, _: Any) -> None:
        """The items of a list's subclass are dropped."""

    append = add = extend


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each answer is a new object, since a pickle can set the attributes of whatever it is given.
        match module, name:
            case "_codecs", "encode":  # how protocol 2 spells bytes
                return lambda text, _: str.encode(text, "latin-1")
            case "__builtin__" | "builtins", "bytes":
                return lambda: b""
            case "__builtin__" | "builtins", "bytearray":
                return lambda data=b"": b"" + data
        return type("StandIn", (StandIn,), {"name": f"{module}.{name}"})


def load(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def as_json(value: Any) -> Any:
    """Raises `ValueError`, which names the class, for an object other than a UUID."""
    match value:
        case StandIn(name="uuid.UUID", state={"int": int(number)}):
            return str(uuid.UUID(int=number))
        case StandIn(name=name) if not name.startswith("collections."):
            raise ValueError(name)
        case dict():
            return {str(as_json(key)): as_json(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(as_json, value))
        case None | int() | float() | str():
            return value
    raise ValueError(type(value).__name__)
