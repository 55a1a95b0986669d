"""Checkpoints that a prune kept only for what later ones are read from, and whose own state is gone.

The official Postgres prune keeps the ancestors that the latest checkpoint needs, and links each to the next one kept.
With two DeltaChannels, an ancestor that stays for one of them can lose the history of the other. It leaves no mark,
so the gap shows only in LangGraph's counters. A later snapshot of that channel is what tells it from damage.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

from sqlalchemy import select

from langgraph_compat.backends.delta_history import ChannelHistory, Doubtful, counters_in, skips_history
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.records import DELTA_COUNTERS, Address, Checkpoint


class PrunedError(RefusedError):
    """A prune has deleted what this checkpoint's state is built from. The thread is not damaged."""


def _outline(tables: Tables) -> Any:
    row = tables.checkpoints.c
    found = select(row.checkpoint_id, row.parent_checkpoint_id, tables.dialect.as_text(row.metadata))
    return found.where(sql.in_namespace(tables.checkpoints))


def _writers(tables: Tables) -> Any:
    row = tables.writes.c
    found = select(row.checkpoint_id, row.channel, row.task_id)
    return found.where(sql.in_namespace(tables.writes), tables.dialect.one_of(row.channel, "channels"))


def find(conn: Connection, thread_id: str, namespace: str) -> dict[str, set[str]]:
    """By checkpoint id, the channels whose history was pruned."""
    place = {"thread": thread_id, "ns": namespace}
    rows = sorted(conn.run(_outline, **place))
    metadata = {checkpoint_id: metadata_of(text) for checkpoint_id, _, text in rows}
    counters = (each.get(DELTA_COUNTERS) for each in metadata.values())
    if len(channels := {name for each in counters if isinstance(each, dict) for name in each}) < 2:
        return {}
    writers, children = defaultdict[tuple[str, str], list[str]](list), defaultdict[str, list[str]](list)
    for checkpoint_id, channel, task_id in conn.run(_writers, channels=sql.json_text([*channels]), **place):
        writers[checkpoint_id, channel].append(task_id)

    @cache
    def summary(checkpoint_id: str) -> tuple[dict[str, Any], set[str]] | None:
        """A checkpoint's versions and the channels that it holds, unless it is encrypted whole."""
        for record in conn.backend.load_unchecked([Address(thread_id, namespace, checkpoint_id)]):
            if isinstance(checkpoint := sqlite_document.split(record.checkpoint), Checkpoint):
                return checkpoint.channel_versions, set(checkpoint.channel_values)
        return None

    def is_stored(checkpoint_id: str, channel: str) -> bool:
        """On Postgres, a snapshot's blob also serves the later checkpoints that did not write its channel."""
        updates, steps = counters_in(metadata[checkpoint_id], channel)
        if updates:
            return False
        return steps == 0 if (found := summary(checkpoint_id)) is None else channel in found[1]

    def is_cut(checkpoint_id: str, parent_id: str | None, channel: str) -> bool:
        parent = None if parent_id is None else metadata[parent_id]
        if not skips_history(metadata[checkpoint_id], parent, writers[parent_id or "", channel], channel):
            return False
        # A channel that has the same version on both sides of the gap lost nothing in it.
        own, before = summary(checkpoint_id), ({}, set[str]()) if parent_id is None else summary(parent_id)
        return own is None or before is None or own[0].get(channel) != before[0].get(channel)

    cut = defaultdict[str, set[str]](set)
    for checkpoint_id, parent_id, _ in rows:
        if not parent_id or parent_id in metadata:  # a parent that is missing is damage
            children[parent_id].append(checkpoint_id)
            for channel in channels:
                has_gap = channel in cut[parent_id] or is_cut(checkpoint_id, parent_id or None, channel)
                if has_gap and not is_stored(checkpoint_id, channel):
                    cut[checkpoint_id].add(channel)
    pruned: dict[str, set[str]] = {}
    for checkpoint_id, *_ in reversed(rows):
        for channel in cut[checkpoint_id]:
            later = children[checkpoint_id]
            if any(channel not in cut[child] or channel in pruned.get(child, ()) for child in later):
                pruned.setdefault(checkpoint_id, set()).add(channel)
    return pruned


def checked(
    conn: Connection, address: Address, read: Callable[[], dict[str, ChannelHistory]]
) -> dict[str, ChannelHistory]:
    """The histories that `read` gives, or a refusal if a prune has cut one."""
    try:
        found = read()
    except DamagedDataError:
        _refuse_if_pruned(conn, address)
        raise
    if any(isinstance(history, Doubtful) for history in found.values()):
        _refuse_if_pruned(conn, address, lambda channel: channel in found)
    return found


def _refuse_if_pruned(conn: Connection, address: Address, is_asked: Callable[[str], bool] = bool) -> None:
    if pruned := sorted(filter(is_asked, find(conn, *address[:2]).get(address.checkpoint_id, ()))):
        raise PrunedError(
            f"The history of channel {pruned[0]!r} at {address} was pruned. The checkpoint stays only because later "
            "ones are read from it, and the thread is not damaged. Read a later checkpoint."
        ) from None
