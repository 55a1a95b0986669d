"""Changing a database's key from the command line."""

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import SerializationError
from tests.support.agents import converse, stock_agent
from tests.support.cli import run
from tests.support.serializers import stored_bytes

OLD, NEW = "LANGGRAPH_AES_KEY", "LANGGRAPH_COMPAT_NEW_AES_KEY"


def messages(database, key=None):
    with SQLSaver(database, serde=key and EncryptedSerializer.from_pycryptodome_aes(key=key.encode())) as saver:
        return stock_agent(saver).get_state(thread("t")).values["messages"]


def test_encrypt_change_the_key_and_decrypt_in_place(saver, database, monkeypatch):
    said, first, second = converse(stock_agent(saver), 2), "a" * 16, "b" * 32
    monkeypatch.setenv(NEW, first)
    assert run("copy", database, database, "--rekey", "--json").json["replaced"] == 1
    assert said[0].content[:30].encode() not in stored_bytes(database)
    assert messages(database, first) == said
    monkeypatch.setenv(OLD, first)
    monkeypatch.setenv(NEW, second)
    for outcome in ("replaced", "unchanged"):
        assert run("copy", database, database, "--rekey", "--json").json[outcome] == 1
    assert messages(database, second) == said
    with pytest.raises(SerializationError):
        messages(database, first)
    refused = run("copy", database, database, "--decrypt")
    assert (refused.status, first in refused.err) == (1, False)
    monkeypatch.setenv(OLD, second)
    assert run("copy", database, database, "--decrypt").status == 0
    assert messages(database) == said


@pytest.mark.parametrize(("flag", "variable"), [("--rekey", NEW), ("--decrypt", OLD)])
def test_a_missing_key_is_named(sqlite_path, flag, variable):
    status, _, err = run("copy", sqlite_path, sqlite_path, flag)
    assert (status, variable in err) == (1, True)
