"""LangGraph's checkpoint ids: version 6 UUIDs, which sort by the time at which they were made."""

import re

_TIME_ORDERED = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-[0-9a-f]{4}-[0-9a-f]{12}")
# UUID time counts 100 ns ticks from 1582-10-15.
UNIX_EPOCH_TICKS = 0x01B21DD213814000


def time_of(checkpoint_id: str) -> float | None:
    """The Unix time in an id, or None if the id is of another kind."""
    found = _TIME_ORDERED.fullmatch(checkpoint_id)
    return None if found is None else (int("".join(found.groups()), 16) - UNIX_EPOCH_TICKS) / 1e7
