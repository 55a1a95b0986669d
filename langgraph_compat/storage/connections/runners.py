"""Where an operation's one body runs, for a sync caller and for an async one."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from sqlalchemy.util import await_only, greenlet_spawn

from langgraph_compat.errors import CompatError

T = TypeVar("T")


class SyncCallOnLoopError(CompatError, asyncio.InvalidStateError):
    """The official async savers raise `InvalidStateError` here, and callers catch that."""


class ThreadRunner:
    """For blocking drivers. Its own threads keep a slow database from starving the loop's executor."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._executors: dict[int, ThreadPoolExecutor] = {}  # by process id: threads do not survive a fork

    def call(self, body: Callable[[], T]) -> T:
        return body()

    async def acall(self, body: Callable[[], T]) -> T:
        executor = self._executors.get(os.getpid()) or self._executors.setdefault(
            os.getpid(), ThreadPoolExecutor(self._workers, "langgraph-compat")
        )
        return await asyncio.get_running_loop().run_in_executor(executor, copy_context().run, body)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        if executor := self._executors.pop(os.getpid(), None):
            executor.shutdown(wait=False)


_background_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _background_loop() -> asyncio.AbstractEventLoop:
    if (loop := _background_loops.get(os.getpid())) is None:
        new = asyncio.new_event_loop()
        if (loop := _background_loops.setdefault(os.getpid(), new)) is new:
            threading.Thread(target=loop.run_forever, name="langgraph-compat-loop", daemon=True).start()
        else:
            new.close()
    return loop


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class LoopRunner:
    """For async drivers, whose connections belong to one loop at a time.

    With `private`, that is always a background loop of ours. Otherwise it is the owner's loop while
    that runs, and the caller's after it has stopped.
    """

    def __init__(self, *, private: bool) -> None:
        self._private = private
        self.loop = None if private else _running_loop()
        self._pid = os.getpid()

    def _home(self, caller: asyncio.AbstractEventLoop | None) -> asyncio.AbstractEventLoop:
        if self._private:
            return _background_loop()
        if self._pid != os.getpid():
            self.loop, self._pid = None, os.getpid()  # the parent's loop only seems to run here
        if self.loop is not None and self.loop.is_running():
            return self.loop
        if caller is None:
            return _background_loop()
        self.loop = caller
        return caller

    def _submit(self, body: Callable[[], T], home: asyncio.AbstractEventLoop) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(greenlet_spawn(body), home)

    def call(self, body: Callable[[], T]) -> T:
        if (home := self._home(None)) is _running_loop():
            raise SyncCallOnLoopError(
                "A sync call would block the event loop that this saver's connection needs. Use the async "
                "form (`await graph.ainvoke(...)`, `await saver.aget_tuple(...)`), or call from another thread."
            )
        return self._submit(body, home).result()

    async def acall(self, body: Callable[[], T]) -> T:
        caller = asyncio.get_running_loop()
        home = self._home(caller)
        work = greenlet_spawn(body) if home is caller else asyncio.wrap_future(self._submit(body, home))
        # A cancelled caller leaves at once, but the body finishes, so no transaction is left open.
        return await asyncio.shield(work)

    def sleep(self, seconds: float) -> None:
        await_only(asyncio.sleep(seconds))

    def close(self) -> None:
        pass
