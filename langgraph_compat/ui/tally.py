"""Figures that take a scan of the whole database, worked out beside the pages so that none waits for one."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# A figure is kept for this many times as long as it took, which bounds the load on a busy database.
_REST = 20
# One that takes less than this is never kept.
_CHEAP = 0.1
# Long enough for the page that waits, and reloads itself, to show it.
_ERROR_KEPT = 5.0


class Counted(NamedTuple, Generic[T]):
    value: T
    at: datetime


class Tally(Generic[T]):
    def __init__(self, count: Callable[[], T]) -> None:
        self._count, self._lock = count, threading.Lock()
        self._count_done: Future[None] | None = None
        self._last: Counted[T] | None = None
        self._started = self._kept_until = 0.0

    def get(self, patience: float) -> Counted[T] | None:
        """The figure, or the one before if a count takes more than `patience` seconds. None until there is one."""
        with self._lock:
            if self._count_done is None or (self._count_done.done() and time.monotonic() >= self._kept_until):
                self._count_done, self._started = Future(), time.monotonic()
                # A daemon, so that Ctrl-C does not wait for the scan.
                threading.Thread(target=self._run, args=(self._count_done,), daemon=True).start()
            done, deadline = self._count_done, self._started + patience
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
        self._kept_until = time.monotonic() + (min(_REST * took, at_most) if took > _CHEAP else 0)
