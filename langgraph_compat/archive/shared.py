"""Version 2 of the archive, in which compact values stay heads, and each of their pieces is written once."""

import tempfile
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from langgraph_compat.archive.allowance import Allowance
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError, InvalidInputError
from langgraph_compat.layouts.compact.usage import holds_compact_values
from langgraph_compat.reader import pieces
from langgraph_compat.reader.piece_walk import PieceWalk
from langgraph_compat.reader.stream import read_thread, with_resolved_values
from langgraph_compat.wire import compact
from langgraph_compat.wire.compact import Head
from langgraph_compat.wire.compact_frames import unframe
from langgraph_compat.wire.records import CheckpointRecord, LooseWrites, PieceId, Serialized, ThreadItem, values_in
from langgraph_compat.wire.tagged_json import bytes_of

_LINE_BYTES = 2**20
_IN_MEMORY = 2**25


class Pieces(NamedTuple):
    """A line of pieces. One comes first in each thread that has compact values, and marks it as such."""

    thread_id: str
    stored: dict[PieceId, bytes]

    @property
    def line(self) -> dict[str, Any]:
        listed = {piece_id.hex(): b64encode(data).decode() for piece_id, data in self.stored.items()}
        return {"type": "pieces", "thread_id": self.thread_id, "pieces": listed}


def shared_thread(conn: Connection, thread_id: str) -> Iterator[ThreadItem | Pieces]:
    """A thread as it is stored, with each piece before the first record that needs it. No unused piece is included."""
    walk = PieceWalk(conn, thread_id)
    if holds_compact_values(conn, thread_id):
        yield Pieces(thread_id, {})
    for item in read_thread(conn, thread_id, expand=False):
        new: dict[PieceId, bytes] = {}
        try:
            values = values_in(item) if isinstance(item, CheckpointRecord | LooseWrites) else ()
            for head in pieces.heads_of(value for _, value in values):
                new |= walk.visit(head, None if head.cipher else compact.opening(head, None))
        except DamagedDataError as error:
            raise error.in_thread(thread_id) from None
        yield from (Pieces(thread_id, line) for line in _in_lines(new.items()))
        yield item


def _in_lines(stored: Iterable[tuple[PieceId, bytes]]) -> Iterator[dict[PieceId, bytes]]:
    line: dict[PieceId, bytes] = {}
    size = 0
    for piece_id, data in stored:
        line[piece_id] = data
        if (size := size + len(data) + 64) >= _LINE_BYTES:
            yield line
            line, size = {}, 0
    if line:
        yield line


class PieceFile(Mapping[PieceId, bytes]):
    """The pieces that a thread's lines have given so far. Many are kept in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._places: dict[PieceId, tuple[int, int]] = {}
        self._opened: dict[PieceId, bytes] = {}
        self._opened_bytes = 0

    def close(self) -> None:
        self._file.close()

    def __getitem__(self, piece_id: PieceId) -> bytes:
        start, size = self._places[piece_id]
        self._file.seek(start)
        return self._file.read(size)

    def __iter__(self) -> Iterator[PieceId]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, listed: dict[str, Any]) -> None:
        for name, text in listed.items():
            try:
                piece_id, data = bytes.fromhex(name), bytes_of(text)
            except ValueError:
                raise InvalidInputError("a piece is not an id in hex with its base64. Export again") from None
            if self.get(piece_id, data) != data:
                raise InvalidInputError(f"the piece {name[:40]} is given twice, with other bytes. Export again")
            self._places[piece_id] = self._file.seek(0, 2), self._file.write(data)

    def expanded(self, item: CheckpointRecord | LooseWrites, allowance: Allowance) -> ThreadItem:
        """The item as version 1 would have it."""

        def whole(value: Serialized) -> Serialized:
            head = compact.read_head(value.data) if compact.is_compact(value) else None
            if head is None:
                return value
            if head.tag in (*compact.TAGS, *compact.BUNDLE_TAGS):
                raise InvalidInputError("a compact value holds another. Export again")
            if not isinstance(head, Head):
                allowance.add_bytes(len(content := unframe(head.framed)))
                return Serialized(head.tag, content)
            allowance.add_tree(head, self)
            if head.cipher is not None:
                return compact.bundle(head, self)
            self._check_size(head)
            return compact.assemble(head, self, self._opened)

        return with_resolved_values(item, whole)

    def _check_size(self, head: Head) -> None:
        """Opens the leaves one by one, since a head may name far more than the size that it states."""
        if self._opened_bytes > _IN_MEMORY + head.size:
            self._opened, self._opened_bytes = {}, 0
        size = 0
        for piece_id in compact.levels(head, self)[-1]:
            if piece_id not in self._opened:
                self._opened[piece_id] = compact.checked_leaf(piece_id, self.get(piece_id))
                self._opened_bytes += len(self._opened[piece_id])
            if (size := size + len(self._opened[piece_id])) > head.size:
                raise DamagedDataError("A compact value's pieces hold more bytes than its head says.")
