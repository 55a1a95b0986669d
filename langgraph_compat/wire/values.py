"""Raw values: what stored bytes mean, without the classes that they name.

A raw value is None, a bool, int, float, str, bytes, list or dict, or one of the records below.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

from langgraph_compat.errors import DamagedDataError

# LangGraph's own encoder stops at 255 levels of lists and dicts.
MAX_DEPTH = 300


class Code(IntEnum):
    """LangGraph's msgpack extension codes. Each payload is itself msgpack."""

    SINGLE_ARG = 0  # [module, name, arg]
    POSITIONAL = 1  # [module, name, args]
    KEYWORD = 2  # [module, name, kwargs]
    METHOD = 3  # [module, name, arg, method]
    PYDANTIC_V1 = 4  # [module, name, fields]
    PYDANTIC_V2 = 5  # [module, name, fields, method]
    NUMPY = 6  # [dtype, shape, order, buffer]
    DELTA_SNAPSHOT = 7  # the channel's value
    TRANSCRIPT_REF = 8  # [transcript id, head]


@dataclass(frozen=True, slots=True)
class Ext:
    """An extension with a known code, and its decoded payload."""

    code: Code
    payload: Any

    @property
    def class_path(self) -> tuple[str, str] | None:
        """The module and name of the class that LangGraph would build, if this names one."""
        match self.payload:
            case [str(module), str(name), _, *_] if self.code <= Code.PYDANTIC_V2:
                return module, name
        return None


@dataclass(frozen=True, slots=True)
class RawExt:
    """An extension with an unknown code, untouched."""

    code: int
    data: bytes


@dataclass(frozen=True, slots=True)
class Pairs:
    """A map that a dict cannot hold: a key is a tuple or an object, or two keys are equal."""

    items: list[tuple[Any, Any]]


@dataclass(frozen=True, slots=True)
class Opaque:
    """The bytes under an unknown type tag, such as a pickle or a ciphertext."""

    data: bytes


def too_deep() -> DamagedDataError:
    return DamagedDataError(
        f"The value is nested more than {MAX_DEPTH} levels deep. Store a flatter value, "
        "or restore the row from a backup if it is damaged."
    )


# Told, as a noun phrase, about each value that cannot cross unchanged.
OnLoss: TypeAlias = Callable[[str], None]

MAX_SAFE_INTEGER = 2**53
JOIN_PREFIX = "join:"
OVERWRITE = "__overwrite__"
ESCAPED = "__lc_escaped__"
TYPES_MODULE = "langgraph.types"
MESSAGES_PATH = ["langchain_core", "messages"]
TIMEOUT_FIELDS = {"run_timeout": "runTimeout", "idle_timeout": "idleTimeout"}

# Class name to its Python module and its `type` field.
MESSAGES = {
    f"{kind}Message{chunk}": (
        f"langchain_core.messages.{kind.lower()}",
        f"{kind}MessageChunk" if chunk else kind.lower(),
    )
    for kind in ("Human", "AI", "System", "Tool", "Function", "Chat")
    for chunk in ("", "Chunk")
} | {"RemoveMessage": ("langchain_core.messages.modifier", "remove")}


def constructor(name: str, argument: list[Any], method: str | None = None) -> dict[str, Any]:
    """How the JS serializer writes a Set, a Map or a Uint8Array."""
    return {"lc": 2, "type": "constructor", "id": [name], "method": method, "args": [argument], "kwargs": {}}


def ignore(_: str) -> None:
    """An `OnLoss` for conversions whose losses do not matter, or are reported elsewhere."""


def is_undefined(value: Any) -> bool:
    return type(value) is dict and value.get("lc") == 2 and value.get("type") == "undefined"


def is_deferred_barrier(value: Any) -> bool:
    """A join holds the names that it has seen, or for a deferred node `[names, finished]`."""
    return type(value) is list and len(value) == 2 and type(value[1]) is bool
