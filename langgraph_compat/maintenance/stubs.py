"""Checkpoints with no state, which a prune leaves where it needs only a row's writes."""

from typing import TYPE_CHECKING, NamedTuple

from langgraph_compat.backends.changes import Change
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import CompatError
from langgraph_compat.layouts.base import layout_of
from langgraph_compat.maintenance import carried_writes
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    CheckpointRecord,
    Cipher,
    Metadata,
    Serialized,
)

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer


class Addition(NamedTuple):
    """A stub that holds writes. It is stored before the checkpoints that it stands for are deleted."""

    stub: CheckpointRecord
    # Each channel's writes, in order and not yet encrypted.
    writes: list[tuple[str, Serialized]]
    cipher: Cipher | None
    # The checkpoint that takes the stub as its parent, if any.
    child: Address | None = None


def store(conn: Connection, addition: Addition) -> None:
    """Call it inside a transaction that excludes the thread's writers."""
    stub, writes, cipher, child = addition
    change = Change(stub.address, stub)
    encode = layout_of(conn, stub.address.thread_id).encoder(change.pieces, cipher)
    change.writes = [carried_writes.numbered(n, name, encode(name, value)) for n, (name, value) in enumerate(writes, 1)]
    change.pieces.old -= change.pieces.new.keys()
    conn.backend.store(change)
    if child is not None:
        conn.backend.before_losing_parent([child])
        carried_writes.link(conn, child, stub.address)


def stub_like(
    record: CheckpointRecord, address: Address, metadata: Metadata, serializer: "Serializer | None"
) -> CheckpointRecord | None:
    """A stub in the stored form of `record`. None if only a serializer that is not at hand writes that form."""
    stored = record.checkpoint
    is_container = isinstance(stored, Serialized) and stored.tag in sqlite_document.CONTAINER_TAGS
    # A custom serializer may put its own bytes under LangGraph's tags.
    is_custom = serializer is not None and not serializer.has_stock_bytes and not is_container
    opened = stored if is_custom else sqlite_document.split(stored)
    is_sealed = isinstance(opened, Serialized)
    if isinstance(opened, Serialized):
        if serializer is None:
            return None
        try:
            opened = serializer.open(opened, record.address)
        except CompatError:
            return None
    fields = {**opened.fields, "id": address.checkpoint_id, "channel_versions": {}, "versions_seen": {}}
    fields |= {name: [] for name in ("pending_sends", "updated_channels") if name in fields}
    empty: Checkpoint | Serialized = Checkpoint(fields, {})
    if is_sealed and serializer is not None:
        empty = serializer.dumps_checkpoint({**fields, "channel_values": {}}, address)
    elif is_container:
        empty = sqlite_document.join_container(Checkpoint(fields, {}), is_compact=True)
    elif isinstance(stored, Serialized):
        empty = sqlite_document.join(empty, js=stored.tag == "json")
    return CheckpointRecord(address, None, empty, metadata)
