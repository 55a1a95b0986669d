"""A `Connection` over a SQLite connection that nobody else uses, and the way into async drivers from plain code."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from sqlalchemy.util import await_only

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Row


class Entered:
    """`async with`, from inside SQLAlchemy's greenlet bridge."""

    __slots__ = ("_manager",)

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return await_only(self._manager.__aenter__())

    def __exit__(self, *error: object) -> Any:
        return await_only(self._manager.__aexit__(*error))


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

    def abandon(self) -> None:
        super().abandon()
        self._cursor.close()  # a SELECT that was not fetched holds a snapshot

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        # A cursor of its own. It keeps the statement, and resets it once freed, though another thread is running it.
        self._cursor.connection.executemany(text, rows)
