"""A checkpoint's conversation, from a list, a DeltaChannel or a transcript, and when each message first appeared."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgpack
from sqlalchemy import select

from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.db import sql
from langgraph_compat.db.remnants import PrunedError
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.thread.thread import Thread, as_plain
from langgraph_compat.wire import codec, msgpack_codec
from langgraph_compat.wire import messages as shapes
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    CheckpointRecord,
    Metadata,
    Value,
    updates_in,
)
from langgraph_compat.wire.values import Ext, RawExt, ignore

MESSAGES = "messages"
# The one channel of a graph whose whole state is a list of messages.
_ROOT = "__root__"
_REMOVE_ALL = "__remove_all__"
# What LangChain's approval middleware and deepagents put in a tool's result.
EDIT_NOTICE = re.compile(r".*? Executed instead: (\S+) with arguments [^\n]*\.(?:\n\nTool response:\s*|$)")
REJECTION = "User rejected the tool call"
NO_RESULT = re.compile(r"Tool call .* with id .* (did not complete|was cancelled) - ")


class MessageEntry:
    """One item of a message list, in msgpack. Listing a thread decodes only the few that it shows."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @cached_property
    def raw(self) -> Any:
        return msgpack_codec.unpack(self.data)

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

    @property
    def is_removal(self) -> bool:
        return self._shallow_fields.get("type") == "remove"

    @property
    def is_summary(self) -> bool:
        """Whether LangChain's summarization put this message in the place of earlier ones."""
        match self._fields:
            case {"additional_kwargs": {"lc_source": "summarization"}}:
                return True
        return False

    def _is_rejection(self, message: shapes.Message) -> bool:
        """LangGraph.js marks a reviewer's rejection in a field. Python shows it only in the message's text."""
        match self._fields:
            case {"additional_kwargs": {"lc_data": {"decision": "reject"}}}:
                return True
        return message.role == "tool" and message.text.startswith(REJECTION)

    @cached_property
    def content_key(self) -> Hashable:
        """A key that matches an input such as `("user", "hi")` with the message that the reducer makes of it."""
        return tuple((message["role"], message["text"], message["tool_call_id"]) for message in self.messages)

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """The entry as plain messages: several if it holds tool results as blocks, and none if it is no message."""
        fields, role = self._fields, None
        if not (found := shapes.read(fields, ignore)) and isinstance(role := fields.get("role"), str):
            found = shapes.read(fields | {"role": "system"}, ignore)  # a ChatMessage may have any role
        is_whole = len(found) == 1 and found[0].role != "tool" and isinstance(fields.get("content"), list)
        return [
            {
                "role": role or message.role,
                "content": as_plain(fields["content"]) if is_whole else message.content,
                "text": message.text,
                "id": self.id,
                "name": message.name,
                "tool_calls": [call._asdict() for call in message.calls],
                "tool_call_id": message.call_id,
                "status": None if message.role != "tool" else "error" if message.failed else "success",
                "rejected": self._is_rejection(message),
                "created_at": None,
            }
            for message in found
        ]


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
        return Update(entries)
    match msgpack_codec.unpack(data):
        case None:
            return Update([])
        case (
            Ext(payload=[_, "Overwrite", {"value": new}, *_])
            | {"__overwrite__": new}
            | {"type": "__overwrite__", "value": new}
        ):
            return Update(_split_list(msgpack_codec.pack(new)) or [], overwrites=True)
    return Update([MessageEntry(data)])


def add_messages(entries: list[MessageEntry], updates: Sequence[Update]) -> list[MessageEntry]:
    """The list after these updates, by the rules of LangGraph's `add_messages`."""
    if not updates:
        return entries
    by_id: dict[object, MessageEntry] = {entry.id or entry: entry for entry in entries}
    for update in updates:
        if update.overwrites:
            by_id = {}
        for entry in update.entries:
            if not entry.is_removal:
                by_id[entry.id or entry] = entry
            elif entry.id == _REMOVE_ALL:
                by_id = {}
            else:
                by_id.pop(entry.id, None)
    return list(by_id.values())


def _channel_in(thread: Thread, record: CheckpointRecord, channel: str) -> str:
    versions = thread.checkpoint(record.checkpoint).channel_versions
    return _ROOT if channel == MESSAGES and MESSAGES not in versions and _ROOT in versions else channel


def _checkpointed(thread: Thread, record: CheckpointRecord, channel: str) -> list[MessageEntry]:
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
    channel = _channel_in(thread, record, channel)
    entries = _checkpointed(thread, record, channel)
    updates = [update_of(thread, channel, w.value) for w in record.writes if pending and w.channel == channel]
    for at, update in enumerate(updates):
        # A write that starts with the whole list, in which messages have no ids, is to a channel with no reducer.
        if (
            entries
            and not entries[0].id
            and [e.data for e in update.entries[: len(entries)]] == [e.data for e in entries]
        ):
            updates[at] = update._replace(overwrites=True)
    return add_messages(entries, updates)


def flattened(entries: Iterable[MessageEntry]) -> Iterator[dict[str, Any]]:
    return (message for entry in entries for message in entry.messages)


def _ancestry(tables: Tables) -> Any:
    row = tables.checkpoints.c
    columns = row.checkpoint_id, row.parent_checkpoint_id, tables.dialect.as_text(row.metadata)
    return select(*columns).where(sql.in_namespace(tables.checkpoints))


def _ancestors(thread: Thread, record: CheckpointRecord) -> dict[str, Metadata]:
    """The metadata of the checkpoint's stored ancestors and of itself, by id and oldest first."""
    found = thread.conn.run(_ancestry, thread=thread.thread_id, ns=record.address.namespace)
    rows, line, current = {row[0]: row for row in found}, {}, record.address.checkpoint_id
    while current in rows and current not in line:
        line[current] = metadata_of(rows[current][2])
        current = rows[current][1]
    return dict(reversed(line.items()))


def skips_steps(before: Metadata, after: Metadata) -> bool:
    """Whether steps ran between two checkpoints and stored nothing, as with `durability="exit"`."""
    first, second = before.get("step"), after.get("step")
    return not (isinstance(first, int) and isinstance(second, int) and second - first <= 1)


def _identities(entries: Sequence[MessageEntry]) -> list[Hashable]:
    """A key for each entry: its id or, if it has none, its bytes and the number of equal entries so far."""
    counts, found = Counter[bytes](), list[Hashable]()
    for entry in entries:
        counts[entry.data] += 1
        found.append(entry.id or (entry.data, counts[entry.data]))
    return found


class _FirstSeen:
    """Finds the first checkpoint, among a checkpoint's ancestors, that holds each message.

    Writes are small and explain most messages. States are large, so they are read only for the rest, by bisection.
    """

    def __init__(self, thread: Thread, record: CheckpointRecord, channel: str) -> None:
        self._thread, self._record, self._channel = thread, record, channel
        self._metadata = _ancestors(thread, record)
        self.line = list(self._metadata)

    def places(self, entries: list[MessageEntry], wanted: Iterable[int]) -> dict[int, int]:
        """For each `wanted` index of `entries`, the index in `line` of the first checkpoint that holds it."""
        names, last = _identities(entries), len(self.line) - 1
        written, gaps = self._from_writes(entries)
        found = {at: written[at] for at in wanted if at in written}
        self._bisect([0, *gaps], {at: names[at] for at in found}, found)
        unexplained = {at: names[at] for at in wanted if at not in written}
        found |= dict.fromkeys(unexplained, last)
        self._bisect(list(range(last)), unexplained, found)
        return found

    def _from_writes(self, entries: list[MessageEntry]) -> tuple[dict[int, int], list[int]]:
        """The places that the writes give, and the checkpoints whose state the stored writes may not explain."""
        by_id, by_content, gaps = dict[str, int](), defaultdict[Hashable, list[int]](list), []
        places, last = {name: at for at, name in enumerate(self.line)}, len(self.line) - 1
        for name, writes in self._thread.writes(self._record.address.namespace, self.line, [self._channel]):
            following = min(places[name] + 1, last)
            after = self._metadata[self.line[following]]
            if skips_steps(self._metadata[name], after) and not updates_in(after, self._channel):
                gaps.append(following)
            for write in writes:
                for entry in update_of(self._thread, self._channel, write.value).entries:
                    if entry.id is None:
                        by_content[entry.content_key].append(following)
                    elif not entry.is_removal:
                        by_id[entry.id] = min(following, by_id.get(entry.id, following))
        found = {at: by_id[entry.id] for at, entry in enumerate(entries) if entry.id in by_id}
        # The reducer gives an id to a message that was written without one.
        alike = defaultdict[Hashable, list[int]](list)
        for at, entry in enumerate(entries if by_content else ()):
            if at not in found:
                alike[entry.content_key].append(at)
        for content_key, held in alike.items():
            if len(held) == len(by_content[content_key]):
                found |= zip(held, sorted(by_content[content_key]), strict=True)
        return found, sorted(gaps)

    def _bisect(self, candidates: list[int], names: dict[int, Hashable], found: dict[int, int]) -> None:
        names = {at: name for at, name in names.items() if candidates and found[at] > candidates[0]}
        if not names:
            return
        middle = len(candidates) // 2
        held = self._held_at(candidates[middle])
        present = {at: name for at, name in names.items() if name in held}
        found |= {at: min(found[at], candidates[middle]) for at in present}
        del held
        self._bisect(candidates[:middle], present, found)
        self._bisect(candidates[middle + 1 :], {at: names[at] for at in names.keys() - present.keys()}, found)

    def _held_at(self, place: int) -> set[Hashable]:
        record = self._thread.record(self._record.address.namespace, self.line[place])
        try:
            return set(_identities(_checkpointed(self._thread, record, self._channel))) if record else set()
        except (DamagedDataError, PrunedError):
            return set()  # a damaged or pruned ancestor affects only the time of a message


def conversation(
    thread: Thread,
    record: CheckpointRecord,
    channel: str = MESSAGES,
    *,
    pending: bool = True,
    timed: slice = slice(None),
) -> list[dict[str, Any]]:
    """The messages in plain JSON. Only those in `timed` get a `created_at`, which takes more reads."""
    entries = entries_at(thread, record, channel, pending=pending)
    owners = [at for at, entry in enumerate(entries) for _ in entry.messages]
    if wanted := set(owners[timed]):
        first = _FirstSeen(thread, record, _channel_in(thread, record, channel))
        for at, place in first.places(entries, wanted).items():
            time = thread.checkpoint_time(record.address.namespace, first.line[place])
            for message in entries[at].messages:
                message["created_at"] = time and time.isoformat()
    found, names = list(flattened(entries)), dict[str, str]()
    for message in found:
        names |= {call["id"]: call["name"] for call in message["tool_calls"]}
        message["name"] = message["name"] or names.get(message["tool_call_id"])
    return found
