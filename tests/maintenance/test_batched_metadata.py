"""A thread's own metadata while it is pruned or deleted in many batches."""

from datetime import timedelta

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.maintenance import batches
from langgraph_compat.thread import metadata
from tests.support.savers import config, put

ACTIONS = {
    "prune": lambda saver: saver.prune(["t"]),
    "delete": lambda saver: saver.delete_thread("t"),
    "erase": lambda saver: saver.erase_threads(metadata={"user_id": "ada"}, rewrite=False),
    "expire": lambda saver: saver.apply_retention(idle_for=timedelta(microseconds=1), spare_interrupted=False),
}


def fill(saver, users):
    latest = config()
    for number, user in enumerate(users):
        latest = put(saver, {"file": [str(number) * 2000]}, latest, {"user_id": user})


def after_each_batch(monkeypatch, action):
    write = batches.Pacer.write
    monkeypatch.setattr(batches, "MOST_BYTES", 10_000)
    monkeypatch.setattr(batches.Pacer, "write", lambda *args, **options: (write(*args, **options), action())[0])


@pytest.mark.parametrize("action", ACTIONS)
def test_the_whole_thread_is_not_read_again_for_each_batch(database, action, monkeypatch):
    reads, done, of_threads = [], [], metadata.of_threads
    with SQLSaver(database) as saver:
        fill(saver, ["ada"] * 60)
        after_each_batch(monkeypatch, lambda: done.append(1))
        monkeypatch.setattr(metadata, "of_threads", lambda *args, **kw: (reads.append(1), of_threads(*args, **kw))[1])
        ACTIONS[action](saver)
        assert len(list(saver.list(config()))) == (action == "prune")
    assert len(reads) <= 5 < 20 < len(done)


@pytest.mark.parametrize("last", ["ada", "bob"])
def test_the_owner_and_the_reviewer_are_known_after_each_batch(database, last, monkeypatch):
    owners = []
    with SQLSaver(database) as saver:
        fill(saver, ["ada"] * 3 + ["bob"] * 10 + [last] * 3)
        with monkeypatch.context() as patch:
            after_each_batch(patch, lambda: owners.append(saver.get_thread("t").metadata["user_id"]))
            saver.prune(["t"])
        assert len(owners) > 3
        assert set(owners) == {"ada"}
        assert saver.erase_threads(metadata={"user_id": "bob"}, others="erase", dry_run=True) == ["t"]


def test_an_erasure_stops_when_the_thread_is_given_to_somebody_else(database, monkeypatch):
    done = []

    def give_away():
        done.append(1)
        if len(done) == 5:
            saver.update_thread("t", metadata={"user_id": "bob"})

    with SQLSaver(database) as saver:
        fill(saver, ["ada"] * 30)
        after_each_batch(monkeypatch, give_away)
        assert saver.erase_threads(metadata={"user_id": "ada"}, rewrite=False) == []
        assert saver.get_thread("t").metadata == {"user_id": "bob"}
