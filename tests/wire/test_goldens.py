"""Threads that official releases wrote: we read, resume and write them as the official savers do."""

import pytest

from fixtures.python.scenarios import SCENARIOS, thread
from langgraph_compat import SQLSaver
from tests.support import official_saver
from tests.support.goldens import CURRENT, RELEASES, goldens, restore, rows_of
from tests.support.resuming import resuming
from tests.support.savers import config, exact

# With any saver, today's runtime ends these threads differently from the release that wrote them.
RUNTIME_DIFFERS = {
    "langgraph-0.2.20": {"failed-send", "subgraphs"},
    "langgraph-0.2.60": {"interrupts", "subgraphs"},
    "langgraph-0.2.76": {"interrupts", "failed-send", "subgraphs"},
}


def reading(saver, name):
    listed = list(saver.list(thread(name)))
    return exact(
        {
            "list": listed,
            "latest": saver.get_tuple(thread(name)),
            "each": [saver.get_tuple(one.config) for one in listed],
            "delta": [saver.get_delta_channel_history(config=one.config, channels=["log"]) for one in listed],
        }
    )


@pytest.mark.parametrize("release", RELEASES)
def test_reads_as_the_official_saver_does(release, kind, make_database):
    ours, theirs = (restore(release, make_database(kind)) for _ in range(2))
    for name, golden in goldens(release, kind).items():
        serde = SCENARIOS[name].serde()
        with SQLSaver(ours, serde=serde) as saver, official_saver(theirs, serde) as official:
            assert len(list(saver.list(thread(name)))) == len(golden["rows"]["checkpoints"])
            assert reading(saver, name) == reading(official, name), name


@pytest.mark.parametrize("release", RELEASES)
def test_resumes_as_the_official_saver_does(release, kind, layout, make_database):
    ours, theirs = (restore(release, make_database(kind)) for _ in range(2))
    paused = {name: golden for name, golden in goldens(release, kind).items() if "resumed" in golden}
    assert len(paused) >= 5
    for name, golden in paused.items():
        serde = SCENARIOS[name].serde()
        with SQLSaver(ours, layout=layout, serde=serde) as saver:
            found = resuming(saver, name)
        if name in RUNTIME_DIFFERS.get(release, ()):
            with official_saver(theirs, serde) as official:
                assert found == resuming(official, name), name
        else:
            assert found == (golden["paused"], golden["resumed"], golden["resumed"]), name


def replay(history, write_rows, saver):
    """Make the calls that left `history`, which is newest first."""
    task_paths = {row["task_id"]: row["task_path"] for row in write_rows}
    versions_at = {}
    for one in reversed(history):
        where = one.config["configurable"]
        parent = one.parent_config or config(where["thread_id"], where["checkpoint_ns"])
        before = versions_at.get(parent["configurable"].get("checkpoint_id"), {})
        versions = versions_at[where["checkpoint_id"]] = one.checkpoint["channel_versions"]
        new_versions = {name: version for name, version in versions.items() if before.get(name) != version}
        saver.put(parent, one.checkpoint, one.metadata, new_versions)
        for task_id, task_path in task_paths.items():
            if writes := [(name, value) for task, name, value in one.pending_writes if task == task_id]:
                saver.put_writes(one.config, writes, task_id, task_path)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "encrypted"])
def test_writes_the_goldens_bytes(name, kind, make_database):
    golden, serde = goldens(CURRENT, kind)[name]["rows"], SCENARIOS[name].serde()
    with official_saver(restore(CURRENT, make_database(kind)), serde) as official:
        history = list(official.list(thread(name)))
    with SQLSaver(target := make_database(kind), serde=serde) as saver:
        replay(history, golden.get("writes") or golden["checkpoint_writes"], saver)
    written = rows_of(target, golden)
    for table, rows in golden.items():
        assert exact(written[table]) == exact(rows), table
