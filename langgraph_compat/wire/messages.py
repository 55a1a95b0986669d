"""Chat messages in one shape, whichever way a thread stores them, and that shape as a LangChain message."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph_compat.wire.plain import message_fields, plain
from langgraph_compat.wire.values import MESSAGES, Code, Ext, OnLoss

_CLASSES = {"user": "HumanMessage", "assistant": "AIMessage", "system": "SystemMessage", "tool": "ToolMessage"}
_ROLES = {"human": "user", "ai": "assistant", "developer": "system", "function": "tool"} | {r: r for r in _CLASSES}
_READ = ("role", "type", "content", "name", "tool_calls", "tool_call_id", "status", "response_metadata", "metadata")


class ToolCall(NamedTuple):
    id: str
    name: str
    args: Any


@dataclass
class Message:
    role: str
    # Text, or a list of blocks with no tool call or tool result among them.
    content: str | list[dict[str, Any]]
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    # Whether a tool failed. None if the message does not say.
    failed: bool | None = None
    name: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def texts(self) -> list[str]:
        if isinstance(self.content, str):
            return [self.content]
        return [block["text"] for block in self.content if is_text(block)]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    def to_raw(self, thread_id: str, position: int) -> Ext:
        """As LangGraph stores it. The id is the same in every checkpoint that has the message in this place."""
        module, kind = MESSAGES[_CLASSES[self.role]]
        fields: dict[str, Any] = {"content": self.content, "additional_kwargs": {}, "response_metadata": self.metadata}
        message_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{thread_id}/{position}")
        fields |= {"type": kind, "name": self.name, "id": str(message_id)}
        if self.role == "assistant":
            calls = [{"name": name, "args": args, "id": id_, "type": "tool_call"} for id_, name, args in self.calls]
            fields |= {"tool_calls": calls, "invalid_tool_calls": [], "usage_metadata": None}
        elif self.role == "tool":
            fields |= {"tool_call_id": self.call_id, "artifact": None}
            if self.failed is not None:
                fields["status"] = "error" if self.failed else "success"
        return Ext(Code.PYDANTIC_V2, [module, _CLASSES[self.role], fields, "model_validate_json"])


def is_text(block: dict[str, Any]) -> bool:
    return block.get("type") == "text" and type(block.get("text")) is str


def fields_of(item: Any) -> dict[str, Any]:
    """One entry of a message list as a dict, from any form that LangGraph's `add_messages` takes."""
    match item:
        case str():
            return {"role": "user", "content": item}
        case [str(role), content]:
            return {"role": role, "content": content}
        case {"lc": _, "kwargs": dict(fields)} | Ext(payload=[_, _, dict(fields), *_]):
            return message_fields(item) or fields
    return item if type(item) is dict else {}


def read_all(value: Any, note: OnLoss) -> list[Message]:
    return [message for item in (value if type(value) is list else []) for message in read(item, note)]


def read(item: Any, note: OnLoss) -> list[Message]:
    """Several messages where one entry holds tool results as blocks, and none if it is no message."""
    fields = {key: plain(value, note) for key, value in fields_of(item).items() if key in _READ}
    role = _ROLES.get(str(fields.get("role") or fields.get("type")).removesuffix("MessageChunk").lower())
    if role is None:
        note("an entry of the message list is left out, as its role is not user, assistant, system or tool")
        return []
    content, results = _content(fields.get("content")), []
    calls = [_call(call) for call in _objects(fields.get("tool_calls"))]
    if isinstance(content, list) and role == "user":
        results = [_result(block) for block in content if block.get("type") == "tool_result"]
        content = [block for block in content if block.get("type") != "tool_result"]
    elif isinstance(content, list) and role == "assistant":
        # Some providers' messages have each call twice: parsed, and as the block that it came in.
        in_blocks = [_call(block) for block in content if block.get("type") in ("tool_use", "tool_call")]
        calls += [call for call in in_blocks if call.id not in [known.id for known in calls]]
        content = [block for block in content if block.get("type") not in ("tool_use", "tool_call")]
    if results and not content:
        return results
    failed = {"error": True, "success": False}.get(str(fields.get("status")))
    metadata = next(iter(_objects([fields.get("response_metadata"), fields.get("metadata")])), {})
    call_id, name = _text(fields.get("tool_call_id")), _text(fields.get("name"))
    return [*results, Message(role, content, calls, call_id, failed, name, metadata)]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def _text(value: Any) -> str | None:
    return None if value is None else value if type(value) is str else json.dumps(value, ensure_ascii=False)


def _content(content: Any) -> str | list[dict[str, Any]]:
    if type(content) is not list:
        return _text(content) or ""
    return [block if type(block) is dict else {"type": "text", "text": _text(block) or ""} for block in content]


def _call(call: dict[str, Any]) -> ToolCall:
    inner = call["function"] if type(call.get("function")) is dict else call
    args: Any = next((inner[key] for key in ("args", "arguments", "input") if key in inner), {})
    if type(args) is str:
        with suppress(ValueError, RecursionError):
            args = parsed if type(parsed := json.loads(args, parse_constant=str)) is dict else args
    return ToolCall(_text(call.get("id")) or "", _text(inner.get("name")) or "", args)


def _result(block: dict[str, Any]) -> Message:
    call_id = _text(block.get("toolUseId", block.get("tool_use_id")))
    failed = block.get("isError", block.get("is_error"))
    return Message("tool", _content(block.get("content")), [], call_id, None if failed is None else bool(failed))
