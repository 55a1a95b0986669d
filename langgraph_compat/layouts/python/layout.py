"""The python layout, as `Layout` asks for it."""

import os
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

from langgraph_compat.backends.base import Backend, Preconditions
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.layouts.base import Encoder, Gone, Leftovers, Read, Translation
from langgraph_compat.reader.thread_index import BlobKey, ThreadIndex
from langgraph_compat.wire.language import Language
from langgraph_compat.wire.records import Cipher, LayoutName, ThreadItem, Version, encrypted

if TYPE_CHECKING:
    from langgraph_compat.layouts.js.reading import JsReader
    from langgraph_compat.layouts.python.writer import CheckpointWriter
    from langgraph_compat.serde.serializer import Serializer

# Forks are told apart by a version's random part, so a program's `random.seed` must not reach it. The system's
# generator would hand the GIL over for each version.
_generator = random.Random()
_random = _generator.random
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_generator.seed)


class PythonLayout:
    name: LayoutName = "python"
    language: Language = "python"
    encodes_each_value = False

    def next_version(self, current: Version | None) -> Version:
        if isinstance(current, int | float):
            # A thread's versions must stay comparable, so one that counts in numbers goes on doing so.
            return int(current) + 1 + _random()
        counter = 0 if current is None else int(current.partition(".")[0])
        return f"{counter + 1:032}.{_random():016}"

    def encoder(self, preconditions: Preconditions, cipher: Cipher | None) -> Encoder:
        return lambda _, plain: encrypted(plain, cipher)

    def writer(self, db: Database, serializer: "Serializer", js: Callable[[], "JsReader"]) -> "CheckpointWriter":
        from langgraph_compat.layouts.python.writer import CheckpointWriter

        return CheckpointWriter(self, db, serializer)

    def translated(self, read: Read, backend: type[Backend], translation: Translation) -> Iterator[ThreadItem]:
        from langgraph_compat.layouts.js.translate import translate_thread

        return translate_thread(read, self.language, backend, translation)

    def holds(self, conn: Connection, thread_id: str) -> bool:
        return False

    def leftovers(self, index: ThreadIndex, gone: Gone, freed: Collection[BlobKey]) -> list[Leftovers]:
        return []

    def sizes(self, index: ThreadIndex) -> Counter[str]:
        return Counter()

    def repair(self, conn: Connection) -> None:
        pass


LAYOUT = PythonLayout()
