"""A program written against the released API keeps working."""

import json
import sqlite3
from contextlib import closing

import psycopg
import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.postgres import PostgresSaver
from langgraph_compat.sqlite import SqliteSaver
from tests.support import ROOT
from tests.support.public_api import breaks, describe

RELEASED = json.loads((ROOT / "fixtures" / "released" / "api.json").read_text(encoding="utf-8"))


def test_nothing_released_is_removed_or_changed():
    assert breaks(RELEASED, describe()) == []


def test_the_drop_in_classes_keep_the_official_attributes(postgres_url):
    with closing(sqlite3.connect(":memory:")) as connection:
        assert SqliteSaver(connection).conn is connection
    with psycopg.connect(postgres_url) as connection:
        saver = PostgresSaver(connection)
        assert (saver.conn, saver.pipe) == (connection, None)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (lambda self, thread_ids, *, strategy="keep_latest", new=None: None, None),
        (lambda self, thread_ids=(), strategy="keep_latest": None, None),
        (lambda self, thread_ids: None, "strategy: removed"),
        (lambda self, threads, *, strategy="keep_latest": None, "thread_ids: removed"),
        (lambda self, thread_ids, *, strategy="delete": None, "strategy: default was"),
        (lambda self, thread_ids, *, strategy: None, "strategy: default was"),
        (lambda self, *, thread_ids, strategy="keep_latest": None, "thread_ids: position was"),
        (lambda self, thread_ids, /, *, strategy="keep_latest": None, "thread_ids: keyword was"),
        (lambda self, thread_ids, *, strategy="keep_latest", new: None, "new: new and required"),
    ],
)
def test_only_an_incompatible_signature_is_a_break(monkeypatch, method, expected):
    monkeypatch.setattr(SQLSaver, "prune", method)
    found = breaks(RELEASED, describe())
    assert found[0].startswith(f"SQLSaver.prune takes {expected}") if expected else found == []


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("errors.InvalidInputError", {"bases": ["CompatError", "Exception", "BaseException"]}),
        ("SQLSaver.aput", {"coroutine": False}),
        ("langgraph-compat copy takes --layout", {"choices": ["python"]}),
        ("langgraph-compat copy takes --replace", {"default": "True"}),
        ("SQLSaver.stats().largest_threads.bytes", None),
        ("copy_threads().interrupts.old_id", None),
    ],
)
def test_a_changed_error_field_or_flag_is_a_break(name, change):
    current = RELEASED | {name: RELEASED[name] | (change or {})}
    if change is None:
        del current[name]
    assert [found.partition(":")[0] for found in breaks(RELEASED, current)] == [name]
