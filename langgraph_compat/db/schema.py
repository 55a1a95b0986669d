"""What tables a database has, and bringing them up to date."""

import logging
import threading
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from sqlalchemy import Table, func, select, union_all

from langgraph_compat.db import driver_errors, sql
from langgraph_compat.db.connection import Connection, ExtraTables
from langgraph_compat.db.tables import LAST_OFFICIAL_MIGRATION, LEDGER_TABLE, VERSION_TABLE, Tables, tables_for
from langgraph_compat.errors import DatabaseError, SchemaError

logger = logging.getLogger("langgraph_compat")

# Listed here so that opening a current database need not import Alembic. A test compares the two.
REVISIONS = ("0001", "0002", "0003")
_MIGRATION_WAIT = 120.0
# The rows of each table that are searched for compact values. Adopting a large database must not scan all of it.
_SAMPLED_ROWS = 20_000


@dataclass(frozen=True)
class SchemaState:
    """A database's schema as it stands. The revisions in `migrations/` decide from it what to do."""

    tables: Tables
    columns: dict[str, set[str]] = field(default_factory=dict)
    unreadable: frozenset[str] = frozenset()
    revision: str | None = None
    official_migration: int | None = None
    # The tables in which row-level security keeps this role from other tenants' rows.
    secured: frozenset[str] = frozenset()
    # Set once no other schema is found to keep rows in our own tables here. None can start to.
    hosts_no_strays: threading.Event = field(default_factory=threading.Event, compare=False)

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

    def can_use(self, table: Table) -> bool:
        """Whether this role may read one of our own tables, and sees no other tenant's rows in it."""
        is_shared = any(other.name in self.secured for other in self.tables.official) and table.name not in self.secured
        return (
            self.has_extra_tables and table.name in self.columns and table.name not in self.unreadable and not is_shared
        )

    @cached_property
    def has_task_path(self) -> bool:
        return "task_path" in self.columns.get(self.tables.writes.name, ())

    @property
    def is_whole(self) -> bool:
        return self.has_task_path and self._has([*self.tables.official, *self.tables.extra, *self.tables.leases])

    @property
    def is_current(self) -> bool:
        return self.is_whole and (self.revision == REVISIONS[-1] or VERSION_TABLE in self.unreadable)


class OtherTablesError(SchemaError):
    """Checkpoint tables in a shape that no official saver of today writes. Only a copy reads them."""

    def __init__(
        self, shape: Literal["shallow", "thread_ts", "agent_server"], tables: Tables, columns: dict[str, set[str]]
    ) -> None:
        self.shape, self.tables, self.columns = shape, tables, columns
        what = {
            "shallow": "those of ShallowPostgresSaver, which keeps only each thread's latest checkpoint",
            "thread_ts": "those of LangGraph before 0.2, with the columns thread_ts and parent_ts",
            "agent_server": "those of Agent Server (LangGraph Platform), which has a schema of its own",
        }[shape]
        super().__init__(
            f"The table 'checkpoints' and its companions are {what}. They are left as they are. Copy the threads to "
            "a new database or schema, and use that: `langgraph-compat copy OLD NEW`, or `copy_threads(old, new)`."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return SchemaError, self.args


def _refuse_other_shapes(tables: Tables, columns: dict[str, set[str]]) -> None:
    held = columns.get(tables.checkpoints.name, set())
    if {"checkpoint_id", "run_id", "checkpoint"} <= held and "type" not in held and tables.blobs.name in columns:
        raise OtherTablesError("agent_server", tables, columns)
    if "checkpoint_id" in held or not {"thread_id", "checkpoint"} <= held:
        return
    if {"thread_ts", "parent_ts"} <= held:
        raise OtherTablesError("thread_ts", tables, columns)
    if {"checkpoint_ns", "metadata"} <= held and "channel" in columns.get(tables.blobs.name, ()):
        raise OtherTablesError("shallow", tables, columns)


def _revision(tables: Tables) -> Any:
    return select(func.max(tables.version.c.version_num))


def _official_migration(tables: Tables) -> Any:
    return select(func.max(tables.ledger.c.v))


def inspect(conn: Connection, last_migration: int = LAST_OFFICIAL_MIGRATION) -> SchemaState:
    """Read the schema, and refuse one that is not ours to use. Issues no DDL."""
    tables = conn.tables
    owned = [*tables.official, *tables.extra, *tables.leases]
    rows = conn.admin.columns([*(table.name for table in owned), VERSION_TABLE, *conn.admin.ledgers])
    columns: dict[str, set[str]] = {}
    for table_name, column, *_ in rows:
        columns.setdefault(table_name, set()).add(column)
    _refuse_other_shapes(tables, columns)
    unreadable = frozenset(name for name, _, readable, *_ in rows if not readable)
    readable = columns.keys() - unreadable
    revision = conn.run(_revision)[0][0] if VERSION_TABLE in readable else None
    migration = conn.run(_official_migration)[0][0] if LEDGER_TABLE in readable else None
    if revision is not None and revision not in REVISIONS:
        raise _newer(f"{VERSION_TABLE} is at {revision!r}, and this release knows up to {REVISIONS[-1]!r}")
    if migration is not None and migration > last_migration:
        for table in tables.official:
            key = {column for name, column, _, _, is_key in rows if name == table.name and is_key}
            if change := _breaking_change(conn, table, key):
                raise _newer(f"{LEDGER_TABLE} is at {migration}, past the known {last_migration}, and {change}")
    for table in owned:
        if table.name in columns and (missing := set(table.c.keys()) - columns[table.name] - {"task_path"}):
            raise SchemaError(
                f"The table {table.name!r} is not a LangGraph checkpoint table with history: it has no column "
                f"{min(missing)!r}. Use another database, or another Postgres schema with `schema=`."
            )
    secured = {name for name, _, _, is_secured, _ in rows if is_secured}
    for table in (*tables.extra, tables.runs):
        # With a tenant column outside the key, one tenant's piece would block another's, unseen.
        added = [is_key for name, column, _, _, is_key in rows if name == table.name and column not in table.c]
        if added and not any(added):
            secured.discard(table.name)
    return SchemaState(tables, columns, unreadable, revision, migration, frozenset(secured))


def _breaking_change(conn: Connection, table: Table, key: set[str]) -> str | None:
    """What an unknown migration did to an official table that our statements cannot work with, if anything."""
    found = {name: facts for name, *facts in conn.admin.catalog(table, "columns")}
    if not found:
        return f"the table {table.name} is gone"
    for column in table.c:
        if column.name not in found:
            return f"the column {table.name}.{column.name} is gone"
        kind, is_generated, *_ = found.pop(column.name)
        if is_generated or kind.upper() != column.type.compile(conn.tables.dialect.compiler):
            return f"the column {table.name}.{column.name} is now {'generated' if is_generated else kind}"
    for name, (_, _, has_default, is_required) in found.items():
        if is_required and not has_default:
            return f"the new column {table.name}.{name} needs a value"
    if key != set(table.primary_key.columns.keys()):
        return f"the table {table.name} has another primary key"
    return None


def _newer(detail: str) -> SchemaError:
    return SchemaError(f"The database's schema is newer than this code: {detail}. Upgrade langgraph-compat.")


def pending_statements(
    conn: Connection, found: SchemaState, *, qualified: bool = True, distribute: bool = False
) -> list[str]:
    """The SQL that makes the schema current. On a cluster, new tables join the ones that are distributed."""
    if found.is_current:
        return conn.admin.distribution(start=True) if distribute else []
    from langgraph_compat.db import revisions  # Alembic is slow to import

    shown = found if qualified else replace(found, tables=tables_for(conn.tables.backend, None))
    # Each revision does only what `found` lacks, so starting over makes tables that were dropped again.
    start = None if found.revision == REVISIONS[-1] else found.revision
    distribution = conn.admin.distribution(start=distribute)
    return revisions.render(shown, conn.admin.features(), start) + distribution


def _compact_thread(tables: Tables) -> Any:
    samples = (select(t.c.thread_id, t.c.type).limit(sql.constant(_SAMPLED_ROWS)).subquery() for t in tables.official)
    row = union_all(*map(select, samples)).subquery().c
    return select(row.thread_id).where(row.type.like(sql.constant("'compact-%'"))).limit(sql.constant(1))


def _refuse_lost_pieces(conn: Connection) -> None:
    """Call it once `compat_pieces` is made beside existing checkpoints. An empty one could hide that it was dropped."""
    if conn.execute(f"SELECT 1 FROM {sql.quoted(conn.tables.pieces)} LIMIT 1"):
        return
    for (thread_id,) in conn.run(_compact_thread):
        raise SchemaError(
            f"The table compat_pieces is gone, and compact threads such as {thread_id!r} keep their text in it. If a "
            "migration of the application dropped the compat_* tables, restore them from a backup. To go on without "
            "that text, run `langgraph-compat migrate`, and `langgraph-compat verify` then lists the damaged threads."
        )


def migrate(
    conn: Connection,
    last_migration: int = LAST_OFFICIAL_MIGRATION,
    *,
    distribute: bool = False,
    by_owner: bool = False,
) -> None:
    """Make the schema current in one transaction, however many processes try at once.

    `by_owner` is for the `migrate` command, whose user accepts what a first use would refuse.
    """
    deadline = time.monotonic() + _MIGRATION_WAIT
    while time.monotonic() < deadline:
        try:
            with conn.transaction():
                if conn.admin.try_migration_lock():
                    found = inspect(conn, last_migration)
                    if statements := pending_statements(conn, found, distribute=distribute):
                        logger.info("Migrating the checkpoint tables to revision %s", REVISIONS[-1])
                    for statement in statements:
                        conn.execute(statement)
                    if found.has_official_tables or by_owner:
                        conn.admin.upgrade_rows(by_owner=by_owner)
                    if found.has_official_tables and found.tables.pieces.name not in found.columns and not by_owner:
                        _refuse_lost_pieces(conn)
                    return
        except Exception as error:
            if not driver_errors.lost_migration_race(error):
                raise
        conn.sleep(0.05)
    raise DatabaseError(
        f"Another session held the checkpoint tables for {_MIGRATION_WAIT:.0f} s, so they were not migrated. "
        "End its transaction, or run `langgraph-compat migrate` at a quiet time."
    )
