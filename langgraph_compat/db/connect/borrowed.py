"""Connectors over a driver's pool or connection that the user owns and closes."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from langgraph_compat.db.connect import borrowed_sqlite
from langgraph_compat.db.connect.connector import (
    Connector,
    Location,
    LoopRunner,
    Options,
    ThreadRunner,
    despite_interruptions,
)
from langgraph_compat.db.connect.drivers import entered
from langgraph_compat.db.connect.postgres import location_of
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects.postgres import POSTGRES
from langgraph_compat.db.dialects.sqlite import SQLITE
from langgraph_compat.errors import RefusedError

T = TypeVar("T")


class _ConnectionLock:
    """Lets one operation at a time use a connection, so that none lands inside another's transaction."""

    def __init__(self) -> None:
        self._thread_lock = threading.RLock()
        self._loop_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    def take(self, is_async: bool) -> AbstractContextManager[Any]:
        if not is_async:
            return self._thread_lock
        return entered(self._loop_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()))


# Savers that were lent the same connection share its turns. Keyed by id, as sqlite3's has no weak reference.
_connection_locks: WeakValueDictionary[int, _ConnectionLock] = WeakValueDictionary()


def lock_of(connection: object) -> _ConnectionLock:
    return _connection_locks.setdefault(id(connection), _ConnectionLock())


def inherited(what: str) -> RefusedError:
    return RefusedError(
        f"{what[0].upper()}{what[1:]} was opened before fork(), and sharing it between processes mixes up or loses "
        "their data. Open it in each process, or pass a URL or a path to SQLSaver, which is safe to fork."
    )


class BorrowedConnector(Connector):
    is_borrowed = is_one_connection = True

    def __init__(self, connection: Any, driver: str) -> None:
        self._connection = connection
        self._driver = driver
        self._is_async = driver in ("psycopg_async", "aiosqlite")
        self._lock = lock_of(connection)
        self._is_psycopg = driver.startswith("psycopg")
        self.dialect = POSTGRES if self._is_psycopg else SQLITE
        self.runner = LoopRunner() if self._is_async else ThreadRunner(1)
        self.description = f"the {self.dialect.title} connection"
        # A SQLite connection holds no file lock until it is used.
        self._pid = os.getpid() if self.dialect.is_server else None

    @cached_property
    def location(self) -> Location:  # type: ignore[override]
        if not self._is_psycopg or self._connection.closed:
            return Location()
        info = self._connection.info
        return Location(info.dbname, info.host, info.port)

    def _check_process(self) -> None:
        pid = os.getpid()
        if self._pid not in (pid, None) and not self._is_in_memory():
            raise inherited(self.description)
        self._pid = pid

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        self._check_process()
        borrow: AbstractContextManager[Connection]
        if self._is_psycopg:
            from langgraph_compat.db.connect import borrowed_psycopg  # psycopg is optional

            borrow = borrowed_psycopg.borrow_shared(self._connection, write)
        else:
            borrow = (borrowed_sqlite.borrow_aiosqlite if self._is_async else borrowed_sqlite.borrow_sqlite)(
                self._connection
            )
        with self._lock.take(self._is_async), borrow as conn:
            yield conn

    def run(self, operation: Callable[[Connection], T], *, write: bool, brief: bool = False) -> T:
        if self._driver == "aiosqlite":
            self._check_process()
            return borrowed_sqlite.on_its_thread(self._connection, operation)
        attempt = partial(super().run, operation, write=write)
        return attempt() if self._is_psycopg else despite_interruptions(attempt)

    def _is_in_memory(self) -> bool:
        if self._driver != "pysqlite":
            return False
        return not any(
            row[2] for row in borrowed_sqlite.BorrowedSqliteConnection(self._connection).execute("PRAGMA database_list")
        )


class BorrowedPoolConnector(Connector):
    dialect = POSTGRES
    reconnects = True
    is_borrowed = True
    description = "the Postgres pool"

    def __init__(self, pool: Any, is_async: bool, options: Options) -> None:
        self._pool = pool
        self._is_async = is_async
        self.runner = LoopRunner() if is_async else ThreadRunner(options.pool_size)
        self._pid = None if pool.closed else os.getpid()

    @cached_property
    def location(self) -> Location:  # type: ignore[override]
        from psycopg import Error, conninfo

        with suppress(Error, TypeError, AttributeError):  # the pool may have been given functions for these
            return location_of(conninfo.conninfo_to_dict(self._pool.conninfo) | (self._pool.kwargs or {}))
        return Location()

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        from langgraph_compat.db.connect import borrowed_psycopg  # psycopg is optional

        if self._pid not in (os.getpid(), None):
            raise inherited(self.description)
        self._pid, self.pooled_connections = os.getpid(), self._pool.max_size
        borrowed = entered(self._pool.connection()) if self._is_async else self._pool.connection()
        with borrowed as connection, borrowed_psycopg.borrow_pooled(connection) as conn:
            yield conn
