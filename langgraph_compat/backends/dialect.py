"""How a database spells the parts of a statement that differ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Table, TableClause, engine

from langgraph_compat.db.sql import Expression

# Postgres refuses a row whose index entry is over about 2,700 bytes, which would fail a put.
INDEXED_LENGTH = 200
# Stands for any value, in metadata that the database cannot look into.
UNPARSABLE = "(unparsable)"


class Dialect(ABC):
    """Shared statements are built from these."""

    compiler: engine.Dialect
    # The type of the columns `checkpoint` and `metadata`.
    document_type: Any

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
        """For JSON arrays of strings as text."""

    @abstractmethod
    def may_contain(self, metadata: Expression, wanted: Expression) -> Expression:
        """False only if a row's metadata does not contain a JSON document."""

    @abstractmethod
    def unchecked(self, metadata: Expression) -> Expression:
        """NULL if `may_contain` is exact. Otherwise the metadata, for the caller to test."""

    @abstractmethod
    def indexed_text(self, metadata: Expression, *path: str) -> Expression:
        """What an index on a metadata key holds: the start of its text, or `UNPARSABLE`."""

    @abstractmethod
    def may_have_key(self, document: Expression, key: str) -> Expression:
        """False only if the document lacks the key. It is cheap enough for each put to test for a partial index."""

    @abstractmethod
    def without_keys(self, document: Expression, keys: Sequence[str]) -> Expression:
        """The document without these keys, or as it is where `may_be_unparsable` holds."""

    @abstractmethod
    def with_key_of(self, document: Expression, other: Expression, key: str) -> Expression:
        """The document with the object that `other` has under `key`, if it has one."""

    @abstractmethod
    def with_json_flag(self, document: Expression, flag: str, if_has: str) -> Expression:
        """The document with `flag` set to true, if it has the key `if_has`."""

    @abstractmethod
    def in_byte_order(self, text: Expression) -> Expression: ...

    @abstractmethod
    def offsets(self, data: Expression, step: Expression) -> Any:
        """A table whose column `at` counts from 1 through the length of `data`."""

    @abstractmethod
    def bytes_contain(self, data: Expression, part: Expression) -> Expression: ...
