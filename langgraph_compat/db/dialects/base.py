"""What differs between databases. Nothing outside a dialect asks which database it has: it asks for one of these."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from sqlalchemy import ColumnElement, Table, TableClause, engine

from langgraph_compat.errors import RefusedError

if TYPE_CHECKING:
    from langgraph_compat.db.connection import Connection
    from langgraph_compat.db.queries import CheckpointQueries
    from langgraph_compat.db.tables import Tables

Row: TypeAlias = tuple[Any, ...]
Expression: TypeAlias = ColumnElement[Any]
# What an insert does with a key that is already stored: keep the row, or update these columns.
OnConflict: TypeAlias = Literal["keep"] | tuple[str, ...]
# What to do when the search path starts with a schema that has no tables, and leads on to one that has:
# "follow" uses those, as an official saver does until its `setup()`; "setup" makes new ones, as that does; and
# "first use" makes new ones only where that can hide nobody's threads.
Intent: TypeAlias = Literal["follow", "first use", "setup"]
# One batch of some work, given the bytes that it may write. It returns whether that work is done.
Stage: TypeAlias = Callable[["Connection", int], bool]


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
    # All that the server told, as it spells it, for a statement to compare with.
    spelled: str | None = None

    @property
    def has_strays(self) -> bool:
        """Whether the search path finds our own tables in another schema than the official ones."""
        return self.named is None and self.pieces_on_path not in (None, self.pieces)


class ServerFeatures(NamedTuple):
    """Facts about a server that only a migration needs."""

    has_lz4: bool = False
    has_schema: bool = True
    official_bytes: int = 0


class Dialect(ABC):
    # As SQLAlchemy and Alembic name it, and as messages do.
    name: str
    title: str
    compiler: engine.Dialect

    # How the official savers store a checkpoint.
    writes_table: str
    write_data_column: str
    document_type: Any
    # A value is a row of its own, shared by the checkpoints that have its version. Otherwise a checkpoint is one value.
    stores_blobs_separately: bool
    # Before checkpoint format 4, Sends are found only among the parent's writes.
    keeps_sends_on_parent: bool
    # Whether they drop the `writes` key of old releases from metadata.
    drops_writes_metadata: bool
    js_saver_stores_task_paths: bool
    has_migration_ledger: bool

    # What the database can do.
    # Whether text can hold a NUL, and metadata a NaN.
    stores_any_text: bool
    filters_metadata: bool
    has_schemas: bool
    # Otherwise it is a file with one writer, whose driver may open a transaction by itself.
    is_server: bool

    # Parts of statements.

    @abstractmethod
    def insert(self, table: Table | TableClause) -> Any:
        """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""

    @abstractmethod
    def one_of(self, value: Expression, name: str) -> Expression:
        """`value` is in the list of strings that is bound to `name` as `json_text`."""

    @abstractmethod
    def as_text(self, document: Expression) -> Expression:
        """A JSON column in a form that `json_codec.parse` takes."""

    @abstractmethod
    def stored_size(self, value: Expression) -> Expression:
        """Bytes as stored, so after the database's own compression. The value is not read for it."""

    @abstractmethod
    def now(self) -> Expression:
        """Unix time by the database's clock, so that workers' clocks need not agree."""

    @abstractmethod
    def json_text_at(self, document: Expression, *path: str) -> Expression:
        """The text at a path, or NULL. It is NULL too where `may_be_unparsable` holds."""

    @abstractmethod
    def may_be_unparsable(self, document: Expression) -> Expression:
        """Whether the database cannot look into a JSON column's value."""

    @abstractmethod
    def json_contains(self, held: Expression, wanted: Expression) -> Expression:
        """For JSON arrays of strings as text. With `filters_metadata`, for any two documents."""

    @abstractmethod
    def with_json_flag(self, document: Expression, flag: str, if_has: str) -> Expression:
        """The document with `flag` set to true, if it has the key `if_has`."""

    @abstractmethod
    def in_byte_order(self, text: Expression) -> Expression: ...

    @abstractmethod
    def offsets(self, data: Expression, step: Expression) -> Any:
        """A table whose column `at` counts from 1 through the length of `data`."""

    def bytes_contain(self, data: Expression, part: Expression) -> Expression:
        """Needed only where a checkpoint is one value."""
        raise NotImplementedError

    # Transactions and rows.

    @abstractmethod
    def queries(self, conn: Connection) -> CheckpointQueries: ...

    @abstractmethod
    def begin(self, write: bool) -> str: ...

    def end_snapshot(self, conn: Connection, commit: Callable[[], None]) -> None:
        """End a transaction that only read, and raise if its statements may not have seen one state."""
        commit()

    @abstractmethod
    def limit_idle_time(self, conn: Connection) -> None:
        """Have the database end this write transaction if its client freezes or vanishes, and free its locks."""

    @abstractmethod
    def plan_by_index(self, conn: Connection) -> None:
        """For the rest of this transaction, which pages through a thread."""

    @abstractmethod
    def insert_rows(
        self, conn: Connection, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict
    ) -> None: ...

    @abstractmethod
    def is_missing_table(self, error: BaseException) -> bool: ...

    # The schema.

    @abstractmethod
    def find_place(self, conn: Connection, schema: str | None) -> Place: ...

    def at(self, place: Place) -> Dialect:
        """The dialect for the server that is found there."""
        return self

    @abstractmethod
    def schema_for(self, conn: Connection, place: Place, given: str | None, intent: Intent) -> str | None:
        """The schema to use. It refuses a choice that would take stored threads out of view."""

    @abstractmethod
    def columns(self, conn: Connection, names: Sequence[str]) -> list[Row]:
        """Table, column, and whether the table is readable, is under row-level security, and has it in its key."""

    @abstractmethod
    def features(self, conn: Connection) -> ServerFeatures: ...

    @abstractmethod
    def tuning(self, table: Table, features: ServerFeatures) -> str | None:
        """A statement to run once a table is created, with `%(fullname)s` for its name."""

    @abstractmethod
    def configure(self, conn: Connection, timeout: float) -> None:
        """Give the database the lasting settings that the official savers give it."""

    @abstractmethod
    def try_migration_lock(self, conn: Connection) -> bool: ...

    @abstractmethod
    def schemas_with_strays(self, conn: Connection) -> list[Tables]:
        """Our tables in other schemas, where release 0.1.0 may have left rows of these checkpoints."""

    def check_no_strays(self, conn: Connection, thread_id: str) -> None:  # noqa: B027
        """Refuse to change a thread whose rows in our own tables may be those of another schema's thread."""

    def note_migrated(self, conn: Connection) -> None:  # noqa: B027
        """Record that the owner ran `migrate` here, and so vouches that this schema's threads are nowhere else."""

    def is_distributed(self, conn: Connection) -> bool:
        return False

    def distribution(self, conn: Connection, *, start: bool) -> list[str]:
        """The SQL that spreads the tables over a cluster. Without `start`, only to complete one that is spread."""
        if start:
            raise RefusedError(
                "Only Postgres with the Citus extension can distribute the tables, and this database does not have "
                "it. Run `CREATE EXTENSION citus` in it on every node, or leave out --distribute."
            )
        return []

    # What an application has added to the tables.

    @abstractmethod
    def catalog(self, conn: Connection, table: Table, part: str) -> list[Row]:
        """Facts about a table, by `part`:

        - "columns": name, type, and whether it is generated, has a default and is required.
        - "copied columns": the names of those whose value does not belong to one row alone.
        - "references": for each column of each foreign key that a delete would act on, the key, the referring table,
          its column, ours, and whether this role sees all the referring rows.
        - "delete triggers": their names.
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

    @abstractmethod
    def disk_bytes(self, conn: Connection) -> int: ...

    @abstractmethod
    def require_owner(self, conn: Connection) -> None:
        """Refuse a role under which `reclaim` would do nothing."""

    @abstractmethod
    def reclaim(self, conn: Connection) -> None:
        """Rewrite the tables without their free space."""

    def overwriting(self, conn: Connection) -> AbstractContextManager[None]:
        """Meanwhile, deleted bytes are overwritten in pages that stay in use, if the database can do that."""
        return nullcontext()

    def wiping(self, conn: Connection, budget: int) -> list[Stage]:
        """What rids the database's file of deleted bytes, rewriting at most `budget` at once. A server has no way."""
        return []

    def empty_log(self, conn: Connection) -> bool:
        """Try once to empty a write-ahead log that only clients can empty."""
        return True
