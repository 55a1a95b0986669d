"""Strict reads, and keeping config keys out of stored metadata."""

import sys

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from fixtures.python.samples import samples
from fixtures.python.scenarios import encrypting, nested
from langgraph_compat import SQLSaver
from langgraph_compat.errors import SerializationError
from tests.support.savers import config, put, values_at
from tests.support.serializers import Order


class Customer(BaseModel):
    name: str


@pytest.mark.parametrize("serde", [lambda: None, encrypting])
def test_strict_reads_name_a_class_that_moved(database, layout, serde, monkeypatch):
    with (
        SQLSaver(database, layout=layout, serde=serde()) as lenient,
        SQLSaver(database, serde=serde(), strict=True) as strict,
    ):
        put(lenient, {"orders": [Order(Customer(name="Ada"))]})
        assert values_at(strict) == {"orders": [Order(Customer(name="Ada"))]}
        monkeypatch.delattr(sys.modules[__name__], "Customer")
        assert values_at(lenient) == {"orders": [Order({"name": "Ada"})]}
        with pytest.raises(SerializationError, match=r"test_privacy\.Customer in channel 'orders' of thread 't'"):
            values_at(strict)


def test_strict_reads_name_a_class_that_the_allowlist_blocks():
    with SQLSaver(":memory:", serde=JsonPlusSerializer(allowed_msgpack_modules=None), strict=True) as saver:
        saver.put_writes(put(saver, {}), [("orders", Order(1))], "task")
        with pytest.raises(SerializationError, match=r"serializers\.Order in channel 'orders'"):
            saver.get_tuple(config())


def test_strict_reads_accept_every_type_that_langgraph_rebuilds():
    with SQLSaver(":memory:", strict=True) as saver:
        put(saver, {"samples": samples()})
        assert values_at(saver)["samples"].keys() == samples().keys()


def test_excluded_keys_are_not_stored(database, layout):
    with SQLSaver(database, layout=layout, exclude_metadata=["api_key", "token"]) as saver:
        given = {"configurable": {"thread_id": "t", "api_key": "sk-1", "user": "ada"}, "metadata": {"token": "sk-2"}}
        nested(saver).invoke({"log": []}, given)
        stored = [found.metadata for found in saver.list(None)]
        assert "sk-" not in repr(stored)
        assert {metadata["user"] for metadata in stored} == {"ada"}
