"""The shapes that differ. Each function takes JSON in the form that JS stores, and leaves other shapes alone."""

import base64
import json
import mimetypes
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

from langgraph_compat.layouts.js.stock.differences import (
    ASYNC_TASKS,
    CALL,
    CALL_WITH_STATE,
    FIELDS,
    FILE_TIMES,
    FILE_TYPE,
    SKILLS,
    Fields,
)
from langgraph_compat.wire.language import Language
from langgraph_compat.wire.values import OVERWRITE

# By call id: the `name` and `args` that a reviewer put in the call's place.
Edits: TypeAlias = Mapping[str, Any]

# In an AI message's `response_metadata`: the calls as the model made them, which is how Python keeps them.
_REPLACED = "compat_replaced_calls"


def respelled(value: Any, fields: Fields, to: Language) -> Any:
    if type(value) is list:
        return [respelled(item, fields, to) for item in value]
    if type(value) is not dict:
        return value
    changes: dict[str, tuple[str, Fields]] = {}
    for python, spec in fields.items():
        js, inner = (spec, {}) if isinstance(spec, str) else spec
        changes[python] = changes[js] = (js if to == "js" else python), inner
    result = {}
    for key, item in value.items():
        name, inner = changes.get(key, (key, {}))
        result[name] = respelled(item, inner, to) if inner else item
    return result


def reshaped(value: Any, channel: str, to: Language) -> Any:
    """A value of a channel in `FIELDS`. Python gets the fields that it requires and JS may leave out."""

    def record(item: Any) -> Any:
        item = respelled(item, FIELDS[channel], to)
        if to == "js" or type(item) is not dict:
            return item
        if channel == ASYNC_TASKS:
            return dict.fromkeys(("last_checked_at", "last_updated_at"), item.get("created_at")) | item
        return {"license": None, "compatibility": None, "metadata": {}, "allowed_tools": []} | item

    if channel == ASYNC_TASKS and type(value) is dict:
        return {task_id: record(task) for task_id, task in value.items()}
    if channel == SKILLS and type(value) is list:
        return list(map(record, value))
    return respelled(value, FIELDS[channel], to)


def unwrapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`change` applied to a channel's value, also inside a snapshot or an `Overwrite`."""
    if is_snapshot(value):
        return {**value, "value": change(value["value"])}
    if type(value) is dict and value.keys() == {OVERWRITE}:
        return {OVERWRITE: change(value[OVERWRITE])}
    return change(value)


def is_snapshot(value: Any) -> bool:
    return type(value) is dict and value.get("lc") == 2 and value.get("type") == "delta_snapshot" and "value" in value


def tool_send(argument: Any, to: Language, with_state: bool, edits: Edits) -> Any:
    match argument, to:
        case [{"type": "tool_call"} as call], "js" if not with_state:
            return {CALL: _edited(call, edits)}
        case {"__type": kind, "tool_call": dict(call), "state": dict(state)}, "js" if kind == CALL_WITH_STATE:
            return {**(state if with_state else {}), CALL: _edited(call, edits)}
        case dict(), "python" if type(argument.get(CALL)) is dict:
            call = {**argument[CALL], "type": "tool_call"}
            if not with_state:
                return [call]
            if state := {key: item for key, item in argument.items() if key != CALL}:
                return {"__type": CALL_WITH_STATE, "tool_call": call, "state": state}
    return argument


def _edited(call: dict[str, Any], edits: Edits) -> dict[str, Any]:
    match edits.get(str(call.get("id"))):
        case {"name": name, "args": args}:
            return {**call, "name": name, "args": args}
    return call


def fields_of(message: Any, kind: str) -> dict[str, Any] | None:
    """The fields of a message of this `kind`, which is "AI" or "Tool". None for any other value."""
    match message:
        case {"lc": 1, "id": [*_, str(name)], "kwargs": dict(fields)} if name.startswith(f"{kind}Message"):
            return fields
    return None


def last_reply(messages: Any) -> tuple[int, dict[str, Any]]:
    """The position and the fields of the last AI message, or -1 and nothing."""
    for index in reversed(range(len(messages) if type(messages) is list else 0)):
        if (fields := fields_of(messages[index], "AI")) is not None:
            return index, fields
    return -1, {}


def answered_calls(messages: Any) -> set[str]:
    """The ids of the last AI message's calls that have a result."""
    later = messages[last_reply(messages)[0] + 1 :] if type(messages) is list else ()
    return {str(fields.get("tool_call_id")) for message in later if (fields := fields_of(message, "Tool"))}


def with_edits(messages: Any, edits: Edits) -> Any:
    """The messages with the edits put into the unanswered calls, since JS runs the calls in the message itself."""
    index, fields = last_reply(messages)
    metadata, waiting = fields.get("response_metadata") or {}, edits.keys() - answered_calls(messages)
    calls = fields.get("tool_calls") or ()
    replaced = {call["id"]: {"name": call["name"], "args": call["args"]} for call in calls if call.get("id") in waiting}
    if not replaced or _REPLACED in metadata:
        return messages
    calls = [_edited(call, edits) if call.get("id") in replaced else call for call in calls]
    fields = {**_with_calls(fields, calls), "response_metadata": {**metadata, _REPLACED: replaced}}
    return [*messages[:index], {**messages[index], "kwargs": fields}, *messages[index + 1 :]]


def _with_calls(fields: dict[str, Any], calls: list[dict[str, Any]]) -> dict[str, Any]:
    """The fields with these calls. The chunks change too, since a streamed message derives its calls from them."""
    changed = {**fields, "tool_calls": calls}
    if chunks := fields.get("tool_call_chunks"):
        spelled = {
            call.get("id"): {"name": call["name"], "args": json.dumps(call["args"])}
            for call in calls
            if call not in fields["tool_calls"]
        }
        changed["tool_call_chunks"] = [chunk | spelled.get(chunk.get("id"), {}) for chunk in chunks]
    return changed


def may_have_edits(text: bytes) -> bool:
    return _REPLACED.encode() in text


def without_edits(messages: Any, restore: bool) -> Any:
    """With `restore`, calls that are still to run are the model's again, since Python will apply the edits itself."""
    if type(messages) is not list:
        return messages
    last, answered, result = last_reply(messages)[0], answered_calls(messages), list(messages)
    for index, message in enumerate(messages):
        fields = fields_of(message, "AI") or {}
        if _REPLACED in (metadata := dict(fields.get("response_metadata") or {})):
            replaced = metadata.pop(_REPLACED)
            originals = {key: replaced[key] for key in replaced.keys() - answered} if restore and index == last else {}
            calls = [_edited(call, originals) for call in fields.get("tool_calls") or ()]
            result[index] = {**message, "kwargs": {**_with_calls(fields, calls), "response_metadata": metadata}}
    return result


def files(value: Any, to: Language) -> Any:
    if type(value) is not dict:
        return value
    convert = _js_file if to == "js" else _python_file
    known = {"content", "encoding", FILE_TYPE, *FILE_TIMES}
    return {
        path: convert(path, file) if type(file) is dict and file.keys() <= known else file
        for path, file in value.items()
    }


@cache
def _types() -> mimetypes.MimeTypes:
    return mimetypes.MimeTypes()  # Python's own table, without what this machine adds


def _type_of(path: str, encoding: str) -> str:
    return "text/plain" if encoding == "utf-8" else _types().guess_type(path)[0] or "application/octet-stream"


def _js_file(path: str, file: dict[str, Any]) -> dict[str, Any]:
    match file:
        case {"content": str(), "encoding": "utf-8" | "base64" as encoding}:
            return {**dict.fromkeys(FILE_TIMES, ""), FILE_TYPE: _type_of(path, encoding), **file}
    return file


def _python_file(path: str, file: dict[str, Any]) -> dict[str, Any]:
    if not file.keys() >= {"content", FILE_TYPE, *FILE_TIMES}:
        return file
    result = {"encoding": "utf-8"} | {key: item for key, item in file.items() if item != "" or key not in FILE_TIMES}
    match file["content"]:
        case {"lc": 2, "id": ["Uint8Array"], "args": [list(octets)]}:
            result |= {"content": base64.b64encode(bytes(octets)).decode(), "encoding": "base64"}
    if result["encoding"] == "utf-8" or result[FILE_TYPE] == _type_of(path, result["encoding"]):
        del result[FILE_TYPE]
    return result
