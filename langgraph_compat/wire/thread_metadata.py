"""A thread's own metadata, title and pin, and the one rule that reads them from its root checkpoints' metadata.

Each key has the value that the first checkpoint with that key gives it. A checkpoint with the mark `THREAD` replaces
all that came before. The mark is in a row of the thread itself, so whoever copies or deletes the thread takes it along.
A run repeats it as a spare mark, which counts only once another program has pruned the rows that it was read from.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from langgraph_compat.wire import json_codec, secrets
from langgraph_compat.wire.records import COPIED, DELTA_COUNTERS, KEPT, THREAD, Metadata, Serialized

# The keys that describe one checkpoint or run, and so never a thread.
STEP_KEYS = ("source", "step", "parents", "writes", "run_id", "thread_id", "thread_ts", DELTA_COUNTERS)
_STEP_PREFIXES = ("checkpoint_", "compat_", "__")
# LangChain and LangGraph add these keys by themselves. Agent Server names the user in `langgraph_auth_user_id`.
_LIBRARY_KEY = re.compile(r"ls_|lc_|langgraph_(?!auth_)")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def is_thread_key(key: str) -> bool:
    return key not in STEP_KEYS and not key.startswith(_STEP_PREFIXES)


def application_keys(metadata: Metadata) -> set[str]:
    keys = (key for key, value in metadata.items() if value is not None)
    return {key for key in keys if is_thread_key(key) and not _LIBRARY_KEY.match(key)}


class OneOf(tuple[Any, ...]):
    """A value in a metadata filter that matches any of its items."""


def choices(key: str, value: Any) -> list[Any]:
    """The stored values that a filter's value matches. An id is often a number in one run and text in another."""
    given = list(value) if isinstance(value, OneOf) else [] if value is None else [value]
    if type(value) is int:
        given.append(str(value))
    elif isinstance(value, str) and _INTEGER.fullmatch(value):
        given.append(int(value))
    elif isinstance(value, str) and _UUID.fullmatch(value):
        given += {value.lower(), value.upper()} - {value}
    return [form for one in given for form in secrets.stored_forms(key, one)]


def digest(value: Any) -> str:
    return hashlib.sha256(json_codec.render(value)).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class ThreadMetadata:
    # None stands for a key that was removed, which no later run sets again.
    values: Metadata = field(default_factory=dict)
    # The title that was given, as text or as an encrypting or custom serializer wrote it.
    title: str | Serialized | None = None
    pinned: bool = False
    # By key, the digests of the other values that runs have given, such as a reviewer's id. Only an erasure reads them.
    others: dict[str, list[str]] = field(default_factory=dict)
    # The keys that `keep_metadata` left readable.
    kept: frozenset[str] = field(default=frozenset(), compare=False)

    def _has(self, key: str, value: Any) -> bool:
        return any(json_codec.contains(self.values, {key: one}) for one in choices(key, value))

    def matches(self, wanted: Metadata) -> bool:
        return all(self._has(key, value) for key, value in wanted.items())

    def mentions(self, wanted: Metadata) -> bool:
        """Whether the thread has each wanted value now, or had it in some run."""
        return all(
            self._has(key, value) or any(digest(one) in self.others.get(key, ()) for one in choices(key, value))
            for key, value in wanted.items()
        )

    def shown(self, keep: Iterable[str] = ()) -> Metadata:
        keys = application_keys(self.values)
        return secrets.shown({key: value for key, value in self.values.items() if key in keys}, {*keep, *self.kept})

    def with_values(self, values: Metadata) -> "ThreadMetadata":
        """With `values` in place of its own, which it remembers among the others."""
        return replace(self, values=values, others=_others(self.others, self.values.items(), values))

    def marked(self, metadata: Metadata) -> Metadata:
        """A checkpoint's metadata with this as its mark. Secrets that an official saver stored are not repeated."""
        values = secrets.masked(self.values, self.kept)
        mark = {"metadata": values, "title": _spelled(self.title), "pinned": self.pinned, "others": self.others}
        return metadata | {THREAD: {name: part for name, part in mark.items() if part}}

    def spare(self, given: Metadata, excluded: Collection[str], start_id: str) -> Metadata:
        """What a run with the metadata `given` adds to its checkpoints, so that each alone says whose the thread is."""
        own = {key: value for key, value in self.values.items() if key not in excluded and not _LIBRARY_KEY.match(key)}
        if self.title is None and not self.pinned and all(given.get(key) == value for key, value in own.items()):
            return {}
        return {THREAD: replace(self, values=own, others={}).marked({})[THREAD] | {"spare": start_id}}


def _spelled(title: str | Serialized | None) -> str | list[str] | None:
    return [title.tag, title.data.hex()] if isinstance(title, Serialized) else title


def _part(mark: Any, name: str) -> Metadata:
    return part if isinstance(mark, dict) and isinstance(part := mark.get(name), dict) else {}


def title_in(metadata: Metadata) -> str | Serialized | None:
    match metadata.get(THREAD):
        case {"title": str(text)}:
            return text
        case {"title": [str(tag), str(data)]}:
            with suppress(ValueError):
                return Serialized(tag, bytes.fromhex(data))
    return None


def spare_since(metadata: Metadata) -> str:
    """The id of the checkpoint from which the run started that left this spare mark, if it is one."""
    return str(mark.get("spare", "")) if isinstance(mark := metadata.get(THREAD), dict) else ""


def with_title(metadata: Metadata, title: str | Serialized) -> Metadata:
    return metadata | {THREAD: metadata[THREAD] | {"title": _spelled(title)}}


def _others(known: Metadata, given: Iterable[tuple[str, Any]], values: Metadata) -> dict[str, list[str]]:
    found = {key: dict.fromkeys(map(str, digests)) for key, digests in known.items() if isinstance(digests, list)}
    for key, value in given:
        if value is not None and value != values.get(key) and not _LIBRARY_KEY.match(key):
            # The digest of a secret is taken of its masked form, which is costly to guess.
            found.setdefault(key, {})[digest(secrets.masked({key: value})[key])] = None
    return {key: list(digests) for key, digests in found.items()}


def _given_by(document: Metadata) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in document.items() if value is not None and is_thread_key(key)]


def of_checkpoints(documents: Iterable[Metadata], inner: Sequence[Metadata] = ()) -> ThreadMetadata:
    """From the metadata of a thread's root checkpoints, oldest first.

    That of its subgraphs, `inner`, only says who took part, unless a run that was killed has stored nothing else.
    """
    own: Metadata = {}
    # Earlier releases marked only the checkpoints of a copy. Their keys count until a run of the copy gives its own.
    copied: Metadata = {}
    marked: Metadata = {}
    spare: Metadata = {}
    given, kept = [item for document in inner for item in _given_by(document)], set[str]()
    for document in list(documents) or inner:
        given += (items := _given_by(document))
        if isinstance(mark := document.get(THREAD), dict):
            if "spare" not in mark:
                marked, own, copied = document, dict(_part(mark, "metadata")), {}
                continue
            spare = document
        for key, value in items:
            (copied if COPIED in document else own).setdefault(key, value)
        kept.update(map(str, document[KEPT]) if isinstance(document.get(KEPT), list) else ())
    marked = marked or spare
    mark = marked.get(THREAD, {})
    values = copied | own | (_part(mark, "metadata") if marked is spare else {})
    kept.update(map(str, listed) if isinstance(listed := values.pop(KEPT, None), list) else ())
    others = _others(_part(mark, "others"), given, values)
    return ThreadMetadata(values, title_in(marked), mark.get("pinned") is True, others, frozenset(kept))
