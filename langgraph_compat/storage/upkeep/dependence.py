"""Which ancestors a checkpoint's state is read from, and so must outlive it."""

from collections.abc import Iterable
from typing import NamedTuple

from langgraph_compat.storage.upkeep.outline import Outline
from langgraph_compat.wire import codec, whole
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.records import DELTA_COUNTERS, TASKS, Address, CheckpointRecord, Stored

# Channels that only schedule nodes. They are often empty, and are never rebuilt from writes.
SCHEDULING = ("branch:", "join:", "start:", "__")


class Shape(NamedTuple):
    """What a checkpoint stores. For one that is encrypted whole, only `counted` is known."""

    is_known: bool
    # Channels that LangGraph itself lists as rebuilt from ancestors' writes.
    counted: frozenset[str]
    versioned: frozenset[str] = frozenset()
    valued: frozenset[str] = frozenset()
    snapshots: frozenset[str] = frozenset()
    # Before format 4, a checkpoint's Sends are its parent's writes.
    borrows_sends: bool = False


def shape_of(record: CheckpointRecord) -> Shape:
    counters = record.metadata.get(DELTA_COUNTERS)
    counted = frozenset(counters if isinstance(counters, dict) else ())
    checkpoint = whole.split(record.checkpoint)
    if isinstance(checkpoint, Stored):
        return Shape(False, counted)
    values = checkpoint.channel_values
    snapshots = frozenset(name for name, value in values.items() if codec.is_delta_snapshot(tree.peek(value)))
    return Shape(True, counted, frozenset(checkpoint.channel_versions), frozenset(values), snapshots, checkpoint.v < 4)


class Dependence:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._shapes: dict[Address, Shape] = {}
        self._rebuilt: dict[tuple[Address, str], bool] = {}

    def shape(self, address: Address) -> Shape:
        if address not in self._shapes:
            self.note(self._outline.records([address]))
        return self._shapes.get(address, Shape(False, frozenset()))

    def note(self, records: Iterable[CheckpointRecord]) -> None:
        self._shapes.update((record.address, shape_of(record)) for record in records)

    def _parent(self, address: Address) -> Address | None:
        parent = self._outline.checkpoints[address].parent
        return parent if parent in self._outline.checkpoints else None

    def reason_to_keep_parent(self, address: Address, *, for_sends: bool = True) -> str | None:
        """The channel whose value here would change if the parent were deleted."""
        if (parent := self._parent(address)) is None:
            return None
        shape = self.shape(address)
        if for_sends and shape.borrows_sends and TASKS in self._outline.writes[parent]:
            return TASKS
        if not shape.is_known:
            return min(shape.counted, default=None)
        empty = sorted(name for name in shape.versioned - shape.valued if not name.startswith(SCHEDULING))
        return next((name for name in empty if self._is_rebuilt(address, name)), None)

    def _is_rebuilt(self, address: Address, channel: str) -> bool:
        """Whether an empty channel is rebuilt from ancestors, or was simply cleared.

        LangGraph asks for the history of any empty reducer channel, listed or not. What gives one away
        is a write that the next checkpoint does not hold a value for, or a snapshot.
        """
        walked: dict[Address, None] = {}
        while (answer := self._rebuilt.get((address, channel))) is None and address not in walked:
            walked[address] = None
            shape, parent = self.shape(address), self._parent(address)
            if channel in shape.counted:
                answer = True
            elif parent is None or channel not in shape.versioned:
                answer = False
            elif channel in self._outline.writes[parent] or channel in self.shape(parent).snapshots:
                answer = True
            elif channel in self.shape(parent).valued:
                answer = False
            else:
                address = parent
                continue
            break
        self._rebuilt.update(((visited, channel), bool(answer)) for visited in walked)
        return bool(answer)

    def with_ancestors(self, addresses: Iterable[Address]) -> set[Address]:
        """These checkpoints, and every ancestor that their state is read from.

        An ancestor's own Sends are no reason to keep its parent, or a thread of Sends could never be pruned.
        """
        wanted = set(addresses)
        kept, unchecked = set(wanted), list(wanted)
        while unchecked:
            parent = self._parent(address := unchecked.pop())
            if parent is None or parent in kept:
                continue
            if self.reason_to_keep_parent(address, for_sends=address in wanted):
                kept.add(parent)
                unchecked.append(parent)
        return kept
