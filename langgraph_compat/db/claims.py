"""The table `compat_runs`: which run has a thread, who waits for it, and which requests it has served.

A thread's row with the slot "" is its one exclusive claim. It stays when the run ends, so that a claim which is made
in one statement can tell by the token whether another run came and went since that statement's snapshot. A fork and a
waiting run each have a row whose slot is their token. Slots that start with "key:" or "run:" record finished runs.
"""

import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from sqlalchemy import Double, bindparam, case, cast, delete, func, insert, null, select, update

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import RunStoppedError
from langgraph_compat.wire import ids
from langgraph_compat.wire.records import Metadata

RunStatus: TypeAlias = Literal["running", "stopped", "abandoned"]
# New input; an answer or None as input; `update_state`.
Kind: TypeAlias = Literal["input", "resume", "update"]
State: TypeAlias = Literal["waiting", "running", "stopping", "interrupting", "stopped", "ended", "deleted"]

EXCLUSIVE, KEY_SLOT, RUN_SLOT = "", "key:", "run:"
# The record of when `copy_thread` made the thread, whose checkpoints have their source's age.
_COPY_SLOT = "made"
ACTIVE: tuple[State, ...] = ("running", "stopping", "interrupting")
# Seconds after its last renewal at which a claim's process is taken for dead.
LEASE = 10.0
# Seconds by which the clock that makes checkpoint ids may be ahead of the database's.
_CLOCK_SKEW = 2.0


class Claim(NamedTuple):
    slot: str
    # A time-ordered id, made when the run arrived.
    token: str
    kind: Kind
    state: State
    # The root graph's latest checkpoint when the run got its turn, or "".
    since: str = ""
    # The digest of its idempotency key, if any. Those of the unfinished requests that it continues follow, each
    # after a space. A run that ends unfinished leaves them all, for the run that continues it.
    request_key: str | None = None
    # As JSON, while it runs. A first run may store nothing until it ends, and an erasure must still find it.
    metadata: str | None = None
    # Seconds until it expires, and until a waiting run may take it over. A stream that nobody reads renews the first.
    # Once the run has ended, a second one below zero says how long ago its caller was free to send the next call.
    expires_in: float = LEASE
    yields_in: float = LEASE

    @property
    def own_key(self) -> str:
        return (self.request_key or "").partition(" ")[0]

    @property
    def keys(self) -> list[str]:
        return (self.request_key or "").split()

    def with_keys(self, keys: Iterable[str]) -> "Claim":
        return self._replace(request_key=" ".join(keys) or None)


def lost(thread_id: str) -> RunStoppedError:
    return RunStoppedError(
        f"The run has lost thread {thread_id!r}, and stores nothing more. Either the thread was deleted, or another "
        "run took it over: by `on_busy`, or because this one's process or stream stood still. Read the thread again."
    )


def _in(tables: Tables, states: Iterable[str]) -> Expression:
    return tables.runs.c.state.in_([constant(f"'{state}'") for state in states])


def _is_own(tables: Tables) -> Expression:
    row = tables.runs.c
    return sql.in_thread(tables.runs) & (row.slot == sql.text_param("slot")) & (row.token == sql.text_param("token"))


def is_of_a_run(tables: Tables) -> Expression:
    """Leaves out the records of finished runs, whose slots sort after every token."""
    return tables.runs.c.slot < constant("'g'")


def _after(tables: Tables, name: str) -> Expression:
    return tables.dialect.now() + cast(bindparam(name, type_=Double), Double)


def held(tables: Tables) -> Any:
    """The writer's claim, locked so that nobody takes it over before this transaction ends."""
    found = select(tables.runs.c.state).where(_is_own(tables), _in(tables, ACTIVE))
    return found.with_for_update(read=True, key_share=True)


def _state(tables: Tables) -> Any:
    return select(tables.runs.c.state).where(_is_own(tables))


def _of_thread(tables: Tables, by_slot: bool) -> Any:
    *columns, expires_at, yields_at = tables.runs.c.values()[1:]
    found = select(*columns, expires_at - tables.dialect.now(), yields_at - tables.dialect.now())
    return found.where(
        sql.in_thread(tables.runs), columns[0] == sql.text_param("slot") if by_slot else is_of_a_run(tables)
    )


def new_values(tables: Tables) -> dict[str, Expression]:
    """A row from the parameter `thread` and the fields of a `Claim`."""
    texts = {name: sql.text_param(name) for name in Claim._fields[:-2]}
    times = {"expires_at": _after(tables, "expires_in"), "yields_at": _after(tables, "yields_in")}
    return {"thread_id": sql.text_param("thread"), **texts, **times}


def _insert(tables: Tables) -> Any:
    return insert(tables.runs).values(new_values(tables))


def _delete(tables: Tables, slots: bool) -> Any:
    statement = delete(tables.runs).where(sql.in_thread(tables.runs))
    return statement.where(tables.dialect.one_of(tables.runs.c.slot, "slots")) if slots else statement


def _delete_own(tables: Tables) -> Any:
    return delete(tables.runs).where(_is_own(tables))


def _renew(tables: Tables, is_idle: bool) -> Any:
    """The update skips a row that an application's open transaction has locked, and so holds up no other renewal."""
    table, old = tables.runs, tables.runs.alias("old")
    free = select(old.c.slot).where(sql.in_thread(old), old.c.slot == sql.text_param("slot"))
    times = {"expires_at": _after(tables, "lease")} | ({} if is_idle else {"yields_at": _after(tables, "yields_in")})
    unlocked = free.with_for_update(key_share=True, skip_locked=True).exists()
    return update(table).where(_is_own(tables), _in(tables, ACTIVE), unlocked).values(times)


def finishing(tables: Tables) -> Any:
    """Ends a claim in the parameter `outcome`, or as stopped if another run has asked for the thread."""
    row = tables.runs.c
    outcome = case((_in(tables, ["interrupting"]), constant("'stopped'")), else_=sql.text_param("outcome"))
    values = {row.state: outcome, row.metadata: null(), row.request_key: sql.text_param("request_key")}
    values |= {row.expires_at: tables.dialect.now(), row.yields_at: _after(tables, "yields_in")}
    return update(tables.runs).where(_is_own(tables), _in(tables, ACTIVE)).values(values)


def _ask_to_stop(tables: Tables, if_expired: bool) -> Any:
    """Citus takes no clock inside an UPDATE's CASE, so expired claims have a statement of their own."""
    row = tables.runs.c
    asked = sql.in_thread(tables.runs), _in(tables, ["running", "stopping"]), row.kind != constant("'update'")
    statement = update(tables.runs).where(*asked).values(state=sql.text_param("request"))
    return statement.where(row.expires_at < tables.dialect.now()) if if_expired else statement


def head(tables: Tables) -> Any:
    """The id of the root graph's latest checkpoint, or NULL."""
    row = tables.checkpoints.c
    return select(func.max(row.checkpoint_id)).where(
        sql.in_thread(tables.checkpoints), row.checkpoint_ns == constant("''")
    )


def of_thread(conn: Connection, thread_id: str) -> list[Claim]:
    return [Claim(*row) for row in conn.run(_of_thread, False, thread=thread_id)]


def at_slot(conn: Connection, thread_id: str, slot: str) -> Claim | None:
    return next((Claim(*row) for row in conn.run(_of_thread, True, thread=thread_id, slot=slot)), None)


def state_of(conn: Connection, thread_id: str, claim: Claim) -> State | None:
    return next((row[0] for row in conn.run(_state, thread=thread_id, slot=claim.slot, token=claim.token)), None)


def put(conn: Connection, thread_id: str, claim: Claim, replaced: Iterable[str] = ()) -> None:
    """Rows in the `replaced` slots are deleted, since only a delete waits for a write that has checked `held`."""
    if slots := list(replaced):
        conn.run(_delete, True, thread=thread_id, slots=sql.json_text(slots))
    conn.run(_insert, thread=thread_id, **claim._asdict())


def note_copy(conn: Connection, thread_id: str) -> None:
    if conn.can_use("runs"):
        record = Claim(_COPY_SLOT, ids.mint(time.time_ns()), "update", "ended", expires_in=0)
        put(conn, thread_id, record, [_COPY_SLOT])


def was_copied_after(conn: Connection, thread_id: str, seconds: float) -> bool:
    record = at_slot(conn, thread_id, _COPY_SLOT) if conn.can_use("runs") else None
    return record is not None and (ids.time_of(record.token) or 0) > seconds


def remove(conn: Connection, thread_id: str, claim: Claim) -> None:
    conn.run(_delete_own, thread=thread_id, slot=claim.slot, token=claim.token)


def renew(conn: Connection, thread_id: str, claim: Claim, yields_in: float | None) -> State | None:
    """With None, the time at which a waiting run may take over stays as it is."""
    own = {"thread": thread_id, "slot": claim.slot, "token": claim.token}
    conn.run(_renew, yields_in is None, lease=LEASE, yields_in=yields_in, **own)
    return state_of(conn, thread_id, claim)


def ask_to_stop(conn: Connection, thread_id: str, request: Literal["stopping", "interrupting"]) -> None:
    """A run whose process is dead counts as stopped at once."""
    conn.run(_ask_to_stop, True, thread=thread_id, request="stopped")
    conn.run(_ask_to_stop, False, thread=thread_id, request=request)


def drop(conn: Connection, thread_id: str) -> None:
    """For a thread that is being deleted. Each later write of its runs is refused, and the id can be used again.

    A first run keeps a bare row until it ends, since it would take a missing one for lost in a crash.
    """
    if conn.can_use("runs"):
        firsts = [row for row in of_thread(conn, thread_id) if row.state in ACTIVE and not row.since]
        conn.run(_delete, False, thread=thread_id)
        for row in (row for row in firsts if row.expires_in > 0):
            put(conn, thread_id, Claim(row.slot, row.token, row.kind, "deleted"))


def _delete_records(tables: Tables) -> Any:
    return delete(tables.runs).where(sql.in_thread(tables.runs), ~is_of_a_run(tables))


def drop_records(conn: Connection, thread_id: str) -> None:
    """Of finished runs only, since a run may be joining the queue at this moment."""
    conn.run(_delete_records, thread=thread_id)


def _unended(tables: Tables, among: bool, of_one: bool = False) -> Any:
    row = tables.runs.c
    found = select(row.thread_id, row.state, row.expires_at, tables.dialect.now(), row.metadata)
    found = found.where(_in(tables, [*ACTIVE, "stopped"]), row.kind != constant("'update'"))
    return found.where(sql.in_threads(tables, tables.runs, of_one)) if among else found


def _heads(tables: Tables, of_one: bool) -> Any:
    row = tables.checkpoints.c
    found = select(row.thread_id, func.max(row.checkpoint_id)).group_by(row.thread_id)
    return found.where(sql.in_threads(tables, tables.checkpoints, of_one))


def run_states(conn: Connection, thread_ids: Sequence[str] | None = None) -> dict[str, RunStatus]:
    """Of these threads, or of all, those whose last run has not simply ended."""
    among, listed = thread_ids is not None, thread_ids or []
    rows = conn.run(_unended, among, len(listed) == 1, **sql.threads_params(listed)) if conn.can_use("runs") else []
    running = {thread_id for thread_id, state, expires_at, now, _ in rows if state in ACTIVE and expires_at > now}
    rows = sorted((row for row in rows if row[0] not in running), key=lambda row: row[2])
    idle = [*{row[0] for row in rows}]
    newest: dict[str, str] = dict(conn.run(_heads, len(idle) == 1, **sql.threads_params(idle))) if idle else {}
    found: dict[str, RunStatus] = dict.fromkeys(running, "running")
    for thread_id, state, expires_at, now, _ in rows:
        # A saver that knows nothing of claims may have gone on with the thread since.
        if (ids.time_of(newest.get(thread_id, "")) or 0) < expires_at + (time.time() - now) + _CLOCK_SKEW:
            found[thread_id] = "abandoned" if state == "running" else "stopped"
    return found


def metadata_of_runs(conn: Connection) -> list[tuple[str, Metadata]]:
    """The thread and the metadata of each run that has not given its claim back."""
    rows = conn.run(_unended, False) if conn.can_use("runs") else []
    return [(thread_id, metadata_of(metadata)) for thread_id, *_, metadata in rows if metadata]


def _in_slots(tables: Tables) -> Any:
    row = tables.runs.c
    return select(row.thread_id, row.slot, row.since).where(tables.dialect.one_of(row.slot, "slots"))


def runs_without_checkpoints(conn: Connection, run_ids: Iterable[str]) -> list[tuple[str, str, str]]:
    """The thread, the run's id and the checkpoint that it resumed, for those runs that stored only writes."""
    slots = sql.json_text([RUN_SLOT + run_id for run_id in run_ids])
    rows = conn.run(_in_slots, slots=slots) if conn.can_use("runs") else []
    return [(thread_id, slot.removeprefix(RUN_SLOT), since) for thread_id, slot, since in rows]


def _delete_orphans(tables: Tables) -> Any:
    row, checkpoints = tables.runs.c, tables.checkpoints
    has_thread = select(constant(1)).where(checkpoints.c.thread_id == row.thread_id).exists()
    return delete(tables.runs).where(row.expires_at < tables.dialect.now() - constant(LEASE), ~has_thread)


def remove_orphans(conn: Connection) -> None:
    """The rows of threads that another program has deleted."""
    if conn.can_use("runs"):
        conn.run(_delete_orphans)
