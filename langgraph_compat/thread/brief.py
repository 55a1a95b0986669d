"""Short lines of text for values in tagged JSON, and for the place where a run stopped."""

import json
import re
from typing import Any

from langgraph_compat.wire.compact import BUNDLE_TAGS
from langgraph_compat.wire.values import MESSAGES, MESSAGES_PATH

# A run of base64 that is too long to be a word, an id or a hash.
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/])([A-Za-z0-9+/]{32})[A-Za-z0-9+/]{480,}={0,2}")


def abbreviated(value: Any) -> Any:
    """A JSON value with each inline image or other long run of base64 cut to its start and its length."""
    if isinstance(value, dict):
        return {key: abbreviated(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(abbreviated, value))
    if isinstance(value, str):
        return _BASE64.sub(lambda found: f"{found[1]}… ({len(found[0]):,} characters)", value)
    return value


def is_encrypted(value: Any) -> bool:
    """Whether a value in tagged JSON has a part that the key did not open."""
    match value:
        case {"$opaque": {"encoding": str(tag)}}:
            return "+" in tag or tag in BUNDLE_TAGS
        case dict() | list():
            return any(map(is_encrypted, value.values() if isinstance(value, dict) else value))
    return False


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _message(value: Any) -> tuple[str, dict[str, Any]] | None:
    match value:
        case {"$message": {"type": str(kind)} as fields}:
            return kind, fields
        case {"lc": 1, "id": [*path, str(name)], "kwargs": dict(fields)} if path == MESSAGES_PATH and name in MESSAGES:
            return MESSAGES[name][1], fields
    return None


def in_brief(value: Any) -> str:
    """A message as its role, text and tool calls. Any other value as JSON."""
    if (found := _message(value)) is None:
        return as_json(value)
    kind, fields = found
    content, calls = fields.get("content", ""), fields.get("tool_calls")
    invalid = fields.get("invalid_tool_calls")
    if kind == "tool":
        kind = " ".join(map(str, filter(None, [kind, fields.get("name"), f"({fields.get('status') or 'success'})"])))
    parts = [f"{kind}:", content if isinstance(content, str) else as_json(content)]
    for call in calls if isinstance(calls, list) else ():
        is_call = isinstance(call, dict)
        parts.append(f"[calls {call.get('name')} {as_json(call.get('args'))}]" if is_call else as_json(call))
    if invalid:
        parts.append(f"[invalid calls {as_json(invalid)}]")
    return " ".join(filter(None, parts))


def parts_of(value: Any) -> list[tuple[str, Any]] | None:
    """The items of a list, a dict or a DeltaChannel, each with a prefix. None for any other value."""
    match value:
        case {"$delta": {"snapshot": snapshot, "writes": list(writes)}}:
            labelled = [*([] if snapshot is None else [("snapshot ", snapshot)]), *(("write ", w) for w in writes)]
            return [(f"{label}{key}", item) for label, part in labelled for key, item in parts_of(part) or [("", part)]]
        case [_, *_]:
            return [("", item) for item in value]
        case dict() if value and _message(value) is None and not (len(value) == 1 and min(value).startswith("$")):
            return [(f"{as_json(key)}: ", item) for key, item in value.items()]
    return None


def shortened(text: str, limit: int) -> str:
    """The start of a text, on one line."""
    line = " ".join(text.lstrip()[: limit * 20].split())
    return line if len(line) <= limit else f"{line[: limit - 1].rstrip()}…"


def call_text(call: dict[str, Any]) -> str:
    return f"{call['name']} {as_json(call['args'])}"


def place_of(stop: dict[str, Any]) -> str:
    """Where an interrupt or an error of `RunState` comes from: its subgraphs, its node and its tool calls."""
    path = " > ".join([*stop["inside"], *filter(None, [stop["node"]])])
    return " ".join(filter(None, [path, *(f"[{call_text(call)}]" for call in stop["calls"])]))
