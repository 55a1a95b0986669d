"""Our layouts beside the official saver: `python -m benchmarks [WORKLOAD ...]`. Prints tables and draws a plot."""

import argparse
import os
import sys
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.measuring import DATABASES, fresh_database, isolated, machine, table
from benchmarks.savers import NO_WORK, Contender
from benchmarks.workloads import WORKLOADS, chat
from tests.support import PostgresServer
from tests.support.proxy import far_away

LAYOUTS = ("python", "compact")


class Result(NamedTuple):
    seconds: float
    disk: float
    memory: float


Results = dict[tuple[str, str, str], Result]


def measure(name: str, kind: str, saver: str, server: PostgresServer, encrypted: bool) -> Result:
    workload = WORKLOADS[name]
    with fresh_database(kind, server) as target:
        contender = Contender(saver, target, encrypted)
        contender.setup()
        # No run pays for flushing what the one before it wrote.
        server.execute("CHECKPOINT")
        os.sync()
        is_far = workload.distance and kind == "postgres"
        with far_away(target, workload.distance) if is_far else nullcontext(target) as reached:
            seconds, memory = isolated(workload.run, Contender(saver, reached, encrypted))
        return Result(seconds, contender.disk_bytes(), memory)


def measure_all(options: argparse.Namespace, server: PostgresServer) -> Results:
    runs = defaultdict[tuple[str, str, str], list[Result]](list)
    for name in options.workloads or WORKLOADS:
        for round_ in range(1 if WORKLOADS[name].is_long else options.rounds):
            runs[name, "", NO_WORK].append(measure(name, "sqlite", NO_WORK, server, False))
            for kind in options.databases:
                savers = ["official", *LAYOUTS]
                for saver in savers[round_ % 3 :] + savers[: round_ % 3]:
                    runs[name, kind, saver].append(result := measure(name, kind, saver, server, options.encrypted))
                    print(f"{name}, {kind}, {saver}: {result.seconds:.2f} s", file=sys.stderr)
    return {key: Result(*map(median, zip(*found, strict=True))) for key, found in runs.items()}


def ratio(official: float, ours: float) -> str:
    return f"{official / ours:.{2 if official < 10 * ours else 0}f}x"


def report(results: Results, kind: str) -> str:
    rows = []
    for name in dict.fromkeys(name for name, _, _ in results):
        official, *ours = (results[name, kind, saver] for saver in ("official", *LAYOUTS))
        rows.append(
            [
                WORKLOADS[name].title,
                f"{results[name, '', NO_WORK].seconds:.2f}",
                f"{official.seconds:.2f}",
                *(ratio(official.seconds, result.seconds) for result in ours),
                f"{official.disk / 1e6:.1f}",
                *(f"{result.disk / 1e6:.2f} ({ratio(official.disk, result.disk)})" for result in ours),
                " / ".join(f"{result.memory / 1e6:.0f}" for result in (official, *ours)),
            ]
        )
    faster, smaller = (
        [f"{layout}: faster by" for layout in LAYOUTS],
        [f"{layout}: MB (smaller by)" for layout in LAYOUTS],
    )
    return table(["workload", "no work: s", "official: s", *faster, "official: MB", *smaller, "peak memory: MB"], rows)


def plot(results: Results, databases: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for name, _, _ in results))
    figure = Figure(figsize=(11, 1.5 + 0.6 * len(names)), layout="constrained")
    bars = [(kind, layout) for kind in databases for layout in LAYOUTS]
    panels = {"seconds": "times faster than the official saver", "disk": "times smaller on disk"}
    for axes, (field, label) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for number, (kind, layout) in enumerate(bars):
            official, ours = ([getattr(results[name, kind, s], field) for name in names] for s in ("official", layout))
            places = [row + 0.8 * (number + 0.5) / len(bars) - 0.4 for row in range(len(names))]
            axes.barh(
                places, [a / b for a, b in zip(official, ours, strict=True)], 0.8 / len(bars), label=f"{layout}, {kind}"
            )
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xlabel=label, xscale="log" if field == "disk" else "linear")
        axes.set_yticks(range(len(names)), [WORKLOADS[name].title for name in names])
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; by default all"
    )
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=list(DATABASES))
    parser.add_argument(
        "--rounds", type=int, default=3, help="runs of which the median counts; the longest workload has one"
    )
    parser.add_argument("--encrypted", action="store_true", help="give every saver an EncryptedSerializer")
    parser.add_argument("--plot", type=Path, default=Path("benchmarks.png"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"no workload {min(unknown)!r}")

    chat(Contender(NO_WORK), 2)  # LangGraph's lazy imports are nobody's cost
    with PostgresServer(fsync=True, settings={"synchronous_commit": "on"}) as server:
        results = measure_all(options, server)
    print(machine())
    for kind in options.databases:
        print(f"\n{kind}\n\n{report(results, kind)}")
    plot(results, options.databases, options.plot)


if __name__ == "__main__":
    main()
