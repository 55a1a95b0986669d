"""A faster way to the bytes and objects that LangGraph's serializer gives for chat messages.

It skips pydantic for messages of exactly the known classes whose fields need no conversion. Everything
else goes to LangGraph's own code. If the installed releases disagree with it on a probe, it is not used.
"""

import logging
from functools import cache
from itertools import combinations, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde import jsonplus

from langgraph_compat.serde import surrogates, upstream
from langgraph_compat.serde.upstream import DeltaSnapshot, ExtHook
from langgraph_compat.wire.values import Code

logger = logging.getLogger("langgraph_compat")

Fields = dict[str, Any]

_PYDANTIC = int(Code.PYDANTIC_V2)
_SNAPSHOT = int(Code.DELTA_SNAPSHOT)
_METHOD = "model_validate_json"
_COMMON = ("content", "additional_kwargs", "response_metadata", "type", "name", "id")
_TOOL_CALL = ("name", "args", "id", "type")
_TOKENS = ("input_tokens", "output_tokens", "total_tokens")
_TOKEN_DETAILS = {
    "input_token_details": ("audio", "cache_creation", "cache_read"),
    "output_token_details": ("audio", "reasoning"),
}
_USAGE_SHAPES = {(*_TOKENS, *parts): parts for count in range(3) for parts in combinations(_TOKEN_DETAILS, count)}

_WHOLE_NUMBER, _BLOCKS = frozenset([int]), frozenset([str, dict])


def _is_plain_usage(usage: Any) -> bool:
    """Validation would at most put the details' keys in another order. They keep the one that they were stored in."""
    if type(usage) is not dict or (parts := _USAGE_SHAPES.get(tuple(usage))) is None:
        return False
    for part in parts:
        details = usage[part]
        if type(details) is not dict or not _WHOLE_NUMBER.issuperset(map(type, details.values())):
            return False
    return type(usage["input_tokens"]) is type(usage["output_tokens"]) is type(usage["total_tokens"]) is int


def _is_plain_reply(fields: Fields) -> bool:
    calls, usage = fields["tool_calls"], fields["usage_metadata"]
    if type(calls) is not list or fields["invalid_tool_calls"] != []:
        return False
    for call in calls:
        if not (
            type(call) is dict
            and tuple(call) == _TOOL_CALL
            and call["type"] == "tool_call"
            and type(call["name"]) is type(call["id"]) is str
            and type(call["args"]) is dict
        ):
            return False
    # With no parsed calls, the class would parse them out of the provider's raw ones.
    if not calls and "tool_calls" in fields["additional_kwargs"]:
        return False
    return usage is None or _is_plain_usage(usage)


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
KINDS = {kind.cls: kind for kind in _KINDS}
_BY_NAME = {kind.name: (kind.cls, kind.module, kind.fields, set(kind.fields).copy) for kind in _KINDS}
_MESSAGE_MODULES = b"langchain_core.messages."
# What `pack` may be given. The serializer has tags of its own for some other types.
PACKED_TYPES = frozenset([list, dict, str, int, float, bool, DeltaSnapshot, *KINDS]) - {None}
FIELDS_IN_PAYLOAD = {
    kind.cls: slice(len(ormsgpack.packb((kind.module, kind.name))), -len(ormsgpack.packb(_METHOD))) for kind in _KINDS
}
fields_of = attrgetter("__dict__")


def strict_option() -> int:
    """With no `default`, a nested object, a subclass or a key that is not text raises: pydantic has its own ways."""
    return upstream.packing_option() & ~ormsgpack.OPT_NON_STR_KEYS | ormsgpack.OPT_PASSTHROUGH_SUBCLASS


def payloads(messages: list[Any], option: int) -> list[bytes] | None:
    """Each message's extension data, with no step in Python for each. None if one needs LangGraph's own code.

    Pydantic dumps plain data as it is, whatever the field's type, so a message needs no look at its values.
    """
    try:
        _, modules, names, _, declared, _ = zip(*map(KINDS.__getitem__, map(type, messages)), strict=True)
        fields = list(map(fields_of, messages))
        if tuple(map(tuple, fields)) != declared or any(map(upstream.extra_fields, messages)):
            return None
        return list(map(ormsgpack.packb, zip(modules, names, fields, repeat(_METHOD)), repeat(None), repeat(option)))
    except (KeyError, ormsgpack.MsgpackEncodeError):
        return None


def extensions(payloads: list[bytes]) -> list[ormsgpack.Ext]:
    return list(map(ormsgpack.Ext, repeat(_PYDANTIC), payloads))


def prepared(value: Any) -> Any:
    """A list of plain messages as extensions. Any other value as it is."""
    if type(value) is not list or len(value) < 4 or type(value[0]) not in KINDS:
        return value
    return value if (found := payloads(value, strict_option())) is None else extensions(found)


def _default(obj: Any) -> Any:
    if (kind := KINDS.get(type(obj))) is not None:
        if tuple(fields := obj.__dict__) == kind.fields and not upstream.extra_fields(obj):
            try:
                call = kind.module, kind.name, fields, _METHOD
                return ormsgpack.Ext(_PYDANTIC, ormsgpack.packb(call, None, strict_option()))
            except ormsgpack.MsgpackEncodeError:
                pass
    elif type(obj) is DeltaSnapshot:
        return ormsgpack.Ext(_SNAPSHOT, pack(obj.value))
    if surrogates.are_in(obj):
        raise TypeError("a lone surrogate")  # LangGraph's own code would replace it
    return upstream.packed_object(obj)


def pack(value: Any) -> bytes:
    return ormsgpack.packb(prepared(value), _default, upstream.packing_option())


def is_plain(cls: type, fields: Fields) -> bool:
    """For all the fields of a known class: whether its validators would leave their values as they are."""
    content, speaker = fields["content"], fields["name"]
    if not (
        fields["type"] == KINDS[cls].label
        and (type(content) is str or (type(content) is list and _BLOCKS.issuperset(map(type, content))))
        and type(fields["id"]) is str
        and (speaker is None or type(speaker) is str)
        and type(fields["additional_kwargs"]) is type(fields["response_metadata"]) is dict
    ):
        return False
    if cls is ToolMessage:
        return type(fields["tool_call_id"]) is str and fields["status"] in ("success", "error")
    return cls is not AIMessage or _is_plain_reply(fields)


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
            cls, home, names, given = _BY_NAME[name]
            plain = module == home and tuple(fields) == names and is_plain(cls, fields)
        except (ValueError, TypeError, KeyError):
            plain = False
        if not plain:
            return fallback(code, data)
        message = new(cls)
        set_fields(message, fields)
        set_given(message, given())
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
    edited = AIMessage("", id="6")
    edited.usage_metadata = usage | {"input_token_details": {"cache_creation": 3, "cache_read": 2, "other": 1}}
    return [
        edited,
        HumanMessage(" a ", id="1", name="name", additional_kwargs={"raw": b"\0"}),
        SystemMessage(blocks, id="2", response_metadata={"nested": {"flag": True}}),
        AIMessage("", id="3"),
        AIMessage(blocks, id="4", tool_calls=[call], usage_metadata=usage),
        ToolMessage(blocks, id="5", tool_call_id="call", artifact={"rows": [1]}, status="error"),
    ]


def _unvalidated() -> Any:
    """Typed dicts with keys that are missing, added or out of order, as an edit in place leaves them."""
    message: Any = AIMessage("", id="7")
    message.tool_calls = message.invalid_tool_calls = [{"added": 1, "id": None, "name": "tool"}]
    message.usage_metadata = {"added": 0.5, "total_tokens": 2, "input_tokens": 1}
    return message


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
    if serde.dumps_typed(_unvalidated()) != ("msgpack", pack(_unvalidated())):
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
