"""What retention knows of a thread without decoding its state: its age, its size and whether it waits."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import and_, case, func, select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.sql import constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.thread.thread import Thread
from langgraph_compat.wire.records import INTERRUPT, UNFINISHED_WRITES

_PAGE = 500


class Activity(NamedTuple):
    thread_id: str
    # When the newest checkpoint was made. None if neither its id nor its `ts` tells.
    last_activity: datetime | None
    # The number of checkpoints, including those of subgraphs.
    checkpoints: int
    # Whether the latest checkpoint has an unanswered `interrupt()`. A static breakpoint stores no such write.
    interrupted: bool

    def is_idle(self, since: datetime | None) -> bool:
        return since is not None and self.last_activity is not None and self.last_activity < since


def _activities(tables: Tables, comparison: str | None) -> Any:
    """The subqueries hang off the table itself, since Citus joins nothing to a subquery that has a limit."""
    row, write, root = tables.checkpoints.c, tables.writes.c, tables.checkpoints.alias("root").c
    thread, top = sql.text_param("thread") if comparison == "=" else row.thread_id, constant("''")
    root_id = select(func.max(root.checkpoint_id)).where(root.thread_id == thread, root.checkpoint_ns == top)
    unfinished = write.channel.in_([constant(f"'{name}'") for name in UNFINISHED_WRITES])
    is_interrupt = write.channel == constant(f"'{INTERRUPT}'")
    waiting_task = (
        select(write.task_id)
        .where(
            write.thread_id == thread,
            write.checkpoint_ns == top,
            write.checkpoint_id == root_id.correlate(tables.checkpoints).scalar_subquery(),
        )
        .group_by(write.task_id)
        .having(and_(_count(is_interrupt) > constant(0), _count(~unfinished) == constant(0)))
    )
    page = select(row.thread_id, func.max(row.checkpoint_id), func.count(), waiting_task.exists())
    if comparison is not None:
        page = page.where(row.thread_id.op(comparison)(sql.text_param("thread")))
    return page.group_by(row.thread_id).order_by(row.thread_id).limit(sql.int_param("limit"))


def _count(condition: Any) -> Any:
    return func.count(case((condition, constant(1))))


def _page(comparison: str | None, thread_id: str | None, limit: int, conn: Connection) -> list[Activity]:
    return [
        Activity(found, Thread(conn, found).checkpoint_time(None, newest_id), count, bool(waiting))
        for found, newest_id, count, waiting in conn.run(_activities, comparison, thread=thread_id, limit=limit)
    ]


def of_thread(conn: Connection, thread_id: str) -> Activity | None:
    return next(iter(_page("=", thread_id, 1, conn)), None)


def of_all_threads(db: Database) -> Iterator[Activity]:
    """Pages follow the index on thread ids, so a page costs the same in a database of any size."""
    page = db.read(partial(_page, None, None, _PAGE))
    while page:
        yield from page
        page = db.read(partial(_page, ">", page[-1].thread_id, _PAGE))
