"""Connections of our own to a SQLite file or to memory."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.storage.connections import unwritable_sqlite
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.connections.drivers import SqliteLink
from langgraph_compat.storage.connections.runners import ThreadRunner
from langgraph_compat.storage.link import Link

MEMORY = ":memory:"
# A shorter wait for the connection is not worth two more statements.
_NOTICEABLE_WAIT = 0.05


def is_in_memory(uri: str) -> bool:
    return any(word in uri for word in (MEMORY, "mode=memory", "vfs=memdb"))


class _Slot:
    """A connection that is opened on first use, for one operation at a time."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.connection: sqlite3.Connection | None = None
        self.users = 0

    def close(self) -> None:
        with self.lock:
            if self.connection is not None and not self.users:
                self.connection.close()
                self.connection = None


_file_slots: weakref.WeakSet[_Slot] = weakref.WeakSet()
_held_for_fork = threading.local()
_forking = threading.RLock()


def _close_before_fork() -> None:
    # A child that inherits an open database believes that it holds the parent's file locks, takes
    # none of its own, and can lose commits. So no connection is open while the process forks.
    _forking.acquire()
    _held_for_fork.slots = list(_file_slots)
    for slot in _held_for_fork.slots:
        slot.lock.acquire()
        slot.close()


def _release_after_fork() -> None:
    for slot in _held_for_fork.__dict__.pop("slots", ()):
        slot.lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork, after_in_parent=_release_after_fork, after_in_child=_release_after_fork
    )


def _close_all(*slots: _Slot) -> None:
    for slot in slots:
        slot.close()


def _set_busy_timeout(connection: sqlite3.Connection, seconds: float) -> None:
    connection.execute(f"PRAGMA busy_timeout = {min(max(seconds, 0) * 1000, 2**31 - 1):.0f}").close()


class OwnSqlite(Connector):
    postgres = False
    reconnects = True

    def __init__(self, path: str, options: Options) -> None:
        self._path = path if path == MEMORY or path.startswith("file:") else Path(path).expanduser().absolute()
        self._options = options
        self._writer = _Slot()
        # A second connection lets reads go on while a write waits for another process.
        self._reader = _Slot() if isinstance(self._path, Path) else self._writer
        if isinstance(self._path, Path) or not is_in_memory(path):
            with _forking:
                _file_slots.update((self._writer, self._reader))
        weakref.finalize(self, _close_all, self._reader, self._writer)
        self.runner = ThreadRunner(options.pool_size)
        self.description = f"SQLite database {str(self._path)!r}"

    def _uri(self) -> str:
        path = self._path
        if isinstance(path, str):
            return path
        if path.is_dir() or not path.parent.is_dir():
            problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
            raise InvalidInputError(f"{self.description} {problem}. Give the path of a file in a folder.")
        if (self._options.read_only or self._options.must_exist) and not path.exists():
            raise InvalidInputError(f"{self.description} does not exist. Check the path.")
        # Without a log, `mode=ro` would create one and leave it behind.
        return (
            f"{path.as_uri()}?mode=ro" if self._options.read_only and unwritable_sqlite.has_log(path) else path.as_uri()
        )

    def _open(self, uri: str) -> sqlite3.Connection:
        connection = sqlite3.connect(uri, isolation_level=None, check_same_thread=False, uri=True)
        try:
            _set_busy_timeout(connection, self._options.busy_timeout)
            connection.execute("PRAGMA query_only=ON" if self._options.read_only else "PRAGMA synchronous=FULL")
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def link(self, write: bool) -> Iterator[Link]:
        slot = self._writer if write else self._reader
        asked = time.monotonic()
        with slot.lock:
            waited = time.monotonic() - asked
            if slot.connection is None:
                if isinstance(self._path, Path) and unwritable_sqlite.is_unwritable(self._path):
                    with unwritable_sqlite.one_read(self._path) as uri, closing(self._open(uri)) as connection:
                        yield SqliteLink(connection, autocommits=True)
                    return
                slot.connection = self._open(self._uri())
            slot.users += 1
            try:
                if waited > _NOTICEABLE_WAIT:
                    # Otherwise each call in a queue would add its own full wait to that of the others.
                    _set_busy_timeout(slot.connection, self._options.busy_timeout - waited)
                link = SqliteLink(slot.connection, autocommits=not slot.connection.in_transaction)
                link.inherited = not link.autocommits
                yield link
            finally:
                slot.users -= 1
                if waited > _NOTICEABLE_WAIT:
                    _set_busy_timeout(slot.connection, self._options.busy_timeout)

    @contextmanager
    def brief_link(self) -> Iterator[Link]:
        # The writer's page cache is warm, while each commit empties the reader's.
        if not self._writer.lock.acquire(blocking=False):
            with self.link(False) as link:
                yield link
            return
        try:
            with self.link(not self._writer.users) as link:
                yield link
        finally:
            self._writer.lock.release()

    def close(self) -> None:
        _close_all(self._reader, self._writer)
