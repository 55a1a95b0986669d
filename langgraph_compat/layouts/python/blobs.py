"""Which of a checkpoint's values Postgres already holds, and deleting those that none names any more."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from xxhash import xxh3_128_digest

from langgraph_compat._util import LRUCache
from langgraph_compat.db.blob_queries import remove_blobs
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError, SerializationError
from langgraph_compat.layouts.base import delete_leftovers
from langgraph_compat.reader.thread_index import BlobKey, ThreadIndex
from langgraph_compat.serde import upstream
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire import ids
from langgraph_compat.wire.postgres_document import version_above, version_key
from langgraph_compat.wire.records import Address, CheckpointRecord, Serialized, Version
from langgraph_compat.wire.sqlite_document import CONTAINER_TAGS

# Which of a checkpoint's values Postgres already holds.
#
# Checkpoints share the blob of a channel's version, and a blob wins over an inline value. A caller can change
# a value and keep its version, so a changed value moves to a version of its own.

_PRIMITIVES = type(None), str, int, float


def is_primitive(value: Any) -> bool:
    """Whether the official Postgres saver keeps it inline, and so stores it anew with each checkpoint."""
    return isinstance(value, _PRIMITIVES)


def is_snapshot(value: Any) -> bool:
    return type(value) is upstream.DeltaSnapshot


def fingerprint(primitive: Any) -> tuple[type, bytes]:
    text = primitive if isinstance(primitive, str) else repr(primitive)
    return type(primitive), xxh3_128_digest(str.encode(text, errors="surrogatepass"))


class KnownPrimitives:
    """The primitives that recently read or stored checkpoints have in blobs, so that a put need not read them."""

    def __init__(self) -> None:
        self._known = LRUCache[Address, dict[str, tuple[Version, tuple[type, bytes]]]](16384)

    def note(self, address: Address, checkpoint: Mapping[str, Any], in_blobs: Iterable[str]) -> None:
        versions, values, known = checkpoint.get("channel_versions") or {}, checkpoint.get("channel_values", {}), {}
        for channel in in_blobs:
            if channel in values and channel in versions and isinstance(values[channel], _PRIMITIVES):
                known[channel] = versions[channel], fingerprint(values[channel])
        # An id of another kind, such as "1", can name another tenant's checkpoint too.
        if known and ids.time_of(address.checkpoint_id) is not None:
            self._known.set(address, known)

    def forget(self, address: Address) -> None:
        self._known.pop(address)

    def forget_thread(self, thread_id: str) -> None:
        self._known.drop(lambda address: address.thread_id == thread_id)

    def unchanged(self, address: Address, checkpoint: Mapping[str, Any]) -> Collection[str]:
        """The channels whose version and value are those of a blob of the checkpoint at `address`."""
        if (known := self._known.get(address)) is None:
            return ()
        values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
        return {
            channel
            for channel, stored in known.items()
            if channel in values
            and is_primitive(values[channel])
            and stored == (versions.get(channel), fingerprint(values[channel]))
        }


class Comparison:
    """A live checkpoint against the blobs of the namespace at `address`, while the thread's writers are kept out."""

    def __init__(
        self,
        conn: Connection,
        serializer: Serializer,
        address: Address,
        readable: Callable[[str, Serialized], Serialized],
        checkpoint: Mapping[str, Any],
    ) -> None:
        self._conn, self._serializer, self._address, self._readable = conn, serializer, address, readable
        self._checkpoint = checkpoint
        self._values = checkpoint["channel_values"]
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
        taken, blobs = set(), self._conn.backend.blobs_at(self._address, versions)
        for channel, blob in blobs.items():
            if blob.tag == "empty":
                if channel in in_blobs:
                    taken.add(channel)
            elif self._holds(channel, blob):
                self.shared.add(channel)
            else:
                taken.add(channel)
        # A snapshot is the value that the other checkpoints at its version rebuild.
        new = {
            c: v for c, v in versions.items() if c in in_blobs and c not in blobs and not is_snapshot(self._values[c])
        }
        for channel, inline in self._conn.backend.held_inline(self._address, new):
            value = self._values[channel]
            if not (inline and is_primitive(value) and fingerprint(inline[0]) == fingerprint(value)):
                taken.add(channel)
        return taken

    def _holds(self, channel: str, blob: Serialized) -> bool:
        serializer, place = self._serializer, (self._address, channel)
        try:
            blob = self._readable(channel, blob)
            stored = serializer.loads(blob, *place)
        except (DamagedDataError, SerializationError):
            return channel not in self._values
        if channel not in self._values:
            # As with the official saver, other values outlast a graph that does not have their channel.
            return not is_primitive(stored)
        value = self._values[channel]
        if is_primitive(value) and is_primitive(stored) and fingerprint(value) == fingerprint(stored):
            return True
        plain = serializer.dumps_plain(value, *place)
        if plain == serializer.decrypt(blob):
            return True
        if is_primitive(value) or is_primitive(stored):
            return False
        # Equal values can differ in their bytes, and some, such as arrays, cannot be compared.
        with suppress(Exception):
            return (
                plain == serializer.dumps_plain(stored, *place)
                or (type(stored) is type(value) and stored == value) is True
            )
        return False


def release(index: ThreadIndex, replaced: CheckpointRecord) -> None:
    """Delete the rows that only a checkpoint's earlier form used, so that a redacted value does not stay behind."""
    if isinstance(replaced.checkpoint, Serialized):
        if replaced.checkpoint.tag in CONTAINER_TAGS:
            delete_leftovers(index)
        return
    versions = replaced.checkpoint.channel_versions.items()
    held = {BlobKey(replaced.address.namespace, channel, version_key(version)) for channel, version in versions}
    if unused := held.difference(*(entry.blobs for entry in index.checkpoints.values())):
        remove_blobs(index.conn, index.thread_id, unused)
        delete_leftovers(index)
