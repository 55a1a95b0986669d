"""A state's keys as text, and back. Most keys are their own spelling."""

import ast
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from langgraph_compat.errors import SerializationError
from langgraph_compat.saver.serializer import Serializer
from langgraph_compat.wire.records import Address, Stored
from langgraph_compat.wire.session_marks import LITERAL, SERIALIZED, spell_text


def spell(key: Any, serializer: Serializer, address: Address) -> str:
    if type(key) is str:
        return spell_text(key)

    def serialized() -> str:
        tag, data = serializer.dumps_plain(key, address, "(a key)")
        return f"{SERIALIZED}{tag}:{b64encode(data).decode()}"

    # A literal first: the serializer would return a tuple as a list.
    spellings: tuple[Callable[[], str], ...] = (lambda: LITERAL + ascii(key), serialized)
    for spelled in spellings:
        with suppress(ValueError, TypeError, SyntaxError):
            again = read(spelling := spelled(), serializer, address)
            if type(again) is type(key) and again == key:
                return spelling
    raise SerializationError(
        f"A key of session {address.thread_id!r}, a {type(key).__name__}, would not load as an equal key. "
        "Use a string, a number or a tuple of those."
    )


def read(spelling: str, serializer: Serializer, address: Address) -> Any:
    if spelling.startswith(LITERAL):
        return ast.literal_eval(spelling.removeprefix(LITERAL))
    if spelling.startswith(SERIALIZED):
        tag, _, data = spelling.removeprefix(SERIALIZED).rpartition(":")
        return serializer.loads(Stored(tag, b64decode(data)), address, "(a key)")
    return spelling
