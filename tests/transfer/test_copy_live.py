"""A rewrite in place beside writers that take no lock, and beside deletions."""

import pytest

from fixtures.compact.key_rings import with_key
from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver, copy_threads
from langgraph_compat.errors import RefusedError
from langgraph_compat.maintenance import threads
from langgraph_compat.transfer import copy, writer
from tests.support import official_saver
from tests.support.graphs import log_graph, states, talk
from tests.support.savers import config, put, values_at

KEY = with_key("new")


def before_each(monkeypatch, module, name, action):
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: (action(), real(*args, **options))[1])


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("moment", [(threads, "erase"), (writer, "_insert")], ids=["read", "deleted"])
def test_what_an_official_saver_writes_during_a_change_of_key_stays(postgres_url, moment, replace, monkeypatch):
    def write_once():
        if not written:
            written.append(put(official, {"log": ["late"]}, official.get_tuple(thread("t")).config))

    written = []
    with official_saver(postgres_url) as plain:
        before = states(graph := log_graph(plain), talk(graph, 2))
    with official_saver(postgres_url, KEY) as official, SQLSaver(postgres_url, serde=KEY) as target:
        before_each(monkeypatch, *moment, write_once)
        assert copy_threads(postgres_url, target, replace=replace).replaced == 1
        assert values_at(official, *written) == {"log": ["late"]}
        assert before.items() < states(log_graph(official), thread("t")).items()
        assert target.stats().plaintext_threads == 0


def test_a_thread_that_never_rests_is_refused_and_left_as_it_is(postgres_url, monkeypatch):
    with official_saver(postgres_url) as official, SQLSaver(postgres_url, serde=KEY) as target:
        written = [put(official, {"log": [0]})]
        before_each(monkeypatch, threads, "erase", lambda: written.append(put(official, {"log": [1]}, written[-1])))
        with pytest.raises(RefusedError, match="Another saver wrote to thread 't'"):
            copy_threads(postgres_url, target)
        assert [found.config for found in official.list(config())] == written[::-1]


def test_a_thread_that_is_deleted_meanwhile_stays_deleted_and_stops_no_other(database, monkeypatch):
    with SQLSaver(database) as source, SQLSaver(database, serde=KEY) as target:
        for thread_id in "ab":
            put(source, {"log": [thread_id]}, config(thread_id))
        before_each(monkeypatch, copy, "_copy_thread", lambda: source.delete_thread("a"))
        assert copy_threads(source, target).replaced == 1
        assert (target.stats().threads, target.stats().plaintext_threads) == (1, 0)
