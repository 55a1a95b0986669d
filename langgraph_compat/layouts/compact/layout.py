"""The compact layout, as `Layout` asks for it, and which pieces a thread uses."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from sqlalchemy import Table, or_, select

from langgraph_compat.backends.base import Preconditions
from langgraph_compat.db import piece_queries, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import serialized_of
from langgraph_compat.db.sql import Expression, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.layouts.base import NOTHING_GONE, Encoder, Gone, Leftovers
from langgraph_compat.layouts.compact import stray_rows
from langgraph_compat.layouts.compact.compactor import Compactor
from langgraph_compat.layouts.python.layout import PythonLayout
from langgraph_compat.reader import pieces
from langgraph_compat.reader.thread_index import BlobKey, ThreadIndex
from langgraph_compat.wire import compact, postgres_document, sqlite_document
from langgraph_compat.wire.compact import Head
from langgraph_compat.wire.records import Address, Checkpoint, Cipher, LayoutName, PieceId

if TYPE_CHECKING:
    from langgraph_compat.layouts.js.reading import JsReader
    from langgraph_compat.layouts.python.writer import CheckpointWriter
    from langgraph_compat.serde.serializer import Serializer


def _has_tag(table: Table, tags: tuple[str, ...]) -> Expression:
    return table.c.type.in_([constant(f"'{tag}'") for tag in tags])


def _tagged(tables: Tables, name: str, tags: tuple[str, ...], *columns: str) -> Any:
    table = getattr(tables, name)
    found = select(table.c.checkpoint_ns, table.c.type, *(table.c[column] for column in columns))
    return found.where(sql.in_thread(table), _has_tag(table, tags))


def _stowing(tables: Tables) -> Any:
    """Postgres has no blob for a value without a version, and keeps it in the checkpoint's document."""
    row = tables.checkpoints.c
    found = select(row.checkpoint_ns, row.checkpoint_id, tables.dialect.as_text(row.checkpoint))
    stowed = tables.dialect.json_text_at(row.checkpoint, postgres_document.STOWED)
    return found.where(sql.in_thread(tables.checkpoints), stowed.is_not(None))


def compact_blobs(index: ThreadIndex) -> set[BlobKey]:
    if not index.conn.backend.stores_blobs_separately:
        return set()
    rows = index.conn.run(_tagged, "blobs", compact.TAGS, "channel", "version", thread=index.thread_id)
    return {BlobKey(ns, channel, version) for ns, _, channel, version in rows}


def heads_in_use(
    index: ThreadIndex, gone: Gone = NOTHING_GONE, freed: Collection[BlobKey] = ()
) -> dict[str, list[Head]]:
    """By channel, the compact values of every row that stays, writes without a checkpoint included."""
    conn, thread_id = index.conn, index.thread_id
    heads = defaultdict[str, list[Head]](list)
    tagged, write_data = partial(conn.run, _tagged, thread=thread_id), conn.tables.write_data.name
    for ns, tag, at, channel, data in tagged("writes", compact.TAGS, "checkpoint_id", "channel", write_data):
        if (thread_id, ns, at) not in gone or channel in gone[Address(thread_id, ns, at)]:
            heads[channel] += pieces.heads_of([serialized_of(tag, data)])
    if conn.backend.stores_blobs_separately:
        for ns, tag, channel, version, data in tagged("blobs", compact.TAGS, "channel", "version", "blob"):
            if (ns, channel, version) not in freed:
                heads[channel] += pieces.heads_of([serialized_of(tag, data)])
        for ns, at, document in conn.run(_stowing, thread=thread_id):
            if (thread_id, ns, at) not in gone and isinstance(
                held := postgres_document.from_rows(document, ()), Checkpoint
            ):
                for channel, value in held.channel_values.items():
                    heads[channel] += pieces.heads_of([value])
    else:
        for ns, tag, at, data in tagged("checkpoints", sqlite_document.CONTAINER_TAGS, "checkpoint_id", "checkpoint"):
            if (thread_id, ns, at) not in gone:
                for channel, value in sqlite_document.contents(serialized_of(tag, data)).channel_values.items():
                    heads[channel] += pieces.heads_of([value])
    return heads


def pieces_under(index: ThreadIndex, *heads: list[Head]) -> set[PieceId]:
    nodes, leaves = pieces.fetch_trees(index.conn, index.thread_id, chain(*heads), leaves=False)
    return leaves.union(nodes)


def _holds(tables: Tables) -> Any:
    def any_row(table: Table, *tests: Expression) -> Expression:
        return select(constant(1)).where(sql.in_thread(table), *tests).exists()

    table = tables.checkpoints
    if tables.backend.stores_blobs_separately:
        values = any_row(tables.blobs, _has_tag(tables.blobs, compact.TAGS))
    else:
        names_format_1 = tables.dialect.bytes_contain(table.c.checkpoint, constant(f"'{compact.TAG}'"))
        is_format_1 = _has_tag(table, (sqlite_document.CONTAINER_TAG,)) & names_format_1
        values = any_row(table, _has_tag(table, (sqlite_document.COMPACT_CONTAINER_TAG,)) | is_format_1)
    return select(or_(values, any_row(tables.writes, _has_tag(tables.writes, compact.TAGS))))


def holds_compact_values(conn: Connection, thread_id: str) -> bool:
    return bool(conn.run(_holds, thread=thread_id)[0][0])


class CompactLayout(PythonLayout):
    name: LayoutName = "compact"
    encodes_each_value = True

    def encoder(self, preconditions: Preconditions, cipher: Cipher | None) -> Encoder:
        return Compactor(preconditions, cipher).encode

    def writer(self, db: Database, serializer: "Serializer", js: Callable[[], "JsReader"]) -> "CheckpointWriter":
        from langgraph_compat.layouts.compact.writer import CompactWriter

        return CompactWriter(self, db, serializer)

    def holds(self, conn: Connection, thread_id: str) -> bool:
        return holds_compact_values(conn, thread_id)

    def leftovers(self, index: ThreadIndex, gone: Gone, freed: Collection[BlobKey]) -> list[Leftovers]:
        unused = piece_queries.sizes(index.conn, index.thread_id)
        for piece_id in pieces_under(index, *heads_in_use(index, gone, freed).values()) if unused else ():
            unused.pop(piece_id, None)
        return [Leftovers("pieces", unused, partial(piece_queries.remove, index.conn, index.thread_id, unused))]

    def sizes(self, index: ThreadIndex) -> Counter[str]:
        pieces, sizes = piece_queries.sizes(index.conn, index.thread_id), Counter[str]()
        for channel, heads in sorted(heads_in_use(index).items()) if pieces else ():
            # A piece that two channels share counts for the first.
            sizes[channel] += sum(pieces.pop(piece, 0) for piece in pieces_under(index, heads))
        return sizes

    def repair(self, conn: Connection) -> None:
        stray_rows.bring_home(conn)


LAYOUT = CompactLayout()
