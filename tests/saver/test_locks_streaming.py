"""A thread's lock inside a generator that its consumer drops, and the context that the lease works in."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from sqlalchemy import create_engine, event

from langgraph_compat import SQLSaver
from langgraph_compat.errors import LockLostError
from tests.support import run_sql
from tests.support.processes import wait_until
from tests.support.savers import put, put_arguments, values_at

HOLDERS = "SELECT thread_id FROM compat_thread_locks"


@pytest.fixture
def saver(database):
    with SQLSaver(database) as saver:
        saver.setup()
        yield saver


@asynccontextmanager
async def wrapped_lock(saver):
    async with saver.alock_thread("t", timeout=10):
        yield


async def astream(saver, lock=lambda saver: saver.alock_thread("t", timeout=10)):
    async with lock(saver):
        await saver.aput(*put_arguments({"n": 0}))
        yield contextvars.copy_context()
        yield None


def stream(saver):
    with saver.lock_thread("t", timeout=10):
        yield contextvars.copy_context()


async def close_in_another_task(generator):
    await asyncio.ensure_future(generator.aclose())


async def test_requests_follow_clients_that_left(saver, database):
    for number in range(3):
        async for _ in astream(saver):
            break
        await saver.aput(*put_arguments({"n": number}))
    async with saver.alock_thread("t", timeout=10):
        await saver.aput(*put_arguments({"n": "locked"}))
    await asyncio.to_thread(wait_until, lambda: not run_sql(database, HOLDERS))
    await saver.aput(*put_arguments({"n": "free"}))
    assert values_at(saver) == {"n": "free"}


@pytest.mark.parametrize("options", [{}, {"lock": wrapped_lock}])
async def test_a_late_finalizer_leaves_the_lock_to_the_next_request(saver, database, options):
    await anext(dropped := astream(saver, **options))
    async with saver.alock_thread("t", timeout=10):
        await close_in_another_task(dropped)
        assert run_sql(database, HOLDERS) == [("t",)]
        async with saver.alock_thread("t", timeout=0):
            await saver.aput(*put_arguments({"n": 1}))
    assert run_sql(database, HOLDERS) == []
    await saver.aput(*put_arguments({"n": 2}))


async def test_requests_after_a_dropped_stream_still_take_turns(saver, database):
    events = []

    async def request():
        async with saver.alock_thread("t", timeout=10):
            events.append("in")
            await saver.aput(*put_arguments({"n": 1}))
            events.append("out")

    await anext(dropped := astream(saver))
    await asyncio.gather(request(), request(), request(), close_in_another_task(dropped))
    assert events == ["in", "out"] * 3
    assert run_sql(database, HOLDERS) == []


def test_a_sync_generator_that_ends_late_or_in_another_thread(saver, database):
    next(dropped := stream(saver))
    with saver.lock_thread("t", timeout=10):
        dropped.close()
        put(saver, {"n": 1})
    next(dropped := stream(saver))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dropped.close).result()
    assert run_sql(database, HOLDERS) == []
    put(saver, {"n": 2})
    assert values_at(saver) == {"n": 2}


async def test_a_dropped_run_cannot_write_under_the_next_holder(saver):
    of_the_run = await anext(dropped := astream(saver))
    await close_in_another_task(dropped)
    async with saver.alock_thread("t", timeout=10):
        with pytest.raises(LockLostError):
            of_the_run.run(put, saver, {"n": "late"})


async def test_a_generators_lock_is_fenced_and_the_lock_decorates(saver, database):
    await anext(held := astream(saver))
    run_sql(database, "UPDATE compat_thread_locks SET holder = 'another'")
    with pytest.raises(LockLostError):
        put(saver, {"n": 1})
    await held.aclose()
    holders = saver.lock_thread("other")(lambda: len(run_sql(database, HOLDERS)))
    assert [holders(), holders()] == [2, 2]


@pytest.mark.parametrize("is_async", [False, True])
async def test_renewal_and_release_see_the_holders_variables(sqlite_path, is_async):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []
    engine = create_engine(f"sqlite:///{sqlite_path}")
    event.listen(engine, "checkout", lambda *_: seen.append(tenant.get()))

    def wait_for_renewal():
        before = len(seen)
        wait_until(lambda: len(seen) > before)

    with SQLSaver(engine) as saver:
        tenant.set("a")
        if is_async:
            async with saver.alock_thread("t", lease=0.2):
                tenant.set("b")
                wait_for_renewal()
        else:
            with saver.lock_thread("t", lease=0.2):
                tenant.set("b")
                wait_for_renewal()
    engine.dispose()
    assert set(seen) == {"a"}
    assert run_sql(sqlite_path, HOLDERS) == []
