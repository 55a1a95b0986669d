"""What a copy asks of a source that is not a database with LangGraph's usual tables."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import ThreadItem


@dataclass
class SourceThread:
    # In the order of `read_thread`. Empty if the source has no such thread.
    items: list[ThreadItem]
    # What would make the copy behave differently from the source. It needs `accept_loss`.
    losses: Losses
    # What the source does not hold or cannot give, as phrases that name no thread.
    notes: list[str] = field(default_factory=list)


class Source(ABC):
    # Names the source in messages.
    description: str

    @abstractmethod
    def thread_ids(self) -> Iterable[str]: ...

    @abstractmethod
    def has_thread(self, thread_id: str) -> bool: ...

    @abstractmethod
    def read(self, thread_id: str) -> SourceThread:
        """Raises `RefusedError`, `DamagedDataError` or `SerializationError` for a fault of this thread alone."""
