"""Storing one thread from a stream of records: whole or not at all, and checked before it is committed."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.transfer import access, presence
from langgraph_compat.storage.transfer.batch import Batch
from langgraph_compat.storage.transfer.fingerprint import fingerprint
from langgraph_compat.storage.transfer.reading import opened, read_thread
from langgraph_compat.storage.transfer.shaping import Shaper
from langgraph_compat.storage.upkeep import threads
from langgraph_compat.wire.js.losses import Loss, Losses
from langgraph_compat.wire.records import (
    CheckpointRecord,
    LooseWrites,
    ThreadItem,
)

_ACCEPT = "To store it all the same, pass --accept-loss (accept_loss=True)."


@dataclass
class Landing:
    """What became of one thread."""

    thread_id: str
    outcome: Literal["written", "replaced", "unchanged"] = "written"
    checkpoints: int = 0
    writes: int = 0
    losses: list[Loss] = field(default_factory=list)
    # Whether encrypted or custom values had to take a form that the official savers cannot read.
    needs_our_saver: bool = False


def write_thread(
    store: Store,
    thread_id: str,
    items: Iterable[ThreadItem],
    *,
    compact: bool = False,
    convert: bool = False,
    replace: bool = False,
    accept_loss: bool = False,
) -> Landing:
    """Store a thread in one transaction. `items` is read once, after other writers have been shut out.

    Each record keeps its language. A thread with the same content is left alone, unless `convert` is set and
    it is not as `compact` asks. One with other content is refused, unless `replace` is set.
    """
    landing, losses = Landing(thread_id), Losses(thread_id)
    with (
        access.transaction(store, write=True) as link,
        closing(Shaper(store.postgres, compact, losses.add)) as shaper,
    ):
        threads.take(store, link, thread_id)
        shaped = _counted(map(shaper.shaped, items), landing)
        held: int | None = None
        exists, has_values = presence.look(link, thread_id)
        if exists:
            landing.outcome = "replaced"
            if not replace:
                held = _content(read_thread(link, thread_id))
                if not convert or compact == presence.is_compact(link, thread_id):
                    landing.outcome = "unchanged"
        if landing.outcome == "unchanged":
            is_same = held == _content(shaped)
        else:
            if exists or has_values:  # a blob that no checkpoint names would win over ours
                threads.erase(link, thread_id)
            landing.needs_our_saver = _store_checked(link, thread_id, shaper, shaped)
            is_same = held is None or held == _content(read_thread(link, thread_id))
        if not is_same:
            raise RefusedError(
                f"{store.connector.description} has a different thread {thread_id!r} already, which was left as it "
                "is. To overwrite it, pass --replace (replace=True)."
            )
        if losses and not accept_loss:
            raise losses.refusal("Postgres" if store.postgres else "SQLite", _ACCEPT)
    landing.losses = list(losses)
    return landing


def _counted(items: Iterable[ThreadItem], landing: Landing) -> Iterator[ThreadItem]:
    item = None
    for item in items:
        if isinstance(item, CheckpointRecord | LooseWrites):
            landing.checkpoints += isinstance(item, CheckpointRecord)
            landing.writes += len(item.writes)
        yield item
    if item is None:
        raise InvalidInputError(
            f"Thread {landing.thread_id!r} is gone from the source, so nothing was stored for it. If source and "
            "target are one database, give each its own connection."
        )


def _content(items: Iterable[ThreadItem]) -> int:
    return sum(fingerprint(opened(item) if isinstance(item, CheckpointRecord) else item) for item in items)


def _store_checked(link: Link, thread_id: str, shaper: Shaper, items: Iterable[ThreadItem]) -> bool:
    """Returns whether only our saver can read the result."""
    batch, sent = Batch(link, thread_id, shaper), 0
    for item in items:
        sent += fingerprint(item)
        batch.add(item)
    batch.flush()
    if sent != sum(map(fingerprint, read_thread(link, thread_id, split=False))):
        raise DamagedDataError(
            f"Thread {thread_id!r} did not read back as it was written, so it was not stored. Check that "
            "the source has no record twice and no entry without its transcript, and that no trigger changes the "
            "target's rows."
        )
    return batch.needs_our_saver
