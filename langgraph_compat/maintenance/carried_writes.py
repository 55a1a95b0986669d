"""Moving a DeltaChannel's writes onto an ancestor, so that the checkpoints between can go.

A carried write gets a task id and path of the form that LangGraph gives the later steps of a `durability="exit"` run.
They sort after the ancestor's own writes by path and by id alike, and belong to no task.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import select, update

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.tables import Tables
from langgraph_compat.wire.records import Address, Serialized, Write

_PATH, _ID_PREFIX = "~~4294967295", "ffffffff-ffff-ffff-ffff-"


class WriteKey(NamedTuple):
    """Sorts in the order that writes are applied."""

    task_path: str
    task_id: str
    idx: int
    channel: str

    @property
    def is_carried(self) -> bool:
        return self.task_id.startswith(_ID_PREFIX)

    @property
    def sorts_before_carried(self) -> bool:
        return self.is_carried or (self.task_path < _PATH and self.task_id < _ID_PREFIX)


def _keys(tables: Tables) -> Any:
    row = tables.writes.c
    return select(row.checkpoint_id, sql.task_path(tables), row.task_id, row.idx, row.channel).where(
        sql.in_namespace(tables.writes), tables.dialect.one_of(row.checkpoint_id, "ids")
    )


def _move(tables: Tables) -> Any:
    table = tables.writes
    one = sql.at_checkpoint(table) & (table.c.task_id == sql.text_param("task")) & (table.c.idx == sql.int_param("at"))
    values = {"checkpoint_id": sql.text_param("onto"), "task_id": sql.text_param("new_task"), "idx": sql.constant(0)}
    if tables.has_task_path:
        values["task_path"] = sql.constant(f"'{_PATH}'")
    return update(table).where(one).values(values)


def _link(tables: Tables) -> Any:
    table = tables.checkpoints
    return update(table).where(sql.at_checkpoint(table)).values(parent_checkpoint_id=sql.text_param("parent"))


def numbered(number: int, channel: str, value: Serialized) -> Write:
    return Write(_PATH, f"{_ID_PREFIX}{number:012x}", 0, channel, value)


def link(conn: Connection, child: Address, parent: Address) -> None:
    conn.run(_link, thread=child.thread_id, ns=child.namespace, id=child.checkpoint_id, parent=parent.checkpoint_id)


def keys_at(conn: Connection, addresses: Sequence[Address]) -> defaultdict[str, list[WriteKey]]:
    """The writes of some checkpoints of one namespace, by checkpoint id."""
    found = defaultdict[str, list[WriteKey]](list)
    ids = sql.json_text([address.checkpoint_id for address in addresses])
    for checkpoint_id, *key in conn.run(_keys, thread=addresses[0].thread_id, ns=addresses[0].namespace, ids=ids):
        found[checkpoint_id].append(WriteKey(*key))
    return found


def bypass(
    conn: Connection, onto: Address, skipped: Sequence[Address], child: Address, channels: Collection[str]
) -> None:
    """Make `onto` the parent of `child`, with these channels' writes of the checkpoints between, oldest first."""
    place, keys = {"thread": onto.thread_id, "ns": onto.namespace}, keys_at(conn, [onto, *skipped])
    number = max((int(key.task_id[-12:], 16) for key in keys[onto.checkpoint_id] if key.is_carried), default=0)
    for _, _, checkpoint_id in skipped:
        for key in sorted(keys[checkpoint_id]):
            if key.channel in channels:
                number += 1
                to = {"onto": onto.checkpoint_id, "new_task": f"{_ID_PREFIX}{number:012x}"}
                conn.run(_move, id=checkpoint_id, task=key.task_id, at=key.idx, **to, **place)
    link(conn, child, onto)
