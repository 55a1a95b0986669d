"""Keeps a saver that has no key from putting plaintext among encrypted threads.

An official saver leaves no mark that it encrypts, so the stored values have to tell: the thread's own, or for a new
thread those of its neighbours in the primary key.
"""

import time
from typing import Any

from sqlalchemy import case, select, union_all

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import serialized_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.wire import compact, sqlite_document
from langgraph_compat.wire.records import Checkpoint, Serialized

_ROWS_ON_EACH_SIDE = 32
# A look spans partitions and shards. After this many that found only plaintext, a busy saver looks once a second.
_BURST = 16


def _neighbours(tables: Tables) -> Any:
    table, row, thread = tables.values, tables.values.c, sql.text_param("thread")
    data = case((sql.has_tag(table, (*compact.TAGS, *sqlite_document.CONTAINER_TAGS)), tables.value_data))
    rows = select(row.thread_id, row.type, data.label("data")).limit(sql.constant(_ROWS_ON_EACH_SIDE))
    before = rows.where(row.thread_id <= thread).order_by(*(part.desc() for part in table.primary_key))
    after = rows.where(row.thread_id > thread).order_by(*table.primary_key)
    return union_all(select(before.subquery()), select(after.subquery()))


def is_encrypted(value: object) -> bool:
    if not isinstance(value, Serialized):
        return False
    try:
        if compact.is_compact(value):
            return "+" in (head := compact.read_head(value.data)).tag or getattr(head, "cipher", None) is not None
        if value.tag in sqlite_document.CONTAINER_TAGS and isinstance(held := sqlite_document.split(value), Checkpoint):
            return any(map(is_encrypted, held.channel_values.values()))
    except DamagedDataError:
        return False  # another thread's damage must not stop this one
    return "+" in value.tag


def _encrypted_thread(conn: Connection, thread_id: str) -> str | None:
    rows = conn.run(_neighbours, thread=thread_id)
    own = [row for row in rows if row[0] == thread_id]
    return next((row[0] for row in own or rows if is_encrypted(serialized_of(*row[1:]))), None)


def are_all_encrypted(conn: Connection, thread_id: str) -> bool:
    """Whether there are threads around this id, and each has an encrypted value."""
    rows = conn.run(_neighbours, thread=thread_id)
    encrypted = {row[0] for row in rows if is_encrypted(serialized_of(*row[1:]))}
    return bool(encrypted) and all(row[0] in encrypted or row[1] == "empty" for row in rows)


class KeyGuard:
    def __init__(self) -> None:
        # Each look that finds only plaintext moves this a second on.
        self._paid_until = 0.0

    def check(self, db: Database, thread_id: str) -> None:
        now = time.monotonic()
        if self._paid_until > now + _BURST:
            return
        if (found := db.read(lambda conn: _encrypted_thread(conn, thread_id))) is None:
            self._paid_until = max(self._paid_until, now) + 1
            return
        self._paid_until = 0.0
        raise RefusedError(
            f"Thread {thread_id!r} would be stored in the clear, since this saver has no key, but "
            f"{'it is' if found == thread_id else 'other threads in this database are'} encrypted. Nothing was stored. "
            "Pass the EncryptedSerializer as `serde`, or `require_encryption=False` if plaintext belongs here too."
        )
