"""JSON text to plain values and back, keeping what orjson alone would round or reject."""

import json
import re
from typing import Any

from langgraph_compat._json import orjson
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire.values import too_deep

_SURROGATE = re.compile("[\ud800-\udfff]")


def parse(text: bytes | str) -> Any:
    """Parse with the standard library, since orjson reads an integer above 64 bits as a float."""
    try:
        return json.loads(text if isinstance(text, str) else text.decode())
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise DamagedDataError(
            f"The bytes are not valid JSON ({type(error).__name__}). Restore the row from a backup."
        ) from None


def render(value: Any) -> bytes:
    """Compact JSON. NaN and the infinities become null, and a lone surrogate is written as an escape."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return render_as_python(value)


def render_as_python(value: Any) -> bytes:
    """With `NaN` and `Infinity`, which are not JSON but which the first Python savers stored."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def contains(document: Any, wanted: Any) -> bool:
    """Postgres's `jsonb @> jsonb`, for a database that lacks it."""
    if isinstance(wanted, dict):
        return isinstance(document, dict) and all(
            key in document and contains(document[key], item) for key, item in wanted.items()
        )
    if isinstance(wanted, list):
        return isinstance(document, list) and all(any(contains(held, item) for held in document) for item in wanted)
    return isinstance(document, bool) == isinstance(wanted, bool) and bool(document == wanted)
