"""Rows under the names that LangGraph.js will look for, whatever order they arrive in.

A JS name can be worked out only once the checkpoint that it descends from is stored, and LangGraph may
store that checkpoint last. So early rows are committed under their Python names, and renamed in the
transaction that stores what they waited for. Every function here runs under the thread's write lock.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from langgraph_compat.saver.form import Plan
from langgraph_compat.saver.js.thread import StoredThread
from langgraph_compat.storage import js_rows
from langgraph_compat.storage.rows import Needs, write_rows
from langgraph_compat.wire import whole
from langgraph_compat.wire.js import commands, extras, renaming
from langgraph_compat.wire.js.checkpoints import OnChannelLoss, opened
from langgraph_compat.wire.js.language import Both
from langgraph_compat.wire.js.losses import task_losses
from langgraph_compat.wire.js.outline import parents_of
from langgraph_compat.wire.js.steps import Step, is_call_path
from langgraph_compat.wire.records import DELTA_COUNTERS, INTERRUPT, Address, Checkpoint, CheckpointRecord, Write

Placed: TypeAlias = tuple[CheckpointRecord, Both[str]]


class Writer:
    """Takes records whose values are already JSON. `on_loss` hears of tasks that kept their Python id."""

    def __init__(self, thread: StoredThread, parents: Mapping[str, str], on_loss: OnChannelLoss) -> None:
        self._thread, self._link = thread, thread.link
        self._parents = parents
        self._on_loss = on_loss

    def put(self, address: Address, plan: Plan, needs: Needs) -> None:
        namespace, names = self._thread.locate(address.namespace, self._parents)
        moved = self._move(names) if names and namespace else []

        def store(record: CheckpointRecord) -> None:
            self._store(record, names, needs)
            if names:
                self._settle_all([(record, names), *moved, *self._move_below(address.checkpoint_id)])

        plan(self._link, address._replace(namespace=namespace), store)

    def put_writes(self, address: Address, writes: tuple[Write, ...], replaces: bool, needs: Needs) -> None:
        namespace, names = self._thread.locate(address.namespace, self._parents)
        address = address._replace(namespace=namespace)
        step = names and self._thread.step(names, address.checkpoint_id)
        if not (names and step):
            self._thread.rows.put_writes(address, writes, replaces, needs)
            return
        self._thread.rows.put_writes(address, self._renamed(step, writes), replaces, needs)
        if any(map(commands.is_goto, writes)) and (record := self._thread.rows.get(*address)):
            self._thread.step_of(record, names)
            checkpoint = opened(record).checkpoint
            assert isinstance(checkpoint, Checkpoint)
            self._store(replace(record, checkpoint=commands.with_gotos(checkpoint, record.writes)), None, Needs())
            self._settle_all(self._move_below(address.checkpoint_id))
            self._settle(address, names)
        elif any(write.channel == INTERRUPT and is_call_path(write.task_path) for write in writes):
            self._settle(address, names)  # Its caller may have reported the same interrupt first.

    def _store(self, record: CheckpointRecord, names: Both[str] | None, needs: Needs) -> None:
        if names:
            metadata = renaming.renamed_metadata(self._thread, record.metadata, names, "js")
            record = replace(record, metadata=metadata)
        if not self._link.tables.postgres:
            record = replace(record, checkpoint=whole.join(record.checkpoint, js=True))
        self._thread.rows.put(record, needs)

    def _move_below(self, checkpoint_id: str) -> list[Placed]:
        """Move the subgraphs that descend from this checkpoint, outer ones first."""
        waiting = {
            namespace.removeprefix(extras.UNPLACED): parents_of(metadata)
            for namespace, metadata in js_rows.unplaced(self._link, self._thread.thread_id, checkpoint_id)
            if checkpoint_id in parents_of(metadata).values()
        }
        moved = []
        for namespace in sorted(waiting, key=len):
            if names := self._thread.locate(namespace, waiting[namespace])[1]:
                moved += self._move(names)
        return moved

    def _move(self, names: Both[str]) -> list[Placed]:
        thread_id, moved = self._thread.thread_id, []
        checkpoint_ids = js_rows.checkpoint_ids(self._link, thread_id, extras.UNPLACED + names.python)
        for checkpoint_id in checkpoint_ids:
            old = Address(thread_id, extras.UNPLACED + names.python, checkpoint_id)
            new = old._replace(namespace=names.js)
            self._link.insert("writes", write_rows(new, js_rows.writes_at(self._link, old)))
            if record := self._thread.rows.get(*old):
                moved.append((replace(record, address=new), names))
                self._store(*moved[-1], Needs())
        if checkpoint_ids:
            js_rows.delete_namespace(self._link, thread_id, extras.UNPLACED + names.python)
        return moved

    def _settle_all(self, placed: list[Placed]) -> None:
        # Inner ones first: an outer task's interrupt takes its id from theirs.
        for record, names in reversed(placed):
            self._settle(record.address, names)
            self._rank_parent(record, names)

    def _settle(self, address: Address, names: Both[str]) -> None:
        """Rename the writes that came before their checkpoint."""
        if (writes := js_rows.writes_at(self._link, address)) and (
            step := self._thread.reload(names, address.checkpoint_id)
        ):
            self._rewrite(address, writes, self._renamed(step, writes))

    def _rank_parent(self, record: CheckpointRecord, names: Both[str]) -> None:
        channels = record.metadata.get(DELTA_COUNTERS)
        if self._link.tables.postgres or not channels or record.parent_id is None:
            return
        address = record.address._replace(checkpoint_id=record.parent_id)
        stored = js_rows.writes_at(self._link, address)
        channels = {*channels, *extras.ranked_channels(stored)}  # An earlier fork may replay others.
        writers = {write.task_id for write in stored if write.channel in channels}
        if len(writers) > 1 and (step := self._thread.step(names, record.parent_id)):
            self._rewrite(address, stored, extras.ranked(self._renamed(step, extras.unranked(stored)), channels))

    def _rewrite(self, address: Address, old: tuple[Write, ...], new: tuple[Write, ...]) -> None:
        if old != new:
            js_rows.replace_writes(self._link, address, new)

    def _renamed(self, step: Step, writes: tuple[Write, ...]) -> tuple[Write, ...]:
        renamed = renaming.renamed_writes(self._thread, step, writes, "js")
        # In a StateGraph, a node or Send is unknown only until the Command that started it is stored.
        hopeless = [
            write
            for write in writes
            if is_call_path(write.task_path) or step.known(write.task_id) or not step.is_state_graph
        ]
        for channel, reason in task_losses(step, hopeless, renamed.unknown_tasks):
            self._on_loss(channel, reason)
        return renamed.writes
