"""LangGraph's rules for transcripts: append-only message lists that a checkpoint only points at."""

from collections.abc import Collection
from typing import Any

from langgraph_compat.backends.changes import Put, StaleError
from langgraph_compat.db import transcript_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import InvalidInputError, TranscriptConflictError
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.serde import upstream
from langgraph_compat.serde.arguments import identifier
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.serde.upstream import TranscriptRef, TranscriptWrite
from langgraph_compat.wire.records import Address, Serialized, Transcript, TranscriptEntry

# No pointer is this long, so larger values need not be decoded to look for one.
_LONGEST_POINTER = 4096
_KINDS = frozenset([TranscriptWrite, TranscriptRef])


def with_pointers(put: Put) -> tuple[Put, dict[str, Any]]:
    """The put with a pointer in place of each transcript write, and those writes by channel."""
    values = put.checkpoint["channel_values"]
    if _KINDS.isdisjoint(map(type, values.values())):
        return put, {}
    writes = {
        channel: value
        if type(value) is TranscriptWrite
        else TranscriptWrite(value.transcript_id, value.head, value.head)
        for channel, value in values.items()
        if type(value) in _KINDS
    }
    pointers = {channel: TranscriptRef(write.transcript_id, write.head) for channel, write in writes.items()}
    return put._replace(checkpoint={**put.checkpoint, "channel_values": values | pointers}), writes


def _pointers(
    conn: Connection, serializer: Serializer, address: Address, channels: Collection[str]
) -> dict[str, Any] | None:
    """The pointers that a stored checkpoint has on these channels. None if it is not stored."""
    found = ThreadReader(conn, address.thread_id).checkpoint(*address[1:])
    if not found:
        return None
    loaded = {
        channel: serializer.loads(value, address, channel)
        for channel, value in serializer.open(found.checkpoint, address).channel_values.items()
        if channel in channels and isinstance(value, Serialized) and len(value.data) < _LONGEST_POINTER
    }
    return {channel: value for channel, value in loaded.items() if type(value) is TranscriptRef}


def insert(conn: Connection, serializer: Serializer, put: Put, writes: dict[str, Any]) -> None:
    """Check one put's transcript writes and store their entries, inside that put's transaction."""
    address, parent_id = put.address, put.parent_id
    conn.backend.exclude_writers(address.thread_id)
    if len({write.transcript_id for write in writes.values()}) < len(writes):
        raise InvalidInputError(f"{address} writes one transcript on two channels. Give each its own.")
    for write in writes.values():
        identifier(write.transcript_id, "transcript id")
        for entry in write.entries:
            if not isinstance(entry.message_id, str) or not identifier(entry.message_id, "message_id"):
                raise _broken(write, "each entry needs a message_id that is a non-empty string")
    if (stored := _pointers(conn, serializer, address, writes)) is not None:
        return _check_replay(conn, address, stored, writes)
    parent = (
        None if parent_id is None else _pointers(conn, serializer, address._replace(checkpoint_id=parent_id), writes)
    )
    if parent is None and parent_id is not None and any(write.base for write in writes.values()):
        raise StaleError
    parent_heads = dict((parent or {}).values())
    created, entries = [], []
    for channel, write in writes.items():
        transcript = Transcript(*address[:2], write.transcript_id, write.parent_transcript_id, write.fork_seq)
        if _check(conn, transcript, write, parent_heads, channel in put.new_versions):
            created.append(transcript)
        entries += [
            TranscriptEntry(
                *transcript[:3], entry.seq, entry.message_id, serializer.dumps(entry.value, address, channel)
            )
            for entry in write.entries
        ]
    transcript_queries.add(conn, created, entries)


def _broken(write: Any, rule: str) -> InvalidInputError:
    return InvalidInputError(f"The write to transcript {write.transcript_id!r} was refused: {rule}.")


def _conflict(write: Any) -> TranscriptConflictError:
    return TranscriptConflictError(
        f"Transcript {write.transcript_id!r} already has other entries after seq {write.base}. Another run wrote "
        "to this thread first: read the thread again, and use `lock_thread` to keep runs apart."
    )


def _check_replay(conn: Connection, address: Address, stored: dict[str, Any], writes: dict[str, Any]) -> None:
    for channel, write in writes.items():
        if stored.get(channel) != (write.transcript_id, write.head):
            raise _broken(write, f"{address} is already stored with another pointer")
        if write.entries:
            seqs = [entry.seq for entry in write.entries]
            transcript = Transcript(*address[:2], write.transcript_id, None, None)
            held = {e.seq: e.message_id for e in transcript_queries.entries(conn, transcript, min(seqs), max(seqs))}
            if any(held.get(entry.seq) != entry.message_id for entry in write.entries):
                raise _conflict(write)


def _check(conn: Connection, transcript: Transcript, write: Any, parent_heads: dict[str, int], changed: bool) -> bool:
    """Apply the rules to one write, and say whether it creates its transcript."""
    forks = write.parent_transcript_id is not None
    if forks != (write.fork_seq is not None):
        raise _broken(write, "parent_transcript_id and fork_seq are set together")
    if write.head < write.base or [e.seq for e in write.entries] != list(range(write.base + 1, write.head + 1)):
        raise _broken(write, "its entries must have the seqs base + 1 through head, in order")
    found = transcript_queries.find(conn, *transcript[:3])
    if found is not None and forks and found[0] != transcript:
        raise _broken(write, "its parent and fork_seq differ from the stored ones")
    if not changed:
        if write.entries or found is None or not 0 <= write.head <= found[1]:
            raise _broken(write, "a channel outside new_versions may only point at entries that are stored")
    elif found is not None:
        if parent_heads.get(write.transcript_id) != write.base:
            raise _broken(write, "base must be the head at which the parent checkpoint points")
        if write.entries and found[1] > write.base:
            raise _conflict(write)
        if found[1] < write.base or (write.entries and write.base < (found[0].fork_seq or 0)):
            raise _broken(write, "base is not the end of the stored entries")
    elif write.base != (write.fork_seq or 0):
        raise _broken(write, "a new transcript starts at its fork_seq, or at 0")
    elif forks:
        source = transcript_queries.find(conn, *transcript[:2], write.parent_transcript_id)
        if source is None or not 0 <= write.fork_seq <= min(source[1], parent_heads.get(source[0].transcript_id, -1)):
            raise _broken(write, "a fork may share only stored entries that the parent checkpoint points at")
    return found is None


def read(conn: Connection, serializer: Serializer, thread_id: str, namespace: str, ref: Any) -> upstream.Transcript:
    found = transcript_queries.find(conn, thread_id, namespace, ref.transcript_id)
    has_later_entries = found is not None and found[1] > max(ref.head, found[0].fork_seq or 0)
    entries = ThreadReader(conn, thread_id).transcript(namespace, ref.transcript_id, ref.head)
    where = Address(thread_id, namespace, f"transcript {ref.transcript_id}")
    live = [upstream.TranscriptEntry(e.seq, e.message_id, serializer.loads(e.value, where, "entries")) for e in entries]
    return upstream.Transcript(ref.transcript_id, live, has_later_entries)
