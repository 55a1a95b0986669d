"""Opening encrypted values of compact format 1 whose pieces are under several keys.

That format let a value share pieces across a change of key, and stored no cipher's name with a piece. Other values
that were written under the earlier key still have its name.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sqlalchemy import case, select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import serialized_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import codec, compact, sqlite_document
from langgraph_compat.wire.records import Serialized, Value

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

# How many rows of other threads are looked at, in each table.
_SAMPLE = 5000


def _values(tables: Tables, are_writes: bool, of_thread: bool) -> Any:
    data = tables.write_data if are_writes else tables.value_data
    table = data.table
    is_ours = sql.has_tag(table, (*compact.TAGS, *sqlite_document.CONTAINER_TAGS))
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


def _cipher_names(conn: Connection, thread_id: str | None) -> set[str]:
    """The names in one thread or, with None, in a sample of all."""
    return {
        name
        for are_writes in (False, True)
        for row in conn.run(_values, are_writes, thread_id is not None, thread=thread_id)
        for name in _names_in(serialized_of(*row))
    }


def may_mix_keys(serializer: "Serializer", value: Value) -> bool:
    """Whether this is a bundle whose pieces a cipher with several keys encrypted one by one."""
    if serializer.cipher is None or not isinstance(value, Serialized) or value.tag not in compact.BUNDLE_TAGS:
        return False
    return not compact.has_one_key(serializer.cipher) and compact.bundled_head(value.data).version == 1


def recovered(conn: Connection, thread_id: str, serializer: "Serializer", value: Serialized) -> Serialized:
    """A bundle whose pieces may be under earlier keys, opened while `conn` can still look up their names.

    Any other value, and one that does not open, is returned as it is, for `Serializer.loads` to read or explain.
    """
    if not may_mix_keys(serializer, value):
        return value
    places = [thread_id, None]
    while True:
        try:
            return compact.Decrypted(*serializer.decrypt(value))
        except compact.PieceKeyError:
            if not places:
                return value
        except Exception:
            return value
        for name in _cipher_names(conn, places.pop(0)):
            serializer.remember_cipher(name)
