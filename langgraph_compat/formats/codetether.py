"""Codetether's checkpoint: a conversation reduced to its objective, actions and blockers."""

import codecs
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from langgraph_compat.errors import RefusedError
from langgraph_compat.formats.base import SingleState
from langgraph_compat.formats.fields import Fields, Time, UInt64
from langgraph_compat.formats.state import Snapshot, snapshot_of
from langgraph_compat.formats.validation import Note, utc_text
from langgraph_compat.thread.messages import MESSAGES, MessageEntry, Update, add_messages, entries_at
from langgraph_compat.thread.thread import Thread
from langgraph_compat.wire import messages, msgpack_codec
from langgraph_compat.wire.messages import Message
from langgraph_compat.wire.records import CheckpointRecord
from langgraph_compat.wire.session_format import PENDING
from langgraph_compat.wire.values import ignore

Outcome = Literal["succeeded", "failed", "unanswered", "unknown"]

# These limits are in bytes, as codetether counts them.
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
    data = line.encode(errors="surrogatepass")
    if len(data) <= limit:
        return line
    return codecs.utf_8_decode(data[: limit - 3], "surrogatepass")[0] + "..."  # less a character that is cut in two


def _last_url(text: str) -> str | None:
    for line in reversed(_LINE_END.split(text)):
        for scheme in ("https://", "http://"):
            if url := next((word for word in line.split() if word.startswith(scheme)), None):
                return url.rstrip(",").rstrip(".")
    return None


_Reason = Literal["max_steps_exhausted"]
_DEFAULT_BUDGET = 50


class Codetether(SingleState):
    name = "codetether"
    FIELDS: ClassVar[Fields] = {
        "reason": _Reason,
        "original_objective": str,
        "max_step_budget": UInt64,
        "session_id": str,
        "workspace": str | None,
        "message_count": UInt64,
        "current_browser_url": str | None,
        "completed_actions": list[str],
        "blockers": list[str],
        "next_intended_action": str,
        "created_at": Time,
    }
    ID = "session_id"
    SAVED = "created_at"

    def snapshot(self, thread: Thread, latest: CheckpointRecord, note: Note) -> Snapshot:
        """The state with the tool results of the unfinished step, so that those calls are not asked for again."""
        snapshot = snapshot_of(thread, latest, note)
        if type(stored := snapshot.messages) is not list or not latest.writes:
            return snapshot
        # A session's results stay pending until they are cleared, which can be after a save that holds them.
        answered = {message.call_id for message in messages.read_all(stored, ignore)}
        results = []
        for write in latest.writes:
            result = _as_message(thread.raw(PENDING, write.value)) if write.channel == PENDING else None
            if any(message.call_id not in answered for message in messages.read(result, ignore)):
                results.append(Update([MessageEntry(msgpack_codec.pack(result))]))
        snapshot.state[MESSAGES] = [entry.raw for entry in add_messages(entries_at(thread, latest), results)]
        return snapshot

    def derive(self, snapshot: Snapshot, own: dict[str, Any], note: Note) -> dict[str, Any]:
        chat = messages.read_all(snapshot.messages, ignore)
        if not chat and "original_objective" not in own:
            raise RefusedError(
                f"Thread {snapshot.thread_id!r} has no messages under the state key 'messages', so there is nothing "
                "to sum up. `langgraph-compat show` prints its state."
            )
        digest = digest_of(chat)
        settled = {
            "reason": "max_steps_exhausted",
            "original_objective": digest.objective,
            "max_step_budget": _DEFAULT_BUDGET,
            "session_id": snapshot.thread_id,
            "workspace": None,
            "created_at": utc_text(snapshot.time),
        }
        progress = {
            "message_count": len(chat),
            "current_browser_url": digest.last_url,
            "completed_actions": [action.name for action in digest.actions],
            "blockers": digest.blockers,
            "next_intended_action": digest.next_action,
        }
        document: dict[str, Any] = settled | (own | progress if chat else progress | own)
        if chat:
            note("the messages are dropped; the file is a digest of them")
        if "max_step_budget" not in own:
            note(f"a thread does not store its recursion limit, so max_step_budget is the default, {_DEFAULT_BUDGET}")
        if not re.fullmatch(r"[\w-]+", document["session_id"]) or len(document["session_id"].encode()) > 128:
            note("codetether takes only a session_id of up to 128 bytes of letters, digits, - and _, which this is not")
        return document


def _as_message(pending: Any) -> Any:
    """A session's pending result as a tool message. It may be a `PendingWrite` of @compilr-dev/agents."""
    match pending:
        case {"result": {"success": bool(succeeded)} as result} if "role" not in pending:
            return {
                "role": "tool",
                "tool_call_id": pending.get("tool_call_id", pending.get("toolCallId")),
                "content": result.get("result" if succeeded else "error"),
                "status": "success" if succeeded else "error",
            }
    return pending
