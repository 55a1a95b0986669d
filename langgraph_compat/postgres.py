"""The official Postgres savers' names and constructors, over `SQLSaver`."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any, Self

from langgraph.checkpoint.serde.base import SerializerProtocol
from psycopg import AsyncConnection, AsyncPipeline, Connection, Pipeline
from psycopg.rows import dict_row
from sqlalchemy.util import greenlet_spawn

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.saver.saver import SQLSaver
from langgraph_compat.storage.connections.own_postgres import connect, connecting

__all__ = ["AsyncPostgresSaver", "PostgresSaver"]


class _OnConnection(SQLSaver):
    def __init__(
        self,
        conn: Any,
        pipe: Pipeline | AsyncPipeline | None = None,
        serde: SerializerProtocol | None = None,
        **options: Any,
    ) -> None:
        """`conn` is a psycopg connection or pool. `options` are those of `SQLSaver`, such as `layout`."""
        if pipe is not None and not isinstance(conn, Connection | AsyncConnection):
            raise InvalidInputError("A pipeline belongs to one connection, not to a pool. Leave `pipe` out.")
        super().__init__(conn, serde=serde, **options)
        self.conn = conn
        self.pipe = pipe


class PostgresSaver(_OnConnection):
    """Replaces `langgraph.checkpoint.postgres.PostgresSaver`."""

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str, *, pipeline: bool = False, **options: Any) -> Iterator[Self]:
        with ExitStack() as stack:
            with connecting(conn_string) as params:
                conn = stack.enter_context(connect(params))
            conn.row_factory = dict_row
            pipe = stack.enter_context(conn.pipeline()) if pipeline else None
            yield cls(conn, pipe, **options)


class AsyncPostgresSaver(_OnConnection):
    """Replaces `langgraph.checkpoint.postgres.aio.AsyncPostgresSaver`."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, conn_string: str, *, pipeline: bool = False, **options: Any) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            with connecting(conn_string) as params:
                conn = await stack.enter_async_context(await greenlet_spawn(connect, params, is_async=True))
            conn.row_factory = dict_row
            pipe = await stack.enter_async_context(conn.pipeline()) if pipeline else None
            yield cls(conn, pipe, **options)

    async def setup(self) -> None:  # type: ignore[override]
        await self.asetup()
