"""Deleting and copying whole threads, and deleting runs."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Table, Text, case, cast, delete, func, select
from sqlalchemy.dialects import postgresql, sqlite

from langgraph_compat.errors import RefusedError
from langgraph_compat.storage import locks, sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.storage.tables import Tables
from langgraph_compat.storage.upkeep import removal
from langgraph_compat.storage.upkeep.dependence import Dependence
from langgraph_compat.storage.upkeep.outline import Outline


def _delete(tables: Tables, name: str) -> Any:
    table = _named(tables, name)
    return delete(table).where(sql.in_thread(table))


def _named(tables: Tables, name: str) -> Table:
    return next(table for table in (*tables.official, *tables.extra) if table.name == name)


def _copy(tables: Tables, name: str) -> Any:
    table = _named(tables, name)
    source = select(sql.text_param("target"), *list(table.c)[1:]).where(sql.in_thread(table))
    insert: Any = (postgresql.insert if tables.postgres else sqlite.insert)(table)
    return insert.from_select(list(table.c), source).on_conflict_do_nothing()


def _ids(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, row.checkpoint_id).where(sql.in_thread(tables.checkpoints))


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


def take(store: Store, link: Link, thread_id: str) -> None:
    """Start changing a thread inside a write transaction: no other writer, and no holder that lost its lock."""
    rows(link).exclude_writers(thread_id)
    rows(link).check_holder(thread_id, locks.current_holder(store, thread_id))


def erase(link: Link, thread_id: str) -> None:
    """Delete every row of a thread. Call `take` first."""
    for table in link.thread_tables:
        link.run(_delete, table.name, thread=thread_id)


def delete_thread(store: Store, thread_id: str) -> None:
    def run(link: Link) -> None:
        take(store, link, thread_id)
        erase(link, thread_id)

    store.refresh()
    store.write(run)


def copy_thread(store: Store, source: str, target: str) -> None:
    def run(link: Link) -> None:
        for thread_id in sorted({source, target}):
            take(store, link, thread_id)
        originals = set(link.run(_ids, thread=source))
        if originals and not originals.issuperset(link.run(_ids, thread=target)):
            raise RefusedError(
                f"Thread {target!r} has checkpoints that {source!r} lacks, and a copy would mix the two "
                "histories. Copy to a new thread id, or delete the target first."
            )
        # Checkpoints go first, so whatever an official saver adds meanwhile, each has its values.
        for table in link.thread_tables:
            link.run(_copy, table.name, thread=source, target=target)

    store.refresh()
    store.write(run)


def delete_runs(store: Store, run_ids: Sequence[str]) -> None:
    if not run_ids:
        return
    store.refresh()
    thread_ids = sorted(
        row[0] for row in store.read(lambda link: link.run(_threads_of_runs, runs=sql.json_text(run_ids)))
    )

    def run(link: Link) -> None:
        for thread_id in thread_ids:
            take(store, link, thread_id)
            _delete_runs_of(Outline(link, thread_id), set(run_ids))

    store.write(run)


def _delete_runs_of(outline: Outline, run_ids: set[str]) -> None:
    entries, dependence = outline.checkpoints, Dependence(outline)
    doomed = {address for address, entry in entries.items() if str(entry.metadata.get("run_id", ())) in run_ids}
    for address, entry in entries.items():
        if entry.parent in doomed and address not in doomed and (channel := dependence.reason_to_keep_parent(address)):
            raise RefusedError(
                f"Run {entries[entry.parent].metadata['run_id']!r} cannot be deleted alone: channel {channel!r} of "
                f"{address} is built from its writes, as a DeltaChannel is. Nothing was deleted. Delete the "
                "later runs with it, or the whole thread."
            )
    removal.remove(outline, doomed)
