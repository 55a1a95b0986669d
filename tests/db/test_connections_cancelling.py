"""A cancelled call leaves no transaction open, no connection taken and no reply for the next caller."""

import asyncio
import random
import time
from contextlib import suppress

import pytest

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from tests.support import connect, run_sql
from tests.support.savers import config, put_arguments
from tests.support.targets import EVERY_FORM, saver_on
from tests.support.workload import ENTRIES_PER_TURN, WithTranscript, assert_whole, atake_turn, build, length_of

pytestmark = pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
OPEN_TRANSACTIONS = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"


async def cancel(task):
    """Again and again, as a cancel scope does."""
    while not task.done():
        task.cancel()
        await asyncio.sleep(0)
    with suppress(asyncio.CancelledError):
        task.result()


async def test_runs_cancelled_at_any_moment_can_be_resumed(kind, form, database):
    async def locked_turn():
        async with saver.alock_thread("t"):
            # A cancelled turn is finished first.
            if await saver.aget_tuple(thread("t")):
                length_of(await graph.ainvoke(None, thread("t")))
            return await atake_turn(graph, "t")

    rng = random.Random(1)
    async with saver_on(kind, form, database, layout="compact") as saver:
        graph = build(saver, WithTranscript)
        for _ in range(2):
            started = time.monotonic()
            await locked_turn()
        turn_time = time.monotonic() - started
        for _ in range(5):
            task = asyncio.create_task(locked_turn())
            await asyncio.sleep(rng.uniform(0, turn_time))
            await cancel(task)
        length = await locked_turn()
        assert length > 2 * ENTRIES_PER_TURN
        assert kind == "sqlite" or run_sql(database, OPEN_TRANSACTIONS) == []
        with SQLSaver(database) as other:
            assert await atake_turn(build(other, WithTranscript), "t") == length + ENTRIES_PER_TURN
            assert_whole(build(other, WithTranscript))


async def test_a_call_that_waits_for_the_database_can_be_cancelled(kind, form, database):
    async with saver_on(kind, form, database) as saver:
        await saver.aput(*put_arguments({"n": 1}, config("kept")))
        with connect(database) as blocker:
            blocker.execute("BEGIN IMMEDIATE" if kind == "sqlite" else "BEGIN; LOCK TABLE checkpoints")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(saver.acopy_thread("kept", "copy"), 0.05)
            blocker.execute("ROLLBACK")
        stored = await saver.aput(*put_arguments({"n": 2}, config("next")))
        assert (await saver.aget_tuple(config("next"))).config == stored
        assert run_sql(database, "SELECT count(*) FROM checkpoints WHERE thread_id = 'next'") == [(1,)]
        assert await saver.averify() == []
