"""The messages of @compilr-dev/agents, which have no tool role: calls and results are blocks."""

from dataclasses import replace
from typing import Any

from langgraph_compat.exchange.formats import fields, messages, patches
from langgraph_compat.exchange.formats.documents import Note, ignore
from langgraph_compat.exchange.formats.fields import FLAG, OBJECT, TEXT, Kind, list_of, one_of, optional, record
from langgraph_compat.exchange.formats.messages import Message, is_text
from langgraph_compat.exchange.formats.plain import plain

# A key of `response_metadata`. It travels with its message, so a signature outlives later turns and prunes.
_KEPT = "compat_agent_state_1"
_BLOCKS = {
    "text": record({"text": TEXT}),
    "tool_use": record({"id": TEXT, "name": TEXT, "input": OBJECT}),
    "tool_result": record({"toolUseId": TEXT, "content": TEXT, "isError": optional(FLAG)}),
    "thinking": OBJECT,
    "image": OBJECT,
}


def _check_block(block: dict[str, Any], path: str) -> None:
    fields.check(block, record({"type": TEXT}), path)
    fields.check(block, _BLOCKS.get(block["type"], OBJECT), path)


def _check_content(content: Any, path: str) -> None:
    if type(content) is list:
        fields.check(content, list_of(OBJECT._replace(inside=_check_block)), path)


_CONTENT = Kind("a string or a list of blocks", lambda value: type(value) in (str, list), _check_content)
MESSAGE = record({"role": one_of("user", "assistant", "system"), "content": _CONTENT})


def to_langchain(originals: list[dict[str, Any]]) -> list[Message]:
    converted: list[Message] = []
    for original in originals:
        group = messages.read({"role": original["role"], "content": original["content"]}, ignore)
        last = group[-1]
        if last.calls and all(is_text(block) and len(block) == 2 for block in _blocks(last)) and len(last.texts) < 2:
            last.content = last.text
        if not patches.is_empty(patch := patches.between(_written(group, ignore), original)):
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
    """A loop that saves through `Sessions` may keep its messages in this format already."""
    if not fields.fits(item, MESSAGE) or len(item) > 2:
        return False
    return type(item["content"]) is str or all(block["type"] in _BLOCKS for block in item["content"])


def _kept(message: Message) -> dict[str, Any]:
    return kept if type(kept := message.metadata.get(_KEPT)) is dict else {}


def _joins(before: Message, message: Message) -> bool:
    """The results of one step share a user message, unless the file had them otherwise."""
    may_join = before.role == "tool" and message.role in ("tool", "user")
    return may_join and bool(_kept(message).get("joins", message.role == "tool"))


def _restored(group: list[Message], note: Note) -> dict[str, Any]:
    if (original := patches.applied(_kept(group[0]).get("patch"), _written(group, ignore))) is not None:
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
            if block.get("type") in known and fields.fits(block, _BLOCKS[block["type"]]):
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
