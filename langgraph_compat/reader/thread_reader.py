"""The one way from stored rows to a checkpoint, a delta history or a transcript."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING

from langgraph_compat.backends.base import Opener
from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.db import remnants, transcript_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.reader import pieces
from langgraph_compat.reader.pieces import PieceCache, PieceResolver
from langgraph_compat.upgrade import compact_v1
from langgraph_compat.wire.records import (
    STUB,
    Address,
    CheckpointRecord,
    Serialized,
    TranscriptEntry,
    Value,
    Write,
    with_values,
)

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer


class ThreadReader:
    """What it returns depends on no other row. An encrypted compact value comes with its pieces, as a bundle.

    With a `serializer`, a bundle whose pieces may be under several keys is opened while the database can still be
    asked for their names. With a `cache`, only the pieces that it lacks are fetched, the values are remembered for
    the write that may follow, and those that the serializer's cipher opens come as `Decrypted`.
    """

    def __init__(
        self, conn: Connection, thread_id: str, serializer: "Serializer | None" = None, cache: PieceCache | None = None
    ) -> None:
        self.conn, self.thread_id = conn, thread_id
        self._serializer = serializer if serializer is not None and serializer.cipher is not None else None
        self._cipher = None if serializer is None else serializer.cipher
        self._cache = cache

    def checkpoint(self, namespace: str, checkpoint_id: str | None = None) -> CheckpointRecord | None:
        """Without an id, the latest."""
        found = self.conn.backend.get(self.thread_id, namespace, checkpoint_id)
        # A stub that holds no writes stays only for its metadata, and reads as the deleted checkpoint that it was.
        return None if found is None or found.metadata.get(STUB) == {} else self.resolved([found])[0]

    def resolved(self, records: Iterable[CheckpointRecord]) -> list[CheckpointRecord]:
        """For records as `Backend` gives them."""
        opened = list(map(pieces.with_open_container, records))
        if not (found := [value for record in opened for value in pieces.compact_values_of(record)]):
            return opened
        resolve = self._cached_resolver(found)
        return [with_values(record, lambda _, value: resolve(value)) for record in opened]

    def _cached_resolver(self, found: list[pieces.Found]) -> Callable[[Serialized], Serialized]:
        if self._cache is None:
            return self.resolver(value for _, value, _ in found)
        whole, left = pieces.read_through(self.conn, self.thread_id, found, self._cache, self._cipher)
        resolve = self.resolver(left) if left else lambda value: value
        return lambda value: whole.get(value) or resolve(value)

    def resolver(self, values: Iterable[Value]) -> Callable[[Serialized], Serialized]:
        """Fetches what these values need together, and then resolves each on demand."""
        resolver = PieceResolver(self.conn, self.thread_id, values)
        if (serializer := self._serializer) is None:
            return resolver
        return lambda value: compact_v1.recovered(self.conn, self.thread_id, serializer, resolver(value))

    def values(self, values: Sequence[Serialized]) -> list[Serialized]:
        return list(map(self.resolver(values), values))

    def writes(self, address: Address) -> list[Write]:
        stored = self.conn.backend.writes_at(address)
        resolve = self.resolver(write.value for write in stored)
        return [write._replace(value=resolve(write.value)) for write in stored]

    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]:
        """What each delta channel is rebuilt from."""
        found = remnants.checked(self.conn, address, lambda: self.conn.backend.history(address, channels, opener))
        seeds = ((channel, value) for channel, (seed, _) in found.items() for value in seed)
        if not (values := pieces.compact_values(seeds, chain(*(writes for _, writes in found.values())))):
            return found
        resolve = self._cached_resolver(values)
        return {
            channel: ChannelHistory(
                tuple(resolve(value) if isinstance(value, Serialized) else value for value in seed),
                [Write(*write[:4], resolve(write.value)) for write in writes],
            )
            for channel, (seed, writes) in found.items()
        }

    def transcript(self, namespace: str, transcript_id: str, head: int) -> list[TranscriptEntry]:
        return transcript_queries.resolved(self.conn, self.thread_id, namespace, transcript_id, head)


def resolved_page(
    conn: Connection, records: Sequence[CheckpointRecord], serializer: "Serializer | None" = None
) -> list[CheckpointRecord]:
    """`ThreadReader.resolved` for records of any threads, in their order."""
    order = sorted(range(len(records)), key=lambda at: records[at].address.thread_id)
    found: dict[int, CheckpointRecord] = {}
    for thread_id, group in groupby(order, lambda at: records[at].address.thread_id):
        places = list(group)
        found |= zip(
            places, ThreadReader(conn, thread_id, serializer).resolved(records[at] for at in places), strict=True
        )
    return [found[at] for at in range(len(records))]
