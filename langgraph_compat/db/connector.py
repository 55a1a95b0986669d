"""`Connector`: what every source of connections offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from langgraph_compat.backends.base import Backend
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.runners import Runner
from langgraph_compat.db.tables import LAST_OFFICIAL_MIGRATION
from langgraph_compat.errors import DatabaseError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Options:
    pool_size: int = 16
    busy_timeout: float = 30.0
    retry_timeout: float = 30.0
    # Never create or alter the database.
    read_only: bool = False
    # Refuse a database that has no checkpoint tables, instead of creating them.
    must_exist: bool = False


class Location(NamedTuple):
    """Where a database is, as far as that is known without asking it."""

    database: str | None = None
    host: str | None = None
    port: int | None = None


class Connector(ABC):
    """Gives out connections: its own, or those that the application lent to it."""

    backend: type[Backend]
    runner: Runner
    # Names the database in messages. It never holds a password.
    description: str
    # Whether a broken connection can be replaced, so that a retry makes sense.
    reconnects = False
    # Whether another host may take over when this one turns read-only.
    fails_over = False
    # Whether the connections are the application's, whose search path and role can differ from call to call.
    is_lent = False
    # Whether the tables are wherever the search path finds them until `setup()`, as for an official saver.
    follows_search_path = False
    # Whether the application expects an official saver's errors.
    is_drop_in = False
    # Whether the application can point the connection elsewhere while a call waits for its turn.
    is_one_connection = False
    # How many stale connections a pool can hand out after a restart or a switchover.
    pooled_connections = 0
    secrets: tuple[str, ...] = ()
    location = Location()

    @property
    def target(self) -> "Connector":
        """What it connects through now. When that changes, so may the database."""
        return self

    @property
    def argument(self) -> str:
        """What names the database on a command line. It has no password."""
        return "DB"

    @property
    def has_own_migrations(self) -> bool:
        """Whether the application has its own SQL for the official tables, which only its `setup()` runs."""
        return False

    @property
    def last_official_migration(self) -> int:
        return LAST_OFFICIAL_MIGRATION

    @abstractmethod
    def borrow(self, write: bool) -> AbstractContextManager[Connection]:
        """Borrow a connection. Call it only from a body that `runner` runs."""

    def run(self, operation: Callable[[Connection], T], *, write: bool, brief: bool = False) -> T:
        """Run `operation` on a borrowed connection. It may be run again, and on another thread.

        `brief` is for a read that ends at once, and calls nothing else of this connector meanwhile.
        """
        with self.borrow(write) as conn:
            return operation(conn)

    def close(self) -> None:  # noqa: B027
        """Close what we opened, and nothing that we were lent. A later call opens it again."""

    async def aclose(self) -> None:
        if not self.is_lent:
            await self.runner.acall(self.close)


_MOST_INTERRUPTIONS = 100


class InterruptedTransactionError(DatabaseError):
    def __init__(self) -> None:
        super().__init__(
            "Another thread committed or rolled back on the SQLite connection during a write. Hold `saver.lock` "
            "around your own use of the connection, or give the saver one of its own, and repeat the call."
        )


def despite_interruptions(attempt: Callable[[], T]) -> T:
    """Whether the other thread committed or rolled back, writing again gives the right result."""
    for _ in range(_MOST_INTERRUPTIONS):
        try:
            return attempt()
        except InterruptedTransactionError:
            continue
    return attempt()
