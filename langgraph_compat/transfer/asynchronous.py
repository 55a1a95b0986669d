"""The async form of a copy: the same work in a thread, with the caller's loop free to serve its connections."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from langgraph_compat.transfer import access
from langgraph_compat.transfer.copy import copy_threads

P = ParamSpec("P")
T = TypeVar("T")


def _in_thread(function: Callable[P, T], name: str) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(function)
    async def call(*args: P.args, **options: P.kwargs) -> T:
        caller, context = access.AsyncCaller(asyncio.get_running_loop(), threading.Event()), copy_context()
        context.run(access.async_caller.set, caller)
        work = caller.loop.run_in_executor(None, context.run, partial(function, *args, **options))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            # The thread in hand is rolled back before the caller goes on to close its connections.
            caller.cancelled.set()
            with suppress(Exception, asyncio.CancelledError):
                await asyncio.shield(work)
            raise

    call.__name__ = call.__qualname__ = name
    call.__module__ = __name__
    return call


acopy_threads = _in_thread(copy_threads, "acopy_threads")
