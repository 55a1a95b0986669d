"""What retention knows of a thread without decoding its state: its age and its size."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import func, select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.thread.thread import Thread

_PAGE = 500


class Activity(NamedTuple):
    thread_id: str
    # When the newest checkpoint was made. None if neither its id nor its `ts` tells.
    last_activity: datetime | None
    # The number of checkpoints, including those of subgraphs.
    checkpoints: int

    def is_idle(self, since: datetime | None) -> bool:
        return since is not None and self.last_activity is not None and self.last_activity < since


def _activities(tables: Tables, comparison: str | None) -> Any:
    row = tables.checkpoints.c
    page = select(row.thread_id, func.max(row.checkpoint_id), func.count())
    if comparison is not None:
        page = page.where(row.thread_id.op(comparison)(sql.text_param("thread")))
    return page.group_by(row.thread_id).order_by(row.thread_id).limit(sql.int_param("limit"))


def _page(comparison: str | None, thread_id: str | None, limit: int, conn: Connection) -> list[Activity]:
    return [
        Activity(found, Thread(conn, found).checkpoint_time(None, newest_id), count)
        for found, newest_id, count in conn.run(_activities, comparison, thread=thread_id, limit=limit)
    ]


def of_thread(conn: Connection, thread_id: str) -> Activity | None:
    return next(iter(_page("=", thread_id, 1, conn)), None)


def of_all_threads(db: Database) -> Iterator[Activity]:
    """Pages follow the index on thread ids, so a page costs the same in a database of any size."""
    page = db.read(partial(_page, None, None, _PAGE))
    while page:
        yield from page
        page = db.read(partial(_page, ">", page[-1].thread_id, _PAGE))
