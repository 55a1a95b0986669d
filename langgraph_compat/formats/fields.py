"""The types of the fields in other runtimes' files, which pydantic checks strictly."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType
from typing import Annotated, Any, NotRequired, TypeAlias, get_args

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from langgraph_compat.formats.validation import FieldError, nanoseconds

# The type of each field of an object. A field whose type allows None may also be absent.
Fields: TypeAlias = Mapping[str, Any]

_CONTAINERS: dict[type, str] = {dict: "an object", list: "a list"}


def _time(text: str) -> str:
    if nanoseconds(text) is None:
        raise ValueError("it must be a time such as 2026-04-14T09:30:00Z")
    return text


Time: Any = Annotated[str, AfterValidator(_time)]
Int32: Any = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64: Any = Annotated[int, Field(ge=-(2**63), lt=2**63)]
UInt64: Any = Annotated[int, Field(ge=0, lt=2**64)]
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def record(fields: Fields) -> Any:
    """The type of an object with these fields, and any others. Make each once, since its validator is cached."""
    typed_dict: Any = TypedDict
    return typed_dict("Record", {name: NotRequired[t] if NoneType in get_args(t) else t for name, t in fields.items()})


def chosen_by(choose: Callable[[Any], Any]) -> Any:
    """The type that `choose` gives for a value. Unlike a union, it adds no name of its own to an error's path."""
    return Annotated[Any, AfterValidator(lambda value: _adapter(choose(value)).validate_python(value, strict=True))]


def check(value: Any, kind: Any) -> None:
    try:
        _adapter(kind).validate_python(value, strict=True)
    except ValidationError as failure:
        error = failure.errors()[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).removeprefix(".")
        name = f"`{path}`" if path else "the document"
        if error["type"] == "missing":
            raise FieldError(f"{name} is missing") from None
        shown = _CONTAINERS.get(type(error["input"])) or json.dumps(error["input"], default=repr)[:60]
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise FieldError(f"{name} is {shown}, and {reason}") from None


def fits(value: Any, kind: Any) -> bool:
    try:
        check(value, kind)
    except FieldError:
        return False
    return True
