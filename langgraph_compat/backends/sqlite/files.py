"""Which file a SQLite name stands for, and creating it for its owner alone."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from langgraph_compat.errors import InvalidInputError

MEMORY = ":memory:"
_URI = re.compile(r"file:(?://(?P<host>[^/]*))?(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?")


class SqliteFile(NamedTuple):
    path: Path
    # The options of a `file:` URI.
    query: str = ""

    def create(self) -> None:
        """Make it with mode 0600, which SQLite gives its logs too, unless it exists or its URI forbids that.

        It is made under another name, since closing a descriptor drops every lock that this process holds on
        that file, and another thread's SQLite may open it as soon as it has its own name.
        """
        path = os.path.realpath(self.path)
        if os.path.exists(path) or dict(parse_qsl(self.query)).get("mode", "rwc") != "rwc":
            return
        with suppress(OSError):  # it exists by now, or SQLite will say why it cannot
            descriptor, temporary = tempfile.mkstemp(prefix=".new-", dir=os.path.dirname(path))
            try:
                os.close(descriptor)
                os.chmod(temporary, 0o600)
                os.link(temporary, path)
            finally:
                os.unlink(temporary)


def no_file_named() -> InvalidInputError:
    return InvalidInputError(
        "The SQLite address names no file, as happens when a variable is not set, so every thread would vanish "
        'on close. Give the path of a file, or ":memory:" for a database that may vanish.'
    )


def file_named(name: str, *, is_uri: bool = True) -> SqliteFile | None:
    """None if `name` asks for memory. One that SQLite would take for a temporary database is refused."""
    query = ""
    if is_uri and (uri := _URI.match(name)):
        name, query = unquote(uri["path"], errors="surrogateescape").partition("\0")[0], uri["query"] or ""
        options = dict(parse_qsl(query))
        if options.get("mode") == "memory" or options.get("vfs") == "memdb":
            return None
        if name and uri["host"] not in (None, "", "localhost"):
            raise InvalidInputError("A file: URI takes no host. Write file:relative.db or file:///absolute.db.")
        if os.name == "nt":
            name = re.sub(r"^/(?=\w:)", "", name)
    if not name.strip():
        raise no_file_named()
    return None if name == MEMORY else SqliteFile(Path(name).absolute(), query)
