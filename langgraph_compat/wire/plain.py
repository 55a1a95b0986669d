"""Raw values as the plain JSON that other runtimes hold."""

import math
import uuid
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from typing import Any

from langgraph_compat.wire import json_codec
from langgraph_compat.wire.values import Ext, OnLoss, Opaque, Pairs


def message_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a stored LangChain message, of any subclass."""
    match value:
        case Ext(payload=[str(module), str(), {"type": str(), "content": _} as fields, *_]):
            is_message = module.startswith("langchain_core.messages") or "additional_kwargs" in fields
            return dict(fields) if is_message else None
    return None


def plain(value: Any, note: OnLoss, message: Callable[[Any], Any] | None = None) -> Any:
    """`message` gives the JSON for a LangChain message. Without it, a message is an object like any other."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        note("NaN or an infinity is written as null")
        return None
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [plain(item, note, message) for item in value]
    if kind is dict or kind is Pairs:
        items = value.items() if kind is dict else value.items
        return {_plain_key(key, note): plain(item, note, message) for key, item in items}
    if kind is bytes:
        note("bytes are written as base64 text")
        return b64encode(value).decode()
    if kind is not Ext or value.class_path is None:
        what = "a pickled or custom value" if kind is Opaque else "a numpy array or an unknown extension"
        note(f"{what} is written as null")
        return None
    if message is not None and message_fields(value) is not None:
        return message(value)
    path, content = value.class_path, value.payload[2]
    note(f"a {'.'.join(path)} is written without its class")
    with suppress(ValueError, TypeError, AttributeError):
        if path == ("uuid", "UUID"):
            return str(uuid.UUID(content))
        if path == ("datetime", "date"):
            return date(*content).isoformat()
    return plain(content, note, message)


def _plain_key(key: Any, note: OnLoss) -> str:
    if type(key) is str:
        return key
    note("a key that is not text is written as text")
    spelled = plain(key, note)
    return spelled if type(spelled) is str else json_codec.render(spelled).decode()
