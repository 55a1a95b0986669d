"""A value that LangGraph.js stored, as the msgpack that Python would have stored."""

from typing import Any

from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.js.stock.differences import ROUTE, ROUTE_CLASS
from langgraph_compat.wire import codec, values
from langgraph_compat.wire.records import ERROR, INTERRUPT, TASKS, Serialized, Value
from langgraph_compat.wire.values import TYPES_MODULE, Code, Ext, OnLoss, is_undefined

_SCALARS = (type(None), bool, int, float, str)


def value_to_python(channel: str, value: Value, on_loss: OnLoss) -> Serialized | None:
    """The value in Python's form, or None for `undefined`, which JS stores for some empty channels."""
    value = codec.as_serialized(value)
    if not codec.is_readable(value.tag):
        raise RefusedError(
            f"Channel {channel!r} is stored as {value.tag!r}, which is encrypted or in a custom format, "
            "and cannot be translated. Store the thread with the default serializer."
        )
    if value.tag != "json":
        return value
    loaded = codec.load(value)
    if is_undefined(loaded):
        return None
    result = _Translator(on_loss).channel(channel, loaded)
    if result is None:
        return codec.NULL
    return codec.dump("bytes" if type(result) is bytes else "msgpack", result)


def _set(items: list[Any]) -> Ext:
    return Ext(Code.SINGLE_ARG, ["builtins", "set", items])


def _distinct_scalars(items: list[Any]) -> bool:
    """Whether Python can hash these and, unlike 1 and true, tell them apart."""
    return all(type(item) in _SCALARS for item in items) and len(set(items)) == len(items)


class _Translator:
    """`unescape` is set inside a message, where LangChain.js wraps the dicts that look like its own."""

    def __init__(self, on_loss: OnLoss) -> None:
        self.on_loss = on_loss

    def channel(self, channel: str, value: Any) -> Any:
        """Translate a channel's value. JS tells Sends, interrupts and barriers only by their channel."""
        match value:
            case [[], list(sends)] if channel == TASKS:  # Older releases stored `[seen, values]`.
                value = sends
            case {"name": str(name), "message": str(message)} if channel == ERROR:
                return self.value(f"{name}({message!r})")
            case {"type": "choice", "choice": str(), "probabilities": dict()} if channel == ROUTE.python:
                return Ext(Code.PYDANTIC_V2, [*ROUTE_CLASS, self.value(value), "model_validate_json"])
            case list() if channel.startswith(values.JOIN_PREFIX):
                deferred = values.is_deferred_barrier(value)
                return [_set(self.value(value[0])), value[1]] if deferred else _set(self.value(value))
        if channel in (TASKS, INTERRUPT):
            convert = self._send if channel == TASKS else self._interrupt
            return [convert(item) for item in value] if type(value) is list else convert(value)
        return self.value(value)

    def _send(self, value: Any) -> Any:
        if type(value) is not dict or type(value.get("node")) is not str:
            return self.value(value)
        arguments = [self.value(value["node"]), self.value(value.get("args"))]
        if type(timeout := self.value(value.get("timeout"))) is dict:
            policy = {
                python: timeout[js] / 1000 if isinstance(timeout.get(js), int | float) else None
                for python, js in values.TIMEOUT_FIELDS.items()
            } | {"refresh_on": timeout.get("refreshOn", "auto")}
            arguments.append(Ext(Code.KEYWORD, [TYPES_MODULE, "TimeoutPolicy", policy]))
        return Ext(Code.POSITIONAL, [TYPES_MODULE, "Send", arguments])

    def _interrupt(self, value: Any) -> Any:
        if type(value) is not dict or not ("value" in value and ("id" in value or "ns" in value)):
            return self.value(value)
        return Ext(Code.KEYWORD, [TYPES_MODULE, "Interrupt", {"value": None, **self.value(value)}])

    def value(self, value: Any, unescape: bool = False) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() else self._text(value)
        if kind is int and abs(value) > values.MAX_SAFE_INTEGER:
            return float(str(value))  # JS spells a large float without a point.
        if kind is list:
            return [self.value(item, unescape) for item in value]
        if kind is not dict:
            return value
        if unescape and len(value) == 1 and values.ESCAPED in value:
            return self.value(value[values.ESCAPED])
        if "lc" in value:
            return self._record(value, unescape)
        return self._object(value, unescape)

    def _text(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            self.on_loss("text with half of a surrogate pair")
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text

    def _object(self, mapping: dict[str, Any], unescape: bool) -> dict[str, Any]:
        return {self.value(key): self.value(item, unescape) for key, item in mapping.items() if not is_undefined(item)}

    def _record(self, record: dict[str, Any], unescape: bool) -> Any:
        match record:
            case {"lc": 2, "type": "undefined"}:
                return None
            case {"lc": 2, "type": "delta_snapshot", "value": value}:
                return Ext(Code.DELTA_SNAPSHOT, self.value(value))
            case {"lc": 2, "type": "constructor", "id": [str(name)], "args": [argument, *_]}:
                return self._builtin(name, self.value(argument))
            case {"lc": 1, "type": "constructor", "id": [*path, str(name)], "kwargs": dict(kwargs)}:
                if path == values.MESSAGES_PATH and name in values.MESSAGES:
                    return self._message(name, self._object(kwargs, True))
                self.on_loss(f"a LangChain.js {name}")
        return self._object(record, unescape)

    def _builtin(self, name: str, content: Any) -> Any:
        if type(content) is list:
            if name == "Uint8Array" and all(type(item) is int and 0 <= item < 256 for item in content):
                return bytes(content)
            if name == "Set" and _distinct_scalars(content):
                return _set(content)
            pairs = all(type(item) is list and len(item) == 2 for item in content)
            if name == "Map" and pairs and _distinct_scalars([key for key, _ in content]):
                if all(type(key) is str for key, _ in content):
                    self.on_loss("a JS Map with no keys but text, which would return to JS as an object")
                return dict(content)
        self.on_loss(f"a JS {name}" + (" of objects" if name in ("Set", "Map") else ""))
        return content

    def _message(self, name: str, fields: dict[str, Any]) -> Ext:
        module, kind = values.MESSAGES[name]
        if kind == "remove":
            fields["content"] = ""
        for key in ("tool_calls", "invalid_tool_calls", "tool_call_chunks"):
            for call in fields[key] if type(fields.get(key)) is list else ():
                if type(call) is dict:
                    call.setdefault("id", None)  # Optional in JS; Python requires the key.
        return Ext(Code.PYDANTIC_V2, [module, name, {"content": "", **fields, "type": kind}, "model_validate_json"])
