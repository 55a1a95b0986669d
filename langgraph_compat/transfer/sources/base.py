"""What a copy asks of a source that is not a database with LangGraph's usual tables."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from langgraph_compat.wire import codec
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    TASKS,
    Address,
    Checkpoint,
    CheckpointRecord,
    ThreadItem,
    Write,
    updates_in,
)


@dataclass
class SourceThread:
    # The items are in the order of `read_thread`, and are empty if the source has no such thread.
    items: list[ThreadItem]
    # What would make the copy behave differently from the source. It needs `accept_loss`.
    losses: Losses
    # What the source does not hold or cannot give, as phrases that name no thread.
    notes: list[str] = field(default_factory=list)

    def uncount_lost_writes(self) -> None:
        """Take a `DeltaChannel`'s deleted writes out of LangGraph's counters, and note it. Parents must come first.

        The source goes on without those writes. Our saver would take counters that include them for damage.
        """
        lost: dict[Address, dict[str, int]] = {}
        for place, record in enumerate(self.items):
            if not isinstance(record, CheckpointRecord) or not isinstance(record.checkpoint, Checkpoint):
                continue
            counters = record.metadata.get(DELTA_COUNTERS)
            counted = (
                {name: updates_in(record.metadata, name) for name in counters} if isinstance(counters, dict) else {}
            )
            inherited = lost.get(record.address._replace(checkpoint_id=record.parent_id or ""), counted)
            lost[record.address] = gone = {
                name: min(count, counted[name])
                for name, count in inherited.items()
                if count and counted.get(name) and name not in record.checkpoint.channel_values
            }
            if gone and isinstance(counters, dict):
                left = {name: [counted[name] - count, *counters[name][1:]] for name, count in gone.items()}
                self.items[place] = replace(record, metadata=record.metadata | {DELTA_COUNTERS: counters | left})
                self.notes += (
                    f"the source had deleted the writes of a DeltaChannel, {name!r}, which lacks them there as "
                    "in the copy"
                    for name in gone
                )


def with_sends(checkpoint: Checkpoint, applied: Iterable[Write], thread: SourceThread) -> Checkpoint:
    """The checkpoint with its Sends, which before format 4 are only in its parent's writes."""
    sends = [write.value for write in applied if write.channel == TASKS]
    if checkpoint.v >= 4 or not sends:
        return checkpoint
    if not all(codec.is_readable(send.tag) for send in sends):
        thread.losses.add(TASKS, "encrypted Sends of a format below 4; finish the run, or give the saver as the source")
        return checkpoint
    return Checkpoint(checkpoint.fields | {"pending_sends": list(map(codec.load, sends))}, checkpoint.channel_values)


class Source(ABC):
    # Names the source in messages.
    description: str

    @abstractmethod
    def thread_ids(self) -> Iterable[str]: ...

    @abstractmethod
    def has_thread(self, thread_id: str) -> bool: ...

    @abstractmethod
    def read(self, thread_id: str) -> SourceThread:
        """Raises `RefusedError`, `DamagedDataError` or `SerializationError` for a fault of this thread alone."""
