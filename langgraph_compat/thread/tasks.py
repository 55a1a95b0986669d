"""The tasks that follow a checkpoint, what became of each, and so the status of a run. No graph is needed."""

import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from sqlalchemy import select
from xxhash import xxh3_128_hexdigest

from langgraph_compat.db import sql
from langgraph_compat.db.tables import Tables
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.thread.thread import UNREADABLE, SealedError, Thread, as_plain
from langgraph_compat.wire import codec
from langgraph_compat.wire.language import PerLanguage
from langgraph_compat.wire.records import (
    ERROR,
    INTERRUPT,
    RESUME,
    TASKS,
    UNFINISHED_WRITES,
    Checkpoint,
    CheckpointRecord,
    Value,
    Write,
    parents_of,
)
from langgraph_compat.wire.tagged_json import to_json
from langgraph_compat.wire.triggers import (
    BRANCH_PREFIX,
    HANDLER_PREFIX,
    INTERRUPT_ID,
    NULL_TASK,
    PULL_PATH,
    RUN_FAILURE,
    START,
    TRIGGER_PREFIXES,
    PlannedTask,
    is_ready,
    is_unseen,
    sent_tasks,
)
from langgraph_compat.wire.values import JOIN_PREFIX, Ext

Status: TypeAlias = Literal["finished", "interrupted", "failed", "unfinished"]

# Where LangChain's approval middleware keeps a reviewer's replacements, by the id of the call.
EDITS = "hitl_edited_tool_calls"
_HANDLER_PATH = re.compile(r"(.*), node_error_handler, \w+", re.DOTALL)
_SEND_PATH = re.compile(r"~__pregel_push, (\d+)(?:, \d+|, False)?")
# Ids that only order a task's delta writes: LangGraph's with durability="exit", and then the JS layout's.
_ORDERING_ID = re.compile(r"0000\d{4}-[0-9a-f-]{27}|order-\d+-.+")
_CANCELLED = ("CancelledError(", "AbortError(")
_UNREADABLE_ERROR = "(encrypted, or in a custom format)"


@dataclass
class Task:
    # None until the task has stored a write, since only writes record the id.
    id: str | None
    # None where the rows do not tell, as for a function of the functional API.
    node: str | None
    # The tool calls in the task's Send, each with id, name and args.
    calls: list[dict[str, Any]] = field(default_factory=list)
    finished: bool = False
    # The last error and the last interrupts stay stored, even if the task has finished since.
    error: str | None = None
    interrupts: list[dict[str, Any]] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list, repr=False)


def _triggered_node(channel: str) -> str | None:
    return channel.rpartition(":")[2] if channel.startswith(TRIGGER_PREFIXES) else None


def _is_ready(thread: Thread, channel: str, stored: Value) -> bool:
    try:
        value = thread.raw(channel, stored)
    except SealedError:
        # Any trigger with a value is ready, except a join, whose value says which nodes have arrived.
        if channel.startswith(JOIN_PREFIX):
            raise
        return True
    # Translation turns JS's `undefined` into None, and the rule has to tell the two apart.
    return is_ready(channel, codec.load(thread.decrypted(stored)) if value is None else value)


def _ready_nodes(thread: Thread, checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """Each node that is ready to run, with the channel that triggers it."""
    seen = {node: held for node, held in checkpoint.versions_seen.items() if node != INTERRUPT}
    for channel, stored in checkpoint.channel_values.items():
        if channel == START:
            nodes = [node for node in seen if START in seen[node]] or [START]
        elif (target := _triggered_node(channel)) is not None:
            nodes = [target]
        else:
            # Before LangGraph 0.4 an edge was a channel with its source's name. Its target is known once that has run.
            nodes = [node for node in seen if channel in seen[node]] if checkpoint.v < 4 and channel in seen else []
        for node in nodes:
            if is_unseen(checkpoint, node, channel) and _is_ready(thread, channel, stored):
                yield node, channel


def _sends(thread: Thread, record: CheckpointRecord, checkpoint: Checkpoint) -> list[Any]:
    if TASKS in checkpoint.channel_values:
        try:
            sends = thread.raw(TASKS, checkpoint.channel_values[TASKS])
        except SealedError:
            updated = checkpoint.fields.get("updated_channels")
            if isinstance(updated, list) and TASKS not in updated:
                return []
            raise
        return sends if isinstance(sends, list) else []
    if on_parent := thread.conn.backend.parent_sends(record):
        return [thread.raw(TASKS, send) for send in ThreadReader(thread.conn, thread.thread_id).values(on_parent)]
    sends = checkpoint.fields.get("pending_sends")
    return sends if isinstance(sends, list) else []


def _started_by(thread: Thread, writes: Sequence[Write]) -> list[PlannedTask]:
    pulled = [
        PlannedTask(node, triggers=(write.channel,))
        for write in writes
        if write.channel.startswith("branch:") and (node := _triggered_node(write.channel))
    ]
    return [*sent_tasks([thread.raw(TASKS, write.value) for write in writes if write.channel == TASKS]), *pulled]


def plan(thread: Thread, record: CheckpointRecord) -> list[PlannedTask]:
    """The tasks that LangGraph would start from this checkpoint, in its order."""
    checkpoint = thread.checkpoint(record.checkpoint)
    gotos = _started_by(thread, [write for write in record.writes if write.task_id == NULL_TASK])
    fired = defaultdict[str, tuple[str, ...]](tuple)
    for node, channel in [*_ready_nodes(thread, checkpoint), *((p.node, *p.triggers) for p in gotos if p.triggers)]:
        fired[node] += (channel,)
    pulled = [PlannedTask(node, triggers=triggers) for node, triggers in sorted(fired.items())]
    return [*sent_tasks(_sends(thread, record, checkpoint)), *(p for p in gotos if not p.triggers), *pulled]


def _hashed_ids(record: CheckpointRecord, planned: Sequence[PlannedTask]) -> dict[str, PlannedTask]:
    """The id that either runtime would give each task, for rows that have no task paths."""
    from langgraph_compat.layouts.js.task_ids import Namer

    step, namespace = record.metadata.get("step"), record.address.namespace
    try:
        seed = uuid.UUID(record.address.checkpoint_id).bytes
    except ValueError:
        return {}
    namer = Namer(PerLanguage(namespace, namespace), seed, step + 1 if isinstance(step, int) else 0)
    channels = record.checkpoint.channel_versions if isinstance(record.checkpoint, Checkpoint) else {}
    found: dict[str, PlannedTask] = {}
    for task in planned:
        if task.place is not None:
            found |= dict.fromkeys(namer.send(task.node, task.place).id, task)
        joins = (name for name in channels if name.startswith(JOIN_PREFIX) and _triggered_node(name) == task.node)
        triggers = (START,) if task.node == START else (BRANCH_PREFIX + task.node, *joins)
        for fired in task.triggers:
            found |= dict.fromkeys(namer.pull(task.node, triggers, fired).id, task)
    return found


def by_task(writes: Sequence[Write]) -> dict[str, list[Write]]:
    found = defaultdict[str, list[Write]](list)
    for write in writes:
        # These belong to no task: a Command, a run's failure, our note of a JS task's Python id, and an answer by id.
        is_answer = write.channel == RESUME and INTERRUPT_ID.fullmatch(write.task_id)
        if write.task_id not in (NULL_TASK, RUN_FAILURE) and not write.task_id.startswith("note-") and not is_answer:
            found[write.task_id].append(write)
    # A task's delta writes can be under an ordering id, which has the task's path or the end of the task's id.
    own = [task_id for task_id in found if not _ORDERING_ID.fullmatch(task_id)]
    owners = {mark: task_id for task_id in own for mark in (task_id[-28:], found[task_id][0].task_path) if mark}
    for task_id in [task_id for task_id in found if _ORDERING_ID.fullmatch(task_id)]:
        if owner := owners.get(task_id[-28:]) or owners.get(found[task_id][0].task_path):
            found[owner] += found.pop(task_id)
    return found


def at_path(path: str, sends: Sequence[PlannedTask]) -> PlannedTask | None:
    """The task that a stored task path names."""
    if handler := _HANDLER_PATH.fullmatch(path):
        failed = at_path(handler[1], sends)
        return failed and PlannedTask(HANDLER_PREFIX + failed.node)
    if pulled := PULL_PATH.fullmatch(path):
        return PlannedTask(pulled[1])
    index = int(pushed[1]) if (pushed := _SEND_PATH.fullmatch(path)) else -1
    return next((send for send in sends if send.place == index), None)


def _calls_in(argument: Any) -> list[dict[str, Any]]:
    """The tool calls in a Send's argument. Each stock agent, in each language, wraps them in its own way."""
    match argument:
        case {"tool_call": dict(call)} | {"lg_tool_call": dict(call)}:
            argument = [call]
    return [
        {key: as_plain(call.get(key)) for key in ("id", "name", "args")}
        for call in (argument if isinstance(argument, list) else ())
        if isinstance(call, dict) and {"id", "name", "args"} <= call.keys()
    ]


def _interrupts(thread: Thread, write: Write) -> list[dict[str, Any]]:
    """A write's interrupts. Each has its `id`, its `value` in plain JSON, and the stored form in `tagged` JSON."""
    try:
        raised, stored = thread.raw(INTERRUPT, write.value), codec.load(thread.decrypted(write.value))
    except UNREADABLE:
        return [{"id": None, "value": None, "tagged": thread.shown(write.value)}]
    return [
        {"id": as_plain(name), "value": as_plain(value), "tagged": to_json(exact)}
        for (name, value), (_, exact) in zip(_ids_and_values(raised), _ids_and_values(stored), strict=False)
    ]


def _path_in(fields: dict[str, Any]) -> list[str]:
    return list(map(str, path)) if isinstance(path := fields.get("ns"), list) else []


def _named_by_interrupt(thread: Thread, task_id: str, writes: list[Write]) -> PlannedTask | None:
    """Before LangGraph 0.4 the rows do not say where an edge leads, but an interrupt's path has its node."""
    with suppress(*UNREADABLE):
        for raised in (as_plain(thread.raw(INTERRUPT, write.value)) for write in writes if write.channel == INTERRUPT):
            for item in raised if isinstance(raised, list) else [raised]:
                for node, _, owner in (part.rpartition(":") for part in _path_in(item if type(item) is dict else {})):
                    if owner == task_id:
                        return PlannedTask(node)
    return None


def _ids_and_values(raised: Any) -> Iterator[tuple[Any, Any]]:
    for item in raised if isinstance(raised, list) else [raised]:
        match item:
            case Ext(payload=[_, _, {"value": value} as fields, *_]) | ({"value": value} as fields):
                # Before LangGraph 0.6 an interrupt had no id, and today's derives one from the path of its task.
                path = _path_in(fields)
                yield (
                    fields.get("id") or (path and xxh3_128_hexdigest("|".join(path).encode(errors="replace"))) or None,
                    value,
                )
            case _:
                yield None, item


def task_of(thread: Thread, task_id: str | None, planned: PlannedTask | None, writes: list[Write]) -> Task:
    task = Task(task_id, planned.node if planned else None, _calls_in(planned and planned.argument), writes=writes)
    for write in writes:
        if write.channel == INTERRUPT:
            task.interrupts += _interrupts(thread, write)
        elif write.channel == ERROR:
            task.error = _UNREADABLE_ERROR
            with suppress(*UNREADABLE):
                error = as_plain(thread.raw(ERROR, write.value))
                task.error = str(error.get("message", error) if isinstance(error, dict) else error)
        elif write.channel not in UNFINISHED_WRITES:
            task.finished = True
    return task


def tasks_at(thread: Thread, record: CheckpointRecord, planned: Sequence[PlannedTask]) -> list[Task]:
    """The planned tasks, each matched with its stored writes, and then any other task that has stored a write."""
    writers, named, others = by_task(record.writes), dict[int, str](), dict[str, PlannedTask | None]()
    hashed = _hashed_ids(record, planned) if any(not writes[0].task_path for writes in writers.values()) else {}
    places = {task[:2]: at for at, task in enumerate(planned)}
    for task_id, writes in writers.items():
        found = at_path(writes[0].task_path, planned) or hashed.get(task_id)
        found = found or _named_by_interrupt(thread, task_id, writes)
        if found and (at := places.get(found[:2])) is not None and at not in named:
            named[at] = task_id
        else:
            others[task_id] = found
    planned, free = list(planned), [at for at in range(len(planned)) if at not in named]
    # The writers that are left are matched by elimination. One that wrote `__return__` is a called function and no
    # node. The task that is planned as `__start__` may be an entrypoint, whose name its path gives.
    nodes = [task_id for task_id in others if others[task_id]] or [
        task_id for task_id in others if all(write.channel != "__return__" for write in writers[task_id])
    ]
    if len(free) == len(nodes) == 1 and (not others[nodes[0]] or planned[free[0]].node == START):
        named[free[0]] = nodes[0]
        planned[free[0]] = others.pop(nodes[0]) or planned[free[0]]
    elif len({planned[at].node for at in free}) == 1 and len(nodes) <= len(free) and not any(others.values()):
        # Old releases hash ids differently. If all Sends go to one node, the node is known but the arguments are not.
        for at, task_id in zip(free, nodes, strict=False):
            named[at], planned[at] = task_id, others.pop(task_id) or PlannedTask(planned[at].node)
    tasks = [
        task_of(thread, named.get(at), task, writers.get(named.get(at, ""), [])) for at, task in enumerate(planned)
    ]
    tasks += [task_of(thread, task_id, task, writers[task_id]) for task_id, task in others.items()]
    if isinstance(record.checkpoint, Checkpoint) and EDITS in record.checkpoint.channel_values:
        with suppress(*UNREADABLE):
            apply_edits(tasks, thread.raw(EDITS, record.checkpoint.channel_values[EDITS]))
    return tasks


def apply_edits(tasks: Sequence[Task], edits: Any) -> None:
    """Put a reviewer's edits into the calls, since Python's Send keeps the call that the model made."""
    for call in (call for task in tasks for call in task.calls):
        if isinstance(edits, dict) and isinstance(edit := as_plain(edits.get(str(call["id"]))), dict):
            call |= {key: edit[key] for key in ("name", "args") if key in edit}


@dataclass
class RunState:
    """Where a run stands at one checkpoint."""

    # None if the checkpoint cannot be read, and its writes do not tell.
    status: Status | None
    next: tuple[str, ...] = ()
    tasks: list[Task] = field(default_factory=list)
    # An interrupt has this graph's `task_id`, the innermost task's `node` and `calls`, and the subgraphs `inside`.
    interrupts: list[dict[str, Any]] = field(default_factory=list)
    # An error has the same keys, and `had_asked`: whether its task had called `interrupt()` first.
    errors: list[dict[str, Any]] = field(default_factory=list)


def _namespaces(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns).distinct().where(sql.in_thread(tables.checkpoints))


def subgraph_name(namespace: str, metadata: dict[str, Any], outer_metadata: dict[str, Any]) -> str:
    """The agent's name, or else the node that runs the subgraph. A name inherited from the caller does not count."""
    name = metadata.get("lc_agent_name")
    if isinstance(name, str) and name != outer_metadata.get("lc_agent_name"):
        return name
    return next((part.partition(":")[0] for part in reversed(namespace.split("|")) if not part.isdigit()), namespace)


def _called_subgraph(
    thread: Thread, record: CheckpointRecord, task: Task, namespaces: list[str]
) -> CheckpointRecord | None:
    """The latest checkpoint of the last graph that a task called."""
    own = record.address.namespace
    called = re.compile(rf".*:{re.escape(task.id or '')}(\|\d+)?", re.DOTALL)
    # A subgraph with its own memory has no task ids in its namespace.
    persistent = re.sub(r":[^|]*", "", f"{own}|{task.node}" if own else task.node or "")
    wanted = [name for name in namespaces if name != own and name and (name == persistent or called.fullmatch(name))]
    found = [
        inner
        for name in wanted
        if (inner := thread.record(name)) and parents_of(inner.metadata).get(own) == record.address.checkpoint_id
    ]
    return max(found, key=lambda inner: inner.address.checkpoint_id, default=None)


def _was_answered(thread: Thread, record: CheckpointRecord, task: Task) -> bool:
    """Whether a task raised after its interrupt was answered. An interrupt's id hashes the count of answers."""
    for write in (write for write in task.writes if write.channel == RESUME):
        with suppress(*UNREADABLE):
            answers = thread.raw(RESUME, write.value)
            scope = "|".join(filter(None, [record.address.namespace, f"{task.node}:{task.id}"]))
            count = len(answers) if isinstance(answers, list) else 1
            following = xxh3_128_hexdigest(f"{scope}|{count}".encode(errors="replace"))
            return all(interrupt["id"] != following for interrupt in task.interrupts)
        return True
    return False


def is_cancelled(error: dict[str, Any]) -> bool:
    return bool(error["message"].startswith(_CANCELLED))


def run_state(thread: Thread, record: CheckpointRecord, _outer: tuple[str, ...] = ()) -> RunState:
    """Where the run stands at a record from `thread.record`. `_outer` has the namespaces of the calling graphs."""
    try:
        planned, is_known = plan(thread, record), True
    except UNREADABLE:
        planned, is_known = [], False
    found = RunState(None, tasks=tasks_at(thread, record, planned))
    stopped = [task for task in found.tasks if not task.finished and (task.interrupts or task.error)]
    namespaces = [row[0] for row in thread.conn.run(_namespaces, thread=thread.thread_id)] if stopped else []
    outer = (*_outer, record.address.namespace)
    for task in stopped:
        _add_stop(thread, record, task, [name for name in namespaces if name not in outer], outer, found)
    if not found.interrupts and all(map(is_cancelled, found.errors)):
        # If a node's conditional edge raises, its output is stored with the error.
        found.errors += [_error(thread, task) for task in found.tasks if task.finished and task.error]
    if not (found.interrupts or found.errors) and (failure := [w for w in record.writes if w.task_id == RUN_FAILURE]):
        found.errors.append(_error(thread, task_of(thread, None, None, failure)))
    # When one task raises, the runtime cancels the others.
    found.errors = [error for error in found.errors if not is_cancelled(error)] or found.errors
    # In the functional API, a function and its caller both store the function's error.
    named = {error["message"] for error in found.errors if error["node"]}
    found.errors = [error for error in found.errors if error["node"] or error["calls"] or error["message"] not in named]
    found.next = tuple(task.node for task in found.tasks if task.node and not task.finished)
    is_open = any(not task.finished for task in found.tasks)
    if not is_open and not found.errors:
        # Every task has finished, but the next checkpoint is not stored, so their writes say what comes next.
        outputs = [write for task in found.tasks for write in task.writes]
        is_open = any(write.channel == TASKS or _triggered_node(write.channel) for write in outputs)
        with suppress(SealedError):
            found.next = tuple(task.node for task in _started_by(thread, outputs))
    found.status = (
        "interrupted"
        if found.interrupts
        else "failed"
        if found.errors
        else "unfinished"
        if is_open
        else "finished"
        if is_known
        else None
    )
    return found


def _origin(task: Task) -> dict[str, Any]:
    return {"node": task.node, "calls": task.calls, "inside": []}


def _error(thread: Thread, task: Task) -> dict[str, Any]:
    stored = next(write.value for write in task.writes if write.channel == ERROR)
    found = {"task_id": task.id, "error": thread.shown(stored), "message": task.error}
    return found | _origin(task) | {"had_asked": bool(task.interrupts)}


def _add_stop(
    thread: Thread,
    record: CheckpointRecord,
    task: Task,
    namespaces: list[str],
    outer: tuple[str, ...],
    found: RunState,
) -> None:
    """Add a task's error or interrupts. Each enclosing task stores them again, so the innermost gives the node."""
    inner, inside = RunState(None), []
    if subgraph := _called_subgraph(thread, record, task, namespaces):
        inner = run_state(thread, subgraph, outer)
        name = subgraph_name(subgraph.address.namespace, subgraph.metadata, record.metadata)
        inside = [subagent_type(task) or name if name == task.node else name]

    def origin(stop: dict[str, Any] | None) -> dict[str, Any]:
        return {"node": stop["node"], "calls": stop["calls"], "inside": inside + stop["inside"]} if stop else {}

    has_failed = task.error is not None and (
        not task.interrupts or (inner.status != "interrupted" if inner.status else _was_answered(thread, record, task))
    )
    if has_failed:
        cause = next(iter(inner.errors), None)
        found.errors.append(_error(thread, task) | origin(cause) | ({"had_asked": cause["had_asked"]} if cause else {}))
        return
    for interrupt in task.interrupts:
        source = next((stop for stop in inner.interrupts if stop["id"] == interrupt["id"]), None)
        # In the functional API, a function and its caller both store the function's interrupt.
        if interrupt["id"] is None or all(known["id"] != interrupt["id"] for known in found.interrupts):
            found.interrupts.append({"task_id": task.id, **interrupt, **_origin(task), **origin(source)})


def subagent_type(task: Task) -> str | None:
    """The subagent that a call of deepagents' `task` tool names. LangGraph.js stores the name nowhere else."""
    match task.calls:
        case [{"args": {"subagent_type": str(name)}}]:
            return name
    return None
