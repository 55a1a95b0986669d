"""What the released code stored opens whole and can be continued, and the same calls store the same bytes."""

import gzip
import io
import json
from functools import cache, partial, partialmethod

import pytest
import zstandard
from langgraph.checkpoint.memory import InMemorySaver

from fixtures.python.scenarios import encrypting
from fixtures.released.threads import FOLDER, SESSION_PENDING, SESSION_STATE, THREADS, Thread, calls, make, write
from fixtures.sessions.generate import SAMPLES, STATE
from langgraph_compat import Sessions, SQLSaver, export_archive, import_archive, import_file
from tests.js.scenarios import SCENARIOS, uncrossed
from tests.js.sides import PythonSide
from tests.support import KINDS, ROOT, official_saver, run_sql
from tests.support.goldens import load, rows_of
from tests.support.savers import config, exact, put, values_at
from tests.support.tenants import with_path


@cache
def golden(kind):
    return json.loads((FOLDER / f"{kind}.json").read_text(encoding="utf-8"))


def golden_archive(kind):
    return gzip.decompress((FOLDER / f"{kind}.jsonl.gz").read_bytes())


def named(having):
    return [name for name, thread in THREADS.items() if getattr(thread, having)]


@pytest.fixture(params=["rows", *(f"archive of {kind}" for kind in KINDS)])
def restored(request, database, kind):
    if request.param == "rows":
        return load(database, golden(kind))
    import_archive(database, io.BytesIO(golden_archive(request.param.split()[-1])))
    return database


def opened(target, name):
    """With LangGraph's own cipher, as a user opens it."""
    return SQLSaver(target, layout=THREADS[name].layout, serde=encrypting() if THREADS[name].encrypted else None)


def test_the_goldens_hold_each_stored_form(kind):
    marks = ["compact-1", "compat_js", '"note-', "__python_task_id__", "__unplaced__|"] + {
        "postgres": ["compat-sealed-1:msgpack+aes", "compat_stowed_1"],
        "sqlite": ["compat-apart-1", '"order-', "__no_writes__"],
    }[kind]
    rows = golden(kind)["rows"]
    assert [mark for mark in marks if mark not in json.dumps(rows)] == []
    assert [mark for mark in (b"compact-bundle-1", b'"sealed"') if mark not in golden_archive(kind)] == []
    assert rows["compat_schema_version"] == [{"version_num": "0002"}]
    assert rows["compat_pieces"] and any(row["fork_seq"] for row in rows["compat_transcripts"])


def test_each_checkpoint_reads_as_it_was_put_and_takes_a_child(restored):
    for name in named("values"):
        *puts, (_, (_, writes, task_id, _)) = calls(name)[0]
        with opened(restored, name) as saver:
            listed = list(saver.list(config(name)))
            assert exact([[found.checkpoint, found.metadata] for found in reversed(listed)]) == exact(
                [arguments[1:3] for _, arguments in puts]
            ), name
            assert [found.parent_config for found in listed] == [listed[1].config, None], name
            assert listed[0].pending_writes == [(task_id, *one) for one in writes], name
            child = THREADS[name].values[-1] | {"added": ["new"]}
            put(saver, child, listed[0].config)
            assert values_at(saver, config(name)) == child, name
            assert [saver.get_tuple(found.config) for found in listed] == listed, name
            assert saver.verify([name]) == [], name


def seen(graph, name):
    """The thread's history, without the messages' random ids."""

    def plain(values):
        return {channel: [getattr(item, "content", item) for item in items] for channel, items in values.items()}

    return [(plain(state.values), state.next) for state in graph.get_state_history(config(name))]


def test_each_graph_goes_on_as_on_the_in_memory_saver(restored):
    for name in named("scenario"):
        scenario = THREADS[name].scenario
        scenario.start(reference := scenario.build(InMemorySaver()), config(name))
        with opened(restored, name) as saver:
            graph = scenario.build(saver)
            assert seen(graph, name) == seen(reference, name), name
            scenario.resume(graph, config(name))
            scenario.resume(reference, config(name))
            assert seen(graph, name) == seen(reference, name), name
            assert saver.verify([name]) == [], name


def test_each_js_thread_finishes(restored):
    for name in named("js"):
        scenario_name, done = THREADS[name].js
        scenario, (turns, _) = SCENARIOS[scenario_name], uncrossed(scenario_name, "python")
        with opened(restored, name) as saver:
            make(saver, calls(name)[1])
            side = PythonSide(saver, scenario.graph, name)
            assert side.state() == turns[done - 1].after, name
            assert [side.act(act) for act in scenario.acts[done:]] == [turn.outcome for turn in turns[done:]], name
            assert side.state() == turns[-1].after, name
            assert saver.verify([name]) == [], name


def test_the_session_loads_and_is_saved_again(restored, layout):
    with SQLSaver(restored, layout=layout) as saver:
        sessions = Sessions(saver)
        assert (sessions.load("session"), sessions.load_pending("session")) == (SESSION_STATE, SESSION_PENDING)
        sessions.save("session", SESSION_STATE | {"count": 3})
        assert sessions.load("session") == SESSION_STATE | {"count": 3}
        assert sessions.get_metadata("session")["name"] == "Golden"
        assert saver.verify(["session"]) == []


def test_the_database_verifies_clean_and_exports_the_golden_archive(database, kind):
    with SQLSaver(load(database, golden(kind)), serde=encrypting()) as saver:
        saver.setup()
        assert saver.verify([name for name in THREADS if name not in named("unplaced")]) == []
        assert [finding for finding in saver.verify() if finding.is_damage] == []
    export_archive(database, archive := io.BytesIO())
    assert archive.getvalue().splitlines() == golden_archive(kind).splitlines()


def test_the_same_calls_store_the_same_bytes(database, kind, make_database, monkeypatch):
    # The released code, which `write` also serves, has no such option and mixes plain and encrypted threads.
    mixing = partial(SQLSaver, require_encryption=False)
    monkeypatch.setattr("fixtures.released.threads.SQLSaver", mixing)
    monkeypatch.setattr(Thread, "open", partialmethod(Thread.open, saver_class=mixing))
    write(database, make_database("sqlite" if kind == "postgres" else "postgres"))
    tables = [table for table, rows in golden(kind)["rows"].items() if rows and "thread_id" in rows[0]]
    written = rows_of(database, tables)
    format_2 = json.loads((ROOT / "fixtures" / "compact" / f"calls-2-{kind}.json").read_text(encoding="utf-8"))
    for table in tables:
        for name in named("is_repeatable"):
            is_compact = THREADS[name].layout == "compact"
            # Another release of Zstandard may compress differently. A piece's id still pins its content.
            is_other_zstd = is_compact and format_2["zstd"] != list(zstandard.ZSTD_VERSION)
            ours, pinned = (
                [
                    without_frames(row) if is_other_zstd else row
                    for row in rows.get(table, ())
                    if row["thread_id"] == name
                ]
                for rows in (written, (format_2 if is_compact else golden(kind))["rows"])
            )
            assert exact(ours) == exact(pinned), (name, table)


def without_frames(row):
    return {column: cell for column, cell in row.items() if column not in ("data", "blob", "value", "checkpoint")}


def stored_values(rows, thread_id):
    """A thread's channel values on Postgres, where they are apart from the checkpoint's random id."""
    blobs = [row for row in rows["checkpoint_blobs"] if row["thread_id"] == thread_id]
    documents = [row["checkpoint"]["jsonb"] for row in rows["checkpoints"] if row["thread_id"] == thread_id]
    inline = [json.dumps(document["channel_values"]) for document in documents]
    return sorted(inline) + sorted((row["channel"], row["type"], row["blob"]["bytes"]) for row in blobs)


def restore_sessions(target, kind):
    rows = json.loads((ROOT / "fixtures" / "sessions" / f"format-1-{kind}.json").read_text(encoding="utf-8"))
    with official_saver(target):
        load(target, {"schema": {}, "rows": rows})
    return rows


def test_golden_sessions_and_imported_files_verify_clean_and_take_a_child(database, kind, layout):
    restore_sessions(database, kind)
    with SQLSaver(database, layout=layout) as saver:
        for name in ["session", *(sample.stem for sample in SAMPLES)]:
            assert saver.verify([name]) == [], name
            latest = saver.get_tuple(config(name))
            put(saver, child := latest.checkpoint["channel_values"] | {"added": ["new"]}, latest.config)
            assert values_at(saver, config(name)) == child, name
            assert saver.get_tuple(latest.config) == latest, name
            assert saver.verify([name]) == [], name


def test_a_session_and_imported_files_store_the_goldens_values(make_database):
    released = restore_sessions(make_database("postgres"), "postgres")
    with SQLSaver(target := make_database("postgres"), layout="python") as saver:
        for sample in SAMPLES:
            import_file(saver, sample, thread_id=sample.stem)
        Sessions(saver).save("session", {"messages": STATE["messages"], "removed": [1]})
        Sessions(saver).save("session", STATE)
    written = rows_of(target)
    for name in ["session", *(sample.stem for sample in SAMPLES)]:
        assert stored_values(written, name) == stored_values(released, name) != [], name


def test_pieces_that_were_left_in_another_schema_come_home(postgres_url):
    load(postgres_url, golden("postgres"))
    run_sql(postgres_url, "CREATE SCHEMA a")
    for table in "checkpoints", "checkpoint_blobs", "checkpoint_writes", "checkpoint_migrations":
        run_sql(postgres_url, f"ALTER TABLE {table} SET SCHEMA a")
    with SQLSaver(with_path(postgres_url, "a,public")) as saver:
        assert values_at(saver, config("compact")) == THREADS["compact"].values[-1]
        run_sql(postgres_url, "DELETE FROM public.compat_pieces")
        assert saver.verify(["compact", "compact-chat", "compact-delta"]) == []
