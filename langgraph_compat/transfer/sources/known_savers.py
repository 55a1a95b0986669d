"""What LangGraph's contract does not give, asked of the savers whose storage is known.

A `CheckpointTuple` has no task paths or write indices, and listing threads through the contract decodes every
checkpoint. Each answer here is optional: None means that the caller must make do with the contract.
"""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from langgraph_compat.serde import upstream
from langgraph_compat.transfer.sources.calling import Caller
from langgraph_compat.wire.records import Address

T = TypeVar("T")
logger = logging.getLogger("langgraph_compat")

_PACKAGES = "langgraph.checkpoint."
_APART_FROM_LISTING = re.compile(r"__\w+__|_abc_impl|_cursor|a?(setup|put\w*|get\w*|delete\w*|prune|copy_thread)")
# What the Redis saver stores in place of empty text.
_REDIS_EMPTY = ("__empty__", "00000000-0000-0000-0000-000000000000")


class Position(NamedTuple):
    """Where one pending write is stored."""

    checkpoint_ns: str
    checkpoint_id: str
    task_id: str
    channel: str
    idx: int
    task_path: str


def is_published(thing: object) -> bool:
    """Whether its class is one of a LangGraph saver package, and not the application's subclass."""
    return type(thing).__module__.startswith(_PACKAGES)


def _lists_as_published(saver: object) -> bool:
    """Whether its class is a published one, or a subclass that replaces nothing that `list` may rely on."""
    classes = type(saver).__mro__
    published = next((cls for cls in classes if cls.__module__.startswith(_PACKAGES)), object)
    replaced = (name for cls in classes[: classes.index(published)] for name in vars(cls) if hasattr(published, name))
    return all(map(_APART_FROM_LISTING.fullmatch, replaced))


def package_of(saver: object) -> str:
    modules = (cls.__module__ for cls in type(saver).__mro__)
    return next((name.split(".")[2] for name in modules if name.startswith(_PACKAGES)), "")


def thread_ids(caller: Caller) -> list[Any] | None:
    """The ids in the saver's storage. None for a subclass whose `list` may hide or rename threads.

    Through the contract, the Postgres and MySQL savers would fetch their whole database at once.
    """

    def ask() -> list[Any] | None:
        match package_of(saver := caller.saver):
            case "memory":
                return [thread for thread, spaces in list(saver.storage.items()) if any(spaces.values())]
            case "mongodb":
                groups = saver.checkpoint_collection.aggregate([{"$group": {"_id": "$thread_id"}}])
                return [group["_id"] for group in groups]
            case "sqlite" | "postgres" | "mysql":
                return [row[0] for row in _rows(caller, "SELECT DISTINCT thread_id FROM checkpoints", ())]
        return None

    return _optional(ask) if _lists_as_published(caller.saver) else None


def addresses(caller: Caller) -> list[Address] | None:
    """Every checkpoint in Redis, by its keys. Its search stops at 10,000 or at a timeout, and reports neither."""
    saver = caller.saver

    def ask() -> list[Address]:
        client, prefix = saver.checkpoints_index.client, saver.checkpoints_index.schema.index.prefix.rstrip(":")
        fields = "thread_id", "checkpoint_ns", "checkpoint_id"
        paths = [f"$.{name}" for name in fields]

        async def fetch() -> list[Any]:
            return [await client.json().get(key, *paths) async for key in client.scan_iter(f"{prefix}:*", 1000)]

        if caller.is_async:
            found = caller.wait(fetch)
        else:
            found = [client.json().get(key, *paths) for key in client.scan_iter(f"{prefix}:*", 1000)]
        rows = ([document[path][0] for path in paths] for document in found if document)
        return [Address(*("" if part in _REDIS_EMPTY else part for part in row)) for row in rows]

    return _optional(ask) if is_published(saver) and package_of(saver) == "redis" else None


def positions(caller: Caller, thread_id: Any) -> list[Position] | None:
    def ask() -> list[Position] | None:
        select = f"SELECT {', '.join(Position._fields)} FROM"
        rows: Sequence[Sequence[Any]]
        match package_of(saver := caller.saver):
            case "memory":
                rows = [
                    (namespace, checkpoint_id, task_id, write[1], idx, write[3])
                    for namespace, checkpoints in list(saver.storage.get(thread_id, {}).items())
                    for checkpoint_id in list(checkpoints)
                    for (task_id, idx), write in list(
                        saver.writes.get((thread_id, namespace, checkpoint_id), {}).items()
                    )
                ]
            case "mongodb":
                found = saver.writes_collection.find({"thread_id": thread_id}, list(Position._fields))
                rows = [[write[name] for name in Position._fields] for write in found]
            case "sqlite":
                rows = _rows(caller, f"{select} writes WHERE thread_id = ?", (thread_id,))
            case "postgres" | "mysql":
                rows = _rows(caller, f"{select} checkpoint_writes WHERE thread_id = %s", (thread_id,))
            case _:
                return None
        return [Position(*row) for row in rows]

    return _optional(ask)


def _optional(ask: Callable[[], T | None]) -> T | None:
    try:
        return ask()
    except Exception as error:  # another release stores it otherwise; a real fault shows again through the contract
        logger.info("Reading a saver's storage failed with %s; using its methods alone", type(error).__name__)
        return None


def _rows(caller: Caller, text: str, args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Run a query through the saver's own cursor, which takes the saver's lock."""
    saver = caller.saver
    is_sqlite = package_of(saver) == "sqlite"

    async def fetch() -> Any:
        if is_sqlite:
            async with saver.lock:
                return await saver.conn.execute_fetchall(text, args)
        async with upstream.cursor_of(saver) as cursor:
            await cursor.execute(text, args)
            return await cursor.fetchall()

    if caller.is_async:
        rows = caller.wait(fetch)
    else:
        with saver.cursor(transaction=False) if is_sqlite else upstream.cursor_of(saver) as cursor:
            cursor.execute(text, args)
            rows = cursor.fetchall()
    return [tuple(row.values() if isinstance(row, dict) else row) for row in rows]
