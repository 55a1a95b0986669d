"""The thread that renews this process's claims, so that a long tool does not make its run look dead.

A connection that the application lent may be in use, inside a transaction, or tied to an event loop that is blocked.
So its claims are renewed through a connection of our own, which is opened for each round, and only if that fails
through the lent one.
"""

import logging
import os
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from functools import partial

from langgraph_compat.db import driver_errors
from langgraph_compat.db.claims import LEASE
from langgraph_compat.db.connector import Connector, Options
from langgraph_compat.db.targets import connector_for
from langgraph_compat.runs.claim import ThreadClaim
from langgraph_compat.runs.run import open_runs

logger = logging.getLogger("langgraph_compat")

_BEAT = LEASE / 4
_SPARE = Options(pool_size=1, busy_timeout=_BEAT, must_exist=True)
# By process id, since threads do not survive a fork.
_beating: dict[int, threading.Thread] = {}


def start() -> None:
    if os.getpid() not in _beating:
        thread = threading.Thread(target=_beat, name="langgraph-compat-heartbeat", daemon=True)
        if _beating.setdefault(os.getpid(), thread) is thread:
            thread.start()


def _held() -> list[ThreadClaim]:
    found = (run.claim for run in list(open_runs.values()))
    return [claim for claim in found if claim is not None and claim.fence and not (claim.is_lost or claim.is_released)]


def _beat() -> None:
    while True:
        time.sleep(_BEAT / 4)
        if not _renew_due():
            break
    del _beating[os.getpid()]
    if _held():  # a run has begun since the last look, and took this thread for running
        start()


def _renew_due() -> bool:
    """Each database gets a thread, so that one which hangs holds up no other. False if no claim is held."""
    held, due = _held(), defaultdict[object, list[ThreadClaim]](list)
    for claim in held:
        if not claim.is_renewing and time.monotonic() - max(claim.renewed_at, claim.beaten_at) > _BEAT:
            claim.is_renewing = True
            due[claim.spare_address or claim.db.identity].append(claim)
    for group in due.values():
        threading.Thread(target=_renew_all, args=(group,), name="langgraph-compat-renewal", daemon=True).start()
    return bool(held)


def _renew_all(group: list[ThreadClaim]) -> None:
    with ExitStack() as stack:
        spare = None
        if address := group[0].spare_address:
            with suppress(Exception):
                spare = stack.enter_context(closing(connector_for(address, _SPARE)))
        for claim in group:
            try:
                claim.run.context.copy().run(_renew, claim, spare)
            except Exception as error:
                if not claim.is_ending:
                    logger.warning(
                        "Could not renew the claim on %r: %s", claim.thread_id, driver_errors.loggable(error)
                    )
            finally:
                claim.is_renewing, claim.beaten_at = False, time.monotonic()


def _renew(claim: ThreadClaim, spare: Connector | None) -> None:
    started, is_idle, state = time.monotonic(), claim.run.is_idle_for(_BEAT), None
    yields_in = None if is_idle else LEASE
    if claim.run.is_deserted():
        is_idle, yields_in, claim.renewed_at = True, 0.0, 0.0  # if it is read again, its next check renews it
    renew, db = partial(claim.renew, yields_in=yields_in), claim.db
    if spare is not None:
        with suppress(Exception):  # the login may have been good only once, or for another role
            state = spare.run(renew, write=True)
    if state is None:
        # Nobody else sees a claim in an application's open transaction, and a write of ours would join that.
        if claim.in_callers_transaction or claim.is_ending:
            return
        state = db.call(partial(db.write, renew, atomic=not db.backend.commits_lone_statements))
    if not claim.is_ending:
        claim.is_synced |= state is not None
        db.call(partial(claim.note_state, state))
    if not is_idle:
        claim.renewed_at = started
