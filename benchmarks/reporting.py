"""Results as ratios to the official saver: tables, missed goals and a plot."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.catalog import LAYOUTS, WORKLOADS
from benchmarks.measuring import table
from benchmarks.savers import NO_WORK


class Result(NamedTuple):
    seconds: float
    disk: float
    memory: float


# By workload, database and saver.
Results = dict[tuple[str, str, str], Result]


def ratio(official: float, ours: float) -> str:
    return f"{official / ours:.{2 if official < 10 * ours else 0}f}x"


def report(results: Results, titles: dict[str, str], kind: str) -> str:
    rows = []
    for name, title in titles.items():
        if not (official := results.get((name, kind, "official"))):
            continue
        ours = [results.get((name, kind, layout)) for layout in LAYOUTS]
        no_work = results.get((name, "", NO_WORK))
        sizes = [
            f"{official.disk / 1e6:.1f}",
            *(f"{one.disk / 1e6:.2f} ({ratio(official.disk, one.disk)})" if one else "" for one in ours),
        ]
        rows.append(
            [
                title,
                f"{no_work.seconds:.2f}" if no_work else "",
                f"{official.seconds:.2f}",
                *(ratio(official.seconds, one.seconds) if one else "" for one in ours),
                *([""] * len(sizes) if WORKLOADS[name].in_memory else sizes),
                " / ".join(f"{one.memory / 1e6:.0f}" if one else "-" for one in (official, *ours)),
            ]
        )
    faster = [f"{layout}: faster by" for layout in LAYOUTS]
    smaller = [f"{layout}: MB (smaller by)" for layout in LAYOUTS]
    return table(["workload", "no work: s", "official: s", *faster, "official: MB", *smaller, "peak memory: MB"], rows)


def missed_goals(results: Results) -> Iterator[list[str]]:
    for (name, kind, layout), ours in results.items():
        if layout not in LAYOUTS:
            continue
        official, workload = results[name, kind, "official"], WORKLOADS[name]
        for label, found, goal in [
            ("faster by", official.seconds / ours.seconds, workload.faster.of(kind, layout)),
            ("smaller by", official.disk / ours.disk, workload.smaller.of(kind, layout)),
        ]:
            if found < goal:
                yield [name, kind, layout, f"{label} {found:.2f}x", f"{goal:g}x"]


def plot(results: Results, titles: dict[str, str], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(titles)
    figure = Figure(figsize=(11, 1.5 + 0.6 * len(names)), layout="constrained")
    bars = sorted({(kind, saver) for _, kind, saver in results if saver in LAYOUTS})
    panels = {"seconds": "times faster than the official saver", "disk": "times smaller on disk"}
    for axes, (field, label) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for number, (kind, layout) in enumerate(bars):
            rows = {row: name for row, name in enumerate(names) if (name, kind, layout) in results}
            pairs = [[getattr(results[name, kind, s], field) for s in ("official", layout)] for name in rows.values()]
            places = [row + 0.8 * (number + 0.5) / len(bars) - 0.4 for row in rows]
            axes.barh(places, [a / b for a, b in pairs], 0.8 / len(bars), label=f"{layout}, {kind}")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xlabel=label, xscale="log" if field == "disk" else "linear")
        axes.set_yticks(range(len(names)), [titles[name] for name in names])
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=80)
