"""Deleting and copying whole threads."""

from typing import Any

from sqlalchemy import Table, TableClause, column, delete, select

from langgraph_compat.db import locks, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import RefusedError
from langgraph_compat.wire.records import COPIED


def _delete(tables: Tables, name: str) -> Any:
    table = _named(tables, name)
    return delete(table).where(sql.in_thread(table))


def _named(tables: Tables, name: str) -> Table:
    return next(table for table in (*tables.official, *tables.extra) if table.name == name)


def _copy(tables: Tables, name: str, columns: tuple[str, ...]) -> Any:
    known = _named(tables, name)
    names = list(dict.fromkeys([*known.c.keys(), *columns]))
    table = TableClause(name, *map(column, names), schema=known.schema)
    values: dict[str, Any] = {**dict(table.c.items()), "thread_id": sql.text_param("target")}
    if known is tables.checkpoints:
        values["metadata"] = tables.dialect.with_json_flag(table.c.metadata, COPIED, if_has="run_id")
    source = select(*values.values()).where(sql.in_thread(table))
    insert: Any = tables.dialect.insert(table)
    return insert.from_select(names, source).on_conflict_do_nothing()


def _ids(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, row.checkpoint_id).where(sql.in_thread(tables.checkpoints))


def lock_for_update(db: Database, conn: Connection, thread_id: str) -> None:
    """Start changing a thread inside a write transaction: no other writer, and no holder that lost its lock."""
    conn.check_not_shared(thread_id)
    conn.dialect.check_no_strays(conn, thread_id)
    conn.checkpoints.exclude_writers(thread_id)
    conn.checkpoints.check_holder(thread_id, locks.current_holder(db, thread_id))


def erase(conn: Connection, thread_id: str) -> None:
    """Delete every row of a thread. Call `lock_for_update` first."""
    for table in conn.thread_tables:
        conn.run(_delete, table.name, thread=thread_id)


def copy_thread(db: Database, source: str, target: str) -> None:
    def run(conn: Connection) -> None:
        for thread_id in sorted({source, target}):
            lock_for_update(db, conn, thread_id)
        originals = set(conn.run(_ids, thread=source))
        if originals and not originals.issuperset(conn.run(_ids, thread=target)):
            raise RefusedError(
                f"Thread {target!r} has checkpoints that {source!r} lacks, and a copy would mix the two "
                "histories. Copy to a new thread id, or delete the target first."
            )
        # Checkpoints go first, so whatever an official saver adds meanwhile, each has its values.
        for table in conn.thread_tables:
            found = conn.dialect.catalog(conn, table, "copied columns")
            conn.run(_copy, table.name, tuple(name for (name,) in found), thread=source, target=target)
        if not originals.issubset(conn.run(_ids, thread=target)):
            raise RefusedError(
                f"A unique index that was added to the checkpoints table rejects the copies of {source!r}, so "
                "nothing was copied. Add thread_id to that index."
            )

    db.recheck_schema()
    db.write(run)
