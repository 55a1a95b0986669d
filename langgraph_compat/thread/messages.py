"""The messages in a checkpoint's state, from a list, a DeltaChannel or a transcript."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import msgpack
from xxhash import xxh3_64_hexdigest

from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.thread.deltas import merge, whole_value
from langgraph_compat.thread.message_parts import described
from langgraph_compat.thread.thread import Thread, as_plain
from langgraph_compat.wire import codec, msgpack_codec
from langgraph_compat.wire import messages as shapes
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    CheckpointRecord,
    Value,
)
from langgraph_compat.wire.triggers import NULL_TASK
from langgraph_compat.wire.values import Ext, RawExt, ignore

MESSAGES = "messages"
# The one channel of a graph whose whole state is a list of messages.
ROOT = "__root__"
_ROLES = ("user", "human", "assistant", "ai", "system", "developer")


class MessageEntry:
    """One item of a message list, in msgpack. Listing a thread decodes only the few that it shows."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @cached_property
    def raw(self) -> Any:
        return msgpack_codec.unpack(self.data)

    @property
    def as_object(self) -> Any:
        """`raw`, but with an input such as `("user", "hi")` as the message that a reducer makes of it."""
        found = [] if isinstance(self.raw, Ext) else shapes.read(self.raw, ignore)
        if len(found) != 1:
            return self.raw
        (made := found[0].to_raw("", 0)).payload[2]["id"] = self.id
        return made

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return shapes.fields_of(self.raw)

    @cached_property
    def _shallow_fields(self) -> dict[str, Any]:
        """The top-level fields, with nested objects left undecoded, which is many times faster than `_fields`."""
        try:
            match msgpack.unpackb(self.data, ext_hook=lambda _, data: msgpack.unpackb(data, ext_hook=RawExt)):
                case [str(), str(), {"type": _, "content": _} as fields, *_]:
                    return dict(fields)
        except (*msgpack_codec.PARSE_ERRORS, TypeError):
            pass
        return self._fields

    @cached_property
    def id(self) -> str | None:
        found = self._shallow_fields.get("id")
        return found if found and type(found) is str else None

    @cached_property
    def key(self) -> str | None:
        """The id, made unique for a summary, which in LangGraph.js has that of the first message that it replaces."""
        if not (self.id and self.is_summary):
            return self.id
        return f"{self.id}#{xxh3_64_hexdigest(self.messages[0]['text'].encode(errors='replace'))}"

    @property
    def is_removal(self) -> bool:
        return bool(self.kind == "remove")

    @property
    def kind(self) -> Any:
        """LangChain's `type`, such as "human". An input in a short form has none."""
        return self._shallow_fields.get("type")

    @cached_property
    def is_summary(self) -> bool:
        """Whether summarization put this message in the place of earlier ones."""
        return b"summar" in self.data and any(message["summary"] for message in self.messages)

    @property
    def is_system(self) -> bool:
        return self.kind not in ("human", "ai", "tool") and all(
            message["role"] == "system" for message in self.messages
        )

    @cached_property
    def content_key(self) -> Hashable:
        """A key that matches an input such as `("user", "hi")` with the message that the reducer makes of it."""
        return tuple((message["role"], message["text"], message["tool_call_id"]) for message in self.messages)

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """The entry as plain messages: several if it holds tool results as blocks, and none if it is no message."""
        fields = as_plain(self._fields)
        if not (found := shapes.read(fields, ignore)) and isinstance(role := fields.get("role"), str):
            # A ChatMessage may have any role.
            found = [replace(message, role=role) for message in shapes.read(fields | {"role": "system"}, ignore)]
        is_whole = len(found) == 1 and found[0].role != "tool" and isinstance(fields.get("content"), list)
        return [described(message, fields, fields["content"] if is_whole else message.content) for message in found]


def _split_list(data: bytes) -> list[MessageEntry] | None:
    """The items of a msgpack array. None for anything else."""
    if not data or not (0x90 <= data[0] <= 0x9F or data[0] in (0xDC, 0xDD)):
        return None
    reader, entries = msgpack_codec.cursor(data), []
    try:
        for _ in range(reader.read_array_header()):
            start = reader.tell()
            reader.skip()
            entries.append(MessageEntry(data[start : reader.tell()]))
    except msgpack_codec.PARSE_ERRORS as error:
        raise msgpack_codec.damaged(error) from None
    return entries


def _msgpack_of(thread: Thread, channel: str, value: Value) -> bytes:
    stored = codec.as_serialized(thread.in_python_form(channel, value))
    if not codec.is_delta_snapshot(stored):
        return stored.data if stored.tag == "msgpack" else b"\xc0"
    return stored.data[codec.EXT_CODE_OFFSET[stored.data[0]] + 1 :]


class Update(NamedTuple):
    entries: list[MessageEntry]
    overwrites: bool = False


def update_of(thread: Thread, channel: str, value: Value) -> Update:
    """The messages in one write, which may be a list, a single message or an `Overwrite`."""
    data = _msgpack_of(thread, channel, value)
    if (entries := _split_list(data)) is not None:
        # The tuple `("user", "hi")` is stored as a list, but is one message.
        is_pair = len(entries) == 2 and len(entries[0].data) < 16 and entries[0].raw in _ROLES
        return Update([MessageEntry(data)] if is_pair else entries)
    if whole := whole_value(raw := msgpack_codec.unpack(data)):
        return Update(_split_list(msgpack_codec.pack(whole[0])) or [], overwrites=True)
    return Update([] if raw is None else [MessageEntry(data)])


def add_messages(entries: list[MessageEntry], updates: Sequence[Update]) -> list[MessageEntry]:
    """The list after these updates, by the rules of LangGraph's `add_messages`."""
    if not updates:
        return entries
    by_id: dict[object, MessageEntry] = {entry.id or entry: entry for entry in entries}
    for update in updates:
        if update.overwrites:
            by_id = {}
        merge(by_id, ((entry.id or entry, None if entry.is_removal else entry) for entry in update.entries))
    return list(by_id.values())


def channel_in(thread: Thread, record: CheckpointRecord, channel: str) -> str:
    versions = thread.checkpoint(record.checkpoint).channel_versions
    return ROOT if channel == MESSAGES and MESSAGES not in versions and ROOT in versions else channel


def checkpointed(thread: Thread, record: CheckpointRecord, channel: str) -> list[MessageEntry]:
    checkpoint, address = thread.checkpoint(record.checkpoint), record.address
    counters = record.metadata.get(DELTA_COUNTERS)
    if channel in checkpoint.channel_values:
        history = ChannelHistory((checkpoint.channel_values[channel],), [])
    elif channel in checkpoint.channel_versions or (isinstance(counters, dict) and channel in counters):
        history = thread.history(address, [channel])[channel]
    else:
        return []
    return replayed(thread, address.namespace, channel, history)


def replayed(thread: Thread, namespace: str, channel: str, history: ChannelHistory) -> list[MessageEntry]:
    """The list that a channel's last stored value and the writes since then add up to."""
    (seed, writes), entries = history, list[MessageEntry]()
    for value in map(thread.decrypted, seed):
        if (transcript := thread.transcript(namespace, value)) is None:
            entries = _split_list(_msgpack_of(thread, channel, value)) or []
        else:
            entries = [MessageEntry(_msgpack_of(thread, channel, entry)) for entry in transcript]
    return add_messages(entries, [update_of(thread, channel, write.value) for write in writes])


def entries_at(
    thread: Thread, record: CheckpointRecord, channel: str = MESSAGES, *, pending: bool = True
) -> list[MessageEntry]:
    """The list at a checkpoint. With `pending`, the writes of its finished tasks are applied, as in `get_state`."""
    channel = channel_in(thread, record, channel)
    entries = checkpointed(thread, record, channel)
    writes = [write for write in record.writes if pending and write.channel == channel]
    # The `update` of a `Command` is a step of its own, before that of the tasks.
    for is_command in True, False:
        step = [update_of(thread, channel, w.value) for w in writes if (w.task_id == NULL_TASK) == is_command]
        entries = _after_step(entries, step)
    return entries


def _after_step(entries: list[MessageEntry], updates: list[Update]) -> list[MessageEntry]:
    """Within one step, an `Overwrite` discards the other writes, even those that follow it."""
    for at, update in enumerate(updates):
        # A write that starts with the whole list, in which messages have no ids, is to a channel with no reducer.
        if (
            entries
            and not entries[0].id
            and [e.data for e in update.entries[: len(entries)]] == [e.data for e in entries]
        ):
            updates[at] = update._replace(overwrites=True)
    return add_messages(entries, [update for update in updates if update.overwrites] or updates)


def flattened(entries: Iterable[MessageEntry]) -> Iterator[dict[str, Any]]:
    return (message for entry in entries for message in entry.messages)
