"""Finding threads by the metadata of any of their root checkpoints."""

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.thread import catalog
from tests.support import official_saver
from tests.support.savers import config, put

LONG = "é" * 3000
VALUES = {"text": "12", "number": 12, "float": 12.0, "flag": True, "one": 1, "long": LONG, "longer": LONG + "!"}


def test_any_root_checkpoint_counts_and_types_are_kept_apart(database):
    with SQLSaver(database) as saver:
        for name, value in VALUES.items():
            put(saver, {}, put(saver, {}, config(name), {"user": value, "it's": [name, 0]}))
        put(saver, {}, config("subgraph", "inner"), {"user": "12"})

        def found(wanted, among=None):
            return saver._compat.db.read(lambda conn: catalog.threads_with_metadata(conn, wanted, among))

        assert found({"user": "12"}) == found(catalog.parse_metadata(['user="12"'])) == {"text"}
        assert found({"user": 12}) == found({"user": 12.0}) == {"number", "float"}
        assert found(catalog.parse_metadata(["user=12"])) == {"text", "number", "float"}
        assert found(catalog.parse_metadata(["user=12"]), ["text", "one"]) == {"text"}
        assert (found({"user": True}), found({"user": 1}), found({"user": LONG})) == ({"flag"}, {"one"}, {"long"})
        assert found({"user": 12, "it's": ["float"]}) == {"float"}
        assert found({"user": None}) == found({"absent": 1}) == set()


def test_metadata_that_sqlite_cannot_parse_is_still_found(sqlite_path):
    with official_saver(sqlite_path) as official:
        for name in "ab":
            put(official, {}, config(name), {"user": name, "score": float("nan")})
    with SQLSaver(sqlite_path) as saver:
        assert saver._compat.db.read(lambda conn: catalog.threads_with_metadata(conn, {"user": "a"})) == {"a"}


@pytest.mark.parametrize("pairs", [["user"], ["a=1", "a=2"], ["a=\0"]])
def test_an_unclear_filter_is_refused(pairs):
    with pytest.raises(InvalidInputError, match="KEY=VALUE"):
        catalog.parse_metadata(pairs)
