"""One borrowed connection, the same to every operation whichever driver is behind it."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from sqlalchemy import Table, select, union_all

from langgraph_compat.db import sql, telemetry
from langgraph_compat.db.sql import OnConflict, Row, Statement
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import SchemaError

if TYPE_CHECKING:
    from langgraph_compat.backends.admin import Admin
    from langgraph_compat.backends.base import Backend
    from langgraph_compat.db.schema import SchemaState

statement_log = logging.getLogger("langgraph_compat.sql")

# Our own tables are "absent" for a role that may neither create nor read them, and "unsecured" if row-level
# security keeps tenants apart in the official tables but not in ours.
ExtraTables: TypeAlias = Literal["usable", "absent", "unsecured"]

_NO_EXTRA_TABLES = (
    "The compact layout, transcripts and thread locks need the compat_* tables beside the checkpoint tables, and "
    "this role may not create or use them. Run `langgraph-compat migrate` once with a role that may create tables, "
    "with `--schema` for a tenant's schema; that also brings over rows that release 0.1.0 left in another schema. "
    "Then grant this role access to them."
)
_UNSECURED = (
    "Row-level security applies to the checkpoint tables, but would not keep tenants apart in compat_pieces, "
    "compat_transcripts and compat_transcript_entries, where compact values and transcripts are stored. Give those "
    "tables the same policy, and if it reads a tenant column, make that column part of their primary keys."
)


def _extra_row(tables: Tables) -> Any:
    found = (select(sql.constant(1)).where(sql.in_thread(table)) for table in (tables.pieces, tables.transcripts))
    return union_all(*found).limit(sql.constant(1))


class ExtraTablesError(SchemaError):
    """Our own tables are needed, and were not usable when the schema was last inspected."""


class UnpreparedError(SchemaError):
    """A connection leads to tables that have not been inspected. The user sees it only if that happens twice."""

    def __init__(self) -> None:
        super().__init__(
            "The checkpoint tables moved between two statements of one call. Give each connection of the pool the "
            "same search path and role for the same request, or pass `schema=`."
        )


class _Transaction:
    """Marks its connection for as long as it lasts. A generator would cost each write several more calls."""

    __slots__ = ("_conn", "_write")

    def __init__(self, conn: "Connection", write: bool) -> None:
        self._conn, self._write = conn, write

    def __enter__(self) -> None:
        self._conn.in_transaction = True
        try:
            self._conn._start(self._write)
        except BaseException:
            self._conn._abort()
            raise

    def __exit__(self, kind: object, *_: object) -> None:
        conn = self._conn
        try:
            if kind is None:
                conn._keep(self._write)
                conn.in_transaction = False
        finally:
            if conn.in_transaction:
                conn._abort()


_JOINED = nullcontext()


class Connection(ABC):
    """Outside `transaction`, each statement commits by itself."""

    tables: Tables
    extra_tables: ExtraTables = "usable"
    # Set while `tables` only assumes that the search path leads to the right ones. That is safe for the official
    # tables, as it is for the official saver. Ours could be another tenant's, so this looks before they are used.
    locate: Callable[["Connection"], None] | None = None
    # What is known of `tables`, unless `locate` is set or they are being inspected.
    schema: "SchemaState | None" = None
    # An engine's `schema_translate_map`.
    schema_map: Mapping[str | None, str | None] = {}
    # True if the connection came with a transaction open.
    inherited = False
    # True if that transaction is the application's, which goes on after this call.
    in_callers_transaction = False
    in_transaction = False
    # What undoes a setting that an operation has changed for itself.
    reset_statement: str | None = None
    # True if the writes of other callers may be stored through it, in its transaction.
    shares_commits = False

    @property
    def backend(self) -> "Backend":
        return self.tables.backend(self)

    @property
    def admin(self) -> "Admin":
        return self.tables.backend.admin(self)

    @abstractmethod
    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]: ...

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        for row in rows:
            self.execute(text, row)

    def run(self, statement: Statement, *options: Hashable, **params: Any) -> list[Row]:
        compiled = sql.compiled(statement, self.tables, options)
        if compiled.uses_extra_tables and (self.locate or self.extra_tables != "usable"):
            self._check_extra_tables(compiled.fills_extra_tables)
            compiled = sql.compiled(statement, self.tables, options)
        text, names, constants, *_ = compiled
        if constants:
            params = constants | params
        if statement_log.isEnabledFor(logging.DEBUG):
            statement_log.debug("%s", text)  # never the parameters, which hold users' values
        args = list(map(params.__getitem__, names))
        rows = self.execute(text, args)
        if (usage := telemetry.usage.get()) is not None:
            usage.bytes_read += telemetry.size_of(rows)
            usage.bytes_written += telemetry.size_of(args) if "INSERT INTO " in text else 0
        return rows

    def insert(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict = "keep") -> None:
        """Insert row tuples into the table with this attribute name in `Tables`."""
        if rows:
            before = usage.bytes_written if (usage := telemetry.usage.get()) is not None else 0
            self.backend.insert_rows(table, rows, conflict)
            if usage is not None:  # whether or not the backend went through `run`
                usage.bytes_written = before + telemetry.size_of(rows)

    @property
    def has_extra_tables(self) -> bool:
        if self.locate:
            self.locate(self)
        return self.extra_tables == "usable"

    def can_use(self, name: str) -> bool:
        """For one of our own tables, by its attribute name in `Tables`. A role may lack one that a migration added."""
        if self.locate:
            self.locate(self)
        return self.schema is not None and self.schema.can_use(getattr(self.tables, name))

    def _check_extra_tables(self, fills: bool) -> None:
        if not self.has_extra_tables and (fills or self.extra_tables == "absent"):
            raise ExtraTablesError(_NO_EXTRA_TABLES if self.extra_tables == "absent" else _UNSECURED)

    def check_not_shared(self, thread_id: str) -> None:
        """Refuse to treat a thread as a whole if rows under its id may be another tenant's."""
        if not self.has_extra_tables and self.extra_tables == "unsecured" and self.run(_extra_row, thread=thread_id):
            raise SchemaError(f"Thread {thread_id!r} has compact values or transcripts. {_UNSECURED}")

    @property
    def thread_tables(self) -> list[Table]:
        """Every table that holds a part of a thread."""
        return self.tables.official + self.tables.extra if self.has_extra_tables else self.tables.official

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def outside_transaction(self) -> AbstractContextManager[None]:
        """For statements that no transaction may hold, such as VACUUM."""
        return nullcontext()

    def transaction(self, *, write: bool = True) -> AbstractContextManager[None]:
        """All or nothing. Without `write`, one snapshot. A nested use joins the outer one."""
        return _JOINED if self.in_transaction else _Transaction(self, write)

    def abandon(self) -> None:
        """End whatever a failed operation left open. The lender calls this before it lets another borrower in.

        A `KeyboardInterrupt` can land between a `with` block and its `__exit__`, so the block alone is not enough.
        """
        if self.in_transaction:
            self._abort()
        with suppress(Exception):
            self.reset()

    def reset(self) -> None:
        if self.reset_statement is not None and not self.in_transaction:
            self.execute_between_transactions(self.reset_statement)
            self.reset_statement = None

    def execute_between_transactions(self, text: str) -> None:
        self.execute(text)

    def address(self) -> str | None:
        """For a lent connection: how to open another one to the same database, if that is known."""
        return None

    def use(self, schema: "SchemaState") -> None:
        """Go on with tables that an earlier operation has found, without looking for them again."""
        self.tables, self.extra_tables, self.schema, self.locate = schema.tables, schema.extra_tables, schema, None

    def _abort(self) -> None:
        # The first error is the one to report; a connection that is gone has rolled back already.
        with suppress(Exception):
            self._undo()
        self.in_transaction = False

    def _start(self, write: bool) -> None:
        self.execute("SAVEPOINT compat") if self.inherited else self._begin(write)

    def _keep(self, write: bool) -> None:
        if self.inherited:
            self.execute("RELEASE SAVEPOINT compat")
        elif write:
            self.end(commit=True)
        else:
            self.backend.end_snapshot()

    def _undo(self) -> None:
        """Roll back, also after a `_start` or a `_keep` that failed."""
        if self.inherited:
            self.execute("ROLLBACK TO SAVEPOINT compat")
            self.execute("RELEASE SAVEPOINT compat")
        else:
            self.end(commit=False)

    def _begin(self, write: bool) -> None:
        self.execute(self.tables.backend.begin(write))

    def end(self, *, commit: bool) -> None:
        self.execute("COMMIT" if commit else "ROLLBACK")
