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
        for scope in (task.namespace.js, tasks.graph_path(task.namespace.js)):
            for address in js_rows.interrupted(self.link, self.thread_id, scope):
                if (record := self.rows.get(*address)) and (names := self.names_of(record)):
                    yield self.step_of(record, names)
            if scope == task.namespace.js and self._hints.tasks:
                record = self.rows.get(self.thread_id, step.namespace.js, step.outline.checkpoint_id)
                if record:
                    yield Step(outline_of(opened(record)), step.namespace, self._hints)
