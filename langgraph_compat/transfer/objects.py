"""Stored objects under new names for their classes and fields. No class is imported or built."""

import dataclasses
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import RootModel

from langgraph_compat.errors import RefusedError
from langgraph_compat.transfer.renames import Renames
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.losses import TranslationReport
from langgraph_compat.wire.records import (
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Serialized,
    ThreadItem,
    TranscriptEntry,
    with_values,
)
from langgraph_compat.wire.values import Code, Ext, Pairs


def unreadable(thread_id: str, value: Serialized) -> RefusedError:
    return RefusedError(
        f"Thread {thread_id!r} cannot be renamed: its names are inside values stored as {value.tag!r}. If "
        "they are encrypted, give both ends as savers with the key, or pass --rekey. If they are pickled or in a "
        "custom format, give the source as a saver with that `serde`, and the target as one with LangGraph's own."
    )


def _path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


class ObjectRenamer:
    """Renames the objects of one thread, and notes in `report` which of the names it has."""

    def __init__(self, thread_id: str, renames: Renames, report: TranslationReport) -> None:
        self._thread_id, self._renames, self._report = thread_id, renames, report
        # Most values repeat the checkpoint before.
        self._value = lru_cache(64)(self._renamed_value)

    def item(self, item: ThreadItem) -> ThreadItem:
        if isinstance(item, TranscriptEntry):
            return item._replace(value=self._value(item.value))
        if isinstance(item, LooseWrites):
            return replace(item, writes=tuple(write._replace(value=self._value(write.value)) for write in item.writes))
        if not isinstance(item, CheckpointRecord):
            return item
        if isinstance(checkpoint := sqlite_document.split(item.checkpoint), Serialized):
            raise unreadable(self._thread_id, checkpoint)
        # Before format 4, the Sends are among a checkpoint's fields.
        opened = replace(item, checkpoint=Checkpoint(self._walk(checkpoint.fields), checkpoint.channel_values))
        renamed = with_values(opened, lambda _, value: self._value(value))
        return item if renamed == replace(item, checkpoint=checkpoint) else renamed

    def _renamed_value(self, value: Serialized) -> Serialized:
        if not codec.is_readable(value.tag):
            raise unreadable(self._thread_id, value)
        # Bytes are compared, since NaN equals nothing.
        before = codec.dump(value.tag, loaded := codec.load(value))
        if (after := codec.dump(value.tag, self._walk(loaded))) == before:
            return value
        self._report.is_renamed = True
        return after

    def _walk(self, value: Any) -> Any:
        match value:
            case Ext(code, [str(module), str(name), content, *rest]) if value.class_path:
                path, content = self._object(f"{module}.{name}", content, code >= Code.KEYWORD)
                return (
                    Ext(code, [*path.rsplit(".", 1), content, *rest])
                    if path
                    else Ext(code, [module, name, content, *rest])
                )
            case {"lc": 2, "type": "constructor", "id": [str(), *_, str()] as parts}:  # the JSON of old releases
                path, content = self._object(".".join(map(str, parts)), value.get("kwargs"), True)
                changed = {"id": path.split(".") if path else parts, "kwargs": content}
                return {key: changed[key] if key in changed else self._walk(item) for key, item in value.items()}
            case Ext(code, payload):
                return Ext(code, self._walk(payload))
            case Pairs(items):
                return Pairs([(self._walk(key), self._walk(item)) for key, item in items])
            case dict():
                return {key: self._walk(item) for key, item in value.items()}
            case list():
                return list(map(self._walk, value))
        return value

    def _object(self, path: str, content: Any, has_fields: bool) -> tuple[str | None, Any]:
        """The class's new path, if it has one, and the object's content."""
        if new := self._renames.classes.get(path):
            self._report.used_renames.add(("classes", path))
        content = self._walk(content)
        if not (has_fields and self._renames.fields):
            return new, content
        module, _, name = (new or path).rpartition(".")
        return new, self._fields(content, new or path, getattr(sys.modules.get(module), "__dict__", {}).get(name))

    def _fields(self, fields: Any, path: str, cls: Any) -> Any:
        """Pydantic stores an inner model as a bare dict. The outer class, if it is imported, tells whose that is."""
        for owner in dict.fromkeys([path, *map(_path_of, getattr(cls, "__mro__", ()))]):  # fields are inherited
            fields = self._at_paths(fields, owner, self._renames.fields.get(owner, {}), "")
        if isinstance(declared := getattr(cls, "model_fields", None), dict):
            kinds = {name: one.annotation for name, one in declared.items()}
        elif dataclasses.is_dataclass(cls):
            kinds = {one.name: one.type for one in dataclasses.fields(cls)}
        else:
            kinds = getattr(cls, "__annotations__", {})  # a TypedDict
        if isinstance(cls, type) and issubclass(cls, RootModel):  # it is stored as its root alone
            return self._typed(fields, kinds["root"])
        if type(fields) is not dict:
            return fields
        return {name: self._typed(item, kinds.get(name)) for name, item in fields.items()}

    def _typed(self, value: Any, kind: Any) -> Any:
        origin, parts = get_origin(kind), [part for part in get_args(kind) if part not in (type(None), ...)]
        if origin is Annotated or (origin in (Union, UnionType) and len(parts) == 1):
            return self._typed(value, parts[0])
        if origin in (Union, UnionType):  # a dict does not show which of several classes it is
            return value
        if type(value) is list and origin is tuple and len(parts) == len(value):
            return list(map(self._typed, value, parts))
        if type(value) is list and len(parts) == 1:
            return [self._typed(item, parts[0]) for item in value]
        if type(value) is dict and len(parts) == 2:
            return {key: self._typed(item, parts[1]) for key, item in value.items()}
        if type(value) in (dict, list) and isinstance(kind, type):
            return self._fields(value, _path_of(kind), kind)
        return value

    def _at_paths(self, value: Any, path: str, names: Mapping[str, str], prefix: str) -> Any:
        """Rename the keys that `names` has under `prefix`. A path passes through lists, and `*` stands for any key."""
        if not any(old.startswith(prefix) for old in names) or type(value) not in (list, dict):
            return value
        if type(value) is list:
            return [self._at_paths(item, path, names, prefix) for item in value]
        renamed = {}
        for old, item in value.items():
            if (new := names.get(f"{prefix}{old}", old)) != old:
                self._report.used_renames.add(("fields", f"{path}:{prefix}{old}"))
            if new in renamed:
                raise RefusedError(
                    f"Thread {self._thread_id!r} has a {path} in which two fields would be named {new!r}, so it was "
                    "not renamed. Choose another name, or rename the other field too."
                )
            item = self._at_paths(item, path, names, f"{prefix}{old}.")
            renamed[new] = self._at_paths(item, path, names, f"{prefix}*.")
        return renamed
