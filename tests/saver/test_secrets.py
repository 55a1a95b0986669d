"""Secrets in a run's config are not stored, and those that are stored already are not shown."""

import pytest

from fixtures.python.scenarios import encrypting, nested
from langgraph_compat import SQLSaver
from tests.support import cli
from tests.support.official import official_saver
from tests.support.serializers import stored_bytes
from tests.support.situations import agent

ORDINARY = {"user_id": "42", "max_tokens": 1024}
SECRETS = {"api_key": "swordfish-1", "upstream": "postgresql://app:swordfish-2@db/shop"}


def ask(saver, thread_id, deep=False, **more):
    given = {"configurable": {"thread_id": thread_id, **ORDINARY, **SECRETS, **more}}
    agent(saver, deep).invoke({"messages": ["Please: delegate look" if deep else "Hello"]}, given)


@pytest.mark.parametrize(("chosen", "serde"), [("python", None), ("compact", encrypting()), ("js", None)])
def test_no_secret_is_stored(database, chosen, serde):
    with SQLSaver(database, layout=chosen, serde=serde) as saver:
        ask(saver, "t", deep=True)
        assert b"swordfish" not in stored_bytes(database)
        assert saver.list_threads()[0].metadata.items() >= ORDINARY.items()


def test_a_filter_finds_a_secret_in_either_form(database):
    with official_saver(database) as official, SQLSaver(database) as saver:
        ask(official, "clear")
        ask(saver, "digest")
        ask(saver, "other", api_key="swordfish-3")
        for wanted in {"api_key": "swordfish-1"}, SECRETS | ORDINARY:
            found = {one.config["configurable"]["thread_id"] for one in saver.list(None, filter=wanted)}
            assert found == {info.thread_id for info in saver.list_threads(metadata=wanted)} == {"clear", "digest"}
            assert saver.erase_threads(metadata=wanted, dry_run=True) == ["clear", "digest"]
        assert len(cli.run("threads", database, "--metadata", "api_key=swordfish-1", "--json").json) == 2


def test_a_stored_secret_is_not_shown(database):
    with official_saver(database) as official, SQLSaver(database) as saver:
        ask(official, "t")
        shown = [repr(saver.list_threads())]
    for command in ["threads"], ["history", "t"], ["show", "t"], ["diff", "t"], ["summary", "t"]:
        shown += (cli.run(command[0], database, *command[1:], *form).out for form in ([], ["--json"]))
    assert "user_id" in "".join(shown) and "swordfish" not in "".join(shown)


def test_a_kept_key_stays_readable_for_every_reader(database):
    with SQLSaver(database, keep_metadata=["page_token"]) as saver:
        ask(saver, "t", page_token="page-2")
        stored = saver.get_tuple({"configurable": {"thread_id": "t"}}).metadata
        assert stored["page_token"] == "page-2" and not any(key.startswith("compat") for key in stored)
    [listed] = cli.run("threads", database, "--json", "--metadata", "page_token=page-2").json
    assert listed["metadata"].items() <= stored.items() and listed["metadata"]["page_token"] == "page-2"
    assert b"swordfish" not in stored_bytes(database)


def test_excluded_keys_are_not_stored(database, layout):
    with SQLSaver(database, layout=layout, exclude_metadata=["api_key", "token"]) as saver:
        given = {"configurable": {"thread_id": "t", "api_key": "sk-1", "user": "ada"}, "metadata": {"token": "sk-2"}}
        nested(saver).invoke({"log": []}, given)
        stored = [found.metadata for found in saver.list(None)]
        assert "sk-" not in repr(stored)
        assert {metadata["user"] for metadata in stored} == {"ada"}
