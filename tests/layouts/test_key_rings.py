"""The compact layout under a cipher with several keys."""

import json
from hashlib import shake_256

import pytest
from Crypto.Cipher import AES
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from fixtures.compact.key_rings import PAGES, RINGS, VERSIONS, NamingRing, TryingRing, with_key
from langgraph_compat import SQLSaver
from langgraph_compat.errors import DamagedDataError, SerializationError
from langgraph_compat.wire.compact import DataKey, has_one_key
from tests.support import run_sql
from tests.support.graphs import prose
from tests.support.key_rings import pages_of, restore_mixed_keys
from tests.support.savers import config, put, values_at

ITEMS = [prose(n) for n in range(70)]


def compact(database, cipher):
    return SQLSaver(database, layout="compact", serde=EncryptedSerializer(cipher))


@pytest.mark.parametrize("ring", RINGS.values())
@pytest.mark.parametrize("restarts", [False, True])
def test_a_value_needs_only_the_key_that_wrote_it(database, ring, restarts):
    with compact(database, cipher := ring("old")) as saver, compact(database, ring("new", "old")) as restarted:
        first = put(saver, {"value": ITEMS[:60]})
        cipher.keys.insert(0, "new")
        writer = restarted if restarts else saver
        second = put(writer, {"value": ITEMS[:61]}, first)
        writer.put_writes(second, [("value", ITEMS[:62])], "task")
    with compact(database, ring("new")) as new, compact(database, ring("old")) as old:
        assert values_at(new, second) == {"value": ITEMS[:61]}
        assert new.get_tuple(second).pending_writes == [("task", "value", ITEMS[:62])]
        assert values_at(old, first) == {"value": ITEMS[:60]}
        with pytest.raises(SerializationError, match="encrypted"):
            values_at(old, second)


@pytest.mark.parametrize("ring", RINGS.values())
def test_savers_share_pieces_while_the_key_stays(database, ring):
    latest = config()
    for length in range(60, 70):
        with compact(database, ring("new", "old")) as saver:
            latest = put(saver, {"value": ITEMS[:length]}, latest)
    with compact(database, ring("new")) as saver:
        assert values_at(saver) == {"value": ITEMS[:69]}
        assert saver.stats().bytes < 2 * len(json.dumps(ITEMS))
    assert not any(
        b"\x28\xb5\x2f\xfd" in bytes(row[0])[:24] for row in run_sql(database, "SELECT data FROM compat_pieces")
    )


def test_a_change_of_cipher_shares_nothing_that_the_next_cannot_read(database):
    latest = config()
    ciphers = [with_key("a").cipher, TryingRing("b", "a"), with_key("b").cipher, with_key("c").cipher]
    for cipher, key in zip(ciphers, "abbc", strict=True):
        with compact(database, cipher) as saver, SQLSaver(database, serde=with_key(key)) as reader:
            latest = put(saver, {"value": ITEMS}, latest)
            assert values_at(reader) == {"value": ITEMS}
    assert list(map(has_one_key, ciphers)) == [True, False, True, True]


def test_a_changed_piece_is_damage(sqlite_path):
    with compact(sqlite_path, NamingRing("a")) as saver:
        put(saver, {"value": PAGES})
        run_sql(sqlite_path, "UPDATE compat_pieces SET data = zeroblob(length(data))")
    with compact(sqlite_path, NamingRing("a")) as saver, pytest.raises(DamagedDataError, match="is damaged"):
        values_at(saver)


@pytest.mark.parametrize("ring", RINGS.values())
def test_a_remembered_value_is_not_read_once_its_key_is_dropped(sqlite_path, ring):
    with compact(sqlite_path, cipher := ring("old")) as saver:
        put(saver, {"value": PAGES})
        assert values_at(saver) == {"value": PAGES}
        cipher.keys[:] = ["new"]
        with pytest.raises(SerializationError, match="encrypted"):
            values_at(saver)


def test_a_data_key_encrypts_as_the_format_says():
    key, plain = bytes(range(32)), b"\0a frame"
    derived = shake_256(b"compat data key 1" + key).digest(64)
    ciphertext, tag = AES.new(derived, AES.MODE_SIV).encrypt_and_digest(plain)
    stored = tag + ciphertext
    assert (DataKey(key).encrypt(plain), DataKey(key).decrypt(stored)) == (stored, plain)
    assert DataKey(key[::-1]).decrypt(stored) is DataKey(key).decrypt(stored[:-1]) is None


@pytest.mark.parametrize("name", RINGS)
def test_a_thread_with_pieces_under_several_keys_is_read_and_goes_on_under_one(database, kind, name):
    restore_mixed_keys(database, kind)
    with SQLSaver(database, serde=EncryptedSerializer(RINGS[name](*reversed(VERSIONS)))) as saver:
        assert values_at(saver, config(name)) == {"pages": PAGES}
    with compact(database, RINGS[name](*reversed(VERSIONS))) as saver:
        assert values_at(saver, config(name)) == {"pages": PAGES}
        assert pages_of(saver, name) == list(VERSIONS.values())
        put(saver, {"pages": [*PAGES, "more"]}, saver.get_tuple(config(name)).config)
    with compact(database, RINGS[name]("third")) as saver:
        assert values_at(saver, config(name)) == {"pages": [*PAGES, "more"]}


def test_a_pruned_thread_finds_the_earlier_names_in_other_threads(database, kind):
    restore_mixed_keys(database, kind)
    with compact(database, NamingRing(*reversed(VERSIONS))) as saver:
        saver.prune(["naming"])
        with pytest.raises(SerializationError, match="tries each earlier key"):
            values_at(saver, config("naming"))
        with compact(database, TryingRing(*VERSIONS)) as trying:
            assert values_at(trying, config("naming")) == {"pages": PAGES}
        for key in VERSIONS:
            with compact(database, NamingRing(key)) as other:
                put(other, {"count": 1}, config(key))
        assert values_at(saver, config("naming")) == {"pages": PAGES}
