"""What a format's fields must be, errors that name the one that is not, and RFC 3339 times."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias

_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:)(\d\d)(?:\.(\d+))?([Zz]|[+-]\d\d:\d\d)", re.ASCII)
_CONTAINERS: dict[type, str] = {dict: "an object", list: "a list"}


class FieldError(Exception):
    """Its text is a clause that starts with the field. The caller adds the file and the format."""


class Kind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]
    # Checks what is inside an accepted value, given the value and its path.
    inside: Callable[[Any, str], None] | None = None
    required: bool = True


Fields: TypeAlias = Mapping[str, Kind]


def nanoseconds(text: Any) -> int | None:
    """The Unix time of an RFC 3339 text, or None. A datetime would drop the last three digits."""
    if not isinstance(text, str) or not (found := _RFC_3339.fullmatch(text)):
        return None
    start, second, fraction, offset = found.groups()
    try:
        whole = datetime.fromisoformat(f"{start}{'59' if second == '60' else second}{offset}".upper())
    except ValueError:
        return None
    return round(whole.timestamp()) * 10**9 + int((fraction or "").ljust(9, "0")[:9])


def utc_text(unix_ns: int, suffix: str = "Z", timespec: str = "microseconds") -> str:
    moment = datetime.fromtimestamp(unix_ns // 10**9, UTC).replace(microsecond=unix_ns % 10**9 // 1000)
    return moment.isoformat(timespec=timespec).removesuffix("+00:00") + suffix


def check(value: Any, kind: Kind, path: str = "") -> None:
    if not kind.accepts(value):
        shown = _CONTAINERS.get(type(value)) or json.dumps(value, default=repr)[:60]
        raise FieldError(f"{f'`{path}`' if path else 'the document'} is {shown}, and must be {kind.description}")
    if kind.inside is not None:
        kind.inside(value, path)


def fits(value: Any, kind: Kind) -> bool:
    try:
        check(value, kind)
    except FieldError:
        return False
    return True


def _below(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def record(fields: Fields) -> Kind:
    """An object with these fields, and any others."""

    def inside(value: dict[str, Any], path: str) -> None:
        for name, kind in fields.items():
            if name in value:
                check(value[name], kind, _below(path, name))
            elif kind.required:
                raise FieldError(f"`{_below(path, name)}` is missing, and must be {kind.description}")

    return OBJECT._replace(inside=inside)


def list_of(kind: Kind) -> Kind:
    def inside(value: list[Any], path: str) -> None:
        for index, item in enumerate(value):
            check(item, kind, f"{path}[{index}]")

    return Kind("a list", lambda value: type(value) is list, inside)


def map_of(kind: Kind) -> Kind:
    def inside(value: dict[str, Any], path: str) -> None:
        for key, item in value.items():
            check(item, kind, _below(path, key))

    return OBJECT._replace(inside=inside)


def optional(kind: Kind) -> Kind:
    """Absent, null, or of this kind."""

    def inside(value: Any, path: str) -> None:
        if value is not None:
            check(value, kind, path)

    return Kind(kind.description, lambda _: True, inside, required=False)


def one_of(*choices: str) -> Kind:
    return Kind(" or ".join(map(json.dumps, choices)), lambda value: value in choices)


def _integer(description: str, low: int, end: int) -> Kind:
    return Kind(description, lambda value: type(value) is int and low <= value < end)


def require_version(document: Mapping[str, Any], supported: int) -> None:
    """Before any other field, since another version may have others."""
    version = document.get("version")
    if type(version) not in (int, float) or version != supported:
        found = json.dumps(version)[:30] if "version" in document else "missing"
        raise FieldError(f"unsupported version: `version` is {found}, and only version {supported} can be read")


ANYTHING = Kind("any value", lambda _: True)
OBJECT = Kind("an object", lambda value: type(value) is dict)
TEXT = Kind("a string", lambda value: type(value) is str)
FLAG = Kind("true or false", lambda value: type(value) is bool)
NUMBER = Kind("a number", lambda value: type(value) in (int, float))
INTEGER = _integer("a whole number", -(2**63), 2**63)
UNSIGNED = _integer("a whole number of at least 0", 0, 2**64)
I32 = _integer("a whole number that fits in 32 bits", -(2**31), 2**31)
TIME = Kind("a time such as 2026-04-14T09:30:00Z", lambda value: nanoseconds(value) is not None)
