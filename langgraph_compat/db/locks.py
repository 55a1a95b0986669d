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
from contextvars import ContextVar, Token, copy_context
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Double, bindparam, cast, delete, select, update

from langgraph_compat.backends.base import is_holder
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.sql import Expression
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import CompatError, LockLostError, LockTimeoutError

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")


# A dropped generator is finalized at any moment. Its release waits this long after a write has asked for the token.
_WRITE_IN_FLIGHT = 0.25

# LangGraph copies the context into the threads and tasks that save for a run.
_held: ContextVar[Mapping[tuple[object, str], "Hold"]] = ContextVar("langgraph_compat_locks")
# This process's leases, for writers that the context does not reach, as under a web framework's dependency.
_entered: dict[tuple[object, str], "Lease"] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_entered.clear)


def _callers_hold(key: tuple[object, str]) -> "Hold | None":
    hold = outer = _held.get({}).get(key)
    while outer and outer.ended_elsewhere:
        outer = outer.outer
    return outer if outer and outer.is_open() else hold


def current_holder(db: Database, thread_id: str) -> str | None:
    """The token that a write must still hold, if it is made under a thread's lock."""
    if not (_entered or _held.get({})):
        return None
    key = db.identity, thread_id
    hold, lease = _callers_hold(key), _entered.get(key)
    # A generator closed by another task leaves its lock in this ContextVar. The writer is then a later request
    # or what is left of the block's run, so it is stopped only while the lock has a new holder.
    if hold and (not hold.ended_elsewhere or lease not in (None, hold.lease)):
        if hold.in_generator:
            hold.lease.busy_until = time.monotonic() + _WRITE_IN_FLIGHT
        return hold.lease.token
    # Only when in doubt: a writer that has nothing to do with the lock must not fail because it was released.
    return lease.token if lease and lease.may_be_lost() else None


def _expiry(tables: Tables) -> Expression:
    return tables.dialect.now() + cast(bindparam("lease", type_=Double), Double)


def _take(tables: Tables) -> Any:
    insert: Any = tables.dialect.insert(tables.locks)
    claim = {"thread_id": sql.text_param("thread"), "holder": sql.text_param("token"), "expires_at": _expiry(tables)}
    return insert.values(claim).on_conflict_do_nothing()


def _take_over(tables: Tables) -> Any:
    """Skips a row that is locked, so that a holder stuck in a write cannot hold up a waiter past its timeout."""
    table, token = tables.locks, sql.text_param("token")
    old = table.alias("old")
    is_free = (old.c.expires_at < tables.dialect.now()) | (old.c.holder == token)
    free = select(old.c.thread_id).where(sql.in_thread(old), is_free).with_for_update(skip_locked=True)
    return update(table).where(sql.in_thread(table), free.exists()).values(holder=token, expires_at=_expiry(tables))


def _renew(tables: Tables) -> Any:
    is_ours = sql.in_thread(tables.locks) & (tables.locks.c.holder == sql.text_param("token"))
    return update(tables.locks).where(is_ours).values(expires_at=_expiry(tables))


def _release(tables: Tables) -> Any:
    return delete(tables.locks).where(is_holder(tables))


class Lease:
    """One row of the lock table. `attempt` and `release` are bodies for `Database.call` or `acall`."""

    def __init__(self, db: Database, thread_id: str, lease: float) -> None:
        self._database = db
        self._thread_id = thread_id
        self._lease = lease
        self.token = secrets.token_hex(16)
        # Hooks on an engine or a pool read the tenant from the holder's context variables.
        self.context = copy_context()
        self._done = threading.Event()
        self._pid = os.getpid()
        self._safe_until = 0.0
        self._tables: Tables | None = None
        self.was_taken = self.was_dropped = False
        self.busy_until = 0.0
        self.holds: set[Hold] = set()
        # Re-entrant, since the garbage collector can end a generator's block at any point.
        self.guard = threading.RLock()

    def is_active(self) -> bool:
        return not self._done.is_set() and self._pid == os.getpid()

    def may_be_lost(self) -> bool:
        return time.monotonic() > self._safe_until

    def _write(self, operation: Callable[[Connection], T]) -> T:
        # No transaction where none is needed, since a process that froze inside one would keep the row locked.
        return self._database.write(
            partial(self._where_taken, operation), atomic=not self._database.backend.commits_lone_statements
        )

    def _where_taken(self, operation: Callable[[Connection], T], conn: Connection) -> T:
        """Another request may have changed a shared connection's search path since the lock was taken."""
        if self._tables is not None:
            conn.tables, conn.extra_tables, conn.locate = self._tables, "usable", None
        result = operation(conn)
        self._tables = conn.tables
        return result

    def _claim(self, *statements: sql.Statement) -> bool:
        def claim(conn: Connection) -> bool:
            started = time.monotonic()
            for statement in statements:
                conn.run(statement, thread=self._thread_id, token=self.token, lease=self._lease)
            is_ours = conn.backend.holds_lock(self._thread_id, self.token)
            self._safe_until = started + self._lease if is_ours else 0.0
            return is_ours

        return self._write(claim)

    def attempt(self) -> bool:
        """Try once to take the lock."""
        self._database.require_extra_tables("A thread lock")
        if self._claim(_take, _take_over):
            self.was_taken = True
            if self._done.is_set():  # the caller was cancelled meanwhile
                self.release()
        return self.was_taken

    def start_renewing(self) -> None:
        run = self.context.copy().run
        threading.Thread(target=run, args=(self._keep_alive,), name="langgraph-compat-lease", daemon=True).start()

    def stop_renewing(self) -> None:
        self._done.set()

    def _keep_alive(self) -> None:
        while not self._done.wait(min(self._lease / 4, threading.TIMEOUT_MAX)):
            try:
                if not self._database.call(lambda: self._claim(_renew)) and not self._done.is_set():
                    logger.warning("The lock on thread %r passed to another holder", self._thread_id)
                    return
            except CompatError as error:
                logger.warning("Could not renew the lock on thread %r: %s", self._thread_id, error)
            except Exception as error:  # from a hook of the application, whose next call may succeed
                logger.warning("Could not renew the lock on thread %r: %s", self._thread_id, type(error).__name__)

    def release(self) -> None:
        if self._pid != os.getpid():
            return  # a forked child is leaving its parent's `with` block
        if self.was_dropped:
            self._database.sleep(max(0.0, self.busy_until - time.monotonic()))
        try:
            self._write(lambda conn: conn.run(_release, thread=self._thread_id, holder=self.token))
        except CompatError as error:
            # The work under the lock is done and stored, and the lease runs out by itself.
            logger.warning("Could not release the lock on thread %r: %s", self._thread_id, error)


class Hold:
    """One `with` block of a thread's lock.

    A generator that yields inside its block leaves the block in its consumer's context, even after the consumer
    has dropped it. A block entered from that context may so be a part of it, or the next request. Such blocks
    share the generator's lease, one at a time, and the last to end releases it.
    """

    def __init__(self, db: Database, thread_id: str, timeout: float | None, lease: float, in_generator: bool) -> None:
        self._key = db.identity, thread_id
        self._database = db
        self._timeout = timeout
        self.in_generator = in_generator
        self._started = time.monotonic()
        self._pause = 0.005
        self._inner: Hold | None = None
        self._mark: Token[Any] | None = None
        self.lease = Lease(db, thread_id, lease)
        self.outer: Hold | None = None
        self.ended_elsewhere = False

    def is_open(self) -> bool:
        """A task that outlives the `with` block, or a forked child, has the context but not the lock."""
        return self in self.lease.holds and self.lease.is_active()

    @property
    def may_change_tenant(self) -> bool:
        """Whether it is entered inside a block for the same thread id, which may be another tenant's thread."""
        outer = _callers_hold(self._key)
        return (
            self._database.backend.admin.has_places
            and self._database.connector.is_lent
            and outer is not None
            and outer.is_open()
        )

    def check_tenant(self) -> None:
        outer, thread_id = _callers_hold(self._key), self._key[1]
        if outer is None or self._database.read(lambda conn: conn.backend.holds_lock(thread_id, outer.lease.token)):
            return
        if outer.is_open():
            raise LockLostError(
                f"The enclosing block's lock on thread {thread_id!r} is another tenant's, or was lost. "
                "Leave that block before you take this lock."
            )

    def join(self) -> bool | None:
        """Enter under the caller's own block. False if that must wait, and None if there is no such block."""
        if (outer := _callers_hold(self._key)) is None or not outer.is_open():
            return None
        if not outer.in_generator:
            return True
        with outer.lease.guard:
            if outer._inner is not None or not outer.is_open():
                return False
            outer._inner, self.outer, self.lease = self, outer, outer.lease
            self._open()
        return True

    def pause(self) -> float:
        """How long to wait before the next try."""
        left = float("inf") if self._timeout is None else self._timeout - (time.monotonic() - self._started)
        if left <= 0:
            raise LockTimeoutError(
                f"Thread {self._key[1]!r} stayed locked by another run for {self._timeout} s. "
                "Try again later, or pass a longer `timeout`."
            )
        self._pause = min(self._pause * 1.5, 0.25)
        return min(left, self._pause * random.uniform(0.5, 1))

    def enter(self) -> None:
        """Called in the holder's own context, once the lease is taken."""
        self._open()
        _entered.setdefault(self._key, self.lease)
        self.lease.start_renewing()

    def _open(self) -> None:
        self.lease.holds.add(self)
        self._mark = _held.set({**_held.get({}), self._key: self})

    def leave(self) -> bool:
        """End the block, from any context. True if the lease is now to be released."""
        if self._mark is not None:
            self._leave_context(self._mark)
        with self.lease.guard:
            self.lease.holds.discard(self)
            if self.outer is not None:
                # A block that is still open inside this one keeps the turn.
                self.outer._inner = self._inner
                if self._inner is not None:
                    self._inner.outer = self.outer
            if self.lease.holds:
                return False
            self.lease.stop_renewing()
            self.lease.was_dropped = self.ended_elsewhere
        if _entered.get(self._key) is self.lease:
            del _entered[self._key]
        return self.lease.was_taken

    def _leave_context(self, mark: Token[Any]) -> None:
        holds = dict(_held.get({}))
        try:
            _held.reset(mark)
        except ValueError:  # the mark is of another context
            self.ended_elsewhere = True
        self._mark = None
        if (top := holds.get(self._key)) is self or (
            top is not None and top.ended_elsewhere and not self.ended_elsewhere
        ):
            del holds[self._key]
            if self.outer is not None and self.outer.is_open():
                holds[self._key] = self.outer
        _held.set(holds)
