"""What every source of connections offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

from langgraph_compat.storage.connections.runners import Runner
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.tables import LAST_OFFICIAL_MIGRATION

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


class Connector(ABC):
    postgres: bool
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
    # How many dead connections a pool can hand out after a restart.
    pooled_connections = 0
    secrets: tuple[str, ...] = ()

    @property
    def target(self) -> "Connector":
        """What it connects through now. When that changes, so may the database."""
        return self

    @property
    def has_own_migrations(self) -> bool:
        """Whether the application has its own SQL for the official tables, which only its `setup()` runs."""
        return False

    @property
    def last_official_migration(self) -> int:
        return LAST_OFFICIAL_MIGRATION

    @abstractmethod
    def link(self, write: bool) -> AbstractContextManager[Link]:
        """Borrow a connection. Call it only from a body that `runner` runs."""

    def brief_link(self) -> AbstractContextManager[Link]:
        """For a read that ends at once, and calls nothing else of this connector meanwhile."""
        return self.link(False)

    def run(self, operation: Callable[[Link], T], *, write: bool, brief: bool = False) -> T:
        """Run `operation` on a borrowed connection. It may be run again, and on another thread."""
        with self.brief_link() if brief else self.link(write) as link:
            return operation(link)

    def close(self) -> None:  # noqa: B027
        """Close what we opened, and nothing that we were lent. A later call opens it again."""

    async def aclose(self) -> None:
        if not self.is_lent:
            await self.runner.acall(self.close)
