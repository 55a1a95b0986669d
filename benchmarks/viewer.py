"""How long the viewer's pages take on a large database: `python -m benchmarks.viewer`."""

import argparse
import html
import operator
import re
import time
from contextlib import ExitStack, suppress
from statistics import median
from typing import Annotated, TypedDict

from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.types import interrupt

from benchmarks.measuring import DATABASES, fresh_database, machine, table
from fixtures.python.scenarios import chain
from langgraph_compat import SQLSaver
from tests.support import PostgresServer, connect, is_postgres, run_sql
from tests.support.agents import text
from tests.support.viewer import client_for

# Each seed thread, with the thread numbers `n` that are copies of it.
SEEDS = {"finished": "n % 100 > 1", "interrupted": "n % 100 = 0", "failed": "n % 100 = 1"}


def _reply(state):
    if (asked := state["messages"][-1].text) == "failed":
        raise TimeoutError("no answer")
    if asked == "interrupted":
        interrupt("Go on?")
    return {"messages": [("ai", text(asked[:20], 30))]}


def _multiply(database, threads):
    """Copies of the seeds, each 7 minutes older than the last. Running that many graphs would take an hour."""
    postgres = is_postgres(database)
    earlier = "lpad(to_hex({} - n), 8, '0')" if postgres else "printf('%08x', {} - n)"
    start = int(run_sql(database, "SELECT min(checkpoint_id) FROM checkpoints")[0][0][:8], 16)
    changed = {
        name: f"{earlier.format(start)} || substr({name}, 9)" for name in ("checkpoint_id", "parent_checkpoint_id")
    }
    changed["thread_id"] = "'thread-' || n"
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {threads})"
    for name in ("checkpoints", "checkpoint_writes", "checkpoint_blobs") if postgres else ("checkpoints", "writes"):
        with connect(database) as connection:
            columns = [column[0] for column in connection.execute(f"SELECT * FROM {name} LIMIT 0").description]
        for seed, numbered in SEEDS.items():
            values = ", ".join(changed.get(column, column) for column in columns)
            copies = f"SELECT {values} FROM numbers, {name} WHERE thread_id = '{seed}' AND {numbered}"
            run_sql(database, f"INSERT INTO {name} ({', '.join(columns)}) {numbers} {copies}")
    run_sql(database, "ANALYZE")


def _long_graph(saver, steps):
    class State(TypedDict):
        messages: Annotated[list, add_messages]
        count: Annotated[int, operator.add]

    def work(state):
        return {"count": 1, "messages": [] if state["count"] % 10 else [("ai", text(state["count"], 12))]}

    builder = StateGraph(State).add_node(work).add_edge(START, "work")
    return builder.add_conditional_edges("work", lambda state: "work" if state["count"] < steps else END).compile(saver)


def fill(database, threads, checkpoints, megabytes):
    def config(thread_id):
        return {"configurable": {"thread_id": thread_id}, "metadata": {"user_id": thread_id}, "recursion_limit": 10**6}

    with SQLSaver(database) as saver:
        chat = chain(MessagesState, reply=_reply).compile(saver)
        for seed in SEEDS:
            with suppress(TimeoutError):
                chat.invoke({"messages": [("user", seed)]}, config(seed))
        _multiply(database, threads)
        _long_graph(saver, checkpoints - 2).invoke({"messages": [("user", "Count.")]}, config("long"))
        chat.invoke({"messages": [("user", text(0, megabytes * 200_000)[: megabytes * 10**6])]}, config("large"))


def _timed(client, url, sign=""):
    """The seconds and CPU seconds until the page has `sign`, and its size."""
    started, used = time.perf_counter(), time.process_time()
    while (page := client.get(url)).status_code == 200 and sign not in page.text:
        time.sleep(2)
    assert page.status_code == 200, page.text
    return time.perf_counter() - started, time.process_time() - used, len(page.data)


def measure(database):
    client = client_for(database)
    # The scans come first, so that they do not run beside the pages.
    yield "storage, until it is first measured", _timed(client, "/storage", "Largest threads")
    yield "first page, until it has its counts", _timed(client, "/", 'class="count')
    pages = {
        "first page": "/",
        "second page": html.unescape(re.search(r'rel="next" href="(.*?)"', client.get("/").text)[1]),
        "failed threads": "/?status=failed",
        "one user's threads": "/?meta=user_id%3Dlong",
        "one page of a search that finds nothing": "/?q=absent",
        "storage": "/storage",
        **{
            f"{thread} thread, {view or 'conversation'}": f"/thread{view and '/'}{view}?id={thread}"
            for thread in ("long", "large")
            for view in ("", "changes", "state", "writes")
        },
    }
    for name, url in pages.items():
        yield name, tuple(map(median, zip(*(_timed(client, url) for _ in range(3)), strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=100_000)
    parser.add_argument("--checkpoints", type=int, default=3_000, help="of the long thread")
    parser.add_argument("--megabytes", type=int, default=5, help="of the large thread's message")
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    options, rows = parser.parse_args(), {}
    for kind in options.databases:
        with ExitStack() as stack:
            server = stack.enter_context(PostgresServer(fsync=False)) if kind == "postgres" else None
            database = stack.enter_context(fresh_database(kind, server))
            fill(database, options.threads, options.checkpoints, options.megabytes)
            for name, (seconds, cpu, size) in measure(database):
                rows.setdefault(name, [name, f"{size / 1000:,.0f} kB"]).append(f"{seconds:.2f} s ({cpu:.2f} CPU)")
    print(machine(), table(["page", "size", *options.databases], list(rows.values())), sep="\n\n")


if __name__ == "__main__":
    main()
