"""Whole threads in SQLite, where each checkpoint is one value."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from langgraph_compat.backends.bulk import (
    SENDS,
    BulkReader,
    BulkWriter,
    EncodeValue,
    Lose,
    TableRows,
    with_values_apart,
)
from langgraph_compat.db.rows import serialized_of
from langgraph_compat.db.sql import Row
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.records import TASKS, Checkpoint, CheckpointRecord, Serialized, Value

_ENCRYPTED_SENDS = "encrypted Sends in a checkpoint of a format below 4, which SQLite savers would not find"


class SqliteBulkReader(BulkReader):
    def checkpoints(self, page: list[Row], split: bool) -> Iterator[Checkpoint | Serialized]:
        for row in page:
            stored = serialized_of(row[3], row[4])
            yield sqlite_document.split(stored) if split or stored.tag in sqlite_document.CONTAINER_TAGS else stored


class SqliteBulkWriter(BulkWriter):
    def shaped(self, record: CheckpointRecord, is_js: bool) -> CheckpointRecord:
        if self.encodes_each_value:
            record = with_values_apart(record)
        if isinstance(checkpoint := record.checkpoint, Serialized):
            return record
        if checkpoint.v < 4 and self._inherited_sends(record) and SENDS not in checkpoint.fields:
            self.lose(TASKS, _ENCRYPTED_SENDS)
        if not self._is_one_value(checkpoint):
            return record
        tags = {value.tag for value in checkpoint.channel_values.values() if isinstance(value, Serialized)}
        joined = sqlite_document.join(checkpoint, js=is_js or tags == {"json"})  # the first Python savers wrote JSON
        if joined.tag == sqlite_document.CONTAINER_TAG:
            return record
        return CheckpointRecord(record.address, record.parent_id, joined, record.metadata, record.writes)

    def _is_one_value(self, checkpoint: Checkpoint) -> bool:
        """The compact layout leaves a checkpoint's fields unencrypted, so it cannot take one with Sends among them."""
        return not self.encodes_each_value or (self.recoding.hides and bool(checkpoint.fields.get(SENDS)))

    def rows(self, record: CheckpointRecord, encode: EncodeValue) -> TableRows:
        if self.recoding.hides:
            if isinstance(record.checkpoint, Serialized) or self._is_one_value(record.checkpoint):
                record = replace(record, checkpoint=self.recoding.sealed_checkpoint(record.checkpoint))
            self._refuse_plain_sends(record)
        if isinstance(checkpoint := record.checkpoint, Checkpoint):
            self.needs_our_saver |= not self.encodes_each_value
            values: dict[str, Value] = {
                channel: encode(channel, codec.as_serialized(value))
                for channel, value in checkpoint.channel_values.items()
            }
            joined = sqlite_document.join_container(Checkpoint(checkpoint.fields, values))
            record = CheckpointRecord(record.address, record.parent_id, joined, record.metadata)
        return {"checkpoints": [self.backend.rows_of(record)[0]]}

    @staticmethod
    def would_split(whole: Checkpoint | Serialized) -> bool:
        return False

    @staticmethod
    def values_for_js(checkpoint: Checkpoint, lose: Lose) -> dict[str, Value]:
        return dict(checkpoint.channel_values)

    @staticmethod
    def placeholder_fields() -> dict[str, Any]:
        return {"channel_values": None}
