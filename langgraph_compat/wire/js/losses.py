"""What cannot be carried to the other language, and the words for it."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from langgraph_compat.errors import RefusedError
from langgraph_compat.wire.js.steps import Step
from langgraph_compat.wire.records import Write

OLD_FORMAT = "a checkpoint format older than version 4; run one step with a current LangGraph to update it"
UNKNOWN_INTERRUPT = "an interrupt whose task is not stored, so it cannot be answered by id"
PENDING_UPDATE = "a Command(update=...) whose step has not finished, which JS would drop on the next resume"
_UNKNOWN_TASK = (
    "a write of a task whose name the rows do not show, so the task would run again; supply the graph, or "
    "the names of its @task and @entrypoint functions"
)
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
        return RefusedError("\n".join([f"This would not reach {reader} unchanged:", *lines, remedy]))


def task_losses(step: Step, writes: Iterable[Write], unknown: Collection[str]) -> Iterator[tuple[str, str]]:
    """The channel and the reason for each write of the `unknown` tasks."""
    for write in writes:
        if write.task_id not in unknown:
            continue
        if task := step.known(write.task_id):
            yield (
                write.channel,
                f"a write of node {task.name!r}, which several joins triggered at once; supply those joins "
                "in the order that the JS graph adds them",
            )
        else:
            yield write.channel, _UNKNOWN_TASK
