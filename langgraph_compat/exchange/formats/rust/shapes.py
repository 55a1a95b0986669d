"""The shapes of rust-langgraph's JSON. An entry is a checkpoint, or a tuple that holds one."""

from typing import Any

from langgraph_compat.exchange.formats import fields, messages
from langgraph_compat.exchange.formats.documents import Note, ignore
from langgraph_compat.exchange.formats.fields import ANYTHING, I32, OBJECT, TEXT, TIME, UNSIGNED, optional, record
from langgraph_compat.exchange.formats.plain import plain

NAME = "rust"
# Rust's own channels each hold a whole state, and `__start__` would start a Python graph, so they are renamed.
KEPT = "rust:"
# The first channel that Rust's `get_state` looks in.
WHOLE_STATE = "__state__"

_CHECKPOINT = {
    "v": I32,
    "id": TEXT,
    "ts": TIME,
    "channel_values": OBJECT,
    "channel_versions": fields.map_of(I32),
    "versions_seen": fields.map_of(fields.map_of(I32)),
    "thread_id": optional(TEXT),
    "parent_id": optional(TEXT),
}
_TUPLE: fields.Fields = {
    "checkpoint": record(_CHECKPOINT),
    "metadata": record({"created_at": TIME, "step": UNSIGNED, "source": TEXT, "extra": OBJECT}),
    "config": record({"thread_id": optional(TEXT)}),
    "parent": optional(OBJECT._replace(inside=lambda parent, path: fields.check(parent, record(_TUPLE), path))),
}
_CALLS = fields.list_of(record({"id": TEXT, "name": TEXT, "arguments": ANYTHING}))
_MESSAGE = {
    "role": fields.one_of("user", "assistant", "system", "tool"),
    "content": TEXT,
    "name": optional(TEXT),
    "tool_calls": optional(_CALLS),
    "tool_call_id": optional(TEXT),
    "metadata": optional(OBJECT),
}


def is_tuple(entry: dict[str, Any]) -> bool:
    return len(_TUPLE.keys() & entry) > len(_CHECKPOINT.keys() & entry)


def checkpoint_of(entry: dict[str, Any]) -> dict[str, Any]:
    return dict(entry["checkpoint"] if is_tuple(entry) else entry)


def likeness(document: Any) -> int:
    entry = document[0] if type(document) is list and document else document
    if type(entry) is not dict:
        return 0
    inner = entry.get("checkpoint") if is_tuple(entry) else entry
    return len(_TUPLE.keys() & entry) + (len(_CHECKPOINT.keys() & inner) if type(inner) is dict else 0)


def _check_entry(entry: dict[str, Any], path: str) -> None:
    fields.check(entry, record(_TUPLE if is_tuple(entry) else _CHECKPOINT), path)


def check(document: Any) -> None:
    entry = OBJECT._replace(inside=_check_entry)
    fields.check(document, fields.list_of(entry) if type(document) is list else entry)
    if document == []:
        raise fields.FieldError("the list has no checkpoint")
    if len(named := thread_ids(document)) > 1:
        raise fields.FieldError(f"`thread_id` is both {named[0]!r} and {named[1]!r}, and a file must hold one thread")


def entries_of(document: Any) -> list[dict[str, Any]]:
    """The entries of a list, or a tuple and its nested parents, each without the next."""
    if type(document) is list:
        return document
    entries = []
    while is_tuple(document) and (parent := document.get("parent")) is not None:
        entries.append(document | {"parent": None})
        document = parent
    return [*entries, document]


def thread_ids(document: Any) -> list[str]:
    named = (
        checkpoint_of(entry).get("thread_id") or (is_tuple(entry) and entry["config"].get("thread_id"))
        for entry in entries_of(document)
    )
    return list(dict.fromkeys(name for name in named if name))


def as_langchain(value: Any, thread_id: str, note: Note) -> Any:
    """A list of Rust's own `Message`s as LangChain messages. Any other value stays as it is."""
    if not fields.fits(value, fields.list_of(record(_MESSAGE))) or any(item.keys() - _MESSAGE for item in value):
        return value
    chat = messages.read_all(value, note)
    for message in chat:
        calls_fit = all(message.role == "assistant" and type(call.args) is dict for call in message.calls)
        if not calls_fit or (message.role == "tool") != (message.call_id is not None):
            note("the messages stay plain JSON, since LangChain would reject a tool call or a tool result among them")
            return value
    return [message.inert(thread_id, place) for place, message in enumerate(chat)]


def as_json(value: Any, note: Note) -> Any:
    """A channel's value, with each LangChain message as Rust's `Message`."""

    def convert(stored: Any) -> Any:
        if len(found := messages.read(stored, ignore)) != 1:
            return plain(stored, note)
        [message] = found
        note("messages keep their role, text, name, tool calls and response metadata, and lose the rest")
        calls = [{"id": id_, "name": name, "arguments": args} for id_, name, args in message.calls]
        written = message.role, message.text, message.name, calls or None, message.call_id, message.metadata
        return dict(zip(_MESSAGE, written, strict=True))

    return plain(value, note, convert)


def patched_part(values: dict[str, Any], in_tuple: bool) -> dict[str, Any]:
    """What the state gives of an imported entry. The entry's patch adds the rest."""
    return {"checkpoint": {"channel_values": values}} if in_tuple else {"channel_values": values}
