"""A `Link` over SQLAlchemy's `Connection`, so that an engine's hooks, options and logging apply to our statements."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, exc
from sqlalchemy.util import await_only

from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import Row

# A server-side cursor cannot write, and without parameters psycopg would leave a doubled "%" as it is.
_OPTIONS: dict[str, Any] = {"stream_results": False, "yield_per": None, "no_parameters": False}


class EngineLink(Link):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._postgres = connection.dialect.name == "postgresql"
        self._is_psycopg = connection.dialect.driver.startswith("psycopg")
        self._driver: Any = connection.connection.driver_connection
        self.schema_map = connection.get_execution_options().get("schema_translate_map") or {}
        # Whether BEGIN and COMMIT are ours to send, since the driver sends none, or none that takes the write lock.
        self._is_manual = not self._postgres or bool(getattr(connection.connection.dbapi_connection, "autocommit", 0))
        self._ended_drivers_transaction = False
        self._commits = 0

    @property
    def _is_open(self) -> bool:
        """Whether the database has a transaction open, whoever began it."""
        if not self._postgres:
            return bool(self._driver.in_transaction)
        return bool(self._driver.pgconn.transaction_status if self._is_psycopg else self._driver.is_in_transaction())

    def _send(self, text: str, params: Any) -> list[Row]:
        try:
            result = self._connection.exec_driver_sql(text, params, _OPTIONS)
            return list(map(tuple, result.fetchall())) if result.returns_rows else []
        except exc.DBAPIError as error:
            if error.orig is None:
                raise
            raise error.orig from error.orig.__cause__  # the wrapper's text quotes stored values

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        if self._is_psycopg:
            return self._send(sql.in_format_style(text), sql.by_number(args))
        if self._postgres and self._commits:
            # asyncpg would reuse a statement that it prepared before the commit, in another of a pooler's sessions.
            text = f"{text} /* {self._commits} */"
        return self._send(text, tuple(args))

    def execute_many(self, text: str, rows: Sequence[Sequence[Any]]) -> None:
        if self._postgres:
            return super().execute_many(text, rows)
        self._send(text, list(map(tuple, rows)))

    def sleep(self, seconds: float) -> None:
        await_only(asyncio.sleep(seconds)) if self._connection.dialect.is_async else time.sleep(seconds)

    def _begin(self, write: bool) -> None:
        if self._is_manual:
            return super()._begin(write)
        # By option, since a `begin` hook's first query would make SET TRANSACTION fail.
        if self._connection.in_transaction():
            self._end(commit=True)
        self._connection.execution_options(isolation_level="READ COMMITTED" if write else "REPEATABLE READ")

    def _end(self, *, commit: bool) -> None:
        if self._is_manual:
            return super()._end(commit=commit)
        self._commits += 1
        self._connection.commit() if commit else self._connection.rollback()

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        if self._is_manual or self.inherited:
            yield
            return
        self._connection.commit()
        self._connection.execution_options(isolation_level="AUTOCOMMIT")
        yield
        self._connection.commit()
        self._connection.execution_options(isolation_level="READ COMMITTED")

    def start(self) -> None:
        if self._is_manual and not self._connection.in_transaction():
            self._connection.begin()  # its hook may send a BEGIN
        if self._postgres:
            # A `checkout` hook began it, and may have set a tenant that lasts only as long as it does.
            self.inherited = self._is_open
        elif self._is_open:
            # It is deferred, so a write after a read would fail at once instead of waiting its turn.
            self.execute("COMMIT")
            self._ended_drivers_transaction = True

    def finish(self, *, commit: bool) -> None:
        if self._ended_drivers_transaction and not self._is_open:
            self.execute("BEGIN")  # the driver or a hook expects to end one
        self._connection.commit() if commit else self._connection.rollback()
        if self._postgres and self._is_manual and self._is_open:
            self.execute("COMMIT" if commit else "ROLLBACK")


@contextmanager
def engine_link(connection: Connection) -> Iterator[Link]:
    link = EngineLink(connection)
    link.start()
    try:
        yield link
    except Exception:
        with suppress(Exception):  # the first error is the one to report
            link.finish(commit=False)
        raise
    link.finish(commit=True)
