"""Which compact pieces a thread uses."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any, TypeAlias

from sqlalchemy import Table, select

from langgraph_compat.backends.base import tagged_rows
from langgraph_compat.db import piece_queries, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import serialized_of
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.reader import pieces
from langgraph_compat.wire import compact, sqlite_document
from langgraph_compat.wire.compact import Head
from langgraph_compat.wire.records import Address, BlobKey, PieceId

# Checkpoints that are to be deleted, each with the channels whose writes outlive it.
Gone: TypeAlias = Mapping[Address, Collection[str]]
_NONE_GONE: Gone = {}


def _heads(conn: Connection, thread_id: str, gone: Gone, freed: Collection[BlobKey]) -> dict[str, list[Head]]:
    """By channel, the compact values of every row that stays, writes without a checkpoint included."""
    heads = defaultdict[str, list[Head]](list)
    writes = "writes", compact.TAGS, "checkpoint_id", "channel", conn.tables.write_data.name
    for namespace, tag, checkpoint_id, channel, data in conn.run(tagged_rows, *writes, thread=thread_id):
        if (address := Address(thread_id, namespace, checkpoint_id)) not in gone or channel in gone[address]:
            heads[channel] += pieces.heads_of([serialized_of(tag, data)])
    for row, channel, value in conn.backend.compact_values(thread_id):
        if row not in (freed if isinstance(row, BlobKey) else gone):
            heads[channel] += pieces.heads_of([value])
    return heads


def _pieces_under(conn: Connection, thread_id: str, *heads: list[Head]) -> set[PieceId]:
    nodes, leaves = pieces.fetch_trees(conn, thread_id, chain(*heads), leaves=False)
    return leaves.union(nodes)


def pieces_in_use(
    conn: Connection, thread_id: str, gone: Gone = _NONE_GONE, freed: Collection[BlobKey] = ()
) -> set[PieceId]:
    """As they would be without these checkpoints and blobs."""
    return _pieces_under(conn, thread_id, *_heads(conn, thread_id, gone, freed).values())


def unused_pieces(
    conn: Connection, thread_id: str, gone: Gone = _NONE_GONE, freed: Collection[BlobKey] = ()
) -> dict[PieceId, int]:
    """The stored pieces that are not among `pieces_in_use`, with their sizes."""
    unused = piece_queries.sizes(conn, thread_id)
    for piece_id in pieces_in_use(conn, thread_id, gone, freed) if unused else ():
        unused.pop(piece_id, None)
    return unused


def delete_unused_pieces(conn: Connection, thread_id: str) -> None:
    piece_queries.remove(conn, thread_id, unused_pieces(conn, thread_id))


def piece_sizes(conn: Connection, thread_id: str) -> Counter[str]:
    """The bytes in pieces, by channel. A piece that two channels share counts for the first."""
    stored, sizes = piece_queries.sizes(conn, thread_id), Counter[str]()
    for channel, heads in sorted(_heads(conn, thread_id, {}, ()).items()) if stored else ():
        sizes[channel] += sum(stored.pop(piece, 0) for piece in _pieces_under(conn, thread_id, heads))
    return sizes


def _holds(tables: Tables) -> Any:
    def any_row(table: Table, test: Expression) -> Expression:
        return select(constant(1)).where(sql.in_thread(table), test).exists()

    values = tables.values
    names_format_1 = tables.dialect.bytes_contain(tables.value_data, constant(f"'{compact.TAG}'"))
    is_compact = sql.has_tag(values, (*compact.TAGS, sqlite_document.COMPACT_CONTAINER_TAG))
    is_compact |= sql.has_tag(values, [sqlite_document.CONTAINER_TAG]) & names_format_1
    return select(any_row(values, is_compact) | any_row(tables.writes, sql.has_tag(tables.writes, compact.TAGS)))


def holds_compact_values(conn: Connection, thread_id: str) -> bool:
    return bool(conn.run(_holds, thread=thread_id)[0][0])
