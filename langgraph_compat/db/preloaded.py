"""Rows of several threads that were fetched together, so that reading each thread asks the database nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Row


class PreloadedConnection(Connection):
    """A connection inside a transaction, which writes nothing more while this is used."""

    def __init__(self, conn: Connection, threads: Mapping[str, Mapping[str, list[Row]]]) -> None:
        """`threads` has each thread's rows by the table's name in `Tables`, in the form of `paging.pages`."""
        self._conn, self.threads = conn, threads
        self.tables, self.extra_tables = conn.tables, conn.extra_tables
        self.in_callers_transaction = conn.in_callers_transaction
        self.inherited, self.in_transaction = conn.inherited, True

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        return self._conn.execute(text, args)


def rows_in_memory(conn: Connection, table: str, thread_id: str) -> list[Row] | None:
    """All of a thread's rows in a table, or None if the database must be asked."""
    if isinstance(conn, PreloadedConnection) and (thread := conn.threads.get(thread_id)) is not None:
        return thread.get(table)
    return None
