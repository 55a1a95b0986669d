"""Writing live checkpoints in JS form."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig

from langgraph_compat.backends.base import Preconditions
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import write_rows
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.layouts.base import Layout
from langgraph_compat.layouts.js import bookkeeping, checkpoints, renaming, resolvers
from langgraph_compat.layouts.js.bookkeeping import opened
from langgraph_compat.layouts.js.checkpoints import OnChannelLoss
from langgraph_compat.layouts.js.reading import JsReader
from langgraph_compat.layouts.js.resolvers import DatabaseResolver
from langgraph_compat.layouts.js.stock import recognition
from langgraph_compat.layouts.js.stock.differences import EDITS
from langgraph_compat.layouts.js.task_matching import StepTasks, is_call_path, task_losses
from langgraph_compat.layouts.js.to_js import value_to_js
from langgraph_compat.layouts.js.to_python import value_to_python
from langgraph_compat.layouts.python.writer import CheckpointWriter, Plan, Put, WriteAttempt, replaces_stored
from langgraph_compat.serde import upstream
from langgraph_compat.serde.arguments import is_run, parents_in
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.language import TRACE, PerLanguage
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    INTERRUPT,
    Address,
    Checkpoint,
    CheckpointRecord,
    Serialized,
    Value,
    Write,
    parents_of,
)

# Rows under the names that LangGraph.js will look for, whatever order they arrive in.
#
# A JS name can be worked out only once the checkpoint that it descends from is stored, and LangGraph may
# store that checkpoint last. So early rows are committed under their Python names, and renamed in the
# transaction that stores what they waited for. Every function here runs under the thread's write lock.

Placed: TypeAlias = tuple[CheckpointRecord, PerLanguage[str]]


class RowPlacer:
    """Takes records whose values are already JSON. `on_loss` hears of tasks that kept their Python id."""

    def __init__(self, thread: DatabaseResolver, parents: Mapping[str, str], on_loss: OnChannelLoss) -> None:
        self._thread, self._conn = thread, thread.conn
        self._parents = parents
        self._on_loss = on_loss

    def put(self, address: Address, plan: Plan, preconditions: Preconditions) -> None:
        namespace, names = self._thread.locate(address.namespace, self._parents)
        moved = self._move(names) if names and namespace else []

        def insert(record: CheckpointRecord) -> None:
            self._insert(record, names, preconditions)
            if names:
                self._settle_all([(record, names), *moved, *self._move_below(address.checkpoint_id)])

        plan(self._conn, address._replace(namespace=namespace), insert)

    def put_writes(
        self, address: Address, writes: tuple[Write, ...], replaces: bool, preconditions: Preconditions
    ) -> None:
        namespace, names = self._thread.locate(address.namespace, self._parents)
        address = address._replace(namespace=namespace)
        step = names and self._thread.step(names, address.checkpoint_id)
        if not (names and step):
            self._thread.rows.put_writes(address, writes, replaces, preconditions)
            return
        self._thread.rows.put_writes(address, self._renamed(step, writes), replaces, preconditions)
        if any(map(bookkeeping.is_goto, writes)) and (record := self._thread.rows.get(*address)):
            self._thread.step_of(record, names)
            checkpoint = opened(record).checkpoint
            assert isinstance(checkpoint, Checkpoint)
            self._insert(
                replace(record, checkpoint=bookkeeping.with_gotos(checkpoint, record.writes)), None, Preconditions()
            )
            self._settle_all(self._move_below(address.checkpoint_id))
            self._settle(address, names)
        elif any(write.channel == INTERRUPT and is_call_path(write.task_path) for write in writes):
            self._settle(address, names)  # Its caller may have reported the same interrupt first.

    def _insert(self, record: CheckpointRecord, names: PerLanguage[str] | None, preconditions: Preconditions) -> None:
        if names:
            metadata = renaming.renamed_metadata(self._thread, record.metadata, names, "js")
            record = replace(record, metadata=metadata)
        if not self._conn.backend.stores_blobs_separately:
            record = replace(record, checkpoint=sqlite_document.join(record.checkpoint, js=True))
        self._thread.rows.put(record, preconditions)

    def _move_below(self, checkpoint_id: str) -> list[Placed]:
        """Move the subgraphs that descend from this checkpoint, outer ones first."""
        waiting = {
            namespace.removeprefix(bookkeeping.UNPLACED): parents_of(metadata)
            for namespace, metadata in resolvers.unplaced(self._conn, self._thread.thread_id, checkpoint_id)
            if checkpoint_id in parents_of(metadata).values()
        }
        moved = []
        for namespace in sorted(waiting, key=len):
            if names := self._thread.locate(namespace, waiting[namespace])[1]:
                moved += self._move(names)
        return moved

    def _move(self, names: PerLanguage[str]) -> list[Placed]:
        thread_id, moved = self._thread.thread_id, []
        checkpoint_ids = resolvers.checkpoint_ids(self._conn, thread_id, bookkeeping.UNPLACED + names.python)
        for checkpoint_id in checkpoint_ids:
            old = Address(thread_id, bookkeeping.UNPLACED + names.python, checkpoint_id)
            new = old._replace(namespace=names.js)
            self._conn.insert("writes", write_rows(new, self._conn.backend.writes_at(old)))
            if record := self._thread.rows.get(*old):
                moved.append((replace(record, address=new), names))
                self._insert(*moved[-1], Preconditions())
        if checkpoint_ids:
            resolvers.delete_namespace(self._conn, thread_id, bookkeeping.UNPLACED + names.python)
        return moved

    def _settle_all(self, placed: list[Placed]) -> None:
        # Inner ones first: an outer task's interrupt takes its id from theirs.
        for record, names in reversed(placed):
            self._settle(record.address, names)
            self._rank_parent(record, names)

    def _settle(self, address: Address, names: PerLanguage[str]) -> None:
        """Rename the writes that came before their checkpoint."""
        if (writes := self._conn.backend.writes_at(address)) and (
            step := self._thread.reload(names, address.checkpoint_id)
        ):
            self._rewrite(address, writes, self._renamed(step, writes))

    def _rank_parent(self, record: CheckpointRecord, names: PerLanguage[str]) -> None:
        channels = record.metadata.get(DELTA_COUNTERS)
        if self._conn.backend.js_saver_stores_task_paths or not channels or record.parent_id is None:
            return
        address = record.address._replace(checkpoint_id=record.parent_id)
        stored = self._conn.backend.writes_at(address)
        channels = {*channels, *bookkeeping.ranked_channels(stored)}  # An earlier fork may replay others.
        writers = {write.task_id for write in stored if write.channel in channels}
        if len(writers) > 1 and (step := self._thread.step(names, record.parent_id)):
            self._rewrite(
                address, stored, bookkeeping.ranked(self._renamed(step, bookkeeping.unranked(stored)), channels)
            )

    def _rewrite(self, address: Address, old: tuple[Write, ...], new: tuple[Write, ...]) -> None:
        if old != new:
            resolvers.replace_writes(self._conn, address, new)

    def _renamed(self, step: StepTasks, writes: tuple[Write, ...]) -> tuple[Write, ...]:
        renamed = renaming.renamed_writes(self._thread, step, writes, "js")
        # In a StateGraph, a node or Send is unknown only until the Command that started it is stored.
        hopeless = [
            write
            for write in writes
            if is_call_path(write.task_path) or step.known(write.task_id) or not step.is_state_graph
        ]
        for channel, reason in task_losses(step, hopeless, renamed.unknown_tasks):
            self._on_loss(channel, reason)
        return step.naming.writes(renamed.writes, "js")


_READER = "LangGraph.js"


def _with_agents_names(put: Put) -> Put:
    """Channels are renamed before the put is planned, since the plan looks up their blobs. Values follow later."""
    # The stored metadata may exclude the key that names the agent.
    metadata = {**(put.config.get("metadata") or {}), **put.metadata}
    is_agent = recognition.python_evidence(put.checkpoint["channel_versions"], metadata) is not False
    naming = recognition.naming_for(put.checkpoint, is_agent, None)
    fields, values = naming.named(put.checkpoint, put.checkpoint["channel_values"], "js")
    return put._replace(
        checkpoint=fields | {"channel_values": values}, new_versions=naming.keyed(put.new_versions, "js")
    )


class JsWriter(CheckpointWriter):
    def __init__(self, layout: Layout, db: Database, serializer: Serializer, reader: JsReader) -> None:
        if serializer.cipher is not None:
            raise InvalidInputError(
                'LangGraph.js cannot read encrypted values, so layout="js" takes no EncryptedSerializer. '
                "Choose another layout."
            )
        super().__init__(layout, db, serializer)
        self._reader, self._inlines = reader, False

    def _readable(self, conn: Connection, thread_id: str, channel: str, blob: Serialized) -> Serialized:
        return value_to_python(channel, blob, lambda _: None) or codec.NULL

    def put(self, put: Put) -> None:
        if put.checkpoint.get("pending_sends"):
            raise RefusedError(
                f'{put.address} has the `pending_sends` of a format below 4, which layout="js" cannot store. '
                "Upgrade LangGraph to 0.5 or later."
            )

        def send(attempt: WriteAttempt) -> None:
            losses = Losses(put.address.thread_id)
            metadata = checkpoints.metadata_to_js(put.metadata, losses.add)
            self._reader.refuse(losses, _READER)
            numbered = put._replace(checkpoint=checkpoints.translated_versions(put.checkpoint, "js"), metadata=metadata)
            plan = self._plan(_with_agents_names(numbered), attempt)
            self._commit(
                put.address,
                put.config,
                lambda placer: placer.put(put.address, plan, attempt.preconditions),
                put.metadata,
            )

        self._reader.check_unharmed(put.address.thread_id, put.config["configurable"].get("checkpoint_id"))
        with self._repeating_refusals(put.address, put.config):
            self._write(put.address, put.parent_id, send)

    def _encoded(
        self, put: Put, checkpoint: dict[str, Any], in_blobs: set[str], shared: Collection[str], attempt: WriteAttempt
    ) -> Checkpoint:
        values, losses = dict[str, Value](), Losses(put.address.thread_id)
        for channel, value in checkpoint["channel_values"].items():
            if type(value) in (upstream.TranscriptWrite, upstream.TranscriptRef):
                raise RefusedError(
                    f"Channel {channel!r} of {put.address} is a TranscriptChannel, which LangGraph.js does not "
                    'have. With layout="js", use add_messages or a DeltaChannel.'
                )
            if channel not in shared:
                values[channel] = attempt.value(channel, value)
        encoded = Checkpoint({**checkpoint, "channel_values": None}, values)
        translated = checkpoints.translated_checkpoint(encoded, "js", losses.add)
        self._reader.refuse(losses, _READER)

        def edits() -> Value:  # They may be stored already, and so not among `values`.
            return value_to_js(EDITS, attempt.value(EDITS, checkpoint["channel_values"][EDITS]), lambda _: None)

        is_agent = TRACE in translated.versions_seen
        naming = recognition.naming_for(checkpoint, is_agent, edits if EDITS in checkpoint["channel_values"] else None)
        return naming.checkpoint(translated, "js")

    def put_writes(
        self,
        address: Address,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
        config: RunnableConfig,
    ) -> None:
        def send(attempt: WriteAttempt) -> None:
            losses = Losses(address.thread_id)
            encoded = attempt.writes(writes, task_id, task_path)
            translated = checkpoints.translated_writes(encoded, "js", losses.add)
            self._reader.refuse(losses, _READER)
            replaces = replaces_stored(writes)
            self._commit(
                address,
                config,
                lambda placer: placer.put_writes(address, translated, replaces, attempt.preconditions),
                {},
            )

        self._reader.check_unharmed(address.thread_id, address.checkpoint_id)
        with self._repeating_refusals(address, config):
            self._write(address, address.checkpoint_id, send)

    def _commit(
        self, address: Address, config: RunnableConfig, change: Callable[[RowPlacer], None], metadata: dict[str, Any]
    ) -> None:
        """A task with no JS name has already run, so its writes are kept for Python before it is refused."""
        losses = Losses(address.thread_id)

        def write(conn: Connection) -> DatabaseResolver:
            thread = self._reader.thread(conn, address.thread_id, config)
            thread.rows.exclude_writers(address.thread_id)
            change(RowPlacer(thread, {**parents_of(metadata), **parents_in(config)}, losses.add))
            return thread

        self.db.write(write).remember()
        if is_run(config):
            self._reader.refuse(losses, _READER)

    @contextmanager
    def _repeating_refusals(self, address: Address, config: RunnableConfig) -> Iterator[None]:
        # Tenants can have the same thread id, so a refusal is kept under the root checkpoint of its run.
        refusals, thread_id = self._reader.refusals, address.thread_id
        try:
            yield
        except RefusedError as error:
            if address.namespace and is_run(config) and (root_id := parents_in(config).get("")):
                refusals.set((thread_id, root_id), error)
            raise
        if not address.namespace and is_run(config):
            for root_id in address.checkpoint_id, config["configurable"].get("checkpoint_id"):
                if root_id and (earlier := refusals.pop((thread_id, root_id))):
                    raise earlier
