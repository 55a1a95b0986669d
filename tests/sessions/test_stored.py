"""A session as the thread that it is: other readers, other writers, clocks, faults and kills."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypedDict
from urllib.parse import urlsplit

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph

from langgraph_compat import Sessions, SQLSaver, copy_threads
from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from langgraph_compat.wire import session_format
from tests.support import ROOT, official_saver, run_sql
from tests.support.proxy import Fault, Proxy
from tests.support.savers import config


def encrypting():
    return EncryptedSerializer.from_pycryptodome_aes(key=b"0123456789abcdef")


def assert_one_line(history):
    assert all(child.parent_config == parent.config for child, parent in pairwise(history))
    assert [entry.metadata["step"] for entry in reversed(history)] == list(range(len(history)))


def test_the_official_saver_reads_a_session(database):
    with SQLSaver(database) as saver:
        sessions = Sessions(saver)
        sessions.save("t", {"same": [1], "edited": [1], "removed": [1], "n": 1})
        sessions.save("t", {"same": [1], "edited": [2], "n": 1})
        sessions.save_pending("t", [{"tool_call_id": "a"}])
    with official_saver(database) as official:
        second, first = history = list(official.list(config()))
    assert_one_line(history)
    assert second.checkpoint["channel_values"] == {"same": [1], "edited": [2], "n": 1}
    assert [value for _, _, value in second.pending_writes] == [{"tool_call_id": "a"}]
    old, new = first.checkpoint["channel_versions"], second.checkpoint["channel_versions"]
    assert new == {"same": old["same"], "n": old["n"], "edited": new["edited"]}
    assert new["edited"] > old["edited"]


def test_a_graph_goes_on_from_a_session(sqlite_path):
    class State(TypedDict):
        n: int

    builder = StateGraph(State).add_node("add", lambda state: {"n": state["n"] + 1}).add_edge(START, "add")
    with SQLSaver(sqlite_path) as saver:
        Sessions(saver).save("t", {"n": 41, "__start__": {"n": 0}})
        Sessions(saver).save_pending("t", [1])
        graph = builder.compile(checkpointer=saver)
        assert graph.get_state(config())[:2] == ({"n": 41}, ())
        assert graph.invoke({}, config()) == {"n": 42}
        assert Sessions(saver).list() == []


def test_prune_keeps_state_metadata_and_pending_results(saver):
    sessions, text = Sessions(saver), " ".join(map(str, range(3000)))
    sessions.save("t", {"text": text, "n": 0}, {"tags": ["x"]})
    sessions.save_pending("t", [text])
    sessions.save("t", {"text": text, "n": 1})
    before = sessions.get_metadata("t")
    saver.prune(["t"])
    assert len(list(saver.list(config()))) == 1
    assert (sessions.load("t"), sessions.load_pending("t")) == ({"text": text, "n": 1}, [text])
    assert sessions.list(tags=["x"]) == [before]


def test_copies_in_other_layouts(sqlite_path, make_database):
    compact, js, text = make_database("sqlite"), make_database("sqlite"), "long " * 1000
    with SQLSaver(sqlite_path) as saver:
        Sessions(saver).save("t", {"text": text})
        copy_threads(saver, js, layout="js")
        Sessions(saver).save_pending("t", [text])
        copy_threads(saver, compact, layout="compact")
    with SQLSaver(compact) as saver:
        assert (Sessions(saver).load("t"), Sessions(saver).load_pending("t")) == ({"text": text}, [text])
    with SQLSaver(js) as saver:
        with pytest.raises(RefusedError, match="--layout python"):
            Sessions(saver).save("t", {})
        with pytest.raises(RefusedError, match=r"LangGraph\.js"):
            Sessions(saver).save_pending("t", [1])


def test_encryption_hides_state_and_listing_needs_no_key(database, kind, layout):
    state = {"messages": [{"role": "user", "content": "secret words " * 400}], "word": "secret"}
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver:
        sessions = Sessions(saver)
        sessions.save("t", state)
        sessions.save_pending("t", ["secret"])
        sessions.save("t", state | {"n": 1})
        assert (sessions.load("t"), sessions.load_pending("t")) == (state | {"n": 1}, ["secret"])
        assert saver.get_tuple(config()).checkpoint["updated_channels"] == ["n"]
    tables = ["checkpoint_writes", "checkpoint_blobs"] if kind == "postgres" else ["writes"]
    stored = repr([run_sql(database, f"SELECT * FROM {table}") for table in ["checkpoints", "compat_pieces", *tables]])
    assert "secret" not in stored
    with SQLSaver(database) as keyless:
        [listed] = Sessions(keyless).list()
        assert listed == Sessions(keyless).get_metadata("t")
        assert listed["message_count"] == 1


async def test_on_the_drop_in_classes(database, kind, layout):
    sync, asynchronous = (PostgresSaver, AsyncPostgresSaver) if kind == "postgres" else (SqliteSaver, AsyncSqliteSaver)
    with sync.from_conn_string(database, layout=layout) as saver:
        Sessions(saver).save("t", {"n": [1]})
        Sessions(saver).save_pending("t", ["a"])
    async with asynchronous.from_conn_string(database, layout=layout) as saver:
        sessions = Sessions(saver)
        await sessions.asave("t", await sessions.aload("t") | {"m": 2})
        assert (await sessions.aload("t"), await sessions.aload_pending("t")) == ({"n": [1], "m": 2}, ["a"])


def test_concurrent_writers_lose_nothing(database):
    def work(worker):
        with SQLSaver(database) as saver:
            for turn in range(6):
                Sessions(saver).save_pending("t", [[worker, turn]])
                Sessions(saver).save("t", {"a": [worker, turn], "b": [worker, turn]}, {f"{worker}-{turn}": True})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    everything = [[worker, turn] for worker in range(4) for turn in range(6)]
    with SQLSaver(database) as saver:
        history = list(saver.list(config()))
        assert_one_line(history)
        assert sorted(entry.checkpoint["channel_values"]["b"] for entry in history) == everything
        assert sorted(Sessions(saver).load_pending("t"), key=lambda entry: entry[0]) == everything
        assert Sessions(saver).get_metadata("t").keys() >= {f"{worker}-{turn}" for worker, turn in everything}


def test_a_save_after_one_from_a_fast_clock_is_the_latest(sqlite_path, monkeypatch):
    with SQLSaver(sqlite_path) as saver:
        sessions, tomorrow = Sessions(saver), time.time_ns() + 86_400 * 10**9
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda: tomorrow)
            sessions.save("t", {"n": 1})
        sessions.save("t", {"n": 2})
        assert sessions.load("t") == {"n": 2}
        assert sessions.get_metadata("t")["updated_at"] >= sessions.get_metadata("t")["created_at"]


def test_a_commit_whose_reply_is_lost_lands_once(postgres_url):
    with Proxy(urlsplit(postgres_url).port) as proxy, SQLSaver(proxy.url(postgres_url)) as saver:
        sessions = Sessions(saver)
        sessions.save("t", {"n": 1})
        traps = [proxy.trap(Fault.LOSE_REPLY, b"COMMIT\0")]
        sessions.save("t", {"n": 2})
        traps.append(proxy.trap(Fault.LOSE_REPLY, b"COMMIT\0"))
        sessions.save_pending("t", ["once"])
        assert (len(list(saver.list(config()))), sessions.load_pending("t")) == (2, ["once"])
        assert all(trap.sprung.is_set() for trap in traps)


def test_a_missing_value_is_an_error_not_a_shorter_state(postgres_url):
    with SQLSaver(postgres_url) as saver:
        Sessions(saver).save("t", {"a": [1], "b": [2]})
        run_sql(postgres_url, "DELETE FROM checkpoint_blobs WHERE channel = 'a'")
        with pytest.raises(DamagedDataError, match="missing"):
            Sessions(saver).load("t")


def test_a_later_version_is_refused(sqlite_path, monkeypatch):
    with SQLSaver(sqlite_path) as saver:
        with monkeypatch.context() as patch:
            patch.setattr(session_format, "VERSION", 2)
            Sessions(saver).save("t", {})
        with pytest.raises(RefusedError, match=r"version 2.*Upgrade"):
            Sessions(saver).save("t", {})


def test_the_example_is_killed_and_repeats_no_finished_call(sqlite_path):
    command = [sys.executable, ROOT / "examples" / "tool_loop.py", sqlite_path, "--seconds"]
    with subprocess.Popen([*command, "60"], stdout=subprocess.PIPE, text=True) as first:
        before = [first.stdout.readline().strip() for _ in range(3)]
        first.kill()
    assert first.returncode != 0
    assert before == ["booking the flight...", "paid for the flight", "booking the hotel..."]
    assert subprocess.run([*command, "0"], capture_output=True, text=True, check=True).stdout.splitlines() == [
        "already done: flight booked",
        "booking the hotel...",
        "paid for the hotel",
        "booking the taxi...",
        "paid for the taxi",
        "answer: flight booked; hotel booked; taxi booked",
    ]
