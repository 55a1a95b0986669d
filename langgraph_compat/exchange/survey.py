"""What must be known about a whole thread before any of its rows can be translated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import codec
from langgraph_compat.wire.js import renaming, tasks
from langgraph_compat.wire.js.checkpoints import opened
from langgraph_compat.wire.js.hints import Hints
from langgraph_compat.wire.js.language import Both, Language, is_js_value, language_of, other
from langgraph_compat.wire.js.outline import Outline, outline_of, parents_of
from langgraph_compat.wire.js.steps import Step
from langgraph_compat.wire.js.tasks import Task
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    INTERRUPT,
    Address,
    CheckpointRecord,
    Stored,
    ThreadItem,
    Transcript,
    TranscriptEntry,
)


class Survey:
    """Keeps only the checkpoints that started a subgraph or paused, and of those only an outline."""

    def __init__(self, read: Callable[[], Iterable[ThreadItem]], to: Language, hints: Hints) -> None:
        self.thread_id = ""
        self.is_foreign = False
        self._latest: dict[str, str] = {}
        self.delta_channels: dict[str, set[str]] = defaultdict(set)
        self._source, self._hints = other(to), hints
        self._parents: dict[str, dict[str, str]] = defaultdict(dict)
        self._outlines: dict[str, dict[str, Outline]] = defaultdict(dict)
        self._steps: dict[tuple[str, str], Step] = {}
        self._names: dict[str, Both[str] | None] = {}
        self._transcripts: dict[tuple[str, str], Transcript] = {}
        self._entries: dict[tuple[str, str], dict[int, Stored]] = defaultdict(dict)
        self._paused_under: dict[str, list[tuple[str, str]]] = defaultdict(list)
        wanted: set[str] = set()
        for item in read():
            self.is_foreign |= language_of(item) == self._source
            if to == "js" and isinstance(item, CheckpointRecord):
                # A stock Python saver that fails to continue a JS thread leaves such writes behind.
                self.is_foreign |= not all(is_js_value(write.value) for write in item.writes)
            self._note(item, wanted)
        if self.is_foreign and wanted:
            for item in read():
                if isinstance(item, CheckpointRecord) and item.address.checkpoint_id in wanted:
                    _, namespace, checkpoint_id = item.address
                    self._outlines[namespace][checkpoint_id] = outline_of(opened(item))

    def _note(self, item: ThreadItem, wanted: set[str]) -> None:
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
            wanted.update(parents.values())
            if namespace and any(write.channel == INTERRUPT for write in item.writes):
                wanted.add(checkpoint_id)
                parts = namespace.split("|")
                for length in range(1, len(parts) + 1):
                    self._paused_under["|".join(parts[:length])].append((namespace, checkpoint_id))

    def is_latest(self, address: Address) -> bool:
        """Only the newest checkpoint's writes are picked up by a resume; from an older one, tasks run anew."""
        return self._latest[address.namespace] == address.checkpoint_id

    def names(self, namespace: str) -> Both[str] | None:
        """None for a subgraph whose parent checkpoint is gone, which neither language can reach."""
        if namespace not in self._names:
            parents = self._parents.get(namespace, {})
            self._names[namespace] = renaming.resolve(self, namespace, self._source, parents)
        return self._names[namespace]

    def step_of(self, record: CheckpointRecord, namespace: Both[str]) -> Step:
        kept = self.step(namespace, record.address.checkpoint_id)
        return kept or Step(outline_of(record), namespace, self._hints)

    def step(self, namespace: Both[str], checkpoint_id: str) -> Step | None:
        key = (namespace.of(self._source), checkpoint_id)
        if key not in self._steps and (outline := self._outlines.get(key[0], {}).get(checkpoint_id)):
            step = self._steps[key] = Step(outline, namespace, self._hints)
            step.match(outline.writers, self._source)
        return self._steps.get(key)

    def steps(self, namespace: Both[str]) -> Iterator[Step]:
        for checkpoint_id in sorted(self._outlines.get(namespace.of(self._source), ()), reverse=True):
            if step := self.step(namespace, checkpoint_id):
                yield step

    def paused(self, step: Step, task: Task) -> Iterator[Step]:
        yield step
        scope = task.namespace.of(self._source)
        for prefix in (scope, tasks.graph_path(scope)):
            for namespace, checkpoint_id in reversed(self._paused_under.get(prefix, ())):
                if (names := self.names(namespace)) and (found := self.step(names, checkpoint_id)):
                    yield found

    def messages(self, namespace: str, transcript_id: str, head: int) -> Stored:
        """A transcript as the plain list that a channel in JS holds."""
        values: dict[int, Stored] = {}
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
            return unreadable[0]  # Its translation is refused, by the name of its format.
        return codec.dump("msgpack", [codec.load(values[seq]) for seq in sorted(values)])
