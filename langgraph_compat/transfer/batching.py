"""Copying small, new threads many at a time, which saves each its own statements and its own commit.

This is only a shortcut. A thread that is large, is in the target already, is being written or fails in any way is
left to `write_thread`, which decides what becomes of it.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from langgraph_compat.db import locks, paging
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.preloaded import PreloadedConnection
from langgraph_compat.db.sql import OnConflict, Row
from langgraph_compat.errors import CompatError, DatabaseError
from langgraph_compat.layouts.base import Layout, layout_named, layout_of
from langgraph_compat.reader.stream import read_thread
from langgraph_compat.transfer import access
from langgraph_compat.transfer.thread_writer import ThreadResult, stage_thread
from langgraph_compat.wire import codec
from langgraph_compat.wire.records import CheckpointRecord, LooseWrites, ThreadItem

if TYPE_CHECKING:
    from langgraph_compat.transfer.copy import ThreadCopier

# Postgres holds a lock for each, and its table of locks is small.
MOST_THREADS = 128
# Seconds of encoding for one transaction. Checking what it wrote, while writers are kept out, takes about as long.
ENCODING_TIME = 0.2
# How many of the largest threads that count as small fill one page.
_THREADS_PER_PAGE = 8


class _Thread(NamedTuple):
    id: str
    items: list[ThreadItem]
    stored_as: Layout


class _Outbox(Connection):
    """Collects the rows that would be inserted through `conn`, so that encoding them keeps no writer out."""

    def __init__(self, conn: Connection) -> None:
        self.extra_tables = "usable" if conn.has_extra_tables else conn.extra_tables
        self.tables = conn.tables
        self.rows = defaultdict[str, list[Sequence[Any]]](list)

    def insert(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict = "keep") -> None:
        self.rows[table] += rows

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        raise NotImplementedError("Encoding a thread asks the target nothing.")


class _Group:
    """The threads of one transaction."""

    def __init__(self, copier: "ThreadCopier", target: Connection) -> None:
        self._copier, self._target = copier, target
        self._rows: dict[str, dict[str, list[Sequence[Any]]]] = {}
        self._checks: dict[str, Callable[[Connection], None]] = {}
        self._trials: dict[str, ThreadCopier] = {}

    def add(self, thread: _Thread) -> None:
        trial = self._copier.trial(self._stage)
        with suppress(CompatError):
            trial.move(thread.id, lambda: thread.items, stored_as=thread.stored_as)
            if not trial.report.failed:
                self._trials[thread.id] = trial

    def _stage(self, db: Database, thread_id: str, items: Iterable[ThreadItem], **options: Any) -> ThreadResult:
        outbox = _Outbox(self._target)
        result, self._checks[thread_id] = stage_thread(outbox, thread_id, items, **options)
        self._rows[thread_id] = outbox.rows
        return result

    def commit(self, source: Database) -> list[str]:
        """The threads that are now stored. If one fails, none is."""
        if not self._trials:
            return []
        try:
            with access.transaction(self._copier.db, write=True) as conn:
                stored = self._write(conn, source) if _can_batch(conn) else []
        except CompatError:
            return []
        for thread_id in stored:
            self._copier.adopt(self._trials[thread_id].report)
        return stored

    def _write(self, conn: Connection, source: Database) -> list[str]:
        free = conn.backend.try_exclude_writers(list(self._trials))
        for thread_id in free:
            conn.backend.check_holder(thread_id, locks.current_holder(self._copier.db, thread_id))
        # The threads were read before they were locked. In place, one that is absent now was deleted since.
        in_target, in_source = paging.threads_with_rows(conn, free), _read(source, paging.threads_with_rows, free)
        new = [thread_id for thread_id in free if thread_id in in_source and thread_id not in in_target]
        tables = defaultdict[str, list[Sequence[Any]]](list)
        for thread_id in new:
            for table, rows in self._rows[thread_id].items():
                tables[table] += rows
        for table, rows in tables.items():
            conn.insert(table, rows)
        written = paging.preloaded(conn, new)
        for thread_id in new:
            self._checks[thread_id](written)
        return new


def _can_batch(conn: Connection) -> bool:
    """An application's transaction would keep the locks of threads that the batch then leaves out."""
    return not conn.in_callers_transaction


def _read(db: Database, ask: Callable[[Connection, list[str]], Any], thread_ids: list[str]) -> Any:
    return db.call(lambda: db.read(lambda conn: ask(conn, thread_ids)))


def _look(conn: Connection, thread_ids: list[str]) -> tuple[list[str], _Outbox]:
    """Those of the threads that a batch may write, and what the target's tables are like."""
    target = _Outbox(conn)
    present = paging.threads_with_rows(conn, thread_ids) if _can_batch(conn) else set(thread_ids)
    return [thread_id for thread_id in thread_ids if thread_id not in present], target


def _size(item: ThreadItem) -> int:
    if isinstance(item, CheckpointRecord):
        return paging.size_of(item)
    return sum(len(write.value.data) for write in item.writes) if isinstance(item, LooseWrites) else 0


def _stored_as(conn: PreloadedConnection, thread_id: str) -> Layout:
    tags = paging.tags(conn, thread_id)
    is_plain = all(tag in (None, "empty") or codec.is_readable(tag) for tag in tags)
    return layout_named("python") if is_plain else layout_of(conn, thread_id)


def _next_threads(source: Database, waiting: deque[str], needs_layout: bool) -> deque[_Thread]:
    """Take threads off `waiting`, and return about a page of those that are small, as they stood at one moment."""
    largest, found, total = paging.PAGE_BYTES // _THREADS_PER_PAGE, deque[_Thread](), 0
    with access.transaction(source, write=False) as snapshot:
        sizes = paging.thread_sizes(snapshot, list(waiting))
        small = [t for t in waiting if t in sizes and sizes[t].rows < paging.PAGE_ROWS and sizes[t].bytes <= largest]
        page = next(paging.batches(small, lambda thread_id: sizes[thread_id].bytes), [])
        waiting.clear()
        waiting += small
        conn = paging.preloaded(snapshot, page)
        for thread_id in page:
            waiting.popleft()
            items, size = [], 0
            try:
                for item in read_thread(conn, thread_id, split=False):
                    items.append(item)
                    if (size := size + _size(item)) > largest:  # a compact value is larger than its rows
                        break
                else:
                    layout = _stored_as(conn, thread_id) if needs_layout else layout_named("python")
                    found.append(_Thread(thread_id, items, layout))
                    total += size
            except DatabaseError:
                raise
            except CompatError:
                continue
            if total >= paging.PAGE_BYTES:
                break
    return found


def copy_small_threads(copier: "ThreadCopier", source: Database, thread_ids: Iterable[str]) -> Iterator[str]:
    """Copy what can be copied in batches, and yield the ids of the other threads."""
    for chunk in iter(partial(_take, iter(thread_ids)), []):
        # A list of ids travels as JSON, in which neither database takes a NUL.
        listable = [thread_id for thread_id in chunk if isinstance(thread_id, str) and "\0" not in thread_id]
        stored = set(_copy_together(copier, source, listable)) if len(listable) > 1 else ()
        yield from (thread_id for thread_id in chunk if thread_id not in stored)


def _take(thread_ids: Iterator[str]) -> list[str]:
    return list(islice(thread_ids, MOST_THREADS))


def _copy_together(copier: "ThreadCopier", source: Database, thread_ids: list[str]) -> Iterator[str]:
    new, target = _read(copier.db, _look, thread_ids)
    waiting = deque(new)
    while waiting:
        found = _next_threads(source, waiting, needs_layout=copier.layout is None)
        while found:
            group, deadline = _Group(copier, target), time.monotonic() + ENCODING_TIME
            group.add(found.popleft())
            while found and time.monotonic() < deadline:
                group.add(found.popleft())
            yield from group.commit(source)
