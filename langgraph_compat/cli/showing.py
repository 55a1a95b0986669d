"""`show` and `diff`."""

import json
from difflib import SequenceMatcher
from itertools import groupby
from typing import Annotated, Any

import typer

from langgraph_compat.cli import output, values
from langgraph_compat.cli.options import Database, Json, Schema, Thread, reading, shifted
from langgraph_compat.exchange import inspection
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.transfer import presence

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
    database: Database = None,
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
    with reading(database, schema) as store:
        presence.require(store, thread_id)
        shown = store.snapshot(lambda link: inspection.describe(link, thread_id, namespace, checkpoint))
    if as_json:
        output.print_json(shown)
        return
    for label, key in _HEADING.items():
        if shown[key]:
            text = values.as_json(shown[key]) if key == "metadata" else str(shown[key])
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
    for text, style in values.waiting_lines(shown["interrupts"], shown["errors"]):
        output.say(text, style)


def _print_value(channel: str, value: Any, indent: str) -> None:
    parts = values.parts_of(value)
    output.say(output.styled(indent, (f"{channel}:", "cyan"), "" if parts else f" {values.in_brief(value)}"))
    for prefix, item in parts or ():
        output.say(f"{indent}  {prefix}{values.in_brief(item)}")


def diff(
    database: Database = None,
    thread: Thread = None,
    old: Annotated[str | None, typer.Argument(metavar="OLD", help="A checkpoint's id.")] = None,
    new: Annotated[str | None, typer.Argument(metavar="NEW", help="Another checkpoint's id.")] = None,
    namespace: Namespace = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints of a thread, channel by channel."""
    database, thread_id, *checkpoint_ids = shifted(database, thread, old, new, names="THREAD OLD NEW")

    def read(link: Link) -> list[dict[str, Any]]:
        return [inspection.channel_values(link, inspection.find(link, thread_id, namespace, i)) for i in checkpoint_ids]

    with reading(database, schema) as store:
        presence.require(store, thread_id)
        before, after = store.snapshot(read)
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
        (values.parts_of(entry[side]) or [("", entry[side])]) if side in entry else [] for side in ("old", "new")
    )
    matcher = SequenceMatcher(None, list(map(_exact, old)), list(map(_exact, new)))
    for action, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if action == "equal":
            output.say(f"    ({old_end - old_start:,} unchanged)", "dim")
            continue
        gone, come = old[old_start:old_end], new[new_start:new_end]
        # Messages can differ in a field that their brief form leaves out.
        look_alike = {values.in_brief(item) for _, item in gone} & {values.in_brief(item) for _, item in come}
        render = values.as_json if look_alike else values.in_brief
        for sign, style, parts in ("-", "red", gone), ("+", "green", come):
            for prefix, item in parts:
                output.say(f"  {sign} {prefix}{render(item)}", style)
