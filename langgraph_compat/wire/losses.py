"""What cannot be carried to the other language, and the words for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph_compat.errors import RefusedError

OLD_FORMAT = "a checkpoint format older than version 4; run one step with a current LangGraph to update it"
UNKNOWN_INTERRUPT = "an interrupt whose task is not stored, so it cannot be answered by id"
PENDING_UPDATE = "a Command(update=...) whose step has not finished, which JS would drop on the next resume"
_SHOWN = 20


class Loss(NamedTuple):
    """Something in a channel that does not cross unchanged."""

    thread_id: str
    channel: str
    reason: str

    def __str__(self) -> str:
        return f"thread {self.thread_id!r}, channel {self.channel!r}: {self.reason}"


class Losses:
    """The distinct losses of one thread, in the order found."""

    def __init__(self, thread_id: str) -> None:
        self.thread_id = thread_id
        self._found: dict[Loss, None] = {}

    def add(self, channel: str, reason: str) -> None:
        self._found[Loss(self.thread_id, channel, reason)] = None

    def __iter__(self) -> Iterator[Loss]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def refusal(self, reader: str, remedy: str) -> RefusedError:
        lines = [f"  {loss}" for loss in self][:_SHOWN]
        if len(self) > _SHOWN:
            lines.append(f"  and {len(self) - _SHOWN} more")
        error = RefusedError("\n".join([f"This would not reach {reader} unchanged:", *lines, remedy]))
        error.thread_id = self.thread_id
        return error


class InterruptChange(NamedTuple):
    """A pending interrupt's id before and after. An answer sent to the old id is ignored."""

    thread_id: str
    old_id: str
    new_id: str


@dataclass
class TranslationReport:
    """Filled as each thread is translated. `losses` lists only those that were accepted."""

    interrupts: list[InterruptChange] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    is_renamed: bool = False
    # Of the entries of `Renames`, those that the thread has: the kind, such as "nodes", and the old name.
    used_renames: set[tuple[str, str]] = field(default_factory=set)


class Translation(NamedTuple):
    """How a thread is to cross between languages."""

    # A graph, `Hints`, or None.
    hints: Any
    accept_loss: bool
    report: TranslationReport
