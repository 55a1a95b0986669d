"""Using an application's SQLite connection, on which it may insert, commit or roll back at any moment."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from sqlalchemy.util import await_only

from langgraph_compat.backends.sqlite.backend import SqliteBackend
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.connector import InterruptedTransactionError, despite_interruptions
from langgraph_compat.db.lent import LentConnector
from langgraph_compat.db.sql import Row

T = TypeVar("T")

_AS_IT_IS = nullcontext()


class _StopBackupError(Exception):
    pass


def _has_written(connection: sqlite3.Connection) -> bool:
    """Whether the open transaction holds a change. Only a backup tells, by finding its source busy."""

    def stop(status: int, *_: int) -> None:
        statuses.append(status)
        raise _StopBackupError

    statuses: list[int] = []
    with closing(sqlite3.connect(":memory:")) as scratch, closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        for _, name, _ in cursor.execute("PRAGMA database_list").fetchall():
            with suppress(_StopBackupError):
                connection.backup(scratch, pages=1, progress=stop, name=name)
    return sqlite3.SQLITE_BUSY in statuses


class LentSqliteConnection(Connection):
    is_shared_with_threads = True
    _is_writing = _has_joined = False
    _own_changes = _changes_before = 0
    _unfinished: sqlite3.Cursor | None = None

    def __init__(self, connection: sqlite3.Connection, cursor: Any = None) -> None:
        self._connection = connection
        self._cursor = connection.cursor() if cursor is None else cursor
        # An application's cursor may have been made for one request alone.
        self.shares_commits = self._owns_cursor = cursor is None
        self._autocommit = getattr(connection, "autocommit", None)
        self.inherited = self.in_callers_transaction = self._has_callers_work()

    def _has_callers_work(self) -> bool:
        # With `autocommit=False` a transaction is always open.
        return self._connection.in_transaction and (self._autocommit is not False or _has_written(self._connection))

    def renew_snapshot(self) -> None:
        """A transaction that is always open would keep this connection's reads in the past."""
        if self._autocommit is False and not self.inherited and not self._has_callers_work():
            self._connection.commit()

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        cursor = self._cursor
        if self._is_writing and not self._connection.in_transaction:
            raise InterruptedTransactionError
        factory, cursor.row_factory = cursor.row_factory, None
        try:
            cursor.execute(text, args)
            rows: list[Row] = cursor.fetchall()
        finally:
            # No call here, since an interrupt would make our own rows look like another thread's.
            cursor.row_factory = factory
            self._own_changes += cursor.rowcount if cursor.rowcount > 0 else 0
        return rows

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        if self._is_writing and not self._connection.in_transaction:
            raise InterruptedTransactionError
        try:
            self._cursor.executemany(text, rows)
        finally:
            self._own_changes += self._cursor.rowcount if self._cursor.rowcount > 0 else 0

    def abandon(self) -> None:
        super().abandon()
        if self._owns_cursor:
            with suppress(sqlite3.Error):
                self._cursor.close()  # a SELECT that was not fetched holds a snapshot

    def _control(self, statement: str) -> bool:
        """False if another thread has begun or ended the transaction first."""
        try:
            self._cursor.execute(statement)
        except sqlite3.OperationalError as error:
            if not any(words in str(error) for words in ("within a transaction", "no transaction", "no such savep")):
                raise
            return False
        return True

    @contextmanager
    def _between_transactions(self) -> Iterator[None]:
        if self._connection.in_transaction:
            self._control("COMMIT")
        try:
            yield
        finally:
            self._reopen()

    def _reopen(self) -> None:
        if self._autocommit is False and not self._connection.in_transaction:
            self._control("BEGIN")

    def execute_between_transactions(self, text: str) -> None:
        """Another thread's open transaction is committed, as by each of our writes."""
        while True:
            try:
                with self._between_transactions():
                    self._cursor.execute(text)
                return
            except sqlite3.OperationalError as error:
                if "inside a transaction" not in str(error):
                    raise

    def address(self) -> str | None:
        return self.admin.file() or None

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        """Commits the application's work, as the official `setup()` does."""
        with self._between_transactions():
            self.inherited = self.in_callers_transaction = False
            yield

    def _start(self, write: bool) -> None:
        """An open transaction is committed with our write, as by the official savers, and never rolled back."""
        connection = self._connection
        if not write:
            # An unfinished SELECT holds a snapshot, as a transaction would, without drawing other threads' work in.
            self._unfinished = connection.cursor()
            self._unfinished.execute("SELECT 1 FROM sqlite_master")
            return
        self._has_joined, self._changes_before = self._has_callers_work(), connection.total_changes
        self._is_writing, self._own_changes = True, 0
        if not self._has_joined:
            with self._between_transactions() if self._autocommit is False else _AS_IT_IS:
                self._has_joined = not self._control("BEGIN IMMEDIATE")
        self._control("SAVEPOINT compat")

    def _keep(self, write: bool) -> None:
        if write and not self._control("RELEASE SAVEPOINT compat"):
            raise InterruptedTransactionError
        if write and not (self._has_joined and self._autocommit is True) and not self._control("COMMIT"):
            raise InterruptedTransactionError
        self._leave()

    def _undo(self) -> None:
        with suppress(sqlite3.Error):
            if self._is_writing and self._connection.in_transaction:
                self._roll_back()
        self._leave()

    def _leave(self) -> None:
        if self._unfinished is not None:
            self._unfinished.close()
        elif self._autocommit is False:
            with suppress(sqlite3.Error):
                self._reopen()
        self._is_writing, self._unfinished = False, None

    def _roll_back(self) -> None:
        other_changes = self._connection.total_changes - self._changes_before - self._own_changes
        if other_changes > 0 and self.is_shared_with_threads and not self._has_side_effects():
            return  # the thread that made them ends the transaction
        if self._has_joined:
            self._control("ROLLBACK TO SAVEPOINT compat")
            self._control("RELEASE SAVEPOINT compat")
        else:
            self._control("ROLLBACK")

    def _has_side_effects(self) -> bool:
        """Whether our own statements can change more rows than they report."""
        found = self._connection.execute(
            "SELECT 1 FROM sqlite_master WHERE (type = 'trigger' AND tbl_name IN ('checkpoints', 'writes')) "
            "OR (type = 'table' AND (sql LIKE '%REFERENCES%checkpoints%' OR sql LIKE '%REFERENCES%writes%'))"
        )
        return bool(found.fetchall())


def borrow_sqlite(connection: sqlite3.Connection, cursor: Any = None) -> Iterator[LentSqliteConnection]:
    """For a context manager to `yield from`, so that it ends before the lock around it does."""
    conn = LentSqliteConnection(connection, cursor)
    conn.renew_snapshot()
    try:
        yield conn
    except BaseException:
        conn.abandon()
        raise
    finally:
        with suppress(sqlite3.Error):
            conn.renew_snapshot()


def _run_on(connection: sqlite3.Connection, operation: Callable[[Connection], T], *, is_shared: bool = True) -> T:
    conn = LentSqliteConnection(connection)
    conn.is_shared_with_threads = is_shared
    conn.renew_snapshot()
    try:
        return operation(conn)
    except BaseException:
        conn.abandon()
        raise
    finally:
        with suppress(sqlite3.Error):
            conn.renew_snapshot()


async def _job(connection: Any, operation: Callable[[Connection], T]) -> T:
    """Run `operation` as one job of an aiosqlite connection, so that no other request's statement falls inside."""
    # `aiosqlite.connect()` starts its thread only when awaited, which the official saver does for its caller.
    if getattr(connection, "_thread", connection).ident is None:
        await connection
    run = partial(_run_on, connection._conn, operation, is_shared=False)
    result: T = await connection._execute(copy_context().run, run)
    return result


class _ServedConnection(Connection):
    """Its statements run in one job that stays on the aiosqlite connection's thread until it is returned."""

    def __init__(self) -> None:
        self.requests: SimpleQueue[tuple[Callable[[Connection], Any], Future[Any]] | None] = SimpleQueue()
        self.started: Future[bool] = Future()

    def serve(self, conn: Connection) -> None:
        self.started.set_result(conn.inherited)
        while (request := self.requests.get()) is not None:
            operation, result = request
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(operation(conn))
                except BaseException as error:
                    result.set_exception(error)

    def _ask(self, operation: Callable[[Connection], T]) -> T:
        result: Future[T] = Future()
        self.requests.put((operation, result))
        return await_only(asyncio.wrap_future(result))

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        return self._ask(lambda conn: conn.execute(text, args))

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        self._ask(lambda conn: conn.execute_many(text, rows))

    def _start(self, write: bool) -> None:
        self._ask(lambda conn: conn._start(write))

    def _keep(self, write: bool) -> None:
        self._ask(lambda conn: conn._keep(write))

    def _undo(self) -> None:
        self._ask(lambda conn: conn._undo())


def _borrow_aiosqlite(connection: Any) -> Iterator[Connection]:
    """For work that streams."""
    conn = _ServedConnection()
    job = asyncio.ensure_future(_job(connection, conn.serve))
    try:
        either: list[asyncio.Future[Any]] = [job, asyncio.wrap_future(conn.started)]
        await_only(asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))
        if job.done():
            job.result()
        conn.inherited = conn.in_callers_transaction = conn.started.result()
        yield conn
    finally:
        conn.requests.put(None)
        await_only(job)


class LentSqliteConnector(LentConnector):
    backend = SqliteBackend

    def __init__(self, connection: Any) -> None:
        # A connection holds no file lock until it is used.
        super().__init__(connection, not isinstance(connection, sqlite3.Connection), None)

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        self.check_process()
        with self.lock.take(self.is_async):
            yield from (_borrow_aiosqlite if self.is_async else borrow_sqlite)(self.connection)

    def run(self, operation: Callable[[Connection], T], *, write: bool, brief: bool = False) -> T:
        self.check_process()
        if self.is_async:
            return await_only(_job(self.connection, operation))
        with self.lock.take(False):
            return despite_interruptions(partial(_run_on, self.connection, operation))

    def is_in_memory(self) -> bool:
        if self.is_async:
            return False
        return not any(row[2] for row in LentSqliteConnection(self.connection).execute("PRAGMA database_list"))
