"""The checkpoints of `list`, a bounded page at a time."""

from collections import deque
from collections.abc import Callable, Container
from typing import TypeAlias

from langgraph_compat.db import remnants
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.paging import FIRST_PAGE, next_page_size
from langgraph_compat.wire.records import DELTA_COUNTERS, STUB, Address, CheckpointRecord, Query

Complete: TypeAlias = Callable[[Connection, list[CheckpointRecord]], list[CheckpointRecord]]

_ADDRESSES_AT_ONCE = 20_000


class Pages:
    """Newest first. `next` is a body for `Database.call` or `acall`."""

    def __init__(self, db: Database, query: Query, limit: int | None, complete: Complete) -> None:
        self._database = db
        self._query = query
        self._left = limit
        self._complete = complete
        self._size = FIRST_PAGE
        self._addresses: deque[Address] = deque()
        self._after: Address | None = None
        self._has_more = True
        self._is_only_latest = limit == 1 and query[2:] == (None, None, None)
        self._remnants: Container[str] | None = None

    @property
    def finished(self) -> bool:
        return self._left == 0 or not (self._has_more or self._addresses)

    def next(self) -> list[CheckpointRecord]:
        thread_id, namespace, checkpoint_id, before, metadata = self._query
        size = self._size if self._left is None else min(self._size, self._left)
        if thread_id is not None and namespace is not None and checkpoint_id is None and metadata is None:
            page = self._read(lambda conn: conn.backend.newest(thread_id, namespace, before, size))
            self._has_more = len(page) == size
            if page:
                self._query = self._query._replace(before=page[-1].address.checkpoint_id)
        else:
            page = self._next_found(size)
        self._size = next_page_size(self._size, page)
        if thread_id is not None and namespace is not None:
            page = self._with_a_state(thread_id, namespace, page)
        if self._left is not None:
            self._left -= len(page)
        return page

    def _with_a_state(self, thread_id: str, namespace: str, page: list[CheckpointRecord]) -> list[CheckpointRecord]:
        """LangGraph rebuilds each checkpoint of a namespace's history, so one whose state was pruned is left out."""
        if self._remnants is None and not self._is_only_latest and any(DELTA_COUNTERS in r.metadata for r in page):
            self._remnants = self._database.snapshot(lambda conn: remnants.find(conn, thread_id, namespace))
        return [r for r in page if STUB not in r.metadata and r.address.checkpoint_id not in (self._remnants or ())]

    def _next_found(self, size: int) -> list[CheckpointRecord]:
        """No index has this order, so each search sorts: it finds many addresses at once, and no values."""
        if not self._addresses:
            count = min(self._left or _ADDRESSES_AT_ONCE, _ADDRESSES_AT_ONCE)
            found, self._after = self._database.read(lambda conn: conn.backend.find(self._query, self._after, count))
            self._addresses.extend(found)
            self._has_more = self._after is not None
        wanted = [self._addresses.popleft() for _ in range(min(size, len(self._addresses)))]
        return self._read(lambda conn: conn.backend.load(wanted)) if wanted else []

    def _read(self, read: Callable[[Connection], list[CheckpointRecord]]) -> list[CheckpointRecord]:
        return self._database.read(lambda conn: self._complete(conn, read(conn)))
