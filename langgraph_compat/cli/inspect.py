"""The commands that show what is stored: threads, history, show and diff."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from difflib import SequenceMatcher
from itertools import groupby, islice
from typing import Annotated, Any

import typer

from langgraph_compat import inspection
from langgraph_compat.cli import output
from langgraph_compat.cli.options import DatabaseArgument, Json, Schema, Thread, reading, shifted
from langgraph_compat.db.connection import Connection
from langgraph_compat.inspection import Node, lineage, walk
from langgraph_compat.maintenance import catalog
from langgraph_compat.wire.tagged_json import to_json

_LONGEST_LABEL = 60


def _iso(time: datetime | None) -> str | None:
    return None if time is None else time.isoformat()


def _clock(time: datetime | None) -> str:
    return "" if time is None else f"{time:%Y-%m-%d %H:%M:%S%z}".replace("+0000", "Z")


def threads(
    database: DatabaseArgument = None,
    interrupted: Annotated[bool, typer.Option("--interrupted", help="Only those that wait for an answer.")] = False,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="At most this many.")] = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """List the threads, by id."""
    with reading(database, schema) as db:
        found = list(islice((t for t in catalog.all_threads(db) if t.interrupted or not interrupted), limit))
    if as_json:
        output.print_json([asdict(info) | {"last_activity": _iso(info.last_activity)} for info in found])
    elif found:
        rows = [(t.thread_id, _clock(t.last_activity), t.checkpoints, "yes" if t.interrupted else "") for t in found]
        output.print_table(["THREAD", "LAST ACTIVITY", "CHECKPOINTS", "INTERRUPTED"], rows, right=["CHECKPOINTS"])
    else:
        output.note("No threads.")


def history(
    database: DatabaseArgument = None,
    thread: Thread = None,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid flowchart.")] = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Show a thread's checkpoints as a tree, with forks, subgraphs and pending interrupts."""
    if mermaid and as_json:
        raise typer.BadParameter("give --mermaid or --json, not both.")
    database, thread_id = shifted(database, thread, names="THREAD")
    with reading(database, schema) as db:
        catalog.require(db, thread_id)
        nodes = db.snapshot(lambda conn: lineage(conn, thread_id))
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
        for text, style in output.waiting_lines(node.waiting.interrupts, node.waiting.errors):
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
                text for text, _ in output.waiting_lines(node.waiting.interrupts, node.waiting.errors, ids=False)
            ]
            label = _label(_step(node), node.address.checkpoint_id, *waiting) or "checkpoint"
            yield f'  {"  " if namespace else ""}{names[node]}["{label}"]{":::waiting" if waiting else ""}'
        if namespace:
            yield "  end"
    for node in nodes:
        yield from (f"  {names[node]} --> {names[child]}" for child in node.children)
        yield from (f"  {names[node]} -.-> {names[child]}" for child in node.subgraphs)
    yield "  classDef waiting stroke:#d97706,stroke-width:3px"


Namespace = Annotated[
    str | None, typer.Option(metavar="NS", help="A subgraph's namespace, as `history --json` has it.")
]
_HEADING = {
    "Thread": "thread_id",
    "Namespace": "namespace",
    "Checkpoint": "checkpoint_id",
    "Parent": "parent_id",
    "Time": "time",
    "Metadata": "metadata",
}


def show(
    database: DatabaseArgument = None,
    thread: Thread = None,
    checkpoint: Annotated[
        str | None, typer.Option("--checkpoint", "-c", metavar="ID", help="By default, the latest.")
    ] = None,
    namespace: Namespace = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Show one checkpoint: its state, pending writes and interrupts."""
    database, thread_id = shifted(database, thread, names="THREAD")
    with reading(database, schema) as db:
        catalog.require(db, thread_id)
        shown = db.snapshot(lambda conn: inspection.describe(conn, thread_id, namespace, checkpoint))
    if as_json:
        output.print_json(shown)
        return
    for label, key in _HEADING.items():
        if shown[key]:
            text = output.as_json(shown[key]) if key == "metadata" else str(shown[key])
            output.say(output.styled((f"{label:<11}", "bold"), text))
    output.say()
    if shown["values"] is None:
        output.say("The state is stored in one piece that only your serializer can open.")
    for channel, value in (shown["values"] or {}).items():
        _print_value(channel, value, "")
    if shown["writes"]:
        output.say()
        output.say("Pending writes", "bold")
    for task_id, writes in groupby(shown["writes"], lambda write: write["task_id"]):
        output.say(f"  task {task_id}", "dim")
        for write in writes:
            _print_value(write["channel"], write["value"], "    ")
    for text, style in output.waiting_lines(shown["interrupts"], shown["errors"]):
        output.say(text, style)


def _print_value(channel: str, value: Any, indent: str) -> None:
    parts = output.parts_of(value)
    output.say(output.styled(indent, (f"{channel}:", "cyan"), "" if parts else f" {output.in_brief(value)}"))
    for prefix, item in parts or ():
        output.say(f"{indent}  {prefix}{output.in_brief(item)}")


def diff(
    database: DatabaseArgument = None,
    thread: Thread = None,
    old: Annotated[str | None, typer.Argument(metavar="OLD", help="A checkpoint's id.")] = None,
    new: Annotated[str | None, typer.Argument(metavar="NEW", help="Another checkpoint's id.")] = None,
    namespace: Namespace = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints of a thread, channel by channel."""
    database, thread_id, *checkpoint_ids = shifted(database, thread, old, new, names="THREAD OLD NEW")

    def read(conn: Connection) -> list[dict[str, Any]]:
        return [inspection.channel_values(conn, inspection.find(conn, thread_id, namespace, i)) for i in checkpoint_ids]

    with reading(database, schema) as db:
        catalog.require(db, thread_id)
        before, after = db.snapshot(read)
    changes = []
    for channel in sorted(before.keys() | after.keys()):
        sides = {side: held[channel] for side, held in (("old", before), ("new", after)) if channel in held}
        if len(sides) == 1 or _exact(sides["old"]) != _exact(sides["new"]):
            change = "changed" if len(sides) == 2 else "added" if "new" in sides else "removed"
            changes.append({"channel": channel, "change": change, **sides})
    if as_json:
        output.print_json(changes)
    elif not changes:
        output.say("No channel differs.")
    else:
        for entry in changes:
            _print_change(entry)


def _exact(value: Any) -> str:
    """Text that tells 1, 1.0 and true apart, as `==` would not."""
    return json.dumps(value, sort_keys=True)


def _print_change(entry: dict[str, Any]) -> None:
    output.say(output.styled((entry["channel"], "cyan"), f" ({entry['change']})"))
    old, new = (
        (output.parts_of(entry[side]) or [("", entry[side])]) if side in entry else [] for side in ("old", "new")
    )
    matcher = SequenceMatcher(None, list(map(_exact, old)), list(map(_exact, new)))
    for action, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if action == "equal":
            output.say(f"    ({old_end - old_start:,} unchanged)", "dim")
            continue
        gone, come = old[old_start:old_end], new[new_start:new_end]
        # Messages can differ in a field that their brief form leaves out.
        look_alike = {output.in_brief(item) for _, item in gone} & {output.in_brief(item) for _, item in come}
        render = output.as_json if look_alike else output.in_brief
        for sign, style, parts in ("-", "red", gone), ("+", "green", come):
            for prefix, item in parts:
                output.say(f"  {sign} {prefix}{render(item)}", style)
