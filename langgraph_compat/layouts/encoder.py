"""Live values as the bytes that the official Python savers store."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError, RefusedError, SerializationError
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.serde import upstream
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire import msgpack_codec
from langgraph_compat.wire.primitives import PRIMITIVES, fingerprint
from langgraph_compat.wire.records import SPECIAL_WRITE_INDEX, TASKS, Address, Checkpoint, Serialized, Value, Write


class PlainEncoder:
    """The python layout's `Encoder`, for one attempt at one write. The other layouts derive theirs from it."""

    def __init__(self, serializer: Serializer, address: Address) -> None:
        self.serializer, self.address, self.inlines = serializer, address, serializer.is_transparent

    def value(self, channel: str, value: Any) -> Serialized:
        return self.serializer.dumps(value, self.address, channel)

    # The value of a pending write.
    written = value

    def writes(self, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str) -> Sequence[Write]:
        return [
            Write(task_path, task_id, SPECIAL_WRITE_INDEX.get(name, idx), name, self.written(name, value))
            for idx, (name, value) in enumerate(writes)
        ]

    def whole(self, checkpoint: dict[str, Any]) -> Checkpoint | Serialized:
        return self.serializer.dumps_checkpoint(checkpoint, self.address)

    def apart(self, checkpoint: dict[str, Any], inline: Collection[str], left_out: Collection[str]) -> Checkpoint:
        values: dict[str, Value] = {}
        for channel, value in checkpoint["channel_values"].items():
            if channel in inline:
                values[channel] = value
            elif channel not in left_out:
                values[channel] = self.value(channel, value)
            elif self.is_snapshot(value):
                values[channel] = True  # the official saver's mark for a snapshot
        fields = {**checkpoint, "channel_values": None}
        if fields.get("pending_sends"):
            fields["pending_sends"] = self._raw_sends(fields["pending_sends"])
        return Checkpoint(fields, values)

    def _raw_sends(self, sends: Any) -> Any:
        packed = self.serializer.dumps(sends, self.address, TASKS)
        if packed.tag != "msgpack":
            raise RefusedError(
                f"{self.address} has the `pending_sends` of a format below 4, which this layout cannot store with "
                "this serializer. Upgrade LangGraph to 0.5 or later."
            )
        return msgpack_codec.unpack(packed.data)

    def is_snapshot(self, value: Any) -> bool:
        return type(value) is upstream.DeltaSnapshot

    def readable(self, conn: Connection, channel: str, stored: Serialized) -> Serialized:
        """A stored value in the form that the serializer reads."""
        return ThreadReader(conn, self.address.thread_id).values([stored])[0]

    def matches(self, conn: Connection, channel: str, stored: Serialized, values: Mapping[str, Any]) -> bool:
        serializer, place = self.serializer, (self.address, channel)
        try:
            stored = self.readable(conn, channel, stored)
            earlier = serializer.loads(stored, *place)
        except (DamagedDataError, SerializationError):
            return channel not in values
        if channel not in values:
            # As with the official saver, other values outlast a graph that does not have their channel.
            return not isinstance(earlier, PRIMITIVES)
        value = values[channel]
        primitives = sum(isinstance(one, PRIMITIVES) for one in (value, earlier))
        if primitives == 2 and fingerprint(value) == fingerprint(earlier):
            return True
        if (plain := serializer.dumps_plain(value, *place)) == serializer.decrypt(stored):
            return True
        # Equal values can differ in their bytes, and some, such as arrays, cannot be compared.
        with suppress(Exception):
            return not primitives and (
                plain == serializer.dumps_plain(earlier, *place)
                or (type(earlier) is type(value) and earlier == value) is True
            )
        return False

    def note_stored(self) -> None:
        """The write is committed."""
