"""A thread's checkpoints as a tree: forks, subgraphs, and what is waiting at each end."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from langgraph_compat.exchange.inspection import Waiting, waiting_at
from langgraph_compat.storage import compacting
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.upkeep.outline import Outline
from langgraph_compat.wire import ids
from langgraph_compat.wire.records import ERROR, INTERRUPT, Address, Metadata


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


def lineage(link: Link, thread_id: str) -> list[Node]:
    """Every checkpoint, by namespace and oldest first, linked to the others."""
    outline = Outline(link, thread_id)
    nodes = {
        address: Node(
            address,
            entry.parent and entry.parent.checkpoint_id,
            entry.metadata,
            sorted(filter(_is_state, outline.writes.get(address, ()))),
        )
        for address, entry in outline.checkpoints.items()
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
    ends = [a for a, node in nodes.items() if not node.children and {INTERRUPT, ERROR} & {*outline.writes.get(a, ())}]
    for record in outline.records(ends):
        nodes[record.address].waiting = waiting_at(compacting.expand(link, [record])[0])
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
