"""A faster way to the bytes and objects that LangGraph's serializer gives for chat messages.

It skips pydantic for messages of exactly the known classes whose fields need no conversion. Everything
else goes to LangGraph's own code. If the installed releases disagree with it on a probe, it is not used.
"""

import logging
from functools import cache, lru_cache
from itertools import combinations, repeat
from operator import attrgetter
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


@lru_cache(maxsize=256)
def _validated_order(keys: tuple[str, ...], part: str) -> tuple[str, ...] | None:
    """Pydantic puts a typed dict's declared keys first, and keeps the others. None if it would move no key."""
    declared = _TOKEN_DETAILS[part]
    order = (*(key for key in declared if key in keys), *(key for key in keys if key not in declared))
    return None if order == keys else order


def _settle_usage(usage: Any) -> bool:
    """Make it what validation would. False if that takes more than putting keys in order."""
    if type(usage) is not dict or (parts := _USAGE_SHAPES.get(tuple(usage))) is None:
        return False
    for part in parts:
        details = usage[part]
        if type(details) is not dict or not _WHOLE_NUMBER.issuperset(map(type, details.values())):
            return False
        if order := _validated_order(tuple(details), part):
            usage[part] = {key: details[key] for key in order}
    return type(usage["input_tokens"]) is type(usage["output_tokens"]) is type(usage["total_tokens"]) is int


def _settle_reply(fields: Fields) -> bool:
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
    return usage is None or _settle_usage(usage)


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
_BY_NAME = {kind.name: (*kind, set(kind.fields).copy) for kind in _KINDS}
_MESSAGE_MODULES = b"langchain_core.messages."
# What `pack` may be given. The serializer has tags of its own for some other types.
PACKED_TYPES = frozenset([list, dict, DeltaSnapshot, *_BY_CLASS]) - {None}
_fields_of = attrgetter("__dict__")


class _Packer:
    """Pydantic dumps plain data as it is, whatever the field's type, so a message needs no look at its values."""

    def __init__(self) -> None:
        self._fallback, self._option = upstream.packing()
        # With no `default`, a nested object, a subclass or a key that is not text raises: pydantic has its own ways.
        self._strict = self._option & ~ormsgpack.OPT_NON_STR_KEYS | ormsgpack.OPT_PASSTHROUGH_SUBCLASS

    def pack(self, value: Any) -> bytes:
        return ormsgpack.packb(self.prepared(value), default=self._default, option=self._option)

    def prepared(self, value: Any) -> Any:
        """A list of plain messages as extensions, with no step in Python for each. Any other value as it is."""
        if type(value) is not list or len(value) < 4 or type(value[0]) not in _BY_CLASS:
            return value
        try:
            _, modules, names, _, declared, _ = zip(*map(_BY_CLASS.__getitem__, map(type, value)), strict=True)
            fields = list(map(_fields_of, value))
            if tuple(map(tuple, fields)) != declared or any(map(upstream.extra_fields, value)):
                return value
            calls = zip(modules, names, fields, repeat(_METHOD))
            payloads = map(ormsgpack.packb, calls, repeat(None), repeat(self._strict))
            return list(map(ormsgpack.Ext, repeat(_PYDANTIC), payloads))
        except (KeyError, ormsgpack.MsgpackEncodeError):
            return value

    def _default(self, obj: Any) -> Any:
        if (kind := _BY_CLASS.get(type(obj))) is not None:
            if tuple(fields := obj.__dict__) == kind.fields and not upstream.extra_fields(obj):
                try:
                    call = kind.module, kind.name, fields, _METHOD
                    return ormsgpack.Ext(_PYDANTIC, ormsgpack.packb(call, None, self._strict))
                except ormsgpack.MsgpackEncodeError:
                    pass
        elif type(obj) is DeltaSnapshot:
            return ormsgpack.Ext(_SNAPSHOT, self.pack(obj.value))
        return self._fallback(obj)


def pack(value: Any) -> bytes:
    return _Packer().pack(value)


def pack_checkpoint(checkpoint: Fields) -> bytes:
    packer = _Packer()
    values = {channel: packer.prepared(value) for channel, value in checkpoint["channel_values"].items()}
    return packer.pack({**checkpoint, "channel_values": values})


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
            cls, home, _, label, names, _, given = _BY_NAME[name]
            content, speaker = fields["content"], fields["name"]
            # The fields are the class's own, with values that its validators would leave as they are.
            plain = (
                module == home
                and tuple(fields) == names
                and fields["type"] == label
                and (type(content) is str or (type(content) is list and _BLOCKS.issuperset(map(type, content))))
                and type(fields["id"]) is str
                and (speaker is None or type(speaker) is str)
                and type(fields["additional_kwargs"]) is type(fields["response_metadata"]) is dict
            )
            if cls is AIMessage:
                plain = plain and _settle_reply(fields)
            elif cls is ToolMessage:
                plain = plain and type(fields["tool_call_id"]) is str and fields["status"] in ("success", "error")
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
    edited.usage_metadata = usage | {"input_token_details": {"other": 1, "cache_read": 2, "cache_creation": 3}}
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
