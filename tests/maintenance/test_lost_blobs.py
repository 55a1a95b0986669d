"""A blob that Postgres lost fails the read and shows in `verify`. A channel that never had one does neither."""

import operator
import random
from contextlib import suppress
from typing import Annotated, Any, TypedDict

import pytest
from langgraph.channels import EphemeralValue, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph

from fixtures.python.scenarios import encrypting, thread
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat._util import LRUCache
from langgraph_compat.backends.postgres import losses
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import CompatError, DamagedDataError
from tests.js.sides import JsSide, ask_node, needs_node
from tests.support import connect, goldens, official_saver, run_sql
from tests.support.agents import converse, stock_agent
from tests.support.graphs import damage, delta_graph, extend, states, talk

T = thread("t")


class State(TypedDict):
    say: str
    profile: dict
    log: Annotated[list, operator.add]
    flag: bool
    passing: Annotated[Any, EphemeralValue]
    untracked: Annotated[Any, UntrackedValue]
    delta: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]


def graph_of(saver, without=()):
    def node(name):
        def run(state):
            said = state["say"].split()
            values = {key: [name] for key in ("log", "passing", "untracked", "delta")}
            values |= {"profile": {"by": name}, "flag": True}
            return {key: value for key, value in values.items() if f"{name}:{key}" in said and key not in without}

        return run

    schema = TypedDict("schema", {key: kind for key, kind in State.__annotations__.items() if key not in without})
    builder = StateGraph(schema).add_sequence([(name, node(name)) for name in "abc"])
    return builder.add_edge(START, "a").compile(saver)


def as_another_worker(monkeypatch):
    monkeypatch.setattr(losses, "_blobless", LRUCache(100))


def lose(url, channel):
    """Delete the blob that the latest checkpoint reads."""
    latest = f"SELECT checkpoint -> 'channel_versions' ->> '{channel}' FROM checkpoints ORDER BY checkpoint_id DESC"
    where = f"channel = '{channel}' AND version = ({latest} LIMIT 1)"
    [(version,)] = run_sql(url, f"DELETE FROM checkpoint_blobs WHERE {where} RETURNING version")
    return version


def assert_lost(url, channel, **options):
    with SQLSaver(url, **options) as saver:
        with pytest.raises(DamagedDataError, match=f"channel '{channel}'"):
            saver.get_tuple(T)
        assert {(finding.kind, finding.channel) for finding in damage(saver)} == {("missing-blob", channel)}


def writer_on(url, writer, serde=None):
    return official_saver(url, serde) if writer == "official" else SQLSaver(url, layout=writer, serde=serde)


@pytest.mark.parametrize("writer", ["official", "python", "compact", "js"])
@pytest.mark.parametrize("case", ["last step", "turns ago", "exit", "exit, last step", "update", "fork", "pruned"])
def test_a_lost_value_is_found(postgres_url, writer, case):
    durability = "exit" if "exit" in case else "sync"
    with writer_on(postgres_url, writer) as saver:
        graph = graph_of(saver)
        for _ in range(2 if durability == "exit" and writer == "official" else 1):
            graph.invoke({"say": "c:profile" if "last step" in case else "a:profile"}, T, durability=durability)
        if case == "update":
            graph.update_state(T, {"profile": {"by": "hand"}})
        elif case == "fork":
            graph.invoke(None, next(s for s in graph.get_state_history(T) if s.next == ("a",)).config)
        elif "last step" not in case:
            graph.invoke({"say": "b:log"}, T, durability=durability)
    if case == "pruned":
        with SQLSaver(postgres_url) as saver:
            saver.prune(["t"])
    lose(postgres_url, "profile")
    assert_lost(postgres_url, "profile")


@pytest.mark.parametrize("serde", [None, encrypting()])
def test_an_agent_does_not_go_on_without_its_messages(postgres_url, make_database, layout, serde):
    with SQLSaver(postgres_url, layout=layout, serde=serde) as saver:
        converse(agent := stock_agent(saver), 2)
        version = lose(postgres_url, "messages")
        before = goldens.rows_of(postgres_url)
        for call in (
            lambda: converse(agent, 1),
            lambda: list(agent.get_state_history(T)),
            lambda: saver.get_messages("t"),
            lambda: copy_threads(postgres_url, make_database("sqlite")),
        ):
            with pytest.raises(CompatError, match=r"'messages' .* is missing"):
                call()
        assert goldens.rows_of(postgres_url) | {"compat_runs": []} == before | {"compat_runs": []}
        with suppress(DamagedDataError):
            saver.prune(["t"])
        assert_lost(postgres_url, "messages", serde=serde)
        # The way out that the error names.
        run_sql(postgres_url, f"INSERT INTO checkpoint_blobs VALUES ('t', '', 'messages', '{version}', 'empty', NULL)")
        assert converse(agent, 1, start=2)


def test_damage_in_old_checkpoints_can_be_pruned_away(postgres_url):
    with SQLSaver(postgres_url) as saver:
        graph = graph_of(saver)
        for _ in range(2):
            graph.invoke({"say": "a:profile"}, T)
        oldest = "SELECT min(version) FROM checkpoint_blobs WHERE channel = 'profile'"
        run_sql(postgres_url, f"DELETE FROM checkpoint_blobs WHERE channel = 'profile' AND version = ({oldest})")
        assert damage(saver)
        saver.prune(["t"])
        assert saver.verify() == []


@pytest.mark.parametrize("writer", ["official", "python"])
@pytest.mark.parametrize("turns", [1, 2])
def test_a_lost_snapshot_is_found(postgres_url, writer, turns):
    with writer_on(postgres_url, writer) as saver:
        talk(delta_graph(saver, 2), turns)
    run_sql(postgres_url, "DELETE FROM checkpoint_blobs WHERE channel = 'log'")
    with SQLSaver(postgres_url) as saver:
        with pytest.raises(DamagedDataError):
            delta_graph(saver, 2).get_state(T)
        assert {(finding.kind, finding.channel) for finding in damage(saver)} == {("missing-blob", "log")}


@pytest.mark.parametrize("release", goldens.RELEASES)
def test_each_release_shows_the_loss_of_its_messages(postgres_url, release):
    goldens.load(postgres_url, *(goldens.read_golden(release, "postgres", name) for name in ("schema", "chat")))
    with connect(postgres_url) as connection:
        for table in "checkpoints", "checkpoint_blobs", "checkpoint_writes":
            connection.execute(f"UPDATE {table} SET thread_id = 't'")
    lose(postgres_url, "messages")
    assert_lost(postgres_url, "messages")


@needs_node
def test_a_value_of_langgraph_js_is_found_lost(postgres_url):
    JsSide(postgres_url, "chat", "t").act({"input": {"messages": [{"role": "user", "content": "hi"}]}})
    ask_node("close", postgres_url)
    with SQLSaver(postgres_url) as saver:
        assert saver.verify() == []
    lose(postgres_url, "messages")
    assert_lost(postgres_url, "messages")


@pytest.mark.parametrize("seed", range(6))
def test_cleared_untracked_and_delta_channels_raise_no_alarm(postgres_url, monkeypatch, seed):
    rng, keys = random.Random(seed), ["profile", "log", "flag", "passing", "untracked", "delta"]
    with official_saver(postgres_url) as official, SQLSaver(postgres_url) as ours:
        for _ in range(10):
            saver = rng.choice([official, ours])
            graph, history = graph_of(saver, rng.choice([(), (), ("flag",)])), list(ours.list(T))
            where = rng.choice(history).config if history and rng.random() < 0.2 else T
            if history and rng.random() < 0.3:
                key = rng.choice(["log", "passing", "delta", *["untracked"] * (saver is ours)])
                graph.update_state(where, {key: ["edit"]}, "b")
            elif history and rng.random() < 0.2:
                ours.prune(["t"])
            else:
                say = " ".join(f"{name}:{key}" for name in "abc" for key in keys if rng.random() < 0.3)
                stop, durability = rng.choice([None, ["b"], ["c"]]), rng.choice(["sync", "exit"])
                graph.invoke({"say": say}, where, durability=durability, interrupt_before=stop)
            as_another_worker(monkeypatch)
            assert damage(ours) == []
        assert states(graph_of(ours), T) == states(graph_of(official), T)


def test_the_usual_read_takes_one_statement_despite_channels_without_a_blob(postgres_url, monkeypatch):
    with SQLSaver(postgres_url) as saver:
        graph_of(saver).invoke({"say": "a:passing b:untracked c:flag c:profile"}, T)
        run, statements = Connection.run, []
        monkeypatch.setattr(Connection, "run", lambda *given, **more: statements.append(1) or run(*given, **more))
        saver.get_tuple(T)
        assert len(statements) == 1
