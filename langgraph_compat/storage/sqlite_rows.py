"""Checkpoints and writes in the official SQLite tables."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from sqlalchemy import select

from langgraph_compat.storage import piece_rows, sql
from langgraph_compat.storage.rows import (
    Ancestor,
    ChannelHistory,
    Needs,
    Opener,
    Rows,
    StaleError,
    follow,
    in_order,
    metadata_of,
    stored_of,
    write_of,
    write_rows,
)
from langgraph_compat.storage.sql import OnConflict, Row, constant
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire import whole
from langgraph_compat.wire.records import Address, CheckpointRecord, Write

CHECKPOINT_CONTENT = ("parent_checkpoint_id", "type", "checkpoint", "metadata")
_WRITE_VALUE = ("task_path", "channel", "type", "value")
_WALK_BYTES = 2**20
_metadata_json = json.JSONEncoder(ensure_ascii=False).encode  # the official saver's spelling


def _checkpoints(tables: Tables, comparison: str | None) -> Any:
    table = tables.checkpoints
    statement = select(table.c.checkpoint_id, *(table.c[name] for name in CHECKPOINT_CONTENT))
    statement = statement.where(sql.in_namespace(table)).order_by(table.c.checkpoint_id.desc())
    if comparison is not None:
        statement = statement.where(table.c.checkpoint_id.op(comparison)(sql.text_param("id")))
    return statement.limit(sql.int_param("limit"))


def _writes_between(tables: Tables, by_channel: bool) -> Any:
    table = tables.writes
    statement = select(table.c.checkpoint_id, *sql.write_columns(tables)).where(
        sql.in_namespace(table), table.c.checkpoint_id.between(sql.text_param("low"), sql.text_param("high"))
    )
    return statement.where(sql.one_of(tables, table.c.channel, "channels")) if by_channel else statement


def _exists(tables: Tables) -> Any:
    return select(constant(1)).where(sql.at_checkpoint(tables.checkpoints))


def row_of(record: CheckpointRecord) -> Row:
    """A record's row in `checkpoints`. To choose the document's form, pass a record that is already whole."""
    metadata = _metadata_json(record.metadata).encode(errors="backslashreplace")
    return (*record.address, record.parent_id, *whole.join(record.checkpoint), metadata)


class SqliteRows(Rows):
    def newest(self, thread_id: str, namespace: str, before: str | None, limit: int) -> list[CheckpointRecord]:
        with self.link.transaction(write=False):
            return self._read(thread_id, namespace, None if before is None else "<", before, limit)

    def load(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        with self.link.transaction(write=False):
            return [record for t, ns, id_ in addresses for record in self._read(t, ns, "=", id_, 1)]

    def _read(
        self, thread_id: str, namespace: str, comparison: str | None, checkpoint_id: str | None, limit: int
    ) -> list[CheckpointRecord]:
        rows = self.link.run(_checkpoints, comparison, thread=thread_id, ns=namespace, id=checkpoint_id, limit=limit)
        writes = self._writes(thread_id, namespace, rows, None)
        return [
            CheckpointRecord(
                Address(thread_id, namespace, found_id),
                parent_id,
                stored_of(tag, data),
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
            for row in self.link.run(_writes_between, channels is not None, thread=thread_id, ns=namespace, **span):
                found[row[0]].append(write_of(*row[1:]))
        return found

    def put(self, record: CheckpointRecord, needs: Needs) -> None:
        # A checkpoint that is stored again keeps its parent, unless the new one is older and so closes no loop.
        is_older = record.parent_id and record.parent_id < record.address.checkpoint_id
        replaced = CHECKPOINT_CONTENT if is_older else CHECKPOINT_CONTENT[1:]
        self._store(record.address, "checkpoints", [row_of(record)], replaced, needs, record.parent_id)

    def put_writes(self, address: Address, writes: Sequence[Write], replace: bool, needs: Needs) -> None:
        self._store(address, "writes", write_rows(address, writes), _WRITE_VALUE if replace else "keep", needs)

    def _store(
        self,
        address: Address,
        table: str,
        rows: list[Row],
        conflict: OnConflict,
        needs: Needs,
        parent_id: str | None = None,
    ) -> None:
        link, (thread_id, namespace, _) = self.link, address
        if not (needs.holder or needs.parent or needs.old_pieces or needs.new_pieces):
            return link.insert_atomically(table, rows, conflict)
        with link.transaction():
            self.check_holder(thread_id, needs.holder)
            if needs.parent and not link.run(_exists, thread=thread_id, ns=namespace, id=parent_id):
                raise StaleError
            if len(piece_rows.fetch(link, thread_id, list(needs.old_pieces))) < len(needs.old_pieces):
                raise StaleError
            link.insert("pieces", piece_rows.rows_of(thread_id, needs.new_pieces))
            link.insert(table, rows, conflict)

    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]:
        thread_id, namespace, _ = address
        page: dict[str, Row] = {}
        writes: dict[str, list[Write]] = {}
        page_size = 4

        def step(channel: str, checkpoint_id: str) -> Ancestor | None:
            nonlocal page, writes, page_size
            if checkpoint_id not in page:
                place = {"thread": thread_id, "ns": namespace, "id": checkpoint_id}
                rows = self.link.run(_checkpoints, "<=", limit=page_size, **place)
                page, writes = (
                    {row[0]: row for row in rows},
                    self._writes(thread_id, namespace, rows, channels),
                )
                largest = max((len(row[3] or "") for row in rows), default=0)
                page_size = max(1, min(page_size * 4, _WALK_BYTES // (largest + 1)))
            if (row := page.get(checkpoint_id)) is None:
                return None
            _, parent_id, tag, data, metadata = row
            seed = whole.value_of(stored_of(tag, data), channel, opener)
            return Ancestor(parent_id, seed, [w for w in writes[checkpoint_id] if w.channel == channel], metadata)

        with self.link.transaction(write=False):
            return {channel: follow(address, channel, partial(step, channel)) for channel in channels}

    def exclude_writers(self, thread_id: str) -> None:
        """A write transaction has the whole file to itself already."""
