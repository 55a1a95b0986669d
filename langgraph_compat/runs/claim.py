"""A run's claim on its thread: taking it, keeping it, and giving it back."""

import logging
import random
import threading
import time
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from langgraph_compat.backends.changes import Fence
from langgraph_compat.db import claims, driver_errors, sql
from langgraph_compat.db.claims import ACTIVE, EXCLUSIVE, LEASE, Claim, State
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import (
    DatabaseError,
    DuplicateRunError,
    InvalidInputError,
    RunStoppedError,
    ThreadBusyError,
)
from langgraph_compat.runs.run import Run, open_runs
from langgraph_compat.serde.arguments import identifier
from langgraph_compat.wire.records import CheckpointRecord, Metadata

logger = logging.getLogger("langgraph_compat")

OnBusy: TypeAlias = Literal["enqueue", "reject", "interrupt", "rollback", "allow"]
# The keys of `config["configurable"]` that are meant for the saver, and so are not stored as metadata.
OPTIONS = frozenset(["on_busy", "idempotency_key"])

# A node starts only if the claim was seen in the last so many seconds. `stop_run` waits this long, and so is exact.
CHECK_EVERY = 0.5
# Seconds that on_busy="interrupt" leaves a run to end by itself and save, before it takes the thread anyway.
_GRACE = 2 * CHECK_EVERY
# A waiting run renews its place in the queue at each try, which is at least this often.
_LONGEST_PAUSE, _PLACE_LASTS = 0.2, 3.0


def policy_named(name: Any) -> OnBusy:
    if name not in get_args(OnBusy):
        raise InvalidInputError(f"`on_busy` is {name!r}. Choose one of {', '.join(map(repr, get_args(OnBusy)))}.")
    return name  # type: ignore[no-any-return]


class Request(NamedTuple):
    thread_id: str
    # The checkpoint that the config names, if any.
    checkpoint_id: str | None
    policy: OnBusy
    max_wait: float
    key: str | None
    metadata: Metadata


def key_in(configurable: Mapping[str, Any]) -> str | None:
    """A digest, since the key may quote the request. A key that an unset variable has left empty is none."""
    if (key := configurable.get("idempotency_key")) in (None, ""):
        return None
    return sha256(identifier(key, "idempotency_key").encode()).hexdigest()[:32]


@cache
def _warn_unclaimed(database: str) -> None:
    logger.warning(
        "Runs on %s cannot wait for each other, since this role may not use the table compat_runs, or row-level "
        "security does not cover it. One of two overlapping runs is refused instead, perhaps after its tools have run. "
        "Run `langgraph-compat migrate`, and give that table the grants and policies of `checkpoints`.",
        database,
    )


def no_claims(feature: str) -> InvalidInputError:
    return InvalidInputError(
        f"{feature} needs the table compat_runs, which this role may not use. Run `langgraph-compat migrate`, and give "
        "that table the grants and policies of `checkpoints`."
    )


class ThreadClaim:
    """`attempt`, `check` and `release` block, so they run inside a body given to `Database.call` or `acall`."""

    def __init__(self, run: Run, db: Database, request: Request) -> None:
        self.run, self.db, self.request, self.thread_id = run, db, request, request.thread_id
        # A checkpoint id marks a deliberate fork, which waits for nobody, unless it comes with an answer.
        self.is_fork = request.policy == "allow" or (request.checkpoint_id is not None and run.answer is None)
        self.row = Claim(run.token, run.token, run.kind, "waiting", request_key=request.key)
        # Set once the thread is ours. It stays None where the table cannot be used.
        self.fence: Fence | None = None
        # The thread's latest checkpoint or nothing, if the claim has read it.
        self.latest: list[CheckpointRecord] | None = None
        self.has_waited = self.was_overtaken = self.follows_a_stop = self.has_taken_over = False
        self.has_thread = self.has_stored_checkpoint = self.has_stored_writes = False
        self.state: State | None = "running"
        self.is_lost = self.is_ending = self.is_released = self.is_renewing = self.in_callers_transaction = False
        self.checked_at = self.renewed_at = self.beaten_at = 0.0
        self.spare_address: str | None = None
        self.outcome: State = "ended"
        self.is_served = False
        self._holders: list[Run] = []
        self._earlier_token: str | None = None
        self._pause = 0.002
        self._is_attempting, self._lock = False, threading.Lock()

    # Taking it.

    def attempt(self) -> bool:
        """Try once. False if the run must wait."""
        self._is_attempting = True
        try:
            started = time.monotonic()
            if is_taken := self.db.write(self._take, atomic=False):
                self.checked_at = self.renewed_at = started
        except DatabaseError as error:
            if not driver_errors.is_denied(error.__cause__):
                raise
            is_taken, self.fence = True, None  # it may still read, and each write fails with an error of its own
            self._go_unclaimed()
        finally:
            with self._lock:
                self._is_attempting, was_cancelled = False, self.is_ending
            if was_cancelled:
                self.run.context.copy().run(self.release)
        if not is_taken and time.monotonic() - self.run.arrived > self.request.max_wait:
            raise ThreadBusyError(
                f"Another run has had thread {self.thread_id!r} for {self.request.max_wait:g} s, so this one was not "
                "started. Send it again later, stop the other with `stop_run`, or give the saver a longer `max_wait`."
            )
        self.has_waited |= not is_taken
        return is_taken

    def _go_unclaimed(self) -> None:
        self.is_released = True
        if self.request.key is not None:
            raise no_claims("`idempotency_key`")
        _warn_unclaimed(self.db.connector.description)

    def pause(self) -> float:
        """The seconds to wait before the next attempt."""
        self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)
        is_handed_over = [holder.try_hand_over(self.run) for holder in self._holders]
        return 0 if any(is_handed_over) else self._pause * random.uniform(0.5, 1)

    def _take(self, conn: Connection) -> bool:
        if not conn.can_use("runs") or conn.schema is None:
            self._go_unclaimed()
            return True
        self.spare_address, self.in_callers_transaction = self.db.spare_address(conn), conn.in_callers_transaction
        self._schema, self.latest = conn.schema, None
        if not (self.has_waited or self.request.checkpoint_id or self.request.key or self.run.outer or self.is_fork):
            self.row = self._running(EXCLUSIVE, "")
            self.latest = conn.backend.claim_and_get(self.thread_id, self.row)
        if self.latest is None:
            with conn.backend.unsynced_transaction():
                if not self._take_turn(conn):
                    return False
        self.fence = Fence(self.row.slot, self.row.token, conn.schema)
        return True

    def _running(self, slot: str, head: str) -> Claim:
        return self.row._replace(slot=slot, state="running", since=head, metadata=sql.json_text(self.request.metadata))

    def _take_turn(self, conn: Connection) -> bool:
        run, thread_id, request = self.run, self.thread_id, self.request
        is_alone = conn.backend.try_lock_claims(thread_id, alone=not self.is_fork or request.key is not None)
        for holder in self._holders:
            if holder.claim is not None and holder.claim.is_lost and not holder.claim.is_released:
                holder.claim.is_served, self.has_taken_over = holder.paused_at is not None, True
                holder.claim.release_on(conn)
        rows = claims.of_thread(conn, thread_id)
        [(head,)] = conn.run(claims.head, thread=thread_id)
        if own := next((row for row in rows if row.token == run.token and row.state in ACTIVE), None):
            self.row = own  # an earlier attempt was committed, although its connection broke
            return True
        live = [row for row in rows if _is_live(row)]
        queue = [row for row in rows if row.state == "waiting" and row.expires_in > 0 and row.token != run.token]
        self._check_key(conn, [*live, *queue], head)
        # A node's call is part of the work that its run has the thread for.
        is_inside = any(outer.token == row.token for outer in run.outer_runs() for row in live)
        if self.is_fork or is_inside:
            live = [row for row in live if self._would_be_hidden_by(row, is_inside)]
        elif request.policy in ("enqueue", "reject") or run.kind != "input":
            live += [row for row in queue if row.token < run.token]
        if is_alone and live and run.kind == "input" and request.policy in ("interrupt", "rollback"):
            live = self._displace(conn, live)
            [(head,)] = conn.run(claims.head, thread=thread_id)
        self._note_last_run(next((row for row in rows if row.slot == EXCLUSIVE), None))
        if live or not is_alone:
            self._wait_for(conn, live, is_inside)
            return False
        is_shared = self.is_fork or is_inside
        self.row = self._running(run.token if is_shared else EXCLUSIVE, head or "")
        if head is None and not (is_shared or queue):
            claims.drop(conn, thread_id)  # another program may have deleted an earlier thread of this id
        replaced = (row.slot for row in rows if row.token == run.token or not (is_shared or row in queue))
        claims.put(conn, thread_id, self.row, replaced)
        return True

    def _check_key(self, conn: Connection, rows: list[Claim], head: str | None) -> None:
        if (key := self.request.key) is None:
            return
        is_under_way = any(
            row.request_key == key and (row.state in ACTIVE or row.token < self.run.token) for row in rows
        )
        if is_under_way or (head is not None and claims.at_slot(conn, self.thread_id, claims.KEY_SLOT + key)):
            raise DuplicateRunError(
                f"A run with this `idempotency_key` {'is under way' if is_under_way else 'has finished'} on thread "
                f"{self.thread_id!r}, so nothing was run. Read the thread for its result, or give a new key."
            )

    def _would_be_hidden_by(self, row: Claim, is_inside: bool) -> bool:
        """An update of the checkpoint that a run goes on from, or of a later one, is meant for the latest state."""
        if self.run.kind != "update" or row.kind == "update":
            return False
        return is_inside or (row.slot == EXCLUSIVE and (self.request.checkpoint_id or "") >= row.since)

    def _displace(self, conn: Connection, live: list[Claim]) -> list[Claim]:
        """Stop the runs that have the thread. Returns those that are still to be waited for."""
        runs = [row for row in live if row.kind != "update"]
        is_final = self.request.policy == "rollback" or time.monotonic() - self.run.arrived > _GRACE
        for claim in filter(None, (_local_claim(row) for row in runs)):
            claim.state, claim.is_lost = "interrupting", claim.is_lost or is_final
        if not is_final or len(runs) < len(live):
            claims.ask_to_stop(conn, self.thread_id, "interrupting")
            return live
        if self.request.policy == "rollback":
            from langgraph_compat.maintenance.runs import roll_back

            roll_back(self.db, conn, self.thread_id, runs)
        return []

    def _note_last_run(self, row: Claim | None) -> None:
        """`row` is the thread's exclusive claim. Unless it had ended before our first look, we have waited for it."""
        if row is not None and row.state not in ACTIVE and self.has_waited and row.token != self._earlier_token:
            self.follows_a_stop, self.was_overtaken = row.state == "stopped", self.was_overtaken or row.kind == "resume"
        elif not self.has_waited:
            self._earlier_token = row.token if row is not None and row.state not in ACTIVE else None

    def _wait_for(self, conn: Connection, rows: list[Claim], is_inside: bool) -> None:
        local = [claim for row in rows if row.state in ACTIVE and (claim := _local_claim(row))]
        self._holders = [claim.run for claim in local if claim.run.gives_way_to(self.run)]
        is_brief = bool(rows) and len(rows) == len(self._holders) + sum(claim.is_ending for claim in local)
        if is_inside and rows:
            raise ThreadBusyError(
                f"A node calls `update_state` on its own thread {self.thread_id!r}, and its run's next checkpoint "
                "would hide the update. Nothing was stored. Return the update from the node instead."
            )
        if self.request.policy == "reject" and not (is_brief or (self.is_fork and not rows)):
            raise ThreadBusyError(
                f'Another run has thread {self.thread_id!r}, and `on_busy` is "reject", so this one was not started. '
                "Send it again once that run has ended."
            )
        self.row = self.row._replace(slot=self.run.token, state="waiting", metadata=None)
        claims.put(conn, self.thread_id, self.row._replace(expires_in=_PLACE_LASTS), [self.row.slot])

    # Keeping it.

    @property
    def needs_check(self) -> bool:
        return self.fence is not None and not self.is_lost and time.monotonic() - self.checked_at > CHECK_EVERY

    def check(self) -> None:
        """Read the claim's state, and renew it if a frozen process or an unread stream has let it run low."""
        started = time.monotonic()
        if started - self.renewed_at > LEASE / 2:
            state, self.renewed_at = (
                self.db.write(self.renew, atomic=not self.db.backend.commits_lone_statements),
                started,
            )
        else:
            state = self.db.read(lambda conn: claims.state_of(self._pinned(conn), self.thread_id, self.row))
        self.note_state(state)
        self.checked_at = started

    def renew(self, conn: Connection, is_idle: bool = False) -> State | None:
        return claims.renew(self._pinned(conn), self.thread_id, self.row, is_idle=is_idle)

    def _pinned(self, conn: Connection) -> Connection:
        """Another request may have changed a shared connection's search path since the claim was made."""
        conn.use(self._schema)
        return conn

    def note_state(self, state: State | None) -> None:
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

    # Giving it back.

    def end(self, error: BaseException | None) -> bool:
        """The run has ended. Returns whether the caller is to call `release`."""
        # A stream that is closed at its interrupt has done all that it would have.
        self.is_served = error is None or (self.run.paused_at is not None and not isinstance(error, Exception))
        self.outcome = "stopped" if isinstance(error, RunStoppedError) else "ended"
        with self._lock:
            self.is_ending = True
            return not (self._is_attempting or self.is_released or not hasattr(self, "_schema"))

    def release(self) -> None:
        try:
            if hasattr(self, "_schema") and not self.is_released:
                self.db.write(lambda conn: self.release_on(self._pinned(conn)), atomic=False)
        except Exception as error:  # the run's work is stored, and the claim runs out by itself
            logger.warning("Could not release thread %r: %s", self.thread_id, driver_errors.loggable(error))
        finally:
            self.is_released = True
            open_runs.pop(self.run.token, None)

    def release_on(self, conn: Connection) -> None:
        thread_id, row, run = self.thread_id, self.row, self.run
        records = [claims.KEY_SLOT + row.request_key] if row.request_key and self.is_served else []
        # Such a run has no checkpoint by which `delete_for_runs` could find it.
        if self.has_stored_writes and not self.has_stored_checkpoint and "run_id" in self.request.metadata:
            records.append(claims.RUN_SLOT + str(self.request.metadata["run_id"]))
        leaves_row = self.fence is not None and self.has_thread and (row.slot == EXCLUSIVE or self.outcome == "stopped")
        if leaves_row and not records:
            state = conn.backend.finish_claim(thread_id, row, self.outcome)
        else:
            with conn.transaction() if records else conn.backend.unsynced_transaction():
                state = conn.backend.finish_claim(thread_id, row, self.outcome)
                if not leaves_row:
                    claims.remove(conn, thread_id, row)
                [(head,)] = conn.run(claims.head, thread=thread_id) if records else [(None,)]
                for slot in records if state is not None else ():
                    claims.put(
                        conn, thread_id, Claim(slot, run.token, run.kind, "ended", head or "", expires_in=0), [slot]
                    )
        if state == "stopped" and self.outcome != "stopped":
            self.state = "interrupting"


def _local_claim(row: Claim) -> ThreadClaim | None:
    return run.claim if (run := open_runs.get(row.token)) else None


def _is_live(row: Claim) -> bool:
    """This process knows better than the clock whether a run of its own is at work."""
    if row.state not in ACTIVE or row.yields_in > 0:
        return row.state in ACTIVE
    return (claim := _local_claim(row)) is not None and not claim.run.is_idle_for(LEASE)


def stop_runs(db: Database, thread_id: str) -> bool:
    """Whether the thread had a run. Once this returns, that run starts no further node."""

    def ask(conn: Connection) -> list[Claim]:
        if not conn.can_use("runs"):
            raise no_claims("`stop_run`")
        claims.ask_to_stop(conn, thread_id, "stopping")
        return [row for row in claims.of_thread(conn, thread_id) if row.state in ACTIVE and row.kind != "update"]

    local = [_local_claim(row) for row in db.write(ask)]
    for claim in filter(None, local):
        claim.note_state("stopping")
    if None in local:
        db.sleep(CHECK_EVERY)
    return bool(local)
