"""Using an application's psycopg connection: through its own cursors, and with its settings as they are."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy.util import await_only

from langgraph_compat.db import sql
from langgraph_compat.db.connect.drivers import entered
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects.base import Row
from langgraph_compat.db.dialects.postgres import POSTGRES, isolation
from langgraph_compat.db.tables import tables_for
from langgraph_compat.errors import RefusedError

# How long a write waits for another request to end its transaction on a shared connection.
_PATIENCE = 1.0
_RAW_CURSORS = psycopg.RawCursor, psycopg.AsyncRawCursor
_CLIENT_CURSORS = psycopg.ClientCursor, psycopg.AsyncClientCursor
_AS_IT_IS = nullcontext()

_borrowed: ContextVar[tuple["BorrowedPsycopgConnection", ...]] = ContextVar("langgraph_compat_borrowed", default=())


def _done(result: Any) -> Any:
    return result


def current_borrow(connection: Any) -> "BorrowedPsycopgConnection | None":
    """How the calling context has borrowed this connection, if it has."""
    return next((conn for conn in _borrowed.get() if conn.connection is connection and conn.is_open), None)


def is_in_block(connection: Any) -> bool:
    """Whether a `with connection.transaction()` is open, which commits when it ends."""
    return bool(getattr(connection, "_num_transactions", 0))


class _HeldLock:
    """Stands in for a connection's lock while we hold it: open to the holder, closed to everyone else.

    psycopg locks a connection for one statement. Another request's statement between two of ours would be
    committed or rolled back with them.
    """

    def __init__(self, lock: Any, conn: "BorrowedPsycopgConnection") -> None:
        self._lock, self._conn = lock, conn
        self._passes = 0

    def _lets_through(self) -> bool:
        is_holder = self._conn.is_open and self._conn in _borrowed.get()
        self._passes += is_holder
        return is_holder

    def _was_let_through(self) -> bool:
        was_holder = self._passes > 0 and self._conn in _borrowed.get()
        self._passes -= was_holder
        return was_holder

    def __enter__(self) -> None:
        if not self._lets_through():
            self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        if not self._was_let_through():
            self._lock.__exit__(*error)

    async def __aenter__(self) -> None:
        if not self._lets_through():
            await self._lock.__aenter__()

    async def __aexit__(self, *error: object) -> None:
        if not self._was_let_through():
            await self._lock.__aexit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


class BorrowedPsycopgConnection(Connection):
    def __init__(self, connection: Any, cursor: Any = None) -> None:
        """`cursor` is one that the application made for us. It gets it back as it was."""
        self.connection, self.is_open = connection, False
        self.tables = tables_for(POSTGRES, None)
        self._is_async = isinstance(connection, psycopg.AsyncConnection)
        self.wait: Callable[[Any], Any] = await_only if self._is_async else _done
        self.enter: Callable[[Any], Any] = entered if self._is_async else _done
        self._is_given = cursor is not None
        self._cursor = cursor

    @property
    def is_idle(self) -> bool:
        return bool(self.connection.pgconn.transaction_status == TransactionStatus.IDLE)

    def claim(self) -> None:
        """A streamed transaction makes each of its calls in a new context."""
        if self not in (borrowed := _borrowed.get()):
            _borrowed.set((*(conn for conn in borrowed if conn.is_open), self) if borrowed else (self,))

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        self.claim()
        if self._cursor is None:
            self._cursor = self.connection.cursor(row_factory=tuple_row)
        cursor = self._cursor
        params: Any = args or None
        if args and not isinstance(cursor, _RAW_CURSORS):
            text, params = sql.in_format_style(text), sql.by_number(args)
        binary = not isinstance(cursor, _CLIENT_CURSORS)
        with self._as_tuples() if self._is_given else _AS_IT_IS:
            with self.synced():
                self.wait(cursor.execute(text, params, prepare=None if args else False, binary=binary))
            rows: list[Any] = self.wait(cursor.fetchall()) if cursor.pgresult.nfields else []
        # A wrapper around the cursor need not pass the row factory on.
        is_mapped = rows and type(rows[0]) is not tuple and isinstance(rows[0], Mapping)
        return [tuple(row.values()) for row in rows] if is_mapped else rows

    @contextmanager
    def _as_tuples(self) -> Iterator[None]:
        factory, self._cursor.row_factory = self._cursor.row_factory, tuple_row
        try:
            yield
        finally:
            self._cursor.row_factory = factory

    def synced(self) -> AbstractContextManager[Any]:
        """Leaving a nested pipeline syncs it, and only a sync commits."""
        return self.enter(self.connection.pipeline()) if self.connection.pgconn.pipeline_status else _AS_IT_IS

    def sleep(self, seconds: float) -> None:
        await_only(asyncio.sleep(seconds)) if self._is_async else time.sleep(seconds)

    def _begin(self, write: bool) -> None:
        if self.connection.autocommit:
            return super()._begin(write)
        self.finish(commit=True)
        self.execute(f"SET TRANSACTION {isolation(write)}")  # psycopg sends the BEGIN

    def _end(self, *, commit: bool) -> None:
        self.claim()
        with self.synced():
            self.wait(self.connection.commit() if commit else self.connection.rollback())

    def finish(self, *, commit: bool) -> None:
        if not self.is_idle:
            self._end(commit=commit)

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        # A transaction that a pool or `_cursor` began for this borrow alone may end early.
        if self.inherited and not (self.in_callers_transaction or is_in_block(self.connection)):
            self.finish(commit=True)
            self.inherited = False
        if self.connection.autocommit or self.inherited:
            yield
            return
        # There is no other way to VACUUM, and nobody else can use the connection meanwhile.
        self.finish(commit=True)
        self.wait(self.connection.set_autocommit(True))
        try:
            yield
        finally:
            with suppress(psycopg.Error):  # a broken connection takes no setting
                self.wait(self.connection.set_autocommit(False))

    @contextmanager
    def opened(self, *, is_shared: bool) -> Iterator[None]:
        connection, earlier = self.connection, _borrowed.get()
        # An open pipeline has a reference of its own to the lock, and would wait for us for ever.
        holds = is_shared and not connection.pgconn.pipeline_status and current_borrow(connection) is None
        lock = connection.lock
        while isinstance(lock, _HeldLock):
            lock = lock._lock
        with self.enter(lock) if holds else nullcontext():
            self.is_open = True
            self.claim()
            if holds:
                connection.lock = _HeldLock(lock, self)
            try:
                yield
            finally:
                self.is_open = False
                _borrowed.set(earlier)
                if holds:
                    connection.lock = lock

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """End whatever transaction the block leaves open."""
        try:
            yield
        except BaseException:
            with suppress(Exception):
                self.finish(commit=False)
            raise
        self.finish(commit=True)

    def settle(self) -> None:
        """Bring the connection's transaction status up to date."""
        if self.connection.closed:
            self.execute("SELECT 1")  # raises the driver's own error
        # A pipeline that has given results without a sync looks idle, while the server is inside a transaction.
        with self.synced():
            pass


def _nobody_would_commit() -> RefusedError:
    return RefusedError(
        "The connection has no autocommit and is inside a transaction, so a checkpoint would not be "
        "saved. Connect with autocommit=True, commit first, or use `with conn.transaction():` to "
        "make checkpoints part of your transaction."
    )


@contextmanager
def borrow_shared(connection: Any, write: bool) -> Iterator[BorrowedPsycopgConnection]:
    """On a connection that other requests use too."""
    conn, deadline = BorrowedPsycopgConnection(connection), time.monotonic() + _PATIENCE
    while True:
        with conn.opened(is_shared=True):
            conn.settle()
            conn.inherited = conn.in_callers_transaction = not conn.is_idle
            if not (conn.inherited and write) or connection.autocommit or is_in_block(connection):
                with nullcontext() if conn.inherited else conn.finishing():
                    yield conn
                return
        if time.monotonic() > deadline:
            raise _nobody_would_commit()
        conn.sleep(0.005)


@contextmanager
def borrow_pooled(connection: Any) -> Iterator[BorrowedPsycopgConnection]:
    """On a connection that is ours until we return it. A transaction is one that the pool began for this borrow."""
    conn = BorrowedPsycopgConnection(connection)
    with conn.opened(is_shared=False):
        conn.settle()
        conn.inherited = not conn.is_idle
        conn.in_callers_transaction = is_in_block(connection)
        with nullcontext() if conn.in_callers_transaction else conn.finishing():
            yield conn


@contextmanager
def borrow_cursor(cursor: Any) -> Iterator[BorrowedPsycopgConnection]:
    """On a cursor from an application's `_cursor`, whose settings may last only as long as its transaction."""
    connection = cursor.connection
    conn, outer = BorrowedPsycopgConnection(connection, cursor), current_borrow(connection)
    is_ours_outside = outer is not None and (outer.in_transaction or outer.inherited)
    with conn.opened(is_shared=True):
        is_implicit = connection.autocommit and not (is_in_block(connection) or is_ours_outside)
        if connection.pgconn.pipeline_status and is_implicit:
            # Our first sync would end the pipeline's implicit transaction, and with it a tenant set there.
            with conn.finishing():
                conn.wait(connection.execute("BEGIN"))
                conn.inherited = True
                yield conn
            return
        conn.settle()
        conn.inherited = not conn.is_idle
        conn.in_callers_transaction = conn.inherited if outer is None else outer.in_callers_transaction
        with nullcontext() if conn.inherited else conn.finishing():
            yield conn
