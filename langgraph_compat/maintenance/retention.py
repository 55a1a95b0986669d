"""Retention rules: pruning threads to their last checkpoints, and deleting idle ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, InvalidInputError
from langgraph_compat.maintenance import activity, batches, orphans, sizes, threads
from langgraph_compat.maintenance.pruning import prune_thread
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.thread import catalog
from langgraph_compat.wire.records import Metadata

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

__all__ = ["Policy", "apply", "delete_counting", "prune_thread"]


class Policy(NamedTuple):
    keep_last: int | None = None
    idle_for: timedelta | None = None
    # Applies only to threads whose latest root checkpoint's metadata contains this.
    metadata: Metadata | None = None
    thread_ids: Sequence[str] | None = None


def _latest_metadata(tables: Tables) -> Any:
    table = tables.checkpoints
    latest = select(tables.dialect.as_text(table.c.metadata)).where(sql.in_namespace(table))
    return latest.order_by(table.c.checkpoint_id.desc()).limit(sql.constant(1))


def _matches(conn: Connection, thread_id: str, wanted: Metadata | None) -> bool:
    found = conn.run(_latest_metadata, thread=thread_id, ns="") if wanted else []
    return not wanted or any(catalog.has_metadata(metadata_of(document), wanted) for (document,) in found)


def delete_counting(
    db: Database,
    thread_id: str,
    *,
    dry_run: bool = False,
    idle_since: datetime | None = None,
    serializer: "Serializer | None" = None,
    only_if: Callable[[Connection], bool] | None = None,
    keep_one: Callable[[Metadata], bool] | None = None,
    pacer: batches.Pacer | None = None,
) -> Removed:
    """Delete a thread and say what it held. `idle_since` and `only_if` are checked with its writers kept out.

    A thread that is too large for one transaction is pruned first, so that its latest state is whole until the end.
    So is the newest root checkpoint that `keep_one` accepts, by which a repeated call can find the thread.
    """

    def is_due(conn: Connection) -> bool:
        if idle_since is not None and not ((info := activity.of_thread(conn, thread_id)) and info.is_idle(idle_since)):
            return False
        return only_if is None or only_if(conn)

    def run(conn: Connection) -> Removed | None:
        if not dry_run:
            threads.lock_for_update(db, conn, thread_id)
        held = sizes.of_thread(conn, thread_id)
        cost = held.bytes + batches.ROW_BYTES * (held.checkpoints + held.writes)
        if cost > batches.MOST_BYTES and not (dry_run or is_pruned or conn.in_callers_transaction):
            return None
        if not is_due(conn):
            return Removed()
        if not dry_run:
            threads.erase(conn, thread_id)
        return held

    # `keep_one` is checked in the plan. To read a large thread's metadata in each batch would hold up the writers.
    while_true = None if keep_one else is_due
    is_pruned, pruned, pacer = False, Removed(), pacer or batches.Pacer(db)
    while (held := db.snapshot(run) if dry_run else pacer.write(run)) is None:
        with suppress(DamagedDataError):  # a damaged thread can still be deleted
            pruned = prune_thread(
                db,
                thread_id,
                1,
                serializer=serializer,
                keep_one=keep_one,
                may_fold=False,
                while_true=while_true,
                pacer=pacer,
            )
        is_pruned = True
    return replace(pruned + held, kept=())


def apply(db: Database, policy: Policy, *, dry_run: bool, serializer: "Serializer | None" = None) -> Iterator[Removed]:
    """What is removed from each thread in turn. A damaged thread holds up no other, and its error comes last."""
    keep_last, idle_for, metadata, thread_ids = policy
    if keep_last is None and idle_for is None:
        raise InvalidInputError(
            "No rule says what to delete. Give a number of checkpoints to keep, an idle time, or both."
        )
    since = None if idle_for is None else datetime.now(UTC) - min(idle_for, timedelta(days=500_000))
    db.recheck_schema()
    pacer = batches.Pacer(db)
    named = (db.read(partial(activity.of_thread, thread_id=thread_id)) for thread_id in thread_ids or ())

    def visit(info: activity.Activity) -> Removed:
        idle, prunable = info.is_idle(since), keep_last is not None and info.checkpoints > keep_last
        if not (idle or prunable) or not db.read(partial(_matches, thread_id=info.thread_id, wanted=metadata)):
            return Removed()
        shared: dict[str, Any] = {"dry_run": dry_run, "serializer": serializer, "pacer": pacer}
        if idle or keep_last is None:
            return delete_counting(db, info.thread_id, idle_since=since, **shared)
        return prune_thread(db, info.thread_id, keep_last, keep_findable=True, **shared)

    damaged, counted = dict[str, DamagedDataError](), set[str]()
    for info in activity.of_all_threads(db) if thread_ids is None else filter(None, named):
        try:
            yield (removed := visit(info))
        except DamagedDataError as error:
            damaged[info.thread_id] = error
        else:
            counted.update([info.thread_id] if dry_run and removed.bytes else ())
    for thread_id in (found for found, _ in orphans.candidates(db)) if thread_ids is None else thread_ids:
        if thread_id not in counted and (removed := orphans.remove(db, thread_id, pacer, dry_run=dry_run)).bytes:
            yield removed
    for thread_id, cause in damaged.items():
        raise DamagedDataError(
            f"Thread {thread_id!r} was left as it is, as were {len(damaged) - 1} more damaged ones. All others are "
            f"done. {cause}"
        ) from cause
