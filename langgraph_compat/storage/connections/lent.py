"""Connectors over a driver's pool or connection that the user owns and closes."""

import asyncio
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from langgraph_compat.errors import RefusedError
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.connections.drivers import LINKS, entered
from langgraph_compat.storage.connections.runners import LoopRunner, ThreadRunner
from langgraph_compat.storage.link import Link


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
    has_own_connections = False

    def __init__(self, connection: Any, driver: str) -> None:
        self._connection = connection
        self._driver = driver
        self._is_async = driver in ("psycopg_async", "aiosqlite")
        self._turns = turns_of(connection)
        self.postgres = driver.startswith("psycopg")
        self.runner = LoopRunner(private=False) if self._is_async else ThreadRunner(1)
        self.description = f"the {'Postgres' if self.postgres else 'SQLite'} connection"
        # A SQLite connection holds no file lock until it is used.
        self._pid = os.getpid() if self.postgres else None

    @contextmanager
    def link(self, write: bool) -> Iterator[Link]:
        pid = os.getpid()
        if self._pid not in (pid, None) and not self._is_in_memory():
            raise inherited(self.description)
        self._pid = pid
        with self._turns.take(self._is_async), LINKS[self._driver](self._connection, write) as link:
            yield link

    def _is_in_memory(self) -> bool:
        if self._driver != "pysqlite":
            return False
        with LINKS["pysqlite"](self._connection, False) as link:
            return not any(path for *_, path in link.execute("PRAGMA database_list"))


class LentPsycopgPool(Connector):
    postgres = True
    reconnects = True
    has_own_connections = False
    description = "the Postgres pool"

    def __init__(self, pool: Any, is_async: bool, options: Options) -> None:
        self._pool = pool
        self._is_async = is_async
        self.runner = LoopRunner(private=False) if is_async else ThreadRunner(options.pool_size)
        self._pid = None if pool.closed else os.getpid()

    @contextmanager
    def link(self, write: bool) -> Iterator[Link]:
        if self._pid not in (os.getpid(), None):
            raise inherited(self.description)
        self._pid = os.getpid()
        borrowed = entered(self._pool.connection()) if self._is_async else self._pool.connection()
        with borrowed as connection, LINKS["psycopg"](connection, write) as link:
            yield link
