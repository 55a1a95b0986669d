"""Reading one JSON document strictly, and writing it so that any parser reads the same."""

import json
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias

from langgraph_compat.archive import files
from langgraph_compat.errors import InvalidInputError

# A callback that is given a phrase about each thing that is dropped, changed or assumed.
Note: TypeAlias = Callable[[str], None]

# LangGraph's serializer stops at 255 levels, and a checkpoint adds some of its own.
MAX_DEPTH = 200
_SURROGATE = re.compile("[\ud800-\udfff]")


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


class FieldError(Exception):
    """A field is invalid. The message is a clause that starts with the field, and the caller adds the file."""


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


def require_version(document: Mapping[str, Any], supported: int) -> None:
    """Check the version before the other fields, since another version may have different ones."""
    version = document.get("version")
    if type(version) not in (int, float) or version != supported:
        found = json.dumps(version)[:30] if "version" in document else "missing"
        raise FieldError(f"unsupported version: `version` is {found}, and only version {supported} can be read")
