"""Postgres: writers share a lock on their thread, and whatever deletes or copies its rows takes it alone.

The server's table of locks is small, and a lock lasts until its transaction ends. So an application's transaction
that touches many threads closes a gate instead of locking more of them: the one that every excluder passes if it
only writes, and also the one that every writer passes if it excludes writers.
"""

from typing import Any
from zlib import crc32

from sqlalchemy import Integer, bindparam, func, select

from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import Expression, constant
from langgraph_compat.storage.tables import Tables

MOST_PER_TRANSACTION = 500

_THREADS, _GATES = constant(0x6C676370), constant(0x6C676367)
_WRITERS_GATE, _EXCLUDERS_GATE = constant(1), constant(2)
# Notes the key in a setting that ends with the transaction, as its locks do. True while there is room for it.
_COUNT = """
SELECT CASE WHEN strpos(keys, $1::text) > 0 THEN true WHEN length(keys) >= $2::int THEN false
    ELSE set_config('langgraph_compat.locked', keys || $1::text, true) IS NOT NULL END AS has_room
FROM coalesce(current_setting('langgraph_compat.locked', true), '') AS keys"""


def key_of(thread_id: str) -> int:
    return crc32(thread_id.encode()) >> 1


def as_writer() -> list[Expression]:
    """The calls that take a writer's locks, in order. The thread's key is the parameter `lock`."""
    shared = func.pg_advisory_xact_lock_shared
    return [shared(_GATES, _WRITERS_GATE), shared(_THREADS, bindparam("lock", type_=Integer))]


def _take(tables: Tables, excludes: bool, has_room: bool) -> Any:
    shared, alone = func.pg_advisory_xact_lock_shared, func.pg_advisory_xact_lock
    if has_room:
        gates = shared(_GATES, _WRITERS_GATE), shared(_GATES, _EXCLUDERS_GATE)
        calls = [*gates, alone(_THREADS, bindparam("lock", type_=Integer))]
    else:
        calls = [(alone if excludes else shared)(_GATES, _WRITERS_GATE), alone(_GATES, _EXCLUDERS_GATE)]
    return select(*(call.is_(None) for call in calls))


def _has_room(link: Link, thread_id: str) -> bool:
    key = f"{key_of(thread_id):08x},"
    return not link.in_callers_transaction or link.execute(_COUNT, (key, len(key) * MOST_PER_TRANSACTION))[0][0]


def writer_key(link: Link, thread_id: str) -> int:
    """The `lock` for a write. Past the limit it is one that no thread has, and the gate does the work."""
    if _has_room(link, thread_id):
        return key_of(thread_id)
    link.run(_take, False, False)
    return -1


def exclude_writers(link: Link, thread_id: str) -> None:
    link.run(_take, True, _has_room(link, thread_id), lock=key_of(thread_id))
