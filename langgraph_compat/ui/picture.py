"""Where each checkpoint of a lineage is drawn: a row for each, and a lane for each level of fork or subgraph."""

from dataclasses import dataclass
from typing import Literal

from langgraph_compat.thread.history import Node, walk

# Lengths are in the picture's units, of which ten make an em. style.css lays the labels out to match.
ROW_HEIGHT = 20
_MARGIN, _LANE_WIDTH, _LAST_LANE = 14, 12, 6
ROWS_PER_PAGE = 80


@dataclass(slots=True)
class Row:
    node: Node
    depth: int
    # "main", "fork" or "subgraph".
    line: str
    # A branch has a heading above its first checkpoint. A "stop" row ends one that was interrupted or failed.
    kind: Literal["heading", "checkpoint", "stop"]
    # The index of the row from which a line leads to this one.
    source: int | None


@dataclass(frozen=True, slots=True)
class Dot:
    row: Row
    lane: int
    x: int
    y: int


@dataclass(frozen=True, slots=True)
class Picture:
    dots: list[Dot]
    # Each path is its `Row.line` and its SVG commands.
    paths: list[tuple[str, str]]
    width: int
    height: int
    # The first rows of the pages before and after this one, and of the last page.
    earlier: int | None
    later: int | None
    last: int


def tip(node: Node) -> Node:
    """The newest checkpoint that follows from this one."""
    seen = {node}
    while node.children and node.children[-1] not in seen:
        seen.add(node := node.children[-1])
    return node


def rows_of(nodes: list[Node]) -> list[Row]:
    rows: list[Row] = []
    index: dict[Node, int] = {}
    for node, depth, branch in walk(nodes):
        source = index.get(above) if (above := node.parent or node.started_by) else None
        line = branch or ("main" if source is None else rows[source].line)
        if branch:
            rows.append(Row(node, depth, line, "heading", source))
            source = len(rows) - 1
        rows.append(Row(node, depth, line, "checkpoint", source))
        if node.has_stopped and not node.children:
            rows.append(Row(node, depth, line, "stop", len(rows) - 1))
        index[node] = len(rows) - 1
    return rows


def draw(rows: list[Row], around: Node | None, start: int | None = None) -> Picture:
    """A page of rows: from `start`, or else the one that has `around` in its middle."""
    last_start = max(0, len(rows) - ROWS_PER_PAGE)
    if start is None:
        start = next((i for i, row in enumerate(rows) if row.node is around), len(rows)) - ROWS_PER_PAGE // 2
    start = max(0, min(start, last_start))
    end = min(len(rows), start + ROWS_PER_PAGE)

    def dot(index: int) -> Dot:
        lane = min(rows[index].depth, _LAST_LANE)
        # A line to another page ends just outside the picture.
        place = max(start - 1, min(index, end)) - start
        return Dot(rows[index], lane, _MARGIN + lane * _LANE_WIDTH, place * ROW_HEIGHT + ROW_HEIGHT // 2)

    paths = [
        (row.line, _path(dot(row.source), dot(index)))
        for index, row in enumerate(rows[start:], start)
        # Below this page, only the lines that go straight on are in view.
        if row.source is not None and row.source < end and (index < end or row.kind != "heading")
    ]
    dots = list(map(dot, range(start, end)))
    return Picture(
        dots,
        list(dict.fromkeys(paths)),
        width=2 * _MARGIN + _LAST_LANE * _LANE_WIDTH,
        height=len(dots) * ROW_HEIGHT,
        earlier=max(0, start - ROWS_PER_PAGE) if start else None,
        later=end if end < len(rows) else None,
        last=last_start,
    )


def _path(source: Dot, target: Dot) -> str:
    if source.x == target.x:
        return f"M{source.x} {source.y}V{target.y}"
    turn, middle = target.y - ROW_HEIGHT, target.y - ROW_HEIGHT // 3
    return f"M{source.x} {source.y}V{turn}C{source.x} {middle} {target.x} {middle - 6} {target.x} {target.y}"
