"""The pool of our own Postgres connections. It grows only once waiting has cost more than a new session.

LangGraph sends two or three writes of a run at once, each shorter than a login. A pool that grew for them would make
a short-lived saver log in three times, and every idle process hold three sessions.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeAlias

from sqlalchemy import exc

from langgraph_compat.db import driver_errors

if TYPE_CHECKING:
    from langgraph_compat.backends.postgres.lent import LentPsycopgConnection
    from langgraph_compat.backends.postgres.libpq import PsycopgConnection

    Pooled: TypeAlias = PsycopgConnection | LentPsycopgConnection

TIMEOUT = 60.0
# However slow the last login was, callers wait no longer than this in all before one opens another connection.
_MOST_PATIENCE = 0.1
# What a new session costs, in logins: it also has to fill its catalog cache and plan each statement.
_SESSION_COST = 8


class Loan:
    """A place in the pool. The borrower makes it first, so that it can give it back wherever an interrupt lands."""

    conn: Pooled | None = None
    is_stale = False


class Pool:
    def __init__(self, connect: Callable[[], Pooled], size: int) -> None:
        self._connect, self._size = connect, size
        # Re-entrant, since the garbage collector can end a listing or a lock's block at any point.
        self._lock = threading.RLock()
        self._idle: list[Pooled] = []
        self._loans: set[Loan] = set()
        self._waiters: dict[Loan, SimpleQueue[None]] = {}
        # How many more seconds of waiting are cheaper than a new session.
        self._patience = _MOST_PATIENCE
        self._is_closed = False

    def take(self, loan: Loan) -> Pooled:
        served: SimpleQueue[None] | None = None
        with self._lock:
            if self._idle or not self._loans or (self._patience <= 0 and len(self._loans) < self._size):
                self._lend(loan)
            else:
                self._waiters[loan] = served = SimpleQueue()
        if served is not None:
            self._wait(loan, served)
        if loan.conn is None:
            started = time.monotonic()
            loan.conn = self._connect()
            self._patience = min(_SESSION_COST * (time.monotonic() - started), _MOST_PATIENCE)
        return loan.conn

    def _lend(self, loan: Loan) -> None:
        """An idle connection, or the room to open one. It can be repeated."""
        self._loans.add(loan)
        if loan.conn is None and self._idle:
            loan.conn = self._idle.pop()
        if served := self._waiters.get(loan):
            served.put(None)
            self._waiters.pop(loan, None)

    def _wait(self, loan: Loan, served: SimpleQueue[None]) -> None:
        started = time.monotonic()
        try:
            with suppress(Empty):
                return served.get(timeout=max(self._patience, 0))
        finally:
            self._patience -= time.monotonic() - started
        with self._lock:
            if len(self._loans) < self._size:
                self._lend(loan)
        try:
            served.get(timeout=TIMEOUT)
        except Empty:
            raise exc.TimeoutError("every connection of the pool stayed busy") from None

    def give_back(self, loan: Loan, error: BaseException | None = None) -> None:
        """`error` is what the borrower raised. It can be repeated, and follow a `take` that failed."""
        conn = loan.conn
        if conn is not None and error is not None:
            if driver_errors.code(error) == "25006" and not loan.is_stale:
                self._drain()  # the others lead to the same demoted server
            loan.is_stale |= driver_errors.spoils_connection(error) or conn.in_transaction or not conn.is_idle
        with self._lock:
            self._waiters.pop(loan, None)
            if (conn := loan.conn) is not None:
                if loan.is_stale or self._is_closed:
                    conn.connection.close()
                    loan.conn = None
                else:
                    loan.conn = None
                    self._idle.append(conn)
            self._loans.discard(loan)
            if self._waiters and ((first := next(iter(self._waiters))) in self._loans or len(self._loans) < self._size):
                self._lend(first)

    def _drain(self) -> None:
        """Close each connection. One that is in use is closed when it comes back."""
        with self._lock:
            idle, self._idle = self._idle, []
            for loan in list(self._loans):
                loan.is_stale = True
        for conn in idle:
            conn.connection.close()

    def close(self) -> None:
        self._is_closed = True
        self._drain()
