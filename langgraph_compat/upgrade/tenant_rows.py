"""Pieces and transcripts that release 0.1.0 stored in another schema than their checkpoints.

It found each table by the search path, so tenants could share its own tables. What a schema's checkpoints use is
copied, not moved: another tenant's thread of the same id may use the same rows.
"""

import logging
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Table

from langgraph_compat.db import piece_queries, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.tables import Tables, tables_for
from langgraph_compat.errors import DamagedDataError, SchemaError
from langgraph_compat.wire import codec, compact
from langgraph_compat.wire.records import Serialized

logger = logging.getLogger("langgraph_compat")

_LONGEST_POINTER = 4096
_PAGE = 5000
# Only tables that release 0.1.0 made can hold strays, whether or not they are on the search path of this role.
_OTHER_SCHEMAS = """
SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = 'compat_pieces' AND nspname <> $1::text
    AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(pg_class.oid, 'SELECT')
    AND (nspname = ANY (current_schemas(false))
        OR obj_description(to_regclass(quote_ident(nspname) || '.compat_schema_version'), 'pg_class') IS NULL)"""
# Schemas that have checkpoints and none of our tables, so that release 0.1.0 may have used these instead.
_GUESTS = """
SELECT nspname::text, has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(pg_class.oid, 'SELECT')
FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = 'checkpoint_blobs' AND relkind IN ('r', 'p')
    AND obj_description(to_regclass(quote_ident($1::text) || '.compat_schema_version'), 'pg_class') IS NULL
    AND has_table_privilege(relowner, to_regclass(quote_ident($1::text) || '.compat_pieces'), 'INSERT')
    AND NOT EXISTS (
        SELECT FROM pg_class AS own WHERE own.relname = 'compat_pieces' AND own.relnamespace = pg_namespace.oid)"""
_CHECKED_MARK = "langgraph-compat migrate checked these tables"
# Whether release 0.1.0 made our tables and `migrate` has not run on them since, and whether this role owns them.
_UNCHECKED = """
SELECT obj_description(oid, 'pg_class') IS NULL
    AND obj_description(to_regclass(quote_ident($1::text) || '.compat_schema_version'), 'pg_class') IS NULL,
    pg_has_role(relowner, 'USAGE')
FROM pg_class WHERE oid = to_regclass(quote_ident($1::text) || '.compat_pieces')"""


def check_no_strays(conn: Connection, thread_id: str) -> None:
    """Refuse to change a thread whose rows in our own tables may be those of another schema's thread."""
    if not conn.has_extra_tables or (conn.schema and conn.schema.hosts_no_strays.is_set()):
        return
    guests = conn.execute(_GUESTS, (conn.tables.schema,))
    if not guests and conn.schema:
        conn.schema.hosts_no_strays.set()

    def has_rows(table: Table) -> bool:
        statement = f"SELECT 1 FROM {sql.quoted(table)} WHERE thread_id = $1::text LIMIT 1"
        return bool(conn.execute(statement, (thread_id,)))

    if guests and (has_rows(conn.tables.pieces) or has_rows(conn.tables.transcripts)):
        for schema, is_readable in guests:
            if not is_readable or has_rows(tables_for(conn.tables.backend, schema).blobs):
                raise SchemaError(
                    f"Schema {schema!r} may keep parts of its own thread {thread_id!r} in the tables of "
                    f"{conn.tables.schema!r}, as release 0.1.0 did, and they could be lost. Run `langgraph-compat "
                    f"migrate DB --schema {schema}` first."
                )


def is_unchecked(conn: Connection, schema: str) -> bool:
    return bool(conn.execute(_UNCHECKED, (schema,))[0][0])


def note_migrated(conn: Connection) -> None:
    """Record that the owner ran `migrate` here, and so vouches that this schema's threads are nowhere else."""
    if conn.execute(_UNCHECKED, (conn.tables.schema,)) == [(True, True)]:
        conn.execute(f"COMMENT ON TABLE {sql.quoted(conn.tables.pieces)} IS '{_CHECKED_MARK}'")


def bring_home(conn: Connection) -> None:
    """Call it inside a write transaction, on a current schema. Repeating it is harmless."""
    others = [tables_for(conn.tables.backend, name) for (name,) in conn.execute(_OTHER_SCHEMAS, (conn.tables.schema,))]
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
