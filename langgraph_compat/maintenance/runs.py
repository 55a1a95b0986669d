"""Deleting runs: their checkpoints, and what they wrote at the checkpoint that they started from."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import select

from langgraph_compat.db import claims, sql
from langgraph_compat.db.claims import Claim
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import write_rows
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.compact import usage
from langgraph_compat.maintenance import carried_writes, removal, threads
from langgraph_compat.reader.thread_index import AncestorDependencies, ThreadIndex
from langgraph_compat.wire import ids
from langgraph_compat.wire.records import COPIED, INTERRUPT, RESUME, UNFINISHED_WRITES, Address, parents_of
from langgraph_compat.wire.thread_metadata import application_keys


def _threads_of_runs(tables: Tables) -> Any:
    row = tables.checkpoints.c
    dialect = tables.dialect
    # Rows that the database cannot look into are looked at later.
    matches = dialect.one_of(dialect.json_text_at(row.metadata, "run_id"), "runs") | dialect.may_be_unparsable(
        row.metadata
    )
    return select(row.thread_id).where(matches).distinct()


def delete_runs(db: Database, run_ids: Sequence[str]) -> None:
    if not run_ids:
        return
    db.recheck_schema()
    found = db.read(lambda conn: conn.run(_threads_of_runs, runs=sql.json_text(run_ids)))
    answers = db.read(lambda conn: claims.runs_without_checkpoints(conn, run_ids))
    thread_ids = sorted({row[0] for row in (*found, *answers)})

    def run(conn: Connection) -> None:
        owners: dict[str, str] = {}
        for thread_id in thread_ids:
            threads.lock_for_update(db, conn, thread_id)
            index = ThreadIndex(conn, thread_id)
            to_delete = _made_by(index, set(run_ids))
            for run_id, start in ((row[1], Address(thread_id, "", row[2])) for row in answers if row[0] == thread_id):
                if start in index.checkpoints and start not in to_delete:
                    raise _resumed(f"Run {run_id!r}", start)
            _check_not_shared(index, to_delete, owners)
            _check_independent(index, to_delete)
            _check_no_leap_back(index, to_delete)
            removal.remove_writes(index, _starts_to_clear(index, to_delete))
            removal.remove(index, to_delete)

    db.write(run)


def roll_back(db: Database, conn: Connection, thread_id: str, runs: Sequence[Claim]) -> None:
    """Remove all that these unfinished runs have saved, in the transaction that takes the thread from them."""
    threads.lock_for_update(db, conn, thread_id)
    # A token is an id from the clock that makes the run's checkpoint ids.
    index, began = ThreadIndex(conn, thread_id), min(max(run.since, run.token) for run in runs)
    starts = [Address(thread_id, "", run.since) for run in runs if run.slot == claims.EXCLUSIVE]
    for start in starts:
        # A run's input to a DeltaChannel, answer and first results are writes at its start. A question stays asked.
        asked = [write for write in conn.backend.writes_at(start) if write.channel == INTERRUPT]
        removal.remove_writes(index, [start])
        conn.insert("writes", write_rows(start, asked))
    gone = {address for address in (*index.checkpoints, *index.writes) if address.checkpoint_id > began}
    removal.remove_writes(index, gone - index.checkpoints.keys())
    removal.remove(index, gone & index.checkpoints.keys())
    usage.delete_unused_pieces(conn, thread_id)


def _made_by(index: ThreadIndex, run_ids: set[str]) -> set[Address]:
    return {
        address
        for address, entry in index.checkpoints.items()
        if str(entry.metadata.get("run_id", ())) in run_ids and COPIED not in entry.metadata
    }


def _run_of(index: ThreadIndex, address: Address) -> str:
    return f"Run {index.checkpoints[address].metadata['run_id']!r}"


def _check_not_shared(index: ThreadIndex, to_delete: set[Address], owners: dict[str, str]) -> None:
    """A copy that carries no mark shows only by its checkpoint ids, which do not say which thread is the source."""
    for address in sorted(to_delete):
        owner = owners.setdefault(address.checkpoint_id, index.thread_id)
        if owner != index.thread_id and ids.time_of(address.checkpoint_id) is not None:
            raise RefusedError(
                f"{_run_of(index, address)} is in both thread {owner!r} and thread {index.thread_id!r}, and the "
                "rows do not show which is the copy. Nothing was deleted. Copy the copy to a new id with "
                "`copy_thread`, which marks it, and delete the old one."
            )


def _check_independent(index: ThreadIndex, to_delete: set[Address]) -> None:
    dependencies = AncestorDependencies(index)
    for address, entry in index.checkpoints.items():
        if (
            entry.parent in to_delete
            and address not in to_delete
            and (channel := dependencies.reason_to_keep_parent(address))
        ):
            raise RefusedError(
                f"{_run_of(index, entry.parent)} cannot be deleted alone: channel {channel!r} of "
                f"{address} is built from its writes, as a DeltaChannel is. Nothing was deleted. Delete the "
                "later runs with it, or the whole thread."
            )


def _leap_back(index: ThreadIndex, child: Address, start: Address) -> RefusedError:
    return RefusedError(
        f"{_run_of(index, child)} cannot be deleted alone: the checkpoints before it were pruned, so the "
        f"thread would go back to the much older {start}. Nothing was deleted. Delete the whole thread."
    )


def _check_no_leap_back(index: ThreadIndex, to_delete: set[Address]) -> None:
    """Earlier releases pruned all but a checkpoint with metadata. As the latest, its steps would run again."""
    entries, roots = index.checkpoints, index.by_namespace().get("", [])
    if (latest := max(set(roots) - to_delete, default=None)) is None or latest == roots[-1]:
        return
    child = roots[roots.index(latest) + 1]
    if entries[child].parent is None and (
        application_keys(entries[latest].metadata) - application_keys(entries[child].metadata)
    ):
        raise _leap_back(index, child, latest)


def _resumed(run: str, start: Address) -> RefusedError:
    return RefusedError(
        f"{run} cannot be deleted alone: it resumed {start}, where its answer and results would stay and be used "
        "again. Nothing was deleted. Delete the run that paused with it, or replay that checkpoint to be asked again."
    )


def _starts_to_clear(index: ThreadIndex, to_delete: set[Address]) -> list[Address]:
    """The checkpoints that become the latest, and whose writes are all from a deleted run that resumed them.

    Writes do not name their run. Where a task paused or failed, they are a mix of two runs' and it refuses.
    """
    entries = index.checkpoints
    latest = {address.namespace: address for address in entries if address not in to_delete}
    root_id = latest[""].checkpoint_id if "" in latest else None
    starts = []
    for child in sorted(to_delete):
        start = entries[child].parent
        if start is None or start != latest.get(start.namespace):
            continue
        if parents_of(entries[start].metadata).get("", root_id) != root_id:
            continue  # a subgraph's call that the thread has moved past
        if any(key.is_carried for key in carried_writes.keys_at(index.conn, [start])[start.checkpoint_id]):
            raise _leap_back(index, child, start)
        source, writes = entries[child].metadata.get("source"), index.conn.backend.writes_at(start)
        if source not in ("loop", "update"):
            continue
        stopped = {write.task_id for write in writes if write.channel in UNFINISHED_WRITES}
        finished = {write.task_id for write in writes if write.channel not in UNFINISHED_WRITES}
        if stopped & finished or RESUME in index.writes[start]:
            raise _resumed(_run_of(index, child), start)
        # Only LangGraph's own task paths show that the writes are those of the step that led to `child`.
        if not stopped and any(write.task_path.startswith("~") for write in writes):
            starts.append(start)
    return starts
