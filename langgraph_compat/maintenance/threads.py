"""Deleting, copying and updating whole threads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from sqlalchemy import Table, TableClause, column, delete, func, select

from langgraph_compat.db import claims, locks, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.sql import Row
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import RefusedError
from langgraph_compat.maintenance import conversations, marks, removal
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.thread import metadata
from langgraph_compat.thread.thread import Key, NotFoundError, Thread
from langgraph_compat.wire.records import COPIED, STUB, Address, Metadata, Serialized, parents_of
from langgraph_compat.wire.thread_metadata import ThreadMetadata


class ThreadUpdate(NamedTuple):
    """What to change in a thread's own metadata. None leaves a part as it is, and an empty title removes it."""

    values: Metadata
    title: str | None = None
    pinned: bool | None = None
    # The keys that are stored as they are, although they look like secrets.
    keep: frozenset[str] = frozenset()

    def applied_to(self, own: ThreadMetadata) -> ThreadMetadata:
        metadata.check_keys(self.values)
        return replace(
            own.with_values(own.values | self.values),
            title=own.title if self.title is None else self.title or None,
            pinned=own.pinned if self.pinned is None else self.pinned,
            kept=own.kept | self.keep,
        )


def _delete(tables: Tables, name: str) -> Any:
    table = _named(tables, name)
    return delete(table).where(sql.in_thread(table))


def _delete_counting(tables: Tables, name: str) -> Any:
    return _delete(tables, name).returning(sql.constant(1))


def _count(tables: Tables, name: str) -> Any:
    table = _named(tables, name)
    return select(func.count()).select_from(table).where(sql.in_thread(table))


def _named(tables: Tables, name: str) -> Table:
    return next(table for table in (*tables.official, *tables.extra) if table.name == name)


def _copy(tables: Tables, name: str, columns: tuple[str, ...]) -> Any:
    known = _named(tables, name)
    names = list(dict.fromkeys([*known.c.keys(), *columns]))
    table = TableClause(name, *map(column, names), schema=known.schema)
    values: dict[str, Any] = {**dict(table.c.items()), "thread_id": sql.text_param("target")}
    if known is tables.checkpoints:
        values["metadata"] = tables.dialect.with_json_flag(table.c.metadata, COPIED, if_has="run_id")
    source = select(*values.values()).where(sql.in_thread(table))
    insert: Any = tables.dialect.insert(table)
    return insert.from_select(names, source).on_conflict_do_nothing()


def _ids(tables: Tables) -> Any:
    row = tables.checkpoints.c
    return select(row.checkpoint_ns, row.checkpoint_id).where(sql.in_thread(tables.checkpoints))


def lock_for_update(db: Database, conn: Connection, thread_id: str) -> None:
    """Start changing a thread inside a write transaction: no other writer, and no holder that lost its lock."""
    conn.check_not_shared(thread_id)
    conn.admin.check_no_strays(thread_id)
    conn.backend.exclude_writers(thread_id)
    conn.backend.check_holder(thread_id, locks.current_holder(db, thread_id))


def rows_open_to_others(conn: Connection, thread_id: str) -> dict[str, int]:
    """By table, the thread's rows that an official saver can add to despite `lock_for_update`."""
    tables = conn.backend.tables_open_to_others()
    return {table.name: conn.run(_count, table.name, thread=thread_id)[0][0] for table in tables}


def erase(conn: Connection, thread_id: str, expected: Mapping[str, int] | None = None) -> None:
    """Delete every row of a thread. Call `lock_for_update` first.

    It refuses if a table has other than the `expected` rows, so that a rewrite loses none that it has not read.
    """
    for table in conn.thread_tables:
        if expected is None or table.name not in expected:
            conn.run(_delete, table.name, thread=thread_id)
        elif len(conn.run(_delete_counting, table.name, thread=thread_id)) != expected[table.name]:
            raise RefusedError(
                f"Another saver wrote to thread {thread_id!r} while it was being rewritten, so it was left as it is. "
                "Run this again, when the thread rests if need be."
            )


def _branch(index: ThreadIndex, at: str) -> set[Address]:
    """A root checkpoint and all that led to it: its ancestors, the subgraphs that they ran, and earlier messages."""
    entries, tip = index.checkpoints, Address(index.thread_id, "", at)
    if tip not in entries or STUB in entries[tip].metadata:
        raise NotFoundError(
            f"Thread {index.thread_id!r} has no root checkpoint {at!r}, or it was pruned. Nothing was copied. Give a "
            "message's `fork_from`, or an id from `get_state_history`."
        )
    found, address = set[Address](), cast("Address | None", tip)
    while address is not None and address in entries and address not in found:
        found.add(address)
        address = entries[address].parent
    is_latest = tip == index.by_namespace()[""][-1]
    for address, entry in entries.items():
        caller = tip._replace(checkpoint_id=parents_of(entry.metadata).get("", ""))
        if address.namespace and caller in entries:
            found.update([address] if caller in found and (caller != tip or is_latest) else ())
        elif address.namespace and address.checkpoint_id < at:
            found.add(address)
    return found | {stub for stub, start in conversations.stored(index).items() if start in found}


def _cut(conn: Connection, tip: Address, staying: set[Row], is_latest: bool) -> None:
    """Reduce a new copy to one branch. The writes at an earlier checkpoint are a part of what followed it."""
    index = ThreadIndex(conn, tip.thread_id)
    gone = {address for address in {*index.checkpoints, *index.writes} if address[1:] not in staying}
    conn.backend.before_losing_parent(
        [a for a, entry in index.checkpoints.items() if a not in gone and entry.parent in gone]
    )
    removal.remove_writes(index, (gone - index.checkpoints.keys()) | (set() if is_latest else {tip}))
    removal.remove(index, gone & index.checkpoints.keys())


def copy_thread(
    db: Database, source: str, target: str, at: str | None = None, change: ThreadUpdate | None = None
) -> None:
    """The copy has the source's title, and none of its metadata but what `change` gives it."""

    def run(conn: Connection) -> None:
        for thread_id in sorted({source, target}):
            lock_for_update(db, conn, thread_id)
        if at is None:
            originals = set(conn.run(_ids, thread=source))
        else:
            originals = {address[1:] for address in _branch(ThreadIndex(conn, source), at)}
        if originals and not originals.issuperset(present := conn.run(_ids, thread=target)):
            raise RefusedError(
                f"Thread {target!r} has checkpoints that {source!r} lacks, and a copy would mix the two "
                "histories. Copy to a new thread id, or delete the target first."
            )
        # A target that exists is an earlier copy, and stays whose it is.
        earlier = metadata.of_thread(conn, target) if originals and present else None
        # Checkpoints go first, so whatever an official saver adds meanwhile, each has its values.
        for table in conn.thread_tables:
            found = conn.admin.catalog(table, "copied columns")
            conn.run(_copy, table.name, tuple(name for (name,) in found), thread=source, target=target)
        if not originals.issubset(conn.run(_ids, thread=target)):
            raise RefusedError(
                f"A unique index that was added to the checkpoints table rejects the copies of {source!r}, so "
                "nothing was copied. Add thread_id to that index."
            )
        if at is not None and source != target:
            _cut(conn, Address(target, "", at), originals, marks.newest_root(conn, source) == (source, "", at))
        if originals and (newest := marks.newest_root(conn, target)):
            if earlier is None:
                own = replace(metadata.of_thread(conn, source).with_values({}), pinned=False)
            else:
                own = replace(
                    metadata.of_thread(conn, target).with_values(earlier.values),
                    title=earlier.title,
                    pinned=earlier.pinned,
                )
            marks.store(conn, newest, own if change is None else change.applied_to(own))
            claims.note_copy(conn, target)

    db.recheck_schema()
    db.write(run)


def update_thread(db: Database, thread_id: str, change: ThreadUpdate, key: "Key | None") -> None:
    def run(conn: Connection) -> None:
        lock_for_update(db, conn, thread_id)
        if (newest := marks.newest_root(conn, thread_id)) is None:
            raise NotFoundError(
                f"There is no thread {thread_id!r}. A thread exists once a run or `update_state` has stored it."
            )
        own = change.applied_to(metadata.of_thread(conn, thread_id))
        if change.title and isinstance(own.title, str):
            own = replace(own, title=_as_private_as_the_messages(Thread(conn, thread_id, key), newest, own.title, key))
        marks.store(conn, newest, own)

    db.recheck_schema()
    db.write(run)


def _as_private_as_the_messages(thread: Thread, newest: Address, title: str, key: "Key | None") -> str | Serialized:
    """The title to store. Raises unless the key reads the thread, so that a missing or wrong key stores none."""
    record = thread.at(newest)
    for value in [*thread.checkpoint(record.checkpoint).channel_values.values(), *(w.value for w in record.writes)]:
        thread.decrypted(value)
    return title if key is None or (key.cipher is None and key.has_stock_bytes) else key.dumps(title, newest, "title")
