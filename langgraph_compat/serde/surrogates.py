"""Lone surrogates, for which LangGraph's serializer would store "?" with no error."""

import re
from collections import deque
from pathlib import PurePath
from typing import Any

import ormsgpack
from pydantic import BaseModel

from langgraph_compat.serde import upstream

_OPTION = ormsgpack.OPT_NON_STR_KEYS | ormsgpack.OPT_PASSTHROUGH_DATACLASS | ormsgpack.OPT_PASSTHROUGH_DATETIME


def _parts(obj: Any) -> Any:
    """What a serializer may store of an object. An exception is stored as its `repr`, which escapes a surrogate."""
    if isinstance(obj, set | frozenset | deque | tuple):
        return list(obj)
    if isinstance(obj, PurePath):
        return str(obj)
    if isinstance(obj, re.Pattern):
        return obj.pattern
    if isinstance(obj, BaseException):
        return None
    if isinstance(obj, BaseModel):
        return vars(obj), upstream.extra_fields(obj)
    slots = (name for cls in type(obj).__mro__ for name in vars(cls).get("__slots__", ()))
    return [getattr(obj, name, None) for name in slots if name[:2] != "__"], getattr(obj, "__dict__", None)


def are_in(value: Any) -> bool:
    """ormsgpack walks the value in C, and stops at the first text that is not valid Unicode."""
    try:
        ormsgpack.packb(value, _parts, _OPTION)
    except ormsgpack.MsgpackEncodeError as error:
        return "surrogate" in str(error)
    return False
