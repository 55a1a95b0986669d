"""The user's serializer, with the fast message codec where it applies, and errors that say where."""

import os
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde.base import SerializerProtocol, maybe_add_typed_methods
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError, RefusedError, SerializationError
from langgraph_compat.serde import (
    collector,
    message_codec,
    message_lists,
    rebuilding,
    surrogates,
    upstream,
)
from langgraph_compat.serde.message_lists import MessageLists
from langgraph_compat.wire import codec, compact, sqlite_document
from langgraph_compat.wire.compact import Decrypted
from langgraph_compat.wire.records import Address, Checkpoint, Cipher, Serialized, Value, encrypted

_ANY_KEY = ormsgpack.OPT_NON_STR_KEYS
_MESSAGES = "messages"
_MESSAGES_KEY = ormsgpack.packb(_MESSAGES)
_MARK = os.urandom(16)
# A cipher may put a nonce in its name, so the names that are remembered need a bound.
_MOST_NAMES = 256


def _is_unmodified(serde: object, cls: type) -> bool:
    return type(serde) is cls and not {"dumps_typed", "loads_typed"} & vars(serde).keys()


def _is_plaintext(value: Value) -> bool:
    """None says nothing, and the official Postgres saver keeps it in the clear whatever its serializer."""
    if not isinstance(value, Serialized):
        return value is not None
    if value.tag in compact.BUNDLE_TAGS:
        return compact.unbundle(value.data)[0].cipher is None
    return not ("+" in value.tag or type(value) is Decrypted or value.tag == "null")


def _where(address: Address, channel: str | None) -> str:
    return str(address) if channel is None else f"channel {channel!r} of {address}"


def _lone_surrogate(address: Address, channel: str | None) -> SerializationError:
    return SerializationError(
        f"The text in {_where(address, channel)} has a lone surrogate, as half an emoji or a file name that is not "
        'UTF-8 does. It would be stored as "?", so it was refused. Keep such a name as bytes, with `os.fsencode`, or '
        'mend the text with `text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")`.'
    )


def _unreadable(error: Exception, value: Serialized, address: Address, channel: str | None) -> CompatError:
    start = f"Could not read {_where(address, channel)}"
    if isinstance(error, compact.PieceKeyError):
        fix = (
            f"Its piece {error} is damaged, or under an earlier key than the rest. Read it with a cipher that "
            "tries each earlier key, whatever name it is given, or restore it from a backup."
        )
    elif "+" in value.tag or value.tag in compact.BUNDLE_TAGS:
        fix = "It is encrypted: pass the EncryptedSerializer, with the key that wrote it, as `serde`."
    elif not codec.is_readable(value.tag):
        fix = "Pass the `serde` that wrote it, or upgrade langgraph-compat if a later release did."
    else:
        return DamagedDataError(
            f"{start}: its {value.tag} does not parse ({type(error).__name__}). Pass the `serde` "
            "that wrote it, or restore the row from a backup."
        )
    return SerializationError(f"{start}, stored as {value.tag!r}. {fix}")


class Serializer:
    def __init__(
        self,
        serde: SerializerProtocol,
        strict: bool,
        requires_encryption: bool = False,
        lists: MessageLists | None = None,
    ) -> None:
        self.serde = serde
        self.cipher: Cipher | None = None
        inner: Any = maybe_add_typed_methods(serde)
        if _is_unmodified(inner, EncryptedSerializer):
            self.cipher, inner = inner.cipher, inner.serde
        self._inner = inner
        self._cipher_names: frozenset[str] = frozenset()
        # Whether the bytes under the cipher are LangGraph's own, which need no object built to be understood.
        self.has_stock_bytes = isinstance(inner, JsonPlusSerializer) and all(
            getattr(getattr(inner, name), "__func__", None) is getattr(JsonPlusSerializer, name)
            for name in ("dumps_typed", "loads_typed")
        )
        self.reads_pickles = bool(getattr(inner, "pickle_fallback", False))
        stock = _is_unmodified(inner, JsonPlusSerializer)
        # Any other serializer may hide what it is given, so nothing may go around it.
        self.is_transparent = stock and self.cipher is None
        self._fast = stock and message_codec.is_usable() and not upstream.has_own_ext_hook(inner)
        rebuilding.check_hooks_of(inner)
        self._hook = message_codec.ext_hook(upstream.ext_hook_of(inner)) if self._fast else None
        self._lists = lists if self._fast else None
        self._strict = strict
        self._requires_encryption = requires_encryption
        if requires_encryption and not (isinstance(serde, EncryptedSerializer) or "+" in inner.dumps_typed([])[0]):
            raise InvalidInputError(
                "require_encryption=True needs a `serde` that encrypts. Pass an EncryptedSerializer, or one whose "
                "type tags name a cipher, as `msgpack+aes` does."
            )

    def dumps_plain(self, value: Any, address: Address, channel: str) -> Serialized:
        """The bytes before encryption."""
        if self._fast and value is None:
            return codec.NULL
        if type(value) is list and (data := self._packed_list(value, address, channel)):
            return Serialized("msgpack", data)
        try:
            return self._dumps(value, value, address, channel)
        except CompatError:
            raise
        except Exception as error:
            raise SerializationError(
                f"Could not serialize {_where(address, channel)}, a {type(value).__name__}: {error}. Keep such "
                "objects out of the state, or pass a `serde` that handles them."
            ) from error

    def _packed_list(self, value: list[Any], address: Address, channel: str) -> bytes | None:
        if self._lists is None or len(value) < message_lists.SHORTEST:
            return None
        return self._lists.pack(value, address, channel)

    def _dumps(self, value: Any, prepared: Any, address: Address, channel: str | None) -> Serialized:
        """`prepared` is the value for the fast codec, with parts of it packed already."""
        if self._fast and type(value) in message_codec.PACKED_TYPES:
            try:
                return Serialized("msgpack", message_codec.pack(prepared))
            except ormsgpack.MsgpackEncodeError:
                pass  # LangGraph's serializer has its own fallback and its own error
        try:
            tag, data = self._inner.dumps_typed(value)
        except (TypeError, ValueError):
            if surrogates.are_in(value):
                raise _lone_surrogate(address, channel) from None
            raise
        may_have_changed = not self.has_stock_bytes or (tag == "msgpack" and b"?" in data)
        if (
            may_have_changed
            and surrogates.are_in(value)
            and not surrogates.are_in(self._inner.loads_typed((tag, data)))
        ):
            raise _lone_surrogate(address, channel)
        if self._requires_encryption and self.cipher is None and "+" not in tag:
            raise RefusedError(
                f"The serializer left {_where(address, channel)} unencrypted, as {tag!r}, and "
                "require_encryption is set. Nothing was stored; use a `serde` that encrypts every value."
            )
        return Serialized(tag, bytes(data))

    def encrypt(self, plain: Serialized) -> Serialized:
        return encrypted(plain, self.cipher)

    def dumps(self, value: Any, address: Address, channel: str) -> Serialized:
        return self.encrypt(self.dumps_plain(value, address, channel))

    def dumps_checkpoint(self, checkpoint: dict[str, Any], address: Address) -> Serialized:
        values = dict(checkpoint["channel_values"])
        for channel, value in values.items() if self._fast else ():
            if type(value) is list:
                data = self._packed_list(value, address, channel)
                values[channel] = message_codec.prepared(value) if data is None else ormsgpack.Fragment(data)
        try:
            plain = self._dumps(checkpoint, {**checkpoint, "channel_values": values}, address, None)
            return encrypted(plain, self.cipher)
        except Exception:
            for channel, value in checkpoint["channel_values"].items():
                self.dumps_plain(value, address, channel)
            return self.dumps(checkpoint, address, "(any)")

    def refuses(self, value: Value) -> bool:
        return self._requires_encryption and _is_plaintext(value)

    def loads(self, value: Value, address: Address, channel: str | None) -> Any:
        if self.refuses(value):
            raise RefusedError(
                f"The value of {_where(address, channel)} is not encrypted, and require_encryption is set. Encrypt the "
                "database in place with `copy_threads(SQLSaver(db), SQLSaver(db, serde=encrypting))`."
            )
        if not isinstance(value, Serialized):
            return value
        try:
            return (self.loads_plain if self._strict else self._loads)(self.decrypt(value), address, channel)
        except CompatError:
            raise
        except Exception as error:
            raise _unreadable(error, value, address, channel) from error

    def open(self, checkpoint: Checkpoint | Serialized, address: Address) -> Checkpoint:
        """A checkpoint with its values apart, even if it was encrypted or serialized in an unknown way."""
        opened = self._split(checkpoint)
        if isinstance(opened, Serialized):
            try:
                plain = self.decrypt(opened)
            except Exception as error:
                raise _unreadable(error, opened, address, None) from error
            was_encrypted, opened = plain is not opened, self._split(plain)
            if was_encrypted and self._requires_encryption and isinstance(opened, Checkpoint):
                held = opened.channel_values.items()
                return Checkpoint(opened.fields, {name: Decrypted(*codec.as_serialized(v)) for name, v in held})
            if was_encrypted and self._requires_encryption and isinstance(opened, Serialized):
                opened = Decrypted(*opened)
        if isinstance(opened, Checkpoint):
            return opened
        fields = self.loads(opened, address, None)
        values = fields["channel_values"].items()
        marked = Decrypted if self._requires_encryption else Serialized
        separate: dict[str, Value] = {name: marked(*self.dumps_plain(value, address, name)) for name, value in values}
        return Checkpoint({**fields, "channel_values": None}, separate)

    def _split(self, checkpoint: Checkpoint | Serialized) -> Checkpoint | Serialized:
        try:
            return sqlite_document.split(checkpoint)
        except DamagedDataError:
            if self.has_stock_bytes or getattr(checkpoint, "tag", None) in sqlite_document.CONTAINER_TAGS:
                raise
            return checkpoint  # a custom serializer may put anything under LangGraph's tags

    def decrypt(self, value: Serialized) -> Serialized:
        if self.cipher is None:
            return value
        if value.tag in compact.BUNDLE_TAGS:
            head, pieces = compact.unbundle(value.data)
            self.remember_cipher(head.cipher)
            return compact.assemble(head, pieces, {}, self.cipher, self._cipher_names)
        tag, is_encrypted, name = value.tag.partition("+")
        if not is_encrypted:
            return value
        self.remember_cipher(name)
        return Serialized(tag, self.cipher.decrypt(name, value.data))

    def remember_cipher(self, name: str | None) -> None:
        if name and name not in self._cipher_names and len(self._cipher_names) < _MOST_NAMES:
            self._cipher_names |= {name}

    def loads_plain(self, plain: Serialized, address: Address, channel: str | None) -> Any:
        """The object in bytes that `decrypt` gave. It raises where LangGraph would give plain data instead."""
        token = rebuilding.current.set(read := rebuilding.StrictRead())
        try:
            live = self._loads(plain, address, channel)
        finally:
            rebuilding.current.reset(token)
        if not read.failures:
            return live
        if channel is None and isinstance(whole := self._split(plain), Checkpoint):
            for name, value in whole.channel_values.items():  # only to name the channel
                self.loads_plain(codec.as_serialized(value), address, name)
        name, reason = read.failures[0]
        raise SerializationError(
            f"Could not rebuild {name} in {_where(address, channel)}: {reason}. Nothing was changed. "
            "If the class moved or a field was renamed, rewrite the stored threads with `Renames(classes=..., "
            "fields=...)`, or with `langgraph-compat copy --rename-class` and `--rename-field`. Add a blocked class to "
            "`allowed_msgpack_modules`. "
            "With `strict=False` the saver returns what LangGraph makes of it, which the next turn then stores."
        )

    def _loads(self, plain: Serialized, address: Address, channel: str | None) -> Any:
        if self._hook is None or plain.tag != "msgpack":
            return self._inner.loads_typed(plain)
        if len(plain.data) < collector.SMALLEST_VALUE:
            return self._unpacked(plain.data, address, channel)
        with collector.deferred():
            return self._unpacked(plain.data, address, channel)

    def _unpacked(self, data: bytes, address: Address, channel: str | None) -> Any:
        if self._lists is not None:
            if channel is None:
                if (checkpoint := self._with_known_list(self._lists, data, address)) is not None:
                    return checkpoint
            elif (known := self._lists.get(address, channel)) and known.data == data and (found := known.messages()):
                return found
        return ormsgpack.unpackb(data, ext_hook=self._hook, option=_ANY_KEY)

    def _with_known_list(self, lists: MessageLists, data: bytes, address: Address) -> dict[str, Any] | None:
        """A whole checkpoint, if its messages are the list that was packed last."""
        if (known := lists.get(address, _MESSAGES)) is None:
            return None
        start = data.find(_MESSAGES_KEY + known.data[:64]) + len(_MESSAGES_KEY)
        if start < len(_MESSAGES_KEY) or not data.startswith(known.data, start):
            return None
        # Those bytes could be inside another value. A mark that no stored value can hold shows where they are.
        rest = b"".join((data[:start], ormsgpack.packb(_MARK), data[start + len(known.data) :]))
        try:
            checkpoint: dict[str, Any] = ormsgpack.unpackb(rest, ext_hook=self._hook, option=_ANY_KEY)
            values = checkpoint["channel_values"]
            if values[_MESSAGES] != _MARK or (messages := known.messages()) is None:
                return None
        except (ValueError, LookupError, TypeError):
            return None
        values[_MESSAGES] = messages
        return checkpoint
