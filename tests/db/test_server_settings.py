"""Settings of a Postgres server, a database or a pooler under which the official saver works."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from langgraph_compat import SQLSaver
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from tests.support import official_saver, run_sql
from tests.support.graphs import delta_graph, log_graph, talk
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.support.proxy import with_port
from tests.support.savers import config, put, put_arguments, values_at
from tests.support.targets import saver_on


def set_default(server, url, setting):
    server.execute(f'ALTER DATABASE "{conninfo_to_dict(url)["dbname"]}" SET {setting}')


@pytest.mark.parametrize("opened", [PostgresSaver.from_conn_string, SQLSaver], ids=["drop-in", "url"])
def test_unrelated_threads_do_not_conflict_where_the_default_is_serializable(
    postgres_server, postgres_url, layout, opened
):
    def work(name):
        with opened(postgres_url, layout=layout) as saver:
            graph = delta_graph(saver)
            talk(graph, 10, name)
            saver.prune([name])
            return graph.get_state(config(name)).values["turns"]

    set_default(postgres_server, postgres_url, "default_transaction_isolation = serializable")
    with ThreadPoolExecutor(4) as workers:
        assert list(workers.map(work, "abcd")) == [10] * 4


@pytest.mark.parametrize("form", ["url", "engine", "asyncpg engine", "async pool"])
async def test_a_write_gets_past_a_pool_full_of_read_only_sessions(postgres_server, postgres_url, form):
    """As after a switchover behind one host name, the open sessions cannot write and new ones can."""
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'checkpoints'::regclass"
    with SQLSaver(postgres_url) as first:
        put(first, {"n": 1})
    with psycopg.connect(postgres_url) as blocker:
        set_default(postgres_server, postgres_url, "default_transaction_read_only = on")
        async with saver_on("postgres", form, postgres_url) as saver:
            await saver.aget_tuple(config())
            blocker.execute("LOCK TABLE checkpoints")
            reads = asyncio.gather(*(saver.aget_tuple(config()) for _ in range(4)))
            while run_sql(postgres_url, waiting)[0][0] < (2 if form == "async pool" else 4):
                await asyncio.sleep(0.02)
            blocker.commit()
            await reads
            set_default(postgres_server, postgres_url, "default_transaction_read_only = off")
            stored = await saver.aput(*put_arguments({"n": 2}))
            assert (await saver.aget_tuple(config())).config == stored


@pytest.mark.parametrize("form", ["url", "connection", "async connection", "async pool"])
async def test_a_sql_ascii_database(postgres_server, form, layout):
    name = f"ascii_{uuid.uuid4().hex}"
    postgres_server.execute(f"CREATE DATABASE {name} ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    url = postgres_server.url.rpartition("/")[0] + f"/{name}"
    try:
        async with saver_on("postgres", form, url, layout=layout) as saver:
            values, where = {"text": "café", "list": ["日本"]}, config("é")
            await saver.aput(*put_arguments(values, where, {"user": "Zoë"}))
            [found] = [found async for found in saver.alist(None, filter={"user": "Zoë"})]
            assert (found.checkpoint["channel_values"], found.config["configurable"]["thread_id"]) == (values, "é")
            await saver.adelete_thread("é")
            assert await saver.aget_tuple(where) is None
    finally:
        postgres_server.drop_database(url)


@pytest.mark.skipif(not find_pgbouncer(), reason="no pgbouncer")
async def test_pgbouncers_statement_mode(postgres_url, layout):
    with official_saver(postgres_url), SQLSaver(postgres_url) as direct:
        put(direct, {"n": 1}, config("other"))
        with pgbouncer(conninfo_to_dict(postgres_url)["port"], "statement") as port:
            url = with_port(postgres_url, port)
            for opened in PostgresSaver.from_conn_string, SQLSaver:
                with opened(url, layout=layout) as saver:
                    assert log_graph(saver).get_state(talk(log_graph(saver), 2)).values["turns"] == 2
                    saver.delete_thread("t")
                    assert (saver.get_tuple(config()), direct.stats().threads) == (None, 1)
            async with AsyncPostgresSaver.from_conn_string(url, layout=layout) as saver:
                await log_graph(saver).ainvoke({"log": ["hello"]}, config())
                await saver.adelete_thread("t")
        assert (direct.stats().threads, values_at(direct, config("other"))) == (1, {"n": 1})
