"""The statements that only the JS layout needs, since it renames rows after they are stored."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import delete, func, select, union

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
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, sql.as_text(tables, row.metadata)).where(
        sql.in_thread(tables.checkpoints),
        row.checkpoint_ns.between(sql.text_param("low"), sql.text_param("high")),
        row.checkpoint_id > sql.text_param("id"),
    )


def _checkpoint_ids(tables: Tables) -> Any:
    both = (tables.checkpoints, tables.writes)
    return union(*(select(table.c.checkpoint_id).where(sql.in_namespace(table)) for table in both))


def _interrupted(tables: Tables, below: bool) -> Any:
    row, namespace = tables.writes.c, sql.text_param("ns")
    compared = func.substr(row.checkpoint_ns, sql.constant(1), func.length(namespace)) if below else row.checkpoint_ns
    tests = sql.in_thread(tables.writes), compared == namespace, row.channel == sql.text_param("channel")
    return select(row.checkpoint_ns, row.checkpoint_id).distinct().where(*tests)


def writes_at(link: Link, address: Address) -> tuple[Write, ...]:
    thread_id, namespace, checkpoint_id = address
    return in_order([write_of(*row) for row in link.run(_writes_at, thread=thread_id, ns=namespace, id=checkpoint_id)])


def replace_writes(link: Link, address: Address, writes: Sequence[Write]) -> None:
    link.run(_delete_writes, thread=address.thread_id, ns=address.namespace, id=address.checkpoint_id)
    link.insert("writes", write_rows(address, writes))


def delete_namespace(link: Link, thread_id: str, namespace: str) -> None:
    for name in ("checkpoints", "writes", *(["blobs"] if link.tables.postgres else [])):
        link.run(_delete_namespace, name, thread=thread_id, ns=namespace)


def unplaced(link: Link, thread_id: str, after: str) -> list[tuple[str, Metadata]]:
    """The namespace and metadata of each waiting checkpoint that is newer than `after`."""
    rows = link.run(_unplaced, thread=thread_id, id=after, **_UNPLACED_RANGE)
    return [(namespace, metadata_of(metadata)) for namespace, metadata in rows if namespace.startswith(UNPLACED)]


def checkpoint_ids(link: Link, thread_id: str, namespace: str) -> list[str]:
    """Those that have a row or writes."""
    return sorted(found for (found,) in link.run(_checkpoint_ids, thread=thread_id, ns=namespace))


def interrupted(link: Link, thread_id: str, namespace: str, *, below: bool) -> list[Address]:
    """The checkpoints in or `below` a namespace at which a task was interrupted, newest first."""
    rows = link.run(_interrupted, below, thread=thread_id, ns=namespace + "|" * below, channel=INTERRUPT)
    return [Address(thread_id, *row) for row in sorted(rows, key=lambda row: row[1], reverse=True)]
