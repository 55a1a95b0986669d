"""What differs between databases when a whole thread is read or written, as by copy, export and import.

Before checkpoint format 4, SQLite keeps a checkpoint's Sends in its `pending_sends`, and Postgres keeps them only as
writes of its parent. A record that travels has the first form. It lacks the key if the Sends cannot be read, as
encrypted ones cannot.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from langgraph_compat.db.sql import Row
from langgraph_compat.errors import RefusedError
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.records import TASKS, Checkpoint, CheckpointRecord, Serialized, Value

if TYPE_CHECKING:
    from langgraph_compat.backends.base import Backend
    from langgraph_compat.db.paging import ThreadRows
    from langgraph_compat.transfer.recoding import Recoding

SENDS = "pending_sends"
# Rows by their table's attribute name in `Tables`.
TableRows: TypeAlias = dict[str, list[Row]]
# From a channel and the plain bytes of its value to what is stored.
EncodeValue: TypeAlias = Callable[[str, Serialized], Serialized]
# Records a loss, given the channel and the reason.
Lose: TypeAlias = Callable[[str, str], None]


def with_values_apart(record: CheckpointRecord) -> CheckpointRecord:
    """The record with its checkpoint split into values, unless only the user's serializer can open it."""
    if isinstance(record.checkpoint, Checkpoint):
        return record
    checkpoint = sqlite_document.split(record.checkpoint)
    return CheckpointRecord(record.address, record.parent_id, checkpoint, record.metadata, record.writes)


class BulkReader(ABC):
    """Turns one thread's rows into checkpoints."""

    def __init__(self, rows: "ThreadRows") -> None:
        self.rows = rows

    @abstractmethod
    def checkpoints(self, page: list[Row], split: bool) -> Iterator[Checkpoint | Serialized]:
        """One for each row of the page. Without `split`, a checkpoint that is stored as one value stays one."""

    def parent_sends(self, record: CheckpointRecord) -> list[Serialized]:
        """The Sends of a checkpoint before format 4, if the database keeps them as writes of its parent."""
        return []


class BulkWriter(ABC):
    """Turns one thread's checkpoints into rows. Give each to `shaped`, parents first, and straight on to `rows`."""

    def __init__(self, backend: type["Backend"], recoding: "Recoding", encodes_each_value: bool, lose: Lose) -> None:
        self.backend, self.recoding, self.encodes_each_value, self.lose = backend, recoding, encodes_each_value, lose
        # Whether an encrypted or custom value took a form that the official savers cannot read.
        self.needs_our_saver = False
        self._sends: dict[tuple[str, str | None], list[Serialized]] = {}

    @abstractmethod
    def shaped(self, record: CheckpointRecord, is_js: bool) -> CheckpointRecord:
        """The record as reading it back from this database will give it."""

    @abstractmethod
    def rows(self, record: CheckpointRecord, encode: EncodeValue) -> TableRows:
        """The rows of a shaped record, apart from its writes."""

    def close(self) -> None:  # noqa: B027
        """Free what was kept about the thread's earlier checkpoints."""

    @staticmethod
    @abstractmethod
    def would_split(whole: Checkpoint | Serialized) -> bool:
        """Whether a checkpoint that is stored as one value, and decrypts to `whole`, would be written as several."""

    @staticmethod
    @abstractmethod
    def values_for_js(checkpoint: Checkpoint, lose: Lose) -> dict[str, Value]:
        """Those of the values that this database's LangGraph.js saver can find."""

    @staticmethod
    @abstractmethod
    def placeholder_fields() -> dict[str, Any]:
        """The fields that a translated checkpoint needs so that its values have a place in the stored document."""

    def _inherited_sends(self, record: CheckpointRecord) -> list[Serialized]:
        """The Sends that the parent wrote. This record's own are remembered for its children."""
        _, namespace, checkpoint_id = record.address
        if own := [write.value for write in record.writes if write.channel == TASKS]:
            self._sends[namespace, checkpoint_id] = own
        return self._sends.get((namespace, record.parent_id), [])

    def _refuse_plain_sends(self, record: CheckpointRecord) -> None:
        if isinstance(record.checkpoint, Checkpoint) and record.checkpoint.fields.get(SENDS):
            raise RefusedError(
                f"Thread {record.address.thread_id!r} has the Sends of a format below 4 where the target's serializer "
                "would not cover them. Finish the thread's run, prune it, and copy it again."
            )
