"""A kill or a racing writer during a prune in batches, an erasure or a shared export loses nothing."""

import io
import time

import pytest

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver, export_archive, import_archive
from langgraph_compat.maintenance import batches
from tests.faults import rounds
from tests.faults.test_races import race
from tests.support.processes import Child, needs_fork
from tests.support.workload import ENTRIES_PER_TURN, assert_whole, build, stored_length, take_turn

pytestmark = needs_fork
HERS = {"user_id": "42"}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", 60_000)


def test_a_killed_prune_or_erasure_leaves_whole_states_and_is_finished_by_the_next(database, layout, state, rng, tally):
    def erase(parent):
        parent.send("erasing")
        saver.erase_threads(metadata=HERS)
        parent.recv()

    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, state)
        take_turn(graph, "his")
        graph.invoke({"turn": 1}, thread("source") | {"metadata": HERS})
        length = [take_turn(graph, "source") for _ in range(3)][-1]
        export_archive(saver, backup := io.BytesIO(), thread_ids=["source"], shared=True)
        started = time.monotonic()
        assert saver.erase_threads(metadata=HERS) == ["source"]
        erase_time, size = time.monotonic() - started, saver.stats().bytes
        for _ in range(rounds(2, 20)):
            import_archive(saver, io.BytesIO(backup.getvalue()))
            with Child(erase) as eraser:
                eraser.receive()
                time.sleep(rng.uniform(0, erase_time))
                assert eraser.kill()
            assert stored_length(graph, "source") in (0, length)
            assert_whole(graph)
            saver.erase_threads(metadata=HERS)
            assert (saver.stats().bytes, stored_length(graph, "his")) == (size, ENTRIES_PER_TURN)
            tally["kills during an erasure in batches"] += 1


def test_a_writer_goes_on_beside_prunes_erasures_backups_and_reclaims(database, layout, state, rng, tally):
    turns = rounds(3, 30)

    def write():
        for turn in range(2, turns + 2):
            assert take_turn(graph, "t", durability=rng.choice(["async", "sync", "exit"])) == turn * ENTRIES_PER_TURN

    def tidy():
        graph.invoke({"turn": 1}, thread("hers") | {"metadata": HERS})
        assert saver.erase_threads(metadata=HERS) == ["hers"]
        saver.prune(["t"])
        saver.reclaim_space()
        return "racing erasures"

    def back_up():
        export_archive(database, backup := io.BytesIO(), thread_ids=["t"], shared=True)
        with SQLSaver(":memory:", layout=layout) as restored:
            import_archive(restored, io.BytesIO(backup.getvalue()))
            assert_whole(build(restored, state))
        return "racing shared exports"

    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, state)
        take_turn(graph, "t")
        tally.update(race(write, tidy, back_up))
        assert stored_length(graph, "t") == (turns + 1) * ENTRIES_PER_TURN
        assert_whole(graph)
