"""What callers pass, checked and put in the form in which it is stored."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointMetadata, get_checkpoint_metadata

from langgraph_compat._json import orjson
from langgraph_compat.errors import InvalidInputError, RefusedError, SerializationError
from langgraph_compat.serde import upstream
from langgraph_compat.wire import secrets
from langgraph_compat.wire.ids import time_of
from langgraph_compat.wire.postgres_document import survives_jsonb
from langgraph_compat.wire.records import Address, Metadata, Query
from langgraph_compat.wire.sqlite_document import has_field_types

_MAPPINGS = dict, Mapping  # the first is quicker to test


def identifier(value: Any, what: str) -> str:
    if type(value) is str and value.isascii() and "\0" not in value:
        return value
    if type(value) is not str:
        if not isinstance(value, str | int | UUID) or isinstance(value, bool):
            given = "missing" if value is None else f"a {type(value).__name__}"
            raise InvalidInputError(f"The {what} is {given}. Give a string, an int or a UUID.")
        value = str.__str__(value) if isinstance(value, str) else str(value)
    if not survives_jsonb(value):
        raise InvalidInputError(f"The {what} holds a NUL or a lone surrogate, which databases reject. Remove it.")
    return str(value)


def identifiers(values: Iterable[Any], what: str) -> list[str]:
    if isinstance(values, str | bytes):
        raise InvalidInputError(f"Expected a list of {what}s, not a string. Put it in a list.")
    return list(dict.fromkeys(identifier(value, what) for value in values))


def place_of(config: RunnableConfig) -> tuple[str, str, str | None]:
    """The thread, the namespace and, if the config names one, the checkpoint."""
    given = (config or {}).get("configurable") or {}
    thread_id, namespace, checkpoint_id = given.get("thread_id"), given.get("checkpoint_ns"), given.get("checkpoint_id")
    return (
        identifier(thread_id, "thread_id in config['configurable']"),
        identifier(namespace, "checkpoint_ns") if namespace else "",
        identifier(checkpoint_id, "checkpoint_id") if checkpoint_id else None,
    )


def address_of(config: RunnableConfig) -> Address:
    thread_id, namespace, checkpoint_id = place_of(config)
    return Address(thread_id, namespace, checkpoint_id or identifier(None, "checkpoint_id"))


def config_of(thread_id: Any, namespace: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}


def query_of(config: RunnableConfig | None, wanted: Mapping[str, Any] | None, before: RunnableConfig | None) -> Query:
    query = Query()
    if config:
        thread_id, namespace, checkpoint_id = place_of(config)
        names_namespace = config["configurable"].get("checkpoint_ns") is not None
        query = Query(thread_id, namespace if names_namespace else None, checkpoint_id)
    return query._replace(
        before=None if before is None else _id_in(before), metadata=as_json(wanted) if wanted else None
    )


def _id_in(before: Any) -> str:
    match before:
        case {"configurable": {"checkpoint_id": given}} if given:
            return identifier(given, "checkpoint_id in `before`")
    raise InvalidInputError(
        "`before` names no checkpoint. Give the `config` of the last checkpoint that was listed, or "
        "{'configurable': {'checkpoint_id': ...}}; for the first page, give None."
    )


def limit_of(limit: Any) -> int | None:
    """A whole number in any spelling, such as the "2" of a query string."""
    if limit is None:
        return None
    with suppress(TypeError, ValueError, ArithmeticError):
        number = float(limit)
        if number >= 0 and number.is_integer():
            return int(number)
    raise InvalidInputError(f"`limit` is {limit!r}. Give a whole number of at least 0.")


def check_checkpoint(checkpoint: Mapping[str, Any], address: Address) -> None:
    """Refuse what a read would call damage."""
    values = checkpoint.get("channel_values")
    if not (isinstance(values, _MAPPINGS) and isinstance(checkpoint.get("channel_versions"), _MAPPINGS)):
        raise InvalidInputError(f"{address} lacks channel_values or channel_versions. Give each as a dict.")
    if not (has_field_types(checkpoint) and all(map(isinstance, (*checkpoint, *values), repeat(str)))):
        raise InvalidInputError(
            f"{address} does not have a checkpoint's shape. Give `v` as an int, `versions_seen` as a dict of "
            "dicts, and the name of each field and channel as a string."
        )


def is_run(config: RunnableConfig | None) -> bool:
    """Whether a running graph calls, as opposed to `get_state`, `update_state` or a script."""
    given = (config and config.get("configurable")) or ()
    return upstream.RUNTIME_KEY in given or upstream.TASK_ID_KEY in given


def is_root_run(config: RunnableConfig) -> bool:
    """Whether the outermost graph of a run calls, as opposed to a subgraph or code in a node."""
    given = (config and config.get("configurable")) or {}
    return upstream.RUNTIME_KEY in given and upstream.TASK_ID_KEY not in given and not given.get("checkpoint_ns")


def parents_in(config: RunnableConfig | None) -> Mapping[str, str]:
    return (config or {}).get("configurable", {}).get("checkpoint_map") or {}


def at_least(minimum: float, value: Any, name: str, kind: Any = int | float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not value >= minimum:
        number = "whole number" if kind is int else "number"
        raise InvalidInputError(f"`{name}` is {value!r}. Give a {number} of at least {minimum}.")


def stored_metadata(
    config: RunnableConfig, metadata: CheckpointMetadata, excluded: Collection[str], kept: Collection[str]
) -> Metadata:
    """LangGraph's metadata with the config's scalar keys added, as the official savers store it, but no secret."""
    merged: Any = get_checkpoint_metadata(config, metadata)
    for given in config.get("metadata"), config.get("configurable"):
        # LangGraph drops a UUID, and a thread whose user has one for an id would then be nobody's.
        if given and any(map(isinstance, given.values(), repeat(UUID))):
            texts = {key: str(value) for key, value in given.items() if isinstance(value, UUID)}
            merged = get_checkpoint_metadata({"metadata": texts}, merged)
    for key in excluded:
        merged.pop(key, None)
    return secrets.masked(as_json(merged), kept)


def as_json(metadata: Mapping[str, Any]) -> Metadata:
    """Metadata or a filter as JSON that both databases store, and compare, alike."""
    with suppress(TypeError):  # the usual metadata needs no walk
        if b"\\u0000" not in (text := orjson.dumps(metadata)):
            return orjson.loads(text)  # type: ignore[no-any-return]
    result = {}
    for key, value in metadata.items():
        try:
            result[_key(key)] = _json(value)
        except UnicodeEncodeError:
            raise SerializationError(
                f"The metadata key {key!r} holds a lone surrogate, which databases reject. Escape it, or name the "
                "key in `exclude_metadata`."
            ) from None
        except (TypeError, RecursionError) as error:
            raise SerializationError(
                f"The metadata key {key!r} holds something that is not JSON ({error}). Store JSON values only."
            ) from None
    return result


def metadata_argument(given: Mapping[str, Any] | None) -> Metadata:
    if not isinstance(given, Mapping | None):
        raise InvalidInputError(f"`metadata` is a {type(given).__name__}. Give a dict, such as {{'user_id': '42'}}.")
    return as_json(given or {})


def _key(key: Any) -> str:
    plain = _json(key)
    return plain if isinstance(plain, str) else orjson.dumps(plain).decode()


def _json(value: Any) -> Any:
    kind = type(value)
    if kind is str:
        # The official savers remove a NUL too. Encoding raises for a lone surrogate.
        return value if survives_jsonb(value) else value.replace("\0", "").encode().decode()
    if value is None or kind is int or kind is bool:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {_key(key): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    return _json(orjson.loads(orjson.dumps(value)))  # enums, UUIDs, dates and subclasses


logger = logging.getLogger("langgraph_compat")

LONGEST_WAIT = 2.0


def clock_skew_delay(checkpoint_id: str) -> float:
    """How long until this machine's ids sort after one that a slightly faster clock made."""
    lead = (time_of(checkpoint_id) or 0) - time.time()
    return lead + 0.001 if 0 < lead <= LONGEST_WAIT else 0


def check_order(address: Address, parent_id: str | None) -> None:
    if parent_id is None or address.checkpoint_id >= parent_id:
        return
    made, parent_made = time_of(address.checkpoint_id), time_of(parent_id)
    problem = f"The id of {address} sorts before its parent's, {parent_id!r}, so it would never be read as the latest"
    if made is None or parent_made is None:
        fix = "Nothing was stored. Give each checkpoint an id that sorts after its parent's, as LangGraph's uuid6 does."
    else:
        fix = f"Its writer's clock is at least {parent_made - made:.1f} s ahead: synchronize the clocks."
    message = f"{problem}. {fix}"
    logger.error("%s", message)  # LangGraph can swallow an error from a subgraph's put
    raise RefusedError(message)
