"""The bulk writer: it stores threads whole or not at all, and reads them back before it commits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain, islice
from typing import Any, Literal

from sqlalchemy import select

from langgraph_compat.backends.bulk import TableRows, with_values_apart
from langgraph_compat.db import driver_errors, locks, paging, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import (
    DamagedDataError,
    DatabaseError,
    InvalidInputError,
    RefusedError,
    SchemaError,
    SerializationError,
)
from langgraph_compat.layouts.base import Layout, layout_of
from langgraph_compat.maintenance import threads
from langgraph_compat.reader.stream import read_thread
from langgraph_compat.thread import catalog
from langgraph_compat.transfer import access, added_columns
from langgraph_compat.transfer.encoding import ThreadEncoder
from langgraph_compat.transfer.recoding import Recoding, Staleness
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import CheckpointRecord, LooseWrites, ThreadItem

_OFFICIAL_TABLES = ("checkpoints", "blobs", "writes")
_UNSTORABLE_TEXT = ("22P05", "22P02")


class IncomingThread:
    """One thread on its way into a database, and what became of it. Close it afterwards."""

    def __init__(
        self,
        db: Database,
        thread_id: str,
        items: Iterable[ThreadItem],
        layout: Layout,
        recoding: Recoding,
        accept_loss: bool = False,
    ) -> None:
        """`items` have been through `recoding.from_source`, and are read once."""
        self.id, self.layout, self.recoding = thread_id, layout, recoding
        self.items: Iterator[ThreadItem] = self._counted(items)
        self.outcome: Literal["written", "replaced", "unchanged"] = "written"
        self.checkpoints = self.writes = 0
        self.losses = Losses(thread_id)
        # Whether it was encrypted in place of rows that were plain or under another key.
        self.has_leftovers = False
        self.encoder = ThreadEncoder(db.backend, layout, recoding, self.losses.add)
        # The rows of each item in turn. They are made as they are sent, unless `encode_ahead` has made them.
        self.rows: Iterable[TableRows] = self._encoded()
        self._target, self._accept_loss, self._fingerprint = db.backend.title, accept_loss, 0

    def close(self) -> None:
        self.encoder.writer.close()

    def _counted(self, items: Iterable[ThreadItem]) -> Iterator[ThreadItem]:
        item = None
        for item in items:
            if isinstance(item, CheckpointRecord | LooseWrites):
                self.checkpoints += isinstance(item, CheckpointRecord)
                self.writes += len(item.writes)
            yield item
        if item is None:
            raise InvalidInputError(
                f"Thread {self.id!r} is gone from the source, so nothing was stored for it. If source and "
                "target are one database, give each its own connection."
            )

    def _encoded(self) -> Iterator[TableRows]:
        for item in map(self.encoder.shaped, self.items):
            self._fingerprint += self.recoding.fingerprint(item)
            yield self.encoder.rows(item)

    def encode_ahead(self) -> None:
        """Make a small thread's rows now, so that encoding it keeps no other writer waiting."""
        self.rows = list(self.rows)
        self.check_losses()

    def check_losses(self) -> None:
        if self.losses and not self._accept_loss:
            raise self.losses.refusal(self._target, "To store it all the same, pass --accept-loss (accept_loss=True).")

    def check_stored(self, conn: Connection, loaded: TableRows | None) -> None:
        stored = self.recoding.from_target(read_thread(conn, self.id, split=False, loaded=loaded))
        if self._fingerprint != sum(map(self.recoding.fingerprint, stored)):
            raise DamagedDataError(
                f"Thread {self.id!r} did not read back as it was written, so it was not stored. Check that "
                "the source has no record twice and no entry without its transcript, that no trigger changes the "
                "target's rows, and that its serializer gives back what it is given."
            )


def write_threads(
    db: Database,
    batch: Sequence[IncomingThread],
    *,
    convert: bool = False,
    replace: bool = False,
    read_from: Database | None = None,
) -> Sequence[IncomingThread]:
    """Store a batch in one transaction, and return the threads that were stored. If one fails, none is stored.

    A batch of one streams: it waits for other writers, and reads its items once they are shut out, so it may have
    any size and may replace stored rows. A batch of small threads that were `read_from` a database beforehand waits
    for nobody, and leaves out each thread that is being written or is in the target already.
    """
    with access.transaction(db, write=True) as conn:
        if read_from is not None:
            batch = _lock_new_threads(db, conn, batch, read_from)
            _insert(conn, batch, are_small=True)
            return batch
        [thread] = batch
        threads.lock_for_update(db, conn, thread.id)
        exists, has_values = catalog.look(conn, thread.id)
        if exists:
            _overwrite(db, conn, thread, convert, replace)
        else:
            with added_columns.kept(conn, thread.id) if has_values else nullcontext():
                if has_values:  # a blob that no checkpoint names would win over the new one
                    threads.erase(conn, thread.id)
                _insert(conn, batch)
        thread.check_losses()
        return batch


def _lock_new_threads(
    db: Database, conn: Connection, batch: Sequence[IncomingThread], source: Database
) -> list[IncomingThread]:
    if conn.in_callers_transaction:  # it would keep the locks of the threads that the batch leaves out
        return []
    locked = conn.backend.try_exclude_writers([thread.id for thread in batch])
    for thread_id in locked:
        conn.backend.check_holder(thread_id, locks.current_holder(db, thread_id))
    in_target = paging.threads_with_rows(conn, locked)
    # The threads were read before they were locked, and one that has been deleted since must not come back.
    in_source = source.call(lambda: source.read(lambda other: paging.threads_with_rows(other, locked)))
    return [thread for thread in batch if thread.id in in_source and thread.id not in in_target]


def _insert(conn: Connection, batch: Sequence[IncomingThread], are_small: bool = False) -> None:
    """Send the threads' rows in pages of bounded size, and read them back."""
    page: TableRows = defaultdict(list)
    count = size = 0
    for thread in batch:
        for item_rows in thread.rows:
            for table, rows in item_rows.items():
                page[table] += rows
                count += len(rows)
                # In every table but `transcripts`, what can be large is in the last two columns.
                size += sum(len(row[-1]) + len(row[-2]) for row in rows) if table != "transcripts" else 0
            if size >= paging.PAGE_BYTES or count >= 4 * paging.PAGE_ROWS:
                _send(conn, page, thread.id)
                page, count, size = defaultdict(list), 0, 0
    if batch:
        _send(conn, page, batch[-1].id)
    loaded = paging.load_threads(conn, [thread.id for thread in batch]) if are_small else {}
    for thread in batch:
        thread.check_stored(conn, loaded.get(thread.id))


def _send(conn: Connection, page: TableRows, thread_id: str) -> None:
    """The errors name one thread, since the threads of a batch that fails are then written one at a time."""
    for table, rows in page.items():
        if table not in _OFFICIAL_TABLES and not conn.has_extra_tables:
            raise SchemaError(
                f"Thread {thread_id!r} needs the compat_* tables, which this role may not create or use. "
                "Run `langgraph-compat migrate` once with a role that may, and grant this one access to them."
            )
        try:
            conn.insert(table, rows)
        except DatabaseError as error:
            if driver_errors.code(error.__context__) not in _UNSTORABLE_TEXT:
                raise
            raise RefusedError(
                f"Thread {thread_id!r} has a NUL or an unpaired surrogate in an id or a channel's name, "
                "which Postgres cannot store. Keep this thread on SQLite."
            ) from None


def _overwrite(db: Database, conn: Connection, thread: IncomingThread, convert: bool, replace: bool) -> None:
    """Store a thread whose id the target has already. Without `replace`, one with other content is refused.

    One with the same content is left alone, unless `convert` asks for another layout or its encryption is stale.
    """
    recoding = thread.recoding
    # The rows are counted before the items are first read, since in place the items are these very rows.
    counts = threads.rows_open_to_others(conn, thread.id)
    conn.run(_lock_special_writes, thread=thread.id)
    stored_content = None
    if replace:
        thread.has_leftovers = recoding.encrypts and _has_other_key(conn, thread)
    else:
        thread.items = chain(list(islice(thread.items, 1)), thread.items)  # `is_in_place` needs the first item
        stored_content = _stored_content(db, conn, thread, staleness := Staleness())
        is_stale = staleness.is_stale or (staleness.may_be_stale and recoding.is_in_place())
        thread.has_leftovers = recoding.encrypts and is_stale
        if not is_stale and (
            not convert or thread.layout.encodes_each_value == layout_of(conn, thread.id).encodes_each_value
        ):
            if stored_content != _content(map(thread.encoder.shaped, thread.items), recoding):
                raise _different(db, thread.id)
            thread.outcome = "unchanged"
            return
        # Shaping can rename a version, so a thread that is rewritten in place equals only the unshaped items.
        thread.items = map((given := _ContentSum(recoding)).add, thread.items)
    had_checkpoints = conn.run(_has_checkpoint, thread=thread.id)
    with added_columns.kept(conn, thread.id):
        threads.erase(conn, thread.id, counts)
        _insert(conn, [thread])
        if not replace and stored_content != given.total and stored_content != _stored_content(db, conn, thread):
            raise _different(db, thread.id)
    if had_checkpoints and not thread.checkpoints:
        raise RefusedError(
            f"Thread {thread.id!r} has no checkpoint in the source, so the one in {db.connector.description} "
            "was left as it is. Check the source, or delete the thread from the target first."
        )
    thread.outcome = "replaced"


def _different(db: Database, thread_id: str, how: str = "") -> RefusedError:
    return RefusedError(
        f"{db.connector.description} has a different thread {thread_id!r} already{how}, which was left as it "
        "is. To overwrite it, pass --replace (replace=True)."
    )


def _content(items: Iterable[ThreadItem], recoding: Recoding) -> int:
    """A fingerprint of the items that is the same whether or not their checkpoints are stored as one value."""
    apart = (with_values_apart(item) if isinstance(item, CheckpointRecord) else item for item in items)
    return sum(map(recoding.fingerprint, apart))


class _ContentSum:
    """The `_content` of the items that have passed through `add`."""

    def __init__(self, recoding: Recoding) -> None:
        self._recoding, self.total = recoding, 0

    def add(self, item: ThreadItem) -> ThreadItem:
        self.total += _content([item], self._recoding)
        return item


def _stored_content(db: Database, conn: Connection, thread: IncomingThread, staleness: Staleness | None = None) -> int:
    recoding = thread.recoding
    try:
        return _content(recoding.from_target(read_thread(conn, thread.id, split=False), staleness), recoding)
    except RefusedError as error:
        if recoding.is_in_place():
            raise  # the source has the same unreadable bytes, so --replace would not help
        raise _different(db, thread.id, ", under another key or serializer") from error


def _has_other_key(conn: Connection, thread: IncomingThread) -> bool:
    """Whether any of the stored thread is not known to be under the target's current key."""
    staleness = Staleness()
    with suppress(RefusedError, DamagedDataError, SerializationError):
        stored = thread.recoding.from_target(read_thread(conn, thread.id, split=False), staleness)
        return any(staleness.is_stale or staleness.may_be_stale for _ in stored)
    return True


def _lock_special_writes(tables: Tables) -> Any:
    """An official saver overwrites interrupts and their answers, which leaves the count of rows as it was.

    With these rows locked, that saver waits and then overwrites the new ones.
    """
    special = tables.writes.c.idx < sql.constant(0)
    return select(sql.constant(1)).where(sql.in_thread(tables.writes), special).with_for_update()


def _has_checkpoint(tables: Tables) -> Any:
    return select(sql.constant(1)).where(sql.in_thread(tables.checkpoints)).limit(sql.constant(1))
