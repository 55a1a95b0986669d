"""DeltaChannels in checkpoints that SQLite held in one piece, and that reached Postgres without their key."""

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.python.scenarios import SCENARIOS, delta, encrypting, thread
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.errors import SerializationError
from tests.support.serializers import PickleSerializer


@pytest.mark.parametrize("serde", [encrypting, PickleSerializer])
@pytest.mark.parametrize("prunes", ["source", "target", "neither"])
def test_a_delta_thread_keeps_its_state_and_goes_on(sqlite_path, postgres_url, layout, serde, prunes):
    with SQLSaver(sqlite_path, serde=serde()) as source:
        SCENARIOS["delta"].start(delta(source), thread("t"))
        if prunes == "source":
            source.prune(["t"])
    copy_threads(sqlite_path, postgres_url)
    with SQLSaver(postgres_url, layout=layout, serde=serde()) as target:
        if prunes == "target":
            target.prune(["t"])
        graph = delta(target)
        assert graph.get_state(thread("t")).values == {"log": ["start", *"abcd"]}
        assert graph.invoke(None, thread("t")) == graph.get_state(thread("t")).values == {"log": ["start", *"abcde"]}
    with SQLSaver(postgres_url, serde=JsonPlusSerializer()) as keyless, pytest.raises(SerializationError):
        delta(keyless).get_state(thread("t"))
