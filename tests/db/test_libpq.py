"""Statements that go around psycopg's cursors behave as those that go through them."""

import gc
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

from langgraph_compat.backends.postgres import libpq
from langgraph_compat.backends.postgres.libpq import PsycopgConnection
from langgraph_compat.db import driver_errors
from langgraph_compat.errors import DatabaseError
from langgraph_compat.postgres import PostgresSaver
from tests.support import run_sql
from tests.support.agents import converse, stock_agent
from tests.support.savers import put, values_at

OURS = "SELECT count(*) FROM pg_prepared_statements WHERE starts_with(name, 'compat_')"


@pytest.fixture
def connection(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True, prepare_threshold=0) as opened:
        yield opened


@pytest.fixture(params=["main thread", "worker"])
def execute(request, connection):
    direct = PsycopgConnection(connection).execute
    with ThreadPoolExecutor(1) as threads:
        yield direct if request.param == "main thread" else lambda *given: threads.submit(direct, *given).result()


def test_one_statement_takes_parameters_of_changing_types(execute):
    for number in [1, None, 2**40, 70_000] * 3:
        given = number, "é'\\", (data := bytes(range(256))), [data, b""], ["é'\\", '"']
        rows = execute(
            "SELECT $1::bigint, $2::text, $3::bytea, $4::bytea[], $5::text[] FROM generate_series(1, 2)", given
        )
        assert rows == [given] * 2


def test_old_statements_are_deallocated_but_not_in_the_way_of_a_rollback(execute, monkeypatch):
    monkeypatch.setattr(libpq, "MOST_STATEMENTS", 3)
    for number in sorted([*range(8)] * 3):
        assert execute(f"SELECT $1::int + {number}", (1,)) == [(number + 1,)]
    execute("BEGIN")
    with pytest.raises(psycopg.errors.DivisionByZero):
        execute("SELECT 1 / 0")
    execute("ROLLBACK")
    assert execute(OURS) == [(3,)]


def test_a_statement_recovers_once_its_result_has_changed_type(execute):
    execute("CREATE TABLE numbers AS SELECT 1 AS n")
    for _ in range(3):
        execute("SELECT n FROM numbers WHERE $1::boolean", (True,))
    execute("ALTER TABLE numbers ALTER n TYPE text")
    with pytest.raises(psycopg.errors.FeatureNotSupported):
        execute("SELECT n FROM numbers WHERE $1::boolean", (True,))
    assert [execute("SELECT n FROM numbers WHERE $1::boolean", (True,)) for _ in range(3)] == [[("1",)]] * 3


def test_a_lost_session_is_an_operational_error(execute, connection, postgres_url):
    run_sql(postgres_url, f"SELECT pg_terminate_backend({connection.info.backend_pid}, 5000)")
    for _ in range(2):
        with pytest.raises(psycopg.OperationalError):
            execute("SELECT $1::int", (1,))


def test_ctrl_c_ends_a_statement_of_the_main_thread(connection):
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            PsycopgConnection(connection).execute("CREATE TABLE finished AS SELECT pg_sleep(20)::text")
    finally:
        signal.signal(signal.SIGALRM, before)
    assert connection.execute("SELECT to_regclass('finished')").fetchone() == (None,)


@pytest.mark.parametrize("how", ["DISCARD ALL", "a rollback"])
def test_the_application_may_drop_a_lent_connections_statements(how, connection, layout):
    converse(agent := stock_agent(PostgresSaver(connection, layout=layout)), 3)
    for turn in range(3, 5):
        assert connection.execute("SELECT count(*) FROM pg_prepared_statements", prepare=False).fetchone()[0] > 0
        if how == "a rollback":
            with suppress(KeyError), connection.transaction():
                raise KeyError
        else:
            connection.execute(how, prepare=False)
        assert len(converse(agent, 1, start=turn)) == 4 * (turn + 1)


def test_a_lent_connection_that_prepares_nothing_gets_nothing_prepared(connection):
    connection.prepare_threshold = None
    converse(stock_agent(PostgresSaver(connection)), 3)
    assert connection.execute("SELECT count(*) FROM pg_prepared_statements").fetchone() == (0,)


def test_a_patch_of_psycopgs_cursor_sees_each_statement(connection, monkeypatch):
    put(saver := PostgresSaver(connection), {"n": 1})
    seen, execute = [], psycopg.Cursor.execute
    monkeypatch.setattr(psycopg.Cursor, "execute", lambda *given, **how: seen.append(1) or execute(*given, **how))
    put(saver, {"n": 2})
    assert (values_at(saver), len(seen)) == ({"n": 2}, 4)  # the put also looks at the language and the encryption


def test_a_lent_connection_in_another_encoding_keeps_its_text(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True, client_encoding="latin1") as connection:
        put(saver := PostgresSaver(connection), {"text": "é"})
        assert values_at(saver) == {"text": "é"}
    assert run_sql(postgres_url, "SELECT checkpoint #>> '{channel_values,text}' FROM checkpoints") == [("é",)]


def test_a_lent_connection_is_not_kept_alive(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        converse(stock_agent(PostgresSaver(connection)), 2)
    reference = weakref.ref(connection)
    del connection
    gc.collect()
    assert reference() is None


def test_closing_a_lent_connection_during_a_call_ends_the_call(connection, postgres_url):
    put(saver := PostgresSaver(connection), {"n": 1})
    pid = connection.info.backend_pid
    for _ in range(3):
        values_at(saver)
    with ThreadPoolExecutor(1) as threads, psycopg.connect(postgres_url) as blocker:
        blocker.execute("LOCK TABLE checkpoints")
        call = threads.submit(values_at, saver)
        while not blocker.execute("SELECT 1 FROM pg_locks WHERE NOT granted AND pid = %s", [pid]).fetchall():
            time.sleep(0.005)
        connection.close()
        with pytest.raises(DatabaseError) as raised:
            call.result(10)
    assert "out of memory" not in str(raised.value)


def test_a_lent_connection_delivers_notifications_during_a_call(connection, postgres_url):
    put(saver := PostgresSaver(connection), {"n": 1})
    heard = []
    connection.add_notify_handler(heard.append)
    connection.execute("LISTEN news")
    with ThreadPoolExecutor(1) as threads:
        for _ in range(3):
            threads.submit(values_at, saver).result()
        run_sql(postgres_url, "NOTIFY news")
        for _ in range(3):
            threads.submit(values_at, saver).result()
    assert len(heard) == 1


def test_an_error_of_libpqs_own_counts_as_a_lost_connection_before_libpq_says_so(connection):
    result = connection.pgconn.make_empty_result(psycopg.pq.ExecStatus.FATAL_ERROR)
    assert not connection.broken and driver_errors.is_disconnect(libpq._error(result))
