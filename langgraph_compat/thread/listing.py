"""Pages of threads, each with its status and its title and its last message."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import islice, repeat, takewhile
from typing import Any, NamedTuple, TypeAlias, get_args

from langgraph_compat.db import claims, paging
from langgraph_compat.db.claims import RunStatus
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError
from langgraph_compat.thread import catalog, messages, metadata, ordering, tasks
from langgraph_compat.thread.ordering import Order, Outline
from langgraph_compat.thread.search import excerpt, first_words, has_text, has_unanswered_calls, title_in_state
from langgraph_compat.thread.tasks import RunState, Status
from langgraph_compat.thread.thread import UNREADABLE, Key, NotFoundError, Thread, as_plain
from langgraph_compat.wire.records import ERROR, INTERRUPT, Address, CheckpointRecord, Metadata

STATUSES: tuple[Status, ...] = get_args(Status)
RUN_STATES: tuple[RunStatus, ...] = get_args(RunStatus)
# A thread with one of these statuses has a write to this channel, so SQL can rule out the others.
_REQUIRED_WRITE = {"interrupted": INTERRUPT, "failed": ERROR}

# Corrects the status of a root checkpoint for the runtime that would continue it.
Adapter: TypeAlias = Callable[[Thread, CheckpointRecord, RunState], RunState]


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """One thread of a listing. A field that cannot be read, for lack of a key or for damage, is None or empty."""

    thread_id: str
    # When the newest checkpoint was made. None if neither its id nor its `ts` tells.
    last_activity: datetime | None
    # The number of checkpoints, including those of subgraphs.
    checkpoints: int
    status: Status | None = None
    next: tuple[str, ...] = ()
    # Each interrupt has `id`, `value` and `node`.
    interrupts: list[dict[str, Any]] = field(default_factory=list, hash=False)
    # Each error has `error` and `node`.
    errors: list[dict[str, Any]] = field(default_factory=list, hash=False)
    # The title from `update_thread`, or else the start of the first user message.
    title: str | None = None
    # The start of the last message.
    preview: str | None = None
    # The thread's own: each key as its first run gave it, or as `update_thread` changed it.
    metadata: Metadata = field(default_factory=dict, hash=False)
    # When the oldest checkpoint that is still stored was made.
    created_at: datetime | None = None
    # Pass this as `after`, with the same order, to get the threads that follow this one.
    cursor: str = ""
    pinned: bool = False
    # None if its last run has simply ended.
    run: RunStatus | None = None
    # Why some of the fields could not be read, and what to do.
    unreadable: str | None = None


class ThreadQuery(NamedTuple):
    order: Order = "id"
    metadata: Metadata | None = None
    status: Status | None = None
    search: str | None = None
    # The keys that are shown although they look like secrets.
    keep_metadata: frozenset[str] = frozenset()
    run: RunStatus | None = None
    id_start: str | None = None
    # Only the pinned threads. It needs the order "recent", which has them first.
    pinned: bool = False
    unanswered: bool = False

    @property
    def reads_messages(self) -> bool:
        return bool(self.search or self.unanswered)


class Page(NamedTuple):
    threads: list[ThreadInfo]
    # One error for each thread that was left out because the filter could not read it.
    errors: list[CompatError]
    # If the time ran out: the cursor from which to go on looking.
    stopped_at: str | None = None

    @property
    def unreadable(self) -> int:
        return len(self.errors)


def _check(query: ThreadQuery) -> None:
    if query.order not in get_args(Order):
        raise InvalidInputError(f"There is no order {query.order!r}. Choose 'id' or 'recent'.")
    if query.status is not None and query.status not in STATUSES:
        raise InvalidInputError(f"There is no status {query.status!r}. Choose one of {', '.join(STATUSES)}.")
    if query.run is not None and query.run not in RUN_STATES:
        raise InvalidInputError(f"`run` is {query.run!r}. Choose one of {', '.join(RUN_STATES)}.")
    if not isinstance(query.search, str | None):
        raise InvalidInputError(f"`search` is a {type(query.search).__name__}. Give the text to look for.")
    metadata.check_keys(query.metadata or {})


def _records(conn: Connection, outlines: Sequence[Outline], oldest: bool = False) -> Iterator[CheckpointRecord | None]:
    """Each thread's latest or oldest root checkpoint, a bounded page at a time. None for a missing or damaged one."""
    wanted = [Address(one.thread_id, "", (one.first_id if oldest else one.root_id) or "") for one in outlines]
    for addresses in paging.checkpoint_pages(conn, wanted):
        try:
            records = conn.backend.load(addresses)
        except DamagedDataError:
            records = []
            for address in addresses:
                with suppress(DamagedDataError):
                    records += conn.backend.load([address])
        yield from map({record.address: record for record in records}.get, addresses)


def status_of(thread: Thread, latest: CheckpointRecord | None = None) -> Status:
    """It raises if the status cannot be read. `latest` is the latest root checkpoint, if it is at hand."""
    if (record := thread.record("") if latest is None else thread.opened(latest)) is None:
        return "unfinished"  # a run that is stored only inside a subgraph has not ended
    if (status := tasks.run_state(thread, record).status) is None:
        raise thread.why_unreadable(record)
    return status


def _undecided(outline: Outline, error: CompatError) -> CompatError:
    return type(error)(f"Could not tell whether thread {outline.thread_id!r} matches. {error}")


def _is_opaque(interrupt: dict[str, Any]) -> bool:
    return isinstance(interrupt["tagged"], dict) and "$opaque" in interrupt["tagged"]


class _Describer:
    def __init__(self, query: ThreadQuery, key: "Key | None", adapt: Adapter | None = None) -> None:
        self._query, self._key, self._adapt = query, key, adapt

    def page(self, outlines: Sequence[Outline], limit: int, conn: Connection) -> Page:
        found, errors = [], list[CompatError]()
        runs = claims.run_states(conn, [outline.thread_id for outline in outlines])
        outlines = [outline for outline in outlines if self._query.run in (None, runs.get(outline.thread_id))]
        # A title comes from the oldest checkpoint. A filter may leave few threads, and then each reads its own.
        firsts = repeat(None) if self._query.status or self._query.reads_messages else _records(conn, outlines, True)
        for outline, record, first in zip(outlines, _records(conn, outlines), firsts, strict=False):
            try:
                if info := self._info(Thread(conn, outline.thread_id, self._key), outline, record, first):
                    found.append(replace(info, run=runs.get(outline.thread_id)))
            except UNREADABLE as error:
                errors.append(_undecided(outline, error))
            if len(found) == limit:
                break
        return Page(found, errors)

    def _info(
        self, thread: Thread, outline: Outline, record: CheckpointRecord | None, first: CheckpointRecord | None
    ) -> ThreadInfo | None:
        """The thread's entry, or None if it does not match. It raises if a filter needs a value that is unreadable."""
        status, search, problems = self._query.status, self._query.search, list[str]()

        @contextmanager
        def reading(*, is_needed: object) -> Iterator[None]:
            try:
                yield
            except UNREADABLE as error:
                if is_needed:
                    raise
                problems.append(str(error))

        # A run that is stored only inside a subgraph has not ended.
        run, title, preview = RunState(None if outline.root_id else "unfinished"), None, None
        with reading(is_needed=status or self._query.reads_messages):
            if record is None and outline.root_id:
                record = thread.record("", outline.root_id)  # read again, to raise the error for its damage
        with reading(is_needed=status):
            if record is not None:
                run = tasks.run_state(thread, record := thread.opened(record))
                run = self._adapt(thread, record, run) if self._adapt else run
                if run.status is None or (not status and any(map(_is_opaque, run.interrupts))):
                    raise thread.why_unreadable(record)
        if status and run.status != status:
            return None
        with reading(is_needed=self._query.reads_messages):
            if outline.own.title is not None:
                title = str(thread.raw("title", outline.own.title))
            entries = messages.entries_at(thread, record) if record else []
            if self._query.unanswered and not has_unanswered_calls(entries):
                return None
            if record and title is None:
                title = title_in_state(thread, record)
            shown = [title or "", *(stop["message"] for stop in run.errors)]
            if search and not (record and has_text(thread, record, entries, search, shown)):
                return None
            if record and title is None:
                title = excerpt(first_words(thread, record, entries, first or outline.first_id))
            preview = excerpt(next((entry.messages[-1] for entry in reversed(entries) if entry.messages), None))
        return ThreadInfo(
            outline.thread_id,
            thread.checkpoint_time(None, outline.last_id),
            outline.checkpoints,
            run.status,
            run.next,
            [{name: stop[name] for name in ("id", "value", "node")} for stop in run.interrupts],
            [{"error": stop["message"], "node": stop["node"]} for stop in run.errors],
            title,
            preview,
            {name: as_plain(value) for name, value in outline.own.shown(self._query.keep_metadata).items()},
            thread.checkpoint_time("", outline.first_id),
            ordering.cursor_of(self._query.order, outline),
            outline.own.pinned,
            unreadable=next(iter(problems), None),
        )


def _candidates(db: Database, query: ThreadQuery, after: str | None, size: int) -> Iterator[Outline]:
    among = None if query.run is None else {key for key, run in db.read(claims.run_states).items() if run == query.run}
    if query.id_start is not None:
        named = db.read(partial(catalog.ids_starting_with, query.id_start))
        among = named if among is None else among & named
    found = ordering.outlines(
        db, query.order, after, query.metadata, _REQUIRED_WRITE.get(query.status or ""), size, among
    )
    return takewhile(lambda outline: outline.own.pinned, found) if query.pinned else found


def page(
    db: Database,
    query: ThreadQuery,
    key: "Key | None" = None,
    after: str | None = None,
    limit: int = 100,
    *,
    seconds: float = math.inf,
    adapt: Adapter | None = None,
) -> Page:
    """Each batch of threads is read in a snapshot of its own, so a long search holds no transaction open."""
    _check(query)
    describer, found, errors = _Describer(query, key, adapt), list[ThreadInfo](), list[CompatError]()
    candidates = _candidates(db, query, after, limit)
    deadline = time.monotonic() + seconds
    all_match = query.status is None and not query.reads_messages
    while (wanted := limit - len(found)) > 0 and (
        batch := list(islice(candidates, min(wanted, 128) if all_match else 64))
    ):
        more = db.snapshot(partial(describer.page, batch, wanted))
        found += more.threads
        errors += more.errors
        if not all_match and len(found) < limit and time.monotonic() > deadline:
            return Page(found, errors, ordering.cursor_of(query.order, batch[-1]))
    return Page(found, errors)


def find(
    db: Database, thread_id: str, key: "Key | None", keep: frozenset[str] = frozenset(), adapt: Adapter | None = None
) -> ThreadInfo | None:
    def read(conn: Connection) -> list[ThreadInfo]:
        outlines = ordering.outlines_of(conn, [thread_id]) if conn.backend.can_store(thread_id) else []
        return _Describer(ThreadQuery(keep_metadata=keep), key, adapt).page(outlines, 1, conn).threads

    return next(iter(db.snapshot(read)), None)


def one(db: Database, thread_id: str, key: "Key | None" = None) -> ThreadInfo:
    if (info := find(db, thread_id, key)) is None:
        raise NotFoundError(f"There is no thread {thread_id!r}. `langgraph-compat threads` lists the ids.")
    return info


def count(
    db: Database,
    status: Status | None,
    key: "Key | None" = None,
    at_most: int = sys.maxsize,
    *,
    wanted: Metadata | None = None,
    run: RunStatus | None = None,
    strict: bool = False,
) -> int:
    """How many threads match. It reads no messages. One whose status cannot be read counts, or raises if `strict`."""

    def matching(batch: list[Outline], conn: Connection) -> int:
        found = 0
        for outline, record in zip(batch, _records(conn, batch), strict=True):
            try:
                found += status_of(Thread(conn, outline.thread_id, key), record) == status
            except UNREADABLE as error:
                if strict:
                    raise _undecided(outline, error) from None
                found += 1
        return found

    _check(query := ThreadQuery(metadata=wanted, status=status, run=run))
    if not (status or wanted or run):
        return min(db.read(catalog.count_threads), at_most)
    candidates, total = _candidates(db, query, None, at_most), 0
    while total < at_most and (batch := list(islice(candidates, 128))):
        total += db.snapshot(partial(matching, batch)) if status else len(batch)
    return min(total, at_most)
