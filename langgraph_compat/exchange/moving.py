"""What copy and import share: putting threads into a database, in a layout, and the report of it."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeAlias, get_args

from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError, RefusedError, SerializationError
from langgraph_compat.exchange.serializers import Serializers
from langgraph_compat.exchange.translation import Hints, InterruptChange, Loss, TranslationReport, translate_thread
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.transfer.recoding import Recoding
from langgraph_compat.storage.transfer.writing import Landing, write_thread
from langgraph_compat.wire.records import CheckpointRecord, Layout, ThreadItem

Read: TypeAlias = Callable[[], Iterable[ThreadItem]]
# Told how many more checkpoints are done.
Progress: TypeAlias = Callable[[int], None]

_FAILURES_SHOWN = 10


@dataclass
class TransferReport:
    """What a copy or an import did. Threads are counted by what became of them."""

    written: int = 0
    replaced: int = 0
    unchanged: int = 0
    # In the threads that were written or replaced.
    checkpoints: int = 0
    writes: int = 0
    # Pending interrupts whose id is different in the other language.
    interrupts: list[InterruptChange] = field(default_factory=list)
    # Those that `accept_loss` let through.
    losses: list[Loss] = field(default_factory=list)
    # Threads whose encrypted or custom values took a form that the official savers cannot read.
    needs_our_saver: list[str] = field(default_factory=list)
    # Why each thread that was left out was left out.
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def stored(self) -> int:
        """How many of the threads are in the target now."""
        return self.written + self.replaced + self.unchanged


class Mover:
    """Stores threads one by one. A thread that is refused or damaged does not hold up the others."""

    def __init__(
        self,
        store: Store,
        *,
        layout: Layout | None = None,
        replace: bool = False,
        accept_loss: bool = False,
        hints: Any = None,
        progress: Progress | None = None,
        serializers: Serializers | None = None,
    ) -> None:
        """Without `serializers`, bytes travel as they are."""
        if layout not in (None, *get_args(Layout)):
            raise InvalidInputError(f"There is no layout {layout!r}. Choose 'python', 'js' or 'compact'.")
        self.store, self.layout = store, layout
        self._serializers = serializers or Serializers()
        self.report = TransferReport()
        self.progress = progress
        self._replace, self._accept_loss = replace, accept_loss
        self._hints = Hints() if hints is None else hints if isinstance(hints, Hints) else Hints.from_graph(hints)
        self._failure: type[CompatError] = RefusedError

    def recoding(self, thread_id: str) -> Recoding:
        return self._serializers.recoding(thread_id, self.store.postgres)

    def move(self, thread_id: str, read: Read, *, was_compact: bool = False) -> None:
        """Store one thread. With a layout, `read` is called several times and must give the same items."""
        translation, recoding = TranslationReport(), self.recoding(thread_id)
        compact = self.layout == "compact" if self.layout else None
        try:
            with closing(self._items(lambda: recoding.from_source(read()), translation)) as items:
                landing = write_thread(
                    self.store,
                    thread_id,
                    items,
                    compact=was_compact if compact is None else compact,
                    convert=compact is not None,
                    replace=self._replace,
                    accept_loss=self._accept_loss,
                    recoding=recoding,
                )
        except (RefusedError, DamagedDataError) as error:
            self.report.failed[thread_id] = str(error)
            if isinstance(error, DamagedDataError):
                self._failure = DamagedDataError
        except SerializationError as error:
            self.report.failed[thread_id] = f"Thread {thread_id!r} cannot be stored. {error}"
        else:
            self._record(landing, translation)

    def _items(self, read: Read, translation: TranslationReport) -> Generator[ThreadItem, None, None]:
        if self.layout is None:
            items = read()
        else:
            items = translate_thread(
                read,
                "js" if self.layout == "js" else "python",
                hints=self._hints,
                accept_loss=self._accept_loss,
                report=translation,
                target="postgres" if self.store.postgres else "sqlite",
            )
        for item in items:
            yield item
            if self.progress is not None and isinstance(item, CheckpointRecord):
                self.progress(1)

    def _record(self, landing: Landing, translation: TranslationReport) -> None:
        report = self.report
        setattr(report, landing.outcome, getattr(report, landing.outcome) + 1)
        report.interrupts += translation.interrupts
        report.losses += [*translation.losses, *landing.losses]
        if landing.outcome != "unchanged":
            report.checkpoints += landing.checkpoints
            report.writes += landing.writes
        if landing.needs_our_saver:
            report.needs_our_saver.append(landing.thread_id)

    def finish(self) -> TransferReport:
        """The report, or an error that lists the threads left out and has the report as `report`."""
        failed = self.report.failed
        if not failed:
            self.store.call(self.store.setup)  # a source without threads still gives a usable database
            return self.report
        lines = list(failed.values())[:_FAILURES_SHOWN]
        if len(failed) > len(lines):
            lines.append(f"{len(failed) - len(lines)} more threads were left out.")
        if others := self.report.stored:
            lines.append(f"The other threads ({others:,}) are in the target.")
        error = self._failure("\n".join(lines))
        error.report = self.report  # type: ignore[attr-defined]
        raise error
