"""Storing a thread's own metadata, as a mark on one of its root checkpoints."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import cast, select, update

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.thread import metadata
from langgraph_compat.wire import json_codec
from langgraph_compat.wire.records import THREAD, Address, Metadata
from langgraph_compat.wire.thread_metadata import ThreadMetadata, of_checkpoints


def _newest(tables: Tables) -> Any:
    table, checkpoint_id = tables.checkpoints, tables.checkpoints.c.checkpoint_id
    found = select(checkpoint_id).where(sql.in_namespace(table), ~tables.dialect.one_of(checkpoint_id, "gone"))
    return found.order_by(checkpoint_id.desc()).limit(sql.constant(1))


def _marked_or_at(tables: Tables) -> Any:
    row = tables.checkpoints.c
    wanted = (row.checkpoint_id == sql.text_param("id")) | tables.dialect.may_have_key(row.metadata, THREAD)
    found = select(row.checkpoint_id, tables.dialect.as_text(row.metadata))
    return found.where(sql.in_namespace(tables.checkpoints), wanted)


def _document(tables: Tables) -> Any:
    return select(tables.dialect.as_text(tables.checkpoints.c.metadata)).where(sql.at_checkpoint(tables.checkpoints))


def _document_at(conn: Connection, at: Address) -> bytes | str | None:
    return next((row[0] for row in conn.run(_document, thread=at.thread_id, ns="", id=at.checkpoint_id)), None)


def _replace(tables: Tables) -> Any:
    document = cast(sql.text_param("document"), tables.dialect.document_type)
    return update(tables.checkpoints).where(sql.at_checkpoint(tables.checkpoints)).values(metadata=document)


def replace_metadata(conn: Connection, address: Address, document: Metadata) -> None:
    text = json_codec.render_as_python(document).decode()
    conn.run(_replace, thread=address.thread_id, ns=address.namespace, id=address.checkpoint_id, document=text)


def newest_root(conn: Connection, thread_id: str, but: Collection[Address] = ()) -> Address | None:
    """Ask before reading the metadata to store there, so that no key of an official saver's next run is left out."""
    gone = [address.checkpoint_id for address in but if not address.namespace]
    rows = conn.run(_newest, thread=thread_id, ns="", gone=sql.json_text(gone))
    return Address(thread_id, "", rows[0][0]) if rows else None


def store(conn: Connection, at: Address, wanted: ThreadMetadata) -> None:
    """Give the thread this metadata, with its writers kept out. A thread whose rows say so already gets no mark."""
    if metadata.of_thread(conn, at.thread_id) != wanted:
        _mark(conn, at, wanted)


def _mark(conn: Connection, at: Address, wanted: ThreadMetadata) -> None:
    for checkpoint_id, text in conn.run(_marked_or_at, thread=at.thread_id, ns="", id=at.checkpoint_id):
        document = {key: value for key, value in metadata_of(text).items() if key != THREAD}
        address = at._replace(checkpoint_id=checkpoint_id)
        replace_metadata(conn, address, wanted.marked(document) if address == at else document)


def add_run(conn: Connection, thread_id: str, given: Metadata) -> None:
    """Count the metadata of a run that has stored no root checkpoint, with the thread's writers kept out."""
    if at := newest_root(conn, thread_id):
        store(conn, at, metadata.of_thread(conn, thread_id, given))


@contextmanager
def kept(conn: Connection, thread_id: str, gone: Collection[Address]) -> Iterator[None]:
    """Keep the thread's metadata as it is while these checkpoints are deleted."""
    if not gone or (at := newest_root(conn, thread_id, gone)) is None:
        yield
        return
    before = metadata.of_thread(conn, thread_id)
    yield
    store(conn, at, before)


def secure(conn: Connection, thread_id: str, going: Collection[Address]) -> None:
    """`kept`, once for many batches: afterwards these checkpoints can be deleted in any order."""
    if at := newest_root(conn, thread_id, going):
        own = metadata.of_thread(conn, thread_id)
        if own.others or own != of_checkpoints([metadata_of(_document_at(conn, at))]):
            _mark(conn, at, own)


class Watched:
    """A thread's own metadata, for work that asks before each batch, when a whole read each time would be quadratic.

    It is read again once the newest root checkpoint has changed, since each run and each update leaves its trace there.
    """

    def __init__(self, thread_id: str) -> None:
        self.thread_id = thread_id
        self._last: tuple[object, ThreadMetadata] | None = None

    def read(self, conn: Connection, *runs: Metadata) -> ThreadMetadata:
        at = newest_root(conn, self.thread_id)
        stamp = at and (at, _document_at(conn, at), runs)
        if stamp is None or self._last is None or self._last[0] != stamp:
            self._last = stamp, metadata.of_thread(conn, self.thread_id, *runs)
        return self._last[1]
