"""The user's serializer, with the fast message codec where it applies, and errors that say where."""

from typing import Any

import ormsgpack
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.base import SerializerProtocol, maybe_add_typed_methods
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError, SerializationError
from langgraph_compat.saver import message_codec
from langgraph_compat.saver.surrogates import without_surrogates
from langgraph_compat.storage import cipher_names
from langgraph_compat.storage.link import Link
from langgraph_compat.wire import codec, packed, whole
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.compact.data_keys import has_one_key
from langgraph_compat.wire.compact.tree import Cipher
from langgraph_compat.wire.records import Address, Checkpoint, Stored, Value
from langgraph_compat.wire.values import Code, Ext

_PLAIN_TYPES = (type(None), bool, int, float, str, bytes, list, dict)
_ANY_KEY = ormsgpack.OPT_NON_STR_KEYS
# A cipher may put a nonce in its name, so the names that are remembered need a bound.
_MOST_NAMES = 256


def _is_unmodified(serde: object, cls: type) -> bool:
    return type(serde) is cls and not {"dumps_typed", "loads_typed"} & vars(serde).keys()


def _has_own_hook(serde: JsonPlusSerializer) -> bool:
    return bool(getattr(serde, "_custom_unpack_ext_hook", serde._unpack_ext_hook is not jsonplus._msgpack_ext_hook))


def _where(address: Address, channel: str | None) -> str:
    return str(address) if channel is None else f"channel {channel!r} of {address}"


def _unreadable(error: Exception, value: Stored, address: Address, channel: str | None) -> CompatError:
    start = f"Could not read {_where(address, channel)}"
    if isinstance(error, tree.PieceKeyError):
        fix = (
            f"Its piece {error} is damaged, or under an earlier key than the rest. Read it with a cipher that "
            "tries each earlier key, whatever name it is given, or restore it from a backup."
        )
    elif "+" in value.tag or value.tag == tree.BUNDLE_TAG:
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
    def __init__(self, serde: SerializerProtocol, strict: bool) -> None:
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
        self._fast = stock and message_codec.is_usable() and not _has_own_hook(inner)
        self._hook = message_codec.ext_hook(inner._unpack_ext_hook) if self._fast else None
        self._strict = strict
        if strict and not isinstance(inner, JsonPlusSerializer):
            raise InvalidInputError(
                "strict=True works with JsonPlusSerializer, alone or in EncryptedSerializer. Leave it out."
            )

    def dumps_plain(self, value: Any, address: Address, channel: str) -> Stored:
        """The bytes before encryption."""
        try:
            return self._dumps(value)
        except Exception as error:
            raise SerializationError(
                f"Could not serialize {_where(address, channel)}, a {type(value).__name__}: {error}. Keep such "
                "objects out of the state, or pass a `serde` that handles them."
            ) from error

    def _dumps(self, value: Any) -> Stored:
        if self._fast and type(value) in message_codec.CONTAINERS:
            try:
                return Stored("msgpack", message_codec.pack(value))
            except ormsgpack.MsgpackEncodeError:
                pass  # LangGraph's serializer has its own fallback and its own error
        try:
            tag, data = self._inner.dumps_typed(value)
        except TypeError:
            if (mended := without_surrogates(value)) is value:
                raise
            tag, data = self._inner.dumps_typed(mended)
        return Stored(tag, bytes(data))

    def sealed(self, plain: Stored) -> Stored:
        if self.cipher is None:
            return plain
        name, data = self.cipher.encrypt(plain.data)
        return Stored(f"{plain.tag}+{name}", data)

    def dumps(self, value: Any, address: Address, channel: str) -> Stored:
        return self.sealed(self.dumps_plain(value, address, channel))

    def dumps_checkpoint(self, checkpoint: dict[str, Any], address: Address) -> Stored:
        try:
            return self.sealed(self._dumps(checkpoint))
        except Exception:
            for channel, value in checkpoint["channel_values"].items():
                self.dumps_plain(value, address, channel)
            return self.dumps(checkpoint, address, "(any)")

    def loads(self, value: Value, address: Address, channel: str | None) -> Any:
        if not isinstance(value, Stored):
            return value
        try:
            return self._loads(self.unsealed(value), address, channel)
        except CompatError:
            raise
        except Exception as error:
            raise _unreadable(error, value, address, channel) from error

    def open(self, checkpoint: Checkpoint | Stored, address: Address) -> Checkpoint:
        """A checkpoint with its values apart, even if it was encrypted or serialized in an unknown way."""
        opened = self._split(checkpoint)
        if isinstance(opened, Stored):
            try:
                plain = self.unsealed(opened)
            except Exception as error:
                raise _unreadable(error, opened, address, None) from error
            opened = self._split(plain)
        if isinstance(opened, Checkpoint):
            return opened
        fields = self.loads(opened, address, None)
        values = fields["channel_values"].items()
        apart: dict[str, Value] = {name: self.dumps_plain(value, address, name) for name, value in values}
        return Checkpoint({**fields, "channel_values": None}, apart)

    def _split(self, checkpoint: Checkpoint | Stored) -> Checkpoint | Stored:
        try:
            return whole.split(checkpoint)
        except DamagedDataError:
            if self.has_stock_bytes or getattr(checkpoint, "tag", None) == whole.APART_TAG:
                raise
            return checkpoint  # a custom serializer may put anything under LangGraph's tags

    def unsealed(self, value: Stored) -> Stored:
        if self.cipher is None:
            return value
        if value.tag == tree.BUNDLE_TAG:
            head, pieces = tree.unbundle(value.data)
            self._remember(head.cipher)
            return tree.assemble(head, pieces, {}, self.cipher, self._cipher_names)
        tag, sealed, name = value.tag.partition("+")
        if not sealed:
            return value
        self._remember(name)
        return Stored(tag, self.cipher.decrypt(name, value.data))

    def _remember(self, name: str | None) -> None:
        if name and name not in self._cipher_names and len(self._cipher_names) < _MOST_NAMES:
            self._cipher_names |= {name}

    def may_mix_keys(self, value: Value) -> bool:
        """Whether this is a bundle whose pieces a cipher with several keys encrypted one by one."""
        if self.cipher is None or not isinstance(value, Stored) or value.tag != tree.BUNDLE_TAG:
            return False
        return not has_one_key(self.cipher) and not tree.bundled_head(value.data).has_data_key

    def recovered(self, link: Link, thread_id: str, value: Stored) -> Stored:
        """A bundle whose pieces may be under earlier keys, opened while `link` can still look up their names.

        Any other value, and one that does not open, is returned as it is, for `loads` to read or explain.
        """
        if not self.may_mix_keys(value):
            return value
        places = [thread_id, None]
        while True:
            try:
                return self.unsealed(value)
            except tree.PieceKeyError:
                if not places:
                    return value
            except Exception:
                return value
            for name in cipher_names.find(link, places.pop(0)):
                self._remember(name)

    def loads_plain(self, plain: Stored, address: Address, channel: str | None) -> Any:
        """The object in bytes that `unsealed` gave. It raises where LangGraph would give plain data instead."""
        if self.has_stock_bytes and plain.tag == "msgpack" and not self._strict:
            self._check_classes(plain, address, channel)
        return self._loads(plain, address, channel)

    def _loads(self, plain: Stored, address: Address, channel: str | None) -> Any:
        if self._strict and plain.tag == "msgpack":
            self._check_classes(plain, address, channel)
        if self._hook is not None and plain.tag == "msgpack":
            return ormsgpack.unpackb(plain.data, ext_hook=self._hook, option=_ANY_KEY)
        return self._inner.loads_typed(plain)

    def _check_classes(self, plain: Stored, address: Address, channel: str | None) -> None:
        """LangGraph hands back plain data, with no error, for an object that it cannot rebuild."""
        if channel is None:
            for name, value in self.open(plain, address).channel_values.items():
                if isinstance(value, Stored) and value.tag == "msgpack":
                    self._check_classes(value, address, name)
            return
        lost: list[str] = []

        def hook(code: int, data: bytes) -> None:
            if code in set(Code):
                ormsgpack.unpackb(data, ext_hook=hook, option=_ANY_KEY)
            if type((self._hook or self._inner._unpack_ext_hook)(code, data)) in _PLAIN_TYPES:
                path = Ext(Code(code), packed.unpack(data)).class_path if code in set(Code) else None
                lost.append(".".join(path) if path else f"msgpack extension {code}")

        ormsgpack.unpackb(plain.data, ext_hook=hook, option=_ANY_KEY)
        if lost:
            raise SerializationError(
                f"Could not rebuild {lost[0]} in {_where(address, channel)}. Make the class importable under "
                "that name, with those fields, and allowed by the serializer's allowlist."
            )
