"""Which threads a database holds, without decoding their state."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from sqlalchemy import and_, case, func, select, union

from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import Query
from langgraph_compat.storage.sql import constant
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire import ids, whole
from langgraph_compat.wire.records import INTERRUPT, UNFINISHED_WRITES, Stored

_PAGE = 500


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    thread_id: str
    # When the newest checkpoint was made. None if neither its id nor its `ts` tells.
    last_activity: datetime | None
    # Those of subgraphs included.
    checkpoints: int
    # Whether the latest checkpoint has an unanswered `interrupt()`. A static breakpoint stores no mark.
    interrupted: bool


def _threads(tables: Tables, comparison: str | None) -> Any:
    row = tables.checkpoints.c
    root_id = case((row.checkpoint_ns == constant("''"), row.checkpoint_id))
    grouped = select(
        row.thread_id,
        func.count().label("count"),
        func.max(row.checkpoint_id).label("id"),
        func.max(root_id).label("root"),
    ).group_by(row.thread_id)
    if comparison is not None:
        grouped = grouped.where(row.thread_id.op(comparison)(sql.text_param("thread")))
    page = grouped.order_by(row.thread_id).limit(sql.int_param("limit")).subquery("page")
    write = tables.writes.c
    unfinished = write.channel.in_([constant(f"'{name}'") for name in UNFINISHED_WRITES])
    is_interrupt = write.channel == constant(f"'{INTERRUPT}'")
    waiting_task = (
        select(write.task_id)
        .where(
            write.thread_id == page.c.thread_id,
            write.checkpoint_ns == constant("''"),
            write.checkpoint_id == page.c.root,
        )
        .group_by(write.task_id)
        .having(and_(_count(is_interrupt) > constant(0), _count(~unfinished) == constant(0)))
    )
    return select(page.c.thread_id, page.c.id, page.c["count"], waiting_task.exists()).order_by(page.c.thread_id)


def _count(condition: Any) -> Any:
    return func.count(case((condition, constant(1))))


def _activity(link: Link, thread_id: str, checkpoint_id: str) -> datetime | None:
    if (seconds := ids.time_of(checkpoint_id)) is not None:
        return datetime.fromtimestamp(seconds, UTC)
    for record in rows(link).load(rows(link).find(Query(thread_id, None, checkpoint_id), None, 1)[0]):
        if not isinstance(checkpoint := whole.split(record.checkpoint), Stored):
            try:
                made = datetime.fromisoformat(checkpoint.ts)
            except ValueError:
                return None
            return made if made.tzinfo else made.replace(tzinfo=UTC)
    return None


def _infos(link: Link, comparison: str | None, thread_id: str | None, limit: int) -> list[ThreadInfo]:
    return [
        ThreadInfo(found, _activity(link, found, checkpoint_id), count, bool(waiting))
        for found, checkpoint_id, count, waiting in link.run(_threads, comparison, thread=thread_id, limit=limit)
    ]


def list_threads(link: Link, after: str | None, limit: int) -> list[ThreadInfo]:
    """In the database's order of thread ids, which an index has, so that a page costs the same at any size."""
    return _infos(link, None if after is None else ">", after, limit)


def thread_info(link: Link, thread_id: str) -> ThreadInfo | None:
    return next(iter(_infos(link, "=", thread_id, 1)), None)


def all_threads(store: Store) -> Iterator[ThreadInfo]:
    page = store.read(lambda link: list_threads(link, None, _PAGE))
    while page:
        yield from page
        page = store.read(partial(list_threads, after=page[-1].thread_id, limit=_PAGE))


def _thread_ids(tables: Tables, extra: bool, resumes: bool) -> Any:
    pages = []
    for table in tables.official + (tables.extra if extra else []):
        page = select(table.c.thread_id).distinct().order_by(table.c.thread_id).limit(constant(_PAGE))
        pages.append(select((page.where(table.c.thread_id > sql.text_param("after")) if resumes else page).subquery()))
    return union(*pages).order_by("thread_id").limit(constant(_PAGE))


def all_thread_ids(store: Store) -> Iterator[str]:
    """Every thread with a row in any table, even if it has no checkpoint."""

    def page_after(after: str | None, link: Link) -> list[str]:
        return [row[0] for row in link.run(_thread_ids, link.has_extra_tables, after is not None, after=after)]

    page = store.read(partial(page_after, None))
    while page:
        yield from page
        page = store.read(partial(page_after, page[-1]))
