"""What is known about a database's tables, and making them ready on first use.

The search path or role of an application's connection can differ from call to call, so there each fact is
remembered with the `Place` at which it was learned.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from langgraph_compat.errors import InvalidInputError, SchemaError
from langgraph_compat.storage import failures, placement, schema
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.placement import Intent, Place
from langgraph_compat.storage.schema import Found
from langgraph_compat.storage.tables import tables_for

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")

MIGRATE = "Run `langgraph-compat migrate` once with a role that may create tables."
_MOST_PLACES = 4096


class UnpreparedError(SchemaError):
    """A connection leads to tables that have not been inspected. The user sees it only if that happens twice."""

    def __init__(self) -> None:
        super().__init__(
            "The checkpoint tables moved between two statements of one call. Give each connection of the pool the "
            "same search path and role for the same request, or pass `schema=`."
        )


class Readiness:
    def __init__(self, connector: Connector, schema_name: str | None, options: Options) -> None:
        self._connector = connector
        self._schema_name = schema_name
        self._options = options
        self._given = tables_for(connector.postgres, schema_name)
        self.has_answered = False
        self.forget()

    def forget(self) -> None:
        self.last: Found | None = None
        self._places: dict[Place, Found] = {}
        self._may_assume = False
        self._wants_wal = self._connector.is_lent and not self._connector.postgres

    def ensure(self, write: bool) -> None:
        if self.last is None or (write and not self.last.has_task_path):
            self.prepare(insist=write and self.last is not None)
        if write and self._wants_wal and not self._options.read_only:
            self._connector.run(self._try_wal, write=True)

    def _try_wal(self, link: Link) -> None:
        """A file that was first used inside a transaction could not be switched then."""
        if not link.in_callers_transaction:
            self.describe_blindly(link)
            try:
                schema.use_write_ahead_log(link, 0)
            except Exception as error:
                if failures.code(error) not in ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_ERROR"):
                    raise
            self._wants_wal = False

    def describe_blindly(self, link: Link) -> None:
        link.tables, link.extra_tables, link.locate = self._given, "usable", None

    def describe(self, link: Link, write: bool, *, may_assume: bool = False) -> None:
        """Tell a link its tables. With `may_assume`, a failed statement harms nothing and can be repeated."""
        found, link.locate = self.last, None
        if self._connector.postgres and self._connector.is_lent:
            if may_assume and self._may_assume and not link.in_callers_transaction:
                link.tables, link.locate = self._given, partial(self.describe, write=write)
                return
            found = self._places.get(placement.find(link, self._schema_name))
        elif link.schema_map.get(None) is not None:
            raise InvalidInputError(
                "The engine's schema_translate_map names an attached SQLite database, where the checkpoint tables "
                "cannot be kept. Give each tenant's saver its own file."
            )
        if found is None:
            raise UnpreparedError
        if write and (self._options.read_only or not found.has_task_path):
            raise SchemaError(f"{self._connector.description} is read-only or too old to write to. {MIGRATE}")
        tables = found.tables
        link.tables = tables if found.has_task_path else tables_for(tables.postgres, tables.schema, False)
        link.extra_tables = found.extra_tables

    def _first_use(self) -> Intent:
        follows = self._connector.follows_search_path or self._options.read_only or self._options.must_exist
        return "follow" if follows else "first use"

    def _aim(self, link: Link, intent: Intent) -> Place | None:
        self.describe_blindly(link)
        if not self._connector.postgres:
            return None
        place = placement.find(link, self._schema_name)
        self.has_answered = True
        link.tables = tables_for(True, placement.schema_for(link, place, self._schema_name, intent))
        return place

    def bare(self, operation: Callable[[Link], T]) -> T:
        def run(link: Link) -> T:
            self._aim(link, "setup")
            return operation(link)

        return self._connector.run(run, write=False, brief=True)

    def _inspect(self, intent: Intent, link: Link) -> tuple[Place | None, Found, bool]:
        place = self._aim(link, intent)
        found = schema.inspect(link, self._connector.last_official_migration)
        self.has_answered = True
        return place, found, link.in_callers_transaction

    def _migrate(self, intent: Intent, link: Link) -> tuple[Place | None, Found, bool]:
        last_migration = self._connector.last_official_migration
        self._aim(link, intent)
        if not self._connector.postgres:
            schema.inspect(link)  # a foreign file is refused before its journal mode is touched
            schema.use_write_ahead_log(link, self._options.busy_timeout)
        schema.migrate(link, last_migration)
        return self._inspect(intent, link)

    def migrate(self) -> Found:
        place, found, _ = self._connector.run(partial(self._migrate, "setup"), write=True)
        return self._remember(place, found)

    def prepare(self, intent: Intent | None = None, *, insist: bool = False) -> Found:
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
        if may_migrate and (not found.is_current or (place is not None and place.has_strays)):
            try:
                place, found, _ = connector.run(partial(self._migrate, intent), write=True)
            except Exception as error:
                is_busy = can_wait and found.has_task_path and failures.code(error) == "SQLITE_BUSY"
                if not (is_busy or failures.is_denied(failures.driver_error(error))):
                    raise
                logger.info("Could not migrate %s; using its tables as they are", connector.description)
        if not found.has_official_tables:
            raise SchemaError(
                f"{connector.description} has no checkpoint tables. Check the address and the schema. "
                f"To start a new database: {MIGRATE[0].lower()}{MIGRATE[1:]}"
            )
        return self._remember(place, found)

    def _remember(self, place: Place | None, found: Found) -> Found:
        if place is not None:
            if len(self._places) >= _MOST_PLACES:
                self._places = {}
            self._places[place] = found
            is_named = self._schema_name is not None
            follows = self._connector.follows_search_path
            self._may_assume = follows and found.has_task_path and (is_named or bool(place.on_path))
        self.last = found
        return found
