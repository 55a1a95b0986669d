"""What is known about a database's tables, and making them ready on first use.

The search path or role of an application's connection can differ from call to call, so there each fact is
remembered with the `Place` at which it was learned.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from langgraph_compat.backends import registry
from langgraph_compat.backends.admin import Intent, Place
from langgraph_compat.db import driver_errors, schema
from langgraph_compat.db.connection import Connection, UnpreparedError
from langgraph_compat.db.connector import Connector, Options
from langgraph_compat.db.runners import stop_if_abandoned
from langgraph_compat.db.schema import SchemaState
from langgraph_compat.db.tables import tables_for
from langgraph_compat.errors import SchemaError

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")

MIGRATE = "Run `langgraph-compat migrate` once with a role that may create tables."
_MOST_PLACES = 4096
# Seconds that a caller waits for another's first look, which may be stuck, before it takes its own.
_FIRST_LOOK = 0.2


class Readiness:
    def __init__(self, connector: Connector, schema_name: str | None, options: Options) -> None:
        self._connector = connector
        self._schema_name = schema_name
        self._options = options
        self._given = tables_for(connector.backend, schema_name)
        self.has_answered = False
        self._first_look = threading.RLock()
        self.forget()

    def forget(self) -> None:
        self.last: SchemaState | None = None
        self._places: dict[Place, SchemaState] = {}
        self._may_assume = False
        self._is_unconfigured = self._connector.is_lent and self._given.backend.admin.has_settings

    @property
    def schemas(self) -> list[str | None]:
        """Each one that an application's connection has led to."""
        places = list(self._places.values()) if self._connector.is_lent else []
        return list(dict.fromkeys(found.tables.schema for found in places))

    def ensure(self, write: bool) -> None:
        if self.last is None and not self._connector.is_lent:
            self._prepare_once()
        if self.last is None or (write and not self.last.has_task_path):
            self.prepare(insist=write and self.last is not None)
        if write and self._is_unconfigured and not self._options.read_only:
            self._connector.run(self._configure, write=True)

    def _prepare_once(self) -> None:
        """A server's first requests come together. Each would inspect the tables, on a connection of its own."""
        is_first = self._first_look.acquire(timeout=_FIRST_LOOK)
        try:
            if self.last is None:
                self.prepare()
        finally:
            if is_first:
                self._first_look.release()

    def _configure(self, conn: Connection) -> None:
        """A file that was first used inside a transaction could not be put in WAL mode then."""
        if not conn.in_callers_transaction:
            self.use_default_tables(conn)
            try:
                conn.admin.configure(0)
            except Exception as error:
                if driver_errors.code(error) not in ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_ERROR"):
                    raise
            self._is_unconfigured = False

    def use_default_tables(self, conn: Connection) -> None:
        conn.tables, conn.extra_tables, conn.locate = self._given, "usable", None

    def describe(self, conn: Connection, write: bool, *, may_assume: bool = False) -> None:
        """Tell a connection its tables. With `may_assume`, a failed statement harms nothing and can be repeated."""
        if self._connector.is_one_connection and conn.locate is None:
            stop_if_abandoned()
        found = self.last
        conn.tables, conn.locate = self._given, None
        if self._connector.backend.admin.has_places and self._connector.is_lent:
            if may_assume and self._may_assume and not conn.in_callers_transaction:
                conn.locate = partial(self.describe, write=write)
                return
            found = self._places.get(conn.admin.find_place(self._schema_name))
        elif conn.schema_map:
            conn.admin.find_place(self._schema_name)
        if found is None:
            raise UnpreparedError
        if write and (self._options.read_only or not found.has_task_path):
            raise SchemaError(f"{self._connector.description} is read-only or too old to write to. {MIGRATE}")
        tables = found.tables
        conn.tables = tables if found.has_task_path else tables_for(tables.backend, tables.schema, False)
        conn.extra_tables, conn.schema = found.extra_tables, found

    def _first_use(self) -> Intent:
        follows = self._connector.follows_search_path or self._options.read_only or self._options.must_exist
        return "follow" if follows else "first use"

    def _aim(self, conn: Connection, intent: Intent) -> Place:
        if self._connector.is_one_connection:
            stop_if_abandoned()
        self.use_default_tables(conn)
        place = conn.admin.find_place(self._schema_name)
        conn.tables = self._given = tables_for(registry.at(place, self._connector.backend), self._schema_name)
        conn.tables = tables_for(conn.tables.backend, conn.admin.schema_for(place, self._schema_name, intent))
        return place

    def run_without_schema_check(self, operation: Callable[[Connection], T]) -> T:
        def run(conn: Connection) -> T:
            self._aim(conn, "setup")
            return operation(conn)

        return self._connector.run(run, write=False, brief=True)

    def _inspect(self, intent: Intent, conn: Connection) -> tuple[Place, SchemaState, bool]:
        place = self._aim(conn, intent)
        found = schema.inspect(conn, self._connector.last_official_migration)
        self.has_answered = True
        return place, found, conn.in_callers_transaction

    def _migrate(self, intent: Intent, conn: Connection, by_owner: bool = False) -> tuple[Place, SchemaState, bool]:
        last_migration = self._connector.last_official_migration
        self._aim(conn, intent)
        schema.inspect(conn, last_migration)  # a foreign database is refused before it is touched
        conn.admin.configure(self._options.busy_timeout)
        schema.migrate(conn, last_migration, by_owner=by_owner)
        return self._inspect(intent, conn)

    def migrate(self) -> SchemaState:
        place, found, _ = self._connector.run(partial(self._migrate, "setup", by_owner=True), write=True)
        return self._remember(place, found)

    def prepare(self, intent: Intent | None = None, *, insist: bool = False) -> SchemaState:
        """Inspect, and migrate if this role may. Only with `insist` are usable tables migrated at the cost of
        joining the application's transaction."""
        connector, options = self._connector, self._options
        may_migrate = not options.read_only and (intent == "setup" or not connector.has_own_migrations)
        can_wait = intent == "setup" or not insist
        intent = intent or self._first_use()
        place, found, is_inconvenient = connector.run(partial(self._inspect, intent), write=False, brief=True)
        if found.has_official_tables:
            may_migrate &= insist or not is_inconvenient
        else:
            may_migrate &= not options.must_exist
        if may_migrate and (not found.is_current or place.has_strays):
            try:
                place, found, _ = connector.run(partial(self._migrate, intent), write=True)
            except Exception as error:
                is_busy = can_wait and found.has_task_path and driver_errors.code(error) == "SQLITE_BUSY"
                if not (is_busy or driver_errors.is_denied(driver_errors.driver_error(error))):
                    raise
                logger.info("Could not migrate %s; using its tables as they are", connector.description)
        if not found.has_official_tables:
            raise SchemaError(
                f"{connector.description} has no checkpoint tables. Check the address and the schema. "
                f"To start a new database: {MIGRATE[0].lower()}{MIGRATE[1:]}"
            )
        return self._remember(place, found)

    def _remember(self, place: Place, found: SchemaState) -> SchemaState:
        if self._connector.backend.admin.has_places:
            if len(self._places) >= _MOST_PLACES:
                self._places = {}
            self._places[place] = found
            is_named = self._schema_name is not None
            follows = self._connector.follows_search_path
            self._may_assume = follows and found.has_task_path and (is_named or bool(place.on_path))
        self.last = found
        return found
