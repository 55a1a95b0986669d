"""Each clean-up removes the pieces and transcripts that others' deletes leave behind, and nothing that is in use."""

import threading
from datetime import timedelta

import pytest
from langgraph.checkpoint.base import empty_checkpoint

from langgraph_compat import Retention, SQLSaver
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.maintenance import automatic, batches, orphans
from tests.support import cli, goldens, official_saver, run_sql
from tests.support.graphs import delta_graph, log_graph, prose, states, talk, transcript_graph
from tests.support.savers import config, put, values_at

EXTRA = ["compat_pieces", "compat_transcripts", "compat_transcript_entries"]


def extra_rows(database, thread_id):
    return sum(run_sql(database, f"SELECT count(*) FROM {t} WHERE thread_id = '{thread_id}'")[0][0] for t in EXTRA)


def delete(database, thread_id):
    with official_saver(database) as official:
        official.delete_thread(thread_id)


def one_pass(database):
    """What the background thread does, without waiting for it."""
    with SQLSaver(database, layout="compact") as saver:
        worker, db = automatic.RetentionWorker(Retention(idle_for=timedelta(days=9))), saver._compat.db
        worker.serializer = saver._compat.serializer
        run_sql(database, "UPDATE compat_thread_locks SET expires_at = 0")
        automatic._Pass(worker, db.in_background(None, threading.Event())).run_if_due()


CLEAN_UPS = {
    "keep_last": lambda saver, _: saver.apply_retention(keep_last=100),
    "idle_for": lambda saver, _: saver.apply_retention(idle_for=timedelta(days=9), metadata={"plan": "free"}),
    "erase": lambda saver, _: saver.erase_threads(metadata={"user_id": "42"}),
    "reclaim": lambda saver, _: saver.reclaim_space(),
    "command": lambda _, database: cli.run("prune", database, "--keep-last", "100"),
    "background": lambda _, database: one_pass(database),
}


@pytest.mark.parametrize("clean_up", CLEAN_UPS)
def test_each_clean_up_removes_them(database, clean_up):
    with SQLSaver(database, layout="compact") as saver:
        graph = log_graph(saver)
        for name in "gone", "used again", "live":
            graph.invoke({"log": [prose(1, 900)]}, config(name))
        talk(transcript_graph(saver), 1, "transcript")
        CLEAN_UPS[clean_up](saver, database)
        for name in "gone", "used again", "transcript":
            delete(database, name)
        graph.invoke({"log": [prose(2, 900)]}, config("used again"))
        before = {name: states(graph, config(name)) for name in ("used again", "live")}
        assert len(saver.verify()) == 3
        CLEAN_UPS[clean_up](saver, database)
        assert (saver.verify(), extra_rows(database, "gone"), extra_rows(database, "transcript")) == ([], 0, 0)
        # This saver still has the removed pieces in its cache.
        again = graph.invoke({"log": [prose(1, 900)]}, config("gone"))
    with SQLSaver(database) as other:
        assert {name: states(log_graph(other), config(name)) for name in before} == before
        assert log_graph(other).get_state(config("gone")).values == again


def test_a_dry_run_counts_them_and_batches_remove_them(database, monkeypatch):
    with SQLSaver(database, layout="compact") as saver:
        put(saver, {"text": [prose(n, 900) for n in range(20)]})
        delete(database, "t")
        rows, planned = goldens.rows_of(database), saver.apply_retention(keep_last=1, dry_run=True)
        assert (goldens.rows_of(database), planned.bytes) == (rows, saver.stats().bytes)
        monkeypatch.setattr(batches, "MOST_BYTES", 30_000)
        assert (saver.apply_retention(keep_last=1), extra_rows(database, "t")) == (planned, 0)


@pytest.mark.parametrize("kept", [0, 3])
def test_after_a_delete_from_the_checkpoints_table_alone(database, monkeypatch, kept):
    with SQLSaver(database, layout="compact") as saver:
        graph = log_graph(saver)
        graph.invoke({"log": [prose(1, 900)]}, config())
        first, rows = states(graph, config()), extra_rows(database, "t")
        graph.invoke({"log": [prose(2, 900)]}, config())
        run_sql(database, f"DELETE FROM checkpoints WHERE checkpoint_id > '{max(first) if kept else ''}'")
        monkeypatch.setattr(orphans, "LONGEST_WAIT", 0)
        saver.reclaim_space()
        assert extra_rows(database, "t") == (rows if kept else 0)
        assert (states(graph, config()), saver.verify()) == (first if kept else {}, [])


def test_pieces_that_came_before_their_checkpoint_stay(database):
    with SQLSaver(database, layout="compact") as saver:
        checkpoint, value = empty_checkpoint(), [prose(1, 900)]
        saver.put_writes(config(checkpoint_id=checkpoint["id"]), [("log", value)], "task")
        saver.reclaim_space()
        saver.put(config(), checkpoint, {}, {})
    with SQLSaver(database) as other:
        assert other.get_tuple(config()).pending_writes == [("task", "log", value)]


def test_the_pieces_of_a_value_without_a_version_stay(database):
    with SQLSaver(database, layout="compact") as saver:
        values = {"text": [prose(1, 900)]}
        saver.put(put(saver, {"n": 1}), empty_checkpoint() | {"channel_values": values}, {}, {})
        saver.apply_retention(keep_last=1)
    with SQLSaver(database) as other:
        assert values_at(other) == values


def test_clean_ups_beside_a_writer_whose_thread_is_deleted_again_and_again(database):
    stop = threading.Event()
    with SQLSaver(database, layout="compact") as saver, SQLSaver(database) as cleaner:

        def clean():
            while not stop.is_set():
                cleaner.apply_retention(keep_last=1000)

        cleaner.setup()
        (worker := threading.Thread(target=clean)).start()
        try:
            for _ in range(8):
                after = delta_graph(saver, 2).invoke({"log": [prose(1, 900)]}, config())
                assert delta_graph(cleaner, 2).get_state(config()).values == after
                delete(database, "t")
        finally:
            stop.set()
            worker.join()


def test_a_damaged_thread_holds_up_no_other(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        for name in "ab":
            talk(log_graph(saver), 1, name)
        run_sql(sqlite_path, "UPDATE checkpoints SET checkpoint = x'81' WHERE thread_id = 'a'")
        with pytest.raises(DamagedDataError, match="Thread 'a' was left as it is"):
            saver.apply_retention(keep_last=1)
        assert len(list(saver.list(config("b")))) == 1
