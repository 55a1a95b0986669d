"""The Sends of a checkpoint before format 4.

SQLite keeps them in its `pending_sends`, and Postgres only as writes of its parent. A record that travels
has the first form. It lacks the key if the Sends cannot be read, as encrypted ones cannot.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from sqlalchemy import select

from langgraph_compat.storage import compacting, sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import in_order, write_of
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire import codec
from langgraph_compat.wire.records import TASKS, Checkpoint, CheckpointRecord, Stored, Write

_KEY = "pending_sends"
_DIFFERENT = (
    "a checkpoint of a format below 4 whose Sends are not those that its parent wrote, which is where "
    "Postgres savers look for them"
)
_UNREADABLE = "encrypted Sends in a checkpoint of a format below 4, which SQLite savers would not find"


def _loaded(sends: Iterable[Stored]) -> list[Any]:
    return [codec.load(send) for send in sends]


def has_sends(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.fields.get(_KEY))


def _send_writes(tables: Tables) -> Any:
    row = tables.writes.c
    statement = select(row.checkpoint_ns, row.checkpoint_id, *sql.write_columns(tables))
    return statement.where(sql.in_thread(tables.writes), row.channel == sql.constant(f"'{TASKS}'"))


class ParentSends:
    """For reading from Postgres. It asks the database only if it meets an old checkpoint."""

    def __init__(self, link: Link, thread_id: str) -> None:
        self._link, self._thread_id = link, thread_id
        self._writes: dict[tuple[str, str], list[Write]] | None = None

    def gathered(self, record: CheckpointRecord) -> CheckpointRecord:
        checkpoint = record.checkpoint
        if isinstance(checkpoint, Stored) or checkpoint.v >= 4 or not record.parent_id or checkpoint.fields.get(_KEY):
            return record
        if self._writes is None:
            self._writes = defaultdict(list)
            for row in self._link.run(_send_writes, thread=self._thread_id):
                self._writes[row[:2]].append(write_of(*row[2:]))
        stored = [w.value for w in in_order(self._writes.get((record.address.namespace, record.parent_id), []))]
        if not stored:
            return record
        sends = list(map(compacting.Expander(self._link, self._thread_id, stored), stored))
        fields = dict(checkpoint.fields)
        if all(codec.is_readable(send.tag) for send in sends):
            fields[_KEY] = _loaded(sends)
        else:
            fields.pop(_KEY, None)
        return replace(record, checkpoint=Checkpoint(fields, checkpoint.channel_values))


class SendPlacer:
    """For writing. Give it a thread's records with parents first."""

    def __init__(self, postgres: bool, lose: Callable[[str, str], None]) -> None:
        self._postgres, self._lose = postgres, lose
        self._written: dict[tuple[str, str | None], list[Stored]] = {}

    def placed(self, record: CheckpointRecord) -> CheckpointRecord:
        """The record as it will be read back."""
        checkpoint, namespace = record.checkpoint, record.address.namespace
        if isinstance(checkpoint, Stored) or checkpoint.v >= 4:
            return record
        if own := [write.value for write in record.writes if write.channel == TASKS]:
            self._written[namespace, record.address.checkpoint_id] = own
        inherited = self._written.get((namespace, record.parent_id), [])
        if _KEY not in checkpoint.fields:
            if inherited and not self._postgres:
                self._lose(TASKS, _UNREADABLE)
            return record
        sends = checkpoint.fields[_KEY] or []
        if not self._postgres or sends == _loaded(inherited):
            return record
        if inherited:
            self._lose(TASKS, _DIFFERENT)
            return replace(record, checkpoint=_with_fields(checkpoint, {_KEY: sends or _loaded(inherited)}))
        # The parent is gone, so the Sends take the form that LangGraph gives them when it reads this format.
        versions = {**checkpoint.channel_versions, TASKS: max(checkpoint.channel_versions.values(), default=1)}
        is_json = any(type(value) is Stored and value.tag == "json" for value in checkpoint.channel_values.values())
        values = {**checkpoint.channel_values, TASKS: codec.dump("json" if is_json else "msgpack", sends)}
        fields = {**checkpoint.fields, _KEY: [], "channel_versions": versions}
        return replace(record, checkpoint=Checkpoint(fields, values))

    def as_stored(self, record: CheckpointRecord) -> CheckpointRecord:
        """A placed record without the Sends that Postgres finds through its parent."""
        checkpoint = record.checkpoint
        if isinstance(checkpoint, Stored) or not (sends := checkpoint.fields.get(_KEY)) or checkpoint.v >= 4:
            return record
        if sends != _loaded(self._written.get((record.address.namespace, record.parent_id), [])):
            return record
        return replace(record, checkpoint=_with_fields(checkpoint, {_KEY: []}))


def _with_fields(checkpoint: Checkpoint, changes: dict[str, Any]) -> Checkpoint:
    return Checkpoint(checkpoint.fields | changes, checkpoint.channel_values)
