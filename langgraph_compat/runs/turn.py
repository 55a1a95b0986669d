"""How a run gets its thread: at once, by waiting in the queue, or by stopping the run that has it."""

import logging
import random
import time
from functools import cache

from langgraph_compat.backends.changes import Fence
from langgraph_compat.db import claims, driver_errors, sql
from langgraph_compat.db.claims import ACTIVE, EXCLUSIVE, LEASE, Claim
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DatabaseError, DuplicateRunError, RunStoppedError, ThreadBusyError
from langgraph_compat.runs.claim import CHECK_EVERY, ThreadClaim, local_claim, no_claims
from langgraph_compat.runs.run import Run
from langgraph_compat.wire.records import CheckpointRecord
from langgraph_compat.wire.thread_metadata import ThreadMetadata

logger = logging.getLogger("langgraph_compat")

# Seconds that on_busy="interrupt" leaves a run to end by itself and save, before it takes the thread anyway.
_GRACE = 2 * CHECK_EVERY
# A waiting run renews its place in the queue at each try, which is at least this often.
_LONGEST_PAUSE, _PLACE_LASTS = 1.0, 3.0
# Seconds between the tries of the first run in the queue. Each run that is ahead adds as much.
_PAUSE = 0.1
# Seconds for which a node's call on its own thread waits for the node's step to end. If that does, the call was started
# in the background, and takes its turn. If not, the node is taken to be waiting for the call.
_STEP_ENDS_IN = {"input": 0.05, "resume": 0.05, "update": 1.0}


@cache
def _warn_unclaimed(database: str) -> None:
    logger.warning(
        "Runs on %s cannot wait for each other, since this role may not use the table compat_runs, or row-level "
        "security does not cover it. One of two overlapping runs is refused instead, perhaps after its tools have run. "
        "Run `langgraph-compat migrate`, and give that table the grants and policies of `checkpoints`.",
        database,
    )


def _is_live(row: Claim) -> bool:
    """This process knows better than the clock whether a run of its own is at work."""
    if row.state not in ACTIVE or row.yields_in > 0:
        return row.state in ACTIVE
    return (claim := local_claim(row)) is not None and not claim.run.is_idle_for(LEASE)


class Turn:
    """`attempt` blocks, so it runs inside a body given to `Database.call` or `acall`."""

    def __init__(self, claim: ThreadClaim) -> None:
        self.claim, self.run, self.db = claim, claim.run, claim.db
        self.request, self.thread_id = claim.request, claim.thread_id
        # The thread's latest checkpoint or nothing, if the claim's statement has read it.
        self.latest: list[CheckpointRecord] | None = None
        # The thread's own metadata before a rollback.
        self.rolled_back: ThreadMetadata | None = None
        # What came between: a resume, a run that was stopped, or one that its caller had left before we arrived.
        self.has_waited = self.was_overtaken = self.follows_a_stop = self.follows_its_caller = False
        # A node's call is part of the work that its run has the thread for.
        self.is_inside = False
        # The unread streams of this process that have the thread and will give way.
        self._holders: list[Run] = []
        # The runs of this process that we have waited for, by token.
        self._awaited: dict[str, Run] = {}
        # The token of a run that had ended before our first look.
        self._earlier_token: str | None = None
        # Until when our row in the queue stays, unless the thread is deleted.
        self._queued_until = 0.0
        self._pause, self._ahead = 0.002, 0

    def attempt(self) -> bool:
        """Try once. False if the run must wait."""
        claim, started = self.claim, time.monotonic()
        try:
            with claim.being_taken():
                is_taken = self.db.write(self._take, atomic=False)
                claim.checked_at = claim.renewed_at = started
        except DatabaseError as error:
            if not driver_errors.is_denied(error.__cause__):
                raise
            is_taken = True  # it may still read, and each write fails with an error of its own
            self._go_unclaimed()
        if not (is_taken or self.is_inside) and time.monotonic() - self.run.arrived > self.request.max_wait:
            raise ThreadBusyError(
                f"Another run has had thread {self.thread_id!r} for {self.request.max_wait:g} s, so this one was not "
                "started. Send it again later, stop the other with `stop_run`, or give the saver a longer `max_wait`."
            )
        self.has_waited |= not is_taken
        self._queued_until = 0.0 if self.is_inside else started + _PLACE_LASTS
        return is_taken

    def _go_unclaimed(self) -> None:
        self.claim.fence, self.claim.is_released = None, True
        if self.request.key is not None:
            raise no_claims("`idempotency_key`")
        _warn_unclaimed(self.db.connector.description)

    def pause(self) -> float:
        """The seconds to wait before the next attempt."""
        self._pause = min(self._pause * 1.5, _PAUSE)
        is_handed_over = [holder.try_hand_over(self.run) for holder in self._holders]
        return (
            0
            if any(is_handed_over)
            else min(self._pause + _PAUSE * self._ahead, _LONGEST_PAUSE) * random.uniform(0.5, 1)
        )

    def _take(self, conn: Connection) -> bool:
        if not conn.can_use("runs") or conn.schema is None:
            self._go_unclaimed()
            return True
        self.claim.spare_address, self.claim.in_callers_transaction = (
            self.db.spare_address(conn),
            conn.in_callers_transaction,
        )
        self.claim.schema, self.latest = conn.schema, None
        if not (
            self.has_waited or self.request.checkpoint_id or self.request.key or self.run.outer or self.claim.is_fork
        ):
            self.claim.row = self._running(EXCLUSIVE, "")
            if latest := conn.backend.claim_and_get(self.thread_id, self.claim.row):
                self.claim.row = self.claim.row._replace(since=latest[0].address.checkpoint_id)
            self.latest = latest
        if self.latest is None:
            with conn.backend.unsynced_transaction():
                if not self._take_turn(conn):
                    return False
        self.claim.fence = Fence(self.claim.row.slot, self.claim.row.token, conn.schema)
        return True

    def _running(self, slot: str, head: str) -> Claim:
        return self.claim.row._replace(
            slot=slot, state="running", since=head, metadata=sql.json_text(self.request.metadata)
        )

    def _take_turn(self, conn: Connection) -> bool:
        run, thread_id, request = self.run, self.thread_id, self.request
        is_alone = conn.backend.try_lock_claims(thread_id, alone=not self.claim.is_fork or request.key is not None)
        for holder in self._holders:
            if holder.claim is not None and holder.claim.is_lost and not holder.claim.is_released:
                holder.note_dropped()
                holder.claim.is_served = holder.paused_at is not None
                self.follows_its_caller |= holder.was_left_before(run)
                holder.claim.release_on(conn)
        rows = claims.of_thread(conn, thread_id)
        [(head,)] = conn.run(claims.head, thread=thread_id)
        if own := next((row for row in rows if row.token == run.token and row.state in ACTIVE), None):
            self.claim.row = own  # an earlier attempt was committed, although its connection broke
            return True
        if head is None and time.monotonic() < self._queued_until and all(row.token != run.token for row in rows):
            raise RunStoppedError(
                f"Thread {thread_id!r} was deleted while this call waited for its turn, so nothing was run or stored."
            )
        live = [row for row in rows if _is_live(row)]
        queue = [row for row in rows if row.state == "waiting" and row.expires_in > 0 and row.token != run.token]
        self._check_key(conn, [*live, *queue], head)
        self._note_last_run(last := next((row for row in rows if row.slot == EXCLUSIVE), None))
        is_inside = self.is_inside = any(outer.token == row.token for outer in run.outer_runs() for row in live)
        if is_inside and request.policy != "allow" and time.monotonic() - run.arrived < _STEP_ENDS_IN[run.kind]:
            return False
        if self.claim.is_fork or is_inside:
            live = [row for row in live if self._would_be_hidden_by(row, is_inside)]
        elif request.policy in ("enqueue", "reject") or run.kind != "input":
            live += (ahead := [row for row in queue if row.token < run.token])
            if len(ahead) != self._ahead:
                self._pause, self._ahead = 0.002, len(ahead)
        if is_alone and live and run.kind == "input" and request.policy in ("interrupt", "rollback"):
            live = self._displace(conn, live)
            [(head,)] = conn.run(claims.head, thread=thread_id)
        if live or not is_alone:
            self._wait_for(conn, live, is_inside)
            return False
        is_shared = self.claim.is_fork or is_inside
        self.claim.row = self._running(run.token if is_shared else EXCLUSIVE, head or "")
        if head is None and not is_shared:
            claims.drop_records(conn, thread_id)  # another program may have deleted an earlier thread of this id
        elif last is not None and run.kind != "input" and not is_shared:
            self.claim.inherit_keys(last)
        replaced = (row.slot for row in rows if row.token == run.token or not (is_shared or row in queue))
        claims.put(conn, thread_id, self.claim.row, replaced)
        return True

    def _check_key(self, conn: Connection, rows: list[Claim], head: str | None) -> None:
        if (key := self.request.key) is None:
            return
        is_under_way = any(row.own_key == key and (row.state in ACTIVE or row.token < self.run.token) for row in rows)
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
        for claim in filter(None, (local_claim(row) for row in runs)):
            claim.state, claim.is_lost = "interrupting", claim.is_lost or is_final
        if not is_final or len(runs) < len(live):
            claims.ask_to_stop(conn, self.thread_id, "interrupting")
            return live
        if self.request.policy == "rollback":
            from langgraph_compat.maintenance.runs import roll_back
            from langgraph_compat.thread import metadata

            # If these runs were the first, no checkpoint stays to hold the thread's owner, title and pin.
            self.rolled_back = metadata.of_thread(conn, self.thread_id, self.request.metadata)
            roll_back(self.db, conn, self.thread_id, runs)
        return []

    def _note_last_run(self, row: Claim | None) -> None:
        """`row` is the thread's exclusive claim. Unless it had ended before our first look, we have waited for it."""
        if row is not None and row.state not in ACTIVE and self.has_waited and row.token != self._earlier_token:
            self.follows_a_stop, self.was_overtaken = row.state == "stopped", self.was_overtaken or row.kind == "resume"
            if local := self._awaited.get(row.token):  # exact, whereas the row's time is late by two statements
                self.follows_its_caller |= local.was_left_before(self.run)
            self.follows_its_caller |= -row.yields_in > time.monotonic() - self.run.arrived
        elif not self.has_waited:
            self._earlier_token = row.token if row is not None and row.state not in ACTIVE else None

    def _wait_for(self, conn: Connection, rows: list[Claim], is_inside: bool) -> None:
        local = [claim for row in rows if row.state in ACTIVE and (claim := local_claim(row))]
        self._holders = [claim.run for claim in local if claim.run.gives_way_to(self.run)]
        self._awaited |= {claim.run.token: claim.run for claim in local}
        is_brief = bool(rows) and len(rows) == len(self._holders) + sum(claim.is_ending for claim in local)
        if is_inside and rows:
            raise ThreadBusyError(
                f"A node calls `update_state` on its own thread {self.thread_id!r}, and its run's next checkpoint "
                "would hide the update. Nothing was stored. Return the update from the node instead."
            )
        if any(claim.run.is_held_up_by(self.run) for claim in local):
            raise ThreadBusyError(
                f"An async run has thread {self.thread_id!r}, and this sync call would block that run's event loop "
                "while it waited. Nothing was run or stored. Use `ainvoke`, `astream` or `aupdate_state`."
            )
        if self.request.policy == "reject" and not (is_brief or (self.claim.is_fork and not rows)):
            raise ThreadBusyError(
                f'Another run has thread {self.thread_id!r}, and `on_busy` is "reject", so this one was not started. '
                "Send it again once that run has ended."
            )
        self.claim.row = self.claim.row._replace(slot=self.run.token, state="waiting", metadata=None)
        claims.put(conn, self.thread_id, self.claim.row._replace(expires_in=_PLACE_LASTS), [self.claim.row.slot])
