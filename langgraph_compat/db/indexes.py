"""Indexes for finding threads. Each costs writers a little, so only the owner's `migrate` builds one.

They are on the official tables, so the database keeps them right whoever writes, and they need no schema revision.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import Table, column

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.wire.records import ERROR, INTERRUPT, THREAD

RECENCY, STOPS, METADATA = "compat_by_recency", "compat_by_stop", "compat_metadata_"
# These two indexes hold only the checkpoints that have a thread's mark.
PINS, MARKED = "compat_by_pin", "compat_thread_key_"
PIN = THREAD, "pinned"


def can_index(key: str) -> bool:
    """A statement must spell the key as the index does, so it has to be safe inside SQL."""
    return re.fullmatch(r"[A-Za-z0-9_-]{1,36}", key) is not None


def is_root_stop(tables: Tables) -> Expression:
    row = tables.writes.c
    return (row.checkpoint_ns == constant("''")) & row.channel.in_([constant(f"'{c}'") for c in (INTERRUPT, ERROR)])


class Index(NamedTuple):
    name: str
    table: Table
    # What follows the table's name in `CREATE INDEX`.
    definition: str


def wanted(tables: Tables, recent: bool, status: bool, keys: Iterable[str]) -> list[Index]:
    dialect, row = tables.dialect, tables.checkpoints.c

    def text(expression: Expression) -> str:
        return str(expression.compile(dialect=dialect.compiler, compile_kwargs={"include_table": False}))

    def in_marks(name: str, *path: str) -> Index:
        value, is_marked = dialect.indexed_text(column("metadata"), *path), dialect.may_have_key(row.metadata, THREAD)
        return Index(name, tables.checkpoints, f"(({text(value)})) WHERE {text(is_marked)}")

    found: list[Index] = []
    if recent:
        key = ", ".join(text(dialect.in_byte_order(part)) for part in (row.checkpoint_id, row.thread_id))
        found += Index(RECENCY, tables.checkpoints, f"({key})"), in_marks(PINS, *PIN)
    if status:
        found.append(
            Index(STOPS, tables.writes, f"(channel, thread_id, checkpoint_id) WHERE {text(is_root_stop(tables))}")
        )
    for key in dict.fromkeys(keys):
        if not can_index(key):
            raise InvalidInputError(
                f"The metadata key {key!r} cannot be indexed. Give one of up to 36 ASCII letters, digits, - and _."
            )
        # Not partial, since Postgres plans by the statistics of an expression only if its index is whole.
        value = text(dialect.indexed_text(column("metadata"), key))
        found.append(Index(METADATA + key, tables.checkpoints, f"(({value}))"))
        found.append(in_marks(MARKED + key, THREAD, "metadata", key))
    return found


def built(conn: Connection, table: Table) -> dict[str, bool]:
    """Each index of a table by name, and whether it is usable. A concurrent build that fails leaves one that is not."""
    return {name: bool(is_valid) for name, is_valid in conn.admin.catalog(table, "indexes")}


def has_recency(conn: Connection) -> bool:
    return built(conn, conn.tables.checkpoints).get(RECENCY, False)


def present(conn: Connection) -> list[str]:
    found = built(conn, conn.tables.checkpoints) | built(conn, conn.tables.writes)
    return sorted(name for name in found if found[name] and name.startswith((RECENCY, PINS, STOPS, METADATA, MARKED)))


def statements(conn: Connection, indexes: Iterable[Index]) -> Iterator[str]:
    """The SQL for the indexes that are missing. Each statement runs outside a transaction."""
    for name, table, definition in indexes:
        if (is_usable := built(conn, table).get(name)) is not True:
            yield from conn.admin.index_statements(name, table, definition, is_broken=is_usable is False)


def build(conn: Connection, indexes: Iterable[Index]) -> None:
    """On Postgres, writers go on meanwhile. On SQLite they wait."""
    if pending := list(statements(conn, indexes)):
        conn.admin.distribution(start=False)  # refuses a cluster's worker, and says where to go
    with conn.outside_transaction():
        for statement in pending:
            conn.execute(statement)
