"""How clean-up scales, and how long it holds up another writer: `python -m benchmarks.cleanup`."""

import argparse
import gc
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage

from benchmarks.measuring import DATABASES, fresh_database, machine, table
from langgraph_compat import SQLSaver, export_archive
from tests.support import PostgresServer
from tests.support.agents import converse, text
from tests.support.savers import config, put
from tests.support.writing_agent import writing_agent


def _cpu_seconds(action: Callable[[], object]) -> float:
    gc.collect()
    started = time.process_time()
    action()
    return time.process_time() - started


def _costs(target: str, steps: int, plain_export: bool) -> dict[str, tuple[float, int]]:
    """Each operation's CPU time, and the bytes that it should follow."""
    messages, latest = [AIMessage(text(n, 150), id=str(n)) for n in range(steps)], config()
    with SQLSaver(target, layout="compact") as saver, tempfile.TemporaryDirectory() as folder:
        for step in range(steps):
            latest = put(saver, {"messages": messages[: step + 1]}, latest)
        stored, file = saver.stats().bytes, Path(folder, "archive.jsonl")
        costs = {"verify": (_cpu_seconds(saver.verify), stored)}
        for name in ("export --shared", "export")[: 1 + plain_export]:
            took = _cpu_seconds(partial(export_archive, saver, file, shared=name != "export"))
            costs[name] = took, file.stat().st_size
        return costs | {"prune": (_cpu_seconds(partial(saver.prune, ["t"])), stored)}


def scaling(kind: str, server: PostgresServer, steps: int, plain_export: bool) -> Iterator[list[str]]:
    measured = []
    for count in (10, steps // 10, steps):  # the first compiles the statements
        with fresh_database(kind, server) as target:
            measured.append(_costs(target, count, plain_export))
    for name, (took, size) in measured[2].items():
        few_took, few_size = measured[1][name]
        yield [kind, name, f"{took:.2f}", f"{size / 1e6:.1f}", f"{took / few_took:.1f}x", f"{size / few_size:.1f}x"]


def _write_until_told(target: str, parent: Connection) -> None:
    longest, wal = 0.0, 0
    with SQLSaver(target) as saver:
        latest = put(saver, {"n": [0]}, config("other"))
        parent.send("writing")
        while not parent.poll(0.01):
            started = time.monotonic()
            latest = put(saver, {"n": [0]}, latest)
            longest = max(longest, time.monotonic() - started)
            with suppress(FileNotFoundError):
                wal = max(wal, os.stat(f"{target}-wal").st_size)
    parent.send((longest, wal))


def stalls(server: PostgresServer, checkpoints: int) -> Iterator[list[str]]:
    actions: dict[str, Callable[[SQLSaver], object]] = {
        "prune": lambda saver: saver.prune(["t"]),
        "delete": lambda saver: saver.delete_thread("t"),
        "erase": lambda saver: saver.erase_threads(metadata={"user_id": "42"}),
        "erase, rewrite=False": lambda saver: saver.erase_threads(metadata={"user_id": "42"}, rewrite=False),
    }
    for name, action in actions.items():
        with fresh_database("sqlite", server) as target, SQLSaver(target) as saver:
            latest = config()
            for _ in range(checkpoints):
                latest = put(saver, {"file": random.randbytes(10**6)}, latest, {"user_id": "42"})
            put(saver, {"file": random.randbytes(2 * 10**7)}, config("stays"))
            saver.close()  # which empties the WAL
            ours, theirs = multiprocessing.Pipe()
            writer = multiprocessing.get_context("spawn").Process(
                target=_write_until_told, args=(target, theirs), daemon=True
            )
            writer.start()
            ours.recv()
            started = time.monotonic()
            action(saver)
            took = time.monotonic() - started
            ours.send("stop")
            longest, wal = ours.recv()
            writer.join()
        yield [name, f"{took:.1f}", f"{longest:.2f}", f"{wal / 1e6:.0f}"]


def deep_agent_thread(turns: int) -> list[str]:
    with SQLSaver(":memory:") as saver:
        agent = writing_agent(saver)
        agent.invoke({"messages": [HumanMessage("write /notes.md")]}, config())
        converse(agent, turns - 1)
        before = saver.stats()
        saver.prune(["t"])
        after = saver.stats()
    return [str(before.checkpoints), str(after.checkpoints), f"{before.bytes / 1e6:.1f}", f"{after.bytes / 1e6:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["agent", "scaling", "stalls"])
    parser.add_argument("--steps", type=int, default=3000, help="checkpoints of the growing thread")
    parser.add_argument("--megabytes", type=int, default=900, help="checkpoints of 1 MB beside the other writer")
    parser.add_argument("--plain-export", action="store_true", help="also version 1, which writes gigabytes")
    given = parser.parse_args()
    print(machine(), end="\n\n")
    if "agent" in given.parts:
        print(table(["checkpoints", "after prune", "MB", "after prune"], [deep_agent_thread(110)]), end="\n\n")
    with PostgresServer(fsync=True) as server:
        if "scaling" in given.parts:
            rows = [row for kind in DATABASES for row in scaling(kind, server, given.steps, given.plain_export)]
            heads = ["database", "operation", "CPU: s", "MB", "CPU, to a tenth of the steps", "MB, to a tenth"]
            print(table(heads, rows), end="\n\n")
        if "stalls" in given.parts:
            heads = ["SQLite", "takes: s", "another process's longest put: s", "largest WAL: MB"]
            print(table(heads, list(stalls(server, given.megabytes))))


if __name__ == "__main__":
    main()
