"""Advisory locks on threads. Writers share their thread's lock, and whatever deletes or copies its rows takes it alone.

The server's table of locks is small, and a lock lasts until its transaction ends. So an application's transaction
that touches many threads closes a gate instead of locking more of them: the one that every excluder passes if it
only writes, and also the one that every writer passes if it excludes writers.
"""

from typing import Any
from zlib import crc32

from sqlalchemy import Boolean, Integer, bindparam, case, false, func, select

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables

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


def take(tables: Tables, excludes: bool, has_room: bool) -> Any:
    shared, alone = func.pg_advisory_xact_lock_shared, func.pg_advisory_xact_lock
    if has_room:
        gates = shared(_GATES, _WRITERS_GATE), shared(_GATES, _EXCLUDERS_GATE)
        calls = [*gates, alone(_THREADS, bindparam("lock", type_=Integer))]
    else:
        calls = [(alone if excludes else shared)(_GATES, _WRITERS_GATE), alone(_GATES, _EXCLUDERS_GATE)]
    return select(*(call.is_(None) for call in calls))


def try_to_take(key: Expression) -> Expression:
    """Whether the locks that exclude a thread's writers were free, and are now held."""
    shared = func.pg_try_advisory_xact_lock_shared
    passed = shared(_GATES, _WRITERS_GATE, type_=Boolean) & shared(_GATES, _EXCLUDERS_GATE, type_=Boolean)
    return case((passed, func.pg_try_advisory_xact_lock(_THREADS, key)), else_=false())


def has_room(conn: Connection, thread_id: str) -> bool:
    key = f"{key_of(thread_id):08x},"
    return not conn.in_callers_transaction or conn.execute(_COUNT, (key, len(key) * MOST_PER_TRANSACTION))[0][0]
