"""Masking the secrets in metadata on their way out of a database or into one, and saying which were masked."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from langgraph_compat.wire import secrets
from langgraph_compat.wire.records import CheckpointRecord, Metadata

T = TypeVar("T")


class Masking:
    def __init__(self, keep: Iterable[str] | None = None, *ends: object) -> None:
        """The keys in `keep` are not masked, nor is the `keep_metadata` of each of `ends` that is a `SQLSaver`."""
        self.keep = {keep} if isinstance(keep, str) else set(keep or ())
        self.keep.update(*(getattr(getattr(end, "_compat", None), "kept", ()) for end in ends))
        self._found: set[str] = set()

    def metadata(self, metadata: Metadata) -> Metadata:
        after = secrets.masked(metadata, self.keep)
        if after == metadata:
            return metadata
        self._found.update(secrets.masked_keys(metadata, self.keep))
        return after

    def item(self, item: T) -> T:
        """The item with its metadata masked. It is the same object if there is nothing to mask."""
        if isinstance(item, CheckpointRecord) and (after := self.metadata(item.metadata)) is not item.metadata:
            return replace(item, metadata=after)
        return item

    @property
    def notes(self) -> list[str]:
        names = ", ".join(map(repr, sorted(self._found)))
        advice = "to keep one, name it with --keep-metadata (keep_metadata=)"
        return [f"a digest takes the place of each secret under the metadata keys {names}; {advice}"] if names else []
