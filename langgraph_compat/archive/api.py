"""Exporting threads to an archive, and importing them from one."""

import json
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO

from langgraph_compat.archive import files
from langgraph_compat.archive.limits import Limits, within_memory
from langgraph_compat.archive.lines import FORMAT, SHARED_VERSION, VERSION, ArchiveReader, Line, line_of
from langgraph_compat.archive.shared import Pieces, shared_thread
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.layouts.base import layout_named
from langgraph_compat.layouts.js.hints import GraphLike
from langgraph_compat.reader.stream import read_thread
from langgraph_compat.thread import catalog
from langgraph_compat.transfer import access
from langgraph_compat.transfer.access import DatabaseLike
from langgraph_compat.transfer.copy import Progress, ThreadCopier, TransferReport
from langgraph_compat.transfer.masking import Masking
from langgraph_compat.transfer.serializers import Serializers, serde_of
from langgraph_compat.wire import codec, json_codec
from langgraph_compat.wire.records import CheckpointRecord, LayoutName, LooseWrites, Read, Serialized, ThreadItem, Value
from langgraph_compat.wire.tagged_json import value_json

_SPOOL_IN_MEMORY = 2**22
# Windows PowerShell decodes a redirect with the console's code page, which only ASCII survives.
_PIPES_RECODE = os.name == "nt"


@dataclass
class ExportReport:
    threads: int = 0
    checkpoints: int = 0
    writes: int = 0
    # Which metadata keys were masked.
    notes: list[str] = field(default_factory=list)


def export_archive(
    database: DatabaseLike,
    file: files.File,
    *,
    thread_ids: Iterable[str] | None = None,
    schema: str | None = None,
    shared: bool = False,
    progress: Progress | None = None,
    keep_metadata: Iterable[str] = (),
) -> ExportReport:
    """Write threads to an archive, each as it stood at one moment. A path appears whole or not at all.

    A new file has mode 0600, and one that is replaced keeps its mode.

    Args:
        database: A `SQLSaver`, or anything that it takes as a database. It is only read.
        file: A path, gzipped if it ends in .gz, "-" for standard output, or a binary file.
        thread_ids: The ids to export. By default, all.
        schema: The Postgres schema of the tables.
        shared: Write version 2, in which compact values share their pieces as they do in the database.
        progress: Called with the number of further checkpoints done.
        keep_metadata: Metadata keys whose secrets are not masked, beside those that a saver keeps.

    Raises:
        RefusedError: There is nothing to export, and the path has an earlier backup or other content.
    """
    masking = Masking(keep_metadata, database)
    with access.database_for(database, schema, write=False) as db, files.atomic_output(file) as stream:
        writer = _Writer(stream, progress, only_ascii=file == "-" and _PIPES_RECODE)
        listed = catalog.thread_ids(db, thread_ids)
        thread_id = next(listed, None)  # a wrong address or id fails before a pipe gets its first line
        writer.put({"type": "header", "format": FORMAT, "version": SHARED_VERSION if shared else VERSION})
        while thread_id is not None:
            with access.transaction(db, write=False) as conn:
                items: Iterable[ThreadItem | Pieces] = (shared_thread if shared else read_thread)(conn, thread_id)
                writer.thread(thread_id, map(masking.item, items))
            thread_id = next(listed, None)
        if not writer.report.checkpoints and _has_content(file):
            raise RefusedError(
                f"There is no checkpoint to export from {db.connector.description}, so {files.name_of(file)} was left "
                "as it is. Check the database, its schema and the thread ids. For an empty archive, give a new path."
            )
        writer.put({"type": "end", "threads": writer.report.threads})
    writer.report.notes += masking.notes
    return writer.report


def _has_content(file: files.File) -> bool:
    """Whether the path has a file that is neither empty nor an archive of no threads."""
    if not files.is_filled(file):
        return False
    with suppress(InvalidInputError), closing(files.read_lines(file)) as lines:
        return any(ArchiveReader(file, lines, None).threads())
    return True


class _Writer:
    def __init__(self, stream: IO[bytes], progress: Progress | None, *, only_ascii: bool) -> None:
        self._stream, self._progress, self._only_ascii = stream, progress, only_ascii
        self._last: dict[str, tuple[Serialized, Line]] = {}
        self.report = ExportReport()

    def put(self, line: Line) -> None:
        rendered = json.dumps(line, separators=(",", ":")) if self._only_ascii else json_codec.render(line).decode()
        text = files.without_controls(rendered).encode()
        if len(text) >= files.MAX_LINE:
            raise RefusedError(
                f"A record of thread {line['thread_id']!r} takes {len(text):,} bytes, and an archive's line holds "
                f"{files.MAX_LINE:,}. Use `copy` for this thread."
            )
        self._stream.write(text + b"\n")

    def thread(self, thread_id: str, items: Iterable[ThreadItem | Pieces]) -> None:
        count = 0
        for item in items:
            self.put(item.line if isinstance(item, Pieces) else line_of(item, self._channel_json))
            count += 1
            if isinstance(item, CheckpointRecord | LooseWrites):
                self.report.writes += len(item.writes)
            if isinstance(item, CheckpointRecord):
                self.report.checkpoints += 1
                if self._progress is not None:
                    self._progress(1)
        self._last.clear()
        if count:
            self.put({"type": "thread_end", "thread_id": thread_id, "lines": count})
            self.report.threads += 1

    def _channel_json(self, channel: str, value: Value) -> Line:
        """A value as JSON. Each channel's last is cached, since most do not change between checkpoints."""
        stored = codec.as_serialized(value)
        if (last := self._last.get(channel)) is None or last[0] != stored:
            last = self._last[channel] = stored, value_json(stored)
        return last[1]


def import_archive(
    database: DatabaseLike,
    file: files.File,
    *,
    thread_ids: Iterable[str] | None = None,
    layout: LayoutName | None = None,
    replace: bool = False,
    accept_loss: bool = False,
    graph: GraphLike | None = None,
    schema: str | None = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    decrypt: bool = False,
    keep_metadata: Iterable[str] = (),
) -> TransferReport:
    """Store an archive's threads, each whole or not at all. Repeating an import is harmless.

    It also reads gzip under any name, UTF-16, a BOM, CRLF, and archives joined end to end. The compact threads of
    version 2 stay compact unless `layout` names another, and count towards `limits` at their full size.

    `file` is a path, "-" for standard input, or a binary file, and `limits` bound what it may hold. The other
    arguments are as for `copy_threads`.
    At a bad line it raises `InvalidInputError`, and the threads before that line stay stored.
    """
    with (
        within_memory(files.name_of(file)),
        access.database_for(database, schema, write=True) as db,
        closing(files.read_lines(file, limits)) as lines,
    ):
        copier = ThreadCopier(
            db,
            layout=layout,
            replace=replace,
            accept_loss=accept_loss,
            hints=graph,
            progress=progress,
            serializers=Serializers(target=serde_of(database), decrypt=decrypt),
            masking=Masking(keep_metadata, database),
            target=database,
        )
        import_with(copier, ArchiveReader(file, lines, limits), thread_ids)
        return copier.finish()


def import_with(copier: ThreadCopier, reader: ArchiveReader, threads: Iterable[str] | None) -> None:
    wanted = None if threads is None else catalog.distinct_ids(threads)
    missing = dict.fromkeys(wanted or ())
    for thread_id, items in reader.threads():
        if wanted is None or thread_id in wanted:
            missing.pop(thread_id, None)
            with _repeatable(items, copier.layout is not None) as read:
                copier.move(thread_id, read, stored_as=layout_named("compact") if reader.is_compact else None)
    if missing:
        raise InvalidInputError(f"The archive has no thread {next(iter(missing))!r}. Check the id.")


@contextmanager
def _repeatable(items: Iterator[ThreadItem], is_needed: bool) -> Iterator[Read]:
    """The items as a `Read`. They are spooled if `is_needed`, since a translation reads a thread several times."""
    if not is_needed:
        # No `yield from`, which would close `items` with this reader and hide the rest of a refused thread.
        yield lambda: (item for item in items)
        return
    # Only records that this process has just built are unpickled, from a file that has no name.
    with tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY) as spool:
        count = 0
        for item in items:
            pickle.dump(item, spool)
            count += 1

        def read() -> Iterator[ThreadItem]:
            spool.seek(0)
            return (pickle.load(spool) for _ in range(count))

        yield read
