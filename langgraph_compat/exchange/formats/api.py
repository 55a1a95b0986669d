"""The library calls for other runtimes' files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError
from langgraph_compat.exchange import files
from langgraph_compat.exchange.formats import documents, patches
from langgraph_compat.exchange.formats.agent_state import AgentState
from langgraph_compat.exchange.formats.codetether import Codetether
from langgraph_compat.exchange.formats.documents import Note, ignore
from langgraph_compat.exchange.formats.fields import FieldError
from langgraph_compat.exchange.formats.format import Format
from langgraph_compat.exchange.formats.ralph import Ralph
from langgraph_compat.exchange.formats.rust import Rust
from langgraph_compat.exchange.formats.stored import StoredThread
from langgraph_compat.exchange.formats.summary import summary_of
from langgraph_compat.exchange.moving import Mover
from langgraph_compat.exchange.serializers import Serializers
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.transfer import access, presence
from langgraph_compat.storage.transfer.reading import read_thread
from langgraph_compat.storage.transfer.recoding import Condition, Recoding
from langgraph_compat.wire import whole
from langgraph_compat.wire.postgres_form import survives_jsonb
from langgraph_compat.wire.records import Checkpoint, CheckpointRecord, Layout, ThreadItem

FORMATS: dict[str, Format] = {format.name: format for format in (Rust(), Ralph(), Codetether(), AgentState())}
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
    database: Any,
    file: files.File,
    *,
    thread: str | None = None,
    format: str | None = None,
    layout: Layout | None = None,
    replace: bool = False,
    accept_loss: bool = False,
) -> FileReport:
    """Store another runtime's checkpoint file as a thread, whole or not at all. Repeating it is harmless.

    Args:
        database: A `SQLSaver`, or anything that it takes as a database.
        file: A path, "-" for standard input, or a binary file.
        thread: The new thread's id. By default, the id in the file, or else the file's name.
        format: "rust", "ralph", "codetether" or "agent-state". By default, it is detected.
        layout: How the thread is stored. By default, as the saver would, or "python".
        replace: Overwrite a different thread with this id.
        accept_loss: With layout "js", go on where a value cannot cross unchanged.
    """
    parsed = parse_file(files.read_text(file), file, thread, format)
    with access.store_for(database, write=True) as store:
        layout = layout or getattr(database, "_layout", None)
        mover = Mover(
            store, layout=layout, replace=replace, accept_loss=accept_loss, serializers=Serializers(target=database)
        )
        return parsed.store(mover, replace)


@dataclass
class ParsedFile:
    format: Format
    document: Any
    thread_id: str

    def store(self, mover: Mover, replace: bool) -> FileReport:
        report = FileReport(self.format.name, self.thread_id)
        records = self.format.to_thread(self.document, self.thread_id, report._note)
        recoding = mover.recoding(self.thread_id)
        if recoding.hides:
            report._note("what the state does not hold of the file is dropped, since metadata is never encrypted")
        if not replace and (
            self._has_states(mover.store, records, recoding) if recoding.hides else self._is_in(mover.store)
        ):
            return FileReport(self.format.name, self.thread_id, "unchanged")
        mover.move(self.thread_id, lambda: records)
        moved = mover.finish()
        report.outcome = "replaced" if moved.replaced else "written"
        report.notes += map(str, moved.losses)
        return report

    def _has_states(self, store: Store, records: list[CheckpointRecord], recoding: Recoding) -> bool:
        """A hidden thread cannot be exported, so the test is whether it has this file's states and no others."""

        def state(item: ThreadItem) -> int:
            if isinstance(item, CheckpointRecord) and isinstance(held := whole.split(item.checkpoint), Checkpoint):
                values = Checkpoint({}, held.channel_values)
                item = CheckpointRecord(item.address._replace(checkpoint_id=""), None, values, {}, item.writes)
            return recoding.fingerprint(item)

        condition = Condition()
        with suppress(RefusedError, DamagedDataError), access.transaction(store, write=False) as link:
            held = recoding.from_target(read_thread(link, self.thread_id, split=False), condition)
            return list(map(state, held)) == list(map(state, records)) and not condition.is_stale
        return False

    def _is_in(self, store: Store) -> bool:
        """Each import mints new ids, so the test is whether the thread gives this file back."""
        # A thread that is absent or cannot be exported is not this file.
        with (
            suppress(InvalidInputError, RefusedError, DamagedDataError),
            _stored(store, self.thread_id, ignore) as stored,
        ):
            return patches.digest(self.format.from_thread(stored)) == patches.digest(self.document)
        return False


def parse_file(text: str, file: files.File, thread: str | None, format: str | None) -> ParsedFile:
    document, name = documents.parse(text, file), files.name_of(file)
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
        raise InvalidInputError(f"There is no usable thread id for {name}. Give one with --thread (thread=).")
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
            f"The format of {name} is not recognised: it is not an archive, nor one of {_NAMES}. Nothing was "
            "stored. If it is one of those, name it with --format (format=) to see what it lacks."
        )
    return best


@contextmanager
def _stored(database: Any, thread_id: str, note: Note) -> Iterator[StoredThread]:
    with access.store_for(database, write=False) as store:
        presence.require(store, thread_id)
        with access.transaction(store, write=False) as link:
            yield StoredThread(link, thread_id, note)


def export_file(database: Any, file: files.File, *, thread: str, format: str) -> FileReport:
    """Write a thread as another runtime's checkpoint file. The report's `notes` say what it drops.

    `file` is a path, which appears whole or not at all, "-" for standard output, or a binary file.
    """
    chosen, report = _named(format), FileReport(format, str(thread))
    with _stored(database, report.thread_id, report._note) as stored:
        data = documents.render(chosen.from_thread(stored))
    with files.atomic_output(file) as stream:
        stream.write(data)
    return report


def summarize(database: Any, thread: str) -> dict[str, Any]:
    """What a thread's run has done and was about to do, as plain JSON. `resume_prompt` says it to a model."""
    with _stored(database, str(thread), ignore) as stored:
        return summary_of(stored)
