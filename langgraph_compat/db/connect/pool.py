"""The pool of our own Postgres connections. It grows only once waiting has cost more than a new session.

LangGraph sends two or three writes of a run at once, each shorter than a login. A pool that grew for them would make
a short-lived saver log in three times, and every idle process hold three sessions.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sqlalchemy import exc

from langgraph_compat.db import driver_errors

if TYPE_CHECKING:
    from langgraph_compat.db.connect.libpq import PsycopgConnection

TIMEOUT = 60.0
# However slow the last login was, callers wait no longer than this in all before one opens another connection.
_MOST_PATIENCE = 0.1
# What a new session costs, in logins: it also has to fill its catalog cache and plan each statement.
_SESSION_COST = 8


class _Waiter:
    def __init__(self) -> None:
        self.served = threading.Lock()
        self.served.acquire()
        # Once served, None stands for the room to open a connection.
        self.conn: PsycopgConnection | None = None


class Pool:
    def __init__(self, connect: Callable[[], Any], size: int) -> None:
        self._connect = connect
        # Re-entrant, since the garbage collector can end a listing or a lock's block at any point.
        self._lock = threading.RLock()
        self._idle: list[PsycopgConnection] = []
        self._waiters: deque[_Waiter] = deque()
        self._size = self._room = size
        # How many more seconds of waiting are cheaper than a new session.
        self._patience = _MOST_PATIENCE
        self._is_closed = False

    def take(self) -> PsycopgConnection:
        waiter = None
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._room == self._size or (self._room and self._patience <= 0):
                self._room -= 1
            else:
                self._waiters.append(waiter := _Waiter())
        return (waiter and self._wait(waiter)) or self._open()

    def _wait(self, waiter: _Waiter) -> PsycopgConnection | None:
        try:
            started = time.monotonic()
            is_served = waiter.served.acquire(timeout=max(self._patience, 0))
            self._patience -= time.monotonic() - started
            if is_served:
                return waiter.conn
            with self._lock:
                if self._room and waiter in self._waiters:
                    self._waiters.remove(waiter)
                    self._room -= 1
                    return None
            if waiter.served.acquire(timeout=TIMEOUT):
                return waiter.conn
            raise exc.TimeoutError("every connection of the pool stayed busy")
        except BaseException:
            with self._lock:
                self._waiters.remove(waiter) if waiter in self._waiters else self._pass_on(waiter.conn)
            raise

    def _open(self) -> PsycopgConnection:
        started = time.monotonic()
        try:
            from langgraph_compat.db.connect.libpq import PsycopgConnection  # psycopg is optional

            conn = PsycopgConnection(self._connect())
        except BaseException:
            self._pass_on(None)
            raise
        self._patience = min(_SESSION_COST * (time.monotonic() - started), _MOST_PATIENCE)
        return conn

    def give_back(self, conn: PsycopgConnection, error: BaseException | None = None) -> None:
        """`error` is what the borrower raised."""
        if self._is_closed or (error is not None and driver_errors.spoils_connection(error)):
            self._pass_on(None)
            conn.close()
        else:
            self._pass_on(conn)

    def _pass_on(self, conn: PsycopgConnection | None) -> None:
        with self._lock:
            if self._waiters:
                waiter = self._waiters.popleft()
                waiter.conn = conn
                waiter.served.release()
            elif conn is None:
                self._room += 1
            elif self._is_closed:
                self._room += 1
                conn.close()
            else:
                self._idle.append(conn)

    def close(self) -> None:
        """A connection that is in use is closed when it comes back."""
        with self._lock:
            self._is_closed, idle, self._idle = True, self._idle, []
            self._room += len(idle)
        for conn in idle:
            conn.close()
