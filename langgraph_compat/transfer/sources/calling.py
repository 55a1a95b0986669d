"""Calling another saver from a copy's thread, whether the saver is sync or async."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from langgraph.checkpoint.base import BaseCheckpointSaver

from langgraph_compat.db.runners import background_loop, running_loop
from langgraph_compat.errors import CompatError, DatabaseError, SyncCallOnLoopError
from langgraph_compat.transfer import access

T = TypeVar("T")
U = TypeVar("U")


class Caller:
    def __init__(self, saver: Any) -> None:
        self.saver = saver
        self.name = type(saver).__name__
        held = getattr(saver, "__dict__", {}).values()
        self._own_loop = next((loop for loop in held if isinstance(loop, asyncio.AbstractEventLoop)), None)
        # An async saver's sync methods only pass the call to its loop, and wait for ever if that has stopped.
        self.is_async = self._overrides("alist") and (self._own_loop is not None or not self._overrides("list"))

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.saver), method, None) is not getattr(BaseCheckpointSaver, method, None)

    def wait(self, start: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await start()

        own, here, caller = self._own_loop, running_loop(), access.async_caller.get()
        # A saver that names no loop has its connections on the application's.
        loop = own if own is not None and not own.is_closed() else caller.loop if caller else here or background_loop()
        if loop is here or (here is not None and not loop.is_running()):
            raise SyncCallOnLoopError(
                f"copy_threads would block the event loop that this {self.name} needs. Use "
                "`await acopy_threads(...)`, which takes the same arguments."
            )
        if loop is own and not loop.is_running():
            return loop.run_until_complete(run())
        return asyncio.run_coroutine_threadsafe(run(), loop).result()

    def _sync_or_async(self, method: str, sync: Callable[[Any], T], start: Callable[[Any], Awaitable[T]]) -> T:
        access.stop_if_cancelled()
        with self._errors():
            if not self.is_async:
                try:
                    return sync(getattr(self.saver, method))
                except NotImplementedError:
                    if not self._overrides(f"a{method}"):
                        raise
            return self.wait(lambda: start(getattr(self.saver, f"a{method}")))

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        return self._sync_or_async(method, lambda call: call(*args, **options), lambda call: call(*args, **options))

    def listed(self, config: Any, keep: Callable[[Any], U], **options: Any) -> list[U]:
        """Apply `keep` to each listed tuple. The listing is read to its end, since it may hold the saver's lock."""

        async def collect(tuples: AsyncIterator[Any]) -> list[U]:
            return [keep(one) async for one in tuples]

        return self._sync_or_async(
            "list", lambda call: list(map(keep, call(config, **options))), lambda call: collect(call(config, **options))
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (CompatError, NotImplementedError):
            raise
        except Exception as error:
            # Only the kind is named, since another driver's message may quote a password.
            raise DatabaseError(
                f"The source {self.name} failed with {type(error).__name__}, which is this error's cause. Check that "
                "it is open and set up, and copy again: threads that were copied stay, and are not copied twice."
            ) from error
