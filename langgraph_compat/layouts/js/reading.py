"""JS rows as the records that Python would have stored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_compat._util import LRUCache
from langgraph_compat.backends.delta_history import Ancestor, ChannelHistory, follow
from langgraph_compat.db import remnants
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.js import bookkeeping, checkpoints, renaming
from langgraph_compat.layouts.js.bookkeeping import opened
from langgraph_compat.layouts.js.checkpoints import OnChannelLoss
from langgraph_compat.layouts.js.hints import Hints, hints_of, is_factory
from langgraph_compat.layouts.js.resolvers import DatabaseResolver
from langgraph_compat.layouts.js.stock.agents import Agent, agent_losses
from langgraph_compat.layouts.js.stock.recognition import names_an_agent
from langgraph_compat.layouts.js.task_matching import StepTasks, task_losses
from langgraph_compat.layouts.js.to_python import value_to_python
from langgraph_compat.serde.arguments import is_run, parents_in
from langgraph_compat.wire import codec, json_codec
from langgraph_compat.wire.language import Language, PerLanguage, language_of
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import Address, Checkpoint, CheckpointRecord


def python_record(
    thread: DatabaseResolver,
    record: CheckpointRecord,
    names: PerLanguage[str] | None,
    version_form: Language,
    on_loss: OnChannelLoss,
) -> CheckpointRecord:
    record = opened(record)
    assert isinstance(record.checkpoint, Checkpoint)
    namespace = record.address.namespace.removeprefix(bookkeeping.UNPLACED)
    writes, metadata = record.writes, record.metadata
    if not (names := names or thread.names_of(record)):
        naming = thread.naming(record)
    else:
        step = thread.step_of(record, names)
        naming = step.naming
        renamed = renaming.renamed_writes(thread, step, writes, "python")
        for channel, reason in task_losses(step, writes, renamed.unknown_tasks):
            on_loss(channel, reason)
        namespace, writes = names.python, renamed.writes
        metadata = renaming.renamed_metadata(thread, metadata, names, "python")
    for channel, reason in agent_losses(naming, record.checkpoint, record.writes, "python"):
        on_loss(channel, reason)
    checkpoint = checkpoints.with_defaults_versioned(naming.checkpoint(record.checkpoint, "python"), on_loss)
    writes = naming.writes(checkpoints.without_relayed_answer(writes, namespace), "python")
    return CheckpointRecord(
        record.address._replace(namespace=namespace),
        record.parent_id,
        checkpoints.translated_checkpoint(checkpoint, "python", on_loss, version_form=version_form),
        naming.metadata(metadata, "python"),
        checkpoints.translated_writes(writes, "python", on_loss),
    )


def python_history(
    thread: DatabaseResolver,
    address: Address,
    names: PerLanguage[str] | None,
    channels: Sequence[str],
    on_loss: OnChannelLoss,
) -> dict[str, ChannelHistory]:
    """NamedTask ids stay as stored: a replay uses only the values and their order."""
    if thread.conn.backend.js_saver_stores_task_paths:
        read = partial(thread.rows.history, address, channels, checkpoints.refuse_to_open)
    else:
        read = partial(_history_by_task_path, thread, address, names, channels)
    found = remnants.checked(thread.conn, address, read)
    step = names and thread.step(names, address.checkpoint_id)
    if step and isinstance(agent := step.naming, Agent):
        found = {
            channel: ChannelHistory(
                tuple(agent.replayed(channel, value) for value in seed),
                [write._replace(value=codec.as_serialized(agent.replayed(channel, write.value))) for write in writes],
            )
            for channel, (seed, writes) in found.items()
        }
    return {
        channel: ChannelHistory(
            tuple(filter(None, (value_to_python(channel, value, partial(on_loss, channel)) for value in seed))),
            list(checkpoints.translated_writes(writes, "python", on_loss)),
        )
        for channel, (seed, writes) in found.items()
    }


def _history_by_task_path(
    thread: DatabaseResolver, address: Address, names: PerLanguage[str] | None, channels: Sequence[str]
) -> dict[str, ChannelHistory]:
    """The JS SQLite saver stores no task paths, so the order of parallel writes has to be worked out."""
    older = thread.records(address.namespace, address.checkpoint_id)

    @cache
    def load(checkpoint_id: str) -> CheckpointRecord | None:
        # Ancestors come in descending order, unless a clock ran behind.
        found = next(older, None) if checkpoint_id < address.checkpoint_id else None
        if found is None or found.address.checkpoint_id != checkpoint_id:
            found = thread.rows.get(address.thread_id, address.namespace, checkpoint_id)
        return found and _wanted_part(thread, opened(found), names, channels)

    def ancestor(channel: str, checkpoint_id: str) -> Ancestor | None:
        if (record := load(checkpoint_id)) is None:
            return None
        assert isinstance(record.checkpoint, Checkpoint)
        values = record.checkpoint.channel_values
        return Ancestor(
            record.parent_id,
            (values[channel],) if channel in values else (),
            [write for write in record.writes if write.channel == channel],
            json_codec.render(record.metadata),
        )

    return {channel: follow(address, channel, partial(ancestor, channel)) for channel in channels}


def _wanted_part(
    thread: DatabaseResolver, record: CheckpointRecord, names: PerLanguage[str] | None, channels: Sequence[str]
) -> CheckpointRecord:
    assert isinstance(record.checkpoint, Checkpoint)
    writes = tuple(write for write in record.writes if write.channel in channels)
    if names and len({write.task_id for write in writes}) > 1 and not all(write.task_path for write in writes):
        writes = renaming.renamed_writes(thread, thread.step_of(record, names), writes, "python").writes
    values = {name: value for name, value in record.checkpoint.channel_values.items() if name in channels}
    return replace(record, checkpoint=Checkpoint({}, values), writes=writes)


class JsReader:
    """One per saver, made when it first meets a row that is or may be in JS form."""

    def __init__(self, version_form: Language, graph: Any, accept_loss: bool) -> None:
        self._version_form = version_form
        self._graph = graph
        self._accept_loss = accept_loss
        self._steps = LRUCache[Address, StepTasks](256)
        # Checkpoints that were read with a loss, which must not be stored again as if nothing happened.
        self._lossy = LRUCache[tuple[str, str], Losses](256)
        # LangGraph can swallow a subgraph's error, so the next write of the same run repeats it.
        self.refusals = LRUCache[tuple[str, str], RefusedError](256)
        if not is_factory(graph):
            _ = self.hints

    @cached_property
    def hints(self) -> Hints:
        return hints_of(self._graph)

    def thread(self, conn: Connection, thread_id: str, config: RunnableConfig | None) -> DatabaseResolver:
        for_agent = names_an_agent((config or {}).get("metadata"))
        return DatabaseResolver(conn, thread_id, self.hints, self._steps, for_agent)

    def find(
        self, conn: Connection, address: Address, config: RunnableConfig | None
    ) -> tuple[CheckpointRecord | None, PerLanguage[str] | None]:
        """The JS record of a subgraph that `address` names as Python does. An empty id means the latest."""
        thread = self.thread(conn, address.thread_id, config)
        namespace, names = thread.locate(address.namespace, parents_in(config))
        record = thread.rows.get(address.thread_id, namespace, address.checkpoint_id or None)
        thread.remember()
        return (record, names) if record and language_of(record) == "js" else (None, None)

    def translated(
        self,
        conn: Connection,
        record: CheckpointRecord,
        config: RunnableConfig | None = None,
        names: PerLanguage[str] | None = None,
        on_loss: OnChannelLoss = lambda *_: None,
    ) -> CheckpointRecord:
        thread = self.thread(conn, record.address.thread_id, config)
        translated = python_record(thread, record, names, self._version_form, on_loss)
        thread.remember()
        return translated

    def to_continue(
        self, db: Database, record: CheckpointRecord, names: PerLanguage[str] | None, config: RunnableConfig
    ) -> CheckpointRecord:
        """`translated`, for a checkpoint that a write may build on."""
        thread_id, namespace, checkpoint_id = record.address
        running = is_run(config)
        if running and not namespace:
            self.refusals.pop((thread_id, checkpoint_id))
        self._lossy.set((thread_id, checkpoint_id), losses := Losses(thread_id))
        translated = db.read(partial(self.translated, record=record, config=config, names=names, on_loss=losses.add))
        if running:
            self.refuse(losses, "Python")
        return translated

    def history(
        self, db: Database, address: Address, channels: Sequence[str], config: RunnableConfig
    ) -> dict[str, ChannelHistory]:
        losses = Losses(address.thread_id)

        def read(conn: Connection) -> dict[str, ChannelHistory]:
            thread = self.thread(conn, address.thread_id, config)
            namespace, names = thread.locate(address.namespace, parents_in(config))
            return python_history(thread, address._replace(namespace=namespace), names, channels, losses.add)

        found = db.snapshot(read)
        if is_run(config):
            self.refuse(losses, "Python")
        return found

    def check_unharmed(self, thread_id: str, checkpoint_id: str | None) -> None:
        if checkpoint_id and (losses := self._lossy.get((thread_id, str(checkpoint_id)))):
            self.refuse(losses, "Python")

    def refuse(self, losses: Losses, reader: str) -> None:
        if losses and not self._accept_loss:
            raise losses.refusal(reader, "To go on all the same, pass accept_loss=True to the saver.")
