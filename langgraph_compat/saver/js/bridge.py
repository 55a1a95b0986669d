"""Shows JS threads to Python in every layout, and keeps each thread in one language."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_compat.errors import RefusedError
from langgraph_compat.saver.arguments import is_run, parents_in, place_of
from langgraph_compat.saver.form import Form
from langgraph_compat.saver.js import reading
from langgraph_compat.saver.js.recent import Recent
from langgraph_compat.saver.js.thread import StoredThread
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import ChannelHistory, Query
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.wire.js.hints import Hints
from langgraph_compat.wire.js.language import Both, Language, language_of, other
from langgraph_compat.wire.js.losses import Losses
from langgraph_compat.wire.js.steps import Step
from langgraph_compat.wire.records import Address, CheckpointRecord

_ADVICE = {
    "js": "was written by LangGraph.js, which could no longer read it if Python rows were added. Open the "
    'database with SQLSaver(..., layout="js"), or convert the thread with `langgraph-compat copy --layout python`.',
    "python": 'holds Python rows, to which layout="js" cannot add. Continue it with layout="python", or convert '
    "it with `langgraph-compat copy --layout js`.",
}


class Bridge:
    """One per saver. On a Python thread in a Python layout it adds no query to a run."""

    def __init__(self, store: Store, writes: Language, graph: Any, accept_loss: bool) -> None:
        self._store = store
        self._writes = writes
        self._graph = graph
        self._accept_loss = accept_loss
        self._steps = Recent[Address, Step](256)
        # Whether every look at a thread id found our own language, as one at an empty thread does. Tenants can
        # have the same id, so an id that was seen in the other language is never trusted again.
        self._own_threads = Recent[str, bool](4096)
        # Checkpoints in our own language, by thread id and checkpoint id.
        self._own_checkpoints = Recent[tuple[str, str], bool](16384)
        # Checkpoints that were read with a loss, which must not be stored again as if nothing happened.
        self._lossy = Recent[tuple[str, str], Losses](256)
        # LangGraph can swallow a subgraph's error, so the next write of the same run repeats it.
        self.refusals = Recent[tuple[str, str], RefusedError](256)
        if not _is_factory(graph):
            _ = self.hints

    @cached_property
    def hints(self) -> Hints:
        graph = self._graph() if _is_factory(self._graph) else self._graph
        return Hints() if graph is None else graph if isinstance(graph, Hints) else Hints.from_graph(graph)

    def thread(self, link: Link, thread_id: str) -> StoredThread:
        return StoredThread(link, thread_id, self.hints, self._steps)

    def get(self, form: Form, config: RunnableConfig) -> CheckpointRecord | None:
        thread_id, namespace, checkpoint_id = place_of(config)
        running = is_run(config)
        record = form.get(thread_id, namespace, checkpoint_id) if self._writes != "js" or ":" not in namespace else None
        names = None
        if ":" in namespace and self._may_be_js(running) and not (record and language_of(record) != "js"):
            found, names = self._store.snapshot(
                lambda link: self._find(link, Address(thread_id, namespace, checkpoint_id or ""), config)
            )
            record = found or record
        if record is None and ":" in namespace and self._writes == "js":
            record = form.get(thread_id, namespace, checkpoint_id)
        language = (record and language_of(record)) or self._writes
        if record:
            self.note(record.address, language)
            if running and not namespace:
                self.refusals.pop((thread_id, record.address.checkpoint_id))
        elif not namespace and checkpoint_id is None:
            self._note_thread(thread_id, language)
        if running and language != self._writes:
            raise _mixing(thread_id, language)
        if record is None or language != "js":
            return record
        losses = Losses(thread_id)
        self._lossy.set((thread_id, record.address.checkpoint_id), losses)
        translated = self._store.read(partial(self._translated, record=record, names=names, on_loss=losses.add))
        if running:
            self.refuse(losses, "Python")
        return translated

    def _may_be_js(self, running: bool) -> bool:
        # A run has already been refused at its root if the thread is in the other language.
        return self._writes == "js" or not running

    def note(self, address: Address, language: Language | None = None) -> None:
        """Remember a stored checkpoint's language, which by default is our own."""
        language = language or self._writes
        self._own_checkpoints.set((address.thread_id, address.checkpoint_id), language == self._writes)
        if not address.namespace:
            self._note_thread(address.thread_id, language)

    def _note_thread(self, thread_id: str, language: Language) -> None:
        if language != self._writes or self._own_threads.get(thread_id) is None:
            self._own_threads.set(thread_id, language == self._writes)

    def _find(
        self, link: Link, address: Address, config: RunnableConfig
    ) -> tuple[CheckpointRecord | None, Both[str] | None]:
        thread = self.thread(link, address.thread_id)
        namespace, names = thread.locate(address.namespace, parents_in(config))
        record = thread.rows.get(address.thread_id, namespace, address.checkpoint_id or None)
        thread.remember()
        return (record, names) if record and language_of(record) == "js" else (None, None)

    def _translated(
        self, link: Link, record: CheckpointRecord, names: Both[str] | None, on_loss: Callable[[str, str], None]
    ) -> CheckpointRecord:
        thread = self.thread(link, record.address.thread_id)
        translated = reading.python_record(thread, record, names, self._writes, on_loss)
        thread.remember()
        return translated

    def stored_query(self, query: Query, config: RunnableConfig | None) -> Query:
        """The query with a subgraph's namespace as it is stored."""
        thread_id, namespace = query.thread_id, query.namespace
        if thread_id is None or not namespace or ":" not in namespace or not self._may_be_js(is_run(config)):
            return query
        address = Address(thread_id, namespace, "")
        record, _ = self._store.snapshot(lambda link: self._find(link, address, config or {}))
        return query._replace(namespace=record.address.namespace) if record else query

    def complete(self, form: Form, link: Link, records: list[CheckpointRecord]) -> list[CheckpointRecord]:
        """A page of a listing, in which each thread may be in either language."""
        foreign = [language_of(record) == "js" for record in records]
        native = [record for record, is_js in zip(records, foreign, strict=True) if not is_js]
        completed = iter(form.complete(link, native, False))
        for record in records:
            self.note(record.address, language_of(record))
        return [
            self._translated(link, record, None, lambda *_: None) if is_js else next(completed)
            for record, is_js in zip(records, foreign, strict=True)
        ]

    def history(
        self, form: Form, address: Address, channels: Sequence[str], config: RunnableConfig
    ) -> dict[str, ChannelHistory]:
        if self._language(address.thread_id, address.checkpoint_id, config) != "js":
            return form.history(address, channels)
        losses = Losses(address.thread_id)

        def read(link: Link) -> dict[str, ChannelHistory]:
            thread = self.thread(link, address.thread_id)
            namespace, names = thread.locate(address.namespace, parents_in(config))
            return reading.python_history(thread, address._replace(namespace=namespace), names, channels, losses.add)

        found = self._store.snapshot(read)
        if is_run(config):
            self.refuse(losses, "Python")
        return found

    def _language(self, thread_id: str, checkpoint_id: str | None, config: RunnableConfig | None) -> Language:
        """The thread id alone is trusted for a run, which has read its thread, and on SQLite, which has no tenants."""
        if self._own_threads.get(thread_id) and (
            is_run(config) or not self._store.postgres or self._own_checkpoints.get((thread_id, checkpoint_id or ""))
        ):
            return self._writes
        latest = self._store.read(lambda link: rows(link).get(thread_id, "", None))
        language = (latest and language_of(latest)) or self._writes
        self._note_thread(thread_id, language)
        return language

    def before_writing(self, thread_id: str, base_id: str | None, config: RunnableConfig | None = None) -> None:
        if self._language(thread_id, base_id, config) != self._writes:
            raise _mixing(thread_id, other(self._writes))
        if self._writes == "js" and base_id and (losses := self._lossy.get((thread_id, base_id))):
            self.refuse(losses, "Python")

    def refuse(self, losses: Losses, reader: str) -> None:
        if losses and not self._accept_loss:
            raise losses.refusal(reader, "To go on all the same, pass accept_loss=True to the saver.")


def _is_factory(graph: Any) -> bool:
    """A graph is usually compiled with its saver, so it may be given as a function that returns it."""
    return callable(graph) and not hasattr(graph, "get_subgraphs")


def _mixing(thread_id: str, language: Language) -> RefusedError:
    return RefusedError(f"Thread {thread_id!r} {_ADVICE[language]}")
