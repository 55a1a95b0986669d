"""A thread under new names for its nodes and state keys, in the language that it has."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

from langgraph_compat.db.dialects.base import Dialect
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.base import Layout, Read, Translation
from langgraph_compat.layouts.js import bookkeeping, renaming, task_ids
from langgraph_compat.layouts.js.hints import Hints, hints_of
from langgraph_compat.layouts.js.naming import BRANCH_PREFIX, START, Naming
from langgraph_compat.layouts.js.resolvers import StreamResolver
from langgraph_compat.layouts.js.task_ids import graph_path
from langgraph_compat.layouts.js.task_matching import Step, task_losses
from langgraph_compat.layouts.js.translate import add_chained
from langgraph_compat.transfer.renames import Renames, applying_in
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.language import Language, PerLanguage, language_of, other
from langgraph_compat.wire.losses import OLD_FORMAT, UNKNOWN_INTERRUPT, InterruptChange, Losses, TranslationReport
from langgraph_compat.wire.records import (
    INTERRUPT,
    TASKS,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Serialized,
    ThreadItem,
    Write,
    values_in,
)
from langgraph_compat.wire.values import JOIN_PREFIX

_REMEDY = "To rename it all the same, pass --accept-loss (accept_loss=True)."
_UNSEEN_JOIN = (
    "a task of node {!r}, whose id depends on a join that the rows do not show; supply the graph, or its joins"
)
_LOST_NOTE = (
    "Python's id for the task of node {!r}, which depends on a join that the rows do not show; if it is accepted, "
    "give the saver the graph"
)


def renamed_thread(
    thread_id: str, read: Read, renames: Renames, layout: Layout | None, target: Dialect, options: Translation
) -> Iterator[ThreadItem]:
    """The names are those that the source has, so they change before the language does."""
    renaming_options = options._replace(report=TranslationReport())
    translating_options = options._replace(report=TranslationReport())
    renamed = _ThreadRenamer(thread_id, read, renames, target, renaming_options).items
    yield from renamed() if layout is None else layout.translated(renamed, target, translating_options)
    add_chained(options.report, renaming_options.report, translating_options.report)
    options.report.is_renamed = renaming_options.report.is_renamed


class _ThreadRenamer:
    """Reads the thread once to plan, and refuses it there if names collide or cannot be read."""

    def __init__(self, thread_id: str, read: Read, renames: Renames, target: Dialect, options: Translation) -> None:
        self._thread_id, self._read, self._renames = thread_id, read, renames
        self._target, self._options = target, options
        self._nodes: dict[str, set[str]] = defaultdict(set)
        self._keys: dict[str, set[str]] = defaultdict(set)
        self._namings: dict[str, Naming] = {}
        self._language: Language = "python"
        self._survey()
        self._to = other(self._language)
        # Whether the rows show an old name. Those of @task functions are only inside hashes.
        self._shows_old_name = self._check_collisions(renames.nodes, self._nodes, "node")
        if self._check_collisions(renames.keys, self._keys, "state key") and self._is_hand_built:
            self._shows_old_name = True

    def _survey(self) -> None:
        self._is_hand_built = False
        for item in map(_split, self._read()):
            if not isinstance(item, CheckpointRecord | LooseWrites):
                continue
            path, channels = graph_path(item.address.namespace), {write.channel for write in item.writes}
            for channel, value in values_in(item):
                if isinstance(value, Serialized):
                    self._check_readable(channel, value)
            if isinstance(item, CheckpointRecord):
                if isinstance(item.checkpoint, Serialized):
                    raise self._unreadable(item.checkpoint)
                self._language = language_of(item) or self._language
                channels.update(item.checkpoint.channel_versions, item.checkpoint.channel_values)
                self._nodes[path].update(item.checkpoint.versions_seen, task_ids.send_targets(item))
                self._is_hand_built |= bool(channels) and not any(map(task_ids.target_of, channels))
            for channel in channels:
                node = task_ids.target_of(channel)
                (self._nodes if node else self._keys)[path].add(node or channel)

    def _check_readable(self, channel: str, value: Serialized) -> None:
        holds_names = channel in (TASKS, INTERRUPT) or channel.startswith((BRANCH_PREFIX, JOIN_PREFIX))
        if not codec.is_readable(value.tag) and (holds_names or (channel == START and self._renames.keys)):
            raise self._unreadable(value)

    def _unreadable(self, value: Serialized) -> RefusedError:
        return RefusedError(
            f"Thread {self._thread_id!r} cannot be renamed: its names are inside values stored as {value.tag!r}. If "
            "they are encrypted, give both ends as savers with the key. If they are pickled or in a custom format, "
            "give the source as a saver with that `serde`, and the target as one with LangGraph's own."
        )

    def _check_collisions(self, names: Mapping[str, str], used: Mapping[str, set[str]], kind: str) -> bool:
        """Returns whether any of the old names is in use."""
        found = False
        for path, present in used.items():
            applying = applying_in(names, path)
            for old in sorted(applying.keys() & present):
                found = True
                if (new := applying[old]) in present and new not in applying:
                    inside = f" in the subgraph {path!r}" if path else ""
                    raise RefusedError(
                        f"Thread {self._thread_id!r} has both a {kind} {old!r} and a {kind} {new!r}{inside}, so it "
                        f"was not renamed. Choose another name, or rename {new!r} too."
                    )
        return found

    def naming(self, path: str) -> Naming:
        """For the graph at this path of old names."""
        if path not in self._namings:
            chosen = []
            for names, used in (self._renames.nodes, self._nodes[path]), (self._renames.keys, self._keys[path]):
                applying = applying_in(names, path)
                # A name that only the new graph has used stays, also where the mapping is read backwards.
                pairs = [
                    (old, new) for old, new in applying.items() if old in used or new not in used or new in applying
                ]
                chosen.append(dict(pairs if self._language == "python" else [(new, old) for old, new in pairs]))
            self._namings[path] = Naming(chosen[0], chosen[1], self._language)
        return self._namings[path]

    def _hints(self) -> Hints:
        """They describe the new graph, and a step wants them in the names of its Python side."""
        given = hints_of(self._options.hints)
        if self._language == "js":
            return given

        def old(path: str) -> tuple[str, Naming]:
            parts: list[str] = []
            for node in filter(None, path.split("|")):
                parts.append(self.naming("|".join(parts)).node(node, "python"))
            return "|".join(parts), self.naming("|".join(parts))

        triggers, joins = {}, []
        for new_path, nodes in given.triggers.items():
            path, naming = old(new_path)
            triggers[path] = {
                naming.node(node, "python"): tuple(naming.channel(channel, "python") for channel in channels)
                for node, channels in nodes.items()
            }
        for new_path in dict.fromkeys(join.rpartition("|")[0] for join in given.joins):
            path, naming = old(new_path)
            joins += [f"{path}|{naming.channel(channel, 'python')}" for channel in given.join_channels(new_path)]
        namings = [self.naming(path) for path in list(self._nodes)]
        return Hints([naming.node(task, "python") for naming in namings for task in given.tasks], joins, triggers)

    def items(self) -> Iterator[ThreadItem]:
        """A refusal comes at the end, as in a translation. Reading them twice adds nothing to the report."""
        resolver = _Resolver(self._read, self._language, self._hints(), self)
        losses, changes, last_steps = Losses(self._thread_id), dict[str, str](), list[Step]()
        for stored in self._read():
            item = _split(stored)
            if isinstance(item, CheckpointRecord | LooseWrites):
                names = resolver.names(item.address.namespace)
                naming = self.naming(graph_path(item.address.namespace))
                renamed: CheckpointRecord | LooseWrites
                if isinstance(item, CheckpointRecord):
                    renamed = self._record(resolver, item, names, losses, changes, last_steps)
                else:
                    renamed = replace(item, writes=naming.writes(item.writes, self._to))
                address = item.address._replace(namespace=names.of(self._to)) if names else item.address
                result: ThreadItem = replace(renamed, address=address)
            else:
                names = resolver.names(item.namespace)
                result = item._replace(namespace=names.of(self._to)) if names else item
            self._options.report.is_renamed |= (differs := result != item)
            yield result if differs else stored
        for node in sorted(chain.from_iterable(step.adopted for step in last_steps)):
            losses.add(BRANCH_PREFIX + node, _UNSEEN_JOIN.format(node))
        if losses and not self._options.accept_loss:
            raise losses.refusal("the renamed graph", _REMEDY)
        report = self._options.report
        report.interrupts = [InterruptChange(self._thread_id, old, new) for old, new in changes.items() if old != new]
        report.losses = list(losses)

    def _record(
        self,
        resolver: StreamResolver,
        stored: CheckpointRecord,
        names: PerLanguage[str] | None,
        losses: Losses,
        changes: dict[str, str],
        last_steps: list[Step],
    ) -> CheckpointRecord:
        record, to, is_latest = bookkeeping.opened(stored), self._to, resolver.is_latest(stored.address)
        assert isinstance(record.checkpoint, Checkpoint)
        naming, writes, metadata = resolver.naming(record), record.writes, record.metadata
        if is_latest and record.checkpoint.v < 4 and self._shows_old_name:
            losses.add("*", OLD_FORMAT)
        if names and (self._renames.nodes or self._is_hand_built):
            step = resolver.step_of(record, names)
            renamed = renaming.renamed_writes(resolver, step, writes, to)
            metadata = renaming.renamed_metadata(resolver, metadata, names, to)
            kept_notes, lost_notes = _notes(step, writes)
            if is_latest:
                last_steps.append(step)
                self._note_losses(losses, step, writes, renamed, lost_notes)
                if not record.address.namespace:
                    changes.update(renamed.interrupt_ids)
            # A finished step's delta writes are replayed in the order that they were first applied in.
            replayed = set() if is_latest else resolver.delta_channels[record.address.namespace]
            writes = self._ordered(step, writes, renamed.writes, replayed) + kept_notes
            writes = stored.writes if _rows(writes) == _rows(record.writes) else self._ranked(writes, replayed)
        else:
            writes = stored.writes
        return replace(
            record,
            checkpoint=naming.checkpoint(record.checkpoint, to),
            metadata=naming.metadata(metadata, to),
            writes=naming.writes(writes, to),
        )

    def _note_losses(
        self, losses: Losses, step: Step, writes: tuple[Write, ...], renamed: renaming.Renamed, lost_notes: list[str]
    ) -> None:
        for node in lost_notes:
            losses.add(BRANCH_PREFIX + node, _LOST_NOTE.format(node))
        if self._shows_old_name:
            for channel, reason in task_losses(step, writes, renamed.unknown_tasks):
                losses.add(channel, reason)
            if renamed.unknown_interrupts:
                losses.add(INTERRUPT, UNKNOWN_INTERRUPT)

    def _ordered(
        self, step: Step, old: tuple[Write, ...], new: tuple[Write, ...], replayed: set[str]
    ) -> tuple[Write, ...]:
        """Writes are applied by task path, so where new names sort differently, the tasks keep their old paths."""
        if self._language == "js":  # Its SQLite saver stores no paths.
            old = tuple(w._replace(task_path=w.task_path or step.path_of(w.task_id, "js")) for w in old)
        paths: dict[str, str] = {}
        for write in bookkeeping.in_apply_order(write for write in old if write.channel in replayed):
            task = step.known(write.task_id)
            paths.setdefault(task.id.of(self._to) if task else write.task_id, write.task_path or f"{len(paths):010d}")
        if list(paths) == list(dict.fromkeys(write.task_id for write in new if write.channel in replayed)):
            return new
        return tuple(write._replace(task_path=paths.get(write.task_id, write.task_path)) for write in new)

    def _ranked(self, writes: tuple[Write, ...], replayed: set[str]) -> tuple[Write, ...]:
        if self._language == "js" and not self._target.js_saver_stores_task_paths:
            writes = bookkeeping.ranked(writes, replayed)
        return bookkeeping.in_apply_order(writes)


def _split(item: ThreadItem) -> ThreadItem:
    if isinstance(item, CheckpointRecord):
        return replace(item, checkpoint=sqlite_document.split(item.checkpoint))
    return item


def _rows(writes: tuple[Write, ...]) -> set[tuple[object, ...]]:
    return {write[1:] for write in writes}


def _notes(step: Step, writes: tuple[Write, ...]) -> tuple[tuple[Write, ...], list[str]]:
    """The JS layout's notes of Python's task ids that still hold, and the nodes of the others."""
    kept, lost = [], list[str]()
    for note in filter(task_ids.is_note, writes):
        task = step.known(note.task_id.removeprefix("note-"))
        if task is None or task.id.python == task.id.js:
            kept.append(note)
        else:
            lost += task_ids.noted_ids([note])
    return tuple(kept), lost


class _Resolver(StreamResolver):
    def __init__(self, read: Read, language: Language, hints: Hints, renamer: _ThreadRenamer) -> None:
        self._renamer = renamer
        super().__init__(read, other(language), hints)

    def _note_agent(self, record: CheckpointRecord) -> None:
        """A rename is of the names that are stored, whatever graph they belong to."""

    def naming(self, record: CheckpointRecord) -> Naming:
        return self._renamer.naming(graph_path(record.address.namespace))

    def segment(self, namespace: PerLanguage[str], name: str) -> PerLanguage[str]:
        naming = self._renamer.naming(graph_path(namespace.of(self._source)))
        return naming.nodes(naming.stored_node(name))
