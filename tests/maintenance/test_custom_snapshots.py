"""Delta channels under serializers that put their own bytes under LangGraph's tag."""

import zlib
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.graph import START, StateGraph

from langgraph_compat import SQLSaver
from langgraph_compat.wire.records import DELTA_COUNTERS
from tests.support.savers import config


class Compressing:
    def dumps_typed(self, value):
        tag, data = JsonPlusSerializer().dumps_typed(value)
        return tag, zlib.compress(data)

    def loads_typed(self, data):
        return JsonPlusSerializer().loads_typed((data[0], zlib.decompress(data[1])))


class Respelling:
    """Its bytes are valid msgpack, in which a snapshot is a dict."""

    def dumps_typed(self, value):
        def spelled(item):
            if type(item) is _DeltaSnapshot:
                return {"$snapshot": item.value}
            return {key: spelled(part) for key, part in item.items()} if type(item) is dict else item

        return JsonPlusSerializer().dumps_typed(spelled(value))

    def loads_typed(self, data):
        def built(item):
            if type(item) is not dict:
                return item
            return _DeltaSnapshot(item["$snapshot"]) if "$snapshot" in item else {k: built(v) for k, v in item.items()}

        return built(JsonPlusSerializer().loads_typed(data))


class State(TypedDict):
    log: Annotated[list, DeltaChannel(lambda log, batches: sum(batches, log), snapshot_frequency=1)]
    note: int


class Uncounting(SQLSaver):
    """Stores an update without LangGraph's counters, so only the snapshot before it shows the delta channel."""

    def put(self, config, checkpoint, metadata, new_versions):
        kept = {key: value for key, value in metadata.items() if key != DELTA_COUNTERS}
        return super().put(config, checkpoint, kept if metadata["source"] == "update" else metadata, new_versions)


@pytest.mark.parametrize("serde", [Compressing, Respelling])
def test_a_prune_keeps_the_snapshot(database, serde):
    with Uncounting(database, serde=serde()) as saver:
        graph = StateGraph(State).add_node("a", lambda _: {"log": ["a"]}).add_edge(START, "a").compile(saver)
        graph.invoke({"log": ["given"]}, config())
        graph.update_state(config(), {"note": 1})
        saver.prune(["t"])
        assert graph.get_state(config()).values == {"log": ["given", "a"], "note": 1}
