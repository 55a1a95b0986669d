"""The lists of messages that a saver packed last, so that a longer one costs one pass in C and its new messages.

Messages are edited in place, so only their bytes can show that they are unchanged. What is kept is bytes too, and a
function of the messages alone: two reads share no object, and a list gives nothing to a caller who has another.
"""

from collections import deque
from collections.abc import Iterable
from itertools import repeat
from operator import call
from typing import Any

import ormsgpack

from langgraph_compat._util import ThreadCache
from langgraph_compat.serde import message_codec, upstream
from langgraph_compat.serde.message_codec import KINDS, fields_of
from langgraph_compat.wire.records import Address

CACHE_BYTES = 32 * 2**20
_BYTES_PER_LIST, _BYTES_PER_MESSAGE = 768, 8
# A shorter one is as quickly packed and read anew.
SHORTEST = 6


def _header(count: int) -> bytes:
    if count < 16:
        return (0x90 + count).to_bytes()
    return b"\xdc" + count.to_bytes(2) if count < 2**16 else b"\xdd" + count.to_bytes(4)


class PackedList:
    """`data` is what LangGraph's serializer gives, and `fields` is a MessagePack array of each message's fields."""

    __slots__ = ("classes", "data", "fields", "first_id", "header_size", "plain")

    def __init__(self, classes: list[type], data: bytes, fields: bytes, header_size: int, first_id: Any) -> None:
        self.classes, self.data, self.fields, self.header_size = classes, data, fields, header_size
        self.first_id = first_id
        # How many of the first messages are known to need no validation.
        self.plain = 0

    def messages(self) -> list[Any] | None:
        """New objects. None if one of them needs pydantic."""
        try:
            classes, fields = self.classes, ormsgpack.unpackb(self.fields)
        except ValueError:  # a message held a MessagePack extension
            return None
        if not all(map(message_codec.is_plain, classes[self.plain :], fields[self.plain :])):
            return None
        self.plain = len(classes)
        messages: list[Any] = list(map(object.__new__, classes))
        given = map(call, map(_NEW_NAMES.__getitem__, classes))
        slots: tuple[Iterable[Any], ...] = fields, given, map(call, repeat(dict)), repeat(None)
        for setter, values in zip(upstream.slot_setters(), slots, strict=True):
            deque(map(setter, messages, values), 0)
        return messages


_NEW_NAMES = {cls: set(kind.fields).copy for cls, kind in KINDS.items()}
_NONE = PackedList([], b"", b"", 0, None)


def _packed(messages: list[Any], earlier: PackedList) -> PackedList | None:
    option, classes, known = message_codec.strict_option(), list(map(type, messages)), len(earlier.classes)
    old, first_id = messages[:known], messages[0].id
    # The id spares a list that is trimmed at each step the pass that would find that out.
    if not (
        first_id == earlier.first_id
        and classes[:known] == earlier.classes
        and not any(map(upstream.extra_fields, old))
        and ormsgpack.packb(list(map(fields_of, old)), None, option) == earlier.fields
    ):
        earlier, known = _NONE, 0
    if known == len(classes):
        return earlier
    if (payloads := message_codec.payloads(messages[known:], option)) is None:
        return None
    header, start = _header(len(classes)), earlier.header_size
    items = memoryview(ormsgpack.packb(message_codec.extensions(payloads)))[len(_header(len(payloads))) :]
    # Cut from the payloads, since another thread may edit a message between two looks at it.
    fields = map(bytes.__getitem__, payloads, map(message_codec.FIELDS_IN_PAYLOAD.__getitem__, classes[known:]))
    packed = PackedList(
        classes,
        b"".join((header, memoryview(earlier.data)[start:], items)),
        b"".join((header, memoryview(earlier.fields)[start:], *fields)),
        len(header),
        first_id,
    )
    packed.plain = earlier.plain
    return packed


class MessageLists:
    """One list for each channel of a thread's namespace."""

    def __init__(self) -> None:
        self._lists = ThreadCache[PackedList](CACHE_BYTES)
        self.forget = self._lists.forget

    def get(self, address: Address, channel: str) -> PackedList | None:
        return self._lists.get((address.thread_id, address.namespace, channel))

    def pack(self, value: list[Any], address: Address, channel: str) -> bytes | None:
        """None unless it is a list of the known classes, whose fields are plain data."""
        if type(value[0]) not in KINDS:
            return None
        place = address.thread_id, address.namespace, channel
        earlier = self._lists.get(place)
        try:
            packed = _packed(value.copy(), earlier or _NONE)
        except (AttributeError, ValueError, ormsgpack.MsgpackEncodeError):
            return None
        if packed is None:
            return None
        if packed is not earlier:
            self._lists.set(place, packed, _BYTES_PER_LIST + 2 * len(packed.data) + _BYTES_PER_MESSAGE * len(value))
        return packed.data
