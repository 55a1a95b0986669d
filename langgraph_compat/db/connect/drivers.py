"""A `Connection` over a connection that nobody else uses, and the way into async drivers from plain code."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy.util import await_only

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects.base import Row


@contextmanager
def entered(manager: Any) -> Iterator[Any]:
    """`async with`, from inside SQLAlchemy's greenlet bridge."""
    value = await_only(manager.__aenter__())
    try:
        yield value
    except BaseException as error:
        if not await_only(manager.__aexit__(type(error), error, error.__traceback__)):
            raise
    else:
        await_only(manager.__aexit__(None, None, None))


class PsycopgConnection(Connection):
    def __init__(self, connection: Any) -> None:
        import psycopg
        from psycopg.rows import tuple_row

        self._cursor: Any = psycopg.RawCursor(connection, row_factory=tuple_row)

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        cursor = self._cursor
        cursor.execute(text, args or None, prepare=None if args else False, binary=True)
        rows: list[Row] = cursor.fetchall() if cursor.pgresult.nfields else []
        cursor.pgresult.clear()  # the cursor outlives the call
        return rows


class SqliteConnection(Connection):
    def __init__(self, connection: sqlite3.Connection, autocommits: bool = False) -> None:
        self.autocommits = autocommits
        self._cursor = connection.cursor()

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        return self._cursor.execute(text, args).fetchall()

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        self._cursor.executemany(text, rows)
