"""A database that is ready for use: migrated on first use, with retries and errors in plain words."""

import copy
import logging
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from langgraph_compat.db import driver_classes, driver_errors, telemetry
from langgraph_compat.db.connect.connector import Connector, Options
from langgraph_compat.db.connect.targets import connector_for
from langgraph_compat.db.connection import Connection, ExtraTablesError, UnpreparedError
from langgraph_compat.db.group_commit import QueuedWrite
from langgraph_compat.db.readiness import MIGRATE, Readiness
from langgraph_compat.db.schema import SchemaState
from langgraph_compat.errors import DamagedDataError, InvalidInputError, SchemaError

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")

# A database that has never answered is more often a wrong address than a restart.
_FIRST_CONTACT_RETRY = 2.0


@dataclass(slots=True)
class _Known:
    readiness: Readiness
    queued: list[QueuedWrite]
    # Whether a statement has failed for the server's default isolation level, so that puts set their own.
    sets_isolation: bool = False


class Database:
    """Every method blocks. With an async driver, call them only from a body given to `call` or `acall`."""

    def __init__(self, target: Any, schema_name: str | None = None, options: Options | None = None) -> None:
        self.options = options or Options()
        self.connector = target if isinstance(target, Connector) else connector_for(target, self.options)
        self.backend = self.connector.backend
        if schema_name is not None and not self.backend.has_schemas:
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

    def _current(self) -> _Known:
        """Of the database that the connector leads to now."""
        target, last = self.connector.target, self._last
        if last is None or last[0] is not target:
            known = self._known.get(target) or self._known.setdefault(
                target, _Known(Readiness(self.connector, self.schema_name, self.options), [])
            )
            last = self._last = target, known
        return last[1]

    @property
    def readiness(self) -> Readiness:
        return self._current().readiness

    def with_connector(self, connector: Connector) -> "Database":
        twin = copy.copy(self)
        twin.connector, twin._known, twin._last = connector, WeakKeyDictionary(), None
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
        self.connector.runner.sleep(seconds)

    def read(self, operation: Callable[[Connection], T]) -> T:
        """Run `operation`, again if the connection broke. Its statements may see different moments."""
        try:
            return self._retrying(partial(self._run, operation, False, False))
        except DamagedDataError:
            # A prune between two statements looks like damage, so look again in one snapshot.
            return self.snapshot(operation)

    def snapshot(self, operation: Callable[[Connection], T]) -> T:
        return self._retrying(lambda: self._run(operation, False, True))

    def write(self, operation: Callable[[Connection], T], *, atomic: bool = True) -> T:
        """Run `operation` and commit. It must be safe to repeat, since a commit's outcome can be unknown.

        Pass `atomic=False` if it is atomic by itself, to save two round trips.
        """
        return self._retrying(lambda: self._run(operation, True, atomic))

    def write_briefly(self, operation: Callable[[Connection], object]) -> None:
        """`write` for a few inserts that are atomic by themselves. They may share a commit with other callers'."""
        if self.backend.is_server:  # which lets concurrent commits share a sync by itself
            self._retrying(partial(self._run, operation, True, self._current().sets_isolation))
            return
        queued = QueuedWrite(queue := self._current().queued, operation)
        try:
            queue.append(queued)
            self._retrying(partial(self._run, queued.run, True, False))
        finally:
            if queued in queue:
                queue.remove(queued)

    def _run(self, operation: Callable[[Connection], T], write: bool, atomic: bool) -> T:
        known, usage = self._current(), telemetry.usage.get()
        (readiness := known.readiness).ensure(write)
        asked, has_default_isolation = 0.0 if usage is None else time.perf_counter(), False

        def run(conn: Connection) -> T:
            nonlocal has_default_isolation
            if usage is not None:
                usage.waits.append(time.perf_counter() - asked)
            if not atomic:
                has_default_isolation = not conn.inherited
                readiness.describe(conn, write, may_assume=True)
                try:
                    return operation(conn)
                except Exception as error:
                    if conn.locate and self.backend.is_missing_table(error):
                        raise UnpreparedError from error
                    raise
            readiness.describe_blindly(conn)
            with conn.transaction(write=write):
                readiness.describe(conn, write)
                if write and not conn.inherited:
                    conn.backend.limit_idle_time()
                return operation(conn)

        try:
            return self.connector.run(run, write=write, brief=not (write or atomic))
        except Exception as error:
            if has_default_isolation and driver_errors.code(error) == "40001":
                known.sets_isolation = atomic = True
            elif not self._prepare_after(error):
                raise
        asked = time.perf_counter()
        return self.connector.run(run, write=write, brief=not (write or atomic))

    def _prepare_after(self, error: Exception) -> bool:
        """Whether the error called for another look at the tables, so that a second attempt may succeed."""
        # An application's `cursor` can lead to another file at each call.
        lacks_ours = self.connector.is_borrowed and self.backend.is_missing_table(error) and "compat_" in str(error)
        if not (lacks_ours or isinstance(error, UnpreparedError | ExtraTablesError)):
            return False
        self.readiness.prepare(insist=not isinstance(error, UnpreparedError))
        return True

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[Connection]:
        """One transaction for work that streams, and so cannot be retried."""

        def begin() -> tuple[ExitStack, Connection]:
            with ExitStack() as stack:
                conn = stack.enter_context(self.connector.borrow(write))
                self.readiness.describe_blindly(conn)
                stack.enter_context(conn.transaction(write=write))
                self.readiness.describe(conn, write)
                return stack.pop_all(), conn

        def prepare_and_begin() -> tuple[ExitStack, Connection]:
            self.readiness.ensure(write)
            try:
                return begin()
            except Exception as error:
                if not self._prepare_after(error):
                    raise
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
        if (found := self.readiness.last) is not None and found.has_extra_tables:
            return
        if not self._retrying(lambda: self.readiness.prepare(insist=True)).has_extra_tables:
            raise SchemaError(
                f"{feature} needs the compat_* tables, which this role may not create or use. "
                f"{MIGRATE} Then grant this role access to them."
            )

    def _retrying(self, attempt: Callable[[], T]) -> T:
        started, pause, failed, stale = time.monotonic(), 0.0, 0, 0
        while True:
            try:
                return attempt()
            except Exception as error:
                cause, has_answered = driver_errors.driver_error(error), self.readiness.has_answered
                if not failed and has_answered:
                    started = time.monotonic()  # noticing a dead host can take longer than all the retries may
                if not failed:
                    stale = self.connector.pooled_connections + 1
                # A single host name can lead to a new primary too, which the first new connection finds out.
                stale -= (is_demoted := driver_errors.code(cause) == "25006")
                if cause is None or not self._may_pass(cause, time.monotonic() - started + pause, stale >= 0):
                    with self.translate_errors():
                        raise
                level = logging.WARNING if pause and has_answered else logging.INFO
                logger.log(level, "Retrying on %s after %s", self.connector.description, type(cause).__name__)
                failed += 1
                if (usage := telemetry.usage.get()) is not None:
                    usage.retries += 1
                # After a restart or a switchover, each failure only rids a pool of one stale connection.
                if (is_demoted or driver_errors.is_disconnect(cause)) and failed <= self.connector.pooled_connections:
                    continue
            self.sleep(pause * random.uniform(0.5, 1))
            pause = min(1.0, pause * 2 or 0.05)

    def _may_pass(self, error: BaseException, elapsed: float, may_be_stale: bool) -> bool:
        connector, allowed = self.connector, self.options.retry_timeout
        if elapsed >= (allowed if self.readiness.has_answered else min(allowed, _FIRST_CONTACT_RETRY)):
            return False
        demoted = (connector.fails_over or may_be_stale) and driver_errors.code(error) == "25006"
        return connector.reconnects and (
            driver_errors.is_disconnect(error) or driver_errors.is_conflict(error) or demoted
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        connector = self.connector
        try:
            with driver_errors.translate_errors(
                connector.description, connector.secrets, borrowed=connector.is_borrowed
            ):
                yield
        except SchemaError as error:
            if not connector.is_drop_in or driver_classes.is_drivers(error):
                raise
            raise driver_classes.like_failed_statement(error, self.backend.is_server) from None

    def _release(self) -> None:
        """Close our own connections. The next call opens new ones."""
        self.connector.close()
        self.readiness.forget()

    def close(self) -> None:
        # While Python shuts down, the thread that an async driver needs has stopped.
        if not sys.is_finalizing():
            self._release()
        self.connector.runner.close()

    async def aclose(self) -> None:
        await self.connector.aclose()
        self.readiness.forget()
        self.connector.runner.close()

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class OpenTransaction(Database):
    """A database with every operation inside one transaction, which its owner commits or retries."""

    def __init__(self, db: Database, conn: Connection) -> None:
        vars(self).update(vars(db))
        self._conn = conn

    def read(self, operation: Callable[[Connection], T]) -> T:
        return operation(self._conn)

    def write(self, operation: Callable[[Connection], T], *, atomic: bool = True) -> T:
        return operation(self._conn)

    def write_briefly(self, operation: Callable[[Connection], object]) -> None:
        operation(self._conn)

    def require_extra_tables(self, feature: str) -> None:
        """The connection checks, when it uses them."""
