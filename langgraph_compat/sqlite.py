"""The official SQLite savers' names, constructors and hooks, over `SQLSaver`."""

import inspect
import os
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Self, Unpack

import aiosqlite
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from sqlalchemy.util import await_only

from langgraph_compat.backends.sqlite.backend import SqliteBackend
from langgraph_compat.backends.sqlite.files import file_named
from langgraph_compat.backends.sqlite.lent import borrow_sqlite
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.driver_errors import translate_errors
from langgraph_compat.db.targets import Target, require_path
from langgraph_compat.saver.drop_in import AsyncDropInSaver, DropInSaver, SyncDropInSaver
from langgraph_compat.saver.saver import OpeningOptions, SaverOptions

__all__ = ["AsyncSqliteSaver", "SqliteSaver"]

_setting_up: ContextVar[object] = ContextVar("langgraph_compat_setup", default=None)


class _OnSqlite(DropInSaver):
    _BACKEND = SqliteBackend
    _compat_said_setup = False

    def __init__(
        self,
        conn: sqlite3.Connection | aiosqlite.Connection | Target | None,
        *,
        serde: SerializerProtocol | None = None,
        **options: Unpack[SaverOptions],
    ) -> None:
        """`conn` is a sqlite3 or aiosqlite connection. `options` are those of `SQLSaver`, such as `layout`."""
        self.jsonplus_serde = JsonPlusSerializer()
        super().__init__(conn, serde=serde, **options)

    @property
    def is_setup(self) -> bool:
        return self._compat_said_setup or self._compat.db.readiness.last is not None

    @is_setup.setter
    def is_setup(self, is_setup: bool) -> None:
        self._compat_said_setup = is_setup
        if not is_setup and "_compat_core" in vars(self):
            self._compat.db.readiness.forget()

    @property
    def _has_task_path(self) -> bool:
        return (found := self._compat.db.readiness.last) is None or found.has_task_path

    @_has_task_path.setter
    def _has_task_path(self, _: bool) -> None:
        """A copy of the official `setup` reports here what we read from the table itself."""

    @contextmanager
    def _compat_in_setup(self) -> Iterator[None]:
        token = _setting_up.set(self)
        try:
            yield
        finally:
            _setting_up.reset(token)

    def _compat_setup(self) -> None:
        # Code written for the official savers calls `setup` before each statement.
        if (found := self._compat.db.readiness.last) is None or not found.is_current:
            with self._compat_in_setup():
                super()._compat_setup()

    def _compat_before_use(self) -> bool:
        if _setting_up.get() is self:
            return self._IS_ASYNC  # the official sync `setup` is called with the lock held
        if self._compat_overrides("setup") and not self.is_setup:
            self._compat_call_setup()
        return True

    def _compat_call_setup(self) -> None:
        """An override of the sync `setup` counts on `lock` being held. The async one takes it by itself."""
        with nullcontext() if self._IS_ASYNC else self._compat_connector.holding(self.lock), self._compat_in_setup():
            if not self.is_setup and inspect.isawaitable(started := self.setup()):  # type: ignore[func-returns-value]
                await_only(started)


def _prepare(conn_string: str, options: SaverOptions) -> dict[str, Any]:
    """Check the name and create its file. Returns the settings to connect with."""
    require_path(name := os.fsdecode(conn_string))
    # Some builds of SQLite have let an official saver take "file:a.db" for a file's name.
    is_uri = not os.path.exists(name)
    if file := file_named(name, is_uri=is_uri):
        file.create()
    return {"timeout": options.get("busy_timeout", 30.0), "check_same_thread": False, "uri": is_uri}


class SqliteSaver(_OnSqlite, SyncDropInSaver):
    """Replaces `langgraph.checkpoint.sqlite.SqliteSaver`."""

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str, **options: Unpack[OpeningOptions]) -> Iterator[Self]:
        with translate_errors(f"SQLite database {conn_string!r}"):
            conn = sqlite3.connect(conn_string, **_prepare(conn_string, options))
        with closing(conn), cls(conn, **options) as saver:
            yield saver

    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[sqlite3.Cursor]:
        """A cursor, under `lock`. With `transaction`, the connection commits afterwards.

        Every statement but those of `setup` goes through an override of this.
        """
        if not self.is_setup and _setting_up.get() is not self:
            self._compat_call_setup()
        with self._compat_connector.borrow_stock(transaction), closing(self.conn.cursor()) as cursor:
            try:
                yield cursor
            finally:
                if transaction:
                    self.conn.commit()

    def _compat_borrow_through_override(self, write: bool) -> AbstractContextManager[Connection] | None:
        return (
            self._compat_borrow_cursor(write)
            if self._compat_overrides("cursor") and _setting_up.get() is not self
            else None
        )

    @contextmanager
    def _compat_borrow_cursor(self, write: bool) -> Iterator[Connection]:
        manager = self.cursor() if write else self.cursor(transaction=False)
        with manager as cursor:
            yield from borrow_sqlite(cursor.connection, cursor)


class AsyncSqliteSaver(_OnSqlite, AsyncDropInSaver):
    """Replaces `langgraph.checkpoint.sqlite.aio.AsyncSqliteSaver`."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, conn_string: str, **options: Unpack[OpeningOptions]) -> AsyncIterator[Self]:
        with translate_errors(f"SQLite database {conn_string!r}"):
            conn = await aiosqlite.connect(conn_string, **_prepare(conn_string, options))
        try:
            async with cls(conn, **options) as saver:
                yield saver
        finally:
            await conn.close()

    async def setup(self) -> None:  # type: ignore[override]
        await self.asetup()
