"""Writing live checkpoints in JS form, under the names that LangGraph.js will look for.

A JS name can be worked out only once the checkpoint that it descends from is stored, and LangGraph may store that
checkpoint last. So early rows are committed under their Python names, and renamed in the transaction that stores
what they waited for. `RowPlacer` runs while the thread's other writers are kept out.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig

from langgraph_compat.backends.changes import Change, Fence, Put
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import write_rows
from langgraph_compat.errors import InvalidInputError, RefusedError, RunStoppedError
from langgraph_compat.layouts.encoder import PlainEncoder
from langgraph_compat.layouts.js import bookkeeping, checkpoints, renaming, resolvers
from langgraph_compat.layouts.js.bookkeeping import opened
from langgraph_compat.layouts.js.checkpoints import OnChannelLoss
from langgraph_compat.layouts.js.reading import JsReader
from langgraph_compat.layouts.js.resolvers import DatabaseResolver
from langgraph_compat.layouts.js.stock import recognition
from langgraph_compat.layouts.js.stock.agents import lacks, state_losses
from langgraph_compat.layouts.js.stock.differences import EDITS
from langgraph_compat.layouts.js.task_matching import StepTasks, is_call_path, task_losses
from langgraph_compat.layouts.js.to_js import value_to_js
from langgraph_compat.layouts.js.to_python import value_to_python
from langgraph_compat.layouts.writer import CheckpointWriter, release
from langgraph_compat.serde import upstream
from langgraph_compat.serde.arguments import is_run, parents_in
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire import codec
from langgraph_compat.wire.language import TRACE, PerLanguage
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    INTERRUPT,
    TASKS,
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Serialized,
    Value,
    Write,
    parents_of,
)
from langgraph_compat.wire.triggers import JS_BARRIER

Placed: TypeAlias = tuple[CheckpointRecord, PerLanguage[str]]


class RowPlacer:
    """Takes records whose values are already JSON. `on_loss` hears of tasks that kept their Python id."""

    def __init__(self, thread: DatabaseResolver, parents: Mapping[str, str], on_loss: OnChannelLoss) -> None:
        self._thread, self._conn = thread, thread.conn
        self._parents = parents
        self._on_loss = on_loss
        self._names: PerLanguage[str] | None = None
        self._moved: list[Placed] = []

    def locate(self, address: Address) -> Address:
        """The address under which a checkpoint is stored. Its subgraph's earlier rows move there first."""
        namespace, self._names = self._thread.locate(address.namespace, self._parents)
        self._moved = self._move(self._names) if self._names and namespace else []
        return address._replace(namespace=namespace)

    def put(self, change: Change) -> None:
        """For a change at the address that `locate` gave."""
        assert change.record is not None
        record, names = replace(change.record, address=change.address), self._names
        self._insert(record, names, change)
        if names:
            self._settle_all([(record, names), *self._moved, *self._move_below(record.address.checkpoint_id)])

    def put_writes(self, change: Change) -> None:
        address, writes = change.address, tuple(change.writes)
        namespace, names = self._thread.locate(address.namespace, self._parents)
        address = address._replace(namespace=namespace)
        step = names and self._thread.step(names, address.checkpoint_id)
        if not (names and step):
            self._conn.backend.store(replace(change, address=address))
            return
        self._conn.backend.store(replace(change, address=address, writes=self._renamed(step, writes)))
        if any(map(bookkeeping.is_goto, writes)) and (record := self._thread.rows.get(*address)):
            self._thread.step_of(record, names)
            checkpoint = opened(record).checkpoint
            assert isinstance(checkpoint, Checkpoint)
            self._insert(replace(record, checkpoint=bookkeeping.with_gotos(checkpoint, record.writes)), None)
            self._settle_all(self._move_below(address.checkpoint_id))
            self._settle(address, names)
        elif any(write.channel == INTERRUPT and is_call_path(write.task_path) for write in writes):
            self._settle(address, names)  # Its caller may have reported the same interrupt first.

    def _insert(self, record: CheckpointRecord, names: PerLanguage[str] | None, change: Change | None = None) -> None:
        if names:
            metadata = renaming.renamed_metadata(self._thread, record.metadata, names, "js")
            record = replace(record, metadata=metadata)
        self._conn.backend.store(replace(change or Change(record.address), record=record))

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
                self._insert(*moved[-1])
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
    """Channels are renamed before the change is built, since the builder looks up their blobs. Values follow later."""
    # The stored metadata may exclude the key that names the agent.
    metadata = {**(put.config.get("metadata") or {}), **put.metadata}
    is_agent = recognition.python_evidence(put.checkpoint["channel_versions"], metadata) is not False
    naming = recognition.naming_for(put.checkpoint, is_agent, None)
    fields, values = naming.named(put.checkpoint, put.checkpoint["channel_values"], "js")
    new_versions, versions = naming.keyed(put.new_versions, "js"), fields["channel_versions"]
    if is_agent and not values.get(TASKS) and any(lacks("js", channel) for channel in values):
        values[TASKS] = [JS_BARRIER]
        new_versions[TASKS] = versions[TASKS] = checkpoints.next_number(max(versions.values()) - 1)
    return put._replace(checkpoint=fields | {"channel_values": values}, new_versions=new_versions)


class JsEncoder(PlainEncoder):
    def __init__(self, serializer: Serializer, address: Address, reader: JsReader) -> None:
        super().__init__(serializer, address)
        self._reader, self.inlines = reader, False

    def readable(self, conn: Connection, channel: str, stored: Serialized) -> Serialized:
        return value_to_python(channel, stored, lambda _: None) or codec.NULL

    def writes(self, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str) -> Sequence[Write]:
        losses = Losses(self.address.thread_id)
        translated = checkpoints.translated_writes(super().writes(writes, task_id, task_path), "js", losses.add)
        self._reader.refuse(losses, _READER)
        return translated

    def whole(self, checkpoint: dict[str, Any]) -> Checkpoint:
        return self.apart(checkpoint, (), ())

    def apart(self, checkpoint: dict[str, Any], inline: Collection[str], left_out: Collection[str]) -> Checkpoint:
        live, losses = checkpoint["channel_values"], Losses(self.address.thread_id)
        values: dict[str, Value] = {name: self.value(name, live[name]) for name in live if name not in left_out}
        encoded = Checkpoint({**checkpoint, "channel_values": None}, values)
        translated = checkpoints.translated_checkpoint(encoded, "js", losses.add)

        def edits() -> Value:  # They may be stored already, and so not among `values`.
            return value_to_js(EDITS, self.value(EDITS, live[EDITS]), lambda _: None)

        naming = recognition.naming_for(checkpoint, TRACE in translated.versions_seen, edits if EDITS in live else None)
        for loss in state_losses(naming, translated, "js"):
            losses.add(*loss)
        self._reader.refuse(losses, _READER)
        return naming.checkpoint(translated, "js")


def _check_storable(put: Put) -> None:
    if put.checkpoint.get("pending_sends"):
        raise RefusedError(
            f'{put.address} has the `pending_sends` of a format below 4, which layout="js" cannot store. '
            "Upgrade LangGraph to 0.5 or later."
        )
    for channel, value in put.checkpoint["channel_values"].items():
        if type(value) in (upstream.TranscriptWrite, upstream.TranscriptRef):
            raise RefusedError(
                f"Channel {channel!r} of {put.address} is a TranscriptChannel, which LangGraph.js does not "
                'have. With layout="js", use add_messages or a DeltaChannel.'
            )


class JsWriter(CheckpointWriter):
    def __init__(self, db: Database, serializer: Serializer, reader: JsReader) -> None:
        if serializer.cipher is not None:
            raise InvalidInputError(
                'LangGraph.js cannot read encrypted values, so layout="js" takes no EncryptedSerializer. '
                "Choose another layout."
            )
        super().__init__(db, serializer)
        self._reader = reader

    def encoder(self, change: Change, base_id: str | None, in_full: bool) -> PlainEncoder:
        return JsEncoder(self.serializer, change.address, self._reader)

    def put(self, put: Put) -> None:
        self._reader.check_unharmed(put.address.thread_id, put.config["configurable"].get("checkpoint_id"))
        with self._repeating_refusals(put.address, put.config):
            _check_storable(put)
            metadata = checkpoints.metadata_to_js(put.metadata, (losses := Losses(put.address.thread_id)).add)
            self._reader.refuse(losses, _READER)
            numbered = checkpoints.translated_versions(put.checkpoint, "js")
            super().put(_with_agents_names(put._replace(checkpoint=numbered, metadata=metadata)))

    def put_writes(
        self,
        address: Address,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
        config: RunnableConfig,
        fence: Fence | None,
    ) -> None:
        self._reader.check_unharmed(address.thread_id, address.checkpoint_id)
        with self._repeating_refusals(address, config):
            super().put_writes(address, writes, task_id, task_path, config, fence)

    def store(self, change: Change, config: RunnableConfig) -> None:
        address, record = change.address, change.record

        def place(conn: Connection, placer: RowPlacer) -> None:
            if record is None:
                return placer.put_writes(change)
            change.address = placer.locate(address)
            placer.put(change)

        self._commit(address, config, record.metadata if record else {}, place)

    def store_after_reading(self, put: Put, change: Change, encoder: PlainEncoder, appends: dict[str, Any]) -> None:
        def place(conn: Connection, placer: RowPlacer) -> None:
            change.address = placer.locate(put.address)
            replaced = self.build_after_reading(conn, put, change, encoder)
            placer.put(change)
            release(conn, replaced, change)

        self._commit(put.address, put.config, put.metadata, place)

    def _commit(
        self,
        address: Address,
        config: RunnableConfig,
        metadata: Metadata,
        place: Callable[[Connection, RowPlacer], None],
    ) -> None:
        """A task with no JS name has already run, so its writes are kept for Python before it is refused."""
        losses = Losses(address.thread_id)

        def write(conn: Connection) -> DatabaseResolver:
            thread = self._reader.thread(conn, address.thread_id, config)
            thread.rows.exclude_writers(address.thread_id)
            place(conn, RowPlacer(thread, {**parents_of(metadata), **parents_in(config)}, losses.add))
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
            is_final = not isinstance(error, RunStoppedError)  # a lost claim refuses the root's write by itself
            if is_final and address.namespace and is_run(config) and (root_id := parents_in(config).get("")):
                refusals.set((thread_id, root_id), error)
            raise
        if not address.namespace and is_run(config):
            for root_id in address.checkpoint_id, config["configurable"].get("checkpoint_id"):
                if root_id and (earlier := refusals.pop((thread_id, root_id))):
                    raise earlier
