"""Refusals that keep a checkpoint with no stored parent from taking the place of a conversation."""

from langchain_core.runnables import RunnableConfig

from langgraph_compat.backends.changes import Put
from langgraph_compat.db import claims
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import RefusedError, ThreadBusyError
from langgraph_compat.serde import upstream
from langgraph_compat.serde.arguments import is_run, parents_in, place_of
from langgraph_compat.wire import ids
from langgraph_compat.wire.records import DELTA_COUNTERS, STUB, Address, Metadata, Query, updates_in


def _has(conn: Connection, query: Query) -> bool:
    return bool(conn.backend.find(query, None, 1)[0])


def _unknown_start(address: Address) -> RefusedError:
    return RefusedError(
        f"There is no {address}: it was deleted or pruned, or never existed. Starting from it would replace the "
        "thread's state with an empty one. Leave out checkpoint_id to go on from the latest checkpoint."
    )


def check_start(db: Database, config: RunnableConfig) -> None:
    """Call it when `config` finds nothing, which a run takes for a new thread."""
    thread_id, namespace, checkpoint_id = place_of(config)
    if checkpoint_id is None or not is_run(config):
        return
    if upstream.TASK_ID_KEY in config["configurable"]:
        # A subgraph is sent to a checkpoint through this map. Any other caller is code in a node.
        replaces_state = bool(namespace) and parents_in(config).get(namespace) == checkpoint_id
    else:
        replaces_state = db.read(lambda conn: _has(conn, Query(thread_id, namespace)))
    if replaces_state:
        raise _unknown_start(Address(thread_id, namespace, checkpoint_id))


def _starts_empty(metadata: Metadata) -> bool:
    """Whether LangGraph may have made this checkpoint as a thread's first."""
    return (metadata.get("source"), metadata.get("step")) in (("input", -1), ("update", 0))


def checks_parent(put: Put) -> bool:
    """A run stores its checkpoints in order, so only the one that it starts from can be made up."""
    return put.parent_id is not None and (not put.is_run or _starts_empty(put.metadata))


def needs_parent(put: Put) -> bool:
    """Whether it has a DeltaChannel. Even a snapshot counts: if the thread was just deleted, so were early writes."""
    values = put.checkpoint["channel_values"].values()
    has_deltas = bool(put.metadata.get(DELTA_COUNTERS)) or upstream.DeltaSnapshot in map(type, values)
    return has_deltas and put.parent_id is not None


def lacks_ancestors(put: Put) -> bool:
    """Whether it names no parent although a DeltaChannel is built from one."""
    counters, values = put.metadata.get(DELTA_COUNTERS), put.checkpoint["channel_values"]
    if put.parent_id is not None or not isinstance(counters, dict):
        return False
    return any(channel not in values and updates_in(put.metadata, channel) for channel in counters)


def must_be_read_first(put: Put) -> bool:
    """A script's put with no new version is an edit: any value may have changed, and the id may be stored."""
    is_edit = not (put.is_run or put.new_versions) and bool(put.checkpoint["channel_versions"])
    return (
        is_edit
        or put.must_be_latest
        or (lacks_ancestors(put) if put.parent_id is None else _starts_empty(put.metadata))
    )


def parent_is_gone(address: Address) -> RefusedError:
    return RefusedError(
        f"The parent of {address} was deleted or pruned during the run, and a DeltaChannel or a transcript "
        "builds on it. The checkpoint was not stored; start the run again from the thread's latest checkpoint."
    )


def check_latest(conn: Connection, put: Put) -> None:
    """For a root checkpoint of a run, whose thread another program may have deleted or gone on with."""
    [(latest,)] = conn.run(claims.head, thread=put.address.thread_id)
    if latest is None and put.needs_thread:
        raise claims.lost(put.address.thread_id)
    if put.must_be_latest and latest not in (None, put.parent_id, put.address.checkpoint_id):
        raise ThreadBusyError(
            f"Another run has gone on with thread {put.address.thread_id!r}, and this one would hide its work, so it "
            "stores nothing more. Send the input again."
        )


def check_parent(conn: Connection, address: Address, parent_id: str, metadata: Metadata) -> None:
    """A parent may be missing for the oldest checkpoint, and for work that was under way during a prune."""
    place = address[:2]
    parent = conn.backend.load_unchecked([Address(*place, parent_id)])
    if parent and STUB in parent[0].metadata and _starts_empty(metadata):
        raise _unknown_start(parent[0].address)  # it reads as deleted, although its row is there
    if parent or _has(conn, Query(*address)):
        return
    if not _has(conn, Query(*place, before=address.checkpoint_id)):
        return
    if _starts_empty(metadata):
        raise _unknown_start(Address(*place, parent_id))
    if ids.time_of(parent_id) is None or _has(conn, Query(*place, before=parent_id)):
        raise RefusedError(
            f"The parent of {address}, {parent_id!r}, is not stored, so the thread's history would have a gap. "
            "Store parents before their children, or leave checkpoint_id out of the config."
        )
