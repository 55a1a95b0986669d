"""The database that the viewer reads, and the commands that its pages suggest for it."""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from langgraph_compat.db.database import Database
from langgraph_compat.errors import DatabaseError, InvalidInputError
from langgraph_compat.thread.thread import Key

_SUGGESTION = re.compile(r"`langgraph-compat (threads|verify|migrate|history|show)`")


class Source:
    def __init__(self, open_database: Callable[[], Database], key: "Key | None") -> None:
        self._open, self.key = open_database, key
        with open_database() as db:
            db.read(lambda conn: None)  # a wrong address fails now, in the terminal
            self.description = db.connector.description
            # What follows each suggested command.
            self.command_note = " The password is left out, so give it in PGPASSWORD." if db.connector.secrets else ""
            self._address, self._options = (
                db.connector.argument,
                [f"--schema={name}"] if (name := db.schema_name) else [],
            )

    @contextmanager
    def open(self) -> Iterator[Database]:
        """Each request opens the database anew, so a slow request holds up no other, and a migration is noticed."""
        with self._open() as db:
            try:
                db.read(lambda conn: None)
            except InvalidInputError as error:  # the address worked at the start, so the file has gone since
                raise DatabaseError(str(error)) from error
            yield db

    def command(self, name: str, *arguments: str) -> str:
        """A shell command on this database. It has no password."""
        return shlex.join(["langgraph-compat", name, *self._options, self._address, *arguments])

    def runnable(self, message: str, thread_id: str | None = None) -> str:
        """An error's message, with the arguments of each command that it suggests."""

        def complete(found: re.Match[str]) -> str:
            is_of_thread = found[1] in ("history", "show") and thread_id is not None
            return f"`{self.command(found[1], *(['--', str(thread_id)] if is_of_thread else []))}`"

        completed, count = _SUGGESTION.subn(complete, message)
        return completed + self.command_note if count else message
