"""A kill or a racing writer during a prune in batches, an erasure, a shared export or a restore loses nothing."""

import io
import time
from itertools import count
from typing import Annotated

import pytest
from langgraph.channels.delta import DeltaChannel

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver, export_archive, import_archive
from langgraph_compat.maintenance import batches
from tests.faults import rounds
from tests.faults.test_races import race
from tests.support.processes import Child, needs_fork
from tests.support.workload import ENTRIES_PER_TURN, Plain, assert_whole, build, extend, stored_length, take_turn

pytestmark = needs_fork
HERS = {"user_id": "42"}


class WithoutSnapshots(Plain):
    """As a deep agent's `files`, so a prune has to move every write."""

    delta: Annotated[list, DeltaChannel(extend, snapshot_frequency=10_000)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", 60_000)


def test_a_killed_erasure_leaves_whole_states_and_is_finished_by_the_next(database, layout, state, rng, tally):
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


def stall_at_write(number, parent):
    """Make this process tell `parent`, and then hang, inside its nth batch, when that is done but not committed."""
    write, calls = batches.Pacer.write, count(1)

    def stalling(pacer, batch, **options):
        def run(conn):
            result = batch(conn)
            if next(calls) == number:
                stall(parent)
            return result

        return write(pacer, run, **options)

    batches.Pacer.write = stalling


def stall(parent):
    parent.send("stalled")
    parent.recv()


def test_a_prune_that_is_killed_while_it_moves_writes_changes_no_state(database, layout, rng, tally):
    def prune(parent):
        batches.MOST_BYTES = 30_000
        stall_at_write(rng.choice([2, 3]), parent)
        saver.prune(["t"])

    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, WithoutSnapshots)
        for round_ in range(rounds(2, 20)):
            length = [take_turn(graph, "t") for _ in range(3)][-1]
            assert length == 3 * (round_ + 1) * ENTRIES_PER_TURN
            before = saver.stats().checkpoints
            with Child(prune) as pruner:
                assert pruner.receive() == "stalled"
                assert pruner.kill()
            assert 2 < assert_whole(graph) < before
            tally["kills while a prune moves writes"] += 1
        saver.prune(["t"])
        assert (assert_whole(graph), stored_length(graph, "t")) == (2, length)


def test_a_killed_backup_or_restore_leaves_what_was_there(database, layout, state, tmp_path, rng, tally):
    def stalling(parent):
        left = count(rng.randrange(1, 6), -1)
        return lambda _: next(left) or stall(parent)

    def back_up(parent):
        export_archive(database, backup, shared=True, progress=stalling(parent))

    def restore(parent):
        import_archive(database, backup, replace=True, progress=stalling(parent))

    backup = tmp_path / "backup.jsonl.gz"
    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, state)
        length = [take_turn(graph, "t") for _ in range(2)][-1]
        export_archive(database, backup, shared=True)
        for work in [back_up, restore] * rounds(1, 10):
            latest = take_turn(graph, "t")
            with Child(work) as child:
                assert child.receive() == "stalled"
                assert child.kill()
            assert stored_length(graph, "t") == latest
            tally["kills during a shared export or a restore"] += 1
        assert import_archive(database, backup, replace=True).replaced == 1
        assert take_turn(graph, "t") == length + ENTRIES_PER_TURN
        assert_whole(graph)


def test_a_writer_goes_on_beside_prunes_erasures_backups_restores_and_reclaims(database, layout, state, rng, tally):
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

    def restore():
        import_archive(database, io.BytesIO(his.getvalue()), replace=True)
        assert stored_length(graph, "his") == ENTRIES_PER_TURN
        return "racing restores"

    def back_up():
        export_archive(database, backup := io.BytesIO(), thread_ids=["t"], shared=True)
        with SQLSaver(":memory:", layout=layout) as restored:
            import_archive(restored, io.BytesIO(backup.getvalue()))
            assert_whole(build(restored, state))
        return "racing shared exports"

    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, state)
        take_turn(graph, "his")
        export_archive(database, his := io.BytesIO(), shared=True)
        take_turn(graph, "t")
        tally.update(race(write, tidy, back_up, restore))
        assert stored_length(graph, "t") == (turns + 1) * ENTRIES_PER_TURN
        assert_whole(graph)
