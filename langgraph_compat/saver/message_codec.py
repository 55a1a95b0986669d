"""A faster way to the bytes and objects that LangGraph's serializer gives for chat messages.

It skips pydantic for messages of exactly the known classes whose fields need no conversion. Everything
else goes to LangGraph's own code. If the installed releases disagree with it on a probe, it is not used.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde import jsonplus

from langgraph_compat.wire.values import Code

logger = logging.getLogger("langgraph_compat")

Fields = dict[str, Any]
ExtHook = Callable[[int, bytes], Any]

_PYDANTIC = int(Code.PYDANTIC_V2)
_METHOD = "model_validate_json"
_COMMON = ("content", "additional_kwargs", "response_metadata", "type", "name", "id")
_TOOL_CALL = ("name", "args", "id", "type")
_TOKENS = ("input_tokens", "output_tokens", "total_tokens")
_TOKEN_DETAILS = {
    "input_token_details": ("audio", "cache_creation", "cache_read"),
    "output_token_details": ("audio", "reasoning"),
}


def _is_tool_call(call: Any) -> bool:
    return (
        type(call) is dict
        and tuple(call) == _TOOL_CALL
        and call["type"] == "tool_call"
        and type(call["name"]) is str
        and type(call["id"]) is str
        and type(call["args"]) is dict
        and all(type(key) is str for key in call["args"])
    )


def _is_usage(usage: Any) -> bool:
    if type(usage) is not dict or tuple(usage) != (
        *_TOKENS,
        *(key for key in _TOKEN_DETAILS if key in usage),
    ):
        return False
    for key, known in _TOKEN_DETAILS.items():
        details = usage.get(key, {})
        if type(details) is not dict or list(details) != [name for name in known if type(details.get(name)) is int]:
            return False
    return all(type(usage[key]) is int for key in _TOKENS)


def _is_plain_ai(fields: Fields) -> bool:
    calls, usage = fields["tool_calls"], fields["usage_metadata"]
    # With no parsed calls, the class would parse them out of the provider's raw ones.
    return (
        type(calls) is list
        and (all(map(_is_tool_call, calls)) if calls else "tool_calls" not in fields["additional_kwargs"])
        and fields["invalid_tool_calls"] == []
        and (usage is None or _is_usage(usage))
    )


def _is_plain_tool(fields: Fields) -> bool:
    return type(fields["tool_call_id"]) is str and fields["status"] in ("success", "error")


class _Kind(NamedTuple):
    cls: type[Any]
    label: str
    names: tuple[str, ...]
    validators: set[str]
    is_plain: Callable[[Fields], bool] | None = None


_KINDS = (
    _Kind(HumanMessage, "human", _COMMON, set()),
    _Kind(SystemMessage, "system", _COMMON, set()),
    _Kind(
        AIMessage,
        "ai",
        (*_COMMON, "tool_calls", "invalid_tool_calls", "usage_metadata"),
        {"_backwards_compat_tool_calls"},
        _is_plain_ai,
    ),
    _Kind(ToolMessage, "tool", (*_COMMON, "tool_call_id", "artifact", "status"), {"coerce_args"}, _is_plain_tool),
)
_BY_CLASS = {kind.cls: kind for kind in _KINDS}
_BY_PATH = {(kind.cls.__module__, kind.cls.__name__): kind for kind in _KINDS}
_MESSAGE_MODULES = b"langchain_core.messages."


def _needs_no_validation(kind: _Kind, fields: Fields) -> bool:
    _, label, names, _, is_plain = kind
    if tuple(fields) != names:
        return False
    content, name = fields["content"], fields["name"]
    return (
        (type(content) is str or (type(content) is list and all(type(part) in (str, dict) for part in content)))
        and type(fields["id"]) is str
        and fields["type"] == label
        and (name is None or type(name) is str)
        and type(fields["additional_kwargs"]) is dict
        and type(fields["response_metadata"]) is dict
        and (is_plain is None or is_plain(fields))
    )


def _default(obj: Any) -> Any:
    cls = type(obj)
    kind = _BY_CLASS.get(cls)
    if kind is not None and not obj.__pydantic_extra__ and _needs_no_validation(kind, obj.__dict__):
        try:
            # With no `default`, a nested object raises: pydantic dumps those in a way of its own.
            payload = ormsgpack.packb((cls.__module__, cls.__name__, obj.__dict__, _METHOD), option=jsonplus._option)
            return ormsgpack.Ext(_PYDANTIC, payload)
        except ormsgpack.MsgpackEncodeError:
            pass
    return jsonplus._msgpack_default(obj)


def pack(value: Any) -> bytes:
    return ormsgpack.packb(value, default=_default, option=jsonplus._option)


def ext_hook(fallback: ExtHook) -> ExtHook:
    unpack, new, assign = ormsgpack.unpackb, object.__new__, object.__setattr__

    def hook(code: int, data: bytes) -> Any:
        if code != _PYDANTIC or not data.startswith(_MESSAGE_MODULES, 2):
            return fallback(code, data)
        try:
            module, name, fields, _ = unpack(data)  # raises on a nested object or a key that is not text
            kind = _BY_PATH[module, name]
            plain = type(fields) is dict and _needs_no_validation(kind, fields)
        except (ValueError, TypeError, KeyError):
            plain = False
        if not plain:
            return fallback(code, data)
        message = new(kind.cls)
        assign(message, "__dict__", fields)
        assign(message, "__pydantic_fields_set__", set(fields))
        assign(message, "__pydantic_extra__", {})
        assign(message, "__pydantic_private__", None)
        return message

    return hook


def _probes() -> list[Any]:
    usage: Any = {
        **dict.fromkeys(_TOKENS, 1),
        **{key: dict.fromkeys(k, 2) for key, k in _TOKEN_DETAILS.items()},
    }
    blocks: list[Any] = ["a", {"type": "text", "text": "é"}]
    call = {"name": "tool", "args": {"n": [1, 2.5, None]}, "id": "call"}
    return [
        HumanMessage(" a ", id="1", name="name", additional_kwargs={"raw": b"\0"}),
        SystemMessage(blocks, id="2", response_metadata={"nested": {"flag": True}}),
        AIMessage("", id="3"),
        AIMessage(blocks, id="4", tool_calls=[call], usage_metadata=usage),
        ToolMessage(blocks, id="5", tool_call_id="call", artifact={"rows": [1]}, status="error"),
    ]


def _agrees() -> bool:
    for kind in _KINDS:
        hooks = kind.cls.__pydantic_decorators__
        declared = {
            *hooks.model_validators,
            *hooks.field_validators,
            *hooks.field_serializers,
            *hooks.model_serializers,
        }
        if tuple(kind.cls.model_fields) != kind.names or declared != kind.validators:
            return False
    # The module's own hook is the strictest, so agreeing with it shows that no allowlist blocks these classes.
    reference = jsonplus._msgpack_ext_hook
    data = jsonplus.JsonPlusSerializer().dumps_typed(_probes())
    ours, theirs = (ormsgpack.unpackb(data[1], ext_hook=hook) for hook in (ext_hook(reference), reference))
    return data == ("msgpack", pack(_probes())) and all(
        type(a) is type(b) and repr(a) == repr(b) and a.__getstate__() == b.__getstate__()
        for a, b in zip(ours, theirs, strict=True)
    )


@cache
def is_usable() -> bool:
    try:
        agrees = _agrees()
    except Exception:  # whatever a later release renames or removes
        agrees = False
    if not agrees:
        logger.info("The installed LangChain and LangGraph differ from the fast message codec; it is off")
    return agrees
