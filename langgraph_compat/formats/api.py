"""The library calls for other runtimes' files."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from langgraph_compat.archive import files
from langgraph_compat.archive.limits import Limits, within_memory
from langgraph_compat.db.database import Database
from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError
from langgraph_compat.formats import base, validation
from langgraph_compat.formats.agent_server import AgentServer
from langgraph_compat.formats.agent_state import AgentState
from langgraph_compat.formats.base import Format
from langgraph_compat.formats.codetether import Codetether
from langgraph_compat.formats.ralph import Ralph
from langgraph_compat.formats.rust import Rust
from langgraph_compat.formats.state import pause_losses
from langgraph_compat.formats.summary import summary_of
from langgraph_compat.formats.validation import FieldError
from langgraph_compat.reader.stream import read_thread
from langgraph_compat.thread import catalog, tasks
from langgraph_compat.thread.thread import Key, SealedError, Thread
from langgraph_compat.transfer import access
from langgraph_compat.transfer.access import DatabaseLike
from langgraph_compat.transfer.copy import ThreadCopier
from langgraph_compat.transfer.masking import Masking
from langgraph_compat.transfer.recoding import Recoding, Staleness
from langgraph_compat.transfer.serializers import Serializers, serde_of
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.postgres_document import survives_jsonb
from langgraph_compat.wire.records import Checkpoint, CheckpointRecord, LayoutName, ThreadItem
from langgraph_compat.wire.values import ignore

FORMATS: dict[str, Format] = {
    format.name: format for format in (Rust(), Ralph(), Codetether(), AgentState(), AgentServer())
}
_NAMES = ", ".join(FORMATS)
# One key in common, such as `version` or `id`, says nothing.
_LEAST_LIKENESS = 2


@dataclass
class FileReport:
    """What the import or export of another runtime's file did."""

    format: str
    thread_id: str
    outcome: Literal["written", "replaced", "unchanged"] = "written"
    # What was dropped, changed or assumed.
    notes: list[str] = field(default_factory=list)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def import_file(
    database: DatabaseLike,
    file: files.File,
    *,
    thread_id: str | None = None,
    format: str | None = None,
    layout: LayoutName | None = None,
    replace: bool = False,
    accept_loss: bool = False,
    schema: str | None = None,
    limits: Limits | None = None,
    keep_metadata: Iterable[str] = (),
) -> FileReport:
    """Store another runtime's checkpoint file as a thread, whole or not at all. Repeating it is harmless.

    Args:
        database: A `SQLSaver`, or anything that it takes as a database.
        file: A path, "-" for standard input, or a binary file.
        thread_id: The new thread's id. By default, the id in the file, or else the file's name.
        format: "rust", "ralph", "codetether", "agent-state" or "agent-server". By default, it is detected.
        layout: How the thread is stored. By default, as the saver would, or "python".
        replace: Overwrite a different thread with this id.
        accept_loss: Go on where the thread cannot hold a value unchanged.
        schema: The Postgres schema of the tables.
        limits: What the file may hold, in place of the defaults.
        keep_metadata: Metadata keys whose secrets are not masked, beside those that a saver keeps.
    """
    with within_memory(files.name_of(file)), access.database_for(database, schema, write=True) as db:
        parsed = parse_file(files.read_text(file, limits), file, thread_id, format)
        if core := getattr(database, "_compat", None):
            layout = layout or core.layout.name
            db.call(lambda: core.check_plaintext(parsed.thread_id))
        copier = ThreadCopier(
            db,
            layout=layout,
            replace=replace,
            accept_loss=accept_loss,
            serializers=Serializers(target=serde_of(database)),
            masking=Masking(keep_metadata, database),
            target=database,
        )
        return parsed.write(copier, replace)


@dataclass
class ParsedFile:
    format: Format
    document: Any
    thread_id: str

    def write(self, copier: ThreadCopier, replace: bool) -> FileReport:
        report = FileReport(self.format.name, self.thread_id)
        if (losses := self.format.losses(self.document, self.thread_id)) and not copier.accept_loss:
            raise losses.refusal("the thread", "To import it all the same, pass --accept-loss (accept_loss=True).")
        report.notes += map(str, losses)
        self.format.mask(self.document, copier.masking.metadata)
        records = self.format.to_thread(self.document, self.thread_id, report._note)
        recoding = copier.recoding(self.thread_id)
        if recoding.hides:
            report._note("what the state does not hold of the file is dropped, since metadata is never encrypted")
        if not replace and (
            self._has_states(copier.db, records, recoding) if recoding.hides else self._is_in(copier.db)
        ):
            return FileReport(self.format.name, self.thread_id, "unchanged")
        changes = [text for text in report.notes if text in validation.CHANGES]
        if changes and recoding.hides and not copier.accept_loss:  # otherwise the metadata keeps the originals
            raise RefusedError(
                f"Thread {self.thread_id!r} cannot hold the file unchanged: {'; '.join(changes)}. Nothing was stored. "
                "To store it all the same, pass --accept-loss (accept_loss=True)."
            )
        copier.move(self.thread_id, lambda: records)
        moved = copier.finish()
        report.outcome = "replaced" if moved.replaced else "unchanged" if moved.unchanged else "written"
        report.notes += [*map(str, moved.losses), *moved.notes]
        return report

    def _has_states(self, db: Database, records: list[CheckpointRecord], recoding: Recoding) -> bool:
        """Whether the thread has this file's states and no others. An encrypted one cannot be exported to compare."""

        def state(item: ThreadItem) -> int:
            if isinstance(item, CheckpointRecord) and isinstance(
                held := sqlite_document.split(item.checkpoint), Checkpoint
            ):
                values = Checkpoint({}, held.channel_values)
                item = CheckpointRecord(item.address._replace(checkpoint_id=""), None, values, {}, item.writes)
            return recoding.fingerprint(item)

        staleness = Staleness()
        with suppress(RefusedError, DamagedDataError), access.transaction(db, write=False) as conn:
            held = recoding.from_target(read_thread(conn, self.thread_id, split=False), staleness)
            return list(map(state, held)) == list(map(state, records)) and not staleness.is_stale
        return False

    def _is_in(self, db: Database) -> bool:
        """Whether an export of the thread gives this file. Rows cannot be compared, as each import makes new ids."""
        # A thread that is absent or cannot be exported is not this file.
        with suppress(InvalidInputError, RefusedError, DamagedDataError), _reading(db, self.thread_id) as thread:
            return base.digest(self.format.from_thread(thread, ignore)) == base.digest(self.document)
        return False


def parse_file(text: str, file: files.File, thread: str | None, format: str | None) -> ParsedFile:
    document, name = validation.parse(text, file), files.name_of(file)
    chosen = _detected(document, name) if format is None else _named(format)
    try:
        chosen.check(document)
    except FieldError as error:
        raise InvalidInputError(
            f"Could not import {name} as {chosen.name}: {error}. Nothing was stored. Correct the file, or name "
            "another format with --format (format=)."
        ) from None
    thread_id = (chosen.thread_id(document) or _stem(file)) if thread is None else str(thread)
    if not thread_id or not survives_jsonb(thread_id):
        raise InvalidInputError(f"There is no usable thread id for {name}. Give one with --thread (thread_id=).")
    return ParsedFile(chosen, document, thread_id)


def _stem(file: files.File) -> str | None:
    if file == "-" or not isinstance(file, str | os.PathLike):
        return None
    return Path(file).name.removesuffix(".gz").removesuffix(".json")


def _named(name: str) -> Format:
    if name not in FORMATS:
        raise InvalidInputError(f"There is no format {name!r}. Choose one of {_NAMES}.")
    return FORMATS[name]


def _detected(document: Any, name: str) -> Format:
    best, second, *_ = sorted(FORMATS.values(), key=lambda format: -format.likeness(document))
    if best.likeness(document) < max(_LEAST_LIKENESS, second.likeness(document) + 1):
        raise InvalidInputError(
            f"The format of {name} is not recognised: it is not an archive, nor one of {_NAMES}. "
            "Nothing was stored. If it is one of those, name it with --format (format=) to see what it lacks."
        )
    return best


@contextmanager
def _reading(
    database: DatabaseLike, thread_id: str, schema: str | None = None, key: "Key | None" = None
) -> Iterator[Thread]:
    with access.database_for(database, schema, write=False) as db:
        catalog.require(db, thread_id)
        with access.transaction(db, write=False) as conn:
            yield Thread(conn, thread_id, key)


def export_file(
    database: DatabaseLike,
    file: files.File,
    *,
    thread_id: str,
    format: str,
    accept_loss: bool = False,
    schema: str | None = None,
    keep_metadata: Iterable[str] = (),
) -> FileReport:
    """Write a thread as another runtime's checkpoint file. The report's `notes` say what it drops.

    `file` is a path, which appears whole or not at all, "-" for standard output, or a binary file.
    No format holds a run that is paused or unfinished, so such a thread needs `accept_loss`.
    """
    chosen, report = _named(format), FileReport(format, str(thread_id))
    try:
        with _reading(database, report.thread_id, schema) as thread:
            document = chosen.from_thread(thread, report._note)
            run = tasks.run_state(thread, thread.at(thread.roots[-1]))
    except SealedError as error:  # its own advice is to give the key, which an export does not use
        raise RefusedError(
            f"Thread {report.thread_id!r} is stored as {error.tag!r}, which is encrypted or in a custom format, so its "
            "state cannot be read here. Export it as an archive, which keeps such values as they are."
        ) from None
    losses = pause_losses(report.thread_id, run.next, bool(run.interrupts))
    if losses and not accept_loss:
        raise losses.refusal(f"the {format} file", "To export it all the same, pass --accept-loss (accept_loss=True).")
    report.notes += map(str, losses)
    chosen.mask(document, (masking := Masking(keep_metadata, database)).metadata)
    report.notes += masking.notes
    with files.atomic_output(file) as stream:
        stream.write(validation.render(document))
    return report


def summarize(database: DatabaseLike, thread_id: str, *, schema: str | None = None) -> dict[str, Any]:
    """What a thread's run has done and was about to do, as plain JSON. `resume_prompt` says it to a model.

    It has codetether's fields, and `status`, `next`, `latest_request`, `final_answer`, `interrupts`, `errors` and
    `actions`. An action's outcome is succeeded, failed, rejected, answered by a person, awaiting approval, waiting (on
    an interrupt inside the tool), invalid arguments or unanswered.
    """
    core = getattr(database, "_compat", None)
    return summary_with(core and core.serializer, database, str(thread_id), schema)


def summary_with(
    key: "Key | None", database: DatabaseLike, thread_id: str, schema: str | None = None
) -> dict[str, Any]:
    with _reading(database, thread_id, schema, key) as thread:
        return summary_of(thread)
