"""rust-langgraph's `Checkpoint` JSON: alone, in its tuple, or in a list of either."""

from typing import Any

from langgraph_compat.exchange.formats.documents import Note
from langgraph_compat.exchange.formats.format import Format
from langgraph_compat.exchange.formats.rust import exporting, importing, shapes
from langgraph_compat.exchange.formats.stored import StoredThread
from langgraph_compat.wire.records import CheckpointRecord


class Rust(Format):
    name = shapes.NAME

    def likeness(self, document: Any) -> int:
        return shapes.likeness(document)

    def check(self, document: Any) -> None:
        shapes.check(document)

    def thread_id(self, document: Any) -> str | None:
        return next(iter(shapes.thread_ids(document)), None)

    def to_thread(self, document: Any, thread_id: str, note: Note) -> list[CheckpointRecord]:
        return importing.to_thread(document, thread_id, note)

    def from_thread(self, thread: StoredThread) -> Any:
        return exporting.from_thread(thread)
