"""Checking a thread's values at a cost that follows its stored bytes, with the key if there is one."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.reader.piece_walk import Opening, PieceWalk
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.wire import codec, compact
from langgraph_compat.wire.compact import Head
from langgraph_compat.wire.records import Address, Serialized

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

# Every piece is checked against its hash. Values are also put together and parsed, up to this many times the bytes
# that were fetched; past that, each channel's last one is.
_PARSED_PER_STORED_BYTE = 8


class BadValueError(Exception):
    def __init__(self, kind: Literal["missing-piece", "undecodable"], detail: object) -> None:
        super().__init__(str(detail))
        self.kind = kind


def _undecryptable() -> BadValueError:
    return BadValueError("undecodable", "It does not decrypt with this key: it is damaged, or under another key.")


class ValueChecks:
    def __init__(self, conn: Connection, thread_id: str, serializer: "Serializer | None") -> None:
        self._serializer = serializer if serializer is not None and serializer.cipher is not None else None
        self._reader, self._walk = ThreadReader(conn, thread_id, serializer), PieceWalk(conn, thread_id)
        self._allowance = 2**20
        self._put_off: dict[str, tuple[Address | None, Serialized]] = {}
        # Values that could not be looked into.
        self.encrypted = self.opaque = 0

    def check(self, address: Address | None, channel: str, value: Serialized) -> Serialized | None:
        """The value's plain bytes, if it was parsed. Raises `BadValueError`."""
        try:
            head = compact.read_head(value.data) if compact.is_compact(value) else None
            if isinstance(head, Head):
                opening = self._opening(head)
                self._allowance += _PARSED_PER_STORED_BYTE * sum(map(len, self._walk.visit(head, opening).values()))
                if opening is None:
                    self.encrypted += 1
                    return None
                if head.size > self._allowance:
                    self._put_off[channel] = address, value
                    return None
                self._allowance -= head.size
        except compact.PieceKeyError:
            pass  # the reader looks for the names of earlier keys
        except DamagedDataError as error:
            raise BadValueError("missing-piece", error) from None
        return self.parsed(value)

    def put_off(self) -> Iterator[tuple[Address | None, str, Serialized]]:
        return ((address, channel, value) for channel, (address, value) in self._put_off.items())

    def _opening(self, head: Head) -> Opening | None:
        if head.cipher is not None and self._serializer is None:
            return None
        try:
            return compact.opening(head, self._serializer.cipher if self._serializer else None)
        except Exception:  # a cipher raises what it likes
            raise _undecryptable() from None

    def decrypted(self, value: Serialized) -> Serialized:
        try:
            return value if self._serializer is None else self._serializer.decrypt(value)
        except Exception:
            raise _undecryptable() from None

    def parsed(self, value: Serialized) -> Serialized | None:
        try:
            whole = self._reader.values([value])[0] if compact.is_compact(value) else value
        except DamagedDataError as error:
            raise BadValueError("missing-piece", error) from None
        plain = self.decrypted(whole)
        if "+" in plain.tag or plain.tag in compact.BUNDLE_TAGS:
            self.encrypted += 1
        elif not codec.is_readable(plain.tag) or (plain is not whole and not self.has_stock_bytes):
            self.opaque += 1
        else:
            try:
                codec.check(plain)
            except DamagedDataError as error:
                raise BadValueError("undecodable", error) from None
            return plain
        return None

    @property
    def has_stock_bytes(self) -> bool:
        """Whether what the cipher hides can be parsed. A serializer of the user's own may write anything."""
        return self._serializer is None or self._serializer.has_stock_bytes
