"""A thread with the stubs and the list of blobs that a prune leaves goes on, in every saver and after every move."""

import json

import pytest

from fixtures.pruned.generate import FOLDER, THREAD, prune_a_deep_agent
from langgraph_compat import SQLSaver, copy_threads, export_archive, import_archive
from langgraph_compat.errors import RefusedError
from tests.maintenance.test_delta_pruning import write_file
from tests.support import cli, goldens, official_saver, run_sql
from tests.support.savers import config
from tests.support.viewer import client_for
from tests.support.writing_agent import writing_agent


@pytest.fixture
def pruned(database, kind):
    with SQLSaver(database) as saver:
        saver.setup()
    return goldens.load(database, {"schema": {}, "rows": json.loads((FOLDER / f"stubs-1-{kind}.json").read_text())})


def held(saver):
    values = writing_agent(saver).get_state(THREAD).values
    return [message.type for message in values["messages"]], values["messages"][0].id, sorted(values["files"])


EXPECTED = ["human", "ai", "tool", "ai"], "kept", ["/notes.md"]


def test_the_official_saver_reads_and_continues_it(pruned, kind):
    if kind == "postgres":
        assert run_sql(pruned, "SELECT count(*) FROM checkpoints WHERE type LIKE 'compat-blobs-1:%'") == [(1,)]
    with official_saver(pruned) as official, SQLSaver(pruned) as saver:
        marks = [found.metadata.get("compat_stub_1") for found in official.list(THREAD)]
        assert (marks[0], sorted(map(sorted, marks[1:]))) == (None, [[], ["files", "messages"]])
        assert held(official) == held(saver) == EXPECTED and len(list(saver.list(config()))) == 1
        assert len(saver.list_threads(metadata={"user_id": "42"})) == 1
        write_file(writing_agent(official), "/more.md")
        if kind == "postgres":
            official.prune(["t"])
        assert held(official) == held(saver) == (EXPECTED[0] * 2, "kept", ["/more.md", "/notes.md"])
        assert saver.verify() == []


def test_the_commands_do_not_show_a_stub_as_an_empty_state(pruned):
    [step] = json.loads(cli.run("history", pruned, "t", "--json").out)
    assert "no longer stored" in cli.run("diff", pruned, "t").err
    assert "has no checkpoint" in cli.run("show", pruned, "t", "--checkpoint", step["parent_id"]).err
    with client_for(pruned) as client:
        pages = "/thread?id=t", "/thread/changes?id=t", f"/thread?id=t&checkpoint={step['parent_id']}"
        assert [client.get(page).status_code for page in pages] == [200, 200, 404]


def test_it_is_copied_and_archived_whole(pruned, kind, make_database, tmp_path):
    copy_threads(pruned, copied := make_database("sqlite" if kind == "postgres" else "postgres"))
    export_archive(pruned, tmp_path / "archive.jsonl")
    import_archive(imported := make_database("sqlite"), tmp_path / "archive.jsonl")
    for target in copied, imported:
        with official_saver(target) as official, SQLSaver(target) as saver:
            assert held(official) == held(saver) == EXPECTED and saver.verify() == []
            assert len(saver.list_threads(metadata={"user_id": "42"})) == 1


def test_a_stub_cannot_replace_the_conversation_with_an_empty_one(saver):
    gone, agent = prune_a_deep_agent(saver)[1:], writing_agent(saver)
    for start in [*gone, agent.get_state(THREAD).parent_config]:
        assert agent.get_state(start).values == {}
        with pytest.raises(RefusedError, match="pruned"):
            agent.invoke({"messages": ["again"]}, start)
        with pytest.raises(RefusedError, match="pruned"):
            agent.update_state(start, {"messages": ["again"]}, as_node="model")
    assert held(saver) == EXPECTED and saver.verify() == []
