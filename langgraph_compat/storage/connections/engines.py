"""Connections from SQLAlchemy's pools, and the connector over an engine that the user owns."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TypeVar
from urllib.parse import unquote
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine, NullPool, Pool, QueuePool, SingletonThreadPool, StaticPool

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.storage import failures
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.connections.drivers import PsycopgLink
from langgraph_compat.storage.connections.engine_link import engine_link
from langgraph_compat.storage.connections.lent import inherited, turns_of
from langgraph_compat.storage.connections.own_sqlite import is_in_memory
from langgraph_compat.storage.connections.runners import (
    LoopRunner,
    ThreadRunner,
    background_loop,
    is_background,
    on_loop,
    running_loop,
)
from langgraph_compat.storage.link import Link

T = TypeVar("T")

_DRIVERS = ("psycopg", "psycopg_async", "asyncpg", "pysqlite", "aiosqlite")


@contextmanager
def pooled_link(pool: Pool, driver: str, write: bool, is_ours: bool = False) -> Iterator[Link]:
    """A link from a pool of our own, which forgets the connection if it can no longer be trusted."""
    borrowed = pool.connect()
    try:
        # Nobody else changes its state, so one link serves for the connection's life.
        info = borrowed.info
        yield info.get("link") or info.setdefault("link", PsycopgLink(borrowed.driver_connection))
    except BaseException as error:
        if failures.spoils_connection(error):
            borrowed.invalidate()
        raise
    finally:
        borrowed.close()


# The loop on which each async pool's connections were opened, and to which they are tied.
_loop_of: WeakKeyDictionary[Pool, asyncio.AbstractEventLoop] = WeakKeyDictionary()


class _WrongLoopError(Exception):
    """The pool's connections turned out to be another loop's. Nothing was sent."""


class _EngineRunner(LoopRunner):
    """Async calls run on the application's loop and pool. Where those cannot serve, ours and a twin pool do."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        # An `async_creator` may use clients that are tied to the application's loop.
        creator = getattr(engine.pool, "_creator", None)
        self._has_creator = getattr(creator, "__module__", None) != "sqlalchemy.engine.create"

    def home(self, caller: asyncio.AbstractEventLoop | None) -> asyncio.AbstractEventLoop:
        pool = self._engine.pool
        if self._pid != os.getpid() or isinstance(pool, StaticPool):
            return background_loop()
        if caller is None:
            # Otherwise not the application's loop, which a sync run under a thread's lock may be blocking.
            loop = _loop_of.get(pool, self.loop) if self._has_creator else None
            return loop if loop is not None and loop.is_running() and loop is not running_loop() else background_loop()
        if isinstance(pool, NullPool):
            self.loop = caller
            return caller
        loop = _loop_of.setdefault(pool, caller)
        if loop.is_closed() and self._has_creator:
            if self._engine.dialect.driver == "asyncpg":
                self._engine.dispose(close=False)  # its connections died with their loop
            loop = _loop_of[self._engine.pool] = caller
        # Never another of the application's loops, which may end before the call does.
        return caller if loop is caller else background_loop()

    async def acall(self, body: Callable[[], T], cancellable: bool = False) -> T:
        try:
            return await super().acall(body, cancellable)
        except _WrongLoopError:
            return await super().acall(body, cancellable)


class LentEngine(Connector):
    reconnects = True
    is_lent = True

    def __init__(self, engine: Engine, options: Options) -> None:
        if engine.dialect.driver not in _DRIVERS:
            raise InvalidInputError(
                f"The engine uses the {engine.dialect.driver} driver. Use psycopg, asyncpg, sqlite3 or aiosqlite, "
                "or pass the database's URL instead."
            )
        if isinstance(engine.pool, SingletonThreadPool):
            raise InvalidInputError(
                "This engine gives each thread an in-memory database of its own, so checkpoints would vanish. "
                'Pass ":memory:", or use poolclass=StaticPool with check_same_thread=False.'
            )
        self._engine = engine
        self._is_async = engine.dialect.is_async
        self._turns = turns_of(engine.pool) if isinstance(engine.pool, StaticPool) else None
        self._twins: dict[int, Pool] = {}
        self._pid = os.getpid()
        self.postgres = engine.dialect.name == "postgresql"
        self.runner = _EngineRunner(engine) if self._is_async else ThreadRunner(options.pool_size)
        self.description = engine.url.set(query={}).render_as_string(hide_password=True)
        self._is_in_memory = not self.postgres and (not engine.url.database or is_in_memory(unquote(str(engine.url))))
        self._was_open_at_fork = self._is_unsafe = False
        if not (self.postgres or self._is_in_memory):
            _on_sqlite_files.add(self)

    def _connect(self) -> Connection:
        """From the engine's pool, or from a twin with its settings and hooks where its connections cannot be used.

        Async connections belong to the loop that opened them, and inherited ones to the parent process.
        """
        engine, pid = self._engine, os.getpid()
        if self._turns is None and (pid != self._pid or (self._is_async and is_background())):
            twin = self._twins.get(pid) or self._twins.setdefault(pid, engine.pool.recreate())
            return Connection(engine, twin.connect())
        connection = engine.connect()
        loop = getattr(connection.connection.driver_connection, "_loop", None)  # asyncpg's
        if self._turns is None and self.postgres and loop not in (None, running_loop()):
            connection.close()
            _loop_of[engine.pool] = loop
            raise _WrongLoopError
        return connection

    @contextmanager
    def link(self, write: bool) -> Iterator[Link]:
        if self._is_unsafe or (self._turns is not None and not self._is_in_memory and self._pid != os.getpid()):
            raise inherited(f"a connection of {self.description}")
        with nullcontext() if self._turns is None else self._turns.take(self._is_async):
            try:
                connection = self._connect()
            except OSError as error:  # how asyncpg reports a timeout, a failed lookup, or several refusing addresses
                raise ConnectionError(str(error) or "the connection timed out") from error
            with connection:
                try:
                    with engine_link(connection) as link:
                        yield link
                except Exception as error:
                    if self.postgres and failures.spoils_connection(error):
                        connection.invalidate()
                    raise

    def _dispose(self, pool: Pool) -> None:
        on_loop(pool.dispose, background_loop()).result() if self._is_async else pool.dispose()

    def close(self) -> None:
        if twin := self._twins.pop(os.getpid(), None):
            self._dispose(twin)

    async def aclose(self) -> None:
        if os.getpid() in self._twins:
            await asyncio.to_thread(self.close)

    def close_before_fork(self) -> None:
        """Close idle connections to a SQLite file, which a child would take for holding its file locks."""
        pools = [pool for pool in (self._engine.pool, *self._twins.values()) if isinstance(pool, QueuePool)]
        ours = [self._twins.get(os.getpid()), self._engine.pool if self._pid == os.getpid() else None]
        for pool in pools:
            if pool in ours and pool.checkedin() and not pool.checkedout() and not is_background():
                with suppress(Exception):
                    self._dispose(pool)
        self._was_open_at_fork = any(pool.checkedin() or pool.checkedout() for pool in pools)

    def note_fork(self) -> None:
        self._is_unsafe |= self._was_open_at_fork


_on_sqlite_files: WeakSet[LentEngine] = WeakSet()


def _before_fork() -> None:
    for engine in list(_on_sqlite_files):
        engine.close_before_fork()


def _after_fork_in_child() -> None:
    for engine in _on_sqlite_files:
        engine.note_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
