"""What makes Postgres fast, as facts about statements and rows. Times are in `benchmarks/`."""

import psycopg

from langgraph_compat import SQLSaver
from langgraph_compat.backends.postgres.libpq import PsycopgConnection
from langgraph_compat.postgres import PostgresSaver
from tests.support import run_sql
from tests.support.graphs import chat_graph, delta_graph, log_graph, prose, talk
from tests.support.savers import config, put, put_arguments, values_at


def test_each_call_of_a_run_is_one_statement(postgres_url, monkeypatch):
    with SQLSaver(postgres_url) as saver:
        graph = log_graph(saver)
        talk(graph, 1)
        execute, sent = PsycopgConnection.execute, []
        monkeypatch.setattr(PsycopgConnection, "execute", lambda *given: sent.append(given[1]) or execute(*given))
        graph.invoke({"log": ["more"]}, config())
        assert len(sent) == 7  # a read that claims the thread, three checkpoints, two tasks' writes and the release
        [latest] = saver.list(config(), limit=1)
        saver.get_delta_channel_history(config=latest.config, channels=["log", "turns"])
        assert len(sent) == 9


def test_new_tables_use_lz4_where_the_server_has_it(postgres_url):
    with SQLSaver(postgres_url) as saver:
        put(saver, {"text": ["word " * 9000]})
    [(methods,)] = run_sql(postgres_url, "SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'")
    expected = "lz4" if "lz4" in methods else "pglz"
    assert run_sql(postgres_url, "SELECT pg_column_compression(blob) FROM checkpoint_blobs") == [(expected,)]


def test_a_long_unchanged_string_is_stored_once(postgres_url):
    values = {"prompt": prose(0, 1000)}
    with SQLSaver(postgres_url) as saver:
        latest = put(saver, values)
        versions = saver.get_tuple(latest).checkpoint["channel_versions"]
        for _ in range(3):
            checkpoint = put_arguments(values)[1] | {"channel_versions": versions}
            latest = saver.put(latest, checkpoint, {}, {})
        assert values_at(saver) == values
    assert run_sql(postgres_url, "SELECT count(*) FROM checkpoint_blobs") == [(1,)]
    assert run_sql(postgres_url, "SELECT max(length(checkpoint::text)) < 500 FROM checkpoints") == [(True,)]


def test_reading_a_checkpoint_does_not_scan_its_thread_in_a_young_table(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True, prepare_threshold=0) as connection:
        talk(delta_graph(PostgresSaver(connection)), 30)
        connection.execute("SELECT pg_stat_force_next_flush()")
        read = dict(connection.execute("SELECT indexrelname, idx_tup_read FROM pg_stat_user_indexes").fetchall())
    assert read["checkpoint_writes_pkey"] > 0
    assert sum(count for index, count in read.items() if index.endswith("thread_id_idx")) == 0


def test_a_page_of_threads_takes_no_statement_for_each_thread(postgres_url, monkeypatch):
    with SQLSaver(postgres_url) as saver:
        for number in range(20):
            chat_graph(saver).invoke({"messages": [f"Question {number}"]}, config(number))
        execute, sent = PsycopgConnection.execute, []
        monkeypatch.setattr(PsycopgConnection, "execute", lambda *given: sent.append(given[1]) or execute(*given))
        assert [info.title for info in saver.list_threads(order="recent")] == [f"Question {19 - n}" for n in range(20)]
        assert len(sent) < 15
