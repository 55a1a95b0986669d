"""Retention rules: pruning threads to their last checkpoints, and deleting idle ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from langgraph_compat.db import claims
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError, RefusedError
from langgraph_compat.maintenance import activity, batches, marks, orphans, sizes, threads
from langgraph_compat.maintenance.pruning import prune_thread
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.thread import listing, metadata
from langgraph_compat.thread.thread import UNREADABLE, SealedError, Thread
from langgraph_compat.wire.records import Metadata

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

__all__ = ["Policy", "apply", "delete_counting", "has_expired", "prune_thread"]


class Policy(NamedTuple):
    keep_last: int | None = None
    idle_for: timedelta | None = None
    # Applies only to threads that have this metadata.
    metadata: Metadata | None = None
    thread_ids: Sequence[str] | None = None
    spare_interrupted: bool = True
    spare_pinned: bool = True


def has_expired(
    conn: Connection, watched: marks.Watched, policy: Policy, since: datetime | None, key: "Serializer | None"
) -> bool:
    """Whether the policy deletes the thread: it has been idle `since` then, and nobody is known to want it still."""
    thread_id = watched.thread_id
    if not ((info := activity.of_thread(conn, thread_id)) and info.is_idle(since)):
        return False
    if since is not None and claims.was_copied_after(conn, thread_id, since.timestamp()):
        return False
    own, run = watched.read(conn), claims.run_states(conn, [thread_id]).get(thread_id)
    if not own.matches(policy.metadata or {}) or (own.pinned and policy.spare_pinned) or run == "running":
        return False
    if not policy.spare_interrupted:
        return True
    try:
        status = listing.status_of(Thread(conn, thread_id, key))
    except SealedError as error:
        raise SealedError(
            f"Could not tell whether idle thread {thread_id!r} waits at a breakpoint. {error} To delete idle threads "
            "even if they wait, pass --no-spare-interrupted (spare_interrupted=False)."
        ) from None
    except UNREADABLE:
        return True  # a damaged thread cannot be resumed
    # A static breakpoint stores no mark. It looks like a run that was killed, unless that run left its claim behind.
    return not (status == "interrupted" or (status == "unfinished" and run is None))


def delete_counting(
    db: Database,
    thread_id: str,
    *,
    dry_run: bool = False,
    serializer: "Serializer | None" = None,
    only_if: Callable[[Connection], bool] | None = None,
    pacer: batches.Pacer | None = None,
) -> Removed:
    """Delete a thread and say what it held. `only_if` is checked with its writers kept out.

    A thread that is too large for one transaction is pruned first, so that its latest state is whole until the end.
    """

    def run(conn: Connection) -> Removed | None:
        if not dry_run:
            threads.lock_for_update(db, conn, thread_id)
        held = sizes.of_thread(conn, thread_id)
        cost = held.bytes + batches.ROW_BYTES * (held.checkpoints + held.writes)
        if cost > batches.MOST_BYTES and not (dry_run or is_pruned or conn.in_callers_transaction):
            return None
        if only_if is not None and not only_if(conn):
            return Removed()
        exists = held.threads or (conn.can_use("runs") and claims.of_thread(conn, thread_id))
        if not dry_run:
            threads.erase(conn, thread_id)
            claims.drop(conn, thread_id)
        return replace(held, thread_ids=[thread_id] if exists else [])

    is_pruned, pruned, pacer = False, Removed(), pacer or batches.Pacer(db)
    while (held := db.snapshot(run) if dry_run else pacer.write(run)) is None:
        with suppress(DamagedDataError):  # a damaged thread can still be deleted
            pruned = prune_thread(
                db,
                thread_id,
                1,
                serializer=serializer,
                may_fold=False,
                while_true=only_if,
                pacer=pacer,
            )
        is_pruned = True
    return replace(pruned + held, kept=())


def apply(db: Database, policy: Policy, *, dry_run: bool, serializer: "Serializer | None" = None) -> Iterator[Removed]:
    """What is removed from each thread in turn. An unreadable thread holds up no other, and its error comes last."""
    keep_last, idle_for, wanted, thread_ids = policy[:4]
    metadata.check_keys(wanted or {})
    if keep_last is None and idle_for is None:
        raise InvalidInputError(
            "No rule says what to delete. Give a number of checkpoints to keep, an idle time, or both."
        )
    since = None if idle_for is None else datetime.now(UTC) - min(idle_for, timedelta(days=500_000))
    db.recheck_schema()
    pacer = batches.Pacer(db)
    named = (db.read(partial(activity.of_thread, thread_id=thread_id)) for thread_id in thread_ids or ())

    def visit(info: activity.Activity) -> Removed:
        shared: dict[str, Any] = {"dry_run": dry_run, "serializer": serializer, "pacer": pacer}
        is_due = partial(has_expired, watched=marks.Watched(info.thread_id), policy=policy, since=since, key=serializer)
        if info.is_idle(since) and db.snapshot(is_due):
            return delete_counting(db, info.thread_id, only_if=is_due, **shared)
        if keep_last is None or info.checkpoints <= keep_last:
            return Removed()
        if wanted and not db.read(partial(metadata.of_thread, thread_id=info.thread_id)).matches(wanted):
            return Removed()
        return prune_thread(db, info.thread_id, keep_last, **shared)

    unread, counted, deleted = dict[str, CompatError](), set[str](), list[str]()
    for info in activity.of_all_threads(db) if thread_ids is None else filter(None, named):
        try:
            yield (removed := visit(info))
        except (DamagedDataError, SealedError) as error:
            unread[info.thread_id] = error
        else:
            deleted += removed.thread_ids
            counted.update([info.thread_id] if dry_run and removed.bytes else ())
    for thread_id in (found for found, _ in orphans.candidates(db)) if thread_ids is None else thread_ids:
        if thread_id not in counted and (removed := orphans.remove(db, thread_id, pacer, dry_run=dry_run)).bytes:
            yield removed
    if thread_ids is None and not dry_run:
        pacer.write(claims.remove_orphans)
    for thread_id, cause in unread.items():
        failure = (DamagedDataError if isinstance(cause, DamagedDataError) else RefusedError)(
            f"Thread {thread_id!r} was left as it is, as were {len(unread) - 1} more that could not be read. "
            f"All others are done. {cause}"
        )
        failure.thread_ids = deleted
        raise failure from cause
