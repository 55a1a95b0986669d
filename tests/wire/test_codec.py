"""The codec against what LangGraph really writes: goldens, and generated values."""

import datetime as dt
import subprocess
import sys

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef

from fixtures.python.samples import Order, Parcel
from fixtures.python.tables import load_cell
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.records import Checkpoint, Serialized
from langgraph_compat.wire.values import Code, Ext, Opaque, Pairs, RawExt
from tests.support import KINDS
from tests.support.goldens import CURRENT, RELEASES, goldens

SERDE = jsonplus.JsonPlusSerializer(allowed_msgpack_modules=True)

integers = st.integers(-(2**63), 2**64 - 1)
scalars = st.none() | st.booleans() | integers | st.floats() | st.text() | st.binary()
objects = st.uuids() | st.datetimes() | st.decimals() | st.timedeltas() | st.frozensets(integers)
keys = st.text() | integers | st.booleans() | st.binary() | st.tuples(integers, st.text()) | st.uuids()
values = st.recursive(
    scalars | objects,
    lambda inner: (
        st.lists(inner, max_size=20) | st.dictionaries(keys, inner, max_size=4) | st.builds(Parcel, st.text(), inner)
    ),
    max_leaves=20,
)


def written(value):
    return Serialized(*SERDE.dumps_typed(value))


def stored_values(release, kind, columns=("blob", "value", "checkpoint")):
    return [
        Serialized(row["type"], load_cell(row[column]))
        for golden in goldens(release, kind).values()
        for rows in golden["rows"].values()
        for row in rows
        for column in columns
        if "bytes" in (row.get(column) or {})
    ]


def codes_in(value):
    match value:
        case Ext(code, payload):
            return {code} | codes_in(payload)
        case list() | tuple():
            return set().union(*map(codes_in, value))
        case dict():
            return codes_in(list(value.values()))
    return set()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("release", RELEASES)
def test_every_golden_value_encodes_to_its_own_bytes(release, kind):
    found = stored_values(release, kind)
    assert len(found) > 30
    for stored in found:
        assert codec.encode(codec.decode(stored)) == stored
        # `decode` keeps the original spelling as a fallback, so only this shows that values are understood.
        again = codec.dump(stored.tag, codec.load(stored))
        if stored.tag == "json":
            assert codec.load(again) == codec.load(stored)
        else:
            assert again == stored


def test_goldens_cover_every_tag_and_extension_code():
    found = stored_values(CURRENT, "postgres")
    assert {value.tag for value in found} >= {
        "null",
        "bytes",
        "bytearray",
        "msgpack",
        "pickle",
        "msgpack+aes",
    }
    # No official SQL saver stores transcripts.
    assert codes_in([codec.load(value) for value in found]) == set(Code) - {Code.TRANSCRIPT_REF}


def test_the_codes_are_those_of_the_installed_langgraph():
    assert {code for name, code in vars(jsonplus).items() if name.startswith("EXT_")} == set(Code)


@pytest.mark.parametrize("release", RELEASES)
def test_a_golden_checkpoint_splits_and_joins_unchanged(release):
    readable = [one for one in stored_values(release, "sqlite", ["checkpoint"]) if "+" not in one.tag]
    assert len(readable) > 15
    for stored in readable:
        checkpoint = sqlite_document.split(stored)
        if stored.tag == "pickle":
            assert checkpoint is stored
        elif stored.tag == "json":
            assert codec.load(sqlite_document.join(checkpoint, js=True)) == codec.load(stored)
        else:
            assert sqlite_document.join(checkpoint) == stored
            assert sqlite_document.split(sqlite_document.join_container(checkpoint)) == checkpoint


@settings(max_examples=200)
@given(values)
def test_generated_values_encode_to_langgraphs_bytes(value):
    stored = written(value)
    assert codec.dump(stored.tag, codec.load(stored)) == stored


@settings(max_examples=60)
@given(st.dictionaries(st.text(), values, max_size=4), scalars)
def test_each_split_value_is_what_langgraph_writes_for_it(channels, unknown):
    stored = written({"v": 4, "id": "1", "channel_values": channels, "from_the_future": [unknown]})
    checkpoint = sqlite_document.split(stored)
    assert checkpoint.channel_values == {name: written(value) for name, value in channels.items()}
    assert sqlite_document.join(checkpoint) == stored


@pytest.mark.parametrize(
    ("value", "inert"),
    [
        (dt.date(2024, 2, 29), Ext(Code.POSITIONAL, ["datetime", "date", [2024, 2, 29]])),
        ({(1, 2): "a"}, Pairs([([1, 2], "a")])),
        (_DeltaSnapshot([1]), Ext(Code.DELTA_SNAPSHOT, [1])),
        (_TranscriptRef("t", 3), Ext(Code.TRANSCRIPT_REF, ["t", 3])),
        (bytearray(b"a"), b"a"),
    ],
)
def test_inert_forms(value, inert):
    assert codec.load(written(value)) == inert
    assert codec.dump(written(value).tag, inert) == written(value)


def test_an_extension_names_its_class_without_building_it():
    inert = codec.load(written(Order(item="tea", placed=dt.date(2024, 1, 1))))
    assert inert.class_path == ("fixtures.python.samples", "Order")
    assert inert.payload[2]["item"] == "tea"


@pytest.mark.parametrize("size", [0, 1, 9, 300, 70_000])
def test_markers_are_recognised_at_every_size(size):
    assert codec.is_delta_snapshot(written(_DeltaSnapshot("x" * size)))
    assert not codec.is_delta_snapshot(written("x" * size))
    assert codec.transcript_ref(written(_TranscriptRef("x" * size, 7))) == ("x" * size, 7)
    assert codec.transcript_ref(written(_DeltaSnapshot(["x" * size, 7]))) is None


@pytest.mark.parametrize("tag", ["pickle", "msgpack+aes", "from-the-future", ""])
def test_unknown_tags_pass_through(tag):
    stored = Serialized(tag, b"\xc1 not msgpack")
    assert codec.load(stored) == Opaque(stored.data)
    assert codec.encode(codec.decode(stored)) == stored
    checkpoint = Checkpoint({"v": 4, "id": "1", "channel_values": None}, {"value": stored})
    assert sqlite_document.split(sqlite_document.join(checkpoint)) == checkpoint


def test_unknown_extension_codes_pass_through():
    stored = Serialized("msgpack", msgpack.packb([msgpack.ExtType(99, b"\xc1\xc1")]))
    assert codec.load(stored) == [RawExt(99, b"\xc1\xc1")]
    assert codec.dump("msgpack", codec.load(stored)) == stored


@pytest.mark.parametrize(
    "stored",
    [
        Serialized("msgpack", b"\xcd\x00\x01"),
        Serialized("msgpack", b"\xca\x3f\x80\x00\x00"),
        Serialized("msgpack", b"\x82\xa1a\x01\xa1a\x02"),
        Serialized("json", b'{"a": 1.50, "b": NaN, "c": 123456789012345678901234567890, "d": "\\ud800"}'),
    ],
    ids=["wide integer", "single float", "repeated key", "spaced json"],
)
def test_another_writers_spelling_is_kept(stored):
    assert codec.encode(codec.decode(stored)) == stored


def test_wire_imports_neither_langgraph_nor_a_database():
    # The package's own `__init__` offers the saver, so a bare stand-in takes its place.
    program = """
import importlib, importlib.util, pkgutil, sys
spec = importlib.util.find_spec("langgraph_compat")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from langgraph_compat import wire
for module in pkgutil.walk_packages(wire.__path__, "langgraph_compat.wire."):
    importlib.import_module(module.name)
print(*{name.split(".")[0] for name in sys.modules})
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "msgpack" in loaded
    assert not loaded & {"langgraph", "langchain_core", "pydantic", "sqlalchemy", "psycopg", "sqlite3"}


def test_nan_in_a_whole_json_checkpoint_survives_splitting_and_joining():
    stored = Serialized("json", b'{"v":1,"channel_values":{"x":[NaN,-Infinity]}}')
    assert sqlite_document.split(stored).channel_values == {"x": Serialized("json", b"[NaN,-Infinity]")}
    assert sqlite_document.join(sqlite_document.split(stored), js=True) == stored
