"""What a run has done and what it waits for, with a prompt that tells the next agent."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from langgraph_compat.formats.codetether import Action, Codetether, Digest, digest_of, first_line
from langgraph_compat.thread import conversation, history, reviews, search, tasks
from langgraph_compat.thread.brief import as_json, place_of, shortened
from langgraph_compat.thread.message_parts import EDIT_NOTICE
from langgraph_compat.thread.messages import entries_at
from langgraph_compat.thread.tasks import RunState
from langgraph_compat.thread.thread import Thread, as_plain
from langgraph_compat.wire import messages
from langgraph_compat.wire.messages import Message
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


def _asked_about(stop: dict[str, Any], call: dict[str, Any]) -> bool:
    match stop["value"]:
        case {"action_requests": list(requests)} | {"actionRequests": list(requests)}:
            return any(
                isinstance(r, dict) and (r.get("name"), r.get("args")) == (call["name"], call["args"]) for r in requests
            )
        case {"type": "tool_approval", "tool_call_id": call_id}:
            return bool(call_id == call["id"])
    return False


def _may_have_lost_answer(error: dict[str, Any]) -> bool:
    """Whether a node raised after an interrupt, so that the answer may be lost. A tool has taken its answer."""
    return bool(error["had_asked"] and not error["calls"])


def _open_outcome(call: dict[str, Any], run: RunState, is_only: bool) -> str:
    """The outcome of a call in the last step that has no result. `is_only` says that it is the only such call."""
    own = {task.id for task in run.tasks if any(sent["id"] == call["id"] for sent in task.calls)}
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


def _abandoned(thread: Thread) -> dict[str, str]:
    """The outcomes of the calls whose step a new input dropped, by their ids. The state has no result for these."""
    parents = {node: node.parent for node in history.lineage(thread) if node.parent and not node.address.namespace}
    nodes = [node for node, at in parents.items() if (at.written or at.has_stopped) and history.abandons_step(node)]
    found: dict[str, str] = {}
    for step in history.steps_to(thread, nodes).values():
        raised = (task for task in step.stopped if task.error and not tasks.is_cancelled({"message": task.error}))
        found |= {call["id"]: "failed" for task in raised for call in task.calls}
        found |= {result["tool_call_id"]: result["outcome"] for result in step.discarded}
    return found


def _actions(
    chat: list[dict[str, Any]], digest: Digest, run: RunState, abandoned: dict[str, str]
) -> Iterator[dict[str, str]]:
    calls, digested = reviews.paired(chat), iter(digest.actions)
    last = [call for message, call, result in calls if message is calls[-1][0] and result is None]
    for message, call, result in calls:
        executed = message["reviews"].get(call["id"], {}).get("executed") or call
        # The digest also knows a session's pending results, and judges a result that has no status.
        outcome: str = "invalid arguments" if "error" in call else next(digested, Action("", "unanswered")).outcome
        if result and result["outcome"] != "succeeded" and "error" not in call:
            outcome = result["outcome"]
        if outcome == "unanswered" and result is None and call in last:
            outcome = _open_outcome(call, run, len(last) == 1)
        if outcome == "unanswered":
            outcome = abandoned.get(call["id"], outcome)
        yield {"name": str(executed["name"]), "outcome": outcome}


def _as_run(chat: list[Message]) -> list[Message]:
    """The chat without the notices of a reviewer's edits, which are no part of what a tool returned."""
    for message in chat:
        if message.role == "tool" and (notice := EDIT_NOTICE.match(message.text)):
            message.content = message.text[notice.end() :]
    return chat


def _final_answer(chat: list[dict[str, Any]], structured: Any) -> str | None:
    """The last message if it is the model's answer, or the structured response that a last call gave."""
    if chat and chat[-1]["role"] == "assistant" and not (chat[-1]["tool_calls"] or chat[-1]["invalid_tool_calls"]):
        # LangGraph.js ends a run with a message of its own, which quotes the structured response.
        return str(chat[-1]["text"] or chat[-1]["refusal"] or "").removeprefix("Returning structured response: ")
    return as_json(structured) if structured is not None and chat and chat[-1]["role"] == "tool" else None


def summary_of(thread: Thread) -> dict[str, Any]:
    codetether = Codetether()
    snapshot, _ = codetether.latest(thread, ignore)
    document = codetether.derive(snapshot, codetether.own_fields(snapshot, ignore), ignore)
    summary = {"thread_id": thread.thread_id, **{key: document[key] for key in _CODETETHER_KEYS}}
    record = thread.at(thread.roots[-1])
    run, described = tasks.run_state(thread, record), conversation.read(thread, record)
    chat, status = _as_run(messages.read_all(snapshot.messages, ignore)), run.status
    answer = _final_answer(described, as_plain(snapshot.state.get("structured_response")))
    if status == "finished" and answer is None and not thread.checkpoint(record.checkpoint).versions_seen:
        status = "unfinished"  # a session or an imported file has no nodes, so only its messages can tell
    if chat:
        actions = list(_actions(described, digest := digest_of(chat), run, _abandoned(thread)))
        # The digest takes a result's status at its word, and a failed validation has the status "success".
        blockers = [first_line(m["text"]) for m in described if (m["status"], m["outcome"]) == ("success", "failed")]
        summary["completed_actions"] = [action["name"] for action in actions]
        summary["blockers"] = digest.blockers + [line for line in blockers if line not in digest.blockers]
        if first := search.first_words(thread, record, entries_at(thread, record), thread.roots[0].checkpoint_id):
            summary["original_objective"] = first["text"]
    else:  # an imported digest lists the calls without their outcomes
        actions = [{"name": name, "outcome": "unknown"} for name in document["completed_actions"]]
    requests = [m["text"] for m in described if m["role"] == "user" and m["text"] and not m["hidden"]]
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
        "latest_request": requests[-1] if requests else None,
        "final_answer": answer if status == "finished" else None,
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
