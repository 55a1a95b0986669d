"""The names of the ciphers that a database's values mention.

An early release let a compact value share pieces across a change of key, and stored no name with a piece.
Other values that were written under the earlier key still have its name.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sqlalchemy import case, select

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import stored_of
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire import codec, whole
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.records import Stored

# How many rows of other threads are looked at, in each table.
_SAMPLE = 5000


def _values(tables: Tables, are_writes: bool, of_thread: bool) -> Any:
    data = (
        tables.write_data if are_writes else tables.blobs.c.blob if tables.postgres else tables.checkpoints.c.checkpoint
    )
    table = data.table
    is_ours = table.c.type.in_([sql.constant(f"'{tag}'") for tag in (tree.TAG, whole.APART_TAG)])
    statement = select(table.c.type, case((is_ours, data)))
    return statement.where(sql.in_thread(table)) if of_thread else statement.limit(sql.constant(_SAMPLE))


def _names_in(value: Stored) -> Iterator[str]:
    with suppress(DamagedDataError):
        values = whole.split_apart(value.data).channel_values.values() if value.tag == whole.APART_TAG else [value]
        for held in values:
            if name := codec.as_stored(tree.peek(held)).tag.partition("+")[2]:
                yield name


def find(link: Link, thread_id: str | None) -> set[str]:
    """The names in one thread or, with None, in a sample of all."""
    return {
        name
        for are_writes in (False, True)
        for row in link.run(_values, are_writes, thread_id is not None, thread=thread_id)
        for name in _names_in(stored_of(*row))
    }
