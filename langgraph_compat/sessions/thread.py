"""One session in one transaction, and the statements that find sessions."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import delete, func, or_, select, update

from langgraph_compat.backends.changes import Change, Put
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.maintenance import threads
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.saver.core import SaverCore
from langgraph_compat.sessions import metadata
from langgraph_compat.wire import codec, ids, secrets, session_format
from langgraph_compat.wire.language import language_of
from langgraph_compat.wire.records import (
    KEPT,
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Serialized,
    Version,
    Write,
)
from langgraph_compat.wire.session_format import IMPORT_MARK, KEYS, MARK, PENDING, UNSAVED_ID, channel_of

_ROOT = constant("''")
_NO_LIMIT = 2**63 - 1


class Latest(NamedTuple):
    checkpoint_id: str
    metadata: Metadata


def _latest(tables: Tables) -> Any:
    row = tables.checkpoints.c
    found = select(row.checkpoint_id, tables.dialect.as_text(row.metadata))
    found = found.where(sql.in_thread(tables.checkpoints), row.checkpoint_ns == _ROOT)
    return found.order_by(row.checkpoint_id.desc()).limit(constant(1))


def _in_mark(tables: Tables, *path: str) -> Expression:
    """The text at a path inside the session mark, or NULL."""
    return tables.dialect.json_text_at(tables.checkpoints.c.metadata, MARK, *path)


def _has_tags(tables: Tables) -> Expression:
    """A tag that looks like a secret is stored as its digest, unless it was kept."""
    stored = _in_mark(tables, "given", "tags")
    return or_(*(tables.dialect.json_contains(stored, sql.text_param(name)) for name in ("tags", "masked")))


def _sessions(tables: Tables, order_by: str, descending: bool, by_tags: bool) -> Any:
    table = tables.checkpoints
    row, every = table.c, table.alias("every").c
    latest = select(every.thread_id, func.max(every.checkpoint_id).label("id")).where(every.checkpoint_ns == _ROOT)
    ids = latest.group_by(every.thread_id).subquery("latest")
    is_latest = (row.thread_id == ids.c.thread_id) & (row.checkpoint_ns == _ROOT) & (row.checkpoint_id == ids.c.id)
    found = select(row.thread_id, tables.dialect.as_text(row.metadata)).select_from(ids.join(table, is_latest))
    found = found.where(_in_mark(tables, "version").is_not(None), *([_has_tags(tables)] if by_tags else []))
    keys = [tables.dialect.in_byte_order(key) for key in (_in_mark(tables, order_by), row.thread_id)]
    found = found.order_by(*(key.desc() if descending else key for key in keys))
    return found.limit(sql.int_param("limit")).offset(sql.int_param("offset"))


def _is_pending(tables: Tables) -> Expression:
    return sql.at_checkpoint(tables.writes) & (tables.writes.c.channel == constant(f"'{PENDING}'"))


def _pending_places(tables: Tables) -> Any:
    return select(tables.writes.c.task_id, sql.task_path(tables)).where(_is_pending(tables))


def _move_pending(tables: Tables) -> Any:
    return update(tables.writes).where(_is_pending(tables)).values(checkpoint_id=sql.text_param("target"))


def _clear_pending(tables: Tables) -> Any:
    return delete(tables.writes).where(_is_pending(tables))


def _at(address: Address) -> dict[str, str]:
    return {"thread": address.thread_id, "ns": address.namespace, "id": address.checkpoint_id}


def latest_of(conn: Connection, thread_id: str) -> Latest | None:
    found = conn.run(_latest, thread=thread_id)
    return Latest(found[0][0], metadata_of(found[0][1])) if found else None


def sessions(
    conn: Connection, order_by: str, descending: bool, tags: Sequence[str], limit: int | None, offset: int
) -> list[tuple[str, Metadata]]:
    """Each thread whose latest checkpoint has the session mark, with that checkpoint's metadata."""
    # Citus asks each shard for the sum of the two, which must not overflow.
    room = _NO_LIMIT - (offset := min(offset, _NO_LIMIT))
    page = {"limit": room if limit is None else min(limit, room), "offset": offset}
    wanted = {"tags": sql.json_text(tags), "masked": sql.json_text(secrets.masked({"tags": list(tags)})["tags"])}
    found = conn.run(_sessions, order_by, descending, bool(tags), **wanted, **page)
    return [(thread_id, metadata_of(metadata)) for thread_id, metadata in found]


def pending_places(conn: Connection, address: Address) -> dict[str, str]:
    """The task path of each pending result, by its task id."""
    return dict(conn.run(_pending_places, **_at(address)))


def move_pending(conn: Connection, address: Address, checkpoint_id: str) -> None:
    conn.run(_move_pending, target=checkpoint_id, **_at(address))


def clear_pending(conn: Connection, address: Address) -> None:
    conn.run(_clear_pending, **_at(address))


class SessionThread:
    def __init__(self, core: SaverCore, conn: Connection, session_id: str) -> None:
        self._writer = core.writer.within(conn)
        self._reader = ThreadReader(conn, session_id, core.serializer, core.writer.cache)
        self._serializer, self._limits = core.serializer, core.limits
        self._conn, self._kept, self._layout = conn, core.kept, core.layout
        self._latest = latest = latest_of(conn, session_id)
        self._address = Address(session_id, "", latest.checkpoint_id if latest else UNSAVED_ID)
        self.latest_id = latest.checkpoint_id if latest else None
        self.mark = session_format.mark_in(latest.metadata, session_id) if latest else None

    def refuse_graph_thread(self) -> None:
        if self._latest is not None and self.mark is None:
            raise RefusedError(
                f"Thread {self._address.thread_id!r} is not a session: a graph wrote its latest checkpoint. "
                "Use the graph's get_state and update_state, or choose another session id."
            )

    def _record(self) -> CheckpointRecord | None:
        self.refuse_graph_thread()
        record = self._reader.checkpoint(*self._address[1:]) if self._latest else None
        if record is not None and language_of(record) == "js":
            raise RefusedError(
                f"Session {self._address.thread_id!r} is stored in LangGraph.js form. "
                "Copy it back with `langgraph-compat copy --layout python`."
            )
        return record

    def load(self) -> dict[Any, Any] | None:
        if (record := self._record()) is None:
            return None
        serializer, address = self._serializer, self._address
        checkpoint = serializer.open(record.checkpoint, address)
        spellings, values = checkpoint.fields.get(KEYS), checkpoint.channel_values
        if not isinstance(spellings, list) or not all(channel_of(spelling) in values for spelling in spellings):
            raise DamagedDataError(f"A part of the state of {address} is missing. Restore it from a backup.")
        return {
            metadata.read(spelling, serializer, address): serializer.loads(
                values[channel_of(spelling)], address, spelling
            )
            for spelling in spellings
        }

    def has_save(self, checkpoint_id: str) -> bool:
        return self._reader.checkpoint("", checkpoint_id) is not None

    def save(self, state: Mapping[Any, Any], changes: Metadata, excluded: Collection[str]) -> str:
        """The new checkpoint's id."""
        parent = self._record()
        parent_id = parent.address.checkpoint_id if parent else None
        address = self._address._replace(checkpoint_id=ids.mint(time.time_ns(), parent_id))
        now = session_format.timestamp(ids.time_of(address.checkpoint_id) or 0)
        spelled = {metadata.spell(key, self._serializer, address): value for key, value in state.items()}
        values = {channel_of(spelling): value for spelling, value in spelled.items()}
        before = self._serializer.open(parent.checkpoint, parent.address) if parent else Checkpoint({}, {})
        changed = self._new_versions(before, values)
        self._limits.check(self._serializer, address, ((name, values[name]) for name in changed))
        checkpoint = {
            "v": 4,
            "id": address.checkpoint_id,
            "ts": now,
            "channel_values": values,
            "channel_versions": {name: changed.get(name) or before.channel_versions[name] for name in values},
            "versions_seen": {},
            "updated_channels": sorted(changed),
            KEYS: list(spelled),
        }
        stored_metadata = self._metadata(now, state, changes, excluded)
        self._writer.put(Put(address, parent_id, checkpoint, stored_metadata, changed, {}, False))
        move_pending(self._conn, self._address, address.checkpoint_id)
        return address.checkpoint_id

    def _new_versions(self, before: Checkpoint, values: dict[str, Any]) -> dict[str, Version]:
        """Bytes decide what changed: `==` takes 1 for True, and misses an edit made in place."""
        serializer, versions = self._serializer, before.channel_versions

        def stored(channel: str) -> Serialized | None:
            if channel not in before.channel_values or channel not in versions:
                return None
            return serializer.decrypt(codec.as_serialized(before.channel_values[channel]))

        changed = [name for name, v in values.items() if serializer.dumps_plain(v, self._address, name) != stored(name)]
        return dict.fromkeys(changed, self._layout.next_version(max(versions.values(), default=None)))

    def _metadata(self, now: str, state: Mapping[Any, Any], changes: Metadata, excluded: Collection[str]) -> Metadata:
        earlier = self._latest.metadata if self._latest else {}
        mark = self.mark or {"created_at": now, "given": {}}
        given = metadata.merged(mark["given"], changes, excluded)
        # Metadata is never encrypted, so it quotes messages only if the serializer hides nothing.
        derived = metadata.merged({}, metadata.derived(state, self._serializer.is_transparent), excluded)
        stored = {"source": "update", "step": earlier.get("step", -1) + 1, "parents": {}}
        stored[MARK] = session_format.new_mark(mark["created_at"], now, given, derived)
        if isinstance(imported := earlier.get(IMPORT_MARK), dict):
            # Which keys came from the file must outlive a prune. How they were spelled there need not.
            stored[IMPORT_MARK] = {key: value for key, value in imported.items() if key != "patch"}
        return secrets.masked(stored, {*self._kept, *earlier.get(KEPT, ())})

    def delete(self) -> bool:
        if self.mark is not None:
            threads.erase(self._conn, self._address.thread_id)
        elif self._latest is None:
            self.clear_pending()
        return self.mark is not None

    def save_pending(self, results: Sequence[tuple[str, Any]]) -> None:
        """Each result comes with its task id. Writes are read in the order of their task paths."""
        self.refuse_graph_thread()
        address = self._address
        self._limits.check(self._serializer, address, ((PENDING, result) for _, result in results))
        places = pending_places(self._conn, address)
        writes = []
        for task_id, result in results:
            place = places.setdefault(task_id, f"{len(places):010}")
            # Never compact: a result is short-lived, and pieces would stay behind when it is cleared.
            writes.append(Write(place, task_id, 0, PENDING, self._serializer.dumps(result, address, PENDING)))
        if writes:
            self._conn.backend.store(Change(address, writes=writes, replaces=True))

    def load_pending(self) -> list[Any]:
        self.refuse_graph_thread()
        pending = [write for write in self._reader.writes(self._address) if write.channel == PENDING]
        return [self._serializer.loads(write.value, self._address, PENDING) for write in pending]

    def clear_pending(self) -> None:
        self.refuse_graph_thread()
        clear_pending(self._conn, self._address)
