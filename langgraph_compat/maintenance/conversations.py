"""Keeping summarized and trimmed messages, which are only in the checkpoints that a prune deletes, on a stub."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from langgraph_compat.errors import DamagedDataError, SerializationError
from langgraph_compat.maintenance import carried_writes
from langgraph_compat.maintenance.stubs import Addition, stub_like
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.thread import conversation
from langgraph_compat.thread.compaction import Whole
from langgraph_compat.thread.messages import MESSAGES, entries_at
from langgraph_compat.thread.thread import UNREADABLE, Thread
from langgraph_compat.wire import codec, ids
from langgraph_compat.wire.records import CONVERSATION, STUB, Address

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

# Without the key, only the name of a node that wrote messages shows that it may have shortened them.
_SHORTENING_NODE = re.compile("summar|trim|compact", re.IGNORECASE)


class UnreadError(Exception):
    """The thread has earlier messages, or may have, and the serializer that could keep them is not at hand."""


def stored(index: ThreadIndex) -> dict[Address, Address]:
    """Each stub that holds earlier messages, with the checkpoint that they belong to."""
    return {
        address: address._replace(checkpoint_id=str(entry.metadata[CONVERSATION]))
        for address, entry in index.checkpoints.items()
        if CONVERSATION in entry.metadata
    }


def plan(
    index: ThreadIndex, wanted: Collection[Address], staying: Collection[Address], serializer: "Serializer | None"
) -> list[Addition]:
    """A stub for each root checkpoint at which the `wanted` part of a branch starts, if it needs one."""
    entries, thread, covered = index.checkpoints, Thread(index.conn, index.thread_id, serializer), stored(index)
    starts = [a for a in wanted if not a.namespace and entries[a].parent not in wanted and a not in covered.values()]
    try:
        return list(filter(None, (_for(thread, index, start, staying, serializer) for start in sorted(starts))))
    except UNREADABLE:
        writes = carried_writes.keys_at(index.conn, index.by_namespace()[""]).values()
        paths = (key.task_path for keys in writes for key in keys if key.channel == MESSAGES)
        if covered or any(map(_SHORTENING_NODE.search, paths)):
            raise UnreadError from None
        return []


def _for(
    thread: Thread, index: ThreadIndex, start: Address, staying: Collection[Address], serializer: "Serializer | None"
) -> Addition | None:
    record = thread.record("", start.checkpoint_id)
    if record is None or not (current := entries_at(thread, record, pending=False)):
        return None
    whole = Whole(branch := conversation.branch_to(thread, record, current))
    with suppress(DamagedDataError):  # a prune is the way to be rid of a damaged ancestor
        whole.complete()
    # Beside an ancestor that stays, a deletion could pass for a trim. A stub with no messages rules that out.
    # A fold has already cut the index's link to the ancestors.
    ancestors = (start._replace(checkpoint_id=name) for name in branch.ids[:-1] if index.checkpoints[start].parent)
    has_ancestors = any(ancestor in staying for ancestor in ancestors)
    has_stale = bool(stored(index)) or whole.has_deletions
    if (data := whole.packed(even_if_empty=has_ancestors and has_stale)) is None:
        return None
    oldest = index.by_namespace()[""][0]
    address = oldest._replace(checkpoint_id=ids.mint(int((ids.time_of(oldest.checkpoint_id) or 0) * 1e9) - 10**6))
    metadata = {"source": "update", "step": -1, "parents": {}, STUB: {}, CONVERSATION: start.checkpoint_id}
    [like] = index.conn.backend.load_unchecked([start])
    if address >= oldest or (stub := stub_like(like, address, metadata, serializer)) is None:
        raise UnreadError
    value = codec.dump("bytes", data)
    if serializer is not None and not serializer.has_stock_bytes:
        try:
            value = serializer.dumps_plain(data, address, CONVERSATION)
        except SerializationError:
            raise UnreadError from None
    cipher = serializer.cipher if serializer is not None and thread.has_ciphertext else None
    return Addition(stub, [(CONVERSATION, value)], cipher)
