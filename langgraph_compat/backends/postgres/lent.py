"""Using an application's psycopg connection: with its settings as they are, and through any cursors of its own."""

import asyncio
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import product
from typing import Any

import psycopg
from psycopg.adapt import Loader
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy.util import await_only

from langgraph_compat.backends.postgres import pgbouncer
from langgraph_compat.backends.postgres.backend import PostgresBackend, isolation
from langgraph_compat.backends.postgres.conninfo import location_of
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.connector import Connector, Location, Options
from langgraph_compat.db.lent import LentConnector, inherited
from langgraph_compat.db.runners import Entered, LoopRunner, ThreadRunner
from langgraph_compat.db.sql import Row
from langgraph_compat.db.tables import tables_for
from langgraph_compat.errors import RefusedError

# How long a write waits for another request to end its transaction on a shared connection.
_PATIENCE = 1.0
_RAW_CURSORS = psycopg.RawCursor, psycopg.AsyncRawCursor
_CLIENT_CURSORS = psycopg.ClientCursor, psycopg.AsyncClientCursor
_AS_IT_IS = nullcontext()

_borrowed: ContextVar[tuple["LentPsycopgConnection", ...]] = ContextVar("langgraph_compat_borrowed", default=())


def _done(result: Any) -> Any:
    return result


class _Utf8Loader(Loader):
    """Under SQL_ASCII, psycopg sends text as UTF-8, but returns it as bytes."""

    def load(self, data: Any) -> str:
        return str(data, "utf-8")


class _BinaryUtf8Loader(_Utf8Loader):
    format = Format.BINARY


def current_borrow(connection: Any) -> "LentPsycopgConnection | None":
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

    def __init__(self, lock: Any, conn: "LentPsycopgConnection") -> None:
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


class LentPsycopgConnection(Connection):
    tables = tables_for(PostgresBackend, None)
    is_open = False
    # Whether the borrow ends whatever transaction is left open.
    ends_transaction = False
    # Whether a pooler would hang up on BEGIN. A transaction is then all that a pipeline sends between two syncs.
    refuses_begin = False
    _unsynced: ExitStack | None = None

    def __init__(self, connection: Any, cursor: Any = None) -> None:
        """`cursor` is one that the application made for us. It gets it back as it was."""
        self.connection = connection
        self._is_async = isinstance(connection, psycopg.AsyncConnection)
        self.wait: Callable[[Any], Any] = await_only if self._is_async else _done
        self.enter: Callable[[Any], Any] = Entered if self._is_async else _done
        self._is_given = cursor is not None
        self._cursor = cursor
        self._is_ascii = (
            not connection.closed and connection.pgconn.parameter_status(b"client_encoding") == b"SQL_ASCII"
        )

    @property
    def is_idle(self) -> bool:
        return self._unsynced is None and self.connection.pgconn.transaction_status == TransactionStatus.IDLE

    def claim(self) -> None:
        """A streamed transaction makes each of its calls in a new context."""
        if self not in (borrowed := _borrowed.get()):
            _borrowed.set((*(conn for conn in borrowed if conn.is_open), self) if borrowed else (self,))

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        self.claim()
        if (cursor := self._cursor) is None:
            cursor = self._cursor = self.connection.cursor(row_factory=tuple_row)
        params: Any = args or None
        if args and not isinstance(cursor, _RAW_CURSORS):
            text, params = sql.in_format_style(text), sql.by_number(args)
        query: str | bytes = text
        if self._is_ascii:
            query = text.encode()
            for kind, loader in product(("text", "varchar", "bpchar", "name"), (_Utf8Loader, _BinaryUtf8Loader)):
                cursor.adapters.register_loader(kind, loader)
        binary = not isinstance(cursor, _CLIENT_CURSORS)
        with self._as_tuples() if self._is_given else _AS_IT_IS:
            with self.synced():
                self.wait(cursor.execute(query, params, prepare=None if args else False, binary=binary))
            rows = self._rows(cursor)
        # A wrapper around the cursor need not pass the row factory on.
        is_mapped = rows and type(rows[0]) is not tuple and isinstance(rows[0], Mapping)
        return [tuple(row.values()) for row in rows] if is_mapped else rows

    def _rows(self, cursor: Any) -> list[Any]:
        if self._unsynced is None:
            return self.wait(cursor.fetchall()) if cursor.pgresult.nfields else []
        try:
            return list(self.wait(cursor.fetchall()))  # only a fetch gets a result without a sync
        except psycopg.ProgrammingError as error:
            if error.sqlstate or cursor.pgresult is None:
                raise
        return []

    @contextmanager
    def _as_tuples(self) -> Iterator[None]:
        factory, self._cursor.row_factory = self._cursor.row_factory, tuple_row
        try:
            yield
        finally:
            self._cursor.row_factory = factory

    def synced(self) -> AbstractContextManager[Any]:
        """Leaving a nested pipeline syncs it, and only a sync commits."""
        must_sync = self.connection.pgconn.pipeline_status and self._unsynced is None
        return self.enter(self.connection.pipeline()) if must_sync else _AS_IT_IS

    def sleep(self, seconds: float) -> None:
        await_only(asyncio.sleep(seconds)) if self._is_async else time.sleep(seconds)

    def address(self) -> str | None:
        info = self.connection.info
        return str(psycopg.conninfo.make_conninfo(info.dsn, password=info.password or None))

    def withhold_syncs(self) -> None:
        """Until `end`. Entering a nested pipeline would sync, so an open one is joined as it is."""
        self._unsynced = ExitStack()
        if not self.connection.pgconn.pipeline_status:
            self._unsynced.enter_context(self.enter(self.connection.pipeline()))

    def _start(self, write: bool) -> None:
        if self._unsynced is None:  # it can have no savepoint
            super()._start(write)

    def _keep(self, write: bool) -> None:
        if self._unsynced is None or not self.inherited:
            super()._keep(write)

    def _undo(self) -> None:
        self.inherited &= self._unsynced is None
        super()._undo()

    def _begin(self, write: bool) -> None:
        if not self.connection.autocommit:
            self.finish(commit=True)  # psycopg sends the BEGIN
        elif self.refuses_begin:
            self.withhold_syncs()
        else:
            return super()._begin(write)
        self.execute(f"SET TRANSACTION {isolation(write)}")

    def end(self, *, commit: bool) -> None:
        self.claim()
        if (pipeline := self._unsynced) is None:
            with self.synced():
                self.wait(self.connection.commit() if commit else self.connection.rollback())
            return
        if not commit:
            with suppress(psycopg.Error):  # after an error the server skips it, and the sync rolls back
                self.execute("ROLLBACK")
        self._unsynced = None
        with pipeline:
            self.settle()

    def finish(self, *, commit: bool) -> None:
        if not self.is_idle:
            self.end(commit=commit)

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

    def abandon(self) -> None:
        with suppress(Exception):
            pgconn = self.connection.pgconn
            if pgconn.transaction_status == TransactionStatus.ACTIVE and not (self._is_async or pgconn.pipeline_status):
                while pgconn.get_result() is not None:  # psycopg was interrupted between sending and waiting
                    pass
            super().abandon()
            if self.ends_transaction:
                self.finish(commit=False)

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


def _borrow(
    conn: LentPsycopgConnection, take: Callable[[LentPsycopgConnection], bool], *, is_shared: bool
) -> Generator[LentPsycopgConnection, None, bool]:
    """Yields `conn` if `take` accepts its state, and says whether it did. Other users of a shared one wait meanwhile.

    Context managers `yield from` this, so that even after an interrupt it ends before the block around it does.
    """
    connection, lock, earlier = conn.connection, None, _borrowed.get()
    # An open pipeline has a reference of its own to the lock, and would wait for us for ever.
    if is_shared and not connection.pgconn.pipeline_status and current_borrow(connection) is None:
        lock = connection.lock
        while type(lock) is _HeldLock:
            lock = lock._lock
    with _AS_IT_IS if lock is None else conn.enter(lock):
        try:
            conn.is_open = True
            conn.claim()
            if lock is not None:
                connection.lock = _HeldLock(lock, conn)
            if is_taken := take(conn):
                conn.refuses_begin = pgbouncer.refuses_begin(conn)
                yield conn
            if conn.ends_transaction:
                conn.finish(commit=True)
        except BaseException:
            conn.abandon()
            raise
        finally:
            conn.is_open = False
            if lock is not None:
                connection.lock = lock
            _borrowed.set(earlier)
    return is_taken


def _take_shared(write: bool, conn: LentPsycopgConnection) -> bool:
    conn.settle()
    conn.inherited = conn.in_callers_transaction = not conn.is_idle
    conn.ends_transaction = not conn.inherited
    return not (conn.inherited and write) or conn.connection.autocommit or is_in_block(conn.connection)


def _take_pooled(conn: LentPsycopgConnection) -> bool:
    conn.settle()
    conn.inherited = not conn.is_idle
    conn.in_callers_transaction = is_in_block(conn.connection)
    conn.ends_transaction = not conn.in_callers_transaction
    return True


def _take_cursors(outer: LentPsycopgConnection | None, conn: LentPsycopgConnection) -> bool:
    connection = conn.connection
    is_ours_outside = outer is not None and (outer.in_transaction or outer.inherited)
    if connection.pgconn.pipeline_status and connection.autocommit and not is_in_block(connection):
        # Our first sync would end the pipeline's implicit transaction, and with it a tenant set there.
        if pgbouncer.is_known_to_refuse_begin(connection):
            conn.ends_transaction = conn.inherited = True
            conn.withhold_syncs()
            return True
        if not is_ours_outside:
            conn.ends_transaction = conn.inherited = True
            conn.wait(connection.execute("BEGIN"))
            return True
    conn.settle()
    conn.inherited = not conn.is_idle
    conn.in_callers_transaction = conn.inherited if outer is None else outer.in_callers_transaction
    conn.ends_transaction = not conn.inherited
    return True


def borrow_cursor(cursor: Any) -> Iterator[LentPsycopgConnection]:
    """On a cursor from an application's `_cursor`, whose settings may last only as long as its transaction."""
    take = partial(_take_cursors, current_borrow(cursor.connection))
    return _borrow(LentPsycopgConnection(cursor.connection, cursor), take, is_shared=True)


class LentPsycopgConnector(LentConnector):
    """Over a connection that other requests use too."""

    backend = PostgresBackend

    def __init__(self, connection: Any) -> None:
        super().__init__(connection, isinstance(connection, psycopg.AsyncConnection), os.getpid())

    @cached_property
    def location(self) -> Location:  # type: ignore[override]
        info = self.connection.info
        return Location() if self.connection.closed else Location(info.dbname, info.host, info.port)

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        self.check_process()
        with self.lock.take(self.is_async):
            deadline, take = time.monotonic() + _PATIENCE, partial(_take_shared, write)
            while not (yield from _borrow(conn := LentPsycopgConnection(self.connection), take, is_shared=True)):
                if time.monotonic() > deadline:
                    raise _nobody_would_commit()
                conn.sleep(0.005)


class LentPoolConnector(Connector):
    backend = PostgresBackend
    reconnects = True
    is_lent = True
    description = "the Postgres pool"

    def __init__(self, pool: Any, is_async: bool, options: Options) -> None:
        self._pool = pool
        self._is_async = is_async
        self.runner = LoopRunner() if is_async else ThreadRunner(options.pool_size)
        self._pid = None if pool.closed else os.getpid()

    @cached_property
    def location(self) -> Location:  # type: ignore[override]
        with suppress(psycopg.Error, TypeError, AttributeError):  # the pool may have been given functions for these
            return location_of(psycopg.conninfo.conninfo_to_dict(self._pool.conninfo) | (self._pool.kwargs or {}))
        return Location()

    def _connection(self) -> Any:
        if self._pid not in (pid := os.getpid(), None):
            raise inherited(self.description)
        self._pid, self.pooled_connections = pid, self._pool.max_size
        return Entered(self._pool.connection()) if self._is_async else self._pool.connection()

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        with self._connection() as connection:
            # The connection is ours until we return it. A transaction is one that the pool began for this borrow.
            try:
                yield from _borrow(LentPsycopgConnection(connection), _take_pooled, is_shared=False)
            except psycopg.errors.ReadOnlySqlTransaction:
                # Its server may have been demoted. The pool replaces a closed connection with one to the new primary.
                if not is_in_block(connection):
                    connection.pgconn.finish()
                raise
