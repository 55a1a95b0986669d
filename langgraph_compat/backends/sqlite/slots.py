"""Our own SQLite connections, and what `fork()` does to them.

A child that inherits an open database believes that it holds the parent's file locks, takes none of its own, and can
lose commits. So a fork closes every connection first. It waits only briefly for one that is in use, since that work
may be waiting for the forking thread, and the child then refuses that database.
"""

import os
import sqlite3
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from weakref import WeakSet

from langgraph_compat.errors import RefusedError

# In seconds: how long a fork waits in all, and for each connection while it holds others.
FORK_WAIT = 2.0
_TURN = 0.02

_slots: WeakSet["Slot"] = WeakSet()
_registering = threading.RLock()
_fork = threading.local()
# In a child: the databases that were in use at the fork. Closing such a connection would roll the parent's work back.
_inherited: dict[object, list[sqlite3.Connection | None]] = {}


class Slot:
    """A connection that is opened on first use, for one operation at a time. `path` is None for memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.lock = threading.RLock()
        self.connection: sqlite3.Connection | None = None
        self.users = 0
        with _registering:
            _slots.add(self)

    @property
    def database(self) -> object:
        return self if self.path is None else os.path.realpath(self.path)

    def check_process(self, description: str) -> None:
        if _inherited and self.database in _inherited:
            raise RefusedError(
                f"{description} was in the middle of an operation at fork(), so this process could lose commits to "
                'it. Fork once that operation has ended, or start processes with "spawn".'
            )

    def close(self) -> None:
        with self.lock:
            if self.connection is not None and not self.users:
                connection, self.connection = self.connection, None
                connection.close()


def _hold(first: list[Slot], patience: float) -> tuple[ExitStack, list[Slot]]:
    """Lock `first`, and then every slot that comes free at once. Returns their release, and the other slots."""
    held, busy = ExitStack(), []
    for slot in first:
        if slot.lock.acquire(timeout=patience):
            held.callback(slot.lock.release)
    held.enter_context(_registering)
    for slot in list(_slots):
        if slot.lock.acquire(timeout=_TURN):
            held.callback(slot.lock.release)
        else:
            busy.append(slot)
    return held, busy


def _before_fork() -> None:
    deadline = time.monotonic() + FORK_WAIT
    _fork.held, _fork.busy = _hold([], 0)
    while _fork.busy and (left := deadline - time.monotonic()) > 0:
        _fork.held.close()  # a copy that has one connection may be waiting for another
        _fork.held, _fork.busy = _hold(_fork.busy[:1], left)
    for slot in list(_slots):
        if slot.users and slot not in _fork.busy:
            _fork.busy.append(slot)  # the forking thread's own
        elif slot.path and slot not in _fork.busy:
            slot.close()


def _in_parent() -> None:
    vars(_fork).pop("busy")
    vars(_fork).pop("held").close()


def _in_child() -> None:
    for slot in _fork.busy:
        _inherited.setdefault(slot.database, []).append(slot.connection)
        slot.lock, slot.connection, slot.users = threading.RLock(), None, 0
    _in_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
