"""Which threads a database has. Writes or a transcript without a checkpoint count as a thread too."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from sqlalchemy import LargeBinary, Table, cast, func, or_, select, union

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import constant
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire import whole
from langgraph_compat.wire.compact import tree

_IDS_AT_ONCE = 1000


def _holding(tables: Tables, has_extra_tables: bool) -> list[Table]:
    return [tables.checkpoints, tables.writes, *([tables.transcripts] if has_extra_tables else [])]


def _ids(tables: Tables, has_extra_tables: bool, resumes: bool) -> Any:
    def first(ids: sql.Expression) -> Any:
        later = select(ids).where(ids > sql.text_param("after")) if resumes else select(ids)
        return later.distinct().order_by(ids).limit(constant(_IDS_AT_ONCE))

    each = [select(first(table.c.thread_id).subquery()) for table in _holding(tables, has_extra_tables)]
    return first(union(*each).subquery().c.thread_id)


def _next_ids(after: str | None, link: Link) -> list[str]:
    return [row[0] for row in link.run(_ids, link.has_extra_tables, after is not None, after=after)]


def thread_ids(store: Store, wanted: Iterable[str] | None = None) -> Iterator[str]:
    """Every thread's id, or the `wanted` ones once all of them are known to exist."""
    if wanted is not None:
        chosen = list(dict.fromkeys([wanted] if isinstance(wanted, str) else map(str, wanted)))
        for thread_id in chosen:
            if not store.call(partial(store.read, partial(has_thread, thread_id=thread_id))):
                raise no_thread(store, thread_id)
        yield from chosen
        return
    after = None
    while page := store.call(partial(store.read, partial(_next_ids, after))):
        yield from page
        after = page[-1]


def no_thread(store: Store, thread_id: str) -> InvalidInputError:
    return InvalidInputError(
        f"{store.connector.description} has no thread {thread_id!r}. `langgraph-compat threads` lists the ids."
    )


def _any_row(table: Table, *tests: sql.Expression) -> sql.Expression:
    return select(constant(1)).where(sql.in_thread(table), *tests).exists()


def _has_thread(tables: Tables, has_extra_tables: bool) -> Any:
    return select(or_(*map(_any_row, _holding(tables, has_extra_tables))))


def has_thread(link: Link, thread_id: str) -> bool:
    try:
        storable = "\0" not in thread_id.encode().decode()
    except UnicodeError:
        storable = False
    return storable and bool(link.run(_has_thread, link.has_extra_tables, thread=thread_id)[0][0])


def _is_compact(tables: Tables) -> Any:
    tag, row = constant(f"'{tree.TAG}'"), tables.checkpoints.c
    if tables.postgres:
        values = _any_row(tables.blobs, tables.blobs.c.type == tag)
    else:
        is_apart = row.type == constant(f"'{whole.APART_TAG}'")
        values = _any_row(
            tables.checkpoints, is_apart, func.instr(row.checkpoint, cast(tag, LargeBinary)) > constant(0)
        )
    return select(or_(values, _any_row(tables.writes, tables.writes.c.type == tag)))


def is_compact(link: Link, thread_id: str) -> bool:
    """Whether any of the thread is in the compact layout."""
    return link.has_extra_tables and bool(link.run(_is_compact, thread=thread_id)[0][0])
