"""Removing the secrets that an official saver or an earlier release stored in checkpoints' metadata."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, InvalidInputError
from langgraph_compat.maintenance import batches, marks, threads, wiping
from langgraph_compat.thread import catalog
from langgraph_compat.wire import secrets
from langgraph_compat.wire.records import DELTA_COUNTERS, KEPT, THREAD, Address, Metadata
from langgraph_compat.wire.session_format import MARK


@dataclass(frozen=True, slots=True)
class Redacted:
    threads: int
    # For each key that was masked or removed, the number of checkpoints that held it.
    keys: dict[str, int]


class _Change(NamedTuple):
    address: Address
    metadata: Metadata
    keys: list[str]


def _documents(tables: Tables) -> Any:
    row = tables.checkpoints.c
    found = select(row.checkpoint_ns, row.checkpoint_id, tables.dialect.as_text(row.metadata))
    return found.where(sql.in_thread(tables.checkpoints))


def _without(metadata: Metadata, excluded: Collection[str]) -> Metadata:
    left = {key: value for key, value in metadata.items() if key not in excluded}
    for key in MARK, THREAD:  # a session and a thread keep their keys further down
        if isinstance(mark := left.get(key), dict):
            left[key] = {
                name: _without(part, excluded) if isinstance(part, dict) else part for name, part in mark.items()
            }
    return left


def _changes(
    conn: Connection, thread_id: str, kept: Collection[str], excluded: Collection[str], unread: set[Address]
) -> list[_Change]:
    changes = []
    for namespace, checkpoint_id, document in conn.run(_documents, thread=thread_id):
        address = Address(thread_id, namespace, checkpoint_id)
        try:
            before = metadata_of(document)
        except DamagedDataError:
            unread.add(address)
            continue
        if (after := secrets.masked(_without(before, excluded), kept)) != before:
            # As an item, NaN equals itself.
            keys = [key for key, held in before.items() if key != KEPT and (key, held) not in after.items()]
            changes.append(_Change(address, after, keys))
    return changes


def redact(db: Database, kept: Collection[str], excluded: Collection[str], *, dry_run: bool) -> Redacted:
    """Make stored metadata what a saver with these options stores. Damage holds up no other row, and raises last."""
    for key in excluded:
        if key in ("source", "step", "parents", DELTA_COUNTERS) or key.startswith("compat_"):
            raise InvalidInputError(f"Threads cannot be read or resumed without the key {key!r}. Do not exclude it.")
    unread = set[Address]()
    changes_in = partial(_changes, kept=kept, excluded=excluded, unread=unread)

    def rewrite(conn: Connection, thread_id: str) -> None:
        threads.lock_for_update(db, conn, thread_id)
        for change in changes_in(conn, thread_id):
            marks.replace_metadata(conn, change.address, change.metadata)

    db.recheck_schema()
    if not dry_run:
        db.read(wiping.check_outside_transaction)
    count, keys, pacer = 0, Counter[str](), batches.Pacer(db)
    for thread_id in catalog.all_thread_ids(db):
        changes = db.read(partial(changes_in, thread_id=thread_id))
        if changes and not dry_run:
            pacer.write(partial(rewrite, thread_id=thread_id))
        count += any(change.keys for change in changes)
        keys.update(key for change in changes for key in change.keys)
    if not dry_run:  # also when nothing changed, so that a second call finishes one that was interrupted
        wiping.wipe(db, "The secrets are redacted")
    if unread:
        raise DamagedDataError(
            f"The metadata of {min(unread)} and of {len(unread) - 1} more does not parse, so it may still hold a "
            "secret. All other checkpoints are done. Restore those rows from a backup, or delete their threads."
        )
    return Redacted(count, dict(sorted(keys.items())))
