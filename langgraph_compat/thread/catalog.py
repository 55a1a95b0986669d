"""Which threads a database holds, without decoding their state."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from sqlalchemy import Table, func, or_, select, union

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError

_PAGE = 500


def _thread_ids(tables: Tables, extra: bool, resumes: bool) -> Any:
    pages = []
    for table in tables.official + (tables.extra if extra else []):
        page = select(table.c.thread_id).distinct().order_by(table.c.thread_id).limit(constant(_PAGE))
        pages.append(select((page.where(table.c.thread_id > sql.text_param("after")) if resumes else page).subquery()))
    return union(*pages).order_by("thread_id").limit(constant(_PAGE))


def all_thread_ids(db: Database) -> Iterator[str]:
    """Every thread with a row in any table, even if it has no checkpoint."""

    def page_after(after: str | None, conn: Connection) -> list[str]:
        return [row[0] for row in conn.run(_thread_ids, conn.has_extra_tables, after is not None, after=after)]

    page = db.read(partial(page_after, None))
    while page:
        yield from page
        page = db.read(partial(page_after, page[-1]))


def thread_ids(db: Database, wanted: Iterable[str] | None = None) -> Iterator[str]:
    """Every thread's id, or the `wanted` ones once all of them are known to exist."""
    if wanted is not None:
        chosen = distinct_ids(wanted)
        for thread_id in chosen:
            require(db, thread_id)
        yield from chosen
        return
    listed = all_thread_ids(db)
    while (found := db.call(lambda: next(listed, None))) is not None:
        yield found


def distinct_ids(given: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys([given] if isinstance(given, str) else map(str, given))


def require(db: Database, thread_id: str) -> None:
    if not db.call(lambda: db.read(lambda conn: has_thread(conn, thread_id))):
        raise InvalidInputError(
            f"{db.connector.description} has no thread {thread_id!r}. `langgraph-compat threads` lists the ids."
        )


def _count_checkpoints(tables: Tables, of_all: bool) -> Any:
    counted = select(func.count()).select_from(tables.checkpoints)
    return counted if of_all else counted.where(tables.dialect.one_of(tables.checkpoints.c.thread_id, "threads"))


def count_checkpoints(db: Database, wanted: Iterable[str] | None) -> int:
    listed = None if wanted is None else sql.json_text(list(thread_ids(db, wanted)))
    return int(
        db.call(lambda: db.read(lambda conn: conn.run(_count_checkpoints, wanted is None, threads=listed)))[0][0]
    )


def _any_row(table: Table, *tests: Expression) -> Expression:
    return select(constant(1)).where(sql.in_thread(table), *tests).exists()


def _presence(tables: Tables, has_extra_tables: bool) -> Any:
    records = [tables.checkpoints, tables.writes, *([tables.transcripts] if has_extra_tables else [])]
    others = [table for table in tables.official + (tables.extra if has_extra_tables else []) if table not in records]
    return select(or_(*map(_any_row, records)), or_(constant("FALSE"), *map(_any_row, others)))


def look(conn: Connection, thread_id: str) -> tuple[bool, bool]:
    """Whether the thread exists, and whether blobs or pieces are stored under its id, which can outlast it."""
    if not conn.backend.can_store(thread_id):
        return False, False
    [(exists, has_values)] = conn.run(_presence, conn.has_extra_tables, thread=thread_id)
    return bool(exists), bool(has_values)


def has_thread(conn: Connection, thread_id: str) -> bool:
    return look(conn, thread_id)[0]


def _starting_with(tables: Tables) -> Any:
    thread_id, start = tables.checkpoints.c.thread_id, sql.text_param("start")
    return select(thread_id).distinct().where(func.substr(thread_id, constant(1), func.length(start)) == start)


def ids_starting_with(start: str, conn: Connection) -> set[str]:
    return {row[0] for row in conn.run(_starting_with, start=start)} if conn.backend.can_store(start) else set()


def _count_threads(tables: Tables) -> Any:
    return select(func.count()).select_from(select(tables.checkpoints.c.thread_id).distinct().subquery())


def count_threads(conn: Connection) -> int:
    return int(conn.run(_count_threads)[0][0])
