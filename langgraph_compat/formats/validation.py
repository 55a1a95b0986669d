"""Reading one JSON document strictly, checking its fields, and writing it so that any parser reads the same."""

import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias

from langgraph_compat.archive import files
from langgraph_compat.errors import InvalidInputError

# Told, as a phrase, about each thing that does not cross as it is.
Note: TypeAlias = Callable[[str], None]

# LangGraph's serializer stops at 255 levels, and a checkpoint adds some of its own.
MAX_DEPTH = 200
_SURROGATE = re.compile("[\ud800-\udfff]")


def ignore(_: str) -> None:
    """A `Note` for work whose losses do not reach the user."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key[:60]!r} appears twice in one object")
        found[key] = value
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a number that JSON holds")
    return number


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH):
        containers = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        if not (level := [child for container in containers for child in container]):
            return False
    return True


def parse(text: str, file: files.File) -> Any:
    name = files.name_of(file)
    if not text:
        raise InvalidInputError(f"Could not read {name}: it is empty. Check the path.")
    try:
        document = json.loads(text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
        if not _is_too_deep(document):
            return document
    except json.JSONDecodeError as error:
        fix = "Give one JSON document" if error.msg == "Extra data" else "Correct it, or copy the file again"
        raise files.at_line(file, error.lineno, f"it is not valid JSON ({error.msg}). {fix}") from None
    except ValueError as error:
        raise InvalidInputError(f"Could not read {name}: {str(error).partition(';')[0]}. Correct the file.") from None
    except RecursionError:
        pass
    raise InvalidInputError(f"Could not read {name}: it is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def render(document: Any) -> bytes:
    text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)
    return files.without_controls(text).encode(errors="backslashreplace") + b"\n"


CHANGES = (
    "half of a surrogate pair is U+FFFD in the thread's state",
    "an integer above 64 bits is a float in the thread's state",
)


def storable(value: Any, note: Note) -> Any:
    """The value with the nearest thing in place of what JSON holds and LangGraph's serializer does not."""
    kind = type(value)
    if kind is dict:
        return {storable(key, note): storable(item, note) for key, item in value.items()}
    if kind is list:
        return [storable(item, note) for item in value]
    if kind is str and _SURROGATE.search(value):
        note(CHANGES[0])
        return _SURROGATE.sub("\ufffd", value)
    if kind is int and not -(2**63) <= value < 2**64:
        note(CHANGES[1])
        return float(str(value))
    return value


_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:)(\d\d)(?:\.(\d+))?([Zz]|[+-]\d\d:?\d\d)", re.ASCII)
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
