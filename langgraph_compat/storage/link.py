"""One borrowed connection, the same to every operation whichever driver is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Table

from langgraph_compat.storage import sql
from langgraph_compat.storage.sql import OnConflict, Row, Statement
from langgraph_compat.storage.tables import Tables


class Link(ABC):
    """Outside `transaction`, each statement commits by itself."""

    tables: Tables
    # False on an official database that this role may use but not migrate.
    has_extra_tables = True
    # True if the connection came with its owner's transaction open.
    inherited = False
    in_transaction = False
    # True if a lone write commits. A lent sqlite3 connection may open a transaction for it instead.
    autocommits = False

    @abstractmethod
    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]: ...

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        for row in rows:
            self.execute(text, row)

    def run(self, statement: Statement, *options: Hashable, **params: Any) -> list[Row]:
        text, names, constants = sql.compiled(statement, self.tables, options)
        if constants:
            params = constants | params
        return self.execute(text, [params[name] for name in names])

    def insert(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict = "keep") -> None:
        """Insert row tuples into the table with this attribute name in `Tables`."""
        if not rows:
            return
        if self.tables.postgres:
            self.run(sql.insert_rows, table, conflict, **sql.bulk_params(getattr(self.tables, table), rows))
        else:
            self.execute_many(sql.compiled(sql.insert_rows, self.tables, (table, conflict)).text, rows)

    def insert_atomically(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None:
        """`insert` as a transaction of its own, which one row is already."""
        if self.autocommits and len(rows) == 1:
            self.insert(table, rows, conflict)
        else:
            with self.transaction():
                self.insert(table, rows, conflict)

    @property
    def thread_tables(self) -> list[Table]:
        """Every table that holds a part of a thread."""
        return self.tables.official + (self.tables.extra if self.has_extra_tables else [])

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """All or nothing. Without `write`, one snapshot. A nested use joins the outer one."""
        if self.in_transaction:
            yield
            return
        self.in_transaction = True
        try:
            self.execute("SAVEPOINT compat" if self.inherited else self._begin(write))
            yield
            self.execute("RELEASE SAVEPOINT compat" if self.inherited else "COMMIT")
        except BaseException:
            # The first error is the one to report; a connection that is gone has rolled back already.
            with suppress(Exception):
                self.execute("ROLLBACK TO SAVEPOINT compat" if self.inherited else "ROLLBACK")
                if self.inherited:
                    self.execute("RELEASE SAVEPOINT compat")
            raise
        finally:
            self.in_transaction = False

    def _begin(self, write: bool) -> str:
        if not self.tables.postgres:
            # A deferred transaction that turns to writing fails at once instead of waiting its turn.
            return "BEGIN IMMEDIATE" if write else "BEGIN"
        return f"BEGIN ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ READ ONLY'}"
