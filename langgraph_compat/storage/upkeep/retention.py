"""Retention over many threads, one short transaction at a time."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import select

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import metadata_of
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.tables import Tables
from langgraph_compat.storage.upkeep import catalog, pruning, sizes, threads
from langgraph_compat.storage.upkeep.catalog import ThreadInfo
from langgraph_compat.storage.upkeep.removal import Removed
from langgraph_compat.wire import jsontext
from langgraph_compat.wire.records import Metadata


class Policy(NamedTuple):
    keep_last: int | None = None
    idle_for: timedelta | None = None
    # Applies only to threads whose latest root checkpoint's metadata contains this.
    metadata: Metadata | None = None
    thread_ids: Sequence[str] | None = None


def _latest_metadata(tables: Tables) -> Any:
    table = tables.checkpoints
    latest = select(sql.as_text(tables, table.c.metadata)).where(sql.in_namespace(table))
    return latest.order_by(table.c.checkpoint_id.desc()).limit(sql.constant(1))


def _matches(link: Link, thread_id: str, wanted: Metadata | None) -> bool:
    found = link.run(_latest_metadata, thread=thread_id, ns="") if wanted else []
    return not wanted or any(jsontext.contains(metadata_of(document), wanted) for (document,) in found)


def _is_idle(info: ThreadInfo | None, since: datetime | None) -> bool:
    return info is not None and since is not None and info.last_activity is not None and info.last_activity < since


def delete_counting(store: Store, thread_id: str, *, dry_run: bool, idle_since: datetime | None = None) -> Removed:
    """Delete a thread, if it is still idle now that its writers are kept out, and say what it held."""

    def run(link: Link) -> Removed:
        if not dry_run:
            threads.take(store, link, thread_id)
        if idle_since is not None and not _is_idle(catalog.thread_info(link, thread_id), idle_since):
            return Removed()
        held = sizes.of_thread(link, thread_id)
        if not dry_run:
            threads.erase(link, thread_id)
        return held

    return store.snapshot(run) if dry_run else store.write(run)


def apply(store: Store, policy: Policy, *, dry_run: bool) -> Iterator[Removed]:
    """What is removed from each thread in turn."""
    keep_last, idle_for, metadata, thread_ids = policy
    if keep_last is None and idle_for is None:
        raise InvalidInputError(
            "No rule says what to delete. Give a number of checkpoints to keep, an idle time, or both."
        )
    since = None if idle_for is None else datetime.now(UTC) - min(idle_for, timedelta(days=500_000))
    store.refresh()
    named = (store.read(partial(catalog.thread_info, thread_id=thread_id)) for thread_id in thread_ids or ())
    for info in catalog.all_threads(store) if thread_ids is None else filter(None, named):
        idle, prunable = _is_idle(info, since), keep_last is not None and info.checkpoints > keep_last
        if not (idle or prunable) or not store.read(partial(_matches, thread_id=info.thread_id, wanted=metadata)):
            yield Removed()
        elif idle:
            yield delete_counting(store, info.thread_id, dry_run=dry_run, idle_since=since)
        elif keep_last is not None:
            yield pruning.prune_thread(store, info.thread_id, keep_last, dry_run=dry_run)
