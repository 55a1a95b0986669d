"""A thread as a tree of forks and subgraphs, and what ran in each of its steps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from langgraph_compat.reader.thread_index import SCHEDULING
from langgraph_compat.thread import messages, tasks
from langgraph_compat.thread.branch import skips_steps
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.tasks import EDITS, RunState, Task, subgraph_name
from langgraph_compat.thread.thread import UNREADABLE, Thread
from langgraph_compat.wire import ids
from langgraph_compat.wire.records import ERROR, INTERRUPT, STUB, TASKS, Address, Metadata, Write, parents_of
from langgraph_compat.wire.triggers import START, sent_tasks

# The number of checkpoints whose writes are fetched together.
_PAGE = 60
# A step that writes more messages than this is taken to write old ones again, so its states are compared instead.
_MOST_NEW = 200


@dataclass(eq=False)
class Node:
    """A checkpoint in the thread's tree."""

    address: Address
    parent_id: str | None
    metadata: Metadata
    # The state channels that the tasks after this checkpoint wrote.
    written: list[str]
    # Whether any of those tasks was interrupted or raised.
    has_stopped: bool
    parent: "Node | None" = field(default=None, repr=False)
    # In a subgraph: the subagent's name, or else the node that runs it.
    name: str | None = None
    # For a subgraph's first checkpoint: the checkpoint whose task started it.
    started_by: "Node | None" = None
    # The child that leads to the newest checkpoint comes last.
    children: list["Node"] = field(default_factory=list)
    subgraphs: list["Node"] = field(default_factory=list)

    @property
    def time(self) -> datetime | None:
        return ids.datetime_of(self.address.checkpoint_id)


def lineage(thread: Thread) -> list[Node]:
    """Every checkpoint but a prune's stubs, by namespace and oldest first, linked to the others."""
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
        if STUB not in entry.metadata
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
        with_parents = node.children[0] if node.children and "parents" not in node.metadata else node
        if is_first and (starter := nodes.get(_starter(address, parents_of(with_parents.metadata)))):
            node.started_by = starter
            starter.subgraphs.append(node)
        if address.namespace:
            outer = node.started_by.metadata if node.started_by else {}
            node.name = (node.parent and node.parent.name) or subgraph_name(address.namespace, node.metadata, outer)
    return list(nodes.values())


def _starter(address: Address, parents: dict[str, str]) -> Address:
    """The checkpoint that started a subgraph: that of the enclosing graph with the longest namespace."""
    enclosing = [name for name in parents if len(name) < len(address.namespace)]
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
    """The step that made a checkpoint. At the end of a branch, `pending` is what follows the checkpoint."""

    tasks: list[Task] = field(default_factory=list)
    # The tool calls and the tool results in the messages that the step wrote.
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    # The time since the parent, including any wait for an answer or a retry. None if it includes a wait for input.
    seconds: float | None = None
    pending: RunState | None = None
    # The tasks that were interrupted or raised at the parent, whether they then went on or were abandoned.
    stopped: list[Task] = field(default_factory=list)
    # The results of tools that had finished at the parent, and that a new input then kept out of the state.
    discarded: list[dict[str, Any]] = field(default_factory=list)
    # For each tool call in the step's messages, the id of its message, by the id of the call.
    message_ids: dict[str, str | None] = field(default_factory=dict, repr=False)


def steps_to(thread: Thread, nodes: Sequence[Node]) -> dict[Node, Step]:
    """The step that made each node. States are read only where the writes do not tell what happened."""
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
        for start in range(0, len(made), _PAGE):
            page = made[start : start + _PAGE]
            earlier = [other for node in page for other in (node.parent, node.parent and node.parent.parent) if other]
            writes = dict(thread.writes(namespace, (other.address.checkpoint_id for other in earlier)))
            for node in page:
                _add_tool_calls(node, found, _fill_step(thread, node, found[node], writes))
    for node, step in found.items():
        step.stopped = _stopped_before(thread, node, step)
        with suppress(*UNREADABLE):
            step.discarded = _discarded(thread, node)
    name_subagents(thread, nodes)
    return found


def _stopped_before(thread: Thread, node: Node, step: Step) -> list[Task]:
    if (parent := node.parent) is None or not parent.has_stopped:
        return []
    ran = step.tasks
    # A new input, an update or a step that stored no writes has no task ids, so the parent's tasks are read.
    # Their interrupts and errors are shown only on the first branch that followed them.
    if not any(task.id for task in ran) and all(node.address <= other.address for other in parent.children):
        with suppress(*UNREADABLE):
            ran = _tasks_from_plan(thread, parent)
    return [task for task in ran if task.interrupts or task.error]


def abandons_step(node: Node) -> bool:
    """Whether the node may have followed its parent without the parent's step, as a new input does."""
    parent = node.parent
    if parent is None or any(other.address < node.address for other in parent.children):
        return False
    return node.metadata.get("source") != "loop" or skips_steps(parent.metadata, node.metadata)


def _discarded(thread: Thread, node: Node) -> list[dict[str, Any]]:
    if not (node.parent and MESSAGES in node.parent.written and abandons_step(node)):
        return []
    known = {entry.id for entry in messages.entries_at(thread, thread.at(node.address), pending=False)}
    writes = (write for task in _tasks_from_plan(thread, node.parent) if task.calls for write in task.writes)
    updates = [messages.update_of(thread, MESSAGES, write.value) for write in writes if write.channel == MESSAGES]
    written = messages.flattened(entry for update in updates for entry in update.entries if entry.id not in known)
    return [_result(message, {}) for message in written if message["role"] == "tool"]


def _result(message: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    name = message["name"] or names.get(message["tool_call_id"])
    return {"name": name} | {key: message[key] for key in ("status", "rejected", "outcome", "tool_call_id")}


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
                    started[starter] = _tasks_from_plan(thread, starter)
            task_id = first.address.namespace.rpartition(":")[2]
            if name := next((tasks.subagent_type(task) for task in started[starter] if task.id == task_id), None):
                following = [first]
                for inside in following:
                    inside.name = name
                    following += inside.children


def _fill_step(thread: Thread, node: Node, step: Step, writes: dict[str, tuple[Write, ...]]) -> list[dict[str, Any]]:
    """Set the step's tasks and duration, and return the messages that it wrote."""
    parent = node.parent
    if parent and node.time and parent.time:
        step.seconds = (node.time - parent.time).total_seconds()
    with suppress(*UNREADABLE):
        if parent is None:
            # A first run with durability="exit", or a prune, leaves one checkpoint that stands for all steps so far.
            return _compare_states(thread, None, node, step, with_nodes=True)
        own = writes[parent.address.checkpoint_id]
        if (skips := skips_steps(parent.metadata, node.metadata)) or not own:
            written = _compare_states(thread, parent, node, step, with_nodes=True)
            if skips and "source" in parent.metadata and any(task.node == START for task in step.tasks):
                step.seconds = None
            return written
        step.tasks = _tasks_from_paths(thread, parent, writes) or _tasks_from_plan(thread, parent)
        # A replayed task keeps the writes of its first run, so a later branch has to compare states.
        if any(other.address < node.address and other.metadata.get("source") == "loop" for other in parent.children):
            return _compare_states(thread, parent, node, step, with_nodes=False)
        updates = [messages.update_of(thread, MESSAGES, write.value) for write in own if write.channel == MESSAGES]
        entries = [entry for update in updates for entry in update.entries]
        written = list(messages.flattened(entries[:2] if len(entries) > _MOST_NEW else entries))
        # A subgraph, or a node that rewrites the list, writes the old messages again.
        repeats = any(entry.is_removal for entry in entries) or any(m["role"] == "user" for m in written[:-1])
        repeats |= any(update.overwrites for update in updates)
        if parent.metadata.get("source") == "input":
            return []
        if len(entries) > _MOST_NEW or repeats:
            return _compare_states(thread, parent, node, step, with_nodes=False)
        return written
    return []


def _earlier_calls(node: Node, found: dict[Node, Step]) -> dict[str, str | None]:
    """`message_ids` of the nearest earlier step that has tool calls."""
    while node.parent in found and node.parent.address < node.address and not found[node.parent].message_ids:
        node = node.parent
    return found[node.parent].message_ids if node.parent in found else {}


def _add_tool_calls(node: Node, found: dict[Node, Step], written: list[dict[str, Any]]) -> None:
    step = found[node]
    names = {call["id"]: call["name"] for task in step.tasks for call in task.calls}
    # The approval node writes the model's message again, so calls that an earlier step made do not count twice.
    known = (
        _earlier_calls(node, found)
        if any(message["tool_calls"] or message["invalid_tool_calls"] for message in written)
        else {}
    )
    has_asked = node.parent is not None and node.parent.has_stopped
    for message in written:
        for call in (*message["tool_calls"], *message["invalid_tool_calls"]):
            names[call["id"]] = call["name"]
            step.message_ids[call["id"]], first = message["id"], known.get(call["id"], "")
            # Some models number their calls afresh in each message, and JS can write a message before it has an id.
            if not (has_asked if first is None else first == message["id"]):
                step.calls.append(call)
        if message["role"] == "tool":
            step.results.append(_result(message, names))


def _tasks_from_paths(thread: Thread, parent: Node, writes: dict[str, tuple[Write, ...]]) -> list[Task]:
    """The tasks after `parent`, named by their paths and the earlier step's Sends. Empty if any stays unnamed."""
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


def _tasks_from_plan(thread: Thread, parent: Node) -> list[Task]:
    if (record := thread.record(*parent.address[1:])) is None:
        return []
    planned = []
    with suppress(*UNREADABLE):
        planned = tasks.plan(thread, record)
    return tasks.tasks_at(thread, record, planned)


def _compare_states(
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
