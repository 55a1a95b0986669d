"""Messages arranged for reading: each tool call with its result, and an interrupt with the calls that it asks about."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from langgraph_compat.thread.message_parts import EDIT_NOTICE, NO_RESULT
from langgraph_compat.thread.tasks import RunState, Task

Message = dict[str, Any]

# A message's text and its tool calls are shown in their own places.
_SHOWN_BLOCKS = ("text", "tool_use", "tool_call", "function_call")
_LONGEST_NOTICE = 100_000


@dataclass
class Call:
    id: str | None
    name: Any
    args: Any
    result: Message | None = None
    # Without a result: what its task raised, or whether it waits for an answer.
    error: str | None = None
    is_waiting: bool = False

    @property
    def outcome(self) -> tuple[str, str]:
        """A label for the call's outcome, and the status whose colour the label has."""
        if self.result is None or NO_RESULT.match(text := self.result["text"]):
            if self.is_waiting:
                return "Waiting", "interrupted"
            return ("Raised", "failed") if self.error else ("No result", "neutral")
        if self.result["rejected"]:
            return "Rejected", "neutral"
        edited = "Edited · " if EDIT_NOTICE.match(text[:_LONGEST_NOTICE]) else ""
        return (f"{edited}Error", "failed") if self.result["status"] == "error" else (f"{edited}Done", "finished")


@dataclass
class Turn:
    index: int
    message: Message
    calls: list[Call] = field(default_factory=list)


def turns_of(messages: list[Message], pending: RunState, abandoned: Iterable[Task] = ()) -> list[Turn]:
    """The messages, with each tool result under its call if that is among them. `abandoned` tasks give errors."""
    turns: list[Turn] = []
    # Some providers number calls afresh in each message, so a result belongs to the latest with its id.
    unanswered: dict[str | None, Call] = {}
    for index, message in enumerate(messages):
        if message["role"] == "tool" and (call := unanswered.pop(str(message.get("tool_call_id")), None)):
            call.result = message
            continue
        calls = [Call(str(call["id"]), call["name"], call["args"]) for call in message.get("tool_calls") or ()]
        unanswered.update((call.id, call) for call in calls)
        turns.append(Turn(index, message, calls))
    raised = {str(call["id"]): task.error for task in abandoned if not task.finished for call in task.calls}
    for call in (call for turn in turns for call in turn.calls):
        if call.result is None or NO_RESULT.match(call.result["text"]):
            call.error = raised.get(str(call.id))
    errors = {stop["task_id"]: stop["message"] for stop in pending.errors}
    waiting = {stop["task_id"] for stop in pending.interrupts}
    for task in pending.tasks:
        for call in filter(None, (unanswered.get(str(call["id"])) for call in task.calls)):
            call.error, call.is_waiting = errors.get(task.id), task.id in waiting
    # A batch of approvals names its calls by their arguments alone.
    asked = [(c.name, c.args) for i in pending.interrupts for c in approvals(i["value"])]
    for call in turns[-1].calls if turns else ():
        call.is_waiting |= call.result is None and (call.name, call.args) in asked
    return turns


def approvals(value: Any) -> list[Call]:
    """The calls in a request of LangChain's human-in-the-loop middleware, in Python or JS. Empty for other values."""
    match value:
        case {"action_requests": list(requests)} | {"actionRequests": list(requests)}:
            pass
        case {"type": "tool_approval"}:
            requests = [value]
        case _:
            return []
    if not all(isinstance(request, dict) and {"name", "args"} <= request.keys() for request in requests):
        return []
    return [Call(None, request["name"], request["args"]) for request in requests]


def other_blocks(message: Message) -> list[tuple[str, Any]]:
    """Each part of the content that is not text or a call, such as reasoning or an image, with its kind."""
    blocks = []
    for block in message["content"] if isinstance(message["content"], list) else ():
        kind = str(block.get("type", "data")) if isinstance(block, dict) else "data"
        if not isinstance(block, str) and kind not in _SHOWN_BLOCKS:
            is_prose = kind in ("thinking", "reasoning") and isinstance(block.get(kind), str)
            blocks.append((kind, block[kind] if is_prose else block))
    return blocks
