"""`SQLSaver`: LangGraph's saver contract. Each operation has one body, under a sync and an async shell."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.saver import arguments, clock, lineage, transcripts
from langgraph_compat.saver.arguments import at_least, identifier, identifiers
from langgraph_compat.saver.compact_form import CompactForm
from langgraph_compat.saver.form import Form, Put
from langgraph_compat.saver.js.bridge import Bridge
from langgraph_compat.saver.js.form import JsForm
from langgraph_compat.saver.js.recent import Recent
from langgraph_compat.saver.operating import Operating
from langgraph_compat.saver.serializer import Serializer
from langgraph_compat.storage.connections.connector import Options
from langgraph_compat.storage.connections.targets import Target
from langgraph_compat.storage.listing import Pages
from langgraph_compat.storage.rows import Query
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.storage.upkeep import pruning, runs, threads
from langgraph_compat.wire.records import DELTA_COUNTERS, Address, CheckpointRecord, Layout

if TYPE_CHECKING:
    from langgraph.checkpoint.base import DeltaChannelHistory
    from langgraph.checkpoint.serde.types import _Transcript, _TranscriptRef

_FORMS: dict[str, type[Form]] = {"python": Form, "js": JsForm, "compact": CompactForm}


class SQLSaver(Operating, BaseCheckpointSaver[Any]):
    """A LangGraph checkpoint saver on Postgres or SQLite, for sync and async graphs alike.

    It connects and migrates on first use, and never closes an engine that it was lent.

    Args:
        target: A URL, a libpq connection string, a file path, ":memory:", or a SQLAlchemy engine.
        layout: What is written. Every layout is read.
        serde: A LangGraph serializer, such as `EncryptedSerializer`.
        schema: The Postgres schema of the tables. By default, the search path decides.
        strict: Raise where LangGraph would return plain data for a class that it cannot rebuild.
        exclude_metadata: Keys that are never stored in a checkpoint's metadata.
        graph: For threads in JS form, what their rows cannot tell: a graph, a function that returns one,
            or `Hints`.
        accept_loss: For threads in JS form, go on where a value or a task cannot cross unchanged.
        pool_size: The most Postgres connections, and worker threads for async calls.
        busy_timeout: Seconds that SQLite waits for another writer.
        retry_timeout: Seconds for which an operation is retried after a lost Postgres connection.
    """

    def __init__(
        self,
        target: Target,
        *,
        layout: Layout = "python",
        serde: SerializerProtocol | None = None,
        schema: str | None = None,
        strict: bool = False,
        exclude_metadata: Collection[str] = (),
        graph: object = None,
        accept_loss: bool = False,
        pool_size: int = 16,
        busy_timeout: float = 30.0,
        retry_timeout: float = 30.0,
    ) -> None:
        super().__init__(serde=serde)
        if layout not in _FORMS:
            raise InvalidInputError(f"There is no layout {layout!r}. Choose one of {', '.join(map(repr, _FORMS))}.")
        at_least(1, pool_size, "pool_size", int)
        at_least(0, busy_timeout, "busy_timeout")
        at_least(0, retry_timeout, "retry_timeout")
        self._store = Store(target, schema, Options(pool_size, busy_timeout, retry_timeout))
        self._layout = layout
        self._bridge = Bridge(self._store, "js" if layout == "js" else "python", graph, accept_loss)
        self._strict = strict
        self._excluded = frozenset(identifiers(exclude_metadata, "metadata key"))
        self._last_form: Form | None = None
        # Checkpoints that were handed out and whose DeltaChannels LangGraph asks for in a second call.
        self._awaiting_history = Recent[Address, bool](4096)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._store.connector.description}, layout {self._layout!r}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it stands for a database, which a copied graph still shares

    @property
    def _form(self) -> Form:
        # `serde` can be assigned at any time, and `with_allowlist` does so on a shallow copy.
        form = self._last_form
        if form is None or form.serializer.serde is not self.serde:
            parts = self._store, Serializer(self.serde, self._strict)
            form = JsForm(*parts, self._bridge) if self._layout == "js" else _FORMS[self._layout](*parts)
            self._last_form = form
        return form

    def setup(self) -> None:
        """Create or migrate the tables now instead of on first use."""
        self._store.call(self._store.setup)

    async def asetup(self) -> None:
        await self._store.acall(self._store.setup)

    def close(self) -> None:
        """Close the connections that this saver opened."""
        self._store.close()

    async def aclose(self) -> None:
        await self._store.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        return self._form.next_version(current)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._store.call(partial(self._get_tuple, config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._store.aread(partial(self._get_tuple, config))

    def _get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if (record := self._bridge.get(self._form, config)) is None:
            lineage.check_start(self._store, config)
            return None
        if lead := clock.lead_to_wait_out(record.address.checkpoint_id):
            self._store.sleep(lead)
        found = self._to_tuple(record)
        self._form.note(record, found.checkpoint)
        return found

    def _to_tuple(self, record: CheckpointRecord) -> CheckpointTuple:
        if DELTA_COUNTERS in record.metadata:
            self._awaiting_history.set(record.address, True)
        return self._form.to_tuple(record)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        pages = self._store.call(partial(self._pages, config, filter, before, limit))
        while not pages.finished:
            yield from map(self._to_tuple, self._store.call(pages.next))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        pages = await self._store.aread(partial(self._pages, config, filter, before, limit))
        while not pages.finished:
            for record in await self._store.aread(pages.next):
                yield self._to_tuple(record)

    def _pages(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> Pages:
        limit = arguments.limit_of(limit)
        query = self._bridge.stored_query(arguments.query_of(config, filter, before), config)
        return Pages(self._store, query, limit, partial(self._bridge.complete, self._form))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._store.call(partial(self._put, config, checkpoint, metadata, new_versions))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._store.acall(partial(self._put, config, checkpoint, metadata, new_versions))

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread_id, namespace, parent_id = arguments.place_of(config)
        address = Address(thread_id, namespace, identifier(checkpoint.get("id"), "checkpoint's id"))
        arguments.check_checkpoint(checkpoint, address)
        if parent_id == address.checkpoint_id:
            parent_id = None  # stored again under its own config, it keeps the parent that it has
        clock.check_order(address, parent_id)
        form, excluded = self._form, self._excluded
        # Old releases list channel values under this key. Postgres never stores it, and it is not encrypted.
        if self._store.postgres or not form.serializer.is_transparent:
            excluded = excluded | {"writes"}
        stored_metadata = arguments.stored_metadata(config, metadata, excluded)
        self._bridge.before_writing(thread_id, arguments.place_of(config)[2], config)
        form.put(Put(address, parent_id, dict(checkpoint), stored_metadata, new_versions, config))
        self._bridge.note(address)
        return arguments.config_of(config["configurable"]["thread_id"], namespace, address.checkpoint_id)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._store.call(partial(self._put_writes, config, writes, task_id, task_path))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._store.acall(partial(self._put_writes, config, builtins.list(writes), task_id, task_path))

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        address = arguments.address_of(config)
        named = [(identifier(channel, "channel's name"), value) for channel, value in writes]
        if named:
            self._bridge.before_writing(address.thread_id, address.checkpoint_id, config)
            self._form.put_writes(
                address, named, identifier(task_id, "task_id"), identifier(task_path, "task_path"), config
            )

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._store.call(partial(self._get_history, config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._store.aread(partial(self._get_history, config, channels))

    def _get_history(self, config: RunnableConfig, channels: Sequence[str]) -> Mapping[str, DeltaChannelHistory]:
        thread_id, namespace, checkpoint_id = arguments.place_of(config)
        if checkpoint_id is None:
            query = self._bridge.stored_query(Query(thread_id, namespace), config)
            latest, _ = self._store.read(lambda link: rows(link).find(query, None, 1))
            checkpoint_id = latest[0].checkpoint_id if latest else ""
        form, address = self._form, Address(thread_id, namespace, checkpoint_id)
        loads = form.serializer.loads
        found: dict[str, DeltaChannelHistory] = {}
        histories = self._bridge.history(form, address, identifiers(channels, "channel"), config)
        is_empty = bool(histories) and not any(map(any, histories.values()))
        if is_empty and self._awaiting_history.get(address) and self._bridge.get(form, config) is None:
            raise RefusedError(
                f"While it was being read, {address} was deleted or pruned, so its DeltaChannels cannot be rebuilt. "
                "Read the thread again from its latest checkpoint."
            )
        for channel, (seed, writes) in histories.items():
            found[channel] = {"writes": [(w.task_id, channel, loads(w.value, address, channel)) for w in writes]}
            if seed:
                found[channel]["seed"] = loads(seed[0], address, channel)
        return found

    def get_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return self._store.call(partial(self._get_transcript, config, ref))

    async def aget_transcript(self, *, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        return await self._store.aread(partial(self._get_transcript, config, ref))

    def _get_transcript(self, config: RunnableConfig, ref: _TranscriptRef) -> _Transcript:
        thread_id, namespace, _ = arguments.place_of(config)
        self._store.require_extra_tables("A transcript")
        return self._store.read(lambda link: transcripts.read(link, self._form.serializer, thread_id, namespace, ref))

    def delete_thread(self, thread_id: str) -> None:
        self._store.call(partial(self._prune, [thread_id], "delete"))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._store.acall(partial(self._prune, [thread_id], "delete"))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self._store.call(partial(self._prune, thread_ids, strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._store.acall(partial(self._prune, thread_ids, strategy))

    def _prune(self, thread_ids: Sequence[str], strategy: str) -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidInputError(f"There is no strategy {strategy!r}. Choose 'keep_latest' or 'delete'.")
        self._store.refresh()
        for thread_id in identifiers(thread_ids, "thread_id"):
            if strategy == "delete":
                threads.delete_thread(self._store, thread_id)
            else:
                pruning.prune_thread(self._store, thread_id, 1)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self._store.call(partial(self._copy_thread, source_thread_id, target_thread_id))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._store.acall(partial(self._copy_thread, source_thread_id, target_thread_id))

    def _copy_thread(self, source: str, target: str) -> None:
        threads.copy_thread(self._store, identifier(source, "source thread_id"), identifier(target, "target thread_id"))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._store.call(partial(runs.delete_runs, self._store, identifiers(run_ids, "run_id")))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._store.acall(partial(runs.delete_runs, self._store, identifiers(run_ids, "run_id")))
