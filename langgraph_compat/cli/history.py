"""`threads` and `history`."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from itertools import groupby, islice
from typing import Annotated, Any

import typer

from langgraph_compat.cli import output, values
from langgraph_compat.cli.options import Database, Json, Schema, Thread, reading, shifted
from langgraph_compat.exchange.lineage import Node, lineage, walk
from langgraph_compat.exchange.tagged import to_json
from langgraph_compat.storage.transfer import presence
from langgraph_compat.storage.upkeep import catalog

_LONGEST_LABEL = 60


def _iso(time: datetime | None) -> str | None:
    return None if time is None else time.isoformat()


def _clock(time: datetime | None) -> str:
    return "" if time is None else f"{time:%Y-%m-%d %H:%M:%S%z}".replace("+0000", "Z")


def threads(
    database: Database = None,
    interrupted: Annotated[bool, typer.Option("--interrupted", help="Only those that wait for an answer.")] = False,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="At most this many.")] = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """List the threads, by id."""
    with reading(database, schema) as store:
        found = list(islice((t for t in catalog.all_threads(store) if t.interrupted or not interrupted), limit))
    if as_json:
        output.print_json([asdict(info) | {"last_activity": _iso(info.last_activity)} for info in found])
    elif found:
        rows = [(t.thread_id, _clock(t.last_activity), t.checkpoints, "yes" if t.interrupted else "") for t in found]
        output.print_table(["THREAD", "LAST ACTIVITY", "CHECKPOINTS", "INTERRUPTED"], rows, right=["CHECKPOINTS"])
    else:
        output.note("No threads.")


def history(
    database: Database = None,
    thread: Thread = None,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid flowchart.")] = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Show a thread's checkpoints as a tree, with forks, subgraphs and pending interrupts."""
    if mermaid and as_json:
        raise typer.BadParameter("give --mermaid or --json, not both.")
    database, thread_id = shifted(database, thread, names="THREAD")
    with reading(database, schema) as store:
        presence.require(store, thread_id)
        nodes = store.snapshot(lambda link: lineage(link, thread_id))
    if as_json:
        output.print_json([_as_json(node) for node, _, _ in walk(nodes)])
    elif mermaid:
        for line in _flowchart(nodes):
            output.say(line)
    else:
        _print_tree(nodes)


def _as_json(node: Node) -> dict[str, Any]:
    return {
        **node.address._asdict(),
        "parent_id": node.parent_id,
        "started_by": node.started_by and node.started_by.address.checkpoint_id,
        "time": _iso(node.time),
        "metadata": to_json(node.metadata),
        "written": node.written,
        **asdict(node.waiting),
    }


def _step(node: Node) -> str:
    step, source = node.metadata.get("step"), node.metadata.get("source")
    return " ".join([*([] if step is None else [f"step {step}"]), *([] if source is None else [str(source)])])


def _print_tree(nodes: list[Node]) -> None:
    for node, depth, branch in walk(nodes):
        indent = "│ " * depth
        if branch is not None:
            title = f"subgraph {node.address.namespace.rpartition('|')[2]}" if branch == "subgraph" else branch
            output.say(output.styled((f"{indent[:-2]}├─╮ ", "dim"), (title, "magenta")))
        facts = [_clock(node.time), _step(node), f"writes {', '.join(node.written)}" if node.written else ""]
        told = "".join(f"  {fact}" for fact in facts if fact)
        output.say(output.styled((indent, "dim"), "● ", (node.address.checkpoint_id, "cyan"), told))
        for text, style in values.waiting_lines(node.waiting.interrupts, node.waiting.errors):
            output.say(output.styled((indent, "dim"), "  ", (text, style)))


def _label(*lines: str) -> str:
    """Anything but letters, digits and a few marks becomes an entity, so stored text is never syntax or HTML."""
    short = [line if len(line) <= _LONGEST_LABEL else f"{line[: _LONGEST_LABEL - 3]}..." for line in lines if line]
    return "<br>".join(re.sub(r"[^A-Za-z0-9 ,.?-]", lambda c: f"#{ord(c[0])};", output.safe(line)) for line in short)


def _flowchart(nodes: list[Node]) -> Iterator[str]:
    names = {node: f"c{number}" for number, node in enumerate(nodes)}
    yield "flowchart TD"
    for number, (namespace, group) in enumerate(groupby(nodes, lambda node: node.address.namespace)):
        if namespace:
            path = " / ".join(part.partition(":")[0] for part in namespace.split("|"))
            yield f'  subgraph s{number}["{_label(path) or "subgraph"}"]'
        for node in group:
            waiting = [
                text for text, _ in values.waiting_lines(node.waiting.interrupts, node.waiting.errors, ids=False)
            ]
            label = _label(_step(node), node.address.checkpoint_id, *waiting) or "checkpoint"
            yield f'  {"  " if namespace else ""}{names[node]}["{label}"]{":::waiting" if waiting else ""}'
        if namespace:
            yield "  end"
    for node in nodes:
        yield from (f"  {names[node]} --> {names[child]}" for child in node.children)
        yield from (f"  {names[node]} -.-> {names[child]}" for child in node.subgraphs)
    yield "  classDef waiting stroke:#d97706,stroke-width:3px"
