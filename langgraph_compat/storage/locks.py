"""Thread locks, as leases in a table.

A lease needs no session, so it works on SQLite and behind PgBouncer, and it runs out when its holder
dies. Each write made under one checks the holder's token in its own transaction.
"""

import logging
import os
import random
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from sqlalchemy import Double, bindparam, cast, delete, extract, func, select, update
from sqlalchemy.dialects import postgresql, sqlite

from langgraph_compat.errors import CompatError, LockTimeoutError
from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import is_holder
from langgraph_compat.storage.sql import Expression
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.storage.tables import Tables

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")

# LangGraph copies the context into the threads and tasks that save for a run.
_held: ContextVar[Mapping[tuple[Store, str], "Lease"]] = ContextVar("langgraph_compat_locks")
# This process's leases, for writers that the context does not reach, as under a web framework's dependency.
_entered: dict[tuple[Store, str], "Lease"] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_entered.clear)


def current_holder(store: Store, thread_id: str) -> str | None:
    """The token that a write must still hold, if it is made under a thread's lock."""
    if lease := _held.get({}).get((store, thread_id)):
        return lease.token
    # Only when in doubt: a writer that has nothing to do with the lock must not fail because it was released.
    lease = _entered.get((store, thread_id))
    return lease.token if lease and lease.may_be_lost() else None


def is_held_by_caller(store: Store, thread_id: str) -> bool:
    """A task that outlives the `with` block, or a forked child, has the context but not the lock."""
    lease = _held.get({}).get((store, thread_id))
    return lease is not None and lease.is_active()


def _now(tables: Tables) -> Expression:
    """The database's clock, so that workers' clocks need not agree."""
    if tables.postgres:
        return cast(extract("epoch", func.clock_timestamp()), Double)
    return sql.constant("((julianday('now') - 2440587.5) * 86400)")


def _expiry(tables: Tables) -> Expression:
    return _now(tables) + cast(bindparam("lease", type_=Double), Double)


def _take(tables: Tables) -> Any:
    insert: Any = (postgresql.insert if tables.postgres else sqlite.insert)(tables.locks)
    claim = {"thread_id": sql.text_param("thread"), "holder": sql.text_param("token"), "expires_at": _expiry(tables)}
    return insert.values(claim).on_conflict_do_nothing()


def _take_over(tables: Tables) -> Any:
    """Skips a row that is locked, so that a holder stuck in a write cannot hold up a waiter past its timeout."""
    table, token = tables.locks, sql.text_param("token")
    old = table.alias("old")
    is_free = (old.c.expires_at < _now(tables)) | (old.c.holder == token)
    free = select(old.c.thread_id).where(sql.in_thread(old), is_free).with_for_update(skip_locked=True)
    return update(table).where(sql.in_thread(table), free.exists()).values(holder=token, expires_at=_expiry(tables))


def _renew(tables: Tables) -> Any:
    is_ours = sql.in_thread(tables.locks) & (tables.locks.c.holder == sql.text_param("token"))
    return update(tables.locks).where(is_ours).values(expires_at=_expiry(tables))


def _release(tables: Tables) -> Any:
    return delete(tables.locks).where(is_holder(tables))


class Lease:
    """One use of a thread's lock. `attempt` and `release` are bodies for `Store.call` or `acall`."""

    def __init__(self, store: Store, thread_id: str, timeout: float | None, lease: float) -> None:
        self._store = store
        self._thread_id = thread_id
        self._timeout = timeout
        self._lease = lease
        self.token = secrets.token_hex(16)
        self._started = time.monotonic()
        self._pause = 0.005
        self._done = threading.Event()
        self._pid = os.getpid()
        self._safe_until = 0.0
        self.was_taken = False

    def is_active(self) -> bool:
        return not self._done.is_set() and self._pid == os.getpid()

    def may_be_lost(self) -> bool:
        return time.monotonic() > self._safe_until

    def _write(self, operation: Callable[[Link], T]) -> T:
        # On Postgres, a process that froze inside a transaction would keep the row locked. On SQLite, a
        # lent connection may open a transaction by itself, which only ours would commit.
        return self._store.write(operation, atomic=not self._store.postgres)

    def _claim(self, *statements: sql.Statement) -> bool:
        def claim(link: Link) -> bool:
            started = time.monotonic()
            for statement in statements:
                link.run(statement, thread=self._thread_id, token=self.token, lease=self._lease)
            is_ours = rows(link).holds_lock(self._thread_id, self.token)
            self._safe_until = started + self._lease if is_ours else 0.0
            return is_ours

        return self._write(claim)

    def attempt(self) -> float | None:
        """Try to take the lock. None on success, else how long to wait before the next try."""
        self._store.require_extra_tables("A thread lock")
        if self._claim(_take, _take_over):
            self.was_taken = True
            if self._done.is_set():  # the caller was cancelled meanwhile
                self.release()
            return None
        left = float("inf") if self._timeout is None else self._timeout - (time.monotonic() - self._started)
        if left <= 0:
            raise LockTimeoutError(
                f"Thread {self._thread_id!r} stayed locked by another run for {self._timeout} s. "
                "Try again later, or pass a longer `timeout`."
            )
        self._pause = min(self._pause * 1.5, 0.25)
        return min(left, self._pause * random.uniform(0.5, 1))

    def enter(self) -> None:
        """Called in the holder's own context, once the lock is taken."""
        _held.set({**_held.get({}), (self._store, self._thread_id): self})
        _entered.setdefault((self._store, self._thread_id), self)
        threading.Thread(target=self._keep_alive, name="langgraph-compat-lease", daemon=True).start()

    def leave(self) -> None:
        self._done.set()
        _held.set({key: lease for key, lease in _held.get({}).items() if lease is not self})
        if _entered.get((self._store, self._thread_id)) is self:
            del _entered[self._store, self._thread_id]

    def _keep_alive(self) -> None:
        while not self._done.wait(min(self._lease / 4, threading.TIMEOUT_MAX)):
            try:
                if not self._store.call(lambda: self._claim(_renew)) and not self._done.is_set():
                    logger.warning("The lock on thread %r passed to another holder", self._thread_id)
                    return
            except CompatError as error:
                logger.warning("Could not renew the lock on thread %r: %s", self._thread_id, error)

    def release(self) -> None:
        if self._pid != os.getpid():
            return  # a forked child is leaving its parent's `with` block
        try:
            self._write(lambda link: link.run(_release, thread=self._thread_id, holder=self.token))
        except CompatError as error:
            # The work under the lock is done and stored, and the lease runs out by itself.
            logger.warning("Could not release the lock on thread %r: %s", self._thread_id, error)
