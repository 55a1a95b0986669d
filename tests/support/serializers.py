"""Serializers and classes of an application's own."""

import dataclasses
import pickle

import zstandard
from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.python.tables import load_cell
from langgraph_compat.wire import compact_frames
from tests.support.goldens import rows_of

SECRETS = {
    "text": "swordfish",
    "number": 4111111111111111,
    "messages": [AIMessage(f"swordfish {n} " * 50, id=str(n)) for n in range(50)],
    "raw": b"swordfish",
}


class PickleSerializer:
    def dumps_typed(self, value):
        return "mine", pickle.dumps(value)

    def loads_typed(self, stored):
        assert stored[0] == "mine"
        return pickle.loads(stored[1])


class ReversingSerializer(JsonPlusSerializer):
    """Keeps LangGraph's tags over bytes that are not msgpack, as a compressing subclass may."""

    def dumps_typed(self, value):
        tag, data = super().dumps_typed(value)
        return tag, data[::-1]

    def loads_typed(self, stored):
        return super().loads_typed((stored[0], stored[1][::-1]))


def stored_bytes(database):
    """Every cell of every table, with any zstd frame in it also unpacked."""
    found, dictionary = [], zstandard.ZstdCompressionDict(compact_frames.dictionary())
    for row in (row for rows in rows_of(database).values() for row in rows):
        for cell in map(load_cell, row.values()):
            found.append(data := cell if isinstance(cell, bytes) else str(cell).encode())
            if (at := data.find(zstandard.FRAME_HEADER)) >= 0:
                found.append(zstandard.ZstdDecompressor(dictionary).decompressobj().decompress(data[at:]))
    return b"".join(found)


@dataclasses.dataclass
class Order:
    item: object
