"""The one body of each operation of LangGraph's contract.

They are apart from `SQLSaver` so that no name of a subclass can replace one by accident.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.base import Checkpoint as LiveCheckpoint
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_compat._util import LRUCache
from langgraph_compat.backends.changes import Put
from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.runners import ThreadRunner, running_loop
from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError
from langgraph_compat.layouts import lineage, transcripts
from langgraph_compat.layouts.base import Layout
from langgraph_compat.layouts.writer import CheckpointWriter
from langgraph_compat.reader.listing import Pages
from langgraph_compat.reader.thread_reader import ThreadReader, resolved_page
from langgraph_compat.runs.guard import Guard
from langgraph_compat.runs.request import OPTIONS as RUN_OPTIONS
from langgraph_compat.runs.run import Run, run_of
from langgraph_compat.saver.key_guard import KeyGuard
from langgraph_compat.saver.language_guard import LanguageGuard
from langgraph_compat.serde import arguments, upstream
from langgraph_compat.serde.arguments import config_of, identifier, identifiers, is_root_run, is_run
from langgraph_compat.serde.message_lists import MessageLists
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.serde.size_limits import SizeLimits
from langgraph_compat.serde.upstream import Transcript, TranscriptRef
from langgraph_compat.wire import codec
from langgraph_compat.wire.language import language_of
from langgraph_compat.wire.records import (
    CONFIG_RUN,
    DELTA_COUNTERS,
    OWN_MARKS,
    STUB,
    TASKS,
    THREAD,
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Query,
    Serialized,
    values_in,
)
from langgraph_compat.wire.sqlite_document import has_field_types
from langgraph_compat.wire.thread_metadata import application_keys

if TYPE_CHECKING:
    from langgraph.checkpoint.base import DeltaChannelHistory

    from langgraph_compat.layouts.js.reading import JsReader
    from langgraph_compat.maintenance.automatic import RetentionWorker


def _has_serialized_value(record: CheckpointRecord) -> bool:
    """Postgres keeps primitives in the clear, even for an official saver that encrypts."""
    values = record.checkpoint, *(value for _, value in values_in(record))
    return any(isinstance(value, Serialized) for value in values)


class SaverCore:
    """A saver's state and operations. They block, so they run inside a body given to `db.call` or `acall`."""

    def __init__(
        self,
        db: Database,
        layout: Layout,
        serde: SerializerProtocol,
        strict: bool,
        excluded: frozenset[str],
        kept: frozenset[str],
        graph: object,
        accept_loss: bool,
        worker: RetentionWorker | None,
        requires_encryption: bool | None,
        limits: SizeLimits,
        guard: Guard,
    ) -> None:
        self.worker, self.guard = worker, guard
        self.db, self.layout, self.serde, self.excluded, self.kept = db, layout, serde, excluded, kept
        self.languages = LanguageGuard(layout.language)
        self._copies = WeakValueDictionary({id(self): self})
        self._strict, self._requires_encryption, self.limits = strict, bool(requires_encryption), limits
        self._key_guard = KeyGuard() if requires_encryption is None else None
        self._lists = MessageLists()
        # Checkpoints that were handed out and whose DeltaChannels LangGraph asks for in a second call.
        self._awaiting_history = LRUCache[Address, bool](4096)

        @cache
        def js() -> JsReader:
            from langgraph_compat.layouts.js.reading import JsReader

            return JsReader(layout.language, graph, accept_loss)

        self._js = js
        if graph is not None:
            js()  # a wrong one is refused now
        if requires_encryption and layout.language == "js":
            raise InvalidInputError('layout="js" cannot meet require_encryption. Choose another layout.')
        if requires_encryption:
            self.serializer = Serializer(serde, strict, True, self._lists)  # it refuses a `serde` that does not encrypt

    def copied(self, db: Database, serde: SerializerProtocol) -> SaverCore:
        twin = copy.copy(self)
        self._copies[id(twin)] = twin
        twin.db, twin.serde = db, serde
        for derived in ("serializer", "writer"):
            vars(twin).pop(derived, None)
        return twin

    @cached_property
    def serializer(self) -> Serializer:
        return Serializer(self.serde, self._strict, self._requires_encryption, self._lists)

    @cached_property
    def writer(self) -> CheckpointWriter:
        if self.layout.name == "compact":
            from langgraph_compat.layouts.compact.encoder import CompactWriter

            return CompactWriter(self.db, self.serializer)
        if self.layout.name == "js":
            from langgraph_compat.layouts.js.writer import JsWriter

            return JsWriter(self.db, self.serializer, self._js())
        return CheckpointWriter(self.db, self.serializer)

    def start_retention(self) -> None:
        if self.worker is not None:
            self.worker.note_use(self.db, self.serializer)

    def setup(self) -> None:
        self.db.setup()
        self.start_retention()

    def close(self) -> None:
        thread = self.worker and self.worker.stop()
        # On a loop, the pass may be waiting for that very loop.
        if thread and (running_loop() is None or isinstance(self.db.connector.runner, ThreadRunner)):
            thread.join()
        self.db.close()

    async def aclose(self) -> None:
        if thread := self.worker and self.worker.stop():
            await asyncio.to_thread(thread.join)
        await self.db.aclose()

    def check_plaintext(self, thread_id: str) -> None:
        """Refuse to write in the clear where values are encrypted. A custom serializer may encrypt in its own way."""
        if self._key_guard is not None and self.serializer.cipher is None and self.serializer.has_stock_bytes:
            self._key_guard.check(self.db, thread_id)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self.worker is not None:
            self.start_retention()
            if is_root_run(config):
                self.worker.note_start(arguments.place_of(config)[0])
        if (run := run_of(config)) is None or not run.is_reading:
            return self._read_tuple(config, None)
        thread_id = arguments.place_of(config)[0]
        latest = partial(self._read_tuple, {"configurable": {"thread_id": thread_id}}, None)
        given = self._stored_metadata(config, {}, run)
        self.guard.claim(self.db, run, config, given, latest)
        is_root = not config["configurable"].get("checkpoint_ns")
        fetched = run.turn.latest if run.turn and is_root else None
        found = self._read_tuple(config, fetched, (run, given) if is_root else None)
        self.guard.check_start(run, config, found)
        return found

    def _read_tuple(
        self,
        config: RunnableConfig,
        fetched: list[CheckpointRecord] | None,
        starting: tuple[Run, Metadata] | None = None,
    ) -> CheckpointTuple | None:
        """`fetched` has what the database holds for this config, if the claim's statement has read that.

        `starting` is the run whose first read this is, and its metadata.
        """
        record = self._read_record(config, fetched)
        # A stub has no state, so a graph, whose config has more keys, finds nothing there. A wrapper that walks along
        # `parent_config` needs the stub's writes.
        if record and STUB in record.metadata and config.keys() != {"configurable"}:
            record = None
        # Checked on reading, to refuse a run before its first node. A serialized value that reads proves plaintext.
        if is_root_run(config) and not (record and _has_serialized_value(record)):
            self.check_plaintext(arguments.place_of(config)[0])
        if starting is not None:
            self._prepare_spare_mark(*starting, config, record)
        if record is None:
            lineage.check_start(self.db, config)
            return None
        if delay := arguments.clock_skew_delay(record.address.checkpoint_id):
            self.db.sleep(delay)
        found = self.to_tuple(record)
        self.writer.builder.note_read(record, found.checkpoint)
        return found

    def _prepare_spare_mark(
        self, run: Run, given: Metadata, config: RunnableConfig, record: CheckpointRecord | None
    ) -> None:
        """Another program's prune can leave this run's checkpoints alone, and must not make its user the owner."""
        thread_id, _, fork = arguments.place_of(config)
        start, start_id = (record.metadata, record.address.checkpoint_id) if record else ({}, "")
        own = run.turn.rolled_back if run.turn and record is None else None
        if record and (fork or THREAD in start or any(start[key] != given.get(key) for key in application_keys(start))):
            from langgraph_compat.thread.metadata import for_run

            own = self.db.read(lambda conn: for_run(conn, thread_id, given, {} if fork else start))
        if own is not None:
            run.spare_marks[thread_id] = own.spare(given, self.excluded, start_id)

    def _read_record(
        self, config: RunnableConfig, fetched: list[CheckpointRecord] | None = None
    ) -> CheckpointRecord | None:
        thread_id, namespace, checkpoint_id = arguments.place_of(config)
        running, names = is_run(config), None

        def read(conn: Connection) -> CheckpointRecord | None:
            nonlocal fetched
            known, fetched = fetched, None  # a second attempt reads for itself
            reader = ThreadReader(conn, thread_id, self.serializer, self.writer.cache)
            found = (
                reader.checkpoint(namespace, checkpoint_id)
                if known is None
                else next(iter(reader.resolved(known)), None)
            )
            return found and self._with_pending_sends(conn, found)

        may_be_renamed = self._may_be_renamed(namespace, running)
        is_likely_renamed = may_be_renamed and self.layout.language == "js"
        record = None if is_likely_renamed else self.db.read(read)
        if may_be_renamed and (record is None or language_of(record) == "js"):
            address = Address(thread_id, namespace, checkpoint_id or "")
            found, names = self.db.snapshot(lambda conn: self._js().find(conn, address, config))
            record = found or (self.db.read(read) if is_likely_renamed else record)
        language = (record and language_of(record)) or self.languages.own
        if record:
            self.languages.note(record.address, language)
        elif not namespace and checkpoint_id is None:
            self.languages.note_thread(thread_id, language)
        if running:
            self.languages.check(thread_id, language)
        return self._js().to_continue(self.db, record, names, config) if record and language == "js" else record

    def _may_be_renamed(self, namespace: str | None, running: bool) -> bool:
        """Whether it is a subgraph's, which JS names otherwise. A run in the wrong language was refused at its root."""
        return ":" in (namespace or "") and (self.layout.language == "js" or not running)

    def _as_stored(self, query: Query, config: RunnableConfig | None) -> Query:
        if query.thread_id is None or not self._may_be_renamed(query.namespace, is_run(config)):
            return query
        address = Address(query.thread_id, query.namespace or "", "")
        record, _ = self.db.snapshot(lambda conn: self._js().find(conn, address, config))
        return query._replace(namespace=record.address.namespace) if record else query

    def _with_pending_sends(self, conn: Connection, record: CheckpointRecord) -> CheckpointRecord:
        """Before format 4, Postgres kept a checkpoint's Sends only as writes of its parent."""
        checkpoint, address = record.checkpoint, record.address
        if isinstance(checkpoint, Serialized) or not (sends := conn.backend.parent_sends(record)):
            return record
        live = [
            self.serializer.loads(send, address, TASKS) for send in ThreadReader(conn, address.thread_id).values(sends)
        ]
        versions = checkpoint.channel_versions
        versions = {**versions, TASKS: max(versions.values()) if versions else self.layout.next_version(None)}
        values = {**checkpoint.channel_values, TASKS: self.serializer.dumps(live, address, TASKS)}
        return replace(record, checkpoint=Checkpoint({**checkpoint.fields, "channel_versions": versions}, values))

    def to_tuple(self, record: CheckpointRecord) -> CheckpointTuple:
        """Does no I/O, so that a listing can decode each checkpoint only when it is asked for."""
        if DELTA_COUNTERS in record.metadata:
            self._awaiting_history.set(record.address, True)
        address, loads = record.address, self.serializer.loads
        metadata = record.metadata
        if hidden := metadata.keys() & OWN_MARKS:
            hidden |= {"run_id"} if CONFIG_RUN in hidden else set()
            metadata = {key: value for key, value in metadata.items() if key not in hidden}
        return CheckpointTuple(
            config_of(*address),
            cast(Any, self._live_checkpoint(record)),
            cast(Any, metadata),
            config_of(*address[:2], record.parent_id) if record.parent_id else None,
            [(write.task_id, write.channel, loads(write.value, address, write.channel)) for write in record.writes],
        )

    def _live_checkpoint(self, record: CheckpointRecord) -> dict[str, Any]:
        stored, address, loads = record.checkpoint, record.address, self.serializer.loads
        if isinstance(stored, Serialized):
            live = loads(stored, address, None)
            if not (
                isinstance(live, dict) and isinstance(live.get("channel_values", {}), dict) and has_field_types(live)
            ):
                raise DamagedDataError(f"The row of {address} holds no checkpoint. Restore it from a backup.")
            return live
        values = {name: loads(value, address, name) for name, value in stored.channel_values.items()}
        live = {**stored.fields, "channel_values": values}
        if live.get("pending_sends"):
            live["pending_sends"] = loads(codec.dump("msgpack", live["pending_sends"]), address, TASKS)
        return live

    def pages(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Pages:
        limit = arguments.limit_of(limit)
        query = self._as_stored(arguments.query_of(config, filter, before), config)
        return Pages(self.db, query, limit, partial(self.resolved, config))

    def resolved(
        self, config: RunnableConfig | None, conn: Connection, records: list[CheckpointRecord]
    ) -> list[CheckpointRecord]:
        """A page of a listing, in which each thread may be in either language."""
        page = []
        for record in resolved_page(conn, records, self.serializer):
            language = language_of(record)
            self.languages.note(record.address, language or self.languages.own)
            page.append(
                self._js().translated(conn, record, config)
                if language == "js"
                else self._with_pending_sends(conn, record)
            )
        return page

    def put(
        self,
        config: RunnableConfig,
        checkpoint: LiveCheckpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread_id, namespace, base_id = arguments.place_of(config)
        address = Address(thread_id, namespace, identifier(checkpoint.get("id"), "checkpoint's id"))
        arguments.check_checkpoint(checkpoint, address)
        # Stored again under its own config, a checkpoint keeps the parent that it has.
        parent_id = None if base_id == address.checkpoint_id else base_id
        arguments.check_order(address, parent_id)
        running = is_run(config)
        values = checkpoint["channel_values"].items()
        # A run changes only the channels with a new version, and one that a later limit finds too large can stay.
        self.limits.check(self.serializer, address, (v for v in values if v[0] in new_versions or not running))
        stored_metadata = self._stored_metadata(config, metadata, run := run_of(config))
        if run is not None and not namespace:
            stored_metadata |= run.spare_marks.get(thread_id, {})
        self.languages.before_writing(self.db, thread_id, base_id, running)
        if not running:
            self.check_plaintext(thread_id)
        skips_steps = running and config["configurable"].get(upstream.DURABILITY_KEY) == "exit"
        put = Put(address, parent_id, dict(checkpoint), stored_metadata, new_versions, config, running, skips_steps)
        if claim := run and run.claim_on(self.db, thread_id):
            claim.put(put, self.writer.put)
        else:
            self.writer.put(put)
        self.languages.note(address, self.languages.own)
        if self.worker is not None:
            self.start_retention()
            if not namespace:
                self.worker.note_stored(thread_id)
        return config_of(config["configurable"]["thread_id"], namespace, address.checkpoint_id)

    def _stored_metadata(self, config: RunnableConfig, metadata: CheckpointMetadata, run: Run | None) -> Metadata:
        excluded = self.excluded | self.db.backend.excluded_metadata | RUN_OPTIONS
        # Old releases list channel values under this key, and metadata is never encrypted.
        if not self.serializer.is_transparent:
            excluded |= {"writes"}
        stored = arguments.stored_metadata(config, metadata, excluded, self.kept)
        if run is not None and run.run_id is not None and "run_id" not in excluded and "run_id" not in stored:
            stored |= {"run_id": str(run.run_id), CONFIG_RUN: True}  # so that `delete_for_runs` finds it
        return stored

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        address = arguments.address_of(config)
        if named := [(identifier(channel, "channel's name"), value) for channel, value in writes]:
            self.limits.check(self.serializer, address, named)
            self.languages.before_writing(self.db, address.thread_id, address.checkpoint_id, running := is_run(config))
            if not running:
                self.check_plaintext(address.thread_id)
            task = identifier(task_id, "task_id"), identifier(task_path, "task_path")
            store = partial(self.writer.put_writes, address, named, *task, config)
            if (run := run_of(config)) and (claim := run.claim_on(self.db, address.thread_id)):
                claim.put_writes(store)
            else:
                store(None)

    def get_delta_channel_history(
        self, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        thread_id, namespace, checkpoint_id = arguments.place_of(config)
        if checkpoint_id is None:
            query = self._as_stored(Query(thread_id, namespace), config)
            latest, _ = self.db.read(lambda conn: conn.backend.find(query, None, 1))
            checkpoint_id = latest[0].checkpoint_id if latest else ""
        address, loads = Address(thread_id, namespace, checkpoint_id), self.serializer.loads
        histories = self._histories(address, identifiers(channels, "channel"), config)
        is_empty = bool(histories) and not any(map(any, histories.values()))
        if is_empty and self._awaiting_history.get(address) and self._read_record(config) is None:
            raise RefusedError(
                f"While it was being read, {address} was deleted or pruned, so its DeltaChannels cannot be rebuilt. "
                "Read the thread again from its latest checkpoint."
            )
        found: dict[str, DeltaChannelHistory] = {}
        for channel, (seed, writes) in histories.items():
            found[channel] = {"writes": [(w.task_id, channel, loads(w.value, address, channel)) for w in writes]}
            if seed:
                found[channel]["seed"] = loads(seed[0], address, channel)
        return found

    def _histories(self, address: Address, channels: list[str], config: RunnableConfig) -> dict[str, ChannelHistory]:
        if self.languages.language(self.db, address.thread_id, address.checkpoint_id, is_run(config)) == "js":
            return self._js().history(self.db, address, channels, config)
        opener = partial(self.serializer.open, address=address)
        reader = partial(ThreadReader, thread_id=address.thread_id, serializer=self.serializer, cache=self.writer.cache)
        return self.db.read(lambda conn: reader(conn).history(address, channels, opener))

    def get_transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        thread_id, namespace, _ = arguments.place_of(config)
        self.db.require_extra_tables("A transcript")
        return self.db.read(lambda conn: transcripts.read(conn, self.serializer, thread_id, namespace, ref))

    def forget(self, thread_id: str) -> None:
        """Drop a thread's values from memory, also in the copies that LangGraph makes of a saver."""
        self._lists.forget(thread_id)
        for core in [core for reference in self._copies.valuerefs() if (core := reference())]:
            if "writer" in vars(core):
                core.writer.forget(thread_id)
