"""The stored fields that a rebuilt Pydantic model lacks. Pydantic ignores an unknown field, and LangGraph an error."""

import dataclasses
from collections.abc import Container, Iterator
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, RootModel

from langgraph_compat.serde import upstream
from langgraph_compat.wire.primitives import PRIMITIVES

_CONTAINERS = (dict, list)


def _fields_of(cls: type) -> dict[str, Any] | None:
    """A Pydantic model's fields, in either version of Pydantic."""
    if issubclass(cls, BaseModel):
        return cls.model_fields
    return getattr(cls, "__fields__", None) if hasattr(cls, "__fields_set__") else None


@lru_cache(maxsize=1024)
def _stored_fields(cls: type) -> tuple[set[str], list[tuple[str, Any]]] | None:
    """The names of the fields that a model stores, and the types of those that can hold an object."""
    if (fields := _fields_of(cls)) is None:
        return None
    names = {name for name, field in fields.items() if not getattr(field, "exclude", False)}
    return names, [(name, fields[name].annotation) for name in names if fields[name].annotation not in PRIMITIVES]


def _is_unbuilt(value: Any, annotation: Any) -> bool:
    """Whether a dict stands where a field's type allows only an object. Of a container, one item tells."""
    if not _holds_dict(value):
        return False
    origin, parts = get_origin(annotation), [part for part in get_args(annotation) if part is not type(None)]
    if origin in (Union, UnionType):
        return all(_is_unbuilt(value, part) for part in parts)
    if origin is Annotated:
        return _is_unbuilt(value, parts[0])
    if parts and value and isinstance(value, list | dict):
        item, kind = (value[0], parts[0]) if isinstance(value, list) else (next(iter(value.values())), parts[-1])
        return _is_unbuilt(item, kind)
    is_class = isinstance(annotation, type) and (
        _fields_of(annotation) is not None or dataclasses.is_dataclass(annotation)
    )
    return is_class and type(value) is dict


def _holds_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and _holds_dict(value[0]))


def differences(built: Any, stored: Any) -> Iterator[tuple[str, str]]:
    """Pydantic stores inner models as dicts, so they are compared along with the outer one."""
    while isinstance(built, RootModel):  # it is stored as its root alone
        built = built.root
    if isinstance(built, (list, tuple)) and isinstance(stored, list):
        for item, held in zip(built, stored, strict=False):
            if isinstance(held, _CONTAINERS):
                yield from differences(item, held)
        return
    if not isinstance(stored, dict):
        return
    values = built if isinstance(built, dict) else getattr(built, "__dict__", {})
    if values is not built and (reason := _lost_field(built, stored)):
        yield f"{type(built).__module__}.{type(built).__name__}", reason
    for name, held in stored.items():
        if isinstance(held, _CONTAINERS) and name in values:
            yield from differences(values[name], held)


def _lost_field(built: Any, stored: dict[str, Any]) -> str | None:
    cls: type = type(built)
    if (fields := _stored_fields(cls)) is None:
        names = {field.name for field in dataclasses.fields(built)} if dataclasses.is_dataclass(built) else set()
        return _renamed_field(stored, names, names & stored.keys(), ())
    values, (expected, annotations) = vars(built), fields
    if not values.keys() >= expected:
        return f"its field {min(expected.difference(values))!r} has no stored value"
    for name, annotation in annotations:
        if _is_unbuilt(values[name], annotation):
            return f"the stored data no longer validates, so its field {name!r} would hold a dict"
    if stored.keys() == expected:
        return None
    if isinstance(built, BaseModel):
        # A model's own serializer can add keys that no field has.
        computed = built.model_dump(warnings=False) if upstream.hook_names(cls) else type(built).model_computed_fields
        return _renamed_field(stored, expected, built.model_fields_set, computed)
    return _renamed_field(stored, expected, built.__fields_set__, ())


def _renamed_field(stored: dict[str, Any], expected: set[str], given: set[str], computed: Container[str]) -> str | None:
    """A value that nothing took, beside a field that fell to its default, is a rename. Either alone is harmless."""
    dropped = [name for name, held in stored.items() if held is not None and name not in given and name not in computed]
    if len(dropped) > len(given.difference(stored)) and (unset := sorted(expected - given)):
        return f"its stored field {dropped[0]!r} would be dropped, and {unset[0]!r} would fall to its default"
    return None
