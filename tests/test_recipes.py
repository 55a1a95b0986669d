"""The code of docs/recipes.md, run as it stands."""

import asyncio
import re
import shlex
import time
from typing import Annotated

import httpx
import pytest
from fastapi import Header

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from tests.maintenance.test_erasure import occurrences
from tests.support import ROOT, run_sql
from tests.support.agents import ScriptedModel, aconverse, converse, search, stock_agent
from tests.support.cli import run

PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
BLOCKS = {
    section.partition("\n")[0]: re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    for section in PAGE.split("\n## ")[1:]
}


def executed(block, **names):
    exec(block, names)
    return names


def messages(saver, thread_id="t"):
    return stock_agent(saver).get_state(thread(thread_id)).values.get("messages", [])


async def test_the_chat_server(database):
    def current_user(user: Annotated[str, Header()]):
        return user

    [block] = BLOCKS["A chat server"]
    app = executed(block, DB=database, model=ScriptedModel(), tools=[search], current_user=current_user)["app"]
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://chat", headers={"user": "ada"})
    async with app.router.lifespan_context(app), client:
        for chat in ("tea", "cake"):
            assert (await client.post(f"/chats/{chat}", json=f"Where is my {chat}?")).status_code == 200
        sidebar = (await client.get("/chats")).json()
        assert [one["title"] for one in sidebar] == ["Where is my cake?", "Where is my tea?"]
        assert (await client.get("/chats", params={"after": sidebar[0]["cursor"]})).json() == sidebar[1:]
        assert (await client.get("/chats", headers={"user": "bob"})).json() == []
        [request] = (await client.get("/inbox")).json()[1]["requests"]
        assert request["value"]["action_requests"][0]["name"] == "search"
        clicks = await asyncio.gather(*(client.post(f"/inbox/tea/{request['id']}", json="approve") for _ in range(2)))
        assert sorted(click.status_code for click in clicks) == [200, 409]
        assert [one["chat"] for one in (await client.get("/inbox")).json()] == ["cake"]
        said = (await client.get("/chats/tea")).json()
        assert [message["role"] for message in said] == ["user", "assistant", "tool", "assistant"]


async def test_a_schema_for_each_tenant(postgres_url):
    names = executed(*BLOCKS["A schema for each tenant"], DB=postgres_url)
    for turns, name in enumerate("ab", 1):
        await names["add_tenant"](name)
        await aconverse(stock_agent(names["saver"]), turns)
    await names["engine"].dispose()
    for count, name in (4, "a"), (8, "b"):
        with SQLSaver(postgres_url, schema=f"tenant_{name}") as saver:
            assert len(messages(saver)) == count


@pytest.mark.timeout(60)
def test_keep_the_database_from_growing(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        said = converse(stock_agent(saver), 6)
    with executed(*BLOCKS["Keep the database from growing"], DB=sqlite_path)["saver"] as saver:
        while messages(saver) == said and run_sql(sqlite_path, "SELECT count(*) FROM checkpoints") != [(20,)]:
            time.sleep(0.05)
        assert messages(saver) == said


def test_erase_a_persons_data(database):
    with SQLSaver(database) as saver:
        for user in ("42", "43"):
            stock_agent(saver).invoke({"messages": ["Hello"]}, thread(user) | {"metadata": {"user_id": user}})
        names = executed(*BLOCKS["Erase a person's data"], DB=database)
        assert names["found"] == names["erased"] == ["42"]
        assert [one.thread_id for one in saver.list_threads()] == ["43"]


def test_change_the_key(database):
    first, second = BLOCKS["Change the key"]
    names = executed(first, DB=database, OLD_KEY=b"o" * 32, NEW_KEY=b"n" * 32)
    with SQLSaver(database, serde=names["old"]) as saver:
        converse(stock_agent(saver), 1)
    with names["saver"] as saver:
        said = converse(stock_agent(saver), 1, start=1)
    with executed(second, **names)["saver"] as saver:
        assert (len(said), messages(saver)) == (8, said)


def test_encrypting_leaves_no_plain_text_in_a_file_that_is_open(sqlite_path):
    first, second = BLOCKS["Change the key"]
    names = executed(first, DB=sqlite_path, OLD_KEY=b"o" * 32, NEW_KEY=b"n" * 32)
    with SQLSaver(sqlite_path) as application:
        stock_agent(application).invoke({"messages": ["swordfish"]}, thread("t"))
        assert occurrences(sqlite_path, "swordfish") > 0
        executed(second, **names | {"old": None})
        assert occurrences(sqlite_path, "swordfish") == 0


def test_back_up_and_restore(database, make_database, kind, tmp_path, monkeypatch):
    def shell(block):
        for line in block.splitlines():
            assert run(*(places.get(word, word) for word in shlex.split(line)[1:])).status == 0

    monkeypatch.chdir(tmp_path)
    places, (backup, restore) = {"$DB": database, "$NEW_DB": make_database(kind)}, BLOCKS["Back up and restore"]
    with SQLSaver(database) as saver, SQLSaver(places["$NEW_DB"]) as restored:
        said = converse(stock_agent(saver), 1, "42")
        shell(backup)
        converse(stock_agent(saver), 1, "42", start=1)
        shell(restore)
        assert messages(saver, "42") == messages(restored, "42") == said
