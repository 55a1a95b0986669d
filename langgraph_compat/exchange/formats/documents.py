"""One JSON document: read strictly, and written so that any parser reads the same."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.exchange import files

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


def storable(value: Any, note: Note) -> Any:
    """The value with the nearest thing in place of what JSON holds and LangGraph's serializer does not."""
    kind = type(value)
    if kind is dict:
        return {storable(key, note): storable(item, note) for key, item in value.items()}
    if kind is list:
        return [storable(item, note) for item in value]
    if kind is str and _SURROGATE.search(value):
        note("half of a surrogate pair is U+FFFD in the thread's state")
        return _SURROGATE.sub("\ufffd", value)
    if kind is int and not -(2**63) <= value < 2**64:
        note("an integer above 64 bits is a float in the thread's state")
        return float(str(value))
    return value
