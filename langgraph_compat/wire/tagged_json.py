"""Raw values as plain JSON and back.

What JSON lacks is an object whose one key starts with "$". A user's object of that shape is written as
`$map`, so it is never taken for one.
"""

import binascii
import math
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any

from langgraph_compat.errors import DamagedDataError, InvalidInputError
from langgraph_compat.wire import codec
from langgraph_compat.wire.records import (
    Value,
)
from langgraph_compat.wire.values import MAX_DEPTH, MESSAGES, Code, Ext, Pairs, RawExt, too_deep

_SAFE_INTEGER = 2**53 - 1
_INTEGER = re.compile(r"-?[0-9]{1,4300}")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_DATE = re.compile(r"([0-9]{4})-([0-9]{2})-([0-9]{2})")
_FLOATS = {"NaN": math.nan, "-NaN": -math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_MESSAGE_CLASSES = {kind: [module, name] for name, (module, kind) in MESSAGES.items()}
_VALIDATE = "model_validate_json"
# Each tag's extension code, and the payload before and after its argument.
_SHORT: dict[str, tuple[Code, list[str], list[str]]] = {
    "$set": (Code.SINGLE_ARG, ["builtins", "set"], []),
    "$decimal": (Code.SINGLE_ARG, ["decimal", "Decimal"], []),
    "$uuid": (Code.SINGLE_ARG, ["uuid", "UUID"], []),
    "$datetime": (Code.METHOD, ["datetime", "datetime"], ["fromisoformat"]),
}
_TAGS = {*_SHORT, "$bytes", "$date", "$ext", "$float", "$int", "$map", "$message", "$object", "$transcript"}
_SHORT_TAGS = {(code, *path): tag for tag, (code, path, _) in _SHORT.items()}
_KINDS = {
    Code.SINGLE_ARG: "arg",
    Code.POSITIONAL: "args",
    Code.KEYWORD: "kwargs",
    Code.METHOD: "method",
    Code.PYDANTIC_V1: "pydantic-v1",
    Code.PYDANTIC_V2: "pydantic",
}
_CODES = {kind: code for code, kind in _KINDS.items()}


def base64_of(data: bytes) -> str:
    return b64encode(data).decode()


def bytes_of(text: Any) -> bytes:
    try:
        if type(text) is str:
            return b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        pass
    raise InvalidInputError("bytes are not valid base64. Use the standard alphabet, with padding")


def _looks_tagged(mapping: dict[Any, Any]) -> bool:
    return len(mapping) == 1 and next(iter(mapping))[:1] == "$"


def to_json(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if kind is str or value is None or kind is bool:
        return value
    if kind is int:
        return value if abs(value) <= _SAFE_INTEGER else {"$int": str(value)}
    if kind is float:
        if math.isfinite(value):
            # Most JSON parsers cannot tell 1.0 from 1.
            return {"$float": repr(value)} if value.is_integer() else value
        return {"$float": ("-" if math.copysign(1, value) < 0 else "") + ("NaN" if math.isnan(value) else "Infinity")}
    if kind is bytes:
        return {"$bytes": base64_of(value)}
    if depth > MAX_DEPTH:
        raise too_deep()
    depth += 1
    if kind is list or kind is tuple:
        return [item if type(item) is str else to_json(item, depth) for item in value]
    if kind is dict and all(type(key) is str for key in value) and not _looks_tagged(value):
        return {key: item if type(item) is str else to_json(item, depth) for key, item in value.items()}
    if kind is dict or kind is Pairs:
        items = value.items() if kind is dict else value.items
        return {"$map": [[to_json(key, depth), to_json(item, depth)] for key, item in items]}
    if kind is RawExt:
        return {"$ext": {"code": value.code, "base64": base64_of(value.data)}}
    return _extension(value, to_json(value.payload, depth))


def _extension(ext: Ext, payload: Any) -> dict[str, Any]:
    if ext.code == Code.DELTA_SNAPSHOT:
        return {"$snapshot": payload}
    match ext.code, payload:
        case Code.TRANSCRIPT_REF, [str(transcript_id), int(head)] if type(head) is int:
            return {"$transcript": {"id": transcript_id, "head": head}}
        case Code.POSITIONAL, ["datetime", "date", [int(), int(), int()] as parts]:
            text = "{:04}-{:02}-{:02}".format(*parts)
            if _DATE.fullmatch(text) and not any(type(part) is bool for part in parts):
                return {"$date": text}
        case Code.PYDANTIC_V2, [module, name, {"type": str(kind)} as fields, method] if method == _VALIDATE:
            if _MESSAGE_CLASSES.get(kind) == [module, name]:
                return {"$message": fields}
    match payload:
        case [str(module), str(name), data, *rest] if ext.code in _KINDS and list(map(type, rest)) in ([], [str]):
            tag = _SHORT_TAGS.get((ext.code, module, name))
            if tag and rest == _SHORT[tag][2] and type(data) is (list if tag == "$set" else str):
                return {tag: data}
            described = {"module": module, "name": name, "kind": _KINDS[ext.code], "data": data}
            return {"$object": described | ({"method": rest[0]} if rest else {})}
    return {"$ext": {"code": int(ext.code), "value": payload}}


def from_json(value: Any, depth: int = 0) -> Any:
    """Raises `InvalidInputError` with a phrase that the caller completes with the place."""
    kind = type(value)
    if kind is not list and kind is not dict:
        return value
    if depth > MAX_DEPTH + 1:
        raise InvalidInputError(f"a value is nested more than {MAX_DEPTH} levels deep. Flatten it")
    depth += 1
    if kind is list:
        return [item if type(item) is str else from_json(item, depth) for item in value]
    if not _looks_tagged(value):
        return {key: item if type(item) is str else from_json(item, depth) for key, item in value.items()}
    [(tag, body)] = value.items()
    if tag == "$map" and type(body) is list and all(type(pair) is list and len(pair) == 2 for pair in body):
        return _mapping([(from_json(key, depth), from_json(item, depth)) for key, item in body])
    return _untagged(tag, body, lambda inner: from_json(inner, depth))


def _mapping(items: list[tuple[Any, Any]]) -> dict[Any, Any] | Pairs:
    is_simple = all(type(key) in (str, int, float, bool, bytes, type(None)) for key, _ in items)
    return mapping if is_simple and len(mapping := dict(items)) == len(items) else Pairs(items)


def _untagged(tag: str, body: Any, inner: Callable[[Any], Any]) -> Any:
    match tag, body:
        case "$message", {"type": str(kind)} if kind in _MESSAGE_CLASSES:
            return Ext(Code.PYDANTIC_V2, [*_MESSAGE_CLASSES[kind], inner(body), _VALIDATE])
        case "$bytes", _:
            return bytes_of(body)
        case "$int", str() if _INTEGER.fullmatch(body):
            return int(body)
        case "$float", str() if body in _FLOATS:
            return _FLOATS[body]
        case "$float", str() if _NUMBER.fullmatch(body):
            return float(body)
        case "$date", str() if found := _DATE.fullmatch(body):
            return Ext(Code.POSITIONAL, ["datetime", "date", list(map(int, found.groups()))])
        case ("$set", list()) | ("$decimal" | "$uuid" | "$datetime", str()):
            code, path, rest = _SHORT[tag]
            return Ext(code, [*path, inner(body), *rest])
        case "$snapshot", _:
            return Ext(Code.DELTA_SNAPSHOT, inner(body))
        case "$transcript", {"id": str(transcript_id), "head": int(head)}:
            return Ext(Code.TRANSCRIPT_REF, [transcript_id, head])
        case "$object", {"module": str(module), "name": str(name), "kind": str(kind), "data": data} if (
            kind in _CODES and type(body.get("method", "")) is str
        ):
            return Ext(_CODES[kind], [module, name, inner(data), *([body["method"]] if "method" in body else [])])
        case "$ext", {"code": int(number), "value": payload} if 0 <= number <= max(Code):
            return Ext(Code(number), inner(payload))
        case "$ext", {"code": int(number), "base64": text} if -128 <= number <= 127:
            return RawExt(number, bytes_of(text))
    if tag in _TAGS:
        raise InvalidInputError(f"a {tag} has the wrong content. The archive's specification gives each tag's form")
    raise InvalidInputError(
        f'{tag[:40]!r} is not a tag. Write data whose only key starts with "$" as {{"$map": [[key, value]]}}'
    )


def value_json(value: Value) -> dict[str, Any]:
    """The value readable if it can be, and its bytes if they cannot be made from that."""
    stored = codec.as_serialized(value)
    try:
        if codec.is_readable(stored.tag):
            decoded = codec.decode(stored)
            exact = {} if decoded.spelling is None else {"base64": base64_of(stored.data)}
            return {"encoding": stored.tag, "value": to_json(decoded.value), **exact}
    except DamagedDataError:
        pass  # a user's serializer may put anything under these tags
    return {"encoding": stored.tag, "base64": base64_of(stored.data)}
