"""An application's engine. Statements go through SQLAlchemy's `Connection`, so its hooks and options apply."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import sqlalchemy
from sqlalchemy import Engine, NullPool, Pool, QueuePool, SingletonThreadPool, StaticPool, exc
from sqlalchemy.util import await_only

from langgraph_compat.backends.registry import BY_DRIVER
from langgraph_compat.backends.sqlite.files import SqliteFile, file_named
from langgraph_compat.backends.sqlite.slots import FORK_WAIT
from langgraph_compat.db import driver_errors, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.connector import Connector, Location, Options
from langgraph_compat.db.lent import inherited, lock_of
from langgraph_compat.db.runners import LoopRunner, ThreadRunner, background_loop, is_background, on_loop, running_loop
from langgraph_compat.db.sql import Row
from langgraph_compat.errors import InvalidInputError

# A server-side cursor cannot write, and without parameters psycopg would leave a doubled "%" as it is.
_OPTIONS: dict[str, Any] = {"stream_results": False, "yield_per": None, "no_parameters": False}


class EngineConnection(Connection):
    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self._connection = connection
        self._is_server = connection.dialect.name != "sqlite"
        self._is_psycopg = connection.dialect.driver.startswith("psycopg")
        self._driver: Any = connection.connection.driver_connection
        self.schema_map = connection.get_execution_options().get("schema_translate_map") or {}
        # Whether BEGIN and COMMIT are ours to send, since the driver sends none, or none that takes the write lock.
        self._is_manual = not self._is_server or bool(getattr(connection.connection.dbapi_connection, "autocommit", 0))
        self._ended_drivers_transaction = False
        self._commits = 0

    @property
    def _is_open(self) -> bool:
        """Whether the database has a transaction open, whoever began it."""
        if not self._is_server:
            return bool(self._driver.in_transaction)
        return bool(self._driver.pgconn.transaction_status if self._is_psycopg else self._driver.is_in_transaction())

    def _send(self, text: str, params: Any) -> list[Row]:
        try:
            result = self._connection.exec_driver_sql(text, params, _OPTIONS)
            return list(map(tuple, result.fetchall())) if result.returns_rows else []
        except exc.DBAPIError as error:
            if error.orig is None:
                raise
            raise error.orig from error.orig.__cause__  # the wrapper's text quotes stored values

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        if self._is_psycopg:
            return self._send(sql.in_format_style(text), sql.by_number(args))
        if self._is_server and self._commits:
            # asyncpg would reuse a statement that it prepared before the commit, in another of a pooler's sessions.
            text = f"{text} /* {self._commits} */"
        return self._send(text, tuple(args))

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        if self._is_server:
            return super().execute_many(text, rows)
        self._send(text, list(map(tuple, rows)))

    def sleep(self, seconds: float) -> None:
        await_only(asyncio.sleep(seconds)) if self._connection.dialect.is_async else time.sleep(seconds)

    def _begin(self, write: bool) -> None:
        if self._is_manual:
            return super()._begin(write)
        # By option, since a `begin` hook's first query would make SET TRANSACTION fail.
        if self._connection.in_transaction():
            self.end(commit=True)
        self._connection.execution_options(isolation_level="READ COMMITTED" if write else "REPEATABLE READ")

    def end(self, *, commit: bool) -> None:
        if self._is_manual:
            return super().end(commit=commit)
        self._commits += 1
        self._connection.commit() if commit else self._connection.rollback()

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        if self.inherited:  # a `checkout` hook began it for this borrow
            self._driver_commit()
        if self._is_manual:
            yield
            return
        self._connection.commit()
        self._connection.execution_options(isolation_level="AUTOCOMMIT")
        yield
        self._connection.commit()
        self._connection.execution_options(isolation_level="READ COMMITTED")

    def _driver_commit(self) -> None:
        self.execute("COMMIT") if self._is_manual else self._connection.commit()
        self.inherited = False

    def start(self) -> None:
        if self._is_manual and not self._connection.in_transaction():
            self._connection.begin()  # its hook may send a BEGIN
        if self._is_server:
            # A `checkout` hook began it, and may have set a tenant that lasts only as long as it does.
            self.inherited = self._is_open
        elif self._is_open:
            # The open transaction is deferred, so a write after a read would fail at once instead of waiting its turn.
            self.execute("COMMIT")
            self._ended_drivers_transaction = True

    def finish(self, *, commit: bool) -> None:
        if self._ended_drivers_transaction and not self._is_open:
            self.execute("BEGIN")  # the driver or a hook expects to end one
        self._connection.commit() if commit else self._connection.rollback()
        if self._is_server and self._is_manual and self._is_open:
            self.execute("COMMIT" if commit else "ROLLBACK")


T = TypeVar("T")


# The loop on which each async pool's connections were opened, and to which they are tied.
_loop_of: WeakKeyDictionary[Pool, asyncio.AbstractEventLoop] = WeakKeyDictionary()


def _has_creator(engine: Engine) -> bool:
    """Whether a function of the application makes its connections, wherever the URL may point."""
    return getattr(getattr(engine.pool, "_creator", None), "__module__", None) != "sqlalchemy.engine.create"


def _file_of(engine: Engine) -> SqliteFile | None:
    [name], options = engine.dialect.create_connect_args(engine.url)
    # SQLAlchemy turns a URL without a path into ":memory:".
    return file_named(name if engine.url.database else "", is_uri=bool(options.get("uri")))


class _WrongLoopError(Exception):
    """The pool's connections turned out to be another loop's. Nothing was sent."""


class _EngineRunner(LoopRunner):
    """Async calls run on the application's loop and pool. Where those cannot serve, ours and a twin pool do."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        # An `async_creator` may use clients that are tied to the application's loop.
        self._has_creator = _has_creator(engine)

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


class EngineConnector(Connector):
    reconnects = True
    is_lent = True

    def __init__(self, engine: Engine, options: Options) -> None:
        if engine.dialect.driver not in BY_DRIVER:
            raise InvalidInputError(
                f"The engine uses the {engine.dialect.driver} driver. Use psycopg, asyncpg, sqlite3 or aiosqlite, "
                "or pass the database's URL instead."
            )
        self.backend = BY_DRIVER[engine.dialect.driver]
        self._is_server = engine.dialect.name != "sqlite"
        is_unknown = _has_creator(engine) and not engine.url.database
        file = None if self._is_server or is_unknown else _file_of(engine)
        self._is_in_memory = not (self._is_server or file)
        self._to_create = None if _has_creator(engine) or options.read_only or options.must_exist else file
        if isinstance(engine.pool, SingletonThreadPool):
            raise InvalidInputError(
                "This engine gives each thread an in-memory database of its own, so checkpoints would vanish. "
                'Pass ":memory:", or use poolclass=StaticPool with check_same_thread=False.'
            )
        self._engine = engine
        self._is_async = engine.dialect.is_async
        self._lock = lock_of(engine.pool) if isinstance(engine.pool, StaticPool) else None
        self.is_one_connection = self._lock is not None
        self._twins: dict[int, Pool] = {}
        self._pid = os.getpid()
        self.runner = _EngineRunner(engine) if self._is_async else ThreadRunner(options.pool_size)
        self.description = engine.url.set(query={}).render_as_string(hide_password=True)
        self.location = Location(os.path.basename(engine.url.database or ""), engine.url.host, engine.url.port)
        self._was_open_at_fork = self._is_unsafe = False
        if file:
            _on_sqlite_files.add(self)

    def _connect(self) -> sqlalchemy.Connection:
        """From the engine's pool, or from a twin with its settings and hooks where its connections cannot be used.

        Async connections belong to the loop that opened them, and inherited ones to the parent process.
        """
        engine, pid = self._engine, os.getpid()
        if file := self._to_create:
            file.create()
            self._to_create = None
        if self._lock is None and (pid != self._pid or (self._is_async and is_background())):
            twin = self._twins.get(pid) or self._twins.setdefault(pid, engine.pool.recreate())
            return sqlalchemy.Connection(engine, twin.connect())
        connection = engine.connect()
        loop = getattr(connection.connection.driver_connection, "_loop", None)  # asyncpg's
        if self._lock is None and self._is_server and loop not in (None, running_loop()):
            connection.close()
            _loop_of[engine.pool] = loop
            raise _WrongLoopError
        return connection

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        if self._is_unsafe or (self._lock is not None and not self._is_in_memory and self._pid != os.getpid()):
            raise inherited(f"a connection of {self.description}")
        with nullcontext() if self._lock is None else self._lock.take(self._is_async):
            try:
                connection = self._connect()
            except OSError as error:  # how asyncpg reports a timeout, a failed lookup, or several refusing addresses
                raise ConnectionError(str(error) or "the connection timed out") from error
            conn = None
            try:
                (conn := EngineConnection(connection)).start()
                yield conn
                conn.finish(commit=True)
                connection.close()
            except BaseException as error:
                with closing(connection):
                    if conn is not None and isinstance(error, Exception):
                        with suppress(Exception):  # the first error is the one to report
                            conn.finish(commit=False)
                        if self._is_server and driver_errors.spoils_connection(error):
                            connection.invalidate()
                raise

    @property
    def pooled_connections(self) -> int:  # type: ignore[override]
        pool = self._engine.pool
        return max(pool.size() + max(pool.overflow(), 0), pool.checkedin()) if isinstance(pool, QueuePool) else 0

    def _dispose(self, pool: Pool, timeout: float | None = None) -> None:
        on_loop(pool.dispose, background_loop()).result(timeout) if self._is_async else pool.dispose()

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
                    self._dispose(pool, FORK_WAIT)
        self._was_open_at_fork = any(pool.checkedin() or pool.checkedout() for pool in pools)

    def note_fork(self) -> None:
        self._is_unsafe |= self._was_open_at_fork


_on_sqlite_files: WeakSet[EngineConnector] = WeakSet()


def _before_fork() -> None:
    for engine in list(_on_sqlite_files):
        engine.close_before_fork()


def _after_fork_in_child() -> None:
    for engine in _on_sqlite_files:
        engine.note_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
