"""The formulas by which each runtime names a task, its namespace and its interrupts, and the facts that they hash."""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from langgraph_compat.layouts.js.naming import SAME, Naming
from langgraph_compat.wire import codec
from langgraph_compat.wire.language import Language, PerLanguage
from langgraph_compat.wire.records import (
    INTERRUPT,
    RESUME,
    TASKS,
    Checkpoint,
    CheckpointRecord,
    Write,
    parents_of,
    values_in,
)
from langgraph_compat.wire.triggers import (
    BRANCH_PREFIX,
    HANDLER_PREFIX,
    NULL_TASK,
    START,
    is_ready,
    is_unseen,
    sent_tasks,
)
from langgraph_compat.wire.values import JOIN_PREFIX

PULL = "__pregel_pull"
PUSH = "__pregel_push"
HANDLER = "node_error_handler"
ROOT = PerLanguage("", "")


class NamedTask(NamedTuple):
    """A task as each runtime names it. `name` is Python's. A subgraph that it runs is stored under `namespace`."""

    name: str
    path: PerLanguage[tuple[Any, ...]]
    id: PerLanguage[str]
    namespace: PerLanguage[str]

    def interrupt_id(self, answered: int) -> PerLanguage[str]:
        suffix = f"|{answered}" if answered else ""
        return PerLanguage(*(xxh3_128_hexdigest(_utf8(namespace + suffix)) for namespace in self.namespace))


def path_text(path: Any) -> str:
    """A task's path as the `task_path` column holds it."""
    if isinstance(path, tuple):
        return "~" + ", ".join(map(path_text, path))
    return f"{path:010d}" if isinstance(path, int) else str(path)


def inside(namespace: PerLanguage[str], segment: PerLanguage[str]) -> PerLanguage[str]:
    return PerLanguage(
        *(f"{outer}|{inner}" if outer else inner for outer, inner in zip(namespace, segment, strict=True))
    )


def graph_path(namespace: str) -> str:
    """The subgraph's node names, without task ids and call counters."""
    return "|".join(part.partition(":")[0] for part in namespace.split("|") if not part.isdigit())


def is_uuid(text: str) -> bool:
    try:
        return str(uuid.UUID(text)) == text
    except ValueError:
        return False


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _dashed(digits: str) -> str:
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


@dataclass(frozen=True, slots=True)
class Namer:
    """Names the tasks that follow one checkpoint."""

    namespace: PerLanguage[str]
    seed: bytes  # The checkpoint's id.
    step: int
    naming: Naming = SAME

    def pull(self, name: str, triggers: tuple[str, ...], fired: str) -> NamedTask:
        """Python hashes every trigger that the node has, and JS the first one that fired."""

        def parts(side: Language, runtime: Language) -> list[Any]:
            hashed = triggers if runtime == "python" else (fired,)
            spelled = [self.naming.channel(channel, side) if side == "js" else channel for channel in hashed]
            return [PULL, *sorted(spelled)] if runtime == "python" else [PULL, spelled]

        paths = PerLanguage[tuple[Any, ...]](*((PULL, node) for node in self.naming.nodes(name)))
        return self._task(self.namespace, name, paths, parts)

    def send(self, name: str, index: int) -> NamedTask:
        path = (PUSH, index, False)
        return self._task(self.namespace, name, PerLanguage(path, path), lambda *_: [PUSH, str(index)])

    def call(self, caller: NamedTask, name: str, index: int) -> NamedTask:
        def parts(side: Language, runtime: Language) -> list[Any]:
            path = caller.path.of(side)
            return [PUSH, path_text(path), str(index)] if runtime == "python" else [PUSH, path, index]

        paths = PerLanguage[tuple[Any, ...]](*((PUSH, path, index, True) for path in caller.path))
        return self._task(caller.namespace, name, paths, parts)

    def handlers(self, failed: NamedTask) -> list[NamedTask]:
        """The tasks of the node's own error handler and of the graph's default one. At most one of them exists."""
        paths = PerLanguage[tuple[Any, ...]](*((*path[:3], HANDLER, False) for path in failed.path))
        return [
            self._task(failed.namespace, name, paths, lambda side, _: [PUSH, HANDLER, failed.id.of(side)])
            for name in (HANDLER_PREFIX + failed.name, "__default_error_handler__")
        ]

    def _task(
        self,
        outer: PerLanguage[str],
        name: str,
        path: PerLanguage[tuple[Any, ...]],
        parts: Callable[[Language, Language], list[Any]],
    ) -> NamedTask:
        """`parts` takes the side whose names to use, and the runtime whose formula to use."""
        names = self.naming.nodes(name)
        scope = inside(outer, names)

        def hashed(side: Language) -> str:
            runtime = self.naming.only or side
            facts = [scope.of(side), str(self.step), names.of(side), *parts(side, runtime)]
            if runtime == "python":
                return _dashed(xxh3_128_hexdigest(self.seed + _utf8("".join(facts))))
            text = json.dumps(facts, separators=(",", ":"), ensure_ascii=False)
            digest = hashlib.sha1(self.seed + _utf8(text), usedforsecurity=False).digest()
            return str(uuid.UUID(bytes=digest[:16], version=5))

        ids = PerLanguage(hashed("python"), hashed("js"))
        return NamedTask(name, path, ids, PerLanguage(f"{scope.python}:{ids.python}", f"{scope.js}:{ids.js}"))


@dataclass(frozen=True, slots=True)
class TaskInputs:
    """What the task ids after one checkpoint depend on. Nodes and channels have their Python-side names."""

    naming: Naming
    checkpoint_id: str
    step: int  # The number of the step that follows.
    parents: dict[str, str]
    nodes: frozenset[str]  # The nodes that have run.
    channels: frozenset[str]
    ready: frozenset[str]  # The channels whose value can trigger a node.
    fired: frozenset[str]  # The ready channels that their node has not seen yet.
    sends: tuple[tuple[int, str], ...]
    python_ids: dict[str, str]  # By node; see `id_note`.
    writers: dict[str, str]  # NamedTask id to task path.
    answers: dict[str, int]  # For each task that was interrupted, how many answers it holds.


def target_of(channel: str) -> str | None:
    """The node that a `StateGraph` triggers through this channel."""
    if channel.startswith((BRANCH_PREFIX, JOIN_PREFIX)):
        return channel.rpartition(":")[2]
    return START if channel == START else None


def answers_of(writes: tuple[Write, ...]) -> dict[str, int]:
    answers = {write.task_id: 0 for write in writes if write.channel == INTERRUPT}
    for write in writes:
        if write.channel == RESUME and write.task_id in answers:
            given = codec.load(write.value)
            answers[write.task_id] = len(given) if isinstance(given, list) else 1
    return answers


def inputs_of(record: CheckpointRecord, naming: Naming) -> TaskInputs:
    checkpoint = record.checkpoint
    assert isinstance(checkpoint, Checkpoint)
    values, versions = checkpoint.channel_values, checkpoint.channel_versions
    ready = {
        channel
        for channel, value in values.items()
        if not channel.startswith((BRANCH_PREFIX, JOIN_PREFIX)) or is_ready(channel, codec.load(value))
    }
    fired = {channel for channel in ready if (node := target_of(channel)) and is_unseen(checkpoint, node, channel)}
    commands = [write for write in record.writes if write.task_id == NULL_TASK]
    gotos = {write.channel for write in commands if write.channel.startswith(BRANCH_PREFIX)}
    stored_sends = sent_tasks(codec.load(values.get(TASKS)))
    command_sends = sent_tasks([codec.load(write.value) for write in commands if write.channel == TASKS])
    step = record.metadata.get("step")

    def spelled(channels: set[str]) -> frozenset[str]:
        return frozenset(channels if naming.only == "python" else (naming.channel(c, "python") for c in channels))

    return TaskInputs(
        naming=naming,
        checkpoint_id=record.address.checkpoint_id,
        step=step + 1 if isinstance(step, int) else 0,
        parents=parents_of(record.metadata),
        nodes=frozenset(naming.stored_node(node) for node in checkpoint.versions_seen if not node.startswith("__")),
        channels=spelled({*versions, *values, *gotos}),
        ready=spelled(ready | gotos),
        fired=spelled(fired | gotos),
        sends=tuple((task.place or 0, naming.stored_node(task.node)) for task in (*stored_sends, *command_sends)),
        python_ids={} if naming.only else noted_ids(record.writes),
        writers={write.task_id: write.task_path for write in record.writes if not is_note(write)},
        answers=answers_of(record.writes),
    )


def send_targets(record: CheckpointRecord) -> set[str]:
    """The nodes that a record's Sends name, whether stored or pending."""
    sends = (codec.load(value) for channel, value in values_in(record) if channel == TASKS)
    return {task.node for sent in sends for task in sent_tasks(sent if type(sent) is list else [sent])}


_NOTE_CHANNEL = "__python_task_id__"


def id_note(task: NamedTask) -> Write:
    """A write that records a task's Python id, for an id that hashes a join channel which no row shows."""
    value = codec.dump("json", [task.name, task.id.python])
    return Write("", f"note-{task.id.js}", 0, _NOTE_CHANNEL, value)


def is_note(write: Write) -> bool:
    return write.channel == _NOTE_CHANNEL


def noted_ids(writes: Iterable[Write]) -> dict[str, str]:
    noted = {}
    for write in filter(is_note, writes):
        match codec.load(write.value):
            case [str(node), str(task_id)]:
                noted[node] = task_id
    return noted
