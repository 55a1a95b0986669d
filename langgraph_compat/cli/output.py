"""Printing. Everything passes through `safe`, so stored text cannot control the terminal."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from langgraph_compat._util import without_passwords
from langgraph_compat.archive.files import without_controls

# Control characters, those that reorder text or break a line, and surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: object) -> str:
    """One line, with each character that a terminal would act on spelled as an escape."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def styled(*parts: str | tuple[str, str]) -> Text:
    """One line from strings, and pairs of a string and its style. Nothing is read as markup."""
    return Text.assemble(*(safe(part) if isinstance(part, str) else (safe(part[0]), part[1]) for part in parts))


def _print(line: Text, stderr: bool) -> None:
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    if stream.isatty() and encoding.lower().startswith("utf"):
        Console(stderr=stderr, highlight=False).print(line, soft_wrap=True)
    else:
        stream.write(line.plain.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def say(line: str | Text = "", style: str = "") -> None:
    """A line of the result, on standard output. A `Text` must come from `styled`."""
    _print(line if isinstance(line, Text) else styled((line, style)), False)


def note(message: str, style: str = "") -> None:
    """A warning or a remark, on standard error. It may have several lines."""
    # An address given in the wrong place is quoted as a thread id, a file name or an extra argument.
    for line in without_passwords(message).split("\n"):
        _print(styled((line, style)), True)


def print_json(data: Any) -> None:
    """`data` must be plain JSON already: `exchange.tagged.to_json` makes stored values so."""
    is_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    text = json.dumps(data, indent=2, ensure_ascii=not is_unicode, allow_nan=False)
    sys.stdout.write(without_controls(text) + "\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()) -> None:
    """Columns that are never cut or wrapped, so that an id can be copied. `right` names those aligned right."""
    lines = [list(headings), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for heading, cell, width in zip(headings, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if heading in right else cell + padding)
        say("  ".join(cells).rstrip(), "bold" if line is lines[0] else "")


def _cell(value: object) -> str:
    return "" if value is None else f"{value:,}" if type(value) is int else safe(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress(
    description: str, total: Callable[[], int | None] | None = None, *, hide: bool = False
) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal; only then is `total` called. Gives `advance(amount)`."""
    if hide or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn(safe(description), markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total() if total else None)
        yield lambda amount: bar.advance(task, amount)
