"""The statements that read checkpoints from Postgres, each in one round trip.

Lookups are correlated subqueries, or lateral ones with a limit. The planner cannot turn those into a
join that scans a whole thread, whatever it believes about the thread's size. Each compares `thread_id` with the
parameter, not with another table's column, since only that lets Citus send the statement to one shard.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from sqlalchemy import FromClause, Integer, Text, case, cast, column, false, func, null, select, true, union_all
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql import array

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import serialized_of
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.wire.postgres_document import SEALED, STOWED
from langgraph_compat.wire.records import Address, Serialized

_ONE = constant(1)


def json_param(name: str) -> Expression:
    """Postgres JSON sent as text, so that no driver's own JSON handling touches it."""
    return cast(sql.text_param(name), postgresql.JSON)


def _bytes_row(*texts: Expression, data: Expression) -> Expression:
    """Text and bytes in one array, so that a checkpoint with all its parts is one row."""
    return array([*(func.convert_to(cast(text, Text), constant("'UTF8'")) for text in texts), data])


def _field(document: Expression, key: str) -> Expression:
    return document.op("->")(constant(f"'{key}'"))


def _writes_of(
    tables: Tables, thread: Expression, ns: Expression, checkpoint_id: Expression, *tests: Expression
) -> Any:
    *texts, data = sql.write_columns(tables)
    row = tables.writes.c
    found = (
        select(_bytes_row(*texts, data=data))
        .where(row.thread_id == thread, row.checkpoint_ns == ns, row.checkpoint_id == checkpoint_id, *tests)
        # Without the primary key's order, a plan made on a young table scans the thread by its other index.
        .order_by(row.task_id, row.idx)
        .correlate_except(tables.writes)
    )
    return func.array(found.scalar_subquery())


def blob_at(tables: Tables, thread: Expression, ns: Expression, channel: Expression, version: Expression) -> Any:
    row = tables.blobs.c
    return (
        select(row.type, row.blob)
        .where(row.thread_id == thread, row.checkpoint_ns == ns, row.channel == channel, row.version == version)
        .limit(_ONE)
        .correlate_except(tables.blobs)
    )


def _blobs_of(tables: Tables, page: FromClause, one_thread: bool) -> tuple[Expression, Any, Any]:
    """The thread, the versions that a checkpoint of the page names, and the blob of each."""
    thread = sql.text_param("thread") if one_thread else page.c.thread_id
    versions = func.jsonb_each_text(_field(page.c.checkpoint, "channel_versions")).table_valued("key", "value")
    return thread, versions, blob_at(tables, thread, page.c.checkpoint_ns, versions.c.key, versions.c.value).lateral()


def _sizes(tables: Tables, page: FromClause, one_thread: bool) -> Any:
    row, write = page.c, tables.writes.c
    thread, versions, blob = _blobs_of(tables, page, one_thread)
    blobs = select(func.sum(func.length(blob.c.blob))).select_from(versions.join(blob, true())).correlate(page)
    own = write.thread_id == thread, write.checkpoint_ns == row.checkpoint_ns, write.checkpoint_id == row.checkpoint_id
    # Ordered, for the reason given in `_writes_of`.
    lengths = select(func.length(write.blob).label("size")).where(*own).order_by(write.task_id, write.idx)
    writes = select(func.sum(lengths.correlate(page).subquery().c.size))
    sizes = tables.dialect.stored_size(row.checkpoint), blobs.scalar_subquery(), writes.scalar_subquery()
    return select(row.thread_id, row.checkpoint_ns, row.checkpoint_id, *sizes)


def _records(tables: Tables, page: FromClause, one_thread: bool = True) -> Any:
    row = page.c
    thread, versions, blob = _blobs_of(tables, page, one_thread)
    blobs = (
        select(func.array_agg(_bytes_row(versions.c.key, blob.c.type, data=blob.c.blob)))
        .select_from(versions.join(blob, true()))
        .correlate(page)
    )
    return select(
        row.thread_id,
        row.checkpoint_ns,
        row.checkpoint_id,
        row.parent_checkpoint_id,
        cast(row.checkpoint, Text),
        cast(row.metadata, Text),
        blobs.scalar_subquery(),
        _writes_of(tables, thread, row.checkpoint_ns, row.checkpoint_id),
    )


def newest(tables: Tables, has_before: bool, limit: int) -> Any:
    table = tables.checkpoints
    page = select(table).where(sql.in_namespace(table)).order_by(table.c.checkpoint_id.desc())
    if has_before:
        page = page.where(table.c.checkpoint_id < sql.text_param("before"))
    rows = page.limit(constant(limit)).subquery("page")
    return _records(tables, rows).order_by(rows.c.checkpoint_id.desc())


def one(tables: Tables) -> Any:
    table = tables.checkpoints
    return _records(tables, select(table).where(sql.at_checkpoint(table)).subquery("page"))


def several(tables: Tables, one_thread: bool, sizes_only: bool) -> Any:
    table = tables.checkpoints
    listed = func.json_to_recordset(json_param("addresses")).table_valued(
        *(column(part.name, Text) for part in table.primary_key)
    )
    # The limit keeps the estimated cost below that at which Postgres compiles a plan.
    wanted = select(listed.render_derived(with_types=True)).limit(sql.int_param("count")).subquery("wanted")
    key = dict(wanted.c.items()) | ({"thread_id": sql.text_param("thread")} if one_thread else {})
    found = select(table).where(*(part == key[part.name] for part in table.primary_key))
    page = found.limit(_ONE).lateral("page")
    return (_sizes if sizes_only else _records)(tables, page, one_thread).select_from(wanted.join(page, true()))


def history(tables: Tables) -> Any:
    """For each channel, the checkpoint and its ancestors back to the first that stores the channel.

    SQL cannot see what a sealed checkpoint stores, so the walk marks it and goes on.
    """
    table, thread, ns = tables.checkpoints, sql.text_param("thread"), sql.text_param("ns")
    listed = func.array(select(func.json_array_elements_text(json_param("channels"))).scalar_subquery())
    wanted = func.unnest(listed).table_valued("channel").render_derived()
    walk = (
        select(
            wanted.c.channel,
            table.c.checkpoint_id,
            table.c.parent_checkpoint_id,
            cast(null(), Text).label("inline"),
            cast(null(), Text).label("version"),
            false().label("is_sealed"),
            table.c.metadata,
        )
        .select_from(table.join(wanted, true()))
        .where(sql.at_checkpoint(table))
        .cte("walk", recursive=True)
    )
    parent = (
        select(table)
        .where(sql.in_namespace(table), table.c.checkpoint_id == walk.c.parent_checkpoint_id)
        .limit(_ONE)
        .lateral("parent")
    )
    version = _field(parent.c.checkpoint, "channel_versions").op("->>")(walk.c.channel)
    inline = cast(_field(parent.c.checkpoint, "channel_values").op("->")(walk.c.channel), Text)
    blob = blob_at(tables, thread, ns, walk.c.channel, version)
    stored_version = blob.with_only_columns(tables.blobs.c.version).where(tables.blobs.c.type != constant("'empty'"))
    # UNION, so that a lineage with a loop in it ends.
    walk = walk.union(
        select(
            walk.c.channel,
            parent.c.checkpoint_id,
            parent.c.parent_checkpoint_id,
            func.nullif(inline, constant("'null'")),
            stored_version.scalar_subquery(),
            _field(_field(parent.c.checkpoint, "channel_versions"), SEALED).is_not(None),
            parent.c.metadata,
        )
        .select_from(walk.join(parent, true()))
        .where(walk.c.inline.is_(None), walk.c.version.is_(None))
    )
    seed = blob_at(tables, thread, ns, walk.c.channel, walk.c.version)
    seed = seed.with_only_columns(_bytes_row(tables.blobs.c.type, data=tables.blobs.c.blob))
    writes = _writes_of(tables, thread, ns, walk.c.checkpoint_id, tables.writes.c.channel == walk.c.channel)
    return select(
        walk.c.channel,
        walk.c.checkpoint_id,
        walk.c.parent_checkpoint_id,
        walk.c.inline,
        case((walk.c.version.is_not(None), seed.scalar_subquery())),
        writes,
        cast(walk.c.metadata, Text),
        walk.c.is_sealed,
    )


def _listed(name: str) -> Any:
    return func.json_each_text(json_param(name)).table_valued("key", "value")


def _blob(tables: Tables, wanted: Any) -> Any:
    return blob_at(tables, sql.text_param("thread"), sql.text_param("ns"), *wanted.c)


def _entry(document: Expression, field: str, operator: str, channel: Expression) -> Expression:
    return document.op("->")(constant(f"'{field}'")).op(operator)(channel)


@lru_cache(maxsize=8)
def any_unexpected(tables: Tables) -> Any:
    """Whether a blob is not as `expected_blobs` says. One lookup serves both kinds, since each is costly to start."""
    wanted = _listed("expected_blobs")
    mark, version = func.left(wanted.c.value, _ONE), func.substr(wanted.c.value, constant(2))
    blob = blob_at(tables, sql.text_param("thread"), sql.text_param("ns"), wanted.c.key, version)
    found = case((tables.blobs.c.type == constant("'empty'"), constant("'0'")), else_=constant("'+'"))
    state = func.coalesce(blob.with_only_columns(found).scalar_subquery(), constant("'-'"))
    return select(_ONE).select_from(wanted).where(state != mark).exists()


def expected_blobs(stored: Mapping[str, str], absent: Mapping[str, str]) -> str:
    """The parameter of `any_unexpected`: channels with versions that have a value, and others that have no row."""
    marked = {channel: f"+{version}" for channel, version in stored.items()}
    return sql.json_text(marked | {channel: f"-{version}" for channel, version in absent.items()})


def any_used_nearby(tables: Tables) -> Any:
    """Looks where an edited checkpoint comes from: the parent, its first child, the latest and the same id."""
    table, wanted = tables.checkpoints, _listed("unused")
    key, documents = table.c.checkpoint_id, select(table.c.checkpoint).where(sql.in_namespace(table))
    nearby = union_all(
        documents.where(key >= func.coalesce(sql.text_param("parent"), constant("''")))
        .order_by(key)
        .limit(constant(2)),
        documents.order_by(key.desc()).limit(_ONE),
        documents.where(key == sql.text_param("id")),
    ).subquery("nearby")
    version = _entry(nearby.c.checkpoint, "channel_versions", "->>", wanted.c.key)
    return select(_ONE).select_from(nearby.join(wanted, true())).where(version == wanted.c.value).exists()


def _blobs(tables: Tables) -> Any:
    wanted = _listed("versions")
    blob = _blob(tables, wanted).lateral()
    return select(wanted.c.key, blob.c.type, blob.c.blob).select_from(wanted.join(blob, true()))


def users(tables: Tables) -> Any:
    table, wanted = tables.checkpoints, _listed("versions")
    inline = cast(_entry(table.c.checkpoint, "channel_values", "->", wanted.c.key), Text)
    version = _entry(table.c.checkpoint, "channel_versions", "->>", wanted.c.key)
    others = sql.in_namespace(table) & (table.c.checkpoint_id != sql.text_param("id"))
    return (
        select(wanted.c.key, inline)
        .select_from(table.join(wanted, true()))
        .where(others, version == wanted.c.value)
        .distinct()
    )


def numbered_blobs(tables: Tables, largest: int | None) -> Any:
    fields = column("n", Integer), column("ns", Text), column("channel", Text), column("version", Text)
    wanted = func.json_to_recordset(json_param("keys")).table_valued(*fields).render_derived(with_types=True)
    blob = blob_at(tables, sql.text_param("thread"), *list(wanted.c)[1:]).lateral()
    size = func.coalesce(func.length(blob.c.blob), constant(0))
    data = blob.c.blob if largest is None else case((size <= constant(largest), blob.c.blob))
    return select(wanted.c.n, blob.c.type, data, size).select_from(wanted.join(blob, true()))


def inline_sizes(tables: Tables) -> Any:
    values = _field(tables.checkpoints.c.checkpoint, "channel_values")
    value = func.jsonb_each_text(values).table_valued("key", "value", joins_implicitly=True).c
    return (
        select(value.key, func.sum(func.coalesce(func.octet_length(value.value), constant(0))))
        .select_from(tables.checkpoints)
        .where(sql.in_thread(tables.checkpoints))
        .group_by(value.key)
    )


def blob_sizes(tables: Tables) -> Any:
    row = tables.blobs.c
    columns = row.checkpoint_ns, row.channel, row.version, tables.dialect.stored_size(row.blob)
    return select(*columns).where(sql.in_thread(tables.blobs))


def with_stowed_values(tables: Tables) -> Any:
    """A value without a version can have no blob, and is kept in the checkpoint's document."""
    row = tables.checkpoints.c
    stowed = tables.dialect.json_text_at(row.checkpoint, STOWED)
    found = select(row.checkpoint_ns, row.checkpoint_id, cast(row.checkpoint, Text))
    return found.where(sql.in_thread(tables.checkpoints), stowed.is_not(None))


def blobs_at(conn: Connection, address: Address, versions: Mapping[str, str]) -> dict[str, Serialized]:
    """The blobs of a namespace's channels at these versions."""
    found = conn.run(_blobs, versions=sql.json_text(versions), thread=address.thread_id, ns=address.namespace)
    return {channel: serialized_of(tag, data) for channel, tag, data in found}
