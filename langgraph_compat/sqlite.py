"""The official SQLite savers' names and constructors, over `SQLSaver`."""

import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Any, Self

import aiosqlite
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_compat.saver.saver import SQLSaver
from langgraph_compat.storage.failures import explaining

__all__ = ["AsyncSqliteSaver", "SqliteSaver"]


class _OnConnection(SQLSaver):
    def __init__(self, conn: Any, *, serde: SerializerProtocol | None = None, **options: Any) -> None:
        """`conn` is a sqlite3 or aiosqlite connection. `options` are those of `SQLSaver`, such as `layout`."""
        super().__init__(conn, serde=serde, **options)
        self.conn = conn


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {"timeout": options.get("busy_timeout", 30.0), "check_same_thread": False}


class SqliteSaver(_OnConnection):
    """Replaces `langgraph.checkpoint.sqlite.SqliteSaver`."""

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str, **options: Any) -> Iterator[Self]:
        with explaining(f"SQLite database {conn_string!r}"):
            conn = sqlite3.connect(conn_string, **_settings(options))
        with closing(conn), cls(conn, **options) as saver:
            yield saver


class AsyncSqliteSaver(_OnConnection):
    """Replaces `langgraph.checkpoint.sqlite.aio.AsyncSqliteSaver`."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, conn_string: str, **options: Any) -> AsyncIterator[Self]:
        with explaining(f"SQLite database {conn_string!r}"):
            conn = await aiosqlite.connect(conn_string, **_settings(options))
        try:
            yield cls(conn, **options)
        finally:
            await conn.close()

    async def setup(self) -> None:  # type: ignore[override]
        await self.asetup()
