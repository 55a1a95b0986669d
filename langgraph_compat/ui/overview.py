"""The pages about the whole database: its threads, and its storage."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast

from flask import render_template, request

from langgraph_compat.db.database import Database
from langgraph_compat.errors import DatabaseError
from langgraph_compat.maintenance import sizes
from langgraph_compat.thread import listing, metadata
from langgraph_compat.thread.tasks import Status
from langgraph_compat.thread.thread import Key
from langgraph_compat.ui.tally import Tally
from langgraph_compat.ui.text import link

Opener = Callable[[], Database]

THREADS_PER_PAGE = 40
MOST_COUNTED = 10_000
# A filter that has to read each thread stops after this long, and the next page goes on from there.
SEARCH_SECONDS = 1.5
_LARGEST = 15


class Overview:
    def __init__(self, open_database: Opener, key: "Key | None") -> None:
        self._open, self._key = open_database, key
        self._counts, self._stats = Tally(self._count), Tally(self._measure)

    def _count(self) -> dict[str, int]:
        with self._open() as db:
            return {
                "interrupted": listing.count(db, "interrupted", self._key, at_most=MOST_COUNTED),
                "failed": listing.count(db, "failed", self._key, at_most=MOST_COUNTED),
            }

    def _measure(self) -> sizes.Stats:
        with self._open() as db:
            return sizes.stats(db, _LARGEST)

    def threads(self) -> str:
        search, status, after = (request.args.get(name) or None for name in ("q", "status", "after"))
        # The form sends a new pair first, and it replaces an earlier filter on the same key.
        given = reversed(request.args.getlist("meta"))
        pairs = sorted({pair.partition("=")[0]: pair for pair in given if pair}.values())
        # `listing.page` refuses an unknown status, so the cast is safe.
        query = listing.ThreadQuery("recent", metadata.parse(pairs) or None, cast(Status, status), search)
        with self._open() as db:
            page = listing.page(db, query, self._key, after=after, limit=THREADS_PER_PAGE + 1, seconds=SEARCH_SECONDS)
        shown = page.threads[:THREADS_PER_PAGE]
        counts = None
        with suppress(DatabaseError):  # counting scans the table, and may time out where listing a page does not
            counts = self._counts.get(timeout=0.3)
        return render_template(
            "threads.html",
            page=page,
            threads=shown,
            older=shown[-1].cursor if len(page.threads) > len(shown) else page.stopped_at,
            counts=counts,
            most_counted=MOST_COUNTED,
            search=search,
            status=status,
            pairs=pairs,
            after=after,
            per_page=THREADS_PER_PAGE,
            here=partial(link, "/", q=search, status=status, meta=pairs),
        )

    def storage(self) -> str:
        return render_template("storage.html", tally=self._stats.get(timeout=1))
