"""Visiting a thread's compact values so that each piece is fetched and checked once, however many values share it."""

from collections.abc import Callable
from typing import TypeAlias

from langgraph_compat.db import piece_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import compact
from langgraph_compat.wire.compact import Head
from langgraph_compat.wire.records import PieceId

# A head's prefix, and the function from a leaf's id and stored bytes to its checked content.
Opening: TypeAlias = tuple[bytes, Callable[[PieceId, bytes], bytes]]


def _missing(piece_id: PieceId) -> DamagedDataError:
    return DamagedDataError(f"The compact piece {piece_id.hex()} is missing. Restore the thread from a backup.")


class PieceWalk:
    def __init__(self, conn: Connection, thread_id: str) -> None:
        self._conn, self._thread_id = conn, thread_id
        # The bytes of content under each piece that was found whole. Zero for what could not be opened.
        self._sizes: dict[PieceId, int] = {}
        self._damaged: dict[PieceId, DamagedDataError] = {}
        self._has_unopened = False

    def visit(self, head: Head, opening: Opening | None) -> dict[PieceId, bytes]:
        """The value's pieces that no earlier value had. Without `opening`, leaves are only seen to be there."""
        levels: list[list[PieceId]] = []
        pieces: dict[PieceId, bytes] = {}
        below: list[PieceId] = []
        for height, own in reversed(list(enumerate(head.tops))):
            level = [i for i in dict.fromkeys(below + own) if i not in self._sizes and i not in self._damaged]
            pieces |= piece_queries.fetch(self._conn, self._thread_id, level)
            levels.append(level)
            below = compact.children_of(level, pieces) if height else []
        self._has_unopened |= opening is None
        for height, level in enumerate(reversed(levels)):
            for piece_id in level:
                try:
                    if height:
                        self._sizes[piece_id] = self._total(compact.ids_in(pieces[piece_id], len(piece_id)))
                    elif piece_id not in pieces:
                        raise _missing(piece_id)
                    else:
                        self._sizes[piece_id] = 0 if opening is None else len(opening[1](piece_id, pieces[piece_id]))
                except DamagedDataError as error:
                    self._damaged[piece_id] = error
        size = self._total(head.top_ids)
        # An encrypted value may share leaves with one whose head did not open.
        is_measured = head.cipher is None or not self._has_unopened
        if opening is not None and is_measured and (size := size + len(opening[0])) != head.size:
            raise DamagedDataError(
                f"A compact value's pieces hold {size} bytes where its head says {head.size}. Restore the thread "
                "from a backup."
            )
        return pieces

    def _total(self, ids: list[PieceId]) -> int:
        for piece_id in self._damaged.keys() & ids if self._damaged else ():
            raise DamagedDataError(*self._damaged[piece_id].args)
        return sum(map(self._sizes.__getitem__, ids))
