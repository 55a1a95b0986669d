"""The names of the ciphers that a database's values mention.

Compact format 1 let a value share pieces across a change of key, and stored no name with a piece. Other values that
were written under the earlier key still have its name.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sqlalchemy import case, select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import serialized_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import codec, compact, sqlite_document
from langgraph_compat.wire.records import Serialized

# How many rows of other threads are looked at, in each table.
_SAMPLE = 5000


def _values(tables: Tables, are_writes: bool, of_thread: bool) -> Any:
    data = (
        tables.write_data
        if are_writes
        else tables.blobs.c.blob
        if tables.backend.stores_blobs_separately
        else tables.checkpoints.c.checkpoint
    )
    table = data.table
    is_ours = table.c.type.in_([sql.constant(f"'{tag}'") for tag in (*compact.TAGS, *sqlite_document.CONTAINER_TAGS)])
    statement = select(table.c.type, case((is_ours, data)))
    return statement.where(sql.in_thread(table)) if of_thread else statement.limit(sql.constant(_SAMPLE))


def _names_in(value: Serialized) -> Iterator[str]:
    with suppress(DamagedDataError):
        values = (
            sqlite_document.contents(value).channel_values.values()
            if value.tag in sqlite_document.CONTAINER_TAGS
            else [value]
        )
        for held in values:
            if name := codec.as_serialized(compact.peek(held)).tag.partition("+")[2]:
                yield name


def find(conn: Connection, thread_id: str | None) -> set[str]:
    """The names in one thread or, with None, in a sample of all."""
    return {
        name
        for are_writes in (False, True)
        for row in conn.run(_values, are_writes, thread_id is not None, thread=thread_id)
        for name in _names_in(serialized_of(*row))
    }
