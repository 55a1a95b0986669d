"""Deleting chosen checkpoints, with whatever only they use."""

from collections.abc import Collection
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import Any

from sqlalchemy import delete, null, update

from langgraph_compat.db import sql, transcript_queries
from langgraph_compat.db.tables import Tables
from langgraph_compat.layouts.base import leftovers
from langgraph_compat.layouts.python.blobs import remove_blobs
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.wire import codec, compact, sqlite_document
from langgraph_compat.wire.records import Address, Serialized, Transcript


@dataclass(frozen=True, slots=True)
class Removed:
    """What was deleted, or would be. `bytes` counts stored values, without indexes or row overhead."""

    threads: int = 0
    checkpoints: int = 0
    writes: int = 0
    bytes: int = 0

    def __add__(self, other: "Removed") -> "Removed":
        return Removed(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def _delete_at(tables: Tables, name: str) -> Any:
    table = getattr(tables, name)
    return delete(table).where(sql.in_namespace(table), tables.dialect.one_of(table.c.checkpoint_id, "ids"))


def _orphan(tables: Tables) -> Any:
    table = tables.checkpoints
    children = sql.in_namespace(table) & tables.dialect.one_of(table.c.checkpoint_id, "ids")
    return update(table).where(children).values(parent_checkpoint_id=null())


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
        for value in (
            [checkpoint]
            if isinstance(checkpoint, Serialized)
            else map(compact.peek, checkpoint.channel_values.values())
        ):
            if isinstance(value, Serialized) and not codec.is_readable(value.tag):
                # Without the key, any value may be a pointer.
                for transcript, last in transcripts.items():
                    need(transcript if transcript.namespace == namespace else None, last)
            elif pointer := codec.transcript_ref(value):
                need(by_id.get((namespace, pointer[0])), pointer[1])
    return needed


def remove_writes(index: ThreadIndex, addresses: Collection[Address]) -> None:
    _for_each_namespace(index, addresses, _delete_at, "writes")


def remove(index: ThreadIndex, to_delete: Collection[Address], *, dry_run: bool = False) -> Removed:
    """Call it inside a transaction that excludes the thread's writers."""
    if not to_delete:
        return Removed()
    conn, thread_id, entries = index.conn, index.thread_id, index.checkpoints
    gone = set(to_delete)
    staying = [address for address in entries if address not in gone]
    # Only blobs that a deleted checkpoint used: one that nothing names yet may be an official writer's next.
    unused = {key for address in gone for key in entries[address].blobs}.difference(
        *(entries[a].blobs for a in staying)
    )
    blobs = {key: size for key, size in index.blob_sizes().items() if key in unused}
    own_rows = leftovers(index, gone, blobs)
    transcripts = transcript_queries.in_thread(conn, thread_id)
    needed = heads_pointed_at(index, transcripts, staying)
    writes = [totals for address in gone for totals in index.writes[address].values()]
    size = sum(entries[address].size for address in gone) + sum(totals.size for totals in writes)
    size += sum(blobs.values()) + sum(sum(rows.sizes.values()) for rows in own_rows)
    size += sum(transcript_queries.size_after(conn, t, needed.get(t, 0)) for t in transcripts)
    if not dry_run:
        _for_each_namespace(index, gone, _delete_at, "checkpoints")
        remove_writes(index, gone)
        _for_each_namespace(index, [address for address in staying if entries[address].parent in gone], _orphan)
        remove_blobs(index, blobs)
        for rows in own_rows:
            rows.delete()
        for transcript in transcripts:
            transcript_queries.truncate(conn, transcript, needed.get(transcript))
    return Removed(int(not staying), len(gone), sum(totals.rows for totals in writes), size)


def _for_each_namespace(
    index: ThreadIndex, addresses: Collection[Address], statement: sql.Statement, *options: str
) -> None:
    for ns, group in groupby(sorted(addresses), lambda address: address.namespace):
        ids = sql.json_text([address.checkpoint_id for address in group])
        index.conn.run(statement, *options, thread=index.thread_id, ns=ns, ids=ids)
