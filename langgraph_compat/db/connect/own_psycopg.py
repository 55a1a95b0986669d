"""A `Connection` over a psycopg connection that nobody else uses.

It goes to psycopg's `pq` layer, since a cursor costs a short write a fifth of its time.
"""

import sys
import threading
from collections.abc import Sequence
from itertools import count
from typing import Any

from psycopg import OperationalError, errors, generators
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, ExecStatus, Format

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects.base import Row

_MOST_STATEMENTS = 128
_SUCCEEDED = frozenset([ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK])
# The statement is gone, or a table changed the type of its result.
_NEEDS_PREPARING = ("26000", "0A000")


class _Statement:
    def __init__(self, connection: Any, text: str, size: int) -> None:
        self.text, self.formats = text.encode(), [PyFormat.AUTO] * size
        self.adapter = Transformer(connection)
        # By the types of the parameters. None once it has run with those, and is prepared the next time.
        self.names: dict[Any, bytes | None] = {}
        self.has_loaders = False


def _may_block() -> bool:
    """libpq's own wait hands the GIL over once, not five times. But it lets no Ctrl-C and no other greenlet in."""
    modules = sys.modules
    return threading.get_ident() != threading.main_thread().ident and not ("gevent" in modules or "eventlet" in modules)


class PsycopgConnection(Connection):
    def __init__(self, connection: Any) -> None:
        self._connection, self._pgconn = connection, connection.pgconn
        self._may_prepare = connection.prepare_threshold is not None
        self._statements: dict[str, _Statement] = {}
        self._numbers, self._has_prepared = count(), False

    def execute(self, text: str, args: Sequence[Any] = ()) -> list[Row]:
        statement = self._statements.get(text) or self._new_statement(text, len(args))
        adapter, pgconn, blocks = statement.adapter, self._pgconn, _may_block()
        values = adapter.dump_sequence(args, statement.formats)
        types, formats = adapter.types, adapter.formats
        if name := statement.names.get(types) or (args and self._prepared(statement, types)):
            send = pgconn.exec_prepared if blocks else pgconn.send_query_prepared
            result = send(name, values, formats, Format.BINARY)
        else:
            send = pgconn.exec_params if blocks else pgconn.send_query_params
            result = send(statement.text, values, types, formats, Format.BINARY)
        if not blocks:
            result = self._awaited()
        if result.status not in _SUCCEEDED:
            if getattr(error := self._error(result), "sqlstate", None) in _NEEDS_PREPARING:
                del self._statements[text]
            raise error
        if not (size := result.ntuples):
            return []
        adapter.set_pgresult(result, set_loaders=not (name and statement.has_loaders))
        statement.has_loaders = bool(name)
        try:
            return adapter.load_rows(0, size, tuple)
        finally:
            result.clear()  # the adapter outlives the call

    def _new_statement(self, text: str, size: int) -> _Statement:
        if len(self._statements) >= _MOST_STATEMENTS:
            self._statements.clear()
            if self._has_prepared:
                self._has_prepared = False
                self.execute("DEALLOCATE ALL")
        return self._statements.setdefault(text, _Statement(self._connection, text, size))

    def _prepared(self, statement: _Statement, types: Any) -> bytes | None:
        if not self._may_prepare or types not in statement.names:
            statement.names[types] = None
            return None
        name = b"compat_%d" % next(self._numbers)
        self._pgconn.send_prepare(name, statement.text, types)
        if (result := self._awaited()).status not in _SUCCEEDED:
            raise self._error(result)
        statement.names[types], self._has_prepared = name, True
        return name

    def _awaited(self) -> Any:
        results = self._connection.wait(generators.execute(self._pgconn))
        return next((result for result in results if result.status not in _SUCCEEDED), results[-1])

    def _error(self, result: Any) -> Exception:
        error = errors.error_from_result(result)
        if error.sqlstate is None and self._pgconn.status == ConnStatus.BAD:
            return OperationalError(str(error))
        return error

    def close(self) -> None:
        self._connection.close()
