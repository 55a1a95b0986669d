"""Behind PgBouncer in transaction mode, where each transaction may run in another server session."""

import asyncio
import uuid

import psycopg
import pytest
from sqlalchemy import NullPool, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from langgraph_compat import SQLSaver
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from tests.support import run_sql
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.support.processes import in_processes, needs_fork
from tests.support.proxy import with_port
from tests.support.workload import ENTRIES_PER_TURN, assert_whole, atake_turn, build, stored_length, take_turn

pytestmark = [needs_fork, pytest.mark.skipif(not find_pgbouncer(), reason="pgbouncer is not installed")]
CLIENTS, TURNS = 8, 2


@pytest.fixture
def pooled_url(server, postgres_url):
    with pgbouncer(server.port) as port:
        yield with_port(postgres_url, port)


def test_this_pgbouncer_moves_a_client_between_sessions(pooled_url):
    """Otherwise the tests below would prove nothing."""
    with psycopg.connect(pooled_url) as first, psycopg.connect(pooled_url) as second:
        first.execute("SELECT 1"), second.execute("SELECT 1")
    with psycopg.connect(pooled_url, autocommit=True) as client:
        assert len({client.execute("SELECT pg_backend_pid()").fetchone() for _ in range(4)}) > 1


def test_eight_clients_migrate_a_schema_and_share_a_locked_thread(pooled_url, layout, state):
    def client(number):
        with SQLSaver(pooled_url, schema="Agents 1", layout=layout) as saver:
            graph = build(saver, state)
            for _ in range(TURNS):
                take_turn(graph, f"own {number}")
            with saver.lock_thread("shared"):
                length = take_turn(graph, "shared")
            saver.copy_thread(f"own {number}", f"copy {number}")
            saver.prune([f"copy {number}"])
            saver.delete_thread(f"own {number}")
            assert stored_length(graph, f"copy {number}") == TURNS * ENTRIES_PER_TURN
            return length

    assert sorted(in_processes(client, CLIENTS)) == [ENTRIES_PER_TURN * (n + 1) for n in range(CLIENTS)]
    with SQLSaver(pooled_url, schema="Agents 1") as saver:
        assert_whole(build(saver, state))
    assert run_sql(pooled_url, "SELECT * FROM pg_tables WHERE schemaname = 'public'") == []
    assert run_sql(pooled_url, "SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []


def test_eight_clients_of_from_conn_string(pooled_url):
    async def async_client(number, pipeline):
        async with AsyncPostgresSaver.from_conn_string(pooled_url, pipeline=pipeline) as saver:
            await saver.setup()
            return [await atake_turn(build(saver), f"t{number}") for _ in range(TURNS)][-1]

    def client(number):
        if number % 2:
            return asyncio.run(async_client(number, pipeline=number > 4))
        with PostgresSaver.from_conn_string(pooled_url, pipeline=number > 4) as saver:
            saver.setup()
            return [take_turn(build(saver), f"t{number}") for _ in range(TURNS)][-1]

    assert in_processes(client, CLIENTS) == [TURNS * ENTRIES_PER_TURN] * CLIENTS


def test_a_run_survives_a_restart_behind_it(server, pooled_url):
    with SQLSaver(pooled_url) as saver:
        take_turn(build(saver), "t")
        server.restart("immediate")
        assert take_turn(build(saver), "t") == 2 * ENTRIES_PER_TURN


async def test_sqlalchemys_asyncpg_recipe(pooled_url, layout):
    url = make_url(pooled_url).set(drivername="postgresql+asyncpg", query={})
    names = {"prepared_statement_name_func": lambda: f"__asyncpg_{uuid.uuid4()}__"}
    async with SQLSaver(create_async_engine(url, poolclass=NullPool, connect_args=names), layout=layout) as saver:
        lengths = await asyncio.gather(*(atake_turn(build(saver), str(number)) for number in range(4)))
    assert lengths == [ENTRIES_PER_TURN] * 4
