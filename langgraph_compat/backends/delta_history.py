"""Walking from a checkpoint back to a DeltaChannel's last snapshot, and noticing a gap on the way."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from langgraph_compat.db.rows import in_order, metadata_of
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire.records import DELTA_COUNTERS, STUB, Address, Metadata, Value, Write, updates_in


class Ancestor(NamedTuple):
    """One step of the walk from a checkpoint towards a channel's last stored value."""

    parent_id: str | None
    # Empty, or the channel's value at this checkpoint.
    seed: tuple[Value, ...]
    writes: list[Write]
    metadata: bytes | str | None


class ChannelHistory(NamedTuple):
    """A channel's last stored value, if any, and the writes since, oldest first."""

    seed: tuple[Value, ...]
    writes: list[Write]


class Doubtful(ChannelHistory):
    """A history that passed a link at which `skips_history` holds."""


def _cut(address: Address, channel: str, source: str) -> DamagedDataError:
    return DamagedDataError(
        f"Channel {channel!r} of {address} is built from the writes of {source}. Restore the thread from a backup."
    )


def counters_in(metadata: Metadata, channel: str) -> tuple[int, int]:
    """LangGraph's counts since a DeltaChannel's last snapshot: the steps that wrote it, and all steps."""
    match metadata.get(DELTA_COUNTERS):
        case dict(counters):
            match counters.get(channel):
                case [int(updates), int(steps)]:
                    return updates, steps
    return 0, 0


def _was_never_written(metadata: Metadata, channel: str) -> bool:
    """LangGraph's count of steps starts again at a snapshot, so one that covers the whole thread rules any out."""
    return isinstance(step := metadata.get("step"), int) and counters_in(metadata, channel) == (0, step + 2)


def _step_of(task_id: str) -> str:
    """The tasks of a checkpoint's own step share one answer. Those of `durability="exit"` name their step."""
    if task_id.startswith("ffffffff-"):
        return task_id if task_id.startswith("ffffffff-ffff") else task_id[:18]
    return task_id[:8] if task_id.startswith(("0000", "-")) else ""


def skips_history(child: Metadata, parent: Metadata | None, writers: Iterable[str], channel: str) -> bool:
    """Whether the counters show a snapshot or a write between the two that the parent does not hold."""
    step, before = child.get("step"), -2 if parent is None else parent.get("step")
    if not (isinstance(step, int) and isinstance(before, int)) or step - before < 2:
        return False
    (updates, steps), (earlier_updates, earlier_steps) = counters_in(child, channel), counters_in(parent or {}, channel)
    # A copy has the counters of its original, and the next step number.
    if steps < step - before and steps - earlier_steps < step - before - (child.get("source") == "fork"):
        return True
    if isinstance(folded := (parent or {}).get(STUB), dict) and isinstance(folded.get(channel), int):
        earlier_updates = folded[channel] - 1
    return updates - earlier_updates > len(set(map(_step_of, writers)))


def follow(address: Address, channel: str, step: Callable[[str], Ancestor | None]) -> ChannelHistory:
    """Collect a channel's history by stepping from a checkpoint's parent to its last stored value."""
    walked: dict[str, Ancestor] = {}
    last = step(address.checkpoint_id)
    metadata, is_doubtful = metadata_of(last and last.metadata), False
    while last is not None:
        parent_id, updates = last.parent_id, updates_in(metadata, channel)
        if parent_id == address.checkpoint_id or parent_id in walked:
            if _was_never_written(metadata, channel):
                break
            raise _cut(address, channel, f"its ancestors, but checkpoint {parent_id!r} is stored as its own ancestor")
        if parent_id is None or (parent := step(parent_id)) is None:
            if updates:
                source = "an ancestor" if parent_id is None else f"checkpoint {parent_id!r}"
                raise _cut(address, channel, f"{source}, which is gone")
            is_doubtful |= STUB not in metadata and skips_history(metadata, None, (), channel)
            break
        earlier = metadata_of(parent.metadata)
        if not parent.writes and updates > updates_in(earlier, channel):
            raise _cut(address, channel, f"checkpoint {parent_id!r}, and they are missing")
        if parent.seed and parent.seed[0] is True and counters_in(metadata, channel) != (0, 0):
            # Postgres's mark for a snapshot, with no blob.
            raise _cut(address, channel, f"checkpoint {parent_id!r}, whose snapshot is missing")
        is_doubtful |= skips_history(metadata, earlier, (write.task_id for write in parent.writes), channel)
        walked[parent_id] = last = parent
        metadata = earlier
        if parent.seed:
            break
    oldest_first = list(reversed(walked.values()))
    writes = [write for ancestor in oldest_first for write in in_order(ancestor.writes)]
    return (Doubtful if is_doubtful else ChannelHistory)(oldest_first[0].seed if oldest_first else (), writes)
