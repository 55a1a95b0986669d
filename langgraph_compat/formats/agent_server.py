"""What Agent Server's API answers for a thread: its state, its history of states, or the thread itself."""

from typing import Any

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.formats import fields
from langgraph_compat.formats.base import Format
from langgraph_compat.formats.fields import Time, record
from langgraph_compat.formats.state import Builder, clamped, pause_losses
from langgraph_compat.formats.validation import FieldError, Note, storable
from langgraph_compat.thread.thread import Thread
from langgraph_compat.transfer.sources.agent_server import with_thread_metadata
from langgraph_compat.transfer.sources.other_tables import checkpoint_id_for
from langgraph_compat.wire import ids, thread_metadata
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import CheckpointRecord
from langgraph_compat.wire.values import MESSAGES, Code, Ext

_Place: Any = record(dict.fromkeys(("thread_id", "checkpoint_ns", "checkpoint_id"), str | None))
_FIELDS = {
    "values": dict,
    "created_at": Time,
    "metadata": dict | None,
    # A state has these.
    "next": list[str] | None,
    "tasks": list[dict[str, Any]] | None,
    "checkpoint": _Place | None,
    "parent_checkpoint": _Place | None,
    # A thread has these.
    "thread_id": str | None,
    "updated_at": Time | None,
    "status": str | None,
}
_Entry: Any = record(_FIELDS)
_CLASSES = {kind: (module, name) for name, (module, kind) in MESSAGES.items()}
# Both servers give a message these fields, which a user's own dict with a `type` and a `content` lacks.
_MESSAGE_MARKS = {"additional_kwargs", "response_metadata"}


def _place(entry: dict[str, Any], part: str, of: str = "checkpoint") -> Any:
    return (entry.get(of) or {}).get(part)


def _time(entry: dict[str, Any]) -> str:
    return str(entry.get("updated_at") or entry["created_at"])


def _checkpoint_id(entry: dict[str, Any]) -> str:
    """The same for each import of the file, so that a second one changes nothing."""
    own = _place(entry, "checkpoint_id")
    return str(own) if own and ids.time_of(own) is not None else checkpoint_id_for(_time(entry), clamped(_time(entry)))


def _entries(document: Any) -> list[dict[str, Any]]:
    """Oldest first."""
    return sorted(document if type(document) is list else [document], key=_checkpoint_id)


def _revived(value: Any) -> Any:
    """The value with LangChain's messages in place of their fields."""
    match value:
        case {"type": str(kind), "content": str() | list()} if kind in _CLASSES and value.keys() & _MESSAGE_MARKS:
            return Ext(Code.PYDANTIC_V2, [*_CLASSES[kind], value, "model_validate_json"])
        case dict():
            return {key: _revived(item) for key, item in value.items()}
    return list(map(_revived, value)) if type(value) is list else value


class AgentServer(Format):
    name = "agent-server"

    def likeness(self, document: Any) -> int:
        entry = document[0] if type(document) is list and document else document
        return len(_FIELDS.keys() & entry) if type(entry) is dict and "values" in entry else 0

    def check(self, document: Any) -> None:
        fields.check(document, list[_Entry] if type(document) is list else _Entry)
        entries = _entries(document)
        if len({self.thread_id(entry) for entry in entries}) != 1 or len(set(map(_checkpoint_id, entries))) < len(
            entries
        ):
            raise FieldError("the list is not the history of one thread, and each thread needs a file of its own")
        if any(_place(entry, "checkpoint_ns") for entry in entries):
            raise FieldError("`checkpoint.checkpoint_ns` names a subgraph, and only a whole thread can be imported")

    def thread_id(self, document: Any) -> str | None:
        entry = _entries(document)[-1]
        return entry.get("thread_id") or _place(entry, "thread_id") or None

    def losses(self, document: Any, thread_id: str) -> Losses:
        latest = _entries(document)[-1]
        is_asking = any(holder.get("interrupts") for holder in (latest, *(latest.get("tasks") or ())))
        losses = pause_losses(thread_id, latest.get("next") or (), is_asking)
        if not losses and (status := latest.get("status")) in ("busy", "interrupted", "error"):
            losses.add("*", f"a run with the status {status!r}, which would not go on; finish it first")
        return losses

    def to_thread(self, document: Any, thread_id: str, note: Note) -> list[CheckpointRecord]:
        note("the API gives no private state keys, and gives objects other than messages as plain JSON")
        builder, positions = Builder(thread_id, self.name), dict[str, int]()
        for entry in (entries := _entries(storable(document, note))):
            parent = positions.get(_place(entry, "checkpoint_id", "parent_checkpoint"))
            positions[checkpoint_id := _checkpoint_id(entry)] = len(positions)
            builder.add(_revived(entry["values"]), clamped(_time(entry)), {}, parent, checkpoint_id)
            given = (entry.get("metadata") or {}).items()
            builder.records[-1].metadata.update(item for item in given if thread_metadata.is_thread_key(item[0]))
        return with_thread_metadata(builder.records, entries[-1].get("metadata") or {})

    def from_thread(self, thread: Thread, note: Note) -> Any:
        raise InvalidInputError(
            "The format agent-server is only imported. To have Agent Server go on with these threads, make the saver "
            "its custom checkpointer."
        )
