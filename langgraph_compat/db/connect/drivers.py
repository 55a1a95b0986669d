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


_MOST_CURSORS = 64


class PsycopgConnection(Connection):
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        # One for each statement, since a cursor keeps its adapters only while it repeats the same one.
        self._cursors: dict[str, Any] = {}

    def _new_cursor(self, text: str) -> Any:
        import psycopg
        from psycopg.rows import tuple_row

        if len(self._cursors) >= _MOST_CURSORS:
            self._cursors.clear()
        return self._cursors.setdefault(text, psycopg.RawCursor(self._connection, row_factory=tuple_row))

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        cursor = self._cursors.get(text) or self._new_cursor(text)
        try:
            cursor.execute(text, args or None, prepare=None if args else False, binary=True)
            rows: list[Row] = cursor.fetchall() if cursor.pgresult.nfields else []
            cursor.pgresult.clear()
        finally:
            cursor._query = None  # the cursor outlives the call, and would keep its parameters
        return rows

    def close(self) -> None:
        self._connection.close()


class SqliteConnection(Connection):
    shares_commits = True

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._cursor = connection.cursor()

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        # A statement gives up the GIL several times, and waits for a running graph each time. These do so once.
        cursor = self._cursor
        if text == "COMMIT" and cursor.connection.in_transaction:
            cursor.connection.commit()
        elif text == "BEGIN IMMEDIATE" and not cursor.connection.in_transaction:
            cursor.executescript(text)
        else:
            return cursor.execute(text, args).fetchall()
        return []

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        self._cursor.executemany(text, rows)
