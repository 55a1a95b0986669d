"""Stored text, times and links, as the templates show them."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import xxhash
from flask import request
from markupsafe import Markup
from rich.filesize import decimal

from langgraph_compat._json import orjson
from langgraph_compat.thread.brief import abbreviated

# Control characters, those that reorder text, and surrogates, which cannot be encoded.
_UNSEEN = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A page holds at most this many characters of one value, and links to the rest.
_LONGEST = 10_000


def visible(value: Any) -> Any:
    """Every value that a template prints passes through this, before it is escaped as HTML."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), value)


def link(path: str, **query: Any) -> str:
    """Ids go in the query, since a browser rewrites a path that has "..", and a server one that has "%2F"."""
    given = {name: value for name, value in query.items() if value is not None and value != []}
    encoded = urlencode(given, doseq=True, quote_via=quote, safe=":", errors="backslashreplace")
    return (request.script_root if request else "") + (f"{path}?{encoded}" if encoded else path)


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value or '""'
    try:
        indented = orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()
    except TypeError:  # a lone surrogate, or very deep nesting
        return json.dumps(value, ensure_ascii=False)
    return json.dumps(value, ensure_ascii=False) if len(indented) <= 80 else indented


def brief(value: Any, length: int = 120) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= length else f"{text[: length - 1]}…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def utc(time: datetime | str) -> datetime:
    parsed = datetime.fromisoformat(time) if isinstance(time, str) else time
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def age(time: datetime, now: datetime | None = None) -> str:
    seconds = ((now or datetime.now(UTC)) - time).total_seconds()
    if not -60 < seconds < 30 * 86_400:
        return f"{time.day} {time:%b %Y}"
    for length, unit in (86_400, "day"), (3_600, "hour"), (60, "minute"), (1, "second"):
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "under a second ago"


def duration(seconds: float) -> str:
    for length, unit in (86_400, "d"), (3_600, "h"), (60, "min"), (1, "s"):
        if seconds >= length:
            return f"{seconds / length:.{1 if seconds < 10 * length else 0}f} {unit}"
    return f"{seconds * 1000:.0f} ms"


class Folded(NamedTuple):
    # The part that shows while the text is folded. None if the text is short enough to show whole.
    start: str | None
    text: str
    length: int
    # The key for a link to the whole value, if `text` is cut short.
    key: str | None


class Folds:
    """The long values of one page. The page's URL with `text=KEY` gives one of them whole."""

    def __init__(self) -> None:
        self.whole: dict[str, bytes] = {}

    def key(self, value: Any) -> str:
        data = as_text(value).encode(errors="backslashreplace")
        # The key is a hash of the content, so an old link never leads to a different value.
        self.whole[key := xxhash.xxh3_128_hexdigest(data)] = data
        return key

    def fold(self, text: str, lines: int) -> Folded:
        shown = abbreviated(text)[:_LONGEST]
        start = "\n".join(shown[: lines * 100].split("\n")[:lines])
        # Folding is not worth it for a line or two, since the control takes as much room.
        is_short = len(shown) - len(start) < 160 and shown.count("\n", len(start)) < 3
        return Folded(None if is_short else start, shown, len(text), None if shown == text else self.key(text))


FILTERS: dict[str, Callable[..., Any]] = {
    "age": age,
    "as_text": as_text,
    "brief": brief,
    "counted": counted,
    "duration": duration,
    "number": "{:,}".format,
    "size": decimal,
    "utc": utc,
}
