"""What a run has done and what it waits for, with a prompt that tells the next agent."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from langgraph_compat.formats.codetether import Codetether, digest_of, first_line
from langgraph_compat.thread import tasks
from langgraph_compat.thread.brief import as_json, place_of, shortened
from langgraph_compat.thread.messages import EDIT_NOTICE, MESSAGES, NO_RESULT, REJECTION, flattened, update_of
from langgraph_compat.thread.tasks import EDITS, RunState
from langgraph_compat.thread.thread import Thread, as_plain
from langgraph_compat.wire import messages
from langgraph_compat.wire.messages import Message
from langgraph_compat.wire.records import (
    ERROR,
    RESUME,
)
from langgraph_compat.wire.values import ignore

_CODETETHER_KEYS = (
    "original_objective",
    "message_count",
    "completed_actions",
    "blockers",
    "current_browser_url",
    "next_intended_action",
)
_LONGEST_QUESTION = 1000


class _Review:
    """What people decided about tool calls, by the id of the call."""

    def __init__(self, thread: Thread, state: dict[str, Any], listed: Any) -> None:
        self.decisions: dict[str | None, str] = {}
        edits = [state.get(EDITS)]
        written = thread.index.writes
        reviewed = [a.checkpoint_id for a in thread.roots if RESUME in written[a] or EDITS in written[a]]
        for checkpoint_id in reviewed:
            [(_, writes)] = thread.writes("", [checkpoint_id], [RESUME, EDITS, MESSAGES])
            edits += [thread.raw(EDITS, write.value) for write in writes if write.channel == EDITS]
            for own in tasks.by_task(writes).values():
                # LangGraph.js records a rejection only in the resume value, which is a write of the interrupted task.
                if any(
                    '"type": "reject"' in as_json(as_plain(thread.raw(RESUME, w.value)))
                    for w in own
                    if w.channel == RESUME
                ):
                    updates = (update_of(thread, MESSAGES, w.value) for w in own if w.channel == MESSAGES)
                    results = flattened(entry for update in updates for entry in update.entries)
                    self.decisions |= {m["tool_call_id"]: "reject" for m in results if m["status"] == "error"}
        for item in listed if isinstance(listed, list) else ():
            match messages.fields_of(item):
                case {"tool_call_id": str(call_id), "additional_kwargs": {"lc_data": {"decision": str(decision)}}}:
                    self.decisions[call_id] = decision
        self.names = {
            call_id: str(edit["name"])
            for found in edits
            if isinstance(found, dict)
            for call_id, edit in found.items()
            if isinstance(edit, dict) and "name" in edit
        }

    def as_run(self, chat: list[Message]) -> list[Message]:
        """The chat with the calls that ran in place of those that a reviewer replaced."""
        for message in chat:
            if message.role == "tool" and (notice := EDIT_NOTICE.match(message.text)):
                self.names[message.call_id or ""] = notice[1]
                message.content = message.text[notice.end() :]
        return [
            replace(message, calls=[call._replace(name=self.names.get(call.id, call.name)) for call in message.calls])
            for message in chat
        ]


def _asked_about(stop: dict[str, Any], call: messages.ToolCall) -> bool:
    match stop["value"]:
        case {"action_requests": list(requests)} | {"actionRequests": list(requests)}:
            return any(isinstance(r, dict) and (r.get("name"), r.get("args")) == call[1:] for r in requests)
        case {"type": "tool_approval", "tool_call_id": call_id}:
            return bool(call_id == call.id)
    return False


def _may_have_lost_answer(error: dict[str, Any]) -> bool:
    """Whether a node raised after an interrupt, so that the answer may be lost. A tool has taken its answer."""
    return bool(error["had_asked"] and not error["calls"])


def _open_outcome(call: messages.ToolCall, run: RunState, is_only: bool) -> str:
    """The outcome of a call in the last step that has no result. `is_only` says that it is the only such call."""
    own = {task.id for task in run.tasks if any(sent["id"] == call.id for sent in task.calls)}
    # A node that runs all of a message's calls stores no Send that names them.
    own |= {task.id for task in run.tasks if is_only and task.node == "tools" and not task.calls}
    # A review that raised, as over an answer in the wrong form, has approved nothing.
    broken = {stop["task_id"] for stop in run.errors if _may_have_lost_answer(stop) and not stop["inside"]} - own
    asked = [stop for task in run.tasks if task.id in broken for stop in task.interrupts]
    if any(_asked_about(stop, call) for stop in [*asked, *run.interrupts] if not stop.get("inside")):
        return "awaiting approval"
    if any(stop["task_id"] in own for stop in run.interrupts):
        return "waiting"
    if any(stop["task_id"] in own and not tasks.is_cancelled(stop) for stop in run.errors):
        return "failed"
    return "unanswered"


def _raised_earlier(thread: Thread) -> Iterator[str]:
    """The ids of the calls that raised at an earlier checkpoint. A new input leaves such a call with no result."""
    for address in thread.roots[:-1]:
        if ERROR in thread.index.writes[address]:
            run = tasks.run_state(thread, thread.at(address))
            failed = {stop["task_id"] for stop in run.errors if not tasks.is_cancelled(stop)}
            yield from (call["id"] for task in run.tasks if task.id in failed for call in task.calls)


def _actions(chat: list[Message], review: _Review, run: RunState, raised: set[str]) -> Iterator[dict[str, str]]:
    calls: list[tuple[int, messages.ToolCall]] = []
    waiting, results = dict[str | None, int](), dict[int, Message]()
    for at, message in enumerate(chat):
        for call in message.calls if message.role == "assistant" else ():
            waiting[call.id] = len(calls)
            calls.append((at, call))
        if message.role == "tool" and message.call_id in waiting:
            results[waiting.pop(message.call_id)] = message
    last = [number for number, (at, _) in enumerate(calls) if at == calls[-1][0] and number not in results]
    for number, ((_, call), action) in enumerate(zip(calls, digest_of(chat).actions, strict=True)):
        outcome: str = action.outcome
        if (result := results.get(number)) is None:
            outcome = _open_outcome(call, run, len(last) == 1) if number in last else outcome
        elif result.text.startswith(REJECTION) or (result.failed and review.decisions.get(call.id) == "reject"):
            outcome = "rejected"
        elif review.decisions.get(call.id) == "respond":
            outcome = "answered by a person"
        elif NO_RESULT.match(result.text):
            outcome = "unanswered"
        if outcome == "unanswered" and call.id in raised:
            outcome = "failed"
        yield {"name": action.name, "outcome": outcome}


def summary_of(thread: Thread) -> dict[str, Any]:
    codetether = Codetether()
    snapshot, _ = codetether.latest(thread, ignore)
    document = codetether.derive(snapshot, codetether.own_fields(snapshot, ignore), ignore)
    summary = {"thread_id": thread.thread_id, **{key: document[key] for key in _CODETETHER_KEYS}}
    record = thread.at(thread.roots[-1])
    run, review = tasks.run_state(thread, record), _Review(thread, snapshot.state, snapshot.messages)
    chat, status = review.as_run(messages.read_all(snapshot.messages, ignore)), run.status
    has_answer = bool(chat) and chat[-1].role == "assistant" and not chat[-1].calls
    if status == "finished" and not has_answer and not thread.checkpoint(record.checkpoint).versions_seen:
        status = "unfinished"  # a session or an imported file has no nodes, so only its messages can tell
    if chat:
        actions = list(_actions(chat, review, run, set(_raised_earlier(thread))))
        summary |= {"completed_actions": [action["name"] for action in actions], "blockers": digest_of(chat).blockers}
    else:  # an imported digest lists the calls without their outcomes
        actions = [{"name": name, "outcome": "unknown"} for name in document["completed_actions"]]
    latest = max((at for at, message in enumerate(chat) if message.role == "user" and message.text), default=None)
    if status == "finished":
        summary["next_intended_action"] = None
    elif latest is not None:
        # Only messages since the latest request count, as an earlier answer says nothing about what comes next.
        summary["next_intended_action"] = digest_of(chat[latest:]).next_action
    summary |= {
        "status": status,
        "next": list(run.next),
        "actions": actions,
        "latest_request": None if latest is None else chat[latest].text,
        "final_answer": chat[-1].text if status == "finished" and has_answer else None,
        "interrupts": [{name: stop[name] for name in ("id", "value", "node", "inside")} for stop in run.interrupts],
        "errors": [first_line(stop["message"]) for stop in run.errors],
    }
    return summary | {"resume_prompt": _prompt(summary, run)}


def counted_actions(summary: dict[str, Any]) -> list[str]:
    """The tool calls in order. A run that hits its limit often makes one call many times, so those are counted."""
    runs = [(action, len(list(same))) for action, same in groupby(summary["actions"])]
    return [f"{action['name']}: {action['outcome']}" + (f", {n} times" if n > 1 else "") for action, n in runs]


_GO_ON = (
    "Go on from here without asking the user. Do not repeat a call that succeeded. "
    "A call that is unanswered may or may not have run, so check before you repeat it."
)
# The first and the last paragraph of the prompt.
_FRAMES = {
    "finished": (
        "An earlier run finished. This is what it did.",
        "Nothing is left to resume. Do not repeat a call that succeeded.",
    ),
    "interrupted": (
        "An earlier run is paused, and waits for a person's answer. This is where it stands.",
        "Get that answer before you go on. Do not answer for the person, and do not run a call that awaits approval. "
        "Do not repeat a call that succeeded.",
    ),
    "failed": (
        "An earlier run failed with an error. This is where it stood.",
        f"{_GO_ON} One that failed may have run in part.",
    ),
}
_ANSWER_LOST = (
    "An earlier run failed with an error, in a step that had asked a person. This is where it stood.",
    "The answer may not have been taken, so get it again before you go on. Do not answer for the person, and do not "
    "run a call that awaits approval. Do not repeat a call that succeeded.",
)
_STOPPED = "An earlier run stopped before it finished. This is where it stood.", _GO_ON
_STOPPED_AT_A_NODE = (
    "An earlier run stopped before it finished, or is still running. This is where it stood.",
    "If it is at a breakpoint, get a person's consent first. Otherwise go on. Do not repeat a call that succeeded. "
    "A call that is unanswered may or may not have run, so check before you repeat it.",
)


def _bullet(stop: dict[str, Any], text: str) -> str:
    place = shortened(place_of(stop), _LONGEST_QUESTION)
    return f"- In {place}: {text}" if place else f"- {text}"


def _prompt(summary: dict[str, Any], run: RunState) -> str:
    request, status = summary["latest_request"], summary["status"]
    opening, closing = _FRAMES.get(status, _STOPPED_AT_A_NODE if run.next else _STOPPED)
    if status == "failed" and any(map(_may_have_lost_answer, run.errors)):
        opening, closing = _ANSWER_LOST
    if any(action["outcome"] == "rejected" for action in summary["actions"]):
        closing += " A reviewer refused each call that is rejected: do not make it again."
    sections = {
        "Objective": [summary["original_objective"]],
        "Latest request": [request if request != summary["original_objective"] else None],
        "Tool calls so far": [f"- {line}" for line in counted_actions(summary)],
        "Problems on the way" if status == "finished" else "Blockers": [
            *(f"- {line}" for line in dict.fromkeys(summary["blockers"])),
            *(_bullet(stop, first_line(stop["message"])) for stop in run.errors),
        ],
        "Waiting for an answer to": [
            _bullet(stop, shortened(as_json(stop["value"]), _LONGEST_QUESTION)) for stop in run.interrupts
        ],
        "Last URL": [summary["current_browser_url"]],
        "Next intended action": [None if status == "interrupted" else summary["next_intended_action"]],
        "Final answer": [summary["final_answer"]],
    }
    paragraphs = ("\n".join([f"{title}:", *lines]) for title, lines in sections.items() if any(lines))
    return "\n\n".join([opening, *paragraphs, closing])
