"""The names and types of the public API."""

import importlib
import inspect
import io
import logging
import pickle
import sqlite3
from contextlib import closing
from typing import Any

import psycopg
import pytest

import langgraph_compat
from langgraph_compat import Sessions, SQLSaver, errors, types
from langgraph_compat.postgres import PostgresSaver
from langgraph_compat.sqlite import SqliteSaver

MODULES = ["langgraph_compat", *(f"langgraph_compat.{name}" for name in ("errors", "postgres", "sqlite"))]


def test_the_drop_in_classes_keep_the_official_attributes(postgres_url):
    with closing(sqlite3.connect(":memory:")) as connection:
        assert SqliteSaver(connection).conn is connection
    with psycopg.connect(postgres_url) as connection:
        saver = PostgresSaver(connection)
        assert (saver.conn, saver.pipe) == (connection, None)


def public_callables():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if inspect.isfunction(value := getattr(module, name)):
                yield value
            elif not issubclass(value, Exception):
                members = inspect.getmembers(value, inspect.isroutine)
                yield from (member for name, member in members if name == "__init__" or name[0] != "_")


def test_no_public_argument_is_any():
    untyped = {
        (function.__qualname__, name)
        for function in map(inspect.unwrap, public_callables())
        if function.__module__.startswith("langgraph_compat")
        for name, annotation in inspect.get_annotations(function).items()
        if name != "return" and annotation in (Any, "Any", object, "object")
    }
    assert untyped == set()


def test_results_are_of_the_public_types(sqlite_path):
    with SQLSaver(":memory:") as saver:
        Sessions(saver).save("s", {"messages": []})
        stats = saver.stats()
        assert type(stats) is types.Stats
        assert type(stats.largest_threads[0]) is types.ThreadSize
        assert type(saver.list_threads()[0]) is types.ThreadInfo
        assert type(saver.apply_retention(keep_last=1)) is types.Removed
        assert type(langgraph_compat.copy_threads(saver, sqlite_path)) is types.TransferReport
        assert type(langgraph_compat.export_archive(saver, io.BytesIO())) is types.ExportReport
    assert {*langgraph_compat.__all__, "types", "errors"} <= {*dir(langgraph_compat)}
    assert errors.RefusedError("no copy raised it").report is None
    assert pickle.loads(pickle.dumps(errors.TranscriptConflictError("text"))).args == ("text",)


def test_an_option_has_one_name_on_every_transfer_function(postgres_url, sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        for name in "ab":
            Sessions(saver).save(name, {"messages": [{"role": "user", "content": name}]})
    chosen, hints = {"thread_ids": ["a"]}, {"graph": langgraph_compat.Hints}
    assert langgraph_compat.copy_threads(sqlite_path, postgres_url, schema="one", **chosen, **hints).written == 1
    assert langgraph_compat.copy_threads(postgres_url, postgres_url, source_schema="one", target_schema="two").written
    archive = io.BytesIO()
    assert langgraph_compat.export_archive(postgres_url, archive, schema="two", **chosen).threads == 1
    archive.seek(0)
    assert langgraph_compat.import_archive(postgres_url, archive, schema="three", **chosen, **hints).written == 1
    langgraph_compat.export_file(
        postgres_url, file := io.BytesIO(), format="agent-state", schema="three", thread_id="a"
    )
    file.seek(0)
    langgraph_compat.import_file(postgres_url, file, schema="four", thread_id="c")
    assert langgraph_compat.summarize(postgres_url, "c", schema="four")["original_objective"] == "a"
    with pytest.raises(errors.InvalidInputError, match="Give either `schema`"):
        langgraph_compat.copy_threads(postgres_url, postgres_url, schema="one", target_schema="two")
    with pytest.raises(errors.InvalidInputError, match="SQLite has none"):
        langgraph_compat.copy_threads(sqlite_path, ":memory:", schema="one")


def test_statements_are_logged_without_their_values(saver, caplog):
    with caplog.at_level(logging.DEBUG, "langgraph_compat.sql"):
        saver.get_tuple({"configurable": {"thread_id": "secret"}})
        saver.put_writes({"configurable": {"thread_id": "secret", "checkpoint_id": "1"}}, [("said", "secret")], "task")
    assert "checkpoints" in caplog.text
    assert any("INSERT INTO" in line and "task_id" in line for line in caplog.messages)
    assert "secret" not in caplog.text
