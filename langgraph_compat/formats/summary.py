"""What a run has done and was about to do, with a prompt from which to resume it."""

from typing import Any

from langgraph_compat.formats import messages
from langgraph_compat.formats.codetether import Action, Codetether, digest_of, first_line
from langgraph_compat.formats.state import ThreadState
from langgraph_compat.formats.validation import ignore
from langgraph_compat.inspection import waiting_at

_DIGEST = (
    "original_objective",
    "message_count",
    "completed_actions",
    "blockers",
    "current_browser_url",
    "next_intended_action",
)


def summary_of(thread: ThreadState) -> dict[str, Any]:
    codetether = Codetether()
    snapshot, _ = codetether.latest(thread)
    document = codetether.derive(snapshot, codetether.own_fields(snapshot, ignore), ignore)
    summary = {"thread_id": thread.thread_id, **{key: document[key] for key in _DIGEST}}
    chat = messages.read_all(snapshot.messages, ignore)
    # An imported digest has no messages, and lists the calls without their outcomes.
    actions = digest_of(chat).actions if chat else [Action(name, "unknown") for name in document["completed_actions"]]
    summary["actions"] = [action._asdict() for action in actions]
    summary["latest_request"] = next((m.text for m in reversed(chat) if m.role == "user" and m.text), None)
    errors = [failure["error"] for failure in waiting_at(thread.record(thread.roots[-1])).errors]
    summary["errors"] = [first_line(str(e.get("message", e) if isinstance(e, dict) else e)) for e in errors]
    return summary | {"resume_prompt": _prompt(summary)}


def counted_actions(summary: dict[str, Any]) -> list[str]:
    """The tool calls in order. A run that hits its limit often makes one call many times, so those are counted."""
    runs: list[list[Any]] = []
    for action in summary["actions"]:
        if runs and runs[-1][0] == action:
            runs[-1][1] += 1
        else:
            runs.append([action, 1])
    return [f"{action['name']}: {action['outcome']}" + (f", {n} times" if n > 1 else "") for action, n in runs]


def _prompt(summary: dict[str, Any]) -> str:
    request = summary["latest_request"]
    sections = {
        "Objective": [summary["original_objective"]],
        "Latest request": [request if request != summary["original_objective"] else None],
        "Tool calls so far": [f"- {line}" for line in counted_actions(summary)],
        "Blockers": [f"- {line}" for line in dict.fromkeys([*summary["blockers"], *summary["errors"]])],
        "Last URL": [summary["current_browser_url"]],
        "Next intended action": [summary["next_intended_action"]],
    }
    return "\n\n".join(
        [
            "An earlier run stopped before it finished. This is where it stood.",
            *("\n".join([f"{title}:", *lines]) for title, lines in sections.items() if any(lines)),
            "Go on from here without asking the user. Do not repeat a call that succeeded. "
            "A call that is unanswered may or may not have run, so check before you repeat it.",
        ]
    )
