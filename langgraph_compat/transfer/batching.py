"""Reading a database's small threads many at a time, so that they can share their statements and their commit."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from langgraph_compat.backends.bulk import TableRows
from langgraph_compat.db import paging
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import CompatError, DatabaseError
from langgraph_compat.layouts.base import Layout, layout_named, layout_of
from langgraph_compat.reader.stream import expanded_size, read_thread
from langgraph_compat.transfer import access
from langgraph_compat.wire import codec
from langgraph_compat.wire.records import CheckpointRecord, LooseWrites, ThreadItem

# The most threads in a batch. Postgres holds a lock for each, and its table of locks is small.
MOST_THREADS = 128
# Seconds of encoding for one batch. Reading the batch back, while writers are kept out, takes about as long.
ENCODING_TIME = 0.2
# How many of the largest threads that count as small fill one page.
_THREADS_PER_PAGE = 8


class SmallThread(NamedTuple):
    id: str
    items: list[ThreadItem]
    layout: Layout


def small_new_threads(
    source: Database, target: Database, thread_ids: list[str], layout: Layout | None
) -> Iterator[deque[SmallThread]]:
    """Page by page, those of the threads that are small, can be read, and have no row in the target.

    Each comes with `layout` or, without one, with the layout that it is stored in.
    """

    def new_threads(conn: Connection) -> deque[str]:
        present = set(listable) if conn.in_callers_transaction else paging.threads_with_rows(conn, listable)
        return deque(thread_id for thread_id in listable if thread_id not in present)

    # A list of ids travels as JSON, in which neither database takes a NUL.
    listable = [thread_id for thread_id in thread_ids if isinstance(thread_id, str) and "\0" not in thread_id]
    waiting = target.call(lambda: target.read(new_threads)) if len(listable) > 1 else deque()
    while waiting:
        yield _next_page(source, waiting, layout)


def _next_page(source: Database, waiting: deque[str], layout: Layout | None) -> deque[SmallThread]:
    """Take threads off `waiting`, and return about a page of those that are small, as they stood at one moment."""
    largest, found, total = paging.PAGE_BYTES // _THREADS_PER_PAGE, deque[SmallThread](), 0
    with access.transaction(source, write=False) as conn:
        sizes = paging.stored_sizes(conn, list(waiting))
        small = [t for t in waiting if t in sizes and sizes[t].rows < paging.PAGE_ROWS and sizes[t].bytes <= largest]
        page = next(paging.batches(small, lambda thread_id: sizes[thread_id].bytes), [])
        waiting.clear()
        waiting += small
        loaded = paging.load_threads(conn, page)
        for thread_id in page:
            waiting.popleft()
            items, size, rows = [], 0, loaded.get(thread_id)
            try:
                for item in read_thread(conn, thread_id, split=False, loaded=rows):
                    items.append(item)
                    size += expanded_size(item) if isinstance(item, CheckpointRecord | LooseWrites) else 0
                    if size > largest:  # a compact value is larger than its rows
                        break
                else:
                    found.append(SmallThread(thread_id, items, layout or _stored_layout(conn, thread_id, rows)))
                    total += size
            except DatabaseError:
                raise
            except CompatError:  # the thread is copied alone afterwards, which reports the error
                continue
            if total >= paging.PAGE_BYTES:
                break
    return found


def _stored_layout(conn: Connection, thread_id: str, rows: TableRows | None) -> Layout:
    """`layout_of`, without its statement for a thread whose rows all have LangGraph's own tags."""
    is_plain = rows is not None and all(tag in (None, "empty") or codec.is_readable(tag) for tag in paging.tags(rows))
    return layout_named("python") if is_plain else layout_of(conn, thread_id)
