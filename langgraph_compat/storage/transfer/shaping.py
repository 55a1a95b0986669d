"""Records in the form that the target database and their language's official saver expect."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.storage.rows import in_order
from langgraph_compat.storage.transfer.reading import opened
from langgraph_compat.storage.transfer.sends import SendPlacer, has_sends
from langgraph_compat.storage.transfer.versions import BlobVersions
from langgraph_compat.wire import codec, postgres_form, whole
from langgraph_compat.wire.js.language import Language, is_js_value, language_of
from langgraph_compat.wire.records import Checkpoint, CheckpointRecord, LooseWrites, Stored, ThreadItem, Value

_NOT_IN_JSONB = re.compile("[\0\ud800-\udfff]")
_METADATA = "(metadata)"
# The first bytes of msgpack's containers, extensions and byte strings.
_NOT_PRIMITIVE = frozenset([*range(0x80, 0xA0), *range(0xC4, 0xCA), *range(0xD4, 0xD9), *range(0xDC, 0xE0)])


class Shaper:
    """Follows one thread. What it returns is what reading the target will give."""

    def __init__(self, postgres: bool, compact: bool, lose: Callable[[str, str], None], hides: bool = False) -> None:
        """With `hides`, every value is to pass through a cipher or a custom serializer."""
        self.postgres, self.compact, self._lose, self._hides = postgres, compact, lose, hides
        self.sends = SendPlacer(postgres, lose)
        self.language: Language | None = None
        # Postgres: the channels of the last record whose blobs no earlier record had.
        self.new_blobs: set[str] = set()
        self._versions = BlobVersions()

    def close(self) -> None:
        self._versions.close()

    def shaped(self, item: ThreadItem) -> ThreadItem:
        if isinstance(item, LooseWrites):
            return LooseWrites(item.address, in_order(item.writes))
        if not isinstance(item, CheckpointRecord):
            return item
        is_js = self._language_of(item) == "js" and not self._hides
        if self._hides and self.language == "js":
            raise RefusedError(
                f"Thread {item.address.thread_id!r} would be in LangGraph.js form, which cannot hold what the "
                'target\'s serializer writes. Convert it with layout="python", or give the target as a URL or path.'
            )
        if len(item.writes) > 1:
            item = CheckpointRecord(item.address, item.parent_id, item.checkpoint, item.metadata, in_order(item.writes))
        record = self.sends.placed(opened(item) if self.postgres or self.compact else item)
        checkpoint, metadata = record.checkpoint, record.metadata
        if self.postgres:
            metadata = self._for_jsonb(metadata)
            if isinstance(checkpoint, Checkpoint):
                placed = _as_blobs(checkpoint) if self._hides else _for_postgres(checkpoint, is_js)
                checkpoint, self.new_blobs = self._versions.distinct(record.address, placed)
        # The compact layout keeps a checkpoint's fields in the clear, and old Sends are among them.
        elif isinstance(checkpoint, Checkpoint) and (not self.compact or (self._hides and has_sends(checkpoint))):
            checkpoint = _for_sqlite(checkpoint, is_js)
        return CheckpointRecord(record.address, record.parent_id, checkpoint, metadata, record.writes)

    def _language_of(self, record: CheckpointRecord) -> Language:
        language = language_of(record)
        if language is None:
            has_values = isinstance(record.checkpoint, Checkpoint) and record.checkpoint.channel_values
            return self.language or ("python" if has_values or self.compact else "js")
        has_python_writes = language == "js" and not all(is_js_value(write.value) for write in record.writes)
        if has_python_writes or self.language not in (None, language):
            raise RefusedError(
                f"Thread {record.address.thread_id!r} mixes rows of LangGraph and LangGraph.js. Choose one "
                'language for it with --layout python or --layout js (layout="python" or "js").'
            )
        self.language = language
        return language

    def _for_jsonb(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return {self._for_jsonb(key): self._for_jsonb(item) for key, item in value.items()}
        if kind is list:
            return [self._for_jsonb(item) for item in value]
        if kind is int or (kind is str and value.isascii() and "\0" not in value):
            return value
        if postgres_form.survives_jsonb(value):
            return value
        if kind is str:
            self._lose(_METADATA, "a NUL or an unpaired surrogate, which Postgres cannot store and would drop")
            return _NOT_IN_JSONB.sub("", value)
        if not math.isfinite(value):
            self._lose(_METADATA, "NaN or an infinity, which Postgres would store as null")
            return None
        return int(Decimal(repr(value))) if value else 0.0  # the same number, as JSONB prints it


def _as_blobs(checkpoint: Checkpoint) -> Checkpoint:
    return Checkpoint(checkpoint.fields, {name: codec.as_stored(v) for name, v in checkpoint.channel_values.items()})


def _for_postgres(checkpoint: Checkpoint, is_js: bool) -> Checkpoint:
    if is_js:
        fields = {key: field for key, field in checkpoint.fields.items() if key != "channel_values"}
        return Checkpoint(fields, checkpoint.channel_values)
    if "channel_values" not in checkpoint.fields:  # written by a release that had no inline values
        return checkpoint
    versions = checkpoint.channel_versions
    values = {name: _placed(value, name in versions) for name, value in checkpoint.channel_values.items()}
    return Checkpoint(checkpoint.fields, values)


def _placed(value: Value, has_version: bool) -> Value:
    """A primitive inline, and anything else as a blob. Without a version there can be no blob."""
    fits = postgres_form.belongs_inline if has_version else postgres_form.survives_jsonb
    if not isinstance(value, Stored):
        return value if fits(value) else codec.as_stored(value)
    if value.tag == "msgpack":
        may_fit = bool(value.data) and value.data[0] not in _NOT_PRIMITIVE
    else:
        may_fit = value.tag == "null" or (value.tag == "json" and value.data.lstrip(b"-").isdigit())
    try:
        loaded = codec.load(value) if may_fit else value
    except DamagedDataError:  # a user's serializer may put anything under these tags
        return value
    return loaded if may_fit and fits(loaded) and codec.as_stored(loaded) == value else value


def _for_sqlite(checkpoint: Checkpoint, is_js: bool) -> Checkpoint | Stored:
    tags = {value.tag for value in checkpoint.channel_values.values() if isinstance(value, Stored)}
    # The first Python savers wrote JSON too.
    joined = whole.join(checkpoint, js=is_js or tags == {"json"})
    return checkpoint if joined.tag == whole.APART_TAG else joined
