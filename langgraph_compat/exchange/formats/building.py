"""The checkpoints of an imported thread."""

import time
from typing import Any

from langgraph_compat.exchange.formats import fields
from langgraph_compat.exchange.formats.stored import IMPORT_VERSION
from langgraph_compat.wire import codec, ids
from langgraph_compat.wire.records import Address, Checkpoint, CheckpointRecord, Metadata, Value
from langgraph_compat.wire.session_marks import IMPORT_MARK, channel_of, spell_text


def channel_for(key: str) -> str:
    return channel_of(spell_text(key))


def clamped(text: str) -> int:
    """A file's time, to the microsecond, as one for an id. A graph cannot go on from an id in the future."""
    return min(max(fields.nanoseconds(text) or 0, 0), time.time_ns()) // 1000 * 1000


class Builder:
    """Takes a thread's checkpoints oldest first."""

    def __init__(self, thread_id: str, format_name: str) -> None:
        self._thread_id, self._format_name = thread_id, format_name
        self.records: list[CheckpointRecord] = []
        self._checkpoints: list[Checkpoint] = []

    def add(self, state: dict[str, Any], unix_ns: int, mark: Metadata, parent: int | None = None) -> Checkpoint:
        """`parent` is the position of an earlier checkpoint."""
        step = len(self.records)
        checkpoint_id = ids.mint(unix_ns, self.records[-1].address.checkpoint_id if step else None)
        before = Checkpoint({}, {}) if parent is None else self._checkpoints[parent]
        values: dict[str, Value] = {
            channel_for(key): codec.NULL if value is None else codec.dump("msgpack", value)
            for key, value in state.items()
        }
        changed = sorted(name for name, value in values.items() if before.channel_values.get(name) != value)
        versions = {name: before.channel_versions.get(name) for name in values}
        stored_fields = {
            "v": 4,
            "id": checkpoint_id,
            "ts": fields.utc_text(unix_ns, "+00:00"),
            "channel_values": None,
            "channel_versions": versions | dict.fromkeys(changed, f"{step + 1:032}.0.0"),
            "versions_seen": {},
            "updated_channels": changed,
        }
        metadata: Metadata = {"source": "update", "step": step, "parents": {}}
        metadata[IMPORT_MARK] = {"version": IMPORT_VERSION, "format": self._format_name, **mark}
        parent_id = None if parent is None else before.id
        self._checkpoints.append(checkpoint := Checkpoint(stored_fields, values))
        self.records.append(
            CheckpointRecord(Address(self._thread_id, "", checkpoint_id), parent_id, checkpoint, metadata)
        )
        return checkpoint
