"""Finding a checkpoint by part of its id, and describing it in the archive's tagged JSON."""

from contextlib import suppress
from typing import Any

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.reader.thread_index import parents_in
from langgraph_compat.thread import state, tasks
from langgraph_compat.thread.thread import UNREADABLE, NotFoundError, Thread
from langgraph_compat.wire import secrets
from langgraph_compat.wire.records import Checkpoint, CheckpointRecord
from langgraph_compat.wire.tagged_json import to_json

_MOST_LISTED = 5


def _matching(thread: Thread, namespace: str | None, part: str) -> tuple[str, str] | None:
    """The namespace and id of the one checkpoint that has `part` as its id, or else in its id."""
    stored = [one for one in parents_in(thread.conn, thread.thread_id) if namespace in (None, one.namespace)]
    found = [one for one in stored if one.checkpoint_id == part]
    found = found or [one for one in stored if part and part in one.checkpoint_id]
    if len(names := sorted({one.checkpoint_id for one in found})) > 1:
        listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
        raise InvalidInputError(f"{len(names):,} checkpoints have {part!r} in their id: {listed}. Give more of the id.")
    if len(found) > 1:
        raise InvalidInputError(f"Several namespaces have a checkpoint {names[0]!r}. Choose one with --namespace.")
    return found[0][1:] if found else None


def find(thread: Thread, namespace: str | None, checkpoint_id: str | None) -> CheckpointRecord:
    """The checkpoint, in any namespace, that has this id or this unique part of one. Without an id, the latest."""
    place = (namespace or "", None) if checkpoint_id is None else _matching(thread, namespace, checkpoint_id)
    if place is None or (record := thread.record(*place)) is None:
        wanted = "" if checkpoint_id is None else f" {checkpoint_id!r}"
        inside = f" in namespace {namespace!r}" if namespace else ""
        raise NotFoundError(
            f"Thread {thread.thread_id!r} has no checkpoint{wanted}{inside}. `langgraph-compat history` lists them."
        )
    return record


def interrupt_json(stop: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stop.items() if name != "tagged"} | {"value": stop["tagged"]}


def task_json(task: tasks.Task) -> dict[str, Any]:
    fields = {name: value for name, value in vars(task).items() if name != "writes"}
    return fields | {"interrupts": list(map(interrupt_json, task.interrupts))}


def describe(thread: Thread, record: CheckpointRecord, *, is_named: bool = False) -> dict[str, Any]:
    """At a checkpoint that `is_named`, `next` has all the tasks of its step, as in `get_state_history`."""
    checkpoint, run = record.checkpoint, tasks.run_state(thread, record)
    with suppress(*UNREADABLE):
        if is_named and isinstance(checkpoint, Checkpoint):
            # The tasks after the planned ones are of later steps, unless the checkpoint is too old to give a plan.
            own = run.tasks[: len(tasks.plan(thread, record)) if checkpoint.v >= 4 else None]
            run.next = tuple(task.node for task in own if task.node)
            if run.status in ("finished", "unfinished"):
                run.status = "unfinished" if own else "finished"
    nodes = {task.id: task.node for task in run.tasks}
    return {
        **record.address._asdict(),
        "parent_id": record.parent_id,
        "time": checkpoint.ts if isinstance(checkpoint, Checkpoint) else None,
        "metadata": to_json(secrets.shown(record.metadata)),
        "status": run.status,
        "next": list(run.next),
        "values": state.shown_values(thread, record) if isinstance(checkpoint, Checkpoint) else None,
        "writes": [
            {"task_id": w.task_id, "node": nodes.get(w.task_id), "channel": w.channel, "value": thread.shown(w.value)}
            for w in record.writes
        ],
        "tasks": list(map(task_json, run.tasks)),
        **stops_json(run),
    }


def stops_json(run: tasks.RunState | None) -> dict[str, Any]:
    run = run or tasks.RunState(None)
    return {"interrupts": list(map(interrupt_json, run.interrupts)), "errors": run.errors}
