"""A thread as a tree of forks and subgraphs, and what ran in each of its steps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from langgraph_compat.reader.thread_index import SCHEDULING
from langgraph_compat.thread import messages, tasks
from langgraph_compat.thread.messages import MESSAGES, skips_steps
from langgraph_compat.thread.tasks import EDITS, RunState, Task, subgraph_name
from langgraph_compat.thread.thread import UNREADABLE, Thread
from langgraph_compat.wire import ids
from langgraph_compat.wire.records import ERROR, INTERRUPT, TASKS, Address, Metadata, Write
from langgraph_compat.wire.triggers import START, sent_tasks


@dataclass(eq=False)
class Node:
    address: Address
    parent_id: str | None
    metadata: Metadata
    # The state channels that its tasks wrote.
    written: list[str]
    # Whether any of its tasks asked or raised.
    has_stopped: bool
    parent: "Node | None" = field(default=None, repr=False)
    # In a subgraph: the subagent's name, or else the node that runs it.
    name: str | None = None
    # For a subgraph's first checkpoint: the checkpoint whose task started it.
    started_by: "Node | None" = None
    # The one that leads to the newest checkpoint comes last.
    children: list["Node"] = field(default_factory=list)
    subgraphs: list["Node"] = field(default_factory=list)

    @property
    def time(self) -> datetime | None:
        return ids.datetime_of(self.address.checkpoint_id)


def lineage(thread: Thread) -> list[Node]:
    """Every checkpoint, by namespace and oldest first, linked to the others."""
    index = thread.index
    nodes = {
        address: Node(
            address,
            entry.parent and entry.parent.checkpoint_id,
            entry.metadata,
            sorted(channel for channel in index.writes.get(address, ()) if not channel.startswith(SCHEDULING)),
            not {INTERRUPT, ERROR}.isdisjoint(index.writes.get(address, ())),
        )
        for address, entry in index.checkpoints.items()
    }
    newest = {node: node.address.checkpoint_id for node in nodes.values()}
    for address, node in reversed(nodes.items()):
        node.children.sort(key=newest.__getitem__)
        if parent := nodes.get(address._replace(checkpoint_id=node.parent_id or "")):
            node.parent = parent
            parent.children.append(node)
            newest[parent] = max(newest[parent], newest[node])
    for address, node in nodes.items():
        is_first = address._replace(checkpoint_id=node.parent_id or "") not in nodes
        # With durability="exit", a delta channel's writes hang on a first checkpoint that names no parents.
        told = node.children[0] if node.children and "parents" not in node.metadata else node
        if is_first and (starter := nodes.get(_starter(address, told.metadata.get("parents")))):
            node.started_by = starter
            starter.subgraphs.append(node)
        if address.namespace:
            outer = node.started_by.metadata if node.started_by else {}
            node.name = (node.parent and node.parent.name) or subgraph_name(address.namespace, node.metadata, outer)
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


@dataclass
class Step:
    """What made a checkpoint, and at the end of a line, what follows it."""

    tasks: list[Task] = field(default_factory=list)
    # The tool calls that its messages ask for, and the tool results among them.
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    # Since the checkpoint before, so with any wait for an answer or a retry. None if that spans the wait for an input.
    seconds: float | None = None
    pending: RunState | None = None
    # The tasks that had asked or raised at the checkpoint before, whether they then went on or were left behind.
    stopped: list[Task] = field(default_factory=list)
    # By the id of each call that its messages hold, the id of the message.
    held: dict[str, str | None] = field(default_factory=dict, repr=False)


def steps_to(thread: Thread, nodes: Sequence[Node]) -> dict[Node, Step]:
    """The cost follows the number of `nodes`. States are read only where the writes do not tell."""
    found = {node: Step() for node in nodes}
    by_namespace = defaultdict[str, list[Node]](list)
    for node in sorted(nodes, key=lambda node: node.address):
        if node.metadata.get("source") == "loop":
            by_namespace[node.address.namespace].append(node)
        if not node.children:
            with suppress(*UNREADABLE):
                record = thread.record(*node.address[1:])
                if record and (pending := tasks.run_state(thread, record)).status not in ("finished", None):
                    found[node].pending = pending
    for namespace, made in by_namespace.items():
        for start in range(0, len(made), _AT_ONCE):
            page = made[start : start + _AT_ONCE]
            earlier = [other for node in page for other in (node.parent, node.parent and node.parent.parent) if other]
            writes = dict(thread.writes(namespace, (other.address.checkpoint_id for other in earlier)))
            for node in page:
                _add_tools(node, found, _fill(thread, node, found[node], writes))
    for node, step in found.items():
        step.stopped = _stopped_before(thread, node, step)
    name_subagents(thread, nodes)
    return found


def _stopped_before(thread: Thread, node: Node, step: Step) -> list[Task]:
    if (parent := node.parent) is None or not parent.has_stopped:
        return []
    ran = step.tasks
    # A new input, an update, or steps that stored no writes. The stop belongs to the first branch that followed it.
    if not any(task.id for task in ran) and all(node.address <= other.address for other in parent.children):
        with suppress(*UNREADABLE):
            ran = _from_plan(thread, parent)
    return [task for task in ran if task.interrupts or task.error]


def name_subagents(thread: Thread, nodes: Iterable[Node]) -> None:
    """LangGraph.js stores a subagent's name only in the call that started it, so this reads the caller's state."""
    seen: set[Node] = set()
    started: dict[Node, list[Task]] = {}
    for node in nodes:
        while node.name == "tools" and node not in seen:
            seen.add(first := node)
            node = node.parent or node
            if first.parent or not (starter := first.started_by):
                continue
            if starter not in started:
                started[starter] = []
                with suppress(*UNREADABLE):
                    started[starter] = _from_plan(thread, starter)
            task_id = first.address.namespace.rpartition(":")[2]
            if name := next((tasks.subagent_type(task) for task in started[starter] if task.id == task_id), None):
                following = [first]
                for inside in following:
                    inside.name = name
                    following += inside.children


_AT_ONCE = 60


def _fill(thread: Thread, node: Node, step: Step, writes: dict[str, tuple[Write, ...]]) -> list[dict[str, Any]]:
    """Gives the messages that the step wrote."""
    parent = node.parent
    if parent and node.time and parent.time:
        step.seconds = (node.time - parent.time).total_seconds()
    with suppress(*UNREADABLE):
        if parent is None:
            # Only a first run with durability="exit", or a prune, leaves this. It stands for every step so far.
            return _from_states(thread, None, node, step, with_nodes=True)
        own = writes[parent.address.checkpoint_id]
        if (skips := skips_steps(parent.metadata, node.metadata)) or not own:
            said = _from_states(thread, parent, node, step, with_nodes=True)
            if skips and "source" in parent.metadata and any(task.node == START for task in step.tasks):
                step.seconds = None
            return said
        step.tasks = _from_paths(thread, parent, writes) or _from_plan(thread, parent)
        # A replayed task keeps the writes of its first run, so those are not a later branch's.
        if any(other.address < node.address and other.metadata.get("source") == "loop" for other in parent.children):
            return _from_states(thread, parent, node, step, with_nodes=False)
        updates = [messages.update_of(thread, MESSAGES, write.value) for write in own if write.channel == MESSAGES]
        entries = [entry for update in updates for entry in update.entries]
        said = list(messages.flattened(entries[:2] if len(entries) > _MOST_NEW else entries))
        # A subgraph, or a node that rewrites the list, writes the old messages again.
        repeats = any(entry.is_removal for entry in entries) or any(m["role"] == "user" for m in said[:-1])
        repeats |= any(update.overwrites for update in updates)
        if parent.metadata.get("source") == "input":
            return []
        if len(entries) > _MOST_NEW or repeats:
            return _from_states(thread, parent, node, step, with_nodes=False)
        return said
    return []


_MOST_NEW = 200


def _held_before(node: Node, found: dict[Node, Step]) -> dict[str, str | None]:
    """The calls of the nearest earlier step that has any."""
    while node.parent in found and node.parent.address < node.address and not found[node.parent].held:
        node = node.parent
    return found[node.parent].held if node.parent in found else {}


def _add_tools(node: Node, found: dict[Node, Step], said: list[dict[str, Any]]) -> None:
    step = found[node]
    names = {call["id"]: call["name"] for task in step.tasks for call in task.calls}
    # A reviewer's node writes the model's message again, and so asks for nothing itself.
    known = _held_before(node, found) if any(message["tool_calls"] for message in said) else {}
    has_asked = node.parent is not None and node.parent.has_stopped
    for message in said:
        for call in message["tool_calls"]:
            names[call["id"]] = call["name"]
            step.held[call["id"]], first = message["id"], known.get(call["id"], "")
            # Some models number their calls afresh in each message, and JS can write a message before it has an id.
            if not (has_asked if first is None else first == message["id"]):
                step.calls.append(call)
        if message["role"] == "tool":
            name = message["name"] or names.get(message["tool_call_id"])
            step.results.append({"name": name} | {key: message[key] for key in ("status", "rejected", "tool_call_id")})


def _from_paths(thread: Thread, parent: Node, writes: dict[str, tuple[Write, ...]]) -> list[Task]:
    """The tasks by their stored paths, and the Sends of the step before. Empty if that does not name them all."""
    before, sends, edits = parent.parent, [], []
    with suppress(*UNREADABLE):
        if before and len(before.children) == 1 and not skips_steps(before.metadata, parent.metadata):
            earlier = writes[before.address.checkpoint_id]
            sends = sent_tasks([thread.raw(TASKS, write.value) for write in earlier if write.channel == TASKS])
            edits = [thread.raw(EDITS, write.value) for write in earlier if write.channel == EDITS]
    writers = tasks.by_task(writes[parent.address.checkpoint_id])
    planned = {task_id: tasks.at_path(own[0].task_path, sends) for task_id, own in writers.items()}
    if not all(planned.values()):
        return []
    found = [tasks.task_of(thread, task_id, planned[task_id], own) for task_id, own in writers.items()]
    for edit in edits:
        tasks.apply_edits(found, edit)
    return found


def _from_plan(thread: Thread, parent: Node) -> list[Task]:
    if (record := thread.record(*parent.address[1:])) is None:
        return []
    planned = []
    with suppress(*UNREADABLE):
        planned = tasks.plan(thread, record)
    return tasks.tasks_at(thread, record, planned)


def _from_states(
    thread: Thread, parent: Node | None, node: Node, step: Step, *, with_nodes: bool
) -> list[dict[str, Any]]:
    before, after = parent and thread.record(*parent.address[1:]), thread.record(*node.address[1:])
    if after is None or (parent and before is None):
        return []
    if with_nodes:
        seen_before = thread.checkpoint(before.checkpoint).versions_seen if before else {}
        seen = thread.checkpoint(after.checkpoint).versions_seen
        ran = [name for name in seen if name not in (INTERRUPT, "__input__") and seen[name] != seen_before.get(name)]
        step.tasks = [Task(None, name, finished=True) for name in ran]
    known = {entry.data for entry in messages.entries_at(thread, before, pending=False)} if before else set()
    new = messages.entries_at(thread, after, pending=False)
    return list(messages.flattened(entry for entry in new if entry.data not in known))
