"""A `Link` over each driver's connection. Async drivers are awaited through SQLAlchemy's greenlet bridge."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from sqlalchemy.util import await_only

from langgraph_compat.errors import RefusedError
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import Row

_IDLE = 0  # libpq's PQTRANS_IDLE


def _done(result: Any) -> Any:
    return result


@contextmanager
def entered(manager: Any) -> Iterator[Any]:
    """`async with`, from inside the greenlet bridge."""
    value = await_only(manager.__aenter__())
    try:
        yield value
    except BaseException as error:
        if not await_only(manager.__aexit__(type(error), error, error.__traceback__)):
            raise
    else:
        await_only(manager.__aexit__(None, None, None))


class PsycopgLink(Link):
    def __init__(self, connection: Any) -> None:
        import psycopg
        from psycopg.rows import tuple_row

        is_async = isinstance(connection, psycopg.AsyncConnection)
        self.connection = connection
        self.wait: Callable[[Any], Any] = await_only if is_async else _done
        self._enter: Callable[[Any], Any] = entered if is_async else _done
        cursor_type: Any = psycopg.AsyncRawCursor if is_async else psycopg.RawCursor
        self._cursor = cursor_type(connection, row_factory=tuple_row)

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        cursor = self._cursor
        prepare = None if args else False
        if self.connection.pgconn.pipeline_status:
            # Leaving a nested pipeline syncs it, and only a sync commits.
            with self._enter(self.connection.pipeline()):
                self.wait(cursor.execute(text, args or None, prepare=prepare, binary=True))
        else:
            self.wait(cursor.execute(text, args or None, prepare=prepare, binary=True))
        rows: list[Row] = self.wait(cursor.fetchall()) if cursor.pgresult.nfields else []
        cursor.pgresult.clear()  # the cursor can outlive the call
        return rows

    def flush_pipeline(self) -> None:
        if self.connection.pgconn.pipeline_status and self.connection.pgconn.transaction_status != _IDLE:
            with self._enter(self.connection.pipeline()):
                pass


@contextmanager
def psycopg_link(connection: Any, write: bool) -> Iterator[Link]:
    link = PsycopgLink(connection)
    if connection.closed:
        link.execute("SELECT 1")  # raises the driver's own error
    link.flush_pipeline()
    link.inherited = connection.pgconn.transaction_status != _IDLE
    if link.inherited and write and not (connection.autocommit or getattr(connection, "_num_transactions", 0)):
        raise RefusedError(
            "The connection has no autocommit and is inside a transaction, so a checkpoint would not be "
            "saved. Connect with autocommit=True, commit first, or use `with conn.transaction():` to "
            "make checkpoints part of your transaction."
        )
    if link.inherited or connection.autocommit:
        yield link
        return
    link.wait(connection.set_autocommit(True))
    try:
        yield link
    finally:
        with suppress(Exception):  # a broken connection takes no setting
            link.wait(connection.set_autocommit(False))


class _AsyncpgLink(Link):
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        return [tuple(row) for row in await_only(self._connection.fetch(text, *args))]


@contextmanager
def asyncpg_link(connection: Any, write: bool) -> Iterator[Link]:
    yield _AsyncpgLink(connection)


class SqliteLink(Link):
    def __init__(self, connection: sqlite3.Connection, autocommits: bool = False) -> None:
        self.autocommits = autocommits
        self._cursor = connection.cursor()
        self._cursor.row_factory = None

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        return self._cursor.execute(text, args).fetchall()

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        self._cursor.executemany(text, rows)


class _AiosqliteLink(Link):
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        if self._connection.row_factory is None:
            return list(await_only(self._connection.execute_fetchall(text, args)))
        cursor = await_only(self._connection.cursor())
        cursor.row_factory = None
        await_only(cursor.execute(text, args))
        return list(await_only(cursor.fetchall()))

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        await_only(self._connection.executemany(text, rows))


@contextmanager
def _committing(link: Link, connection: Any, write: bool, wait: Callable[[Any], Any]) -> Iterator[Link]:
    """Commit an open transaction with our write, as the official SQLite savers do."""
    link.inherited = connection.in_transaction
    yield link
    # With `autocommit=False` a transaction is always open, and would pin reads to an old snapshot.
    if link.inherited and (write or getattr(connection, "autocommit", None) is False):
        wait(connection.commit())


def sqlite_link(connection: sqlite3.Connection, write: bool) -> AbstractContextManager[Link]:
    return _committing(SqliteLink(connection), connection, write, _done)


def aiosqlite_link(connection: Any, write: bool) -> AbstractContextManager[Link]:
    # `aiosqlite.connect()` starts its thread only when awaited, which the official saver does for its caller.
    if getattr(connection, "_thread", connection).ident is None:
        await_only(connection)
    return _committing(_AiosqliteLink(connection), connection, write, await_only)


LINKS: dict[str, Callable[[Any, bool], AbstractContextManager[Link]]] = {
    "psycopg": psycopg_link,
    "psycopg_async": psycopg_link,
    "asyncpg": asyncpg_link,
    "pysqlite": sqlite_link,
    "aiosqlite": aiosqlite_link,
}
