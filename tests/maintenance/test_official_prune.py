"""Threads that the official Postgres `prune` has thinned are healthy, and nothing in them reads wrong."""

import random

import pytest

from langgraph_compat import SQLSaver, copy_threads, export_archive, import_archive
from langgraph_compat.errors import DamagedDataError, RefusedError
from tests.maintenance.test_delta_pruning import T, act, assert_as_before, two_channels, write_file
from tests.support import cli, official_saver, run_sql
from tests.support.agents import converse
from tests.support.graphs import damage, states
from tests.support.viewer import client_for
from tests.support.writing_agent import writing_agent


def official_prune(url):
    with official_saver(url) as official:
        official.prune(["t"])


def count_refusals(graph, before):
    """Each stored root checkpoint reads as it did or is refused, and the history has those that read."""
    shown, refused = assert_as_before(graph, before), 0
    for found in graph.checkpointer.list(T):
        place = found.config["configurable"]
        if not place["checkpoint_ns"] and place["checkpoint_id"] not in shown:
            with pytest.raises(RefusedError, match="was pruned"):
                graph.get_state(found.config)
            refused += 1
    assert graph.checkpointer.verify() == []
    return refused


@pytest.mark.parametrize("seed", [0, 1, 5, 8, 10])
def test_random_threads_read_right_or_not_at_all(postgres_url, make_database, tmp_path, seed):
    rng, before, refused = random.Random(seed), {}, 0
    with SQLSaver(postgres_url, layout=["python", "compact", "js"][seed % 3]) as saver:
        graph = two_channels(saver, inner=seed == 0)
        for _ in range(3):
            for _ in range(4):
                act(graph, rng)
            before |= states(graph, T)
            official_prune(postgres_url)
            refused += count_refusals(graph, before)
            if rng.random() < 0.5:
                act(graph, rng)
                before |= states(graph, T)
                saver.apply_retention(keep_last=rng.choice([1, 3]))
                count_refusals(graph, before)
        export_archive(postgres_url, tmp_path / "archive.jsonl")
        import_archive(imported := make_database("postgres"), tmp_path / "archive.jsonl")
        copy_threads(postgres_url, copied := make_database("sqlite"))
        for target in imported, copied:
            with SQLSaver(target) as other:
                count_refusals(two_channels(other, inner=seed == 0), before)
    assert bool(refused) == (seed != 5)  # there, a kept ancestor shares the blob of a deleted snapshot


@pytest.fixture
def pruned_agent(postgres_url):
    """Its files are read from before the snapshot of its messages."""
    with official_saver(postgres_url) as official:
        agent = writing_agent(official)
        for number in range(2):
            converse(agent, 1, start=100 + number)
            write_file(agent, f"/{number}.md")
        converse(agent, 9)
        before = states(agent, T)
    official_prune(postgres_url)
    with SQLSaver(postgres_url) as saver:
        yield writing_agent(saver), before


def test_a_deep_agent_goes_on(pruned_agent, postgres_url):
    agent, before = pruned_agent
    saver, values = agent.checkpointer, before[max(before)][0]
    assert count_refusals(agent, before) == 2
    assert [message["id"] for message in saver.get_messages("t")] == [message.id for message in values["messages"]]
    for command in ["verify"], ["history", "t"], ["show", "t"], ["diff", "t"], ["summary", "t"], ["threads"]:
        assert cli.run(command[0], postgres_url, *command[1:]).status == 0, command
    with client_for(postgres_url) as client:
        for found in saver.list(T):
            assert client.get(f"/thread?id=t&checkpoint={found.checkpoint['id']}").status_code == 200
    after = write_file(agent, "/2.md")
    assert (after["messages"][:-4], sorted(after["files"])) == (values["messages"], ["/0.md", "/1.md", "/2.md"])
    saver.apply_retention(keep_last=1)
    assert (agent.get_state(T).values, saver.verify()) == (after, [])


def test_real_damage_is_still_found(pruned_agent, postgres_url):
    agent, _ = pruned_agent
    oldest = "SELECT min(checkpoint_id) FROM checkpoints"
    run_sql(postgres_url, f"DELETE FROM checkpoint_writes WHERE channel = 'files' AND checkpoint_id = ({oldest})")
    assert {(finding.kind, finding.channel) for finding in damage(agent.checkpointer)} == {("delta-chain", "files")}
    with pytest.raises(DamagedDataError):
        agent.get_state(T)
