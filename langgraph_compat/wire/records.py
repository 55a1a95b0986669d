"""The records in which a thread travels. Their values are still bytes, so they need no user class."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

LayoutName: TypeAlias = Literal["python", "js", "compact"]
Version: TypeAlias = str | int | float
Metadata: TypeAlias = dict[str, Any]
PieceId: TypeAlias = bytes

TASKS = "__pregel_tasks"
ERROR = "__error__"
INTERRUPT = "__interrupt__"
RESUME = "__resume__"
# Fixed positions keep these writes apart from a task's ordinary ones, which count from 0.
SPECIAL_WRITE_INDEX = {ERROR: -1, "__scheduled__": -2, INTERRUPT: -3, RESUME: -4}
# A task with any other write has finished, although its interrupt or error stays stored.
UNFINISHED_WRITES = (ERROR, "__error_source_node__", INTERRUPT, RESUME)
# The metadata key that lists the channels whose value is rebuilt from ancestors' writes.
DELTA_COUNTERS = "counters_since_delta_snapshot"
# The metadata key that marks a run's checkpoint in a thread that `copy_thread` made. Reads leave it out.
COPIED = "compat_copied_1"
# In metadata: its `run_id` is from `config["run_id"]`, which the official savers do not store, so reads leave it out.
CONFIG_RUN = "compat_config_run_1"
# The metadata key that lists the secrets that `keep_metadata` left readable. Reads leave it out.
KEPT = "compat_kept_1"
# The metadata key of a checkpoint whose state a prune took out. It has, for each DeltaChannel whose history the stub
# holds as writes, the count of updates that those stand for.
STUB = "compat_stub_1"
# The metadata key under which a root checkpoint has its thread's own metadata, title and pin. Reads leave it out.
THREAD = "compat_thread_1"
OWN_MARKS = frozenset([COPIED, CONFIG_RUN, KEPT, THREAD])
# The metadata key of a stub that holds summarized or trimmed messages, and the channel of its one write. Its value
# is the id of the checkpoint whose conversation they belong to.
CONVERSATION = "compat_conversation_1"
# Channels that LangGraph clears at almost every step.
TRIGGERS = ("branch:", "start:", "__start__")


class Serialized(NamedTuple):
    """A value as a serializer wrote it."""

    tag: str
    data: bytes


# Postgres keeps primitives inside the checkpoint's JSON, where no serializer sees them.
Inline: TypeAlias = bool | int | float | str | None
Value: TypeAlias = Serialized | Inline


class Address(NamedTuple):
    """Where a checkpoint lives. The namespace is empty for a root graph."""

    thread_id: str
    namespace: str
    checkpoint_id: str

    def __str__(self) -> str:
        inside = f", namespace {self.namespace!r}" if self.namespace else ""
        return f"thread {self.thread_id!r}{inside}, checkpoint {self.checkpoint_id!r}"


class BlobKey(NamedTuple):
    """Within a thread, the row in which Postgres keeps one version of a channel."""

    namespace: str
    channel: str
    version: str


class Query(NamedTuple):
    """Which checkpoints to list. None matches any."""

    thread_id: str | None = None
    namespace: str | None = None
    checkpoint_id: str | None = None
    before: str | None = None
    metadata: Metadata | None = None


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """LangGraph's checkpoint with each channel's value kept apart.

    `fields` has every stored key in its stored order, unknown ones included. Its `channel_values`
    entry, if any, is None and only marks the key's place.
    """

    fields: dict[str, Any]
    channel_values: dict[str, Value]

    @property
    def v(self) -> int:
        return int(self.fields.get("v", 1))

    @property
    def id(self) -> str:
        return str(self.fields["id"])

    @property
    def ts(self) -> str:
        return str(self.fields.get("ts", ""))

    @property
    def channel_versions(self) -> dict[str, Version]:
        return self.fields.get("channel_versions") or {}

    @property
    def versions_seen(self) -> dict[str, dict[str, Version]]:
        return self.fields.get("versions_seen") or {}


class Write(NamedTuple):
    """One output of one task, pending until the next checkpoint applies it."""

    task_path: str
    task_id: str
    idx: int
    channel: str
    value: Serialized


@dataclass(frozen=True, slots=True)
class CheckpointRecord:
    """A checkpoint with its lineage, and its pending writes in the order that they are applied.

    `checkpoint` is a `Serialized` where it was serialized whole, as on SQLite; see `wire.sqlite_document`.
    """

    address: Address
    parent_id: str | None
    checkpoint: Checkpoint | Serialized
    metadata: Metadata
    writes: tuple[Write, ...] = ()


@dataclass(frozen=True, slots=True)
class LooseWrites:
    """Writes whose checkpoint is not stored. They can arrive first, so they are not garbage."""

    address: Address
    writes: tuple[Write, ...]


class Transcript(NamedTuple):
    """An append-only list of messages. A fork shares its parent's entries up to `fork_seq`."""

    thread_id: str
    namespace: str
    transcript_id: str
    parent_transcript_id: str | None
    fork_seq: int | None


class TranscriptEntry(NamedTuple):
    thread_id: str
    namespace: str
    transcript_id: str
    seq: int
    message_id: str
    value: Serialized


ThreadItem: TypeAlias = CheckpointRecord | LooseWrites | Transcript | TranscriptEntry
# Gives a thread's items, and the same ones each time.
Read: TypeAlias = Callable[[], Iterable[ThreadItem]]


def updates_in(metadata: Metadata, channel: str) -> int:
    """How many writes LangGraph counted for a delta channel since its last snapshot."""
    match metadata.get(DELTA_COUNTERS):
        case dict(counters) if isinstance(counted := counters.get(channel), list | tuple) and counted:
            return counted[0] if isinstance(counted[0], int) else 0
    return 0


def values_in(item: CheckpointRecord | LooseWrites) -> Iterator[tuple[str, Value]]:
    """Each channel value that is kept apart, then each write's value, with its channel."""
    if isinstance(item, CheckpointRecord) and isinstance(item.checkpoint, Checkpoint):
        yield from item.checkpoint.channel_values.items()
    for write in item.writes:
        yield write.channel, write.value


def with_values(record: CheckpointRecord, change: Callable[[str, Serialized], Serialized]) -> CheckpointRecord:
    """The record with `change(channel, value)` in place of each serialized value that is kept apart."""
    checkpoint = record.checkpoint
    if isinstance(checkpoint, Checkpoint):
        values = checkpoint.channel_values.items()
        changed = {name: change(name, value) if isinstance(value, Serialized) else value for name, value in values}
        checkpoint = Checkpoint(checkpoint.fields, changed)
    writes = tuple(write._replace(value=change(write.channel, write.value)) for write in record.writes)
    return CheckpointRecord(record.address, record.parent_id, checkpoint, record.metadata, writes)


def parents_of(metadata: Metadata) -> dict[str, str]:
    """For a subgraph's checkpoint: the checkpoint of each enclosing graph, by namespace."""
    parents = metadata.get("parents")
    return parents if isinstance(parents, dict) else {}


class Cipher(Protocol):
    def encrypt(self, plaintext: bytes) -> tuple[str, bytes]: ...
    def decrypt(self, ciphername: str, ciphertext: bytes) -> bytes: ...


def encrypted(plain: Serialized, cipher: Cipher | None) -> Serialized:
    """As LangGraph's `EncryptedSerializer` stores it."""
    if cipher is None:
        return plain
    name, data = cipher.encrypt(plain.data)
    return Serialized(f"{plain.tag}+{name}", data)
