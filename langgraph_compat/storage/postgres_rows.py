"""Checkpoints and writes in the official Postgres tables."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sqlalchemy import case, select

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.storage import advisory_locks, blob_rows, piece_rows, postgres_reads, sql
from langgraph_compat.storage.rows import (
    Ancestor,
    ChannelHistory,
    Needs,
    Opener,
    Rows,
    StaleError,
    follow,
    held_lock,
    in_order,
    lock_lost,
    metadata_of,
    write_rows,
)
from langgraph_compat.storage.sql import OnConflict, Row, constant
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire import jsontext, postgres_form, whole
from langgraph_compat.wire.records import Address, CheckpointRecord, Stored, Value, Write

_STORED, _LOCK_LOST, _STALE = range(3)
_WRITE_VALUE = ("channel", "type", "blob")


def _guarded_insert(
    tables: Tables,
    inserts: tuple[tuple[str, OnConflict], ...],
    holder: bool,
    parent: bool,
    blobs: bool,
    no_blobs: bool,
    unused: bool,
    pieces: bool,
) -> Any:
    """Check `Needs` and insert into several tables, atomically, in one statement.

    The statement's snapshot is older than its advisory lock. The row locks are what notice a delete that
    committed in between: a parent or a top piece that is still there has everything it refers to.
    """
    # Never true. CASE takes these locks before the row locks.
    checks: list[tuple[Any, int]] = [(lock.is_(None), _STALE) for lock in advisory_locks.as_writer()]
    if holder:
        checks.append((~held_lock(tables).exists(), _LOCK_LOST))
    if parent:
        row = select(constant(1)).where(sql.at_checkpoint(tables.checkpoints, "parent"))
        checks.append((~row.with_for_update(read=True, key_share=True).exists(), _STALE))
    if blobs:
        checks.append((blob_rows.any_missing(tables), _STALE))
    if no_blobs:
        checks.append((blob_rows.any_stored(tables), _STALE))
    if unused:
        checks.append((blob_rows.any_used_nearby(tables), _STALE))
    if pieces:
        checks.append((piece_rows.any_missing(tables), _STALE))
    outcome = case(*((failed, constant(code)) for failed, code in checks), else_=constant(_STORED))
    verdict = select(outcome.label("outcome")).cte("verdict")
    passed = select(verdict.c.outcome).scalar_subquery() == constant(_STORED)
    return select(verdict.c.outcome).add_cte(
        *(sql.insert_rows(tables, name, conflict, passed).cte(f"new_{name}") for name, conflict in inserts)
    )


def _writes(rows: list[list[bytes]] | None) -> list[Write]:
    return [
        Write(path.decode(), task_id.decode(), int(idx), channel.decode(), _stored(tag, data))
        for path, task_id, idx, channel, tag, data in rows or ()
    ]


def _stored(tag: bytes | None, data: bytes | None) -> Stored:
    return Stored((tag or b"").decode(), data or b"")


def _record(row: Row) -> CheckpointRecord:
    thread_id, namespace, checkpoint_id, parent_id, document, metadata, blobs, writes = row
    values = [(channel.decode(), _stored(tag, data)) for channel, tag, data in blobs or ()]
    checkpoint = postgres_form.from_rows(document, values)
    address = Address(thread_id, namespace, checkpoint_id)
    return CheckpointRecord(address, parent_id, checkpoint, metadata_of(metadata), in_order(_writes(writes)))


def rows_of(record: CheckpointRecord) -> tuple[Row, list[Row]]:
    """A record's row in `checkpoints`, and its rows in `blobs`."""
    document, blobs = postgres_form.to_rows(record.checkpoint, record.address.checkpoint_id)
    checkpoint = (
        *record.address,
        record.parent_id,
        None,
        document,
        jsontext.render(record.metadata).decode(),
    )
    return checkpoint, [(*record.address[:2], channel, version, *value) for channel, version, value in blobs]


class PostgresRows(Rows):
    def newest(self, thread_id: str, namespace: str, before: str | None, limit: int) -> list[CheckpointRecord]:
        statement = postgres_reads.newest, before is not None, limit
        return list(map(_record, self.link.run(*statement, thread=thread_id, ns=namespace, before=before)))

    def load(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        if len(addresses) == 1:
            thread_id, namespace, checkpoint_id = addresses[0]
            rows = self.link.run(postgres_reads.one, thread=thread_id, ns=namespace, id=checkpoint_id)
        else:
            listed = [{"thread_id": t, "checkpoint_ns": ns, "checkpoint_id": i} for t, ns, i in addresses]
            rows = self.link.run(postgres_reads.several, addresses=sql.json_text(listed), count=len(listed))
        found = {record.address: record for record in map(_record, rows)}
        return [found[address] for address in addresses if address in found]

    def put(self, record: CheckpointRecord, needs: Needs) -> None:
        checkpoint, blobs = rows_of(record)
        inserts: dict[tuple[str, OnConflict], list[Row]] = {
            ("checkpoints", ("checkpoint", "metadata")): [checkpoint],
            ("blobs", "keep"): blobs,
        }
        self._store(record.address, inserts, needs, record.parent_id)

    def put_writes(self, address: Address, writes: Sequence[Write], replace: bool, needs: Needs) -> None:
        # One statement may not update a row twice, and the last of two equal keys is the one that stays.
        unique = list({(write.task_id, write.idx): write for write in writes}.values()) if replace else writes
        self._store(address, {("writes", _WRITE_VALUE if replace else "keep"): write_rows(address, unique)}, needs)

    def _store(
        self,
        address: Address,
        inserts: dict[tuple[str, OnConflict], list[Row]],
        needs: Needs,
        parent_id: str | None = None,
    ) -> None:
        inserts["pieces", "keep"] = piece_rows.rows_of(address.thread_id, needs.new_pieces)
        params: dict[str, Any] = {}
        for (name, _), rows in inserts.items():
            if rows:
                params |= sql.bulk_params(getattr(self.link.tables, name), rows)
        [(outcome,)] = self.link.run(
            _guarded_insert,
            tuple(insert for insert, rows in inserts.items() if rows),
            needs.holder is not None,
            needs.parent or bool(needs.blobs),
            bool(needs.blobs),
            bool(needs.no_blobs),
            bool(needs.unused),
            bool(needs.old_pieces),
            lock=advisory_locks.writer_key(self.link, address.thread_id),
            thread=address.thread_id,
            ns=address.namespace,
            id=address.checkpoint_id,
            parent=parent_id,
            holder=needs.holder,
            shared_blobs=sql.json_text(needs.blobs),
            no_blobs=sql.json_text(needs.no_blobs),
            unused=sql.json_text(needs.unused),
            ids=b"".join(sorted(needs.old_pieces)),
            **params,
        )
        if outcome != _STORED:
            raise StaleError if outcome == _STALE else lock_lost(address.thread_id)

    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]:
        thread_id, namespace, checkpoint_id = address
        found: dict[str, dict[str, Ancestor]] = {channel: {} for channel in channels}
        sealed: set[str] = set()
        for channel, ancestor_id, parent_id, inline, blob, writes, metadata, is_sealed in self.link.run(
            postgres_reads.history,
            thread=thread_id,
            ns=namespace,
            id=checkpoint_id,
            channels=sql.json_text([*found]),
        ):
            seed: tuple[Value, ...] = (_stored(*blob),) if blob else (jsontext.parse(inline),) if inline else ()
            found[channel][ancestor_id] = Ancestor(parent_id, seed, _writes(writes), metadata)
            if is_sealed:
                sealed.add(ancestor_id)

        def step(channel: str, ancestor_id: str) -> Ancestor | None:
            """A snapshot inside a sealed checkpoint may be all that a prune left of the channel's past."""
            ancestor = found[channel].get(ancestor_id)
            if ancestor is None or ancestor_id not in sealed:
                return ancestor
            record = self.get(thread_id, namespace, ancestor_id)
            if record is None or not isinstance(record.checkpoint, Stored):
                raise DamagedDataError(f"An ancestor of {address} changed while it was read. Read the thread again.")
            return ancestor._replace(seed=whole.value_of(record.checkpoint, channel, opener))

        return {channel: follow(address, channel, partial(step, channel)) for channel in found}

    def exclude_writers(self, thread_id: str) -> None:
        advisory_locks.exclude_writers(self.link, thread_id)
