"""A database that is ready for use: migrated on first use, with retries and errors in plain words."""

import copy
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from langgraph_compat.backends.changes import Change
from langgraph_compat.db import driver_classes, driver_errors, telemetry
from langgraph_compat.db.connection import Connection, ExtraTablesError, UnpreparedError
from langgraph_compat.db.connector import Connector, Options
from langgraph_compat.db.readiness import MIGRATE, Readiness
from langgraph_compat.db.retries import Retries
from langgraph_compat.db.schema import SchemaState
from langgraph_compat.db.targets import connector_for
from langgraph_compat.errors import DamagedDataError, InvalidInputError, SchemaError

T = TypeVar("T")


class StoppedError(Exception):
    """Background work was told to stop."""


class _InUseError(Exception):
    """The application has a transaction open on the connection, which background work would join or commit."""


@dataclass(slots=True)
class _Known:
    """What this process has learned about one database."""

    readiness: Readiness
    # By process id: the changes whose callers wait for a connection. A forked child does not inherit the callers.
    waiting: defaultdict[int, list[Change]] = field(default_factory=lambda: defaultdict(list))
    # Whether a statement has failed for the server's default isolation level, so that puts set their own.
    sets_isolation: bool = False
    # `Connection.address`, once it has been asked.
    address: tuple[str | None] | None = None


@dataclass(slots=True)
class _Attempt(Generic[T]):
    """An operation on its way to a connection, which a connector may lend on another thread."""

    operation: Callable[[Connection], T]
    write: bool
    atomic: bool
    readiness: Readiness
    in_background: bool
    asked: float = 0.0
    # Whether it ran outside any transaction that sets an isolation level.
    had_default_isolation: bool = False

    def run(self, conn: Connection) -> T:
        if (usage := telemetry.usage.get()) is not None:
            usage.waits.append(time.perf_counter() - self.asked)
        if self.in_background and conn.in_callers_transaction:
            raise _InUseError
        if self.atomic:
            self.readiness.use_default_tables(conn)
            with conn.transaction(write=self.write):
                self.readiness.describe(conn, self.write)
                if self.write and not conn.inherited:
                    conn.backend.limit_idle_time()
                return self.operation(conn)
        self.had_default_isolation = not conn.inherited
        self.readiness.describe(conn, self.write, may_assume=True)
        try:
            return self.operation(conn)
        except Exception as error:
            if conn.locate and conn.backend.is_missing_table(error):
                raise UnpreparedError from error
            raise


def _store(change: Change, waiting: list[Change], conn: Connection) -> None:
    if change.fence is not None and conn.locate:
        conn.use(change.fence.schema)
    conn.backend.store(change, waiting)


class Database:
    """Every method blocks. With an async driver, call them only from a body given to `call` or `acall`."""

    def __init__(self, target: Any, schema_name: str | None = None, options: Options | None = None) -> None:
        self.options = options or Options()
        self.connector = target if isinstance(target, Connector) else connector_for(target, self.options)
        self.backend = self.connector.backend
        if schema_name is not None and not self.backend.admin.has_places:
            raise InvalidInputError(
                f"`schema` names a Postgres schema, and {self.backend.title} has none. Leave it out."
            )
        if schema_name is not None and not (0 < len(schema_name.encode()) < 64 and "\0" not in schema_name):
            raise InvalidInputError("A Postgres schema's name has 1 to 63 bytes and no NUL. Choose another.")
        self.schema_name = schema_name
        # Shared with copies, so that a lock taken through a saver also guards the writes of its copy.
        self.identity = object()
        self._known: WeakKeyDictionary[Connector, _Known] = WeakKeyDictionary()
        self._last: tuple[Connector, _Known] | None = None
        self._joined: Connection | None = None
        self._stop: threading.Event | None = None

    def _current(self) -> _Known:
        """What is known of the database that the connector leads to now."""
        target, last = self.connector.target, self._last
        if last is None or last[0] is not target:
            known = self._known.get(target) or self._known.setdefault(
                target, _Known(Readiness(self.connector, self.schema_name, self.options))
            )
            last = self._last = target, known
        return last[1]

    @property
    def readiness(self) -> Readiness:
        return self._current().readiness

    def spare_address(self, conn: Connection) -> str | None:
        """`Connection.address`, which is asked only once."""
        known = self._current()
        known.address = known.address or (conn.address(),)
        return known.address[0]

    def with_connector(self, connector: Connector) -> "Database":
        twin = copy.copy(self)
        twin.connector, twin._known, twin._last = connector, WeakKeyDictionary(), None
        return twin

    def within(self, conn: Connection) -> "Database":
        """This database with every operation inside one transaction, which its owner commits or retries."""
        twin = copy.copy(self)
        twin._joined = conn
        return twin

    def in_background(self, schema: str | None, stop: threading.Event) -> "Database":
        """This database in one schema, and never inside a transaction of the application. `stop` ends its waits."""
        twin = copy.copy(self) if schema is None else self.with_connector(self.connector)
        if schema is not None:  # a tenant's schema that was dropped must stay dropped
            twin.schema_name, twin.options = schema, replace(self.options, must_exist=True)
        twin._stop = stop
        return twin

    def call(self, body: Callable[[], T]) -> T:
        return self.connector.runner.call(body)

    async def acall(self, body: Callable[[], T]) -> T:
        """If the caller is cancelled, `body` still finishes, so that no write is left half done."""
        return await self.connector.runner.acall(body)

    async def aread(self, body: Callable[[], T]) -> T:
        """`acall` for a body that only reads. It is cancelled with its caller, which frees the connection."""
        return await self.connector.runner.acall(body, cancellable=True)

    def sleep(self, seconds: float) -> None:
        if self._stop is not None and self._stop.is_set():
            raise StoppedError
        self.connector.runner.sleep(seconds)

    def read(self, operation: Callable[[Connection], T]) -> T:
        """Run `operation`, again if the connection broke. Its statements may see different moments."""
        try:
            return self._run(operation, write=False, atomic=False)
        except DamagedDataError:
            # A prune between two statements looks like damage, so look again in one snapshot.
            return self.snapshot(operation)

    def snapshot(self, operation: Callable[[Connection], T]) -> T:
        return self._run(operation, write=False, atomic=True)

    def write(self, operation: Callable[[Connection], T], *, atomic: bool = True) -> T:
        """Run `operation` and commit. It must be safe to repeat, since a commit's outcome can be unknown.

        Pass `atomic=False` if it is atomic by itself, to save two round trips.
        """
        return self._run(operation, write=True, atomic=atomic)

    def store(self, change: Change) -> None:
        """Store and commit a checkpoint or a task's writes."""
        known = self._current()
        waiting = known.waiting[os.getpid()] if self._joined is None else []
        try:
            waiting.append(change)
            # `Backend.store` is atomic by itself, so a transaction around it only sets the isolation level.
            self._run(partial(_store, change, waiting), write=True, atomic=known.sets_isolation)
        finally:
            if change in waiting:
                waiting.remove(change)

    def _run(self, operation: Callable[[Connection], T], *, write: bool, atomic: bool) -> T:
        if self._joined is not None:
            return operation(self._joined)
        known, started = self._current(), time.monotonic()
        attempt = _Attempt(operation, write, atomic, known.readiness, self._stop is not None)
        retries: Retries | None = None
        looks_again = insists = False
        while True:
            try:
                if looks_again:
                    known.readiness.prepare(insist=insists)
                known.readiness.ensure(write)
                attempt.asked = time.perf_counter()
                return self.connector.run(attempt.run, write=write, brief=not (write or attempt.atomic))
            except _InUseError:
                pause = 0.05
            except Exception as error:
                if (
                    attempt.had_default_isolation
                    and not attempt.atomic
                    and driver_errors.is_serialization_failure(error)
                ):
                    known.sets_isolation = attempt.atomic = True
                    continue
                if looks_again := not looks_again and self._is_unprepared(error):
                    insists = not isinstance(error, UnpreparedError)
                    continue
                retries = retries or self._retries(started)
                pause = self._pause_after(error, retries)
            self.sleep(pause)

    def _is_unprepared(self, error: Exception) -> bool:
        """Whether the error calls for another look at the tables, after which a second attempt may succeed."""
        # An application's `cursor` can lead to another file at each call.
        lacks_ours = self.connector.is_lent and self.backend.is_missing_table(error) and "compat_" in str(error)
        return lacks_ours or isinstance(error, UnpreparedError | ExtraTablesError)

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[Connection]:
        """One transaction for work that streams, and so cannot be retried."""

        def begin() -> tuple[ExitStack, Connection]:
            with ExitStack() as stack:
                conn = stack.enter_context(self.connector.borrow(write))
                self.readiness.use_default_tables(conn)
                stack.enter_context(conn.transaction(write=write))
                self.readiness.describe(conn, write)
                return stack.pop_all(), conn

        def prepare_and_begin() -> tuple[ExitStack, Connection]:
            self.readiness.ensure(write)
            try:
                return begin()
            except Exception as error:
                if not self._is_unprepared(error):
                    raise
                self.readiness.prepare(insist=not isinstance(error, UnpreparedError))
            return begin()

        stack, conn = self._retrying(prepare_and_begin)
        with self.translate_errors(), stack:
            yield conn

    def run_without_schema_check(self, operation: Callable[[Connection], T]) -> T:
        """Run `operation` on the tables that `setup` would use, whatever their state."""
        return self._retrying(lambda: self.readiness.run_without_schema_check(operation))

    def setup(self) -> SchemaState:
        """Look at the schema afresh, and migrate it if it is behind and this role may."""
        return self._retrying(lambda: self.readiness.prepare("setup", insist=True))

    def migrate(self) -> SchemaState:
        """Like `setup`, but a role that may not migrate gets an error."""
        return self._retrying(self.readiness.migrate)

    def recheck_schema(self) -> None:
        """Before deleting or copying: someone else may have added our tables since we looked."""
        if (found := self.readiness.last) is not None and found.extra_tables != "usable":
            self._retrying(self.readiness.prepare)

    def require_extra_tables(self, feature: str) -> None:
        if self._joined or ((found := self.readiness.last) is not None and found.has_extra_tables):
            return  # a connection checks too, when it uses them
        if not self._retrying(lambda: self.readiness.prepare(insist=True)).has_extra_tables:
            raise SchemaError(
                f"{feature} needs the compat_* tables, which this role may not create or use. "
                f"{MIGRATE} Then grant this role access to them."
            )

    def _retrying(self, attempt: Callable[[], T]) -> T:
        started, retries = time.monotonic(), None
        while True:
            try:
                return attempt()
            except Exception as error:
                retries = retries or self._retries(started)
                pause = self._pause_after(error, retries)
            self.sleep(pause)

    def _retries(self, started: float) -> Retries:
        return Retries(self.connector, self.options.retry_timeout, started, self.readiness.has_answered)

    def _pause_after(self, error: Exception, retries: Retries) -> float:
        """Raises the error, in our words, if the operation is not to be tried again."""
        if (pause := retries.pause_after(error, self.readiness.has_answered)) is None:
            with self.translate_errors():
                raise error
        return pause

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        connector = self.connector
        try:
            with driver_errors.translate_errors(connector.description, connector.secrets, lent=connector.is_lent):
                yield
        except SchemaError as error:
            if not connector.is_drop_in or driver_classes.is_drivers(error):
                raise
            raise driver_classes.like_failed_statement(error, self.backend.name) from None

    def close(self) -> None:
        """Close our own connections. The next call opens new ones."""
        # While Python shuts down, the thread that an async driver needs has stopped.
        if not sys.is_finalizing():
            self.connector.close()
            self.readiness.forget()
        self.connector.runner.close()

    async def aclose(self) -> None:
        await self.connector.aclose()
        self.readiness.forget()
        self.connector.runner.close()

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
