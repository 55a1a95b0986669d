"""The read-only JSON routes. Their OpenAPI description decides which parameters each one takes."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from typing import Any

from flask import Response, request

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.thread import catalog, checkpoints, conversation, listing
from langgraph_compat.thread.brief import is_encrypted
from langgraph_compat.thread.messages import MESSAGES
from langgraph_compat.thread.thread import NotFoundError, Thread
from langgraph_compat.ui import finding
from langgraph_compat.ui.openapi import DESCRIPTION
from langgraph_compat.ui.overview import THREADS_PER_PAGE
from langgraph_compat.ui.source import Source
from langgraph_compat.wire.records import CheckpointRecord

PREFIX = "/api/"
# A filter that has to read each thread answers after this long, with the cursor from which to go on.
SEARCH_SECONDS = 10.0

Json = dict[str, Any]


def response(body: Json, status: int = 200) -> Response:
    text = json.dumps(body, allow_nan=False, default=datetime.isoformat)
    return Response(f"{text}\n", status, mimetype="application/json")


def _check_parameters(path: str) -> None:
    """A misspelt filter is refused, since leaving it out would list other people's threads."""
    known = {one["name"]: one for one in DESCRIPTION["paths"][path]["get"]["parameters"]}
    for name in known:
        if known[name].get("required") and name not in request.args:
            raise InvalidInputError(f"{path} needs the parameter {name!r}.")
    for name, values in request.args.lists():
        if name == "token":
            continue
        if name not in known:
            raise InvalidInputError(f"{path} has no parameter {name!r}. It takes {', '.join(known) or 'none'}.")
        schema, text = known[name]["schema"], values[0]
        if len(values) > 1 and schema["type"] != "array":
            raise InvalidInputError(f"Give the parameter {name!r} only once.")
        if schema["type"] == "boolean" and text not in ("true", "false"):
            raise InvalidInputError(f"Give the parameter {name!r} as true or false.")
        if (most := schema.get("maximum")) and not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= most):
            raise InvalidInputError(f"Give the parameter {name!r} as a number from 1 to {most}.")


def _threads(source: Source) -> Json:
    args = request.args
    query, limit = finding.query_of(args.to_dict(), args.getlist("meta")), args.get("limit", THREADS_PER_PAGE, type=int)
    with source.open() as db:
        page = finding.page(db, query, source.key, args.get("after") or None, limit, SEARCH_SECONDS)
    if page.errors and args.get("skip_unreadable") != "true":
        error = page.errors[0]
        raise type(error)(f"{error} To list the threads that can be read, add skip_unreadable=true.")
    return {"threads": list(map(asdict, page.threads)), "after": page.stopped_at, "skipped": page.unreadable}


def _thread(source: Source) -> Json:
    with source.open() as db:
        return asdict(listing.one(db, request.args["id"], source.key))


def _at_checkpoint(source: Source, read: Callable[[Thread, CheckpointRecord], Json]) -> Json:
    thread_id = request.args["id"]

    def find(thread: Thread) -> Json:
        if not catalog.has_thread(thread.conn, thread_id):
            raise NotFoundError(f"There is no thread {thread_id!r}. {PREFIX}threads lists the ids.")
        return read(thread, checkpoints.find(thread, request.args.get("ns"), request.args.get("checkpoint")))

    with source.open() as db:
        return db.snapshot(lambda conn: find(Thread(conn, thread_id, source.key)))


def _messages(source: Source) -> Json:
    args, limit = request.args, request.args.get("limit", type=int)

    def read(thread: Thread, record: CheckpointRecord) -> Json:
        found = conversation.read(
            thread,
            record,
            args.get("channel", MESSAGES),
            pending="checkpoint" not in args,
            full=args.get("full") == "true",
            before=args.get("before") or None,
            limit=limit and limit + 1,
        )
        if limit is None or len(found) <= limit:
            return {"messages": found, "before": None}
        return {"messages": found[-limit:], "before": found[-limit]["cursor"]}

    return _at_checkpoint(source, read)


def _state(source: Source) -> Json:
    def read(thread: Thread, record: CheckpointRecord) -> Json:
        # State that the key does not open is an error, whether it is stored in one piece or by channel.
        shown = checkpoints.describe(thread, record)
        if shown["values"] is None or is_encrypted([shown["values"], shown["writes"]]):
            raise thread.why_unreadable(record)
        return shown

    return _at_checkpoint(source, read)


ROUTES: dict[str, Callable[[Source], Json]] = {
    f"{PREFIX}threads": _threads,
    f"{PREFIX}thread": _thread,
    f"{PREFIX}messages": _messages,
    f"{PREFIX}state": _state,
    f"{PREFIX}openapi.json": lambda source: DESCRIPTION,
}


def answer(source: Source, path: str) -> Response:
    _check_parameters(path)
    return response(ROUTES[path](source))
