"""The private names of LangGraph and Pydantic that this library uses, but for the loop's in `runs/pregel.py`.

A test fails when one moves. The oldest supported release lacks the classes of DeltaChannels and transcripts. They are
None there, and no caller hands us one. Names that are stored in rows, such as `__pregel_tasks`, are part of the format
and are in `wire`.
"""

from collections.abc import Callable, Container, Mapping
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import ormsgpack
from langgraph.checkpoint.serde import jsonplus, types
from pydantic import BaseModel

ExtHook: TypeAlias = Callable[[int, bytes], Any]

if TYPE_CHECKING:
    Transcript: TypeAlias = types._Transcript
    TranscriptRef: TypeAlias = types._TranscriptRef
else:
    Transcript = getattr(types, "_Transcript", None)
    TranscriptRef = getattr(types, "_TranscriptRef", None)
TranscriptEntry: Any = getattr(types, "_TranscriptEntry", None)
TranscriptWrite: Any = getattr(types, "_TranscriptWrite", None)
DeltaSnapshot: Any = getattr(types, "_DeltaSnapshot", None)

# Keys of `config["configurable"]` that only a running graph sets.
RUNTIME_KEY = "__pregel_runtime"
TASK_ID_KEY = "__pregel_task_id"
RESUMING_KEY = "__pregel_resuming"
# Agent Server sets this one, and LangGraph then refuses an unknown interrupt id with an error of its own.
STRICT_RESUME_KEY = "__pregel_strict_resume"
DURABILITY_KEY = "__pregel_durability"


def is_task_function(value: object) -> bool:
    """Whether `@task` made it. By name, since the saver needs only langgraph-checkpoint."""
    return type(value).__name__ == "_TaskFunction"


def cursor_of(saver: Any) -> Any:
    """A context manager, sync or async, for a cursor of the official Postgres saver or of its MySQL port."""
    return saver._cursor()


def packed_object(obj: Any) -> Any:
    """The `default` that LangGraph's serializer gives to ormsgpack. Applications patch it."""
    return jsonplus._msgpack_default(obj)


def packing_option() -> int:
    """LangGraph's own, except that a lone surrogate raises."""
    return jsonplus._option & ~ormsgpack.OPT_REPLACE_SURROGATES


def default_ext_hook() -> ExtHook:
    return jsonplus._msgpack_ext_hook


def ext_hook_of(serde: jsonplus.JsonPlusSerializer) -> ExtHook:
    """The msgpack hook that applies the serializer's allowlist."""
    return serde._unpack_ext_hook


def allowlist_of(serde: jsonplus.JsonPlusSerializer) -> Literal[True] | Container[tuple[str, str]]:
    """The classes that it may build beside LangGraph's own. The oldest supported release allows all."""
    return getattr(serde, "_allowed_msgpack_modules", True) or ()


def set_ext_hook(serde: jsonplus.JsonPlusSerializer, hook: ExtHook) -> None:
    serde._custom_unpack_ext_hook = False  # releases that lack this tell an own hook by its identity
    serde._unpack_ext_hook = hook


def has_own_ext_hook(serde: jsonplus.JsonPlusSerializer) -> bool:
    return bool(getattr(serde, "_custom_unpack_ext_hook", ext_hook_of(serde) is not default_ext_hook()))


extra_fields: Callable[[BaseModel], Mapping[str, Any] | None] = attrgetter("__pydantic_extra__")


@cache
def slot_setters() -> list[Callable[[BaseModel, Any], None]]:
    """For a model's fields, the names given, its extra fields and its private ones, as `model_construct` sets them."""
    slots = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
    return [vars(BaseModel)[slot].__set__ for slot in slots]


def hook_names(model: type[BaseModel]) -> set[str]:
    """The validators and serializers that a class declares."""
    hooks = model.__pydantic_decorators__
    return {*hooks.model_validators, *hooks.field_validators, *hooks.field_serializers, *hooks.model_serializers}
