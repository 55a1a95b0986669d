"""Deleting chosen checkpoints, with whatever only they use."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from sqlalchemy import delete, null, update

from langgraph_compat.db import sql, transcript_queries
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.layouts.compact import usage
from langgraph_compat.maintenance import marks
from langgraph_compat.reader.thread_index import ThreadIndex, ids_by_namespace
from langgraph_compat.wire import codec, compact, sqlite_document
from langgraph_compat.wire.records import Address, Serialized, Transcript, Value

Reason: TypeAlias = Literal[
    "snapshot", "writes", "fork", "sends", "subgraph", "javascript", "unmovable", "unread", "conversation"
]


@dataclass(frozen=True, slots=True)
class Kept:
    """Checkpoints that a prune left beside a thread's last ones, for one reason.

    snapshot, writes: They hold a DeltaChannel's snapshot, or the writes since. More stay where two such channels are
        written by turns, or reach their snapshots at different steps.
    conversation: They hold summarized and trimmed messages.
    fork: Kept branches part there.
    subgraph: They are the last ones of a subgraph that stays.
    sends: They hold the Sends of a checkpoint from before LangGraph 0.5.
    javascript: LangGraph.js wrote the thread in the last hour, and may be reading it.
    unread: They cannot be judged without the key or the application's serializer.
    unmovable: Their writes cannot safely be moved to an older checkpoint.
    """

    reason: Reason
    # The DeltaChannel that is read from them, if that is the reason.
    channel: str | None
    checkpoints: int

    @staticmethod
    def merged(items: Iterable["Kept"]) -> tuple["Kept", ...]:
        counts = Counter[tuple[Reason, str | None]]()
        for item in items:
            counts[item.reason, item.channel] += item.checkpoints
        return tuple(Kept(*key, counts[key]) for key in sorted(counts, key=lambda key: (key[0], key[1] or "")))


@dataclass(frozen=True, slots=True)
class Removed:
    """What was deleted, or would be. `bytes` counts stored values, without indexes or row overhead."""

    threads: int = 0
    checkpoints: int = 0
    writes: int = 0
    bytes: int = 0
    kept: tuple[Kept, ...] = ()
    # The threads that were deleted whole.
    thread_ids: list[str] = field(default_factory=list, hash=False)

    def __add__(self, other: "Removed") -> "Removed":
        return Removed.total([self, other])

    @staticmethod
    def total(parts: Iterable["Removed"]) -> "Removed":
        threads = checkpoints = writes = size = 0
        kept, thread_ids = tuple[Kept, ...](), list[str]()
        for part in parts:
            threads, checkpoints = threads + part.threads, checkpoints + part.checkpoints
            writes, size, kept = writes + part.writes, size + part.bytes, Kept.merged(kept + part.kept)
            thread_ids += part.thread_ids
        return Removed(threads, checkpoints, writes, size, kept, thread_ids)


def _delete_at(tables: Tables, name: str) -> Any:
    table = getattr(tables, name)
    return delete(table).where(sql.in_namespace(table), tables.dialect.one_of(table.c.checkpoint_id, "ids"))


def _orphan(tables: Tables) -> Any:
    table = tables.checkpoints
    children = sql.in_namespace(table) & tables.dialect.one_of(table.c.checkpoint_id, "ids")
    return update(table).where(children).values(parent_checkpoint_id=null())


def _needs_serializer(value: Value) -> bool:
    """Whether the value is encrypted or custom. A custom serializer may put its own bytes under LangGraph's tags."""
    if not isinstance(start := compact.peek(value), Serialized):
        return False
    try:
        # Only the first bytes of a value in pieces are at hand, and a pointer is never that large.
        if not (compact.is_compact(value) and isinstance(compact.read_head(value.data), compact.Head)):
            codec.check(start)
    except DamagedDataError:
        return True
    return not codec.is_readable(start.tag)


def heads_pointed_at(
    index: ThreadIndex, transcripts: dict[Transcript, int], staying: list[Address]
) -> dict[Transcript, int]:
    """How much of each transcript the checkpoints that stay can read."""
    by_id = {transcript[1:3]: transcript for transcript in transcripts}
    namespaces = {namespace for namespace, _ in by_id}
    needed: dict[Transcript, int] = {}

    def need(transcript: Transcript | None, head: int) -> None:
        while transcript is not None and needed.get(transcript, -1) < head:
            needed[transcript] = head
            head = transcript.fork_seq or 0
            transcript = by_id.get((transcript.namespace, transcript.parent_transcript_id or ""))

    for record in index.records(address for address in staying if address.namespace in namespaces):
        namespace, checkpoint = record.address.namespace, sqlite_document.split(record.checkpoint)
        for value in [checkpoint] if isinstance(checkpoint, Serialized) else checkpoint.channel_values.values():
            if _needs_serializer(value):
                # Without the user's serializer, any value may be a pointer.
                for transcript, last in transcripts.items():
                    need(transcript if transcript.namespace == namespace else None, last)
            elif pointer := codec.transcript_ref(compact.peek(value)):
                need(by_id.get((namespace, pointer[0])), pointer[1])
    return needed


def trim_transcripts(
    index: ThreadIndex, transcripts: dict[Transcript, int], staying: list[Address], *, dry_run: bool
) -> int:
    """Delete the entries that no staying checkpoint can read, and return their bytes."""
    needed = heads_pointed_at(index, transcripts, staying)
    size = sum(transcript_queries.size_after(index.conn, t, needed.get(t, 0)) for t in transcripts)
    for transcript in () if dry_run else transcripts:
        transcript_queries.truncate(index.conn, transcript, needed.get(transcript))
    return size


def remove_writes(index: ThreadIndex, addresses: Collection[Address]) -> None:
    for params in ids_by_namespace(addresses):
        index.conn.run(_delete_at, "writes", **params)


def remove_rows(index: ThreadIndex, gone: Collection[Address], orphans: Collection[Address]) -> None:
    """Delete checkpoints with their writes, and take the parent from those that they leave behind.

    The caller keeps the thread's own metadata, with `marks`.
    """
    for params in ids_by_namespace(gone):
        index.conn.run(_delete_at, "checkpoints", **params)
    remove_writes(index, gone)
    for params in ids_by_namespace(orphans):
        index.conn.run(_orphan, **params)


def remove(index: ThreadIndex, gone: Collection[Address]) -> None:
    """All at once. Call it inside a transaction that excludes the thread's writers."""
    if not gone:
        return
    entries = index.checkpoints
    staying = [address for address in entries if address not in gone]
    with marks.kept(index.conn, index.thread_id, gone):
        remove_rows(index, gone, [address for address in staying if entries[address].parent in gone])
    # Only blobs that a deleted checkpoint used: one that nothing names yet may be an official writer's next.
    used = {key for address in gone for key in entries[address].blobs}
    index.conn.backend.remove_blobs(index.thread_id, used.difference(*(entries[address].blobs for address in staying)))
    usage.delete_unused_pieces(index.conn, index.thread_id)
    trim_transcripts(index, transcript_queries.in_thread(index.conn, index.thread_id), staying, dry_run=False)
