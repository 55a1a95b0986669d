"""`verify` names each kind of damage, and calls nothing else damage."""

import pytest

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from tests.support import goldens, official_saver, run_sql
from tests.support.graphs import damage, delta_graph, log_graph, talk, transcript_graph
from tests.support.savers import config, put


def ids(saver):
    return sorted(found.checkpoint["id"] for found in saver.list(config()))


def kinds(saver):
    return {(finding.kind, finding.channel) for finding in damage(saver)}


def writes_table(kind):
    return "checkpoint_writes" if kind == "postgres" else "writes"


@pytest.mark.parametrize("release", goldens.RELEASES)
def test_what_official_savers_wrote_is_clean(database, release):
    with SQLSaver(goldens.restore(release, database)) as saver:
        assert saver.list_threads()
        assert damage(saver) == []


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_edits_forks_and_delta_input_are_clean(saver, durability):
    for name, build in {"log": log_graph, "delta": delta_graph}.items():
        graph = build(saver)
        graph.update_state(thread(name), {"log": ["before any run"]}, as_node="reply")
        talk(graph, 4, name, durability=durability)
        old = list(graph.get_state_history(thread(name)))[2].config
        graph.invoke(None, graph.update_state(old, {"log": ["edit"]}, as_node="__start__"), durability=durability)
        graph.invoke({"log": ["fork"]}, old, durability=durability)
    assert saver.verify() == []


def test_a_missing_blob(postgres_url, layout):
    with SQLSaver(postgres_url, layout=layout) as saver:
        talk(log_graph(saver), 2)
        latest = saver.get_tuple(config()).checkpoint
        version = latest["channel_versions"]["log"]
        run_sql(postgres_url, f"DELETE FROM checkpoint_blobs WHERE channel = 'log' AND version = '{version}'")
        [finding] = damage(saver)
        assert (finding.kind, finding.thread_id, finding.channel) == ("missing-blob", "t", "log")
        assert finding.checkpoint_id == latest["id"]


@pytest.mark.parametrize("change", ["DELETE FROM compat_pieces", "UPDATE compat_pieces SET data = piece_id"])
def test_missing_or_damaged_pieces(database, change):
    with SQLSaver(database, layout="compact") as saver:
        talk(log_graph(saver), 4)
        run_sql(database, change)
        assert kinds(saver) == {("missing-piece", "log")}


def test_an_undecodable_value(saver, database, kind):
    talk(log_graph(saver), 1)
    column = "blob" if kind == "postgres" else "value"
    run_sql(database, f"UPDATE {writes_table(kind)} SET {column} = substr({column}, 1, 12) WHERE channel = 'log'")
    assert {finding.channel for finding in damage(saver)} == {"log"}


def test_an_undecodable_checkpoint_does_not_hide_other_threads(saver, database):
    put(saver, {"n": [1]}, config("a"))
    put(saver, {"n": [1]}, config("b"))
    run_sql(database, "UPDATE checkpoints SET checkpoint = '[1]'")
    assert [(finding.thread_id, finding.kind) for finding in damage(saver)] == [
        ("a", "undecodable"),
        ("b", "undecodable"),
    ]


def test_broken_lineage(saver, database):
    talk(log_graph(saver), 2)
    stored = ids(saver)
    run_sql(database, f"DELETE FROM checkpoints WHERE checkpoint_id = '{stored[2]}'")
    run_sql(
        database, f"UPDATE checkpoints SET parent_checkpoint_id = '{stored[5]}' WHERE checkpoint_id = '{stored[4]}'"
    )
    assert [(f.kind, f.checkpoint_id) for f in damage(saver)] == [("lineage", stored[3]), ("lineage", stored[4])]


@pytest.mark.parametrize("table", ["checkpoints", "writes"])
def test_a_broken_delta_chain(saver, database, kind, table):
    talk(delta_graph(saver, 1000), 2)
    name = table if table == "checkpoints" else writes_table(kind)
    run_sql(database, f"DELETE FROM {name} WHERE checkpoint_id <= '{ids(saver)[1]}'")
    assert kinds(saver) == {("delta-chain", "log")}


def test_reading_across_a_broken_delta_chain_is_an_error(saver, database):
    graph = delta_graph(saver, 1000)
    talk(graph, 2)
    run_sql(database, f"DELETE FROM checkpoints WHERE checkpoint_id = '{ids(saver)[1]}'")
    with pytest.raises(ValueError, match=r"Channel 'log' .* which is gone"):
        graph.get_state(config())


def test_a_transcript_with_a_gap(saver, database):
    talk(transcript_graph(saver), 2)
    run_sql(database, "DELETE FROM compat_transcript_entries WHERE seq = 2")
    assert kinds(saver) == {("transcript", None)}


def test_a_thread_that_both_languages_wrote(database):
    with SQLSaver(database, layout="js") as js:
        talk(log_graph(js), 1)
        latest = js.get_tuple(config()).config
    with official_saver(database) as official:
        put(official, {"log": [1]}, latest)
    with SQLSaver(database) as saver:
        assert ("mixed-language", None) in kinds(saver)


def test_leftovers_are_named_but_are_not_damage(database):
    with SQLSaver(database, layout="compact") as saver, official_saver(database) as official:
        talk(log_graph(saver), 4, "deleted by the official saver")
        official.delete_thread("deleted by the official saver")
        saver.put_writes(config("killed", checkpoint_id="never stored"), [("log", [1])], "task")
        found = [(finding.thread_id, finding.kind, finding.is_damage) for finding in saver.verify()]
        assert found == [("deleted by the official saver", "orphan", False), ("killed", "orphan", False)]
