"""What tables a database has, and bringing them up to date."""

import logging
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from sqlalchemy import func, select

from langgraph_compat.errors import DatabaseError, SchemaError
from langgraph_compat.storage import failures, sql, stray_rows
from langgraph_compat.storage.link import ExtraTables, Link
from langgraph_compat.storage.tables import LAST_OFFICIAL_MIGRATION, LEDGER_TABLE, VERSION_TABLE, Tables, tables_for

logger = logging.getLogger("langgraph_compat")

# Listed here so that opening a current database need not import Alembic. A test compares the two.
REVISIONS = ("0001", "0002")
_MIGRATION_LOCK = 0x6C67636F6D706174
_MIGRATION_WAIT = 120.0
# Another starter, ours or official, made the same object first, or held a lock that we needed.
_LOST_RACE = ("23505", "42P07", "42P06", "42710", "55P03")

_POSTGRES_COLUMNS = """
SELECT name, attname::text, has_table_privilege(attrelid, 'SELECT'), row_security_active(attrelid),
    EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary AND attnum = ANY (indkey))
FROM json_array_elements_text($1::text::json) AS name
JOIN pg_attribute ON attrelid = to_regclass(concat(quote_ident($2::text) || '.', name))
WHERE attnum > 0 AND NOT attisdropped"""
_SQLITE_COLUMNS = """
SELECT wanted.value, found.name, 1, 0, found.pk FROM json_each(?) AS wanted, pragma_table_info(wanted.value) AS found"""
_POSTGRES_ABILITIES = """
SELECT EXISTS (SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)),
    $2::text IS NULL OR EXISTS (SELECT FROM pg_namespace WHERE nspname = $2::text),
    (SELECT coalesce(sum(pg_relation_size(to_regclass(concat(quote_ident($2::text) || '.', name)))), 0)::bigint
     FROM json_array_elements_text($1::text::json) AS name)"""


@dataclass(frozen=True)
class Found:
    """A database's schema as it stands. The revisions in `migrations/` decide from it what to do."""

    tables: Tables
    columns: dict[str, set[str]] = field(default_factory=dict)
    unreadable: frozenset[str] = frozenset()
    revision: str | None = None
    official_migration: int | None = None
    # The tables in which row-level security keeps this role from other tenants' rows.
    secured: frozenset[str] = frozenset()

    def _has(self, tables: list[Any]) -> bool:
        return all(table.name in self.columns for table in tables)

    @property
    def has_official_tables(self) -> bool:
        return self._has(self.tables.official)

    @cached_property
    def has_extra_tables(self) -> bool:
        return self._has(self.tables.extra) and not any(t.name in self.unreadable for t in self.tables.extra)

    @cached_property
    def extra_tables(self) -> ExtraTables:
        if not self.has_extra_tables:
            return "absent"
        has_tenants = any(table.name in self.secured for table in self.tables.official)
        return "unsecured" if has_tenants and any(t.name not in self.secured for t in self.tables.extra) else "usable"

    @cached_property
    def has_task_path(self) -> bool:
        return "task_path" in self.columns.get(self.tables.writes.name, ())

    @property
    def is_whole(self) -> bool:
        return self.has_task_path and self._has([*self.tables.official, *self.tables.extra, self.tables.locks])

    @property
    def is_current(self) -> bool:
        return self.is_whole and (self.revision == REVISIONS[-1] or VERSION_TABLE in self.unreadable)


def _revision(tables: Tables) -> Any:
    return select(func.max(tables.version.c.version_num))


def _official_migration(tables: Tables) -> Any:
    return select(func.max(tables.ledger.c.v))


def inspect(link: Link, last_migration: int = LAST_OFFICIAL_MIGRATION) -> Found:
    """Read the schema, and refuse one that is not ours to use. Issues no DDL."""
    tables = link.tables
    owned = [*tables.official, *tables.extra, tables.locks]
    names = sql.json_text([*(table.name for table in owned), VERSION_TABLE, LEDGER_TABLE])
    if tables.postgres:
        rows = link.execute(_POSTGRES_COLUMNS, (names, tables.schema))
    else:
        rows = link.execute(_SQLITE_COLUMNS, (names,))
    columns: dict[str, set[str]] = {}
    for table_name, column, *_ in rows:
        columns.setdefault(table_name, set()).add(column)
    for table in owned:
        if table.name in columns and (missing := set(table.c.keys()) - columns[table.name] - {"task_path"}):
            raise SchemaError(
                f"The table {table.name!r} is not a LangGraph checkpoint table with history: it has no column "
                f"{min(missing)!r}. Use another database, or another Postgres schema with `schema=`."
            )
    unreadable = frozenset(name for name, _, readable, *_ in rows if not readable)
    readable = columns.keys() - unreadable
    revision = link.run(_revision)[0][0] if VERSION_TABLE in readable else None
    migration = link.run(_official_migration)[0][0] if tables.postgres and LEDGER_TABLE in readable else None
    if revision is not None and revision not in REVISIONS:
        raise _newer(f"{VERSION_TABLE} is at {revision!r}, and this release knows up to {REVISIONS[-1]!r}")
    if migration is not None and migration > last_migration:
        raise _newer(f"{LEDGER_TABLE} is at {migration}, and this release knows up to {last_migration}")
    secured = {name for name, _, _, is_secured, _ in rows if is_secured}
    for table in tables.extra:
        # With a tenant column outside the key, one tenant's piece would block another's, unseen.
        added = [is_key for name, column, _, _, is_key in rows if name == table.name and column not in table.c]
        if added and not any(added):
            secured.discard(table.name)
    return Found(tables, columns, unreadable, revision, migration, frozenset(secured))


def _newer(detail: str) -> SchemaError:
    return SchemaError(f"The database's schema is newer than this code: {detail}. Upgrade langgraph-compat.")


def pending_statements(link: Link, found: Found, *, qualified: bool = True) -> list[str]:
    """The SQL that makes the schema current."""
    if found.is_current:
        return []
    from langgraph_compat.storage import revisions  # Alembic is slow to import

    tables = link.tables
    abilities = revisions.Abilities()
    if tables.postgres:
        names = sql.json_text([table.name for table in tables.official])
        abilities = revisions.Abilities(*link.execute(_POSTGRES_ABILITIES, (names, tables.schema))[0])
    return revisions.render(found if qualified else replace(found, tables=tables_for(tables.postgres, None)), abilities)


def migrate(link: Link, last_migration: int = LAST_OFFICIAL_MIGRATION) -> None:
    """Make the schema current in one transaction, however many processes try at once."""
    deadline = time.monotonic() + _MIGRATION_WAIT
    while time.monotonic() < deadline:
        try:
            with link.transaction():
                if _try_lock(link):
                    found = inspect(link, last_migration)
                    if statements := pending_statements(link, found):
                        logger.info("Migrating the checkpoint tables to revision %s", REVISIONS[-1])
                    for statement in statements:
                        link.execute(statement)
                    if link.tables.postgres and found.has_official_tables:
                        stray_rows.bring_home(link)
                    return
        except Exception as error:
            if failures.code(error) not in _LOST_RACE:
                raise
        link.sleep(0.05)
    raise DatabaseError(
        f"Another session held the checkpoint tables for {_MIGRATION_WAIT:.0f} s, so they were not migrated. "
        "End its transaction, or run `langgraph-compat migrate` at a quiet time."
    )


def _try_lock(link: Link) -> bool:
    if not link.tables.postgres:
        return True  # the write transaction is the lock
    # Waiting inside the server would deadlock with an official saver's CREATE INDEX CONCURRENTLY.
    [(locked,)] = link.execute(f"SELECT pg_try_advisory_xact_lock({_MIGRATION_LOCK})")
    if locked and not link.inherited:
        # A waiting ALTER TABLE holds up every statement behind it.
        link.execute("SET LOCAL lock_timeout = '2s'")
    return bool(locked)


def use_write_ahead_log(link: Link, timeout: float) -> None:
    """Put a SQLite file in WAL mode, as the official savers do, so that readers never block the writer."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            with link.outside_transaction():
                link.execute("PRAGMA journal_mode=WAL")
            return
        except Exception as error:
            if failures.is_denied(error):
                return
            # SQLite does not apply its busy timeout to this switch.
            if failures.code(error) != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
        link.sleep(0.02)
