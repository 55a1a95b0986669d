"""Writes and locks where Citus is installed. Each statement names one thread, so it runs on that thread's node.

They also work on tables that are not distributed, so a saver need not know when that changes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Double, Integer, Table, bindparam, cast, extract, func, select, update
from sqlalchemy.dialects import postgresql

from langgraph_compat.backends.base import Backend
from langgraph_compat.backends.postgres import advisory_locks, backend, claiming
from langgraph_compat.backends.postgres.advisory_locks import key_of
from langgraph_compat.backends.postgres.backend import STORED, Checks, Inserts, PostgresBackend
from langgraph_compat.backends.postgres.citus_admin import CitusAdmin
from langgraph_compat.backends.postgres.dialect import PostgresDialect
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Expression, OnConflict, Row, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.wire.records import Address

# Each number of rows is a statement of its own. Above the first of these, only powers of two are used.
_ANY_COUNT, _MOST_ROWS = 16, 128
_PLACEMENTS = """
SELECT array_agg(placementid || ':' || groupid ORDER BY placementid)::text
FROM pg_dist_shard JOIN pg_dist_placement USING (shardid) WHERE logicalrelid = to_regclass($1::text)"""
# As a serialization failure, so that it is retried wherever one is.
_MOVED = """
DO $$ BEGIN RAISE serialization_failure USING MESSAGE = 'a shard moved while it was being read'; END $$"""


def _on_threads_node(tables: Tables, statement: Any) -> Any:
    """An advisory lock holds on one node only, so every client must take it on the node that has the thread.

    An update that matches no row sends the statement there. Since Citus counts it as a write, the shard cannot move
    away from the lock before the transaction ends, and the transaction fails if that node lost it in a restart.
    """
    table, nothing = tables.checkpoints, constant("''")
    row = table.c
    no_row = sql.in_thread(table), row.checkpoint_ns == nothing, row.checkpoint_id == nothing, row.type != row.type
    return statement.add_cte(update(table).where(*no_row).values(type=row.type).cte("anchor"))


def _take(tables: Tables, excludes: bool, has_room: bool) -> Any:
    return _on_threads_node(tables, advisory_locks.take(tables, excludes, has_room))


def _try_to_take(tables: Tables) -> Any:
    return _on_threads_node(tables, select(advisory_locks.try_to_take(bindparam("lock", type_=Integer))))


def _lock_claims(tables: Tables, alone: bool) -> Any:
    return _on_threads_node(tables, claiming.lock_claims(tables, alone))


def _verdict(tables: Tables, checks: Checks) -> Any:
    return _on_threads_node(tables, backend.verdict(tables, checks, expects_citus=True))


def _insert_values(tables: Tables, name: str, conflict: OnConflict, count: int) -> Any:
    table: Table = getattr(tables, name)
    rows = [dict(zip(table.c.keys(), backend.row_of_params(table, f"row{n}_"), strict=True)) for n in range(count)]
    return sql.on_conflict(postgresql.insert(table).values(rows), conflict, tables)


def _runs(rows: Sequence[Sequence[Any]]) -> Iterator[Sequence[Sequence[Any]]]:
    start = 0
    while left := len(rows) - start:
        count = left if left <= _ANY_COUNT else min(_MOST_ROWS, 1 << left.bit_length() - 1)
        yield rows[start : start + count]
        start += count


def insert_rows(conn: Connection, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None:
    """As VALUES. Rows that a SELECT makes would be staged on the coordinator, and committed in two phases."""
    with conn.transaction():
        for run in _runs(rows):
            params: dict[str, Any] = {}
            for n, row in enumerate(run):
                params.update(zip(backend.param_names(f"row{n}_", len(row)), row, strict=True))
            conn.run(_insert_values, table, conflict, len(run), **params)


class CitusDialect(PostgresDialect):
    def now(self) -> Expression:
        # Citus takes no volatile function in an UPDATE.
        return cast(extract("epoch", func.statement_timestamp()), Double)


class CitusBackend(PostgresBackend):
    """A database that has the extension, whether or not these tables are distributed yet."""

    dialect, admin = CitusDialect(), CitusAdmin

    def end_snapshot(self) -> None:
        """Each worker has its own snapshot, in which a shard that arrived later has no rows."""
        conn, name = self.conn, (sql.quoted(self.conn.tables.checkpoints),)
        at_start = conn.execute(_PLACEMENTS, name)
        conn.end(commit=True)
        if conn.execute(_PLACEMENTS, name) != at_start:
            conn.execute(_MOVED)

    def plan_by_index(self) -> None:
        # The workers make the plans, and only SET LOCAL reaches them.
        if self.conn.in_transaction:
            self.conn.execute("SET LOCAL citus.propagate_set_commands = 'local'")
            for setting in "enable_sort", "enable_seqscan", "jit":
                self.conn.execute(f"SET LOCAL {setting} = off")

    def insert_rows(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None:
        if all(row[0] == rows[0][0] for row in rows):
            insert_rows(self.conn, table, rows, conflict)
        else:
            super().insert_rows(table, rows, conflict)

    def _rows_at(self, addresses: Sequence[Address], sizes_only: bool = False) -> list[Row]:
        by_thread: dict[str, list[Address]] = {}
        for address in addresses:
            by_thread.setdefault(address.thread_id, []).append(address)
        return [row for group in by_thread.values() for row in PostgresBackend._rows_at(self, group, sizes_only)]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        is_ours = not (self.conn.in_transaction or self.conn.inherited)
        with self.conn.transaction():
            if is_ours:
                self.limit_idle_time()
            yield

    # Synced after all: a shard that moves takes along only the commits that have reached the log's file.
    unsynced_transaction = _transaction

    def _insert_if(self, inserts: Inserts, checks: Checks, params: dict[str, Any]) -> int:
        # Citus routes no INSERT that is part of another statement, so this is a transaction on the thread's node.
        conn = self.conn
        with self._transaction():
            [(outcome,)] = conn.run(_verdict, checks, lock=self._writer_key(params["thread"]), **params)
            if outcome == STORED:
                for (name, conflict), rows in inserts.items():
                    insert_rows(conn, name, rows, conflict)
        return int(outcome)

    # A claim is a transaction on the thread's node too.
    _lock_claims = staticmethod(_lock_claims)
    claim_and_get, finish_claim = Backend.claim_and_get, Backend.finish_claim

    def try_exclude_writers(self, thread_ids: Sequence[str]) -> list[str]:
        return [name for name in thread_ids if self.conn.run(_try_to_take, thread=name, lock=key_of(name))[0][0]]

    def _take(self, thread_id: str, excludes: bool, has_room: bool) -> None:
        self.conn.run(_take, excludes, has_room, thread=thread_id, lock=key_of(thread_id))
