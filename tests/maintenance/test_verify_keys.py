"""`verify` uses the key where there is one, and counts what it could not check."""

import json

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.python.scenarios import encrypting
from langgraph_compat import SQLSaver
from tests.support import cli, run_sql
from tests.support.graphs import log_graph, prose, talk, transcript_graph
from tests.support.savers import config, put
from tests.support.serializers import PickleSerializer, ReversingSerializer

ZEROS = {"sqlite": "zeroblob(length({0}))", "postgres": "decode(repeat('00', length({0})), 'hex')"}


@pytest.mark.parametrize(
    ("kind", "layout", "table", "column"),
    [
        ("sqlite", "python", "checkpoints", "checkpoint"),
        ("sqlite", "python", "writes", "value"),
        ("sqlite", "python", "compat_transcript_entries", "blob"),
        ("postgres", "python", "checkpoint_blobs", "blob"),
        ("sqlite", "compact", "compat_pieces", "data"),
        ("postgres", "compact", "compat_pieces", "data"),
    ],
)
def test_encrypted_values_that_were_zeroed_are_damage_with_the_key(kind, database, layout, table, column):
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver, SQLSaver(database) as keyless:
        log_graph(saver).invoke({"log": [prose(0, 500)]}, config("log"))
        talk(transcript_graph(saver), 1)
        assert saver.verify() == []
        run_sql(database, f"UPDATE {table} SET {column} = {ZEROS[kind].format(column)}")
        assert any(finding.is_damage for finding in saver.verify())
        listed = keyless.verify()
        assert {(finding.kind, finding.values > 0) for finding in listed} == {("unchecked", True)}
        assert keyless.verify(list_unchecked=False) == []


def test_the_command_counts_what_it_cannot_check_and_takes_the_key(sqlite_path, monkeypatch):
    with SQLSaver(sqlite_path, serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)) as saver:
        put(saver, {"n": [2]}, put(saver, {"n": [1]}))
    with SQLSaver(sqlite_path, serde=PickleSerializer()) as saver:
        put(saver, {"n": [1]}, config("pickled"))
    keyless = cli.run("verify", sqlite_path)
    assert keyless.status == 1 and "Could not check 3 values" in keyless.out
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    assert json.loads(cli.run("verify", sqlite_path, "--json").out)["unchecked_values"] == 1
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "x" * 16)
    wrong = cli.run("verify", sqlite_path)
    assert wrong.status == 1 and "under another key" in wrong.out


def test_a_wrong_key_never_looks_like_a_sound_thread(database, layout):
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver:
        talk(log_graph(saver), 1)
    with SQLSaver(database, serde=EncryptedSerializer.from_pycryptodome_aes(key=b"x" * 16)) as other:
        assert any("under another key" in finding.detail for finding in other.verify())


@pytest.mark.parametrize("serde", [PickleSerializer(), ReversingSerializer(), JsonPlusSerializer(pickle_fallback=True)])
def test_what_only_the_applications_serializer_reads_is_checked_by_it(database, kind, layout, serde):
    value = ["some text"] if isinstance(serde, ReversingSerializer) else [range(3)]
    with SQLSaver(database, layout=layout, serde=serde) as saver, SQLSaver(database) as other:
        saver.put_writes(put(saver, {"n": value}), [("n", value)], "task")
        assert saver.verify() == [] != other.verify()
        table, column = ("checkpoint_writes", "blob") if kind == "postgres" else ("writes", "value")
        start = 4 if isinstance(serde, ReversingSerializer) else 1  # so that the value loses its end
        run_sql(database, f"UPDATE {table} SET {column} = substr({column}, {start}, length({column}) - 3)")
        assert [(finding.channel, finding.is_damage) for finding in saver.verify()] == [("n", True)]
