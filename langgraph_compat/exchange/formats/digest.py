"""What a run has done and was about to do, from its messages alone."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from langgraph_compat.exchange.formats.messages import Message

Outcome = Literal["succeeded", "failed", "unanswered", "unknown"]

# In bytes, as codetether counts them.
_BLOCKER_LIMIT, _ACTION_LIMIT = 200, 500
_CARRY_ON = "Carry on towards the objective."
_LINE_END = re.compile(r"\r?\n")


class Action(NamedTuple):
    name: str
    outcome: Outcome


@dataclass
class Digest:
    objective: str = ""
    actions: list[Action] = field(default_factory=list)
    blockers: list[str] = field(default_factory=list)
    last_url: str | None = None
    next_action: str = _CARRY_ON


def digest_of(messages: list[Message]) -> Digest:
    found = Digest(next((m.text for m in messages if m.role == "user" and m.text), ""))
    # Some models number their calls afresh in each turn, so a result answers the latest call with its id.
    waiting: dict[str | None, int] = {}
    for message in messages:
        if message.role == "assistant":
            for call in message.calls:
                waiting[call.id] = len(found.actions)
                found.actions.append(Action(call.name, "unanswered"))
            for text in filter(None, message.texts):
                found.next_action = first_line(text, _ACTION_LIMIT)
        elif message.role == "tool":
            text = message.text
            failed = ("error" in text or "Error" in text) if message.failed is None else message.failed
            name = message.name or "A tool"
            if (place := waiting.pop(message.call_id, None)) is not None:
                name = found.actions[place].name
                found.actions[place] = Action(name, "failed" if failed else "succeeded")
            if failed:
                found.blockers.append(first_line(text) or f"{name} failed")
            found.last_url = _last_url(text) or found.last_url
    return found


def first_line(text: str, limit: int = _BLOCKER_LIMIT) -> str:
    line = next((line for line in _LINE_END.split(text) if line.strip()), "")
    data = line.encode(errors="replace")
    return line if len(data) <= limit else data[: limit - 3].decode(errors="ignore") + "..."


def _last_url(text: str) -> str | None:
    for line in reversed(_LINE_END.split(text)):
        for scheme in ("https://", "http://"):
            if url := next((word for word in line.split() if word.startswith(scheme)), None):
                return url.rstrip(",").rstrip(".")
    return None
