"""A saver across `fork()`, and at the end of its process."""

import asyncio
import gc
import multiprocessing
import random
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest
from sqlalchemy import create_engine

from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from tests.support.processes import Child, ChildError, in_processes, needs_fork
from tests.support.savers import config, put, values_at
from tests.support.targets import saver_on
from tests.support.workload import ENTRIES_PER_TURN, assert_whole, atake_turn, build, stored_length, take_turn

FORKABLE = [
    *(("postgres", form) for form in ("url", "engine", "asyncpg engine")),
    *(("sqlite", form) for form in ("url", "engine", "async engine")),
]


@needs_fork
@pytest.mark.parametrize(("kind", "form"), FORKABLE)
async def test_parent_and_children_go_on_with_an_open_saver(kind, form, database):
    def child(number):
        take_turn(graph, f"child {number}")
        length = asyncio.run(atake_turn(graph, f"child {number}"))
        if number:
            saver.close()
            gc.collect()
        return length

    async with saver_on(kind, form, database, layout="compact") as saver:
        graph = build(saver)
        await atake_turn(graph, "parent")
        assert await asyncio.to_thread(in_processes, child, 2) == [2 * ENTRIES_PER_TURN] * 2
        assert await atake_turn(graph, "parent") == 2 * ENTRIES_PER_TURN
        assert assert_whole(graph) == 3 * 8


@needs_fork
@pytest.mark.parametrize("form", ["url", "file: URI", "engine", "async engine"])
async def test_a_childs_commits_outlive_its_parents_sqlite_connection(form, sqlite_path):
    """The last connection to close deletes the log, unless the child holds a file lock of its own."""

    def child(parent):
        put(saver, {"n": 1}, config("early"))
        parent.send("written")
        parent.recv()
        put(saver, {"n": 2}, config("late"))

    target = ("url", f"file:{sqlite_path}") if form == "file: URI" else (form, sqlite_path)
    async with saver_on("sqlite", *target) as saver:
        put(saver, {"n": 0})
        writer = Child(child)
        writer.receive()
    with writer:
        writer.send("closed")
        writer.receive()
    with SQLSaver(sqlite_path) as reader:
        assert [values_at(reader, config(name))["n"] for name in ("t", "early", "late")] == [0, 1, 2]


@needs_fork
def test_a_fork_while_other_threads_write(database, layout):
    def write(name):
        while not finished.is_set():
            put(saver, {"text": name * 3000}, config(name))

    finished = Event()
    with SQLSaver(database, layout=layout) as saver, ThreadPoolExecutor(2) as pool:
        # Whatever a thread is importing for the first time stays locked in the child.
        values_at(saver, put(saver, {"text": "x" * 3000}))
        writers = [pool.submit(write, name) for name in "ab"]
        try:
            found = in_processes(lambda n: values_at(saver, put(saver, {"n": n}, config(f"child {n}")))["n"], 6)
        finally:
            finished.set()
        assert found == list(range(6))
        assert [writer.result() for writer in writers] == [None, None]
        assert saver.verify() == []


@needs_fork
@pytest.mark.parametrize(
    ("kind", "form"), [("postgres", "connection"), ("postgres", "async pool"), ("sqlite", "connection")]
)
async def test_a_lent_connection_is_refused_in_a_child(kind, form, database):
    def child(_):
        with pytest.raises(RefusedError, match=r"before fork\(\)"):
            saver.get_tuple(config())

    async with saver_on(kind, form, database) as saver:
        await atake_turn(build(saver), "t")
        with Child(child) as forked:
            forked.receive()
        assert await atake_turn(build(saver), "t") == 2 * ENTRIES_PER_TURN


@needs_fork
def test_a_sqlite_engine_that_was_in_use_at_the_fork_is_refused_in_the_child(sqlite_path):
    engine = create_engine(f"sqlite:///{sqlite_path}")
    with SQLSaver(engine) as saver, engine.connect():
        put(saver, {"n": 1})
        with Child(lambda _: put(saver, {"n": 2})) as child, pytest.raises(ChildError, match=r"before fork\(\)"):
            child.receive()
        assert values_at(saver) == {"n": 1}
    engine.dispose()


@needs_fork
@pytest.mark.parametrize("is_lent", [True, False])
def test_a_child_gets_its_own_copy_of_a_database_in_memory(is_lent):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        graph = build(SQLSaver(connection if is_lent else ":memory:"))
        take_turn(graph, "t")
        assert in_processes(lambda _: take_turn(graph, "t"), 1) == [2 * ENTRIES_PER_TURN]
        assert stored_length(graph, "t") == ENTRIES_PER_TURN


LEAVES_EVERYTHING_OPEN = """
import asyncio, sys
from langgraph.checkpoint.base import empty_checkpoint
from sqlalchemy.ext.asyncio import create_async_engine
from langgraph_compat import SQLSaver

url, path = sys.argv[1:]
engines = [url.replace("://", "+asyncpg://"), url.replace("://", "+psycopg://"), f"sqlite+aiosqlite:///{path}"]
savers = [SQLSaver(target) for target in (url, path, *map(create_async_engine, engines))]
locks, listings = [], []
for number, saver in enumerate(savers):
    where = {"configurable": {"thread_id": str(number), "checkpoint_ns": ""}}
    locks.append(saver.lock_thread(str(number)))
    locks[-1].__enter__()
    saver.put(where, empty_checkpoint(), {}, {})
    asyncio.run(saver.aput(where, empty_checkpoint(), {}, {}))
    listings.append(saver.list(where))
    next(listings[-1])
"""


def test_a_process_exits_cleanly_with_savers_locks_and_listings_open(postgres_url, sqlite_path):
    command = [sys.executable, "-c", LEAVES_EVERYTHING_OPEN, postgres_url, sqlite_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    for database, count in (postgres_url, 6), (sqlite_path, 4):
        with SQLSaver(database) as saver:
            assert len(list(saver.list(None))) == count


@needs_fork
def test_neither_a_fork_nor_a_seed_repeats_a_version():
    saver, versions = SQLSaver(":memory:"), multiprocessing.get_context("fork").SimpleQueue()

    def next_version():
        random.seed(0)
        versions.put(saver.get_next_version(None))

    for _ in range(2):
        (child := multiprocessing.get_context("fork").Process(target=next_version)).start()
        child.join()
    assert len({versions.get(), versions.get(), saver.get_next_version(None)}) == 3
