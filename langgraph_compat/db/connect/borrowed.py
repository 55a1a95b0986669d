"""Connectors over a driver's pool or connection that the user owns and closes."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from langgraph_compat.backends.postgres.backend import PostgresBackend
from langgraph_compat.backends.sqlite.backend import SqliteBackend
from langgraph_compat.db.connect import borrowed_sqlite
from langgraph_compat.db.connect.connector import (
    Connector,
    Location,
    LoopRunner,
    Options,
    ThreadRunner,
    despite_interruptions,
)
from langgraph_compat.db.connect.drivers import Entered
from langgraph_compat.db.connect.postgres import location_of
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import RefusedError

T = TypeVar("T")


@cache
def _psycopg() -> Any:
    from langgraph_compat.db.connect import borrowed_psycopg  # psycopg is optional

    return borrowed_psycopg


class _ConnectionLock:
    """Lets one operation at a time use a connection, so that none lands inside another's transaction."""

    def __init__(self) -> None:
        self._thread_lock = threading.RLock()
        self._loop_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    def take(self, is_async: bool) -> AbstractContextManager[Any]:
        if not is_async:
            return self._thread_lock
        loop = asyncio.get_running_loop()
        return Entered(self._loop_locks.get(loop) or self._loop_locks.setdefault(loop, asyncio.Lock()))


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
        self.backend = PostgresBackend if self._is_psycopg else SqliteBackend
        self.runner = LoopRunner() if self._is_async else ThreadRunner(1)
        self.description = f"the {self.backend.title} connection"
        # A SQLite connection holds no file lock until it is used.
        self._pid = os.getpid() if self.backend.is_server else None

    @cached_property
    def location(self) -> Location:  # type: ignore[override]
        if not self._is_psycopg or self._connection.closed:
            return Location()
        info = self._connection.info
        return Location(info.dbname, info.host, info.port)

    def check_process(self) -> None:
        """Call it before taking a lock, which a thread of the parent may have held at the fork."""
        pid = os.getpid()
        if self._pid not in (pid, None) and not self._is_in_memory():
            raise inherited(self.description)
        self._pid = pid

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        self.check_process()
        with self._lock.take(self._is_async):
            if self._is_psycopg:
                yield from _psycopg().borrow_shared(self._connection, write)
            elif self._is_async:
                yield from borrowed_sqlite.borrow_aiosqlite(self._connection)
            else:
                yield from borrowed_sqlite.borrow_sqlite(self._connection)

    def run(self, operation: Callable[[Connection], T], *, write: bool, brief: bool = False) -> T:
        if self._is_psycopg:
            return super().run(operation, write=write)
        self.check_process()
        if self._is_async:
            return borrowed_sqlite.on_its_thread(self._connection, operation)
        with self._lock.take(False):
            return despite_interruptions(partial(borrowed_sqlite.run_on, self._connection, operation))

    def _is_in_memory(self) -> bool:
        if self._driver != "pysqlite":
            return False
        return not any(
            row[2] for row in borrowed_sqlite.BorrowedSqliteConnection(self._connection).execute("PRAGMA database_list")
        )


class BorrowedPoolConnector(Connector):
    backend = PostgresBackend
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

    def _connection(self) -> Any:
        if self._pid not in (pid := os.getpid(), None):
            raise inherited(self.description)
        self._pid, self.pooled_connections = pid, self._pool.max_size
        return Entered(self._pool.connection()) if self._is_async else self._pool.connection()

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        with self._connection() as connection:
            yield from _psycopg().borrow_pooled(connection)
