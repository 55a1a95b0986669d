"""A run's claim on its thread: keeping it, and giving it back."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from langgraph_compat.backends.changes import Fence, Put
from langgraph_compat.db import claims, driver_errors
from langgraph_compat.db.claims import ACTIVE, EXCLUSIVE, LEASE, Claim, State
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.schema import SchemaState
from langgraph_compat.errors import (
    InvalidInputError,
    RunStoppedError,
)
from langgraph_compat.runs.request import Request
from langgraph_compat.runs.run import Run, open_runs
from langgraph_compat.wire.thread_metadata import application_keys

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")

# A node starts only if the claim was seen in the last so many seconds. `stop_run` waits this long, and so is exact.
CHECK_EVERY = 0.5


def no_claims(feature: str) -> InvalidInputError:
    return InvalidInputError(
        f"{feature} needs the table compat_runs, which this role may not use. Run `langgraph-compat migrate`, and give "
        "that table the grants and policies of `checkpoints`."
    )


class ThreadClaim:
    """`check` and `release` block, so they run inside a body given to `Database.call` or `acall`."""

    def __init__(self, run: Run, db: Database, request: Request) -> None:
        self.run, self.db, self.request, self.thread_id = run, db, request, request.thread_id
        # A checkpoint id marks a deliberate fork, which waits for nobody, unless it comes with an answer.
        self.is_fork = request.policy == "allow" or (request.checkpoint_id is not None and run.answer is None)
        self.row = Claim(run.token, run.token, run.kind, "waiting", request_key=request.key)
        # Set once the thread is ours. It stays None where the table cannot be used.
        self.fence: Fence | None = None
        # The tables in which it has a row, as a holder or in the queue.
        self.schema: SchemaState | None = None
        self.has_thread = self.has_stored_checkpoint = self.has_stored_writes = False
        # Whether a later commit has taken the claim to disk.
        self.is_synced = False
        # The row's state when it was last read.
        self.state: State | None = "running"
        self.is_lost = self.is_ending = self.is_released = False
        # For the heartbeat.
        self.checked_at = self.renewed_at = self.beaten_at = 0.0
        self.is_renewing = self.in_callers_transaction = False
        self.spare_address: str | None = None
        # How the run has ended, and whether that uses up its idempotency key.
        self.outcome: State = "ended"
        self.is_served = False
        # Whether the unfinished run that it continues had stored a checkpoint.
        self._follows_progress = False
        self._is_attempting, self._lock = False, threading.Lock()

    @contextmanager
    def being_taken(self) -> Iterator[None]:
        """If the run is cancelled meanwhile, what this block has stored is given back after it."""
        self._is_attempting = True
        try:
            yield
        finally:
            with self._lock:
                self._is_attempting, was_cancelled = False, self.is_ending
            if was_cancelled:
                # Not in place: an async driver's coroutines would not see a context that this greenlet enters.
                self.release_in_a_thread()

    def inherit_keys(self, last: Claim) -> None:
        """A run that finishes another's work finishes its request too, or a retry would repeat that work.

        Input that was never stored is no part of the thread, so its request must stay open.
        """
        self._follows_progress = self.row.since > last.since
        keys = last.keys if self._follows_progress or last.kind != "input" else []
        self.row = self.row.with_keys([self.row.own_key, *keys])

    def _finished_keys(self) -> set[str]:
        """An inherited key may be that of an answer which was never stored, so that the pause still stands."""
        has_moved_on = self.run.kind != "update" and (self._follows_progress or self.has_stored_checkpoint)
        keys = self.row.keys if has_moved_on else [self.row.own_key]
        return set(filter(None, keys)) if self.is_served else set()

    def put(self, put: Put, store: Callable[[Put], None]) -> None:
        is_root = not put.address.namespace
        needs_thread = is_root and self.has_thread and put.parent_id is not None
        must_be_latest = is_root and self.fence is None and not self.is_fork
        self._write(store, put._replace(fence=self.fence, needs_thread=needs_thread, must_be_latest=must_be_latest))
        if is_root:
            self.has_thread = self.has_stored_checkpoint = True

    def put_writes(self, store: Callable[[Fence | None], None]) -> None:
        self._write(store, self.fence)
        self.has_stored_writes = True

    def _write(self, store: Callable[[T], None], fenced: T) -> None:
        try:
            store(fenced)
        except RunStoppedError:
            if not self.restore():
                raise
            store(fenced)
        self.is_synced = True

    def restore(self) -> bool:
        """Make the claim again if the database has crashed before it was on disk. Returns whether it holds."""
        for _ in range(0 if self.is_lost or self.in_callers_transaction or self.fence is None else 100):
            if (is_held := self.db.write(self._restore)) is not None:
                return is_held
            self.db.sleep(0.01)
        return False

    def _restore(self, conn: Connection) -> bool | None:
        """None while another claimer is at work."""
        if not self._pinned(conn).backend.try_lock_claims(self.thread_id, alone=True):
            return None
        rows, own = [row for row in claims.of_thread(conn, self.thread_id) if row.state != "waiting"], self.row
        if found := [row.state in ACTIVE for row in rows if row.token == own.token]:
            return found[0]
        [(head,)] = conn.run(claims.head, thread=self.thread_id)
        # The end of the run before this one may be lost too, so its row can still look active.
        has_rival = any(row.token > own.token or (row.state in ACTIVE and row.since == own.since) for row in rows)
        if self.is_synced or has_rival or (head or "") != own.since:
            return False
        claims.put(conn, self.thread_id, own, [own.slot])
        return True

    @property
    def needs_check(self) -> bool:
        return self.fence is not None and not self.is_lost and time.monotonic() - self.checked_at > CHECK_EVERY

    def check(self) -> None:
        """Read the claim's state, and renew it if a frozen process or an unread stream has let it run low."""
        started = time.monotonic()
        if started - self.renewed_at > LEASE / 2:
            state = self.db.write(self.renew, atomic=not self.db.backend.commits_lone_statements)
            self.renewed_at, self.is_synced = started, self.is_synced or state is not None
        else:
            state = self.db.read(lambda conn: claims.state_of(self._pinned(conn), self.thread_id, self.row))
        self.note_state(state)
        self.checked_at = started

    def renew(self, conn: Connection, yields_in: float | None = LEASE) -> State | None:
        return claims.renew(self._pinned(conn), self.thread_id, self.row, yields_in)

    def _pinned(self, conn: Connection) -> Connection:
        """Another request may have changed a shared connection's search path since the claim was made."""
        assert self.schema is not None
        conn.use(self.schema)
        return conn

    def note_state(self, state: State | None) -> None:
        """With None, the row is gone."""
        if state is None and not self.is_synced and self.restore():
            return
        self.is_lost |= state not in ACTIVE
        if state != "running":
            self.state = state

    def reason_to_stop(self) -> RunStoppedError | None:
        if self.is_lost:
            return claims.lost(self.thread_id)
        if self.state == "running":
            return None
        by = "`stop_run`" if self.state == "stopping" else 'another run with on_busy="interrupt"'
        return RunStoppedError(
            f"The run on thread {self.thread_id!r} was stopped by {by}. What it had saved is kept. To go on from the "
            "thread's latest checkpoint, invoke the graph with None as input."
        )

    def end(self, error: BaseException | None) -> bool:
        """The run has ended. Returns whether the caller is to call `release`."""
        # A stream that is closed at its interrupt has done all that it would have.
        self.is_served = error is None or (self.run.paused_at is not None and not isinstance(error, Exception))
        self.outcome = "stopped" if isinstance(error, RunStoppedError) else "ended"
        if error is not None and not isinstance(error, Exception):
            self.run.note_dropped()
        with self._lock:
            self.is_ending = True
            return not (self._is_attempting or self.is_released or self.schema is None)

    def _leave_metadata(self, conn: Connection) -> None:
        """An answer that leads to the next question stores no checkpoint, and an erasure must find who gave it."""
        from langgraph_compat.maintenance import marks

        self._pinned(conn).backend.exclude_writers(self.thread_id)
        if claims.state_of(conn, self.thread_id, self.row) in ACTIVE:
            marks.add_run(conn, self.thread_id, self.request.metadata)

    def release(self) -> None:
        given = self.request.metadata
        try:
            if self.schema is not None and not self.is_released:
                try:
                    if self.has_stored_writes and not self.has_stored_checkpoint and application_keys(given):
                        self.db.write(self._leave_metadata)
                finally:
                    self.db.write(lambda conn: self.release_on(self._pinned(conn)), atomic=False)
        except Exception as error:  # the run's work is stored, and the claim runs out by itself
            logger.warning("Could not release thread %r: %s", self.thread_id, driver_errors.loggable(error))
        finally:
            self.is_released = True
            self.run.close()

    def release_in_a_thread(self) -> None:
        args = self.db.call, self.release
        threading.Thread(target=self.run.context.copy().run, args=args, name="langgraph-compat-release").start()

    def release_on(self, conn: Connection) -> None:
        thread_id, row, run = self.thread_id, self.row, self.run
        if run.left_at is not None and not self.in_callers_transaction:
            row = row._replace(yields_in=run.left_at - time.monotonic())
        finished = self._finished_keys()
        records = [claims.KEY_SLOT + key for key in sorted(finished)]
        row = row.with_keys(sorted(set(row.keys) - finished))
        # Such a run has no checkpoint by which `delete_for_runs` could find it.
        if self.has_stored_writes and not self.has_stored_checkpoint and "run_id" in self.request.metadata:
            records.append(claims.RUN_SLOT + str(self.request.metadata["run_id"]))
        leaves_row = self.fence is not None and self.has_thread and (row.slot == EXCLUSIVE or self.outcome == "stopped")
        if leaves_row and not records:
            if (state := conn.backend.finish_claim(thread_id, row, self.outcome)) is None and not row.since:
                claims.remove(conn, thread_id, row)
        else:
            with conn.transaction() if records else conn.backend.unsynced_transaction():
                state = conn.backend.finish_claim(thread_id, row, self.outcome)
                if not leaves_row or (state is None and not row.since):
                    claims.remove(conn, thread_id, row)
                [(head,)] = conn.run(claims.head, thread=thread_id) if records else [(None,)]
                for slot in records if state is not None else ():
                    claims.put(
                        conn, thread_id, Claim(slot, run.token, run.kind, "ended", head or "", expires_in=0), [slot]
                    )
        if state == "stopped" and self.outcome != "stopped":
            self.state = "interrupting"


def local_claim(row: Claim) -> ThreadClaim | None:
    return run.claim if (run := open_runs.get(row.token)) else None


def stop_runs(db: Database, thread_id: str) -> bool:
    """Whether the thread had a run. Once this returns, that run starts no further node."""

    def ask(conn: Connection) -> list[Claim]:
        if not conn.can_use("runs"):
            raise no_claims("`stop_run`")
        claims.ask_to_stop(conn, thread_id, "stopping")
        return [row for row in claims.of_thread(conn, thread_id) if row.state in ACTIVE and row.kind != "update"]

    local = [local_claim(row) for row in db.write(ask)]
    for claim in filter(None, local):
        claim.note_state("stopping")
    if None in local:
        db.sleep(CHECK_EVERY)
    return bool(local)
