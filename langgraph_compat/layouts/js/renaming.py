"""Namespaces, task ids and interrupt ids from one language to the other."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from langgraph_compat.layouts.js import bookkeeping, task_ids
from langgraph_compat.layouts.js.stock.agents import respell_request
from langgraph_compat.layouts.js.task_ids import ROOT, NamedTask, answers_of
from langgraph_compat.layouts.js.task_matching import StepTasks
from langgraph_compat.wire import codec
from langgraph_compat.wire.language import Language, PerLanguage, other
from langgraph_compat.wire.records import INTERRUPT, Metadata, Write, parents_of
from langgraph_compat.wire.values import Ext


class Resolver(Protocol):
    """Looks up the other checkpoints of a thread that a task's or a namespace's name depends on."""

    def segment(self, namespace: PerLanguage[str], name: str) -> PerLanguage[str]:
        """Both names of a part of the namespace that has no task id."""

    def step(self, namespace: PerLanguage[str], checkpoint_id: str) -> StepTasks | None: ...

    def steps(self, namespace: PerLanguage[str]) -> Iterable[StepTasks]:
        """The steps that may have started a subgraph, likeliest first."""

    def paused(self, step: StepTasks, task: NamedTask) -> Iterable[StepTasks]:
        """The steps with an interrupt that may have propagated to `task`: its own and its subgraphs'."""


def resolve(
    resolver: Resolver, namespace: str, language: Language, parents: Mapping[str, str], *, own: bool = True
) -> PerLanguage[str] | None:
    """A namespace in both languages, or None if a checkpoint that it descends from is not stored.

    `parents` gives the checkpoint at each level, if known. `own` says that `parents` belongs to this very
    namespace, so that a node's name identifies its task even where the id does not match.
    """
    here = ROOT
    step: StepTasks | None = None
    task: NamedTask | None = None
    for segment in namespace.split("|") if namespace else ():
        name, _, task_id = segment.partition(":")
        if not task_ids.is_uuid(task_id):  # A counter, or a subgraph that keeps one history for all its calls.
            here, task = task_ids.inside(here, resolver.segment(here, segment)), None
            continue
        parent_id, caller, task = parents.get(here.of(language)), task, None
        if parent_id is None or not own:
            for candidate in resolver.steps(here):
                if task := candidate.known(task_id):
                    step = candidate
                    break
        if task is None and step and caller and parent_id in (None, step.inputs.checkpoint_id):
            task = step.started_by(caller, name, task_id)
        elif task is None and parent_id and (step := resolver.step(here, parent_id)):
            task = step.known(task_id)
            if task is None and own:
                task = step.adopt(name, task_id) if language == "python" else step.entrypoint_task(name, task_id)
        if task is None:
            return None
        here = task.namespace
    return here


def renamed_metadata(resolver: Resolver, metadata: Metadata, namespace: PerLanguage[str], to: Language) -> Metadata:
    if not (parents := parents_of(metadata)):
        return metadata
    source, renamed = other(to), {}
    own = namespace.of(source).split("|")
    for key, checkpoint_id in parents.items():
        parts = key.split("|")
        if parts == own[: len(parts)]:
            key = "|".join(namespace.of(to).split("|")[: len(parts)])
        elif names := resolve(resolver, key, source, parents, own=False):
            key = names.of(to)
        renamed[key] = checkpoint_id
    return {**metadata, "parents": renamed}


@dataclass
class Renamed:
    writes: tuple[Write, ...] = ()
    # The ids that have no counterpart in the other language, or only a guessed one.
    unknown_tasks: set[str] = field(default_factory=set)
    unknown_interrupts: set[str] = field(default_factory=set)
    interrupt_ids: dict[str, str] = field(default_factory=dict)


def renamed_writes(resolver: Resolver, step: StepTasks, writes: tuple[Write, ...], to: Language) -> Renamed:
    """The writes under the names that `to` uses. Names that are already right stay as they are."""
    writes = tuple(write for write in writes if not task_ids.is_note(write))
    matched = step.match({write.task_id: write.task_path for write in writes}, other(to))
    answers = answers_of(writes)
    result, renamed = Renamed(), {}
    crosses_to_js = to == "js" and not step.naming.only
    for write in writes:
        write = write._replace(task_path=write.task_path or step.path_of(write.task_id, to))
        if (task := matched.get(write.task_id)) is None:
            if step.needs_name(write):
                result.unknown_tasks.add(write.task_id)
        else:
            if write.channel == INTERRUPT:
                ids = _interrupt_ids(resolver, step, task, answers[write.task_id], other(to))
                write = _with_interrupt_ids(write, step, ids, to, result)
            if crosses_to_js and task.name in step.uncertain and write.task_id != task.id.js:
                result.unknown_tasks.add(write.task_id)
            if crosses_to_js and task.id.python in step.needs_note:
                note = task_ids.id_note(task)
                renamed[note.task_id, note.idx] = note
            write = write._replace(task_id=task.id.of(to))
            if task.path.python != task.path.js:
                write = write._replace(task_path=task_ids.path_text(task.path.of(to)))
        renamed.setdefault((write.task_id, write.idx), write)
    result.writes = bookkeeping.in_apply_order(renamed.values())
    return result


def _interrupt_ids(
    resolver: Resolver, step: StepTasks, task: NamedTask, answered: int, source: Language
) -> Iterator[tuple[str, PerLanguage[str]]]:
    """The ids that `task` may report, each with its node: its own, then those from its calls and subgraphs."""
    yield from ((task.name, task.interrupt_id(count)) for count in range(answered + 2))
    for paused in resolver.paused(step, task):
        matched = paused.match(paused.inputs.writers, source)
        for task_id, answered in paused.inputs.answers.items():
            if inner := matched.get(task_id):
                yield from ((inner.name, inner.interrupt_id(count)) for count in range(answered + 2))


def _with_interrupt_ids(
    write: Write, step: StepTasks, candidates: Iterator[tuple[str, PerLanguage[str]]], to: Language, result: Renamed
) -> Write:
    value = codec.load(write.value)
    holders: dict[str, list[dict[str, Any]]] = {}
    for interrupt in value if isinstance(value, list) else [value]:
        match interrupt:
            case Ext(payload=[_, _, {"id": str(old)} as fields]) | ({"id": str(old)} as fields):
                holders.setdefault(old, []).append(fields)
    if not holders:
        return write
    for node, ids in candidates:
        for old in step.stored(ids):
            for fields in holders.pop(old, ()):
                fields["id"] = result.interrupt_ids[old] = ids.of(to)
                if not step.naming.only:
                    respell_request(fields, node, to)
        if not holders:
            break
    result.unknown_interrupts.update(holders)
    return write._replace(value=codec.dump(write.value.tag, value))
