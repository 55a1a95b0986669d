"""A script that uses each feature once on the databases that it is given, for other releases of what we depend on.

It imports only the package, its declared dependencies and LangGraph.
"""

import asyncio
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from langgraph_compat import Sessions, SQLSaver, postgres, sqlite
from langgraph_compat.cli import main

# Its pieces are more than the 999 variables that a statement of an old SQLite can have.
LONG = " ".join(f"{number * 2654435761 % 2**32:x}" for number in range(400_000))


def command(*arguments):
    printed = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    try:
        with contextlib.redirect_stdout(printed):
            main(list(map(str, arguments)))
    except SystemExit as stopped:
        assert not stopped.code, arguments
    text = printed.buffer.getvalue().decode()
    return json.loads(text) if "--json" in arguments else text


def graph_on(saver):
    builder = StateGraph(MessagesState)
    builder.add_node("ask", lambda state: {"messages": [("ai", interrupt("Which?"))]})
    builder.add_edge(START, "ask")
    return builder.compile(saver)


def run_of(name):
    return {"configurable": {"thread_id": name, "user": name}, "metadata": {"run_id": f"run-{name}"}}


def texts(saver, name):
    return [message["content"] for message in saver.get_messages(name)]


def converse(saver, name, text="hello"):
    graph = graph_on(saver)
    with saver.lock_thread(name):
        graph.invoke({"messages": [("user", text)]}, run_of(name))
    assert name in [item.thread_id for item in saver.list_threads(status="interrupted")]
    graph.invoke(Command(resume=name), run_of(name))
    assert texts(saver, name) == [text, name]


async def aconverse(saver, name):
    graph = graph_on(saver)
    await graph.ainvoke({"messages": [("user", "hello")]}, run_of(name))
    state = await graph.ainvoke(Command(resume=name), run_of(name))
    assert [message.content for message in state["messages"]] == ["hello", name]


def find(saver):
    for query in {"metadata": {"user": "js"}}, {"search": "JS"}:
        assert [item.thread_id for item in saver.list_threads(order="recent", **query)] == ["js"]
    assert {one.config["configurable"]["thread_id"] for one in saver.list(None, filter={"user": "js"})} == {"js"}


async def on_lent_connections(database):
    is_postgres = "://" in database
    rest = database.partition("://")[2] if is_postgres else f"/{database}"
    engine = create_engine(f"{'postgresql+psycopg' if is_postgres else 'sqlite'}://{rest}")
    converse(SQLSaver(engine, layout="compact"), "engine")
    engine.dispose()
    engine = create_async_engine(f"{'postgresql+psycopg' if is_postgres else 'sqlite+aiosqlite'}://{rest}")
    await aconverse(SQLSaver(engine), "async engine")
    await engine.dispose()
    with (postgres.PostgresSaver if is_postgres else sqlite.SqliteSaver).from_conn_string(database) as saver:
        converse(saver, "lent")
    async with (postgres.AsyncPostgresSaver if is_postgres else sqlite.AsyncSqliteSaver).from_conn_string(
        database
    ) as saver:
        await aconverse(saver, "async lent")


def use(database, folder):
    for layout in "python", "compact", "js":
        with SQLSaver(database, layout=layout) as saver:
            converse(saver, layout, LONG if layout == "compact" else "hello")
    asyncio.run(on_lent_connections(database))
    with SQLSaver(database) as saver:
        find(saver)
        command("migrate", database, "--index-recent", "--index-status", "--index-metadata", "user")
        find(saver)
        saver.copy_thread("compact", "twin")
        saver.prune(["twin"])
        saver.delete_for_runs(["run-compact"])
        assert saver.get_tuple(run_of("compact")) is None
        assert texts(saver, "twin") == [LONG, "compact"]
        Sessions(saver).save("session", {"n": 1})

    for reading in "history", "messages", "show", "summary":
        assert command(reading, database, "python")
    assert "twin" in command("stats", database) and "lent" in command("threads", database, "--order", "recent")
    assert "Usage" in command("copy", "--help")
    command("export", database, "-o", folder / "threads.jsonl.gz")
    command("import", copy := folder / "copy.db", folder / "threads.jsonl.gz")
    command("copy", copy, copy, "--thread", "python", "--layout", "compact", "--replace")
    os.environ["LANGGRAPH_COMPAT_NEW_AES_KEY"] = key = "not a secret key"
    command("copy", copy, sealed := folder / "sealed.db", "--thread", "python", "--rekey")
    os.environ["LANGGRAPH_AES_KEY"] = key
    assert "hello" in command("messages", sealed, "python")
    del os.environ["LANGGRAPH_AES_KEY"]
    command("prune", database, "--keep-last", 1, "--reclaim")
    command("erase", database, "--metadata", "user=python")
    command("delete", database, "--thread", "js")
    for each in database, copy:
        command("verify", each)
    with SQLSaver(database) as saver:
        print(*(item.thread_id for item in saver.list_threads()), sep=", ")


LEFT = "async engine, async lent, engine, lent, session, twin"

if __name__ == "__main__":
    for given in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            use(given, Path(temporary))
