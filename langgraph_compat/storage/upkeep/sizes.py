"""What takes the space, and giving free space back to the disk."""

from collections import Counter
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from sqlalchemy import LargeBinary, Table, func, select, union_all
from sqlalchemy.dialects.postgresql import JSONB

from langgraph_compat.errors import RefusedError
from langgraph_compat.storage import piece_rows, sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import Expression, constant
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.tables import Tables
from langgraph_compat.storage.upkeep import removal
from langgraph_compat.storage.upkeep.outline import Outline
from langgraph_compat.storage.upkeep.removal import Removed
from langgraph_compat.wire import whole
from langgraph_compat.wire.compact.tree import Head
from langgraph_compat.wire.records import Stored

ENCRYPTED = "(encrypted checkpoints)"


@dataclass(frozen=True, slots=True)
class ThreadSize:
    thread_id: str
    checkpoints: int
    bytes: int


@dataclass(frozen=True, slots=True)
class ChannelSize:
    thread_id: str
    channel: str
    bytes: int


@dataclass(frozen=True, slots=True)
class Stats:
    """`bytes` counts stored values. `disk_bytes` adds indexes, row overhead and free space."""

    threads: int
    checkpoints: int
    bytes: int
    disk_bytes: int
    largest_threads: list[ThreadSize]
    # The largest channels of those threads, over all their history.
    largest_channels: list[ChannelSize]


def _row_size(tables: Tables, table: Table) -> Expression:
    values = (c for c in table.c if isinstance(c.type, LargeBinary | JSONB) and not c.primary_key)
    return reduce(add, (sql.stored_size(tables, value) for value in values))


def _per_thread(tables: Tables, extra: bool, one: bool) -> Any:
    parts = []
    for table in tables.official + ([tables.entries, tables.pieces] if extra else []):
        counts = (func.count() if table is counted else constant(0) for counted in (tables.checkpoints, tables.writes))
        totals = zip((*counts, func.sum(_row_size(tables, table))), ("checkpoints", "writes", "bytes"), strict=True)
        part = select(table.c.thread_id, *(total.label(name) for total, name in totals)).group_by(table.c.thread_id)
        parts.append(part.where(sql.in_thread(table)) if one else part)
    thread_id, *totals_by_table = union_all(*parts).subquery().c
    return select(thread_id, *(func.sum(total).label(total.name) for total in totals_by_table)).group_by(thread_id)


def _largest(tables: Tables, extra: bool) -> Any:
    row = _per_thread(tables, extra, False).subquery().c
    overall = func.count().over(), func.sum(row.checkpoints).over(), func.sum(row.bytes).over()
    largest = select(row.thread_id, row.checkpoints, row.bytes, *overall).order_by(row.bytes.desc(), row.thread_id)
    return largest.limit(sql.int_param("limit"))


def of_thread(link: Link, thread_id: str) -> Removed:
    found = link.run(_per_thread, link.has_extra_tables, True, thread=thread_id)
    return Removed(1, *map(int, found[0][1:])) if found else Removed()


def _channels(link: Link, thread_id: str) -> Counter[str]:
    outline, sizes = Outline(link, thread_id), Counter[str]()
    for by_channel in outline.writes.values():
        sizes.update({channel: totals.size for channel, totals in by_channel.items()})
    for key, size in outline.blob_sizes().items():
        sizes[key.channel] += size
    for record in () if link.tables.postgres else outline.records(outline.checkpoints):
        checkpoint = whole.split(record.checkpoint)
        values = {ENCRYPTED: checkpoint} if isinstance(checkpoint, Stored) else checkpoint.channel_values
        sizes.update({name: len(value.data) for name, value in values.items() if isinstance(value, Stored)})
    if link.tables.postgres:
        sizes.update({channel: int(size) for channel, size in link.run(_inline, thread=thread_id)})
    pieces = piece_rows.sizes(link, thread_id)
    heads: dict[str, list[Head]] = removal.heads_in_use(outline) if pieces else {}
    for channel in sorted(heads):
        # A piece that two channels share counts for the first.
        sizes[channel] += sum(pieces.pop(piece, 0) for piece in removal.pieces_under(outline, heads[channel]))
    return sizes


def _inline(tables: Tables) -> Any:
    values = tables.checkpoints.c.checkpoint.op("->")(constant("'channel_values'"))
    value = func.jsonb_each_text(values).table_valued("key", "value", joins_implicitly=True).c
    return (
        select(value.key, func.sum(func.coalesce(func.octet_length(value.value), constant(0))))
        .select_from(tables.checkpoints)
        .where(sql.in_thread(tables.checkpoints))
        .group_by(value.key)
    )


def disk_bytes(link: Link) -> int:
    if not link.tables.postgres:
        return int(link.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0])
    # A partitioned table has no size of its own.
    total = """SELECT sum(pg_total_relation_size(coalesce(part.relid, name::regclass)))
        FROM json_array_elements_text($1::text::json) AS name
        LEFT JOIN pg_partition_tree(name::regclass) AS part ON true"""
    return int(link.execute(total, (sql.json_text([*map(sql.quoted, link.thread_tables)]),))[0][0])


def stats(store: Store, top: int) -> Stats:
    def read(link: Link) -> Stats:
        found = link.run(_largest, link.has_extra_tables, limit=top)
        largest = [ThreadSize(thread_id, int(count), int(size)) for thread_id, count, size, *_ in found]
        channels = [
            ChannelSize(thread.thread_id, channel, size)
            for thread in largest
            for channel, size in _channels(link, thread.thread_id).items()
        ]
        channels.sort(key=lambda channel: (-channel.bytes, channel.thread_id, channel.channel))
        threads, checkpoints, size = map(int, found[0][3:]) if found else (0, 0, 0)
        return Stats(threads, checkpoints, size, disk_bytes(link), largest, channels[:top])

    return store.snapshot(read)


def require_owner(link: Link) -> None:
    """Postgres skips, with a mere warning, each table or partition that the role may not vacuum."""
    if not link.tables.postgres:
        return
    # The database's owner may vacuum any table, and from Postgres 17 so may a role with MAINTAIN.
    skipped = """SELECT relation.oid::regclass::text, pg_get_userbyid(relowner)::text
        FROM json_array_elements_text($1::text::json) AS name
        LEFT JOIN pg_partition_tree(name::regclass) AS part ON true
        JOIN pg_class AS relation ON relation.oid = coalesce(part.relid, name::regclass)
        WHERE NOT pg_has_role(relowner, 'USAGE')
        AND NOT (SELECT pg_has_role(datdba, 'USAGE') FROM pg_database WHERE datname = current_database())
        AND CASE WHEN current_setting('server_version_num')::int < 170000 THEN true
            ELSE NOT has_table_privilege(relation.oid, 'MAINTAIN') END"""
    for table, owner in link.execute(skipped, (sql.json_text([*map(sql.quoted, link.thread_tables)]),)):
        raise RefusedError(
            f"This role does not own the table {table}, so it cannot give its space back. "
            f"Reclaim space as its owner, {owner!r}."
        )


def reclaim(store: Store) -> int:
    """Rewrite the tables without their free space, and return the bytes given back. Writers wait meanwhile."""

    def rewrite(link: Link) -> int:
        require_owner(link)
        before = disk_bytes(link)
        tables = link.thread_tables
        with link.outside_transaction():
            if link.tables.postgres:
                for table in tables:
                    link.execute(f"VACUUM (FULL, ANALYZE) {sql.quoted(table)}")
            else:
                link.execute("VACUUM")
                link.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return max(0, before - disk_bytes(link))

    return store.write(rewrite, atomic=False)
