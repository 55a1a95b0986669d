"""The bodies of the methods that find threads and read their conversations without a graph."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from langgraph_compat.db.claims import RunStatus
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import RefusedError
from langgraph_compat.saver.core import SaverCore
from langgraph_compat.serde.arguments import at_least, identifier, metadata_argument
from langgraph_compat.thread import checkpoints, conversation, listing, tasks
from langgraph_compat.thread.listing import ThreadInfo, ThreadQuery
from langgraph_compat.thread.ordering import Order
from langgraph_compat.thread.tasks import RunState, Status
from langgraph_compat.thread.thread import Thread
from langgraph_compat.wire.language import language_of
from langgraph_compat.wire.records import CheckpointRecord


def list_threads(
    core: SaverCore,
    order: Order,
    metadata: Mapping[str, object] | None,
    status: Status | None,
    run: RunStatus | None,
    search: str | None,
    unanswered: bool,
    after: str | None,
    limit: int,
    skip_unreadable: bool,
) -> list[ThreadInfo]:
    at_least(0, limit, "limit", int)
    start = None if after is None else identifier(after, "cursor in `after`")
    query = ThreadQuery(order, metadata_argument(metadata), status, search, core.kept, run, unanswered=unanswered)
    found = listing.page(core.db, query, core.serializer, start, limit, adapt=_adapter(core))
    if found.errors and not skip_unreadable:
        error = found.errors[0]
        raise type(error)(f"{error} To list the threads that can be read, pass `skip_unreadable=True`.")
    return found.threads


def get_thread(core: SaverCore, thread_id: str) -> ThreadInfo | None:
    return listing.find(core.db, identifier(thread_id, "thread_id"), core.serializer, core.kept, _adapter(core))


def count_threads(
    core: SaverCore, metadata: Mapping[str, object] | None, status: Status | None, run: RunStatus | None
) -> int:
    return listing.count(core.db, status, core.serializer, wanted=metadata_argument(metadata), run=run, strict=True)


def _adapter(core: SaverCore) -> listing.Adapter | None:
    return partial(_as_python_resumes_it, core) if core.layout.language == "js" else None


def _as_python_resumes_it(core: SaverCore, thread: Thread, record: CheckpointRecord, stored: RunState) -> RunState:
    """Give a JS thread's next nodes and interrupts the Python names and ids that this saver's graph uses."""
    if stored.status == "finished" or language_of(record) != "js":
        return stored
    try:
        [translated] = core.resolved(None, thread.conn, [record])
    except RefusedError:
        return stored  # one thread that cannot be translated must not hide the others
    seen = tasks.run_state(thread, thread.opened(translated))
    return replace(stored, next=seen.next, interrupts=seen.interrupts if stored.interrupts else [])


def get_messages(
    core: SaverCore,
    thread_id: str,
    channel: str,
    checkpoint_id: str | None,
    full: bool,
    before: str | None,
    limit: int | None,
) -> list[dict[str, Any]]:
    thread_id, channel = identifier(thread_id, "thread_id"), identifier(channel, "channel")
    wanted = None if checkpoint_id is None else identifier(checkpoint_id, "checkpoint_id")
    cursor = None if before is None else identifier(before, "message id in `before`")
    if limit is not None:
        at_least(0, limit, "limit", int)

    def read(conn: Connection) -> list[dict[str, Any]]:
        thread = Thread(conn, thread_id, core.serializer)
        record = thread.record("") if wanted is None else checkpoints.find(thread, None, wanted)
        if record is None:
            return []
        return conversation.read(thread, record, channel, pending=wanted is None, full=full, before=cursor, limit=limit)

    return core.db.snapshot(read)
