"""The `AgentState` JSON of @compilr-dev/agents. Its messages have no tool role: calls and results are blocks."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from langgraph_compat.errors import RefusedError
from langgraph_compat.formats import base
from langgraph_compat.formats.base import SingleState
from langgraph_compat.formats.fields import Fields, Time, chosen_by, fits, record
from langgraph_compat.formats.state import Snapshot
from langgraph_compat.formats.validation import Note, utc_text
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.wire import messages
from langgraph_compat.wire.messages import Message, is_text
from langgraph_compat.wire.plain import plain
from langgraph_compat.wire.values import ignore

# A key of `response_metadata`. It travels with its message, so a signature outlives later turns and prunes.
_KEPT = "compat_agent_state_1"
_BLOCKS = {
    "text": record({"text": str}),
    "tool_use": record({"id": str, "name": str, "input": dict}),
    "tool_result": record({"toolUseId": str, "content": str, "isError": bool | None}),
    "thinking": dict,
    "image": dict,
}


_ANY_BLOCK = record({"type": str})


def _block_type(block: Any) -> Any:
    return _BLOCKS.get(block["type"], dict) if fits(block, _ANY_BLOCK) else _ANY_BLOCK


_Block: Any = chosen_by(_block_type)
_CONTENT = chosen_by(lambda content: str if type(content) is str else list[_Block])
MESSAGE: Any = record({"role": Literal["user", "assistant", "system"], "content": _CONTENT})


def to_langchain(originals: list[dict[str, Any]]) -> list[Message]:
    converted: list[Message] = []
    for original in originals:
        group = messages.read({"role": original["role"], "content": original["content"]}, ignore)
        last = group[-1]
        if last.calls and all(is_text(block) and len(block) == 2 for block in _blocks(last)) and len(last.texts) < 2:
            last.content = last.text
        if not base.is_empty(patch := base.between(_written(group, ignore), original)):
            group[0].metadata[_KEPT] = {"patch": patch}
        for message in group:
            if converted and _joins(converted[-1], message) != (message is not group[0]):
                message.metadata.setdefault(_KEPT, {})["joins"] = message is not group[0]
            converted.append(message)
    return converted


def from_langchain(stored: Any, note: Note) -> list[dict[str, Any]]:
    entries: list[list[Message] | dict[str, Any]] = []
    for item in stored if type(stored) is list else []:
        if _is_native(item):
            entries.append(plain(item, note))
            continue
        for message in messages.read(item, note):
            if entries and isinstance(group := entries[-1], list) and _joins(group[-1], message):
                group.append(message)
            else:
                entries.append([message])
    return [entry if isinstance(entry, dict) else _restored(entry, note) for entry in entries]


def _is_native(item: Any) -> bool:
    """Whether a message is in this format already, as in a loop that saves through `Sessions`."""
    if not fits(item, MESSAGE) or len(item) > 2:
        return False
    return type(item["content"]) is str or all(block["type"] in _BLOCKS for block in item["content"])


def _kept(message: Message) -> dict[str, Any]:
    return kept if type(kept := message.metadata.get(_KEPT)) is dict else {}


def _joins(before: Message, message: Message) -> bool:
    """Whether two messages become one. A step's tool results share a user message, unless the file split them."""
    may_join = before.role == "tool" and message.role in ("tool", "user")
    return may_join and bool(_kept(message).get("joins", message.role == "tool"))


def _restored(group: list[Message], note: Note) -> dict[str, Any]:
    if (original := base.applied(_kept(group[0]).get("patch"), _written(group, ignore))) is not None:
        return original
    if any(message.name or message.metadata.keys() - {_KEPT} for message in group):
        note("the names and metadata of messages are dropped")
    return _written(group, note)


def _blocks(message: Message) -> list[dict[str, Any]]:
    if isinstance(message.content, list):
        return message.content
    return [{"type": "text", "text": message.content}] if message.content else []


def _written(group: list[Message], note: Note) -> dict[str, Any]:
    first = group[0]
    if first.role != "tool" and isinstance(first.content, str) and not first.calls:
        return {"role": first.role, "content": first.content}
    content: list[dict[str, Any]] = []
    for message in group:
        known = ("text",) if message.role == "tool" else ("text", "thinking", "image")
        kept = []
        for block in _blocks(message):
            if block.get("type") in known and fits(block, _BLOCKS[block["type"]]):
                kept.append(block)
            else:
                note(f"content blocks of type {block.get('type')!r} in {message.role} messages are dropped")
        if message.role == "tool":
            text = replace(message, content=kept).text
            result = {"type": "tool_result", "toolUseId": message.call_id or "", "content": text}
            kept = [result | {"isError": True} if message.failed else result]
        content += kept
        for call_id, name, args in message.calls:
            given = args if type(args) is dict else {"input": args}
            content.append({"type": "tool_use", "id": call_id, "name": name, "input": given})
    return {"role": "user" if first.role == "tool" else first.role, "content": content}


_TASK = {"content": str, "status": Literal["pending", "in_progress", "completed"]}
_LANGCHAIN_TODO: Any = record(_TASK)
_TODO: Any = record({"id": str, **_TASK, "createdAt": Time, "updatedAt": Time})


class AgentState(SingleState):
    name = "agent-state"
    FIELDS: ClassVar[Fields] = {
        "sessionId": str,
        MESSAGES: list[MESSAGE],
        "systemPrompt": str,
        "model": str | None,
        "todos": list[_TODO],
        "currentIteration": float,
        "turnCount": float,
        "totalTokensUsed": float,
        "createdAt": Time,
        "updatedAt": Time,
        "version": float,
    }
    ID = "sessionId"
    SAVED, STARTED = "updatedAt", "createdAt"

    def to_state(self, document: dict[str, Any], thread_id: str) -> dict[str, Any]:
        converted = to_langchain(document[MESSAGES])
        return document | {MESSAGES: [message.to_raw(thread_id, place) for place, message in enumerate(converted)]}

    def derive(self, snapshot: Snapshot, own: dict[str, Any], note: Note) -> dict[str, Any]:
        stored = snapshot.messages
        if type(stored) is not list:
            raise RefusedError(
                f"Thread {snapshot.thread_id!r} has no list under the state key 'messages', which an AgentState is "
                "made from. Choose another format."
            )
        chat, prompt = from_langchain(stored, note), ""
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
    """The to-do list with ids and times filled in, which LangChain's own lists lack."""
    if not fits(todos, list[_LANGCHAIN_TODO]):
        return []
    filled = [{"id": str(n), "createdAt": now, "updatedAt": now} | todo for n, todo in enumerate(todos, 1)]
    return filled if fits(filled, list[_TODO]) else []


def _tokens(message: Any) -> int:
    match messages.fields_of(message):
        case {"usage_metadata": {"total_tokens": int(count)}}:
            return count
    return 0
