"""Figures that take a scan of the whole database, computed in the background so that no page waits for them."""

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


class Counted(NamedTuple, Generic[T]):
    value: T
    # When the scan began.
    at: datetime
    # Whether it was made for the request that gets it. A page shows the age of any other.
    is_current: bool = False


class Tally(Generic[T]):
    def __init__(self, count: Callable[[], T]) -> None:
        self._count, self._lock = count, threading.Lock()
        self._scan: Future[None] | None = None
        self._last: Counted[T] | Exception | None = None
        self._started = self._kept_until = 0.0

    def get(self, timeout: float) -> Counted[T] | None:
        """The outcome of the last scan that ended within `timeout` seconds. An error is raised once, then None."""
        with self._lock:
            asked = datetime.now(UTC)
            if self._scan is None or (self._scan.done() and time.monotonic() >= self._kept_until):
                self._scan, self._started = Future(), time.monotonic()
                # The thread is a daemon, so that Ctrl-C does not wait for the scan.
                threading.Thread(target=self._run, args=(self._scan,), daemon=True).start()
            done, deadline = self._scan, self._started + timeout
        wait([done], max(0, deadline - time.monotonic()))
        with self._lock:
            if isinstance(last := self._last, Exception):
                self._last = None
                raise last
        return last and last._replace(is_current=last.at >= asked)

    def _run(self, done: Future[None]) -> None:
        outcome: Counted[T] | Exception
        began = datetime.now(UTC)
        try:
            outcome = Counted(self._count(), began)
        except Exception as error:
            outcome = error
        with self._lock:
            took = time.monotonic() - self._started
            is_kept = took > _CHEAP and isinstance(outcome, Counted)
            self._last, self._kept_until = outcome, time.monotonic() + _KEEP_FACTOR * took * is_kept
            done.set_result(None)
