"""The first page at 10,000 and 100,000 threads, and what indexes cost a put: `python -m benchmarks.finding`."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

from benchmarks.measuring import DATABASES, fresh_database, machine, table
from langgraph_compat import SQLSaver
from tests.support import PostgresServer
from tests.support.cli import run
from tests.support.crowds import INDEX_FLAGS, add_crowd
from tests.support.savers import config, put

PAGE = 20


def operations(saver: SQLSaver) -> dict[str, Callable[[], Any]]:
    recent = partial(saver.list_threads, order="recent", limit=PAGE)
    return {
        "everyone": recent,
        "a user with 50 threads": partial(recent, metadata={"user_id": "7"}),
        "that user's unarchived threads": partial(recent, metadata={"user_id": "7", "archived": False}),
        "a team with 1% of all threads": partial(recent, metadata={"team": "7"}),
        "a region with half of them": partial(recent, metadata={"region": "1"}),
        "put": partial(put, saver, {"n": [1]}, config("written"), {"user_id": "writer"}),
    }


def measured(savers: list[SQLSaver], samples: int) -> dict[str, list[float]]:
    """By operation, the median seconds on each saver."""
    seconds = defaultdict[str, list[list[float]]](lambda: [[] for _ in savers])
    for _ in range(samples):
        for at, saver in enumerate(savers):
            for name, operation in operations(saver).items():
                started = time.perf_counter()
                found = operation()
                seconds[name][at].append(time.perf_counter() - started)
                assert name == "put" or len(found) == PAGE
    return {name: list(map(median, times)) for name, times in seconds.items()}


def rows_for(kind: str, server: PostgresServer, sizes: list[int], only_indexed: bool, samples: int) -> list[list[str]]:
    rows = []
    with ExitStack() as stack:
        targets = [stack.enter_context(fresh_database(kind, server)) for _ in sizes]
        for target, size in zip(targets, sizes, strict=True):
            add_crowd(target, size, marked=True)
        savers = [stack.enter_context(SQLSaver(target)) for target in targets]
        for indexed in (True,) if only_indexed else (False, True):
            for target in targets if indexed else ():
                assert run("migrate", target, *INDEX_FLAGS).status == 0
            for name, (few, many) in measured(savers, samples).items():
                times = f"{few * 1000:.2f}", f"{many * 1000:.2f}", f"{many / few:.2f}x"
                rows.append([kind, "yes" if indexed else "no", name, *times])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("--samples", type=int, default=21)
    parser.add_argument("--only-indexed", action="store_true")
    options = parser.parse_args()
    with PostgresServer(fsync=True) as server:
        print(machine(), end="\n\n")
        rows = [
            row
            for kind in DATABASES
            for row in rows_for(kind, server, options.threads, options.only_indexed, options.samples)
        ]
    print(
        table(
            ["database", "indexes", "page of 20 for", *(f"{n:,} threads: ms" for n in options.threads), "ratio"], rows
        )
    )


if __name__ == "__main__":
    main()
