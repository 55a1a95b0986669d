"""Deleting and copying whole threads."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Table, TableClause, column, delete, func, select

from langgraph_compat.db import locks, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import RefusedError
from langgraph_compat.wire.records import COPIED


def _delete(tables: Tables, name: str) -> Any:
    table = _named(tables, name)
    return delete(table).where(sql.in_thread(table))


def _delete_counting(tables: Tables, name: str) -> Any:
    return _delete(tables, name).returning(sql.constant(1))


def _count(tables: Tables, name: str) -> Any:
    table = _named(tables, name)
    return select(func.count()).select_from(table).where(sql.in_thread(table))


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
    conn.admin.check_no_strays(thread_id)
    conn.backend.exclude_writers(thread_id)
    conn.backend.check_holder(thread_id, locks.current_holder(db, thread_id))


def rows_open_to_others(conn: Connection, thread_id: str) -> dict[str, int]:
    """By table, the thread's rows that an official saver can add to despite `lock_for_update`."""
    tables = conn.backend.tables_open_to_others()
    return {table.name: conn.run(_count, table.name, thread=thread_id)[0][0] for table in tables}


def erase(conn: Connection, thread_id: str, expected: Mapping[str, int] | None = None) -> None:
    """Delete every row of a thread. Call `lock_for_update` first.

    It refuses if a table has other than the `expected` rows, so that a rewrite loses none that it has not read.
    """
    for table in conn.thread_tables:
        if expected is None or table.name not in expected:
            conn.run(_delete, table.name, thread=thread_id)
        elif len(conn.run(_delete_counting, table.name, thread=thread_id)) != expected[table.name]:
            raise RefusedError(
                f"Another saver wrote to thread {thread_id!r} while it was being rewritten, so it was left as it is. "
                "Run this again, when the thread rests if need be."
            )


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
            found = conn.admin.catalog(table, "copied columns")
            conn.run(_copy, table.name, tuple(name for (name,) in found), thread=source, target=target)
        if not originals.issubset(conn.run(_ids, thread=target)):
            raise RefusedError(
                f"A unique index that was added to the checkpoints table rejects the copies of {source!r}, so "
                "nothing was copied. Add thread_id to that index."
            )

    db.recheck_schema()
    db.write(run)
