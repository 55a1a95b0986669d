"""The rows that we add to a JS thread. LangGraph.js passes over writes of tasks that it does not know."""

import re
from collections.abc import Collection, Iterable

from langgraph_compat.wire import codec
from langgraph_compat.wire.js.tasks import NULL_TASK, Task
from langgraph_compat.wire.records import Stored, Write

# Where a subgraph's rows wait, under their Python names, for the checkpoint that gives their JS names.
UNPLACED = "__unplaced__|"
_NOTE_CHANNEL = "__python_task_id__"
_RANKED = re.compile(r"order-\d{6}-(.+)", re.DOTALL)
_PLACEHOLDER = ("__no_writes__", Stored("json", b"null"))


def id_note(task: Task) -> Write:
    """Keeps a Python task id that the rows cannot give, as it hashes a join that was never written."""
    value = codec.dump("json", [task.name, task.id.python])
    return Write("", f"note-{task.id.js}", 0, _NOTE_CHANNEL, value)


def is_note(write: Write) -> bool:
    return write.channel == _NOTE_CHANNEL


def noted_ids(writes: Iterable[Write]) -> dict[str, str]:
    noted = {}
    for write in filter(is_note, writes):
        match codec.load(write.value):
            case [str(node), str(task_id)]:
                noted[node] = task_id
    return noted


def in_apply_order(writes: Iterable[Write]) -> tuple[Write, ...]:
    return tuple(sorted(writes, key=lambda write: (write.task_path, write.task_id, write.idx)))


def ranked(writes: tuple[Write, ...], channels: Collection[str]) -> tuple[Write, ...]:
    """A finished step's writes, with those to delta `channels` under ids that sort in the right order.

    The JS SQLite saver replays writes by task id and not by task path, which shuffles parallel ones. A
    placeholder keeps each moved row's key, so that a task which runs again still cannot write twice.
    """
    moved = in_apply_order(write for write in writes if write.channel in channels and write.task_id != NULL_TASK)
    by_channel: dict[str, list[str]] = {}
    for write in moved:
        by_channel.setdefault(write.channel, []).append(write.task_id)
    if all(ids == sorted(ids) for ids in by_channel.values()):
        return writes
    ranks = {task_id: rank for rank, task_id in enumerate(dict.fromkeys(write.task_id for write in moved))}
    keys = {(write.task_id, write.idx) for write in moved}
    return in_apply_order(
        [
            *(write for write in writes if (write.task_id, write.idx) not in keys),
            *(Write(*write[:3], *_PLACEHOLDER) for write in moved),
            *(write._replace(task_id=f"order-{ranks[write.task_id]:06d}-{write.task_id}") for write in moved),
        ]
    )


def ranked_channels(writes: Iterable[Write]) -> set[str]:
    return {write.channel for write in writes if _RANKED.fullmatch(write.task_id)}


def unranked(writes: tuple[Write, ...]) -> tuple[Write, ...]:
    restored = {
        (found[1], write.idx): write._replace(task_id=found[1])
        for write in writes
        if (found := _RANKED.fullmatch(write.task_id))
    }
    if not restored:
        return writes
    rest = {(write.task_id, write.idx): write for write in writes if not _RANKED.fullmatch(write.task_id)}
    return in_apply_order((rest | restored).values())
