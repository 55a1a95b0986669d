"""Checkpoints and writes in the official SQLite tables."""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from sqlalchemy import (
    bindparam,
    func,
    select,
    true,
)
from sqlalchemy.dialects import sqlite

from langgraph_compat.backends.base import Backend, Opener, tagged_rows
from langgraph_compat.backends.bulk import BulkReader, BulkWriter
from langgraph_compat.backends.changes import Change, StaleError
from langgraph_compat.backends.delta_history import Ancestor, ChannelHistory, follow
from langgraph_compat.backends.sqlite.admin import SqliteAdmin
from langgraph_compat.backends.sqlite.dialect import SqliteDialect
from langgraph_compat.db import claims, piece_queries, sql
from langgraph_compat.db.connection import statement_log
from langgraph_compat.db.rows import in_order, metadata_of, serialized_of, write_of, write_rows
from langgraph_compat.db.runners import is_abandoned
from langgraph_compat.db.sql import OnConflict, Row, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.language import language_of
from langgraph_compat.wire.records import Address, Checkpoint, CheckpointRecord, Query, Serialized, Value, Write

_CONTENT = ("parent_checkpoint_id", "type", "checkpoint", "metadata")
_WRITE_VALUE = ("task_path", "channel", "type", "value")
_WALK_BYTES = 2**20
# The level of `PRAGMA synchronous` at which a commit to the WAL is not synced, and the file still stays sound.
_NORMAL = 1
_CANDIDATES_AT_ONCE = 20_000
# The most changes in one transaction, which bounds how long other processes are kept out.
_LARGEST_GROUP = 64
# In sizes by channel, this stands for the checkpoints whose channels cannot be told apart.
ENCRYPTED = "(encrypted checkpoints)"
_metadata_json = json.JSONEncoder(ensure_ascii=False).encode  # the official saver's spelling


def _checkpoints(tables: Tables, comparison: str | None) -> Any:
    table = tables.checkpoints
    statement = select(table.c.checkpoint_id, *(table.c[name] for name in _CONTENT))
    statement = statement.where(sql.in_namespace(table)).order_by(table.c.checkpoint_id.desc())
    if comparison is not None:
        statement = statement.where(table.c.checkpoint_id.op(comparison)(sql.text_param("id")))
    return statement.limit(sql.int_param("limit"))


def _size(tables: Tables) -> Any:
    writes = select(func.total(func.length(tables.writes.c.value))).where(sql.at_checkpoint(tables.writes))
    own = tables.dialect.stored_size(tables.checkpoints.c.checkpoint)
    return select(own + writes.scalar_subquery()).where(sql.at_checkpoint(tables.checkpoints))


def _writes_between(tables: Tables, by_channel: bool) -> Any:
    table = tables.writes
    statement = select(table.c.checkpoint_id, *sql.write_columns(tables)).where(
        sql.in_namespace(table), table.c.checkpoint_id.between(sql.text_param("low"), sql.text_param("high"))
    )
    return statement.where(tables.dialect.one_of(table.c.channel, "channels")) if by_channel else statement


def _insert_row(tables: Tables, name: str, conflict: OnConflict) -> Any:
    table = getattr(tables, name)
    return sql.on_conflict(
        sqlite.insert(table).values({field.name: bindparam(field.name) for field in table.c}), conflict, tables
    )


def _checks(tables: Tables, fence: bool, parent: bool, pieces: bool) -> Any:
    """Whether the claim holds, and whether the rows that a change counts on are there.

    They are one statement, since each gives up the GIL and then waits for the running graph.
    """
    has_parent = select(constant(1)).where(sql.at_checkpoint(tables.checkpoints)).exists() if parent else true()
    has_pieces = ~piece_queries.any_missing(tables) if pieces else true()
    return select(claims.held(tables).exists() if fence else true(), has_parent & has_pieces)


def _ids(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, row.checkpoint_id).where(sql.in_thread(tables.checkpoints))


def _row_of(record: CheckpointRecord) -> Row:
    checkpoint = record.checkpoint
    if isinstance(checkpoint, Checkpoint):
        checkpoint = sqlite_document.join(checkpoint, js=language_of(record) != "python")
    metadata = _metadata_json(record.metadata).encode(errors="backslashreplace")
    return (*record.address, record.parent_id, *checkpoint, metadata)


def _take_next(waiting: Sequence[Change]) -> Change | None:
    for change in list(waiting):
        if not (change.is_taken or change.context.run(is_abandoned)):
            change.is_taken = True
            return change
    return None


class SqliteBackend(Backend):
    name, title = "sqlite", "SQLite"
    dialect, admin = SqliteDialect(), SqliteAdmin
    values_table, value_data_column = "checkpoints", "checkpoint"
    writes_table, write_data_column = "writes", "value"
    commits_lone_statements, statements_per_piece = False, 1
    longest_poll = 0.11
    js_saver_stores_task_paths = False

    @staticmethod
    def begin(write: bool) -> str:
        # A deferred transaction that turns to writing fails at once instead of waiting its turn.
        return "BEGIN IMMEDIATE" if write else "BEGIN"

    @staticmethod
    def is_missing_table(error: BaseException) -> bool:
        return isinstance(error, sqlite3.OperationalError) and str(error).startswith("no such table")

    def insert_rows(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None:
        text = sql.compiled(_insert_row, self.conn.tables, (table, conflict)).text
        statement_log.debug("%s", text)
        self.conn.execute_many(text, rows)

    @staticmethod
    def bulk_reader() -> type[BulkReader]:
        from langgraph_compat.backends.sqlite.bulk import SqliteBulkReader

        return SqliteBulkReader

    @staticmethod
    def bulk_writer() -> type[BulkWriter]:
        from langgraph_compat.backends.sqlite.bulk import SqliteBulkWriter

        return SqliteBulkWriter

    @staticmethod
    def rows_of(record: CheckpointRecord) -> tuple[Row, list[Row]]:
        return _row_of(record), []

    def newest(self, thread_id: str, namespace: str, before: str | None, limit: int) -> list[CheckpointRecord]:
        with self.conn.transaction(write=False):
            return self._read(thread_id, namespace, None if before is None else "<", before, limit)

    def load(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        with self.conn.transaction(write=False):
            return [record for t, ns, id_ in addresses for record in self._read(t, ns, "=", id_, 1)]

    def sizes(self, addresses: Sequence[Address]) -> dict[Address, int]:
        return {at: int(row[0]) for at in addresses for row in self.conn.run(_size, thread=at[0], ns=at[1], id=at[2])}

    def _read(
        self, thread_id: str, namespace: str, comparison: str | None, checkpoint_id: str | None, limit: int
    ) -> list[CheckpointRecord]:
        rows = self.conn.run(_checkpoints, comparison, thread=thread_id, ns=namespace, id=checkpoint_id, limit=limit)
        writes = self._writes(thread_id, namespace, rows, None)
        return [
            CheckpointRecord(
                Address(thread_id, namespace, found_id),
                parent_id,
                serialized_of(tag, data),
                metadata_of(metadata),
                in_order(writes[found_id]),
            )
            for found_id, parent_id, tag, data, metadata in rows
        ]

    def _writes(
        self, thread_id: str, namespace: str, page: list[Row], channels: Sequence[str] | None
    ) -> defaultdict[str, list[Write]]:
        found = defaultdict[str, list[Write]](list)
        if page:
            span = {"low": page[-1][0], "high": page[0][0], "channels": sql.json_text(channels)}
            for row in self.conn.run(_writes_between, channels is not None, thread=thread_id, ns=namespace, **span):
                found[row[0]].append(write_of(*row[1:]))
        return found

    def store(self, change: Change, waiting: Sequence[Change] = ()) -> None:
        """Whoever gets the connection also stores the changes that wait for it, so that they share one sync.

        Their callers find that done when their own turn comes, which is after the commit.
        """
        if change.is_committed:
            return
        conn, group = self.conn, [change]
        # A transaction that was open already may still be rolled back by its owner.
        if change.is_taken or conn.inherited or conn.in_transaction or not conn.shares_commits:
            waiting = ()
        change.is_taken = True
        try:
            with conn.transaction():
                self._insert(change)
                # Asked last, since a run's checkpoint arrives while its task's writes are being inserted.
                while waiting and len(group) < _LARGEST_GROUP and (other := _take_next(waiting)):
                    group.append(other)
                    other.context.run(self._insert, other)
        except Exception:
            if len(group) == 1:
                raise
            return self.store(change)  # each is now stored alone, so that only the one at fault fails
        for other in group[1:]:
            other.is_committed = True

    def _insert(self, change: Change) -> None:
        conn, record, pieces = self.conn, change.record, change.pieces
        thread_id, namespace, checkpoint_id = change.address
        parent_id = record and record.parent_id
        if change.holder is not None:
            self.check_holder(thread_id, change.holder)
        if any(wanted := (change.fence is not None, change.needs_parent, bool(pieces.old))):
            slot, token, *_ = change.fence or (None, None)
            place = {"thread": thread_id, "ns": namespace, "id": parent_id}
            [(is_held, is_fresh)] = conn.run(
                _checks, *wanted, slot=slot, token=token, ids=b"".join(pieces.old), **place
            )
            if not (is_held and is_fresh):
                raise StaleError if is_held else claims.lost(thread_id)
        if pieces.new:
            conn.insert("pieces", piece_queries.rows_of(thread_id, pieces.new))
        if record is not None:
            # A checkpoint that is stored again keeps its parent, unless the new one is older and so closes no loop.
            replaced = _CONTENT if parent_id and parent_id < checkpoint_id else _CONTENT[1:]
            conn.insert("checkpoints", [_row_of(record)], replaced)
        if change.writes:
            conn.insert(
                "writes", write_rows(change.address, change.writes), _WRITE_VALUE if change.replaces else "keep"
            )

    @contextmanager
    def unsynced_transaction(self) -> Iterator[None]:
        conn = self.conn
        if not (conn.inherited or conn.in_transaction):
            [(level,)] = conn.execute("PRAGMA synchronous")
            if level > _NORMAL:
                conn.reset_statement = f"PRAGMA synchronous = {level}"
                conn.execute_between_transactions(f"PRAGMA synchronous = {_NORMAL}")
        try:
            with conn.transaction():
                yield
        finally:
            conn.reset()

    def find(self, query: Query, after: Address | None, limit: int) -> tuple[list[Address], Address | None]:
        """Few candidates may pass a filter, which SQLite cannot apply, and each search sorts the table."""
        return super().find(query, after, max(limit, _CANDIDATES_AT_ONCE) if query.metadata else limit)

    def compact_values(self, thread_id: str) -> Iterator[tuple[Address, str, Value]]:
        containers = "checkpoints", sqlite_document.CONTAINER_TAGS, "checkpoint_id", "checkpoint"
        for namespace, tag, checkpoint_id, data in self.conn.run(tagged_rows, *containers, thread=thread_id):
            for channel, value in sqlite_document.contents(serialized_of(tag, data)).channel_values.items():
                yield Address(thread_id, namespace, checkpoint_id), channel, value

    def inline_sizes(self, thread_id: str) -> Mapping[str, int]:
        sizes = Counter[str]()
        for namespace, checkpoint_id in self.conn.run(_ids, thread=thread_id):
            for _, _, tag, data, _ in self.conn.run(
                _checkpoints, "=", thread=thread_id, ns=namespace, id=checkpoint_id, limit=1
            ):
                checkpoint = sqlite_document.split(serialized_of(tag, data))
                values = {ENCRYPTED: checkpoint} if isinstance(checkpoint, Serialized) else checkpoint.channel_values
                sizes.update({name: len(value.data) for name, value in values.items() if isinstance(value, Serialized)})
        return sizes

    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]:
        thread_id, namespace, _ = address
        page: dict[str, Row] = {}
        writes: dict[str, list[Write]] = {}
        page_size = 4

        def step(channel: str, checkpoint_id: str) -> Ancestor | None:
            nonlocal page, writes, page_size
            if checkpoint_id not in page:
                place = {"thread": thread_id, "ns": namespace, "id": checkpoint_id}
                rows = self.conn.run(_checkpoints, "<=", limit=page_size, **place)
                page, writes = (
                    {row[0]: row for row in rows},
                    self._writes(thread_id, namespace, rows, channels),
                )
                largest = max((len(row[3] or "") for row in rows), default=0)
                page_size = max(1, min(page_size * 4, _WALK_BYTES // (largest + 1)))
            if (row := page.get(checkpoint_id)) is None:
                return None
            _, parent_id, tag, data, metadata = row
            seed = sqlite_document.value_of(serialized_of(tag, data), channel, opener)
            return Ancestor(parent_id, seed, [w for w in writes[checkpoint_id] if w.channel == channel], metadata)

        with self.conn.transaction(write=False):
            return {channel: follow(address, channel, partial(step, channel)) for channel in channels}

    def exclude_writers(self, thread_id: str) -> None:
        """A write transaction has the whole file to itself already."""
