"""What one traced operation did in the database. `saver/tracing.py` reports it."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Usage:
    bytes_read: int = 0
    bytes_written: int = 0
    retries: int = 0
    # Seconds that each borrow waited for its connection.
    waits: list[float] = field(default_factory=list)


# None unless an operation is being traced. Worker threads run in a copy of their caller's context.
usage: ContextVar[Usage | None] = ContextVar("langgraph_compat_usage", default=None)


def size_of(values: Iterable[Any]) -> int:
    """The length of the bytes and text in parameters or rows, however they are nested."""
    return sum(
        len(value) if isinstance(value, bytes | str) else size_of(value)
        for value in values
        if isinstance(value, bytes | str | list | tuple)
    )
