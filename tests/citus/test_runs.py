"""Runs take turns on distributed tables, whichever nodes they use."""

# ruff: noqa: F401, F403, F811
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.db import claims
from langgraph_compat.errors import DuplicateRunError
from langgraph_compat.runs.turn import _warn_unclaimed
from tests.faults.test_overlapping_runs import test_no_turn_is_lost_and_no_payment_is_made_twice
from tests.runs.conftest import no_run_is_left_open, plain
from tests.runs.desk import PAIRWISE, PATIENCE, Desk, say, turn
from tests.runs.test_defaults import *
from tests.runs.test_policies import *
from tests.runs.test_stopping import *
from tests.runs.test_stopping import age_claims, run_until_told
from tests.runs.test_unchanged import (
    hasty,
    test_a_read_only_session_reads_and_is_told_why_it_cannot_run,
    test_a_role_without_the_table_of_claims_refuses_the_loser_and_says_why,
    test_forks_from_one_checkpoint_run_at_once,
    test_lock_thread_around_runs,
    test_runs_inside_the_applications_transaction,
    test_runs_take_turns_on_whatever_the_application_lends,
    test_turns_in_a_row_never_wait,
    test_waiting_holds_no_connection_of_a_pool_of_one,
)
from tests.support import run_sql

# Its cases differ only in what the client does.
del TestResumeAsSoonAsTheStreamShowsTheInterrupt  # noqa: F821


@pytest.fixture(params=range(3), ids=lambda number: "-".join(PAIRWISE[number][1:]))
def desk(request, entrances):
    """Each layout goes through another node."""
    _, layout, mode, durability, channel = PAIRWISE[request.param]
    with Desk(entrances[request.param], mode, durability, channel, layout=layout) as desk:
        yield desk


@pytest.fixture(autouse=True)
def nothing_was_warned_of():
    _warn_unclaimed.cache_clear()


def test_runs_take_turns_between_nodes(entrances):
    expected = []
    for number, (near, far) in enumerate(zip(entrances, [*entrances[1:], entrances[0]], strict=True)):
        with Desk(near) as one, Desk(far) as other:
            first, gate = one.hold(say(f"a{number}"), at=f"think a{number}", idempotency_key=number)
            with pytest.raises(DuplicateRunError):
                other.run(say("again"), idempotency_key=number)
            second = other.queued(other.start(say(f"b{number}")))
            gate.open()
            expected += turn(f"a{number}") + turn(f"b{number}")
            assert (first.result(PATIENCE)["log"], second.result(PATIENCE)["log"]) == (expected[:-3], expected)


def test_turns_that_reach_every_node_at_one_moment_are_all_kept(entrances):
    with Desk(entrances[0]) as one, Desk(entrances[1]) as two, Desk(entrances[2]) as three:
        for run in [desk.start(say(text)) for desk, text in zip([one, two, three] * 3, "abcdefghi", strict=True)]:
            run.result(PATIENCE)
        log = one.log()
    assert sorted(log[start : start + 3] for start in range(0, len(log), 3)) == [turn(text) for text in "abcdefghi"]


@pytest.mark.parametrize("mode", ["force_logical", "block_writes"])
def test_a_claim_and_its_queue_move_with_their_shard(cluster, plain, mode):
    first, gate = plain.hold(say("a"), at="think a")
    second = plain.queued(plain.start(say("b")))
    cluster.move(plain.database, "t", mode)
    plain.queued(second)
    gate.open()
    assert (first.result(PATIENCE)["log"], second.result(PATIENCE)["log"]) == (turn("a"), turn("a") + turn("b"))


def test_a_dead_run_counts_as_stopped_at_once(plain):
    with run_until_told(plain.database) as child:
        child.kill()
    age_claims(plain.database)
    assert not plain.saver.stop_run("t")
    assert run_sql(plain.database, "SELECT state FROM compat_runs") == [("stopped",)]


def test_no_claim_is_left_behind_by_a_shard_that_moves(cluster, database):
    """They are made through the worker that the shard leaves, where a commit without a sync would take effect."""

    def claim(slot, conn):
        with conn.backend.unsynced_transaction():
            claims.put(conn, "t", claims.Claim(slot, slot, "input", "running"))

    made = 0
    for _ in range(2):
        source = cluster.through(cluster.node_of(database, "t")[1], database)
        with SQLSaver(source) as saver, ThreadPoolExecutor(1) as pool:
            move = pool.submit(cluster.move, database, "t")
            while not move.done():
                saver._compat.db.write(partial(claim, str(made := made + 1)), atomic=False)
            move.result()
    assert run_sql(database, "SELECT count(*) FROM compat_runs") == [(made,)]
