"""Memory and work that must not jump when a thread outgrows a page or the cache."""

import base64
import os
import tracemalloc

import pytest
from langchain_core.messages import HumanMessage

from langgraph_compat import SQLSaver
from langgraph_compat.db import paging
from langgraph_compat.layouts.compact import chunker
from langgraph_compat.reader import pieces
from tests.runs.desk import PATIENCE, Desk, say
from tests.support.savers import config, put


@pytest.mark.parametrize("where", [config(), {"configurable": {"thread_id": "t"}}, None])
def test_a_page_of_list_is_bounded_when_only_older_checkpoints_are_large(saver, where, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_BYTES", 200_000)
    image, parent, stored = HumanMessage(base64.b64encode(os.urandom(150_000)).decode()), None, []
    for number in range(60):
        stored.append(parent := put(saver, {"messages": [image] * (number < 50), "number": number}, parent))
    next(saver.list(where))
    tracemalloc.start()
    try:
        listed = [(found.config, len(found.checkpoint["channel_values"]["messages"])) for found in saver.list(where)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert listed == [(one, int(number < 50)) for number, one in enumerate(stored)][::-1]
    assert peak < 3_000_000  # the 50 images are 10 MB


def test_runs_that_outgrow_the_cache_together_cut_no_value_anew(sqlite_path, monkeypatch):
    monkeypatch.setattr(pieces, "CACHE_BYTES", 1000)
    with SQLSaver(sqlite_path, layout="compact") as saver, Desk(sqlite_path, durability="sync", saver=saver) as desk:
        for name in "ab":
            desk.run({"log": [os.urandom(20_000).hex(), "first"]}, config(name))
        cut, whole_cuts = chunker.cut, []
        monkeypatch.setattr(chunker, "cut", lambda *args: (whole_cuts.append(args[-1] is None), cut(*args))[1])
        held = [desk.hold(say(name), f"think {name}", config(name)) for name in "ab"]
        for run, gate in held:
            gate.open()
            run.result(PATIENCE)
        assert not any(whole_cuts)
        put(saver, {"value": os.urandom(3000)}, config("c"))
        assert [name for name in "ab" if saver._compat.writer.cache.get(name, "log")] == []
