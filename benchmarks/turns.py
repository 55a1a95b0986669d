"""What a short agent turn costs in statements, syncs, thread switches and CPU: `python -m benchmarks.turns`.

The counts are steadier than the times of `python -m benchmarks`, and explain them.
"""

import asyncio
import gc
import resource
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.catalog import LAYOUTS
from benchmarks.measuring import DATABASES, fresh_database, isolated, machine, table
from benchmarks.savers import NO_WORK, Contender
from tests.support import PostgresServer, run_sql
from tests.support.agents import aconverse, converse, deep_agent, stock_agent

SAVERS = (NO_WORK, "official", *LAYOUTS)
ROUNDS, USERS = 20, 16
# By title: the agent, and the turns in each of a saver's rounds.
WORKLOADS = {"short threads": (stock_agent, 3), "deepagents": (deep_agent, 2), "async users": (stock_agent, USERS)}


def round_of(title: str, contender: Contender, stack: ExitStack) -> Callable[[int], Any]:
    """Opens the saver, and returns what runs the round of a given number."""
    build, turns = WORKLOADS[title]
    if title != "async users":
        agent = build(stack.enter_context(contender.open()))
        return lambda at: converse(agent, turns, "t" if title == "deepagents" else str(at), start=at * turns)
    runner = stack.enter_context(asyncio.Runner())
    agent = build(stack.enter_context(contender.open_on(runner)))

    async def everyone(at: int) -> None:
        await asyncio.gather(*(aconverse(agent, 1, f"{user}-{at // 10}", start=at) for user in range(USERS)))

    return lambda at: runner.run(everyone(at))


def _usage() -> tuple[float, float, float]:
    return time.perf_counter(), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def timings(title: str, contenders: list[Contender]) -> dict[str, list[float]]:
    """For each saver, a turn's seconds, CPU seconds and thread switches. The savers alternate round by round."""
    costs = defaultdict[str, list[list[float]]](list)
    with ExitStack() as stack:
        rounds = {contender.name: round_of(title, contender, stack) for contender in contenders}
        gc.collect()
        for at in range(ROUNDS):
            for name, run in rounds.items():
                before = _usage()
                run(at)
                costs[name].append([(b - a) / WORKLOADS[title][1] for a, b in zip(before, _usage(), strict=True)])
    return {name: list(map(median, zip(*found[1:], strict=True))) for name, found in costs.items()}


def first_turn(title: str, contender: Contender) -> float:
    """How many seconds longer a new process's first round takes than its third."""
    with ExitStack() as stack:
        run, seconds = round_of(title, contender, stack), []
        gc.collect()
        for at in range(3):
            started = time.perf_counter()
            run(at)
            seconds.append(time.perf_counter() - started)
    return seconds[0] - seconds[2]


def _run_all(title: str, contender: Contender) -> None:
    with ExitStack() as stack:
        run = round_of(title, contender, stack)
        for at in range(ROUNDS):
            run(at)


def sqlite_counts(title: str, contender: Contender) -> tuple[int, int]:
    """The statements, and the commits of writes at `synchronous=FULL`."""
    counts, connect = Counter[str](), sqlite3.connect

    def traced(*arguments: Any, **options: Any) -> sqlite3.Connection:
        is_synced, has_written = True, False

        def note(text: str) -> None:
            nonlocal is_synced, has_written
            counts["statements"] += 1
            counts["syncs"] += text == "COMMIT" and is_synced and has_written
            has_written = text != "COMMIT" and (has_written or text.lstrip().startswith("INSERT"))
            is_synced = text.endswith("2") if text.startswith("PRAGMA synchronous = ") else is_synced

        (connection := connect(*arguments, **options)).set_trace_callback(note)
        return connection

    with patch.object(sqlite3, "connect", traced):
        _run_all(title, contender)
    return counts["statements"], counts["syncs"]


def postgres_counts(title: str, contender: Contender) -> tuple[int, int]:
    """The statements, and the syncs of the write-ahead log."""
    ask = partial(run_sql, contender.target)
    ask("CREATE EXTENSION pg_stat_statements")
    ask("SELECT pg_stat_statements_reset(), pg_stat_reset_shared('wal')")
    _run_all(title, contender)
    time.sleep(0.5)  # a session reports its counts as it ends
    [(statements, syncs)] = ask("SELECT sum(calls), (SELECT wal_sync FROM pg_stat_wal) FROM pg_stat_statements")
    return int(statements), syncs


def rows_of(title: str, kind: str, server: PostgresServer) -> list[list[str]]:
    with ExitStack() as stack:

        def new(name: str) -> Contender:
            (contender := Contender(name, stack.enter_context(fresh_database(kind, server)))).setup()
            return contender

        rows, turns = [], ROUNDS * WORKLOADS[title][1]
        for name, (seconds, cpu, switches) in isolated(timings, title, list(map(new, SAVERS)))[0].items():
            count = sqlite_counts if kind == "sqlite" else postgres_counts
            counts = (0, 0) if name == NO_WORK else isolated(count, title, new(name))[0]
            start = median(isolated(first_turn, title, new(name))[0] for _ in range(3))
            figures = [f"{one:.1f}" for one in (*(total / turns for total in counts), cpu * 1000, seconds * 1000)]
            rows.append([title, kind, name, *figures[:2], f"{switches:.0f}", *figures[2:], f"{start * 1000:.0f}"])
        return rows


def main() -> None:
    for title in WORKLOADS:
        with ExitStack() as stack:
            round_of(title, Contender(NO_WORK), stack)(0)  # lazy imports are nobody's cost
    settings = {"synchronous_commit": "on", "shared_preload_libraries": "pg_stat_statements"}
    with PostgresServer(fsync=True, settings=settings) as server:
        rows = [row for title in WORKLOADS for kind in DATABASES for row in rows_of(title, kind, server)]
    costs = ["statements", "syncs", "thread switches", "CPU ms", "ms", "starting: ms"]
    print(machine(), table(["workload", "database", "saver", *costs], rows), sep="\n\n")


if __name__ == "__main__":
    main()
