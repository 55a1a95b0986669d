"""What takes the space, and giving free space back to the disk."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from sqlalchemy import LargeBinary, Table, func, select, union_all

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.layouts.compact import usage
from langgraph_compat.maintenance import orphans, plaintext
from langgraph_compat.maintenance.batches import Pacer
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.reader.thread_index import ThreadIndex


@dataclass(frozen=True, slots=True)
class ThreadSize:
    thread_id: str
    checkpoints: int
    bytes: int


@dataclass(frozen=True, slots=True)
class ChannelSize:
    thread_id: str
    channel: str
    bytes: int


@dataclass(frozen=True, slots=True)
class Stats:
    """`bytes` counts stored values. `disk_bytes` adds indexes, row overhead and free space."""

    threads: int
    checkpoints: int
    bytes: int
    disk_bytes: int
    largest_threads: list[ThreadSize]
    # The largest channels of those threads, over all their history.
    largest_channels: list[ChannelSize]
    # Threads with any value that is not encrypted.
    plaintext_threads: int


def _row_size(tables: Tables, table: Table) -> Expression:
    values = (
        c for c in table.c if isinstance(c.type, LargeBinary | tables.dialect.document_type) and not c.primary_key
    )
    return reduce(add, (tables.dialect.stored_size(value) for value in values))


def _per_thread(tables: Tables, extra: bool, one: bool) -> Any:
    parts = []
    for table in tables.official + ([tables.entries, tables.pieces] if extra else []):
        counts = (func.count() if table is counted else constant(0) for counted in (tables.checkpoints, tables.writes))
        totals = zip((*counts, func.sum(_row_size(tables, table))), ("checkpoints", "writes", "bytes"), strict=True)
        part = select(table.c.thread_id, *(total.label(name) for total, name in totals)).group_by(table.c.thread_id)
        parts.append(part.where(sql.in_thread(table)) if one else part)
    thread_id, *totals_by_table = union_all(*parts).subquery().c
    return select(thread_id, *(func.sum(total).label(total.name) for total in totals_by_table)).group_by(thread_id)


def _largest(tables: Tables, extra: bool) -> Any:
    row = _per_thread(tables, extra, False).subquery().c
    overall = func.count().over(), func.sum(row.checkpoints).over(), func.sum(row.bytes).over()
    largest = select(row.thread_id, row.checkpoints, row.bytes, *overall).order_by(row.bytes.desc(), row.thread_id)
    return largest.limit(sql.int_param("limit"))


def of_thread(conn: Connection, thread_id: str) -> Removed:
    found = conn.run(_per_thread, conn.has_extra_tables, True, thread=thread_id)
    checkpoints, writes, size = map(int, found[0][1:]) if found else (0, 0, 0)
    return Removed(len(found), checkpoints, writes, size)


def _channels(conn: Connection, thread_id: str) -> Counter[str]:
    index, sizes = ThreadIndex(conn, thread_id), Counter[str]()
    for by_channel in index.writes.values():
        sizes.update({channel: totals.size for channel, totals in by_channel.items()})
    for key, size in index.blob_sizes().items():
        sizes[key.channel] += size
    sizes.update(conn.backend.inline_sizes(thread_id))
    sizes.update(usage.piece_sizes(conn, thread_id))
    return sizes


def stats(db: Database, top: int) -> Stats:
    def read(conn: Connection) -> Stats:
        found = conn.run(_largest, conn.has_extra_tables, limit=top)
        largest = [ThreadSize(thread_id, int(count), int(size)) for thread_id, count, size, *_ in found]
        channels = [
            ChannelSize(thread.thread_id, channel, size)
            for thread in largest
            for channel, size in _channels(conn, thread.thread_id).items()
        ]
        channels.sort(key=lambda channel: (-channel.bytes, channel.thread_id, channel.channel))
        threads, checkpoints, size = map(int, found[0][3:]) if found else (0, 0, 0)
        return Stats(
            threads,
            checkpoints,
            size,
            conn.admin.disk_bytes(),
            largest,
            channels[:top],
            plaintext.count_threads(conn),
        )

    return db.snapshot(read)


def empty_log(db: Database, pacer: Pacer) -> bool:
    """False if a reader held on to SQLite's WAL for all of `busy_timeout`."""
    deadline = time.monotonic() + db.options.busy_timeout
    while (
        not (is_empty := pacer.write(lambda conn: conn.admin.empty_log(), atomic=False)) and time.monotonic() < deadline
    ):
        db.sleep(0.02)
    return is_empty


class Reclaimed(NamedTuple):
    """The bytes on the disk, SQLite's WAL included."""

    before: int
    after: int
    is_log_empty: bool

    @property
    def bytes(self) -> int:
        return max(0, self.before - self.after)


def reclaim(db: Database) -> Reclaimed:
    """Rewrite the tables without their free space and their orphaned pieces. Writers wait meanwhile."""

    def measure(conn: Connection) -> int:
        return conn.admin.disk_bytes()

    def rewrite(conn: Connection) -> int:
        before = measure(conn)
        conn.admin.reclaim()
        return before

    db.read(lambda conn: conn.admin.require_owner())
    orphans.remove_all(db, Pacer(db))
    before = db.write(rewrite, atomic=False)
    is_log_empty = empty_log(db, Pacer(db))
    return Reclaimed(before, db.read(measure), is_log_empty)
