"""A save that would undo someone else's is refused."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from langgraph_compat import Sessions, SQLSaver
from langgraph_compat.errors import RefusedError
from tests.support.processes import Child, needs_fork
from tests.support.savers import put


@pytest.fixture
def pair(saver, database, layout):
    with SQLSaver(database, layout=layout) as other:
        yield Sessions(saver), Sessions(other)


def test_each_way_to_be_stale(pair, saver):
    one, other = pair

    def refused(name, state, how="saved"):
        before = Sessions(saver).load(name), one.get_metadata(name)
        for _ in range(2):
            with pytest.raises(RefusedError, match=f"{how} by someone else.*Load it again"):
                one.save(name, state, {"name": "stale"})
        assert (Sessions(saver).load(name), one.get_metadata(name)) == before

    assert one.load("s") is other.load("s") is None
    other.save("s", {"by": ["other"]})
    refused("s", {"by": ["one"]})

    state = one.load("s")
    other.save("s", {"by": ["other", "again"]})
    refused("s", state)
    refused("s", {**state, "more": 1})
    one.load("s")
    refused("s", state)
    with pytest.raises(RefusedError):
        Sessions(saver).save("s", state)

    state = one.load("s")
    other.delete("s")
    refused("s", state, "deleted")
    other.save("s", dict(state))
    refused("s", state)

    assert not one.exists("checked")
    other.save("checked", {})
    refused("checked", {"n": 1})

    one.save("never loaded", {"n": 1})
    other.save("never loaded", other.load("never loaded") | {"m": 1})
    refused("never loaded", {"n": 2})

    assert one.load("t") is None
    put(saver, {"n": 1})
    with pytest.raises(RefusedError, match="a graph wrote"):
        one.save("t", {})


def test_what_is_not_stale(pair, saver):
    one, other = pair
    one.save("s", {"n": 0})
    state = one.load("s")
    for n in range(1, 3):
        state["n"] = n
        one.save("s", state)
        one.save("s", {**state})
        assert one.load("s") == other.load("s") == {"n": n}
        other.save_pending("s", [n])
        saver.prune(["s"])
    one.save("fork", state)
    Sessions(saver).save("s", {"n": "overwritten by one who has seen nothing"})
    state = one.load("s")
    one.delete("s")
    one.save("s", state)
    with SQLSaver(":memory:") as elsewhere:
        Sessions(elsewhere).save("s", state)
        assert Sessions(elsewhere).load("s") == state
    assert [type(twin) for twin in (copy.deepcopy(state), pickle.loads(pickle.dumps(state)))] == [dict, dict]
    assert copy.deepcopy(state) == state


@pytest.mark.parametrize("exists", [False, True])
def test_of_threads_that_share_a_sessions_one_wins(database, exists):
    with SQLSaver(database) as saver:
        sessions, loaded = Sessions(saver), threading.Barrier(4)
        if exists:
            sessions.save("s", {})

        def work(worker):
            state = sessions.load("s") or {}
            loaded.wait()
            with suppress(RefusedError):
                sessions.save("s", {**state, worker: True})
                return worker

        with ThreadPoolExecutor(4) as pool:
            assert [w for w in pool.map(work, "abcd") if w] == list(sessions.load("s"))
            list(pool.map(lambda n: sessions.save("never loaded", {"n": n}), range(12)))


async def test_tasks_that_share_a_sessions_lose_nothing(saver):
    sessions = Sessions(saver)

    async def add(worker):
        while True:
            state = await sessions.aload("s") or {}
            with suppress(RefusedError):
                return await asyncio.create_task(sessions.asave("s", {**state, worker: True}))

    await asyncio.gather(*map(add, "abcde"))
    first, second = await asyncio.gather(sessions.aload("s"), asyncio.to_thread(sessions.load, "s"))
    assert sorted(first) == list("abcde")
    await sessions.asave("s", first)
    with pytest.raises(RefusedError):
        await sessions.asave("s", second)


@needs_fork
def test_processes_that_try_again_lose_nothing(database):
    def count(_):
        with SQLSaver(database) as saver:
            sessions, done = Sessions(saver), 0
            while done < 8:
                with suppress(RefusedError):
                    sessions.save("s", {"n": (sessions.load("s") or {"n": 0})["n"] + 1})
                    done += 1

    with ExitStack() as stack:
        for child in [stack.enter_context(Child(count)) for _ in range(3)]:
            child.receive()
    with SQLSaver(database) as saver:
        assert Sessions(saver).load("s") == {"n": 24}
