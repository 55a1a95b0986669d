"""What the benchmarks share: fresh databases, a process per measurement, and tables."""

import multiprocessing
import os
import platform
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tests.support import PostgresServer

DATABASES = ("sqlite", "postgres")


@contextmanager
def fresh_database(kind: str, server: PostgresServer | None) -> Iterator[str]:
    if kind == "postgres":
        with server.database() as url:
            yield url
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/benchmark.db"


def _kilobytes(name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _kilobytes("VmRSS")
    return function(*arguments), (_kilobytes("VmHWM") - before) * 1024


def isolated(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """The function's result from a process of its own, and how far that process's memory grew. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(_with_peak, function, *arguments).result()


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("langgraph", "langchain", "deepagents", "langgraph-checkpoint-postgres", "langgraph-checkpoint-sqlite")
    return ", ".join(
        [
            f"{os.cpu_count()} cores of {processor[1] if processor else platform.machine()}",
            f"Python {platform.python_version()}",
            f"SQLite {sqlite3.sqlite_version}",
            *(f"{name} {version(name)}" for name in packages),
        ]
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
