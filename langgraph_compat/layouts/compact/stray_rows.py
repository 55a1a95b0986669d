"""Pieces and transcripts that release 0.1.0 stored in another schema than their checkpoints.

It found each table by the search path, so tenants could share its own tables. What a schema's checkpoints use is
copied, not moved: another tenant's thread of the same id may use the same rows.
"""

import logging
from collections.abc import Iterator
from typing import Any

from langgraph_compat.db import piece_queries, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import codec, compact
from langgraph_compat.wire.records import Serialized

logger = logging.getLogger("langgraph_compat")

_LONGEST_POINTER = 4096
_PAGE = 5000


def bring_home(conn: Connection) -> None:
    """Call it inside a write transaction, on a current schema. Repeating it is harmless."""
    others = conn.admin.schemas_with_strays()
    if not others or not conn.execute(f"SELECT 1 FROM {sql.quoted(conn.tables.checkpoints)} LIMIT 1"):
        return
    for other in others:
        for thread_id in _shared_ids(conn, other.pieces):
            _copy_pieces(conn, other, thread_id)
        for thread_id in _shared_ids(conn, other.transcripts):
            _copy_transcripts(conn, other, thread_id)


def _shared_ids(conn: Connection, table: Any) -> Iterator[str]:
    """Without a join, which Citus refuses between tables that are not distributed together."""
    theirs, ours = (
        f"SELECT DISTINCT thread_id FROM {sql.quoted(source)}" for source in (table, conn.tables.checkpoints)
    )
    in_order = f"ORDER BY thread_id LIMIT {_PAGE}"
    page = conn.execute(f"{theirs} {in_order}")
    while ids := [thread_id for (thread_id,) in page]:
        yield from (row[0] for row in conn.execute(f"{ours} WHERE thread_id = ANY ($1::text[])", (ids,)))
        page = conn.execute(f"{theirs} WHERE thread_id > $1::text {in_order}", (ids[-1],))


def _values(conn: Connection, thread_id: str, table: Any, condition: str) -> list[Serialized]:
    statement = f"SELECT type, blob FROM {sql.quoted(table)} WHERE thread_id = $1::text AND {condition}"
    return [Serialized(*row) for row in conn.execute(statement, (thread_id,))]


def _copy(conn: Connection, source: Any, target: Any, condition: str, *args: Any) -> None:
    columns = ", ".join(target.c.keys())
    conn.execute(
        f"INSERT INTO {sql.quoted(target)} ({columns}) SELECT {columns} FROM {sql.quoted(source)} "
        f"WHERE thread_id = $1::text AND {condition} ON CONFLICT DO NOTHING",
        args,
    )


def _copy_pieces(conn: Connection, other: Tables, thread_id: str) -> None:
    home, by_height = conn.tables, [set[bytes]() for _ in range(compact.MAX_HEIGHT + 1)]
    for table in (home.blobs, home.writes):
        for value in _values(conn, thread_id, table, f"type IN {compact.TAGS}"):
            try:
                if isinstance(head := compact.read_head(value.data), compact.Head):
                    for height, top in enumerate(head.tops):
                        by_height[height].update(top)
            except DamagedDataError:
                logger.warning("Thread %r has a damaged value; `langgraph-compat verify` lists it", thread_id)
    for height in range(compact.MAX_HEIGHT, -1, -1):
        if ids := list(by_height[height]):
            _copy(conn, other.pieces, home.pieces, "piece_id = ANY ($2::bytea[])", thread_id, ids)
            for node, children in piece_queries.fetch(conn, thread_id, ids).items() if height else ():
                by_height[height - 1].update(compact.ids_in(children, len(node)))


def _is_another_tenants(conn: Connection, other: Tables, thread_id: str) -> bool:
    """Whether a schema off the search path has a thread of this id itself."""
    checkpoints = sql.quoted(other.checkpoints)
    [(is_separate,)] = conn.execute(
        "SELECT $1::text <> ALL (current_schemas(false)) AND has_table_privilege(to_regclass($2::text), 'SELECT')",
        (other.schema, checkpoints),
    )
    statement = f"SELECT 1 FROM {checkpoints} WHERE thread_id = $1::text LIMIT 1"
    return bool(is_separate and conn.execute(statement, (thread_id,)))


def _copy_transcripts(conn: Connection, other: Tables, thread_id: str) -> None:
    home = conn.tables
    statement = f"SELECT transcript_id, parent_transcript_id FROM {sql.quoted(other.transcripts)}"
    parents: dict[str, str | None] = dict(conn.execute(f"{statement} WHERE thread_id = $1::text", (thread_id,)))
    wanted: set[str] = set()
    may_be_ours = not _is_another_tenants(conn, other, thread_id)
    for stored in _values(conn, thread_id, home.blobs, f"octet_length(blob) < {_LONGEST_POINTER}"):
        try:
            value = compact.peek(stored)
            pointer = codec.transcript_ref(value)
        except DamagedDataError:
            continue
        if isinstance(value, Serialized) and not codec.is_readable(value.tag) and may_be_ours:
            wanted.update(parents)  # without the key, any value may be a pointer
        current = pointer[0] if pointer else None
        while current is not None and current not in wanted:
            wanted.add(current)
            current = parents.get(current)
    for source, target in (other.transcripts, home.transcripts), (other.entries, home.entries):
        _copy(conn, source, target, "transcript_id = ANY ($2::text[])", thread_id, sorted(wanted))
