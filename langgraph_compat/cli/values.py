"""Values in the archive's tagged JSON, as lines for people."""

import json
from collections.abc import Iterator
from typing import Any

from langgraph_compat.wire.js.shapes import MESSAGES, MESSAGES_PATH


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
    """A message as its role, text and tool calls. Anything else in full."""
    if (found := _message(value)) is None:
        return as_json(value)
    kind, fields = found
    content, calls = fields.get("content", ""), fields.get("tool_calls")
    parts = [f"{kind}:", content if isinstance(content, str) else as_json(content)]
    for call in calls if isinstance(calls, list) else ():
        is_call = isinstance(call, dict)
        parts.append(f"[calls {call.get('name')} {as_json(call.get('args'))}]" if is_call else as_json(call))
    return " ".join(filter(None, parts))


def parts_of(value: Any) -> list[tuple[str, Any]] | None:
    """The items of a list, a dict or a DeltaChannel, each with a prefix. None if it takes one line."""
    match value:
        case {"$delta": {"snapshot": snapshot, "writes": list(writes)}}:
            labelled = [*([] if snapshot is None else [("snapshot ", snapshot)]), *(("write ", w) for w in writes)]
            return [(f"{label}{key}", item) for label, part in labelled for key, item in parts_of(part) or [("", part)]]
        case [_, *_]:
            return [("", item) for item in value]
        case dict() if value and _message(value) is None and not (len(value) == 1 and min(value).startswith("$")):
            return [(f"{as_json(key)}: ", item) for key, item in value.items()]
    return None


def waiting_lines(
    interrupts: list[dict[str, Any]], errors: list[dict[str, Any]], *, ids: bool = True
) -> Iterator[tuple[str, str]]:
    """Each line with its style."""
    for interrupt in interrupts:
        named = f" {interrupt['id']}" if ids and interrupt["id"] else ""
        yield f"interrupt{named}: {as_json(interrupt['value'])}", "yellow"
    for error in errors:
        yield f"error: {as_json(error['error'])}", "red"
