"""A whole thread from the rows of LangGraph to those of LangGraph.js, or back."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from langgraph_compat.backends.base import Backend
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.js import bookkeeping, checkpoints, renaming
from langgraph_compat.layouts.js.hints import hints_of
from langgraph_compat.layouts.js.naming import Naming
from langgraph_compat.layouts.js.resolvers import StreamResolver
from langgraph_compat.layouts.js.stock.agents import agent_losses
from langgraph_compat.layouts.js.task_matching import task_losses
from langgraph_compat.wire import codec
from langgraph_compat.wire.language import Language, PerLanguage, language_of
from langgraph_compat.wire.losses import (
    OLD_FORMAT,
    PENDING_UPDATE,
    UNKNOWN_INTERRUPT,
    InterruptChange,
    Losses,
    Translation,
    TranslationReport,
)
from langgraph_compat.wire.records import (
    INTERRUPT,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Read,
    ThreadItem,
    Write,
)

_REMEDY = "To copy it all the same, pass --accept-loss (accept_loss=True)."


def translate_thread(read: Read, to: Language, target: type[Backend], options: Translation) -> Iterator[ThreadItem]:
    """The thread as the stock saver of `to` would have written it; one that already is keeps its values.

    `read` is called up to three times and must give the same items each time. Namespaces are renamed, so
    the result is grouped by namespace but not sorted by it. A refusal comes at the end, so that it can
    list every loss: write the items in a transaction. Translating twice adds nothing to `report`.
    """
    _, accept_loss, report = options
    resolver = StreamResolver(read, to, hints_of(options.hints))
    if to == "js" and resolver.is_outdated and not resolver.is_foreign:
        yield from _by_way_of_python(read, target, options)
        return
    if not resolver.is_foreign:
        in_order = to == "js" and not target.js_saver_stores_task_paths
        yield from map(partial(_with_order_in_task_ids, resolver), read()) if in_order else read()
        return
    translation = _Translation(resolver, to, target)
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


def _by_way_of_python(read: Read, target: type[Backend], options: Translation) -> Iterator[ThreadItem]:
    there, back = options._replace(report=TranslationReport()), options._replace(report=TranslationReport())
    yield from translate_thread(lambda: translate_thread(read, "python", target, there), "js", target, back)
    add_chained(options.report, there.report, back.report)


def add_chained(report: TranslationReport, first: TranslationReport, second: TranslationReport) -> None:
    """Report two translations of one thread as one."""
    origins = {change.new_id: change.old_id for change in first.interrupts}
    changes = {change.old_id: change for change in first.interrupts}
    for change in second.interrupts:
        old_id = origins.get(change.old_id, change.old_id)
        changes[old_id] = change._replace(old_id=old_id)
    report.interrupts += [c for c in changes.values() if c.old_id != c.new_id and c not in report.interrupts]
    report.losses += [loss for loss in dict.fromkeys([*first.losses, *second.losses]) if loss not in report.losses]


def _with_order_in_task_ids(resolver: StreamResolver, item: ThreadItem) -> ThreadItem:
    if not isinstance(item, CheckpointRecord) or resolver.is_latest(item.address):
        return item
    channels = resolver.delta_channels[item.address.namespace]
    return replace(item, writes=bookkeeping.ranked(bookkeeping.unranked(item.writes), channels))


class _Translation:
    def __init__(self, resolver: StreamResolver, to: Language, target: type[Backend]) -> None:
        self.losses = Losses(resolver.thread_id)
        self.interrupts: dict[InterruptChange, None] = {}
        self._resolver, self._to, self._target = resolver, to, target
        self._thread_id, self._lose = resolver.thread_id, self.losses.add

    def item(self, item: CheckpointRecord | LooseWrites) -> CheckpointRecord | LooseWrites:
        stored_namespace = item.address.namespace
        unplaced = stored_namespace.startswith(bookkeeping.UNPLACED)
        names = None if unplaced else self._resolver.names(stored_namespace)
        namespace = names.of(self._to) if names else stored_namespace.removeprefix(bookkeeping.UNPLACED)
        address = item.address._replace(namespace=namespace)
        try:
            if isinstance(item, LooseWrites):
                return LooseWrites(
                    address, checkpoints.translated_writes(item.writes, self._to, self._lose, from_js=True)
                )
            return replace(self._record(bookkeeping.opened(item), names), address=address)
        except RefusedError as error:
            raise RefusedError(f"Thread {self._thread_id!r} cannot be translated. {error}") from None

    def _record(self, record: CheckpointRecord, names: PerLanguage[str] | None) -> CheckpointRecord:
        namespace, is_latest = record.address.namespace, self._resolver.is_latest(record.address)
        naming = self._resolver.naming(record)
        writes, metadata = record.writes, naming.metadata(record.metadata, self._to)
        if names:
            writes = self._renamed(record, names, is_latest)
            metadata = renaming.renamed_metadata(self._resolver, metadata, names, self._to)
        from_js = language_of(record) == "js"
        # A stock agent's shapes are changed in JSON: before the values leave that form, or once they have it.
        if self._to == "python":
            assert isinstance(record.checkpoint, Checkpoint)
            if is_latest and from_js:
                self._check_pause(naming, record.checkpoint, writes)
            if from_js:
                record = replace(record, checkpoint=naming.checkpoint(record.checkpoint, "python"))
                writes = naming.writes(writes, "python")
            writes = checkpoints.without_relayed_answer(writes, namespace)
        if self._to == "js" and not from_js:
            metadata = checkpoints.metadata_to_js(metadata, self._lose)
        checkpoint = self._checkpoint(record, is_latest, from_js)
        writes = checkpoints.translated_writes(writes, self._to, self._lose, from_js=from_js)
        if self._to == "js":
            checkpoint, writes = naming.checkpoint(checkpoint, "js"), naming.writes(writes, "js")
            if not (self._target.js_saver_stores_task_paths or is_latest):
                writes = bookkeeping.ranked(writes, self._resolver.delta_channels[namespace])
        if is_latest and self._to == "js":
            self._check_pause(naming, checkpoint, writes)
            checkpoint = bookkeeping.with_gotos(checkpoint, writes)
            for write in filter(bookkeeping.is_update, writes):
                self._lose(write.channel, PENDING_UPDATE)
        return replace(record, checkpoint=checkpoint, metadata=metadata, writes=writes)

    def _check_pause(self, naming: Naming, checkpoint: Checkpoint, writes: tuple[Write, ...]) -> None:
        for channel, reason in agent_losses(naming, checkpoint, writes, self._to):
            self._lose(channel, reason)

    def _renamed(self, record: CheckpointRecord, names: PerLanguage[str], is_latest: bool) -> tuple[Write, ...]:
        if not record.writes:
            return ()
        step = self._resolver.step_of(record, names)
        renamed = renaming.renamed_writes(self._resolver, step, record.writes, self._to)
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
        writer = self._target.bulk_writer()
        if from_js and self._to == "python":
            checkpoint = checkpoints.with_defaults_versioned(checkpoint, self._lose if is_latest else lambda *_: None)
        if from_js:  # JS supplies its defaults itself
            values = {name: v for name, v in checkpoint.channel_values.items() if name in checkpoint.channel_versions}
        else:
            values = writer.values_for_js(checkpoint, self._lose)
        for channel, value in values.items():
            if self._to == "js" and (pointer := codec.transcript_ref(value)):
                values[channel] = self._resolver.messages(record.address.namespace, *pointer)
        result = checkpoints.translated_checkpoint(
            Checkpoint(checkpoint.fields, values), self._to, self._lose, from_js=from_js
        )
        result.fields.update(writer.placeholder_fields())
        return result
