"""One stored JS thread, as one operation looks into it to work out names."""

from collections.abc import Iterator, Mapping

from langgraph_compat.saver.js.recent import Recent
from langgraph_compat.storage import js_rows
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import rows
from langgraph_compat.wire.js import renaming, tasks
from langgraph_compat.wire.js.checkpoints import opened
from langgraph_compat.wire.js.extras import UNPLACED
from langgraph_compat.wire.js.hints import Hints
from langgraph_compat.wire.js.language import Both, language_of
from langgraph_compat.wire.js.outline import outline_of, parents_of
from langgraph_compat.wire.js.steps import Step
from langgraph_compat.wire.js.tasks import Task
from langgraph_compat.wire.records import Address, CheckpointRecord

_LARGEST_PAGE = 16
_LAST_USED = ""


class StoredThread:
    """`remembered` spares a query per write. It holds only steps whose checkpoint is committed."""

    def __init__(self, link: Link, thread_id: str, hints: Hints, remembered: Recent[Address, Step]) -> None:
        self.link = link
        self.rows = rows(link)
        self.thread_id = thread_id
        self._hints = hints
        self._remembered = remembered
        self._loaded: dict[Address, Step] = {}

    def remember(self) -> None:
        """Call once the operation has committed."""
        for address, step in self._loaded.items():
            self._remembered.set(address, step)
            self._remembered.set(address._replace(checkpoint_id=_LAST_USED), step)

    def locate(self, namespace: str, parents: Mapping[str, str]) -> tuple[str, Both[str] | None]:
        """Where Python's `namespace` is stored, and its two names unless it still waits for them."""
        names = renaming.resolve(self, namespace, "python", parents)
        return (names.js if names else UNPLACED + namespace), names

    def names_of(self, record: CheckpointRecord) -> Both[str] | None:
        namespace = record.address.namespace
        if namespace.startswith(UNPLACED):
            return None
        return renaming.resolve(self, namespace, "js", parents_of(record.metadata))

    def step_of(self, record: CheckpointRecord, namespace: Both[str]) -> Step:
        step = self._loaded[record.address] = Step(outline_of(opened(record)), namespace, self._hints)
        return step

    def step(self, namespace: Both[str], checkpoint_id: str) -> Step | None:
        address = Address(self.thread_id, namespace.js, checkpoint_id)
        return self._loaded.get(address) or self._remembered.get(address) or self.reload(namespace, checkpoint_id)

    def reload(self, namespace: Both[str], checkpoint_id: str) -> Step | None:
        record = self.rows.get(self.thread_id, namespace.js, checkpoint_id)
        return self.step_of(record, namespace) if record and language_of(record) == "js" else None

    def steps(self, namespace: Both[str]) -> Iterator[Step]:
        # `get_state` asks for each of a checkpoint's subgraphs straight after reading it.
        if likely := self._remembered.get(Address(self.thread_id, namespace.js, _LAST_USED)):
            yield likely
        for record in self.records(namespace.js, None):
            if language_of(record) != "js":
                return
            step = self.step_of(record, namespace)
            step.match(step.outline.writers, "js")
            yield step

    def records(self, namespace: str, before: str | None) -> Iterator[CheckpointRecord]:
        """Newest first, in growing pages, since the one wanted is nearly always the first."""
        size = 1
        while page := self.rows.newest(self.thread_id, namespace, before, size):
            yield from page
            before, size = page[-1].address.checkpoint_id, min(size * 4, _LARGEST_PAGE)

    def paused(self, step: Step, task: Task) -> Iterator[Step]:
        """Lookups by key come first. The search through the thread's index is for the rarer shapes."""
        yield from self._paused_in(task.namespace.js)
        if self._hints.tasks and (
            record := self.rows.get(self.thread_id, step.namespace.js, step.outline.checkpoint_id)
        ):
            yield Step(outline_of(opened(record)), step.namespace, self._hints)
        yield from self._paused_in(tasks.graph_path(task.namespace.js))
        yield from self._steps_at(js_rows.interrupted(self.link, self.thread_id, task.namespace.js, below=True))

    def _paused_in(self, namespace: str) -> Iterator[Step]:
        for step in self._steps_at(js_rows.interrupted(self.link, self.thread_id, namespace, below=False)):
            yield step
            for task_id, task in step.match(step.outline.writers, "js").items():
                if task_id in step.outline.answers:
                    yield from self._paused_in(task.namespace.js)

    def _steps_at(self, addresses: list[Address]) -> Iterator[Step]:
        for address in addresses:
            if (record := self.rows.get(*address)) and (names := self.names_of(record)):
                yield self.step_of(record, names)
