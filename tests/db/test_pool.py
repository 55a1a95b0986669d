"""Our Postgres pool: it grows only once waiting has cost more than a login, and loses no place."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
from sqlalchemy import exc

from langgraph_compat.backends.postgres import pool as pooling
from langgraph_compat.backends.postgres.connect import open_pooled
from langgraph_compat.backends.postgres.pool import Loan, Pool


@pytest.fixture
def pool(postgres_url):
    yield (pool := Pool(partial(open_pooled, {"conninfo": postgres_url}), 2))
    pool.close()


def taken(pool):
    loan = Loan()
    try:
        return loan, pool.take(loan)
    except Exception as error:
        pool.give_back(loan, error)
        raise


def wait_for_waiter(pool):
    while not pool._waiters:
        time.sleep(0.001)


def test_short_waits_open_no_connection_until_they_add_up(pool):
    loan, first = taken(pool)
    pool._patience = 30
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(taken, pool)
        wait_for_waiter(pool)
        pool.give_back(loan)
        loan, again = waiting.result()
    assert again is first
    assert pool._patience < 30
    pool._patience = 0
    other_loan, second = taken(pool)
    assert second is not first
    pool.give_back(loan)
    pool.give_back(other_loan)


def test_a_full_pool_times_out_and_a_broken_connection_frees_its_place(pool, monkeypatch):
    loans, conns = zip(taken(pool), taken(pool), strict=True)
    with monkeypatch.context() as patch, pytest.raises(exc.TimeoutError):
        patch.setattr(pooling, "TIMEOUT", 0.01)
        taken(pool)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(taken, pool)
        wait_for_waiter(pool)
        pool.give_back(loans[0], psycopg.OperationalError("the connection is lost"))
        loan, third = waiting.result()
    assert third.execute("SELECT 1") == [(1,)]
    assert third not in conns
    pool.close()
    pool.give_back(loans[1])
    pool.give_back(loan)
    assert [conn.connection.closed for conn in (*conns, third)] == [True] * 3


def test_a_failed_login_frees_its_place(postgres_url):
    pool = Pool(partial(open_pooled, {"conninfo": f"{postgres_url}_absent"}), 1)
    for _ in range(2):
        with pytest.raises(psycopg.OperationalError, match="does not exist"):
            taken(pool)
