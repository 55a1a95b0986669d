"""What a call holds, what it waits for, and what a failed one leaves behind."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_compat import SQLSaver
from langgraph_compat.db import readiness, schema
from langgraph_compat.db.runners import ThreadRunner
from langgraph_compat.errors import DatabaseError
from tests.support import connect, run_sql
from tests.support.goldens import rows_of
from tests.support.savers import config, put, put_arguments, values_at

LARGE = [f"entry {n} " * 50 for n in range(100)]


class CountingSerializer:
    def __init__(self):
        self.inner, self.loads = JsonPlusSerializer(), 0

    def dumps_typed(self, value):
        return self.inner.dumps_typed(value)

    def loads_typed(self, stored):
        self.loads += 1
        return self.inner.loads_typed(stored)


async def test_a_write_that_waits_does_not_block_the_loop(kind, database):
    async with SQLSaver(database) as saver:
        await saver.aput(*put_arguments({"n": 1}))
        with connect(database) as blocker:
            blocker.execute("BEGIN; LOCK checkpoints IN SHARE MODE" if kind == "postgres" else "BEGIN IMMEDIATE")
            waiting = asyncio.create_task(saver.aput(*put_arguments({"n": 2})))
            await asyncio.sleep(0.1)
            assert (await saver.aget(config()))["channel_values"] == {"n": 1}
            assert not waiting.done()
            blocker.execute("COMMIT")
        await waiting
        assert values_at(saver) == {"n": 2}


def test_one_stuck_thread_does_not_hold_up_another_on_postgres(postgres_url, layout):
    with SQLSaver(postgres_url, layout=layout) as saver, ThreadPoolExecutor(2) as threads:
        arguments = put_arguments({"log": LARGE}, config("stuck"))
        saver.put(*arguments)
        with connect(postgres_url) as blocker:
            blocker.execute("BEGIN; SELECT FROM checkpoints FOR UPDATE")
            stuck = threads.submit(saver.put, *arguments)
            while not stuck.done() and not run_sql(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted"):
                pass
            threads.submit(put, saver, {"log": LARGE}, config("free")).result(timeout=30)
            assert not stuck.done()
        stuck.result(timeout=30)


async def test_list_streams_and_holds_nothing_between_items(database):
    serde = CountingSerializer()
    with SQLSaver(database, serde=serde, pool_size=1) as saver:
        # Equal ids in several threads, as after `copy_thread`, must survive page boundaries.
        ids = [f"{n:04}" for n in reversed(range(70))]
        for checkpoint_id in ids:
            for thread_id in "abc":
                where, checkpoint, metadata, versions = put_arguments({"n": [1]}, config(thread_id))
                saver.put(where, checkpoint | {"id": checkpoint_id}, metadata, versions)

        listed = saver.list(None)
        seen = [next(listed)]
        assert 0 < serde.loads < len(ids)
        put(saver, {"n": 1}, config("meanwhile"))
        saver.delete_thread("meanwhile")
        seen += listed
        assert [one.checkpoint["id"] for one in seen] == [one for one in ids for _ in "abc"]
        assert len({str(one.config) for one in seen}) == len(seen)
        assert [one.config async for one in saver.alist(None, limit=200)] == [one.config for one in seen[:200]]

        # A saver that fetched everything first would go on to yield rows that are gone.
        listed = saver.alist(None)
        await anext(listed)
        for thread_id in "abc":
            await saver.adelete_thread(thread_id)
        assert len([one async for one in listed]) < len(seen) - 1


def reject(database, kind, table, condition):
    if kind == "postgres":
        run_sql(database, f"ALTER TABLE {table} ADD CHECK (NOT {condition}) NOT VALID")
    else:
        action = "BEGIN SELECT RAISE(FAIL, 'rejected'); END"
        run_sql(database, f"CREATE TRIGGER reject BEFORE INSERT ON {table} WHEN NEW.{condition} {action}")


def test_a_rejected_put_stores_no_part_and_can_be_repeated(saver, kind, database):
    saver.setup()
    reject(database, kind, "checkpoints", "checkpoint_id = 'bad'")
    before = rows_of(database)
    where, checkpoint, metadata, versions = put_arguments({"log": LARGE})
    with pytest.raises(DatabaseError):
        saver.put(where, checkpoint | {"id": "bad"}, metadata, versions)
    assert rows_of(database) == before
    saver.put(where, checkpoint, metadata, versions)
    with SQLSaver(database) as fresh:
        assert values_at(fresh) == {"log": LARGE}


def test_rejected_writes_store_no_part(saver, kind, database):
    where = put(saver, {})
    reject(database, kind, "checkpoint_writes" if kind == "postgres" else "writes", "channel = 'bad'")
    before = rows_of(database)
    with pytest.raises(DatabaseError):
        saver.put_writes(where, [("good", LARGE), ("bad", 1)], "task")
    assert rows_of(database) == before


async def test_first_requests_that_come_together_inspect_the_tables_once(database, monkeypatch):
    with SQLSaver(database) as saver:
        saver.setup()
    looks, inspect = [], schema.inspect
    monkeypatch.setattr(readiness, "_FIRST_LOOK", 30)
    monkeypatch.setattr(schema, "inspect", lambda *given: looks.append(time.sleep(0.05)) or inspect(*given))
    async with SQLSaver(database) as saver:
        await asyncio.gather(*(saver.aget_tuple(config(number)) for number in range(8)))
    assert len(looks) == 1


async def test_a_worker_that_raises_stop_iteration_does_not_leave_its_caller_waiting():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.wait_for(ThreadRunner(1).acall(iter(()).__next__), 30)
