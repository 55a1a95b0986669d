"""Cost per operation at 10,000 and 100,000 threads, and memory for a long listing: `python -m benchmarks.scale`."""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

from langchain_core.messages import AIMessage

from benchmarks.measuring import DATABASES, fresh_database, isolated, machine, table
from benchmarks.savers import Contender
from benchmarks.workloads import chat, texts
from langgraph_compat import SQLSaver
from langgraph_compat.backends.postgres.backend import PostgresBackend
from langgraph_compat.backends.sqlite.backend import SqliteBackend
from langgraph_compat.db.tables import tables_for
from tests.support import PostgresServer, is_postgres, run_sql
from tests.support.savers import config, put

SAMPLES = 300


def fill(target: str, threads: int) -> None:
    """A real one-turn chat, cloned in SQL under ids that do not sort in the order of their making."""
    chat(Contender("python", target), 1)
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {threads})"
    for stored in tables_for(PostgresBackend if is_postgres(target) else SqliteBackend, None).official:
        columns = ", ".join(stored.c.keys()[1:])
        run_sql(
            target,
            f"{numbers} INSERT INTO {stored.name} (thread_id, {columns}) SELECT CAST(n AS TEXT), {columns} "
            f"FROM numbers CROSS JOIN (SELECT * FROM {stored.name} WHERE thread_id = 'benchmark') AS template",
        )
    if is_postgres(target):
        run_sql(target, "VACUUM ANALYZE")
        run_sql(target, "CHECKPOINT")


def operations(saver: SQLSaver, thread_id: str) -> dict[str, Callable[[], Any]]:
    return {
        "read the latest checkpoint": partial(saver.get_tuple, config(thread_id)),
        "put": partial(put, saver, {"messages": [AIMessage("more")]}, config(thread_id)),
        "first page of list_threads": saver.list_threads,
        "prune one thread": partial(saver.prune, [thread_id]),
    }


def latencies(kind: str, server: PostgresServer, sizes: list[int]) -> list[list[str]]:
    seconds = defaultdict[str, dict[int, list[float]]](lambda: defaultdict(list))
    with ExitStack() as stack:
        savers = {}
        for size in sizes:
            fill(target := stack.enter_context(fresh_database(kind, server)), size)
            savers[size] = stack.enter_context(SQLSaver(target))
        chosen = {size: random.Random(0).sample(range(size), SAMPLES) for size in sizes}
        for sample in range(SAMPLES):
            for size, saver in savers.items():
                for name, operation in operations(saver, str(chosen[size][sample])).items():
                    started = time.perf_counter()
                    operation()
                    seconds[name][size].append(time.perf_counter() - started)
    medians = {name: [median(by_size[size]) for size in sizes] for name, by_size in seconds.items()}
    return [
        [kind, name, f"{few * 1000:.2f}", f"{many * 1000:.2f}", f"{many / few:.2f}x"]
        for name, (few, many) in medians.items()
    ]


def _first_item(contender: Contender) -> None:
    with contender.open() as saver:
        next(saver.list(config()))


def _long_thread(target: str) -> None:
    """2,000 checkpoints with a message added at every other one, as in a chat."""
    messages, latest = [AIMessage(text) for text in texts(1000, 95)], config()
    with SQLSaver(target) as saver:
        for step in range(2000):
            latest = put(saver, {"messages": messages[: step // 2 + 1]}, latest)


def listing_memory(kind: str, server: PostgresServer) -> list[str]:
    with fresh_database(kind, server) as target:
        isolated(_long_thread, target)
        return [
            kind,
            *(f"{isolated(_first_item, Contender(name, target))[1] / 1e6:.0f}" for name in ("official", "python")),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs=2, default=[10_000, 100_000])
    sizes = parser.parse_args().threads
    with PostgresServer(fsync=True) as server:
        print(machine(), end="\n\n")
        memory = [listing_memory(kind, server) for kind in DATABASES]
        print(table(["first item of 2,000", "official: MB", "ours: MB"], memory), end="\n\n")
        rows = [row for kind in DATABASES for row in latencies(kind, server, sizes)]
        print(table(["database", "operation", *(f"{size:,} threads: ms" for size in sizes), "ratio"], rows))


if __name__ == "__main__":
    main()
