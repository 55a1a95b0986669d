"""Connections as a drop-in saver's `conn`, `lock` and overrides give them at the moment of each call."""

import asyncio
import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.saver.js.recent import Recent
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.connections.drivers import entered
from langgraph_compat.storage.connections.lent import LentConnection, LentPsycopgPool
from langgraph_compat.storage.connections.lent_sqlite import despite_interruptions
from langgraph_compat.storage.connections.runners import LoopRunner, Runner, ThreadRunner, running_loop
from langgraph_compat.storage.connections.targets import connector_for
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.tables import LAST_OFFICIAL_MIGRATION

T = TypeVar("T")

# `conn` can be a property that gives each request another connection.
_CONNECTIONS_REMEMBERED = 32


class _Unknown(Connector):
    """For a `conn` that only the application's own `_cursor` knows how to use."""

    is_lent = True

    def __init__(self, postgres: bool, error: InvalidInputError) -> None:
        self.postgres, self._message = postgres, str(error)
        self.description = f"the {'Postgres' if postgres else 'SQLite'} connection"

    def link(self, write: bool) -> AbstractContextManager[Link]:
        raise InvalidInputError(self._message)


class DropInConnector(Connector):
    follows_search_path = True

    def __init__(self, saver: Any) -> None:
        self._saver = saver
        self._options = Options()
        self._lock_owner: int | None = None
        self._known = Recent[int, tuple[Any, Connector]](_CONNECTIONS_REMEMBERED)
        self._last: tuple[Any, Connector] | None = None
        self.loop_runner = LoopRunner()
        self._thread_runner = ThreadRunner(1)
        self.postgres = self.target.postgres

    def start(self, options: Options) -> None:
        self._options, self._thread_runner = options, ThreadRunner(options.pool_size)
        self._known, self._last = Recent(_CONNECTIONS_REMEMBERED), None
        is_usable = not isinstance(target := self.target, _Unknown)
        if not (is_usable or self._saver.conn is None or self._saver._link_through_override(False)):
            target.link(False)

    def for_copy(self, saver: Any) -> "DropInConnector":
        twin = copy.copy(self)
        twin._saver = saver
        return twin

    @property
    def target(self) -> Connector:
        conn, last = self._saver.conn, self._last
        if last is None or last[0] is not conn:
            if (last := self._known.get(id(conn))) is None:
                try:
                    last = conn, connector_for(conn, self._options)
                except InvalidInputError as error:
                    last = conn, _Unknown(self._saver._IS_POSTGRES, error)
                self._known.set(id(conn), last)
            self._last = last
        return last[1]

    @property
    def runner(self) -> Runner:  # type: ignore[override]
        target = self.target
        if isinstance(target, _Unknown):
            return self.loop_runner if self._saver._IS_ASYNC else self._thread_runner
        # One loop for every connection that the saver is given, as `saver.loop` says.
        is_plain = isinstance(target, LentConnection | LentPsycopgPool) and isinstance(target.runner, LoopRunner)
        return self.loop_runner if is_plain else target.runner

    description = property(lambda self: self.target.description)
    reconnects = property(lambda self: self.target.reconnects)
    fails_over = property(lambda self: self.target.fails_over)
    is_lent = property(lambda self: self.target.is_lent)
    pooled_connections = property(lambda self: self.target.pooled_connections)
    secrets = property(lambda self: self.target.secrets)

    @property
    def has_own_migrations(self) -> bool:
        return self._saver._own_migrations() is not None

    @property
    def last_official_migration(self) -> int:
        return max(LAST_OFFICIAL_MIGRATION, len(self._saver._own_migrations() or ()) - 1)

    def link(self, write: bool) -> AbstractContextManager[Link]:
        takes_lock = self._saver._before_use()
        override: AbstractContextManager[Link] | None = self._saver._link_through_override(write)
        return override or self.stock_link(write, takes_lock)

    @contextmanager
    def stock_link(self, write: bool, takes_lock: bool = True) -> Iterator[Link]:
        target = self.target
        with self._locked(target) if takes_lock else nullcontext(), target.link(write) as link:
            yield link

    def run(self, operation: Callable[[Link], T], *, write: bool, brief: bool = False) -> T:
        takes_lock, target = self._saver._before_use(), self.target
        if self._saver._link_through_override(write):
            return despite_interruptions(lambda: Connector.run(self, operation, write=write))
        with self._locked(target) if takes_lock else nullcontext():
            return target.run(operation, write=write, brief=brief)

    def _locked(self, target: Connector) -> AbstractContextManager[Any]:
        """A pool needs no lock, so its calls run in parallel."""
        lock = self._saver.lock
        if not isinstance(target, LentConnection):
            return nullcontext()
        if not hasattr(lock, "__aenter__"):
            return self._holding(lock) if isinstance(target.runner, ThreadRunner) else nullcontext()
        if isinstance(target.runner, ThreadRunner):
            return nullcontext()
        if getattr(lock, "_loop", None) not in (None, running_loop()) and not lock.locked():
            lock = self._saver.lock = asyncio.Lock()  # the old one is tied to an earlier loop
        return entered(lock)

    @contextmanager
    def _holding(self, lock: Any) -> Iterator[None]:
        if self._lock_owner == threading.get_ident():  # a progress callback of a copy may call the saver
            yield
            return
        with lock:
            self._lock_owner = threading.get_ident()
            try:
                yield
            finally:
                self._lock_owner = None

    def close(self) -> None:
        self.target.close()

    async def aclose(self) -> None:
        await self.target.aclose()
