"""Our Postgres pool: it grows only once waiting has cost more than a login, and loses no place."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
from sqlalchemy import exc

from langgraph_compat.db.connect import pool as pooling
from langgraph_compat.db.connect.pool import Pool


@pytest.fixture
def pool(postgres_url):
    yield (pool := Pool(partial(psycopg.connect, postgres_url, autocommit=True), 2))
    pool.close()


def wait_for_waiter(pool):
    while not pool._waiters:
        time.sleep(0.001)


def test_short_waits_open_no_connection_until_they_add_up(pool):
    first = pool.take()
    pool._patience = 30
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(pool.take)
        wait_for_waiter(pool)
        pool.give_back(first)
        assert waiting.result() is first
    assert pool._patience < 30
    pool._patience = 0
    second = pool.take()
    assert second is not first
    pool.give_back(first)
    pool.give_back(second)


def test_a_full_pool_times_out_and_a_broken_connection_frees_its_place(pool, monkeypatch):
    first, second = pool.take(), pool.take()
    with monkeypatch.context() as patch, pytest.raises(exc.TimeoutError):
        patch.setattr(pooling, "TIMEOUT", 0.01)
        pool.take()
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(pool.take)
        wait_for_waiter(pool)
        pool.give_back(first, psycopg.OperationalError("the connection is lost"))
        third = waiting.result()
    assert third.execute("SELECT 1") == [(1,)]
    assert third is not first
    pool.close()
    for conn in second, third:
        pool.give_back(conn)
    assert [conn._connection.closed for conn in (first, second, third)] == [True] * 3


def test_a_failed_login_frees_its_place(postgres_url):
    pool = Pool(partial(psycopg.connect, f"{postgres_url}_absent"), 1)
    for _ in range(2):
        with pytest.raises(psycopg.OperationalError, match="does not exist"):
            pool.take()
