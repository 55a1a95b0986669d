"""Retention, the thread list and sizes."""

from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from langgraph.graph import MessagesState
from langgraph.types import Command

from fixtures.python.scenarios import chain, encrypting, questions, thread
from langgraph_compat import Retention, SQLSaver
from langgraph_compat.errors import InvalidInputError, RunStoppedError
from langgraph_compat.maintenance import activity, automatic
from tests.support import cli, goldens, run_sql
from tests.support.graphs import log_graph, prose, states, talk
from tests.support.processes import wait_until
from tests.support.savers import config, put, put_arguments


def put_old(saver, thread_id, days, metadata=None):
    """A checkpoint with an id that holds no time, so that its `ts` decides."""
    where, checkpoint, _, versions = put_arguments({"n": [1]}, config(thread_id))
    made = (datetime.now(UTC) - timedelta(days=days)).isoformat()
    saver.put(where, checkpoint | {"id": "old", "ts": made}, metadata or {}, versions)


def thread_ids(saver):
    return [info.thread_id for info in saver.list_threads()]


def test_keep_last_and_its_dry_run(saver, database):
    graph = log_graph(saver)
    before, rows, size = states(graph, talk(graph, 5)), goldens.rows_of(database), saver.stats().bytes
    planned = saver.apply_retention(keep_last=4, dry_run=True)
    assert goldens.rows_of(database) == rows
    assert saver.apply_retention(keep_last=4) == planned
    assert (planned.threads, planned.checkpoints, planned.bytes) == (0, 11, size - saver.stats().bytes)
    assert states(graph, config()) == dict(sorted(before.items())[-4:])


def test_idle_threads_are_deleted_if_their_metadata_matches(saver):
    put_old(saver, "free and old", 40, {"plan": "free"})
    put_old(saver, "paid and old", 40, {"plan": "paid"})
    put(saver, {"n": [1]}, config("free and new"), {"plan": "free"})
    rule = {"idle_for": timedelta(days=30), "metadata": {"plan": "free"}}
    planned = saver.apply_retention(**rule, dry_run=True)
    assert (planned.threads, planned.checkpoints, len(thread_ids(saver))) == (1, 1, 3)
    assert saver.apply_retention(**rule) == planned
    assert thread_ids(saver) == ["free and new", "paid and old"]
    assert saver.apply_retention(idle_for=timedelta(), thread_ids=["free and new", "unknown"]).threads == 1
    assert thread_ids(saver) == ["paid and old"]


def test_a_thread_that_wakes_up_after_being_listed_is_not_deleted(saver, monkeypatch):
    put(saver, {"n": [1]})
    [info] = saver.list_threads()
    stale = activity.Activity("t", info.last_activity - timedelta(days=2), 1)
    monkeypatch.setattr(activity, "of_all_threads", lambda store: [stale])
    assert saver.apply_retention(idle_for=timedelta(days=1)).threads == 0
    assert thread_ids(saver) == ["t"]


@pytest.mark.parametrize("rule", [{}, {"metadata": {"a": 1}}, {"keep_last": 0}, {"idle_for": 30}, {"thread_ids": "t"}])
def test_a_rule_that_is_unclear_deletes_nothing(rule):
    with SQLSaver(":memory:") as saver:
        put(saver, {"n": [1]})
        with pytest.raises(InvalidInputError):
            saver.apply_retention(**rule)
        assert thread_ids(saver) == ["t"]


async def test_list_threads_pages_and_sees_open_interrupts(saver):
    graph, started = questions(saver), datetime.now(UTC)
    for name in "abc":
        graph.invoke({"log": []}, thread(name))
    graph.invoke(Command(resume=1), thread("a"))
    graph.invoke(Command(resume=1), thread("b"))
    graph.invoke(Command(resume=2), thread("b"))
    first = await saver.alist_threads(limit=2)
    listed = first + saver.list_threads(after=first[-1].thread_id, limit=2)
    assert [(i.checkpoints, i.status) for i in listed] == [(2, "interrupted"), (3, "finished"), (2, "interrupted")]
    assert all(started <= info.last_activity <= datetime.now(UTC) for info in listed)


def test_every_page_of_threads_is_visited(saver, monkeypatch):
    monkeypatch.setattr(activity, "_PAGE", 2)
    for number in range(5):
        put(saver, {"n": [2]}, put(saver, {"n": [1]}, config(number)))
    assert saver.apply_retention(keep_last=1).checkpoints == 5


def test_stats_name_the_largest_thread_and_channel(saver):
    put(saver, {"small": [1], "flag": True}, config("small"))
    put(saver, {"small": [1], "documents": [prose(n) for n in range(40)]}, config("large"))
    stats = saver.stats(top=2)
    assert (stats.threads, stats.checkpoints) == (2, 2)
    assert [size.thread_id for size in stats.largest_threads] == ["large", "small"]
    largest = stats.largest_channels[0]
    assert (largest.thread_id, largest.channel) == ("large", "documents")
    assert 15_000 < largest.bytes < stats.bytes < stats.disk_bytes


def test_space_is_given_back_on_request(saver):
    put(saver, {"documents": [prose(n) for n in range(1000)]}, config("large"))
    put(saver, {"n": [1]})
    saver.delete_thread("large")
    before = saver.stats().disk_bytes
    assert 400_000 < saver.reclaim_space() == before - saver.stats().disk_bytes
    assert thread_ids(saver) == ["t"]


def leave_waiting(saver):
    """Threads that wait for an answer, wait at a breakpoint, are pinned, have ended and have failed."""
    questions(saver).invoke({"log": []}, thread("asks"))
    graph = chain(MessagesState, reply=lambda state: {"messages": [str(1 / len(state["messages"]))]}).compile(saver)
    graph.invoke({"messages": ["hi"]}, thread("breakpoint"), interrupt_before=["reply"])
    for name in "pinned", "ended":
        graph.invoke({"messages": ["hi"]}, thread(name))
    saver.update_thread("pinned", pinned=True)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"messages": []}, thread("failed"))


@pytest.mark.parametrize("options", [{}, {"layout": "js"}, {"serde": encrypting()}], ids=["python", "js", "encrypted"])
def test_idle_threads_that_wait_or_are_pinned_are_spared(database, options):
    with SQLSaver(database, **options) as saver:
        leave_waiting(saver)
        expire = partial(saver.apply_retention, idle_for=timedelta())
        assert expire(keep_last=1).thread_ids == ["ended", "failed"]
        assert [one.checkpoints for one in saver.list_threads()] == [1, 1, 1]
        assert expire(spare_interrupted=False).thread_ids == ["asks", "breakpoint"]
        assert expire(spare_pinned=False).thread_ids == ["pinned"]


def test_the_command_spares_them_too_and_says_when_it_cannot_tell(sqlite_path):
    with SQLSaver(sqlite_path, serde=encrypting()) as saver:
        leave_waiting(saver)
        expire = partial(cli.run, "prune", sqlite_path, "--idle-for", "0s", "--json")
        assert "--no-spare-interrupted" in expire().err
        assert thread_ids(saver) == ["asks", "breakpoint", "ended", "pinned"]
        assert expire("--no-spare-interrupted").json["thread_ids"] == ["asks", "breakpoint", "ended"]


def test_on_delete_gets_the_ids_again_if_it_fails(sqlite_path):
    def on_delete(deleted):
        calls.append(deleted)
        if len(calls) == 1:
            raise OSError

    with SQLSaver(sqlite_path) as saver:
        leave_waiting(saver)
    calls, moment = [], timedelta(milliseconds=1)
    with SQLSaver(sqlite_path, retention=Retention(idle_for=moment, every=moment, on_delete=on_delete)) as saver:
        saver.setup()
        wait_until(lambda: len(calls) == 2)
        assert (calls, thread_ids(saver)) == ([["ended"], ["ended", "failed"]], ["asks", "breakpoint", "pinned"])


def test_a_new_copy_of_an_old_thread_is_not_idle(database):
    with SQLSaver(database) as saver:
        put_old(saver, "old", 100)
        saver.copy_thread("old", "branch", at="old")
        assert saver.apply_retention(idle_for=timedelta(days=90)).thread_ids == ["old"]
        assert saver.get_thread("branch").run is None
        assert saver.apply_retention(idle_for=timedelta()).thread_ids == ["branch"]
        assert run_sql(database, "SELECT count(*) FROM compat_runs") == [(0,)]


def test_another_worker_reports_the_deletions_of_one_that_died(database, monkeypatch):
    calls, moment = [], timedelta(milliseconds=1)
    policy = Retention(idle_for=moment, every=moment, on_delete=calls.extend)
    with monkeypatch.context() as patch, SQLSaver(database, retention=policy) as saver:
        patch.setattr(automatic._Pass, "_report_deletions", lambda _: None)
        for name in "gone", "reused":
            put_old(saver, name, 1)
        wait_until(lambda: not thread_ids(saver))
    with SQLSaver(database) as saver:
        put_old(saver, "reused", -1)
    with SQLSaver(database, retention=policy) as saver:
        saver.setup()
        wait_until(
            lambda: not run_sql(database, "SELECT 1 FROM compat_thread_locks WHERE holder IN ('gone', 'reused')")
        )
    assert calls == ["gone"]


def test_a_running_thread_is_spared_until_the_command_stops_it(database):
    def reply(state):
        assert saver.apply_retention(idle_for=timedelta(), spare_interrupted=False).thread_ids == []
        assert cli.run("threads", database, "--count", "--run", "running").json == 1
        assert cli.run("stop", database, "t", "--json").json == {"stopped": True}

    with SQLSaver(database) as saver:
        graph = chain(MessagesState, reply=reply, after=lambda state: None).compile(saver)
        with pytest.raises(RunStoppedError):
            graph.invoke({"messages": ["hi"]}, thread("t"), durability="sync")
        assert (saver.get_thread("t").run, saver.count_threads(run="stopped")) == ("stopped", 1)
        assert "has no run" in cli.run("stop", database, "t").out
        assert saver.apply_retention(idle_for=timedelta()).thread_ids == ["t"]
