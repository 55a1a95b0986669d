"""Finding the threads that hold a value which is not encrypted. The type tags tell, except in the compact layout."""

from typing import Any

from sqlalchemy import select

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.reader.stream import read_thread
from langgraph_compat.wire import compact, sqlite_document
from langgraph_compat.wire.records import CheckpointRecord, LooseWrites, Serialized, values_in

_NOTHING = ("null", "empty")
_WRAPPERS = (*compact.TAGS, *sqlite_document.CONTAINER_TAGS)


def _unencrypted_tags(tables: Tables, name: str) -> Any:
    row = getattr(tables, name).c
    return select(row.thread_id, row.type).where(row.type.not_like(constant("'%+%'"))).distinct()


def _beside_the_values(tables: Tables) -> Any:
    """Old releases repeat each step's output in the metadata, and Postgres keeps primitives in the checkpoint."""
    row, text_at = tables.checkpoints.c, tables.dialect.json_text_at
    found: Any = text_at(row.metadata, "writes").not_in([constant("'null'"), constant("'{}'")])
    found |= tables.backend.has_inline_values(tables)
    return select(row.thread_id).where(found).distinct()


def _wraps_plaintext(conn: Connection, thread_id: str) -> bool:
    try:
        tags = (
            value.tag
            for item in read_thread(conn, thread_id, expand=False)
            if isinstance(item, CheckpointRecord | LooseWrites)
            for _, stored in values_in(item)
            if isinstance(value := compact.peek(stored), Serialized)
        )
        return any("+" not in tag and tag not in _NOTHING for tag in tags)
    except DamagedDataError:
        return True  # it is not known to be encrypted


def count_threads(conn: Connection) -> int:
    names = ["writes", "values"]
    plain, wrapped = {thread_id for (thread_id,) in conn.run(_beside_the_values)}, set[str]()
    for name in names + ["entries"] * conn.has_extra_tables:
        for thread_id, tag in conn.run(_unencrypted_tags, name):
            if tag not in _NOTHING:
                (wrapped if tag in _WRAPPERS else plain).add(thread_id)
    return len(plain) + sum(_wraps_plaintext(conn, thread_id) for thread_id in wrapped - plain)
