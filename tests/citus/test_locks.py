"""What keeps writers out holds on every node, and holds a shard in place."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.errors import LockTimeoutError
from langgraph_compat.maintenance.threads import lock_for_update
from tests.support import connect, run_sql
from tests.support.processes import wait_until
from tests.support.savers import config, put, values_at

WAITING = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"


@contextmanager
def pruning(url):
    """A prune that has kept the writers out and deleted nothing yet, so that only its lock can hold anyone up."""
    with connect(url) as connection, connection.transaction():
        db = SQLSaver(connection)._compat.db
        db.write(lambda conn: lock_for_update(db, conn, "t"))
        yield


def wait_for_a_waiter(url):
    wait_until(lambda: run_sql(url, WAITING) != [(0,)])


def test_a_prune_keeps_out_writers_whichever_nodes_they_use(cluster, database, entrances):
    owner = cluster.through(cluster.node_of(database, "t")[1], database)
    for number, (of_pruner, of_writer) in enumerate(product(entrances, entrances)):
        with SQLSaver(of_writer) as writer, ThreadPoolExecutor(1) as pool:
            writer.delete_thread("t")
            put(writer, {"n": -1})
            with pruning(of_pruner):
                write = pool.submit(put, writer, {"n": number})
                wait_for_a_waiter(owner)
                put(writer, {"n": number}, config("another thread"))
                assert values_at(writer) == {"n": -1}
            write.result()
            assert values_at(writer) == {"n": number}


def test_a_transaction_past_its_limit_of_locks_still_keeps_writers_out(cluster, database, monkeypatch):
    monkeypatch.setattr("langgraph_compat.backends.postgres.advisory_locks.MOST_PER_TRANSACTION", 2)
    owner = cluster.through(cluster.node_of(database, "t")[1], database)
    with SQLSaver(owner) as writer, ThreadPoolExecutor(1) as pool, connect(database) as connection:
        with connection.transaction():
            for name in "abcdefgt":
                SQLSaver(connection).delete_thread(name)
            write = pool.submit(put, writer, {"n": 1})
            wait_for_a_waiter(owner)
        write.result()
        assert values_at(writer) == {"n": 1}


@pytest.mark.parametrize("entrance", range(3))
def test_a_shard_does_not_move_away_from_a_prunes_lock(cluster, database, entrances, entrance):
    before = cluster.node_of(database, "t")
    with SQLSaver(database) as saver, ThreadPoolExecutor(1) as pool:
        put(saver, {"n": 1})
        with pruning(entrances[entrance]):
            move = pool.submit(cluster.move, database, "t", "block_writes")
            wait_for_a_waiter(entrances[entrance])
            assert cluster.node_of(database, "t") == before
        move.result()
        assert values_at(saver) == {"n": 1}


def test_a_thread_lock_holds_between_nodes(entrances):
    for first, second in zip(entrances, [*entrances[1:], entrances[0]], strict=True):
        with SQLSaver(first) as holder, SQLSaver(second) as other:
            with holder.lock_thread("t"):
                put(holder, {"n": 1})
                with pytest.raises(LockTimeoutError), other.lock_thread("t", timeout=0.1):
                    pass
            with other.lock_thread("t", timeout=0.1):
                put(other, {"n": 2})
