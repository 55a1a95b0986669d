"""Checkpoints in pages, with no lock or connection held between two pages."""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import Query
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.wire.records import Address, CheckpointRecord, Stored, values_in

Complete: TypeAlias = Callable[[Link, list[CheckpointRecord]], list[CheckpointRecord]]

_PAGE_BYTES = 4 * 2**20
# Above this, Postgres's estimate for a page passes the cost at which it stops to compile the plan.
LARGEST_PAGE = 64
FIRST_PAGE = 8
_ADDRESSES_AT_ONCE = 20_000


def size_of(record: CheckpointRecord) -> int:
    values = [record.checkpoint, *(value for _, value in values_in(record))]
    return sum(len(value.data) for value in values if isinstance(value, Stored))


def next_page_size(size: int, page: list[CheckpointRecord]) -> int:
    """A power of two, since each size is a statement of its own, that keeps the next page near the budget."""
    fitting = _PAGE_BYTES // (max(map(size_of, page), default=0) + 1)
    return min(size * 8, LARGEST_PAGE, 1 << max(fitting.bit_length() - 1, 0))


class Pages:
    """Newest first. `next` is a body for `Store.call` or `acall`."""

    def __init__(self, store: Store, query: Query, limit: int | None, complete: Complete) -> None:
        self._store = store
        self._query = query
        self._left = limit
        self._complete = complete
        self._size = FIRST_PAGE
        self._addresses: deque[Address] = deque()
        self._after: Address | None = None
        self._has_more = True

    @property
    def finished(self) -> bool:
        return self._left == 0 or not (self._has_more or self._addresses)

    def next(self) -> list[CheckpointRecord]:
        thread_id, namespace, checkpoint_id, before, metadata = self._query
        size = self._size if self._left is None else min(self._size, self._left)
        if thread_id is not None and namespace is not None and checkpoint_id is None and metadata is None:
            page = self._read(lambda link: rows(link).newest(thread_id, namespace, before, size))
            self._has_more = len(page) == size
            if page:
                self._query = self._query._replace(before=page[-1].address.checkpoint_id)
        else:
            page = self._next_found(size)
        self._size = next_page_size(self._size, page)
        if self._left is not None:
            self._left -= len(page)
        return page

    def _next_found(self, size: int) -> list[CheckpointRecord]:
        """No index has this order, so each search sorts: it finds many addresses at once, and no values."""
        if not self._addresses:
            filters_here = self._query.metadata is not None and not self._store.postgres
            count = _ADDRESSES_AT_ONCE if self._left is None or filters_here else min(self._left, _ADDRESSES_AT_ONCE)
            found, self._after = self._store.read(lambda link: rows(link).find(self._query, self._after, count))
            self._addresses.extend(found)
            self._has_more = self._after is not None
        wanted = [self._addresses.popleft() for _ in range(min(size, len(self._addresses)))]
        return self._read(lambda link: rows(link).load(wanted)) if wanted else []

    def _read(self, read: Callable[[Link], list[CheckpointRecord]]) -> list[CheckpointRecord]:
        return self._store.read(lambda link: self._complete(link, read(link)))
