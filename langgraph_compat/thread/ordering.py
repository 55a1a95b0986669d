"""Threads in the order of their ids or of their last activity, narrowed in SQL before any state is read.

Each statement either finds thread ids or takes a list of them, so none needs a correlated subquery.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from sqlalchemy import case, func, select, tuple_

from langgraph_compat._json import orjson
from langgraph_compat.db import indexes, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.sql import constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.thread import metadata
from langgraph_compat.wire.postgres_document import survives_jsonb
from langgraph_compat.wire.records import Metadata
from langgraph_compat.wire.thread_metadata import ThreadMetadata

Order: TypeAlias = Literal["id", "recent"]
# A checkpoint id and a thread id. The order "recent" sorts these pairs byte by byte, descending.
Position: TypeAlias = tuple[str, str]

_MOST_IDS = 1000
_LONGEST_WALK = 2**16
# How many rows of a filter's matches are read before a walk through the threads in order is tried instead.
_FIRST_ALLOWANCE = 4000


class Outline(NamedTuple):
    thread_id: str
    checkpoints: int
    # The ids of its oldest and newest checkpoints in any namespace, and of the root graph's newest.
    first_id: str
    last_id: str
    root_id: str | None
    own: ThreadMetadata

    @property
    def position(self) -> Position:
        return self.last_id, self.thread_id


def cursor_of(order: Order, outline: Outline) -> str:
    if order == "id":
        return outline.thread_id
    return urlsafe_b64encode(orjson.dumps([*outline.position, *[True] * outline.own.pinned])).decode().rstrip("=")


def _position(cursor: str) -> tuple[Position, bool]:
    """With whether it is among the pinned threads."""
    with suppress(ValueError):
        match orjson.loads(urlsafe_b64decode(cursor + "==")):
            case [str(checkpoint_id), str(thread_id), *pinned] if survives_jsonb(checkpoint_id + thread_id):
                return (checkpoint_id, thread_id), bool(pinned)
    raise InvalidInputError(
        "`after` is not a cursor of the order 'recent'. Give the `cursor` of the last thread of the page before."
    )


def _grouped(tables: Tables) -> Any:
    row = tables.checkpoints.c
    key = tables.dialect.in_byte_order(row.checkpoint_id)
    root = func.max(case((row.checkpoint_ns == constant("''"), row.checkpoint_id))).label("root")
    return select(row.thread_id, func.count(), func.min(key), func.max(key), root).group_by(row.thread_id)


def _outlines(tables: Tables, of_one: bool) -> Any:
    return _grouped(tables).where(sql.in_threads(tables, tables.checkpoints, of_one))


def _by_id(tables: Tables, resumes: bool, among: bool) -> Any:
    thread_id = tables.checkpoints.c.thread_id
    statement = select(constant("''"), thread_id).group_by(thread_id).order_by(thread_id).limit(sql.int_param("limit"))
    statement = statement.where(tables.dialect.one_of(thread_id, "threads")) if among else statement
    return statement.where(thread_id > sql.text_param("thread")) if resumes else statement


def _by_recency(tables: Tables, resumes: bool, among: bool, by_index: bool) -> Any:
    """With `by_index`, a page of the recency index. Without, a scan that finds each thread's newest checkpoint."""
    row = tables.checkpoints.c
    key, thread_id = map(tables.dialect.in_byte_order, (row.checkpoint_id, row.thread_id))
    newest = key if by_index else func.max(key)
    statement = select(newest, row.thread_id).order_by(newest.desc(), thread_id.desc()).limit(sql.int_param("limit"))
    statement = statement.where(tables.dialect.one_of(row.thread_id, "threads")) if among else statement
    follows = [tuple_(newest, thread_id) < tuple_(sql.text_param("id"), sql.text_param("thread"))] if resumes else []
    return statement.where(*follows) if by_index else statement.group_by(row.thread_id).having(*follows)


def _with_write(tables: Tables, channel: str) -> Any:
    return select(tables.writes.c.thread_id, tables.writes.c.checkpoint_id).where(
        indexes.is_root_stop(tables), tables.writes.c.channel == constant(f"'{channel}'")
    )


def _first_with_write(tables: Tables, channel: str) -> Any:
    return _with_write(tables, channel).limit(sql.int_param("limit"))


def _with_write_among(tables: Tables, channel: str) -> Any:
    return _with_write(tables, channel).where(tables.dialect.one_of(tables.writes.c.thread_id, "threads"))


def _chunks(thread_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (thread_ids[start : start + _MOST_IDS] for start in range(0, len(thread_ids), _MOST_IDS))


def outlines_of(conn: Connection, thread_ids: Sequence[str], wanted: Metadata | None = None) -> list[Outline]:
    """The outlines of those threads that exist and have the `wanted` metadata, in the order of `thread_ids`."""
    found = {}
    for chunk in _chunks(thread_ids):
        own = {key: one for key, one in metadata.of_threads(conn, chunk).items() if one.matches(wanted or {})}
        rows = conn.run(_outlines, len(own) == 1, **sql.threads_params([*own])) if own else ()
        for thread_id, count, first, last, root in rows:
            found[thread_id] = Outline(thread_id, count, first, last, root, own.get(thread_id, ThreadMetadata()))
    return [found[thread_id] for thread_id in thread_ids if thread_id in found]


class _Listing:
    """Two ways lead to a filtered page: walk the threads in order and test each, or find all matches and sort them.

    The first is quick if many match, and the second if few do. They take turns, each with a growing allowance of
    rows, so the cost is near that of the better one.
    """

    def __init__(
        self, order: Order, wanted: Metadata | None, channel: str | None, size: int, among: set[str] | None
    ) -> None:
        self._order, self._wanted, self._channel = order, wanted, channel
        self._size = min(max(size, 16), _MOST_IDS)
        self._is_indexed: bool | None = None
        self._allowance = _FIRST_ALLOWANCE
        self._candidates = among

    def may_be_pinned(self, conn: Connection) -> set[str]:
        return metadata.may_be_pinned(conn, self._candidates)

    def after(self, db: Database, position: Position | None, among: set[str] | None = None) -> Iterator[Outline]:
        has_more, size = among != set(), self._size
        while has_more:
            positions, has_more = db.read(partial(self._walk, position, among, size))
            # The index lists a thread once for each checkpoint, and only the newest gives the thread's place.
            first = {thread_id: (key, thread_id) for key, thread_id in reversed(positions)}
            for chunk in _chunks(list(dict.fromkeys(thread_id for _, thread_id in positions))):
                found = db.read(partial(self._matching, chunk))
                yield from (one for one in found if self._order == "id" or one.position == first[one.thread_id])
            position, size = positions[-1] if positions else position, min(size * 4, _LONGEST_WALK)
            if has_more and among is None and self._candidates is None:
                self._allowance *= 4
                db.read(self.narrow)

    def _walk(
        self, position: Position | None, among: set[str] | None, size: int, conn: Connection
    ) -> tuple[list[Position], bool]:
        among, (key, thread_id) = self._candidates if among is None else among, position or (None, None)
        by_index = self._order == "recent" and bool(self._is_indexed) and among is None
        size *= 8 if by_index else 1
        params = {"id": key, "thread": thread_id, "threads": sql.json_text(sorted(among or ())), "limit": size}
        if self._order == "id":
            rows = conn.run(_by_id, thread_id is not None, among is not None, **params)
        else:
            rows = conn.run(_by_recency, thread_id is not None, among is not None, by_index, **params)
        return rows, len(rows) == size

    def narrow(self, conn: Connection) -> None:
        """Find the threads that may match, if there are few or a walk would scan the table anyway."""
        if self._is_indexed is None:
            self._is_indexed = self._order == "id" or indexes.has_recency(conn)
        if self._candidates is not None:
            return
        if self._wanted:
            self._candidates = metadata.candidates(conn, self._wanted, self._allowance if self._is_indexed else None)
        elif self._channel:
            rows = conn.run(_first_with_write, self._channel, limit=self._allowance)
            self._candidates = {row[0] for row in rows} if len(rows) < self._allowance else None

    def _matching(self, thread_ids: Sequence[str], conn: Connection) -> list[Outline]:
        if not self._channel:
            return outlines_of(conn, thread_ids, self._wanted)
        writes = set(map(tuple, conn.run(_with_write_among, self._channel, threads=sql.json_text(thread_ids))))
        writers = {thread_id for thread_id, _ in writes}
        found = outlines_of(conn, [thread_id for thread_id in thread_ids if thread_id in writers], self._wanted)
        return [one for one in found if (one.thread_id, one.root_id) in writes]


def outlines(
    db: Database,
    order: Order,
    after: str | None,
    wanted: Metadata | None,
    channel: str | None,
    size: int,
    among: set[str] | None,
) -> Iterator[Outline]:
    """The threads after a cursor that have this metadata, and a write to `channel` at their latest root checkpoint.

    `size` is about how many will be taken, and `among` has the only threads to consider. In the order "recent"
    the pinned threads come first. A thread that is written meanwhile moves to the front, and no other
    thread changes its place.
    """
    listing = _Listing(order, wanted, channel, size, among)
    db.read(listing.narrow)
    if order == "id":
        yield from listing.after(db, None if after is None else ("", after))
        return
    position, is_among_pinned = (None, True) if after is None else _position(after)
    if is_among_pinned:
        yield from (one for one in listing.after(db, position, db.read(listing.may_be_pinned)) if one.own.pinned)
    yield from (one for one in listing.after(db, None if is_among_pinned else position) if not one.own.pinned)
