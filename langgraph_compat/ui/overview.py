"""The pages about the whole database: its threads, and its storage."""

from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import NamedTuple

from flask import render_template, request

from langgraph_compat.db.database import Database
from langgraph_compat.errors import DatabaseError
from langgraph_compat.maintenance import sizes
from langgraph_compat.thread import listing
from langgraph_compat.thread.listing import Page, ThreadQuery
from langgraph_compat.ui import finding
from langgraph_compat.ui.source import Source
from langgraph_compat.ui.tally import Tally
from langgraph_compat.ui.text import link

THREADS_PER_PAGE = 40
MOST_COUNTED = 10_000
# A filter that has to read each thread stops after this long, and the next page goes on from there.
SEARCH_SECONDS = 1.5
# How long the list waits for the counts of the whole database.
TALLY_SECONDS = 0.3
# The results that follow a filtered page are counted up to this number, and for about this long.
_MOST_FOLLOWING, _COUNT_SECONDS = 500, 0.3
# The number of earlier pages that an address remembers. A cursor leads only forward.
_LONGEST_TRAIL = 25
_LARGEST = 15


class Place(NamedTuple):
    """Where a page of the list starts, with the numbers of threads that were listed and passed over before it."""

    after: str | None = None
    seen: int = 0
    skipped: int = 0

    @classmethod
    def parse(cls, text: str) -> "Place":
        with suppress(ValueError):
            seen, skipped, after = text.split(".", 2)
            return cls(after or None, int(seen), int(skipped))
        return cls()

    def __str__(self) -> str:
        return f"{self.seen}.{self.skipped}.{self.after or ''}"


def _typed_pairs() -> list[str]:
    """The values of `meta` without stray spaces. The form sends a new pair first, and it replaces one of its key."""
    typed = ([part.strip() for part in pair.partition("=")] for pair in reversed(request.args.getlist("meta")))
    return sorted({parts[0]: "".join(parts) for parts in typed if any(parts)}.values())


class Overview:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._counts, self._stats = Tally(self._count), Tally(self._measure)

    def _count(self) -> dict[str | None, int]:
        """By status, and under None all threads."""
        with self._source.open() as db:
            return {
                None: listing.count(db, None),
                "interrupted": listing.count(db, "interrupted", self._source.key, at_most=MOST_COUNTED),
                "failed": listing.count(db, "failed", self._source.key, at_most=MOST_COUNTED),
            }

    def _measure(self) -> sizes.Stats:
        with self._source.open() as db:
            return sizes.stats(db, _LARGEST)

    def threads(self) -> tuple[str, int]:
        args, pairs = request.args, _typed_pairs()
        given = {name: text for name in ("q", *finding.CHOICES) if (text := args.get(name, "").strip())}
        here = partial(link, "/", **given, meta=pairs)
        form = {"given": given, "pairs": pairs, "here": here, "typed": "", "hint": None}
        try:
            query = finding.query_of(given, pairs)
        except finding.FilterError as error:
            # The newest pair goes back into its box, where it can be corrected.
            if error.parameter == "meta":
                form |= {"typed": (typed := args["meta"]), "pairs": [p for p in pairs if _key(p) != _key(typed)]}
            return render_template("filters.html", **form | {"hint": error}), 400
        place = Place(args.get("after") or None, args.get("seen", 0, type=int), args.get("skipped", 0, type=int))
        with self._source.open() as db:
            page = finding.page(db, query, self._source.key, place.after, THREADS_PER_PAGE, SEARCH_SECONDS)
            following = Place(page.stopped_at, place.seen + len(page.threads), place.skipped + page.unreadable)
            total, is_exact = self._total(db, query, page, following)
            if not total and is_exact and query.metadata:
                form["hint"] = self._misspelt(db, list(query.metadata))
        counts = None
        with suppress(DatabaseError):  # counting scans the table, and may time out where listing a page does not
            counts = self._counts.get(timeout=TALLY_SECONDS)

        def url(to: Place, trail: list[str]) -> str:
            return here(after=to.after, seen=to.seen or None, skipped=to.skipped or None, back=trail[-_LONGEST_TRAIL:])

        trail = args.getlist("back")
        return render_template(
            "threads.html",
            **form,
            page=page,
            place=place,
            skipped=following.skipped,
            # A page with no match is left out of the trail, since it would lead forward again by itself.
            older=following.after and url(following, [*trail, str(place)] if page.threads else trail),
            newer=trail and url(Place.parse(trail[-1]), trail[:-1]),
            total=total,
            is_exact=is_exact,
            counts=counts,
            most_counted=MOST_COUNTED,
            per_page=THREADS_PER_PAGE,
        ), 200

    def _total(self, db: Database, query: ThreadQuery, page: Page, following: Place) -> tuple[int, bool]:
        """The number of results, and whether there can be no more."""
        # Without a filter, the background count gives the number.
        if following.after is None or len(page.threads) < THREADS_PER_PAGE or query == ThreadQuery("recent"):
            return following.seen, following.after is None
        rest = finding.page(db, query, self._source.key, following.after, _MOST_FOLLOWING, _COUNT_SECONDS)
        return following.seen + len(rest.threads), rest.stopped_at is None

    def _misspelt(self, db: Database, keys: list[str]) -> finding.FilterError | None:
        recent = listing.page(db, ThreadQuery("recent"), self._source.key, limit=THREADS_PER_PAGE).threads
        known = sorted({key for thread in recent for key in thread.metadata})
        for key in keys:
            if known and key not in known:
                close = get_close_matches(key.lower(), known, 1)
                advice = f"Did you mean {close[0]}?" if close else f"They have {', '.join(known[:10])}."
                return finding.FilterError("meta", f"The newest threads have no key {key!r}. {advice}")
        return None

    def storage(self) -> str:
        with self._source.open():  # a kept figure must not stand in for a database that has gone
            return render_template("storage.html", tally=self._stats.get(timeout=1))


def _key(pair: str) -> str:
    return pair.partition("=")[0].strip()
