"""Dropping what a deep agent removed from the history that its DeltaChannels are rebuilt from.

A removed message or file stays in the last snapshot and in the writes since. For deepagents' own reducers, whose rules
are known, a prune puts what remains on a stub as one write, and links the oldest checkpoint that stays to that stub.
No checkpoint is rewritten, so its versions and counters stay true. Any other reducer's writes are carried as they are.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import CompatError, RefusedError
from langgraph_compat.maintenance.stubs import Addition, stub_like
from langgraph_compat.maintenance.survivors import Survivors
from langgraph_compat.reader.thread_index import AncestorDependencies, ThreadIndex
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.thread.deltas import is_deep_agent, merge, whole_value
from langgraph_compat.wire import codec, compact, ids, sqlite_document
from langgraph_compat.wire.messages import fields_of
from langgraph_compat.wire.records import (
    STUB,
    Address,
    Checkpoint,
    CheckpointRecord,
    Cipher,
    Serialized,
    Value,
    updates_in,
)
from langgraph_compat.wire.values import ESCAPED, OVERWRITE

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

_MESSAGES, _FILES = _KNOWN = "messages", "files"


class _UnknownError(Exception):
    """The values do not have the shapes that deepagents' reducers take and give."""


class _UnreadableError(Exception):
    """Only a serializer or a key that is not at hand reads them."""


def _items(channel: str, raw: Any) -> Iterator[tuple[object, Any]]:
    """Each file or message by its path or id, with None for a removal. A message with no id has a key of its own."""
    if channel == _FILES:
        if type(raw) is not dict or ESCAPED in raw:
            raise _UnknownError
        yield from raw.items()
        return
    for item in raw if type(raw) is list else [raw]:
        if not (fields := fields_of(item)) or not isinstance(key := fields.get("id"), str | None):
            raise _UnknownError
        match item:
            case {"lc": 1, "id": [*_, "RemoveMessage"]}:
                yield key, None
            case _:
                is_removal = fields.get("role", fields.get("type")) == "remove"
                yield (object() if key is None else key), (None if is_removal else item)


def _reduced(channel: str, seed: Sequence[Any], writes: Iterable[Any]) -> dict[object, Any]:
    state: dict[object, Any] = {}
    for whole, raw in [
        *((whole_value(raw) or (raw,), raw) for raw in seed),
        *((whole_value(raw), raw) for raw in writes),
    ]:
        if whole:
            items = [] if whole[0] is None else list(_items(channel, whole[0]))
            if len(state := dict(items)) < len(items) or None in state.values():
                raise _UnknownError
        else:
            merge(state, _items(channel, raw), are_files=channel == _FILES)
    return state


class _Folder:
    def __init__(self, conn: Connection, address: Address, serializer: "Serializer | None", is_js: bool) -> None:
        self._address, self._serializer, self._is_js = address, serializer, is_js
        self._reader = ThreadReader(conn, address.thread_id, serializer)
        self._tag = "json" if is_js else "msgpack"
        self._cipher: Cipher | None = None

    def _opened(self, stored: Checkpoint | Serialized) -> Checkpoint:
        opened = sqlite_document.split(stored)
        opened = sqlite_document.split(self._plain(opened)) if isinstance(opened, Serialized) else opened
        assert isinstance(opened, Checkpoint)
        return opened

    def _plain(self, value: Value) -> Serialized:
        plain, serializer = codec.as_serialized(value), self._serializer
        if serializer is not None and ("+" in plain.tag or plain.tag in compact.BUNDLE_TAGS):
            self._cipher = serializer.cipher
            try:
                plain = serializer.decrypt(plain)
            except Exception:  # a cipher raises what it likes
                raise _UnreadableError from None
        if not codec.is_readable(plain.tag) or not (serializer is None or serializer.has_stock_bytes):
            raise _UnreadableError
        return Serialized(*plain)

    def _raw(self, value: Value) -> Any:
        if (plain := self._plain(value)).tag not in (self._tag, "null"):
            raise _UnknownError
        if self._is_js:
            from langgraph_compat.layouts.js.stock.values import may_have_edits

            if may_have_edits(plain.data):  # how Python reads an edited tool call depends on the write that has it
                raise _UnknownError
        return codec.load(plain)

    def _read(self, address: Address, channels: Iterable[str]) -> tuple[CheckpointRecord, dict[str, ChannelHistory]]:
        """The checkpoint, and for each channel either its own value or its history."""
        [record] = self._reader.resolved(self._reader.conn.backend.load([address]))
        values = self._opened(record.checkpoint).channel_values
        own = {name: ChannelHistory((values[name],), []) for name in channels if name in values}
        return record, own | self._reader.history(address, [c for c in channels if c not in own], self._opened)

    def fold(self, needs: frozenset[str], ancestors: list[Address], parent: Address) -> Addition | None:
        """None unless the ancestors that stay hold a message or a file that the checkpoint no longer has."""
        record, histories = self._read(self._address, needs.union(_KNOWN))
        held, states = {channel: list[Any]() for channel in _KNOWN}, {}
        for channel in _KNOWN:
            seed, writes = histories[channel]
            held[channel] += map(self._raw, [*seed, *(write.value for write in writes)])
            states[channel] = _reduced(channel, held[channel][: len(seed)], held[channel][len(seed) :])
        with suppress(RefusedError):  # the official prune cut an ancestor's history, so nothing is lost with it
            for ancestor, found in (self._read(address, _KNOWN) for address in ancestors):
                for channel, (seed, writes) in found.items():
                    writes = [*writes, *(write for write in ancestor.writes if write.channel == channel)]
                    held[channel] += map(self._raw, [*seed, *(write.value for write in writes)])
            if all(_holds_all(channel, states[channel], held[channel]) for channel in _KNOWN):
                return None
        carried = []
        for channel in sorted(needs):
            if channel in _KNOWN:
                state = states[channel] if channel == _FILES else list(states[channel].values())
                carried.append((channel, codec.dump(self._tag, state)))
                continue
            seed, writes = histories[channel]
            for raw in map(self._raw, seed):  # an `Overwrite` starts a replay anew, as a snapshot does
                if codec.transcript_ref(codec.dump(self._tag, raw)):
                    raise _UnknownError
                carried.append((channel, codec.dump(self._tag, {OVERWRITE: (whole_value(raw) or (raw,))[0]})))
            carried += ((channel, self._plain(write.value)) for write in writes)
        return self._on_a_stub(record, carried, parent)

    def _on_a_stub(self, record: CheckpointRecord, carried: list[tuple[str, Serialized]], parent: Address) -> Addition:
        if (made := ids.time_of(parent.checkpoint_id)) is None or not isinstance(record.metadata.get("step"), int):
            raise _UnknownError
        address = parent._replace(checkpoint_id=ids.mint(int(made * 1e9) - 10**6))
        metadata = {key: value for key, value in record.metadata.items() if key == "parents"}
        metadata |= {"source": "loop", "step": record.metadata["step"] - 1}
        metadata[STUB] = {channel: updates_in(record.metadata, channel) for channel, _ in carried}
        [stored] = self._reader.conn.backend.load([record.address])
        if (stub := stub_like(stored, address, metadata, self._serializer)) is None:
            raise _UnreadableError
        return Addition(stub, carried, self._cipher, record.address)


def _holds_all(channel: str, state: dict[object, Any], values: list[Any]) -> bool:
    unnamed = [item for key, item in state.items() if not isinstance(key, str)]
    wholes = ((whole_value(raw) or (raw,))[0] for raw in values)
    items = (each for raw in wholes if raw is not None for each in _items(channel, raw))
    return all(item is None or item == state.get(key) or item in unnamed for key, item in items)


def plan(
    index: ThreadIndex, dependencies: AncestorDependencies, survivors: Survivors, serializer: "Serializer | None"
) -> tuple[list[Addition], list[Address]]:
    """The folds, and the ancestors whose values could not be read to tell whether one is due."""
    folds, unread = list[Addition](), list[Address]()
    for address, needs, ancestors in survivors.starts():
        shape, parent = dependencies.shape(address), dependencies.parent(address)
        if parent is not None and not shape.borrows_sends and is_deep_agent(index, address, frozenset(shape.versions)):
            try:
                folder = _Folder(index.conn, address, serializer, shape.is_js)
                folds += filter(None, [folder.fold(needs, ancestors, parent)])
            except _UnreadableError:
                unread += ancestors
            except (_UnknownError, CompatError):  # damage must go on showing
                continue
    return folds, unread
