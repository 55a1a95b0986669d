"""What each layout offers to the saver, sessions, copy, import, prune and verify.

A layout decides what is written. `ThreadReader` reads them all.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, get_args

from langgraph_compat.backends.base import Backend, Preconditions
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.reader.thread_index import BlobKey, ThreadIndex
from langgraph_compat.wire.language import Language
from langgraph_compat.wire.losses import TranslationReport
from langgraph_compat.wire.records import Address, Cipher, LayoutName, Serialized, ThreadItem, Version

if TYPE_CHECKING:
    from langgraph_compat.layouts.js.reading import JsReader
    from langgraph_compat.layouts.python.writer import CheckpointWriter
    from langgraph_compat.serde.serializer import Serializer

# Gives a thread's items, and the same ones each time.
Read: TypeAlias = Callable[[], Iterable[ThreadItem]]
# From a channel and the plain bytes of its value to what is stored in their place.
Encoder: TypeAlias = Callable[[str, Serialized], Serialized]
# Checkpoints that are to be deleted, each with the channels whose writes outlive it.
Gone: TypeAlias = Mapping[Address, Collection[str]]
NOTHING_GONE: Gone = {}


class Translation(NamedTuple):
    """How a thread is to cross between languages."""

    # A graph, `Hints`, or None.
    hints: Any
    accept_loss: bool
    report: TranslationReport


class Leftovers(NamedTuple):
    """Rows of a layout's own that no checkpoint uses."""

    what: str
    sizes: Mapping[Any, int]
    delete: Callable[[], None]


class Layout(Protocol):
    name: LayoutName
    language: Language
    # Whether each value is encoded by itself even where the official savers store a checkpoint as one value.
    encodes_each_value: bool

    def next_version(self, current: Version | None) -> Version: ...

    def encoder(self, preconditions: Preconditions, cipher: Cipher | None) -> Encoder:
        """For one thread's values, oldest first. It adds to `preconditions` what must be stored with them."""

    def writer(self, db: Database, serializer: "Serializer", js: Callable[[], "JsReader"]) -> "CheckpointWriter":
        """For live objects. It imports LangGraph, which nothing else here does."""

    def translated(self, read: Read, backend: type[Backend], translation: Translation) -> Iterator[ThreadItem]:
        """A thread of any layout in this one's language."""

    def holds(self, conn: Connection, thread_id: str) -> bool:
        """Whether a thread has values that only this layout's encoder writes."""

    def leftovers(self, index: ThreadIndex, gone: Gone, freed: Collection[BlobKey]) -> list[Leftovers]:
        """As they would be without these checkpoints and blobs."""

    def sizes(self, index: ThreadIndex) -> Counter[str]:
        """The bytes in the layout's own rows, by channel."""

    def repair(self, conn: Connection) -> None:
        """Runs in each migration of existing tables."""


def layout_named(name: str) -> Layout:
    if name not in (names := get_args(LayoutName)):
        raise InvalidInputError(f"There is no layout {name!r}. Choose one of {', '.join(map(repr, names))}.")
    layout: Layout = import_module(f"langgraph_compat.layouts.{name}.layout").LAYOUT
    return layout


def layouts() -> list[Layout]:
    return list(map(layout_named, get_args(LayoutName)))


def layout_of(conn: Connection, thread_id: str) -> Layout:
    """The layout whose encoder keeps a thread's values as they are."""
    return next((layout for layout in layouts() if layout.holds(conn, thread_id)), layout_named("python"))


def leftovers(index: ThreadIndex, gone: Gone = NOTHING_GONE, freed: Collection[BlobKey] = ()) -> list[Leftovers]:
    return [rows for layout in layouts() for rows in layout.leftovers(index, gone, freed)]


def delete_leftovers(index: ThreadIndex) -> None:
    for rows in leftovers(index):
        rows.delete()


def repair(conn: Connection) -> None:
    for layout in layouts():
        layout.repair(conn)
