"""Connectors over a driver's pool or connection that the user owns and closes."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from langgraph_compat.errors import RefusedError
from langgraph_compat.storage.connections import lent_sqlite
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.connections.drivers import entered
from langgraph_compat.storage.connections.runners import LoopRunner, ThreadRunner
from langgraph_compat.storage.link import Link

T = TypeVar("T")


class _Turns:
    """Lets one operation at a time use a connection, so that none lands inside another's transaction."""

    def __init__(self) -> None:
        self._thread_lock = threading.RLock()
        self._loop_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()

    def take(self, is_async: bool) -> AbstractContextManager[Any]:
        if not is_async:
            return self._thread_lock
        return entered(self._loop_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()))


# Savers that were lent the same connection share its turns. Keyed by id, as sqlite3's has no weak reference.
_turns: WeakValueDictionary[int, _Turns] = WeakValueDictionary()


def turns_of(connection: object) -> _Turns:
    return _turns.setdefault(id(connection), _Turns())


def inherited(what: str) -> RefusedError:
    return RefusedError(
        f"{what[0].upper()}{what[1:]} was opened before fork(), and sharing it between processes mixes up or loses "
        "their data. Open it in each process, or pass a URL or a path to SQLSaver, which is safe to fork."
    )


class LentConnection(Connector):
    is_lent = True

    def __init__(self, connection: Any, driver: str) -> None:
        self._connection = connection
        self._driver = driver
        self._is_async = driver in ("psycopg_async", "aiosqlite")
        self._turns = turns_of(connection)
        self.postgres = driver.startswith("psycopg")
        self.runner = LoopRunner() if self._is_async else ThreadRunner(1)
        self.description = f"the {'Postgres' if self.postgres else 'SQLite'} connection"
        # A SQLite connection holds no file lock until it is used.
        self._pid = os.getpid() if self.postgres else None

    def _check_process(self) -> None:
        pid = os.getpid()
        if self._pid not in (pid, None) and not self._is_in_memory():
            raise inherited(self.description)
        self._pid = pid

    @contextmanager
    def link(self, write: bool) -> Iterator[Link]:
        self._check_process()
        borrow: AbstractContextManager[Link]
        if self.postgres:
            from langgraph_compat.storage.connections import lent_psycopg  # psycopg is optional

            borrow = lent_psycopg.shared_link(self._connection, write)
        else:
            borrow = (lent_sqlite.aiosqlite_link if self._is_async else lent_sqlite.sqlite_link)(self._connection)
        with self._turns.take(self._is_async), borrow as link:
            yield link

    def run(self, operation: Callable[[Link], T], *, write: bool, brief: bool = False) -> T:
        if self._driver == "aiosqlite":
            self._check_process()
            return lent_sqlite.on_its_thread(self._connection, operation)
        attempt = partial(super().run, operation, write=write)
        return attempt() if self.postgres else lent_sqlite.despite_interruptions(attempt)

    def _is_in_memory(self) -> bool:
        if self._driver != "pysqlite":
            return False
        return not any(row[2] for row in lent_sqlite.LentSqliteLink(self._connection).execute("PRAGMA database_list"))


class LentPsycopgPool(Connector):
    postgres = True
    reconnects = True
    is_lent = True
    description = "the Postgres pool"

    def __init__(self, pool: Any, is_async: bool, options: Options) -> None:
        self._pool = pool
        self._is_async = is_async
        self.runner = LoopRunner() if is_async else ThreadRunner(options.pool_size)
        self._pid = None if pool.closed else os.getpid()

    @contextmanager
    def link(self, write: bool) -> Iterator[Link]:
        from langgraph_compat.storage.connections import lent_psycopg  # psycopg is optional

        if self._pid not in (os.getpid(), None):
            raise inherited(self.description)
        self._pid, self.pooled_connections = os.getpid(), self._pool.max_size
        borrowed = entered(self._pool.connection()) if self._is_async else self._pool.connection()
        with borrowed as connection, lent_psycopg.pooled_link(connection) as link:
            yield link
