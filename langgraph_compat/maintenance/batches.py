"""Long work as short transactions, between which other writers get their turn."""

import time
from collections.abc import Callable
from typing import TypeVar

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database

T = TypeVar("T")

# The most stored bytes that one transaction deletes, which bounds SQLite's WAL. A row counts as `ROW_BYTES` more.
MOST_BYTES = 8 * 2**20
ROW_BYTES = 2048
# A batch that takes longer makes the next one smaller.
TARGET_SECONDS = 0.05


class Pacer:
    def __init__(self, db: Database) -> None:
        self._db = db
        self.budget = MOST_BYTES
        self._resume_at = 0.0

    def write(self, batch: Callable[[Connection], T], *, atomic: bool = True) -> T:
        started, keeps_locks = 0.0, False

        def timed(conn: Connection) -> T:
            nonlocal started, keeps_locks
            started, keeps_locks = time.monotonic(), conn.in_callers_transaction
            with conn.admin.overwriting():
                return batch(conn)

        if (pause := self._resume_at - time.monotonic()) > 0:
            self._db.sleep(pause)
        result = self._db.write(timed, atomic=atomic)
        took = time.monotonic() - started + 0.001
        # The lower bound keeps a batch's fixed cost, as on a distant server, from shrinking it to nothing.
        self.budget = int(min(MOST_BYTES, max(MOST_BYTES / 8, self.budget * min(2, TARGET_SECONDS / took))))
        if not keeps_locks:
            self._resume_at = time.monotonic() + min(took, self._db.backend.longest_poll)
        return result
