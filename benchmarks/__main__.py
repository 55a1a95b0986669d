"""Our layouts beside the official saver: `python -m benchmarks [WORKLOAD ...]`. Prints tables and missed goals."""

import argparse
import os
import sys
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.catalog import GROUPS, LAYOUTS, WORKLOADS, Workload
from benchmarks.measuring import DATABASES, fresh_database, isolated, machine, table
from benchmarks.reporting import Result, Results, missed_goals, plot, report
from benchmarks.savers import NO_WORK, Contender
from tests.support import PostgresServer
from tests.support.proxy import far_away


def measure(workload: Workload, kind: str, saver: str, server: PostgresServer | None) -> Result:
    with ExitStack() as stack:
        target = stack.enter_context(fresh_database(kind, server))
        source = stack.enter_context(fresh_database(kind, server)) if workload.copies else ""
        contender = Contender(saver, target, workload.encrypted, workload.lent, source)
        contender.setup()
        # No run pays for flushing what the one before it wrote.
        if server:
            server.execute("CHECKPOINT")
        os.sync()
        is_far = workload.distance and kind == "postgres"
        with far_away(target, workload.distance) if is_far else nullcontext(target) as reached:
            seconds, memory = isolated(workload.run, replace(contender, target=reached), workload.size)
        return Result(seconds, contender.disk_bytes(), memory)


def measure_all(chosen: dict[str, Workload], rounds: int, server: PostgresServer | None) -> Results:
    runs = defaultdict[tuple[str, str, str], list[Result]](list)
    for name, workload in chosen.items():
        if workload.times_a_graph:
            workload.run(Contender(NO_WORK), 1)  # lazy imports are nobody's cost
        savers = ["official", *workload.layouts]
        for round_ in range(1 if workload.is_long else rounds):
            if workload.times_a_graph:
                runs[name, "", NO_WORK].append(measure(workload, "sqlite", NO_WORK, server))
            first = round_ % len(savers)
            for kind in workload.databases:
                for saver in savers[first:] + savers[:first]:
                    runs[name, kind, saver].append(result := measure(workload, kind, saver, server))
                    print(f"{name}, {kind}, {saver}: {result.seconds:.2f} s", file=sys.stderr)
    return {key: Result(*map(median, zip(*found, strict=True))) for key, found in runs.items()}


def choose(options: argparse.Namespace) -> dict[str, Workload]:
    """The named workloads as the options narrow them, without those that have nothing left to run."""
    chosen = {}
    for name in (name for given in options.workloads for name in GROUPS.get(given, [given])):
        workload = WORKLOADS[name]
        workload = replace(
            workload,
            size=max(1, round(workload.size * options.scale)),
            databases=tuple(kind for kind in workload.databases if kind in options.databases),
            layouts=tuple(layout for layout in workload.layouts if layout in options.layouts),
            encrypted=workload.encrypted or options.encrypted,
        )
        if workload.databases and workload.layouts:
            chosen[name] = workload
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=["headline"],
        metavar="WORKLOAD",
        help=f"a group ({', '.join(GROUPS)}) or any of {', '.join(WORKLOADS)}; by default headline",
    )
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument(
        "--rounds", type=int, default=3, help="runs of which the median counts; the longest workload has one"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies each workload's size; goals are for 1")
    parser.add_argument("--encrypted", action="store_true", help="give every saver an EncryptedSerializer")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the ratios; needs the bench extra")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys() - GROUPS.keys():
        parser.error(f"no workload {min(unknown)!r}")
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    if not (chosen := choose(options)):
        parser.error("none of these workloads runs on these databases and layouts")

    databases = [kind for kind in DATABASES if any(kind in workload.databases for workload in chosen.values())]
    durable = {"synchronous_commit": "on"}
    with PostgresServer(fsync=True, settings=durable) if "postgres" in databases else nullcontext() as server:
        results = measure_all(chosen, options.rounds, server)
    titles = {name: workload.title.format(workload.size) for name, workload in chosen.items()}
    print(machine())
    for kind in databases:
        print(f"\n{kind}\n\n{report(results, titles, kind)}")
    if options.scale == 1 and not options.encrypted:
        header, missed = ["missed goal", "database", "layout", "measured", "goal"], list(missed_goals(results))
        print("\n" + (table(header, missed) if missed else "No goal is missed."))
    if options.plot:
        plot(results, titles, options.plot)


if __name__ == "__main__":
    main()
