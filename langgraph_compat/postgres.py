"""The official Postgres savers' names, constructors and hooks, over `SQLSaver`."""

import builtins
import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial, wraps
from typing import Any, ClassVar, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from psycopg import AsyncConnection, AsyncCursor, AsyncPipeline, Capabilities, Connection, Cursor, Pipeline
from psycopg.rows import DictRow, dict_row
from sqlalchemy.util import await_only, greenlet_spawn

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.saver import official_postgres
from langgraph_compat.saver.drop_in import AsyncDropInSaver, DropInSaver, SyncDropInSaver, Unhonoured
from langgraph_compat.saver.saver import SQLSaver
from langgraph_compat.storage.connections import lent_psycopg
from langgraph_compat.storage.connections.drivers import entered
from langgraph_compat.storage.connections.own_postgres import connect, connecting
from langgraph_compat.storage.link import Link

__all__ = ["AsyncPostgresSaver", "PostgresSaver"]


class _OnPostgres(DropInSaver):
    _IS_POSTGRES = True
    MIGRATIONS: ClassVar[builtins.list[str]] = [*official_postgres.MIGRATIONS]

    SELECT_SQL = Unhonoured()
    SELECT_PENDING_SENDS_SQL = Unhonoured()
    UPSERT_CHECKPOINT_BLOBS_SQL = Unhonoured()
    UPSERT_CHECKPOINTS_SQL = Unhonoured()
    UPSERT_CHECKPOINT_WRITES_SQL = Unhonoured()
    INSERT_CHECKPOINT_WRITES_SQL = Unhonoured()
    _search_where = Unhonoured()
    _dump_blobs = Unhonoured()
    _load_blobs = Unhonoured()
    _dump_writes = Unhonoured()
    _load_writes = Unhonoured()
    _migrate_pending_sends = Unhonoured()
    _ingest_stage1_page = Unhonoured()
    _try_advance_walks = Unhonoured()
    _build_delta_channels_writes_history = Unhonoured()

    _cursor: Any
    _load_checkpoint_tuple: Any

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
        self.pipe = pipe
        self.supports_pipeline = Capabilities().has_pipeline()
        super().__init__(conn, serde=serde, **options)

    def _own_migrations(self) -> builtins.list[str] | None:
        return None if tuple(self.MIGRATIONS) == official_postgres.MIGRATIONS else self.MIGRATIONS

    def _setup(self) -> None:
        if migrations := self._own_migrations():
            # As a read, since a write's transaction could not hold CREATE INDEX CONCURRENTLY.
            with self._store.explaining(), self._connector.link(False) as link:
                official_postgres.run_migrations(link, migrations)
        super()._setup()

    def _link_through_override(self, write: bool) -> AbstractContextManager[Link] | None:
        return self._link_on_cursor(write) if self._overrides("_cursor") else None

    @contextmanager
    def _link_on_cursor(self, write: bool) -> Iterator[Link]:
        manager = self._cursor(pipeline=True) if write else self._cursor()
        with entered(manager) if self._IS_ASYNC else manager as cursor, lent_psycopg.link_on_cursor(cursor) as link:
            yield link

    @contextmanager
    def _stock_cursor(self, pipeline: bool) -> Iterator[Any]:
        with ExitStack() as stack:
            link = cast(lent_psycopg.LentPsycopgLink, stack.enter_context(self._connector.stock_link(pipeline)))
            if pipeline:  # the official one is atomic too, and a local setting lasts as long
                stack.enter_context(link.transaction())
            yield stack.enter_context(link.enter(link.connection.cursor(binary=True, row_factory=dict_row)))
            link.claim()
            link.settle()

    def _shown(self, found: CheckpointTuple) -> CheckpointTuple:
        shown = self._load_checkpoint_tuple(official_postgres.row_of(found, self.serde))
        return cast(CheckpointTuple, await_only(shown) if inspect.isawaitable(shown) else shown)

    def _get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = super()._get_tuple(config)
        return self._shown(found) if found and self._overrides("_load_checkpoint_tuple") else found

    @wraps(SQLSaver.list)
    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        is_hooked = self._overrides("_load_checkpoint_tuple")
        for found in super().list(config, **options):
            yield self._store.call(partial(self._shown, found)) if is_hooked else found

    @wraps(SQLSaver.alist)
    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        is_hooked = self._overrides("_load_checkpoint_tuple")
        async for found in super().alist(config, **options):
            yield await self._store.acall(partial(self._shown, found)) if is_hooked else found


class PostgresSaver(SyncDropInSaver, _OnPostgres):
    """Replaces `langgraph.checkpoint.postgres.PostgresSaver`."""

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str, *, pipeline: bool = False, **options: Any) -> Iterator[Self]:
        with ExitStack() as stack:
            with connecting(conn_string) as params:
                conn = stack.enter_context(connect(params))
            conn.row_factory = dict_row
            pipe = (stack.enter_context(conn.pipeline()),) if pipeline else ()
            yield cls(conn, *pipe, **options)

    @contextmanager
    def _cursor(self, *, pipeline: bool = False) -> Iterator[Cursor[DictRow]]:
        """Every statement goes through an override of this. `pipeline` is true for a write."""
        with self._stock_cursor(pipeline) as cursor:
            yield cursor

    def _load_checkpoint_tuple(self, value: DictRow) -> CheckpointTuple:
        return official_postgres.tuple_of(value, self.serde)


class AsyncPostgresSaver(AsyncDropInSaver, _OnPostgres):
    """Replaces `langgraph.checkpoint.postgres.aio.AsyncPostgresSaver`."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(cls, conn_string: str, *, pipeline: bool = False, **options: Any) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            with connecting(conn_string) as params:
                conn = await stack.enter_async_context(await greenlet_spawn(connect, params, is_async=True))
            conn.row_factory = dict_row
            pipe = {"pipe": await stack.enter_async_context(conn.pipeline())} if pipeline else {}
            yield cls(conn, **pipe, **options)

    async def setup(self) -> None:  # type: ignore[override]
        await self.asetup()

    @asynccontextmanager
    async def _cursor(self, *, pipeline: bool = False) -> AsyncIterator[AsyncCursor[DictRow]]:
        """Every statement goes through an override of this. `pipeline` is true for a write."""
        manager = self._stock_cursor(pipeline)
        cursor = await greenlet_spawn(manager.__enter__)
        try:
            yield cursor
        except BaseException as error:
            await greenlet_spawn(manager.__exit__, type(error), error, error.__traceback__)
            raise
        await greenlet_spawn(manager.__exit__, None, None, None)

    async def _load_checkpoint_tuple(self, value: DictRow) -> CheckpointTuple:
        return official_postgres.tuple_of(value, self.serde)
