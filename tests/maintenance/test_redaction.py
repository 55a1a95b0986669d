"""Secrets that an official saver stored are removed, and nothing else changes."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from fixtures.python.scenarios import encrypting, nested
from langgraph_compat import Sessions, SQLSaver
from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError
from langgraph_compat.sqlite import SqliteSaver
from langgraph_compat.types import Redacted
from tests.maintenance.test_erasure import occurrences
from tests.support import cli, official_saver, run_sql
from tests.support.graphs import delta_graph
from tests.support.savers import config, exact, put
from tests.support.serializers import stored_bytes

GIVEN = {"user_id": "42", "api_key": "swordfish-1", "page_token": "page-2", "door_code": "swordfish-2"}
OPTIONS = {"keep_metadata": ["page_token"], "exclude_metadata": ["door_code"]}


def given(thread_id):
    return {"configurable": {"thread_id": thread_id, **GIVEN}}


@pytest.mark.parametrize("serde", [None, encrypting()], ids=["plain", "encrypted"])
def test_stored_secrets_are_removed_with_no_key_and_threads_go_on(database, kind, serde):
    with official_saver(database, serde) as official, SQLSaver(database, **OPTIONS) as saver:
        nested(official).invoke({"log": []}, given("nested"))
        log = delta_graph(official).invoke({"log": ["one"]}, given("delta"))["log"]
        before = list(official.list(None))
        put(official, {}, config("clean"), {"user_id": "7"})
        expected = Redacted(2, {"api_key": len(before), "door_code": len(before)})
        assert saver.redact_metadata(dry_run=True) == expected and b"swordfish" in stored_bytes(database)
        assert asyncio.run(saver.aredact_metadata()) == expected
        assert b"swordfish" not in stored_bytes(database)
        assert kind == "postgres" or occurrences(database, "swordfish") == 0
        for old in before:
            new = official.get_tuple(old.config)
            assert (new.checkpoint, new.pending_writes) == (old.checkpoint, old.pending_writes)
            assert new.metadata.keys() - old.metadata.keys() == {"compat_kept_1"}
            assert {key for key in old.metadata if new.metadata.get(key) != old.metadata[key]} == expected.keys.keys()
        assert len(saver.list_threads(metadata={"api_key": "swordfish-1"})) == 2
        assert cli.run("redact", database, "--json").json == {"threads": 0, "keys": {}, "dry_run": False}
        assert delta_graph(official).invoke({"log": ["two"]}, config("delta"))["log"][: len(log) + 1] == [*log, "two"]


@pytest.mark.parametrize("chosen", ["compact", "js"])
def test_a_key_is_removed_in_each_layout(database, chosen):
    with SQLSaver(database, layout=chosen) as saver:
        state = nested(saver).invoke({"log": []}, given("t"))
        assert cli.run("redact", database, "--exclude-metadata", "door_code").status == 0
        assert b"swordfish" not in stored_bytes(database)
        assert (nested(saver).get_state(given("t")).values, saver.verify()) == (state, [])


def test_a_key_is_removed_from_a_session(database):
    with SQLSaver(database) as saver, SQLSaver(database, **OPTIONS) as stricter:
        Sessions(saver).save("s", {"n": 1}, {"door_code": "swordfish", "plan": "free"})
        assert stricter.redact_metadata().threads == 1 and b"swordfish" not in stored_bytes(database)
        assert (Sessions(saver).load("s"), Sessions(saver).get_metadata("s")["plan"]) == ({"n": 1}, "free")


def test_other_values_stay_exact(database, kind):
    others = {"big": 2**70 + 1, "text": "é'\"\\😀", "inner": {"list": [1, 1.5, None, True]}}
    others |= {"nan": float("nan")} if kind == "sqlite" else {}
    with official_saver(database) as official, SQLSaver(database) as saver:
        put(official, {}, metadata=others | {"api_key": "swordfish"})
        assert saver.redact_metadata() == Redacted(1, {"api_key": 1})
        stored = official.get_tuple(config()).metadata
        assert exact({key: stored[key] for key in others}) == exact(others)


def test_the_command_names_the_keys_and_never_their_values(database, kind):
    with official_saver(database) as official:
        put(official, {}, metadata=GIVEN)
    options = ["--keep-metadata", "page_token", "--exclude-metadata", "door_code"]
    planned = cli.run("redact", database, "--dry-run", *options)
    assert " ".join(planned.out.split()) == "Would redact 1 thread. KEY CHECKPOINTS api_key 1 door_code 1"
    assert b"swordfish" in stored_bytes(database)
    assert ("--reclaim" in cli.run("redact", database, *options).out) == (kind == "postgres")
    assert b"page-2" in stored_bytes(database) and b"swordfish" not in stored_bytes(database)


def test_postgres_keeps_no_secret_in_its_statistics_or_a_reclaimed_table(postgres_url):
    def holds(query):
        run_sql(postgres_url, "CHECKPOINT")
        return "swordfish" in repr(run_sql(postgres_url, query))

    statistics = "SELECT most_common_vals::text FROM pg_stats WHERE tablename = 'checkpoints'"
    file = "SELECT pg_read_binary_file(pg_relation_filepath('checkpoints'))"
    with official_saver(postgres_url) as official:
        for thread_id in "ab":
            put(official, {}, config(thread_id), {"api_key": "swordfish"})
    run_sql(postgres_url, "ANALYZE checkpoints")
    assert holds(statistics) and holds(file)
    assert cli.run("redact", postgres_url).status == 0 and not holds(statistics)
    assert cli.run("redact", postgres_url, "--reclaim").status == 0 and not holds(file)


def test_damaged_metadata_is_named_and_holds_up_no_other_row(database):
    with official_saver(database) as official, SQLSaver(database) as saver:
        for thread_id in "ab":
            put(official, {}, config(thread_id), {"api_key": "swordfish"})
        run_sql(database, "UPDATE checkpoints SET metadata = '[1]' WHERE thread_id = 'a'")
        with pytest.raises(DamagedDataError, match=r"thread 'a'.*may still hold a secret"):
            saver.redact_metadata()
    assert b"swordfish" not in stored_bytes(database)


def test_what_cannot_be_done_safely_changes_nothing(sqlite_path):
    with official_saver(sqlite_path) as official:
        put(official, {}, metadata={"step": 1, "api_key": "swordfish"})
    with SQLSaver(sqlite_path, exclude_metadata=["step"]) as saver, pytest.raises(InvalidInputError, match="'step'"):
        saver.redact_metadata()
    with closing(sqlite3.connect(sqlite_path, check_same_thread=False)) as connection:
        (saver := SqliteSaver(connection)).setup()
        connection.execute("BEGIN")
        with pytest.raises(RefusedError, match="inside a transaction"):
            saver.redact_metadata()
        connection.commit()
    assert b"swordfish" in stored_bytes(sqlite_path)
