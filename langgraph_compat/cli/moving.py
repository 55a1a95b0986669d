"""`copy`, `export` and `import`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from langgraph_compat.cli import formats, output
from langgraph_compat.cli.formats import ExportFormat, FormatName, ImportFormat, ImportThreads
from langgraph_compat.cli.options import Database, Json, Schema, Threads, reading, shifted
from langgraph_compat.cli.output import counted
from langgraph_compat.exchange import files
from langgraph_compat.exchange.archive import export_archive, import_with
from langgraph_compat.exchange.archive_reader import ArchiveReader
from langgraph_compat.exchange.copying import copy_with
from langgraph_compat.exchange.moving import Mover, TransferReport
from langgraph_compat.exchange.translation import Hints
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.transfer.presence import count_checkpoints
from langgraph_compat.wire.records import Layout


class LayoutName(StrEnum):
    PYTHON = "python"
    JS = "js"
    COMPACT = "compact"


LayoutOption = Annotated[
    LayoutName | None, typer.Option("--layout", help="Convert to this layout. By default a thread keeps its language.")
]
Replace = Annotated[bool, typer.Option("--replace", help="Overwrite a different thread that has the same id.")]
AcceptLoss = Annotated[bool, typer.Option("--accept-loss", help="Go on where something cannot cross unchanged.")]
Tasks = Annotated[
    list[str] | None,
    typer.Option("--task", metavar="NAME", help="For --layout: a @task or @entrypoint function. May be repeated."),
]
Joins = Annotated[
    list[str] | None,
    typer.Option("--join", metavar="A+B:NODE", help="For --layout: an edge from several nodes. May be repeated."),
]


def copy(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The database to read.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="The database to write. Its tables are created.")],
    threads: Threads = None,
    layout: LayoutOption = None,
    replace: Replace = False,
    accept_loss: AcceptLoss = False,
    tasks: Tasks = None,
    joins: Joins = None,
    source_schema: Annotated[str | None, typer.Option(metavar="NAME", help="The Postgres schema in SRC.")] = None,
    target_schema: Annotated[str | None, typer.Option(metavar="NAME", help="The Postgres schema in DST.")] = None,
    as_json: Json = False,
) -> None:
    """Copy threads from one database to another, and check what was written."""
    with reading(source, source_schema) as origin, Store(target, target_schema) as store:
        mover = _mover(store, layout, replace, accept_loss, tasks, joins)
        with (
            _reporting(mover, "Copied", as_json),
            output.progress("Checkpoints", lambda: count_checkpoints(origin, threads)) as mover.progress,
        ):
            copy_with(mover, origin, threads)


def export(
    database: Database = None,
    file: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Gzipped if it ends in .gz. - is standard output.")
    ] = "-",
    threads: Threads = None,
    format_name: ExportFormat = FormatName.ARCHIVE,
    schema: Schema = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --output, print the counts as JSON.")] = False,
) -> None:
    """Write threads to an archive in JSON Lines, or one thread as another runtime's file."""
    with reading(database, schema) as store:
        if format_name != FormatName.ARCHIVE:
            return formats.export_other(store, file, format_name, threads, as_json)
        with output.progress("Checkpoints", lambda: count_checkpoints(store, threads), hide=file == "-") as advance:
            report = export_archive(store, file, threads=threads, progress=advance)
        if as_json and file != "-":
            output.print_json(asdict(report))
        elif file != "-":
            output.note(
                f"Exported {counted(report.threads, 'thread')}: {_contents(report.checkpoints, report.writes)}."
            )


def import_(
    database: Database = None,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="The file to read. - is standard input.")] = None,
    threads: ImportThreads = None,
    format_name: ImportFormat = None,
    layout: LayoutOption = None,
    replace: Replace = False,
    accept_loss: AcceptLoss = False,
    tasks: Tasks = None,
    joins: Joins = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Store the threads of an archive, or another runtime's file. Running it again is harmless."""
    database, file = shifted(database, file, names="FILE")
    with Store(database, schema) as store, closing(files.read_lines(file)) as unread:
        mover = _mover(store, layout, replace, accept_loss, tasks, joins)
        is_archive, lines = formats.detect_archive(unread, format_name)
        if not is_archive:
            return formats.import_other(mover, file, lines, format_name, threads, replace, as_json)
        with _reporting(mover, "Imported", as_json), output.progress("Checkpoints") as mover.progress:
            import_with(mover, ArchiveReader(file, lines), threads)


def _mover(
    store: Store,
    layout: LayoutName | None,
    replace: bool,
    accept_loss: bool,
    tasks: list[str] | None,
    joins: list[str] | None,
) -> Mover:
    chosen: Layout | None = None if layout is None else layout.value
    return Mover(store, layout=chosen, replace=replace, accept_loss=accept_loss, hints=Hints(tasks or (), joins or ()))


@contextmanager
def _reporting(mover: Mover, verb: str, as_json: bool) -> Iterator[None]:
    """Finish, and say what was stored, even if an error or Ctrl-C came later."""
    report, has_finished = mover.report, False
    try:
        yield
        mover.finish()
        has_finished = True
    finally:
        if as_json and (has_finished or report.stored or report.failed):
            named = {name: [item._asdict() for item in getattr(report, name)] for name in ("interrupts", "losses")}
            output.print_json(asdict(report) | named)
        elif has_finished or report.stored:
            _print_report(report, verb)


def _contents(checkpoints: int, writes: int) -> str:
    return f"{counted(checkpoints, 'checkpoint')}, {counted(writes, 'write')}"


def _print_report(report: TransferReport, verb: str) -> None:
    threads = counted(report.written + report.replaced, "thread")
    sentences = [f"{verb} {threads}: {_contents(report.checkpoints, report.writes)}."]
    if report.replaced:
        sentences.append(f"{report.replaced:,} replaced.")
    if report.unchanged:
        sentences.append(f"{counted(report.unchanged, 'thread')} already there.")
    output.say(" ".join(sentences))
    if report.interrupts:
        output.say("Pending interrupts have new ids. An answer sent to an old id is ignored.")
        output.print_table(["THREAD", "OLD ID", "NEW ID"], report.interrupts)
    for loss in report.losses:
        output.note(f"Accepted loss: {loss}", "yellow")
    if ours := report.needs_our_saver:
        output.note(
            f"Warning: the official savers cannot read {counted(len(ours), 'thread')}, such as {ours[0]!r}, whose "
            "encrypted or custom values have no official form here. Use SQLSaver with the same serializer.",
            "yellow",
        )
