"""A thread under new names for its nodes and state keys, in the language that it has."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from langgraph_compat.backends.base import Backend
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.base import Layout
from langgraph_compat.layouts.js import bookkeeping, renaming, task_ids
from langgraph_compat.layouts.js.hints import Hints, hints_of
from langgraph_compat.layouts.js.naming import Naming
from langgraph_compat.layouts.js.resolvers import StreamResolver
from langgraph_compat.layouts.js.stock import recognition
from langgraph_compat.layouts.js.stock.differences import CALL_WITH_STATE
from langgraph_compat.layouts.js.task_ids import TaskInputs, graph_path
from langgraph_compat.layouts.js.task_matching import StepTasks, task_losses
from langgraph_compat.layouts.js.translate import add_chained, translate_thread
from langgraph_compat.transfer.objects import ObjectRenamer, unreadable
from langgraph_compat.transfer.renames import WORDS, Renames, applying_in, entry_for
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.language import Language, PerLanguage, language_of, other
from langgraph_compat.wire.losses import (
    OLD_FORMAT,
    UNKNOWN_INTERRUPT,
    InterruptChange,
    Losses,
    Translation,
    TranslationReport,
)
from langgraph_compat.wire.records import (
    INTERRUPT,
    TASKS,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Read,
    Serialized,
    ThreadItem,
    Write,
    values_in,
)
from langgraph_compat.wire.triggers import BRANCH_PREFIX, START
from langgraph_compat.wire.values import JOIN_PREFIX, Ext

_REMEDY = "To rename it all the same, pass --accept-loss (accept_loss=True)."
_UNSEEN_JOIN = (
    "a task of node {!r}, whose id depends on a join that the rows do not show; supply the graph, or its joins"
)
_LOST_NOTE = (
    "Python's id for the task of node {!r}, which depends on a join that the rows do not show; if it is accepted, "
    "give the saver the graph"
)
_NOT_IN_GRAPH = "a new name that nothing would read, since the graph given has no {} {!r}{}; check its spelling, or "
_FIXED_NAME = "the {} {!r} of a stock agent{}, which would not read another name; "
_LIMIT_IT = 'limit the old name to one graph, as in "|old" or "review|old", or to the threads of that graph'
_FIXED = {"nodes": recognition.is_fixed_node, "keys": recognition.is_fixed_key}
# A function that gives a dict its new keys. It gets the node's name if the dict is the argument of a Send.
_Rekey = Callable[[dict[str, Any], str | None], dict[str, Any]]
_LIBRARIES = ("langchain", "langchain_core", "langgraph")


def renamed_thread(
    thread_id: str, read: Read, renames: Renames, layout: Layout | None, target: type[Backend], options: Translation
) -> Iterator[ThreadItem]:
    """The thread renamed, and then translated, since the old names are spelled as the source has them."""
    renaming_options = options._replace(report=TranslationReport())
    translating_options = options._replace(report=TranslationReport())
    objects = ObjectRenamer(thread_id, renames, renaming_options.report)
    stored = (lambda: map(objects.item, read())) if renames.classes or renames.fields else read
    renamer = _ThreadRenamer(thread_id, stored, renames, target, renaming_options)
    yield from renamer.items() if layout is None else layout.translated(renamer.items, target, translating_options)
    in_python = renamer.changes_seen_from_python()
    add_chained(options.report, renaming_options.report, translating_options.report)
    options.report.interrupts += [change for change in in_python if change not in options.report.interrupts]
    options.report.is_renamed = renaming_options.report.is_renamed
    options.report.used_renames = renaming_options.report.used_renames


class _LastStep(NamedTuple):
    """The step that a resume picks up in one namespace."""

    step: StepTasks
    writes: tuple[Write, ...]
    renamed: renaming.Renamed
    lost_notes: list[str]


class _ThreadRenamer:
    """Reads the thread once to plan, and refuses it there if names collide or cannot be read."""

    def __init__(
        self, thread_id: str, read: Read, renames: Renames, target: type[Backend], options: Translation
    ) -> None:
        self._thread_id, self._read, self._renames = thread_id, read, renames
        self._target, self._options = target, options
        self._given_hints = hints_of(options.hints)
        self._nodes: dict[str, set[str]] = defaultdict(set)
        self._keys: dict[str, set[str]] = defaultdict(set)
        self._agents: set[str] = set()
        self._namings: dict[str, Naming] = {}
        self._language: Language = "python"
        self._is_paused = False
        self._collect_names()
        self._to = other(self._language)
        self._unfit_names: list[tuple[str, str]] = []
        # Whether the rows show an old name. Those of @task functions are only inside hashes.
        self._shows_old_name = self._check_names("nodes", self._nodes)
        if self._check_names("keys", self._keys) and self._is_hand_built:
            self._shows_old_name = True

    def _collect_names(self) -> None:
        self._is_hand_built = False
        has_agents_names = any(
            is_fixed(old.rpartition("|")[2]) for kind, is_fixed in _FIXED.items() for old in self._names(kind)
        )
        for item in map(_split, self._read()):
            if not isinstance(item, CheckpointRecord | LooseWrites):
                continue
            path, channels = graph_path(item.address.namespace), {write.channel for write in item.writes}
            for channel, value in values_in(item):
                if isinstance(value, Serialized):
                    self._check_readable(channel, value)
            if isinstance(item, CheckpointRecord):
                if isinstance(item.checkpoint, Serialized):
                    raise unreadable(self._thread_id, item.checkpoint)
                self._language = language_of(item) or self._language
                channels.update(item.checkpoint.channel_versions, item.checkpoint.channel_values)
                self._nodes[path].update(item.checkpoint.versions_seen, task_ids.send_targets(item))
                self._is_hand_built |= bool(channels) and not any(map(task_ids.target_of, channels))
                # A graph's very first row may have no node, and so fit any graph.
                if has_agents_names and item.parent_id and recognition.may_be_agent(item):
                    self._agents.add(path)
            for channel in channels:
                node = task_ids.target_of(channel)
                (self._nodes if node else self._keys)[path].add(node or channel)

    def _check_readable(self, channel: str, value: Serialized) -> None:
        holds_names = channel in (TASKS, INTERRUPT) or channel.startswith((BRANCH_PREFIX, JOIN_PREFIX))
        if not codec.is_readable(value.tag) and (holds_names or (channel == START and self._renames.keys)):
            raise unreadable(self._thread_id, value)

    def _names(self, kind: str) -> Mapping[str, str]:
        return self._renames.nodes if kind == "nodes" else self._renames.keys

    def _note_use(self, kind: str, path: str, old: str) -> None:
        self._options.report.used_renames.add((kind, entry_for(self._names(kind), path, old)))

    def _collision(self, kind: str, old: str, new: str, place: str) -> RefusedError:
        return RefusedError(
            f"Thread {self._thread_id!r} has both a {WORDS[kind]} {old!r} and a {WORDS[kind]} {new!r}{place}, so it "
            f"was not renamed. Choose another name, or rename {new!r} too."
        )

    def _check_names(self, kind: str, used: Mapping[str, set[str]]) -> bool:
        """Returns whether any of the old names is in use."""
        found = False
        for path, present in list(used.items()):
            applying, inside = applying_in(self._names(kind), path), f" in the subgraph {path!r}" if path else ""
            for old in sorted(applying.keys() & present):
                found = True
                if (new := applying[old]) in present and new not in applying:
                    raise self._collision(kind, old, new, inside)
                self._note_use(kind, path, old)
                graphs = self._given_hints.triggers if kind == "nodes" else self._given_hints.channels
                declared = graphs.get(self._new_path(path))
                channel = BRANCH_PREFIX + old if kind == "nodes" else old
                if declared and new not in declared:
                    self._unfit_names.append((channel, _NOT_IN_GRAPH.format(WORDS[kind], new, inside) + _LIMIT_IT))
                elif not declared and path in self._agents and _FIXED[kind](old):
                    self._unfit_names.append((channel, _FIXED_NAME.format(WORDS[kind], old, inside) + _LIMIT_IT))
        return found

    def _new_path(self, path: str) -> str:
        parts = path.split("|") if path else []
        return "|".join(self.naming("|".join(parts[:at])).node(part, self._to) for at, part in enumerate(parts))

    def _applying(self, kind: str, path: str) -> dict[str, str]:
        """The renames for one graph, without those that are done already, which a reverse lookup would undo."""
        applying, used = applying_in(self._names(kind), path), (self._nodes if kind == "nodes" else self._keys)[path]
        return {old: new for old, new in applying.items() if old in used or new not in used or new in applying}

    def naming(self, path: str) -> Naming:
        """The old and new names of the graph at this path of old names."""
        if path not in self._namings:
            nodes, keys = self._applying("nodes", path), self._applying("keys", path)
            self._namings[path] = _RenamedGraph(nodes, keys, self._language, partial(self._rekeyed, path))
        return self._namings[path]

    def _rekeyed(self, path: str, fields: dict[str, Any], node: str | None) -> dict[str, Any]:
        """The dict under its new keys. A Send's argument is its target's input, so a name with that path wins."""
        keys, target = self._renames.keys, f"{path}|{node}" if path else node
        sources: dict[str, str] = {}
        for old in fields:
            scope = target if node and target and f"{target}|{old}" in keys else path
            new = keys.get(entry_for(keys, scope, old), old) if isinstance(old, str) else old
            if new != old:
                self._note_use("keys", scope, old)
            if (first := sources.setdefault(new, old)) != old:
                place = f" in a Send to {node!r}" if node else " in a run's input"
                raise self._collision("keys", old if first == new else first, new, place)
        return {new: fields[old] for new, old in sources.items()}

    def _old_hints(self) -> Hints:
        """The caller's hints, which describe the new graph, under the old names."""
        given, back = self._given_hints, self._language

        def old(path: str) -> tuple[str, Naming]:
            parts: list[str] = []
            for node in filter(None, path.split("|")):
                parts.append(self.naming("|".join(parts)).node(node, back))
            return "|".join(parts), self.naming("|".join(parts))

        triggers, joins = {}, []
        for new_path, nodes in given.triggers.items():
            path, naming = old(new_path)
            triggers[path] = {
                naming.node(node, back): tuple(naming.channel(channel, back) for channel in channels)
                for node, channels in nodes.items()
            }
        for new_path in dict.fromkeys(join.rpartition("|")[0] for join in given.joins):
            path, naming = old(new_path)
            joins += [f"{path}|{naming.channel(channel, back)}" for channel in given.join_channels(new_path)]
        namings = [self.naming(path) for path in list(self._nodes)]
        return Hints([naming.node(task, back) for naming in namings for task in given.tasks], joins, triggers)

    def possible_tasks(self, namespace: str) -> list[str]:
        """The renamed names that no node has, which may be @task functions, as `StepTasks` spells them for Python."""
        path = graph_path(namespace)
        applying = self._applying("nodes", path).items()
        return [old if self._language == "python" else new for old, new in applying if old not in self._nodes[path]]

    def changes_seen_from_python(self) -> list[InterruptChange]:
        """The changes to Python's own ids for the interrupts of a thread in JS form. Call it after `items`."""
        report = self._options.report
        if not (self._language == "js" and self._is_paused and report.is_renamed):
            return []

        def python_ids(read: Read, hints: Hints) -> dict[str, str]:
            options = Translation(hints, True, TranslationReport())
            deque(translate_thread(read, "python", self._target, options), maxlen=0)
            return {change.old_id: change.new_id for change in options.report.interrupts}

        before, after = python_ids(self._read, self._old_hints()), python_ids(self.items, self._given_hints)
        js_ids = {change.old_id: change.new_id for change in report.interrupts}
        changes = ((old, after.get(js_ids.get(js, js), old)) for js, old in before.items())
        return [InterruptChange(self._thread_id, old, new) for old, new in changes if old != new]

    def items(self) -> Iterator[ThreadItem]:
        """The renamed items. A refusal comes after the last, and reading them twice adds nothing to the report."""
        # Hints name the Python side of a step, which is the old graph only for a thread in Python's form.
        hints = self._old_hints() if self._language == "python" else self._given_hints
        resolver = _Resolver(self._read, self._language, hints, self)
        losses, changes, last_steps = Losses(self._thread_id), dict[str, str](), list[_LastStep]()
        for unfit in self._unfit_names:
            losses.add(*unfit)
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
        self._note_losses(losses, last_steps)
        self._is_paused = bool(changes)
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
        last_steps: list[_LastStep],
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
            self._note_functions(step, graph_path(record.address.namespace), writes)
            kept_notes, lost_notes = _task_id_notes(step, writes)
            if is_latest:
                last_steps.append(_LastStep(step, writes, renamed, lost_notes))
                if not record.address.namespace:
                    changes.update(renamed.interrupt_ids)
            # A finished step's delta writes are replayed in the order that they were first applied in.
            replayed = set() if is_latest else resolver.delta_channels[record.address.namespace]
            writes = self._in_replay_order(step, writes, renamed.writes, replayed) + kept_notes
            writes = stored.writes if _rows(writes) == _rows(record.writes) else self._ranked(writes, replayed)
        else:
            writes = stored.writes
        return replace(
            record,
            checkpoint=naming.checkpoint(record.checkpoint, to),
            metadata=naming.metadata(metadata, to),
            writes=naming.writes(writes, to),
        )

    def _note_functions(self, step: StepTasks, path: str, writes: tuple[Write, ...]) -> None:
        """Record the renamed @task and @entrypoint functions, whose names show only once a task's id matches one."""
        for task in filter(None, map(step.known, {write.task_id for write in writes})):
            if (names := step.naming.nodes(task.name)).python != names.js:
                self._shows_old_name = True
                self._note_use("nodes", path, names.of(self._language))

    def _note_losses(self, losses: Losses, last_steps: list[_LastStep]) -> None:
        for step, writes, renamed, lost_notes in last_steps:
            for node in lost_notes:
                losses.add(BRANCH_PREFIX + node, _LOST_NOTE.format(node))
            for node in sorted(step.adopted):
                losses.add(BRANCH_PREFIX + node, _UNSEEN_JOIN.format(node))
            if self._shows_old_name:
                for channel, reason in task_losses(step, writes, renamed.unknown_tasks):
                    losses.add(channel, reason)
                if renamed.unknown_interrupts:
                    losses.add(INTERRUPT, UNKNOWN_INTERRUPT)
            elif self.possible_tasks(step.namespace.of(self._language)):
                for channel, reason in task_losses(step, writes, self._hidden_calls(step, writes, renamed)):
                    losses.add(channel, reason)

    def _hidden_calls(self, step: StepTasks, writes: tuple[Write, ...], renamed: renaming.Renamed) -> set[str]:
        """The tasks that may be calls of a renamed @task. An id also hashes its callers' names, which no row shows."""
        paths = {write.task_id: write.task_path for write in writes if write.task_id in renamed.unknown_tasks}
        hidden = {task_id: path for task_id, path in paths.items() if not path or path.count(task_ids.PUSH) > 1}
        # A thread that was renamed before has the new graph's names.
        stored = step.namespace.of(self._language)
        inputs = replace(step.inputs, naming=Naming({}, {}, self._language))
        as_stored = StepTasks(inputs, PerLanguage(stored, stored), self._given_hints)
        return hidden.keys() - as_stored.match(hidden, self._language).keys()

    def _in_replay_order(
        self, step: StepTasks, old: tuple[Write, ...], new: tuple[Write, ...], replayed: set[str]
    ) -> tuple[Write, ...]:
        """Writes are applied by task path, so where new names sort differently, the tasks keep their old paths."""
        if self._language == "js":  # the SQLite saver of LangGraph.js stores no task paths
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


def _task_id_notes(step: StepTasks, writes: tuple[Write, ...]) -> tuple[tuple[Write, ...], list[str]]:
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
        """Stock agents are not recognised here, since a rename applies to the stored names of any graph."""

    def _new_step(self, inputs: TaskInputs, namespace: PerLanguage[str]) -> StepTasks:
        """Only the latest step guesses at @task names, since that is slow and no earlier step is resumed."""
        stored, hints = namespace.of(self._source), self._hints
        if self._latest.get(stored) == inputs.checkpoint_id:
            hints = replace(hints, tasks=[*hints.tasks, *self._renamer.possible_tasks(stored)])
        return StepTasks(inputs, namespace, hints)

    def naming(self, record: CheckpointRecord) -> Naming:
        return self._renamer.naming(graph_path(record.address.namespace))

    def segment(self, namespace: PerLanguage[str], name: str) -> PerLanguage[str]:
        naming = self._renamer.naming(graph_path(namespace.of(self._source)))
        return naming.nodes(naming.stored_node(name))


class _RenamedGraph(Naming):
    """One graph's names, also inside values whose fields are state keys. `nodes` and `keys` map old names to new."""

    def __init__(self, nodes: Mapping[str, str], keys: Mapping[str, str], language: Language, rekey: _Rekey) -> None:
        if language == "js":
            nodes, keys = ({new: old for old, new in names.items()} for names in (nodes, keys))
        super().__init__(nodes, keys, language)
        self._rekey = rekey

    def state(self, state: Any, to: Language) -> Any:
        return self._renamed(state, None)

    def argument(self, node: str, argument: Any, to: Language) -> Any:
        return self._renamed(argument, node)

    def _renamed(self, value: Any, node: str | None) -> Any:
        """Rename the keys of a dict, dataclass or model, but not the fields of a message, document or tool call."""
        match value:
            case {"__type": kind, "state": state} if kind == CALL_WITH_STATE:
                return {**value, "state": self._renamed(state, node)}
            case {"lc": 1 | 2, "type": str()} | {"type": "tool_call", "name": _, "args": _}:
                return value
            case dict():
                return self._rekey(value, node)
            case Ext(payload=[str(module), name, dict(fields), *rest]) if module.partition(".")[0] not in _LIBRARIES:
                return Ext(value.code, [module, name, self._rekey(fields, node), *rest])
        return value
