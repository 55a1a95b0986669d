"""A checkpoint that a script changed, with no new version, reads back as it was put, and no other changes."""

from typing import Any

import pytest
from langgraph.channels import LastValue
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.pregel import NodeBuilder, Pregel

from fixtures.python.samples import Colour, Level
from fixtures.python.scenarios import chain
from langgraph_compat import SQLSaver
from langgraph_compat.layouts.writer import CheckpointWriter
from tests.support import official_saver, run_sql
from tests.support.graphs import State, damage, delta_graph, log_graph, prose, states, talk
from tests.support.savers import config, exact, put, values_at

LONG, OTHER = prose(1, 600), prose(2, 600)
GONE = object()
CHANGES = [(LONG, "redacted"), ("short", LONG), (LONG, OTHER), (LONG, None), (LONG, GONE), ("short", GONE)]
CHANGES += [(1, True), ("a", "b"), (["secret"], "redacted"), (["secret"], ["redacted"]), ("short", ["list"])]
NOT_IN_JS = [(Colour.RED, "x"), (3, Level.HIGH), (1e16, 2e16), (-0.0, 0.0), (0.0, -0.0), ("a\0b", "ab")]
SETUPS = [("python", False), ("python", True), ("compact", False), ("compact", True), ("js", False)]


def serde_for(encrypted):
    return EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16) if encrypted else None


def edit(saver, where, value, how):
    found = saver.get_tuple(where)
    checkpoint = found.checkpoint
    checkpoint["channel_values"]["value"] = value
    if value is GONE:
        del checkpoint["channel_values"]["value"]
    if "new id" in how:
        checkpoint["id"] = str(uuid6())
    under = found.parent_config if "parent" in how else found.config
    versions = checkpoint["channel_versions"] if "all versions" in how else {}
    return saver.put(under, checkpoint, found.metadata, versions)


def all_values(saver, thread_id):
    return {one.checkpoint["id"]: exact(one.checkpoint["channel_values"]) for one in saver.list(config(thread_id))}


@pytest.mark.parametrize(("written_as", "encrypted"), SETUPS)
def test_a_changed_value_is_read_back_and_no_other_checkpoint_changes(database, written_as, encrypted):
    serde = serde_for(encrypted)
    ways = ["new id", "same id", "new id, parent, all versions", "same id, parent, all versions"]
    with SQLSaver(database, layout=written_as, serde=serde) as saver, official_saver(database, serde) as official:
        graph = chain(State, step=lambda state: {"other": 1}).compile(saver)
        for number, (old, new) in enumerate(CHANGES + (NOT_IN_JS if written_as != "js" else [])):
            for how in ways:
                thread_id = f"{number} {how}"
                graph.invoke({"value": old}, config(thread_id))
                before = all_values(saver, thread_id)
                where = edit(saver, config(thread_id), new, how)
                expected = exact({"other": 1} if new is GONE else {"value": new, "other": 1})
                after = before | {where["configurable"]["checkpoint_id"]: expected}
                assert all_values(saver, thread_id) == after, thread_id
                if written_as == "python":
                    assert all_values(official, thread_id) == after, thread_id
            graph.invoke({"other": 0}, config(thread_id))
            assert exact(values_at(saver, config(thread_id))) == expected
        assert damage(saver) == []


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize(("old", "new"), [(LONG, OTHER), ("short", LONG), (LONG, "short"), (LONG, LONG)], ids=len)
def test_a_thread_that_the_official_saver_wrote_can_be_edited(postgres_url, layout, encrypted, old, new):
    serde = serde_for(encrypted)
    with official_saver(postgres_url, serde) as official, SQLSaver(postgres_url, layout=layout, serde=serde) as saver:
        chain(State, step=lambda state: {"other": 1}).compile(official).invoke({"value": old}, config())
        before = all_values(official, "t")
        assert values_at(saver, edit(saver, config(), new, "new id"))["value"] == new
        assert all_values(saver, "t").items() > before.items()


@pytest.mark.parametrize(("written_as", "encrypted"), SETUPS)
def test_a_list_that_is_edited_beside_a_new_version_is_read_back(database, written_as, encrypted):
    with SQLSaver(database, layout=written_as, serde=serde_for(encrypted)) as saver:
        chain(State, step=lambda state: {"other": 1}).compile(saver).invoke({"value": ["secret"]}, config())
        before, found = all_values(saver, "t"), saver.get_tuple(config())
        checkpoint = found.checkpoint | {"id": str(uuid6())}
        checkpoint["channel_values"]["value"][0] = "redacted"
        checkpoint["channel_values"]["other"] = 2
        new = {"other": saver.get_next_version(checkpoint["channel_versions"]["other"], None)}
        checkpoint["channel_versions"] |= new
        saver.put(found.config, checkpoint, found.metadata | {"source": "update"}, new)
        assert all_values(saver, "t") == before | {checkpoint["id"]: exact({"value": ["redacted"], "other": 2})}


@pytest.mark.parametrize("written_as", ["python", "compact", "js"])
def test_an_edit_starts_no_node_and_stops_none(postgres_url, written_as):
    ran = []
    with SQLSaver(postgres_url, layout=written_as, accept_loss=True) as saver:
        node = NodeBuilder().subscribe_only("value").do(ran.append).write_to("done")
        channels = {"value": LastValue(str), "done": LastValue(Any)}
        graph = Pregel(
            nodes={"n": node}, channels=channels, input_channels="value", output_channels="done", checkpointer=saver
        )
        graph.invoke(LONG, config(), interrupt_before=["n"])
        edit(saver, config(), OTHER, "new id")
        graph.invoke(None, config())
        edit(saver, config(), "redacted", "new id")
        graph.invoke(None, config())
    assert ran == [OTHER]


def test_a_value_redacted_in_every_checkpoint_leaves_no_blob(postgres_url, layout):
    with SQLSaver(postgres_url, layout=layout) as saver:
        edit(saver, put(saver, {"value": LONG}), LONG, "new id")
        for found in list(saver.list(config())):
            edit(saver, found.config, "redacted", "same id")
    assert run_sql(postgres_url, "SELECT channel FROM checkpoint_blobs UNION SELECT 'piece' FROM compat_pieces") == []


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_subclass_that_redacts_during_a_run_is_obeyed(postgres_url, encrypted):
    class Redacting(SQLSaver):
        def put(self, config, checkpoint, *rest):
            checkpoint["channel_values"]["value"] = "redacted"
            return super().put(config, checkpoint, *rest)

    builder, serde = chain(State, step=lambda state: {"other": 1}), serde_for(encrypted)
    with SQLSaver(postgres_url, serde=serde) as saver, Redacting(postgres_url, serde=serde) as redacting:
        builder.compile(saver).invoke({"value": LONG}, config())
        builder.compile(redacting).invoke({"other": 0}, config())
        found = [one.checkpoint["channel_values"].get("value") for one in saver.list(config())]
    assert found == ["redacted"] * 3 + [LONG, LONG, None]


@pytest.mark.parametrize(("written_as", "encrypted"), SETUPS)
def test_a_run_compares_no_stored_value(postgres_url, written_as, encrypted, monkeypatch):
    monkeypatch.delattr(CheckpointWriter, "build_after_reading")
    for turn in range(3):
        with SQLSaver(postgres_url, layout=written_as, serde=serde_for(encrypted)) as saver:
            graph = chain(State, step=lambda state: {"other": 1}).compile(saver)
            graph.invoke({"other": 0} if turn else {"value": LONG}, config())
            assert values_at(saver)["value"] == LONG
            talk(delta_graph(saver, 2), 2, "delta")


def test_a_run_compares_no_primitive_that_another_layout_left_in_a_blob(postgres_url, monkeypatch):
    class Custom(type(SQLSaver(":memory:").serde)):
        pass

    builder = chain(State, step=lambda state: {"other": 1})
    with SQLSaver(postgres_url, serde=Custom()) as earlier, SQLSaver(postgres_url) as saver:
        builder.compile(earlier).invoke({"value": "short"}, config())
        monkeypatch.delattr(CheckpointWriter, "build_after_reading")
        assert builder.compile(saver).invoke({"other": 0}, config()) == {"value": "short", "other": 1}


@pytest.mark.parametrize("written_as", ["python", "compact", "js"])
@pytest.mark.parametrize("build", [log_graph, lambda saver: delta_graph(saver, 3)])
@pytest.mark.parametrize("own_config", [True, False])
def test_a_checkpoint_stored_again_keeps_its_parent_and_its_state(database, written_as, build, own_config):
    with SQLSaver(database, layout=written_as) as saver:
        graph = build(saver)
        before, listed = states(graph, talk(graph, 2)), list(saver.list(config()))
        for one in listed:
            saver.put(one.config if own_config else config(), one.checkpoint, one.metadata | {"title": "x"}, {})
        assert states(graph, config()) == before
        assert list(saver.list(config())) == [one._replace(metadata=one.metadata | {"title": "x"}) for one in listed]
        assert saver.verify() == []
