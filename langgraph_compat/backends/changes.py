"""The data that a write hands to a backend, and the builder that makes it from a live checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from langgraph_compat.db.connection import Connection
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    PieceId,
    Serialized,
    Version,
    Write,
)

if TYPE_CHECKING:
    from langgraph_compat.db.schema import SchemaState


class StaleError(Exception):
    """The stored rows are not those that a write counted on. Nothing was stored; send it again in full."""


class Fence(NamedTuple):
    """The claim that a run must still have when a write of it is stored."""

    slot: str
    token: str
    # The tables in which it was made.
    schema: "SchemaState"


class Put(NamedTuple):
    """One call of `put`, with its arguments checked."""

    address: Address
    parent_id: str | None
    checkpoint: dict[str, Any]
    metadata: Metadata
    new_versions: Mapping[str, Version]
    config: Any
    # Whether a running graph calls, as opposed to `update_state` or a script.
    is_run: bool
    # Whether that run stores only its last checkpoint, as with durability="exit".
    skips_steps: bool = False
    fence: Fence | None = None
    # Whether the run has seen the thread exist, so that a thread with no checkpoint has been deleted under it.
    needs_thread: bool = False
    # For a run that could not claim its thread: no other writer may have added a checkpoint after the parent.
    must_be_latest: bool = False


@dataclass(slots=True)
class Pieces:
    """The compact pieces that some values consist of."""

    # The pieces that must be stored already. A top piece vouches for all below it.
    old: set[PieceId] = field(default_factory=set)
    new: dict[PieceId, bytes] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Change:
    """A checkpoint or a task's writes, with what must hold in the transaction that stores them."""

    address: Address
    record: CheckpointRecord | None = None
    writes: Sequence[Write] = ()
    # Whether the writes replace stored ones of the same task and index. Otherwise those stay.
    replaces: bool = False
    pieces: Pieces = field(default_factory=Pieces)
    # The token of the thread's lock, if the writer believes that it holds one.
    holder: str | None = None
    fence: Fence | None = None
    needs_parent: bool = False
    # What the backend's own `Builder` adds for its `store`.
    details: Any = None
    # A backend with one writer may store it in another caller's transaction, under its own caller's context.
    context: Context = field(default_factory=copy_context)
    is_taken: bool = False
    is_committed: bool = False


class Encoder(Protocol):
    """Turns the live values of one write into bytes. Each layout has its own."""

    # Whether a primitive may stay in a checkpoint's JSON, where no serializer sees it.
    inlines: bool

    def whole(self, checkpoint: dict[str, Any]) -> Checkpoint | Serialized:
        """A checkpoint as one value."""

    def apart(self, checkpoint: dict[str, Any], inline: Collection[str], left_out: Collection[str]) -> Checkpoint:
        """A checkpoint with each value encoded by itself, but for the channels that are `inline` or `left_out`."""

    def is_snapshot(self, value: Any) -> bool:
        """Whether it is a DeltaChannel's snapshot."""

    def matches(self, conn: Connection, channel: str, stored: Serialized, values: Mapping[str, Any]) -> bool:
        """Whether a checkpoint with these live `values` may share a channel's stored value."""


class Builder:
    """Fills in the `Change` of a put. This one stores each checkpoint as one value.

    A saver keeps its builder, so a subclass can remember what it has read and stored.
    """

    def build(self, change: Change, put: Put, encoder: Encoder) -> None:
        """Fill in `change` with no read and no lock. Raises `StaleError` if that cannot be done."""
        change.record = CheckpointRecord(change.address, put.parent_id, encoder.whole(put.checkpoint), put.metadata)

    def build_after_reading(
        self, conn: Connection, change: Change, put: Put, encoder: Encoder, replaced: CheckpointRecord | None
    ) -> None:
        """`build`, while the thread's other writers are kept out. `replaced` is the stored checkpoint of that id."""
        self.build(change, put, encoder)

    def note_stored(self, put: Put, change: Change) -> None:
        """The change is committed."""

    def note_read(self, record: CheckpointRecord, live: Mapping[str, Any]) -> None:
        """A put may build on this checkpoint."""

    def forget(self, thread_id: str) -> None:
        """Drop all that is remembered of a thread."""
