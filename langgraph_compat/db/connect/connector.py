"""What every source of connections offers, and where an operation's one body runs for sync and async callers."""

import asyncio
import os
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sqlalchemy.util import await_only, greenlet_spawn

from langgraph_compat.backends.base import Backend
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.tables import LAST_OFFICIAL_MIGRATION
from langgraph_compat.errors import DatabaseError, SyncCallOnLoopError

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


@dataclass(frozen=True, slots=True)
class Options:
    pool_size: int = 16
    busy_timeout: float = 30.0
    retry_timeout: float = 30.0
    # Never create or alter the database.
    read_only: bool = False
    # Refuse a database that has no checkpoint tables, instead of creating them.
    must_exist: bool = False


class Location(NamedTuple):
    """Where a database is, as far as that is known without asking it."""

    database: str | None = None
    host: str | None = None
    port: int | None = None


class Connector(ABC):
    backend: type[Backend]
    runner: Runner
    # Names the database in messages. It never holds a password.
    description: str
    # Whether a broken connection can be replaced, so that a retry makes sense.
    reconnects = False
    # Whether another host may take over when this one turns read-only.
    fails_over = False
    # Whether the connections are the application's, whose search path and role can differ from call to call.
    is_borrowed = False
    # Whether the tables are wherever the search path finds them until `setup()`, as for an official saver.
    follows_search_path = False
    # Whether the application expects an official saver's errors.
    is_drop_in = False
    # Whether the application can point the connection elsewhere while a call waits for its turn.
    is_one_connection = False
    # How many stale connections a pool can hand out after a restart or a switchover.
    pooled_connections = 0
    secrets: tuple[str, ...] = ()
    location = Location()

    @property
    def target(self) -> "Connector":
        """What it connects through now. When that changes, so may the database."""
        return self

    @property
    def has_own_migrations(self) -> bool:
        """Whether the application has its own SQL for the official tables, which only its `setup()` runs."""
        return False

    @property
    def last_official_migration(self) -> int:
        return LAST_OFFICIAL_MIGRATION

    @abstractmethod
    def borrow(self, write: bool) -> AbstractContextManager[Connection]:
        """Borrow a connection. Call it only from a body that `runner` runs."""

    def run(self, operation: Callable[[Connection], T], *, write: bool, brief: bool = False) -> T:
        """Run `operation` on a borrowed connection. It may be run again, and on another thread.

        `brief` is for a read that ends at once, and calls nothing else of this connector meanwhile.
        """
        with self.borrow(write) as conn:
            return operation(conn)

    def close(self) -> None:  # noqa: B027
        """Close what we opened, and nothing that we were lent. A later call opens it again."""

    async def aclose(self) -> None:
        if not self.is_borrowed:
            await self.runner.acall(self.close)


_MOST_INTERRUPTIONS = 100


class InterruptedTransactionError(DatabaseError):
    def __init__(self) -> None:
        super().__init__(
            "Another thread committed or rolled back on the SQLite connection during a write. Hold `saver.lock` "
            "around your own use of the connection, or give the saver one of its own, and repeat the call."
        )


def despite_interruptions(attempt: Callable[[], T]) -> T:
    """Whether the other thread committed or rolled back, writing again gives the right result."""
    for _ in range(_MOST_INTERRUPTIONS):
        try:
            return attempt()
        except InterruptedTransactionError:
            continue
    return attempt()
