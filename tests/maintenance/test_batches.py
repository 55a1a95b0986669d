"""Clean-up costs what it removes: bounded transactions, and each piece read once."""

import json
from contextlib import suppress
from itertools import pairwise

import pytest

from fixtures.compact.generate import FOLDER
from fixtures.python.tables import load_rows
from langgraph_compat import SQLSaver
from langgraph_compat.db import piece_queries
from langgraph_compat.maintenance import batches
from tests.support import connect, run_sql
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


def stop_once_a_piece_is_gone(saver, database, monkeypatch, thread_id="t"):
    """Prune in the smallest batches, and stop as a kill would."""

    def until_then(*arguments, **options):
        if run_sql(database, count) != before:
            raise KeyboardInterrupt
        return write(*arguments, **options)

    count = "SELECT count(*) FROM compat_pieces"
    write, before = batches.Pacer.write, run_sql(database, count)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(batches, "MOST_BYTES", 8)
        patch.setattr(batches.Pacer, "write", until_then)
        saver.prune([thread_id])
    assert run_sql(database, count) < before


def test_a_writer_that_remembers_a_half_pruned_value_stores_it_whole(database, monkeypatch):
    pages = [prose(n, 600) for n in range(60)]
    with SQLSaver(database, layout="compact") as writer, SQLSaver(database, layout="compact") as other:
        latest = put(writer, {"pages": pages}, put(other, {"pages": []}))
        for _ in range(2):
            latest = put(other, {"pages": []}, latest)
        stop_once_a_piece_is_gone(other, database, monkeypatch)
        put(writer, {"pages": pages}, latest)
        assert values_at(other) == {"pages": pages}


def test_the_unused_pieces_of_format_1_go_together(kind, database, monkeypatch):
    """Release 0.1.0 also takes a tree's top for all of it, and may still be writing."""
    with SQLSaver(database) as saver:
        saver.setup()
        with connect(database) as connection:
            for table, rows in json.loads((FOLDER / f"format-1-{kind}.json").read_text()).items():
                load_rows(connection, table, rows)
        latest = saver.get_tuple(config("plain")).config
        for _ in range(2):
            latest = put(saver, {"pages": []}, latest)
        stop_once_a_piece_is_gone(saver, database, monkeypatch, "plain")
    assert run_sql(database, "SELECT count(*) FROM compat_pieces WHERE thread_id = 'plain'") == [(0,)]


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
