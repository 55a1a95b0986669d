"""What the connectors over an application's own connection share. The application opens and closes it."""

import asyncio
import os
import threading
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from langgraph_compat.db.connector import Connector
from langgraph_compat.db.runners import Entered, LoopRunner, ThreadRunner
from langgraph_compat.errors import RefusedError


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


class LentConnector(Connector):
    """Over one connection. `pid` is the process that opened it, if that matters before its first use."""

    is_lent = is_one_connection = True

    def __init__(self, connection: Any, is_async: bool, pid: int | None) -> None:
        self.connection, self.is_async, self._pid = connection, is_async, pid
        self.lock = lock_of(connection)
        self.runner = LoopRunner() if is_async else ThreadRunner(1)
        self.description = f"the {self.backend.title} connection"

    def check_process(self) -> None:
        """Call it before taking a lock, which a thread of the parent may have held at the fork."""
        pid = os.getpid()
        if self._pid not in (pid, None) and not self.is_in_memory():
            raise inherited(self.description)
        self._pid = pid

    def is_in_memory(self) -> bool:
        return False
