"""`verify` uses the key where there is one, and counts what it could not check."""

import pytest

from fixtures.python.scenarios import encrypting
from langgraph_compat import SQLSaver
from tests.support import cli, run_sql
from tests.support.graphs import log_graph, prose, talk, transcript_graph
from tests.support.savers import config, put
from tests.support.serializers import PickleSerializer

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
def test_encrypted_values_that_were_zeroed_are_damage_with_the_key(kind, database, layout, table, column, caplog):
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver, SQLSaver(database) as keyless:
        log_graph(saver).invoke({"log": [prose(0, 500)]}, config("log"))
        talk(transcript_graph(saver), 1)
        assert saver.verify() == []
        run_sql(database, f"UPDATE {table} SET {column} = {ZEROS[kind].format(column)}")
        assert any(finding.is_damage for finding in saver.verify())
        listed = keyless.verify(list_unchecked=True)
        assert {(finding.kind, finding.values > 0) for finding in listed} == {("unchecked", True)}
        assert keyless.verify() == []
        assert f"could not check: {sum(finding.values for finding in listed)}." in caplog.text


def test_the_command_counts_what_it_cannot_check_and_takes_the_key(sqlite_path, monkeypatch):
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    with SQLSaver(sqlite_path, serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)) as saver:
        put(saver, {"n": [2]}, put(saver, {"n": [1]}))
    with SQLSaver(sqlite_path, serde=PickleSerializer()) as saver:
        put(saver, {"n": [1]}, config("pickled"))
    assert "Could not check 3 values" in cli.run("verify", sqlite_path).out
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    assert cli.run("verify", sqlite_path, "--json").json["unchecked_values"] == 1
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "x" * 16)
    wrong = cli.run("verify", sqlite_path)
    assert wrong.status == 1 and "under another key" in wrong.out
