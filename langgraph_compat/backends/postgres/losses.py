"""Telling a blob that Postgres lost from one that was never stored.

A channel can have a version and no blob because it was cleared, is untracked, or is a DeltaChannel. The official
Python saver stores nothing to say which, so the answer comes from the step that made the version. Where that step
leaves no trace, this library lists the checkpoint's blobs in its `type` column, which no other saver uses.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Text, cast, func, select, true, update

from langgraph_compat._util import LRUCache
from langgraph_compat.backends.base import MissingBlobError
from langgraph_compat.backends.postgres.reads import blob_at, blobs_at
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.sql import constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.wire import json_codec
from langgraph_compat.wire.language import MARK
from langgraph_compat.wire.postgres_document import version_key
from langgraph_compat.wire.records import DELTA_COUNTERS, TASKS, TRIGGERS, Address, Checkpoint, Metadata, Serialized

# Followed by a JSON object of channels and versions.
_LISTED = "compat-blobs-1:"
_INPUT = "__start__"
# The first bytes of MessagePack values that no saver keeps inline: maps, arrays, bytes and extensions.
_NOT_PRIMITIVE = {*range(0x80, 0xA0), *range(0xC4, 0xCA), *range(0xD4, 0xD9), *range(0xDC, 0xE0)}
# Versions that are known to need no blob, by thread, namespace and channel. This saves the usual read a statement.
_blobless = LRUCache[tuple[str, str, str, str], bool](16384)


def listing(versions: Mapping[str, str]) -> str:
    return _LISTED + sql.json_text(versions)


def _list_blobs(tables: Tables) -> Any:
    table = tables.checkpoints
    versions = func.jsonb_each_text(table.c.checkpoint.op("->")(constant("'channel_versions'")))
    wanted = versions.table_valued("key", "value")
    blob = blob_at(tables, sql.text_param("thread"), sql.text_param("ns"), *wanted.c).lateral()
    found = func.coalesce(cast(func.jsonb_object_agg(*wanted.c), Text), constant("'{}'"))
    listed = select(found).select_from(wanted.join(blob, true())).correlate(table).scalar_subquery()
    unlisted = sql.at_checkpoint(table) & table.c.type.is_(None)
    return update(table).where(unlisted).values(type=constant(f"'{_LISTED}'").op("||")(listed))


def list_blobs(conn: Connection, address: Address) -> None:
    conn.run(_list_blobs, thread=address.thread_id, ns=address.namespace, id=address.checkpoint_id)


def note_blobless(address: Address, channel: str, version: str) -> None:
    _blobless.set((address.thread_id, address.namespace, channel, version), True)


class _Step(NamedTuple):
    """A checkpoint, as far as it bears on one channel."""

    address: Address
    parent_id: str | None
    fields: dict[str, Any]
    metadata: Metadata
    listed: dict[str, str] | None
    version: str | None
    has_blob: bool
    # Whether the channel is among its pending writes.
    is_written: bool
    inline: tuple[Any, ...]
    is_counted: bool
    # Whether its step left the channel with a new value. None if the writer does not say.
    is_updated: bool | None


def _steps(tables: Tables) -> Any:
    row, write, channel = tables.checkpoints.c, tables.writes.c, sql.text_param("channel")
    version = row.checkpoint.op("->")(constant("'channel_versions'")).op("->>")(channel)
    blob = blob_at(tables, sql.text_param("thread"), sql.text_param("ns"), channel, version)
    written = select(write.idx).where(sql.in_namespace(tables.writes), write.checkpoint_id == row.checkpoint_id)
    return (
        select(
            *(row.checkpoint_id, row.parent_checkpoint_id, cast(row.checkpoint, Text), cast(row.metadata, Text)),
            *(row.type, version, blob.with_only_columns(tables.blobs.c.type).scalar_subquery()),
            written.where(write.channel == channel).limit(constant(1)).scalar_subquery(),
        )
        .where(sql.in_namespace(tables.checkpoints), row.checkpoint_id <= sql.text_param("id"))
        .order_by(row.checkpoint_id.desc())
        .limit(sql.int_param("limit"))
    )


def _children(tables: Tables) -> Any:
    table = tables.checkpoints
    return select(func.count()).where(sql.in_namespace(table), table.c.parent_checkpoint_id == sql.text_param("id"))


def _counted(metadata: Metadata) -> Collection[str]:
    return counters if isinstance(counters := metadata.get(DELTA_COUNTERS), dict) else ()


def _lineage(conn: Connection, address: Address, channel: str) -> Iterator[_Step]:
    """The checkpoint, and then its ancestors."""
    place = {"thread": address.thread_id, "ns": address.namespace, "channel": channel}
    wanted: str | None = address.checkpoint_id
    page, size, walked = dict[str, Any](), 16, set[str]()
    while wanted is not None and wanted not in walked:
        if wanted not in page:
            page = {row[0]: row[1:] for row in conn.run(_steps, id=wanted, limit=size, **place)}
            size = min(4 * size, 512)
        if wanted not in page:
            return
        parent_id, document, text, listed, version, tag, write = page[wanted]
        fields, metadata = json_codec.parse(document), metadata_of(text)
        if not isinstance(fields, dict):
            return
        values, updated = fields.get("channel_values") or {}, fields.get("updated_channels")
        # Any other checkpoint can repeat the list of the one that it was made from.
        has_own_list = isinstance(updated, list) and metadata.get("source") in ("loop", "input")
        yield _Step(
            address._replace(checkpoint_id=wanted),
            parent_id,
            fields,
            metadata,
            json_codec.parse(listed.removeprefix(_LISTED)) if (listed or "").startswith(_LISTED) else None,
            version,
            tag not in (None, "empty"),
            write is not None,
            (values[channel],) if channel in values else (),
            channel in _counted(metadata),
            channel in (updated or ()) if has_own_list else None,
        )
        walked.add(wanted)
        wanted = parent_id


def _is_lost(conn: Connection, address: Address, channel: str, version: str, is_true: bool) -> bool:
    lineage, origin, parent = _lineage(conn, address, channel), None, None
    for step in lineage:
        if step.version != version:
            parent = step
            break
        if step.listed is not None:
            return step.listed.get(channel) == version
        if step.has_blob or (not is_true and (step.inline or step.is_counted)):
            return False
        origin = step
    if origin is None:
        return False
    if is_true:  # the official saver's mark for a snapshot, or a plain True
        return origin.is_counted or (parent is not None and parent.is_counted)
    if channel == _INPUT and origin.metadata.get("source") == "input":
        return True
    if parent is None:
        return False
    return _stores_every_version(conn, origin, parent) or _left_a_value(conn, channel, origin, parent, lineage)


def _stores_every_version(conn: Connection, step: _Step, parent: _Step) -> bool:
    """LangGraph.js and old Python savers store an `empty` blob for a new version that has no value."""
    if "channel_values" in step.fields or MARK in step.fields:
        return False
    earlier, versions = parent.fields.get("channel_versions") or {}, step.fields["channel_versions"]
    new = {name: version_key(version) for name, version in versions.items() if earlier.get(name) != version}
    return any(blob.tag == "empty" for blob in blobs_at(conn, step.address, new).values())


def _left_a_value(conn: Connection, channel: str, step: _Step, parent: _Step, older: Iterable[_Step]) -> bool:
    """Whether the step that gave a channel its version left it with a value that belongs in a blob."""
    source, before = step.metadata.get("source"), parent.metadata.get("step")
    # With durability="exit", one checkpoint stands for several steps, and their writes are not stored.
    is_one_step = isinstance(before, int) and step.metadata.get("step") == before + 1
    if (is_one_step and not parent.is_written) or source not in ("loop", "update"):
        return False
    ancestors = list(chain([parent], older))
    if any(each.is_counted or (each.has_blob and each.inline) for each in ancestors):
        return False  # a DeltaChannel, whose history has checks of its own
    holders = [each for each in ancestors if each.has_blob]
    if step.is_updated is False or not (step.is_updated or is_one_step):
        # An ephemeral channel may have been cleared. One that kept its value through a step is not of that kind.
        outlasted = any(each.is_updated is False and each.metadata["source"] == "loop" for each in holders)
        return outlasted and not channel.startswith(("join:", TASKS, *TRIGGERS))
    if not is_one_step:
        return bool(holders)  # an untracked channel never has a blob
    writes = conn.backend.writes_at(parent.address)
    if step.is_updated is None:
        # The writes may be those of another branch, or of an unfinished step that an update went past.
        place = {"thread": step.address.thread_id, "ns": step.address.namespace, "id": step.parent_id}
        is_shared = conn.run(_children, **place)[0][0] > 1
        if is_shared or (source == "update" and len({write.task_id for write in writes}) > 1):
            return False
        if channel.startswith(("join:", TASKS, *TRIGGERS)):
            return False
    # Old releases and `update_state` store an untracked channel's writes too, most of which are counters.
    return bool(holders) or not all(_is_primitive(write.value) for write in writes if write.channel == channel)


def _is_primitive(value: Serialized) -> bool:
    return value.tag == "null" or (value.tag == "msgpack" and _NOT_PRIMITIVE.isdisjoint(value.data[:1]))


def check(
    conn: Connection,
    address: Address,
    checkpoint: Checkpoint | Serialized,
    metadata: Metadata,
    blobs: Iterable[tuple[str, Serialized]],
) -> None:
    """Raise if the checkpoint has lost a value. `blobs` are the rows that were found for it."""
    if isinstance(checkpoint, Serialized):
        return
    tags, values, lost = {channel: blob.tag for channel, blob in blobs}, checkpoint.channel_values, {}
    for channel, version in checkpoint.channel_versions.items():
        if channel in tags or values.get(channel, True) is not True:
            continue
        if channel.startswith(TRIGGERS):
            if channel not in (checkpoint.fields.get("updated_channels") or ()) and "empty" not in tags.values():
                continue
        elif channel not in values and channel in _counted(metadata):
            continue
        key = version_key(version)
        if _blobless.get((address.thread_id, address.namespace, channel, key)):
            continue
        if _is_lost(conn, address, channel, key, channel in values):
            lost[channel] = key
        else:
            note_blobless(address, channel, key)
    if lost:
        channel = min(lost)
        error = MissingBlobError(
            f"The value of channel {channel!r} of {address} is missing: checkpoint_blobs has no row for its version, "
            f"{lost[channel]!r}. Restore the row from a backup or, to go on without the value, insert it with the "
            "type 'empty'."
        )
        error.lost, error.thread_id = lost, address.thread_id
        raise error
