"""The official Postgres savers' names, constructors and hooks, over `SQLSaver`."""

import builtins
import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, Unpack, cast

import psycopg
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from psycopg import AsyncCursor, AsyncPipeline, Capabilities, Cursor, Pipeline
from psycopg.rows import DictRow, dict_row
from sqlalchemy.util import await_only, greenlet_spawn

from langgraph_compat.backends.postgres import lent
from langgraph_compat.backends.postgres.backend import PostgresBackend
from langgraph_compat.backends.postgres.connect import connect, connecting
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.runners import Entered
from langgraph_compat.db.targets import Target
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.saver import official_postgres
from langgraph_compat.saver.drop_in import AsyncDropInSaver, DropInSaver, SyncDropInSaver, Unhonoured
from langgraph_compat.saver.saver import OpeningOptions, SaverOptions, SQLSaver

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool, ConnectionPool

    # None is for a subclass whose `_cursor` finds the connection.
    _Lent: TypeAlias = (
        psycopg.Connection[Any]
        | psycopg.AsyncConnection[Any]
        | ConnectionPool[Any]
        | AsyncConnectionPool[Any]
        | Target
        | None
    )

__all__ = ["AsyncPostgresSaver", "PostgresSaver"]


class _OnPostgres(DropInSaver):
    _BACKEND = PostgresBackend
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
    _delta_channel_history = Unhonoured()
    _adelta_channel_history = Unhonoured()

    _cursor: Any
    _load_checkpoint_tuple: Any

    def __init__(
        self,
        conn: "_Lent",
        pipe: Pipeline | AsyncPipeline | None = None,
        serde: SerializerProtocol | None = None,
        **options: Unpack[SaverOptions],
    ) -> None:
        """`conn` is a psycopg connection or pool. `options` are those of `SQLSaver`, such as `layout`."""
        if pipe is not None and not isinstance(conn, psycopg.Connection | psycopg.AsyncConnection):
            raise InvalidInputError("A pipeline belongs to one connection, not to a pool. Leave `pipe` out.")
        self.pipe = pipe
        self.supports_pipeline = Capabilities().has_pipeline()
        if options.get("schema") is not None and self._compat_own_migrations():
            raise official_postgres.schema_would_be_ignored()
        super().__init__(conn, serde=serde, **options)

    def _compat_own_migrations(self) -> builtins.list[str] | None:
        return None if tuple(self.MIGRATIONS) == official_postgres.MIGRATIONS else self.MIGRATIONS

    def _compat_setup(self) -> None:
        if migrations := self._compat_own_migrations():
            # As a read, since a write's transaction could not hold CREATE INDEX CONCURRENTLY.
            with self._compat.db.translate_errors(), self._compat_connector.borrow(False) as conn:
                official_postgres.run_migrations(conn, migrations)
        super()._compat_setup()

    def _compat_borrow_through_override(self, write: bool) -> AbstractContextManager[Connection] | None:
        return self._compat_borrow_cursor(write) if self._compat_overrides("_cursor") else None

    @contextmanager
    def _compat_borrow_cursor(self, write: bool) -> Iterator[Connection]:
        manager = self._cursor(pipeline=True) if write else self._cursor()
        with Entered(manager) if self._IS_ASYNC else manager as cursor:
            yield from lent.borrow_cursor(cursor)

    @contextmanager
    def _compat_stock_cursor(self, pipeline: bool) -> Iterator[Any]:
        with self._compat_connector.borrow_stock(pipeline) as borrowed:
            conn = cast(lent.LentPsycopgConnection, borrowed)
            # The official one is atomic too, and a local setting lasts as long.
            with (
                conn.transaction() if pipeline else nullcontext(),
                conn.enter(conn.connection.cursor(binary=True, row_factory=dict_row)) as cursor,
            ):
                yield cursor
                conn.claim()
                conn.settle()

    def _compat_shown(self, found: CheckpointTuple) -> CheckpointTuple:
        shown = self._load_checkpoint_tuple(official_postgres.row_of(found, self.serde))
        return cast(CheckpointTuple, await_only(shown) if inspect.isawaitable(shown) else shown)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = super().get_tuple(config)
        is_hooked = self._compat_overrides("_load_checkpoint_tuple")
        return self._compat.db.call(partial(self._compat_shown, found)) if found and is_hooked else found

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found = await super().aget_tuple(config)
        is_hooked = self._compat_overrides("_load_checkpoint_tuple")
        return await self._compat.db.acall(partial(self._compat_shown, found)) if found and is_hooked else found

    @wraps(SQLSaver.list)
    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        is_hooked = self._compat_overrides("_load_checkpoint_tuple")
        for found in super().list(config, **options):
            yield self._compat.db.call(partial(self._compat_shown, found)) if is_hooked else found

    @wraps(SQLSaver.alist)
    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        is_hooked = self._compat_overrides("_load_checkpoint_tuple")
        async for found in super().alist(config, **options):
            yield await self._compat.db.acall(partial(self._compat_shown, found)) if is_hooked else found


class PostgresSaver(SyncDropInSaver, _OnPostgres):
    """Replaces `langgraph.checkpoint.postgres.PostgresSaver`."""

    @classmethod
    @contextmanager
    def from_conn_string(
        cls, conn_string: str, *, pipeline: bool = False, **options: Unpack[OpeningOptions]
    ) -> Iterator[Self]:
        with ExitStack() as stack:
            with connecting(conn_string) as params:
                conn = stack.enter_context(connect(params))
            conn.row_factory = dict_row
            pipe: Any = (stack.enter_context(conn.pipeline()),) if pipeline else ()
            stack.callback((saver := cls(conn, *pipe, **options)).close)
            yield saver

    @contextmanager
    def _cursor(self, *, pipeline: bool = False) -> Iterator[Cursor[DictRow]]:
        """Every statement goes through an override of this. `pipeline` is true for a write."""
        with self._compat_stock_cursor(pipeline) as cursor:
            yield cursor

    def _load_checkpoint_tuple(self, value: DictRow) -> CheckpointTuple:
        return official_postgres.tuple_of(value, self.serde)


class AsyncPostgresSaver(AsyncDropInSaver, _OnPostgres):
    """Replaces `langgraph.checkpoint.postgres.aio.AsyncPostgresSaver`."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(
        cls, conn_string: str, *, pipeline: bool = False, **options: Unpack[OpeningOptions]
    ) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            with connecting(conn_string) as params:
                conn = await stack.enter_async_context(await greenlet_spawn(connect, params, is_async=True))
            conn.row_factory = dict_row
            pipe: Any = {"pipe": await stack.enter_async_context(conn.pipeline())} if pipeline else {}
            stack.push_async_callback((saver := cls(conn, **pipe, **options)).aclose)
            yield saver

    async def setup(self) -> None:  # type: ignore[override]
        await self.asetup()

    @asynccontextmanager
    async def _cursor(self, *, pipeline: bool = False) -> AsyncIterator[AsyncCursor[DictRow]]:
        """Every statement goes through an override of this. `pipeline` is true for a write."""
        manager = self._compat_stock_cursor(pipeline)
        cursor = await greenlet_spawn(manager.__enter__)
        try:
            yield cursor
        except BaseException as error:
            await greenlet_spawn(manager.__exit__, type(error), error, error.__traceback__)
            raise
        await greenlet_spawn(manager.__exit__, None, None, None)

    async def _load_checkpoint_tuple(self, value: DictRow) -> CheckpointTuple:
        return official_postgres.tuple_of(value, self.serde)
