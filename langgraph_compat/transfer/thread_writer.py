"""Storing one thread from a stream of records: whole or not at all, and checked before it is committed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Literal, TypeAlias

from sqlalchemy import select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError, SerializationError
from langgraph_compat.layouts.base import Layout, layout_named, layout_of
from langgraph_compat.maintenance import threads
from langgraph_compat.reader.stream import opened, read_thread
from langgraph_compat.thread import catalog
from langgraph_compat.transfer import access, added_columns
from langgraph_compat.transfer.bulk_writer import Batch, Shaper
from langgraph_compat.transfer.recoding import Condition, Recoding
from langgraph_compat.wire.losses import Loss, Losses
from langgraph_compat.wire.records import CheckpointRecord, LooseWrites, ThreadItem

# Reads a thread back, and raises unless it is what was sent.
Check: TypeAlias = Callable[[Connection], None]

_ACCEPT = "To store it all the same, pass --accept-loss (accept_loss=True)."


@dataclass
class ThreadResult:
    """What became of one thread."""

    thread_id: str
    outcome: Literal["written", "replaced", "unchanged"] = "written"
    checkpoints: int = 0
    writes: int = 0
    losses: list[Loss] = field(default_factory=list)
    # Whether encrypted or custom values had to take a form that the official savers cannot read.
    needs_our_saver: bool = False
    # Whether it was encrypted in place of rows that were plain or under another key.
    has_leftovers: bool = False


def write_thread(
    db: Database,
    thread_id: str,
    items: Iterable[ThreadItem],
    *,
    layout: Layout | None = None,
    convert: bool = False,
    replace: bool = False,
    accept_loss: bool = False,
    recoding: Recoding | None = None,
) -> ThreadResult:
    """Store a thread in one transaction. `items` is read once, after other writers have been shut out.

    Each record keeps its language. A thread with the same content is left alone, unless `convert` is set and
    it is not as `layout` encodes it, or it is not as `recoding` would encrypt it. One with other content is refused,
    unless `replace` is set. `items` have been through `recoding.from_source`.
    """
    result, losses, recoding = ThreadResult(thread_id), Losses(thread_id), recoding or Recoding()
    layout = layout or layout_named("python")
    with (
        access.transaction(db, write=True) as conn,
        closing(Shaper(db.backend, layout, losses.add, recoding.hides)) as shaper,
    ):
        threads.lock_for_update(db, conn, thread_id)
        items = _counted(items, result)
        held: int | None = None
        exists, has_values = catalog.look(conn, thread_id)
        # Counted before `items` is first read, since in place they are these very rows.
        rows = threads.rows_open_to_others(conn, thread_id) if exists else None
        if exists:
            if db.backend.is_server:
                conn.run(_lock_answers, thread=thread_id)
            result.outcome = "replaced"
            if not replace:
                items = chain(list(islice(items, 1)), items)
                held = _held(db, conn, thread_id, recoding, condition := Condition())
                is_stale = condition.is_stale or (condition.may_be_stale and recoding.is_in_place())
                if not is_stale and (
                    not convert or layout.encodes_each_value == layout_of(conn, thread_id).encodes_each_value
                ):
                    result.outcome = "unchanged"
            result.has_leftovers = recoding.encrypts and (
                _is_exposed(conn, thread_id, recoding) if replace else is_stale
            )
        # Shaping can rename a version, so a thread that is rewritten in place equals only what was given.
        given = _Sum(recoding)
        shaped = map(shaper.shaped, items if held is None or result.outcome == "unchanged" else map(given.add, items))
        if result.outcome == "unchanged":
            if held != _content(shaped, recoding):
                raise _different(db, thread_id)
        else:
            erases = exists or has_values  # a blob that no checkpoint names would win over ours
            had_checkpoints = exists and conn.run(_has_checkpoint, thread=thread_id)
            with added_columns.kept(conn, thread_id) if erases else nullcontext():
                if erases:
                    threads.erase(conn, thread_id, rows)
                _store(conn, result, shaper, shaped, recoding)(conn)
                if held not in (None, given.total) and held != _held(db, conn, thread_id, recoding):
                    raise _different(db, thread_id)
            if had_checkpoints and not result.checkpoints:
                raise RefusedError(
                    f"Thread {thread_id!r} has no checkpoint in the source, so the one in {db.connector.description} "
                    "was left as it is. Check the source, or delete the thread from the target first."
                )
        if losses and not accept_loss:
            raise losses.refusal(db.backend.title, _ACCEPT)
    result.losses = list(losses)
    return result


def stage_thread(
    outbox: Connection,
    thread_id: str,
    items: Iterable[ThreadItem],
    *,
    layout: Layout,
    convert: bool,
    replace: bool,
    accept_loss: bool,
    recoding: Recoding,
) -> tuple[ThreadResult, Check]:
    """`write_thread` for a thread that has no row in the target. The caller locks it, stores it and checks it."""
    result, losses = ThreadResult(thread_id), Losses(thread_id)
    with closing(Shaper(outbox.tables.backend, layout, losses.add, recoding.hides)) as shaper:
        check = _store(outbox, result, shaper, map(shaper.shaped, _counted(items, result)), recoding)
    if losses and not accept_loss:
        raise losses.refusal(outbox.backend.title, _ACCEPT)
    result.losses = list(losses)
    return result, check


def _counted(items: Iterable[ThreadItem], result: ThreadResult) -> Iterator[ThreadItem]:
    item = None
    for item in items:
        if isinstance(item, CheckpointRecord | LooseWrites):
            result.checkpoints += isinstance(item, CheckpointRecord)
            result.writes += len(item.writes)
        yield item
    if item is None:
        raise InvalidInputError(
            f"Thread {result.thread_id!r} is gone from the source, so nothing was stored for it. If source and "
            "target are one database, give each its own connection."
        )


def _different(db: Database, thread_id: str, how: str = "") -> RefusedError:
    return RefusedError(
        f"{db.connector.description} has a different thread {thread_id!r} already{how}, which was left as it "
        "is. To overwrite it, pass --replace (replace=True)."
    )


def _content(items: Iterable[ThreadItem], recoding: Recoding) -> int:
    return sum(recoding.fingerprint(opened(item) if isinstance(item, CheckpointRecord) else item) for item in items)


class _Sum:
    """The content of the items that have passed."""

    def __init__(self, recoding: Recoding) -> None:
        self._recoding, self.total = recoding, 0

    def add(self, item: ThreadItem) -> ThreadItem:
        self.total += _content([item], self._recoding)
        return item


def _held(
    db: Database, conn: Connection, thread_id: str, recoding: Recoding, condition: Condition | None = None
) -> int:
    try:
        return _content(recoding.from_target(read_thread(conn, thread_id, split=False), condition), recoding)
    except RefusedError as error:
        if recoding.is_in_place():
            raise  # overwriting would not help
        raise _different(db, thread_id, ", under another key or serializer") from error


def _is_exposed(conn: Connection, thread_id: str, recoding: Recoding) -> bool:
    """Whether any of the stored thread is not known to be under the target's current key."""
    condition = Condition()
    with suppress(RefusedError, DamagedDataError, SerializationError):
        held = recoding.from_target(read_thread(conn, thread_id, split=False), condition)
        return any(condition.is_stale or condition.may_be_stale for _ in held)
    return True


def _lock_answers(tables: Tables) -> Any:
    """An official saver overwrites these rows, which a count does not notice. Locked, it waits for the new ones."""
    special = tables.writes.c.idx < sql.constant(0)
    return select(sql.constant(1)).where(sql.in_thread(tables.writes), special).with_for_update()


def _has_checkpoint(tables: Tables) -> Any:
    return select(sql.constant(1)).where(sql.in_thread(tables.checkpoints)).limit(sql.constant(1))


def _store(
    conn: Connection, result: ThreadResult, shaper: Shaper, items: Iterable[ThreadItem], recoding: Recoding
) -> Check:
    thread_id = result.thread_id
    batch, sent = Batch(conn, thread_id, shaper, recoding), 0
    for item in items:
        sent += recoding.fingerprint(item)
        batch.add(item)
    batch.flush()
    result.needs_our_saver = batch.needs_our_saver

    def check(target: Connection) -> None:
        if sent != sum(map(recoding.fingerprint, recoding.from_target(read_thread(target, thread_id, split=False)))):
            raise DamagedDataError(
                f"Thread {thread_id!r} did not read back as it was written, so it was not stored. Check that "
                "the source has no record twice and no entry without its transcript, that no trigger changes the "
                "target's rows, and that its serializer gives back what it is given."
            )

    return check
