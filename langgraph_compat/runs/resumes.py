"""Refusals that keep an answer from being dropped, or from going to another question than the one that it was for."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple

from langgraph_compat.errors import RefusedError, ThreadBusyError
from langgraph_compat.wire.records import INTERRUPT, TASKS, UNFINISHED_WRITES
from langgraph_compat.wire.triggers import BRANCH_PREFIX, INTERRUPT_ID
from langgraph_compat.wire.values import JOIN_PREFIX


class Pause(NamedTuple):
    """Where a thread stands. Each dict has the text of interrupts, by their ids."""

    checkpoint_id: str | None
    waiting: dict[str, str]
    answered: dict[str, str]


def pause_of(found: CheckpointTuple | None) -> Pause:
    writes = (found and found.pending_writes) or ()
    finished = {task_id for task_id, channel, _ in writes if channel not in UNFINISHED_WRITES}
    pause = Pause(found.checkpoint["id"] if found else None, {}, {})
    for task_id, channel, value in writes:
        for one in (value if isinstance(value, Sequence) else [value]) if channel == INTERRUPT else ():
            (pause.answered if task_id in finished else pause.waiting)[getattr(one, "id", "")] = repr(one)
    return pause


def ids_in(answer: Any) -> list[str]:
    """The interrupts that an answer names. LangGraph takes any other dict for the answer itself."""
    is_by_id = isinstance(answer, dict) and all(isinstance(key, str) and INTERRUPT_ID.fullmatch(key) for key in answer)
    return list(answer) if is_by_id else []


def check_unchanged(thread_id: str, answer: Any, before: Pause, now: Pause, was_overtaken: bool) -> None:
    """For a resume or an update that had to wait. An answer by id needs only its own questions to be the same."""
    if named := ids_in(answer):
        is_same = all(name in now.waiting and before.waiting.get(name) in (None, now.waiting[name]) for name in named)
    else:
        is_same = before[:2] == now[:2] and not was_overtaken
    if not is_same:
        raise ThreadBusyError(
            f"Another run has gone on with thread {thread_id!r} while this call waited, so the state that it was meant "
            "for is past. Nothing was run or stored. Read the thread again."
        )


def check_ids(thread_id: str, answer: Any, found: CheckpointTuple | None, is_replay: bool) -> None:
    """LangGraph drops an answer to an interrupt that is not waiting. A replay asks an answered one again."""
    if not (named := ids_in(answer)):
        return
    pause = pause_of(found)
    unknown = [name for name in named if name not in pause.waiting and name not in pause.answered]
    if unknown or not (is_replay or pause.waiting.keys() & named):
        waiting = ", ".join(map(repr, pause.waiting)) or "none"
        raise RefusedError(
            f"Thread {thread_id!r} is not waiting for an answer to the interrupt {(unknown or named)[0]!r}, so nothing "
            f"was run. It may have been answered already. The interrupts that wait are: {waiting}."
        )


def due_nodes(checkpoint: Mapping[str, Any]) -> list[str]:
    values = checkpoint["channel_values"]
    due = [name.removeprefix(BRANCH_PREFIX) for name in values if name.startswith(BRANCH_PREFIX)]
    due += [send.node for send in values.get(TASKS) or () if hasattr(send, "node")]
    for name, seen in values.items():
        # The channel "join:a+b:c" has the sources that have finished. For a deferred node, they are paired with a flag.
        if name.startswith(JOIN_PREFIX) and seen and isinstance(seen, set | list | tuple):
            sources, _, node = name.removeprefix(JOIN_PREFIX).rpartition(":")
            first, *others = seen
            finished = first if others in ([True], [False]) else seen
            due += [node] if set(finished) == set(sources.split("+")) else []
    return due


def check_nodes(thread_id: str, due: Iterable[str], nodes: Container[str]) -> None:
    """LangGraph ends a run whose next node it does not know, as if the work were done."""
    for name in due:
        if name not in nodes:
            raise RefusedError(
                f"Thread {thread_id!r} is paused at the node {name!r}, which this graph does not have, so nothing was "
                "run. Resume it with the graph that paused it, or rename the node in the stored thread with "
                "`copy_threads(db, db, renames=Renames(nodes=...))`."
            )
