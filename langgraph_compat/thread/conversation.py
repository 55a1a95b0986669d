"""A page of a checkpoint's conversation in plain JSON, with when each message was made and where to fork it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langgraph_compat.thread import reviews
from langgraph_compat.thread.branch import Branch, Held
from langgraph_compat.thread.compaction import Whole
from langgraph_compat.thread.messages import MESSAGES, MessageEntry, channel_in, entries_at, flattened
from langgraph_compat.thread.thread import UNREADABLE, NotFoundError, Thread, as_plain
from langgraph_compat.wire.records import CheckpointRecord
from langgraph_compat.wire.triggers import NULL_TASK

_STRUCTURED = "structured_response"


def branch_to(thread: Thread, record: CheckpointRecord, current: list[MessageEntry], channel: str = MESSAGES) -> Branch:
    return Branch(thread, record.address, channel_in(thread, record, channel), current)


def _output_tools(thread: Thread, record: CheckpointRecord, entries: list[MessageEntry]) -> set[str]:
    """The name of the tool by which the model gave the state's structured response, if that ended the run."""
    stored = thread.checkpoint(record.checkpoint).channel_values
    if _STRUCTURED not in stored or not entries or all(m["role"] != "tool" for m in entries[-1].messages):
        return set()
    structured = None
    with suppress(*UNREADABLE):  # a pickled response does not keep the messages from being read
        structured = as_plain(thread.raw(_STRUCTURED, stored[_STRUCTURED]))
    if not isinstance(structured, dict):
        return set()
    calls: Any = next((m["tool_calls"] for m in flattened(reversed(entries)) if m["role"] == "assistant"), [])
    fitting = [call for call in calls if isinstance(call["args"], dict) and call["args"].keys() <= structured.keys()]
    # An ordinary call beside it can have some of the same arguments, or none.
    return {call["name"] for call in sorted(fitting, key=lambda call: len(call["args"]))[-1:]}


def _is_aside(held: Held, result: bool = True) -> bool:
    """Whether it is hidden or, with `result`, a tool's result."""
    return all(message["hidden"] or (result and message["role"] == "tool") for message in held.entry.messages)


def _window(whole: Whole, full: bool, before: str | None, limit: int | None) -> tuple[list[Held], int, int]:
    """Enough of the conversation for a page, with the page's start and end in it."""
    while True:
        found = [held for held in whole.held if held.entry.id or held.entry.messages]
        cursors = {held.entry.id: at for at, held in enumerate(found)}
        cursors |= {_cursor(held, at): at for at, held in enumerate(found)}
        end = len(found) if before is None else cursors.get(before, 0)
        start = 0 if limit is None else max(0, end - limit)
        # A cursor that counts from the oldest message is right only once all are there.
        is_settled = start > whole.unsettled and all(held.entry.id for held in found[start : end + 1])
        if not full or is_settled or not whole.extend():
            break
    if before is not None and before not in cursors:
        advice = "" if full else " If it was summarized or trimmed, ask for the whole conversation with `full`."
        raise NotFoundError(f"The conversation has no message {before!r}. Give the `cursor` of one of them.{advice}")
    return found, start, end


def _cursor(held: Held, at: int) -> str:
    return held.entry.key or f"#{at}"


def _fork_point(branch: Branch, page: Sequence[Held], places: Sequence[int], at: int) -> str | None:
    """The checkpoint before a message's step. None if a run from there would also replace an earlier message."""
    role, earlier = page[at].entry.messages[0]["role"], at - 1
    while earlier >= 0 and _is_aside(page[earlier], role == "tool"):
        earlier -= 1
    if (place := places[at]) <= 0 or (earlier >= 0 and places[earlier] == place):
        return None
    if role != "user" and branch.skips_to(place):  # its request may be in the same step, and trimmed since
        return None
    # An input's own checkpoint holds its message, ready to be applied, so the one before is taken if there is one.
    is_after_a_run = place > 1 and branch.is_input(place - 1) and not branch.skips_to(place - 1)
    return branch.ids[place - 1 - is_after_a_run]


def read(
    thread: Thread,
    record: CheckpointRecord,
    channel: str = MESSAGES,
    *,
    pending: bool = True,
    full: bool = False,
    before: str | None = None,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """The last `limit` messages before the cursor `before`, oldest first. `pending` is as for `entries_at`."""
    # `get_state` applies a `Command`'s update even at a checkpoint that is named.
    applied = record if pending else replace(record, writes=tuple(w for w in record.writes if w.task_id == NULL_TASK))
    branch = branch_to(thread, record, current := entries_at(thread, applied, channel), channel)
    found, start, end = _window(whole := Whole(branch), full, before, limit)
    # A result needs its call, and a call its results, even if those are on other pages.
    first, last = max(0, start - 1), end
    while first and _is_aside(found[first]):
        first -= 1
    while last < len(found) and _is_aside(found[last]):
        last += 1
    page = found[first:last]
    placed = iter(branch.first_places([held for held in page if held.entry not in whole.times], found))
    places = [-1 if held.entry in whole.times else next(placed) for held in page]
    described = [
        [
            message
            | {
                "cursor": _cursor(held, first + at),
                "compacted": held.until < branch.end,
                "created_at": whole.times[held.entry] if places[at] < 0 else branch.time(places[at]),
                "fork_from": _fork_point(branch, page, places, at),
            }
            for message in held.entry.messages
        ]
        for at, held in enumerate(page)
    ]
    chat = [message for messages in described for message in messages]
    reviews.add(thread, record, branch.ids[max(0, min(places, default=0)) : None if pending else -1], chat)
    # A valid structured response ends the run, so one to which the model replied had failed, whatever its text.
    if names := _output_tools(thread, record, current):
        following = None
        for message in reversed([*chat, *flattened(held.entry for held in found[last : last + 1])]):
            if message["role"] != "tool":
                following = following if message["hidden"] else message["role"]
            elif message["name"] in names and following == "assistant":
                message["outcome"] = "failed"
    return [message for messages in described[start - first : end - first] for message in messages]


def summary_beside(thread: Thread, record: CheckpointRecord) -> tuple[int, Any] | None:
    """A deep agent's summary, which leaves the state whole: how many messages it stands for, and its content."""
    stored = thread.checkpoint(record.checkpoint).channel_values
    for channel in stored.keys() & {"_summarization_event", "_summarizationEvent"}:
        match as_plain(thread.raw(channel, stored[channel])):
            case {"cutoff_index": int(count), "summary_message": {"content": content}} | {
                "cutoffIndex": int(count),
                "summaryMessage": {"content": content},
            }:
                return count, content
    return None
