"""Columns of a row to the records of `wire`, and back."""

from collections.abc import Sequence

from langgraph_compat.db.sql import Row
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import json_codec
from langgraph_compat.wire.records import Address, Metadata, Serialized, Write


def in_order(writes: Sequence[Write]) -> tuple[Write, ...]:
    """Sorted here, since a database's collation would order task paths differently from LangGraph."""
    return tuple(sorted(writes)) if len(writes) > 1 else tuple(writes)


def write_of(task_path: str, task_id: str, idx: int, channel: str, tag: str, data: bytes | str | None) -> Write:
    return Write(task_path, task_id, idx, channel, serialized_of(tag, data))


def serialized_of(tag: str | None, data: bytes | str | None) -> Serialized:
    # SQLite keeps whatever type it was given, and LangGraph.js has given it text.
    return Serialized(tag or "", data if isinstance(data, bytes) else (data or "").encode())


def metadata_of(document: bytes | str | None) -> Metadata:
    metadata = None if document is None else json_codec.parse(document)
    if not isinstance(metadata, dict | None):
        raise DamagedDataError("A checkpoint's metadata is not a JSON object. Restore the row from a backup.")
    return metadata or {}


def write_rows(address: Address, writes: Sequence[Write]) -> list[Row]:
    return [(*address, *write[:4], *write.value) for write in writes]
