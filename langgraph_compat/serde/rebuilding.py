"""Rebuilding an object as it was stored, or noticing that this cannot be done.

LangGraph's serializer raises nothing for a class that has moved, is blocked, or has other fields. It returns plain
data, or an object without the value, and the next turn would store that for good.
"""

import dataclasses
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, get_args

import ormsgpack
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from langgraph_compat.serde import lost_fields, upstream
from langgraph_compat.wire.values import Code

_unpack = partial(ormsgpack.unpackb, option=ormsgpack.OPT_NON_STR_KEYS)


class StrictRead:
    """What the ext hook found during one read. ormsgpack would hide an error that the hook raised."""

    def __init__(self) -> None:
        # Each class that was not rebuilt, with the reason.
        self.failures: list[tuple[str, str]] = []
        # How many objects were built here, since LangGraph could not.
        self.repairs = 0
        self.classes: dict[tuple[str, str], type | None] = {}


current: ContextVar[StrictRead | None] = ContextVar("strict_read", default=None)


class _CheckedHook:
    """LangGraph's ext hook, which is checked during a strict read and unchanged at other times."""

    def __init__(self, serde: JsonPlusSerializer) -> None:
        self._hook, self._allowed = upstream.ext_hook_of(serde), upstream.allowlist_of(serde)

    def __call__(self, code: int, data: bytes) -> Any:
        if (read := current.get()) is None:
            return self._hook(code, data)
        if code == Code.DELTA_SNAPSHOT and upstream.DeltaSnapshot is not None:
            return upstream.DeltaSnapshot(_unpack(data, ext_hook=self))
        built = self._hook(code, data)
        if code > Code.PYDANTIC_V2:
            if built is None:
                name = "numpy.ndarray" if code == Code.NUMPY else f"msgpack extension {code}"
                read.failures.append((name, "the package that reads it is missing or too old"))
            return built
        # LangGraph's hook calls itself for inner objects, so they are built once more here, to be checked.
        repairs = read.repairs
        module, name, stored, *_ = _unpack(data, ext_hook=self)
        is_built = built is not None and (type(built) is not type(stored) or type(built).__name__ == name)
        lost = list(lost_fields.differences(built, stored)) if is_built and code >= Code.PYDANTIC_V1 else []
        if not is_built or lost or read.repairs > repairs or _has_aliases(type(built)):
            with suppress(Exception):  # what is then wrong is reported below
                built = _construct(type(built) if is_built else self._class(read, module, name), code, stored)
                is_built, read.repairs = True, read.repairs + 1
                lost = list(lost_fields.differences(built, stored)) if code >= Code.PYDANTIC_V1 else []
        if not is_built:
            read.failures.append((f"{module}.{name}", "it is not importable by that name, is blocked, or has changed"))
        read.failures += lost
        return built

    def _class(self, read: StrictRead, module: str, name: str) -> type | None:
        if (module, name) not in read.classes and (self._allowed is True or (module, name) in self._allowed):
            read.classes[module, name] = getattr(sys.modules[module], name, None) or _inner_class(module, name)
        return read.classes.get((module, name))


def check_hooks_of(serde: object, depth: int = 3) -> None:
    """Give the check to LangGraph's serializer, also inside an application's wrapper. An own ext hook is left alone."""
    if isinstance(serde, JsonPlusSerializer):
        if not (upstream.has_own_ext_hook(serde) or isinstance(upstream.ext_hook_of(serde), _CheckedHook)):
            upstream.set_ext_hook(serde, _CheckedHook(serde))
    elif depth and hasattr(serde, "loads_typed"):
        for part in list(getattr(serde, "__dict__", {}).values()):
            check_hooks_of(part, depth - 1)


def _inner_class(module: str, name: str) -> type | None:
    """A class that no import finds: one defined in a function or a class, or a generic model. The latest counts."""
    found, unvisited, seen = [], [object], set[int]()
    while unvisited:
        subclasses = [cls for cls in type.__subclasses__(unvisited.pop()) if id(cls) not in seen]
        seen.update(map(id, subclasses))
        unvisited += subclasses
        found += [cls for cls in subclasses if cls.__name__ == name and cls.__module__ == module]
    if not (found := [cls for cls in found if cls.__qualname__ != name or "[" in name]):
        return None
    # Only the last part of a name is stored, so `Order.Status` cannot be told from `Refund.Status`.
    function = found[-1].__qualname__.rpartition("<locals>")[0]
    rivals = {cls.__qualname__ for cls in found if cls.__qualname__.rpartition("<locals>")[0] == function}
    return found[-1] if len(rivals) == 1 else None


def _construct(cls: Any, code: int, stored: Any) -> Any:
    """Unlike LangGraph, it takes root and strict models, sets of tuples, and fields with an alias or no `init`."""
    if issubclass(cls, BaseModel):
        return cls.model_validate(stored, by_name=True, strict=False)
    if issubclass(cls, set | frozenset):
        return cls(_hashable(stored))
    if issubclass(cls, datetime):
        return cls.fromisoformat(stored)
    if code == Code.SINGLE_ARG:
        return cls(stored)
    if code == Code.POSITIONAL:
        return cls(*stored)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    if fields and all(field.name in stored for field in fields):  # any other stored field was removed, not renamed
        stored = {field.name: stored[field.name] for field in fields}
    later = {field.name for field in fields if not field.init}
    built = cls(**{name: value for name, value in stored.items() if name not in later})
    for name in stored.keys() & later:
        object.__setattr__(built, name, stored[name])
    return built


def _hashable(value: Any) -> Any:
    """A tuple is stored as a list, which no set can have held."""
    return tuple(map(_hashable, value)) if type(value) is list else value


def _mentions_aliases(annotation: Any, outer: tuple[type, ...] = ()) -> bool:
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return any(_mentions_aliases(part, outer) for part in get_args(annotation))
    fields = () if annotation in outer else annotation.model_fields.values()
    return any(field.validation_alias or _mentions_aliases(field.annotation, (*outer, annotation)) for field in fields)


_has_aliases: Callable[[Any], bool] = lru_cache(maxsize=1024)(_mentions_aliases)
