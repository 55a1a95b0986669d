"""What no kept state holds any more is out of the database after a prune, and the latest state is as it was."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from fixtures.python.scenarios import chain, encrypting
from langgraph_compat import SQLSaver, copy_threads
from tests.maintenance.test_delta_pruning import T, assert_as_before, write_file
from tests.maintenance.test_erasure import occurrences
from tests.support import cli, official_saver
from tests.support.agents import ScriptedModel, converse, search
from tests.support.graphs import chat_graph, extend, prose, states, transcript_graph
from tests.support.serializers import stored_bytes
from tests.support.writing_agent import writing_agent

SECRET = "swordfish"
HERS = T | {"metadata": {"user_id": "42"}}


def file(content):
    return {"content": content, "encoding": "utf-8", "created_at": "2026-01-01", "modified_at": "2026-01-01"}


SAID = {"messages": [HumanMessage(f"{SECRET} {prose(0, 400)}", id="secret")], "files": {"/kept.md": file("kept")}}
FILED = {"messages": [HumanMessage("hello")], "files": {"/secret.md": file(f"{SECRET} {prose(0, 400)}")}}
REMOVALS = {
    "removed": (SAID, {"messages": [RemoveMessage("secret")]}),
    "replaced": (SAID, {"messages": [HumanMessage("redacted", id="secret")]}),
    "all removed": (SAID, {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage("anew")]}),
    "overwritten": (SAID, {"messages": Overwrite([HumanMessage("anew")])}),
    "file deleted": (FILED, {"files": {"/secret.md": None}}),
    "file overwritten": (FILED, {"files": {"/secret.md": file("redacted")}}),
}


def holds_secret(saver, database, make_database):
    if saver.serde.__class__.__name__ == "EncryptedSerializer":
        with SQLSaver(database := make_database("sqlite")) as plain:
            copy_threads(saver, plain, decrypt=True)
    return SECRET.encode() in stored_bytes(database)


def check_prune(saver, database, make_database, build, keep_last=1):
    graph = build(saver)
    before, planned = states(graph, T), saver.apply_retention(keep_last=keep_last, dry_run=True)
    assert holds_secret(saver, database, make_database)
    removed = saver.apply_retention(keep_last=keep_last)
    assert (removed.checkpoints, removed.kept) == (planned.checkpoints, planned.kept)
    assert not holds_secret(saver, database, make_database)
    assert len(assert_as_before(graph, before)) == keep_last
    assert (saver.verify(), saver.apply_retention(keep_last=keep_last).checkpoints) == ([], 0)
    assert saver.erase_threads(metadata={"user_id": "42"}, dry_run=True) == ["t"]
    return before[max(before)][0]


@pytest.mark.parametrize(
    ("kind", "layout", "serde", "removal", "turns"),
    [
        *(("sqlite", "python", None, removal, 0) for removal in REMOVALS),
        ("postgres", "python", None, "removed", 13),
        ("postgres", "compact", encrypting, "replaced", 0),
        ("postgres", "js", None, "file deleted", 0),
        ("sqlite", "python", encrypting, "removed", 0),
        ("sqlite", "compact", None, "file overwritten", 0),
        ("sqlite", "js", None, "removed", 0),
    ],
)
def test_a_deep_agents_removed_text_is_gone(database, make_database, kind, layout, serde, removal, turns):
    said, update = REMOVALS[removal]
    with SQLSaver(database, layout=layout, serde=serde and serde()) as saver:
        agent = writing_agent(saver)
        agent.invoke(said, HERS)
        if turns:  # past a snapshot
            converse(agent, turns)
        agent.update_state(T, update)
        values = check_prune(saver, database, make_database, writing_agent)
        saver.reclaim_space()
        assert kind == "postgres" or occurrences(database, SECRET) == 0
        if layout == "python":
            with official_saver(database, serde and serde()) as official:
                assert writing_agent(official).get_state(T).values == values
        after = write_file(agent, "/new.md")
        assert after["messages"][:-4] == values["messages"] and after["files"].items() > values["files"].items()
        saver.apply_retention(keep_last=2)
        assert (agent.get_state(T).values, saver.verify()) == (after, [])


@pytest.mark.parametrize("build", [chat_graph, transcript_graph])
def test_a_checkpoint_that_stays_for_its_metadata_keeps_no_text(saver, database, make_database, build):
    build(saver).invoke({"messages": SAID["messages"]}, HERS)
    build(saver).update_state(T, REMOVALS["removed"][1])
    check_prune(saver, database, make_database, build)


def test_a_deep_agents_other_delta_channel_is_carried_as_it_is(saver, database, make_database):
    from deepagents import create_deep_agent
    from deepagents.graph import DeepAgentState

    class State(DeepAgentState):
        notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=2)]

    def build(saver):
        return create_deep_agent(ScriptedModel(), [search], state_schema=State, checkpointer=saver)

    agent = build(saver)
    agent.invoke(SAID | {"notes": [None]}, HERS)
    for note in "once", "once":
        agent.update_state(T, {"notes": [note]})
    agent.update_state(T, REMOVALS["removed"][1])
    agent.update_state(T, {"messages": [HumanMessage("later")]})
    assert check_prune(saver, database, make_database, build, keep_last=2)["notes"] == [None, "once", "once"]


def test_the_applications_own_reducer_is_not_guessed(saver):
    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(extend)]

    graph = chain(State, reply=lambda _: {"messages": [RemoveMessage("secret")]}).compile(saver)
    before = graph.invoke({"messages": SAID["messages"]}, T)
    saver.apply_retention(keep_last=1)
    assert graph.get_state(T).values == before and SECRET in before["messages"][0].content


def test_a_prune_without_the_key_says_what_it_could_not_look_into(database):
    with SQLSaver(database, serde=encrypting()) as saver:
        agent = writing_agent(saver)
        agent.invoke(SAID, T)
        agent.update_state(T, REMOVALS["removed"][1])
        before = agent.get_state(T).values
        assert "may hold removed messages" in cli.run("prune", database, "--keep-last", "1").out
        assert agent.get_state(T).values == before
