"""The statements that only the JS layout needs, since it renames rows after they are stored."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import delete, func, null, or_, select, union_all

from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import in_order, metadata_of, write_of, write_rows
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire.js.extras import UNPLACED
from langgraph_compat.wire.records import INTERRUPT, Address, Metadata, Write

# A range uses the index where LIKE would not. Its ends differ in a letter, so any collation agrees.
_UNPLACED_RANGE = {"low": "__unplaced", "high": "__unplacee"}


def _writes_at(tables: Tables) -> Any:
    return select(*sql.write_columns(tables)).where(sql.at_checkpoint(tables.writes))


def _delete_writes(tables: Tables) -> Any:
    return delete(tables.writes).where(sql.at_checkpoint(tables.writes))


def _delete_namespace(tables: Tables, name: str) -> Any:
    table = getattr(tables, name)
    return delete(table).where(sql.in_namespace(table))


def _unplaced(tables: Tables) -> Any:
    sources = (
        (tables.checkpoints, sql.as_text(tables, tables.checkpoints.c.metadata)),
        (tables.writes, null()),
    )
    return union_all(
        *(
            select(table.c.checkpoint_ns, table.c.checkpoint_id, metadata).where(
                sql.in_thread(table),
                table.c.checkpoint_ns.between(sql.text_param("low"), sql.text_param("high")),
            )
            for table, metadata in sources
        )
    )


def _interrupted(tables: Tables) -> Any:
    row = tables.writes.c
    below = func.substr(row.checkpoint_ns, sql.constant(1), func.length(sql.text_param("below")))
    return (
        select(row.checkpoint_ns, row.checkpoint_id)
        .distinct()
        .where(
            sql.in_thread(tables.writes),
            or_(row.checkpoint_ns == sql.text_param("ns"), below == sql.text_param("below")),
            row.channel == sql.text_param("channel"),
        )
    )


def writes_at(link: Link, address: Address) -> tuple[Write, ...]:
    thread_id, namespace, checkpoint_id = address
    return in_order([write_of(*row) for row in link.run(_writes_at, thread=thread_id, ns=namespace, id=checkpoint_id)])


def replace_writes(link: Link, address: Address, writes: Sequence[Write]) -> None:
    link.run(_delete_writes, thread=address.thread_id, ns=address.namespace, id=address.checkpoint_id)
    link.insert("writes", write_rows(address, writes))


def delete_namespace(link: Link, thread_id: str, namespace: str) -> None:
    for name in ("checkpoints", "writes", *(["blobs"] if link.tables.postgres else [])):
        link.run(_delete_namespace, name, thread=thread_id, ns=namespace)


def unplaced(link: Link, thread_id: str) -> dict[str, dict[str, Metadata]]:
    """The checkpoint ids of each waiting namespace, with their metadata. It is empty for writes alone."""
    found: dict[str, dict[str, Metadata]] = {}
    for namespace, checkpoint_id, metadata in link.run(_unplaced, thread=thread_id, **_UNPLACED_RANGE):
        if namespace.startswith(UNPLACED):
            found.setdefault(namespace, {}).setdefault(checkpoint_id, {}).update(metadata_of(metadata))
    return found


def interrupted(link: Link, thread_id: str, namespace: str) -> list[Address]:
    """The checkpoints in and below a namespace at which a task was interrupted, newest first."""
    rows = link.run(_interrupted, thread=thread_id, ns=namespace, below=f"{namespace}|", channel=INTERRUPT)
    return [Address(thread_id, *row) for row in sorted(rows, key=lambda row: row[1], reverse=True)]
