"""Which value a channel's version stands for on Postgres, where a blob is found by its version alone."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Text, cast, func, select, true, union_all

from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.postgres_reads import blob_at
from langgraph_compat.storage.rows import stored_of
from langgraph_compat.storage.sql import Expression, constant
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire import jsontext
from langgraph_compat.wire.records import Address, Inline, Stored

_ONE = constant(1)


def _listed(name: str) -> Any:
    return func.json_each_text(sql.json_param(name)).table_valued("key", "value")


def _blob(tables: Tables, wanted: Any) -> Any:
    return blob_at(tables, sql.text_param("thread"), sql.text_param("ns"), *wanted.c)


def _tag(tables: Tables, wanted: Any) -> Any:
    return _blob(tables, wanted).with_only_columns(tables.blobs.c.type).scalar_subquery()


def _entry(document: Expression, field: str, operator: str, channel: Expression) -> Expression:
    return document.op("->")(constant(f"'{field}'")).op(operator)(channel)


def any_missing(tables: Tables) -> Any:
    wanted, empty = _listed("shared_blobs"), constant("'empty'")
    return select(_ONE).select_from(wanted).where(func.coalesce(_tag(tables, wanted), empty) == empty).exists()


def any_stored(tables: Tables) -> Any:
    wanted = _listed("no_blobs")
    return select(_ONE).select_from(wanted).where(_tag(tables, wanted).is_not(None)).exists()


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


def _users(tables: Tables) -> Any:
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


def blobs_at(link: Link, address: Address, versions: Mapping[str, str]) -> dict[str, Stored]:
    found = link.run(_blobs, thread=address.thread_id, ns=address.namespace, versions=sql.json_text(versions))
    return {channel: stored_of(tag, data) for channel, tag, data in found}


def held_inline(link: Link, address: Address, versions: Mapping[str, str]) -> list[tuple[str, tuple[Inline, ...]]]:
    """What the namespace's other checkpoints have at these versions: each channel with a value, or with none."""
    if not versions:
        return []
    thread_id, namespace, checkpoint_id = address
    found = link.run(_users, thread=thread_id, ns=namespace, id=checkpoint_id, versions=sql.json_text(versions))
    return [(channel, () if text is None else (jsontext.parse(text),)) for channel, text in found]
