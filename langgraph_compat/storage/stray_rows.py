"""Pieces and transcripts that release 0.1.0 stored in another schema than their checkpoints.

It found each table by the search path, so tenants could share its own tables. What a schema's checkpoints use is
copied, not moved: another tenant's thread of the same id may use the same rows.
"""

import logging
from typing import Any

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.storage import piece_rows, sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.tables import Tables, tables_for
from langgraph_compat.wire import codec
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.records import Stored

logger = logging.getLogger("langgraph_compat")

# Another schema off the search path that has its own checkpoints is another tenant's, and holds nothing of ours.
_OTHER_SCHEMAS = """
SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = 'compat_pieces' AND nspname <> $1::text
    AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(pg_class.oid, 'SELECT')
    AND (nspname = ANY (current_schemas(false)) OR NOT EXISTS (
        SELECT FROM pg_class AS own WHERE own.relname = 'checkpoints' AND own.relnamespace = pg_namespace.oid))"""
_LONGEST_POINTER = 4096


def bring_home(link: Link) -> None:
    """Call it inside a write transaction, on a current schema. Repeating it is harmless."""
    home = link.tables
    for (schema,) in link.execute(_OTHER_SCHEMAS, (home.schema,)):
        other = tables_for(True, schema)
        for thread_id in _shared_ids(link, other.pieces):
            _copy_pieces(link, other, thread_id)
        for thread_id in _shared_ids(link, other.transcripts):
            _copy_transcripts(link, other, thread_id)


def _shared_ids(link: Link, table: Any) -> list[str]:
    ours = sql.quoted(link.tables.checkpoints)
    found = link.execute(
        f"SELECT thread_id FROM (SELECT DISTINCT thread_id FROM {sql.quoted(table)}) AS theirs "
        f"WHERE EXISTS (SELECT FROM {ours} AS ours WHERE ours.thread_id = theirs.thread_id)"
    )
    return [thread_id for (thread_id,) in found]


def _values(link: Link, thread_id: str, table: Any, condition: str) -> list[Stored]:
    statement = f"SELECT type, blob FROM {sql.quoted(table)} WHERE thread_id = $1::text AND {condition}"
    return [Stored(*row) for row in link.execute(statement, (thread_id,))]


def _copy(link: Link, source: Any, target: Any, condition: str, *args: Any) -> None:
    columns = ", ".join(target.c.keys())
    link.execute(
        f"INSERT INTO {sql.quoted(target)} ({columns}) SELECT {columns} FROM {sql.quoted(source)} "
        f"WHERE thread_id = $1::text AND {condition} ON CONFLICT DO NOTHING",
        args,
    )


def _copy_pieces(link: Link, other: Tables, thread_id: str) -> None:
    home, by_height = link.tables, [set[bytes]() for _ in range(tree.MAX_HEIGHT + 1)]
    for table in (home.blobs, home.writes):
        for value in _values(link, thread_id, table, f"type = '{tree.TAG}'"):
            try:
                if isinstance(head := tree.read_head(value.data), tree.Head):
                    by_height[head.height].update(tree.ids_in(head.top))
            except DamagedDataError:
                logger.warning("Thread %r has a damaged value; `langgraph-compat verify` lists it", thread_id)
    for height in range(tree.MAX_HEIGHT, -1, -1):
        if ids := list(by_height[height]):
            _copy(link, other.pieces, home.pieces, "piece_id = ANY ($2::bytea[])", thread_id, ids)
            for children in piece_rows.fetch(link, thread_id, ids).values() if height else ():
                by_height[height - 1].update(tree.ids_in(children))


def _copy_transcripts(link: Link, other: Tables, thread_id: str) -> None:
    home = link.tables
    statement = f"SELECT transcript_id, parent_transcript_id FROM {sql.quoted(other.transcripts)}"
    parents: dict[str, str | None] = dict(link.execute(f"{statement} WHERE thread_id = $1::text", (thread_id,)))
    wanted: set[str] = set()
    for stored in _values(link, thread_id, home.blobs, f"octet_length(blob) < {_LONGEST_POINTER}"):
        try:
            value = tree.peek(stored)
            pointer = codec.transcript_ref(value)
        except DamagedDataError:
            continue
        if isinstance(value, Stored) and not codec.is_readable(value.tag):
            wanted.update(parents)  # without the key, any value may be a pointer
        current = pointer[0] if pointer else None
        while current is not None and current not in wanted:
            wanted.add(current)
            current = parents.get(current)
    for source, target in (other.transcripts, home.transcripts), (other.entries, home.entries):
        _copy(link, source, target, "transcript_id = ANY ($2::text[])", thread_id, sorted(wanted))
