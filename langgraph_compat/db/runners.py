"""Where an operation's one body runs, for sync and async callers and for blocking and async drivers."""

import asyncio
import os
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

from sqlalchemy.util import await_only, greenlet_spawn

from langgraph_compat.errors import SyncCallOnLoopError

T = TypeVar("T")


class _Call:
    is_abandoned = False


_call: ContextVar[_Call | None] = ContextVar("langgraph_compat_call", default=None)


def is_abandoned() -> bool:
    return (call := _call.get()) is not None and call.is_abandoned


def stop_if_abandoned() -> None:
    """End a body whose caller was cancelled. Its connection may serve another request, or tenant, by now."""
    if is_abandoned():
        raise asyncio.CancelledError


def _context_for(call: _Call) -> Context:
    context = copy_context()
    context.run(_call.set, call)
    return context


def _serve(body: Callable[[], T], outcome: "asyncio.Future[T]") -> None:
    """What `run_in_executor` does, without a second future and the callbacks that tie the two together."""
    if outcome.cancelled():
        return
    result = error = None
    try:
        result = body()
    except BaseException as raised:
        error = raised
    with suppress(RuntimeError):  # the loop is closed
        outcome.get_loop().call_soon_threadsafe(_settle, outcome, result, error)


def _settle(outcome: "asyncio.Future[Any]", result: Any, error: BaseException | None) -> None:
    if outcome.cancelled():
        return
    if error is None:
        outcome.set_result(result)
    else:
        # A future refuses a StopIteration, and its caller would wait for ever.
        outcome.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)


def _close_skipped_blocks(interrupt: BaseException) -> None:
    """An interrupt that skips an `__exit__` leaves a context manager's generator waiting, with its lock or connection.

    Only the traceback, which a notebook keeps, still refers to that generator. Once freed, it cleans up.
    """
    frames = [frame for frame, _ in traceback.walk_tb(interrupt.__traceback__)]
    # A frame that was just returning is not in the traceback, but the handler's frame points to it.
    for frame in [*(frame for frame, _ in traceback.walk_stack(frames[-1])), *reversed(frames)]:
        with suppress(RuntimeError):  # it is still running
            frame.clear()


class ThreadRunner:
    """For blocking drivers. Its own threads keep a slow database from starving the loop's executor."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._executors: dict[int, ThreadPoolExecutor] = {}  # by process id: threads do not survive a fork

    def call(self, body: Callable[[], T]) -> T:
        try:
            return body()
        except BaseException as error:
            if not isinstance(error, Exception):
                _close_skipped_blocks(error)
            raise

    async def acall(self, body: Callable[[], T], cancellable: bool = False) -> T:
        executor = self._executors.get(pid := os.getpid()) or self._executors.setdefault(
            pid, ThreadPoolExecutor(self._workers, "langgraph-compat")
        )
        call = _Call()
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        try:
            executor.submit(_context_for(call).run, _serve, body, outcome)
            return await outcome
        except asyncio.CancelledError:
            call.is_abandoned = True
            raise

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


def wait_for(start: Callable[[], Coroutine[Any, Any, T]], loop: asyncio.AbstractEventLoop) -> T:
    """Run on another thread's loop. An interrupt in `Future.result` could keep a lock that the loop then waits for."""
    done: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
    tasks = []  # a loop refers to its tasks only weakly

    def begin() -> None:
        tasks.append(task := loop.create_task(start()))
        task.add_done_callback(done.put)

    loop.call_soon_threadsafe(begin)
    return done.get().result()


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
        return wait_for(lambda: greenlet_spawn(body), home)

    async def acall(self, body: Callable[[], T], cancellable: bool = False) -> T:
        caller = asyncio.get_running_loop()
        home = self.home(caller)
        context = _context_for(call := _Call())
        work = (
            caller.create_task(greenlet_spawn(body), context=context)
            if home is caller
            else asyncio.wrap_future(context.run(on_loop, body, home))
        )
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            call.is_abandoned = True
            # Once only: a cancel scope cancels again and again, which would cut the driver's clean-up short.
            if cancellable:
                work.cancel()
            raise

    def sleep(self, seconds: float) -> None:
        await_only(asyncio.sleep(seconds))

    def close(self) -> None:
        pass


Runner: TypeAlias = ThreadRunner | LoopRunner


class Entered:
    """`async with`, from inside SQLAlchemy's greenlet bridge."""

    __slots__ = ("_manager",)

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return await_only(self._manager.__aenter__())

    def __exit__(self, *error: object) -> Any:
        return await_only(self._manager.__aexit__(*error))
