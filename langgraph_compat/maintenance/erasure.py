"""Erasing every thread of a person, so that the database's files no longer hold it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from sqlalchemy import Double, bindparam, delete, select

from langgraph_compat.db import claims, langgraph_store, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.maintenance import batches, marks, orphans, retention, wiping
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.thread import metadata
from langgraph_compat.wire.records import Metadata

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

# What becomes of a thread of somebody else in which the person took part.
Others: TypeAlias = Literal["keep", "erase"]
_PAGE = 1000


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


class Erased(list[str]):
    """The ids of the threads that an erasure deleted, or would."""

    removed = Removed()
    # What the erasure did not cover.
    notes: Sequence[str] = ()


def _found(wanted: Metadata, conn: Connection) -> tuple[list[str], list[str]]:
    """The threads that have this metadata, and those of somebody else in which a run had it."""
    runs, own, others = claims.metadata_of_runs(conn), list[str](), list[str]()
    candidates = sorted(metadata.may_mention(conn, wanted).union(thread_id for thread_id, _ in runs))
    for start in range(0, len(candidates), _PAGE):
        for thread_id, one in metadata.of_threads(
            conn, candidates[start : start + _PAGE], strict=True, runs=runs, inner=True
        ).items():
            if one.mentions(wanted):
                (own if one.matches(wanted) else others).append(thread_id)
    return own, others


def _named(thread_ids: list[str]) -> str:
    return ", ".join(map(repr, thread_ids[:10])) + (f" and {len(thread_ids) - 10} more" if thread_ids[10:] else "")


def erase_threads(
    db: Database,
    wanted: Metadata,
    *,
    dry_run: bool,
    others: Others | None = None,
    rewrite: bool = True,
    serializer: "Serializer | None" = None,
    forget: Callable[[str], None] = lambda _: None,
) -> Erased:
    """`forget` clears a thread from memory."""
    if _is_unspecific(wanted):
        raise InvalidInputError(
            'An empty filter would erase every thread. Say whose threads to erase, as in {"user_id": "42"}.'
        )
    if others not in (None, "keep", "erase"):
        raise InvalidInputError(f"`others` is {others!r}. Choose 'keep' or 'erase'.")
    metadata.check_keys(wanted)

    def matches(conn: Connection, watched: marks.Watched) -> bool:
        thread_id = watched.thread_id
        own = watched.read(conn, *(given for one, given in claims.metadata_of_runs(conn) if one == thread_id))
        if (found := own.mentions(wanted) if others == "erase" else own.matches(wanted)) and not dry_run:
            _drop_expired_lease(conn, thread_id)
        return found

    db.recheck_schema()
    if not dry_run:
        db.read(wiping.check_outside_transaction)
    own, shared = db.snapshot(partial(_found, wanted))
    if shared and others is None:
        raise RefusedError(
            f"Nothing was erased: this person took part in threads that are not theirs ({_named(shared)}), as a "
            'reviewer does, or the author of a thread that was copied. Pass others="keep" to leave those threads, or '
            'others="erase" to delete them too (--others keep or erase).'
        )
    parts, pacer = [], batches.Pacer(db)
    for thread_id in sorted(own + shared if others == "erase" else own):
        held = retention.delete_counting(
            db,
            thread_id,
            dry_run=dry_run,
            serializer=serializer,
            only_if=partial(matches, watched=marks.Watched(thread_id)),
            pacer=pacer,
        )
        parts.append(held)
        if not dry_run:
            forget(thread_id)
    erased = Erased((removed := Removed.total(parts)).thread_ids)
    notes = db.read(partial(langgraph_store.notes, left_undone="delete this person's items there with `store.delete`"))
    if shared and others == "keep":
        notes.append(f"what this person wrote in others' threads stays: {_named(shared)}")
    for key in wanted:
        if unknown := db.read(partial(metadata.count_without, key=key)):
            notes.append(
                f"threads that have no {key!r} were not covered ({unknown}). LangGraph.js stores no run's metadata, "
                "and the official savers drop a UUID; give such a thread its owner with `update_thread`"
            )
    erased.removed, erased.notes = removed, notes
    # Also when nothing matched, so that a second call finishes one that was interrupted.
    if not dry_run:
        orphans.remove_all(db, pacer)  # with no checkpoint left, nothing says whose they are
        wiping.wipe(db, f"The threads {list(erased)} are deleted", rewrite=rewrite)
    return erased
