"""The savers that are compared, each with its best set-up and full durability."""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import aiosqlite
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from psycopg import AsyncConnection, Connection
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from langgraph_compat import SQLSaver, postgres, sqlite
from tests.support import connect, is_postgres

NO_WORK = "no work"
POOL_SIZE = 16
# What the official Postgres savers' `from_conn_string` connects with.
SETTINGS: dict[str, Any] = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}

Lent = Literal["connection", "pool"] | None


class NoWorkSaver(BaseCheckpointSaver[int]):
    """Keeps references to the live objects: the time that is LangGraph's own."""

    def __init__(self) -> None:
        super().__init__()
        self.threads: dict[str, dict[str, CheckpointTuple]] = defaultdict(dict)

    def get_tuple(self, config: Any) -> CheckpointTuple | None:
        where = config["configurable"]
        stored = self.threads[where["thread_id"]]
        found = stored.get(where.get("checkpoint_id") or next(reversed(stored), ""))
        return found and found._replace(checkpoint=copy_checkpoint(found.checkpoint))

    def list(self, config: Any, **_: Any) -> Iterator[CheckpointTuple]:
        return reversed(self.threads[config["configurable"]["thread_id"]].values())

    def put(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        thread_id, parent_id = config["configurable"]["thread_id"], config["configurable"].get("checkpoint_id")
        here, parent = (
            {"configurable": {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}}
            for checkpoint_id in (checkpoint["id"], parent_id)
        )
        self.threads[thread_id][checkpoint["id"]] = CheckpointTuple(
            here, checkpoint, metadata, parent_id and parent, []
        )
        return here

    def put_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        where = config["configurable"]
        if found := self.threads[where["thread_id"]].get(where["checkpoint_id"]):
            found.pending_writes.extend((task_id, *write) for write in writes)

    async def aget_tuple(self, config: Any) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, *arguments: Any) -> Any:
        return self.put(*arguments)

    async def aput_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        self.put_writes(config, writes, task_id)


@dataclass
class Contender:
    """`name` is "official", one of our layouts, or `NO_WORK`."""

    name: str
    target: str = ""
    encrypted: bool = False
    # Every saver gets this from the caller, and ours is then the drop-in class.
    lent: Lent = None
    # An empty database of the same kind, for a workload that copies.
    source: str = ""

    @cached_property
    def no_work(self) -> NoWorkSaver:
        return NoWorkSaver()

    @property
    def serde(self) -> Any:
        return EncryptedSerializer.from_pycryptodome_aes(key=bytes(32)) if self.encrypted else None

    def _on(self, connection: Any, official: type, drop_in: type) -> Any:
        if self.name == "official":
            return official(connection, serde=self.serde)
        return drop_in(connection, serde=self.serde, layout=self.name)

    @contextmanager
    def open(self) -> Iterator[Any]:
        if self.name == NO_WORK:
            yield self.no_work
        elif self.name != "official" and not self.lent:
            with SQLSaver(self.target, layout=self.name, serde=self.serde) as saver:
                yield saver
        elif not is_postgres(self.target):
            with closing(sqlite3.connect(self.target, check_same_thread=False)) as connection:
                connection.execute("PRAGMA synchronous=FULL")
                yield self._on(connection, SqliteSaver, sqlite.SqliteSaver)
        elif self.lent == "pool":
            with ConnectionPool(self.target, min_size=POOL_SIZE, kwargs=SETTINGS, open=False) as pool:
                pool.wait()
                yield self._on(pool, PostgresSaver, postgres.PostgresSaver)
        else:
            with Connection.connect(self.target, **SETTINGS) as connection:
                yield self._on(connection, PostgresSaver, postgres.PostgresSaver)

    @asynccontextmanager
    async def aopen(self) -> AsyncIterator[Any]:
        if self.name == NO_WORK or (self.name != "official" and not self.lent):
            with self.open() as saver:
                yield saver
        elif not is_postgres(self.target):
            async with aiosqlite.connect(self.target) as connection:
                await connection.execute("PRAGMA synchronous=FULL")
                yield self._on(connection, AsyncSqliteSaver, sqlite.AsyncSqliteSaver)
        elif self.lent == "connection":
            async with await AsyncConnection.connect(self.target, **SETTINGS) as connection:
                yield self._on(connection, AsyncPostgresSaver, postgres.AsyncPostgresSaver)
        else:
            async with AsyncConnectionPool(self.target, min_size=POOL_SIZE, kwargs=SETTINGS, open=False) as pool:
                await pool.wait()
                yield self._on(pool, AsyncPostgresSaver, postgres.AsyncPostgresSaver)

    @contextmanager
    def open_on(self, runner: asyncio.Runner) -> Iterator[Any]:
        """`aopen` for sync code that times what it runs on this loop."""
        opened = self.aopen()
        saver = runner.run(opened.__aenter__())
        try:
            yield saver
        finally:
            runner.run(opened.__aexit__(None, None, None))

    def setup(self) -> None:
        if self.name != NO_WORK:
            with self.open() as saver:
                saver.setup()

    def disk_bytes(self) -> int:
        if self.name == NO_WORK:
            return 0
        with connect(self.target) as connection:
            if is_postgres(self.target):
                total = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
                return int(connection.execute(total).fetchone()[0])
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return Path(self.target).stat().st_size
