"""LangGraph's checkpoint ids: version 6 UUIDs, which sort by the time at which they were made."""

import re
import secrets
from datetime import UTC, datetime

_TIME_ORDERED = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-[0-9a-f]{4}-[0-9a-f]{12}")
# UUID time counts 100 ns ticks from 1582-10-15.
UNIX_EPOCH_TICKS = 0x01B21DD213814000


def time_of(checkpoint_id: str) -> float | None:
    """The Unix time in an id, or None if the id is of another kind."""
    found = _TIME_ORDERED.fullmatch(checkpoint_id)
    return None if found is None else (int("".join(found.groups()), 16) - UNIX_EPOCH_TICKS) / 1e7


def datetime_of(checkpoint_id: str) -> datetime | None:
    return None if (seconds := time_of(checkpoint_id)) is None else datetime.fromtimestamp(seconds, UTC)


def mint(unix_ns: int, after: str | None = None) -> str:
    """A new id for this moment. It sorts after the time-ordered id `after` even if that one's clock was ahead."""
    ticks = unix_ns // 100 + UNIX_EPOCH_TICKS
    if found := _TIME_ORDERED.fullmatch(after or ""):
        ticks = max(ticks, int("".join(found.groups()), 16) + 1)
    time, rest = f"{ticks:015x}", f"{secrets.randbits(62) | 1 << 63:016x}"
    return f"{time[:8]}-{time[8:12]}-6{time[12:]}-{rest[:4]}-{rest[4:]}"
