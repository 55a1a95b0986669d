"""A database that is ready for use: migrated on first use, with retries and errors in plain words."""

import logging
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from langgraph_compat.errors import DamagedDataError, InvalidInputError, SchemaError
from langgraph_compat.storage import failures, schema
from langgraph_compat.storage.compacting import KnownTrees
from langgraph_compat.storage.connections.connector import Options
from langgraph_compat.storage.connections.targets import connector_for
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.postgres_rows import PostgresRows
from langgraph_compat.storage.rows import Rows
from langgraph_compat.storage.schema import Found
from langgraph_compat.storage.sqlite_rows import SqliteRows
from langgraph_compat.storage.tables import tables_for

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")

# A database that has never answered is more often a wrong address than a restart.
_FIRST_CONTACT_RETRY = 2.0
# Seconds after which Postgres ends the write transaction of a frozen or vanished client, and frees its locks.
IDLE_WRITER_TIMEOUT = 60.0
_MIGRATE = "Run `langgraph-compat migrate` once with a role that may create tables."


def rows(link: Link) -> Rows:
    return PostgresRows(link) if link.tables.postgres else SqliteRows(link)


class Store:
    """Every method blocks. With an async driver, call them only from a body given to `call` or `acall`."""

    def __init__(self, target: Any, schema_name: str | None = None, options: Options | None = None) -> None:
        self.options = options or Options()
        self.connector = connector_for(target, self.options)
        self.postgres = self.connector.postgres
        if schema_name is not None and not self.postgres:
            raise InvalidInputError("`schema` names a Postgres schema, and SQLite has none. Leave it out.")
        if schema_name is not None and not (0 < len(schema_name.encode()) < 64 and "\0" not in schema_name):
            raise InvalidInputError("A Postgres schema's name has 1 to 63 bytes and no NUL. Choose another.")
        self.schema_name = schema_name
        self.known_trees = KnownTrees()
        self.call = self.connector.runner.call
        self.acall = self.connector.runner.acall
        self.sleep = self.connector.runner.sleep
        self._found: Found | None = None
        self._has_answered = False
        # We migrated inside the caller's transaction, whose rollback would take the new tables away.
        self._provisional = False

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
        found = self._ready(write)
        with self.connector.link(write) if write or atomic else self.connector.brief_link() as link:
            self._describe(link, found)
            if not atomic:
                return operation(link)
            with link.transaction(write=write):
                if write and self.postgres and not link.inherited:
                    link.execute(f"SET LOCAL idle_in_transaction_session_timeout = {IDLE_WRITER_TIMEOUT * 1000:.0f}")
                return operation(link)

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[Link]:
        """One transaction for work that streams, and so cannot be retried."""
        found = self._retrying(lambda: self._ready(write))
        with self._explaining(), self.connector.link(write) as link:
            self._describe(link, found)
            with link.transaction(write=write):
                yield link

    def _describe(self, link: Link, found: Found) -> None:
        link.tables = found.tables if found.has_task_path else tables_for(self.postgres, self.schema_name, False)
        link.has_extra_tables = found.has_extra_tables

    def bare(self, operation: Callable[[Link], T], *, write: bool = False) -> T:
        """Run `operation` whatever the state of the schema, and outside any transaction."""
        return self._retrying(lambda: self._bare(operation, write))

    def _bare(self, operation: Callable[[Link], T], write: bool) -> T:
        with self.connector.link(True) if write else self.connector.brief_link() as link:
            link.tables = tables_for(self.postgres, self.schema_name)
            result = operation(link)
        self._has_answered = True
        return result

    def setup(self) -> Found:
        """Look at the schema afresh, and migrate it if it is behind and this role may."""
        self._found = None
        return self._retrying(lambda: self._ready(False))

    def migrate(self) -> Found:
        """Like `setup`, but a role that may not migrate gets an error."""
        self._found = found = self.bare(self._migrate, write=True)
        return found

    def refresh(self) -> None:
        """Before deleting or copying: someone else may have added our tables since we looked."""
        if self._found is not None and not self._found.has_extra_tables:
            self.setup()

    def require_extra_tables(self, feature: str) -> None:
        self.refresh()
        if not self._retrying(lambda: self._ready(False)).has_extra_tables:
            raise SchemaError(
                f"{feature} needs the compat_* tables, which this role may not create or use. "
                f"{_MIGRATE} Then grant this role access to them."
            )

    def _ready(self, write: bool) -> Found:
        found = self._found
        if found is None or self._provisional or (write and not found.has_task_path):
            self._found = found = self._prepare()
        if write and (self.options.read_only or not found.has_task_path):
            raise SchemaError(f"{self.connector.description} is read-only or too old to write to. {_MIGRATE}")
        return found

    def _prepare(self) -> Found:
        found = self._bare(self._inspect, False)
        may_create = found.has_official_tables or not self.options.must_exist
        if not found.is_current and may_create and not self.options.read_only:
            try:
                found = self._bare(self._migrate, True)
            except Exception as error:
                if not failures.is_denied(failures.driver_error(error)):
                    raise
                logger.info("This role may not migrate %s; using its tables as they are", self.connector.description)
        if not found.has_official_tables:
            raise SchemaError(
                f"{self.connector.description} has no checkpoint tables. Check the address and the schema. "
                f"To start a new database: {_MIGRATE[0].lower()}{_MIGRATE[1:]}"
            )
        return found

    def _inspect(self, link: Link) -> Found:
        self._provisional &= link.inherited
        return schema.inspect(link)

    def _migrate(self, link: Link) -> Found:
        self._provisional = self.postgres and link.inherited
        if not self.postgres:
            schema.inspect(link)  # a foreign file is refused before its journal mode is touched
            schema.use_write_ahead_log(link, self.sleep, self.options.busy_timeout)
        return schema.migrate(link, self.sleep)

    def _retrying(self, attempt: Callable[[], T]) -> T:
        started, pause = time.monotonic(), 0.0
        while True:
            try:
                return attempt()
            except Exception as error:
                cause = failures.driver_error(error)
                if pause == 0 and self._has_answered:
                    started = time.monotonic()  # noticing a dead host can take longer than all the retries may
                if cause is None or not self._may_pass(cause, time.monotonic() - started + pause, pause == 0):
                    with self._explaining():
                        raise
                level = logging.WARNING if pause and self._has_answered else logging.INFO
                logger.log(level, "Retrying on %s after %s", self.connector.description, type(cause).__name__)
            self.sleep(pause * random.uniform(0.5, 1))
            pause = min(1.0, pause * 2 or 0.05)

    def _may_pass(self, error: BaseException, elapsed: float, is_first: bool) -> bool:
        connector, allowed = self.connector, self.options.retry_timeout
        if elapsed >= (allowed if self._has_answered else min(allowed, _FIRST_CONTACT_RETRY)):
            return False
        # A single host name can lead to a new primary too, which one new connection finds out.
        demoted = (connector.fails_over or is_first) and failures.code(error) == "25006"
        return connector.reconnects and (failures.is_disconnect(error) or failures.is_conflict(error) or demoted)

    def _explaining(self) -> AbstractContextManager[None]:
        return failures.explaining(self.connector.description, self.connector.secrets)

    def _release(self) -> None:
        """Close our own connections. The next call opens new ones."""
        self.connector.close()
        self._found = None

    def close(self) -> None:
        # While Python shuts down, the thread that an async driver needs has stopped.
        if self.connector.has_own_connections and not sys.is_finalizing():
            self.call(self._release)
        self.connector.runner.close()

    async def aclose(self) -> None:
        if self.connector.has_own_connections:
            await self.acall(self._release)
        self.connector.runner.close()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
