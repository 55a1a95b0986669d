"""One thread's records as rows of the target database, in the target layout."""

from dataclasses import replace

from langgraph_compat.backends.base import Backend
from langgraph_compat.backends.bulk import Lose, TableRows
from langgraph_compat.backends.changes import Pieces
from langgraph_compat.db import piece_queries
from langgraph_compat.db.rows import in_order, write_rows
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.base import Layout, layout_named
from langgraph_compat.transfer.recoding import Recoding
from langgraph_compat.wire import compact
from langgraph_compat.wire.language import Language, is_js_value, language_of
from langgraph_compat.wire.records import (
    THREAD,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Serialized,
    ThreadItem,
    Transcript,
    TranscriptEntry,
)


class _ValueEncoder:
    """Gives values their stored form. A bundle has only the compact form, so it takes that in every layout."""

    def __init__(self, pieces: Pieces, layout: Layout, recoding: Recoding) -> None:
        self._recoding = recoding
        self._encode = layout.encoder(pieces, recoding.cipher)
        self._unbundle = layout_named("compact").encoder(pieces, recoding.cipher)
        self._last: dict[str, tuple[Serialized, Serialized]] = {}

    def __call__(self, channel: str, value: Serialized) -> Serialized:
        if (last := self._last.get(channel)) is None or last[0] != value:
            encode = self._unbundle if value.tag in compact.BUNDLE_TAGS else self._encode
            last = self._last[channel] = value, encode(channel, self._recoding.serialized(channel, value))
        return last[1]


class ThreadEncoder:
    """Give each of a thread's items to `shaped`, in order, and the result straight on to `rows`."""

    def __init__(self, backend: type[Backend], layout: Layout, recoding: Recoding, lose: Lose) -> None:
        self._layout, self._recoding = layout, recoding
        self.writer = backend.bulk_writer()(backend, recoding, layout.encodes_each_value, lose)
        self._language: Language | None = None
        self._pieces = Pieces()
        # Writes have their own encoder, so that a small write does not displace the pieces of its channel's value.
        self._encode_value = _ValueEncoder(self._pieces, layout, recoding)
        self._encode_write = _ValueEncoder(self._pieces, layout, recoding)

    def shaped(self, item: ThreadItem) -> ThreadItem:
        """The item as reading it back from the target will give it."""
        if isinstance(item, LooseWrites):
            return LooseWrites(item.address, in_order(item.writes))
        if not isinstance(item, CheckpointRecord):
            return item
        is_js = self._language_of(item) == "js" and not self._recoding.hides
        if self._recoding.hides and self._language == "js":
            raise RefusedError(
                f"Thread {item.address.thread_id!r} would be in LangGraph.js form, which cannot hold what the "
                'target\'s serializer writes. Convert it with layout="python", or give the target as a URL or path.'
            )
        if len(item.writes) > 1:
            item = CheckpointRecord(item.address, item.parent_id, item.checkpoint, item.metadata, in_order(item.writes))
        return self.writer.shaped(item, is_js)

    def _language_of(self, record: CheckpointRecord) -> Language:
        language = language_of(record)
        if language is None:
            has_values = isinstance(record.checkpoint, Checkpoint) and record.checkpoint.channel_values
            return self._language or ("python" if has_values or self._layout.encodes_each_value else "js")
        has_python_writes = language == "js" and not all(is_js_value(write.value) for write in record.writes)
        if has_python_writes or self._language not in (None, language):
            raise RefusedError(
                f"Thread {record.address.thread_id!r} mixes rows of LangGraph and LangGraph.js. Choose one "
                'language for it with --layout python or --layout js (layout="python" or "js").'
            )
        self._language = language
        return language

    def rows(self, item: ThreadItem) -> TableRows:
        if isinstance(item, Transcript):
            return {"transcripts": [item]}
        if isinstance(item, TranscriptEntry):
            return {"entries": [(*item[:-1], *self._recoding.sealed("entries", item.value))]}
        if isinstance(item, CheckpointRecord) and THREAD in item.metadata:
            item = replace(item, metadata=self._recoding.sealed_title(item.metadata))
        rows = self.writer.rows(item, self._encode_value) if isinstance(item, CheckpointRecord) else {}
        writes = write_rows(item.address, item.writes)
        rows["writes"] = [(*row[:-2], *self._encode_write(row[-3], Serialized(*row[-2:]))) for row in writes]
        if self._pieces.new:
            self.writer.needs_our_saver |= not self._layout.encodes_each_value
            rows["pieces"] = piece_queries.rows_of(item.address.thread_id, self._pieces.new)
            self._pieces.new.clear()
            self._pieces.old.clear()
        return rows
