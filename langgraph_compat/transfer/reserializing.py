"""Copied values, from the form that one serializer gave them to the form that another would.

Between LangGraph's own serializers only the cipher changes, so no object is built. A custom serializer's bytes
mean nothing to anyone else, so there each value is loaded and dumped.
"""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_compat.backends.base import Backend
from langgraph_compat.backends.bulk import SENDS
from langgraph_compat.errors import CompatError, DamagedDataError, RefusedError, SerializationError
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.transfer.masking import Masking
from langgraph_compat.transfer.recoding import DECRYPT, Recoding, Staleness, canonical_text, fingerprint
from langgraph_compat.upgrade import compact_v1
from langgraph_compat.wire import codec, compact, msgpack_codec, sqlite_document
from langgraph_compat.wire.compact import has_one_key
from langgraph_compat.wire.records import (
    TASKS,
    Address,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Metadata,
    Serialized,
    ThreadItem,
    Transcript,
    TranscriptEntry,
    Value,
)
from langgraph_compat.wire.session_format import IMPORT_MARK, MARK
from langgraph_compat.wire.thread_metadata import title_in, with_title

_WHOLE = "(the whole checkpoint)"
# The tag of a pickled object on its way to a custom serializer. Stored values with this tag are refused, so only
# pickles that this process made are loaded.
_OBJECT = "compat-object"
_PREVIEWS = ("last_user_message", "last_assistant_message")


@cache
def _stock_serializer(pickles: bool = False) -> Serializer:
    return Serializer(JsonPlusSerializer(pickle_fallback=pickles), False)


def without_values(metadata: Metadata) -> Metadata:
    """The metadata without the keys that quote the state, since metadata is never encrypted."""
    kept = {key: value for key, value in metadata.items() if key != "writes"}
    if isinstance(mark := kept.get(MARK), dict) and isinstance(derived := mark.get("derived"), dict):
        kept[MARK] = mark | {"derived": {key: value for key, value in derived.items() if key not in _PREVIEWS}}
    if isinstance(mark := kept.get(IMPORT_MARK), dict):
        kept[IMPORT_MARK] = {key: value for key, value in mark.items() if key != "patch"}
    return kept


def _is_stock(value: Serialized) -> bool:
    try:
        codec.check(value)
    except DamagedDataError:
        return False
    return codec.is_readable(value.tag)


def _tag_of(serializer: Serializer, value: Any, address: Address) -> str | None:
    try:
        return serializer.dumps_plain(value, address, "(any)").tag
    except SerializationError:
        return None


def _with_sorted_sets(code: int, data: bytes) -> Any:
    """A msgpack extension, with a set's members in an order that does not depend on the set's history."""
    try:
        payload = ormsgpack.unpackb(data, ext_hook=_with_sorted_sets, option=ormsgpack.OPT_NON_STR_KEYS)
    except ValueError:
        return code, data
    match payload:
        case ["builtins", "set" | "frozenset" as kind, list(members)]:
            return kind, sorted(map(canonical_text, members))
    return code, payload


class SerializerRecoding(Recoding):
    """`source` is None for an archive, or a database that was not given as a saver."""

    def __init__(
        self,
        source: Serializer | None,
        target: Serializer,
        thread_id: str,
        backend: type[Backend],
        masking: Masking,
        encrypts: bool,
        guards_ciphertext: bool,
    ) -> None:
        """`guards_ciphertext` refuses encrypted values, for a target that may read them and writes plain ones."""
        super().__init__(masking)
        self.source, self.target, self.backend = source, target, backend
        self.encrypts, self.guards_ciphertext = encrypts, guards_ciphertext
        self.cipher = target.cipher
        self.hides = target.cipher is not None or not target.has_stock_bytes
        self._address = Address(thread_id, "", "(any)")
        self._first: dict[str, ThreadItem] = {}

    def from_source(self, items: Iterable[ThreadItem]) -> Iterator[ThreadItem]:
        # The target's serializer is tried too, for its own archives and for threads that an interrupted run re-keyed.
        plain = None if self.target.has_stock_bytes else _stock_serializer()
        return super().from_source(
            self._opened("source", items, _Opener(self, [self.source, self.target, plain], None))
        )

    def from_target(self, items: Iterable[ThreadItem], staleness: Staleness | None = None) -> Iterator[ThreadItem]:
        plain = None if self.target.has_stock_bytes else _stock_serializer()
        opener = _Opener(self, [self.target, self.source, plain], staleness)
        return super().from_target(self._opened("target", items, opener), staleness)

    def _opened(self, side: str, items: Iterable[ThreadItem], opener: "_Opener") -> Iterator[ThreadItem]:
        for item in items:
            self._first.setdefault(side, item)
            yield opener.item(item)

    def is_in_place(self) -> bool:
        return len(set(map(fingerprint, self._first.values()))) == 1

    def _object(self, channel: str, value: Value) -> Any:
        if not isinstance(value, Serialized):
            return value
        if value.tag == _OBJECT:
            return pickle.loads(value.data)
        reader = self.source if self.source is not None and self.source.has_stock_bytes else _stock_serializer()
        return reader.loads_plain(value, self._address, channel)

    def serialized(self, channel: str, value: Serialized) -> Serialized:
        if self.target.has_stock_bytes:
            return value
        return self.target.dumps_plain(self._object(channel, value), self._address, channel)

    def sealed(self, channel: str, value: Serialized) -> Serialized:
        return self.target.encrypt(self.serialized(channel, value))

    def sealed_title(self, metadata: Metadata) -> Metadata:
        if not (self.hides and isinstance(title := title_in(metadata), str)):
            return metadata
        return with_title(metadata, self.target.dumps(title, self._address, "title"))

    def sealed_checkpoint(self, checkpoint: Checkpoint | Serialized) -> Checkpoint | Serialized:
        if self.target.has_stock_bytes:
            return self.target.encrypt(checkpoint) if isinstance(checkpoint, Serialized) else checkpoint
        split = sqlite_document.split(checkpoint)
        assert isinstance(split, Checkpoint)
        values = {name: self._object(name, value) for name, value in split.channel_values.items()}
        live = {**split.fields, "channel_values": values}
        if live.get(SENDS):
            live[SENDS] = self._object(TASKS, codec.dump("msgpack", live[SENDS]))
        return self.target.dumps_checkpoint(live, self._address)

    def fingerprint(self, item: ThreadItem) -> int:
        if self.target.has_stock_bytes or isinstance(item, Transcript):
            return fingerprint(item)
        if isinstance(item, TranscriptEntry):
            return fingerprint(item._replace(value=self._comparable("entries", item.value)))
        writes = tuple(write._replace(value=self._comparable(write.channel, write.value)) for write in item.writes)
        if isinstance(item, LooseWrites):
            return fingerprint(LooseWrites(item.address, writes))
        split = sqlite_document.split(item.checkpoint)
        assert isinstance(split, Checkpoint)
        values: dict[str, Value] = {name: self._comparable(name, v) for name, v in split.channel_values.items()}
        return fingerprint(replace(item, checkpoint=Checkpoint(split.fields, values), writes=writes))

    def _comparable(self, channel: str, value: Value) -> Serialized:
        """The same bytes for equal objects, whichever serializer they came through."""
        tag, data = _stock_serializer(True).dumps_plain(live := self._object(channel, value), self._address, channel)
        if tag == "pickle":  # one more round, since a pickle records which equal strings were one object
            return Serialized(tag, pickle.dumps(pickle.loads(pickle.dumps(live))))
        if tag != "msgpack":
            return Serialized(tag, data)
        raw = ormsgpack.unpackb(data, ext_hook=_with_sorted_sets, option=ormsgpack.OPT_NON_STR_KEYS)
        return Serialized(tag, canonical_text(raw).encode())


class _Opener:
    """Takes one thread's items in order, and gives them with no cipher and no custom serializer left on them."""

    def __init__(
        self, recoding: SerializerRecoding, readers: list[Serializer | None], staleness: Staleness | None
    ) -> None:
        self._recoding, self._target, self._staleness = recoding, recoding.target, staleness
        self._readers = [reader for reader in dict.fromkeys(readers) if reader is not None]
        self._has_custom_reader = not all(reader.has_stock_bytes for reader in self._readers)
        self._last: dict[str, tuple[Serialized, Checkpoint | Serialized]] = {}
        self._sends: dict[tuple[str, str | None], list[Serialized]] = {}

    def item(self, item: ThreadItem) -> ThreadItem:
        if isinstance(item, Transcript):
            return item
        if isinstance(item, TranscriptEntry):
            where = Address(item.thread_id, item.namespace, f"transcript {item.transcript_id}")
            return item._replace(value=self._value(item.value, where, "entries"))
        address = item.address
        writes = tuple(w._replace(value=self._value(w.value, address, w.channel)) for w in item.writes)
        if isinstance(item, LooseWrites):
            return LooseWrites(address, writes)
        metadata = without_values(item.metadata) if self._recoding.hides else item.metadata
        self._note_stale(self._recoding.hides and canonical_text(metadata) != canonical_text(item.metadata))
        if isinstance(title := title_in(metadata), Serialized):
            metadata = with_title(metadata, self._recoding._object("title", self._value(title, address, "title")))
        self._note_stale(self._recoding.hides and isinstance(title, str))
        record = CheckpointRecord(address, item.parent_id, self._checkpoint(item), metadata, writes)
        return self._with_sends(record)

    def _note_stale(self, is_stale: bool) -> None:
        if self._staleness is not None:
            self._staleness.is_stale |= is_stale

    def _checkpoint(self, record: CheckpointRecord) -> Checkpoint | Serialized:
        if isinstance(checkpoint := record.checkpoint, Serialized):
            result = self._opened(checkpoint, record.address, _WHOLE)
            self._note_stale(self._recoding.backend.bulk_writer().would_split(result))
            return result
        values: dict[str, Value] = {}
        for name, value in checkpoint.channel_values.items():
            self._note_stale(self._recoding.hides and not isinstance(value, Serialized))
            values[name] = self._value(value, record.address, name) if isinstance(value, Serialized) else value
        return Checkpoint(checkpoint.fields, values)

    def _with_sends(self, record: CheckpointRecord) -> CheckpointRecord:
        """The record with its parent's Sends, which reading Postgres leaves out while they are encrypted."""
        checkpoint, (_, namespace, checkpoint_id) = record.checkpoint, record.address
        if isinstance(checkpoint, Serialized) or checkpoint.v >= 4:
            return record
        if own := [write.value for write in record.writes if write.channel == TASKS]:
            self._sends[namespace, checkpoint_id] = own
        sends = self._sends.get((namespace, record.parent_id), [])
        if SENDS in checkpoint.fields or not sends or not all(codec.is_readable(send.tag) for send in sends):
            return record
        fields = {**checkpoint.fields, SENDS: list(map(codec.load, sends))}
        return replace(record, checkpoint=Checkpoint(fields, checkpoint.channel_values))

    def _value(self, value: Serialized, address: Address, channel: str) -> Serialized:
        result = self._opened(value, address, channel)
        assert isinstance(result, Serialized)
        return result

    def _opened(self, value: Serialized, address: Address, channel: str) -> Checkpoint | Serialized:
        if (last := self._last.get(channel)) is not None and last[0] == value:
            return last[1]
        errors = []
        for reader in self._readers:
            try:
                result = self._read(reader, value, address, channel)
            except Exception as error:  # each cipher and serializer has its own error classes
                errors.append(error)
                continue
            if self._recoding.guards_ciphertext and "+" in value.tag:
                raise RefusedError(
                    f"Thread {address.thread_id!r} was left out: it is stored as {value.tag!r}, and the target's "
                    f"`serde` writes plain values. {DECRYPT}"
                )
            if errors:  # a few bytes can parse under two serializers, and the one that just worked is the likelier
                self._readers.sort(key=lambda other: other is not reader)
            if self._staleness is not None:
                self._check_staleness(self._staleness, reader, value, address, channel)
            self._last[channel] = value, result
            return result
        ours = next((error for error in errors if isinstance(error, CompatError)), None)
        raise RefusedError(
            f"Thread {address.thread_id!r} was left out: no serializer that was given can turn channel {channel!r} of "
            f"checkpoint {address.checkpoint_id!r}, stored as {value.tag!r}, into what the target's would write. "
            + (f"{ours} " if ours else "")
            + "If it is encrypted or custom, give the source as a saver with the `serde` that wrote it. To keep "
            "the stored bytes as they are, give the target as a URL or path."
        ) from (ours or errors[0])

    def _read(self, reader: Serializer, value: Serialized, address: Address, channel: str) -> Checkpoint | Serialized:
        plain = reader.decrypt(value)
        if reader.has_stock_bytes:
            if codec.is_readable(plain.tag):
                # A cipher that checks nothing gives noise for a wrong key, and custom bytes may have these tags.
                if plain is not value or self._has_custom_reader:
                    codec.check(plain)
                return plain
            if plain.tag == "pickle" and self._target.has_stock_bytes and self._target.reads_pickles:
                return plain
        live = self._loaded(reader, plain, address, channel)
        if channel == _WHOLE and not (isinstance(live, dict) and isinstance(live.get("channel_values"), dict)):
            raise SerializationError("It does not load as a checkpoint.")
        if self._target.has_stock_bytes:
            return self._target.dumps_plain(live, address, channel)
        if channel != _WHOLE:
            return self._as_object_value(live, address, channel)
        fields = {**live, "channel_values": None}
        if fields.get(SENDS):
            fields[SENDS] = msgpack_codec.unpack(_stock_serializer().dumps_plain(fields[SENDS], address, TASKS).data)
        return Checkpoint(
            fields, {name: self._as_object_value(v, address, name) for name, v in live["channel_values"].items()}
        )

    def _loaded(self, reader: Serializer, plain: Serialized, address: Address, channel: str) -> Any:
        """Load a value, unless a custom serializer would misread LangGraph's own bytes, which raises no error."""
        if reader.has_stock_bytes or not _is_stock(plain):
            return reader.loads_plain(plain, address, channel)
        probes: tuple[Any, ...] = ([], b"", bytearray(), None)
        if reader is self._recoding.source or any(_tag_of(reader, probe, address) == plain.tag for probe in probes):
            live = reader.loads_plain(plain, address, channel)
            # MessagePack parsers stop after one item, so a wrong value is made of the first few bytes.
            if 2 * len(reader.dumps_plain(live, address, channel).data) >= len(plain.data):
                return live
        raise ValueError("Another serializer wrote it.")

    def _as_object_value(self, live: Any, address: Address, channel: str) -> Serialized:
        """Pickle an object for the target's serializer, since LangGraph's own form would turn a tuple into a list."""
        if channel == TASKS and type(live).__name__ == "Send":
            return _stock_serializer(True).dumps_plain(
                live, address, channel
            )  # an old checkpoint's Sends are compared with it
        return Serialized(_OBJECT, pickle.dumps(live))

    def _check_staleness(
        self, staleness: Staleness, reader: Serializer, value: Serialized, address: Address, channel: str
    ) -> None:
        """Write the value again: another tag shows that it is stale, and the same bytes that it is not."""
        target, source = self._target, self._recoding.source
        staleness.is_stale |= reader is not target or compact_v1.may_mix_keys(target, value)
        if staleness.is_stale or not self._recoding.hides:
            return
        written = value
        if value.tag in compact.BUNDLE_TAGS:
            written = compact.bundled_head(value.data).sealed
        again = target.encrypt(target.decrypt(written))
        staleness.is_stale = again.tag != written.tag
        is_current = again == written or has_one_key(target.cipher)
        if not target.has_stock_bytes:
            live = target.loads_plain(plain := target.decrypt(value), address, channel)
            one, other = (target.dumps_plain(live, address, channel) for _ in range(2))
            staleness.is_stale |= one.tag != plain.tag
            is_current &= one == other  # a serializer whose bytes vary encrypts by itself
        if is_current or staleness.may_be_stale:
            return
        try:
            self._read(source or target, value, address, channel)
        except Exception:
            return  # the source cannot read the value, so it is under the new key
        staleness.may_be_stale = True
