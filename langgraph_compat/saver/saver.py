"""`SQLSaver`: LangGraph's saver contract. Each operation has one body, under a sync and an async shell."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_compat.db.connect.connector import Options
from langgraph_compat.db.connect.targets import Target
from langgraph_compat.db.database import Database
from langgraph_compat.layouts.base import layout_named
from langgraph_compat.maintenance.automatic import Retention, RetentionWorker
from langgraph_compat.saver.admin import AdminMixin
from langgraph_compat.saver.core import SaverCore
from langgraph_compat.saver.tracing import traced
from langgraph_compat.serde.arguments import at_least, identifiers
from langgraph_compat.serde.size_limits import SizeLimits
from langgraph_compat.serde.upstream import Transcript, TranscriptRef
from langgraph_compat.wire.records import LayoutName, Version

if TYPE_CHECKING:
    from langgraph.checkpoint.base import DeltaChannelHistory

    from langgraph_compat.layouts.js.hints import GraphLike


class SaverOptions(TypedDict, total=False):
    """The options of `SQLSaver` that the drop-in classes pass on."""

    layout: LayoutName
    schema: str | None
    strict: bool
    exclude_metadata: Collection[str]
    keep_metadata: Collection[str]
    graph: GraphLike | None
    accept_loss: bool
    retention: Retention | None
    require_encryption: bool | None
    warn_value_bytes: int | None
    max_value_bytes: int | None
    pool_size: int
    busy_timeout: float
    retry_timeout: float


class OpeningOptions(SaverOptions, total=False):
    """Those of `from_conn_string`."""

    serde: SerializerProtocol | None


@traced
class SQLSaver(AdminMixin, BaseCheckpointSaver[Any]):
    """A LangGraph checkpoint saver on Postgres or SQLite, for sync and async graphs alike.

    It connects and migrates on first use, and never closes an engine that it was lent.

    Args:
        target: A URL, a libpq connection string, a file path, ":memory:", or a SQLAlchemy engine.
        layout: What is written. Every layout is read.
        serde: A LangGraph serializer, such as `EncryptedSerializer`.
        schema: The Postgres schema of the tables. By default, the search path decides.
        strict: Raise for an object that cannot be rebuilt. If False, it is read as plain data, and then stored so.
        exclude_metadata: Keys that are never stored in a checkpoint's metadata.
        keep_metadata: Keys that are stored and shown as they are, although they look like secrets.
        graph: For threads in JS form, what their rows cannot tell: a graph, a function that returns one,
            or `Hints`.
        accept_loss: For threads in JS form, go on where a value or a task cannot cross unchanged.
        retention: What to prune and delete in the background, from the first use until `close`.
        require_encryption: Refuse to read or write a value that is not encrypted. By default, only refuse to
            start a plaintext thread among encrypted ones, which False allows.
        warn_value_bytes: Log a warning, once for a thread and channel, about a larger serialized value.
        max_value_bytes: Refuse to store a larger serialized value.
        pool_size: The most Postgres connections, and worker threads for async calls.
        busy_timeout: Seconds that SQLite waits for another writer.
        retry_timeout: Seconds for which an operation is retried after a lost Postgres connection.
    """

    def __init__(
        self,
        target: Target,
        *,
        layout: LayoutName = "python",
        serde: SerializerProtocol | None = None,
        schema: str | None = None,
        strict: bool = True,
        exclude_metadata: Collection[str] = (),
        keep_metadata: Collection[str] = (),
        graph: GraphLike | None = None,
        accept_loss: bool = False,
        retention: Retention | None = None,
        require_encryption: bool | None = None,
        warn_value_bytes: int | None = None,
        max_value_bytes: int | None = None,
        pool_size: int = 16,
        busy_timeout: float = 30.0,
        retry_timeout: float = 30.0,
    ) -> None:
        super().__init__(serde=serde)
        chosen = layout_named(layout)
        at_least(1, pool_size, "pool_size", int)
        at_least(0, busy_timeout, "busy_timeout")
        at_least(0, retry_timeout, "retry_timeout")
        limits = SizeLimits(warn_value_bytes, max_value_bytes)
        db = Database(target, schema, Options(pool_size, busy_timeout, retry_timeout))
        excluded = frozenset(identifiers(exclude_metadata, "metadata key"))
        kept = frozenset(identifiers(keep_metadata, "metadata key"))
        worker = None if retention is None else RetentionWorker(retention)
        self._compat_core = SaverCore(
            db, chosen, self.serde, strict, excluded, kept, graph, accept_loss, worker, require_encryption, limits
        )

    @property
    def _compat(self) -> SaverCore:
        # `serde` can be assigned at any time, and `with_allowlist` does so on a shallow copy.
        core = self._compat_core
        if core.serde is not self.serde:
            core = self._compat_core = core.copied(core.db, self.serde)
        return core

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} on {self._compat.db.connector.description}, layout {self._compat.layout.name!r}>"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it stands for a database, which a copied graph still shares

    def setup(self) -> None:
        """Create or migrate the tables now instead of on first use."""
        self._compat.db.call(self._compat.setup)

    async def asetup(self) -> None:
        await self._compat.db.acall(self._compat.setup)

    def close(self) -> None:
        """Stop its retention, and close the connections that this saver opened."""
        self._compat.close()

    async def aclose(self) -> None:
        await self._compat.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def get_next_version(self, current: Version | None, channel: None = None) -> Any:
        return self._compat.layout.next_version(current)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._compat.db.call(partial(self._compat.get_tuple, config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._compat.db.aread(partial(self._compat.get_tuple, config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        pages = self._compat.db.call(partial(self._compat.pages, config, filter, before, limit))
        while not pages.finished:
            yield from map(self._compat.to_tuple, self._compat.db.call(pages.next))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        pages = await self._compat.db.aread(partial(self._compat.pages, config, filter, before, limit))
        while not pages.finished:
            for record in await self._compat.db.aread(pages.next):
                yield self._compat.to_tuple(record)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._compat.db.call(partial(self._compat.put, config, checkpoint, metadata, new_versions))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._compat.db.acall(partial(self._compat.put, config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._compat.db.call(partial(self._compat.put_writes, config, writes, task_id, task_path))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._compat.db.acall(partial(self._compat.put_writes, config, builtins.list(writes), task_id, task_path))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._compat.db.call(partial(self._compat.history, config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._compat.db.aread(partial(self._compat.history, config, channels))

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return self._compat.db.call(partial(self._compat.transcript, config, ref))

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return await self._compat.db.aread(partial(self._compat.transcript, config, ref))

    def delete_thread(self, thread_id: str) -> None:
        self._compat.db.call(partial(self._compat.prune, [thread_id], "delete"))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._compat.db.acall(partial(self._compat.prune, [thread_id], "delete"))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self._compat.db.call(partial(self._compat.prune, thread_ids, strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._compat.db.acall(partial(self._compat.prune, thread_ids, strategy))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self._compat.db.call(partial(self._compat.copy_thread, source_thread_id, target_thread_id))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._compat.db.acall(partial(self._compat.copy_thread, source_thread_id, target_thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._compat.db.call(partial(self._compat.delete_for_runs, run_ids))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._compat.db.acall(partial(self._compat.delete_for_runs, run_ids))
