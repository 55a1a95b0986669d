"""The commands that show what is stored: threads, history, messages, show and diff."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from datetime import datetime, timedelta
from enum import StrEnum
from itertools import groupby
from typing import Annotated, Any, TypeVar

import typer

from langgraph_compat.cli import output
from langgraph_compat.cli.options import (
    DB_VARIABLE,
    DatabaseArgument,
    Json,
    Schema,
    ThreadId,
    database_of,
    key_from_environment,
    reading,
    shifted,
)
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.thread import catalog, checkpoints, conversation, listing, state
from langgraph_compat.thread import metadata as thread_metadata
from langgraph_compat.thread.brief import abbreviated, call_text, in_brief, is_encrypted, parts_of, place_of, shortened
from langgraph_compat.thread.brief import as_json as json_text
from langgraph_compat.thread.checkpoints import stops_json, task_json
from langgraph_compat.thread.history import Node, Step, lineage, steps_to, walk
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.thread import KEY_VARIABLE, Thread
from langgraph_compat.wire import secrets
from langgraph_compat.wire.tagged_json import to_json

T = TypeVar("T")

_LONGEST_LABEL = 60
_LONGEST_LINE = 200
_NEEDS_REDUCER = "(These are the writes to a DeltaChannel. Only the graph's own reducer can make its value of them.)"

Namespace = Annotated[
    str | None, typer.Option(metavar="NS", help="A subgraph's namespace, as `history --json` has it.")
]
CheckpointOption = Annotated[
    str | None,
    typer.Option("--checkpoint", "-c", metavar="ID", help="Its id, or a unique part of it. By default, the latest."),
]

Whole = Annotated[bool, typer.Option("--whole", help="Print inline images and other base64 whole, as --json does.")]


class OrderChoice(StrEnum):
    ID = "id"
    RECENT = "recent"


class StatusChoice(StrEnum):
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    UNFINISHED = "unfinished"


class RunChoice(StrEnum):
    RUNNING = "running"
    STOPPED = "stopped"
    ABANDONED = "abandoned"


def _iso(time: datetime | None) -> str | None:
    return None if time is None else time.isoformat()


def _timestamp(time: datetime | None) -> str:
    return "" if time is None else f"{time:%Y-%m-%d %H:%M:%S%z}".replace("+0000", "Z")


def _read(database: str, schema: str | None, thread_id: str, read: Callable[[Thread], T]) -> T:
    key = key_from_environment()
    with reading(database, schema) as db:
        catalog.require(db, thread_id)
        return db.snapshot(lambda conn: read(Thread(conn, thread_id, key)))


def _thread_json(info: listing.ThreadInfo) -> dict[str, Any]:
    return asdict(info) | {"last_activity": _iso(info.last_activity), "created_at": _iso(info.created_at)}


def thread_(
    database: DatabaseArgument = None, thread: ThreadId = None, schema: Schema = None, as_json: Json = False
) -> None:
    """Show one thread's title, metadata and status."""
    database, thread_id = shifted(database, thread, names="THREAD")
    with reading(database, schema) as db:
        found = _thread_json(listing.one(db, thread_id, key_from_environment()))
    if as_json:
        return output.print_json(found)
    for name, value in found.items():
        if name != "cursor" and value:
            output.say(f"{name}: {value if isinstance(value, str) else json_text(value)}")


def threads(
    database: DatabaseArgument = None,
    order: Annotated[OrderChoice, typer.Option(help="By id, or the pinned and latest first.")] = OrderChoice.ID,
    status: Annotated[StatusChoice | None, typer.Option(help="Only those with this status.")] = None,
    run: Annotated[RunChoice | None, typer.Option(help="Only those whose last run is in this state.")] = None,
    metadata: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Only those whose metadata has this. May be repeated."),
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only those with this in a message, title or error, in any case.")
    ] = None,
    unanswered: Annotated[
        bool, typer.Option("--unanswered", help="Only those with a call that has no result.")
    ] = False,
    after: Annotated[
        str | None, typer.Option(metavar="CURSOR", help="Go on after the thread that has this `cursor` in --json.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="At most this many.")] = None,
    count: Annotated[bool, typer.Option("--count", help="Print only how many match.")] = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """List the threads, each with its status and title."""
    try:
        wanted = thread_metadata.parse(metadata or [])
    except InvalidInputError as error:
        raise typer.BadParameter(str(error), param_hint="--metadata") from None
    query = listing.ThreadQuery(order.value, wanted, None if status is None else status.value, search)
    query = query._replace(run=None if run is None else run.value, unanswered=unanswered)
    if count and (query.reads_messages or after or limit is not None):
        raise typer.BadParameter("it goes with --metadata, --status and --run only.", param_hint="--count")
    with reading(database, schema) as db:
        if count:
            return output.print_json(
                listing.count(db, query.status, key_from_environment(), wanted=wanted, run=query.run, strict=True)
            )
        page = listing.page(db, query, key_from_environment(), after, sys.maxsize if limit is None else limit)
    if as_json:
        output.print_json(list(map(_thread_json, page.threads)))
    elif page.threads:
        rows = [
            (t.thread_id, _timestamp(t.last_activity), t.checkpoints, t.status or "?", shortened(t.title or "", 60))
            for t in page.threads
        ]
        output.print_table(["THREAD", "LAST ACTIVITY", "CHECKPOINTS", "STATUS", "TITLE"], rows, right=["CHECKPOINTS"])
    elif not page.errors:
        output.note("No threads.")
    if page.errors:
        left_out = output.counted(page.unreadable, "thread")
        raise RefusedError(f"The list left out {left_out} that could not be read. {page.errors[0]}")


def history(
    database: DatabaseArgument = None,
    thread: ThreadId = None,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid flowchart.")] = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Show a thread's steps as a tree: the nodes and tools that ran, their times, and what stopped the run.

    An earlier interrupt or error shows as `had asked` or `had raised`, and a static breakpoint does not show.

    After a prune, or with durability="exit", one line can stand for several steps.
    """
    if mermaid and as_json:
        raise typer.BadParameter("give --mermaid or --json, not both.")
    database, thread_id = shifted(database, thread, names="THREAD")
    steps = _read(database, schema, thread_id, lambda view: steps_to(view, lineage(view)))
    nodes = list(steps)
    if as_json:
        output.print_json([_as_json(node, steps[node]) for node, _, _ in walk(nodes)])
    elif mermaid:
        for line in _flowchart(nodes, steps):
            output.say(line)
    else:
        _print_tree(nodes, steps)


def _as_json(node: Node, step: Step) -> dict[str, Any]:
    return {
        **node.address._asdict(),
        "parent_id": node.parent_id,
        "started_by": node.started_by and node.started_by.address.checkpoint_id,
        "name": node.name,
        "time": _iso(node.time),
        "seconds": step.seconds,
        "metadata": to_json(secrets.shown(node.metadata)),
        "tasks": list(map(task_json, step.tasks)),
        "stopped": list(map(task_json, step.stopped)),
        "tool_calls": step.calls,
        "tool_results": step.results,
        "discarded_results": step.discarded,
        "written": node.written,
        "next": list(step.pending.next) if step.pending else [],
        **stops_json(step.pending),
    }


def _step_label(node: Node) -> str:
    step, source = node.metadata.get("step"), node.metadata.get("source")
    return " ".join([*([] if step is None else [f"step {step}"]), *([] if source in (None, "loop") else [str(source)])])


def _with_counts(names: Iterable[object]) -> str:
    return ", ".join(f"{name}" + (f" x{n}" if n > 1 else "") for name, n in Counter(names).items())


def _nodes_run(step: Step) -> str:
    return _with_counts(task.node for task in step.tasks if task.node)


def _outcome(result: dict[str, Any]) -> str:
    return {"succeeded": "success", "failed": "error"}.get(result["outcome"]) or str(result["outcome"])


def _results(results: list[dict[str, Any]]) -> str:
    return _with_counts(f"{result['name'] or 'a tool'} ({_outcome(result)})" for result in results)


def _duration(seconds: float | None) -> str:
    if seconds is None or seconds < 0:
        return ""
    if seconds < 60:
        return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    return str(timedelta(seconds=round(seconds)))


def _stop_lines(stops: dict[str, Any], *, brief: bool) -> Iterator[tuple[str, str]]:
    """A line for each interrupt and error, with its style."""

    def line(kind: str, stop: dict[str, Any], text: str) -> str:
        place = f" in {shortened(place_of(stop), _LONGEST_LINE) if brief else place_of(stop)}" if place_of(stop) else ""
        return f"{kind}{place}: {shortened(text, _LONGEST_LINE) if brief else text}"

    for stop in stops["interrupts"]:
        yield line(f"interrupt {stop['id'] or ''}".rstrip(), stop, json_text(stop["value"])), "yellow"
    for stop in stops["errors"]:
        yield line("error", stop, stop["message"]), "red"


def _notes(step: Step) -> Iterator[tuple[str, str]]:
    """Lines on the step's earlier interrupts and errors, and on the tasks that follow it, each with its style."""
    for task in step.stopped:
        place = shortened(place_of({"inside": [], "node": task.node, "calls": task.calls}), _LONGEST_LINE) or "a task"
        for interrupt in task.interrupts:
            yield f"{place} had asked: {shortened(json_text(interrupt['value']), _LONGEST_LINE)}", "dim"
        if task.error:
            yield f"{place} had raised: {shortened(task.error, _LONGEST_LINE)}", "dim"
    if step.discarded:
        yield f"had finished, but its result was dropped: {_results(step.discarded)}", "dim"
    if step.pending:
        if done := _with_counts(
            task.calls[0]["name"] if task.calls else task.node
            for task in step.pending.tasks
            if task.finished and task.node
        ):
            yield f"done: {done}", ""
        if step.pending.next:
            yield f"next: {_with_counts(step.pending.next)}", ""
        yield from _stop_lines(stops_json(step.pending), brief=True)


def _print_tree(nodes: list[Node], steps: dict[Node, Step]) -> None:
    for node, depth, branch in walk(nodes):
        indent, step = "│ " * depth, steps[node]
        if branch is not None:
            call = node.address.namespace.rpartition("|")[2]
            named = call if call.partition(":")[0] == node.name else f"{node.name} ({call})"
            title = f"subgraph {named}" if branch == "subgraph" else branch
            output.say(output.styled((f"{indent[:-2]}├─╮ ", "dim"), (title, "magenta")))
        results = _results(step.results)
        calls = _with_counts(f"{call['name']}{' (invalid arguments)' * ('error' in call)}" for call in step.calls)
        facts = [
            _timestamp(node.time),
            _step_label(node),
            _nodes_run(step),
            calls and f"calls {calls}",
            results,
            _duration(step.seconds),
        ]
        details = "".join(f"  {fact}" for fact in facts if fact)
        output.say(output.styled((indent, "dim"), "● ", (node.address.checkpoint_id, "cyan"), details))
        for text, style in _notes(step):
            output.say(output.styled((indent, "dim"), "  ", (text, style)))


def _label(*lines: str) -> str:
    """A Mermaid label. All but letters, digits and a few marks is escaped, so stored text is never syntax or HTML."""
    short = [line if len(line) <= _LONGEST_LABEL else f"{line[: _LONGEST_LABEL - 3]}..." for line in lines if line]
    return "<br>".join(re.sub(r"[^A-Za-z0-9 ,.?-]", lambda c: f"#{ord(c[0])};", output.safe(line)) for line in short)


def _flowchart(nodes: list[Node], steps: dict[Node, Step]) -> Iterator[str]:
    names = {node: f"c{number}" for number, node in enumerate(nodes)}
    yield "flowchart TD"
    for number, (namespace, members) in enumerate(groupby(nodes, lambda node: node.address.namespace)):
        group = list(members)
        if namespace:
            outer = [part.partition(":")[0] for part in namespace.split("|") if not part.isdigit()][:-1]
            path = " / ".join([*outer, group[0].name or ""])
            yield f'  subgraph s{number}["{_label(path) or "subgraph"}"]'
        for node in group:
            waiting = [text for text, _ in _stop_lines(_without_ids(steps[node]), brief=True)]
            label = (
                _label(_step_label(node), _nodes_run(steps[node]), node.address.checkpoint_id, *waiting) or "checkpoint"
            )
            yield f'  {"  " if namespace else ""}{names[node]}["{label}"]{":::waiting" if waiting else ""}'
        if namespace:
            yield "  end"
    for node in nodes:
        yield from (f"  {names[node]} --> {names[child]}" for child in node.children)
        yield from (f"  {names[node]} -.-> {names[child]}" for child in node.subgraphs)
    yield "  classDef waiting stroke:#d97706,stroke-width:3px"


def _without_ids(step: Step) -> dict[str, Any]:
    stops = stops_json(step.pending)
    return stops | {"interrupts": [stop | {"id": None} for stop in stops["interrupts"]]}


def messages(
    database: DatabaseArgument = None,
    thread: ThreadId = None,
    checkpoint: CheckpointOption = None,
    namespace: Namespace = None,
    channel: Annotated[str, typer.Option(metavar="KEY", help="The state key that holds the messages.")] = MESSAGES,
    full: Annotated[bool, typer.Option("--full", help="Also those that were summarized or trimmed.")] = False,
    before: Annotated[
        str | None, typer.Option(metavar="ID", help="Only those before the one with this `id` or `cursor` in --json.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="At most this many, the newest.")] = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Print a thread's conversation."""

    def read(view: Thread) -> list[dict[str, Any]]:
        record, pending = checkpoints.find(view, namespace, checkpoint), checkpoint is None
        return conversation.read(view, record, channel, pending=pending, full=full, before=before, limit=limit)

    database, thread_id = shifted(database, thread, names="THREAD")
    found = _read(database, schema, thread_id, read)
    if as_json:
        return output.print_json(found)
    if not found and before is None and limit is None:
        output.note(f"There are no messages under the state key {channel!r}. `langgraph-compat show` prints the state.")
    for message in found:
        if message is not found[0]:
            output.say()
        _print_message(abbreviated(message))


def _print_message(message: dict[str, Any]) -> None:
    role = "summary" if message["summary"] else message["role"]
    marks = [message["outcome"] and _outcome(message), message["hidden"] and not message["summary"] and "hidden"]
    who = " ".join(filter(None, [role, message["name"], *(f"({mark})" for mark in marks if mark)]))
    time = _timestamp(message["created_at"] and datetime.fromisoformat(message["created_at"]))
    style = "bold red" if message["status"] == "error" or message["outcome"] == "failed" else "bold"
    output.say(output.styled((who, style), (f"  {time}".rstrip(), "dim")))
    for block in message["blocks"]:
        if block["type"] in ("text", "refusal"):
            for line in f"{'[refusal] ' * (block['type'] == 'refusal')}{block['text']}".split("\n"):
                output.say("  " + line.removesuffix("\r").expandtabs(4))
        elif block["type"] != "tool_call":
            output.say(f"  [{block.get('kind', block['type'])}]", "dim")
    for call in message["tool_calls"]:
        output.say(f"  calls {call_text(call)}", "cyan")
        if review := message["reviews"].get(call["id"]):
            instead = f", to {call_text(review['executed'])}" if review["executed"] else ""
            output.say(f"    reviewer's decision: {review['decision']}{instead}", "yellow")
    for call in message["invalid_tool_calls"]:
        output.say(f"  calls {call_text(call)} (invalid arguments)", "red")


_HEADING = {
    "Thread": "thread_id",
    "Namespace": "namespace",
    "Checkpoint": "checkpoint_id",
    "Parent": "parent_id",
    "Time": "time",
    "Metadata": "metadata",
    "Status": "status",
    "Next": "next",
}


def show(
    database: DatabaseArgument = None,
    thread: ThreadId = None,
    checkpoint: CheckpointOption = None,
    namespace: Namespace = None,
    whole: Whole = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Show one checkpoint: its state, next nodes, pending writes, interrupts and errors."""

    def read(view: Thread) -> dict[str, Any]:
        return checkpoints.describe(
            view, checkpoints.find(view, namespace, checkpoint), is_named=checkpoint is not None
        )

    database, thread_id = shifted(database, thread, names="THREAD")
    shown = _read(database, schema, thread_id, read)
    if as_json:
        output.print_json(shown)
        return
    shown = shown if whole else abbreviated(shown)
    texts = shown | {
        "metadata": shown["metadata"] and json_text(shown["metadata"]),
        "next": _with_counts(shown["next"]),
    }
    for label, key in _HEADING.items():
        if texts[key]:
            output.say(output.styled((f"{label:<11}", "bold"), str(texts[key])))
    output.say()
    if shown["values"] is None:
        output.say(
            f"The state is stored in one piece that only your serializer, or its key in {KEY_VARIABLE}, can open."
        )
    for channel, value in (shown["values"] or {}).items():
        _print_value(channel, value, "")
    if is_encrypted([shown["values"], shown["writes"]]):
        output.note(f"Some of the values are encrypted. Set {KEY_VARIABLE} to their key.")
    if shown["writes"]:
        output.say()
        output.say("Pending writes", "bold")
    for (task_id, node), writes in groupby(shown["writes"], lambda write: (write["task_id"], write["node"])):
        output.say(f"  task {task_id}" + (f" ({node})" if node else ""), "dim")
        for write in writes:
            _print_value(write["channel"], write["value"], "    ")
    for text, style in _stop_lines(shown, brief=False):
        output.say(text, style)


def _print_value(channel: str, value: Any, indent: str) -> None:
    parts = parts_of(value)
    output.say(output.styled(indent, (f"{channel}:", "cyan"), "" if parts else f" {in_brief(value)}"))
    if isinstance(value, dict) and value.keys() == {"$delta"}:
        output.say(f"{indent}  {_NEEDS_REDUCER}", "dim")
    for prefix, item in parts or ():
        output.say(f"{indent}  {prefix}{in_brief(item)}")


def _diff_arguments(given: list[str]) -> list[str]:
    """DB, THREAD and up to two checkpoints. DB comes from the environment unless the first argument looks like one."""
    is_database = bool(given) and ("://" in given[0] or os.path.isfile(given[0]))
    if DB_VARIABLE in os.environ and len(given) < 4 and not (is_database and len(given) > 1):
        given = [database_of(None), *given]
    if len(given) < 2:
        raise typer.BadParameter(f"give DB THREAD, or set {DB_VARIABLE} and give THREAD.")
    return given


def diff(
    database: DatabaseArgument = None,
    thread: ThreadId = None,
    old: Annotated[
        str | None,
        typer.Argument(metavar="OLD", help="A checkpoint's id, or a unique part of it. Alone, the step that made it."),
    ] = None,
    new: Annotated[str | None, typer.Argument(metavar="NEW", help="Another. With neither, the last step.")] = None,
    namespace: Namespace = None,
    whole: Whole = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints of a thread, channel by channel."""
    database, thread_id, *named = _diff_arguments([one for one in (database, thread, old, new) if one is not None])

    def read(view: Thread) -> list[dict[str, Any]]:
        last = checkpoints.find(view, namespace, named[-1] if named else None)
        if len(named) == 2:
            before = state.shown_values(view, checkpoints.find(view, namespace, named[0]))
        else:
            before = state.parent_values(view, last)
        # One value is encrypted differently each time, so comparing without the key would invent changes.
        if is_encrypted(found := state.changes(before, state.shown_values(view, last))):
            raise RefusedError(
                f"Thread {thread_id!r} has encrypted values. Set {KEY_VARIABLE} to their key to compare them."
            )
        return found

    changes = _read(database, schema, thread_id, read)
    if as_json:
        output.print_json(changes)
    elif not changes:
        output.say("No channel differs.")
    else:
        for entry in changes:
            _print_change(entry, (lambda value: value) if whole else abbreviated)


def _print_change(entry: dict[str, Any], cut: Callable[[Any], Any]) -> None:
    output.say(output.styled((entry["channel"], "cyan"), f" ({entry['change']})"))
    if isinstance(entry.get("new"), dict) and entry["new"].keys() == {"$delta"}:
        output.say(f"  {_NEEDS_REDUCER}", "dim")
    for unchanged, removed, added in state.hunks(entry):
        if unchanged:
            output.say(f"    ({unchanged:,} unchanged)", "dim")
        # Messages can differ in a field that their brief form leaves out.
        look_alike = {in_brief(item) for _, item in removed} & {in_brief(item) for _, item in added}
        render = json_text if look_alike else in_brief
        for sign, style, parts in ("-", "red", removed), ("+", "green", added):
            for prefix, item in parts:
                output.say(f"  {sign} {prefix}{render(cut(item))}", style)
    for file in entry.get("files", ()):
        output.say(f"  {file['path']} ({file['change']})", "bold")
        for line in file["lines"]:
            output.say(f"    {cut(line)}".expandtabs(4), {"+": "green", "-": "red", "@": "dim"}.get(line[0], ""))
