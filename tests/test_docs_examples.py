"""The examples of the quickstart and the how-to pages, run as they stand.

Each page continues from the quickstart. `<!-- not run: why -->` before a block leaves it out. Of a shell block, the
commands of this library are run, except the viewer, which does not return.
"""

import asyncio
import itertools
import multiprocessing
import re
import shlex
from functools import partial
from typing import Annotated

import httpx
import pytest
from fastapi import Header
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from tests.maintenance.test_erasure import occurrences
from tests.support import ROOT
from tests.support.agents import ScriptedModel, aconverse, converse, stock_agent
from tests.support.cli import run
from tests.support.processes import Child, wait_until
from tests.support.serializers import stored_bytes

BLOCK = re.compile(r"(<!-- not run.*\n)?```(python|sh)\n((?s:.*?))```")
POSTGRES_URL = re.compile(r'postgresql://[^\s"]+')
# Tests of their own run these: two below, and one in tests/saver/test_tracing.py.
RUN_APART = {"chat-server", "tenants", "tracing"}
NOT_HOW_TO = {"architecture", "benchmarks"}


def blocks(page):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    return [(language, code) for skipped, language, code in BLOCK.findall(text) if not skipped]


def executed(block, **names):
    exec(block, names)
    return names


class RefundingModel(ScriptedModel):
    def _generate(self, messages, stop=None, run_manager=None, **options):
        call = {"name": "refund", "args": {"amount": 30}, "id": f"call-{len(messages)}"}
        reply = AIMessage("Done.") if messages[-1].type == "tool" else AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


@pytest.fixture
def follow(tmp_path, monkeypatch, request):
    """Runs a page after the quickstart, and gives its variables.

    `database` stands in for the file agents.db, and `before` is called with each block and the variables so far.
    """

    def following(page, database="agents.db", before=lambda code, names: None):
        for language, code in itertools.chain.from_iterable(map(blocks, dict.fromkeys(["quickstart", page]))):
            before(code, names)
            code = POSTGRES_URL.sub(lambda _: request.getfixturevalue("postgres_url"), code)
            code = code.replace("agents.db", str(database))
            if language == "python":
                exec(code, names)
                savers.extend(value for value in names.values() if isinstance(value, SQLSaver))
            else:
                for program, *words in (shlex.split(line, comments=True) for line in code.splitlines()):
                    if program == "langgraph-compat" and words[0] != "ui":
                        result = run(*words)
                        assert result.status == 0, result.err
        return names

    names, savers = {"model": RefundingModel()}, []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "o" * 32)
    monkeypatch.setenv("LANGGRAPH_COMPAT_NEW_AES_KEY", "n" * 32)
    yield following
    for saver in savers:
        saver.close()


def said(saver, thread_id="order-1042"):
    return [message["text"] for message in saver.get_messages(thread_id)]


REFUNDED = ["Refund my order of 30 EUR.", "", "30 EUR refunded", "Done."]
CHECKED_BELOW = {"quickstart", "cleaning-up", "secrets", "copying"}
PAGES = {path.stem for path in (ROOT / "docs").glob("*.md") if blocks(path.stem)}


@pytest.mark.parametrize("page", sorted(PAGES - RUN_APART - NOT_HOW_TO - CHECKED_BELOW))
def test_a_page_runs_and_leaves_the_database_whole(page, follow):
    follow(page)
    with SQLSaver("agents.db") as saver:
        assert saver.get_thread("order-1042") and not any(finding.is_damage for finding in saver.verify())


def test_the_quickstart_pauses_and_resumes(follow):
    names = follow("quickstart")
    assert (names["waiting"].thread_id, said(names["saver"])) == ("order-1042", REFUNDED)


def test_the_retention_policy_prunes(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        converse(stock_agent(saver), 6)
        conversation = said(saver, "t")
        assert saver.get_thread("t").checkpoints > 20
    with executed(blocks("cleaning-up")[0][1].replace("agents.db", str(sqlite_path)))["saver"] as saver:
        saver.setup()
        wait_until(lambda: saver.get_thread("t").checkpoints == 20)
        assert said(saver, "t") == conversation


def test_cleaning_up_erases_only_that_person(follow, database):
    with SQLSaver(database) as saver:
        stock_agent(saver).invoke({"messages": ["Hello"]}, thread("other") | {"metadata": {"user_id": "43"}})
        conversation = said(saver, "other")
    names = follow("cleaning-up", database)
    assert (names["removed"].thread_ids, names["found"], names["erased"]) == ([], ["order-1042"], ["order-1042"])
    assert [one.thread_id for one in names["saver"].list_threads()] == ["other"]
    assert said(names["saver"], "other") == conversation


def test_the_threads_end_under_the_new_key(follow, database):
    names = follow("secrets", database)
    assert said(names["saver"]) == REFUNDED
    assert b"Refund my order" not in stored_bytes(database) and b"swordfish" not in stored_bytes(database)
    with SQLSaver(database, serde=names["old"]) as saver, pytest.raises(RefusedError):
        said(saver)


def test_encrypting_leaves_no_plain_text_in_a_file_that_is_open(follow, sqlite_path):
    with SQLSaver(sqlite_path) as application:
        stock_agent(application).invoke({"messages": ["marlin"]}, thread("earlier"))
        assert occurrences(sqlite_path, "marlin") > 0
        follow("secrets", sqlite_path)
        assert occurrences(sqlite_path, "marlin") == 0


def test_the_copy_and_the_backup_have_the_conversation_and_replace_undoes_a_turn(follow, postgres_url):
    def take_a_turn(code, names):
        if "backup.jsonl.gz" in code and "--replace" in code:
            names["agent"].invoke({"messages": ["And the postage."]}, names["config"])
            names["undone"] = said(names["saver"])[len(REFUNDED)]

    assert follow("copying", before=take_a_turn)["undone"] == "And the postage."
    for database in "agents.db", "restored.db", postgres_url:
        with SQLSaver(database) as saver:
            assert said(saver) == REFUNDED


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
        app = executed(blocks("chat-server")[0][1], **names)["app"]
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
        ada("GET", "/chats?after=nonsense", status=400)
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

        ada("GET", "/chats?after=nonsense", status=400)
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
    names = executed(POSTGRES_URL.sub(postgres_url, blocks("tenants")[0][1]))
    for turns, name in enumerate("ab", 1):
        await names["add_tenant"](name)
        await aconverse(stock_agent(names["saver"]), turns)
    await names["engine"].dispose()
    for count, name in (4, "a"), (8, "b"):
        with SQLSaver(postgres_url, schema=f"tenant_{name}") as saver:
            assert len(said(saver, "t")) == count
