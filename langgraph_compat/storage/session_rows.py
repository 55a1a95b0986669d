"""The statements that sessions need. None of them reads a checkpoint's state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Text, case, cast, delete, func, select, update

from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import metadata_of
from langgraph_compat.storage.sql import Expression, constant
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire.records import Address, Metadata
from langgraph_compat.wire.session_marks import MARK, PENDING

_ROOT = constant("''")
_NO_LIMIT = 2**63 - 1


class Latest(NamedTuple):
    checkpoint_id: str
    metadata: Metadata


def _latest(tables: Tables) -> Any:
    row = tables.checkpoints.c
    found = select(row.checkpoint_id, sql.as_text(tables, row.metadata))
    found = found.where(sql.in_thread(tables.checkpoints), row.checkpoint_ns == _ROOT)
    return found.order_by(row.checkpoint_id.desc()).limit(constant(1))


def _in_mark(tables: Tables, *path: str) -> Expression:
    """The text at a path inside the session mark, or NULL."""
    metadata = tables.checkpoints.c.metadata
    if tables.postgres:
        return metadata.op("#>>", return_type=Text)(constant("'{" + ",".join((MARK, *path)) + "}'"))
    # The official saver writes NaN, which SQLite's JSON functions reject. No session has it.
    text = cast(metadata, Text)
    return case((func.json_valid(text), func.json_extract(text, constant(f"'$.{'.'.join((MARK, *path))}'"))))


def _has_tags(tables: Tables) -> Expression:
    held, wanted = _in_mark(tables, "given", "tags"), sql.text_param("tags")
    if tables.postgres:
        jsonb = tables.checkpoints.c.metadata.type
        return cast(held, jsonb).op("@>", is_comparison=True)(cast(wanted, jsonb))
    held_tags, wanted_tags = (func.json_each(tags).table_valued("value").c.value for tags in (held, wanted))
    return ~select(wanted_tags).where(wanted_tags.not_in(select(held_tags))).exists()


def _sessions(tables: Tables, order_by: str, descending: bool, by_tags: bool) -> Any:
    table = tables.checkpoints
    row, every = table.c, table.alias("every").c
    latest = select(every.thread_id, func.max(every.checkpoint_id).label("id")).where(every.checkpoint_ns == _ROOT)
    ids = latest.group_by(every.thread_id).subquery("latest")
    is_latest = (row.thread_id == ids.c.thread_id) & (row.checkpoint_ns == _ROOT) & (row.checkpoint_id == ids.c.id)
    found = select(row.thread_id, sql.as_text(tables, row.metadata)).select_from(ids.join(table, is_latest))
    found = found.where(_in_mark(tables, "version").is_not(None), *([_has_tags(tables)] if by_tags else []))
    keys = [key.collate("C") if tables.postgres else key for key in (_in_mark(tables, order_by), row.thread_id)]
    found = found.order_by(*(key.desc() if descending else key for key in keys))
    return found.limit(sql.int_param("limit")).offset(sql.int_param("offset"))


def _is_pending(tables: Tables) -> Expression:
    return sql.at_checkpoint(tables.writes) & (tables.writes.c.channel == constant(f"'{PENDING}'"))


def _pending_places(tables: Tables) -> Any:
    return select(tables.writes.c.task_id, sql.task_path(tables)).where(_is_pending(tables))


def _move_pending(tables: Tables) -> Any:
    return update(tables.writes).where(_is_pending(tables)).values(checkpoint_id=sql.text_param("target"))


def _clear_pending(tables: Tables) -> Any:
    return delete(tables.writes).where(_is_pending(tables))


def _at(address: Address) -> dict[str, str]:
    return {"thread": address.thread_id, "ns": address.namespace, "id": address.checkpoint_id}


def latest(link: Link, thread_id: str) -> Latest | None:
    found = link.run(_latest, thread=thread_id)
    return Latest(found[0][0], metadata_of(found[0][1])) if found else None


def sessions(
    link: Link, order_by: str, descending: bool, tags: Sequence[str], limit: int | None, offset: int
) -> list[tuple[str, Metadata]]:
    """Each thread whose latest checkpoint has the session mark, with that checkpoint's metadata."""
    page = {"limit": _NO_LIMIT if limit is None else min(limit, _NO_LIMIT), "offset": min(offset, _NO_LIMIT)}
    found = link.run(_sessions, order_by, descending, bool(tags), tags=sql.json_text(tags), **page)
    return [(thread_id, metadata_of(metadata)) for thread_id, metadata in found]


def pending_places(link: Link, address: Address) -> dict[str, str]:
    """The task path of each pending result, by its task id."""
    return dict(link.run(_pending_places, **_at(address)))


def move_pending(link: Link, address: Address, checkpoint_id: str) -> None:
    link.run(_move_pending, target=checkpoint_id, **_at(address))


def clear_pending(link: Link, address: Address) -> None:
    link.run(_clear_pending, **_at(address))
