"""Statements through psycopg's `pq` layer, since a cursor costs a short write a fifth of its time."""

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any

from psycopg import OperationalError, errors, generators
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format, TransactionStatus
from xxhash import xxh3_64_hexdigest

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Row

MOST_STATEMENTS = 100
# The session has lost a prepared statement, or has one of its name, or a table changed the type of its result.
_LOST_TRACK = ("26000", "42P05", "0A000")
_SUCCEEDED = frozenset([ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK])
_numbers = count()


class _Statement:
    def __init__(self, connection: Any, text: str, size: int) -> None:
        self.text, self.formats = text.encode(), [PyFormat.AUTO] * size
        # A proxy, so that the connection stays free to be collected. Bytes in an array are escaped by its settings.
        context: Any = SimpleNamespace(adapters=connection.adapters, connection=weakref.proxy(connection))
        self.adapter = Transformer(context)
        # The types of the parameters with which it has run. With the same ones again, it is prepared.
        self.types: set[Any] = set()
        self.loads_for: bytes | None = None


def _may_block() -> bool:
    """libpq's own wait hands the GIL over once, not five times. But it lets no Ctrl-C and no other greenlet in."""
    modules = sys.modules
    return threading.get_ident() != threading.main_thread().ident and not ("gevent" in modules or "eventlet" in modules)


def _awaited(connection: Any) -> Any:
    results = connection.wait(generators.execute(connection.pgconn))
    return next((result for result in results if result.status not in _SUCCEEDED), results[-1])


def _error(result: Any) -> Exception:
    """One with no SQLSTATE is libpq's own. It can report a failed send before it marks the connection as bad."""
    error = errors.error_from_result(result)
    return OperationalError(str(error)) if error.sqlstate is None else error


class PsycopgConnection(Connection):
    """Over a UTF-8 connection of our own. Another thread that closed it during libpq's wait would crash the process."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._known: OrderedDict[str, _Statement] = OrderedDict()
        # The prepared statements, by their text and types.
        self._names: dict[tuple[bytes, Any], bytes] = {}

    @property
    def is_idle(self) -> bool:
        return bool(self.connection.pgconn.transaction_status == TransactionStatus.IDLE)

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        connection, blocks = self.connection, _may_block()
        if (statement := self._known.get(text)) is not None:
            self._known.move_to_end(text)
        else:
            statement = self._new(connection, text, len(args))
        adapter, pgconn = statement.adapter, connection.pgconn
        values = adapter.dump_sequence(args, statement.formats)
        types, formats = adapter.types, adapter.formats
        if name := self._names.get((statement.text, types)) or self._prepared(connection, statement, types):
            send = pgconn.exec_prepared if blocks else pgconn.send_query_prepared
            result = send(name, values, formats, Format.BINARY)
        else:
            send = pgconn.exec_params if blocks else pgconn.send_query_params
            result = send(statement.text, values, types, formats, Format.BINARY)
        if not blocks:
            result = _awaited(connection)
        if result.status not in _SUCCEEDED:
            if getattr(error := _error(result), "sqlstate", None) in _LOST_TRACK:
                self._names.pop((statement.text, types), None)
            raise error
        if not (size := result.ntuples):
            return []
        adapter.set_pgresult(result, set_loaders=name is None or name is not statement.loads_for)
        statement.loads_for = name
        try:
            return adapter.load_rows(0, size, tuple)
        finally:
            result.clear()  # the adapter outlives the call

    def _new(self, connection: Any, text: str, size: int) -> _Statement:
        """One with no parameters is never prepared. It may be the ROLLBACK before which nothing else can run."""
        statement = _Statement(connection, text, size)
        if size:
            if len(self._known) >= MOST_STATEMENTS:
                _, oldest = self._known.popitem(last=False)
                for types in oldest.types:
                    if name := self._names.pop((oldest.text, types), None):
                        self.execute(f"DEALLOCATE {name.decode()}")
            self._known[text] = statement
        return statement

    def _prepared(self, connection: Any, statement: _Statement, types: Any) -> bytes | None:
        if types not in statement.types or connection.prepare_threshold is None:
            statement.types.add(types)
            return None
        # Behind a pooler the session may be another client's, so a name must never stand for another statement.
        name = f"compat_{xxh3_64_hexdigest(repr((statement.text, types)).encode())}_{next(_numbers)}".encode()
        connection.pgconn.send_prepare(name, statement.text, types)
        if (result := _awaited(connection)).status not in _SUCCEEDED:
            raise _error(result)
        self._names[statement.text, types] = name
        return name
