"""Every error that this library raises. Each message names the cause and the fix."""

import asyncio
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from langgraph_compat.transfer.copy import TransferReport

__all__ = [
    "CompatError",
    "DamagedDataError",
    "DatabaseError",
    "DuplicateRunError",
    "InvalidInputError",
    "LockLostError",
    "LockTimeoutError",
    "RefusedError",
    "RunStoppedError",
    "SchemaError",
    "SerializationError",
    "SyncCallOnLoopError",
    "ThreadBusyError",
    "TranscriptConflictError",
]


class CompatError(Exception):
    """The base of every error raised by langgraph-compat."""

    # What a copy or an import did, if it left some threads out.
    report: "TransferReport | None" = None
    # The threads that retention had deleted, if it left others as they were.
    thread_ids: Sequence[str] = ()
    # The thread that the message names, where that is recorded.
    thread_id: str | None = None

    def in_thread(self, thread_id: str) -> Self:
        """This error, with the thread in front of its message unless it names that thread already."""
        if self.thread_id != thread_id:
            self.thread_id, self.args = thread_id, (f"In thread {thread_id!r}: {self}",)
        return self


# The built-in bases are those that the official savers raise, so existing `except` clauses still match.
class InvalidInputError(CompatError, ValueError, TypeError):
    """An argument or an input file is not usable. Nothing was stored."""


class SerializationError(CompatError, TypeError):
    """A value could not be turned into bytes, or rebuilt from them."""


class DamagedDataError(CompatError, ValueError):
    """Stored data is missing a part, or does not parse."""


class RefusedError(CompatError):
    """The operation would lose or change state, so it was not done."""


class ThreadBusyError(RefusedError):
    """Another run has the thread, or has changed it while this one waited. Nothing was run."""


class RunStoppedError(RefusedError):
    """The run was stopped, or its thread was deleted or passed to another run. It stores nothing more."""


class DuplicateRunError(RefusedError):
    """A run with this `idempotency_key` is under way on the thread, or has finished. Nothing was run."""


class SchemaError(CompatError):
    """The database's tables are absent, foreign, or newer than this release."""

    def __init__(self, *args: object, sqlstate: str | None = None) -> None:
        """`sqlstate` is the code with which Postgres would fail an official saver's statement, if there is one."""
        super().__init__(*args)
        self.sqlstate = sqlstate


class DatabaseError(CompatError):
    """The database could not be reached, or rejected a statement. The driver's error is the cause.

    With psycopg, sqlite3 or aiosqlite, it is an instance of that error's class too.
    """


class LockTimeoutError(CompatError, TimeoutError):
    """Another holder kept a thread's lock for the whole timeout."""


class LockLostError(CompatError):
    """A thread's lock passed to another holder, so this one may no longer write."""


class SyncCallOnLoopError(CompatError, asyncio.InvalidStateError):
    """A sync call would block the loop that the connection needs. The official savers raise the second base."""


if TYPE_CHECKING:

    class TranscriptConflictError(CompatError): ...

else:

    @cache
    def __getattr__(name: str) -> type[CompatError]:
        # This error derives from LangGraph's too, and the command line must start without loading LangGraph.
        if name != "TranscriptConflictError":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from langgraph.checkpoint import base

        members = {"__doc__": "Another writer has already appended at this place.", "__module__": __name__}
        return type(name, (CompatError, getattr(base, name, Exception)), members)
