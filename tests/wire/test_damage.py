"""Damaged and too deeply nested bytes give one kind of error, never a crash or a partial value."""

import random
from contextlib import suppress

import msgpack
import pytest

from fixtures.python.tables import load_cell
from langgraph_compat.errors import DamagedDataError, SerializationError
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.records import Serialized
from langgraph_compat.wire.values import MAX_DEPTH
from tests.support.goldens import CURRENT, read_golden


def golden_checkpoint(release):
    row = read_golden(release, "sqlite", "chat")["rows"]["checkpoints"][-1]
    return Serialized(row["type"], load_cell(row["checkpoint"]))


CHECKPOINTS = {
    "msgpack": golden_checkpoint(CURRENT),
    "json": golden_checkpoint("langgraph-0.2.20"),
    "apart": sqlite_document.join_container(sqlite_document.split(golden_checkpoint(CURRENT))),
}


def nested_extensions(depth):
    data = b"\x01"
    for _ in range(depth):
        data = msgpack.packb(msgpack.ExtType(7, data))
    return Serialized("msgpack", data)


NESTINGS = {
    "lists": lambda depth: Serialized("msgpack", b"\x91" * depth + b"\x01"),
    "maps": lambda depth: Serialized("msgpack", b"\x81\xa1k" * depth + b"\x01"),
    "keys": lambda depth: Serialized("msgpack", b"\x81" * depth + b"\x01" * (depth + 1)),
    "extensions": nested_extensions,
    "json lists": lambda depth: Serialized("json", b"[" * depth + b"]" * depth),
    "json objects": lambda depth: Serialized("json", b'{"k":' * depth + b"1" + b"}" * depth),
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_a_checkpoint_cut_anywhere_is_refused(form):
    tag, data = CHECKPOINTS[form]
    for damaged in [*(data[:size] for size in range(len(data))), data + b"1"]:
        with pytest.raises(DamagedDataError, match="backup"):
            sqlite_document.split(Serialized(tag, damaged))


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_changed_bytes_are_refused_or_kept_exactly(form):
    tag, original = CHECKPOINTS[form]
    rng, refused, rounds = random.Random(1), 0, 1000
    for _ in range(rounds):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        stored = Serialized(tag, bytes(data))
        with suppress(DamagedDataError):
            assert codec.encode(codec.decode(stored)) == stored
        try:
            sqlite_document.split(stored)
        except DamagedDataError:
            refused += 1
    assert 0 < refused < rounds


@pytest.mark.parametrize("nesting", NESTINGS)
def test_nesting_is_read_up_to_the_limit(nesting):
    stored = NESTINGS[nesting](MAX_DEPTH)
    assert codec.dump(stored.tag, codec.load(stored)) == stored


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 5000])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_deeper_nesting_is_refused(nesting, depth):
    with pytest.raises(DamagedDataError, match="nested"):
        codec.decode(NESTINGS[nesting](depth))


@pytest.mark.parametrize(
    "data",
    [
        b"\xc1",
        b"\xa2\xff\xfe",
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xd4\x05\xc1",
        b"\xd4\xff\0",
    ],
    ids=["reserved byte", "bad text", "huge list", "huge map", "bad payload", "bad timestamp"],
)
def test_invalid_msgpack_is_refused(data):
    with pytest.raises(DamagedDataError, match="msgpack"):
        codec.load(Serialized("msgpack", data))


@pytest.mark.parametrize("tag", ["msgpack", "json"])
@pytest.mark.parametrize(
    "document",
    [[], "text", {"v": "4"}, {"channel_values": []}, {"channel_versions": 1}, {"versions_seen": {"a": 1}}],
)
def test_a_document_that_is_no_checkpoint_is_refused(tag, document):
    with pytest.raises(DamagedDataError):
        sqlite_document.split(codec.dump(tag, document))


@pytest.mark.parametrize(
    "stored", [Serialized("json", b'{"card": "4111 secret'), Serialized("msgpack", b"\xa7secret\xff")]
)
def test_an_error_does_not_quote_the_data(stored):
    with pytest.raises(DamagedDataError) as raised:
        codec.load(stored)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("value", [2**64, "\ud800", object()], ids=["integer", "surrogate", "object"])
def test_what_msgpack_cannot_hold_is_refused(value):
    with pytest.raises(SerializationError):
        codec.dump("msgpack", [value])
