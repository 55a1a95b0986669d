"""The layouts. One decides how values are written, and `ThreadReader` reads them all.

A layout's own code is imported on first use, so that a saver loads only the one that it writes.
"""

import os
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from langgraph_compat.backends.base import Backend
from langgraph_compat.backends.changes import Pieces
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.layouts.compact import usage
from langgraph_compat.wire.language import Language
from langgraph_compat.wire.losses import Translation
from langgraph_compat.wire.records import Cipher, LayoutName, Read, Serialized, ThreadItem, Version, encrypted

# Forks are told apart by a version's random part, so a program's `random.seed` must not reach it. The system's
# generator would hand the GIL over for each version.
_generator = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_generator.seed)


class Layout(NamedTuple):
    name: LayoutName
    language: Language
    # Whether each value is encoded by itself even where the official savers store a checkpoint as one value.
    encodes_each_value: bool

    def next_version(self, current: Version | None) -> Version:
        if self.language == "js":
            from langgraph_compat.layouts.js.checkpoints import next_number

            return next_number(current)
        if isinstance(current, int | float):
            # A thread's versions must stay comparable, so one that counts in numbers goes on doing so.
            return int(current) + 1 + _generator.random()
        counter = 0 if current is None else int(current.partition(".")[0])
        return f"{counter + 1:032}.{_generator.random():016}"

    def encoder(self, pieces: Pieces, cipher: Cipher | None) -> Callable[[str, Serialized], Serialized]:
        """From a channel and its value's plain bytes to what is stored, for one thread's values, oldest first."""
        if not self.encodes_each_value:
            return lambda _, plain: encrypted(plain, cipher)
        from langgraph_compat.layouts.compact.compactor import Compactor

        return Compactor(pieces, cipher).encode

    def translated(self, read: Read, backend: type[Backend], translation: Translation) -> Iterator[ThreadItem]:
        """A thread of any layout in this one's language."""
        from langgraph_compat.layouts.js.translate import translate_thread

        return translate_thread(read, self.language, backend, translation)


_LAYOUTS = Layout("python", "python", False), Layout("js", "js", False), Layout("compact", "python", True)


def layout_named(name: str) -> Layout:
    for layout in _LAYOUTS:
        if layout.name == name:
            return layout
    names = ", ".join(repr(layout.name) for layout in _LAYOUTS)
    raise InvalidInputError(f"There is no layout {name!r}. Choose one of {names}.")


def layout_of(conn: Connection, thread_id: str) -> Layout:
    """The layout whose encoder keeps a thread's values as they are."""
    return layout_named("compact" if usage.holds_compact_values(conn, thread_id) else "python")
