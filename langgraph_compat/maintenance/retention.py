"""Keeping a thread's last checkpoints with all that they are read from, for one thread or many."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.queries import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.maintenance import catalog, removal, sizes, threads
from langgraph_compat.maintenance.catalog import ThreadInfo
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.reader.thread_index import AncestorDependencies, ThreadIndex
from langgraph_compat.wire import json_codec
from langgraph_compat.wire.records import Address, Metadata

# Checkpoints per transaction, which is how long the thread's writers (on SQLite, all writers) wait.
BATCH = 1000


def _caller(index: ThreadIndex, address: Address) -> Address | None:
    """The root checkpoint under which a subgraph's checkpoint was made."""
    parents = index.checkpoints[address].metadata.get("parents")
    root_id = parents.get("") if isinstance(parents, dict) else None
    return Address(address.thread_id, "", root_id) if isinstance(root_id, str) else None


def to_delete(index: ThreadIndex, keep_last: int) -> list[Address]:
    """In an order in which stopping early leaves each remaining checkpoint whole: subgraphs, then newest first."""
    dependencies, namespaces = AncestorDependencies(index), index.by_namespace()
    latest_roots = namespaces.pop("", [])[-keep_last:]
    roots = dependencies.with_ancestors(latest_roots)
    kept: list[Address] = []
    for namespace, addresses in namespaces.items():
        if ":" in namespace:
            # One call of a subgraph. A caller that is not stored yet is still running.
            callers = {_caller(index, address) for address in addresses}
            if all(caller in index.checkpoints and caller not in roots for caller in callers):
                continue
        else:
            # A subgraph with its own memory: replaying a kept root starts from the state that it had then.
            for root in latest_roots:
                earlier = bisect_left(addresses, root.checkpoint_id, key=lambda address: address.checkpoint_id)
                if earlier and _caller(index, addresses[earlier - 1]):
                    kept.append(addresses[earlier - 1])
        kept += addresses[-keep_last:]
    staying = roots | dependencies.with_ancestors(kept)
    return [address for address in reversed(index.checkpoints) if address not in staying]


def prune_thread(db: Database, thread_id: str, keep_last: int, *, dry_run: bool = False) -> Removed:
    def preview(conn: Connection) -> Removed:
        index = ThreadIndex(conn, thread_id)
        return removal.remove(index, to_delete(index, keep_last), dry_run=True)

    def batch(conn: Connection) -> Removed:
        threads.lock_for_update(db, conn, thread_id)
        index = ThreadIndex(conn, thread_id)
        return removal.remove(index, to_delete(index, keep_last)[:BATCH])

    if dry_run:
        return db.snapshot(preview)
    total = removed = db.write(batch)
    while removed.checkpoints == BATCH:
        total += (removed := db.write(batch))
    return total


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
    return not wanted or any(json_codec.contains(metadata_of(document), wanted) for (document,) in found)


def _is_idle(info: ThreadInfo | None, since: datetime | None) -> bool:
    return info is not None and since is not None and info.last_activity is not None and info.last_activity < since


def delete_counting(db: Database, thread_id: str, *, dry_run: bool, idle_since: datetime | None = None) -> Removed:
    """Delete a thread, if it is still idle now that its writers are kept out, and say what it held."""

    def run(conn: Connection) -> Removed:
        if not dry_run:
            threads.lock_for_update(db, conn, thread_id)
        if idle_since is not None and not _is_idle(catalog.thread_info(conn, thread_id), idle_since):
            return Removed()
        held = sizes.of_thread(conn, thread_id)
        if not dry_run:
            threads.erase(conn, thread_id)
        return held

    return db.snapshot(run) if dry_run else db.write(run)


def apply(db: Database, policy: Policy, *, dry_run: bool) -> Iterator[Removed]:
    """What is removed from each thread in turn."""
    keep_last, idle_for, metadata, thread_ids = policy
    if keep_last is None and idle_for is None:
        raise InvalidInputError(
            "No rule says what to delete. Give a number of checkpoints to keep, an idle time, or both."
        )
    since = None if idle_for is None else datetime.now(UTC) - min(idle_for, timedelta(days=500_000))
    db.recheck_schema()
    named = (db.read(partial(catalog.thread_info, thread_id=thread_id)) for thread_id in thread_ids or ())
    for info in catalog.all_threads(db) if thread_ids is None else filter(None, named):
        idle, prunable = _is_idle(info, since), keep_last is not None and info.checkpoints > keep_last
        if not (idle or prunable) or not db.read(partial(_matches, thread_id=info.thread_id, wanted=metadata)):
            yield Removed()
        elif idle:
            yield delete_counting(db, info.thread_id, dry_run=dry_run, idle_since=since)
        elif keep_last is not None:
            yield prune_thread(db, info.thread_id, keep_last, dry_run=dry_run)
