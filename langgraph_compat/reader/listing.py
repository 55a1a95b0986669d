"""The checkpoints of `list`, a bounded page at a time."""

from collections import deque
from collections.abc import Callable, Container
from itertools import islice
from typing import TypeAlias

from langgraph_compat.db import paging, remnants
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.reader import pieces
from langgraph_compat.wire.records import DELTA_COUNTERS, STUB, Address, CheckpointRecord, Query

Complete: TypeAlias = Callable[[Connection, list[CheckpointRecord]], list[CheckpointRecord]]

_ADDRESSES_AT_ONCE = 20_000
# Many callers read only the first few checkpoints.
_FIRST_PAGE = 8


class Pages:
    """Newest first. `next` is a body for `Database.call` or `acall`."""

    def __init__(self, db: Database, query: Query, limit: int | None, complete: Complete) -> None:
        self._database = db
        self._query = query
        self._left = limit
        self._complete = complete
        self._size = _FIRST_PAGE
        self._addresses: deque[Address] = deque()
        self._after: Address | None = None
        self._has_more = True
        self._is_only_latest = limit == 1 and query[2:] == (None, None, None)
        self._remnants: Container[str] | None = None

    @property
    def finished(self) -> bool:
        return self._left == 0 or not (self._has_more or self._addresses)

    def next(self) -> list[CheckpointRecord]:
        thread_id, namespace = self._query[:2]
        if self._is_only_latest and thread_id is not None and namespace is not None:
            page = self._database.read(
                lambda conn: self._complete(conn, conn.backend.newest(thread_id, namespace, None, 1))
            )
            self._has_more = False
        else:
            page = self._next_found(self._size if self._left is None else min(self._size, self._left))
            self._size = paging.LARGEST_PAGE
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
        """Across threads no index has this order, so each search sorts: it finds many addresses at once."""
        if not self._addresses:
            count = min(self._left or _ADDRESSES_AT_ONCE, _ADDRESSES_AT_ONCE)
            found, self._after = self._database.read(lambda conn: conn.backend.find(self._query, self._after, count))
            self._addresses.extend(found)
            self._has_more = self._after is not None
        if not (wanted := list(islice(self._addresses, size))):
            return []
        page, count = self._database.read(lambda conn: self._load(conn, wanted))
        for _ in range(count):
            self._addresses.popleft()
        return page

    def _load(self, conn: Connection, wanted: list[Address]) -> tuple[list[CheckpointRecord], int]:
        """The first of these that fit a page, as they are stored and once they are whole; and how many that covers."""
        stored = next(paging.checkpoint_pages(conn, wanted))
        records = list(map(pieces.with_open_container, conn.backend.load(stored)))
        page = next(paging.batches(records, pieces.whole_size), [])
        count = len(stored) if len(page) == len(records) else stored.index(page[-1].address) + 1
        return self._complete(conn, page), count
