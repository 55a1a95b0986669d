"""The sidebar, the whole conversation and moving in, at ten times the usual size: `python -m benchmarks.tenfold`.

Time may grow as the data does. Memory may too, unless the work needs only a page or one thread at a time.
"""

import argparse
import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.catalog import LAYOUTS
from benchmarks.measuring import DATABASES, fresh_database, isolated, machine, table
from benchmarks.tenfold_data import AGENTS, WARM_UP, write_conversation, write_dev_folder
from langgraph_compat import SQLSaver, copy_threads
from tests.support import PostgresServer, official_saver
from tests.support.agents import MESSAGES_PER_TURN
from tests.support.cli import run
from tests.support.crowds import INDEX_FLAGS, add_crowd

# The usual sizes: threads behind the sidebar, turns of a conversation, and the threads and turns that move in.
CROWD, TURNS, MOVED_THREADS, MOVED_TURNS = 2_000, 15, 15, 5
PAGE = 20
# How far a growth may pass its goal. Times vary that much between runs, and the allocator keeps freed memory.
NOISE = 1.5


class Case(NamedTuple):
    title: str
    has_bounded_memory: bool = False


class Cost(NamedTuple):
    # The size of the data, in any unit.
    size: float
    cpu: float
    seconds: float
    memory: int


Measured = Iterator[tuple[Case, str, str, Cost]]


def _clocked(action: Callable[[], object]) -> tuple[float, float]:
    used, started = time.process_time(), time.perf_counter()
    action()
    return time.process_time() - used, time.perf_counter() - started


def _cost(size: float, function: Callable[..., tuple[float, float]], *arguments: Any) -> Cost:
    times, memory = isolated(function, *arguments)
    return Cost(size, *times, memory)


def _read(target: str, method: str, options: dict[str, Any], expected: int) -> tuple[float, float]:
    """A short call is made again, since the first also connects and compiles its statements."""

    def call() -> None:
        found = getattr(saver, method)(**options)
        assert sum(not (isinstance(item, dict) and item["summary"]) for item in found) == expected

    with SQLSaver(target) as saver:
        return first if (first := _clocked(call))[1] > 0.5 else _clocked(call)


def _index(target: str) -> None:
    assert run("migrate", target, *INDEX_FLAGS).status == 0


def sidebar(server: PostgresServer, scale: float) -> Measured:
    threads = max(50, round(CROWD * scale))
    for kind in DATABASES:
        with fresh_database(kind, server) as target:
            isolated(add_crowd, target, threads)
            for indexes in "no index", "indexed":
                if indexes == "indexed":
                    isolated(_index, target)
                for whose, metadata in ("everyone", None), ("one user", {"user_id": "0"}):
                    options = {"order": "recent", "metadata": metadata, "limit": PAGE}
                    cost = _cost(threads, _read, target, "list_threads", options, PAGE)
                    yield Case(f"sidebar of {whose}, {indexes}", True), kind, "python", cost


def _retain(target: str) -> tuple[float, float]:
    with SQLSaver(target) as saver:
        saver.apply_retention(keep_last=10**6)  # deletes nothing, and loads the code
        return _clocked(partial(saver.apply_retention, keep_last=1))


def conversation(server: PostgresServer, scale: float, agent: str) -> Measured:
    turns = max(1, round(TURNS * scale))
    whole = "get_messages", {"thread_id": "t", "full": True}, MESSAGES_PER_TURN * turns
    with fresh_database("sqlite", server) as source:
        isolated(write_conversation, source, agent, turns)
        for kind, layout in product(DATABASES, LAYOUTS):
            with fresh_database(kind, server) as target:
                isolated(partial(copy_threads, source, target, layout=layout))
                steps = {
                    Case(f"{agent}: in the sidebar"): (_read, target, "list_threads", {}, 1),
                    Case(f"{agent}: newest page"): (_read, target, whole[0], whole[1] | {"limit": 4}, 4),
                    Case(f"{agent}: all messages"): (_read, target, *whole),
                    Case(f"{agent}: retention"): (_retain, target),
                    Case(f"{agent}: all, after retention"): (_read, target, *whole),
                }
                yield from ((case, kind, layout, _cost(turns, *step)) for case, step in steps.items())


def _move(source: str, is_saver: bool, target: str, layout: str, threads: int) -> tuple[float, float]:
    def copy() -> None:
        assert copy_threads(origin, target, layout=layout).written == threads

    with official_saver(source, setup=False) if is_saver else nullcontext() as saver:
        # A subclass is the harder case, since its storage may not be what it lists.
        origin = type("Subclass", (type(saver),), {})(saver.conn) if is_saver else source
        copy_threads(origin, target, layout=layout, thread_ids=[WARM_UP])
        return _clocked(copy)


def moving_in(server: PostgresServer, scale: float, is_long: bool) -> Measured:
    """The source saver is a subclass of the official one for the target's database."""
    threads, turns = (1, max(1, round(MOVED_TURNS * scale))) if is_long else (max(1, round(MOVED_THREADS * scale)), 2)
    what = "one long thread" if is_long else "many threads"
    with TemporaryDirectory() as folder:
        isolated(write_dev_folder, folder, threads, turns)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        for kind in DATABASES:
            with fresh_database(kind, server) as database:
                isolated(copy_threads, folder, database)
                sources = {
                    Case(f"{what} from a saver", not is_long): (database, True),
                    Case(f"{what} from `langgraph dev`"): (folder, False),
                }
                for (case, source), layout in product(sources.items(), LAYOUTS):
                    with fresh_database(kind, server) as target:
                        yield case, kind, layout, _cost(size, _move, *source, target, layout, threads)


PARTS: dict[str, Callable[[PostgresServer, float], Measured]] = {
    "sidebar": sidebar,
    **{
        name: partial(conversation, agent=agent)
        for name, agent in zip(("summarized", "trimmed", "deep-summarized", "deep-trimmed"), AGENTS, strict=True)
    },
    "many-threads": partial(moving_in, is_long=False),
    "long-thread": partial(moving_in, is_long=True),
}


def missed_goals(case: Case, usual: Cost, large: Cost) -> list[str]:
    data = large.size / usual.size
    goals = {"cpu": data, "seconds": data, "memory": 1 if case.has_bounded_memory else data}
    return [name for name, goal in goals.items() if getattr(large, name) > NOISE * goal * getattr(usual, name)]


def _row(case: Case, kind: str, layouts: dict[str, list[Cost]]) -> list[str]:
    def cell(show: Callable[[Cost, Cost], str]) -> str:
        return " / ".join(show(*costs) for costs in layouts.values())

    usual, large = layouts["python"]
    missed = [f"{layout}: {name}" for layout, costs in layouts.items() for name in missed_goals(case, *costs)]
    return [
        case.title,
        kind,
        f"{large.size / usual.size:.0f}x",
        cell(lambda usual, _: f"{usual.cpu * 1000:.0f}"),
        cell(lambda _, large: f"{large.cpu * 1000:.0f}"),
        cell(lambda usual, large: f"{large.cpu / usual.cpu:.1f}x"),
        cell(lambda usual, large: f"{large.seconds / usual.seconds:.1f}x"),
        cell(lambda usual, _: f"{usual.memory / 1e6:.0f}"),
        cell(lambda _, large: f"{large.memory / 1e6:.0f}"),
        cell(lambda usual, large: f"{large.memory / usual.memory:.1f}x"),
        ", ".join(missed) or "none",
    ]


def rows_for(part: str, server: PostgresServer, scale: float) -> list[list[str]]:
    found = defaultdict[Case, dict[str, dict[str, list[Cost]]]](lambda: {kind: defaultdict(list) for kind in DATABASES})
    for factor in 1, 10:
        for case, kind, layout, cost in PARTS[part](server, scale * factor):
            found[case][kind][layout].append(cost)
    return [_row(case, kind, layouts) for case, kinds in found.items() for kind, layouts in kinds.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the usual sizes")
    options = parser.parse_args()
    gc.freeze()  # or each process's first collection copies the pages that it shares with this one
    with PostgresServer(fsync=False) as server:
        rows = [row for part in options.parts for row in rows_for(part, server, options.scale)]
    header = ["python / compact", "database", "data", "CPU ms: usual", "ten times", "growth", "of elapsed time"]
    print(machine(), table([*header, "peak MB: usual", "ten times", "growth", "goals missed"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
