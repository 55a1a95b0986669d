"""A database that is ready for use: migrated on first use, with retries and errors in plain words."""

import copy
import logging
import random
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from langgraph_compat.errors import DamagedDataError, InvalidInputError, SchemaError
from langgraph_compat.storage import failures
from langgraph_compat.storage.compacting import KnownTrees
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.connections.targets import connector_for
from langgraph_compat.storage.link import ExtraTablesError, Link
from langgraph_compat.storage.postgres_rows import PostgresRows
from langgraph_compat.storage.readiness import MIGRATE, Readiness, UnpreparedError
from langgraph_compat.storage.rows import Rows
from langgraph_compat.storage.schema import Found
from langgraph_compat.storage.sqlite_rows import SqliteRows

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")

# A database that has never answered is more often a wrong address than a restart.
_FIRST_CONTACT_RETRY = 2.0
# Seconds after which Postgres ends the write transaction of a frozen or vanished client, and frees its locks.
IDLE_WRITER_TIMEOUT = 60.0
# A missing table or column, which is how a wrong assumption about the search path shows.
_UNDEFINED = ("42P01", "42703")


def rows(link: Link) -> Rows:
    return PostgresRows(link) if link.tables.postgres else SqliteRows(link)


class Store:
    """Every method blocks. With an async driver, call them only from a body given to `call` or `acall`."""

    def __init__(self, target: Any, schema_name: str | None = None, options: Options | None = None) -> None:
        self.options = options or Options()
        self.connector = target if isinstance(target, Connector) else connector_for(target, self.options)
        self.postgres = self.connector.postgres
        if schema_name is not None and not self.postgres:
            raise InvalidInputError("`schema` names a Postgres schema, and SQLite has none. Leave it out.")
        if schema_name is not None and not (0 < len(schema_name.encode()) < 64 and "\0" not in schema_name):
            raise InvalidInputError("A Postgres schema's name has 1 to 63 bytes and no NUL. Choose another.")
        self.schema_name = schema_name
        self.known_trees = KnownTrees()
        # Shared with copies, so that a lock taken through a saver also guards the writes of its copy.
        self.identity = object()
        self._readiness: WeakKeyDictionary[Connector, Readiness] = WeakKeyDictionary()

    @property
    def readiness(self) -> Readiness:
        """Of the database that the connector leads to now."""
        target = self.connector.target
        return self._readiness.get(target) or self._readiness.setdefault(
            target, Readiness(self.connector, self.schema_name, self.options)
        )

    def with_connector(self, connector: Connector) -> "Store":
        twin = copy.copy(self)
        twin.connector, twin._readiness = connector, WeakKeyDictionary()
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

    def read(self, operation: Callable[[Link], T]) -> T:
        """Run `operation`, again if the connection broke. Its statements may see different moments."""
        try:
            return self._retrying(lambda: self._run(operation, write=False))
        except DamagedDataError:
            # A prune between two statements looks like damage, so look again in one snapshot.
            return self.snapshot(operation)

    def snapshot(self, operation: Callable[[Link], T]) -> T:
        return self._retrying(lambda: self._run(operation, write=False, atomic=True))

    def write(self, operation: Callable[[Link], T], *, atomic: bool = True) -> T:
        """Run `operation` and commit. It must be safe to repeat, since a commit's outcome can be unknown.

        Pass `atomic=False` if it is atomic by itself, to save two round trips.
        """
        return self._retrying(lambda: self._run(operation, write=True, atomic=atomic))

    def _run(self, operation: Callable[[Link], T], *, write: bool, atomic: bool = False) -> T:
        readiness = self.readiness

        def run(link: Link) -> T:
            if not atomic:
                readiness.describe(link, write, may_assume=True)
                try:
                    return operation(link)
                except Exception as error:
                    if link.locate and failures.code(error) in _UNDEFINED:
                        raise UnpreparedError from error
                    raise
            readiness.describe_blindly(link)
            with link.transaction(write=write):
                readiness.describe(link, write)
                if write and self.postgres and not link.inherited:
                    link.execute(f"SET LOCAL idle_in_transaction_session_timeout = {IDLE_WRITER_TIMEOUT * 1000:.0f}")
                return operation(link)

        return self._prepared(lambda: self.connector.run(run, write=write, brief=not (write or atomic)), write)

    def _prepared(self, attempt: Callable[[], T], write: bool) -> T:
        self.readiness.ensure(write)
        try:
            return attempt()
        except UnpreparedError:
            self.readiness.prepare()
        except ExtraTablesError:
            self.readiness.prepare(insist=True)
        except sqlite3.OperationalError as error:
            # An application's `cursor` can lead to another file at each call.
            if not (self.connector.is_lent and str(error).startswith("no such table: compat_")):
                raise
            self.readiness.prepare(insist=True)
        return attempt()

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[Link]:
        """One transaction for work that streams, and so cannot be retried."""

        def begin() -> tuple[ExitStack, Link]:
            with ExitStack() as stack:
                link = stack.enter_context(self.connector.link(write))
                self.readiness.describe_blindly(link)
                stack.enter_context(link.transaction(write=write))
                self.readiness.describe(link, write)
                return stack.pop_all(), link

        stack, link = self._retrying(lambda: self._prepared(begin, write))
        with self.explaining(), stack:
            yield link

    def bare(self, operation: Callable[[Link], T]) -> T:
        """Run `operation` on the tables that `setup` would use, whatever their state."""
        return self._retrying(lambda: self.readiness.bare(operation))

    def setup(self) -> Found:
        """Look at the schema afresh, and migrate it if it is behind and this role may."""
        return self._retrying(lambda: self.readiness.prepare("setup", insist=True))

    def migrate(self) -> Found:
        """Like `setup`, but a role that may not migrate gets an error."""
        return self._retrying(self.readiness.migrate)

    def refresh(self) -> None:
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
        started, pause, failed = time.monotonic(), 0.0, 0
        while True:
            try:
                return attempt()
            except Exception as error:
                cause, has_answered = failures.driver_error(error), self.readiness.has_answered
                if not failed and has_answered:
                    started = time.monotonic()  # noticing a dead host can take longer than all the retries may
                if cause is None or not self._may_pass(cause, time.monotonic() - started + pause, not failed):
                    with self.explaining():
                        raise
                level = logging.WARNING if pause and has_answered else logging.INFO
                logger.log(level, "Retrying on %s after %s", self.connector.description, type(cause).__name__)
                failed += 1
                # After a restart, each failure only rids a pool of one dead connection.
                if failures.is_disconnect(cause) and failed <= self.connector.pooled_connections:
                    continue
            self.sleep(pause * random.uniform(0.5, 1))
            pause = min(1.0, pause * 2 or 0.05)

    def _may_pass(self, error: BaseException, elapsed: float, is_first: bool) -> bool:
        connector, allowed = self.connector, self.options.retry_timeout
        if elapsed >= (allowed if self.readiness.has_answered else min(allowed, _FIRST_CONTACT_RETRY)):
            return False
        # A single host name can lead to a new primary too, which one new connection finds out.
        demoted = (connector.fails_over or is_first) and failures.code(error) == "25006"
        return connector.reconnects and (failures.is_disconnect(error) or failures.is_conflict(error) or demoted)

    def explaining(self) -> AbstractContextManager[None]:
        connector = self.connector
        return failures.explaining(connector.description, connector.secrets, lent=connector.is_lent)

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

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
