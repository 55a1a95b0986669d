"""Channel versions: text in Python, numbers in JS.

Both are a counter and a fraction. The counter orders the versions of one lineage, and the fraction keeps
forks apart, so those two properties are what a translation preserves.
"""

import math
import random
import re
from decimal import Decimal
from typing import Any

from xxhash import xxh3_64_intdigest

from langgraph_compat.errors import RefusedError
from langgraph_compat.wire.js.language import Language
from langgraph_compat.wire.records import Version

_TEXT = re.compile(r"0*(\d{1,9})(?:\.(.*))?", re.ASCII)
_FRACTION = re.compile(r"0+\.(\d+)", re.ASCII)
# Seeding the global generator is common in user code, and would give two forks the same versions.
_RANDOM = random.SystemRandom()


def next_number(current: Version | None) -> Version:
    counter = 0 if current is None else math.floor(as_number(current))
    return _number(counter + 1, _RANDOM.random())


def _number(counter: int, fraction: float) -> int | float:
    return as_number(min(counter + fraction, math.nextafter(counter + 1, 0)))


def as_number(version: Version) -> int | float:
    if not isinstance(version, str):
        # A blob is found by its version as text, and JS spells 2.0 as "2".
        return int(version) if version == int(version) else version
    if not (parts := _TEXT.fullmatch(version)):
        raise RefusedError(
            f"The channel version {version!r} does not start with a counter, so it has no LangGraph.js form. "
            "Make versions with the saver's get_next_version()."
        )
    counter, rest = int(parts[1]), parts[2] or "0.0"
    if (digits := _FRACTION.fullmatch(rest)) and (number := float(f"{counter}.{digits[1]}")) < counter + 1:
        return as_number(number)
    return _number(counter, xxh3_64_intdigest(rest.encode()) / 2**64)


def as_text(version: Version) -> str:
    if isinstance(version, str):
        return version
    counter, _, digits = f"{Decimal(repr(version)):f}".partition(".")
    return f"{counter:0>32}.0.{digits or 0}"


def translated(fields: dict[str, Any], to: Language) -> dict[str, Any]:
    """A checkpoint's fields with every version in the form that `to` uses."""
    convert = as_number if to == "js" else as_text
    versions, seen = fields.get("channel_versions") or {}, fields.get("versions_seen") or {}
    return {
        **fields,
        "channel_versions": {channel: convert(version) for channel, version in versions.items()},
        "versions_seen": {
            node: {channel: convert(version) for channel, version in read.items()} for node, read in seen.items()
        },
    }
