"""Putting threads into a database in a layout, for copy and import, and the report of it."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from langgraph_compat.db import langgraph_store
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError, RefusedError, SerializationError
from langgraph_compat.layouts.base import Layout, layout_named, layout_of
from langgraph_compat.layouts.js.hints import GraphLike, hints_of
from langgraph_compat.maintenance.threads import rows_open_to_others
from langgraph_compat.reader.stream import read_thread
from langgraph_compat.thread import catalog
from langgraph_compat.transfer import access, batching, leftovers
from langgraph_compat.transfer.access import DatabaseLike
from langgraph_compat.transfer.masking import Masking
from langgraph_compat.transfer.plaintext_guard import PlaintextGuard
from langgraph_compat.transfer.recoding import Recoding
from langgraph_compat.transfer.renames import Renames, unused_names
from langgraph_compat.transfer.serializers import Serializers, serde_of, wrapped_serdes
from langgraph_compat.transfer.sources import dev_server, other_tables
from langgraph_compat.transfer.sources.base import Source
from langgraph_compat.transfer.writer import IncomingThread, write_threads
from langgraph_compat.wire.losses import InterruptChange, Loss, Translation, TranslationReport
from langgraph_compat.wire.records import CheckpointRecord, LayoutName, Read, ThreadItem

if TYPE_CHECKING:
    from langgraph.checkpoint.base import BaseCheckpointSaver

# A callback that is given the number of further checkpoints done.
Progress: TypeAlias = Callable[[int], None]

_FAILURES_SHOWN = 10
# How often a thread is tried. An official Postgres saver takes no lock, so any of its writes can undo a rewrite.
_ATTEMPTS = 5


@dataclass
class TransferReport:
    """What a copy or an import did. Threads are counted by what became of them."""

    written: int = 0
    replaced: int = 0
    unchanged: int = 0
    # These two count the rows of the threads that were written or replaced.
    checkpoints: int = 0
    writes: int = 0
    # Pending interrupts whose id is different in the other language, or under the new names.
    interrupts: list[InterruptChange] = field(default_factory=list)
    # The losses that `accept_loss` let through.
    losses: list[Loss] = field(default_factory=list)
    # Threads whose encrypted or custom values took a form that the official savers cannot read.
    needs_our_saver: list[str] = field(default_factory=list)
    # Why each thread that was left out was left out.
    failed: dict[str, str] = field(default_factory=dict)
    # What a source could not give, old names that no thread has, masked keys, and where earlier values remain.
    notes: list[str] = field(default_factory=list)
    # Threads that had a name which `renames` changes.
    renamed: list[str] = field(default_factory=list)

    @property
    def stored(self) -> int:
        """How many of the threads are in the target now."""
        return self.written + self.replaced + self.unchanged


class ThreadCopier:
    """Stores threads and keeps the report. A thread that is refused or damaged does not hold up the others."""

    def __init__(
        self,
        db: Database,
        *,
        layout: LayoutName | None = None,
        replace: bool = False,
        accept_loss: bool = False,
        hints: GraphLike | None = None,
        progress: Progress | None = None,
        serializers: Serializers | None = None,
        renames: Renames | None = None,
        dry_run: bool = False,
        masking: Masking | None = None,
        target: object = None,
    ) -> None:
        """Without `serializers`, bytes travel as they are. `target` is what the caller gave for `db`."""
        self.db, self.layout = db, None if layout is None else layout_named(layout)
        self._serializers = serializers or Serializers()
        is_guarded = not (dry_run or self._serializers.encrypts or self._serializers.decrypts)
        self._guard = PlaintextGuard(db, target) if is_guarded else None
        self.masking = masking or Masking()
        self.report = TransferReport()
        self.progress = progress
        self._replace, self.accept_loss = replace, accept_loss
        self._hints = hints_of(hints)
        self._damaged: set[str] = set()
        if not isinstance(renames, Renames | None):
            raise InvalidInputError('`renames` takes Renames(nodes={"old": "new"}, keys={"old": "new"}).')
        self._renames, self.dry_run = renames, dry_run
        self._used_renames: set[tuple[str, str]] = set()
        self._has_leftovers = False

    def expect_leftovers(self, source: Database) -> None:
        """Have `finish` wipe a file that is encrypted in place, since an earlier run may have stopped before that."""
        self._has_leftovers = self._serializers.encrypts and not self.dry_run and leftovers.is_one_file(source, self.db)

    def forget_failure(self, thread_id: str) -> None:
        self.report.failed.pop(thread_id, None)
        self._damaged.discard(thread_id)

    def recoding(self, thread_id: str) -> Recoding:
        return self._serializers.recoding(thread_id, self.db.backend, self.masking)

    def move(self, thread_id: str, read: Read, *, stored_as: Layout | None = None) -> None:
        """Store one thread. With a layout, `read` is called several times and must give the same items."""
        try:
            with self._incoming(thread_id, read, stored_as, self.progress) as (thread, translation):
                if self.dry_run:
                    deque(thread.items, maxlen=0)
                else:
                    write_threads(self.db, [thread], convert=self.layout is not None, replace=self._replace)
        except (RefusedError, DamagedDataError) as error:
            self._fail(thread_id, error)
        except SerializationError as error:
            self.report.failed[thread_id] = f"Thread {thread_id!r} cannot be stored. {error}"
        else:
            self._record(thread, translation)

    def move_small(self, source: Database, thread_ids: list[str]) -> set[str]:
        """Store in batches those of the threads that are small and new, and return their ids.

        This is only a shortcut, and reports no failure. `move` decides what becomes of each other thread.
        """
        stored = set()
        for page in batching.small_new_threads(source, self.db, thread_ids, self.layout):
            while page:
                batch = self._encode_batch(page)
                written: Sequence[IncomingThread] = ()
                with suppress(CompatError):
                    written = write_threads(self.db, list(batch), read_from=source) if batch else ()
                for thread in written:
                    stored.add(thread.id)
                    self._record(thread, batch[thread])
                    if self.progress is not None:
                        self.progress(thread.checkpoints)
        return stored

    def _encode_batch(self, page: deque[batching.SmallThread]) -> dict[IncomingThread, TranslationReport]:
        """Take threads off the page for as long as one batch may take."""
        batch, deadline = {}, time.monotonic() + batching.ENCODING_TIME
        while page:
            small = page.popleft()
            with suppress(CompatError), self._incoming(small.id, small.items.copy, small.layout) as (thread, report):
                thread.encode_ahead()
                batch[thread] = report
            if time.monotonic() >= deadline:
                break
        return batch

    @contextmanager
    def _incoming(
        self, thread_id: str, read: Read, stored_as: Layout | None, progress: Progress | None = None
    ) -> Iterator[tuple[IncomingThread, TranslationReport]]:
        translation, recoding = TranslationReport(), self.recoding(thread_id)
        layout = self.layout or stored_as or layout_named("python")
        if self._guard is not None:
            read = self._guard.checked(thread_id, read)
        with (
            closing(self._items(thread_id, lambda: recoding.from_source(read()), translation, progress)) as items,
            closing(IncomingThread(self.db, thread_id, items, layout, recoding, self.accept_loss)) as thread,
        ):
            yield thread, translation

    def _fail(self, thread_id: str, error: CompatError) -> None:
        self.report.failed[thread_id] = str(error)
        if isinstance(error, DamagedDataError):
            self._damaged.add(thread_id)

    def move_from(self, source: Source, thread_id: str) -> None:
        """Store a thread of another saver. It is read before the target is locked, since both may use one database."""
        try:
            thread = source.read(thread_id)
            if thread.losses and not self.accept_loss:
                raise thread.losses.refusal(
                    "the target", "To copy it all the same, pass --accept-loss (accept_loss=True)."
                )
        except (RefusedError, DamagedDataError, SerializationError) as error:
            self._fail(thread_id, error.in_thread(thread_id))
            return
        if thread.items:
            self.move(thread_id, lambda: thread.items)
        if thread_id not in self.report.failed:
            self.report.losses += thread.losses
            self.report.notes[:] = dict.fromkeys([*self.report.notes, *thread.notes])

    def _items(
        self, thread_id: str, read: Read, translation: TranslationReport, progress: Progress | None
    ) -> Generator[ThreadItem, None, None]:
        options = Translation(self._hints, self.accept_loss, translation)
        if self._renames is not None:
            from langgraph_compat.transfer.renaming import renamed_thread

            items = renamed_thread(thread_id, read, self._renames, self.layout, self.db.backend, options)
        else:
            items = iter(read()) if self.layout is None else self.layout.translated(read, self.db.backend, options)
        for item in items:
            yield item
            if progress is not None and isinstance(item, CheckpointRecord):
                progress(1)

    def _record(self, thread: IncomingThread, translation: TranslationReport) -> None:
        report = self.report
        setattr(report, thread.outcome, getattr(report, thread.outcome) + 1)
        report.interrupts += translation.interrupts
        self._used_renames.update(translation.used_renames)
        report.renamed += [thread.id] if translation.is_renamed else []
        report.losses += [*translation.losses, *thread.losses]
        if thread.outcome != "unchanged":
            report.checkpoints += thread.checkpoints
            report.writes += thread.writes
        self._has_leftovers |= thread.has_leftovers
        if thread.encoder.writer.needs_our_saver:
            report.needs_our_saver.append(thread.id)

    def finish(self) -> TransferReport:
        """The report, or an error that lists the threads left out and has the report as `report`."""
        failed = self.report.failed
        self.report.notes += self.masking.notes
        if self._has_leftovers and (self.report.stored or not failed):
            self.report.notes += leftovers.remove(self.db)
        if not failed:
            if self._renames is not None:
                self.report.notes += unused_names(self._renames, self._used_renames)
            if not self.dry_run:
                self.db.call(self.db.setup)  # a source without threads still gives a usable database
            return self.report
        lines = list(failed.values())[:_FAILURES_SHOWN]
        if len(failed) > len(lines):
            lines.append(f"{len(failed) - len(lines)} more threads were left out.")
        if others := self.report.stored:
            lines.append(
                f"The other threads ({others:,}) {'would be copied' if self.dry_run else 'are in the target'}."
            )
        error = (DamagedDataError if self._damaged else RefusedError)("\n".join(lines))
        error.report = self.report
        raise error


def copy_threads(
    source: "DatabaseLike | BaseCheckpointSaver[Any]",
    target: DatabaseLike,
    *,
    thread_ids: Iterable[str] | None = None,
    layout: LayoutName | None = None,
    replace: bool = False,
    accept_loss: bool = False,
    graph: GraphLike | None = None,
    renames: Renames | None = None,
    dry_run: bool = False,
    schema: str | None = None,
    source_schema: str | None = None,
    target_schema: str | None = None,
    progress: Progress | None = None,
    allow_pickle: bool = False,
    decrypt: bool = False,
    keep_metadata: Iterable[str] = (),
) -> TransferReport:
    """Copy threads, each whole or not at all, and check what was written. Repeating a copy is harmless.

    A database's thread is read as it stood at one moment, and skipped if it is deleted meanwhile. Another saver's is
    held in memory. A thread that the target has under an earlier key is written again; if the target's cipher tries
    several keys, that needs `replace` in a copy from another database. A custom serializer whose output is not
    readable counts as encrypting. `acopy_threads` calls `progress` from a worker thread, and rolls back the thread in
    hand if it is cancelled.

    Args:
        source: A `SQLSaver`, anything that it takes as a database, any other LangGraph saver, or the folder
            `.langgraph_api` of `langgraph dev`. It is only read.
        target: A `SQLSaver` or a database. Its tables are created if need be. A saver gets what its own serializer
            would write, so two savers on one database change its key. A URL, path or engine gets the stored bytes.
        thread_ids: The ids to copy. By default, all.
        layout: What to convert to. By default each thread keeps its own, whatever a saver's `layout` is.
        replace: Overwrite a different thread that has the same id, instead of refusing.
        accept_loss: Go on where something cannot cross unchanged, and list it in the report.
        graph: For a change of language or of names: the (new) graph, a function that returns it, or `Hints`.
        renames: New names for nodes, keys, classes and fields. To rename in place, also pass `replace`.
        dry_run: Rename, translate and report, but neither read nor write the target. Each thread counts as written.
        schema: The Postgres schema at each end that is a Postgres address or engine.
        source_schema: The schema at that end alone, as is `target_schema`.
        progress: Called with the number of further checkpoints done.
        allow_pickle: Load the pickles in a SQLite file of LangGraph's first releases, which runs the code they name.
            From Agent Server, copy pickled values as they are.
        decrypt: Store plain values, read with the source saver's key. Without it, a copy that would is refused.
        keep_metadata: Metadata keys whose secrets are not masked, beside those that either saver keeps.

    Raises:
        RefusedError: Some threads were left out. The others were copied, as its `report` tells.
    """
    if schema is not None:
        if source_schema is not None or target_schema is not None:
            raise InvalidInputError("Give either `schema`, or `source_schema` and `target_schema`.")
        target_schema = schema if access.takes_schema(target) else None
        # If neither end has schemas, the source gets it, so that its error explains why it cannot be used.
        source_schema = schema if target_schema is None or access.takes_schema(source) else None
    with (
        open_source(source, source_schema, graph, allow_pickle) as origin,
        access.database_for(target, target_schema, write=True) as db,
    ):
        copier = ThreadCopier(
            db,
            layout=layout,
            replace=replace,
            accept_loss=accept_loss,
            hints=graph,
            progress=progress,
            serializers=_serializers(source, origin, target, decrypt),
            renames=renames,
            dry_run=dry_run,
            masking=Masking(keep_metadata, source, target),
            target=target,
        )
        copy_with(copier, origin, thread_ids, allow_pickle)
        return copier.finish()


acopy_threads = access.awaitable(copy_threads, "acopy_threads")


def open_source(
    source: Any, schema: str | None, graph: GraphLike | None, allow_pickle: bool
) -> AbstractContextManager[Database | Source]:
    if (folder := dev_server.source_at(source, allow_pickle)) is not None:
        if schema is not None:
            raise InvalidInputError("A folder has no schemas. Leave out the source's schema.")
        return nullcontext(folder)
    if not access.is_other_saver(source):
        return access.database_for(source, schema, write=False)
    if schema is not None:
        raise InvalidInputError(f"A {type(source).__name__} finds its own tables. Leave out the source's schema.")
    from langgraph_compat.transfer.sources.savers import SaverSource

    return nullcontext(SaverSource(source, hints_of(graph)))


def _serializers(source: Any, origin: Database | Source, target: Any, decrypt: bool) -> Serializers:
    if not access.is_other_saver(source):
        return Serializers(serde_of(source), serde_of(target), decrypt=decrypt)
    # Another saver gives its values decrypted. A target with no serializer gets them as that saver would store them.
    stored_by = serde_of(target if decrypt or hasattr(target, "serde") else origin)
    return Serializers(serde_of(origin), stored_by, decrypt=decrypt, inner=wrapped_serdes(source))


def _copy_from(copier: ThreadCopier, source: Source, threads: Iterable[str] | None) -> None:
    wanted = None if threads is None else catalog.distinct_ids(threads)
    for thread_id in wanted or ():
        if not source.has_thread(thread_id):
            raise InvalidInputError(f"{source.description} has no thread {thread_id!r}. Check the id.")
    for thread_id in source.thread_ids() if wanted is None else wanted:
        copier.move_from(source, thread_id)


def copy_with(
    copier: ThreadCopier, source: Database | Source, threads: Iterable[str] | None, allow_pickle: bool = False
) -> None:
    if isinstance(source, Database):
        source = other_tables.source_for(source, allow_pickle) or source
    if isinstance(source, Source):
        return _copy_from(copier, source, threads)
    if source is copier.db:
        raise InvalidInputError(
            "Source and target are one saver. To convert in place, pass its URL or path twice, or two savers."
        )
    copier.expect_leftovers(source)
    store_notes = partial(langgraph_store.notes, left_undone="its items were not copied")
    copier.report.notes += source.call(partial(source.read, store_notes))
    listed = catalog.thread_ids(source, threads)
    while chunk := list(islice(listed, batching.MOST_THREADS)):
        stored = set() if copier.dry_run else copier.move_small(source, chunk)
        for thread_id in chunk:
            if thread_id not in stored:
                _copy_live_thread(copier, source, thread_id)


class _ThreadState(NamedTuple):
    stored_as: Layout
    rows: dict[str, int]


def _state_of(thread_id: str, conn: Connection) -> _ThreadState | None:
    if not catalog.has_thread(conn, thread_id):
        return None
    return _ThreadState(layout_of(conn, thread_id), rows_open_to_others(conn, thread_id))


def _copy_live_thread(copier: ThreadCopier, source: Database, thread_id: str) -> None:
    """A thread that is deleted meanwhile is skipped. One that failed while it changed is tried again."""
    current_state = partial(source.call, partial(source.read, partial(_state_of, thread_id)))
    state = current_state()
    for _ in range(_ATTEMPTS):
        if state is None:
            return
        copier.forget_failure(thread_id)
        try:
            _copy_thread(copier, source, thread_id, state.stored_as)
        except InvalidInputError:
            if current_state() is None:
                return
            raise
        if thread_id not in copier.report.failed or state == (state := current_state()):
            return


def _copy_thread(copier: ThreadCopier, source: Database, thread_id: str, stored_as: Layout) -> None:
    with ExitStack() as stack:
        # The snapshot starts at the first read, once the target's thread is locked, so a copy in place misses no write.
        snapshot = cache(lambda: stack.enter_context(access.transaction(source, write=False)))

        def read() -> Iterator[ThreadItem]:
            return read_thread(snapshot(), thread_id, split=False)

        copier.move(thread_id, read, stored_as=stored_as)
