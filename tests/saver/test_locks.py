"""`lock_thread` keeps runs apart across threads, tasks and processes, and fences a holder that lost it."""

import asyncio
import contextvars
import logging
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from threading import Barrier

import pytest

from fixtures.python.scenarios import Log, chain, thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import InvalidInputError, LockLostError, LockTimeoutError
from tests.support import connect, is_postgres, run_sql
from tests.support.processes import Child, in_processes, needs_fork, wait_until
from tests.support.savers import config, put, put_arguments
from tests.support.targets import EVERY_FORM, saver_on
from tests.support.workload import EVERY_LAYOUT

MESSAGES = [f"message {number}" for number in range(8)]
HOLDERS = "SELECT thread_id FROM compat_thread_locks"


@pytest.fixture
def saver(database):
    with SQLSaver(database) as saver:
        saver.setup()
        yield saver


@pytest.fixture
def rival(database):
    with SQLSaver(database) as saver:
        yield saver


def chat(saver, think=lambda: time.sleep(0.01)):
    def reply(state):
        think()

    return chain(Log, reply=reply).compile(saver)


def send(saver, message, **options):
    with saver.lock_thread("t", **options):
        chat(saver).invoke({"log": [message]}, thread("t"))


def heard(saver):
    return sorted(chat(saver).get_state(thread("t")).values["log"])


def is_locked(saver, thread_id="t"):
    with suppress(LockTimeoutError), saver.lock_thread(thread_id, timeout=0):
        return False
    return True


def hand_over(database):
    run_sql(database, "UPDATE compat_thread_locks SET holder = 'another'")


def freeze_between_writes(child, database):
    """A process that freezes inside a SQLite write, such as a renewal, holds the whole file."""
    while True:
        child.freeze()
        if is_postgres(database):
            return
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(database, timeout=0)) as probe:
            probe.execute("BEGIN IMMEDIATE")
            return
        child.thaw()
        time.sleep(0.01)


def test_without_the_lock_overlapping_messages_are_lost(saver):
    graph = chat(saver, Barrier(len(MESSAGES)).wait)
    chat(saver).invoke({"log": []}, thread("t"))
    start = graph.get_state(thread("t")).config
    with ThreadPoolExecutor(len(MESSAGES)) as pool:
        list(pool.map(lambda message: graph.invoke({"log": [message]}, start), MESSAGES))
    assert len(heard(saver)) == 1


@needs_fork
@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_eight_of_eight_messages_survive_across_processes(database, layout):
    with SQLSaver(database, layout=layout) as saver:
        in_processes(lambda number: send(saver, MESSAGES[number]), len(MESSAGES))
        assert heard(saver) == MESSAGES
    assert run_sql(database, HOLDERS) == []


def test_eight_of_eight_survive_across_threads_that_outnumber_the_connections(database):
    with SQLSaver(database, pool_size=1) as saver, ThreadPoolExecutor(len(MESSAGES)) as pool:
        list(pool.map(lambda message: send(saver, message), MESSAGES))
        assert heard(saver) == MESSAGES


@pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
async def test_tasks_take_turns_and_are_fenced_on_every_kind_of_target(kind, form, database):
    async def asend(message):
        async with saver.alock_thread("t"):
            await chat(saver).ainvoke({"log": [message]}, thread("t"))

    async with saver_on(kind, form, database) as saver:
        await asyncio.gather(*map(asend, MESSAGES[:4]))
        assert run_sql(database, HOLDERS) == []
        async with saver.alock_thread("t"):
            hand_over(database)
            with pytest.raises(LockLostError):
                await chat(saver).ainvoke({"log": ["late"]}, thread("t"))
    with SQLSaver(database) as reader:
        assert heard(reader) == MESSAGES[:4]


def test_a_waiter_times_out_while_other_threads_stay_free(saver, rival):
    with saver.lock_thread("t"):
        started = time.monotonic()
        with pytest.raises(LockTimeoutError, match=r"'t'.*timeout"), rival.lock_thread("t", timeout=0.1):
            pass
        assert time.monotonic() - started >= 0.1
        assert not is_locked(rival, "other")
    assert not is_locked(rival)


def test_a_holder_stuck_in_a_write_does_not_stretch_a_waiters_timeout(postgres_url):
    with SQLSaver(postgres_url) as saver, connect(postgres_url) as stuck:
        saver.setup()
        stuck.execute("INSERT INTO compat_thread_locks VALUES ('t', 'frozen', 0)")
        with stuck.transaction():
            stuck.execute("SELECT FROM compat_thread_locks FOR SHARE")
            assert is_locked(saver)
        assert not is_locked(saver)


def test_an_error_frees_the_lock_and_a_nested_use_does_not(saver, rival):
    with pytest.raises(KeyError), saver.lock_thread("t"):
        with saver.lock_thread("t", timeout=0):
            put(saver, {"n": 1})
        assert is_locked(rival)
        raise KeyError
    assert not is_locked(rival)


def test_a_live_holder_keeps_the_lock_beyond_its_lease(saver, database):
    def expiry():
        return run_sql(database, "SELECT expires_at FROM compat_thread_locks")[0][0]

    with saver.lock_thread("t", lease=0.2):
        first = expiry()
        wait_until(lambda: expiry() > first + 0.2)
        put(saver, {"n": 1})


@needs_fork
def test_the_lock_frees_itself_when_its_holder_is_killed(saver):
    def hold(parent):
        with saver.lock_thread("t", lease=0.3):
            parent.send("held")
            parent.recv()

    with Child(hold) as holder:
        holder.receive()
        assert holder.kill()
    send(saver, "after", timeout=30)
    assert heard(saver) == ["after"]


@needs_fork
@pytest.mark.parametrize("in_the_holders_context", [True, False])
def test_a_frozen_holder_cannot_write_when_it_wakes(saver, database, in_the_holders_context):
    def hold(parent):
        def think():
            wait_until(lambda: list(saver.list(thread("t")))[-1].pending_writes)  # stored in the background
            parent.send("thinking")
            parent.recv()

        # A web framework runs a request's dependencies and its handler in different contexts.
        context = contextvars.copy_context()
        with saver.lock_thread("t", lease=0.3), pytest.raises(LockLostError, match="Take the lock again"):
            context = contextvars.copy_context() if in_the_holders_context else context
            graph = chain(Log, reply=lambda state: think() or {"log": ["stale"]}).compile(saver)
            context.run(graph.invoke, {"log": ["first"]}, thread("t"), durability="sync")

    with Child(hold) as holder:
        holder.receive()
        freeze_between_writes(holder, database)
        with saver.lock_thread("t", timeout=30):
            chat(saver).invoke({"log": ["second"]}, thread("t"))
            before = list(saver.list(thread("t")))
            holder.thaw()
            holder.send("go on")
            holder.receive()
            assert list(saver.list(thread("t"))) == before
            put(saver, {"still": "ours"}, config("t", "other"))
    assert heard(saver) == ["first", "second"]


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_every_kind_of_write_is_fenced(database, layout):
    with SQLSaver(database, layout=layout) as saver:
        graph = chat(saver)
        graph.invoke({"log": ["kept"]}, {**thread("t"), "metadata": {"run_id": "run"}})
        graph.invoke({"log": ["other"]}, thread("source"))
        before = list(saver.list(None))
        latest = saver.get_tuple(thread("t")).config
        with saver.lock_thread("t"):
            hand_over(database)
            for write in (
                lambda: graph.update_state(latest, {"log": ["edit"]}),
                lambda: saver.put(*put_arguments({}, latest)),
                lambda: saver.put_writes(latest, [("log", ["late"])], "task"),
                lambda: saver.delete_thread("t"),
                lambda: saver.prune(["t"]),
                lambda: saver.apply_retention(keep_last=1, thread_ids=["t"]),
                lambda: saver.copy_thread("source", "t"),
                lambda: saver.delete_for_runs(["run"]),
            ):
                with pytest.raises(LockLostError):
                    write()
        assert list(saver.list(None)) == before
        assert run_sql(database, HOLDERS) == [("t",)]


def test_a_task_that_outlives_the_block_must_take_the_lock_itself(saver, rival):
    with saver.lock_thread("t"):
        inherited = contextvars.copy_context()
    with pytest.raises(LockLostError):
        inherited.run(put, saver, {"n": 1})
    with rival.lock_thread("t"):
        assert inherited.run(is_locked, saver)
    inherited.run(send, saver, "later")
    assert heard(saver) == ["later"]


@needs_fork
def test_a_forked_child_does_not_inherit_the_lock(saver, rival):
    lock = saver.lock_thread("t")
    with lock:
        with Child(lambda _: [is_locked(saver), lock.__exit__(None, None, None)][0]) as child:
            assert child.receive()
        assert is_locked(rival)


async def test_a_cancelled_holder_or_waiter_leaves_the_lock_free(saver, database):
    async def hold():
        async with saver.alock_thread("t", lease=600):
            await asyncio.Event().wait()

    for moment in range(12):
        tasks = [asyncio.create_task(hold()) for _ in range(2)]
        await asyncio.sleep(moment / 2000)
        while not all(task.done() for task in tasks):  # as a cancel scope does
            for task in tasks:
                task.cancel()
            await asyncio.sleep(0)
        async with saver.alock_thread("t", timeout=30):
            pass


@pytest.mark.parametrize("locked", [True, False])
def test_a_deliberate_fork_becomes_the_latest_state(saver, locked):
    send(saver, "first")
    graph = chat(saver)
    earlier = graph.get_state(thread("t")).config
    send(saver, "second")
    abandoned = graph.get_state(thread("t")).config
    with saver.lock_thread("t") if locked else nullcontext():
        graph.invoke({"log": ["instead"]}, earlier)
    assert heard(saver) == ["first", "instead"]
    assert graph.get_state(abandoned).values == {"log": ["first", "second"]}


def test_a_lost_lock_is_logged(saver, database, caplog):
    with caplog.at_level(logging.WARNING, "langgraph_compat"), saver.lock_thread("t", lease=0.1):
        hand_over(database)
        wait_until(lambda: "passed to another holder" in caplog.text)


@pytest.mark.parametrize("options", [{"timeout": -1}, {"timeout": "5"}, {"lease": 0}, {"lease": float("nan")}])
def test_a_bad_duration_is_refused(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))), SQLSaver(":memory:").lock_thread("t", **options):
        pass
