"""`Backend`: how a database turns checkpoints into rows and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeAlias

from sqlalchemy import Table, false, null, or_, select, tuple_

from langgraph_compat.backends.admin import Admin
from langgraph_compat.backends.bulk import BulkReader, BulkWriter
from langgraph_compat.backends.changes import Builder, Change
from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.backends.dialect import Dialect
from langgraph_compat.db import claims, sql
from langgraph_compat.db.claims import Claim, State
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import in_order, metadata_of, write_of
from langgraph_compat.db.sql import Expression, OnConflict, Row
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, LockLostError
from langgraph_compat.wire import json_codec, secrets
from langgraph_compat.wire.records import (
    Address,
    BlobKey,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Query,
    Serialized,
    Value,
    Write,
)

# Opens a checkpoint that only the user's serializer can read.
Opener: TypeAlias = Callable[[Serialized], Checkpoint]


class MissingBlobError(DamagedDataError):
    # The version of each channel whose blob is lost.
    lost: Mapping[str, str] = {}


def is_holder(tables: Tables) -> Expression:
    return sql.in_thread(tables.locks) & (tables.locks.c.holder == sql.text_param("holder"))


def held_lock(tables: Tables) -> Any:
    """The holder's row, locked so that nobody takes the lease over before this transaction ends."""
    return select(sql.constant(1)).where(is_holder(tables)).with_for_update(read=True)


def lock_lost(thread_id: str) -> LockLostError:
    return LockLostError(
        f"The lock on thread {thread_id!r} was lost, so this write was refused. Take the lock again and "
        "reread the thread; if the holder pauses for long, give `lock_thread` a longer `lease`."
    )


def _matches(metadata: Metadata, wanted: Metadata) -> bool:
    """Containment. A key such as "user.id" also matches as a path, which is how the official SQLite saver reads it."""

    def nested(key: str, value: Any) -> Any:
        for part in reversed(key.split(".")):
            value = {part: value}
        return value

    return all(
        any(
            json_codec.contains(metadata, {key: form})
            or ("." in key and json_codec.contains(metadata, nested(key, form)))
            for form in secrets.stored_forms(key, value)
        )
        for key, value in wanted.items()
    )


def _addresses(tables: Tables, given: tuple[bool, ...], resumes: bool, forms: tuple[int, ...]) -> Any:
    """`forms` has, for each key of the metadata, the number of forms in which its value may be stored."""
    row = tables.checkpoints.c
    order = row.checkpoint_id, row.thread_id, row.checkpoint_ns
    tests = [
        row.thread_id == sql.text_param("thread_id"),
        row.checkpoint_ns == sql.text_param("namespace"),
        row.checkpoint_id == sql.text_param("checkpoint_id"),
        row.checkpoint_id < sql.text_param("before"),
    ]
    statement = select(row.thread_id, row.checkpoint_ns, row.checkpoint_id)
    if given[-1]:
        statement = statement.add_columns(tables.dialect.unchecked(row.metadata))
        for at, count in enumerate(forms):
            documents = (sql.text_param(f"json{at}_{n}") for n in range(count))
            statement = statement.where(or_(*(tables.dialect.may_contain(row.metadata, one) for one in documents)))
    if resumes:
        statement = statement.where(tuple_(*order) < tuple_(*map(sql.text_param, ("id", "thread", "ns"))))
    statement = statement.where(*(test for test, wanted in zip(tests, given, strict=False) if wanted))
    return statement.order_by(*(part.desc() for part in order)).limit(sql.int_param("limit"))


def tagged_rows(tables: Tables, name: str, tags: tuple[str, ...], *columns: str) -> Any:
    """The namespace, the tag and these columns of a thread's rows that have one of `tags`."""
    table = getattr(tables, name)
    found = select(table.c.checkpoint_ns, table.c.type, *(table.c[column] for column in columns))
    return found.where(sql.in_thread(table), sql.has_tag(table, tags))


def _writes_at(tables: Tables) -> Any:
    return select(*sql.write_columns(tables)).where(sql.at_checkpoint(tables.writes))


class Backend(ABC):
    """The class stands for a kind of database, and `Connection.backend` gives an instance on one connection.

    Reads give values as they are stored. `ThreadReader` resolves them.
    """

    # As SQLAlchemy and Alembic name it, and as messages do.
    name: ClassVar[str]
    title: ClassVar[str]
    dialect: ClassVar[Dialect]
    admin: ClassVar[type[Admin]]
    builder: ClassVar[type[Builder]] = Builder
    # Where the official saver keeps serialized bytes. `values_table` is an attribute of `Tables`.
    values_table: ClassVar[str]
    value_data_column: ClassVar[str]
    writes_table: ClassVar[str]
    write_data_column: ClassVar[str]
    # The metadata keys that the official saver for this database leaves out.
    excluded_metadata: ClassVar[frozenset[str]] = frozenset()
    # Whether a statement outside `Connection.transaction` is sure to be committed. sqlite3 may begin one by itself.
    commits_lone_statements: ClassVar[bool]
    # Seconds between two tries of a writer that waits for a lock, at most. A server queues them instead.
    longest_poll: ClassVar[float] = 0.0
    # How many statements a write gains by storing compact pieces.
    statements_per_piece: ClassVar[int]
    # Without task paths from LangGraph.js's saver for this database, the order of parallel writes is worked out.
    js_saver_stores_task_paths: ClassVar[bool]

    def __init__(self, conn: Connection) -> None:
        self.conn = conn

    # Transactions.

    @staticmethod
    @abstractmethod
    def begin(write: bool) -> str:
        """The statement that starts a transaction."""

    def end_snapshot(self) -> None:
        """End a transaction that only read, and raise if its statements may not have seen one state."""
        self.conn.end(commit=True)

    def limit_idle_time(self) -> None:  # noqa: B027
        """Have the database end this write transaction if its client freezes or vanishes, and free its locks."""

    def plan_by_index(self) -> None:  # noqa: B027
        """Have the planner keep to indexes for the rest of this transaction, which pages through a thread."""

    @staticmethod
    @abstractmethod
    def is_missing_table(error: BaseException) -> bool: ...

    # Rows.

    @staticmethod
    def can_store(text: str) -> bool:
        """Whether a column of text can hold it."""
        return text == text.encode(errors="replace").decode()

    @abstractmethod
    def insert_rows(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None: ...

    @abstractmethod
    def newest(self, thread_id: str, namespace: str, before: str | None, limit: int) -> list[CheckpointRecord]:
        """Up to `limit` checkpoints of one namespace, newest first."""

    @abstractmethod
    def load(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        """Those of the checkpoints that exist, in the order asked for. Raises if one has lost a blob."""

    @abstractmethod
    def sizes(self, addresses: Sequence[Address]) -> dict[Address, int]:
        """The bytes that `load` would fetch for each of the checkpoints that exist."""

    def load_unchecked(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        """`load`, for work that must go on although a blob is lost."""
        return self.load(addresses)

    def before_losing_parent(self, addresses: Sequence[Address]) -> None:
        """Record what only these checkpoints' ancestors show about them. Raises if one has lost a blob already."""
        return

    @abstractmethod
    def store(self, change: Change, waiting: Sequence[Change] = ()) -> None:
        """Store all of a change or nothing. Raises `StaleError`, `LockLostError` or `RunStoppedError`.

        A checkpoint that is stored again with no parent keeps the parent that it has. `waiting` are the changes of
        other callers who queue for this database, which may share the commit.
        """

    @abstractmethod
    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]: ...

    @abstractmethod
    def exclude_writers(self, thread_id: str) -> None:
        """Inside a write transaction: keep this library's other writers out of a thread until it ends."""

    def tables_open_to_others(self) -> list[Table]:
        """The tables to which an official saver can add rows despite `exclude_writers`."""
        return []

    def try_exclude_writers(self, thread_ids: Sequence[str]) -> list[str]:
        """`exclude_writers` for several threads. Returns those locked, and may leave out one that is in use."""
        for thread_id in sorted(thread_ids):
            self.exclude_writers(thread_id)
        return list(thread_ids)

    @staticmethod
    @abstractmethod
    def bulk_reader() -> type[BulkReader]:
        """For whole threads, as is `bulk_writer`. Both are imported on first use, since a saver needs neither."""

    @staticmethod
    @abstractmethod
    def bulk_writer() -> type[BulkWriter]: ...

    @staticmethod
    @abstractmethod
    def rows_of(record: CheckpointRecord) -> tuple[Row, list[Row]]:
        """A record's row in `checkpoints`, and its rows in `blobs`."""

    def parent_sends(self, record: CheckpointRecord) -> list[Serialized]:
        """The Sends of a checkpoint before format 4, if this database keeps them only as writes of its parent."""
        return []

    @abstractmethod
    def compact_values(self, thread_id: str) -> Iterator[tuple[Address | BlobKey, str, Value]]:
        """The checkpoints' values that may be compact, each after the row that holds it and its channel."""

    @abstractmethod
    def inline_sizes(self, thread_id: str) -> Mapping[str, int]:
        """By channel, the bytes of the values that a thread's checkpoints hold in their own rows."""

    # Claims of runs. They need no sync to disk, since a run that outlives a crash makes its claim again.

    @abstractmethod
    def unsynced_transaction(self) -> AbstractContextManager[None]:
        """A write transaction whose commit need not reach the disk. An application's own is left as it is."""

    def try_lock_claims(self, thread_id: str, *, alone: bool) -> bool:
        """Inside a write transaction: wait out a deletion of the thread and, if `alone`, keep other claimers out."""
        return True

    def claim_and_get(self, thread_id: str, claim: Claim) -> list[CheckpointRecord] | None:
        """If one statement can claim a thread at rest and read it: its latest checkpoint, if any. Otherwise None."""
        return None

    def finish_claim(self, thread_id: str, claim: Claim, outcome: State) -> State | None:
        """The state in which the claim ends, or None if it is lost."""
        with self.unsynced_transaction():
            self.conn.run(claims.finishing, thread=thread_id, outcome=outcome, **claim._asdict())
            state = claims.state_of(self.conn, thread_id, claim)
        return None if state == "deleted" else state

    # Blobs are values in rows of their own, which checkpoints share. A database need not have any.

    @staticmethod
    def blob_versions(tables: Tables) -> Expression:
        """For a row of `checkpoints`: as JSON text, the version of each channel that would be read from a blob."""
        return null()

    @staticmethod
    def has_inline_values(tables: Tables) -> Expression:
        """For a row of `checkpoints`: whether it holds a value beside its blobs, which no serializer has seen."""
        return false()

    def blob_sizes(self, thread_id: str) -> dict[BlobKey, int]:
        return {}

    def remove_blobs(self, thread_id: str, keys: Iterable[BlobKey]) -> None:
        return

    # The same on every database.

    def writes_at(self, address: Address) -> tuple[Write, ...]:
        """Whether or not their checkpoint is stored."""
        found = self.conn.run(_writes_at, thread=address.thread_id, ns=address.namespace, id=address.checkpoint_id)
        return in_order([write_of(*row) for row in found])

    def holds_lock(self, thread_id: str, holder: str) -> bool:
        return bool(self.conn.run(held_lock, thread=thread_id, holder=holder))

    def check_holder(self, thread_id: str, holder: str | None) -> None:
        if holder is not None and not self.holds_lock(thread_id, holder):
            raise lock_lost(thread_id)

    def get(self, thread_id: str, namespace: str, checkpoint_id: str | None) -> CheckpointRecord | None:
        if checkpoint_id is None:
            found = self.newest(thread_id, namespace, None, 1)
        else:
            found = self.load([Address(thread_id, namespace, checkpoint_id)])
        return found[0] if found else None

    def find(self, query: Query, after: Address | None, limit: int) -> tuple[list[Address], Address | None]:
        """Matches among the next `limit` or more candidates, newest first, and where to go on from, if anywhere."""
        params, forms = query._asdict(), []
        for at, (key, value) in enumerate((query.metadata or {}).items()):
            forms.append(len(stored := secrets.stored_forms(key, value)))
            params |= {f"json{at}_{n}": json_codec.render({key: form}).decode() for n, form in enumerate(stored)}
        if after is not None:
            params |= {"thread": after.thread_id, "ns": after.namespace, "id": after.checkpoint_id}
        given = tuple(part is not None for part in query)
        rows = self.conn.run(_addresses, given, after is not None, tuple(forms), limit=limit, **params)
        wanted = query.metadata or {}
        found = [row[:3] for row in rows if not wanted or row[3] is None or _matches(metadata_of(row[3]), wanted)]
        return list(map(Address._make, found)), Address._make(rows[-1][:3]) if len(rows) == limit else None
