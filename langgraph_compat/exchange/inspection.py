"""One checkpoint as plain JSON, for people and scripts to read. No stored class is imported or built."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NoReturn

from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.exchange.archive_lines import value_json
from langgraph_compat.exchange.tagged import to_json
from langgraph_compat.storage import compacting, transcript_rows
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import Query
from langgraph_compat.storage.store import rows
from langgraph_compat.storage.transfer.reading import opened
from langgraph_compat.wire import codec
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    ERROR,
    INTERRUPT,
    UNFINISHED_WRITES,
    Address,
    Checkpoint,
    CheckpointRecord,
    Stored,
    Value,
    Write,
)


def readable(value: Value) -> Any:
    """The value in the archive's tagged JSON, or `$opaque` if only the user's serializer can read it."""
    described = value_json(value)
    return described.get("value", {"$opaque": described})


@dataclass
class Waiting:
    """What keeps a checkpoint's tasks from finishing."""

    interrupts: list[dict[str, Any]] = field(default_factory=list)
    errors: list[dict[str, Any]] = field(default_factory=list)


def waiting_at(record: CheckpointRecord) -> Waiting:
    waiting, tasks = Waiting(), defaultdict[str, list[Write]](list)
    for write in record.writes:
        tasks[write.task_id].append(write)
    for task_id, writes in tasks.items():
        for write in writes if all(write.channel in UNFINISHED_WRITES for write in writes) else ():
            if write.channel == ERROR:
                waiting.errors.append({"task_id": task_id, "error": readable(write.value)})
            elif write.channel == INTERRUPT:
                value = readable(write.value)
                listed = value if isinstance(value, list) else [value]
                waiting.interrupts += [{"task_id": task_id, **_interrupt(item)} for item in listed]
    return waiting


def _interrupt(item: Any) -> dict[str, Any]:
    match item:
        case {"$object": {"data": {"value": value} as fields}} | ({"value": value} as fields):
            return {"id": fields.get("id"), "value": value}
    return {"id": None, "value": item}


def find(link: Link, thread_id: str, namespace: str | None, checkpoint_id: str | None) -> CheckpointRecord:
    """The checkpoint with this id in any namespace, or without an id the latest."""
    if checkpoint_id is None:
        records = rows(link).newest(thread_id, namespace or "", None, 1)
    else:
        records = rows(link).load(rows(link).find(Query(thread_id, namespace, checkpoint_id), None, 2)[0])
    if len(records) > 1:
        raise InvalidInputError(f"Several namespaces have a checkpoint {checkpoint_id!r}. Choose one with --namespace.")
    if not records:
        wanted = "" if checkpoint_id is None else f" {checkpoint_id!r}"
        inside = f" in namespace {namespace!r}" if namespace else ""
        raise InvalidInputError(
            f"Thread {thread_id!r} has no checkpoint{wanted}{inside}. `langgraph-compat history` lists them."
        )
    return opened(compacting.expand(link, records)[0])


def describe(link: Link, thread_id: str, namespace: str | None, checkpoint_id: str | None) -> dict[str, Any]:
    record = find(link, thread_id, namespace, checkpoint_id)
    checkpoint, waiting = record.checkpoint, waiting_at(record)
    is_open = isinstance(checkpoint, Checkpoint)
    return {
        **record.address._asdict(),
        "parent_id": record.parent_id,
        "time": checkpoint.ts if isinstance(checkpoint, Checkpoint) else None,
        "metadata": to_json(record.metadata),
        "values": channel_values(link, record) if is_open else None,
        "writes": [{"task_id": w.task_id, "channel": w.channel, "value": readable(w.value)} for w in record.writes],
        "interrupts": waiting.interrupts,
        "errors": waiting.errors,
    }


def _sealed(checkpoint: Stored) -> NoReturn:
    raise RefusedError(
        f"A checkpoint is stored in one piece as {checkpoint.tag!r}, which only your serializer can open. "
        "Read it in Python, with `SQLSaver(..., serde=...)`."
    )


def channel_values(link: Link, record: CheckpointRecord) -> dict[str, Any]:
    """Each channel's value. A transcript shows as its messages, and a DeltaChannel as `$delta`."""
    checkpoint, address = record.checkpoint, record.address
    if isinstance(checkpoint, Stored):
        _sealed(checkpoint)
    values = {channel: _resolved(link, address, value) for channel, value in checkpoint.channel_values.items()}
    counters = record.metadata.get(DELTA_COUNTERS)
    deltas = [name for name in counters if name not in values] if isinstance(counters, dict) else []
    for channel, (seed, writes) in (rows(link).history(address, deltas, _sealed) if deltas else {}).items():
        stored = [*seed, *(write.value for write in writes)]
        expand = compacting.Expander(link, address.thread_id, stored)
        parts = [_resolved(link, address, expand(value) if isinstance(value, Stored) else value) for value in stored]
        if parts:  # only the graph's reducer can fold them into one value
            values[channel] = {"$delta": {"snapshot": parts[0] if seed else None, "writes": parts[len(seed) :]}}
    return dict(sorted(values.items()))


def _resolved(link: Link, address: Address, value: Value) -> Any:
    if codec.is_delta_snapshot(value):
        return readable(value).get("$snapshot")
    if not link.has_extra_tables or (pointer := codec.transcript_ref(value)) is None:
        return readable(value)
    return [readable(entry.value) for entry in transcript_rows.resolved(link, *address[:2], *pointer)]
