"""Connections from SQLAlchemy's pools, and the connector over an engine that the user owns."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from urllib.parse import unquote
from weakref import WeakSet

from sqlalchemy import Engine, Pool, QueuePool, SingletonThreadPool, StaticPool

from langgraph_compat.errors import CompatError, InvalidInputError
from langgraph_compat.storage import failures
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.connections.drivers import LINKS, PsycopgLink
from langgraph_compat.storage.connections.lent import inherited, turns_of
from langgraph_compat.storage.connections.own_sqlite import is_in_memory
from langgraph_compat.storage.connections.runners import LoopRunner, ThreadRunner
from langgraph_compat.storage.link import Link


@contextmanager
def pooled_link(pool: Pool, driver: str, write: bool, is_ours: bool = False) -> Iterator[Link]:
    """A link from a SQLAlchemy pool, which forgets the connection if it can no longer be trusted."""
    try:
        borrowed = pool.connect()
    except OSError as error:  # how asyncpg reports a timeout, a failed lookup, or several refusing addresses
        raise ConnectionError(str(error) or "the connection timed out") from error
    try:
        if is_ours:
            # Nobody else changes its state, so one link serves for the connection's life.
            info = borrowed.info
            yield info.get("link") or info.setdefault("link", PsycopgLink(borrowed.driver_connection))
        else:
            with LINKS[driver](borrowed.driver_connection, write) as link:
                yield link
    except BaseException as error:
        if "sqlite" not in driver and failures.spoils_connection(error):
            borrowed.invalidate()
        raise
    finally:
        borrowed.close()


class LentEngine(Connector):
    reconnects = True

    def __init__(self, engine: Engine, options: Options) -> None:
        self._driver = engine.dialect.driver
        if self._driver not in LINKS:
            raise InvalidInputError(
                f"The engine uses the {self._driver} driver. Use psycopg, asyncpg, sqlite3 or aiosqlite, "
                "or pass the database's URL instead."
            )
        if isinstance(engine.pool, SingletonThreadPool):
            raise InvalidInputError(
                "This engine gives each thread an in-memory database of its own, so checkpoints would vanish. "
                'Pass ":memory:", or use poolclass=StaticPool with check_same_thread=False.'
            )
        self._engine = engine
        self._is_async = engine.dialect.is_async
        self._turns = turns_of(engine) if isinstance(engine.pool, StaticPool) else None
        self._twins: dict[int, Pool] = {}
        self._pid = os.getpid()
        self.postgres = engine.dialect.name == "postgresql"
        self.runner = LoopRunner(private=True) if self._is_async else ThreadRunner(options.pool_size)
        self.description = engine.url.set(query={}).render_as_string(hide_password=True)
        self._is_in_memory = not self.postgres and (not engine.url.database or is_in_memory(unquote(str(engine.url))))
        self._was_open_at_fork = self._is_unsafe = False
        if not (self.postgres or self._is_in_memory):
            _on_sqlite_files.add(self)

    def _pool(self) -> Pool:
        """The engine's pool, or a twin with its settings where its connections are not ours to use.

        Async connections belong to the loop that opened them, and inherited ones to the parent process.
        """
        pid = os.getpid()
        if self._turns is not None or not (self._is_async or pid != self._pid):
            return self._engine.pool
        return self._twins.get(pid) or self._twins.setdefault(pid, self._engine.pool.recreate())

    @contextmanager
    def link(self, write: bool) -> Iterator[Link]:
        if self._is_unsafe or (self._turns is not None and not self._is_in_memory and self._pid != os.getpid()):
            raise inherited(f"a connection of {self.description}")
        turn = nullcontext() if self._turns is None else self._turns.take(self._is_async)
        with turn, pooled_link(self._pool(), self._driver, write) as link:
            yield link

    def close(self) -> None:
        if twin := self._twins.pop(os.getpid(), None):
            twin.dispose()

    def close_before_fork(self) -> None:
        """Close idle connections to a SQLite file, which a child would take for holding its file locks."""
        ours = self._twins.get(os.getpid()) if self._is_async else self._pool()
        if isinstance(ours, QueuePool) and not ours.checkedout():
            with suppress(CompatError):
                self.runner.call(ours.dispose)
        pools = [pool for pool in (self._engine.pool, *self._twins.values()) if isinstance(pool, QueuePool)]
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
