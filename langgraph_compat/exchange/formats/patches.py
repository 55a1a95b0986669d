"""What a thread's state does not hold of a file, so that an export can give the file back.

An import works out what an export would write, and keeps the differences from the original. They are
applied only to that same output, so they never undo a later change.
"""

import copy
import json
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, TypeAlias

from langgraph_compat.errors import DamagedDataError

Patch: TypeAlias = dict[str, str]


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _changes(old: Any, new: Any, path: list[Any]) -> Iterator[list[Any]]:
    """`[path, value]` sets a value, and `[path]` removes a key."""
    if type(old) is dict and type(new) is dict:
        yield from ([[*path, key]] for key in old if key not in new)
        for key, value in new.items():
            yield from _changes(old[key], value, [*path, key]) if key in old else [[[*path, key], value]]
    elif type(old) is list and type(new) is list and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from _changes(before, after, [*path, index])
    elif type(old) is not type(new) or old != new:
        yield [path, new]


def between(derived: Any, original: Any) -> Patch:
    # As ASCII text, since JSONB changes numbers and rejects NUL.
    return {"of": digest(derived), "changes": json.dumps(list(_changes(derived, original, [])), separators=(",", ":"))}


def is_empty(patch: Patch) -> bool:
    return patch["changes"] == "[]"


def applied(patch: Any, derived: dict[str, Any]) -> dict[str, Any] | None:
    """The original, or None if `derived` is not what the patch was made for."""
    if not isinstance(patch, dict) or patch.get("of") != digest(derived):
        return None
    result = copy.deepcopy(derived)
    try:
        for (*parents, last), *value in json.loads(patch["changes"]):
            holder = result
            for step in parents:
                holder = holder[step]
            if value:
                holder[last] = value[0]
            else:
                del holder[last]
    except (LookupError, TypeError, ValueError):
        raise DamagedDataError("What was kept of an imported file does not parse. Import the file again.") from None
    return result
