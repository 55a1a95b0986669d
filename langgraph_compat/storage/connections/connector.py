"""What every source of connections offers."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass

from langgraph_compat.storage.connections.runners import LoopRunner, ThreadRunner
from langgraph_compat.storage.link import Link


@dataclass(frozen=True, slots=True)
class Options:
    pool_size: int = 16
    busy_timeout: float = 30.0
    retry_timeout: float = 30.0
    # Never create or alter the database.
    read_only: bool = False
    # Refuse a database that has no checkpoint tables, instead of creating them.
    must_exist: bool = False


class Connector(ABC):
    postgres: bool
    runner: ThreadRunner | LoopRunner
    # Names the database in messages. It never holds a password.
    description: str
    # Whether a broken connection can be replaced, so that a retry makes sense.
    reconnects = False
    # Whether another host may take over when this one turns read-only.
    fails_over = False
    has_own_connections = True
    secrets: tuple[str, ...] = ()

    @abstractmethod
    def link(self, write: bool) -> AbstractContextManager[Link]:
        """Borrow a connection. Call it only from a body that `runner` runs."""

    def brief_link(self) -> AbstractContextManager[Link]:
        """For a read that ends at once, and calls nothing else of this connector meanwhile."""
        return self.link(False)

    def close(self) -> None:  # noqa: B027
        """Close what we opened, and nothing that we were lent. A later call opens it again."""
