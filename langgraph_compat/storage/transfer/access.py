"""Stores and transactions for work that has two databases open at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from langgraph_compat.errors import DatabaseError, InvalidInputError
from langgraph_compat.storage.connections.connector import Options
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import Row
from langgraph_compat.storage.store import Store

T = TypeVar("T")


@contextmanager
def store_for(database: Any, schema: str | None = None, *, write: bool) -> Iterator[Store]:
    """A store for anything that `SQLSaver` takes. A saver or a `Store` is borrowed, and stays open."""
    if isinstance(lent := getattr(database, "_store", database), Store):
        if schema is not None:
            raise InvalidInputError("A saver has its own schema. Pass `schema` to the saver, and leave it out here.")
        lent.call(lent.refresh)
        yield lent
    else:
        with Store(database, schema, Options(read_only=not write)) as store:
            yield store


class _RelayedLink(Link):
    """Runs each statement where its driver needs it, and blames an error on its own database."""

    def __init__(self, store: Store, link: Link) -> None:
        self._store, self._link = store, link
        self.tables, self.extra_tables = link.tables, link.extra_tables
        self.in_callers_transaction = link.in_callers_transaction
        self.inherited, self.in_transaction = link.inherited, True

    def _relay(self, body: Callable[[], T]) -> T:
        with self._store.explaining():
            return self._store.call(body)

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        return self._relay(lambda: self._link.execute(text, args))

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        self._relay(lambda: self._link.execute_many(text, rows))


@contextmanager
def transaction(store: Store, *, write: bool) -> Iterator[Link]:
    """Like `Store.transaction`, but usable outside `Store.call` with any driver."""
    manager = store.transaction(write=write)
    link = _RelayedLink(store, store.call(manager.__enter__))
    try:
        yield link
    except BaseException as error:
        # The pool must see the driver's own error, and must not take a broken pipe for one.
        cause = error.__context__ if isinstance(error, DatabaseError) and error.__context__ else error
        with suppress(Exception):
            store.call(lambda: manager.__exit__(type(cause), cause, None))
        raise
    store.call(lambda: manager.__exit__(None, None, None))
