"""What `SQLSaver` offers beyond LangGraph's contract: thread locks, listing, retention and checks."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from langgraph_compat.saver.arguments import at_least, identifier
from langgraph_compat.storage import locks
from langgraph_compat.storage.locks import Lease
from langgraph_compat.storage.store import Store


class Operating:
    _store: Store

    def _lease(self, thread_id: str, timeout: float | None, lease: float) -> Lease | None:
        """None if the calling context holds the lock already."""
        thread_id = identifier(thread_id, "thread_id")
        at_least(0, timeout or 0, "timeout")
        at_least(0.1, lease, "lease")
        held = locks.current_holder(self._store, thread_id) is not None
        return None if held else Lease(self._store, thread_id, timeout, lease)

    @contextmanager
    def lock_thread(self, thread_id: str, *, timeout: float | None = 60.0, lease: float = 10.0) -> Iterator[None]:
        """Keep other holders, in any process, out of a thread.

        Waits up to `timeout` seconds, or for ever with None. The lock frees itself `lease` seconds after
        its holder dies or freezes, and that holder's later writes raise `LockLostError`.
        """
        if (held := self._lease(thread_id, timeout, lease)) is None:
            yield
            return
        while (pause := self._store.call(held.attempt)) is not None:
            time.sleep(pause)
        try:
            held.enter()
            yield
        finally:
            held.leave()
            self._store.call(held.release)

    @asynccontextmanager
    async def alock_thread(
        self, thread_id: str, *, timeout: float | None = 60.0, lease: float = 10.0
    ) -> AsyncIterator[None]:
        if (held := self._lease(thread_id, timeout, lease)) is None:
            yield
            return
        try:
            while (pause := await self._store.acall(held.attempt)) is not None:
                await asyncio.sleep(pause)
            held.enter()
            yield
        finally:
            held.leave()
            if held.was_taken:
                await self._store.acall(held.release)
