"""Small caches, which are safe to share between threads, and a lazy import."""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Container
from importlib import import_module
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_PASSWORD = re.compile(r"(?P<start>://?[^\s:/]*:)\S*(?=@)|(?P<key>(?i:password|pwd) ?= ?)('[^']*'|\S+)")


def without_passwords(text: str) -> str:
    """The text with `***` in place of the password of each URL and connection string in it."""
    return _PASSWORD.sub(r"\g<start>\g<key>***", text)


class LRUCache(Generic[K, V]):
    """Forgets the least recently used entry when full. Each step is atomic, and a race only loses an entry."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def set(self, key: K, value: V) -> None:
        entries = self._entries
        entries[key] = value
        try:
            entries.move_to_end(key)
            if len(entries) > self._capacity:
                entries.popitem(last=False)
        except KeyError:
            pass

    def pop(self, key: K) -> V | None:
        return self._entries.pop(key, None)

    def drop(self, is_unwanted: Callable[[K], bool]) -> None:
        for key in filter(is_unwanted, list(self._entries)):
            self._entries.pop(key, None)


# The thread of each run that is under way in this process, by the run's token.
threads_in_use: dict[str, str] = {}


class ThreadCache(Generic[V]):
    """Values of threads, up to a number of bytes. A key starts with its thread's id. The oldest go first.

    The last thread and those in use stay even beyond that. Each step of a run would build their values again, and the
    application holds as much of them as live objects.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[tuple[str, ...], V] = OrderedDict()
        self.get: Callable[[tuple[str, ...]], V | None] = self._entries.get
        self._reset()

    def _reset(self) -> None:
        self._entries.clear()
        self._sizes: dict[Any, int] = {}
        self._bytes = 0
        self._lock = threading.Lock()
        self._pid = os.getpid()

    def set(self, key: tuple[str, ...], value: V, size: int) -> None:
        if self._pid != os.getpid():
            self._reset()  # another thread may have held the lock when the process forked
        with self._lock:
            self._bytes += size - self._sizes.get(key, 0)
            self._entries[key], self._sizes[key] = value, size
            self._entries.move_to_end(key)
            if self._bytes > self._capacity:
                self._evict({key[0], *threads_in_use.copy().values()})

    def _evict(self, spared: Container[str]) -> None:
        for _ in range(len(self._entries)):
            if (oldest := next(iter(self._entries)))[0] in spared:
                self._entries.move_to_end(oldest)
                continue
            del self._entries[oldest]
            self._bytes -= self._sizes.pop(oldest)
            if self._bytes <= self._capacity:
                break

    def forget(self, thread_id: str) -> None:
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            for key in [key for key in self._entries if key[0] == thread_id]:
                del self._entries[key]
                self._bytes -= self._sizes.pop(key)


class LazyModule:
    """Stands for a module, which is imported when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._name), name)
