"""What every format offers, and exact round trips through patches."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from hashlib import sha256
from typing import Any, ClassVar, TypeAlias

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.formats import fields, validation
from langgraph_compat.formats.fields import Fields, fits, record
from langgraph_compat.formats.state import Builder, Snapshot, clamped, import_mark, note_dropped_rows, snapshot_of
from langgraph_compat.formats.validation import Note, storable
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.thread import Thread
from langgraph_compat.wire import session_format
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.plain import plain
from langgraph_compat.wire.records import CheckpointRecord, Metadata
from langgraph_compat.wire.values import ignore

# What a thread's state does not hold of a file, so that an export can give the file back.
#
# An import works out what an export would write, and keeps the differences from the original. They are
# applied only to that same output, so they never undo a later change.

Patch: TypeAlias = dict[str, str]


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _changes(old: Any, new: Any, path: list[Any]) -> Iterator[list[Any]]:
    """`[path, value]` sets a value, and `[path]` removes a key."""
    if type(old) is dict and type(new) is dict:
        yield from ([[*path, key]] for key in old if key not in new)
        for key, value in new.items():
            yield from _changes(old[key], value, [*path, key]) if key in old else [[[*path, key], value]]
    elif type(old) is list and type(new) is list and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from _changes(before, after, [*path, index])
    elif type(old) is not type(new) or old != new:
        yield [path, new]


def between(derived: Any, original: Any) -> Patch:
    # The changes are kept as ASCII text, since JSONB changes numbers and rejects NUL.
    return {"of": digest(derived), "changes": json.dumps(list(_changes(derived, original, [])), separators=(",", ":"))}


def is_empty(patch: Patch) -> bool:
    return patch["changes"] == "[]"


def applied(patch: Any, derived: dict[str, Any]) -> dict[str, Any] | None:
    """The original, or None if `derived` is not what the patch was made for."""
    if not isinstance(patch, dict) or patch.get("of") != digest(derived):
        return None
    result = copy.deepcopy(derived)
    try:
        for (*parents, last), *value in json.loads(patch["changes"]):
            holder = result
            for step in parents:
                holder = holder[step]
            if value:
                holder[last] = value[0]
            else:
                del holder[last]
    except (LookupError, TypeError, ValueError):
        raise DamagedDataError("What was kept of an imported file does not parse. Import the file again.") from None
    return result


class Format(ABC):
    name: ClassVar[str]

    @abstractmethod
    def likeness(self, document: Any) -> int:
        """How many of this format's keys the document has. A damaged file is still recognised by the rest."""

    @abstractmethod
    def check(self, document: Any) -> None:
        """Raise `FieldError` unless the document is valid in this format."""

    @abstractmethod
    def thread_id(self, document: Any) -> str | None: ...

    @abstractmethod
    def to_thread(self, document: Any, thread_id: str, note: Note) -> list[CheckpointRecord]: ...

    @abstractmethod
    def from_thread(self, thread: Thread, note: Note) -> Any: ...

    def losses(self, document: Any, thread_id: str) -> Losses:
        """What a checked document shows, and its thread would lack."""
        return Losses(thread_id)

    def mask(self, document: Any, masked: Callable[[Metadata], Metadata]) -> None:  # noqa: B027
        """Pass a checked document's metadata, if the format has any, through `masked`."""


class SingleState(Format):
    """One JSON object. It is stored as a session with one save, in which each key is a channel."""

    FIELDS: ClassVar[Fields]
    ID: ClassVar[str | None] = None
    # The key with the time of saving, and the one with the time at which the work began.
    SAVED: ClassVar[str]
    STARTED: ClassVar[str | None] = None

    def __init__(self) -> None:
        self._document_type = record(self.FIELDS)

    @abstractmethod
    def derive(self, snapshot: Snapshot, own: dict[str, Any], note: Note) -> dict[str, Any]:
        """The document. `own` has the state's values that are right for the field of their name."""

    def to_state(self, document: dict[str, Any], thread_id: str) -> dict[str, Any]:
        return document

    def snapshot(self, thread: Thread, latest: CheckpointRecord, note: Note) -> Snapshot:
        return snapshot_of(thread, latest, note)

    def likeness(self, document: Any) -> int:
        return len(self.FIELDS.keys() & document) if type(document) is dict else 0

    def check(self, document: Any) -> None:
        if type(document) is dict and "version" in self.FIELDS:
            validation.require_version(document, 1)
        fields.check(document, self._document_type)

    def thread_id(self, document: Any) -> str | None:
        return document[self.ID] if self.ID else None

    def to_thread(self, document: Any, thread_id: str, note: Note) -> list[CheckpointRecord]:
        state = self.to_state(storable(document, note), thread_id)
        saved = clamped(document[self.SAVED])
        started = min(saved, clamped(document[self.STARTED or self.SAVED]))
        derived = self._document(Snapshot(thread_id, state, saved, saved), list(state), ignore)
        builder = Builder(thread_id, self.name)
        mark = {"keys": json.dumps(list(state)), "saved": document[self.SAVED]}
        checkpoint = builder.add(state, saved, mark | {"patch": between(derived, document)})
        checkpoint.fields[session_format.KEYS] = [session_format.spell_text(key) for key in state]
        counted = {"message_count": len(state[MESSAGES])} if type(state.get(MESSAGES)) is list else {}
        times = validation.utc_text(started, "+00:00"), validation.utc_text(saved, "+00:00")
        builder.records[0].metadata[session_format.MARK] = session_format.new_mark(*times, {}, counted)
        return builder.records

    def from_thread(self, thread: Thread, note: Note) -> Any:
        snapshot, mark = self.latest(thread, note)
        keys = json.loads(mark.get("keys", "[]"))
        notes: list[str] = []
        derived = self._document(snapshot, keys, notes.append)
        if (document := applied(mark.get("patch"), derived)) is None:
            document = derived
            for text in notes:
                note(text)
        note_dropped_rows(thread, note, history=False)
        if left := [key for key in (*snapshot.state, *snapshot.unstored) if key not in document and key != MESSAGES]:
            note(f"these state keys are dropped: {', '.join(map(repr, dict.fromkeys(left)))}")
        return {key: document[key] for key in (*keys, *document) if key in document}

    def latest(self, thread: Thread, note: Note) -> tuple[Snapshot, Metadata]:
        """The latest state, and the newest mark of an import in this format."""
        latest = thread.roots[-1]
        snapshot = self.snapshot(thread, thread.at(latest), note)
        marked = {address: mark for address in thread.roots if (mark := import_mark(thread, address, self.name))}
        if not marked:
            return snapshot, {}
        mark = marked[last := max(marked)]
        if last != latest:  # A graph keeps only its own channels, so the others are as they last were.
            snapshot = replace(snapshot, state=snapshot_of(thread, thread.at(last), note).state | snapshot.state)
        has_gone_on = last != latest or "patch" not in mark
        if has_gone_on and snapshot.state.get(self.SAVED) == mark["saved"]:
            del snapshot.state[self.SAVED]  # the checkpoint's own time takes its place
        return snapshot, mark

    def own_fields(self, snapshot: Snapshot, note: Note) -> dict[str, Any]:
        own = {}
        for key, kind in self.FIELDS.items():
            if key in snapshot.state and key != MESSAGES:
                if fits(value := plain(snapshot.state[key], note), kind):
                    own[key] = value
                else:
                    note(f"the state's {key!r} is not as this format needs it, and is replaced or adapted")
        return own

    def _document(self, snapshot: Snapshot, imported_keys: list[str], note: Note) -> dict[str, Any]:
        known = self.derive(snapshot, self.own_fields(snapshot, note), note)
        added = [key for key in imported_keys if key not in self.FIELDS and key in snapshot.state]
        ordered = {key: known[key] for key in self.FIELDS if key in known}
        return ordered | {key: plain(snapshot.state[key], note) for key in added}
