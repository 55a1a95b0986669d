"""The table of compact pieces, which a write checks and fills in its own transaction."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from sqlalchemy import delete, func, select

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Expression, Row, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.wire.compact import ID_SIZE
from langgraph_compat.wire.records import PieceId


def _given_ids(tables: Tables, size: int) -> tuple[Any, Expression]:
    """The ids that are joined in the parameter `ids`: a table to select from, and the id in each row."""
    ids = sql.bytes_param("ids")
    positions = tables.dialect.offsets(ids, constant(size))
    return positions, func.substr(ids, positions.c.at, constant(size))


def _lookup(tables: Tables, piece_id: Expression, *columns: Expression) -> Any:
    table = tables.pieces
    return select(*columns).where(sql.in_thread(table), table.c.piece_id == piece_id).correlate_except(table)


def _fetch(tables: Tables, size: int) -> Any:
    positions, piece_id = _given_ids(tables, size)
    return select(positions.c.at, _lookup(tables, piece_id, tables.pieces.c.data).scalar_subquery())


@lru_cache(maxsize=8)
def any_missing(tables: Tables) -> Expression:
    """Whether one of `ids`, of the format that is written, is gone. The others are locked against deletion."""
    positions, piece_id = _given_ids(tables, ID_SIZE)
    found = _lookup(tables, piece_id, constant(1)).with_for_update(read=True, key_share=True)
    return select(constant(1)).select_from(positions).where(found.scalar_subquery().is_(None)).exists()


def _sizes(tables: Tables) -> Any:
    table = tables.pieces
    return select(table.c.piece_id, tables.dialect.stored_size(table.c.data)).where(sql.in_thread(table))


def _delete(tables: Tables, size: int) -> Any:
    positions, piece_id = _given_ids(tables, size)
    table = tables.pieces
    return delete(table).where(sql.in_thread(table), table.c.piece_id.in_(select(piece_id).select_from(positions)))


def _by_size(ids: Iterable[PieceId]) -> list[tuple[int, list[PieceId]]]:
    """Each format has its own size of id."""
    return [(size, list(group)) for size, group in groupby(sorted(ids, key=len), len) if size]


def rows_of(thread_id: str, pieces: Mapping[PieceId, bytes]) -> list[Row]:
    # In one order, so that two writers of the same pieces cannot deadlock.
    return [(thread_id, *piece) for piece in sorted(pieces.items())]


def fetch(conn: Connection, thread_id: str, ids: Sequence[PieceId]) -> dict[PieceId, bytes]:
    """Those of the pieces that are stored."""
    return {
        group[at // size]: data
        for size, group in _by_size(ids)
        for at, data in conn.run(_fetch, size, thread=thread_id, ids=b"".join(group))
        if isinstance(data, bytes)
    }


def sizes(conn: Connection, thread_id: str) -> dict[PieceId, int]:
    return dict(conn.run(_sizes, thread=thread_id)) if conn.has_extra_tables else {}


def remove(conn: Connection, thread_id: str, ids: Iterable[PieceId]) -> None:
    for size, group in _by_size(ids):
        conn.run(_delete, size, thread=thread_id, ids=b"".join(group))
