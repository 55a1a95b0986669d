"""A value that Python stored, as the JSON that LangGraph.js would have stored."""

import ast
import math
import re
import uuid
from contextlib import suppress
from datetime import date
from typing import Any

from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.js.stock.differences import ROUTE, ROUTE_CLASS
from langgraph_compat.wire import codec, json_codec, values
from langgraph_compat.wire.records import ERROR, INTERRUPT, TASKS, Serialized, Value
from langgraph_compat.wire.values import TYPES_MODULE, Code, Ext, OnLoss, Opaque, Pairs, RawExt

_MESSAGE_PACKAGES = ("langchain", "langchain_core")


def revived(value: Any) -> Any:
    """The JSON of old Python releases, with `Ext` in place of each serialized object."""
    if type(value) is list:
        return [revived(item) for item in value]
    if type(value) is not dict:
        return value
    match value:
        case {"lc": 1 | 2, "type": "constructor", "id": [str(), *_, str()] as path}:
            return _object([str(part) for part in path], value)
    return {key: revived(item) for key, item in value.items()}


def _object(path: list[str], envelope: dict[str, Any]) -> Any:
    module, name = ".".join(path[:-1]), path[-1]
    arguments, keywords = revived(envelope.get("args") or []), revived(envelope.get("kwargs") or {})
    if name in values.MESSAGES and path[0] in _MESSAGE_PACKAGES:
        module = values.MESSAGES[name][0]
    match name, arguments, keywords:
        case "Send", _, {"node": node, "arg": argument}:
            return Ext(Code.POSITIONAL, [module, name, [node, argument]])
        case "bytes", [str(digits)], _ if module == "builtins":
            with suppress(ValueError):
                return bytes.fromhex(digits)
        case _, [argument], _:
            return Ext(Code.SINGLE_ARG, [module, name, argument])
    return Ext(Code.POSITIONAL, [module, name, arguments]) if arguments else Ext(Code.KEYWORD, [module, name, keywords])


# LangChain.js refuses to load a message whose fields nest 50 levels deep.
MAX_MESSAGE_DEPTH = 48
_UNCHANGED = frozenset({type(None), bool, str})
_EXCEPTION = re.compile(r"""(\w+)\(('.*'|".*")\)""", re.DOTALL)


def value_to_js(channel: str, value: Value, on_loss: OnLoss) -> Serialized:
    """The value as JSON, even if it is bytes, since the JS SQLite saver reads every pending write as text."""
    loaded = codec.load(value)
    if isinstance(loaded, Opaque):
        assert isinstance(value, Serialized)
        raise RefusedError(
            f"Channel {channel!r} is stored as {value.tag!r}, which is encrypted, pickled or in a custom "
            "format, and LangGraph.js cannot read it. Store the thread with the default serializer."
        )
    if isinstance(value, Serialized) and value.tag == "bytearray":
        on_loss("a Python bytearray")
    if isinstance(value, Serialized) and value.tag == "json":
        loaded = revived(loaded)
    return codec.dump("json", _Translator(on_loss).channel(channel, loaded))


def _js_would_revive(mapping: dict[str, Any]) -> bool:
    kind, level = mapping.get("type"), mapping.get("lc")
    if type(level) not in (int, float) or type(kind) is not str:
        return False
    if level == 1:
        return kind == "constructor" and type(mapping.get("id")) is list
    return level == 2 and kind in ("undefined", "delta_snapshot", "constructor")


def _error(text: str) -> Any:
    """Python stores an exception's repr. It is split into name and message only if that can be undone."""
    if parts := _EXCEPTION.fullmatch(text):
        with suppress(ValueError, SyntaxError):
            message = ast.literal_eval(parts[2])
            if type(message) is str and repr(message) == parts[2]:
                return {"message": message, "name": parts[1]}
    return text


class _Translator:
    """`depth` counts the levels inside a message, where JS keeps plain JSON only. It is 0 outside."""

    def __init__(self, on_loss: OnLoss) -> None:
        self.on_loss = on_loss

    def channel(self, channel: str, value: Any) -> Any:
        """Translate a channel's value. JS tells Sends, interrupts and barriers only by their channel."""
        if channel in (TASKS, INTERRUPT):
            convert = self._send if channel == TASKS else self._interrupt
            return [convert(item) for item in value] if type(value) is list else convert(value)
        if channel in ROUTE and type(value) is Ext and value.class_path == ROUTE_CLASS:
            return self.value(value.payload[2])
        if channel == ERROR and type(value) is str:
            return _error(value)
        if channel.startswith(values.JOIN_PREFIX):
            deferred = values.is_deferred_barrier(value)
            match value[0] if deferred else value:
                case Ext(payload=["builtins", "set", list(names)]):
                    names = sorted(self.value(names), key=str)
                    return [names, value[1]] if deferred else names
        return self.value(value)

    def _send(self, value: Any) -> Any:
        match value:
            case Ext(payload=[str(), "Send", [node, argument, *rest]]):
                send = {"node": node, "args": self.value(argument)}
                match rest:
                    case [Ext(payload=[_, _, dict(policy)])]:
                        limits = {
                            js: self.value(policy[python] * 1000)
                            for python, js in values.TIMEOUT_FIELDS.items()
                            if isinstance(policy.get(python), int | float)
                        }
                        send["timeout"] = {**limits, "refreshOn": policy.get("refresh_on", "auto")}
                return send
        return self.value(value)

    def _interrupt(self, value: Any) -> Any:
        match value:
            case Ext(payload=[str(), "Interrupt", dict(fields)]):
                kept = {key: item for key, item in fields.items() if key == "value" or item is not None}
                return self.value(kept)
        return self.value(value)

    def value(self, value: Any, depth: int = 0, escaped: bool = False) -> Any:
        kind = type(value)
        if kind in _UNCHANGED:
            return value
        if kind is int:
            if abs(value) <= values.MAX_SAFE_INTEGER:
                return value
            self.on_loss("an integer above 2^53, which JS rounds")
            return float(value) if value.bit_length() < 1024 else None
        if kind is float:
            if math.isfinite(value):
                return value
            self.on_loss("NaN or an infinity, which JS stores as null")
            return None
        if depth > MAX_MESSAGE_DEPTH:
            self.on_loss(f"a message nested more than {MAX_MESSAGE_DEPTH} levels deep")
            return json_codec.render(self.value(value)).decode()
        inner = depth and depth + 1
        if kind is list:
            return [self.value(item, inner, escaped) for item in value]
        if kind is dict and all(type(key) is str for key in value):
            return self._object(value, inner, escaped)
        if kind is dict or kind is Pairs:
            return self._map(list(value.items()) if kind is dict else value.items, inner, escaped)
        if kind is bytes:
            return self._collection("Uint8Array", list(value), depth)
        if kind is RawExt:
            self.on_loss(f"a value of the unknown msgpack extension {value.code}")
            return None
        return self._extension(value, depth, escaped)

    def _object(self, mapping: dict[str, Any], depth: int, escaped: bool) -> Any:
        if "lc" in mapping and _js_would_revive(mapping):
            self.on_loss('a dict with "lc" and "type" keys, which JS would take for a serialized object')
            mapping = {**mapping, "lc": str(mapping["lc"])}
        if "__proto__" in mapping:
            self.on_loss('a dict with the key "__proto__", which JS drops')
            mapping = {key: item for key, item in mapping.items() if key != "__proto__"}
        escape = bool(depth) and not escaped and ("lc" in mapping or mapping.keys() == {values.ESCAPED})
        fields = {key: self.value(item, depth, escaped or escape) for key, item in mapping.items()}
        return {values.ESCAPED: fields} if escape else fields

    def _map(self, items: list[tuple[Any, Any]], depth: int, escaped: bool) -> Any:
        if any(type(key) not in (*_UNCHANGED, int, float) for key, _ in items):
            self.on_loss("a dict whose keys are not text or numbers")
        if depth:
            self.on_loss("a dict with keys that are not text, inside a message")
            return self._object({str(self.value(key)): item for key, item in items}, depth, escaped)
        return values.constructor("Map", [[self.value(key), self.value(item)] for key, item in items])

    def _collection(self, name: str, items: list[Any], depth: int) -> Any:
        if depth:
            self.on_loss("bytes or a set inside a message")
            return items
        return values.constructor(name, items, "from" if name == "Uint8Array" else None)

    def _extension(self, value: Ext, depth: int, escaped: bool) -> Any:
        if value.code == Code.DELTA_SNAPSHOT:
            return {"lc": 2, "type": "delta_snapshot", "value": self.value(value.payload)}
        if (path := value.class_path) is None:
            self.on_loss("a numpy array" if value.code == Code.NUMPY else "a transcript pointer")
            return None
        (module, name), content = path, value.payload[2]
        if type(content) is dict:
            if not depth and name in values.MESSAGES and module == values.MESSAGES[name][0]:
                return self._message(name, content)
            if path == (TYPES_MODULE, "Overwrite"):
                return {values.OVERWRITE: self.value(content.get("value"), depth, escaped)}
        is_set = module == "builtins" and name in ("set", "frozenset") and type(content) is list
        if not (is_set and name == "set" and all(type(item) in (*_UNCHANGED, int, float) for item in content)):
            self.on_loss(f"a Python {module}.{name}" + (" of tuples or objects" if name == "set" else ""))
        if is_set:
            return self._collection("Set", self.value(content, depth, escaped), depth)
        with suppress(ValueError, TypeError, AttributeError):
            if path == ("uuid", "UUID"):
                return str(uuid.UUID(content))
            if path == ("datetime", "date"):
                return date(*content).isoformat()
        return self.value(content, depth, escaped)

    def _message(self, name: str, fields: dict[str, Any]) -> Any:
        # JS leaves out what is unset, and would keep a null where its own code expects undefined.
        kwargs = {key: self.value(item, 2) for key, item in fields.items() if item is not None and key != "type"}
        return {"lc": 1, "type": "constructor", "id": [*values.MESSAGES_PATH, name], "kwargs": kwargs}
