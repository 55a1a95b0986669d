"""Deleting and copying whole threads."""

from typing import Any

from sqlalchemy import LargeBinary, Table, TableClause, Text, bindparam, case, cast, column, delete, func, select, text
from sqlalchemy.dialects import postgresql, sqlite

from langgraph_compat.errors import RefusedError
from langgraph_compat.storage import locks, sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire.records import COPIED


def _delete(tables: Tables, name: str) -> Any:
    table = _named(tables, name)
    return delete(table).where(sql.in_thread(table))


def _named(tables: Tables, name: str) -> Table:
    return next(table for table in (*tables.official, *tables.extra) if table.name == name)


def _copied_columns(tables: Tables) -> Any:
    """A table's columns, the application's included, but not those whose value belongs to one row alone."""
    if tables.postgres:
        query = """SELECT CAST(a.attname AS text) FROM pg_attribute a
            LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
            WHERE a.attrelid = to_regclass(:name) AND a.attnum > 0 AND NOT a.attisdropped
            AND a.attgenerated = '' AND a.attidentity = ''
            AND strpos(coalesce(pg_get_expr(d.adbin, d.adrelid), ''), 'nextval(') = 0
            AND NOT EXISTS (SELECT 1 FROM pg_index i
                JOIN pg_attribute t ON t.attrelid = i.indrelid AND t.attname = 'thread_id'
                WHERE i.indrelid = a.attrelid AND i.indisunique
                AND a.attnum = ANY(i.indkey) AND t.attnum <> ALL(i.indkey) AND (a.atthasdef OR i.indnkeyatts = 1))
            ORDER BY a.attnum"""
    else:
        query = """SELECT a.name FROM pragma_table_info(:name) a
            WHERE NOT (a.pk AND (SELECT max(pk) FROM pragma_table_info(:name)) = 1)
            AND NOT EXISTS (SELECT 1 FROM pragma_index_list(:name) i WHERE i."unique"
                AND (SELECT group_concat(name) FROM pragma_index_info(i.name)) = a.name)
            ORDER BY a.cid"""
    return text(query).bindparams(bindparam("name", type_=Text))


def _marked(tables: Tables, metadata: Any) -> Any:
    """Metadata that says it is a copy, if it names a run."""
    if tables.postgres:
        has_run = metadata.op("->>")(sql.constant("'run_id'")).is_not(None)
        return case((has_run, metadata.op("||")(sql.constant(f"'{{\"{COPIED}\": true}}'"))), else_=metadata)
    # Spliced as text: the official saver writes NaN, which SQLite's JSON functions reject.
    document = func.ltrim(cast(metadata, Text))
    has_run, is_marked = (func.instr(document, sql.constant(f"'\"{key}\"'")) for key in ("run_id", COPIED))
    marked = sql.constant(f"'{{\"{COPIED}\": true, '").op("||")(func.substr(document, sql.constant(2)))
    wanted = (has_run > sql.constant(0)) & (is_marked == sql.constant(0))
    return case((wanted, cast(marked, LargeBinary)), else_=metadata)


def _copy(tables: Tables, name: str, columns: tuple[str, ...]) -> Any:
    known = _named(tables, name)
    names = list(dict.fromkeys([*known.c.keys(), *columns]))
    table = TableClause(name, *map(column, names), schema=known.schema)
    values: dict[str, Any] = {**dict(table.c.items()), "thread_id": sql.text_param("target")}
    if known is tables.checkpoints:
        values["metadata"] = _marked(tables, table.c.metadata)
    source = select(*values.values()).where(sql.in_thread(table))
    insert: Any = (postgresql.insert if tables.postgres else sqlite.insert)(table)
    return insert.from_select(names, source).on_conflict_do_nothing()


def _ids(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, row.checkpoint_id).where(sql.in_thread(tables.checkpoints))


def take(store: Store, link: Link, thread_id: str) -> None:
    """Start changing a thread inside a write transaction: no other writer, and no holder that lost its lock."""
    link.check_not_shared(thread_id)
    rows(link).exclude_writers(thread_id)
    rows(link).check_holder(thread_id, locks.current_holder(store, thread_id))


def erase(link: Link, thread_id: str) -> None:
    """Delete every row of a thread. Call `take` first."""
    for table in link.thread_tables:
        link.run(_delete, table.name, thread=thread_id)


def delete_thread(store: Store, thread_id: str) -> None:
    def run(link: Link) -> None:
        take(store, link, thread_id)
        erase(link, thread_id)

    store.refresh()
    store.write(run)


def copy_thread(store: Store, source: str, target: str) -> None:
    def run(link: Link) -> None:
        for thread_id in sorted({source, target}):
            take(store, link, thread_id)
        originals = set(link.run(_ids, thread=source))
        if originals and not originals.issuperset(link.run(_ids, thread=target)):
            raise RefusedError(
                f"Thread {target!r} has checkpoints that {source!r} lacks, and a copy would mix the two "
                "histories. Copy to a new thread id, or delete the target first."
            )
        # Checkpoints go first, so whatever an official saver adds meanwhile, each has its values.
        for table in link.thread_tables:
            found = link.run(_copied_columns, name=sql.quoted(table) if link.tables.postgres else table.name)
            link.run(_copy, table.name, tuple(name for (name,) in found), thread=source, target=target)
        if not originals.issubset(link.run(_ids, thread=target)):
            raise RefusedError(
                f"A unique index that was added to the checkpoints table rejects the copies of {source!r}, so "
                "nothing was copied. Add thread_id to that index."
            )

    store.refresh()
    store.write(run)
