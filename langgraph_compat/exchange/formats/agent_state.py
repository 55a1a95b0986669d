"""The `AgentState` JSON of @compilr-dev/agents."""

from typing import Any, ClassVar

from langgraph_compat.errors import RefusedError
from langgraph_compat.exchange.formats import agent_messages, messages
from langgraph_compat.exchange.formats.documents import Note, ignore
from langgraph_compat.exchange.formats.fields import (
    NUMBER,
    TEXT,
    TIME,
    Fields,
    fits,
    list_of,
    one_of,
    optional,
    record,
    utc_text,
)
from langgraph_compat.exchange.formats.format import SingleState
from langgraph_compat.exchange.formats.plain import plain
from langgraph_compat.exchange.formats.stored import MESSAGES, Snapshot

_TASK = {"content": TEXT, "status": one_of("pending", "in_progress", "completed")}
_TODO = record({"id": TEXT, **_TASK, "createdAt": TIME, "updatedAt": TIME})


class AgentState(SingleState):
    name = "agent-state"
    FIELDS: ClassVar[Fields] = {
        "sessionId": TEXT,
        MESSAGES: list_of(agent_messages.MESSAGE),
        "systemPrompt": TEXT,
        "model": optional(TEXT),
        "todos": list_of(_TODO),
        "currentIteration": NUMBER,
        "turnCount": NUMBER,
        "totalTokensUsed": NUMBER,
        "createdAt": TIME,
        "updatedAt": TIME,
        "version": NUMBER,
    }
    ID = "sessionId"
    SAVED, STARTED = "updatedAt", "createdAt"

    def to_state(self, document: dict[str, Any], thread_id: str) -> dict[str, Any]:
        converted = agent_messages.to_langchain(document[MESSAGES])
        return document | {MESSAGES: [message.inert(thread_id, place) for place, message in enumerate(converted)]}

    def derive(self, snapshot: Snapshot, own: dict[str, Any], note: Note) -> dict[str, Any]:
        stored = snapshot.messages
        if type(stored) is not list:
            raise RefusedError(
                f"Thread {snapshot.thread_id!r} has no list under the state key 'messages', which an AgentState is "
                "made from. Choose another format."
            )
        chat, prompt = agent_messages.from_langchain(stored, note), ""
        if "systemPrompt" not in own and chat and chat[0]["role"] == "system":
            prompt = messages.read(chat.pop(0), ignore)[0].text
        started, now = (utc_text(time, timespec="milliseconds") for time in (snapshot.started, snapshot.time))
        found = {
            "sessionId": snapshot.thread_id,
            "systemPrompt": prompt,
            "todos": _todos(plain(snapshot.state.get("todos"), ignore), now),
            "currentIteration": 0,
            "turnCount": sum(message.role == "user" for message in messages.read_all(stored, ignore)),
            "totalTokensUsed": sum(map(_tokens, stored)),
            "createdAt": started,
            "updatedAt": now,
        }
        return found | own | {MESSAGES: chat, "version": 1}


def _todos(todos: Any, now: str) -> list[Any]:
    """LangChain's own to-do lists have the same statuses, but no ids or times."""
    if not fits(todos, list_of(record(_TASK))):
        return []
    filled = [{"id": str(n), "createdAt": now, "updatedAt": now} | todo for n, todo in enumerate(todos, 1)]
    return filled if fits(filled, list_of(_TODO)) else []


def _tokens(message: Any) -> int:
    match messages.fields_of(message):
        case {"usage_metadata": {"total_tokens": int(count)}}:
            return count
    return 0
