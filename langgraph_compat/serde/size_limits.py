"""A saver's optional limits on the size of one value."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from langgraph_compat._util import LRUCache
from langgraph_compat.errors import RefusedError, SerializationError
from langgraph_compat.serde import upstream
from langgraph_compat.serde.arguments import at_least
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire.records import Address

logger = logging.getLogger("langgraph_compat")


class SizeLimits:
    """Values are measured before any layout sees them: a limit means the same in each, and nothing is half stored."""

    def __init__(self, warn_bytes: int | None, max_bytes: int | None) -> None:
        for name, limit in ("warn_value_bytes", warn_bytes), ("max_value_bytes", max_bytes):
            if limit is not None:
                at_least(1, limit, name, int)
        self._warn_bytes, self._max_bytes = warn_bytes, max_bytes
        self._warned = LRUCache[tuple[str, str], bool](16384)

    def check(self, serializer: Serializer, address: Address, values: Iterable[tuple[str, Any]]) -> None:
        if self._warn_bytes is None and self._max_bytes is None:
            return
        for channel, size in _sizes(serializer, address, values):
            if self._max_bytes is not None and size > self._max_bytes:
                raise RefusedError(
                    f"A value of channel {channel!r} in {address} has {size:,} bytes, and `max_value_bytes` is "
                    f"{self._max_bytes:,}. Nothing of this call was stored. Keep large data outside the state."
                )
            place = address.thread_id, channel
            if self._warn_bytes is not None and size > self._warn_bytes and not self._warned.get(place):
                self._warned.set(place, True)
                logger.warning("Thread %r has a value in channel %r of %d bytes, over `warn_value_bytes`", *place, size)


def _sizes(serializer: Serializer, address: Address, values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, int]]:
    for channel, value in values:
        # Each entry of a transcript is stored by itself.
        for part in [entry.value for entry in value.entries] if type(value) is upstream.TranscriptWrite else [value]:
            try:
                yield channel, len(serializer.dumps_plain(part, address, channel).data)
            except SerializationError:
                continue  # the layout's writer stores it in its own way, or explains
