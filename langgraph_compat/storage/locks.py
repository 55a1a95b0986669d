"""Thread locks, as leases in a table.

A lease needs no session, so it works on SQLite and behind PgBouncer, and it runs out when its holder
dies. Each write made under one checks the holder's token in its own transaction.
"""

import logging
import random
import secrets
import threading
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from sqlalchemy import Double, bindparam, cast, delete, extract, func, update
from sqlalchemy.dialects import postgresql, sqlite

from langgraph_compat.errors import CompatError, LockTimeoutError
from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import is_holder
from langgraph_compat.storage.sql import Expression
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.storage.tables import Tables

logger = logging.getLogger("langgraph_compat")

# LangGraph copies the context into the threads and tasks that save for a run.
_held: ContextVar[Mapping[tuple[Store, str], str]] = ContextVar("langgraph_compat_locks")


def current_holder(store: Store, thread_id: str) -> str | None:
    """The token under which the calling context holds a thread's lock, if it took one."""
    return _held.get({}).get((store, thread_id))


def _now(tables: Tables) -> Expression:
    """The database's clock, so that workers' clocks need not agree."""
    if tables.postgres:
        return cast(extract("epoch", func.clock_timestamp()), Double)
    return sql.constant("((julianday('now') - 2440587.5) * 86400)")


def _expiry(tables: Tables) -> Expression:
    return _now(tables) + cast(bindparam("lease", type_=Double), Double)


def _take(tables: Tables) -> Any:
    table, token = tables.locks, sql.text_param("holder")
    insert: Any = (postgresql.insert if tables.postgres else sqlite.insert)(table)
    claim = {"holder": token, "expires_at": _expiry(tables)}
    return insert.values(thread_id=sql.text_param("thread"), **claim).on_conflict_do_update(
        index_elements=[table.c.thread_id], set_=claim, where=table.c.expires_at < _now(tables)
    )


def _renew(tables: Tables) -> Any:
    return update(tables.locks).where(is_holder(tables)).values(expires_at=_expiry(tables))


def _release(tables: Tables) -> Any:
    return delete(tables.locks).where(is_holder(tables))


class Lease:
    """One use of a thread's lock. `attempt` and `release` are bodies for `Store.call` or `acall`."""

    def __init__(self, store: Store, thread_id: str, timeout: float | None, lease: float) -> None:
        self._store = store
        self._thread_id = thread_id
        self._timeout = timeout
        self._lease = lease
        self._token = secrets.token_hex(16)
        self._started = time.monotonic()
        self._pause = 0.005
        self._done = threading.Event()
        self.was_taken = False

    def _claim(self, statement: sql.Statement) -> bool:
        def claim(link: Link) -> bool:
            link.run(statement, thread=self._thread_id, holder=self._token, lease=self._lease)
            return rows(link).holds_lock(self._thread_id, self._token)

        return self._store.write(claim)

    def attempt(self) -> float | None:
        """Try to take the lock. None on success, else how long to wait before the next try."""
        self._store.require_extra_tables("A thread lock")
        if self._claim(_take):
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
        _held.set({**_held.get({}), (self._store, self._thread_id): self._token})
        threading.Thread(target=self._keep_alive, name="langgraph-compat-lease", daemon=True).start()

    def leave(self) -> None:
        self._done.set()
        _held.set({key: token for key, token in _held.get({}).items() if token != self._token})

    def _keep_alive(self) -> None:
        while not self._done.wait(self._lease / 4):
            try:
                if not self._store.call(lambda: self._claim(_renew)) and not self._done.is_set():
                    logger.warning("The lock on thread %r passed to another holder", self._thread_id)
                    return
            except CompatError as error:
                logger.warning("Could not renew the lock on thread %r: %s", self._thread_id, error)

    def release(self) -> None:
        try:
            self._store.write(lambda link: link.run(_release, thread=self._thread_id, holder=self._token), atomic=False)
        except CompatError as error:
            # The work under the lock is done and stored, and the lease runs out by itself.
            logger.warning("Could not release the lock on thread %r: %s", self._thread_id, error)
