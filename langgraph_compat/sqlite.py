"""The official SQLite savers' names, constructors and hooks, over `SQLSaver`."""

import inspect
import os
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager
from contextvars import ContextVar
from typing import Any, Self

import aiosqlite
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from sqlalchemy.util import await_only

from langgraph_compat.saver.drop_in import AsyncDropInSaver, DropInSaver, SyncDropInSaver
from langgraph_compat.storage.connections.lent_sqlite import sqlite_link
from langgraph_compat.storage.connections.targets import require_path
from langgraph_compat.storage.failures import explaining
from langgraph_compat.storage.link import Link

__all__ = ["AsyncSqliteSaver", "SqliteSaver"]

_setting_up: ContextVar[object] = ContextVar("langgraph_compat_setup", default=None)


class _OnSqlite(DropInSaver):
    _IS_POSTGRES = False
    _said_setup = False

    def __init__(self, conn: Any, *, serde: SerializerProtocol | None = None, **options: Any) -> None:
        """`conn` is a sqlite3 or aiosqlite connection. `options` are those of `SQLSaver`, such as `layout`."""
        self.jsonplus_serde = JsonPlusSerializer()
        super().__init__(conn, serde=serde, **options)

    @property
    def is_setup(self) -> bool:
        return self._said_setup or self._store.readiness.last is not None

    @is_setup.setter
    def is_setup(self, is_setup: bool) -> None:
        self._said_setup = is_setup
        if not is_setup and hasattr(self, "_store"):
            self._store.readiness.forget()

    @contextmanager
    def _in_setup(self) -> Iterator[None]:
        token = _setting_up.set(self)
        try:
            yield
        finally:
            _setting_up.reset(token)

    def _setup(self) -> None:
        # Code written for the official savers calls `setup` before each statement.
        if (found := self._store.readiness.last) is None or not found.is_current:
            with self._in_setup():
                super()._setup()

    def _before_use(self) -> bool:
        if _setting_up.get() is self:
            return self._IS_ASYNC  # the official sync `setup` is called with the lock held
        if self._overrides("setup") and not self.is_setup:
            with self._in_setup():
                if inspect.isawaitable(started := self.setup()):  # type: ignore[func-returns-value]
                    await_only(started)
        return True


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {"timeout": options.get("busy_timeout", 30.0), "check_same_thread": False}


class SqliteSaver(_OnSqlite, SyncDropInSaver):
    """Replaces `langgraph.checkpoint.sqlite.SqliteSaver`."""

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str, **options: Any) -> Iterator[Self]:
        require_path(os.fspath(conn_string))
        with explaining(f"SQLite database {conn_string!r}"):
            conn = sqlite3.connect(conn_string, **_settings(options))
        with closing(conn), cls(conn, **options) as saver:
            yield saver

    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[sqlite3.Cursor]:
        """A cursor, under `lock`. With `transaction`, the connection commits afterwards.

        Every statement but those of `setup` goes through an override of this.
        """
        if not self.is_setup and _setting_up.get() is not self:
            with self._in_setup():
                self.setup()
        with self._connector.stock_link(transaction), closing(self.conn.cursor()) as cursor:
            try:
                yield cursor
            finally:
                if transaction:
                    self.conn.commit()

    def _link_through_override(self, write: bool) -> AbstractContextManager[Link] | None:
        return self._link_on_cursor(write) if self._overrides("cursor") and _setting_up.get() is not self else None

    @contextmanager
    def _link_on_cursor(self, write: bool) -> Iterator[Link]:
        manager = self.cursor() if write else self.cursor(transaction=False)
        with manager as cursor, sqlite_link(cursor.connection, cursor) as link:
            yield link


class AsyncSqliteSaver(_OnSqlite, AsyncDropInSaver):
    """Replaces `langgraph.checkpoint.sqlite.aio.AsyncSqliteSaver`."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, conn_string: str, **options: Any) -> AsyncIterator[Self]:
        require_path(os.fspath(conn_string))
        with explaining(f"SQLite database {conn_string!r}"):
            conn = await aiosqlite.connect(conn_string, **_settings(options))
        try:
            yield cls(conn, **options)
        finally:
            await conn.close()

    async def setup(self) -> None:  # type: ignore[override]
        await self.asetup()
