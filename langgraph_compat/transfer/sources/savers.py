"""Any LangGraph saver as the source of a copy, read through LangGraph's contract."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, TypeAlias

import ormsgpack
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.layouts.js.hints import Hints
from langgraph_compat.serde import upstream
from langgraph_compat.serde.arguments import as_json
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.transfer.sources import known_savers, pending_writes
from langgraph_compat.transfer.sources.base import Source, SourceThread
from langgraph_compat.transfer.sources.calling import Caller
from langgraph_compat.wire import codec
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    TASKS,
    Address,
    Checkpoint,
    CheckpointRecord,
    Serialized,
    ThreadItem,
    Transcript,
    TranscriptEntry,
    Value,
    Write,
)

_Records: TypeAlias = dict[Address, CheckpointRecord]

_ATTEMPTS = 3
_SENDS = "pending_sends"
_ANY = "(any)"
_NO_HISTORY = "the source has no earlier checkpoints for some threads, so their history starts with the oldest it has"
_DERIVED = "the source does not give task paths or write indices, so they were worked out from task ids and order"
_NUMBERED = "the source replays some writes to a DeltaChannel out of task order; numbered task paths keep its order"
_LOOSE = "writes whose checkpoint was never stored are left behind, since the source does not give them"


class _StrictSerde:
    """Stands in for LangGraph's serializer, which gives plain data, and no error, for a class that it cannot load.

    A saver that does not look inside values gets each object as its bytes. Another gets the object or an error.
    """

    def __init__(self, serde: Any, builds_objects: bool) -> None:
        self._serde, self._strict, self._builds_objects = serde, Serializer(serde, True), builds_objects
        self.where = Address(_ANY, "", _ANY)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._serde, name)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        stored = Serialized(data[0], bytes(data[1] or b""))
        if not self._builds_objects:
            with suppress(Exception):  # the strict reader explains a wrong key or damage
                if (plain := self._strict.decrypt(stored)).tag == "msgpack":
                    raw = ormsgpack.unpackb(plain.data, ext_hook=ormsgpack.Ext, option=ormsgpack.OPT_NON_STR_KEYS)
                    ormsgpack.packb(raw, option=ormsgpack.OPT_NON_STR_KEYS)  # an object as a key cannot be put back
                    return raw
        return self._strict.loads(stored, self.where, _ANY)


def _portable(serde: Any) -> Any:
    """LangGraph's serializer in place of one that is only a saver package's way to fit its database."""
    inner = serde.serde if type(serde) is EncryptedSerializer else serde
    if type(inner) is JsonPlusSerializer or not known_savers.is_published(inner):
        return serde
    return BaseCheckpointSaver.serde if inner is serde else EncryptedSerializer(serde.cipher)


class SaverSource(Source):
    def __init__(self, saver: Any, hints: Hints) -> None:
        self._hints = hints
        self.description = f"The source {type(saver).__name__}"
        # The serializer whose bytes the items hold, without any cipher.
        self.serde = _portable(saver.serde)
        self._serializer = Serializer(self.serde, False)
        self._plain = self._caller = Caller(saver)
        self._reading: _StrictSerde | None = None
        # The saver is read through a shallow copy, as in `with_allowlist`, unless a finalizer would close it.
        is_stock = self.serde is saver.serde and self._serializer.has_stock_bytes
        if is_stock and "serde" in vars(saver) and not hasattr(saver, "__del__"):
            twin = copy.copy(saver)
            twin.serde = self._reading = _StrictSerde(saver.serde, not known_savers.is_published(saver))
            self._caller = Caller(twin)
        # A saver in memory keeps an id that is not text as it was given.
        self._ids: dict[str, Any] = {}
        self._seen: dict[Serialized, Serialized] = {}

    @cached_property
    def _stored(self) -> dict[str, list[Address]] | None:
        """The checkpoints of each thread, where the saver's storage shows them more surely than its `list`."""
        if (found := known_savers.addresses(self._plain)) is None:
            return None
        return {thread_id: list(own) for thread_id, own in groupby(sorted(found), lambda address: address.thread_id)}

    def thread_ids(self) -> Iterable[str]:
        if (found := self._stored or known_savers.thread_ids(self._plain)) is None:
            return self._listed_thread_ids()
        self._ids = {str(thread_id): thread_id for thread_id in found}
        return sorted(self._ids)

    def _listed_thread_ids(self) -> list[str]:
        """A listing can be cut with no error, which shows in a checkpoint that `get_tuple` gives and it lacks."""
        parents = self._lineage()
        wanted = {*filter(None, parents.values()), *(Address(address.thread_id, "", "") for address in parents)}
        found = (self._plain.call("get_tuple", self._config(*address)) for address in wanted - parents.keys())
        unlisted = {self._place(one.config) for one in found if one} - parents.keys()
        # A checkpoint that was stored after the first listing is in the second.
        if unlisted and unlisted - self._lineage().keys():
            raise InvalidInputError(
                f"{self.description} lists only some of its checkpoints, so it may not name all its threads. "
                "Give `thread_ids`."
            )
        return sorted(self._ids)

    def _lineage(self) -> dict[Address, Address | None]:
        """The parent of each listed checkpoint of any thread. Each page is followed by the one before it."""

        def keep(one: CheckpointTuple) -> tuple[Address, Address | None]:
            address = self._place(one.config)
            parent_id = one.parent_config["configurable"].get("checkpoint_id") if one.parent_config else None
            return address, address._replace(checkpoint_id=parent_id) if parent_id else None

        try:
            parents = page = dict(self._plain.listed(None, keep))
        except NotImplementedError:
            raise InvalidInputError(f"{self.description} cannot list its threads. Give `thread_ids`.") from None
        with suppress(NotImplementedError):
            while page:
                oldest = self._config(*min(page, key=lambda address: address.checkpoint_id))
                page = {key: up for key, up in self._plain.listed(None, keep, before=oldest) if key not in parents}
                parents |= page
        return parents

    def _place(self, config: Any) -> Address:
        place = config["configurable"]
        self._ids[str(place["thread_id"])] = place["thread_id"]
        return Address(str(place["thread_id"]), place.get("checkpoint_ns") or "", place.get("checkpoint_id") or "")

    def _config(self, thread_id: str, namespace: str | None = None, checkpoint_id: str | None = None) -> Any:
        given = {"checkpoint_ns": namespace, "checkpoint_id": checkpoint_id or None}
        place = {key: part for key, part in given.items() if part is not None}
        return {"configurable": {"thread_id": self._ids.get(thread_id, thread_id), **place}}

    def has_thread(self, thread_id: str) -> bool:
        return self._plain.call("get_tuple", self._config(thread_id, "")) is not None

    def read(self, thread_id: str) -> SourceThread:
        if self._reading is not None:
            self._reading.where = Address(thread_id, "", _ANY)
        try:
            for _ in range(_ATTEMPTS):
                self._seen.clear()
                records = self._listed(thread_id)
                stored = known_savers.positions(self._plain, self._ids.get(thread_id, thread_id))
                if self._is_current(thread_id, records):
                    return self._completed(thread_id, records, stored)
        except NotImplementedError:
            raise RefusedError(
                "The source lacks `list`, `get_tuple` or `get_transcript`, so it "
                "cannot give the whole thread. Add the method to it."
            ) from None
        finally:
            self._seen.clear()
        raise RefusedError(
            "The source's latest checkpoint is not the newest that it lists. If the thread is running, copy it again "
            "when it has stopped. If the saver changes thread ids, have `list` change them as `get_tuple` does."
        )

    def _listed(self, thread_id: str) -> _Records:
        """The thread as `get_tuple` gives it, since that is what a graph reads. `list` may decode otherwise."""

        def keep(one: CheckpointTuple) -> Address | None:
            named, *place = self._place(one.config)
            # A search that ignores case also finds other threads.
            return (
                None if named != thread_id and named.casefold() == thread_id.casefold() else Address(thread_id, *place)
            )

        def listing() -> set[Address]:
            return set(filter(None, self._caller.listed(self._config(thread_id), keep)))

        listed, missed = listing(), set[Address]()
        records: _Records = {}
        unvisited = [*listed, *(self._stored or {}).get(thread_id, ())]
        while unvisited:
            if (address := unvisited.pop()) in records:
                continue
            # A saver without history gives its latest for any id.
            if (found := self._fetched(*address)) and found.address == address:
                records[address] = found
                unvisited += filter(None, [_parent(found)])  # a listing may stop at a page's end
            elif address in listed:
                missed.add(address)
        # A checkpoint that was deleted meanwhile is not listed again.
        if missed and missed & listing():
            raise RefusedError(
                "The source's `get_tuple` does not give the checkpoints that it lists. Have it find a checkpoint by "
                "its `checkpoint_id`, and under the thread id that `list` gives."
            )
        return dict(sorted(records.items()))

    def _fetched(self, thread_id: str, namespace: str, checkpoint_id: str | None = None) -> CheckpointRecord | None:
        found = self._caller.call("get_tuple", self._config(thread_id, namespace, checkpoint_id))
        return None if found is None else self._record(thread_id, found)

    def _is_current(self, thread_id: str, records: _Records) -> bool:
        """Whether a graph would go on from the same checkpoint and writes. The source offers no snapshot."""
        newest = max((address for address in records if not address.namespace), default=None)
        if (latest := self._fetched(thread_id, "")) is None or newest is None:
            return latest is None and newest is None
        return latest.address == newest and _write_names(latest) == _write_names(records[newest])

    def _dumped(self, value: Any, address: Address, channel: str) -> Serialized:
        """Serialize a value. Equal bytes are held once, since most values repeat the checkpoint before."""
        dumped = self._serializer.dumps_plain(value, address, channel)
        return self._seen.setdefault(dumped, dumped)

    def _record(self, thread_id: str, one: CheckpointTuple) -> CheckpointRecord:
        place = one.config["configurable"]
        address = Address(thread_id, place.get("checkpoint_ns") or "", place["checkpoint_id"])
        fields: dict[str, Any] = {**one.checkpoint, "channel_values": None}
        live = dict(one.checkpoint["channel_values"])
        if fields.get("v", 1) >= 4:
            fields.pop(_SENDS, None)  # some savers add the key of older formats to each checkpoint
        elif TASKS in live and not fields.get(_SENDS):
            # The saver has moved the Sends to where format 4 has them, and ours will do so again.
            fields[_SENDS] = live.pop(TASKS)
            fields["channel_versions"] = {name: v for name, v in fields["channel_versions"].items() if name != TASKS}
        values: dict[str, Value] = {name: self._dumped(value, address, name) for name, value in live.items()}
        writes = tuple(
            Write("", task_id, 0, channel, self._dumped(value, address, channel))
            for task_id, channel, value in one.pending_writes or ()
        )
        parent_id = one.parent_config["configurable"].get("checkpoint_id") if one.parent_config else None
        checkpoint = Checkpoint(codec.load(_STOCK.dumps_plain(fields, address, _ANY)), values)
        return CheckpointRecord(address, parent_id or None, checkpoint, self._metadata(one, address), writes)

    def _metadata(self, one: CheckpointTuple, address: Address) -> dict[str, Any]:
        # `writes` repeats the step's outputs as objects. Savers stopped storing it, and nothing reads it.
        metadata = {key: value for key, value in (one.metadata or {}).items() if key != "writes"}
        if self._reading is not None:
            metadata = _STOCK.loads(_STOCK.dumps_plain(metadata, address, _ANY), address, _ANY)
        return as_json(metadata)

    def _completed(self, thread_id: str, records: _Records, stored: list[known_savers.Position] | None) -> SourceThread:
        thread = SourceThread([], Losses(thread_id))
        positions = defaultdict[Address, list[known_savers.Position]](list)
        for position in stored or ():
            positions[Address(thread_id, *position[:2])].append(position)
        parents, deltas = set(map(_parent, records.values())), _delta_channels(records.values())
        for address, record in records.items():
            if (writes := pending_writes.as_stored(record.writes, positions.get(address, ()))) is None:
                writes = pending_writes.derived(record, self._hints)
                thread.notes.append(_DERIVED)
            records[address] = record = replace(record, writes=writes)
            if address in parents and (ordered := pending_writes.in_listed_order(record, deltas)) is not record:
                records[address] = ordered
                thread.notes.append(_NUMBERED)
            if _parent(record) not in records and (record.parent_id or record.metadata.get("source") == "loop"):
                thread.notes.append(_NO_HISTORY)
        if any(address > max(records, default=address) for address in positions):
            thread.notes.append(_LOOSE)
        for latest in {address.namespace: address for address in records}.values() if deltas else ():
            for channel in self._other_histories(records, latest, deltas):
                thread.losses.add(channel, "a DeltaChannel that the source rebuilds from other writes than it lists")
        thread.items += [*records.values(), *self._transcripts(records.values())]
        thread.uncount_lost_writes()
        return thread

    def _other_histories(self, records: _Records, latest: Address, deltas: list[str]) -> Iterator[str]:
        """The channels whose value would differ in the copy, by the source's own account of it."""
        if not (absent := [name for name in deltas if name not in _values(records[latest])]):
            return
        theirs = self._caller.call("get_delta_channel_history", config=self._config(*latest), channels=absent)
        for channel in absent:
            ours: list[Value] = []
            for record in _ancestors(records, latest):
                ours += reversed([write.value for write in sorted(record.writes) if write.channel == channel])
                if channel in _values(record):
                    ours.append(_values(record)[channel])
                    break
            history = theirs[channel]
            given = [*([history["seed"]] if "seed" in history else []), *(write[2] for write in history["writes"])]
            if list(map(partial(self._dumped, address=latest, channel=channel), given)) != ours[::-1]:
                yield channel

    def _transcripts(self, records: Iterable[CheckpointRecord]) -> Iterator[ThreadItem]:
        """Each transcript with all its entries, since the contract does not tell where one forked."""
        heads: dict[tuple[str, str, str], int] = {}
        for record in records:
            for transcript_id, head in filter(None, map(codec.transcript_ref, _values(record).values())):
                key = (*record.address[:2], transcript_id)
                heads[key] = max(head, heads.get(key, 0))
        yield from (Transcript(*key, None, None) for key in sorted(heads))
        for key, head in sorted(heads.items()):
            ref = upstream.TranscriptRef(key[2], head)
            for entry in self._caller.call("get_transcript", config=self._config(*key[:2]), ref=ref).entries:
                value = self._dumped(entry.value, Address(*key), "entries")
                yield TranscriptEntry(*key, entry.seq, entry.message_id, value)


_STOCK = Serializer(BaseCheckpointSaver.serde, False)


def _parent(record: CheckpointRecord) -> Address | None:
    return record.address._replace(checkpoint_id=record.parent_id) if record.parent_id else None


def _ancestors(records: _Records, address: Address) -> Iterator[CheckpointRecord]:
    record = records[address]
    for _ in records:  # a damaged lineage may be a loop
        if (parent := _parent(record)) is None or parent not in records:
            return
        yield (record := records[parent])


def _values(record: CheckpointRecord) -> dict[str, Value]:
    assert isinstance(record.checkpoint, Checkpoint)
    return record.checkpoint.channel_values


def _write_names(record: CheckpointRecord) -> list[tuple[str, str]]:
    return sorted((write.task_id, write.channel) for write in record.writes)


def _delta_channels(records: Iterable[CheckpointRecord]) -> list[str]:
    names: set[str] = set()
    for record in records:
        names.update(record.metadata.get(DELTA_COUNTERS) or ())
        names.update(name for name, value in _values(record).items() if codec.is_delta_snapshot(value))
    return sorted(names)
