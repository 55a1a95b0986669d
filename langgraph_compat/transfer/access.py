"""Databases and transactions for work that has two databases open at once."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeAlias, TypeVar, Union

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.connector import Options
from langgraph_compat.db.database import Database
from langgraph_compat.db.runners import LoopRunner
from langgraph_compat.db.sql import Row
from langgraph_compat.db.targets import Target
from langgraph_compat.errors import DatabaseError, InvalidInputError

if TYPE_CHECKING:
    from langgraph_compat.saver.saver import SQLSaver

P = ParamSpec("P")
T = TypeVar("T")

DatabaseLike: TypeAlias = Union[Target, "SQLSaver", Database]


class AsyncCaller(NamedTuple):
    """The event loop that awaits this thread's work, and whether it has cancelled that work."""

    loop: asyncio.AbstractEventLoop
    cancelled: threading.Event


async_caller: ContextVar[AsyncCaller | None] = ContextVar("langgraph_compat_async_caller", default=None)


def stop_if_cancelled() -> None:
    if (caller := async_caller.get()) is not None and caller.cancelled.is_set():
        raise asyncio.CancelledError


def awaitable(function: Callable[P, T], name: str) -> Callable[P, Coroutine[Any, Any, T]]:
    """The async form of `function`. It runs in a thread, so the caller's loop is free to serve its connections."""

    @wraps(function)
    async def call(*args: P.args, **options: P.kwargs) -> T:
        caller, context = AsyncCaller(asyncio.get_running_loop(), threading.Event()), copy_context()
        context.run(async_caller.set, caller)
        work = caller.loop.run_in_executor(None, context.run, partial(function, *args, **options))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            # The open transaction must be rolled back before the caller goes on to close its connections.
            caller.cancelled.set()
            with suppress(Exception, asyncio.CancelledError):
                await asyncio.shield(work)
            raise

    call.__name__ = call.__qualname__ = name
    return call


def open_database(target: object, schema: str | None, *, read_only: bool = False, must_exist: bool = False) -> Database:
    db = Database(target, schema, Options(read_only=read_only, must_exist=must_exist))
    if (caller := async_caller.get()) is not None and isinstance(runner := db.connector.runner, LoopRunner):
        runner.loop = runner.loop or caller.loop  # an async engine's connections belong to the caller's loop
    return db


def _borrowed(database: DatabaseLike) -> Database | None:
    found = getattr(getattr(database, "_compat", None), "db", database)
    return found if isinstance(found, Database) else None


def is_other_saver(source: Any) -> bool:
    return hasattr(source, "get_tuple") and hasattr(source, "serde") and _borrowed(source) is None


def takes_schema(database: Any) -> bool:
    if _borrowed(database) is not None or is_other_saver(database):
        return False
    if isinstance(database, str | os.PathLike) and os.path.isdir(database):
        return False
    with open_database(database, None, read_only=True) as db:
        return db.backend.admin.has_places


@contextmanager
def database_for(database: DatabaseLike, schema: str | None = None, *, write: bool) -> Iterator[Database]:
    """A `Database` for anything that `SQLSaver` takes. A saver or a `Database` is borrowed, and stays open."""
    if (borrowed := _borrowed(database)) is not None:
        if schema is not None:
            raise InvalidInputError("A saver has its own schema. Pass `schema` to the saver, and leave it out here.")
        borrowed.call(borrowed.recheck_schema)
        yield borrowed
    else:
        with open_database(database, schema, read_only=not write) as db:
            yield db


class _RelayedConnection(Connection):
    """Runs each statement where its driver needs it, and blames an error on its own database."""

    def __init__(self, db: Database, conn: Connection) -> None:
        self._database, self._conn = db, conn
        self.tables, self.extra_tables = conn.tables, conn.extra_tables
        self.schema = conn.schema
        self.in_callers_transaction = conn.in_callers_transaction
        self.inherited, self.in_transaction = conn.inherited, True

    def _relay(self, body: Callable[[], T]) -> T:
        stop_if_cancelled()
        with self._database.translate_errors():
            return self._database.call(body)

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        return self._relay(lambda: self._conn.execute(text, args))

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        self._relay(lambda: self._conn.execute_many(text, rows))


@contextmanager
def transaction(db: Database, *, write: bool) -> Iterator[Connection]:
    """Like `Database.transaction`, but usable outside `Database.call` with any driver."""
    manager = db.transaction(write=write)
    conn = _RelayedConnection(db, db.call(manager.__enter__))
    try:
        yield conn
    except BaseException as error:
        # The pool drops a connection by the driver's own error, so it gets that in place of our wrapper.
        cause = error.__context__ if isinstance(error, DatabaseError) and error.__context__ else error
        with suppress(Exception):
            db.call(lambda: manager.__exit__(type(cause), cause, None))
        raise
    db.call(lambda: manager.__exit__(None, None, None))
