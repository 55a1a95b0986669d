"""Keeps each thread in one language. In a run it adds no query."""

from langgraph_compat._util import LRUCache
from langgraph_compat.db.database import Database
from langgraph_compat.errors import RefusedError
from langgraph_compat.wire.language import Language, language_of
from langgraph_compat.wire.records import Address

_ADVICE = {
    "js": "was written by LangGraph.js, which could no longer read it if Python rows were added. Open the "
    'database with SQLSaver(..., layout="js"), or convert the thread with `langgraph-compat copy --layout python`.',
    "python": 'holds Python rows, to which layout="js" cannot add. Continue it with layout="python", or convert '
    "it with `langgraph-compat copy --layout js`.",
}


class LanguageGuard:
    def __init__(self, own: Language) -> None:
        self.own = own
        # Whether every look at a thread id found our own language, as one at an empty thread does. Tenants can
        # have the same id, so an id that was seen in the other language is never trusted again.
        self._own_threads = LRUCache[str, bool](4096)
        # Checkpoints in our own language, by thread id and checkpoint id.
        self._own_checkpoints = LRUCache[tuple[str, str], bool](16384)

    def note(self, address: Address, language: Language) -> None:
        self._own_checkpoints.set((address.thread_id, address.checkpoint_id), language == self.own)
        if not (address.namespace or (language == self.own and self._own_threads.get(address.thread_id))):
            self.note_thread(address.thread_id, language)

    def note_thread(self, thread_id: str, language: Language) -> None:
        if language != self.own or self._own_threads.get(thread_id) is None:
            self._own_threads.set(thread_id, language == self.own)

    def language(self, db: Database, thread_id: str, checkpoint_id: str | None, running: bool) -> Language:
        """The thread id alone is trusted for a run, which has read its thread, and where there are no tenants."""
        if self._own_threads.get(thread_id) and (
            running or not db.backend.admin.has_places or self._own_checkpoints.get((thread_id, checkpoint_id or ""))
        ):
            return self.own
        latest = db.read(lambda conn: conn.backend.get(thread_id, "", None))
        language = (latest and language_of(latest)) or self.own
        self.note_thread(thread_id, language)
        return language

    def check(self, thread_id: str, language: Language) -> None:
        if language != self.own:
            raise RefusedError(f"Thread {thread_id!r} {_ADVICE[language]}")

    def before_writing(self, db: Database, thread_id: str, base_id: str | None, running: bool = False) -> None:
        if not (running and self._own_threads.get(thread_id)):
            self.check(thread_id, self.language(db, thread_id, base_id, running))
