"""The Sends of a checkpoint before format 4.

SQLite keeps them in its `pending_sends`, and Postgres only as writes of its parent. A record that travels
has the first form. It lacks the key if the Sends cannot be read, as encrypted ones cannot.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from langgraph_compat.wire import codec
from langgraph_compat.wire.records import TASKS, Checkpoint, CheckpointRecord, Serialized

_KEY = "pending_sends"
_DIFFERENT = (
    "a checkpoint of a format below 4 whose Sends are not those that its parent wrote, which is where "
    "Postgres savers look for them"
)
_UNREADABLE = "encrypted Sends in a checkpoint of a format below 4, which SQLite savers would not find"


def _loaded(sends: Iterable[Serialized]) -> list[Any]:
    return [codec.load(send) for send in sends]


def has_sends(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.fields.get(_KEY))


class SendPlacer:
    """For writing. Give it a thread's records with parents first."""

    def __init__(self, on_parent: bool, lose: Callable[[str, str], None]) -> None:
        self._on_parent, self._lose = on_parent, lose
        self._written: dict[tuple[str, str | None], list[Serialized]] = {}

    def placed(self, record: CheckpointRecord) -> CheckpointRecord:
        """The record as it will be read back."""
        checkpoint, namespace = record.checkpoint, record.address.namespace
        if isinstance(checkpoint, Serialized) or checkpoint.v >= 4:
            return record
        if own := [write.value for write in record.writes if write.channel == TASKS]:
            self._written[namespace, record.address.checkpoint_id] = own
        inherited = self._written.get((namespace, record.parent_id), [])
        if _KEY not in checkpoint.fields:
            if inherited and not self._on_parent:
                self._lose(TASKS, _UNREADABLE)
            return record
        sends = checkpoint.fields[_KEY] or []
        if not self._on_parent or sends == _loaded(inherited):
            return record
        if inherited:
            self._lose(TASKS, _DIFFERENT)
            return replace(record, checkpoint=_with_fields(checkpoint, {_KEY: sends or _loaded(inherited)}))
        # The parent is gone, so the Sends take the form that LangGraph gives them when it reads this format.
        versions = {**checkpoint.channel_versions, TASKS: max(checkpoint.channel_versions.values(), default=1)}
        is_json = any(type(value) is Serialized and value.tag == "json" for value in checkpoint.channel_values.values())
        values = {**checkpoint.channel_values, TASKS: codec.dump("json" if is_json else "msgpack", sends)}
        fields = {**checkpoint.fields, _KEY: [], "channel_versions": versions}
        return replace(record, checkpoint=Checkpoint(fields, values))

    def as_serialized(self, record: CheckpointRecord) -> CheckpointRecord:
        """A placed record without the Sends that Postgres finds through its parent."""
        checkpoint = record.checkpoint
        if isinstance(checkpoint, Serialized) or not (sends := checkpoint.fields.get(_KEY)) or checkpoint.v >= 4:
            return record
        if sends != _loaded(self._written.get((record.address.namespace, record.parent_id), [])):
            return record
        return replace(record, checkpoint=_with_fields(checkpoint, {_KEY: []}))


def _with_fields(checkpoint: Checkpoint, changes: dict[str, Any]) -> Checkpoint:
    return Checkpoint(checkpoint.fields | changes, checkpoint.channel_values)
