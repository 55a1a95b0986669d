"""A whole thread from the rows of LangGraph to those of LangGraph.js, or back."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from langgraph_compat.errors import RefusedError
from langgraph_compat.exchange.survey import Survey
from langgraph_compat.exchange.translation_report import InterruptChange, TranslationReport
from langgraph_compat.wire import codec
from langgraph_compat.wire.js import checkpoints, commands, extras, renaming
from langgraph_compat.wire.js.hints import Hints
from langgraph_compat.wire.js.language import Both, Language, language_of
from langgraph_compat.wire.js.losses import OLD_FORMAT, PENDING_UPDATE, UNKNOWN_INTERRUPT, Loss, Losses, task_losses
from langgraph_compat.wire.records import (
    INTERRUPT,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    ThreadItem,
    Value,
    Write,
)

__all__ = ["Hints", "InterruptChange", "Loss", "TranslationReport", "language_of", "translate_thread"]

_REMEDY = "To copy it all the same, pass --accept-loss (accept_loss=True)."


def translate_thread(
    read: Callable[[], Iterable[ThreadItem]],
    to: Language,
    *,
    hints: Hints,
    accept_loss: bool,
    report: TranslationReport,
    target: Literal["postgres", "sqlite"],
) -> Iterator[ThreadItem]:
    """The thread as the stock saver of `to` would have written it; one that already is keeps its values.

    `read` is called up to three times and must give the same items each time. Namespaces are renamed, so
    the result is grouped by namespace but not sorted by it. A refusal comes at the end, so that it can
    list every loss: write the items in a transaction. Translating twice adds nothing to `report`.
    """
    survey = Survey(read, to, hints)
    if not survey.is_foreign:
        in_order = to == "js" and target == "sqlite"
        yield from map(partial(_in_js_sqlite_order, survey), read()) if in_order else read()
        return
    translation = _Translation(survey, to, target)
    for item in read():
        if isinstance(item, CheckpointRecord | LooseWrites):
            translated = translation.item(item)
            if accept_loss or not translation.losses:
                yield translated
        elif to == "python":
            yield item
    if translation.losses and not accept_loss:
        raise translation.losses.refusal("LangGraph.js" if to == "js" else "Python", _REMEDY)
    report.interrupts += [change for change in translation.interrupts if change not in report.interrupts]
    report.losses += [loss for loss in translation.losses if loss not in report.losses]


def _in_js_sqlite_order(survey: Survey, item: ThreadItem) -> ThreadItem:
    if not isinstance(item, CheckpointRecord) or survey.is_latest(item.address):
        return item
    channels = survey.delta_channels[item.address.namespace]
    return replace(item, writes=extras.ranked(extras.unranked(item.writes), channels))


class _Translation:
    def __init__(self, survey: Survey, to: Language, target: str) -> None:
        self.losses = Losses(survey.thread_id)
        self.interrupts: dict[InterruptChange, None] = {}
        self._survey, self._to, self._target = survey, to, target
        self._thread_id, self._lose = survey.thread_id, self.losses.add

    def item(self, item: CheckpointRecord | LooseWrites) -> CheckpointRecord | LooseWrites:
        stored_namespace = item.address.namespace
        unplaced = stored_namespace.startswith(extras.UNPLACED)
        names = None if unplaced else self._survey.names(stored_namespace)
        namespace = names.of(self._to) if names else stored_namespace.removeprefix(extras.UNPLACED)
        address = item.address._replace(namespace=namespace)
        try:
            if isinstance(item, LooseWrites):
                return LooseWrites(
                    address, checkpoints.translated_writes(item.writes, self._to, self._lose, from_js=True)
                )
            return replace(self._record(checkpoints.opened(item), names), address=address)
        except RefusedError as error:
            raise RefusedError(f"Thread {self._thread_id!r} cannot be translated. {error}") from None

    def _record(self, record: CheckpointRecord, names: Both[str] | None) -> CheckpointRecord:
        namespace, is_latest = record.address.namespace, self._survey.is_latest(record.address)
        writes, metadata = record.writes, record.metadata
        if names:
            writes = self._renamed(record, names, is_latest)
            metadata = renaming.renamed_metadata(self._survey, metadata, names, self._to)
        if self._to == "python":
            writes = checkpoints.without_relayed_answer(writes, namespace)
        elif self._target == "sqlite" and not is_latest:
            writes = extras.ranked(writes, self._survey.delta_channels[namespace])
        from_js = language_of(record) == "js"
        if self._to == "js" and not from_js:
            metadata = checkpoints.metadata_to_js(metadata, self._lose)
        checkpoint = self._checkpoint(record, is_latest, from_js)
        writes = checkpoints.translated_writes(writes, self._to, self._lose, from_js=from_js)
        if is_latest and self._to == "js":
            checkpoint = commands.with_gotos(checkpoint, writes)
            for write in filter(commands.is_update, writes):
                self._lose(write.channel, PENDING_UPDATE)
        return replace(record, checkpoint=checkpoint, metadata=metadata, writes=writes)

    def _renamed(self, record: CheckpointRecord, names: Both[str], is_latest: bool) -> tuple[Write, ...]:
        if not record.writes:
            return ()
        step = self._survey.step_of(record, names)
        renamed = renaming.renamed_writes(self._survey, step, record.writes, self._to)
        if is_latest:
            for channel, reason in task_losses(step, record.writes, renamed.unknown_tasks):
                self._lose(channel, reason)
            if renamed.unknown_interrupts:
                self._lose(INTERRUPT, UNKNOWN_INTERRUPT)
            if not record.address.namespace:
                for old, new in renamed.interrupt_ids.items():
                    self.interrupts[InterruptChange(self._thread_id, old, new)] = None
        return renamed.writes

    def _checkpoint(self, record: CheckpointRecord, is_latest: bool, from_js: bool) -> Checkpoint:
        checkpoint = record.checkpoint
        assert isinstance(checkpoint, Checkpoint)
        if is_latest and checkpoint.v < 4:
            self._lose("*", OLD_FORMAT)
        values: dict[str, Value] = {}
        for channel, value in checkpoint.channel_values.items():
            if self._to == "js" and (pointer := codec.transcript_ref(value)):
                value = self._survey.messages(record.address.namespace, *pointer)
            if channel in checkpoint.channel_versions or (self._target == "sqlite" and not from_js):
                values[channel] = value
            elif not from_js:  # JS on SQLite also stores the defaults of channels that were never written.
                self._lose(channel, "a value with no version, which the JS Postgres saver cannot find")
        result = checkpoints.translated_checkpoint(
            Checkpoint(checkpoint.fields, values), self._to, self._lose, from_js=from_js
        )
        if self._target == "sqlite":
            result.fields["channel_values"] = None
        return result
