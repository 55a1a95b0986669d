"""Names and envelopes that both directions of the value translation use."""

from collections.abc import Callable
from typing import Any, TypeAlias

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


def is_undefined(value: Any) -> bool:
    return type(value) is dict and value.get("lc") == 2 and value.get("type") == "undefined"


def is_deferred_barrier(value: Any) -> bool:
    """A join holds the names that it has seen, or for a deferred node `[names, finished]`."""
    return type(value) is list and len(value) == 2 and type(value[1]) is bool
