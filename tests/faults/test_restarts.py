"""Postgres restarts, crashes and fails over while graphs run."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from threading import Event

import pytest
from sqlalchemy import event
from sqlalchemy.ext.asyncio import create_async_engine

from langgraph_compat import SQLSaver
from tests.faults import rounds
from tests.support import PostgresServer, run_sql
from tests.support.standby import Standby
from tests.support.targets import RECONNECTING, saver_on
from tests.support.workload import (
    ENTRIES_PER_TURN,
    JournalingSaver,
    assert_whole,
    atake_turn,
    build,
    take_turn,
)

TURNS_PER_THREAD = 5


def keep_writing(graph, name, stop):
    """Takes turns until `stop` is set, and at least one after that. Returns how many."""
    turns, was_stopped = 0, False
    while not was_stopped:
        was_stopped = stop.is_set()
        number, earlier = divmod(turns, TURNS_PER_THREAD)
        assert take_turn(graph, f"{name}-{number}") == (earlier + 1) * ENTRIES_PER_TURN
        turns += 1
    return turns


def run_through(faults, saver, state, tally):
    """Four writers run while `faults` happen. No run may fail, repeat a step or lose a write."""
    steps, stop = [], Event()
    graph = build(saver, state, lambda: steps.append(None))
    saver.setup()
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(keep_writing, graph, name, stop) for name in "abcd"]
        try:
            faults()
        finally:
            stop.set()
        turns = sum(writer.result() for writer in writers)
    assert len(steps) == turns * ENTRIES_PER_TURN
    tally["acknowledged writes found whole"] += saver.assert_nothing_lost()
    tally["checkpoints with a right state"] += assert_whole(graph)


def test_runs_survive_restarts_and_crashes(server, postgres_url, layout, state, journal, rng, tally):
    def restart():
        for number in range(rounds(2, 10)):
            time.sleep(rng.uniform(0.1, 0.6))
            server.restart(["immediate", "fast"][number % 2])
            tally["Postgres restarts and crashes"] += 1

    with JournalingSaver(postgres_url, journal, layout=layout) as saver:
        run_through(restart, saver, state, tally)


async def test_async_runs_survive_a_restart_on_every_pool(server, postgres_url):
    stopped = Event()
    async with AsyncExitStack() as stack:
        savers = {
            form: await stack.enter_async_context(saver_on("postgres", form, postgres_url)) for form in RECONNECTING
        }
        for form, saver in savers.items():
            await atake_turn(build(saver), form)
        waiting = []

        def wait_for_the_outage():
            waiting.append(None)
            stopped.wait()

        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * len(savers)))
        runs = asyncio.gather(*(atake_turn(build(s, during_step=wait_for_the_outage), f) for f, s in savers.items()))
        while len(waiting) < len(savers) and not runs.done():
            await asyncio.sleep(0.01)
        server.stop("immediate")
        stopped.set()
        await asyncio.sleep(0.3)
        await asyncio.to_thread(server.start)
        assert await runs == [2 * ENTRIES_PER_TURN] * len(savers)
    with SQLSaver(postgres_url) as saver:
        assert assert_whole(build(saver)) == 8 * len(savers)


def test_a_lock_outlasts_a_restart(server, postgres_url):
    with SQLSaver(postgres_url) as saver, SQLSaver(postgres_url) as rival, saver.lock_thread("t", lease=60):
        server.restart("immediate")
        with pytest.raises(TimeoutError), rival.lock_thread("t", timeout=0):
            pass
        assert take_turn(build(saver), "t") == ENTRIES_PER_TURN


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("layout", rounds(["compact"], ["python", "compact", "js"]))
def test_runs_follow_a_failover(layout, state, journal, tally):
    def fail_over():
        time.sleep(0.3)
        primary.stop("immediate")
        time.sleep(0.2)
        standby.promote()

    with PostgresServer(fsync=False) as primary, Standby(primary) as standby:
        # The standby comes first, so that the saver has to pass it over while it is read-only.
        url = f"postgresql://postgres@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"
        with JournalingSaver(url, journal, layout=layout) as saver:
            run_through(fail_over, saver, state, tally)
        assert run_sql(standby.url, "SELECT count(*) > 0 FROM checkpoints") == [(True,)]
        tally["failovers to a promoted standby"] += 1


async def test_an_engine_whose_host_has_two_addresses_is_retried(server, postgres_url):
    """asyncpg reports each address's refusal in one plain OSError."""
    engine, failures = create_async_engine(postgres_url.replace("://", "+asyncpg://")), []

    @event.listens_for(engine.sync_engine, "do_connect")
    def refuse(*_):
        if failures:
            raise failures.pop()

    async with SQLSaver(engine) as saver:
        graph = build(saver)
        await atake_turn(graph, "t")
        server.restart()
        failures += [OSError("Multiple exceptions: Connect call failed"), TimeoutError()]
        assert await atake_turn(graph, "t") == 2 * ENTRIES_PER_TURN
        assert not failures
