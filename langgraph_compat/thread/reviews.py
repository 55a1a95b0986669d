"""What people decided about tool calls, through LangChain's approval middleware in either language."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from langgraph_compat.thread import tasks
from langgraph_compat.thread.brief import as_json
from langgraph_compat.thread.message_parts import EDIT_NOTICE, outcome_of
from langgraph_compat.thread.messages import MESSAGES, flattened, update_of
from langgraph_compat.thread.tasks import EDITS
from langgraph_compat.thread.thread import Thread, as_plain
from langgraph_compat.wire.records import INTERRUPT, RESUME, CheckpointRecord, Write

Json = dict[str, Any]


def paired(chat: Sequence[Json]) -> list[tuple[Json, Json, Json | None]]:
    """Each call, valid or not, with its message and its result. A result answers the latest call with its id."""
    found, waiting = list[tuple[Json, Json, Json | None]](), dict[str | None, int]()
    for message in chat:
        for call in (*message["tool_calls"], *message["invalid_tool_calls"]):
            waiting[str(call["id"])] = len(found)
            found.append((message, call, None))
        if message["role"] == "tool" and (at := waiting.pop(message["tool_call_id"], None)) is not None:
            found[at] = (*found[at][:2], message)
    return found


def _review(decision: Any) -> Json | None:
    match decision:
        case {"type": "edit", "edited_action": dict(action)} | {"type": "edit", "editedAction": dict(action)}:
            return {"decision": "edit", "executed": {key: action.get(key) for key in ("name", "args")}}
        case {"type": "approve" | "reject" | "respond" as kind}:
            return {"decision": kind, "executed": None}
    return None


def _answered(thread: Thread, writes: list[Write]) -> Iterator[tuple[tuple[str | None, str], Json | None]]:
    """One task's reviews, each by the id of a message that the task wrote and the id of the call."""
    answers = [as_plain(thread.raw(RESUME, write.value)) for write in writes if write.channel == RESUME]
    answer = answers[0][-1] if answers and isinstance(answers[0], list) and answers[0] else None
    updates = [update_of(thread, MESSAGES, write.value) for write in writes if write.channel == MESSAGES]
    written = list(flattened(entry for update in updates for entry in update.entries))
    # Some reviews mark a rejection only by writing an error as the call's result.
    if '"type": "reject"' in as_json(answer):
        for result in (message for message in written if message["status"] == "error"):
            yield (result["id"], result["tool_call_id"]), _review({"type": "reject"})
    for stop in tasks.task_of(thread, None, None, writes).interrupts:
        match stop["value"], answer:
            case {"type": "tool_approval", "tool_call_id": str(call_id)}, _:
                yield (written[-1]["id"] if written else None, call_id), _review(answer)
            case {"action_requests": [*requests]} | {"actionRequests": [*requests]}, {"decisions": [*decisions]}:
                # A batch names its calls by their arguments alone. LangGraph.js writes a call as it was edited.
                calls = [(message["id"], call) for message, call, _ in paired(written)]
                for request, review in zip(requests, map(_review, decisions), strict=False):
                    forms = [form for form in (request, review and review["executed"]) if isinstance(form, dict)]
                    for at, (message_id, call) in enumerate(calls):
                        if any((form.get("name"), form.get("args")) == (call["name"], call["args"]) for form in forms):
                            yield (message_id, call["id"]), review
                            del calls[at]
                            break


def _in_result(result: Json) -> Json:
    executed = None
    if result["decision"] == "edit" and (notice := EDIT_NOTICE.match(result["text"])):
        with suppress(ValueError):
            executed = {"name": notice[1], "args": json.loads(notice[2], parse_constant=str)}
    return {"decision": result["decision"], "executed": executed}


def add(thread: Thread, record: CheckpointRecord, checkpoint_ids: Sequence[str], chat: Sequence[Json]) -> None:
    """Give each call its review and each result its tool's name. The answers are stored at `checkpoint_ids`."""
    if not (calls := paired(chat)):
        return
    namespace, reviews = record.address.namespace, dict[tuple[str | None, str], Json | None]()
    for checkpoint_id in [name for name, found in thread.writes(namespace, checkpoint_ids, [RESUME]) if found]:
        [(_, writes)] = thread.writes(namespace, [checkpoint_id], [INTERRUPT, RESUME, MESSAGES])
        for own in tasks.by_task(writes).values():
            reviews.update(_answered(thread, own))
    # With durability="exit" no answer is stored, but the state has the latest edits.
    stored = thread.checkpoint(record.checkpoint).channel_values
    edits = as_plain(thread.raw(EDITS, stored[EDITS])) if EDITS in stored else None
    for message, call, result in calls:
        call_id = str(call["id"])
        review = reviews.get((message["id"], call_id)) or reviews.get(((result and result["id"]) or None, call_id))
        if review is None and message is calls[-1][0] and isinstance(edits, dict):
            review = _review({"type": "edit", "edited_action": edits.get(call_id)})
        # A checkpoint keeps only the last answer that it got, so the result's own mark wins.
        if result and result["decision"] and (review is None or review["decision"] != result["decision"]):
            review = _in_result(result)
        if review:
            message["reviews"] = message["reviews"] | {call_id: review}
        if result:
            decision = review and review["decision"]
            result |= {"name": result["name"] or call["name"], "decision": decision, "rejected": decision == "reject"}
            result["outcome"] = outcome_of(result)
