"""The savers that are compared, each with its best set-up and full durability."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from langgraph_compat import SQLSaver
from tests.support import connect, is_postgres

NO_WORK = "no work"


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

    @cached_property
    def no_work(self) -> NoWorkSaver:
        return NoWorkSaver()

    @property
    def serde(self) -> Any:
        return EncryptedSerializer.from_pycryptodome_aes(key=bytes(32)) if self.encrypted else None

    @contextmanager
    def open(self) -> Iterator[Any]:
        if self.name == NO_WORK:
            yield self.no_work
        elif self.name != "official":
            with SQLSaver(self.target, layout=self.name, serde=self.serde) as saver:
                yield saver
        else:
            with (PostgresSaver if is_postgres(self.target) else SqliteSaver).from_conn_string(self.target) as saver:
                saver.serde = self.serde or saver.serde
                if not is_postgres(self.target):
                    saver.conn.execute("PRAGMA synchronous=FULL")
                yield saver

    @asynccontextmanager
    async def aopen(self) -> AsyncIterator[Any]:
        if self.name != "official":
            with self.open() as saver:
                yield saver
        elif is_postgres(self.target):
            settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
            async with AsyncConnectionPool(self.target, min_size=16, kwargs=settings, open=False) as pool:
                await pool.wait()
                yield AsyncPostgresSaver(pool, serde=self.serde)
        else:
            async with AsyncSqliteSaver.from_conn_string(self.target) as saver:
                saver.serde = self.serde or saver.serde
                await saver.conn.execute("PRAGMA synchronous=FULL")
                yield saver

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
