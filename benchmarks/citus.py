"""What a Citus cluster costs against plain Postgres, and how evenly rows spread: `python -m benchmarks.citus URL`.

URL is a superuser's, on the coordinator. The plain database is on the same server, so both have the same settings.
The servers' CPU time is counted only if they run on this machine, under Linux.
"""

import argparse
import os
import random
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.measuring import machine, table
from langgraph_compat import SQLSaver
from langgraph_compat.backends.postgres.libpq import PsycopgConnection
from tests.support import run_sql
from tests.support.agents import converse, stock_agent, text
from tests.support.citus import Cluster
from tests.support.savers import LAYOUTS, config, put

SHARDS, SPREAD_THREADS = 32, 100_000
SIZED_THREADS, SIZED_TURNS = 10, 10
_SESSIONS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"


def server_seconds(urls: list[str]) -> Counter[int]:
    """The CPU time of each session in these databases."""
    seconds = Counter[int]()
    for url in urls:
        for (pid,) in run_sql(url, _SESSIONS + " AND pid <> pg_backend_pid()"):
            with suppress(OSError):
                seconds[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    return seconds


def operations(saver: SQLSaver) -> dict[str, Callable[[str], Any]]:
    """In an order in which each has something to do to a new thread."""
    agent = stock_agent(saver)
    return {
        "an agent's turn with a tool call": lambda name: converse(agent, 1, name, durability="sync"),
        "read the latest checkpoint": lambda name: saver.get_tuple(config(name)),
        "the first put of a thread": lambda name: put(saver, {"log": [text(name, 100)]}, config(f"other {name}")),
        "prune one thread": lambda name: saver.prune([name]),
        "a page of 20 threads": lambda name: saver.list_threads(limit=20),
        "copy_thread": lambda name: saver.copy_thread(name, f"copy of {name}"),
        "delete one thread": saver.delete_thread,
    }


def measure(operation: Callable[[str], Any], names: list[str], nodes: list[str]) -> tuple[float, float, float]:
    """For one call: the median milliseconds, the servers' CPU milliseconds, and the client's round trips."""
    execute, sent, seconds = PsycopgConnection.execute, count(), []

    def counting(*arguments: Any) -> Any:
        next(sent)
        return execute(*arguments)

    before = server_seconds(nodes)
    with patch.object(PsycopgConnection, "execute", counting):
        for name in names:
            started = time.perf_counter()
            operation(name)
            seconds.append(time.perf_counter() - started)
    cpu = sum((server_seconds(nodes) - before).values())
    return median(seconds) * 1000, cpu * 1000 / len(names), next(sent) / len(names)


def costs(sides: list[list[str]], layout: str, samples: int) -> Iterator[list[str]]:
    results = defaultdict(list)
    for nodes in sides:
        with SQLSaver(nodes[0], layout=layout) as saver:
            for title, operation in operations(saver).items():
                for number in range(8):  # connects to each worker, and prepares the statements
                    operation(f"warm {number}")
                results[title].append(measure(operation, [f"t{n}" for n in range(samples)], nodes))
    for title, both in results.items():
        yield [title, *("{:.1f} / {:.1f}".format(*pair) for pair in zip(*both, strict=True))]


def thread_size(url: str, layout: str) -> str:
    with SQLSaver(url, layout=layout, schema=layout) as saver:
        saver.setup()
        before, agent = saver.stats().disk_bytes, stock_agent(saver)
        for number in range(SIZED_THREADS):
            converse(agent, SIZED_TURNS, f"t{number}")
        return f"{(saver.stats().disk_bytes - before) / SIZED_THREADS / 1000:.0f}"


def spread(url: str) -> Iterator[list[str]]:
    rng = random.Random(0)
    kinds = {
        "UUIDs": lambda _: str(uuid.UUID(int=rng.getrandbits(128))),
        "`user-1`, `user-2`, ...": lambda number: f"user-{number}",
    }
    for title, name in kinds.items():
        run_sql(url, "TRUNCATE checkpoints")
        listed = ",".join(map(name, range(SPREAD_THREADS)))
        run_sql(
            url,
            "INSERT INTO checkpoints (thread_id, checkpoint_id, checkpoint) "
            f"SELECT unnest('{{{listed}}}'::text[]), '1', '{{}}'",
        )
        counted = run_sql(
            url,
            "SELECT nodename, nodeport, result::int FROM "
            "run_command_on_placements('checkpoints', 'SELECT count(*) FROM %s')",
        )
        by_worker = Counter[tuple[str, int]]()
        for host, port, rows in counted:
            by_worker[host, port] += rows
        assert by_worker.total() == SPREAD_THREADS
        groups = [rows for *_, rows in counted], [*by_worker.values()]
        yield [title, *(f"{min(rows):,} to {max(rows):,}" for rows in groups)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--layout", default="python")
    parser.add_argument("--samples", type=int, default=40)
    given = parser.parse_args()
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(given.url, SHARDS))
        plain, url = stack.enter_context(cluster.database_without_citus()), stack.enter_context(cluster.database())
        [(citus, fsync)] = run_sql(url, "SELECT current_setting('citus.version'), current_setting('fsync')")
        print(f"{machine()}, Citus {citus}, {len(cluster.workers)} workers, {SHARDS} shards, fsync {fsync}", end="")
        print(f", load {os.getloadavg()[0]:.1f}\n")
        sides = [[plain], [url, *(cluster.through(worker, url) for worker in cluster.workers)]]
        header = ["plain / Citus", "ms", "the servers' CPU, ms", "the client's round trips"]
        print(table(header, [*costs(sides, given.layout, given.samples)]), end="\n\n")
        sizes = [[layout, thread_size(plain, layout)] for layout in LAYOUTS]
        print(table(["layout", f"an agent's thread of {SIZED_TURNS} turns, with indexes: kB"], sizes), end="\n\n")
        print(table([f"{SPREAD_THREADS:,} threads named by", "per shard", "per worker"], [*spread(url)]))


if __name__ == "__main__":
    main()
