"""`put` creates nothing that `verify` calls damage, a read hides none, and no run starts from nowhere."""

import asyncio

import pytest
from langgraph.checkpoint.base.id import uuid6

from fixtures.python.scenarios import chain
from langgraph_compat import SQLSaver
from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError
from tests.support import official_saver, run_sql
from tests.support.graphs import State, damage, delta_graph, log_graph, states, talk
from tests.support.savers import config, put, put_arguments


@pytest.mark.parametrize("written_as", ["python", "compact", "js"])
@pytest.mark.parametrize("build", [log_graph, lambda saver: delta_graph(saver, 1)])
def test_a_run_from_an_unknown_checkpoint_is_refused(database, written_as, build):
    said = {"log": ["again"]}
    with SQLSaver(database, layout=written_as) as saver:
        graph = build(saver)
        pruned = graph.get_state(talk(graph, 1)).config
        graph.invoke(said, config())
        saver.prune(["t"])
        before = list(saver.list(None))
        for where in pruned, config(checkpoint_id=str(uuid6())), config(checkpoint_id="1"):
            assert saver.get_tuple(where) is None
            assert graph.get_state(where).values == {}
            for call in (
                lambda where: graph.invoke(said, where),
                lambda where: graph.invoke(said, where, durability="exit"),
                lambda where: asyncio.run(graph.ainvoke(said, where)),
                lambda where: graph.update_state(where, said, as_node="reply"),
                lambda where: graph.update_state(where, said, as_node="__input__"),
            ):
                with pytest.raises(RefusedError, match="pruned, or never existed"):
                    call(where)
        assert list(saver.list(None)) == before
        assert log_graph(saver).invoke(said, config("new", checkpoint_id="1"))["turns"] == 1


def test_a_node_may_look_for_an_unknown_checkpoint(saver):
    def look(state, config):
        where = {"configurable": config["configurable"] | {"checkpoint_ns": "", "checkpoint_id": "1"}}
        return {"value": saver.get_tuple(where)}

    assert chain(State, look=look).compile(saver).invoke({"value": 1}, config(), durability="sync") == {"value": None}


def test_a_put_that_would_be_damage_is_refused(saver):
    latest = saver.get_tuple(talk(delta_graph(saver), 1))
    before = list(saver.list(None))
    for parent_id in "0", str(uuid6()):
        with pytest.raises(RefusedError, match="is not stored"):
            put(saver, {"n": 1}, config(checkpoint_id=parent_id))
    with pytest.raises(RefusedError, match="no parent"):
        saver.put(config("other"), latest.checkpoint, latest.metadata, {})
    for fields in {"v": "4"}, {"versions_seen": None}, {"channel_values": {1: 2}}:
        where, checkpoint, *rest = put_arguments({})
        with pytest.raises(InvalidInputError, match="shape"):
            saver.put(where, checkpoint | fields, *rest)
    assert list(saver.list(None)) == before


def test_a_thread_can_be_stored_newest_first(saver):
    graph = log_graph(saver)
    before = states(graph, talk(graph, 2))
    for one in list(saver.list(config())):
        parent_id = one.parent_config and one.parent_config["configurable"]["checkpoint_id"]
        saver.put(config("copy", "", parent_id), one.checkpoint, one.metadata, one.checkpoint["channel_versions"])
    assert states(graph, config("copy")) == before
    assert damage(saver) == []


def test_ids_that_tell_no_time_are_not_damage_in_any_order(saver, database):
    where, checkpoint, *rest = put_arguments({})
    with official_saver(database) as official:
        official.put(official.put(where, checkpoint | {"id": "b"}, *rest), checkpoint | {"id": "a"}, *rest)
    assert [(finding.kind, finding.is_damage) for finding in saver.verify()] == [("lineage", False)]


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE checkpoints SET parent_checkpoint_id = checkpoint_id",
        "UPDATE checkpoints SET parent_checkpoint_id = NULL",
        "DELETE FROM {writes} WHERE channel = 'log'",
    ],
)
def test_a_read_does_not_hide_a_cut_delta_channel(saver, database, kind, change):
    graph = delta_graph(saver, 1000)
    talk(graph, 2)
    run_sql(database, change.format(writes="checkpoint_writes" if kind == "postgres" else "writes"))
    assert damage(saver)
    with pytest.raises(DamagedDataError, match="Channel 'log'"):
        graph.get_state(config())


def test_a_read_does_not_take_the_mark_of_a_lost_snapshot_for_its_value(postgres_url):
    with SQLSaver(postgres_url) as saver:
        graph = delta_graph(saver, 3)
        talk(graph, 2)
        run_sql(postgres_url, "DELETE FROM checkpoint_blobs WHERE channel = 'log'")
        assert damage(saver)
        with pytest.raises(DamagedDataError, match="snapshot is missing"):
            graph.get_state(config())


def test_a_checkpoint_with_no_channels_reads_as_with_the_official_saver(sqlite_path):
    with official_saver(sqlite_path) as official, SQLSaver(sqlite_path) as saver:
        official.put(config(), {"v": 1, "id": "1", "ts": "2024-01-01T00:00:00+00:00"}, {}, {})
        assert saver.get_tuple(config()) == official.get_tuple(config())
        assert list(saver.list(None)) == list(official.list(None))
        assert saver.verify() == []


def test_a_subgraph_is_not_started_from_an_unknown_checkpoint(saver):
    inner = chain(State, first=lambda state: {"other": 1}, second=lambda state: {"other": 2})
    graph = chain(State, sub=inner.compile(interrupt_before=["second"])).compile(saver)
    graph.invoke({"value": 1}, config())
    inside = graph.get_state(config(), subgraphs=True).tasks[0].state.config["configurable"]
    unknown = str(uuid6())
    where = {"checkpoint_id": unknown, "checkpoint_map": inside["checkpoint_map"] | {inside["checkpoint_ns"]: unknown}}
    with pytest.raises(RefusedError, match="pruned, or never existed"):
        graph.update_state({"configurable": inside | where}, {"other": 5}, as_node="first")
    assert graph.invoke(None, config()) == {"value": 1, "other": 2}


def test_storing_a_checkpoint_again_under_its_child_closes_no_loop(saver):
    def stored(parent, name):
        _, checkpoint, metadata, versions = put_arguments({})
        return saver.put(parent, checkpoint | {"id": name}, metadata, versions)

    first = stored(config(), "a")
    second = stored(first, "b")
    with pytest.raises(RefusedError, match="sorts before its parent"):
        stored(second, "a")
    assert saver.get_tuple(first).parent_config is None
    assert saver.get_delta_channel_history(config=second, channels=["log"]) == {"log": {"writes": []}}
