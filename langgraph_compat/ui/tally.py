"""Figures that take a scan of the whole database, computed in the background so that no page waits for them."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# A figure is kept for this many times as long as it took, which bounds the load on a busy database.
_KEEP_FACTOR = 20
# A figure that takes fewer seconds than this is never kept.
_CHEAP = 0.1
# An error is kept for at most this many seconds, which lets a page that reloads itself show it.
_ERROR_KEPT = 5.0


class Counted(NamedTuple, Generic[T]):
    value: T
    at: datetime


class Tally(Generic[T]):
    def __init__(self, count: Callable[[], T]) -> None:
        self._count, self._lock = count, threading.Lock()
        self._scan: Future[None] | None = None
        self._last: Counted[T] | None = None
        self._started = self._kept_until = 0.0

    def get(self, timeout: float) -> Counted[T] | None:
        """The figure, or the previous one if counting takes over `timeout` seconds. None until there is one."""
        with self._lock:
            if self._scan is None or (self._scan.done() and time.monotonic() >= self._kept_until):
                self._scan, self._started = Future(), time.monotonic()
                # The thread is a daemon, so that Ctrl-C does not wait for the scan.
                threading.Thread(target=self._run, args=(self._scan,), daemon=True).start()
            done, deadline = self._scan, self._started + timeout
        if wait([done], max(0, deadline - time.monotonic())).done:
            done.result()
        return self._last

    def _run(self, done: Future[None]) -> None:
        try:
            self._last = Counted(self._count(), datetime.now(UTC))
        except Exception as error:
            self._keep(at_most=_ERROR_KEPT)
            done.set_exception(error)
        else:
            self._keep(at_most=math.inf)
            done.set_result(None)

    def _keep(self, at_most: float) -> None:
        took = time.monotonic() - self._started
        self._kept_until = time.monotonic() + (min(_KEEP_FACTOR * took, at_most) if took > _CHEAP else 0)
