"""A message's parts in one shape, from the forms that LangChain and its OpenAI, Anthropic and Gemini packages store."""

import re
from collections.abc import Iterator
from typing import Any

from langgraph_compat.wire.messages import Message, is_text

# What LangChain's agents and deepagents put in a tool's result, or in a summary that has no mark.
EDIT_NOTICE = re.compile(r".*? Executed instead: (\S+) with arguments ([^\n]*)\.(?:\n\nTool response:\s*|$)")
REJECTION = "User rejected the tool call"
NO_RESULT = re.compile(r"Tool call .* with id .* (did not complete|was cancelled) - ")
# A structured response that did not validate, in Python's words and in the two of LangGraph.js.
_INVALID_OUTPUT = re.compile(
    r"Error: .*\n Please fix your mistakes\.\Z|Failed to parse structured output for tool '"
    r"|The model has called multiple tools: ",
    re.DOTALL,
)
_SUMMARY = "Here is a summary of the conversation to date:"

_OUTCOMES = {"reject": "rejected", "respond": "answered by a person"}
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "invalid_tool_call")
_RASTER_URL = re.compile(r"data:(image/(?:png|jpeg|gif|webp));base64,([A-Za-z0-9+/]+={0,2})")


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _mappings(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _first_text(holder: dict[str, Any], *keys: str) -> str | None:
    return next((holder[key] for key in keys if isinstance(holder.get(key), str) and holder[key]), None)


def _reasoning(block: dict[str, Any]) -> str | None:
    summaries = (_first_text(part, "text") for part in _mappings(block.get("summary")))
    return _first_text(block, "thinking", "reasoning", "text") or "\n\n".join(filter(None, summaries)) or None


def _image_url(block: dict[str, Any]) -> str:
    match block:
        case {"image_url": {"url": str(url)} | str(url)} | {"type": "image", "url": str(url)}:
            return url
        case {"source": {"media_type": kind, "data": data}}:
            return f"data:{kind};base64,{data}"
    return f"data:{_first_text(block, 'mime_type', 'mimeType')};base64,{_first_text(block, 'base64', 'data') or ''}"


def _block(block: dict[str, Any]) -> dict[str, Any]:
    kind = block.get("type")
    if is_text(block):
        return {"type": "text", "text": block["text"]}
    if kind in ("thinking", "reasoning") and (text := _reasoning(block)):
        return {"type": "reasoning", "text": text}
    if kind == "refusal":
        return {"type": "refusal", "text": _first_text(block, "refusal") or ""}
    if kind in _CALL_BLOCKS:
        return {"type": "tool_call", "id": _first_text(block, "call_id", "id")}
    if image := _RASTER_URL.fullmatch(_image_url(block)):
        return {"type": "image", "mime_type": image[1], "base64": image[2]}
    return {"type": "other", "kind": kind if isinstance(kind, str) else "data", "value": block}


def _blocks(content: list[dict[str, Any]], extra: dict[str, Any]) -> list[dict[str, Any]]:
    """The content in order. Providers split a sentence at each citation, so adjacent text is joined."""
    found: list[dict[str, Any]] = []
    if thought := _first_text(extra, "reasoning_content", "reasoning") or _reasoning(_mapping(extra.get("reasoning"))):
        found.append({"type": "reasoning", "text": thought})
    for block in map(_block, content):
        if found and found[-1]["type"] == block["type"] == "text":
            found[-1]["text"] += block["text"]
        elif block != {"type": "text", "text": ""}:
            found.append(block)
    if refusal := _first_text(extra, "refusal"):
        found.append({"type": "refusal", "text": refusal})
    return found


def _citations(holders: list[dict[str, Any]], response: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for holder in holders:
        for cited in _mappings(holder.get("citations")) + _mappings(holder.get("annotations")):
            yield _mapping(cited.get("url_citation")) or cited
    grounding = _mapping(response.get("grounding_metadata"))
    supports = _mappings(grounding.get("grounding_supports"))
    for at, chunk in enumerate(_mappings(grounding.get("grounding_chunks"))):
        quoting = (s for s in supports if isinstance(places := s.get("grounding_chunk_indices"), list) and at in places)
        source = _mapping(chunk.get("web") or chunk.get("maps") or chunk.get("retrieved_context"))
        yield source | {"cited_text": _mapping(next(quoting, {}).get("segment")).get("text")}


def outcome_of(result: dict[str, Any]) -> str:
    """What became of the call that a tool result answers. Its `status` is "success" for some that never ran."""
    text = result["text"]
    if result["decision"] in _OUTCOMES:
        return _OUTCOMES[result["decision"]]
    if NO_RESULT.match(text):
        return "unanswered"
    return "failed" if result["status"] == "error" or _INVALID_OUTPUT.match(text) else "succeeded"


def _decision(extra: dict[str, Any], text: str, failed: bool | None) -> str | None:
    """The reviewer's decision, where the result itself shows it. Earlier releases show it only in the text."""
    if marked := _first_text(_mapping(extra.get("lc_data")), "decision"):
        return marked
    if text.startswith(REJECTION) and failed is not False:
        return "reject"
    return "edit" if EDIT_NOTICE.match(text[:100_000]) else None


def described(message: Message, fields: dict[str, Any], content: Any) -> dict[str, Any]:
    """The message as plain JSON. `fields` are its stored fields, and `content` is its content with any calls."""
    extra, response, is_result = _mapping(fields.get("additional_kwargs")), message.metadata, message.role == "tool"
    parts = content if isinstance(content, list) else [content]
    parts = [part if isinstance(part, dict) else {"type": "text", "text": str(part)} for part in parts]
    blocks, message_id = _blocks(parts, extra), _first_text(fields, "id")
    text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
    decision = _decision(extra, text, message.failed) if is_result else None
    # A reply has its agent's name and whatever words the model chose, so only the mark makes it a summary.
    looks_like_summary = message.role != "assistant" and (message.name == "summary" or text.startswith(_SUMMARY))
    is_summary = not is_result and (extra.get("lc_source") == "summarization" or looks_like_summary)
    is_injected = message.role == "system" or (message.role == "user" and extra.get("lc_source"))
    is_marked = extra.get("hide_from_ui") or (message_id or "").startswith("do-not-render-")

    def joined(kind: str) -> str | None:
        texts = [block["text"] for block in blocks if block["type"] == kind]
        return "\n\n".join(texts) if texts else None

    found = {
        "role": message.role,
        "content": content,
        "text": text,
        "blocks": blocks,
        "id": message_id,
        "name": message.name,
        "hidden": bool(is_summary or is_injected or is_marked),
        "summary": is_summary,
        "tool_calls": [call._asdict() for call in message.calls],
        "invalid_tool_calls": [
            {key: call.get(key) for key in ("id", "name", "args", "error")}
            for call in _mappings(fields.get("invalid_tool_calls"))
        ],
        "reviews": {},
        "tool_call_id": message.call_id,
        "status": None if not is_result else "error" if message.failed else "success",
        "decision": decision,
        "rejected": decision == "reject",
        "artifact": fields.get("artifact"),
        "reasoning": joined("reasoning"),
        "refusal": joined("refusal"),
        "citations": [
            {
                "url": _first_text(cited, "url", "uri", "source"),
                "title": _first_text(cited, "title", "document_title", "filename"),
                "cited_text": _first_text(cited, "cited_text"),
            }
            for cited in _citations([*parts, extra], response)
        ],
        "usage": fields.get("usage_metadata") or None,
        "model": _first_text(response, "model_name", "model", "model_id"),
        "additional_kwargs": extra,
        "response_metadata": response,
    }
    return found | {"outcome": outcome_of(found) if is_result else None}
