"""Listening for browsers, and the database of the demo."""

import logging
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

import waitress
from flask import Flask

from langgraph_compat.archive.api import import_archive
from langgraph_compat.errors import InvalidInputError


def listen(host: str, port: int) -> socket.socket:
    # A hosts file can send "localhost" anywhere, and only loopback is served without the user's own token.
    address = "127.0.0.1" if host.lower() == "localhost" else host
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InvalidInputError(
            f"Cannot listen on port {port} of {host!r}: {reason}. Choose another --port or --host."
        ) from None


def serve(app: Flask, listener: socket.socket, announce: Callable[[str], None]) -> None:
    """Serve until interrupted. `announce` gets the URL once the server is listening."""
    # Waitress warns whenever a request waits for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server = waitress.create_server(app, sockets=[listener], threads=6, max_request_body_size=4096)
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        announce(f"http://{f'[{host}]' if ':' in host else host}:{port}/")
        server.run()
    finally:
        server.close()


@contextmanager
def sample_database() -> Iterator[str]:
    """A temporary file with the threads that fixtures/viewer/generate.py wrote."""
    with tempfile.TemporaryDirectory(prefix="langgraph-compat-", ignore_cleanup_errors=True) as folder:
        with resources.as_file(resources.files("langgraph_compat.ui") / "samples.jsonl.gz") as samples:
            import_archive(path := str(Path(folder, "samples.db")), samples)
        yield path
