"""Copy beside a loop through the official savers, and the peak memory of copy, export and import.

Run it from the project's root: `python -m benchmarks.exchange [speed|memory]`.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import add
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import END, START, MessagesState, StateGraph

from benchmarks.copying import official_loop
from benchmarks.measuring import fresh_database, machine, table
from langgraph_compat import copy_threads
from langgraph_compat.reader.stream import read_thread
from langgraph_compat.transfer import access
from langgraph_compat.transfer.copy import ThreadCopier
from langgraph_compat.wire import codec
from langgraph_compat.wire.records import Address, Checkpoint, CheckpointRecord, Write
from tests.support import KINDS, PostgresServer, official_saver, run_sql

NewDatabase = Callable[[str], str]


class Counter(TypedDict):
    count: Annotated[int, add]


def _words(count: int, generator: random.Random) -> str:
    return " ".join(generator.randbytes(3).hex() for _ in range(count))


def _chats(saver: Any, threads: int, turns: int) -> None:
    generator = random.Random(0)
    builder = StateGraph(MessagesState).add_node("model", lambda _: {"messages": [AIMessage(_words(150, generator))]})
    graph = builder.add_edge(START, "model").compile(saver)
    for thread, _ in itertools.product(range(threads), range(turns)):
        graph.invoke({"messages": [HumanMessage(_words(40, generator))]}, {"configurable": {"thread_id": str(thread)}})


def _counter(saver: Any, steps: int) -> None:
    builder = StateGraph(Counter).add_node("step", lambda _: {"count": 1}).add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: END if state["count"] >= steps else "step")
    builder.compile(saver).invoke({"count": 0}, {"configurable": {"thread_id": "0"}, "recursion_limit": steps + 1})


WORKLOADS: dict[str, Callable[[Any], None]] = {
    "1 chat of 60 turns": lambda saver: _chats(saver, 1, 60),
    "20 chats of 10 turns": lambda saver: _chats(saver, 20, 10),
    "100 chats of 1 turn": lambda saver: _chats(saver, 100, 1),
    "a loop of 1,000 steps": lambda saver: _counter(saver, 1000),
}


def _seconds(copy: Callable[[str, str], Any], source: str, target: str) -> float:
    started = time.perf_counter()
    copy(source, target)
    seconds = time.perf_counter() - started
    count = "SELECT count(*) FROM checkpoints"
    assert run_sql(target, count) == run_sql(source, count)
    return seconds


def speed(new_database: NewDatabase, repeats: int) -> Iterator[list[str]]:
    """Each side writes to tables that it has just made. Making them is not timed."""
    for (name, fill), source_kind in itertools.product(WORKLOADS.items(), KINDS):
        with official_saver(source := new_database(source_kind)) as saver:
            fill(saver)
        for target_kind in KINDS:
            theirs, ours = [], []
            for _ in range(repeats):
                with official_saver(target := new_database(target_kind)):
                    theirs.append(_seconds(official_loop, source, target))
                copy_threads(source, target := new_database(target_kind), thread_ids=[])
                ours.append(_seconds(copy_threads, source, target))
            loop, copy = statistics.median(theirs), statistics.median(ours)
            yield [name, f"{source_kind} to {target_kind}", f"{loop:.3f}", f"{copy:.3f}", f"{loop / copy:.1f}x"]


def _long_thread(template: CheckpointRecord, length: int) -> Iterator[CheckpointRecord]:
    """A real checkpoint over and over, each time with a new id, version and value."""
    assert isinstance(template.checkpoint, Checkpoint)
    for step in range(length):
        value = codec.dump("msgpack", [f"note {step}"])
        versions = dict.fromkeys([*template.checkpoint.channel_versions, "notes"], f"{step + 1:032}.0.5")
        fields = template.checkpoint.fields | {"id": f"{step:036}", "channel_versions": versions}
        yield replace(
            template,
            address=Address("long", "", f"{step:036}"),
            parent_id=f"{step - 1:036}" if step else None,
            checkpoint=Checkpoint(fields, template.checkpoint.channel_values | {"notes": value}),
            writes=(Write("", "task", 0, "notes", value),),
        )


# Linux counts a child's peak from its parent's size, so a small process starts the command.
_MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "langgraph_compat", *sys.argv[1:]], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))"""


def _peak_megabytes(*arguments: str) -> float:
    return float(subprocess.run([sys.executable, "-c", _MEASURE, *arguments], check=True, capture_output=True).stdout)


def memory(new_database: NewDatabase, folder: str, lengths: list[int]) -> Iterator[list[str]]:
    """One thread, the hardest case, through each reader and each writer."""
    with official_saver(seed := new_database("sqlite")) as saver:
        _counter(saver, 2)
    with access.database_for(seed, write=False) as store, access.transaction(store, write=False) as link:
        *_, template = read_thread(link, "0")
    assert isinstance(template, CheckpointRecord)
    peaks: dict[str, list[float]] = {}
    for length in lengths:
        sqlite, postgres, archive = new_database("sqlite"), new_database("postgres"), f"{folder}/{length}.jsonl"
        with access.database_for(sqlite, write=True) as store:
            ThreadCopier(store).move("long", partial(_long_thread, template, length))
        for name, arguments in {
            "copy, sqlite to postgres": ("copy", sqlite, postgres),
            "export from postgres": ("export", postgres, "-o", archive),
            "import into sqlite": ("import", new_database("sqlite"), archive),
        }.items():
            peaks.setdefault(name, []).append(_peak_megabytes(*arguments))
    for name, (short, long) in peaks.items():
        yield [name, f"{short:.0f}", f"{long:.0f}", f"{long / short:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "memory"], help="by default, both")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each copy; the median is shown")
    parser.add_argument("--lengths", type=int, nargs=2, default=[10_000, 100_000], metavar="CHECKPOINTS")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(PostgresServer(fsync=True))

        def new_database(kind: str) -> str:
            return stack.enter_context(fresh_database(kind, server))

        print(machine())
        if options.part != "memory":
            header = ["workload", "direction", "official loop (s)", "copy (s)", "faster by"]
            print("\n" + table(header, list(speed(new_database, options.repeats))), flush=True)
        if options.part != "speed":
            header = ["peak memory", *(f"{length:,} checkpoints (MB)" for length in options.lengths), "growth"]
            print("\n" + table(header, list(memory(new_database, folder, options.lengths))))


if __name__ == "__main__":
    main()
