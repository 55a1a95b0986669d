"""Where a database has one writer, callers that queue for its connection share a transaction, and so a sync.

Nobody waits for anything but the connection. Whoever gets it also stores the writes that are queued, and their
callers find that done when their own turn comes, which is after the commit.
"""

import os
from collections.abc import Callable
from contextvars import copy_context

from langgraph_compat.db.connect.connector import is_abandoned
from langgraph_compat.db.connection import Connection

# Bounds how long other processes are kept out.
MOST_WRITES = 64


class QueuedWrite:
    """Its caller keeps it in `queue` while it waits. `operation` is safe to repeat."""

    __slots__ = ("_context", "_is_taken", "_operation", "_pid", "_queue", "is_committed")

    def __init__(self, queue: list["QueuedWrite"], operation: Callable[[Connection], object]) -> None:
        self._queue, self._operation = queue, operation
        self._context, self._pid = copy_context(), os.getpid()
        # Once taken, by its own caller or another, a write joins no further group.
        self.is_committed = self._is_taken = False

    def run(self, conn: Connection) -> None:
        if self.is_committed:
            return
        # A transaction that was open already may still be rolled back by its owner.
        may_share = conn.shares_commits and not (conn.inherited or self._is_taken)
        self._is_taken = True
        if not (may_share and self._run_with_others(conn)):
            with conn.transaction():
                self._operation(conn)

    def _next(self) -> "QueuedWrite | None":
        for other in self._queue.copy():
            # A forked child inherits the queue, but not its callers.
            if not other._is_taken and other._pid == self._pid and not other._context.run(is_abandoned):
                other._is_taken = True
                return other
        return None

    def _run_with_others(self, conn: Connection) -> bool:
        """False if nothing was stored. Each write then runs alone, so that only the one at fault fails."""
        group = [self]
        try:
            with conn.transaction():
                self._operation(conn)
                # Asked last, since a run's checkpoint arrives while its task's writes are being inserted.
                while len(group) < MOST_WRITES and (other := self._next()) is not None:
                    group.append(other)
                    other._context.run(other._operation, conn)
        except Exception:
            if len(group) == 1:
                raise
            return False
        for write in group:
            write.is_committed = True
        return True
