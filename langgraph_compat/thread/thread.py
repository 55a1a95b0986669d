"""The read-only view of one thread: its rows as raw values, whichever language and layout wrote them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import select

from langgraph_compat.backends.delta_history import ChannelHistory
from langgraph_compat.db import paging, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.remnants import PrunedError
from langgraph_compat.db.rows import in_order, write_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError, RefusedError, SerializationError
from langgraph_compat.reader.pieces import with_open_container
from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.reader.thread_reader import ThreadReader
from langgraph_compat.wire import codec, compact, ids, sqlite_document
from langgraph_compat.wire.plain import plain
from langgraph_compat.wire.records import (
    STUB,
    Address,
    Checkpoint,
    CheckpointRecord,
    Query,
    Serialized,
    Value,
    Write,
    values_in,
)
from langgraph_compat.wire.tagged_json import to_json, value_json
from langgraph_compat.wire.values import Code, Ext, ignore

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

# The serializer that decrypts values. It builds objects only from pickles that it allows, or from its own format.
Key: TypeAlias = "Serializer"
KEY_VARIABLE = "LANGGRAPH_AES_KEY"


class NotFoundError(InvalidInputError):
    """There is no such thread or checkpoint."""


class SealedError(RefusedError):
    """The key cannot read an encrypted or custom value, or a value is plaintext where encryption is required."""

    # The type tag under which the value is stored.
    tag = ""


UNREADABLE = (SealedError, DamagedDataError, PrunedError)


class _Plaintext(Serialized):
    """A value that the key has decrypted. It must not be decrypted again, or be mistaken for stored plaintext."""


def _is_ciphertext(value: Serialized) -> bool:
    return "+" in value.tag or value.tag in compact.BUNDLE_TAGS


def as_plain(raw: Any) -> Any:
    return plain(raw, ignore)


def _writes(tables: Tables, by_channel: bool) -> Any:
    row = tables.writes.c
    statement = select(row.checkpoint_id, *sql.write_columns(tables)).where(
        sql.in_namespace(tables.writes), row.checkpoint_id.between(sql.text_param("low"), sql.text_param("high"))
    )
    return statement.where(tables.dialect.one_of(row.channel, "channels")) if by_channel else statement


class Thread:
    """`conn` must hold a snapshot. A value is fetched, decrypted and decoded only when it is asked for."""

    def __init__(self, conn: Connection, thread_id: str, key: "Key | None" = None) -> None:
        self.conn, self.thread_id, self._key = conn, thread_id, key
        self._reader = ThreadReader(conn, thread_id, key)
        # Whether any value that was read so far is encrypted.
        self.has_ciphertext = False

    @cached_property
    def index(self) -> ThreadIndex:
        return ThreadIndex(self.conn, self.thread_id)

    @cached_property
    def roots(self) -> list[Address]:
        """The root graph's checkpoints, oldest first. It raises if there is none."""
        if not (found := self.index.by_namespace()[""]):
            raise InvalidInputError(
                f"Thread {self.thread_id!r} has no checkpoint yet. Try again once it has been saved."
            )
        return found

    def at(self, address: Address) -> CheckpointRecord:
        """A checkpoint that `index` lists, and that the snapshot therefore holds."""
        return self.opened(self.conn.backend.load([address])[0])

    def record(self, namespace: str, checkpoint_id: str | None = None) -> CheckpointRecord | None:
        """The checkpoint with this id, or else the namespace's latest. A prune's stub counts as deleted."""
        found = self.conn.backend.get(self.thread_id, namespace, checkpoint_id)
        return None if found is None or STUB in found.metadata else self.opened(found)

    def opened(self, record: CheckpointRecord) -> CheckpointRecord:
        """The record with its checkpoint split into channels, or unchanged if the key cannot read the checkpoint."""
        record = with_open_container(record)
        with suppress(SealedError):
            return replace(record, checkpoint=self.checkpoint(record.checkpoint))
        return record

    def checkpoint(self, stored: Checkpoint | Serialized) -> Checkpoint:
        if isinstance(stored, Checkpoint):
            return stored
        if stored.tag not in sqlite_document.CONTAINER_TAGS:
            stored = self._decrypt(stored)
        opened = sqlite_document.split(stored)
        if isinstance(opened, Serialized):
            raise self._sealed_error(opened)
        if not isinstance(stored, _Plaintext):
            return opened
        values = opened.channel_values.items()
        return Checkpoint(opened.fields, {name: _Plaintext(*codec.as_serialized(value)) for name, value in values})

    def resolved(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """The values with each compact one made whole. The pieces of all of them are fetched together."""
        resolve = self._reader.resolver(values.values())
        return {name: resolve(value) if isinstance(value, Serialized) else value for name, value in values.items()}

    def decrypted(self, value: Value) -> Value:
        """The whole value in one of LangGraph's own encodings. It raises `SealedError` if the key cannot read it."""
        if not isinstance(value, Serialized):
            self._check_encrypted(value)
            return value
        return self._decrypt(self._reader.values([value])[0] if compact.is_compact(value) else value)

    def _decrypt(self, value: Serialized) -> Serialized:
        key, opened = self._key, value
        self.has_ciphertext |= _is_ciphertext(value) or isinstance(value, compact.Decrypted)
        if key is not None and not isinstance(value, _Plaintext):
            self._check_encrypted(value)
            try:
                opened = key.decrypt(value)
            except DamagedDataError:
                raise
            except Exception:  # each cipher has its own errors
                raise self._sealed_error(value) from None
            if not key.has_stock_bytes or (opened.tag == "pickle" and key.reads_pickles):
                from langgraph_compat.thread.reencoding import as_msgpack

                # The serializer may fail on a row that an official saver wrote before it came into use.
                with suppress(SerializationError, DamagedDataError):
                    opened = _Plaintext(*as_msgpack(key.loads(value, Address(self.thread_id, "", ""), None)))
            elif opened is not value or isinstance(value, compact.Decrypted):
                opened = _Plaintext(*opened)
        if not codec.is_readable(opened.tag):
            raise self._sealed_error(opened)
        return opened

    def _check_encrypted(self, value: Value) -> None:
        if self._key is not None and self._key.refuses(value):
            raise SealedError(
                f"Thread {self.thread_id!r} has a value that is not encrypted, and require_encryption is set. Encrypt "
                "the database in place with `copy_threads(SQLSaver(db), SQLSaver(db, serde=encrypting))`."
            )

    def _sealed_error(self, value: Serialized) -> SealedError:
        if _is_ciphertext(value):
            wrong = self._key is not None and self._key.cipher is not None
            error = SealedError(
                f"Thread {self.thread_id!r} is encrypted{', and this key does not open it' if wrong else ''}. Set "
                f"{KEY_VARIABLE} to its key or, in Python, pass the `serde` that wrote it to the saver."
            )
        else:
            error = SealedError(
                f"Thread {self.thread_id!r} has a value stored as {value.tag!r}, which only your serializer can open. "
                "Read it in Python, with `SQLSaver(..., serde=...)`."
            )
        error.tag = value.tag
        return error

    def why_unreadable(self, record: CheckpointRecord) -> CompatError:
        try:
            self.checkpoint(record.checkpoint)
            for channel, value in values_in(record):
                self.raw(channel, value)
        except UNREADABLE as error:
            return error
        return DamagedDataError("Its status cannot be read. `langgraph-compat verify` lists damage.")

    def in_python_form(self, channel: str, value: Value) -> Value:
        value = self.decrypted(value)
        if isinstance(value, Serialized) and value.tag == "json":
            from langgraph_compat.layouts.js.to_python import value_to_python

            return value_to_python(channel, value, ignore)
        return value

    def raw(self, channel: str, value: Value) -> Any:
        """The decoded value, with `Ext` in place of each object. A DeltaChannel's snapshot gives what it holds."""
        loaded = codec.load(self.in_python_form(channel, value))
        return loaded.payload if isinstance(loaded, Ext) and loaded.code == Code.DELTA_SNAPSHOT else loaded

    def shown(self, value: Value) -> Any:
        """The value in the archive's tagged JSON, or `$opaque` if it cannot be read."""
        value = self._reader.values([value])[0] if isinstance(value, Serialized) else value
        with suppress(*UNREADABLE):
            return to_json(codec.load(self.decrypted(value)))
        return {"$opaque": value_json(value)}

    def history(self, address: Address, channels: Sequence[str]) -> dict[str, ChannelHistory]:
        return self._reader.history(address, channels, self.checkpoint)

    def transcript(self, namespace: str, value: Value) -> list[Serialized] | None:
        """The entries of the transcript that a decrypted value points at. None for any other value."""
        if (pointer := codec.transcript_ref(value)) is None or not self.conn.has_extra_tables:
            return None
        return [entry.value for entry in self._reader.transcript(namespace, *pointer)]

    def writes(
        self, namespace: str, checkpoint_ids: Iterable[str], channels: Sequence[str] | None = None
    ) -> Iterator[tuple[str, tuple[Write, ...]]]:
        """Each checkpoint's writes, oldest first. One query reads a range of ids, so they should be close together."""
        wanted = sorted(set(checkpoint_ids))
        for start in range(0, len(wanted), paging.LARGEST_PAGE):
            page, found = wanted[start : start + paging.LARGEST_PAGE], defaultdict[str, list[Write]](list)
            span = {"low": page[0], "high": page[-1], "channels": sql.json_text(channels)}
            rows = self.conn.run(_writes, channels is not None, thread=self.thread_id, ns=namespace, **span)
            writes = [write_of(*row[1:]) for row in rows]
            resolve = self._reader.resolver(write.value for write in writes)
            for row, write in zip(rows, writes, strict=True):
                found[row[0]].append(write._replace(value=resolve(write.value)))
            yield from ((checkpoint_id, in_order(found[checkpoint_id])) for checkpoint_id in page)

    def checkpoint_time(self, namespace: str | None, checkpoint_id: str) -> datetime | None:
        """When a checkpoint was made, by its id or else by its `ts`. Without a namespace, it is looked for in all."""
        if (made := ids.datetime_of(checkpoint_id)) is not None:
            return made
        backend = self.conn.backend
        with suppress(*UNREADABLE, ValueError):
            for record in backend.load(backend.find(Query(self.thread_id, namespace, checkpoint_id), None, 1)[0]):
                made = datetime.fromisoformat(self.checkpoint(with_open_container(record).checkpoint).ts)
                return made if made.tzinfo else made.replace(tzinfo=UTC)
        return None
