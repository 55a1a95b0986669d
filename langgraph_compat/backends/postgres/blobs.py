"""Which values of a checkpoint get a new blob, which share a stored one, and which stay in its JSON.

Checkpoints share the blob of a channel's version, and a blob wins over an inline value. A caller can change a value
and keep its version, so a changed value moves to a version of its own.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from langgraph_compat._util import LRUCache
from langgraph_compat.backends.changes import Builder, Change, Encoder, Put, StaleError
from langgraph_compat.backends.postgres import losses, reads
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.wire import ids, json_codec
from langgraph_compat.wire.postgres_document import belongs_inline, version_above, version_key
from langgraph_compat.wire.primitives import PRIMITIVES, fingerprint
from langgraph_compat.wire.records import (
    DELTA_COUNTERS,
    TRIGGERS,
    Address,
    Checkpoint,
    CheckpointRecord,
    Serialized,
    Version,
)


@dataclass(slots=True)
class BlobChecks:
    """What a put assumes of the stored blobs, and records about its own. Each maps channels to versions."""

    # Stored blobs that the checkpoint shares.
    shared: dict[str, str] = field(default_factory=dict)
    # Versions that must have no blob yet, since a read would prefer that one.
    absent: dict[str, str] = field(default_factory=dict)
    # New blobs whose version the checkpoints nearby must not have, or they would read it.
    unused: dict[str, str] = field(default_factory=dict)
    # All of its blobs, where no other row would show the loss of one.
    listed: dict[str, str] | None = None
    # New versions that have no blob, which a later read need not take for lost.
    blobless: dict[str, str] = field(default_factory=dict)
    # The live checkpoint with its final versions, and its channels that are in blobs.
    checkpoint: Mapping[str, Any] = field(default_factory=dict)
    in_blobs: Collection[str] = ()


def _new_or_shared(put: Put, encoder: Encoder) -> set[str]:
    """The channels whose value the checkpoint's own row does not hold."""
    values = put.checkpoint["channel_values"]
    return {name for name, value in values.items() if not (encoder.inlines and belongs_inline(value))}


def _compared(put: Put) -> list[str]:
    """The channels that must not read another value's blob. A run leaves out none that it has a value for."""
    values, versions = put.checkpoint["channel_values"], put.checkpoint["channel_versions"]
    if put.is_run:
        return list(filter(versions.__contains__, values))
    counters = put.metadata.get(DELTA_COUNTERS)
    rebuilt = counters if isinstance(counters, dict) else ()
    return [channel for channel in versions if channel in values or channel not in rebuilt]


def _finish(
    change: Change, put: Put, encoder: Encoder, checkpoint: dict[str, Any], in_blobs: set[str], shared: Collection[str]
) -> Checkpoint:
    """Encode the values that are not stored yet, and add what lets a read tell a lost blob from none."""
    checks: BlobChecks = change.details
    versions, values = checkpoint["channel_versions"], checkpoint["channel_values"]
    stored = encoder.apart(checkpoint, values.keys() - in_blobs, in_blobs.intersection(shared))
    change.record = CheckpointRecord(change.address, put.parent_id, stored, put.metadata)
    checks.checkpoint, checks.in_blobs = checkpoint, (in_blobs := in_blobs.union(shared))
    counted = put.metadata.get(DELTA_COUNTERS) or ()
    for channel in put.new_versions:
        if channel in in_blobs or channel.startswith(TRIGGERS) or channel in counted:
            continue
        if channel in versions and values.get(channel, True) is True:  # True is also the mark for a snapshot
            checks.blobless[channel] = version_key(versions[channel])
    # The usual checkpoint needs no list, since its parent's writes show which channels have a blob. `update_state`
    # stores the writes of an untracked channel, and none for a thread's first checkpoint.
    is_update = not put.is_run and put.metadata.get("source") == "update"
    if put.skips_steps or (is_update and (put.parent_id is None or not checks.blobless.keys() <= values.keys())):
        checks.listed = {name: version_key(versions[name]) for name in sorted(in_blobs & versions.keys())}
    return stored


class BlobBuilder(Builder):
    def __init__(self) -> None:
        # The primitives that recent checkpoints have in blobs, so that a put can share them without reading them.
        self._primitives = LRUCache[Address, dict[str, tuple[Version, tuple[type, bytes]]]](16384)

    def build(self, change: Change, put: Put, encoder: Encoder) -> None:
        values, versions = put.checkpoint["channel_values"], put.checkpoint["channel_versions"]
        in_blobs, change.details = _new_or_shared(put, encoder), (checks := BlobChecks())
        known = self._primitives.get(Address(*put.address[:2], put.parent_id or "")) or {}
        for channel in _compared(put):
            key, value = version_key(versions[channel]), values.get(channel, ())
            is_primitive = isinstance(value, PRIMITIVES)
            if is_primitive and channel in known and known[channel] == (versions[channel], fingerprint(value)):
                checks.shared[channel] = key
            elif channel not in in_blobs or encoder.is_snapshot(value):
                checks.absent[channel] = key
            elif channel in put.new_versions:
                checks.absent[channel] = key
                if not put.is_run:
                    checks.unused[channel] = key
            elif put.is_run and put.parent_id and not is_primitive:  # only a run is known to version each change
                checks.shared[channel] = key
            else:
                raise StaleError
        _finish(change, put, encoder, put.checkpoint, in_blobs, checks.shared)

    def build_after_reading(
        self, conn: Connection, change: Change, put: Put, encoder: Encoder, replaced: CheckpointRecord | None
    ) -> None:
        in_blobs, compared, change.details = _new_or_shared(put, encoder), _compared(put), BlobChecks()
        comparison = _Comparison(conn, encoder, change.address, put.checkpoint)
        checkpoint = comparison.settle(compared, in_blobs)
        stored = _finish(change, put, encoder, checkpoint, in_blobs, comparison.shared)
        # A value that the caller removed is recorded as such, or a read would take it for a lost blob.
        earlier = replaced.checkpoint if replaced else None
        held = {*comparison.moved, *(earlier.channel_values if isinstance(earlier, Checkpoint) else ())}
        for channel in held.intersection(compared).difference(checkpoint["channel_values"], comparison.shared):
            stored.channel_values[channel] = Serialized("empty", b"")

    def note_stored(self, put: Put, change: Change) -> None:
        checks: BlobChecks = change.details
        self._primitives.pop(Address(*put.address[:2], put.parent_id or ""))
        self._remember(put.address, checks.checkpoint, checks.in_blobs)
        for channel, version in checks.blobless.items():
            losses.note_blobless(change.address, channel, version)

    def note_read(self, record: CheckpointRecord, live: Mapping[str, Any]) -> None:
        if isinstance(record.checkpoint, Checkpoint):
            values = record.checkpoint.channel_values.items()
            self._remember(record.address, live, [name for name, value in values if isinstance(value, Serialized)])

    def _remember(self, address: Address, checkpoint: Mapping[str, Any], in_blobs: Iterable[str]) -> None:
        versions, values, known = checkpoint.get("channel_versions") or {}, checkpoint.get("channel_values", {}), {}
        for channel in in_blobs:
            if channel in values and channel in versions and isinstance(values[channel], PRIMITIVES):
                known[channel] = versions[channel], fingerprint(values[channel])
        # An id of another kind, such as "1", can name another tenant's checkpoint too.
        if known and ids.time_of(address.checkpoint_id) is not None:
            self._primitives.set(address, known)

    def forget(self, thread_id: str) -> None:
        self._primitives.drop(lambda address: address.thread_id == thread_id)


class _Comparison:
    """A live checkpoint against the blobs of the namespace at `address`, while the thread's writers are kept out."""

    def __init__(self, conn: Connection, encoder: Encoder, address: Address, checkpoint: Mapping[str, Any]) -> None:
        self._conn, self._encoder, self._address, self._checkpoint = conn, encoder, address, checkpoint
        # The channels whose blob is stored already.
        self.shared: set[str] = set()
        self.moved: dict[str, Version] = {}

    def settle(self, channels: Collection[str], in_blobs: Collection[str]) -> dict[str, Any]:
        """The checkpoint with versions at which `channels` read as given, and no other checkpoint changes."""
        given = self._checkpoint["channel_versions"]
        tried = {channel: given[channel] for channel in channels}
        for number in count(1):
            taken = self._taken({channel: version_key(version) for channel, version in tried.items()}, in_blobs)
            if not taken:
                break
            tried = {channel: version_above(given[channel], number) for channel in taken}
            self.moved |= tried
        if not self.moved:
            return dict(self._checkpoint)
        settled = {**self._checkpoint, "channel_versions": {**given, **self.moved}}
        if "versions_seen" in settled:
            # A node that has seen the old version has seen the new one, or it would run again.
            settled["versions_seen"] = {
                node: {**seen, **{name: new for name, new in self.moved.items() if seen.get(name) == given[name]}}
                for node, seen in settled["versions_seen"].items()
            }
        return settled

    def _taken(self, versions: dict[str, str], in_blobs: Collection[str]) -> set[str]:
        """The channels whose version stands for another value."""
        conn, address, values = self._conn, self._address, self._checkpoint["channel_values"]
        taken, blobs = set(), reads.blobs_at(conn, address, versions)
        for channel, blob in blobs.items():
            if blob.tag == "empty":
                if channel in in_blobs:
                    taken.add(channel)
            elif self._encoder.matches(conn, channel, blob, values):
                self.shared.add(channel)
            else:
                taken.add(channel)
        # A snapshot is the value that the other checkpoints at its version rebuild.
        new = {
            channel: version
            for channel, version in versions.items()
            if channel in in_blobs and channel not in blobs and not self._encoder.is_snapshot(values[channel])
        }
        place = {"thread": address.thread_id, "ns": address.namespace, "id": address.checkpoint_id}
        for channel, inline in conn.run(reads.users, versions=sql.json_text(new), **place) if new else ():
            is_comparable = inline is not None and isinstance(values[channel], PRIMITIVES)
            if not (is_comparable and fingerprint(json_codec.parse(inline)) == fingerprint(values[channel])):
                taken.add(channel)
        return taken
