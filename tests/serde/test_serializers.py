"""The user's serializer decides what is stored and what may be rebuilt."""

import datetime as dt
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.python.samples import Order
from fixtures.python.scenarios import encrypting
from langgraph_compat import SQLSaver
from langgraph_compat.errors import CompatError
from tests.support import KINDS, ROOT, official_saver
from tests.support.savers import LAYOUTS, config, exact, put, values_at
from tests.support.serializers import SECRETS, PickleSerializer, ReversingSerializer, stored_bytes

ORDER = Order(item="tea", placed=dt.date(2024, 1, 1))
ORDERS = {"one": ORDER, "many": [ORDER] * 500}
AS_DICTS = {"one": ORDER.model_dump(), "many": [ORDER.model_dump()] * 500}


def store_secrets(saver):
    where = put(saver, SECRETS)
    saver.put_writes(where, list(SECRETS.items()), "task")


def test_encryption_leaves_no_value_readable(kind, layout, make_database):
    needles = b"swordfish", b"4111111111111111", (4111111111111111).to_bytes(8)
    with SQLSaver(control := make_database(kind), layout=layout) as saver:
        store_secrets(saver)
    assert sum(needle in stored_bytes(control) for needle in needles) >= 2

    with SQLSaver(database := make_database(kind), layout=layout, serde=encrypting()) as saver:
        store_secrets(saver)
        assert values_at(saver) == SECRETS
    assert not any(needle in stored_bytes(database) for needle in needles)
    if kind == "sqlite":
        assert not any(needle in Path(database).read_bytes() for needle in needles)
    if layout == "python":
        with official_saver(database, encrypting()) as official:
            assert values_at(official) == SECRETS


def test_a_missing_or_wrong_key_is_an_error(database, layout):
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver:
        store_secrets(saver)
    for serde in None, EncryptedSerializer.from_pycryptodome_aes(key=b"0" * 16):
        with SQLSaver(database, serde=serde) as saver, pytest.raises(CompatError):
            saver.get_tuple(config())


def test_a_serializer_assigned_later_is_used(saver, database):
    put(saver, {"text": "public"}, config("before"))
    saver.serde = encrypting()
    store_secrets(saver)
    assert b"swordfish" not in stored_bytes(database)
    assert values_at(saver) == SECRETS
    assert values_at(saver, config("before")) == {"text": "public"}


@pytest.mark.parametrize(
    "serde",
    [PickleSerializer(), JsonPlusSerializer(pickle_fallback=True), ReversingSerializer(pickle_fallback=True)],
    ids=["own protocol", "pickle fallback", "subclass"],
)
def test_a_custom_serializer(serde, database, layout):
    for extra in {}, {"fraction": Fraction(1, 3)}:
        values = SECRETS | {"none": None, "nan": float("nan")} | extra
        with SQLSaver(database, layout=layout, serde=serde) as saver:
            where = put(saver, values)
            saver.put_writes(where, list(values.items()), "task")
        with SQLSaver(database, serde=serde) as saver:
            found = saver.get_tuple(where)
        assert exact(found.checkpoint["channel_values"]) == exact(values)
        assert exact({channel: value for _, channel, value in found.pending_writes}) == exact(values)
        if layout == "python":
            with official_saver(database, serde) as official:
                assert exact(official.get_tuple(where)) == exact(found)


def test_a_pickle_is_not_loaded_without_consent(database, layout):
    with SQLSaver(database, layout=layout, serde=JsonPlusSerializer(pickle_fallback=True)) as saver:
        put(saver, {"fraction": Fraction(1, 3)})
    with SQLSaver(database) as saver, pytest.raises(CompatError, match="pickle"):
        saver.get_tuple(config())


@pytest.mark.parametrize("encrypted", [False, True])
def test_the_allowlist_is_honoured_and_extended_on_a_copy(encrypted, database, layout):
    serde = JsonPlusSerializer(allowed_msgpack_modules=None)
    if encrypted:
        serde = EncryptedSerializer(encrypting().cipher, serde)
    with SQLSaver(database, layout=layout, serde=serde, strict=False) as strict:
        allowing = strict.with_allowlist({(Order.__module__, "Order")})
        put(allowing, ORDERS)
        for saver, expected in [(strict, AS_DICTS), (allowing, ORDERS)] * 2:
            assert values_at(saver) == expected


def test_strict_msgpack_from_the_environment(make_database):
    databases = [make_database(kind) for kind in KINDS]
    for database in databases:
        for layout in LAYOUTS:
            with SQLSaver(database, layout=layout) as saver:
                put(saver, ORDERS, config(layout))
                assert values_at(saver, config(layout)) == ORDERS
    program = """
import sys
from langgraph_compat import SQLSaver
for database in sys.argv[1:]:
    for found in SQLSaver(database, strict=False).list(None):
        values = found.checkpoint["channel_values"]
        print(type(values["one"]).__name__, type(values["many"][-1]).__name__)
"""
    environment = os.environ | {"LANGGRAPH_STRICT_MSGPACK": "true"}
    command = [sys.executable, "-c", program, *databases]
    assert subprocess.check_output(command, env=environment, cwd=ROOT, text=True).split() == ["dict"] * 8
