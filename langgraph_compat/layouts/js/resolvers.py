"""Working out a task's or a namespace's other name: from the database, or from a stream of records."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import delete, func, select, union

from langgraph_compat._util import LRUCache
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import metadata_of, write_rows
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.layouts.js import renaming, task_ids
from langgraph_compat.layouts.js.bookkeeping import UNPLACED, opened
from langgraph_compat.layouts.js.hints import Hints
from langgraph_compat.layouts.js.naming import Naming
from langgraph_compat.layouts.js.stock import recognition
from langgraph_compat.layouts.js.stock.differences import MODEL
from langgraph_compat.layouts.js.task_ids import NamedTask, TaskInputs, inputs_of
from langgraph_compat.layouts.js.task_matching import StepTasks
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.language import Language, PerLanguage, is_js_value, language_of, other
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    INTERRUPT,
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Serialized,
    ThreadItem,
    Transcript,
    TranscriptEntry,
    Write,
    parents_of,
)

# The namespaces with the `UNPLACED` prefix. A range can use the index, unlike LIKE. Its ends differ in a letter,
# so it means the same in any collation.
_UNPLACED_RANGE = {"low": "__unplaced", "high": "__unplacee"}


def _delete_writes(tables: Tables) -> Any:
    return delete(tables.writes).where(sql.at_checkpoint(tables.writes))


def _delete_namespace(tables: Tables, name: str) -> Any:
    table = getattr(tables, name)
    return delete(table).where(sql.in_namespace(table))


def _unplaced(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, tables.dialect.as_text(row.metadata)).where(
        sql.in_thread(tables.checkpoints),
        row.checkpoint_ns.between(sql.text_param("low"), sql.text_param("high")),
        row.checkpoint_id > sql.text_param("id"),
    )


def _checkpoint_ids(tables: Tables) -> Any:
    both = (tables.checkpoints, tables.writes)
    return union(*(select(table.c.checkpoint_id).where(sql.in_namespace(table)) for table in both))


def _interrupted(tables: Tables, below: bool) -> Any:
    row, namespace = tables.writes.c, sql.text_param("ns")
    compared = func.substr(row.checkpoint_ns, sql.constant(1), func.length(namespace)) if below else row.checkpoint_ns
    tests = sql.in_thread(tables.writes), compared == namespace, row.channel == sql.text_param("channel")
    return select(row.checkpoint_ns, row.checkpoint_id).distinct().where(*tests)


def replace_writes(conn: Connection, address: Address, writes: Sequence[Write]) -> None:
    conn.run(_delete_writes, thread=address.thread_id, ns=address.namespace, id=address.checkpoint_id)
    conn.insert("writes", write_rows(address, writes))


def delete_namespace(conn: Connection, thread_id: str, namespace: str) -> None:
    for name in dict.fromkeys(["checkpoints", "writes", conn.backend.values_table]):
        conn.run(_delete_namespace, name, thread=thread_id, ns=namespace)


def unplaced(conn: Connection, thread_id: str, after: str) -> list[tuple[str, Metadata]]:
    """The namespace and metadata of each waiting checkpoint that is newer than `after`."""
    rows = conn.run(_unplaced, thread=thread_id, id=after, **_UNPLACED_RANGE)
    return [(namespace, metadata_of(metadata)) for namespace, metadata in rows if namespace.startswith(UNPLACED)]


def checkpoint_ids(conn: Connection, thread_id: str, namespace: str) -> list[str]:
    """The ids of the checkpoints in a namespace that have a row or writes."""
    return sorted(found for (found,) in conn.run(_checkpoint_ids, thread=thread_id, ns=namespace))


def interrupted(conn: Connection, thread_id: str, namespace: str, *, below: bool) -> list[Address]:
    """The checkpoints in or `below` a namespace at which a task was interrupted, newest first."""
    rows = conn.run(_interrupted, below, thread=thread_id, ns=namespace + "|" * below, channel=INTERRUPT)
    return [Address(thread_id, *row) for row in sorted(rows, key=lambda row: row[1], reverse=True)]


_LARGEST_PAGE = 16
_LAST_USED = ""


class DatabaseResolver:
    """Resolves names by queries. `remembered` caches the steps of committed checkpoints, and saves a query per write.

    `for_agent` says that the caller is a stock agent. It decides for rows that do not show whether they are an agent's.
    """

    def __init__(
        self, conn: Connection, thread_id: str, hints: Hints, remembered: LRUCache[Address, StepTasks], for_agent: bool
    ) -> None:
        self._for_agent = for_agent
        self.conn = conn
        self.rows = conn.backend
        self.thread_id = thread_id
        self._hints = hints
        self._remembered = remembered
        self._loaded: dict[Address, StepTasks] = {}

    def remember(self) -> None:
        """Cache the steps that were loaded. Call this once the operation has committed."""
        for address, step in self._loaded.items():
            self._remembered.set(address, step)
            self._remembered.set(address._replace(checkpoint_id=_LAST_USED), step)

    def locate(self, namespace: str, parents: Mapping[str, str]) -> tuple[str, PerLanguage[str] | None]:
        """Where Python's `namespace` is stored, and its two names unless it still waits for them."""
        names = renaming.resolve(self, namespace, "python", parents)
        return (names.js if names else UNPLACED + namespace), names

    def names_of(self, record: CheckpointRecord) -> PerLanguage[str] | None:
        namespace = record.address.namespace
        if namespace.startswith(UNPLACED):
            return None
        return renaming.resolve(self, namespace, "js", parents_of(record.metadata))

    def step_of(self, record: CheckpointRecord, namespace: PerLanguage[str]) -> StepTasks:
        step = self._loaded[record.address] = StepTasks(self._inputs_of(record), namespace, self._hints)
        return step

    def _inputs_of(self, record: CheckpointRecord) -> TaskInputs:
        return inputs_of(record := opened(record), self.naming(record))

    def naming(self, record: CheckpointRecord) -> Naming:
        shown = recognition.evidence(record)
        return recognition.naming_of(record, self._for_agent if shown is None else shown)

    def segment(self, namespace: PerLanguage[str], name: str) -> PerLanguage[str]:
        return PerLanguage(name, name)

    def step(self, namespace: PerLanguage[str], checkpoint_id: str) -> StepTasks | None:
        address = Address(self.thread_id, namespace.js, checkpoint_id)
        return self._loaded.get(address) or self._remembered.get(address) or self.reload(namespace, checkpoint_id)

    def reload(self, namespace: PerLanguage[str], checkpoint_id: str) -> StepTasks | None:
        record = self.rows.get(self.thread_id, namespace.js, checkpoint_id)
        return self.step_of(record, namespace) if record and language_of(record) == "js" else None

    def steps(self, namespace: PerLanguage[str]) -> Iterator[StepTasks]:
        # `get_state` asks for each of a checkpoint's subgraphs straight after reading it.
        if likely := self._remembered.get(Address(self.thread_id, namespace.js, _LAST_USED)):
            yield likely
        for record in self.records(namespace.js, None):
            if language_of(record) != "js":
                return
            step = self.step_of(record, namespace)
            step.match(step.inputs.writers, "js")
            yield step

    def records(self, namespace: str, before: str | None) -> Iterator[CheckpointRecord]:
        """A namespace's checkpoints, newest first. Pages start small, since the first is nearly always enough."""
        size = 1
        while page := self.rows.newest(self.thread_id, namespace, before, size):
            yield from page
            before, size = page[-1].address.checkpoint_id, min(size * 4, _LARGEST_PAGE)

    def paused(self, step: StepTasks, task: NamedTask) -> Iterator[StepTasks]:
        """Lookups by key come first. The search through the thread's index is for the rarer shapes."""
        yield from self._paused_in(task.namespace.js)
        if self._hints.tasks and (
            record := self.rows.get(self.thread_id, step.namespace.js, step.inputs.checkpoint_id)
        ):
            yield StepTasks(self._inputs_of(record), step.namespace, self._hints)
        yield from self._paused_in(task_ids.graph_path(task.namespace.js))
        yield from self._steps_at(interrupted(self.conn, self.thread_id, task.namespace.js, below=True))

    def _paused_in(self, namespace: str) -> Iterator[StepTasks]:
        for step in self._steps_at(interrupted(self.conn, self.thread_id, namespace, below=False)):
            yield step
            for task_id, task in step.match(step.inputs.writers, "js").items():
                if task_id in step.inputs.answers:
                    yield from self._paused_in(task.namespace.js)

    def _steps_at(self, addresses: list[Address]) -> Iterator[StepTasks]:
        for address in addresses:
            if (record := self.rows.get(*address)) and (names := self.names_of(record)):
                yield self.step_of(record, names)


class StreamResolver:
    """Resolves names in a stream. It keeps only the task inputs of checkpoints that started a subgraph or paused."""

    def __init__(self, read: Callable[[], Iterable[ThreadItem]], to: Language, hints: Hints) -> None:
        self.thread_id = ""
        self.is_foreign = False
        # Whether a stock agent's rows are in JS form, but with Python's names.
        self.is_outdated = False
        self._evidence: dict[str, set[bool | None]] = defaultdict(set)
        self._latest: dict[str, str] = {}
        self.delta_channels: dict[str, set[str]] = defaultdict(set)
        self._source, self._hints = other(to), hints
        self._parents: dict[str, dict[str, str]] = defaultdict(dict)
        self._inputs: dict[str, dict[str, TaskInputs]] = defaultdict(dict)
        self._steps: dict[tuple[str, str], StepTasks] = {}
        self._names: dict[str, PerLanguage[str] | None] = {}
        self._transcripts: dict[tuple[str, str], Transcript] = {}
        self._entries: dict[tuple[str, str], dict[int, Serialized]] = defaultdict(dict)
        self._paused_under: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._wanted: set[str] = set()
        for item in read():
            self.is_foreign |= language_of(item) == self._source
            if to == "js" and isinstance(item, CheckpointRecord):
                # A stock Python saver that fails to continue a JS thread leaves such writes behind.
                self.is_foreign |= not all(is_js_value(write.value) for write in item.writes)
            self._note(item)
            if isinstance(item, CheckpointRecord) and (self.is_foreign or to == "js"):
                self._note_agent(item)
        if self.is_foreign:
            self._keep_inputs(read)

    def _keep_inputs(self, read: Callable[[], Iterable[ThreadItem]]) -> None:
        for item in read() if self._wanted else ():
            if isinstance(item, CheckpointRecord) and item.address.checkpoint_id in self._wanted:
                _, namespace, checkpoint_id = item.address
                self._inputs[namespace][checkpoint_id] = inputs_of(record := opened(item), self.naming(record))

    def _note_agent(self, record: CheckpointRecord) -> None:
        checkpoint = sqlite_document.split(record.checkpoint)
        if isinstance(checkpoint, Checkpoint):
            record = replace(record, checkpoint=checkpoint)
            self.is_outdated = self.is_outdated or recognition.has_python_names(record)
            shown = recognition.evidence(record)
            if shown is None and recognition.asks_from_model(record):
                shown = False
            # A thread's very first row may have no node at all.
            if shown or record.parent_id:
                self._evidence[record.address.namespace].add(shown)

    def naming(self, record: CheckpointRecord) -> Naming:
        shown, namespace = recognition.evidence(record), record.address.namespace
        if shown is False and recognition.fits_older_agent(record):
            shown = True in self._evidence[namespace] or task_ids.graph_path(namespace) in self._hints.agents
        return recognition.naming_of(record, self._is_agent(namespace) if shown is None else shown)

    def _is_agent(self, namespace: str) -> bool:
        """Whether a namespace is a stock agent's, by its other records or else by the graph that was given."""
        if shown := self._evidence[namespace] - {None}:
            return True in shown
        if nodes := self._hints.triggers.get(task_ids.graph_path(namespace)):
            return MODEL.python in nodes and MODEL.js not in nodes
        return True

    def segment(self, namespace: PerLanguage[str], name: str) -> PerLanguage[str]:
        return PerLanguage(name, name)

    def _note(self, item: ThreadItem) -> None:
        if isinstance(item, Transcript):
            self._transcripts[item.namespace, item.transcript_id] = item
        elif isinstance(item, TranscriptEntry):
            self._entries[item.namespace, item.transcript_id][item.seq] = item.value
        elif isinstance(item, CheckpointRecord):
            self.thread_id, namespace, checkpoint_id = item.address
            self._latest[namespace] = max(checkpoint_id, self._latest.get(namespace, ""))
            self.delta_channels[namespace].update(item.metadata.get(DELTA_COUNTERS) or ())
            parents = parents_of(item.metadata)
            self._parents[namespace] = parents | self._parents[namespace]
            self._wanted.update(parents.values())
            if namespace and any(write.channel == INTERRUPT for write in item.writes):
                self._wanted.add(checkpoint_id)
                parts = namespace.split("|")
                for length in range(1, len(parts) + 1):
                    self._paused_under["|".join(parts[:length])].append((namespace, checkpoint_id))

    def is_latest(self, address: Address) -> bool:
        """Only the newest checkpoint's writes are picked up by a resume; from an older one, tasks run anew."""
        return self._latest[address.namespace] == address.checkpoint_id

    def names(self, namespace: str) -> PerLanguage[str] | None:
        """A namespace in both languages. None if its parent checkpoint is gone, so that no runtime can reach it."""
        if namespace not in self._names:
            parents = self._parents.get(namespace, {})
            self._names[namespace] = renaming.resolve(self, namespace, self._source, parents)
        return self._names[namespace]

    def step_of(self, record: CheckpointRecord, namespace: PerLanguage[str]) -> StepTasks:
        kept = self.step(namespace, record.address.checkpoint_id)
        return kept or self._new_step(inputs_of(record, self.naming(record)), namespace)

    def _new_step(self, inputs: TaskInputs, namespace: PerLanguage[str]) -> StepTasks:
        return StepTasks(inputs, namespace, self._hints)

    def step(self, namespace: PerLanguage[str], checkpoint_id: str) -> StepTasks | None:
        key = (namespace.of(self._source), checkpoint_id)
        if key not in self._steps and (inputs := self._inputs.get(key[0], {}).get(checkpoint_id)):
            step = self._steps[key] = self._new_step(inputs, namespace)
            step.match(inputs.writers, self._source)
        return self._steps.get(key)

    def steps(self, namespace: PerLanguage[str]) -> Iterator[StepTasks]:
        for checkpoint_id in sorted(self._inputs.get(namespace.of(self._source), ()), reverse=True):
            if step := self.step(namespace, checkpoint_id):
                yield step

    def paused(self, step: StepTasks, task: NamedTask) -> Iterator[StepTasks]:
        yield step
        scope = task.namespace.of(self._source)
        for prefix in (scope, task_ids.graph_path(scope)):
            for namespace, checkpoint_id in reversed(self._paused_under.get(prefix, ())):
                if (names := self.names(namespace)) and (found := self.step(names, checkpoint_id)):
                    yield found

    def messages(self, namespace: str, transcript_id: str, head: int) -> Serialized:
        """A transcript as the plain list that a channel in JS holds."""
        values: dict[int, Serialized] = {}
        current, end, visited = transcript_id, head, set()
        while current not in visited and (transcript := self._transcripts.get((namespace, current))):
            visited.add(current)
            start = transcript.fork_seq or 0
            entries = self._entries[namespace, current].items()
            values.update((seq, value) for seq, value in entries if start < seq <= end)
            current, end = transcript.parent_transcript_id or current, min(end, start)
        if len(values) != head:
            raise DamagedDataError(
                f"Transcript {transcript_id!r} has {len(values)} of its {head} entries. "
                "Restore the thread from a backup."
            )
        if unreadable := [value for value in values.values() if not codec.is_readable(value.tag)]:
            return unreadable[0]  # Translating this entry raises an error that names its format.
        return codec.dump("msgpack", [codec.load(values[seq]) for seq in sorted(values)])
