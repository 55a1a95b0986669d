"""`Backend`: how a database turns checkpoints into rows and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from sqlalchemy import or_, select, tuple_

from langgraph_compat.backends.admin import Admin
from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.backends.dialect import Dialect
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import in_order, metadata_of, write_of
from langgraph_compat.db.sql import Expression, OnConflict, Row
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, LockLostError
from langgraph_compat.wire import json_codec, secrets
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    CheckpointRecord,
    Inline,
    Metadata,
    PieceId,
    Serialized,
    Write,
)

# Opens a checkpoint that only the user's serializer can read.
Opener: TypeAlias = Callable[[Serialized], Checkpoint]


class StaleError(Exception):
    """The stored rows are not those that a write counted on. Nothing was stored; send it again in full."""


class MissingBlobError(DamagedDataError):
    # The version of each channel whose blob is lost.
    lost: Mapping[str, str] = {}


class Preconditions:
    """What must hold, and what else is stored, in the same transaction as a write."""

    __slots__ = ("blobless", "blobs", "holder", "listed", "new_pieces", "no_blobs", "old_pieces", "parent", "unused")

    def __init__(self) -> None:
        # The token of the thread lock that the writer believes it holds.
        self.holder: str | None = None
        self.parent = False
        # Postgres: channels with their versions, whose stored blobs the checkpoint shares.
        self.blobs: dict[str, str] = {}
        # Postgres: the same for channels whose version must have no blob yet, since a read would prefer that one.
        self.no_blobs: dict[str, str] = {}
        # Postgres: the same for new blobs whose version the checkpoints nearby must not have, or they would read it.
        self.unused: dict[str, str] = {}
        # Postgres: all channels that have a blob, with their versions, where no other row would show the loss of one.
        self.listed: dict[str, str] | None = None
        # Postgres: the new versions that a later read need not take for lost blobs.
        self.blobless: dict[str, str] = {}
        self.old_pieces: set[PieceId] = set()
        self.new_pieces: dict[PieceId, bytes] = {}


class Query(NamedTuple):
    """Which checkpoints to list. None matches any."""

    thread_id: str | None = None
    namespace: str | None = None
    checkpoint_id: str | None = None
    before: str | None = None
    metadata: Metadata | None = None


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
    if given[-1] and tables.backend.filters_metadata:
        for at, count in enumerate(forms):
            documents = (sql.text_param(f"json{at}_{n}") for n in range(count))
            statement = statement.where(or_(*(tables.dialect.json_contains(row.metadata, one) for one in documents)))
    elif given[-1]:
        statement = statement.add_columns(row.metadata)
    if resumes:
        statement = statement.where(tuple_(*order) < tuple_(*map(sql.text_param, ("id", "thread", "ns"))))
    statement = statement.where(*(test for test, wanted in zip(tests, given, strict=False) if wanted))
    return statement.order_by(*(part.desc() for part in order)).limit(sql.int_param("limit"))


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
    writes_table: ClassVar[str]
    write_data_column: ClassVar[str]
    # Whether the saver of LangGraph.js for this database does. If not, the order of parallel writes is worked out.
    js_saver_stores_task_paths: ClassVar[bool]

    stores_blobs_separately: ClassVar[bool]
    keeps_sends_on_parent: ClassVar[bool]
    drops_writes_metadata: ClassVar[bool]
    has_migration_ledger: ClassVar[bool]
    stores_any_text: ClassVar[bool]
    filters_metadata: ClassVar[bool]
    has_schemas: ClassVar[bool]
    is_server: ClassVar[bool]

    def __init__(self, conn: Connection) -> None:
        self.conn = conn

    # Transactions.

    @staticmethod
    @abstractmethod
    def begin(write: bool) -> str: ...

    def end_snapshot(self) -> None:
        """End a transaction that only read, and raise if its statements may not have seen one state."""
        self.conn.end(commit=True)

    def limit_idle_time(self) -> None:  # noqa: B027
        """Have the database end this write transaction if its client freezes or vanishes, and free its locks."""

    def plan_by_index(self) -> None:  # noqa: B027
        """For the rest of this transaction, which pages through a thread."""

    @staticmethod
    @abstractmethod
    def is_missing_table(error: BaseException) -> bool: ...

    # Rows.

    @abstractmethod
    def insert_rows(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None: ...

    @abstractmethod
    def newest(self, thread_id: str, namespace: str, before: str | None, limit: int) -> list[CheckpointRecord]:
        """Up to `limit` checkpoints of one namespace, newest first."""

    @abstractmethod
    def load(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        """Those of the checkpoints that exist, in the order asked for. Raises if one has lost a blob."""

    def load_unchecked(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        """`load`, for work that must go on although a blob is lost."""
        return self.load(addresses)

    def check_blobs(
        self, at: Address, held: Checkpoint | Serialized, metadata: Metadata, blobs: Iterable[tuple[str, Serialized]]
    ) -> None:
        """Raise `MissingBlobError` if a checkpoint that was read with these blobs has lost one."""
        return

    def before_losing_parent(self, addresses: Sequence[Address]) -> None:
        """Record what only these checkpoints' ancestors show about them. Raises if one has lost a blob already."""
        return

    @abstractmethod
    def put(self, record: CheckpointRecord, preconditions: Preconditions) -> None:
        """Store a checkpoint, but not its writes. Raises `StaleError` or `LockLostError`.

        One that is stored again with no parent keeps the parent that it has.
        """

    @abstractmethod
    def put_writes(
        self, address: Address, writes: Sequence[Write], replace: bool, preconditions: Preconditions
    ) -> None: ...

    @abstractmethod
    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]: ...

    @abstractmethod
    def exclude_writers(self, thread_id: str) -> None:
        """Inside a write transaction: keep this library's other writers out of a thread until it ends."""

    def try_exclude_writers(self, thread_ids: Sequence[str]) -> list[str]:
        """`exclude_writers` for several threads. Returns those locked, and may leave out one that is in use."""
        for thread_id in sorted(thread_ids):
            self.exclude_writers(thread_id)
        return list(thread_ids)

    @abstractmethod
    def rows_of(self, record: CheckpointRecord) -> tuple[Row, list[Row]]:
        """A record's row in `checkpoints`, and its rows in `blobs`."""

    def blobs_at(self, address: Address, versions: Mapping[str, str]) -> dict[str, Serialized]:
        """The blobs of a namespace's channels at these versions."""
        return {}

    def held_inline(self, address: Address, versions: Mapping[str, str]) -> list[tuple[str, tuple[Inline, ...]]]:
        """What the namespace's other checkpoints have at these versions: each channel with a value, or with none."""
        return []

    def numbered_blobs(
        self, thread_id: str, keys: Mapping[int, tuple[str, str, str]], largest: int | None
    ) -> list[Row]:
        """For each namespace, channel and version that has a blob: its number, tag, bytes up to `largest`, and size."""
        return []

    def inline_sizes(self, thread_id: str) -> dict[str, int]:
        """The bytes of the values that a thread's checkpoints hold beside their blobs, by channel."""
        return {}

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
        """Matches among the next `limit` candidates, newest first, and where to go on from, if anywhere."""
        params, forms = query._asdict(), []
        for at, (key, value) in enumerate((query.metadata or {}).items()):
            forms.append(len(stored := secrets.stored_forms(key, value)))
            params |= {f"json{at}_{n}": json_codec.render({key: form}).decode() for n, form in enumerate(stored)}
        if after is not None:
            params |= {"thread": after.thread_id, "ns": after.namespace, "id": after.checkpoint_id}
        given = tuple(part is not None for part in query)
        rows = self.conn.run(_addresses, given, after is not None, tuple(forms), limit=limit, **params)
        # SQLite has no containment, and its JSON functions reject the NaN that the official saver writes.
        found = [row[:3] for row in rows if len(row) == 3 or _matches(metadata_of(row[3]), query.metadata or {})]
        return list(map(Address._make, found)), Address._make(rows[-1][:3]) if len(rows) == limit else None
