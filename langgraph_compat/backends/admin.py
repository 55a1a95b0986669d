"""What a database offers beside checkpoints: its catalog, migrations and disk space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple, TypeAlias

from sqlalchemy import Table

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Row
from langgraph_compat.errors import RefusedError

# What to do when the search path starts with a schema that has no tables, and leads on to one that has:
# "follow" uses those, as an official saver does until its `setup()`; "setup" makes new ones, as that does; and
# "first use" makes new ones only where that can hide nobody's threads.
Intent: TypeAlias = Literal["follow", "first use", "setup"]
# One batch of some work, given the bytes that it may write. It returns whether that work is done.
Stage: TypeAlias = Callable[[Connection, int], bool]


class Place(NamedTuple):
    """Where a connection finds the tables now. What was inspected for one place holds for an equal one."""

    # The schema that `schema=` or a `schema_translate_map` names.
    named: str | None = None
    first_schema: str | None = None
    home: str | None = None
    role: str | None = None
    # Tables go by their ids, which change if they are dropped or their creation is rolled back.
    checkpoints: int | None = None
    secured: bool | None = None
    pieces: int | None = None
    pieces_on_path: int | None = None
    # Whether the search path finds the other official tables in the same schema.
    on_path: bool | None = None
    has_citus: bool = False

    @property
    def has_strays(self) -> bool:
        """Whether the search path finds our own tables in another schema than the official ones."""
        return self.named is None and self.pieces_on_path not in (None, self.pieces)


class ServerFeatures(NamedTuple):
    """Facts about a server that only a migration needs."""

    has_lz4: bool = False
    has_schema: bool = True
    official_bytes: int = 0


class Admin(ABC):
    """`Connection.admin` gives one."""

    # The tables in which the official saver records its migrations.
    ledgers: tuple[str, ...] = ()
    # Whether `configure` has anything to set.
    has_settings = False
    # Whether `find_place` can give another answer at each call, as with a search path or a role.
    has_places = False
    # For the user: where deleted values stay after `wiping`, if anywhere.
    left_in_files = ""

    def __init__(self, conn: Connection) -> None:
        self.conn = conn

    # The schema.

    @abstractmethod
    def find_place(self, schema: str | None) -> Place: ...

    @abstractmethod
    def schema_for(self, place: Place, given: str | None, intent: Intent) -> str | None:
        """The schema to use. It refuses a choice that would take stored threads out of view."""

    @abstractmethod
    def columns(self, names: Sequence[str]) -> list[Row]:
        """Table, column, and whether the table is readable, is under row-level security, and has it in its key."""

    @abstractmethod
    def features(self) -> ServerFeatures: ...

    @staticmethod
    @abstractmethod
    def tuning(table: Table, features: ServerFeatures) -> str | None:
        """A statement to run once a table is created, with `%(fullname)s` for its name."""

    def configure(self, timeout: float) -> None:  # noqa: B027
        """Give the database the lasting settings that the official savers give it."""

    @abstractmethod
    def try_migration_lock(self) -> bool: ...

    def check_no_strays(self, thread_id: str) -> None:  # noqa: B027
        """Refuse to change a thread whose rows in our own tables may be those of another schema's thread."""

    def upgrade_rows(self, *, by_owner: bool) -> None:  # noqa: B027
        """Mend what earlier releases stored. It runs in each migration, which `by_owner` says was asked for."""

    def is_distributed(self) -> bool:
        return False

    def distribution(self, *, start: bool) -> list[str]:
        """The SQL that spreads the tables over a cluster. Without `start`, only to complete one that is spread."""
        if start:
            raise RefusedError(
                "Only Postgres with the Citus extension can distribute the tables, and this database does not have "
                "it. Run `CREATE EXTENSION citus` in it on every node, or leave out --distribute."
            )
        return []

    @abstractmethod
    def index_statements(self, name: str, table: Table, definition: str, *, is_broken: bool) -> list[str]:
        """The SQL that builds an index outside a transaction. `is_broken` says that a failed build has left one."""

    # What an application has added to the tables.

    @abstractmethod
    def catalog(self, table: Table, part: str) -> list[Row]:
        """Facts about a table, by `part`:

        - "columns": name, type, and whether it is generated, has a default and is required.
        - "copied columns": the names of those whose value does not belong to one row alone.
        - "references": for each column of each foreign key that a delete would act on, the key, the referring table,
          its column, ours, and whether this role sees all the referring rows.
        - "delete triggers": their names.
        - "indexes": name, and whether it is usable.
        """

    @abstractmethod
    def placeholder(self, number: int) -> str: ...

    @abstractmethod
    def unconverted(self, column: str) -> str:
        """SQL for a column's value in a form that no driver converts."""

    @abstractmethod
    def converted(self, placeholder: str, column_type: str) -> str:
        """SQL for the reverse of `unconverted`."""

    # Space.

    def file(self) -> str:
        """The path of the database's file, if it is one that this process can see."""
        return ""

    @abstractmethod
    def disk_bytes(self) -> int: ...

    @abstractmethod
    def require_owner(self) -> None:
        """Refuse a role under which `reclaim` would do nothing."""

    @abstractmethod
    def reclaim(self) -> None:
        """Rewrite the tables without their free space."""

    def overwriting(self) -> AbstractContextManager[None]:
        """Meanwhile, deleted bytes are overwritten in pages that stay in use, if the database can do that."""
        return nullcontext()

    @abstractmethod
    def wiping(self, budget: int) -> list[Stage]:
        """What rids the database of deleted bytes, but for `left_in_files`. It rewrites at most `budget` at once."""

    def empty_log(self) -> bool:
        """Try once to empty a write-ahead log that only clients can empty."""
        return True
