"""The context managers of a thread's lock.

They are classes because a generator of ours would be finalized apart from the caller's generator that it is used in.
"""

import asyncio
import inspect
import sys
import threading
import time
from contextlib import AsyncContextDecorator, ContextDecorator
from types import FrameType
from typing import Self

from langgraph_compat.db.database import Database
from langgraph_compat.db.locks import Hold
from langgraph_compat.errors import RefusedError
from langgraph_compat.saver import tracing
from langgraph_compat.serde.arguments import at_least, identifier

_ENTERING = ("__enter__", "__aenter__", "enter_context", "enter_async_context")


def _is_in_generator(frame: FrameType | None) -> bool:
    """Whether the `with` statement is in a generator, looking past context managers that wrap ours."""
    while frame is not None:
        is_generator = bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))
        is_wrapper = is_generator and frame.f_back is not None and frame.f_back.f_code.co_name in _ENTERING
        if not is_wrapper and frame.f_code.co_name not in _ENTERING:
            return is_generator
        frame = frame.f_back
    return False


class _Block:
    _hold: Hold

    def __init__(self, db: Database, thread_id: str, timeout: float | None, lease: float) -> None:
        self._database = db
        self._arguments = thread_id, timeout, lease

    def _recreate_cm(self) -> Self:
        """As a decorator, each call gets a block of its own."""
        return type(self)(self._database, *self._arguments)

    def _new_hold(self) -> Hold:
        thread_id, timeout, lease = self._arguments
        thread_id = identifier(thread_id, "thread_id")
        at_least(0, timeout or 0, "timeout")
        at_least(0.1, lease, "lease")
        if hasattr(self, "_hold"):
            raise RefusedError("This lock object has been entered already. Ask the saver for a new one each time.")
        self._hold = Hold(self._database, thread_id, timeout, lease, _is_in_generator(sys._getframe(1)))
        return self._hold


class ThreadLock(_Block, ContextDecorator):
    def __enter__(self) -> None:
        hold = self._new_hold()
        if hold.may_change_tenant:
            self._database.call(hold.check_tenant)
        try:
            with tracing.named_span(self._database, "lock_thread", self._arguments[0]):
                while not (joined := hold.join()):
                    if joined is None and self._database.call(hold.lease.attempt):
                        return hold.enter()
                    time.sleep(hold.pause())
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        # While Python shuts down, an async driver's thread has stopped, and the lease runs out.
        if self._hold.leave() and not sys.is_finalizing():
            lease = self._hold.lease

            def release() -> None:
                lease.context.copy().run(self._database.call, lease.release)

            try:
                release()
            except asyncio.InvalidStateError:  # a dropped generator is finalized on the loop that the driver needs
                threading.Thread(target=release, name="langgraph-compat-lease", daemon=True).start()


class AsyncThreadLock(_Block, AsyncContextDecorator):
    async def __aenter__(self) -> None:
        hold = self._new_hold()
        if hold.may_change_tenant:
            await self._database.aread(hold.check_tenant)
        try:
            with tracing.named_span(self._database, "lock_thread", self._arguments[0]):
                while not (joined := hold.join()):
                    if joined is None and await self._database.acall(hold.lease.attempt):
                        return hold.enter()
                    await asyncio.sleep(hold.pause())
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        if not self._hold.leave():
            return
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # finalized after its loop ended, so the lease runs out
            return
        lease = self._hold.lease
        # Shielded, since a cancel scope cancels every await.
        await asyncio.shield(loop.create_task(self._database.acall(lease.release), context=lease.context.copy()))
