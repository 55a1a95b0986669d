"""Messages arranged for reading: each tool call with its result, and an interrupt with the calls that it asks about."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph_compat.thread.history import Step
from langgraph_compat.thread.tasks import RunState

Message = dict[str, Any]

# By a result's `outcome`: a label, and the status whose colour the label has.
_OUTCOMES = {
    "succeeded": ("Done", "finished"),
    "failed": ("Error", "failed"),
    "rejected": ("Rejected", "neutral"),
    "answered by a person": ("Answered by a person", "neutral"),
}
_DECISIONS = {"approve": "Approved · ", "edit": "Edited · "}
# The decisions after which the tool does not run, for a call whose result is not stored yet.
_FINAL = {"reject": "rejected", "respond": "answered by a person"}


@dataclass
class Call:
    id: str | None
    # As it ran, after any edit.
    name: Any
    args: Any
    decision: str | None = None
    # The model's own call, if a reviewer replaced it.
    proposed: "Call | None" = None
    is_invalid: bool = False
    result: Message | None = None
    # Why its arguments do not parse or, without a result, what its task raised.
    error: str | None = None
    is_waiting: bool = False
    # The outcome of a call that ran, and whose result a new input then kept out of the state.
    discarded: str | None = None

    @property
    def has_result(self) -> bool:
        return self.result is not None and self.result["outcome"] in _OUTCOMES

    @property
    def outcome(self) -> tuple[str, str]:
        """A label for the call's review and outcome, and the status whose colour the label has."""
        if self.is_invalid:
            return "Invalid arguments", "failed"
        if known := _OUTCOMES.get(self.result["outcome"] if self.result else _FINAL.get(self.decision or "", "")):
            word, tone = known
        elif known := _OUTCOMES.get(self.discarded or ""):
            word, tone = f"{known[0]}, but its result was discarded", "interrupted"
        elif self.is_waiting:
            word, tone = "Waiting", "interrupted"
        else:
            word, tone = ("Raised", "failed") if self.error else ("No result", "neutral")
        return _DECISIONS.get(self.decision or "", "") + word, tone


@dataclass
class Turn:
    index: int
    message: Message
    calls: list[Call]
    # "summarized" or "trimmed", if the messages before this one left the state there.
    cut: str | None
    # A deep agent's summary, which the model gets in place of the messages before this one.
    summary: Any = None

    @property
    def parts(self) -> list[Call | dict[str, Any]]:
        """The message's blocks in order, with each call in its place, or else at the end."""
        rest, found = list(self.calls), list[Call | dict[str, Any]]()
        for block in self.message["blocks"]:
            if block["type"] != "tool_call":
                found.append(block)
            elif (at := next((at for at, call in enumerate(rest) if call.id == block["id"]), None)) is not None:
                found.append(rest.pop(at))
        return [*found, *rest]


def _calls_of(message: Message) -> Iterator[Call]:
    for asked in message["tool_calls"]:
        call = Call(str(asked["id"]), asked["name"], asked["args"])
        review = message["reviews"].get(call.id, {})
        if (ran := review.get("executed")) and (ran["name"], ran["args"]) != (call.name, call.args):
            call = Call(call.id, ran["name"], ran["args"], proposed=call)
        call.decision = review.get("decision")
        yield call
    for asked in message["invalid_tool_calls"]:
        yield Call(str(asked["id"]), asked["name"], asked["args"], is_invalid=True, error=asked["error"])


def _cut_at(messages: list[Message], index: int) -> str | None:
    if messages[index]["summary"]:
        return "summarized"
    is_first_kept = index and messages[index - 1]["compacted"] and not messages[index]["compacted"]
    return "trimmed" if is_first_kept else None


def turns_of(messages: list[Message], pending: RunState, abandoned: Sequence[Step]) -> list[Turn]:
    """The messages, with each tool result under its call if that is among them. `abandoned` steps tell the rest."""
    turns: list[Turn] = []
    # Some providers number calls afresh in each message, so a result belongs to the latest with its id.
    unanswered: dict[str | None, Call] = {}
    for index, message in enumerate(messages):
        if message["role"] == "tool" and (call := unanswered.pop(str(message.get("tool_call_id")), None)):
            call.result = message
            continue
        calls = list(_calls_of(message))
        unanswered.update((call.id, call) for call in calls)
        turns.append(Turn(index, message, calls, _cut_at(messages, index)))
    stopped = [task for step in abandoned for task in step.stopped if not task.finished]
    raised = {str(call["id"]): task.error for task in stopped for call in task.calls}
    discarded = {result["tool_call_id"]: result["outcome"] for step in abandoned for result in step.discarded}
    for call in (call for turn in turns for call in turn.calls):
        if not (call.has_result or call.is_invalid):
            call.error, call.discarded = raised.get(str(call.id)), discarded.get(call.id)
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


def details(message: Message) -> dict[str, Any]:
    """The fields of a message that are shown folded, without those that are empty."""
    extra = {name: value for name, value in message["additional_kwargs"].items() if value is not None}
    found = {name: message[name] for name in ("model", "usage", "response_metadata")} | {"additional_kwargs": extra}
    return {name: value for name, value in found.items() if value}
