"""A faster way to the bytes and objects that LangGraph's serializer gives for chat messages.

It skips pydantic for messages of exactly the known classes whose fields need no conversion. Everything
else goes to LangGraph's own code. If the installed releases disagree with it on a probe, it is not used.
"""

import logging
from functools import cache
from typing import Any, NamedTuple

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde import jsonplus

from langgraph_compat.serde import upstream
from langgraph_compat.serde.upstream import DeltaSnapshot, ExtHook
from langgraph_compat.wire.values import Code

logger = logging.getLogger("langgraph_compat")

Fields = dict[str, Any]

_PYDANTIC = int(Code.PYDANTIC_V2)
_SNAPSHOT = int(Code.DELTA_SNAPSHOT)
# What `pack` may be given. The serializer has tags of its own for some other types.
CONTAINERS = (list, dict, DeltaSnapshot)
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


def _has_plain_calls(fields: Fields) -> bool:
    """Pydantic rebuilds these typed dicts, in both directions, unless they have exactly their declared keys."""
    calls, usage = fields["tool_calls"], fields["usage_metadata"]
    return (
        (calls == [] or (type(calls) is list and all(map(_is_tool_call, calls))))
        and fields["invalid_tool_calls"] == []
        and (usage is None or _is_usage(usage))
    )


class _Kind(NamedTuple):
    cls: type[Any]
    module: str
    name: str
    label: str
    fields: tuple[str, ...]
    validators: set[str]


def _kind(cls: type[Any], label: str, own_fields: tuple[str, ...] = (), *validators: str) -> _Kind:
    return _Kind(cls, cls.__module__, cls.__name__, label, _COMMON + own_fields, set(validators))


_KINDS = (
    _kind(HumanMessage, "human"),
    _kind(SystemMessage, "system"),
    _kind(AIMessage, "ai", ("tool_calls", "invalid_tool_calls", "usage_metadata"), "_backwards_compat_tool_calls"),
    _kind(ToolMessage, "tool", ("tool_call_id", "artifact", "status"), "coerce_args"),
)
_BY_CLASS = {kind.cls: kind for kind in _KINDS}
_BY_NAME = {kind.name: kind for kind in _KINDS}
_MESSAGE_MODULES = b"langchain_core.messages."


def pack(value: Any) -> bytes:
    packb, ext, extra_fields = ormsgpack.packb, ormsgpack.Ext, upstream.extra_fields
    fallback, option = upstream.packing()

    def default(obj: Any) -> Any:
        if (kind := _BY_CLASS.get(type(obj))) is not None:
            cls, module, name, _, names, _ = kind
            fields = obj.__dict__
            if tuple(fields) == names and not extra_fields(obj) and (cls is not AIMessage or _has_plain_calls(fields)):
                try:
                    # With no `default`, a nested object raises: pydantic dumps those in a way of its own.
                    return ext(_PYDANTIC, packb((module, name, fields, _METHOD), option=option))
                except ormsgpack.MsgpackEncodeError:
                    pass
        elif type(obj) is DeltaSnapshot:
            return ext(_SNAPSHOT, pack(obj.value))
        return fallback(obj)

    return packb(value, default=default, option=option)


def ext_hook(fallback: ExtHook) -> ExtHook:
    unpack, new = ormsgpack.unpackb, object.__new__
    set_fields, set_given, set_extra, set_private = upstream.slot_setters()

    def hook(code: int, data: bytes) -> Any:
        if code != _PYDANTIC or not data.startswith(_MESSAGE_MODULES, 2):
            if code == _SNAPSHOT and DeltaSnapshot is not None:
                return DeltaSnapshot(unpack(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS))
            return fallback(code, data)
        try:
            module, name, fields, _ = unpack(data)  # raises on a nested object or a key that is not text
            cls, home, _, label, names, _ = _BY_NAME[name]
            content, speaker = fields["content"], fields["name"]
            # The fields are the class's own, with values that its validators would leave as they are.
            plain = (
                module == home
                and tuple(fields) == names
                and fields["type"] == label
                and (type(content) is str or (type(content) is list and all(type(c) in (str, dict) for c in content)))
                and type(fields["id"]) is str
                and (speaker is None or type(speaker) is str)
                and type(fields["additional_kwargs"]) is type(fields["response_metadata"]) is dict
            )
            if cls is AIMessage:
                # With no parsed calls, the class would parse them out of the provider's raw ones.
                parsed = fields["tool_calls"] or "tool_calls" not in fields["additional_kwargs"]
                plain = plain and parsed and _has_plain_calls(fields)
            elif cls is ToolMessage:
                plain = plain and type(fields["tool_call_id"]) is str and fields["status"] in ("success", "error")
        except (ValueError, TypeError, KeyError):
            plain = False
        if not plain:
            return fallback(code, data)
        message = new(cls)
        set_fields(message, fields)
        set_given(message, set(fields))
        set_extra(message, {})
        set_private(message, None)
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
        if tuple(kind.cls.model_fields) != kind.fields or upstream.hook_names(kind.cls) != kind.validators:
            return False
    # The module's own hook is the strictest, so agreeing with it shows that no allowlist blocks these classes.
    reference = upstream.default_ext_hook()
    serde = jsonplus.JsonPlusSerializer()
    if DeltaSnapshot is not None:
        snapshot = DeltaSnapshot(_probes())
        _, packed = serde.dumps_typed(snapshot)
        if packed != pack(snapshot) or repr(ext_hook(reference)(_SNAPSHOT, pack(_probes()))) != repr(
            serde.loads_typed(("msgpack", packed))
        ):
            return False
    data = serde.dumps_typed(_probes())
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
