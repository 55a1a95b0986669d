"""Writers are killed with SIGKILL at seeded moments, and each successor goes on where the last one stopped."""

import time
from functools import partial

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from tests.faults import rounds
from tests.support import run_sql
from tests.support.processes import Child, in_processes, needs_fork
from tests.support.workload import (
    ENTRIES_PER_TURN,
    JournalingSaver,
    assert_whole,
    build,
    length_of,
    stored_length,
    take_turn,
)

pytestmark = needs_fork
KILLS_PER_THREAD = 4


def test_killed_writers_lose_nothing_that_returned(database, layout, state, journal, rng, tally):
    def write_for_ever(graph, thread_id, durability, parent):
        # With durability="exit", LangGraph first stores an empty checkpoint, which cannot be resumed.
        if (latest := saver.get_tuple(thread(thread_id))) and latest.checkpoint["channel_versions"]:
            length_of(graph.invoke(None, thread(thread_id)))
        parent.send("writing")
        while True:
            take_turn(graph, thread_id, durability=durability)

    kills = rounds(8, 200)
    with JournalingSaver(database, journal, layout=layout) as saver:
        graph = build(saver, state)
        for _ in range(4):
            started = time.monotonic()
            take_turn(graph, "warm")
        turn_time = time.monotonic() - started
        for number in range(kills):
            durability = rng.choice(["async", "sync", "exit"])
            with Child(partial(write_for_ever, graph, f"t{number // KILLS_PER_THREAD}", durability)) as writer:
                writer.receive()
                time.sleep(rng.uniform(0, 3 * turn_time))
                assert not writer.has_spoken(), writer.receive()
                assert writer.kill()
            run_sql(database, "UPDATE compat_runs SET expires_at = 0, yields_at = 0")  # spares the next writer 10 s
        tally["kills"] += kills
        tally["acknowledged writes found whole"] += saver.assert_nothing_lost()
        tally["checkpoints with a right state"] += assert_whole(graph)
        assert len(saver.list_threads()) > 1, "no writer lived long enough to write"


def test_a_killed_prune_or_copy_is_all_or_nothing(database, layout, state, rng, tally):
    def tidy_for_ever(parent):
        parent.send("tidying")
        while True:
            saver.delete_thread("copy")
            saver.copy_thread("source", "copy")
            saver.prune(["copy"])

    with SQLSaver(database, layout=layout) as saver:
        graph = build(saver, state)
        length = [take_turn(graph, "source") for _ in range(4)][-1]
        started = time.monotonic()
        saver.copy_thread("source", "copy")
        saver.prune(["copy"])
        tidy_time = time.monotonic() - started
        sizes = {info.checkpoints for info in saver.list_threads()}
        for _ in range(rounds(3, 20)):
            with Child(tidy_for_ever) as tidier:
                tidier.receive()
                time.sleep(rng.uniform(0, 2 * tidy_time))
                assert tidier.kill()
            assert {info.checkpoints for info in saver.list_threads()} <= sizes
            assert saver.verify() == []
            tally["kills during prune, copy and delete"] += 1
        assert stored_length(graph, "source") == length
        assert_whole(graph)


def test_a_killed_migration_is_finished_by_the_next_start(kind, request, tmp_path, rng, tally):
    def new_database(name):
        if kind == "sqlite":
            return {"target": tmp_path / f"{name}.db"}
        return {"target": request.getfixturevalue("postgres_url"), "schema": name}

    def migrate(options, parent):
        parent.send("migrating")
        SQLSaver(**options).setup()
        parent.recv()

    for name in "cold", "warm":
        started = time.monotonic()
        with SQLSaver(**new_database(name)) as saver:
            saver.setup()
    migration_time = time.monotonic() - started
    for number in range(rounds(4, 20)):
        options = new_database(f"killed{number}")
        with Child(partial(migrate, options)) as starter:
            starter.receive()
            time.sleep(rng.uniform(0, 1.5 * migration_time))
            assert starter.kill()
        with SQLSaver(**options, layout="compact") as saver:
            assert take_turn(build(saver), "t") == ENTRIES_PER_TURN
        tally["kills during a migration"] += 1


def test_eight_processes_share_one_new_file(sqlite_path, layout, state, journal, tally):
    turns = rounds(3, 15)

    def write(number):
        with JournalingSaver(sqlite_path, journal, layout=layout) as saver:
            graph = build(saver, state)
            return [take_turn(graph, f"t{number}") for _ in range(turns)][-1]

    assert in_processes(write, 8) == [turns * ENTRIES_PER_TURN] * 8
    with JournalingSaver(sqlite_path, journal) as saver:
        tally["acknowledged writes found whole"] += saver.assert_nothing_lost()
        tally["checkpoints with a right state"] += assert_whole(build(saver, state))
    tally["turns by 8 processes on one SQLite file"] += 8 * turns
