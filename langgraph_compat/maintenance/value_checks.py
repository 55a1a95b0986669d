"""Checking a thread's values at a cost that follows its stored bytes, with the key if there is one."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import CompatError, DamagedDataError, SerializationError
from langgraph_compat.reader.piece_walk import Opening, PieceWalk
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.wire import codec, compact, sqlite_document
from langgraph_compat.wire.compact import Head
from langgraph_compat.wire.records import Address, Checkpoint, Serialized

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
        self._own, self._place = serializer, Address(thread_id, "", "")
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
        is_encrypted = "+" in plain.tag or plain.tag in compact.BUNDLE_TAGS
        try:
            if codec.is_readable(plain.tag):
                codec.check(plain)
                return plain
        except DamagedDataError as error:
            if not self._is_own(plain):
                raise BadValueError("undecodable", error) from None
        try:
            if self._own is not None and self._is_own(plain) and not self._own.refuses(whole):
                self._own.loads(whole, self._place, None)
                return None
        except (DamagedDataError, SerializationError):
            if not is_encrypted:
                detail = "The saver's serializer cannot read it: it is damaged, or another serializer wrote it."
                raise BadValueError("undecodable", detail) from None
        self.encrypted += is_encrypted
        self.opaque += not is_encrypted
        return None

    def _is_own(self, plain: Serialized) -> bool:
        """Whether only the application's serializer can tell if these bytes are whole."""
        own = self._own
        return own is not None and (not own.has_stock_bytes or (plain.tag == "pickle" and own.reads_pickles))

    def opened(self, stored: Checkpoint | Serialized, address: Address) -> Checkpoint | Serialized:
        """A checkpoint with its values apart, if it can be read."""
        if isinstance(stored, Checkpoint):
            return stored
        if self._own is not None and self._is_own(self.decrypted(stored)):
            with suppress(CompatError):  # `parsed` says what is wrong
                return self._own.open(stored, address)
        if isinstance(opened := sqlite_document.split(stored), Serialized):
            return sqlite_document.split(self.parsed(opened) or opened)
        return opened
