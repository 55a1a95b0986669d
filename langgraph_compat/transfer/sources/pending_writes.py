"""Giving the writes that another saver listed the task paths and indices by which our tables order them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.layouts.js.hints import Hints
from langgraph_compat.layouts.js.naming import Naming
from langgraph_compat.layouts.js.task_ids import inputs_of
from langgraph_compat.layouts.js.task_matching import StepTasks
from langgraph_compat.transfer.sources.known_savers import Position
from langgraph_compat.wire.language import PerLanguage
from langgraph_compat.wire.records import SPECIAL_WRITE_INDEX, CheckpointRecord, Write


def as_stored(writes: Sequence[Write], positions: Collection[Position]) -> tuple[Write, ...] | None:
    """The writes with their stored paths and indices, or None unless the positions match exactly these writes."""
    free = defaultdict[tuple[str, str], list[Position]](list)
    for position in sorted(positions, reverse=True):
        free[position.task_id, position.channel].append(position)
    if Counter((write.task_id, write.channel) for write in writes) != {key: len(at) for key, at in free.items()}:
        return None
    if len({(position.task_id, position.idx) for position in positions}) < len(positions):
        return None
    places = (free[write.task_id, write.channel].pop() for write in writes)
    return tuple(w._replace(task_path=at.task_path, idx=at.idx) for w, at in zip(writes, places, strict=True))


def derived(record: CheckpointRecord, hints: Hints) -> tuple[Write, ...]:
    """The writes with paths worked out. A task's id is a hash of its path, so each possible task is tried."""
    paths: dict[str, str] = {}
    with suppress(DamagedDataError):  # a custom serializer's bytes
        namespace = record.address.namespace
        step = StepTasks(inputs_of(record, Naming({}, {})), PerLanguage(namespace, namespace), hints)
        step.match(step.inputs.writers, "python")
        paths = {task_id: step.path_of(task_id, "python") for task_id in step.inputs.writers}
    counts = Counter[str]()
    writes: dict[tuple[str, int], Write] = {}
    for write in record.writes:
        if (idx := SPECIAL_WRITE_INDEX.get(write.channel)) is None:
            idx = counts[write.task_id]
            counts[write.task_id] += 1
        # A saver that only appends has each interrupt of a task, and the last one stands.
        writes[write.task_id, idx] = write._replace(task_path=paths.get(write.task_id, ""), idx=idx)
    return tuple(writes.values())


def in_listed_order(record: CheckpointRecord, replayed: Collection[str]) -> CheckpointRecord:
    """The record, with numbered paths if its own would reorder the writes to a channel that is rebuilt from them.

    Some savers list writes by task id. Their users have seen the value that this order gives, so it must stay.
    """
    by_channel = defaultdict[str, list[Write]](list)
    for write in record.writes:
        if write.channel in replayed:
            by_channel[write.channel].append(write)
    if all(writes == sorted(writes) for writes in by_channel.values()):
        return record
    numbered = (write._replace(task_path=f"{place:010d}") for place, write in enumerate(record.writes))
    return replace(record, writes=tuple(numbered))
