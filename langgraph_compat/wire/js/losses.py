"""The words for what cannot be carried to the other language, other than a value."""

from collections.abc import Collection, Iterable, Iterator

from langgraph_compat.wire.js.steps import Step
from langgraph_compat.wire.records import Write

OLD_FORMAT = "a checkpoint format older than version 4; run one step with a current LangGraph to update it"
UNKNOWN_INTERRUPT = "an interrupt whose task is not stored, so it cannot be answered by id"
_UNKNOWN_TASK = (
    "a write of a task whose name the rows do not show, so the task would run again; supply the graph, or "
    "the names of its @task and @entrypoint functions"
)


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
