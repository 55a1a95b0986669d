"""The one way from stored rows to a checkpoint, a delta history or a transcript."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from langgraph_compat.db import transcript_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.queries import ChannelHistory, Opener
from langgraph_compat.reader import pieces
from langgraph_compat.reader.pieces import PieceCache, PieceResolver
from langgraph_compat.wire import compact
from langgraph_compat.wire.records import (
    Address,
    CheckpointRecord,
    Serialized,
    TranscriptEntry,
    Value,
    Write,
    values_in,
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
        found = self.conn.checkpoints.get(self.thread_id, namespace, checkpoint_id)
        return None if found is None else self.resolved([found])[0]

    def resolved(self, records: Iterable[CheckpointRecord]) -> list[CheckpointRecord]:
        """For records as `CheckpointQueries` gives them."""
        opened = list(map(pieces.with_open_container, records))
        whole: dict[Serialized, Serialized] = {}
        left: list[Serialized] = []
        for record in opened:
            if self._cache is None:
                left += [value for _, value in values_in(record) if compact.is_compact(value)]
            else:
                known, others = pieces.read_through(self.conn, record, self._cache, self._cipher)
                whole |= known
                left += others
        if not (whole or left):
            return opened
        resolve = self.resolver(left) if left else lambda value: value
        return [with_values(record, lambda _, value: whole.get(value) or resolve(value)) for record in opened]

    def resolver(self, values: Iterable[Value]) -> Callable[[Serialized], Serialized]:
        """Fetches what these values need together, and then resolves each on demand."""
        return self._recovering(PieceResolver(self.conn, self.thread_id, values))

    def _recovering(self, resolver: PieceResolver) -> Callable[[Serialized], Serialized]:
        if (serializer := self._serializer) is None:
            return resolver
        return lambda value: serializer.recovered(self.conn, self.thread_id, resolver(value))

    def values(self, values: Sequence[Serialized]) -> list[Serialized]:
        return list(map(self.resolver(values), values))

    def writes(self, address: Address) -> list[Write]:
        stored = self.conn.checkpoints.writes_at(address)
        resolve = self.resolver(write.value for write in stored)
        return [write._replace(value=resolve(write.value)) for write in stored]

    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]:
        """What each delta channel is rebuilt from."""
        found = self.conn.checkpoints.history(address, channels, opener)
        resolve = self.resolver(
            value for seed, writes in found.values() for value in (*seed, *(w.value for w in writes))
        )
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
