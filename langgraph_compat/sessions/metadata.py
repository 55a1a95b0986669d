"""A session's metadata, and its state's keys as text."""

import ast
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from langgraph_compat.errors import InvalidInputError, SerializationError
from langgraph_compat.serde.arguments import as_json, identifier
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire.records import Address, Metadata, Serialized
from langgraph_compat.wire.session_format import LITERAL, SERIALIZED, spell_text

_OURS = ("session_id", "created_at", "updated_at")
_PREVIEWS = {"user": "last_user_message", "assistant": "last_assistant_message"}
_ROLES = {"human": "user", "ai": "assistant"}
_PREVIEW_LENGTH = 100


def checked_tags(tags: Any) -> list[str]:
    if not isinstance(tags, list | tuple | set | frozenset) or not all(isinstance(tag, str) for tag in tags):
        raise InvalidInputError("`tags` is not a list of strings. Give one, such as ['support'].")
    return [identifier(tag, "tag") for tag in (tags if isinstance(tags, list | tuple) else sorted(tags))]


def checked(given: Mapping[str, Any] | None) -> Metadata:
    if not isinstance(given, Mapping | None):
        raise InvalidInputError(f"The metadata is a {type(given).__name__}. Give a mapping, or None.")
    changes = dict(given or {})
    if taken := [key for key in _OURS if key in changes]:
        raise InvalidInputError(f"The metadata key {taken[0]!r} is set by each save. Leave it out.")
    if changes.get("tags") is not None:
        changes["tags"] = checked_tags(changes["tags"])
    return as_json(changes)


def merged(earlier: Metadata, changes: Metadata, excluded: Collection[str]) -> Metadata:
    return {key: value for key, value in (earlier | changes).items() if value is not None and key not in excluded}


def derived(state: Mapping[Any, Any], previews: bool) -> Metadata:
    messages = state.get("messages")
    if not isinstance(messages, list | tuple):
        return {}
    found: Metadata = {"message_count": len(messages)}
    for message in reversed(messages) if previews else ():
        role = _field(message, "role") or _field(message, "type")
        key = _PREVIEWS.get(_ROLES.get(role, role)) if isinstance(role, str) else None
        if key is not None and key not in found and (text := _text(_field(message, "content"))):
            found[key] = text if len(text) <= _PREVIEW_LENGTH else text[: _PREVIEW_LENGTH - 3] + "..."
            if found.keys() >= set(_PREVIEWS.values()):
                break
    return as_json(found)


def _field(message: Any, name: str) -> Any:
    return message.get(name) if isinstance(message, Mapping) else getattr(message, name, None)


def _text(content: Any) -> str:
    blocks = content if isinstance(content, list) else [content]
    texts = (block if isinstance(block, str) else _field(block, "text") for block in blocks)
    return " ".join(text for text in texts if isinstance(text, str))


def public(session_id: str, mark: Metadata) -> dict[str, Any]:
    times = {"created_at": mark["created_at"], "updated_at": mark["updated_at"]}
    return {"session_id": session_id, **times, "tags": [], **mark["derived"], **mark["given"]}


def spell(key: Any, serializer: Serializer, address: Address) -> str:
    if type(key) is str:
        return spell_text(key)

    def serialized() -> str:
        tag, data = serializer.dumps_plain(key, address, "(a key)")
        return f"{SERIALIZED}{tag}:{b64encode(data).decode()}"

    # A literal first: the serializer would return a tuple as a list.
    spellings: tuple[Callable[[], str], ...] = (lambda: LITERAL + ascii(key), serialized)
    for spelled in spellings:
        with suppress(ValueError, TypeError, SyntaxError):
            again = read(spelling := spelled(), serializer, address)
            if type(again) is type(key) and again == key:
                return spelling
    raise SerializationError(
        f"A key of session {address.thread_id!r}, a {type(key).__name__}, would not load as an equal key. "
        "Use a string, a number or a tuple of those."
    )


def read(spelling: str, serializer: Serializer, address: Address) -> Any:
    if spelling.startswith(LITERAL):
        return ast.literal_eval(spelling.removeprefix(LITERAL))
    if spelling.startswith(SERIALIZED):
        tag, _, data = spelling.removeprefix(SERIALIZED).rpartition(":")
        return serializer.loads(Serialized(tag, b64decode(data)), address, "(a key)")
    return spelling
