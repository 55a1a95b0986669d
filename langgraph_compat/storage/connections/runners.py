"""Where an operation's one body runs, for a sync caller and for an async one."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeAlias, TypeVar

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

    async def acall(self, body: Callable[[], T], cancellable: bool = False) -> T:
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


def background_loop() -> asyncio.AbstractEventLoop:
    if (loop := _background_loops.get(os.getpid())) is None:
        new = asyncio.new_event_loop()
        if (loop := _background_loops.setdefault(os.getpid(), new)) is new:
            threading.Thread(target=loop.run_forever, name="langgraph-compat-loop", daemon=True).start()
        else:
            new.close()
    return loop


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def is_background() -> bool:
    """Whether the caller runs on our own loop."""
    return (loop := running_loop()) is not None and loop is _background_loops.get(os.getpid())


def on_loop(body: Callable[[], T], loop: asyncio.AbstractEventLoop) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(greenlet_spawn(body), loop)


def sync_call_on_loop() -> SyncCallOnLoopError:
    return SyncCallOnLoopError(
        "A sync call would block the event loop that this saver's connection needs. Use the async "
        "form (`await graph.ainvoke(...)`, `await saver.aget_tuple(...)`), or call from another thread."
    )


class LoopRunner:
    """For async drivers, whose connections belong to one loop at a time.

    That is the owner's loop while it runs, and the caller's after it has stopped.
    """

    def __init__(self) -> None:
        self.loop = running_loop()
        self._pid = os.getpid()

    def home(self, caller: asyncio.AbstractEventLoop | None) -> asyncio.AbstractEventLoop:
        """The loop to run on, for an async caller's loop, or None for a sync caller."""
        if self._pid != os.getpid():
            self.loop, self._pid = None, os.getpid()  # the parent's loop only seems to run here
        if self.loop is not None and self.loop.is_running():
            return self.loop
        if caller is None:
            return background_loop()
        self.loop = caller
        return caller

    def call(self, body: Callable[[], T]) -> T:
        if (home := self.home(None)) is running_loop():
            raise sync_call_on_loop()
        return on_loop(body, home).result()

    async def acall(self, body: Callable[[], T], cancellable: bool = False) -> T:
        caller = asyncio.get_running_loop()
        home = self.home(caller)
        work = caller.create_task(greenlet_spawn(body)) if home is caller else asyncio.wrap_future(on_loop(body, home))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            # Once only: a cancel scope cancels again and again, which would cut the driver's clean-up short.
            if cancellable:
                work.cancel()
            raise

    def sleep(self, seconds: float) -> None:
        await_only(asyncio.sleep(seconds))

    def close(self) -> None:
        pass


Runner: TypeAlias = ThreadRunner | LoopRunner
