"""Checkpoint tables in another shape: `ShallowPostgresSaver`'s, Agent Server's, and those keyed by `thread_ts`."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

from sqlalchemy import FromClause, Text, Uuid, cast, column, null, select, table

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import in_order, metadata_of, serialized_of, write_of
from langgraph_compat.db.schema import OtherTablesError
from langgraph_compat.db.sql import Row
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.layouts.js.task_ids import is_uuid
from langgraph_compat.transfer.sources.agent_server import assemble
from langgraph_compat.transfer.sources.base import Source, SourceThread, with_sends
from langgraph_compat.wire import ids, postgres_document, sqlite_document
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Serialized,
    Version,
    Write,
)

T = TypeVar("T")


def source_for(db: Database, allow_pickle: bool) -> Source | None:
    """The source that reads this database's older tables, or None if it has the usual ones."""
    try:
        db.call(lambda: db.read(lambda _: None))
    except OtherTablesError as found:
        kinds: dict[str, type[_OtherTables]] = {
            "shallow": _Shallow,
            "thread_ts": _ThreadTs,
            "agent_server": _AgentServer,
        }
        return kinds[found.shape](db, found, allow_pickle)
    return None


def _in_thread(found: FromClause, has_uuids: bool) -> Any:
    return found.c.thread_id == cast(sql.text_param("thread"), Uuid) if has_uuids else sql.in_thread(found)


def _of_thread(tables: Tables, has_uuids: bool, name: str, *wanted: str | None) -> Any:
    """Select a thread's rows. In `wanted`, None is a column that the table lacks, and `x::text` a document."""
    found = table(name, column("thread_id"), schema=tables.schema)
    cells = (
        null() if cell is None else cast(column(cell[:-6]), Text) if cell.endswith("::text") else column(cell)
        for cell in wanted
    )
    return (
        select(*(cell.label(f"c{n}") for n, cell in enumerate(cells)))
        .select_from(found)
        .where(_in_thread(found, has_uuids))
    )


def _thread_ids(tables: Tables, has_uuids: bool, only_one: bool) -> Any:
    statement = select(cast(tables.checkpoints.c.thread_id, Text)).distinct()
    return statement.where(_in_thread(tables.checkpoints, has_uuids)) if only_one else statement


class _OtherTables(Source):
    def __init__(self, db: Database, found: OtherTablesError, allow_pickle: bool) -> None:
        self._allow_pickle, self._has_uuids = allow_pickle, found.shape == "agent_server"
        self._db, self._tables, self._columns = db, found.tables, found.columns
        self.description = db.connector.description

    def _in_snapshot(self, operation: Callable[[Connection], T]) -> T:
        def run(conn: Connection) -> T:
            conn.tables = self._tables
            with conn.transaction(write=False):
                return operation(conn)

        return self._db.call(lambda: self._db.run_without_schema_check(run))

    def _rows(self, conn: Connection, thread_id: str, name: str, *wanted: str) -> list[Row]:
        held = self._columns.get(name, set())
        cells = (cell if cell.removesuffix("::text") in held else None for cell in wanted)
        return conn.run(_of_thread, self._has_uuids, name, *cells, thread=thread_id) if held else []

    def thread_ids(self) -> Iterable[str]:
        return sorted(row[0] for row in self._in_snapshot(lambda conn: conn.run(_thread_ids, self._has_uuids, False)))

    def has_thread(self, thread_id: str) -> bool:
        return bool(self._in_snapshot(lambda conn: conn.run(_thread_ids, self._has_uuids, True, thread=thread_id)))


class _Shallow(_OtherTables):
    """One checkpoint for each namespace, one blob for each channel, and the writes of it and of its parent."""

    def read(self, thread_id: str) -> SourceThread:
        def fetch(conn: Connection) -> list[list[Row]]:
            write = ("checkpoint_id", "task_path", "task_id", "idx", "channel", "type", "blob")
            return [
                self._rows(conn, thread_id, "checkpoints", "checkpoint_ns", "checkpoint::text", "metadata::text"),
                self._rows(conn, thread_id, "checkpoint_blobs", "checkpoint_ns", "channel", "type", "blob"),
                self._rows(conn, thread_id, "checkpoint_writes", "checkpoint_ns", *write),
            ]

        checkpoints, blob_rows, write_rows = self._in_snapshot(fetch)
        blobs = defaultdict[str, dict[str, Serialized]](dict)
        for namespace, channel, tag, data in blob_rows:
            blobs[namespace][channel] = serialized_of(tag, data)
        writes = defaultdict[str, dict[str, list[Write]]](dict)
        for namespace, checkpoint_id, task_path, *rest in write_rows:
            writes[namespace].setdefault(checkpoint_id, []).append(write_of(task_path or "", *rest))
        thread = SourceThread([], Losses(thread_id), ["ShallowPostgresSaver kept only each thread's latest checkpoint"])
        for namespace, document, metadata in sorted(checkpoints):
            checkpoint = postgres_document.from_rows(document, blobs[namespace].items())
            assert isinstance(checkpoint, Checkpoint)
            address, groups = Address(thread_id, namespace, checkpoint.id), sorted(writes[namespace].items())
            applied = [write for at, group in groups if at < checkpoint.id for write in in_order(group)]
            own = in_order(writes[namespace].get(checkpoint.id, []))
            record = CheckpointRecord(
                address, None, with_sends(checkpoint, applied, thread), metadata_of(metadata), own
            )
            later = (
                LooseWrites(Address(*address[:2], at), in_order(group)) for at, group in groups if at > checkpoint.id
            )
            thread.items += [record, *later]
        thread.uncount_lost_writes()
        return thread


class _AgentServer(_OtherTables):
    """The official tables with UUIDs for ids, and a table `thread` with each thread's metadata."""

    def __init__(self, db: Database, found: OtherTablesError, allow_pickle: bool) -> None:
        super().__init__(db, found, allow_pickle)
        named = self._in_snapshot(lambda conn: conn.admin.columns(["thread"]))
        self._columns = {**self._columns, "thread": {row[1] for row in named}}

    def has_thread(self, thread_id: str) -> bool:
        return is_uuid(thread_id) and super().has_thread(thread_id)

    def read(self, thread_id: str) -> SourceThread:
        def fetch(conn: Connection) -> list[list[Row]]:
            place = "checkpoint_ns", "checkpoint_id::text"
            checkpoint = "parent_checkpoint_id::text", "checkpoint::text", "metadata::text"
            write = "task_path", "task_id::text", "idx", "channel", "type", "blob"
            return [
                self._rows(conn, thread_id, "checkpoints", *place, *checkpoint),
                self._rows(conn, thread_id, "checkpoint_blobs", place[0], "channel", "version", "type", "blob"),
                self._rows(conn, thread_id, "checkpoint_writes", *place, *write),
                self._rows(conn, thread_id, "thread", "metadata::text"),
            ]

        checkpoints, blob_rows, write_rows, threads = self._in_snapshot(fetch)
        blobs = {tuple(row[:3]): serialized_of(*row[3:]) for row in blob_rows}
        records, writes = [], defaultdict[Address, list[Write]](list)
        for namespace, checkpoint_id, task_path, *rest in write_rows:
            writes[Address(thread_id, namespace, checkpoint_id)].append(write_of(task_path or "", *rest))
        for namespace, checkpoint_id, parent_id, document, metadata in checkpoints:
            versions = metadata_of(document).get("channel_versions") or {}
            keys = ((namespace, name, postgres_document.version_key(version)) for name, version in versions.items())
            checkpoint = postgres_document.from_rows(document, [(key[1], blobs[key]) for key in keys if key in blobs])
            address = Address(thread_id, namespace, checkpoint_id)
            records.append(CheckpointRecord(address, parent_id, checkpoint, metadata_of(metadata)))
        own = metadata_of(threads[0][0]) if threads else {}
        return assemble(SourceThread([], Losses(thread_id)), records, writes, own, self._allow_pickle)


_PICKLE = b"\x80"
_RERUN = "a write of a task that had finished; today's LangGraph names tasks otherwise, and would run it again"


class _ThreadTs(_OtherTables):
    """SQLite files of LangGraph before 0.2. They have no subgraphs, and hold JSON or, at first, pickles."""

    def read(self, thread_id: str) -> SourceThread:
        def fetch(conn: Connection) -> list[list[Row]]:
            return [
                self._rows(conn, thread_id, "checkpoints", "thread_ts", "parent_ts", "checkpoint", "metadata"),
                self._rows(conn, thread_id, "writes", "thread_ts", "task_id", "idx", "channel", "value"),
            ]

        checkpoints, write_rows = self._in_snapshot(fetch)
        writes = defaultdict[str, list[Write]](list)
        for thread_ts, task_id, idx, channel, data in write_rows:
            address = Address(thread_id, "", _checkpoint_id(thread_ts))
            writes[thread_ts].append(Write("", task_id, idx, channel, self._value(data, address)))
        thread = SourceThread([], Losses(thread_id))
        checkpoints.sort(key=lambda row: _checkpoint_id(row[0]))
        for step, (thread_ts, parent_ts, data, stored_metadata) in enumerate(checkpoints):
            address = Address(thread_id, "", _checkpoint_id(thread_ts))
            checkpoint = _in_current_format(self._value(data, address), address)
            given = self._value(stored_metadata, address) if stored_metadata else None
            # LangGraph reads `step` when it goes on, and the first releases stored no metadata.
            metadata = {"source": "loop", "step": step} | (
                metadata_of(given.data) if given and given.tag == "json" else {}
            )
            parent_id = _checkpoint_id(parent_ts) if parent_ts else None
            thread.items.append(CheckpointRecord(address, parent_id, checkpoint, metadata, in_order(writes[thread_ts])))
            if address.checkpoint_id != thread_ts:
                thread.notes.append("checkpoints that were named by their time have new ids, made from that time")
        for write in writes[checkpoints[-1][0]] if checkpoints else ():
            thread.losses.add(write.channel, _RERUN)
        return thread

    def _value(self, data: bytes | str | None, address: Address) -> Serialized:
        stored = serialized_of("json", data)
        if not stored.data.startswith(_PICKLE):
            return stored
        if not self._allow_pickle:
            raise RefusedError(
                "It is stored as pickles, and loading a pickle runs "
                "whatever code it names. If you trust the file, pass --allow-pickle (allow_pickle=True)."
            )
        from langgraph_compat.transfer.sources.old_pickles import repacked

        return repacked(stored.data, address)


def _checkpoint_id(thread_ts: str) -> str:
    """An id made from the time, and always the same one. The time itself would sort after every later id."""
    if ids.time_of(thread_ts) is not None:
        return thread_ts
    try:
        made = datetime.fromisoformat(thread_ts)
    except ValueError:
        raise DamagedDataError(
            f"The thread_ts {thread_ts[:60]!r} is neither a time nor a checkpoint id. Correct or delete the row."
        ) from None
    whole = made.replace(microsecond=0, tzinfo=made.tzinfo or UTC)
    return checkpoint_id_for(thread_ts, round(whole.timestamp()) * 10**9 + made.microsecond * 1000)


def checkpoint_id_for(name: str, unix_ns: int) -> str:
    return ids.mint(unix_ns)[:19] + str(uuid.uuid5(uuid.NAMESPACE_OID, name))[19:]


def _in_current_format(stored: Serialized, address: Address) -> Checkpoint:
    """The checkpoint with its id, and with versions that compare with the strings that a saver gives next."""
    if not isinstance(checkpoint := sqlite_document.split(stored), Checkpoint):
        raise DamagedDataError(f"The pickle of {address} holds no checkpoint. Restore the row from a backup.")

    def spelled(versions: dict[str, Version]) -> dict[str, Version]:
        # The first releases stored 0 for each channel that they had only looked at.
        return {name: f"{v:032}.0" if isinstance(v, int) else v for name, v in versions.items() if v}

    seen = {node: spelled(versions) for node, versions in checkpoint.versions_seen.items()}
    changes = {"id": address.checkpoint_id, "channel_versions": spelled(checkpoint.channel_versions)}
    fields = {"pending_sends": [], **checkpoint.fields, **changes, "versions_seen": seen}
    return Checkpoint(fields, checkpoint.channel_values)
