"""Connections that are cut around a commit, so that the client cannot know its outcome."""

from threading import Timer

import pytest

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import DatabaseError
from tests.faults import rounds
from tests.support import run_sql
from tests.support.proxy import Fault
from tests.support.targets import RECONNECTING, saver_on
from tests.support.workload import (
    ENTRIES_PER_TURN,
    JournalingSaver,
    assert_whole,
    atake_turn,
    build,
    stored_length,
    take_turn,
)

CUTS = [Fault.LOSE_REQUEST, Fault.LOSE_REPLY, Fault.CUT_MEANWHILE]
CHECKPOINTS_PER_TURN = 4
# Only the statements that store something carry rows as JSON.
STORES = b'"thread_id":'


def test_a_run_goes_on_whichever_request_is_cut(postgres_url, proxy, layout, state, journal, rng, tally):
    steps, all_traps, turns, threads = [], [], 4, rounds(1, 10)
    with JournalingSaver(proxy.url(postgres_url), journal, layout=layout) as saver:
        graph = build(saver, state, lambda: steps.append(None))
        for number in range(threads):
            for turn in range(1, turns + 1):
                # Transcripts are stored in a transaction; any other write is one statement.
                markers = [b"", STORES, *([] if layout == "js" else [b"COMMIT\0"])]
                traps = [proxy.trap(rng.choice(CUTS), marker, rng.randrange(3)) for marker in markers]
                # An attempt that was given up can still reach the server, after its repeat.
                traps.append(late := proxy.trap(Fault.DELIVER_LATE, b'"task_id":'))
                # It may be inside a transaction, for which the repeat has to wait.
                Timer(0.15, late.release).start()
                assert take_turn(graph, f"t{number}") == turn * ENTRIES_PER_TURN
                all_traps += traps
        cuts = sum(trap.sprung.is_set() for trap in all_traps)
        assert cuts >= len(all_traps) - 3  # a trap that one turn missed springs in the next
        tally["connections cut during a run"] += cuts
        assert len(steps) == threads * turns * ENTRIES_PER_TURN
        tally["acknowledged writes found whole"] += saver.assert_nothing_lost()
        assert assert_whole(graph) == threads * turns * CHECKPOINTS_PER_TURN


@pytest.mark.parametrize("form", RECONNECTING)
async def test_a_lost_reply_is_repeated_on_every_pool(form, postgres_url, proxy):
    async with saver_on("postgres", form, proxy.url(postgres_url), layout="compact") as saver:
        graph = build(saver)
        await atake_turn(graph, "t")
        trap = proxy.trap(Fault.LOSE_REPLY, STORES)
        assert await atake_turn(graph, "t") == 2 * ENTRIES_PER_TURN
        assert trap.answered.is_set()
    with SQLSaver(postgres_url) as saver:
        assert assert_whole(build(saver)) == 2 * CHECKPOINTS_PER_TURN


@pytest.mark.parametrize("fault", CUTS, ids=lambda fault: fault.name)
def test_each_transaction_is_repeated_after_an_unknown_commit(fault, postgres_url, proxy):
    def cut(operation, *arguments):
        trap = proxy.trap(fault, b"COMMIT\0")
        operation(*arguments)
        assert trap.sprung.is_set()

    with SQLSaver(proxy.url(postgres_url), layout="compact") as saver:
        graph = build(saver)
        cut(saver.setup)
        length = [take_turn(graph, "t") for _ in range(4)][-1]
        cut(saver.copy_thread, "t", "copy")
        assert len(list(saver.list(thread("copy")))) == 4 * CHECKPOINTS_PER_TURN
        cut(saver.prune, ["copy"])
        assert len(list(saver.list(thread("copy")))) < 4 * CHECKPOINTS_PER_TURN
        cut(saver.delete_thread, "t")
        assert (stored_length(graph, "t"), stored_length(graph, "copy")) == (0, length)
        assert saver.verify() == []


@pytest.mark.parametrize("fault", CUTS, ids=lambda fault: fault.name)
def test_a_lock_is_taken_and_freed_despite_a_cut(fault, postgres_url, proxy):
    with SQLSaver(proxy.url(postgres_url)) as saver:
        saver.setup()
        taking = proxy.trap(fault, b"the thread")
        with saver.lock_thread("the thread", timeout=0, lease=60):
            take_turn(build(saver), "the thread")
            freeing = proxy.trap(fault, b"the thread")
        assert taking.sprung.is_set() and freeing.sprung.is_set()
    assert run_sql(postgres_url, "SELECT * FROM compat_thread_locks") == []


def test_a_connection_that_hung_for_longer_than_the_retry_timeout_is_still_replaced(postgres_url, proxy):
    with SQLSaver(proxy.url(postgres_url), retry_timeout=0.2) as saver:
        graph = build(saver)
        take_turn(graph, "t")
        # As when a host vanishes, and only TCP's timeout ends the wait.
        proxy.trap(Fault.HOLD_REPLY)
        Timer(0.4, proxy.cut_all).start()
        assert stored_length(graph, "t") == ENTRIES_PER_TURN


def test_retries_end_with_an_error_and_the_saver_recovers(postgres_url, proxy):
    with SQLSaver(proxy.url(postgres_url), retry_timeout=0.3) as saver:
        graph = build(saver)
        take_turn(graph, "t")
        traps = [proxy.trap(Fault.LOSE_REQUEST) for _ in range(50)]
        with pytest.raises(DatabaseError, match="Check that the database is up"):
            saver.get_tuple(thread("t"))
        assert 1 < sum(trap.sprung.is_set() for trap in traps) < 20
        for trap in traps:
            trap.sprung.set()
        assert take_turn(graph, "t") == 2 * ENTRIES_PER_TURN


def test_a_vanished_client_does_not_hold_its_thread_for_ever(postgres_url, proxy, monkeypatch):
    monkeypatch.setattr("langgraph_compat.backends.postgres.backend.IDLE_WRITER_TIMEOUT", 0.3)
    with SQLSaver(proxy.url(postgres_url)) as saver:
        take_turn(build(saver), "t")
        # The server is left inside the first attempt's transaction, and never hears that the client is gone.
        trap = proxy.trap(Fault.DELIVER_LATE, b"COMMIT\0")
        saver.delete_thread("t")
        assert trap.sprung.is_set()
        assert saver.list_threads() == []
