"""A checkpoint as plain JSON, and a thread as a tree of forks and subgraphs. No stored class is imported or built."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NoReturn

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.queries import Query
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.reader.stream import opened
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.wire import codec, ids
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    ERROR,
    INTERRUPT,
    UNFINISHED_WRITES,
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Serialized,
    Value,
    Write,
)
from langgraph_compat.wire.tagged_json import to_json, value_json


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


def find(conn: Connection, thread_id: str, namespace: str | None, checkpoint_id: str | None) -> CheckpointRecord:
    """The checkpoint with this id in any namespace, or without an id the latest."""
    if checkpoint_id is None:
        records = conn.checkpoints.newest(thread_id, namespace or "", None, 1)
    else:
        records = conn.checkpoints.load(conn.checkpoints.find(Query(thread_id, namespace, checkpoint_id), None, 2)[0])
    if len(records) > 1:
        raise InvalidInputError(f"Several namespaces have a checkpoint {checkpoint_id!r}. Choose one with --namespace.")
    if not records:
        wanted = "" if checkpoint_id is None else f" {checkpoint_id!r}"
        inside = f" in namespace {namespace!r}" if namespace else ""
        raise InvalidInputError(
            f"Thread {thread_id!r} has no checkpoint{wanted}{inside}. `langgraph-compat history` lists them."
        )
    return opened(ThreadReader(conn, thread_id).resolved(records)[0])


def describe(conn: Connection, thread_id: str, namespace: str | None, checkpoint_id: str | None) -> dict[str, Any]:
    record = find(conn, thread_id, namespace, checkpoint_id)
    checkpoint, waiting = record.checkpoint, waiting_at(record)
    is_open = isinstance(checkpoint, Checkpoint)
    return {
        **record.address._asdict(),
        "parent_id": record.parent_id,
        "time": checkpoint.ts if isinstance(checkpoint, Checkpoint) else None,
        "metadata": to_json(record.metadata),
        "values": channel_values(conn, record) if is_open else None,
        "writes": [{"task_id": w.task_id, "channel": w.channel, "value": readable(w.value)} for w in record.writes],
        "interrupts": waiting.interrupts,
        "errors": waiting.errors,
    }


def _sealed(checkpoint: Serialized) -> NoReturn:
    raise RefusedError(
        f"A checkpoint is stored in one piece as {checkpoint.tag!r}, which only your serializer can open. "
        "Read it in Python, with `SQLSaver(..., serde=...)`."
    )


def channel_values(conn: Connection, record: CheckpointRecord) -> dict[str, Any]:
    """Each channel's value. A transcript shows as its messages, and a DeltaChannel as `$delta`."""
    checkpoint, address = record.checkpoint, record.address
    if isinstance(checkpoint, Serialized):
        _sealed(checkpoint)
    values = {channel: _resolved(conn, address, value) for channel, value in checkpoint.channel_values.items()}
    counters = record.metadata.get(DELTA_COUNTERS)
    deltas = [name for name in counters if name not in values] if isinstance(counters, dict) else []
    histories = ThreadReader(conn, address.thread_id).history(address, deltas, _sealed) if deltas else {}
    for channel, (seed, writes) in histories.items():
        parts = [_resolved(conn, address, value) for value in (*seed, *(write.value for write in writes))]
        if parts:  # only the graph's reducer can fold them into one value
            values[channel] = {"$delta": {"snapshot": parts[0] if seed else None, "writes": parts[len(seed) :]}}
    return dict(sorted(values.items()))


def _resolved(conn: Connection, address: Address, value: Value) -> Any:
    if codec.is_delta_snapshot(value):
        return readable(value).get("$snapshot")
    if not conn.has_extra_tables or (pointer := codec.transcript_ref(value)) is None:
        return readable(value)
    return [
        readable(entry.value) for entry in ThreadReader(conn, address.thread_id).transcript(address.namespace, *pointer)
    ]


@dataclass(eq=False)
class Node:
    address: Address
    parent_id: str | None
    metadata: Metadata
    # The state channels that its tasks wrote.
    written: list[str]
    waiting: Waiting = field(default_factory=Waiting)
    # For a subgraph's first checkpoint: the checkpoint whose task started it.
    started_by: "Node | None" = None
    # The one that leads to the newest checkpoint comes last.
    children: list["Node"] = field(default_factory=list)
    subgraphs: list["Node"] = field(default_factory=list)

    @property
    def time(self) -> datetime | None:
        seconds = ids.time_of(self.address.checkpoint_id)
        return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _is_state(channel: str) -> bool:
    return not channel.startswith(("__", "branch:", "join:", "start:"))


def lineage(conn: Connection, thread_id: str) -> list[Node]:
    """Every checkpoint, by namespace and oldest first, linked to the others."""
    index = ThreadIndex(conn, thread_id)
    nodes = {
        address: Node(
            address,
            entry.parent and entry.parent.checkpoint_id,
            entry.metadata,
            sorted(filter(_is_state, index.writes.get(address, ()))),
        )
        for address, entry in index.checkpoints.items()
    }
    newest = {node: node.address.checkpoint_id for node in nodes.values()}
    for address, node in reversed(nodes.items()):
        node.children.sort(key=newest.__getitem__)
        if parent := nodes.get(address._replace(checkpoint_id=node.parent_id or "")):
            parent.children.append(node)
            newest[parent] = max(newest[parent], newest[node])
    for address, node in nodes.items():
        is_first = address._replace(checkpoint_id=node.parent_id or "") not in nodes
        if is_first and (starter := nodes.get(_starter(address, node.metadata.get("parents")))):
            node.started_by = starter
            starter.subgraphs.append(node)
    ends = [a for a, node in nodes.items() if not node.children and {INTERRUPT, ERROR} & {*index.writes.get(a, ())}]
    for record in index.records(ends):
        nodes[record.address].waiting = waiting_at(ThreadReader(conn, thread_id).resolved([record])[0])
    return list(nodes.values())


def _starter(address: Address, parents: Any) -> Address:
    """`parents` has a checkpoint id for each enclosing graph. The nearest has the longest namespace."""
    enclosing = [name for name in parents if len(name) < len(address.namespace)] if isinstance(parents, dict) else []
    if not enclosing:
        return address._replace(checkpoint_id="")
    namespace = max(enclosing, key=len)
    return Address(address.thread_id, namespace, str(parents[namespace]))


def walk(nodes: list[Node]) -> Iterator[tuple[Node, int, str | None]]:
    """Each node once, with its depth, and "fork" or "subgraph" if it starts a branch. The main line has depth 0."""
    attached = {child for node in nodes for child in (*node.children, *node.subgraphs)}
    seen: set[Node] = set()
    # The second pass reaches checkpoints whose parents form a loop.
    for root in [*(node for node in nodes if node not in attached), *nodes]:
        stack: list[tuple[Node, int, str | None]] = [
            (root, 1, "subgraph") if root.address.namespace else (root, 0, None)
        ]
        while stack:
            node, depth, _ = entry = stack.pop()
            if node in seen:
                continue
            seen.add(node)
            yield entry
            stack += [(child, depth, None) for child in node.children[-1:]]
            stack += [(child, depth + 1, "fork") for child in reversed(node.children[:-1])]
            stack += [(child, depth + 1, "subgraph") for child in reversed(node.subgraphs)]
