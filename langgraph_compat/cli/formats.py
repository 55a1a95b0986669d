"""`summary`, and the parts of `import` and `export` that are for other runtimes' files."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from itertools import chain, islice
from typing import Annotated, TypeAlias

import typer

from langgraph_compat.cli import output
from langgraph_compat.cli.options import Database, Json, Schema, reading, shifted
from langgraph_compat.exchange import files
from langgraph_compat.exchange.archive_reader import FORMAT
from langgraph_compat.exchange.formats import api
from langgraph_compat.exchange.moving import Mover
from langgraph_compat.storage.store import Store

Lines: TypeAlias = Iterator[tuple[int, str]]

# Also one that is reformatted or has lost its header, since the archive's reader explains those best.
_ARCHIVE_START = re.compile(
    rf'\[?\s*\{{\s*("type":\s*"(header|checkpoint|writes|transcript\w*|thread_end|end)"|"format":\s*"{FORMAT}")'
)


class FormatName(StrEnum):
    ARCHIVE = "archive"
    RUST = "rust"
    RALPH = "ralph"
    CODETETHER = "codetether"
    AGENT_STATE = "agent-state"


ImportFormat = Annotated[FormatName | None, typer.Option("--format", help="By default, it is detected.")]
ExportFormat = Annotated[
    FormatName, typer.Option("--format", help="Any but archive is another runtime's file, and takes one --thread.")
]
ImportThreads = Annotated[
    list[str] | None,
    typer.Option(
        "--thread",
        "-t",
        metavar="ID",
        help="From an archive, only this thread; may be repeated. For another format, the new thread's id.",
    ),
]


def summary(
    database: Database = None,
    thread: Annotated[str | None, typer.Argument(metavar="THREAD", help="The thread's id.")] = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Sum up a stopped run from its messages, as a prompt to resume it from."""
    database, thread = shifted(database, thread, names="THREAD")
    with reading(database, schema) as store:
        found = api.summarize(store, thread)
    if as_json:
        output.print_json(found)
    else:
        for line in found["resume_prompt"].split("\n"):
            output.say(line.removesuffix("\r").expandtabs(4))


def detect_archive(lines: Lines, given: FormatName | None) -> tuple[bool, Lines]:
    """Whether the file is to be read as an archive, and all its lines."""
    start = list(islice(lines, 3))
    looks_so = not start or bool(_ARCHIVE_START.match(" ".join(text[:200] for _, text in start)))
    # Tools such as `jq -S` put the header's keys in another order.
    looks_so = looks_so or bool(re.match(rf'\{{[^{{]*"format":\s*"{FORMAT}"', start[0][1][:2000]))
    return looks_so if given is None else given == FormatName.ARCHIVE, chain(start, lines)


def import_other(
    mover: Mover,
    file: str,
    lines: Lines,
    given: FormatName | None,
    threads: list[str] | None,
    replace: bool,
    as_json: bool,
) -> None:
    thread = _only(threads) if threads else None
    report = api.parse_file(files.text_of(lines), file, thread, given and given.value).store(mover, replace)
    if as_json:
        output.print_json(asdict(report))
        return
    if report.outcome == "unchanged":
        output.say(f"Thread {report.thread_id!r} holds this {report.format} file already.")
    else:
        replaced = ", in place of the one before" if report.outcome == "replaced" else ""
        output.say(f"Imported the {report.format} file as thread {report.thread_id!r}{replaced}.")
    _print_notes(report)


def export_other(store: Store, file: str, name: FormatName, threads: list[str] | None, as_json: bool) -> None:
    report = api.export_file(store, file, thread=_only(threads), format=name.value)
    if as_json and file != "-":
        output.print_json(asdict(report))
        return
    if file != "-":
        output.note(f"Exported thread {report.thread_id!r} as {report.format}.")
    _print_notes(report)


def _only(threads: list[str] | None) -> str:
    if threads is None or len(threads) != 1:
        raise typer.BadParameter("another runtime's file holds one thread, so give it once.", param_hint="--thread")
    return threads[0]


def _print_notes(report: api.FileReport) -> None:
    for text in report.notes:
        output.note(f"Note: {text}.", "yellow")
