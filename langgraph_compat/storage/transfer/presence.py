"""Which threads a database has. Writes or a transcript without a checkpoint count as a thread too."""

from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import LargeBinary, Table, cast, func, or_, select

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import constant
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.tables import Tables
from langgraph_compat.storage.upkeep import catalog
from langgraph_compat.wire import whole
from langgraph_compat.wire.compact import tree


def thread_ids(store: Store, wanted: Iterable[str] | None = None) -> Iterator[str]:
    """Every thread's id, or the `wanted` ones once all of them are known to exist."""
    if wanted is not None:
        chosen = distinct_ids(wanted)
        for thread_id in chosen:
            require(store, thread_id)
        yield from chosen
        return
    listed = catalog.all_thread_ids(store)
    while (found := store.call(lambda: next(listed, None))) is not None:
        yield found


def distinct_ids(given: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys([given] if isinstance(given, str) else map(str, given))


def require(store: Store, thread_id: str) -> None:
    if not store.call(lambda: store.read(lambda link: has_thread(link, thread_id))):
        raise InvalidInputError(
            f"{store.connector.description} has no thread {thread_id!r}. `langgraph-compat threads` lists the ids."
        )


def _count(tables: Tables, of_all: bool) -> Any:
    counted = select(func.count()).select_from(tables.checkpoints)
    return counted if of_all else counted.where(sql.one_of(tables, tables.checkpoints.c.thread_id, "threads"))


def count_checkpoints(store: Store, wanted: Iterable[str] | None) -> int:
    listed = None if wanted is None else sql.json_text(list(thread_ids(store, wanted)))
    return int(store.call(lambda: store.read(lambda link: link.run(_count, wanted is None, threads=listed)))[0][0])


def _any_row(table: Table, *tests: sql.Expression) -> sql.Expression:
    return select(constant(1)).where(sql.in_thread(table), *tests).exists()


def _presence(tables: Tables, has_extra_tables: bool) -> Any:
    records = [tables.checkpoints, tables.writes, *([tables.transcripts] if has_extra_tables else [])]
    others = [table for table in tables.official + (tables.extra if has_extra_tables else []) if table not in records]
    return select(or_(*map(_any_row, records)), or_(constant("FALSE"), *map(_any_row, others)))


def look(link: Link, thread_id: str) -> tuple[bool, bool]:
    """Whether there is such a thread, and whether there are values under its id, which can outlast it."""
    is_storable = thread_id == thread_id.encode(errors="replace").decode()
    if not is_storable or (link.tables.postgres and "\0" in thread_id):
        return False, False
    [(exists, has_values)] = link.run(_presence, link.has_extra_tables, thread=thread_id)
    return bool(exists), bool(has_values)


def has_thread(link: Link, thread_id: str) -> bool:
    return look(link, thread_id)[0]


def _layout(tables: Tables, has_extra_tables: bool) -> Any:
    tag, row = constant(f"'{tree.TAG}'"), tables.checkpoints.c
    if tables.postgres:
        values = _any_row(tables.blobs, tables.blobs.c.type == tag)
    else:
        is_apart = row.type == constant(f"'{whole.APART_TAG}'")
        has_tag = func.instr(row.checkpoint, cast(tag, LargeBinary)) > constant(0)
        values = _any_row(tables.checkpoints, is_apart, has_tag)
    exists = _presence(tables, has_extra_tables).selected_columns[0]
    return select(exists, or_(values, _any_row(tables.writes, tables.writes.c.type == tag)))


def is_compact(link: Link, thread_id: str) -> bool | None:
    """Whether any of the thread is in the compact layout. None if there is no such thread."""
    [(exists, compact)] = link.run(_layout, link.has_extra_tables, thread=thread_id)
    return bool(compact) if exists else None
