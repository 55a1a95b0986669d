"""Retention that runs by itself: one pass over what changed or expired, and the thread that starts passes."""

import logging
import os
import random
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from hashlib import sha256
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

from sqlalchemy import Double, bindparam, cast, delete, func, select

from langgraph_compat._json import orjson
from langgraph_compat._util import LRUCache
from langgraph_compat.db import claims, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database, StoppedError
from langgraph_compat.db.driver_errors import loggable
from langgraph_compat.db.locks import Lease
from langgraph_compat.db.sql import Row
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import (
    CompatError,
    DatabaseError,
    InvalidInputError,
    LockLostError,
)
from langgraph_compat.maintenance import activity, marks, orphans, retention
from langgraph_compat.maintenance.batches import Pacer
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire import ids

logger = logging.getLogger("langgraph_compat.retention")

# The lease, and each policy's progress, are rows of the lock table under ids that no thread has.
_ROW = "\x01langgraph-compat retention"
# So is the note of each deletion that `on_delete` has yet to hear of, with the thread's id as its holder.
_DELETING = f"{_ROW} deleting "
_LEASE = 20.0
# A checkpoint is stored a while after its id was made, by a clock that may be behind ours.
_OVERLAP = 300.0
# An imported thread has old ids, and a hand-made one has ids with no time. Only a sweep of all ids finds those.
_SWEEP_EVERY = 24 * 3600.0
# A run that has read its thread, and stored nothing for this long, is taken for ended.
_LONGEST_STEP = 3600.0
_PAGE = 1000
_FAILURES_LOGGED = 10
# Context variables that describe one call: our own (its locks, its cancellation), its span, and its run's config.
_OF_ONE_CALL = ("langgraph_compat_", "current_context", "child_runnable_config")


@dataclass(frozen=True, kw_only=True)
class Retention:
    """What a saver removes by itself, in the background.

    A pass visits the threads that changed or expired since the last one, which `migrate --index-recent` makes cheaper,
    and once a day all of them. It covers each Postgres schema that the saver has served in this process, and leaves a
    thread that is in use or locked for the next pass. A failed pass is tried again, and fails no run.

    A breakpoint leaves no mark, so any thread with a node left to run counts as waiting, unless its run failed, was
    stopped or was abandoned. A spared thread is still pruned. One that `copy_thread` made is idle from that time.

    Args:
        keep_last: Prune each thread to this many checkpoints.
        idle_for: Delete a thread whose newest checkpoint is older than this.
        every: The time between two passes, whichever worker makes them.
        spare_interrupted: Never delete a thread that waits at `interrupt()` or at a breakpoint.
        spare_pinned: Never delete a pinned thread.
        on_delete: Called in the background thread with a list of ids, once those threads are deleted. If it raises
            or its process dies, the next pass calls it with them again.
    """

    keep_last: int | None = None
    idle_for: timedelta | None = None
    every: timedelta = timedelta(minutes=10)
    spare_interrupted: bool = True
    spare_pinned: bool = True
    on_delete: Callable[[list[str]], object] | None = None

    def __post_init__(self) -> None:
        if self.keep_last is None and self.idle_for is None:
            raise InvalidInputError("No rule says what to delete. Give Retention `keep_last`, `idle_for`, or both.")
        if self.keep_last is not None and (type(self.keep_last) is not int or self.keep_last < 1):
            raise InvalidInputError(f"`keep_last` is {self.keep_last!r}. Give a whole number of at least 1.")
        if self.on_delete is not None and (not callable(self.on_delete) or iscoroutinefunction(self.on_delete)):
            raise InvalidInputError(
                "`on_delete` is called in a background thread. Give a plain function that takes a list of thread ids."
            )
        for name, span in {
            "every": self.every,
            **({} if self.idle_for is None else {"idle_for": self.idle_for}),
        }.items():
            if not isinstance(span, timedelta) or span <= timedelta():
                raise InvalidInputError(f"`{name}` is {span!r}. Give a timedelta above zero.")


class _Progress(NamedTuple):
    """Unix times: when the last complete pass began, when the last sweep did, and the idle time that it applied."""

    passed: float = 0.0
    swept: float = 0.0
    cutoff: float = 0.0


def _progress(tables: Tables) -> Any:
    row = tables.locks.c
    return select(row.holder, row.expires_at - tables.dialect.now()).where(sql.in_thread(tables.locks))


def _save_progress(tables: Tables) -> Any:
    due = tables.dialect.now() + cast(bindparam("wait", type_=Double), Double)
    values = {"thread_id": sql.text_param("thread"), "holder": sql.text_param("progress"), "expires_at": due}
    return sql.on_conflict(tables.dialect.insert(tables.locks).values(values), ("holder", "expires_at"))


def _noted_deletions(tables: Tables) -> Any:
    row = tables.locks.c
    is_note = row.thread_id.startswith(sql.text_param("start"))
    return select(row.thread_id, row.holder).where(is_note).order_by(row.expires_at)


def _delete_row(tables: Tables) -> Any:
    return delete(tables.locks).where(sql.in_thread(tables.locks))


def _drop_note(row: str, conn: Connection) -> None:
    conn.run(_delete_row, thread=row)


def _made_between(tables: Tables) -> Any:
    """Bounded by checkpoint ids, so that the index by recency serves the query, where there is one."""
    row = tables.checkpoints.c
    made = tables.dialect.in_byte_order(row.checkpoint_id)
    # With DISTINCT, SQLite would rather scan the primary key, which is in thread order.
    return select(row.thread_id).where(made >= sql.text_param("low"), made < sql.text_param("high"))


def _totals(tables: Tables, resumes: bool) -> Any:
    row = tables.checkpoints.c
    page = select(row.thread_id, func.count(), func.max(row.checkpoint_id)).group_by(row.thread_id)
    page = page.order_by(row.thread_id).limit(sql.constant(_PAGE))
    return page.where(row.thread_id > sql.text_param("after")) if resumes else page


def _id_at(seconds: float) -> str:
    return ids.mint(int(max(seconds, 0) * 1e9))


class _Pass:
    def __init__(self, worker: "RetentionWorker", db: Database) -> None:
        self._worker, self._db = worker, db
        self._policy = policy = worker.policy
        self._row = f"{_ROW} {policy.keep_last} {policy.idle_for} {policy.spare_interrupted} {policy.spare_pinned}"
        self._pacer = Pacer(db)
        self._postponed = worker.postponed[db.schema_name]
        self._has_callback_failed = False
        self._removed, self._visited, self._failed = Removed(), 0, 0

    def _read(self, statement: sql.Statement, *options: Any, **params: Any) -> list[Row]:
        return self._db.call(lambda: self._db.read(lambda conn: conn.run(statement, *options, **params)))

    def _stored_progress(self) -> tuple[_Progress, float]:
        """With the seconds until the next pass is due."""
        for text, wait in self._read(_progress, thread=self._row):
            with suppress(ValueError, TypeError):  # a later release's, or edited
                return _Progress(*map(float, orjson.loads(text)[:3])), wait
        return _Progress(), 0.0

    def run_if_due(self) -> float:
        """Returns the seconds until it is worth asking again."""
        db, every = self._db, self._policy.every.total_seconds()
        db.call(partial(db.require_extra_tables, "Retention"))
        if 0 < (wait := self._stored_progress()[1]) <= every:
            return wait
        lease = Lease(db, _ROW, _LEASE)
        if not db.call(lease.attempt):
            return min(every, _LEASE)
        lease.start_renewing()
        try:
            earlier, wait = self._stored_progress()
            if 0 < wait <= every:
                return wait
            values = {"thread": self._row, "progress": sql.json_text([*self._run(earlier, lease)]), "wait": every}
            db.call(lambda: db.write(lambda conn: conn.run(_save_progress, **values)))
            return every
        finally:
            lease.stop_renewing()
            db.call(lease.release)

    def _run(self, earlier: _Progress, lease: Lease) -> _Progress:
        self._report_deletions()
        now, idle_for = time.time(), self._policy.idle_for
        cutoff = 0.0 if idle_for is None else max(0.0, now - idle_for.total_seconds())
        # Under row-level security, the last pass may have seen another tenant's rows.
        sees_all = not ((found := self._db.readiness.last) and found.secured)
        is_sweep = not (sees_all and 0 <= now - earlier.swept < _SWEEP_EVERY)
        due = self._sweep(cutoff) if is_sweep else self._due_since(earlier, cutoff)
        policy = partial(self._apply_policy, idle_since=datetime.fromtimestamp(cutoff, UTC))
        for work, thread_ids in (policy, due), (self._remove_orphans, self._orphaned(earlier, is_sweep)):
            for thread_id in thread_ids:
                started = time.monotonic()
                deleted = self._removed.threads
                self._db.call(partial(self._visit, thread_id, work))
                if self._removed.threads > deleted:
                    self._report_deletions()
                # Two thirds of the time are left to the application's own calls.
                self._worker.pause(min(2 * (time.monotonic() - started), 1.0))
                if lease.may_be_lost():
                    raise LockLostError("Another worker has taken the pass over.")
        if is_sweep:
            self._db.call(partial(self._pacer.write, claims.remove_orphans))
        removed = self._removed
        logger.log(
            logging.INFO if self._visited else logging.DEBUG,
            "Retention on %s visited %d threads in %.1f s. It removed %d checkpoints and %d bytes, with %d whole "
            "threads, and failed on %d threads",
            *(self._db.connector.description, self._visited, time.time() - now),
            *(removed.checkpoints, removed.bytes, removed.threads, self._failed),
        )
        return _Progress(now, now if is_sweep else earlier.swept, cutoff)

    def _report_deletions(self) -> None:
        """A thread is noted before its deletion and until the callback returns, so no crash loses its id."""
        if self._policy.on_delete is None or self._has_callback_failed:
            return
        db, noted = self._db, self._read(_noted_deletions, start=_DELETING)
        # A thread that exists was spared at the last moment, or its id is in use again.
        gone = db.call(lambda: db.read(lambda conn: [one for _, one in noted if not activity.of_thread(conn, one)]))
        try:
            if gone:
                self._policy.on_delete(gone)
        except Exception as error:
            logger.warning("`on_delete` failed, and will get %r again: %s", gone[:10], loggable(error))
            self._has_callback_failed = True
        else:
            for row, _ in noted:
                db.call(partial(db.write, partial(_drop_note, row)))

    def _sweep(self, cutoff: float) -> Iterator[str]:
        keep_last, after = self._policy.keep_last, None
        while page := self._read(_totals, after is not None, after=after):
            for thread_id, count, newest in page:
                if (keep_last is not None and count > keep_last) or (cutoff and (ids.time_of(newest) or 0) < cutoff):
                    yield thread_id
            after = page[-1][0]
            self._worker.pause(0)

    def _due_since(self, earlier: _Progress, cutoff: float) -> list[str]:
        spans = [(earlier.cutoff, cutoff + 1)] if cutoff else []
        if self._policy.keep_last is not None:
            spans.append((earlier.passed, time.time() + _SWEEP_EVERY))
        found = set(self._postponed)
        for low, high in spans:
            found.update(row[0] for row in self._read(_made_between, low=_id_at(low - _OVERLAP), high=_id_at(high)))
        return sorted(found)

    def _orphaned(self, earlier: _Progress, is_sweep: bool) -> Iterator[str]:
        """Between sweeps: the threads that lost all their checkpoints, and those whose id may have been used again."""
        listed, changed = orphans.candidates(self._db), None
        while found := self._db.call(lambda: next(listed, None)):
            if changed is None and not is_sweep:
                span = {"low": _id_at(earlier.passed - _OVERLAP), "high": _id_at(time.time() + _SWEEP_EVERY)}
                changed = {row[0] for row in self._read(_made_between, **span)}
            if changed is None or not found[1] or found[0] in changed:
                yield found[0]

    def _remove_orphans(self, thread_id: str) -> None:
        self._removed += orphans.remove(self._db, thread_id, self._pacer)

    def _visit(self, thread_id: str, work: Callable[[str], None]) -> None:
        """A thread that fails must not hold up those after it, in this pass and so in every pass."""
        try:
            work(thread_id)
        except (StoppedError, CancelledError):
            raise
        except Exception as error:
            if isinstance(error, DatabaseError | LockLostError) or not isinstance(error, CompatError):
                self._postponed.add(thread_id)  # the cause may pass
                self._db.read(lambda conn: conn.run(_progress, thread=self._row))  # an outage ends the pass
            self._failed += 1
            if self._failed <= _FAILURES_LOGGED:
                logger.warning("Retention left thread %r as it is: %s", thread_id, loggable(error))

    def _apply_policy(self, thread_id: str, idle_since: datetime) -> None:
        def is_unused(conn: Connection) -> bool:
            if is_used := self._worker.is_starting(thread_id) or (expires and _is_locked(thread_id, conn)):
                self._postponed.add(thread_id)
            return not (is_used or self._worker.is_stopped)

        db, policy = self._db, self._policy
        self._postponed.discard(thread_id)
        if (info := db.read(partial(activity.of_thread, thread_id=thread_id))) is None:
            return
        rules = retention.Policy(spare_interrupted=policy.spare_interrupted, spare_pinned=policy.spare_pinned)
        has_expired = partial(
            retention.has_expired,
            watched=marks.Watched(thread_id),
            policy=rules,
            since=idle_since,
            key=self._worker.serializer,
        )
        expires = policy.idle_for is not None and info.is_idle(idle_since) and db.snapshot(has_expired)
        if not (expires or (policy.keep_last is not None and info.checkpoints > policy.keep_last)):
            return
        if not db.read(is_unused):
            return
        self._visited += 1
        # `is_unused` is asked again in each transaction, since planning a large thread takes a while.
        shared: dict[str, Any] = {"serializer": self._worker.serializer, "pacer": self._pacer}
        if expires:
            if policy.on_delete is not None:
                row = _DELETING + sha256(thread_id.encode()).hexdigest()
                db.write(lambda conn: conn.run(_save_progress, thread=row, progress=thread_id, wait=0.0))
            removed = retention.delete_counting(
                db, thread_id, only_if=lambda conn: has_expired(conn) and is_unused(conn), **shared
            )
            self._removed += replace(removed, thread_ids=[])
        elif policy.keep_last is not None:
            self._removed += retention.prune_thread(db, thread_id, policy.keep_last, while_true=is_unused, **shared)


def _is_locked(thread_id: str, conn: Connection) -> bool:
    return any(left > 0 for _, left in conn.run(_progress, thread=thread_id))


def _lasting_context() -> Context:
    """The caller's context variables, which an engine's or a pool's hooks may need, without those of this one call."""
    context = Context()
    for variable, value in copy_context().items():
        if not variable.name.startswith(_OF_ONE_CALL):
            context.run(variable.set, value)
    return context


class RetentionWorker:
    """One for a saver and its copies. Its thread starts with their first use in each process."""

    def __init__(self, policy: Retention) -> None:
        if not isinstance(policy, Retention):
            raise InvalidInputError(f"`retention` is a {type(policy).__name__}. Give Retention(keep_last=...).")
        self.policy = policy
        self._pid: int | None = None
        self._threads: dict[int, threading.Thread] = {}
        self._stop = threading.Event()
        # When each thread was read by a run that has stored no checkpoint since. Its start must stay until then.
        self._starting = LRUCache[str, float](16384)
        # By schema, the threads that the next pass tries again.
        self.postponed = defaultdict[str | None, set[str]](set)

    def note_use(self, db: Database, serializer: Serializer) -> None:
        self._db, self.serializer = db, serializer
        if self._pid == (pid := os.getpid()):
            return
        stop = threading.Event()
        thread = threading.Thread(
            target=_lasting_context().run,
            args=(_work, weakref.ref(self), stop),
            name="langgraph-compat-retention",
            daemon=True,
        )
        if self._threads.setdefault(pid, thread) is thread:
            self._pid, self._stop, self._starting = pid, stop, LRUCache(16384)
            weakref.finalize(self, stop.set)
            thread.start()

    def note_start(self, thread_id: str) -> None:
        self._starting.set(thread_id, time.monotonic())

    def note_stored(self, thread_id: str) -> None:
        self._starting.pop(thread_id)

    def is_starting(self, thread_id: str) -> bool:
        return (read := self._starting.get(thread_id)) is not None and time.monotonic() - read < _LONGEST_STEP

    @property
    def is_stopped(self) -> bool:
        return self._stop.is_set()

    def pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise StoppedError

    def run_passes(self) -> float:
        """One in each schema that the saver has served, where it is due. Returns the seconds until the next."""
        waits = [self.policy.every.total_seconds()]
        for schema in self._db.readiness.schemas or [None]:
            try:
                waits.append(_Pass(self, self._db.in_background(schema, self._stop)).run_if_due())
            except StoppedError:
                break
            except Exception as error:
                logger.warning("A retention pass failed, and will be tried again: %s", loggable(error))
        return min(waits)

    def stop(self) -> threading.Thread | None:
        """Returns the thread, which ends after its current step."""
        thread, self._pid = self._threads.pop(os.getpid(), None), None
        self._stop.set()
        return thread


def _work(reference: "weakref.ref[RetentionWorker]", stop: threading.Event) -> None:
    """Holds the worker only during a pass, so that a saver which is dropped takes its thread with it."""
    # The first call, which has just begun, prepares the tables.
    wait = 0.05
    while not stop.wait(min(wait * random.uniform(1, 1.05), threading.TIMEOUT_MAX)):
        if (worker := reference()) is None:
            return
        wait = worker.run_passes()
        del worker
