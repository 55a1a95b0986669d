"""The code of docs/recipes.md, run as it stands."""

import asyncio
import itertools
import multiprocessing
import re
import shlex
import time
from functools import partial
from typing import Annotated

import httpx
import pytest
from fastapi import Header
from langchain_core.tools import StructuredTool

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from tests.maintenance.test_erasure import occurrences
from tests.support import ROOT, run_sql
from tests.support.agents import ScriptedModel, aconverse, converse, stock_agent
from tests.support.cli import run
from tests.support.processes import Child, wait_until
from tests.support.serializers import stored_bytes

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


def serve_chats(database, calls, may_return, parent):
    """One worker process. It takes requests from its parent, and its tool counts its calls and can be held up."""

    def current_user(user: Annotated[str, Header()]):
        return user

    async def held_search(query: str) -> str:
        calls.value += 1
        await asyncio.to_thread(may_return.wait, 30)
        return "Found it."

    async def serve():
        tool = StructuredTool.from_function(coroutine=held_search, name="search", description="Search.")
        names = {"DB": database, "model": ScriptedModel(), "tools": [tool], "current_user": current_user}
        app = executed(*BLOCKS["A chat server"], **names)["app"]
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://chat")
        async with app.router.lifespan_context(app), client:
            while True:
                user, method, path, body = await asyncio.to_thread(parent.recv)
                reply = await client.request(method, path, json=body, headers={"user": user})
                is_json = reply.headers["content-type"] == "application/json"
                parent.send((reply.status_code, reply.json() if is_json else reply.headers["location"]))

    asyncio.run(serve())


def test_the_chat_server_with_two_workers_and_two_users(database):
    def ask(user, method, path, body=None, status=200):
        (worker := next(turns)).send((user, method, path, body))
        code, reply = worker.receive()
        assert code == status, reply
        return reply

    def titles(user, query=""):
        return [one["title"] for one in ask(user, "GET", f"/chats{query}")]

    def questions(chat):
        return [message["text"] for message in ada("GET", chat) if message["role"] == "user"]

    def approval(chat):
        [[request]] = [one["requests"] for one in ada("GET", "/inbox") if chat.endswith(one["id"])]
        return "POST", f"{chat.replace('chats', 'inbox')}/{request['id']}", "approve"

    calls, may_return = multiprocessing.Value("i"), multiprocessing.Event()
    work, ada, bob = partial(serve_chats, database, calls, may_return), partial(ask, "ada"), partial(ask, "bob")
    with Child(work) as one, Child(work) as two:
        turns = itertools.cycle([one, two])
        may_return.set()
        tea, cake, bobs = ada("POST", "/chats", "Tea?"), ada("POST", "/chats", "Cake?"), bob("POST", "/chats", "Jam?")
        assert (titles("ada"), titles("bob")) == (["Cake?", "Tea?"], ["Jam?"])
        assert titles("ada", f"?after={ada('GET', '/chats')[0]['cursor']}") == ["Tea?"]
        click = approval(tea)
        for request in ("GET", tea), ("POST", tea, "Hi"), ("PATCH", tea, {}), ("POST", f"{tea}/stop"), click:
            bob(*request, status=404)

        for worker in one, two:
            worker.send(("ada", *click))
        assert (sorted(worker.receive()[0] for worker in (one, two)), calls.value) == ([200, 409], 1)
        assert [message["role"] for message in ada("GET", tea)] == ["user", "assistant", "tool", "assistant"]

        ada("PATCH", cake, {"title": "Dessert", "pinned": True})
        ada("POST", tea, "Milk?")
        assert titles("ada") == ["Dessert", "Tea?"]
        ada("PATCH", cake, {"archived": True})
        assert (titles("ada"), titles("ada", "?archived=true")) == (["Tea?"], ["Dessert"])

        ada("PUT", f"{tea}/messages/4", "Lemon?")
        branch = "/chats/" + ada("POST", f"{tea}/messages/4/branch")
        ada("POST", branch, "Honey?")
        assert (questions(tea), questions(branch)) == (["Tea?", "Lemon?"], ["Tea?", "Honey?"])

        click = approval(tea)
        may_return.clear()
        one.send(("ada", *click))
        wait_until(lambda: calls.value == 2)
        two.send(("ada", "POST", f"{tea}/stop", None))
        assert two.receive() == (200, True)
        may_return.set()
        status, error = one.receive()
        assert status == 409 and "stopped" in error

        assert sorted(f"/chats/{name}" for name in ada("DELETE", "/me")) == sorted([tea, cake, branch])
        assert (titles("ada"), titles("ada", "?archived=true"), len(bob("GET", bobs))) == ([], [], 2)
    assert b"Tea?" not in stored_bytes(database) and b'"ada"' not in stored_bytes(database)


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
