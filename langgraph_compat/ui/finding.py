"""The threads that the list's parameters ask for, on a page or as JSON."""

from dataclasses import replace
from typing import Any, cast

from langgraph_compat.db.database import Database
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.thread import listing, metadata
from langgraph_compat.thread.listing import Page, ThreadQuery
from langgraph_compat.thread.thread import Key
from langgraph_compat.wire.records import Metadata

# A cursor that starts so is among the threads that were found by their ids. No other cursor has a dot.
_BY_ID = "id."
CHOICES = {"status": listing.STATUSES, "run": listing.RUN_STATES, "pinned": ("true",), "unanswered": ("true",)}


class FilterError(InvalidInputError):
    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.parameter = parameter


def _metadata(pairs: list[str]) -> Metadata:
    for pair in pairs:
        if not all(pair.partition("=")[:2]):
            raise FilterError("meta", f"{pair!r} is not a metadata filter. Write KEY=VALUE, as in user_id=42.")
    try:
        return metadata.parse(pairs)
    except InvalidInputError as error:
        raise FilterError("meta", str(error)) from None


def query_of(given: dict[str, str], pairs: list[str]) -> ThreadQuery:
    """`given` has the parameters, and `pairs` each value of `meta`."""
    for name, choices in CHOICES.items():
        if given.get(name, choices[0]) not in choices:
            raise FilterError(
                name, f"There is no {name} {given[name]!r}. Choose {', '.join(choices)}, or leave it out."
            )
    status, run = (cast(Any, given.get(name)) for name in ("status", "run"))
    search = given.get("q", "").strip() or None
    query = ThreadQuery("recent", _metadata(pairs) or None, status, search, run=run)
    return query._replace(pinned="pinned" in given, unanswered="unanswered" in given)


def page(db: Database, query: ThreadQuery, key: "Key | None", after: str | None, limit: int, seconds: float) -> Page:
    """`stopped_at` is the cursor of the next page, if there may be one.

    A search first gives the threads whose id starts with its text, which SQL finds without reading any.
    """
    found, text = Page([], []), query.search
    if text and (after is None or after.startswith(_BY_ID)):
        by_id, start = query._replace(search=None, id_start=text), after and after.removeprefix(_BY_ID)
        threads, errors, stopped_at = listing.page(db, by_id, key, start, limit + 1, seconds=seconds)
        threads = [replace(thread, cursor=_BY_ID + thread.cursor) for thread in threads]
        found, after = Page(threads, errors, stopped_at and _BY_ID + stopped_at), None
    if (wanted := limit + 1 - len(found.threads)) and not found.stopped_at:
        threads, errors, stopped_at = listing.page(db, query, key, after, wanted, seconds=seconds)
        others = [thread for thread in threads if not (text and thread.thread_id.startswith(text))]
        stopped_at = threads[-1].cursor if len(threads) == wanted else stopped_at
        found = Page(found.threads + others, found.errors + errors, stopped_at)
    if len(found.threads) > limit:
        return Page(found.threads[:limit], found.errors, found.threads[limit - 1].cursor)
    return found
