"""The commands that move threads: copy, export and import, and `summary` for other runtimes."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from enum import StrEnum
from itertools import chain, islice
from typing import Annotated, Any, TypeAlias

import typer

from langgraph_compat.archive import files
from langgraph_compat.archive.api import ExportReport, export_archive, import_with
from langgraph_compat.archive.limits import ARCHIVE, DOCUMENT, Limits, within_memory
from langgraph_compat.archive.lines import FORMAT, ArchiveReader
from langgraph_compat.cli import output
from langgraph_compat.cli.keys import NEW_KEY_VARIABLE, serializers_for
from langgraph_compat.cli.options import DatabaseArgument, Json, Schema, Threads, key_from_environment, reading, shifted
from langgraph_compat.cli.output import counted
from langgraph_compat.db.database import Database
from langgraph_compat.formats import api
from langgraph_compat.layouts.js.hints import Hints
from langgraph_compat.thread.catalog import count_checkpoints
from langgraph_compat.thread.thread import KEY_VARIABLE
from langgraph_compat.transfer.access import open_database
from langgraph_compat.transfer.copy import ThreadCopier, TransferReport, copy_with, open_source
from langgraph_compat.transfer.masking import Masking
from langgraph_compat.transfer.renames import Renames
from langgraph_compat.transfer.serializers import Serializers
from langgraph_compat.transfer.sources.base import Source
from langgraph_compat.transfer.sources.other_tables import source_for
from langgraph_compat.wire.records import LayoutName

Lines: TypeAlias = Iterator[tuple[int, str]]

# This also matches an archive that is reformatted or has lost its header, which the archive's reader explains best.
_ARCHIVE_START = re.compile(
    rf'\[?\s*\{{\s*("type":\s*"(header|checkpoint|writes|transcript\w*|thread_end|end)"|"format":\s*"{FORMAT}")'
)


class FormatName(StrEnum):
    ARCHIVE = "archive"
    RUST = "rust"
    RALPH = "ralph"
    CODETETHER = "codetether"
    AGENT_STATE = "agent-state"
    AGENT_SERVER = "agent-server"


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
    database: DatabaseArgument = None,
    thread: Annotated[str | None, typer.Argument(metavar="THREAD", help="The thread's id.")] = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Sum up a run: what it did, and what it waits for, as a prompt for the next agent."""
    database, thread = shifted(database, thread, names="THREAD")
    with reading(database, schema) as db:
        found = api.summary_with(key_from_environment(), db, thread)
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
    copier: ThreadCopier,
    file: str,
    lines: Lines,
    given: FormatName | None,
    threads: list[str] | None,
    replace: bool,
    limits: Limits,
    as_json: bool,
) -> None:
    thread = _only(threads) if threads else None
    report = api.parse_file(files.text_of(lines, file, limits), file, thread, given and given.value).write(
        copier, replace
    )
    if as_json:
        output.print_json(asdict(report))
        return
    if report.outcome == "unchanged":
        output.say(f"Thread {report.thread_id!r} holds this {report.format} file already.")
    else:
        replaced = ", in place of the one before" if report.outcome == "replaced" else ""
        output.say(f"Imported the {report.format} file as thread {report.thread_id!r}{replaced}.")
    _print_notes(report)


def export_other(
    db: Database,
    file: str,
    name: FormatName,
    threads: list[str] | None,
    keep: list[str],
    accept_loss: bool,
    as_json: bool,
) -> None:
    report = api.export_file(
        db, file, thread_id=_only(threads), format=name.value, accept_loss=accept_loss, keep_metadata=keep
    )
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


def _print_notes(report: api.FileReport | ExportReport | TransferReport) -> None:
    for text in report.notes:
        output.note(f"Note: {text}.", "yellow")


class LayoutChoice(StrEnum):
    PYTHON = "python"
    JS = "js"
    COMPACT = "compact"


LayoutOption = Annotated[
    LayoutChoice | None,
    typer.Option("--layout", help="Convert to this layout. By default a thread keeps its language."),
]
Replace = Annotated[bool, typer.Option("--replace", help="Overwrite a different thread that has the same id.")]
AcceptLoss = Annotated[bool, typer.Option("--accept-loss", help="Go on where something cannot cross unchanged.")]
Keep = Annotated[
    list[str] | None,
    typer.Option("--keep-metadata", metavar="KEY", help="Do not mask this metadata key's secrets. May be repeated."),
]
Tasks = Annotated[
    list[str] | None,
    typer.Option(
        "--task", metavar="NAME", help="For --layout or renames: a @task or @entrypoint function. May be repeated."
    ),
]
Joins = Annotated[
    list[str] | None,
    typer.Option("--join", metavar="A+B:NODE", help="For --layout or renames: a joining edge. May be repeated."),
]


NodeRenames = Annotated[
    list[str] | None, typer.Option("--rename-node", metavar="OLD=NEW", help="A node's new name. May be repeated.")
]
KeyRenames = Annotated[
    list[str] | None, typer.Option("--rename-key", metavar="OLD=NEW", help="A state key's new name. May be repeated.")
]
ClassRenames = Annotated[
    list[str] | None,
    typer.Option("--rename-class", metavar="OLD=NEW", help="A class's new module and name. May be repeated."),
]
FieldRenames = Annotated[
    list[str] | None,
    typer.Option("--rename-field", metavar="CLASS:OLD=NEW", help="A field's new name. May be repeated."),
]


def _fields(given: list[str] | None) -> dict[str, dict[str, str]]:
    fields: dict[str, dict[str, str]] = {}
    for place, new in _names(given, "--rename-field").items():
        name, colon, old = place.partition(":")
        if not colon:
            raise typer.BadParameter("give the class too, as in store.Order:qty=quantity.", param_hint="--rename-field")
        fields.setdefault(name, {})[old] = new
    return fields


def _names(pairs: list[str] | None, option: str) -> dict[str, str]:
    names: dict[str, str] = {}
    for pair in pairs or ():
        old, equals, new = pair.partition("=")
        if not equals or names.setdefault(old, new) != new:
            raise typer.BadParameter(f"give each old name once, as OLD=NEW, and not {pair!r}.", param_hint=option)
    return names


def copy(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The database to read, or a .langgraph_api folder.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="The database to write. Its tables are created.")],
    threads: Threads = None,
    layout: LayoutOption = None,
    replace: Replace = False,
    accept_loss: AcceptLoss = False,
    tasks: Tasks = None,
    joins: Joins = None,
    nodes: NodeRenames = None,
    keys: KeyRenames = None,
    classes: ClassRenames = None,
    fields: FieldRenames = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report what would happen, and leave DST alone.")] = False,
    source_schema: Annotated[str | None, typer.Option(metavar="NAME", help="The Postgres schema in SRC.")] = None,
    target_schema: Annotated[str | None, typer.Option(metavar="NAME", help="The Postgres schema in DST.")] = None,
    allow_pickle: Annotated[
        bool,
        typer.Option(
            "--allow-pickle", help="Take old LangGraph's or Agent Server's pickled values. They can run code."
        ),
    ] = False,
    rekey: Annotated[
        bool, typer.Option("--rekey", help=f"Encrypt with ${NEW_KEY_VARIABLE}. Any old key is in ${KEY_VARIABLE}.")
    ] = False,
    decrypt: Annotated[
        bool, typer.Option("--decrypt", help=f"Store plain values. The key is in ${KEY_VARIABLE}.")
    ] = False,
    keep: Keep = None,
    as_json: Json = False,
) -> None:
    """Copy threads from one database to another, and check what was written."""
    names = _names(nodes, "--rename-node"), _names(keys, "--rename-key"), _names(classes, "--rename-class")
    renames = Renames(*names, _fields(fields)) if any(names) or fields else None
    serializers = serializers_for(rekey=rekey, decrypt=decrypt)
    with open_source(source, source_schema, None, allow_pickle) as origin, open_database(target, target_schema) as db:
        copier = _copier(db, layout, replace, accept_loss, tasks, joins, keep, serializers, renames, dry_run)
        with (
            _reporting(copier, "Would copy" if dry_run else "Copied", as_json),
            output.progress("Checkpoints", lambda: _total(origin, threads)) as copier.progress,
        ):
            copy_with(copier, origin, threads, allow_pickle)


def _total(source: Database | Source, threads: list[str] | None) -> int | None:
    return None if isinstance(source, Source) or source_for(source, False) else count_checkpoints(source, threads)


def export(
    database: DatabaseArgument = None,
    file: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Gzipped if it ends in .gz. - is standard output.")
    ] = "-",
    threads: Threads = None,
    format_name: ExportFormat = FormatName.ARCHIVE,
    shared: Annotated[
        bool, typer.Option("--shared", help="Keep compact values' pieces shared: archive version 2.")
    ] = False,
    accept_loss: AcceptLoss = False,
    keep: Keep = None,
    schema: Schema = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --output, print the counts as JSON.")] = False,
) -> None:
    """Write threads to an archive in JSON Lines, or one thread as another runtime's file."""
    if shared and format_name != FormatName.ARCHIVE:
        raise typer.BadParameter("only an archive can share pieces.", param_hint="--shared")
    with reading(database, schema) as db:
        if format_name != FormatName.ARCHIVE:
            return export_other(db, file, format_name, threads, keep or [], accept_loss, as_json)
        with output.progress("Checkpoints", lambda: count_checkpoints(db, threads), hide=file == "-") as advance:
            report = export_archive(
                db, file, thread_ids=threads, shared=shared, progress=advance, keep_metadata=keep or ()
            )
        if as_json and file != "-":
            output.print_json({name: count for name, count in asdict(report).items() if name != "notes"})
        elif file != "-":
            output.note(
                f"Exported {counted(report.threads, 'thread')}: {_contents(report.checkpoints, report.writes)}."
            )
        _print_notes(report)


def _limit(text: str) -> Any:
    return typer.Option(metavar="N", min=1, help=text, rich_help_panel="Limits")


def _per_record(what: str, archive: int, other: int) -> Any:
    return _limit(f"{what} in a line of an archive ({archive:,}) or in another runtime's file ({other:,}).")


RecordSize = Annotated[int | None, _per_record("Characters", ARCHIVE.record_size, DOCUMENT.record_size)]
RecordValues = Annotated[int | None, _per_record("JSON values", ARCHIVE.record_values, DOCUMENT.record_values)]
BlankLines = Annotated[int | None, _limit(f"Blank lines, beyond one for each other line ({ARCHIVE.blank_lines:,}).")]
Expansion = Annotated[int | None, _limit(f"How many times its size the file may unpack to ({ARCHIVE.expansion}).")]


def import_(
    database: DatabaseArgument = None,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="The file to read. - is standard input.")] = None,
    threads: ImportThreads = None,
    format_name: ImportFormat = None,
    layout: LayoutOption = None,
    replace: Replace = False,
    accept_loss: AcceptLoss = False,
    tasks: Tasks = None,
    joins: Joins = None,
    keep: Keep = None,
    schema: Schema = None,
    max_record_size: RecordSize = None,
    max_record_values: RecordValues = None,
    max_blank_lines: BlankLines = None,
    max_expansion: Expansion = None,
    as_json: Json = False,
) -> None:
    """Store the threads of an archive, or another runtime's file. Running it again is harmless."""
    database, file = shifted(database, file, names="FILE")
    limits = Limits(
        record_size=max_record_size,
        record_values=max_record_values,
        blank_lines=max_blank_lines,
        expansion=max_expansion,
    )
    with (
        within_memory(files.name_of(file)),
        open_database(database, schema) as db,
        closing(files.read_lines(file, limits)) as unread,
    ):
        copier = _copier(db, layout, replace, accept_loss, tasks, joins, keep)
        is_archive, lines = detect_archive(unread, format_name)
        if not is_archive:
            return import_other(copier, file, lines, format_name, threads, replace, limits, as_json)
        with _reporting(copier, "Imported", as_json), output.progress("Checkpoints") as copier.progress:
            import_with(copier, ArchiveReader(file, lines, limits), threads)


def _copier(
    db: Database,
    layout: LayoutChoice | None,
    replace: bool,
    accept_loss: bool,
    tasks: list[str] | None,
    joins: list[str] | None,
    keep: list[str] | None,
    serializers: Serializers | None = None,
    renames: Renames | None = None,
    dry_run: bool = False,
) -> ThreadCopier:
    chosen: LayoutName | None = None if layout is None else layout.value
    return ThreadCopier(
        db,
        layout=chosen,
        replace=replace,
        accept_loss=accept_loss,
        hints=Hints(tasks or (), joins or ()),
        serializers=serializers,
        renames=renames,
        dry_run=dry_run,
        masking=Masking(keep),
    )


@contextmanager
def _reporting(copier: ThreadCopier, verb: str, as_json: bool) -> Iterator[None]:
    """Finish, and say what was stored, even if an error or Ctrl-C came later."""
    report, has_finished = copier.report, False
    try:
        yield
        copier.finish()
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
    if report.renamed:
        sentences.append(f"{len(report.renamed):,} renamed.")
    if report.unchanged:
        sentences.append(f"{counted(report.unchanged, 'thread')} already there.")
    output.say(" ".join(sentences))
    if report.interrupts:
        output.say("Pending interrupts have new ids. An answer sent to an old id is ignored.")
        output.print_table(["THREAD", "OLD ID", "NEW ID"], report.interrupts)
    _print_notes(report)
    for loss in report.losses:
        output.note(f"Accepted loss: {loss}", "yellow")
    if ours := report.needs_our_saver:
        output.note(
            f"Warning: the official savers cannot read {counted(len(ours), 'thread')}, such as {ours[0]!r}, whose "
            "encrypted or custom values have no official form here. Use SQLSaver with the same serializer.",
            "yellow",
        )
