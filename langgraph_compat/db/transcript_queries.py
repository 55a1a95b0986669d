"""The two tables of transcripts."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Table, delete, func, select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Expression
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire.records import Serialized, Transcript, TranscriptEntry


def _is_transcript(table: Table) -> Expression:
    return sql.in_namespace(table) & (table.c.transcript_id == sql.text_param("id"))


def _with_last_seq(tables: Tables, one: bool) -> Any:
    transcripts, entries = tables.transcripts, tables.entries
    same = (transcripts.c[name] == entries.c[name] for name in ("checkpoint_ns", "transcript_id"))
    own = select(func.max(entries.c.seq)).where(sql.in_thread(entries), *same)
    last = func.coalesce(own.scalar_subquery(), transcripts.c.fork_seq, sql.constant(0))
    return select(transcripts, last).where(_is_transcript(transcripts) if one else sql.in_thread(transcripts))


def _entries(tables: Tables) -> Any:
    table = tables.entries
    span = table.c.seq.between(sql.int_param("first"), sql.int_param("last"))
    return select(table).where(_is_transcript(table), span).order_by(table.c.seq)


def _is_later(tables: Tables) -> Expression:
    return _is_transcript(tables.entries) & (tables.entries.c.seq > sql.int_param("keep"))


def _size_after(tables: Tables) -> Any:
    return select(func.sum(tables.dialect.stored_size(tables.entries.c.blob))).where(_is_later(tables))


def _delete_entries(tables: Tables) -> Any:
    return delete(tables.entries).where(_is_later(tables))


def _delete_transcript(tables: Tables) -> Any:
    return delete(tables.transcripts).where(_is_transcript(tables.transcripts))


def _key(thread_id: str, namespace: str, transcript_id: str, *_: object) -> dict[str, str]:
    return {"thread": thread_id, "ns": namespace, "id": transcript_id}


def find(conn: Connection, thread_id: str, namespace: str, transcript_id: str) -> tuple[Transcript, int] | None:
    """A transcript and its last seq."""
    rows = conn.run(_with_last_seq, True, **_key(thread_id, namespace, transcript_id))
    return (Transcript(*rows[0][:-1]), rows[0][-1]) if rows else None


def in_thread(conn: Connection, thread_id: str) -> dict[Transcript, int]:
    """Each of a thread's transcripts, with its last seq."""
    rows = conn.run(_with_last_seq, False, thread=thread_id) if conn.has_extra_tables else []
    return {Transcript(*row[:-1]): row[-1] for row in sorted(rows, key=lambda row: row[:3])}


def entries(conn: Connection, transcript: Transcript, first: int, last: int) -> list[TranscriptEntry]:
    """The transcript's own entries in a range, without those that it shares with its parent."""
    rows = conn.run(_entries, first=first, last=last, **_key(*transcript))
    return [TranscriptEntry(*row[:-2], Serialized(*row[-2:])) for row in rows]  # type: ignore[call-arg]


def resolved(conn: Connection, thread_id: str, namespace: str, transcript_id: str, head: int) -> list[TranscriptEntry]:
    """Entries 1 to `head`, with those that a fork shares with its ancestors."""
    found: list[TranscriptEntry] = []
    last, visited = head, set[str]()
    current: str | None = transcript_id
    while current is not None and current not in visited and last > 0:
        visited.add(current)
        if (stored := find(conn, thread_id, namespace, current)) is None:
            break
        found[:0] = entries(conn, stored[0], 1, last)
        last, current = min(last, stored[0].fork_seq or 0), stored[0].parent_transcript_id
    if len(found) != head:
        raise DamagedDataError(
            f"Transcript {transcript_id!r} of thread {thread_id!r} has {len(found)} of the {head} entries "
            "asked for. Check the thread and namespace, or restore the thread from a backup."
        )
    return found


def add(conn: Connection, transcripts: Iterable[Transcript], new_entries: Iterable[TranscriptEntry]) -> None:
    conn.insert("transcripts", list(transcripts))
    conn.insert("entries", [(*entry[:-1], *entry.value) for entry in new_entries])


def size_after(conn: Connection, transcript: Transcript, keep: int) -> int:
    return int(conn.run(_size_after, keep=keep, **_key(*transcript))[0][0] or 0)


def truncate(conn: Connection, transcript: Transcript, keep: int | None) -> None:
    """Delete the entries after `keep` or, with None, the whole transcript."""
    conn.run(_delete_entries, keep=keep or 0, **_key(*transcript))
    if keep is None:
        conn.run(_delete_transcript, **_key(*transcript))
