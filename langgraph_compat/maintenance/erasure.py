"""Erasing every thread of a person, so that the database's files no longer hold it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import Double, bindparam, delete, select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.maintenance import batches, orphans, retention, wiping
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.thread import catalog
from langgraph_compat.wire.records import Metadata

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer


def _expired_lease(tables: Tables) -> Any:
    row = tables.locks.c
    return select(row.expires_at).where(sql.in_thread(tables.locks), row.expires_at < tables.dialect.now())


def _delete_lease(tables: Tables) -> Any:
    unrenewed = tables.locks.c.expires_at == bindparam("expires_at", type_=Double)
    return delete(tables.locks).where(sql.in_thread(tables.locks), unrenewed)


def _drop_expired_lease(conn: Connection, thread_id: str) -> None:
    """A dead holder's row names the thread. A live one's goes when it is released."""
    for (expires_at,) in conn.run(_expired_lease, thread=thread_id) if conn.has_extra_tables else ():
        conn.run(_delete_lease, thread=thread_id, expires_at=expires_at)


def _is_unspecific(wanted: object) -> bool:
    """An empty object or list is contained in any other."""
    if isinstance(wanted, dict | list):
        return all(map(_is_unspecific, wanted.values() if isinstance(wanted, dict) else wanted))
    return False


def erase_threads(
    db: Database,
    wanted: Metadata,
    *,
    dry_run: bool,
    rewrite: bool = True,
    serializer: "Serializer | None" = None,
    forget: Callable[[str], None] = lambda _: None,
) -> dict[str, Removed]:
    """What each matching thread held. `forget` clears a thread from memory."""
    if _is_unspecific(wanted):
        raise InvalidInputError(
            'An empty filter would erase every thread. Say whose threads to erase, as in {"user_id": "42"}.'
        )

    def matches(conn: Connection, thread_id: str) -> bool:
        if (found := bool(catalog.threads_with_metadata(conn, wanted, [thread_id]))) and not dry_run:
            _drop_expired_lease(conn, thread_id)
        return found

    db.recheck_schema()
    if not dry_run:
        db.read(wiping.check_outside_transaction)
    erased, pacer = {}, batches.Pacer(db)
    for thread_id in sorted(db.read(partial(catalog.threads_with_metadata, wanted=wanted))):
        held = retention.delete_counting(
            db,
            thread_id,
            dry_run=dry_run,
            serializer=serializer,
            only_if=partial(matches, thread_id=thread_id),
            keep_one=partial(catalog.has_metadata, wanted=wanted),
            pacer=pacer,
        )
        if held.threads:
            erased[thread_id] = held
        if not dry_run:
            forget(thread_id)
    # Also when nothing matched, so that a second call finishes one that was interrupted.
    if not dry_run:
        orphans.remove_all(db, pacer)  # with no checkpoint left, nothing says whose they are
        wiping.wipe(db, f"The threads {sorted(erased)} are deleted", rewrite=rewrite)
    return erased
