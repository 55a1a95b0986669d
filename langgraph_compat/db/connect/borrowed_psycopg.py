"""Using an application's psycopg connection: with its settings as they are, and through any cursors of its own."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy.util import await_only

from langgraph_compat.db import sql
from langgraph_compat.db.connect import libpq
from langgraph_compat.db.connect.drivers import Entered
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects.base import Row
from langgraph_compat.db.dialects.postgres import POSTGRES, isolation
from langgraph_compat.db.tables import tables_for
from langgraph_compat.errors import RefusedError

# How long a write waits for another request to end its transaction on a shared connection.
_PATIENCE = 1.0
_RAW_CURSORS = psycopg.RawCursor, psycopg.AsyncRawCursor
_CLIENT_CURSORS = psycopg.ClientCursor, psycopg.AsyncClientCursor
_STOCK: dict[type, type[Any]] = {psycopg.Connection: psycopg.Cursor, psycopg.AsyncConnection: psycopg.AsyncCursor}
_AS_IT_IS = nullcontext()

_borrowed: ContextVar[tuple["BorrowedPsycopgConnection", ...]] = ContextVar("langgraph_compat_borrowed", default=())

_statements = WeakKeyDictionary[Any, libpq.Statements | None]()


def _done(result: Any) -> Any:
    return result


def _is_psycopgs(method: object) -> bool:
    return type(method) is FunctionType and method.__globals__["__name__"].startswith("psycopg.")


def _direct(connection: Any) -> libpq.Statements | None:
    """The way around its cursors, unless the application could tell: it has its own kind, or has patched psycopg's."""
    kind = type(connection)
    if not (
        (cursor := _STOCK.get(kind)) is connection.cursor_factory
        and _is_psycopgs(cursor.execute)
        and _is_psycopgs(kind.cursor)
        and "cursor" not in vars(connection)
        and connection.pgconn.parameter_status(b"client_encoding") == b"UTF8"
    ):
        return None
    try:
        return _statements[connection]
    except KeyError:
        # psycopg deallocates every statement after a rollback, and then empties this list of its own.
        names = getattr(getattr(connection, "_prepared", None), "_names", None)
        return _statements.setdefault(connection, libpq.Statements(names) if isinstance(names, dict) else None)


def current_borrow(connection: Any) -> "BorrowedPsycopgConnection | None":
    """How the calling context has borrowed this connection, if it has."""
    for conn in _borrowed.get():
        if conn.connection is connection and conn.is_open:
            return conn
    return None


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
    tables = tables_for(POSTGRES, None)
    is_open = False
    # Whether `close` ends whatever transaction is left open.
    ends_transaction = False
    _lock: Any = None

    def __init__(self, connection: Any, cursor: Any = None) -> None:
        """`cursor` is one that the application made for us. It gets it back as it was."""
        self.connection = connection
        self._is_async = isinstance(connection, psycopg.AsyncConnection)
        self.wait: Callable[[Any], Any] = await_only if self._is_async else _done
        self.enter: Callable[[Any], Any] = Entered if self._is_async else _done
        self._is_given = cursor is not None
        self._cursor = cursor

    @property
    def is_idle(self) -> bool:
        return bool(self.connection.pgconn.transaction_status == TransactionStatus.IDLE)

    @property
    def commits_each_statement(self) -> bool:  # type: ignore[override]
        pgconn = self.connection.pgconn
        return bool(self.connection.autocommit) and not (pgconn.transaction_status or pgconn.pipeline_status)

    def claim(self) -> None:
        """A streamed transaction makes each of its calls in a new context."""
        if self not in (borrowed := _borrowed.get()):
            _borrowed.set((*(conn for conn in borrowed if conn.is_open), self) if borrowed else (self,))

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        self.claim()
        if args and self.commits_each_statement and not self._is_given and (sent := _direct(self.connection)):
            try:
                with _AS_IT_IS if self._lock is not None else self.enter(self.connection.lock):
                    return sent.execute(self.connection, text, args)
            except psycopg.Error as error:
                if error.sqlstate not in libpq.LOST_TRACK:
                    raise
                # Someone drops statements behind psycopg's back. Its own cursors at least fail as the application's do.
                _statements[self.connection] = None
        if (cursor := self._cursor) is None:
            cursor = self._cursor = self.connection.cursor(row_factory=tuple_row)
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

    def open(self, *, is_shared: bool) -> None:
        """Until `close`. Other users of a shared connection wait meanwhile."""
        connection = self.connection
        # An open pipeline has a reference of its own to the lock, and would wait for us for ever.
        if is_shared and not connection.pgconn.pipeline_status and current_borrow(connection) is None:
            lock = connection.lock
            while type(lock) is _HeldLock:
                lock = lock._lock
            await_only(lock.__aenter__()) if self._is_async else lock.__enter__()
            self._lock, connection.lock = lock, _HeldLock(lock, self)
        self._earlier, self.is_open = _borrowed.get(), True
        self.claim()

    def close(self, *, failed: bool) -> None:
        try:
            if self.ends_transaction and failed:
                with suppress(Exception):
                    self.finish(commit=False)
            elif self.ends_transaction:
                self.finish(commit=True)
        finally:
            self.is_open = False
            _borrowed.set(self._earlier)
            if (lock := self._lock) is not None:
                self._lock, self.connection.lock = None, lock
                await_only(lock.__aexit__(None, None, None)) if self._is_async else lock.__exit__(None, None, None)

    def settle(self) -> None:
        """Bring the connection's transaction status up to date."""
        if self.connection.closed:
            self.execute("SELECT 1")  # raises the driver's own error
        # A pipeline that has given results without a sync looks idle, while the server is inside a transaction.
        if self.connection.pgconn.pipeline_status:
            with self.synced():
                pass


def _nobody_would_commit() -> RefusedError:
    return RefusedError(
        "The connection has no autocommit and is inside a transaction, so a checkpoint would not be "
        "saved. Connect with autocommit=True, commit first, or use `with conn.transaction():` to "
        "make checkpoints part of your transaction."
    )


class Borrow:
    """A context manager, and a class because generators would cost each call a tenth of its time."""

    def __init__(self, conn: BorrowedPsycopgConnection, take: Callable[[BorrowedPsycopgConnection], None]) -> None:
        self._conn, self._take = conn, take

    def __enter__(self) -> BorrowedPsycopgConnection:
        try:
            self._take(self._conn)
        except BaseException:
            if self._conn.is_open:
                self._conn.close(failed=True)
            raise
        return self._conn

    def __exit__(self, kind: object, *_: object) -> None:
        self._conn.close(failed=kind is not None)


def _take_shared(conn: BorrowedPsycopgConnection, write: bool) -> None:
    connection, deadline = conn.connection, time.monotonic() + _PATIENCE
    while True:
        conn.open(is_shared=True)
        conn.settle()
        conn.inherited = conn.in_callers_transaction = not conn.is_idle
        if not (conn.inherited and write) or connection.autocommit or is_in_block(connection):
            conn.ends_transaction = not conn.inherited
            return
        conn.close(failed=True)
        if time.monotonic() > deadline:
            raise _nobody_would_commit()
        conn.sleep(0.005)


def borrow_shared(connection: Any, write: bool) -> Borrow:
    """On a connection that other requests use too."""
    return Borrow(BorrowedPsycopgConnection(connection), partial(_take_shared, write=write))


def _take_pooled(conn: BorrowedPsycopgConnection) -> None:
    conn.open(is_shared=False)
    conn.settle()
    conn.inherited = not conn.is_idle
    conn.in_callers_transaction = is_in_block(conn.connection)
    conn.ends_transaction = not conn.in_callers_transaction


def borrow_pooled(connection: Any) -> Borrow:
    """On a connection that is ours until we return it. A transaction is one that the pool began for this borrow."""
    return Borrow(BorrowedPsycopgConnection(connection), _take_pooled)


def _take_cursors(conn: BorrowedPsycopgConnection) -> None:
    connection = conn.connection
    outer = current_borrow(connection)
    is_ours_outside = outer is not None and (outer.in_transaction or outer.inherited)
    conn.open(is_shared=True)
    is_implicit = connection.autocommit and not (is_in_block(connection) or is_ours_outside)
    if connection.pgconn.pipeline_status and is_implicit:
        # Our first sync would end the pipeline's implicit transaction, and with it a tenant set there.
        conn.ends_transaction = True
        conn.wait(connection.execute("BEGIN"))
        conn.inherited = True
        return
    conn.settle()
    conn.inherited = not conn.is_idle
    conn.in_callers_transaction = conn.inherited if outer is None else outer.in_callers_transaction
    conn.ends_transaction = not conn.inherited


def borrow_cursor(cursor: Any) -> Borrow:
    """On a cursor from an application's `_cursor`, whose settings may last only as long as its transaction."""
    return Borrow(BorrowedPsycopgConnection(cursor.connection, cursor), _take_cursors)
