"""prune, copy_thread and delete_for_runs never change the state of a checkpoint that they keep."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import EphemeralValue
from langgraph.channels.delta import DeltaChannel
from langgraph.types import Command, interrupt

from fixtures.python.scenarios import SCENARIOS, Log, chain, encrypting, say, thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from tests.support import goldens, official_saver
from tests.support.graphs import chat_graph, delta_graph, extend, log_graph, states, talk, transcript_graph
from tests.support.savers import config, put, put_arguments, values_at

GRAPHS = [log_graph, delta_graph, transcript_graph]


def assert_kept_whole(before, after):
    assert max(before) in after
    assert after == {checkpoint_id: before[checkpoint_id] for checkpoint_id in after}


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("build", GRAPHS)
def test_prune_keeps_state_and_leaves_nothing_unused(saver, build, durability):
    graph = build(saver)
    where = talk(graph, 7, durability=durability)
    before = states(graph, where)
    saver.prune(["t"])
    after = states(graph, where)
    assert_kept_whole(before, after)
    assert len(after) == 1 if build is not delta_graph else 1 < len(after) < len(before)
    assert saver.verify() == []
    assert max(map(len, filter(lambda v: isinstance(v, list), graph.get_state(talk(graph, 1)).values.values()))) == 16


@pytest.mark.parametrize("build", GRAPHS)
def test_prune_without_the_key_keeps_encrypted_state(database, layout, build):
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver, SQLSaver(database) as keyless:
        graph = build(saver)
        before = states(graph, talk(graph, 7))
        keyless.prune(["t"])
        after = states(graph, config())
        assert_kept_whole(before, after)
        assert len(after) < len(before)


def test_paused_scenarios_resume_after_prune_and_copy(database, layout, make_database):
    for name, scenario in SCENARIOS.items():
        if scenario.resume is None:
            continue
        with (
            SQLSaver(database, layout=layout, serde=scenario.serde()) as saver,
            official_saver(make_database("sqlite"), scenario.serde()) as official,
        ):
            graph, reference = scenario.build(saver), scenario.build(official)
            scenario.start(graph, thread(name))
            scenario.start(reference, thread(name))
            expected = scenario.resume(reference, thread(name))
            before = states(graph, thread(name))
            saver.prune([name])
            assert_kept_whole(before, states(graph, thread(name)))
            saver.copy_thread(name, f"{name} copy")
            assert {finding.kind for finding in saver.verify([name, f"{name} copy"])} <= {"unchecked"}
            assert scenario.resume(graph, thread(name)) == expected
            saver.delete_thread(name)
            assert scenario.resume(graph, thread(f"{name} copy")) == expected


def test_prune_keeps_the_parent_that_holds_an_old_checkpoints_sends(database):
    goldens.restore("langgraph-0.2.76", database)
    with SQLSaver(database) as saver:
        before = saver.get_tuple(thread("failed-send")).checkpoint
        saver.prune(["failed-send"])
        assert saver.get_tuple(thread("failed-send")).checkpoint == before
        assert len(before.get("pending_sends") or before["channel_values"]["__pregel_tasks"]) == 3


def test_a_channel_that_was_a_delta_channel_keeps_its_ancestors(saver):
    talk(delta_graph(saver, 1000), 2)

    class State(TypedDict):
        log: Annotated[list, operator.add]
        turns: int

    later = chain(State, reply=lambda state: {"turns": 0}).compile(saver)
    later.invoke({"turns": 1}, config())
    before = states(later, config())
    saver.prune(["t"])
    assert_kept_whole(before, states(later, config()))
    assert len(later.get_state(config()).values["log"]) == 4


def test_a_cleared_channel_does_not_hold_history(saver):
    class State(TypedDict):
        hint: Annotated[list, EphemeralValue]
        done: int

    graph = chain(State, a=lambda state: {"hint": [1]}, b=lambda state: {"done": 1}, c=lambda state: {}).compile(saver)
    graph.invoke({"done": 0}, config())
    assert saver.verify() == []
    saver.prune(["t"])
    assert len(list(saver.list(config()))) == 1


def test_delta_channels_with_snapshots_at_different_steps(saver):
    class State(TypedDict):
        a: Annotated[list, DeltaChannel(extend, snapshot_frequency=2)]
        b: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]

    graph = chain(State, node=lambda state: {"a": [1], "b": [2]}).compile(saver)
    for turn in range(4):
        graph.invoke({"a": [turn]}, config())
    before = states(graph, config())
    saver.prune(["t"])
    assert_kept_whole(before, states(graph, config()))


def test_finished_subgraph_calls_go_and_the_live_one_stays(saver):
    inner = chain(Log, one=say("one"), ask=lambda state: {"log": [interrupt("?")]}).compile()
    graph = chain(Log, inner=inner).compile(saver)
    graph.invoke({"log": []}, config())
    graph.invoke(Command(resume="first"), config())
    graph.invoke({"log": []}, config())
    saver.prune(["t"])
    assert len(list(saver.list(thread("t")))) == 2
    assert graph.invoke(Command(resume="second"), config())["log"][-2:] == ["one", "second"]


def test_rows_that_arrive_before_their_checkpoint_are_not_garbage(saver):
    first = put(saver, {"n": [1]})
    second = put(saver, {"n": [2]}, first)
    parent, checkpoint, metadata, versions = put_arguments({"n": [3]}, second)
    saver.put_writes(config(checkpoint_id=checkpoint["id"]), [("n", "x" * 9000)], "early")
    put(saver, {"inner": [1]}, config(namespace="sub:1"), {"parents": {"": checkpoint["id"]}})
    saver.prune(["t"])
    saver.put(parent, checkpoint, metadata, versions)
    assert saver.get_tuple(config()).pending_writes == [("early", "n", "x" * 9000)]
    assert values_at(saver, config(namespace="sub:1")) == {"inner": [1]}


def test_a_put_whose_parent_was_deleted_is_still_whole(saver):
    values = {"kept": ["x" * 9000], "n": [1]}
    parent = put(saver, values)
    _, checkpoint, metadata, _ = put_arguments(values)
    checkpoint["channel_versions"] = saver.get_tuple(parent).checkpoint["channel_versions"]
    saver.delete_thread("t")
    saver.put(parent, checkpoint, metadata, {})
    assert values_at(saver) == values


def test_a_delta_run_whose_thread_is_deleted_fails_instead_of_losing_state(saver):
    class State(TypedDict):
        log: Annotated[list, DeltaChannel(extend)]

    graph = chain(State, a=say("a"), b=lambda state: saver.delete_thread("t"), c=say("c")).compile(saver)
    with pytest.raises(RefusedError, match="thread was deleted"):
        graph.invoke({"log": ["start"]}, config(), durability="sync")
    assert saver.get_tuple(config()) is None


@pytest.mark.parametrize("build", GRAPHS)
def test_deleting_the_last_run_restores_the_state_before_it(saver, build):
    graph = build(saver)
    before = states(graph, talk(graph, 3))
    saver.delete_for_runs(["run-2"])
    assert states(graph, config()) == dict(sorted(before.items())[:6])
    assert saver.verify() == []


@pytest.mark.parametrize("build", [chat_graph, transcript_graph])
def test_deleting_a_middle_run_keeps_the_later_state(saver, build):
    graph = build(saver)
    before = states(graph, talk(graph, 3))
    saver.delete_for_runs(["run-1"])
    after = states(graph, config())
    assert len(after) == 6
    assert_kept_whole(before, after)


def test_deleting_a_run_that_a_delta_channel_needs_is_refused_whole(saver):
    talk(log_graph(saver), 2, "a")
    graph = delta_graph(saver, 1000)
    talk(graph, 2)
    with pytest.raises(RefusedError, match=r"'run-0'.*channel 'log'"):
        saver.delete_for_runs(["run-0"])
    assert len(list(saver.list(None))) == 12


def test_copy_is_repeatable_and_never_mixes_histories(saver):
    graph = transcript_graph(saver)
    before = states(graph, talk(graph, 2))
    saver.copy_thread("t", "copy")
    saver.copy_thread("t", "copy")
    assert states(graph, thread("copy")) == before
    talk(graph, 1, "copy")
    with pytest.raises(RefusedError, match="mix the two histories"):
        saver.copy_thread("t", "copy")
    assert states(graph, config()) == before


def test_delete_thread_erases_every_row(saver, database):
    saver.setup()
    empty = goldens.rows_of(database)
    talk(transcript_graph(saver), 2)
    talk(log_graph(saver), 4, "u")
    saver.prune(["t", "u"], strategy="delete")
    assert goldens.rows_of(database) == empty
