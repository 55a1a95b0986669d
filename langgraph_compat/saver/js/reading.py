"""JS rows as the records that Python would have stored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from langgraph_compat.saver.js.thread import StoredThread
from langgraph_compat.storage.rows import Ancestor, ChannelHistory, follow
from langgraph_compat.wire import jsontext
from langgraph_compat.wire.js import checkpoints, extras, renaming
from langgraph_compat.wire.js.checkpoints import OnChannelLoss, opened
from langgraph_compat.wire.js.language import Both, Language
from langgraph_compat.wire.js.losses import task_losses
from langgraph_compat.wire.js.to_python import value_to_python
from langgraph_compat.wire.records import Address, Checkpoint, CheckpointRecord


def python_record(
    thread: StoredThread,
    record: CheckpointRecord,
    names: Both[str] | None,
    version_form: Language,
    on_loss: OnChannelLoss,
) -> CheckpointRecord:
    record = opened(record)
    assert isinstance(record.checkpoint, Checkpoint)
    namespace = record.address.namespace.removeprefix(extras.UNPLACED)
    writes, metadata = record.writes, record.metadata
    if names := names or thread.names_of(record):
        step = thread.step_of(record, names)
        renamed = renaming.renamed_writes(thread, step, writes, "python")
        for channel, reason in task_losses(step, writes, renamed.unknown_tasks):
            on_loss(channel, reason)
        namespace, writes = names.python, renamed.writes
        metadata = renaming.renamed_metadata(thread, metadata, names, "python")
    return CheckpointRecord(
        record.address._replace(namespace=namespace),
        record.parent_id,
        checkpoints.translated_checkpoint(record.checkpoint, "python", on_loss, version_form=version_form),
        metadata,
        checkpoints.translated_writes(checkpoints.without_relayed_answer(writes, namespace), "python", on_loss),
    )


def python_history(
    thread: StoredThread, address: Address, names: Both[str] | None, channels: Sequence[str], on_loss: OnChannelLoss
) -> dict[str, ChannelHistory]:
    """Task ids stay as stored: a replay uses only the values and their order."""
    if thread.link.tables.postgres:
        found = thread.rows.history(address, channels, checkpoints.refuse_to_open)
    else:
        found = _history_by_task_path(thread, address, names, channels)
    return {
        channel: ChannelHistory(
            tuple(filter(None, (value_to_python(channel, value, partial(on_loss, channel)) for value in seed))),
            list(checkpoints.translated_writes(writes, "python", on_loss)),
        )
        for channel, (seed, writes) in found.items()
    }


def _history_by_task_path(
    thread: StoredThread, address: Address, names: Both[str] | None, channels: Sequence[str]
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
            jsontext.render(record.metadata),
        )

    return {channel: follow(address, channel, partial(ancestor, channel)) for channel in channels}


def _wanted_part(
    thread: StoredThread, record: CheckpointRecord, names: Both[str] | None, channels: Sequence[str]
) -> CheckpointRecord:
    assert isinstance(record.checkpoint, Checkpoint)
    writes = tuple(write for write in record.writes if write.channel in channels)
    if names and len({write.task_id for write in writes}) > 1 and not all(write.task_path for write in writes):
        writes = renaming.renamed_writes(thread, thread.step_of(record, names), writes, "python").writes
    values = {name: value for name, value in record.checkpoint.channel_values.items() if name in channels}
    return replace(record, checkpoint=Checkpoint({}, values), writes=writes)
