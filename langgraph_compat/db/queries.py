"""What the row operations take and return. Each dialect implements them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import or_, select, tuple_

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects.base import Expression, Row
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, LockLostError
from langgraph_compat.wire import json_codec, secrets
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    Address,
    Checkpoint,
    CheckpointRecord,
    Inline,
    Metadata,
    PieceId,
    Serialized,
    Value,
    Write,
    updates_in,
)

# The metadata key of a checkpoint whose state a prune took out. It has, for each DeltaChannel whose history the stub
# holds as writes, the count of updates that those stand for.
STUB = "compat_stub_1"
# Channels that LangGraph clears at almost every step.
TRIGGERS = ("branch:", "start:", "__start__")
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


class Ancestor(NamedTuple):
    """One step of the walk from a checkpoint towards a channel's last stored value."""

    parent_id: str | None
    # Empty, or the channel's value at this checkpoint.
    seed: tuple[Value, ...]
    writes: list[Write]
    metadata: bytes | str | None


class ChannelHistory(NamedTuple):
    """A channel's last stored value, if any, and the writes since, oldest first."""

    seed: tuple[Value, ...]
    writes: list[Write]


class Doubtful(ChannelHistory):
    """A history that passed a link at which `skips_history` holds."""


def in_order(writes: Sequence[Write]) -> tuple[Write, ...]:
    """Sorted here, since a database's collation would order task paths differently from LangGraph."""
    return tuple(sorted(writes)) if len(writes) > 1 else tuple(writes)


def write_of(task_path: str, task_id: str, idx: int, channel: str, tag: str, data: bytes | str | None) -> Write:
    return Write(task_path, task_id, idx, channel, serialized_of(tag, data))


def serialized_of(tag: str | None, data: bytes | str | None) -> Serialized:
    # SQLite keeps whatever type it was given, and LangGraph.js has given it text.
    return Serialized(tag or "", data if isinstance(data, bytes) else (data or "").encode())


def metadata_of(document: bytes | str | None) -> Metadata:
    metadata = None if document is None else json_codec.parse(document)
    if not isinstance(metadata, dict | None):
        raise DamagedDataError("A checkpoint's metadata is not a JSON object. Restore the row from a backup.")
    return metadata or {}


def write_rows(address: Address, writes: Sequence[Write]) -> list[Row]:
    return [(*address, *write[:4], *write.value) for write in writes]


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


def _cut(address: Address, channel: str, source: str) -> DamagedDataError:
    return DamagedDataError(
        f"Channel {channel!r} of {address} is built from the writes of {source}. Restore the thread from a backup."
    )


def counters_in(metadata: Metadata, channel: str) -> tuple[int, int]:
    """LangGraph's counts since a DeltaChannel's last snapshot: the steps that wrote it, and all steps."""
    match metadata.get(DELTA_COUNTERS):
        case dict(counters):
            match counters.get(channel):
                case [int(updates), int(steps)]:
                    return updates, steps
    return 0, 0


def _was_never_written(metadata: Metadata, channel: str) -> bool:
    """LangGraph's count of steps starts again at a snapshot, so one that covers the whole thread rules any out."""
    return isinstance(step := metadata.get("step"), int) and counters_in(metadata, channel) == (0, step + 2)


def _step_of(task_id: str) -> str:
    """The tasks of a checkpoint's own step share one answer. Those of `durability="exit"` name their step."""
    if task_id.startswith("ffffffff-"):
        return task_id if task_id.startswith("ffffffff-ffff") else task_id[:18]
    return task_id[:8] if task_id.startswith(("0000", "-")) else ""


def skips_history(child: Metadata, parent: Metadata | None, writers: Iterable[str], channel: str) -> bool:
    """Whether the counters show a snapshot or a write between the two that the parent does not hold."""
    step, before = child.get("step"), -2 if parent is None else parent.get("step")
    if not (isinstance(step, int) and isinstance(before, int)) or step - before < 2:
        return False
    (updates, steps), (earlier_updates, earlier_steps) = counters_in(child, channel), counters_in(parent or {}, channel)
    # A copy has the counters of its original, and the next step number.
    if steps < step - before and steps - earlier_steps < step - before - (child.get("source") == "fork"):
        return True
    if isinstance(folded := (parent or {}).get(STUB), dict) and isinstance(folded.get(channel), int):
        earlier_updates = folded[channel] - 1
    return updates - earlier_updates > len(set(map(_step_of, writers)))


def follow(address: Address, channel: str, step: Callable[[str], Ancestor | None]) -> ChannelHistory:
    """Collect a channel's history by stepping from a checkpoint's parent to its last stored value."""
    walked: dict[str, Ancestor] = {}
    last = step(address.checkpoint_id)
    metadata, is_doubtful = metadata_of(last and last.metadata), False
    while last is not None:
        parent_id, updates = last.parent_id, updates_in(metadata, channel)
        if parent_id == address.checkpoint_id or parent_id in walked:
            if _was_never_written(metadata, channel):
                break
            raise _cut(address, channel, f"its ancestors, but checkpoint {parent_id!r} is stored as its own ancestor")
        if parent_id is None or (parent := step(parent_id)) is None:
            if updates:
                source = "an ancestor" if parent_id is None else f"checkpoint {parent_id!r}"
                raise _cut(address, channel, f"{source}, which is gone")
            is_doubtful |= STUB not in metadata and skips_history(metadata, None, (), channel)
            break
        earlier = metadata_of(parent.metadata)
        if not parent.writes and updates > updates_in(earlier, channel):
            raise _cut(address, channel, f"checkpoint {parent_id!r}, and they are missing")
        if parent.seed and parent.seed[0] is True and counters_in(metadata, channel) != (0, 0):
            # Postgres's mark for a snapshot, with no blob.
            raise _cut(address, channel, f"checkpoint {parent_id!r}, whose snapshot is missing")
        is_doubtful |= skips_history(metadata, earlier, (write.task_id for write in parent.writes), channel)
        walked[parent_id] = last = parent
        metadata = earlier
        if parent.seed:
            break
    oldest_first = list(reversed(walked.values()))
    writes = [write for ancestor in oldest_first for write in in_order(ancestor.writes)]
    return (Doubtful if is_doubtful else ChannelHistory)(oldest_first[0].seed if oldest_first else (), writes)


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
    if given[-1] and tables.dialect.filters_metadata:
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


class CheckpointQueries(ABC):
    """Reads give values as they are stored. `ThreadReader` resolves them."""

    def __init__(self, conn: Connection) -> None:
        self.conn = conn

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
