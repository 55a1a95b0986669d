"""Connections of our own to a SQLite file or to memory."""

import os
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from langgraph_compat.backends.sqlite.backend import SqliteBackend
from langgraph_compat.backends.sqlite.files import file_named
from langgraph_compat.backends.sqlite.read_only import has_log, is_unwritable, one_read
from langgraph_compat.backends.sqlite.slots import Slot
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.connector import Connector, Location, Options
from langgraph_compat.db.runners import ThreadRunner
from langgraph_compat.db.sql import Row
from langgraph_compat.errors import InvalidInputError

T = TypeVar("T")

# A shorter wait for the connection is not worth two more statements.
_NOTICEABLE_WAIT = 0.05


class SqliteConnection(Connection):
    """Over a connection that nobody else uses."""

    shares_commits = True

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._cursor = connection.cursor()

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        # A statement gives up the GIL several times, and waits for a running graph each time. These do so once.
        cursor = self._cursor
        if text == "COMMIT" and cursor.connection.in_transaction:
            cursor.connection.commit()
        elif text == "BEGIN IMMEDIATE" and not cursor.connection.in_transaction:
            cursor.executescript(text)
        else:
            return cursor.execute(text, args).fetchall()
        return []

    def abandon(self) -> None:
        super().abandon()
        self._cursor.close()  # a SELECT that was not fetched holds a snapshot

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        # On a cursor of its own: freeing the shared one would reset a statement that another thread may be running.
        self._cursor.connection.executemany(text, rows)


def _close_all(*slots: Slot) -> None:
    for slot in slots:
        slot.close()


def _set_busy_timeout(connection: sqlite3.Connection, seconds: float) -> None:
    connection.execute(f"PRAGMA busy_timeout = {min(max(seconds, 0) * 1000, 2**31 - 1):.0f}").close()


class SqliteConnector(Connector):
    backend = SqliteBackend
    reconnects = True

    def __init__(self, path: str, options: Options) -> None:
        self._name, self._file = path, file_named(os.path.expanduser(path))
        # A URI's options, such as a shared cache, are the user's to choose, and may rule out a second connection.
        self._path = self._file.path if self._file and not self._file.query else None
        self._options = options
        self._writer = Slot(self._file and self._file.path)
        # A second connection lets reads go on while a write waits for another process.
        self._reader = Slot(self._path) if self._path else self._writer
        weakref.finalize(self, _close_all, self._reader, self._writer)
        self.runner = ThreadRunner(options.pool_size)
        self.description = f"SQLite database {str(self._path or path)!r}"
        self.location = Location(os.path.basename(path.partition("?")[0]))

    @property
    def argument(self) -> str:
        return str(self._path or self._name)

    def _uri(self) -> str:
        if self._file is None:
            return self._name
        path, query = self._file
        if path.is_dir() or not path.parent.is_dir():
            problem = "is a folder" if path.is_dir() else "is in a folder that does not exist"
            raise InvalidInputError(f"{self.description} {problem}. Give the path of a file in a folder.")
        if (self._options.read_only or self._options.must_exist) and not path.exists():
            raise InvalidInputError(f"{self.description} does not exist. Check the path.")
        self._file.create()
        # Without a log, `mode=ro` would create one and leave it behind.
        return f"{path.as_uri()}?{query or ('mode=ro' if self._options.read_only and has_log(path) else '')}"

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
    def borrow(self, write: bool) -> Iterator[Connection]:
        slot = self._writer if write else self._reader
        asked = time.monotonic()
        with slot.lock:
            waited = time.monotonic() - asked
            if slot.connection is None:
                slot.check_process(self.description)
                if self._path and is_unwritable(self._path):
                    with one_read(self._path) as uri, closing(self._open(uri)) as connection:
                        yield SqliteConnection(connection)
                    return
                slot.connection = self._open(self._uri())
            if not slot.users:
                slot.connection.rollback()  # in case a second interrupt cut the last borrower's clean-up short
            conn = SqliteConnection(slot.connection)
            conn.inherited = slot.connection.in_transaction
            slot.users += 1
            try:
                if waited > _NOTICEABLE_WAIT:
                    # Otherwise each call in a queue would add its own full wait to that of the others.
                    _set_busy_timeout(slot.connection, self._options.busy_timeout - waited)
                yield conn
            except BaseException:
                conn.abandon()
                raise
            finally:
                slot.users -= 1
                if waited > _NOTICEABLE_WAIT:
                    _set_busy_timeout(slot.connection, self._options.busy_timeout)

    def run(self, operation: Callable[[Connection], T], *, write: bool, brief: bool = False) -> T:
        # Usually the writer is open, and free at once or soon, so that none of `borrow` applies. A brief read
        # prefers it too: its page cache is warm, while each commit empties the reader's.
        slot = self._writer
        if write or brief:
            try:
                is_held = slot.lock.acquire(timeout=_NOTICEABLE_WAIT if write else 0)
                if is_held and slot.connection is not None and not (slot.users or slot.connection.in_transaction):
                    conn = SqliteConnection(slot.connection)
                    slot.users += 1
                    try:
                        return operation(conn)
                    except BaseException:
                        conn.abandon()
                        raise
                    finally:
                        slot.users -= 1
                if is_held and not slot.users:
                    return super().run(operation, write=True)
            finally:
                # An interrupt can land between `acquire` and `is_held`, so the lock itself says whether it is ours.
                try:  # noqa: SIM105
                    slot.lock.release()
                except RuntimeError:
                    pass
        return super().run(operation, write=write)

    def close(self) -> None:
        _close_all(self._reader, self._writer)
