"""The table of compact pieces."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Integer, cast, delete, func, select

from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import Expression, Row, constant
from langgraph_compat.storage.tables import Tables
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.compact.tree import ID_SIZE, Head, PieceId

_SIZE = constant(ID_SIZE)


def _given_ids(tables: Tables) -> tuple[Any, Expression]:
    """The ids that are joined in the parameter `ids`: a table to select from, and the id in each row."""
    ids = sql.bytes_param("ids")
    positions: Any
    if tables.postgres:
        # The subquery hides the count from the planner, which would otherwise plan each call anew.
        length = select(func.length(ids)).scalar_subquery()
        positions = func.generate_series(constant(1), length, _SIZE).table_valued("at").render_derived()
    else:
        positions = select(cast(constant(1), Integer).label("at")).cte("positions", recursive=True, nesting=True)
        following = positions.c.at + _SIZE
        positions = positions.union_all(select(following).where(following < func.length(ids)))
    return positions, func.substr(ids, positions.c.at, _SIZE)


def _lookup(tables: Tables, piece_id: Expression, *columns: Expression) -> Any:
    table = tables.pieces
    return select(*columns).where(sql.in_thread(table), table.c.piece_id == piece_id).correlate_except(table)


def _fetch(tables: Tables) -> Any:
    positions, piece_id = _given_ids(tables)
    return select(positions.c.at, _lookup(tables, piece_id, tables.pieces.c.data).scalar_subquery())


def any_missing(tables: Tables) -> Expression:
    """Postgres: whether one of `ids` is gone. The others are locked against deletion."""
    positions, piece_id = _given_ids(tables)
    found = _lookup(tables, piece_id, constant(1)).with_for_update(read=True, key_share=True)
    return select(constant(1)).select_from(positions).where(found.scalar_subquery().is_(None)).exists()


def _sizes(tables: Tables) -> Any:
    table = tables.pieces
    return select(table.c.piece_id, sql.stored_size(tables, table.c.data)).where(sql.in_thread(table))


def _delete(tables: Tables) -> Any:
    positions, piece_id = _given_ids(tables)
    table = tables.pieces
    return delete(table).where(sql.in_thread(table), table.c.piece_id.in_(select(piece_id).select_from(positions)))


def rows_of(thread_id: str, pieces: Mapping[PieceId, bytes]) -> list[Row]:
    # In one order, so that two writers of the same pieces cannot deadlock.
    return [(thread_id, *piece) for piece in sorted(pieces.items())]


def fetch(link: Link, thread_id: str, ids: Sequence[PieceId]) -> dict[PieceId, bytes]:
    """Those of the pieces that are stored."""
    rows = link.run(_fetch, thread=thread_id, ids=b"".join(ids)) if ids else []
    return {ids[at // ID_SIZE]: data for at, data in rows if isinstance(data, bytes)}


def fetch_trees(
    link: Link, thread_id: str, heads: Iterable[Head], *, leaves: bool = True
) -> tuple[dict[PieceId, bytes], set[PieceId]]:
    """The pieces under these heads, one query per level, and the ids of all their leaves."""
    by_height: list[set[PieceId]] = [set() for _ in range(tree.MAX_HEIGHT + 1)]
    for head in heads:
        by_height[head.height].update(tree.ids_in(head.top))
    pieces: dict[PieceId, bytes] = {}
    for height in range(tree.MAX_HEIGHT, 0, -1):
        if ids := list(by_height[height]):
            pieces |= fetch(link, thread_id, ids)
            by_height[height - 1].update(tree.children_of(ids, pieces))
    if leaves:
        pieces |= fetch(link, thread_id, list(by_height[0]))
    return pieces, by_height[0]


def sizes(link: Link, thread_id: str) -> dict[PieceId, int]:
    return dict(link.run(_sizes, thread=thread_id)) if link.has_extra_tables else {}


def remove(link: Link, thread_id: str, ids: Iterable[PieceId]) -> None:
    if joined := b"".join(ids):
        link.run(_delete, thread=thread_id, ids=joined)
