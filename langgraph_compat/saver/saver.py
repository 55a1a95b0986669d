"""`SQLSaver`. Each operation has one body, in `core`, `admin` or `queries`, under a sync and an async shell here."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypedDict, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_compat._util import LazyModule
from langgraph_compat.db.connector import Options
from langgraph_compat.db.database import Database
from langgraph_compat.db.targets import Target
from langgraph_compat.layouts.base import layout_named
from langgraph_compat.runs import pregel
from langgraph_compat.runs.guard import Guard
from langgraph_compat.runs.request import OnBusy, policy_named
from langgraph_compat.runs.run import run_of
from langgraph_compat.saver import tracing
from langgraph_compat.saver.core import SaverCore
from langgraph_compat.saver.locking import AsyncThreadLock, ThreadLock
from langgraph_compat.serde.arguments import at_least, identifiers
from langgraph_compat.serde.size_limits import SizeLimits
from langgraph_compat.serde.upstream import Transcript, TranscriptRef
from langgraph_compat.wire.records import LayoutName, Version

if TYPE_CHECKING:
    from langgraph.checkpoint.base import DeltaChannelHistory

    from langgraph_compat.db.claims import RunStatus
    from langgraph_compat.layouts.js.hints import GraphLike
    from langgraph_compat.maintenance import automatic
    from langgraph_compat.maintenance.automatic import Retention
    from langgraph_compat.maintenance.erasure import Others
    from langgraph_compat.saver import admin, queries
    from langgraph_compat.thread.ordering import Order
    from langgraph_compat.thread.tasks import Status
    from langgraph_compat.types import Erased, Finding, Redacted, Removed, Stats, ThreadInfo
else:
    admin, queries = LazyModule("langgraph_compat.saver.admin"), LazyModule("langgraph_compat.saver.queries")
    automatic = LazyModule("langgraph_compat.maintenance.automatic")

P = ParamSpec("P")
T = TypeVar("T")


class SaverOptions(TypedDict, total=False):
    """The options of `SQLSaver` that the drop-in classes pass on."""

    layout: LayoutName
    schema: str | None
    on_busy: OnBusy
    max_wait: float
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
    """The options of `from_conn_string`."""

    serde: SerializerProtocol | None


class SQLSaver(BaseCheckpointSaver[Any]):
    """A LangGraph checkpoint saver on Postgres or SQLite, for sync and async graphs alike.

    It connects and migrates on first use, and never closes an engine that it was lent.

    Args:
        target: A URL, a libpq connection string, a file path, ":memory:", or a SQLAlchemy engine.
        layout: What is written. Every layout is read.
        serde: A LangGraph serializer, such as `EncryptedSerializer`.
        schema: The Postgres schema of the tables. By default, the search path decides.
        on_busy: What a run does if another has its thread: "enqueue" waits, "reject" raises `ThreadBusyError`,
            "interrupt" stops the other, "rollback" also removes its work, and "allow" lets them overwrite each other.
        max_wait: Seconds for which a run waits for its thread before it raises `ThreadBusyError`.
        strict: Raise for an object that cannot be rebuilt. If False, it is read as plain data, and then stored so.
        exclude_metadata: Keys that are never stored in a checkpoint's metadata.
        keep_metadata: Keys that are stored and shown as they are, although they look like secrets.
        graph: For threads in JS form, what their rows cannot tell: a graph, a function that returns one,
            or `Hints`.
        accept_loss: For threads in JS form, go on where a value or a task cannot cross unchanged.
        retention: What to prune and delete in the background, from `setup` or the first run until `close`.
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
        on_busy: OnBusy = "enqueue",
        max_wait: float = 60.0,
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
        at_least(0, max_wait, "max_wait")
        guard = Guard(policy_named(on_busy), max_wait)
        pregel.install(required=on_busy != "allow")
        limits = SizeLimits(warn_value_bytes, max_value_bytes)
        db = Database(target, schema, Options(pool_size, busy_timeout, retry_timeout))
        excluded = frozenset(identifiers(exclude_metadata, "metadata key"))
        kept = frozenset(identifiers(keep_metadata, "metadata key"))
        worker = None if retention is None else automatic.RetentionWorker(retention)
        self._compat_core = SaverCore(
            db,
            chosen,
            self.serde,
            strict,
            excluded,
            kept,
            graph,
            accept_loss,
            worker,
            require_encryption,
            limits,
            guard,
        )

    @property
    def _compat(self) -> SaverCore:
        """The saver's core. Private names here start with `_compat`, so that none collides with a subclass's."""
        # `serde` can be assigned at any time, and `with_allowlist` does so on a shallow copy.
        core = self._compat_core
        if core.serde is not self.serde:
            core = self._compat_core = core.copied(core.db, self.serde)
        return core

    def _compat_call(self, body: Callable[Concatenate[SaverCore, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        core = self._compat
        with tracing.span(core.db, body, args):
            return core.db.connector.runner.call(partial(body, core, *args, **kwargs))

    async def _compat_acall(self, body: Callable[Concatenate[SaverCore, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        core = self._compat
        with tracing.span(core.db, body, args):
            return await core.db.acall(partial(body, core, *args, **kwargs))

    async def _compat_aread(self, body: Callable[Concatenate[SaverCore, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        core = self._compat
        with tracing.span(core.db, body, args):
            return await core.db.aread(partial(body, core, *args, **kwargs))

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} on {self._compat.db.connector.description}, layout {self._compat.layout.name!r}>"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it stands for a database, which a copied graph still shares

    def setup(self) -> None:
        """Create or migrate the tables now instead of on first use."""
        self._compat_call(SaverCore.setup)

    async def asetup(self) -> None:
        await self._compat_acall(SaverCore.setup)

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
        return self._compat_call(SaverCore.get_tuple, config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        # The first read of a run also writes its claim, so it is not cancelled halfway.
        claims = (run := run_of(config)) is not None and run.is_reading
        return await (self._compat_acall if claims else self._compat_aread)(SaverCore.get_tuple, config)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        core = self._compat
        with tracing.steps(core.db, "list", config) as step:
            with step():
                pages = core.db.call(partial(core.pages, config, filter, before, limit))
            while not pages.finished:
                with step():
                    records = core.db.call(pages.next)
                for record in records:
                    with step():
                        found = core.to_tuple(record)
                    yield found

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        core = self._compat
        with tracing.steps(core.db, "list", config) as step:
            with step():
                pages = await core.db.aread(partial(core.pages, config, filter, before, limit))
            while not pages.finished:
                with step():
                    records = await core.db.aread(pages.next)
                for record in records:
                    with step():
                        found = core.to_tuple(record)
                    yield found

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._compat_call(SaverCore.put, config, checkpoint, metadata, new_versions)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._compat_acall(SaverCore.put, config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self._compat_call(SaverCore.put_writes, config, writes, task_id, task_path)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._compat_acall(SaverCore.put_writes, config, builtins.list(writes), task_id, task_path)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._compat_call(SaverCore.get_delta_channel_history, config, channels)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._compat_aread(SaverCore.get_delta_channel_history, config, channels)

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return self._compat_call(SaverCore.get_transcript, config, ref)

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return await self._compat_aread(SaverCore.get_transcript, config, ref)

    def delete_thread(self, thread_id: str) -> None:
        self._compat_call(admin.delete_thread, thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._compat_acall(admin.delete_thread, thread_id)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self._compat_call(admin.prune, thread_ids, strategy)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._compat_acall(admin.prune, thread_ids, strategy)

    def copy_thread(
        self,
        source_thread_id: str,
        target_thread_id: str,
        *,
        at: str | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Copy a thread to a new id. The copy keeps the title, and none of the source's metadata.

        Args:
            source_thread_id: The thread to copy.
            target_thread_id: The copy's id.
            at: Copy only the branch that ends at this root checkpoint, such as a message's `fork_from`.
            metadata: The copy's metadata. Its first run gives the keys that this does not.
        """
        self._compat_call(admin.copy_thread, source_thread_id, target_thread_id, at, metadata)

    async def acopy_thread(
        self,
        source_thread_id: str,
        target_thread_id: str,
        *,
        at: str | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> None:
        await self._compat_acall(admin.copy_thread, source_thread_id, target_thread_id, at, metadata)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._compat_call(admin.delete_for_runs, run_ids)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._compat_acall(admin.delete_for_runs, run_ids)

    def list_threads(
        self,
        *,
        order: Order = "id",
        metadata: Mapping[str, object] | None = None,
        status: Status | None = None,
        run: RunStatus | None = None,
        search: str | None = None,
        unanswered: bool = False,
        after: str | None = None,
        limit: int = 100,
        skip_unreadable: bool = False,
    ) -> builtins.list[ThreadInfo]:
        """One page of threads. Only the last page has fewer than `limit`.

        Args:
            order: "id", or "recent" for the pinned threads and then the rest, each with the latest activity first.
            metadata: Only threads whose own metadata has all of this.
            status: Only those that are "finished", "interrupted", "failed" or "unfinished".
            run: Only those whose last run is "running", "stopped" or "abandoned".
            search: Only those with this text in a message, the title or an error, in any letter case.
            unanswered: Only those with a tool call that has no result, which makes providers reject the messages.
            after: The `cursor` of the last thread of the page before.
            limit: The size of a page.
            skip_unreadable: Leave out a thread that `status` or `search` cannot judge, instead of raising.
        """
        return self._compat_call(
            queries.list_threads, order, metadata, status, run, search, unanswered, after, limit, skip_unreadable
        )

    async def alist_threads(
        self,
        *,
        order: Order = "id",
        metadata: Mapping[str, object] | None = None,
        status: Status | None = None,
        run: RunStatus | None = None,
        search: str | None = None,
        unanswered: bool = False,
        after: str | None = None,
        limit: int = 100,
        skip_unreadable: bool = False,
    ) -> builtins.list[ThreadInfo]:
        return await self._compat_aread(
            queries.list_threads, order, metadata, status, run, search, unanswered, after, limit, skip_unreadable
        )

    def get_thread(self, thread_id: str) -> ThreadInfo | None:
        """The thread as `list_threads` gives it, or None if it does not exist."""
        return self._compat_call(queries.get_thread, thread_id)

    async def aget_thread(self, thread_id: str) -> ThreadInfo | None:
        return await self._compat_aread(queries.get_thread, thread_id)

    def count_threads(
        self,
        *,
        metadata: Mapping[str, object] | None = None,
        status: Status | None = None,
        run: RunStatus | None = None,
    ) -> int:
        """How many threads `list_threads` gives for these filters."""
        return self._compat_call(queries.count_threads, metadata, status, run)

    async def acount_threads(
        self,
        *,
        metadata: Mapping[str, object] | None = None,
        status: Status | None = None,
        run: RunStatus | None = None,
    ) -> int:
        return await self._compat_aread(queries.count_threads, metadata, status, run)

    def update_thread(
        self,
        thread_id: str,
        *,
        title: str | None = None,
        metadata: Mapping[str, object] | None = None,
        pinned: bool | None = None,
    ) -> None:
        """Change what is given, and leave the rest. It adds no checkpoint, and does not wait for a run.

        Args:
            thread_id: A thread that exists.
            title: Its title, which is encrypted if the messages are. "" brings back the default one.
            metadata: Keys to set. The value None removes a key.
            pinned: Whether it comes first in the order "recent", and is spared by retention.
        """
        self._compat_call(admin.update_thread, thread_id, title, metadata, pinned)

    async def aupdate_thread(
        self,
        thread_id: str,
        *,
        title: str | None = None,
        metadata: Mapping[str, object] | None = None,
        pinned: bool | None = None,
    ) -> None:
        await self._compat_acall(admin.update_thread, thread_id, title, metadata, pinned)

    def get_messages(
        self,
        thread_id: str,
        *,
        channel: str = "messages",
        checkpoint_id: str | None = None,
        full: bool = False,
        before: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[dict[str, Any]]:
        """A thread's conversation as JSON-ready dicts. Empty if the thread has none, or does not exist.

        Each has `role`, `text`, `id`, `hidden`, `fork_from` and the other keys in docs/api.md.

        Args:
            thread_id: The thread.
            channel: The state key that holds the messages.
            checkpoint_id: A checkpoint, which may be a subgraph's. By default, the root graph's latest.
            full: Whether to include the messages that a summary or a trim took out of the state.
            before: A message's `id` or `cursor`. Only earlier messages are given.
            limit: At most this many, the newest. They still come oldest first.
        """
        return self._compat_call(queries.get_messages, thread_id, channel, checkpoint_id, full, before, limit)

    async def aget_messages(
        self,
        thread_id: str,
        *,
        channel: str = "messages",
        checkpoint_id: str | None = None,
        full: bool = False,
        before: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[dict[str, Any]]:
        return await self._compat_aread(queries.get_messages, thread_id, channel, checkpoint_id, full, before, limit)

    def stop_run(self, thread_id: str) -> bool:
        """Stop a thread's run, in any process, and return whether it had one.

        The run raises `RunStoppedError` before its next node, and None as input resumes it.
        """
        return self._compat_call(admin.stop_run, thread_id)

    async def astop_run(self, thread_id: str) -> bool:
        return await self._compat_acall(admin.stop_run, thread_id)

    def lock_thread(self, thread_id: str, *, timeout: float | None = 60.0, lease: float = 10.0) -> ThreadLock:
        """Keep other holders, in any process, out of a thread.

        Waits up to `timeout` seconds, or for ever with None. The lock frees itself `lease` seconds after
        its holder dies or freezes, and that holder's later writes raise `LockLostError`.
        """
        return ThreadLock(self._compat.db, thread_id, timeout, lease)

    def alock_thread(self, thread_id: str, *, timeout: float | None = 60.0, lease: float = 10.0) -> AsyncThreadLock:
        return AsyncThreadLock(self._compat.db, thread_id, timeout, lease)

    def apply_retention(
        self,
        *,
        keep_last: int | None = None,
        idle_for: timedelta | None = None,
        metadata: Mapping[str, Any] | None = None,
        thread_ids: Sequence[str] | None = None,
        spare_interrupted: bool = True,
        spare_pinned: bool = True,
        dry_run: bool = False,
    ) -> Removed:
        """Delete threads that have been idle for `idle_for`, and prune the rest to their `keep_last` checkpoints.

        `metadata` and `thread_ids` narrow the threads. No kept checkpoint's state changes. A running thread is never
        deleted, nor by default one that waits or is pinned. The result's `thread_ids` are those that were deleted.
        """
        return self._compat_call(
            admin.apply_retention, keep_last, idle_for, metadata, thread_ids, spare_interrupted, spare_pinned, dry_run
        )

    async def aapply_retention(
        self,
        *,
        keep_last: int | None = None,
        idle_for: timedelta | None = None,
        metadata: Mapping[str, Any] | None = None,
        thread_ids: Sequence[str] | None = None,
        spare_interrupted: bool = True,
        spare_pinned: bool = True,
        dry_run: bool = False,
    ) -> Removed:
        return await self._compat_acall(
            admin.apply_retention, keep_last, idle_for, metadata, thread_ids, spare_interrupted, spare_pinned, dry_run
        )

    def erase_threads(
        self, *, metadata: Mapping[str, Any], others: Others | None = None, dry_run: bool = False, rewrite: bool = True
    ) -> Erased:
        """Delete each thread that has this metadata, and return a list of their ids, with `notes` on what is left.

        If the person took part in somebody else's thread, it is refused until `others` is "keep" or "erase".

        On SQLite it then rewrites the file, while writers wait, and empties the WAL. Without `rewrite` it zeroes the
        free pages in short batches instead, which can leave fragments. Repeat a call that was interrupted.
        """
        return self._compat_call(admin.erase_threads, metadata, others, dry_run, rewrite)

    async def aerase_threads(
        self, *, metadata: Mapping[str, Any], others: Others | None = None, dry_run: bool = False, rewrite: bool = True
    ) -> Erased:
        return await self._compat_acall(admin.erase_threads, metadata, others, dry_run, rewrite)

    def redact_metadata(self, *, dry_run: bool = False) -> Redacted:
        """Put a digest in place of each secret in stored metadata, and remove the keys of `exclude_metadata`.

        On SQLite it then rewrites the file, while writers wait, and empties the WAL.
        """
        return self._compat_call(admin.redact_metadata, dry_run)

    async def aredact_metadata(self, *, dry_run: bool = False) -> Redacted:
        return await self._compat_acall(admin.redact_metadata, dry_run)

    def reclaim_space(self) -> int:
        """Give free space back to the disk, and return how many bytes. Writers wait until it ends."""
        return self._compat_call(admin.reclaim_space)

    async def areclaim_space(self) -> int:
        return await self._compat_acall(admin.reclaim_space)

    def stats(self, *, top: int = 10) -> Stats:
        """Totals, with the `top` largest threads and channels. It scans every table."""
        return self._compat_call(admin.stats, top)

    async def astats(self, *, top: int = 10) -> Stats:
        return await self._compat_aread(admin.stats, top)

    def verify(self, thread_ids: Sequence[str] | None = None, *, list_unchecked: bool = True) -> builtins.list[Finding]:
        """Damage and leftovers in these threads, or in all. It changes nothing.

        Values that this saver cannot read are counted in findings of the kind "unchecked", so an empty list means
        that all was read. `list_unchecked=False` leaves those out.
        """
        return self._compat_call(admin.verify, thread_ids, list_unchecked)

    async def averify(
        self, thread_ids: Sequence[str] | None = None, *, list_unchecked: bool = True
    ) -> builtins.list[Finding]:
        return await self._compat_aread(admin.verify, thread_ids, list_unchecked)
