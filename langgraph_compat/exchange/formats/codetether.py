"""codetether-agent's `RunCheckpoint`: a digest from which a new prompt resumes a run."""

import re
from typing import Any, ClassVar

from langgraph_compat.errors import RefusedError
from langgraph_compat.exchange.formats import messages
from langgraph_compat.exchange.formats.digest import digest_of
from langgraph_compat.exchange.formats.documents import Note, ignore
from langgraph_compat.exchange.formats.fields import TEXT, TIME, UNSIGNED, Fields, list_of, one_of, optional, utc_text
from langgraph_compat.exchange.formats.format import SingleState
from langgraph_compat.exchange.formats.stored import MESSAGES, Snapshot, StoredThread, added
from langgraph_compat.wire.records import CheckpointRecord
from langgraph_compat.wire.session_marks import PENDING

_REASON = "max_steps_exhausted"
_DEFAULT_BUDGET = 50


class Codetether(SingleState):
    name = "codetether"
    FIELDS: ClassVar[Fields] = {
        "reason": one_of(_REASON),
        "original_objective": TEXT,
        "max_step_budget": UNSIGNED,
        "session_id": TEXT,
        "workspace": optional(TEXT),
        "message_count": UNSIGNED,
        "current_browser_url": optional(TEXT),
        "completed_actions": list_of(TEXT),
        "blockers": list_of(TEXT),
        "next_intended_action": TEXT,
        "created_at": TIME,
    }
    ID = "session_id"
    SAVED = "created_at"

    def snapshot(self, thread: StoredThread, latest: CheckpointRecord) -> Snapshot:
        """A tool call that finished in the unfinished step must not be asked for again."""
        snapshot = thread.snapshot(latest)
        if type(stored := snapshot.messages) is not list:
            return snapshot
        updates = [thread.value(write.channel, write.value) for write in latest.writes if write.channel == MESSAGES]
        # A session's results stay pending until they are cleared, which can be after a save that holds them.
        answered = {message.call_id for message in messages.read_all(stored, ignore)}
        for write in latest.writes:
            result = _as_message(thread.value(PENDING, write.value)) if write.channel == PENDING else None
            if any(message.call_id not in answered for message in messages.read(result, ignore)):
                updates.append([result])
        if updates:
            snapshot.state[MESSAGES] = added(stored, updates)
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
            "reason": _REASON,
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
    """A session's pending result is a tool message, or a `PendingWrite` of @compilr-dev/agents."""
    match pending:
        case {"result": {"success": bool(succeeded)} as result} if "role" not in pending:
            return {
                "role": "tool",
                "tool_call_id": pending.get("tool_call_id", pending.get("toolCallId")),
                "content": result.get("result" if succeeded else "error"),
                "status": "success" if succeeded else "error",
            }
    return pending
