"""Clean-up costs what it removes: bounded transactions, and each piece read once."""

from itertools import pairwise

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.db import piece_queries
from langgraph_compat.maintenance import batches
from tests.support.archives import exported
from tests.support.graphs import prose
from tests.support.savers import config, put, put_arguments, values_at


def grow(saver, steps, value):
    latest = config()
    for step in range(steps):
        latest = put(saver, {"log": value(step)}, latest)
    return latest


def unrelated(step):
    return [prose(f"{step} {n}") for n in range(10)]


@pytest.mark.parametrize("strategy", ["keep_latest", "delete"])
def test_no_transaction_deletes_more_than_its_budget(saver, database, strategy, monkeypatch):
    def measured(*arguments, **options):
        result = write(*arguments, **options)
        sizes.append(observer.stats().bytes)
        return result

    grow(saver, 24, unrelated)
    with SQLSaver(database) as observer:
        write, sizes = batches.Pacer.write, [observer.stats().bytes]
        monkeypatch.setattr(batches, "MOST_BYTES", 50_000)
        monkeypatch.setattr(batches.Pacer, "write", measured)
        saver.prune(["t"], strategy=strategy)
    assert sizes[0] > 120_000 and sizes[-1] < (1 if strategy == "delete" else 15_000)
    assert max(before - after for before, after in pairwise(sizes)) <= 50_000
    assert saver.verify() == []


def test_what_comes_back_into_use_after_the_plan_stays(saver, database, monkeypatch):
    def late(*arguments):
        monkeypatch.undo()
        _, checkpoint, metadata, _ = put_arguments({"log": unrelated(0)})
        saver.put(latest, checkpoint | {"channel_versions": first.checkpoint["channel_versions"]}, metadata, {})
        return write(*arguments)

    latest, write = grow(saver, 3, unrelated), batches.Pacer.write
    first = list(saver.list(config()))[-1]
    monkeypatch.setattr(batches.Pacer, "write", late)
    saver.prune(["t"])
    with SQLSaver(database) as fresh:
        assert len(list(fresh.list(config()))) == 2
        assert values_at(fresh) == {"log": unrelated(0)}
        assert fresh.verify() == []


@pytest.mark.parametrize("operation", ["verify", "prune", "export"])
def test_a_growing_compact_thread_has_each_piece_fetched_a_few_times(sqlite_path, operation, monkeypatch):
    def counting(*arguments):
        found = fetch(*arguments)
        fetched.extend(map(len, found.values()))
        return found

    texts, fetch, fetched = [prose(n, 600) for n in range(200)], piece_queries.fetch, []
    with SQLSaver(sqlite_path, layout="compact") as saver:
        grow(saver, 200, lambda step: texts[: step + 1])
        size = saver.stats().bytes
        monkeypatch.setattr(piece_queries, "fetch", counting)
        match operation:
            case "verify":
                assert saver.verify() == []
            case "prune":
                saver.prune(["t"])
            case "export":
                exported(sqlite_path, shared=True)
    # Putting every value together would fetch about 100 times the stored bytes.
    assert 0 < sum(fetched) < 12 * size
