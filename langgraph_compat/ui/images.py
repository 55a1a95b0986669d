"""A message's inline image, which a browser asks for apart from its page."""

from base64 import b64decode
from collections.abc import Iterator

import xxhash
from flask import Response, request

from langgraph_compat.thread import checkpoints
from langgraph_compat.thread.compaction import Whole
from langgraph_compat.thread.conversation import branch_to
from langgraph_compat.thread.messages import MessageEntry, entries_at, flattened
from langgraph_compat.thread.thread import NotFoundError, Thread
from langgraph_compat.ui.source import Source

PATH = "/thread/image"


def key_of(block: dict[str, str]) -> str:
    """A hash of an image's content, so that an old link never leads to a different one."""
    return xxhash.xxh3_128_hexdigest(f"{block['mime_type']},{block['base64']}".encode())


def _entries(thread: Thread) -> Iterator[MessageEntry]:
    """The checkpoint's messages, and then those for which the history has to be read."""
    record = checkpoints.find(thread, request.args.get("ns"), request.args.get("checkpoint"))
    yield from reversed(entries_at(thread, record))
    branch = branch_to(thread, record, entries_at(thread, record, pending=False))
    yield from (held.entry for held in Whole(branch).complete())


def _find(thread: Thread) -> dict[str, str]:
    for message in flattened(entry for entry in _entries(thread) if b"image/" in entry.data):
        for block in message["blocks"]:
            if block["type"] == "image" and key_of(block) == request.args["key"]:
                return dict(block)
    raise NotFoundError("This checkpoint has no such image any more. Open the thread again.")


def image(source: Source) -> Response:
    """An image in `blocks` is never of a type that can hold a script."""
    with source.open() as db:
        block = db.snapshot(lambda conn: _find(Thread(conn, request.args["id"], source.key)))
    encoded = block["base64"].rstrip("=")
    # A lone character at the end holds no whole byte.
    return Response(b64decode(encoded[: len(encoded) - (len(encoded) % 4 == 1)] + "=="), mimetype=block["mime_type"])
