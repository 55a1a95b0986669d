"""The objects in JSON that old Python releases wrote, as the extensions that later ones write."""

from contextlib import suppress
from typing import Any

from langgraph_compat.wire.js import shapes
from langgraph_compat.wire.values import Code, Ext

_MESSAGE_PACKAGES = ("langchain", "langchain_core")


def revived(value: Any) -> Any:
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
    if name in shapes.MESSAGES and path[0] in _MESSAGE_PACKAGES:
        module = shapes.MESSAGES[name][0]
    match name, arguments, keywords:
        case "Send", _, {"node": node, "arg": argument}:
            return Ext(Code.POSITIONAL, [module, name, [node, argument]])
        case "bytes", [str(digits)], _ if module == "builtins":
            with suppress(ValueError):
                return bytes.fromhex(digits)
        case _, [argument], _:
            return Ext(Code.SINGLE_ARG, [module, name, argument])
    return Ext(Code.POSITIONAL, [module, name, arguments]) if arguments else Ext(Code.KEYWORD, [module, name, keywords])
