"""Compact pieces and transcripts that outlived their checkpoints, because something else deleted those.

An application's own SQL and the official savers know only the official tables. A piece or a transcript entry is
stored in the transaction of the row that uses it, so under the thread's lock, one that no row uses is garbage.
"""

import logging
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from sqlalchemy import select, union

from langgraph_compat.db import claims, piece_queries, sql, transcript_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, SchemaError
from langgraph_compat.layouts.compact import usage
from langgraph_compat.maintenance import batches, pruning, removal, threads
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.wire import ids
from langgraph_compat.wire.records import BlobKey

logger = logging.getLogger("langgraph_compat.retention")

# Writes can arrive before their checkpoint. Those that have waited this long are left over from a deleted one.
LONGEST_WAIT = 24 * 3600.0
_PAGE = 1000


def _with_extra_rows(tables: Tables, resumes: bool) -> Any:
    pages = []
    for table in tables.pieces, tables.transcripts:
        page = select(table.c.thread_id).distinct().order_by(table.c.thread_id).limit(sql.constant(_PAGE))
        pages.append(select((page.where(table.c.thread_id > sql.text_param("after")) if resumes else page).subquery()))
    return union(*pages).order_by("thread_id").limit(sql.constant(_PAGE))


def _with_checkpoints(tables: Tables) -> Any:
    thread_id = tables.checkpoints.c.thread_id
    return select(thread_id).where(tables.dialect.one_of(thread_id, "threads")).distinct()


def candidates(db: Database) -> Iterator[tuple[str, bool]]:
    """Each thread that has pieces or transcripts, and whether it has a checkpoint."""

    def read(after: str | None, conn: Connection) -> list[tuple[str, bool]]:
        page = conn.run(_with_extra_rows, after is not None, after=after) if conn.has_extra_tables else []
        live = conn.run(_with_checkpoints, threads=sql.json_text([row[0] for row in page])) if page else []
        found = {row[0] for row in live}
        return [(row[0], row[0] in found) for row in page]

    page = db.read(partial(read, None))
    while page:
        yield from page
        page = db.read(partial(read, page[-1][0])) if len(page) == _PAGE else []


def _remove(conn: Connection, thread_id: str, budget: int, dry_run: bool) -> tuple[Removed, bool]:
    """What goes in one batch, and whether more is left."""
    conn.admin.check_no_strays(thread_id)
    index = ThreadIndex(conn, thread_id)
    # Row-level security may hide another tenant's checkpoints and still show their pieces.
    if not index.checkpoints and conn.admin.find_place(conn.tables.schema).secured:
        return Removed(), False
    since = time.time() - LONGEST_WAIT
    loose = [a for a in index.writes if a not in index.checkpoints and (ids.time_of(a.checkpoint_id) or since) < since]
    writes = [totals for address in loose for totals in index.writes[address].values()]
    # Only compact blobs: another one that nothing names yet may be an official writer's next.
    compact_blobs = {row for row, *_ in conn.backend.compact_values(thread_id) if isinstance(row, BlobKey)}
    unnamed = compact_blobs.difference(*(entry.blobs for entry in index.checkpoints.values()))
    blobs = [size for key, size in index.blob_sizes().items() if key in unnamed] if unnamed else []
    unused = usage.unused_pieces(conn, thread_id, dict.fromkeys(loose, ()), unnamed)
    ordered, unordered = pruning.from_the_top(unused)
    count = pruning.fitting((size + batches.ROW_BYTES for size in ordered.values()), budget)
    pieces = dict([*ordered.items()][:count]) | unordered
    transcripts = transcript_queries.in_thread(conn, thread_id)
    size = removal.trim_transcripts(index, transcripts, list(index.checkpoints), dry_run=dry_run)
    if not dry_run:
        removal.remove_writes(index, loose)
        conn.backend.remove_blobs(thread_id, unnamed)
        piece_queries.remove(conn, thread_id, pieces)
    size += sum(pieces.values()) + sum(blobs) + sum(totals.size for totals in writes)
    return Removed(writes=sum(totals.rows for totals in writes), bytes=size), count < len(ordered)


def remove(db: Database, thread_id: str, pacer: batches.Pacer, *, dry_run: bool = False) -> Removed:
    def batch(conn: Connection) -> tuple[Removed, bool]:
        threads.lock_for_update(db, conn, thread_id)
        return _remove(conn, thread_id, pacer.budget, dry_run=False)

    total, has_more = Removed(), True
    try:
        found, _ = db.snapshot(lambda conn: _remove(conn, thread_id, sys.maxsize, dry_run=True))
        if dry_run or found == total:
            return found
        while has_more:
            removed, has_more = pacer.write(batch)
            total += removed
    except (DamagedDataError, SchemaError) as error:
        logger.warning("Thread %r keeps its unused pieces and transcripts, if it has any: %s", thread_id, error)
    return total


def remove_all(db: Database, pacer: batches.Pacer) -> None:
    pacer.write(claims.remove_orphans)
    for thread_id, _ in candidates(db):
        remove(db, thread_id, pacer)
