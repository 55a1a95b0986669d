"""What a listing needs of a conversation: its title, an excerpt, whether it has a text, and its open calls."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from langgraph_compat.thread import conversation, reviews
from langgraph_compat.thread.branch import Branch
from langgraph_compat.thread.brief import shortened
from langgraph_compat.thread.compaction import Whole
from langgraph_compat.thread.messages import MessageEntry, entries_at, flattened
from langgraph_compat.thread.thread import UNREADABLE, Thread
from langgraph_compat.wire.records import CheckpointRecord

_EXCERPT_LENGTH = 120
_NUMBER = re.compile(r"[-+.e0-9]+")
_SPACE = re.compile(r"\s+")
_TITLE = "title"


def casefolded(text: str) -> str:
    # Turkish pairs its dotted and dotless I otherwise than `casefold` does, so all four count as one letter.
    return unicodedata.normalize("NFC", text.casefold()).replace("i\u0307", "i").replace("\u0131", "i")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif type(value) in (str, int, float):
        yield str(value)


def _comparable(text: str) -> str:
    """Any white space counts as one space, since that is how a title or a page shows a line break."""
    return _SPACE.sub(" ", casefolded(text))


def _any_has(entries: Iterable[MessageEntry], wanted: str) -> bool:
    is_number, words = _NUMBER.fullmatch(wanted), wanted.split()
    for entry in entries:
        # msgpack holds text verbatim, so the bytes rule out most messages. They do not show a number in a call's
        # arguments, or text that runs across two blocks. A text block has the word "text" twice.
        needs_decoding = entry.data.count(b"\xa4text") > 2 or (is_number and b"args" in entry.data)
        stored = casefolded(entry.data.decode(errors="replace"))
        if not needs_decoding and not all(word in stored for word in words):
            continue
        for message in entry.messages:
            calls = [[call["name"], call["args"]] for call in (*message["tool_calls"], *message["invalid_tool_calls"])]
            if any(wanted in _comparable(text) for text in _strings([message["text"], message["refusal"], calls])):
                return True
    return False


def _whole(branch: Branch, is_wanted: Callable[[list[MessageEntry]], bool] | None = None) -> list[MessageEntry]:
    return [held.entry for held in Whole(branch, is_wanted).complete()]


def has_text(
    thread: Thread, record: CheckpointRecord, entries: list[MessageEntry], search: str, others: Iterable[str]
) -> bool:
    """Whether the whole conversation or one of `others` has this text. `entries` are the record's current messages."""
    wanted, current = _comparable(search), set(entries)
    if any(wanted in _comparable(text) for text in others):
        return True
    if _any_has(entries, wanted):
        return True
    whole = _whole(conversation.branch_to(thread, record, entries)) if entries else []
    return _any_has((entry for entry in whole if entry not in current), wanted)


def excerpt(message: dict[str, Any] | None) -> str | None:
    if message is None:
        return None
    calls = ", ".join(str(call["name"]) for call in (*message["tool_calls"], *message["invalid_tool_calls"]))
    said = " ".join(block["text"] for block in message["blocks"] if block["type"] in ("text", "refusal"))
    return shortened(said, _EXCERPT_LENGTH) or (f"[calls {shortened(calls, _EXCERPT_LENGTH - 8)}]" if calls else "")


def _first_said(entries: Iterable[MessageEntry]) -> dict[str, Any] | None:
    return next((m for m in flattened(entries) if m["role"] == "user" and not m["hidden"] and m["text"].strip()), None)


def first_words(
    thread: Thread, record: CheckpointRecord, entries: list[MessageEntry], oldest: CheckpointRecord | str
) -> dict[str, Any] | None:
    """The person's first message in the whole conversation. `oldest` is the oldest root checkpoint, or its id."""

    def starts_as_given(others: Iterable[MessageEntry]) -> bool:
        return bool(given and (said := _first_said(others)) and said["text"] == given["text"])

    with suppress(*UNREADABLE):
        # Most threads still hold the words of their oldest checkpoint, which one small read shows.
        first = thread.record("", oldest) if isinstance(oldest, str) else thread.opened(oldest)
        given = first and _first_said(entries_at(thread, first))
        if entries and not starts_as_given(entries):
            # Most others have only trimmed those words, which shows without a look at each later trim.
            branch = conversation.branch_to(thread, record, entries)
            is_kept = given and starts_as_given(quick := _whole(branch, starts_as_given))
            return _first_said(quick if is_kept else _whole(branch))
    return _first_said(entries)


def title_in_state(thread: Thread, record: CheckpointRecord) -> str | None:
    """The state's `title`, where applications keep theirs."""
    stored = thread.checkpoint(record.checkpoint).channel_values
    if _TITLE in stored and isinstance(title := thread.raw(_TITLE, stored[_TITLE]), str) and title.strip():
        return shortened(title, _EXCERPT_LENGTH)
    return None


def has_unanswered_calls(entries: Iterable[MessageEntry]) -> bool:
    """Whether a tool call has no result, which makes providers reject the messages."""
    return any(result is None for *_, result in reviews.paired(list(flattened(entries))))
