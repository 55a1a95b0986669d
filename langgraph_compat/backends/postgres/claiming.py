"""The statements with which a run claims a thread and gives it back, each in one round trip and with no sync."""

from typing import Any

from sqlalchemy import Boolean, Integer, bindparam, case, false, func, select, true, union_all, update
from sqlalchemy.dialects import postgresql

from langgraph_compat.backends.postgres import advisory_locks, reads
from langgraph_compat.backends.postgres.schemas import HAS_CITUS
from langgraph_compat.db import claims, sql
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables

_CLAIMS = constant(0x6C676372)
_NO_SYNC = constant("set_config('synchronous_commit', 'off', true)")


def _try_lock() -> Expression:
    """The lock lasts as long as the transaction, so a claim that an application has not committed yet holds too."""
    return func.pg_try_advisory_xact_lock(_CLAIMS, bindparam("claims_lock", type_=Integer), type_=Boolean)


def lock_claims(tables: Tables, alone: bool) -> Any:
    """Whether the lock was free. CASE then takes a writer's locks, which are never NULL."""
    tests = [(~_try_lock(), false())] if alone else []
    return select(case(*tests, *((lock.is_(None), false()) for lock in advisory_locks.as_writer()), else_=true()))


def claim_and_get(tables: Tables) -> Any:
    """Whether the thread is claimed, and then its latest checkpoint's columns, or NULLs.

    The read has the statement's snapshot, which is older than the claim. It is current only if the thread's row is
    still the one that this snapshot has, or if the snapshot has neither a row nor a checkpoint.
    """
    table, row, one = tables.runs, tables.runs.c, constant(1)
    columns = row.slot, row.token, row.state, row.request_key
    seen = select(*columns).where(sql.in_thread(table), claims.is_of_a_run(tables)).cte("seen")
    is_in_use = (seen.c.slot != constant("''")) | seen.c.state.not_in([constant("'ended'"), constant("'stopped'")])
    is_in_use |= seen.c.request_key.is_not(None)
    is_free = case(
        (constant(HAS_CITUS) | select(one).where(is_in_use).exists(), false()),
        else_=_try_lock() & _NO_SYNC.is_not(None),
    )
    look = select(claims.head(tables).scalar_subquery().label("head"), is_free.label("is_free")).cte("look")
    head, may_claim = select(look.c.head).scalar_subquery(), select(look.c.is_free).scalar_subquery()
    values = claims.new_values(tables) | {"since": func.coalesce(head, constant("''"))}
    is_unchanged = row.token == select(seen.c.token).where(seen.c.slot == constant("''")).scalar_subquery()
    again = update(table).where(
        sql.in_thread(table), row.slot == constant("''"), may_claim, head.is_not(None), is_unchanged
    )
    again = again.values({name: value for name, value in values.items() if not table.c[name].primary_key})
    is_new = may_claim, head.is_(None), ~select(one).where(sql.in_thread(table)).exists()
    first = postgresql.insert(table).from_select(list(values), select(*values.values()).where(*is_new))
    made = again.returning(row.slot).cte("again"), first.on_conflict_do_nothing().returning(row.slot).cte("first")
    claimed = select(union_all(*map(select, made)).exists().label("is_claimed")).subquery("claimed")
    latest = reads.newest(tables, False, 1).where(claimed.c.is_claimed).lateral("latest")
    return select(claimed, latest).select_from(claimed.outerjoin(latest, true()))


def finish(tables: Tables) -> Any:
    return claims.finishing(tables).returning(tables.runs.c.state, _NO_SYNC)
