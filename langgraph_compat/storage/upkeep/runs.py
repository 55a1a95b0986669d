"""Deleting runs: their checkpoints, and what they wrote at the checkpoint that they started from."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Text, case, cast, func, select

from langgraph_compat.errors import RefusedError
from langgraph_compat.storage import js_rows, sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.tables import Tables
from langgraph_compat.storage.upkeep import removal, threads
from langgraph_compat.storage.upkeep.dependence import Dependence
from langgraph_compat.storage.upkeep.outline import Outline
from langgraph_compat.wire import ids
from langgraph_compat.wire.js.outline import parents_of
from langgraph_compat.wire.records import COPIED, RESUME, UNFINISHED_WRITES, Address


def _threads_of_runs(tables: Tables) -> Any:
    row = tables.checkpoints.c
    if tables.postgres:
        matches = sql.one_of(tables, row.metadata.op("->>", return_type=Text)(sql.constant("'run_id'")), "runs")
    else:
        # The official saver writes NaN, which SQLite's JSON functions reject. Such rows are looked at later.
        text = cast(row.metadata, Text)
        run_id = cast(func.json_extract(text, sql.constant("'$.run_id'")), Text)
        matches = case((func.json_valid(text), sql.one_of(tables, run_id, "runs")), else_=sql.constant(1))
    return select(row.thread_id).where(matches).distinct()


def delete_runs(store: Store, run_ids: Sequence[str]) -> None:
    if not run_ids:
        return
    store.refresh()
    thread_ids = sorted(
        row[0] for row in store.read(lambda link: link.run(_threads_of_runs, runs=sql.json_text(run_ids)))
    )

    def run(link: Link) -> None:
        owners: dict[str, str] = {}
        for thread_id in thread_ids:
            threads.take(store, link, thread_id)
            outline = Outline(link, thread_id)
            doomed = _made_by(outline, set(run_ids))
            _check_not_shared(outline, doomed, owners)
            _check_independent(outline, doomed)
            removal.remove_writes(outline, _starts_to_clear(outline, doomed))
            removal.remove(outline, doomed)

    store.write(run)


def _made_by(outline: Outline, run_ids: set[str]) -> set[Address]:
    return {
        address
        for address, entry in outline.checkpoints.items()
        if str(entry.metadata.get("run_id", ())) in run_ids and COPIED not in entry.metadata
    }


def _run_of(outline: Outline, address: Address) -> str:
    return f"Run {outline.checkpoints[address].metadata['run_id']!r}"


def _check_not_shared(outline: Outline, doomed: set[Address], owners: dict[str, str]) -> None:
    """A copy that carries no mark shows only by its checkpoint ids, which do not say which thread is the source."""
    for address in sorted(doomed):
        owner = owners.setdefault(address.checkpoint_id, outline.thread_id)
        if owner != outline.thread_id and ids.time_of(address.checkpoint_id) is not None:
            raise RefusedError(
                f"{_run_of(outline, address)} is in both thread {owner!r} and thread {outline.thread_id!r}, and the "
                "rows do not show which is the copy. Nothing was deleted. Copy the copy to a new id with "
                "`copy_thread`, which marks it, and delete the old one."
            )


def _check_independent(outline: Outline, doomed: set[Address]) -> None:
    dependence = Dependence(outline)
    for address, entry in outline.checkpoints.items():
        if entry.parent in doomed and address not in doomed and (channel := dependence.reason_to_keep_parent(address)):
            raise RefusedError(
                f"{_run_of(outline, entry.parent)} cannot be deleted alone: channel {channel!r} of "
                f"{address} is built from its writes, as a DeltaChannel is. Nothing was deleted. Delete the "
                "later runs with it, or the whole thread."
            )


def _starts_to_clear(outline: Outline, doomed: set[Address]) -> list[Address]:
    """The checkpoints that become the latest, and whose writes are all from a deleted run that resumed them.

    Writes do not name their run. Where a task paused or failed, they are a mix of two runs' and it refuses.
    """
    entries = outline.checkpoints
    latest = {address.namespace: address for address in entries if address not in doomed}
    root_id = latest[""].checkpoint_id if "" in latest else None
    starts = []
    for child in sorted(doomed):
        start = entries[child].parent
        if start is None or start != latest.get(start.namespace):
            continue
        if parents_of(entries[start].metadata).get("", root_id) != root_id:
            continue  # a subgraph's call that the thread has moved past
        source, writes = entries[child].metadata.get("source"), js_rows.writes_at(outline.link, start)
        if source not in ("loop", "update"):
            continue
        stopped = {write.task_id for write in writes if write.channel in UNFINISHED_WRITES}
        finished = {write.task_id for write in writes if write.channel not in UNFINISHED_WRITES}
        if stopped & finished or RESUME in outline.writes[start]:
            raise RefusedError(
                f"{_run_of(outline, child)} cannot be deleted alone: it resumed {start}, where its answer and "
                "results would stay and be used again. Nothing was deleted. Delete the run that paused with it, "
                "or replay that checkpoint to be asked again."
            )
        # Only LangGraph's own task paths show that the writes are those of the step that led to `child`.
        if not stopped and any(write.task_path.startswith("~") for write in writes):
            starts.append(start)
    return starts
