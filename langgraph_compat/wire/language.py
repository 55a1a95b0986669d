"""Which language wrote a record. No column says so, but the encodings do."""

from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.records import Checkpoint, CheckpointRecord, LooseWrites, Serialized, ThreadItem, Value

Language: TypeAlias = Literal["python", "js"]
T = TypeVar("T")

# A checkpoint key on the JS rows that this library writes. Its value is the version of what we add to them.
MARK = "compat_js"
MARK_VERSION = 1
# The version of a row that has the names and shapes of JS's stock agent, where version 1 kept Python's.
AGENT_MARK_VERSION = 2
# An entry in such a row's `versions_seen`. JS hands those on to its own checkpoints, as it does no field of ours.
TRACE = "__stock_agent__"
JS_TAGS = frozenset({"json", "bytes"})


class PerLanguage(NamedTuple, Generic[T]):
    """One thing as each language knows it."""

    python: T
    js: T

    def of(self, language: Language) -> T:
        return self.js if language == "js" else self.python


def other(language: Language) -> Language:
    return "python" if language == "js" else "js"


def is_js_value(value: Value) -> bool:
    return isinstance(value, Serialized) and value.tag in JS_TAGS


def language_of(item: ThreadItem) -> Language | None:
    """The language whose stock saver can continue from this item, or None if it does not show."""
    if isinstance(item, LooseWrites):
        # Old Python releases wrote JSON too, so only the other answer is certain.
        return None if all(is_js_value(write.value) for write in item.writes) else "python"
    if not isinstance(item, CheckpointRecord):
        return "python"  # LangGraph.js has no transcripts.
    stored = item.checkpoint
    if isinstance(stored, Checkpoint):
        return _language_of_checkpoint(stored)
    if stored.tag != "json":
        return "python"
    try:
        opened = sqlite_document.split(stored)
    except DamagedDataError:  # A user's own serializer may put anything under this tag.
        return "python"
    assert isinstance(opened, Checkpoint)
    return _language_of_checkpoint(opened) or "js"


def _language_of_checkpoint(checkpoint: Checkpoint) -> Language | None:
    if MARK in checkpoint.fields:
        return "js"
    values = checkpoint.channel_values.values()
    if (
        not checkpoint.ts.endswith("Z")
        or any(isinstance(version, str) for version in checkpoint.channel_versions.values())
        or not all(is_js_value(value) for value in values)
    ):
        return "python"
    has_json = any(isinstance(value, Serialized) and value.tag == "json" for value in values)
    # On Postgres, Python always stores this key and JS never does.
    return "js" if has_json or "channel_values" not in checkpoint.fields else None
