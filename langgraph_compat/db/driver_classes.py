"""Our errors as instances of a driver's class too, so that `except` clauses written for an official saver match."""

import sqlite3
from functools import cache
from typing import Any, TypeVar

from langgraph_compat import errors
from langgraph_compat.errors import CompatError, SchemaError

E = TypeVar("E", bound=CompatError)

_SQLITE_FIELDS = ("sqlite_errorcode", "sqlite_errorname")
# The rest of psycopg's `diag` can quote a row, and its `pgconn` holds the password.
_DIAG_FIELDS = ("severity", "severity_nonlocalized", "schema_name", "table_name", "column_name", "constraint_name")
_PICKLED = (*_SQLITE_FIELDS, "sqlstate", "_info", "_encoding", "_pgconn", "report", "__notes__")


@cache
def _both(ours: type, theirs: type) -> Any:
    public = next(kind for kind in ours.__mro__ if kind.__module__ == errors.__name__)

    def reduce(error: CompatError) -> tuple[Any, ...]:
        return _new, (public, theirs, error.args), {key: value for key, value in vars(error).items() if key in _PICKLED}

    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__reduce__": reduce})


def _new(ours: type, theirs: type, args: tuple[Any, ...]) -> Any:
    kind = _both(ours, theirs)
    return kind.__new__(kind, *args)


def _as_class(error: E, theirs: type[BaseException], **fields: Any) -> E:
    mixed: E = _new(type(error), theirs, error.args)
    vars(mixed).update(vars(error), **fields)
    return mixed.with_traceback(error.__traceback__)


def _as_psycopg(error: E, theirs: type[BaseException], **diag: str | None) -> E:
    from psycopg.pq import DiagnosticField

    info = {DiagnosticField[name.upper()]: value.encode() for name, value in diag.items() if value is not None}
    return _as_class(error, theirs, sqlstate=diag.get("sqlstate"), _info=info, _encoding="utf-8", _pgconn=None)


def like(error: E, cause: Any, reason: str = "") -> E:
    """`error` with the class and the codes of `cause`, if that is of a driver that the official savers use."""
    if isinstance(cause, sqlite3.Error) or type(cause) is ValueError:  # the second is aiosqlite's
        return _as_class(error, type(cause), **{key: vars(cause)[key] for key in _SQLITE_FIELDS if key in vars(cause)})
    if type(cause).__module__.partition(".")[0] not in ("psycopg", "psycopg_pool"):
        return error
    diag = {name: getattr(cause.diag, name) for name in _DIAG_FIELDS}
    primary = reason if cause.sqlstate else None
    return _as_psycopg(error, type(cause), sqlstate=cause.sqlstate, message_primary=primary, **diag)


def is_drivers(error: CompatError) -> bool:
    return hasattr(error, "diag") or isinstance(error, sqlite3.Error)


def like_failed_statement(error: SchemaError, database: str) -> SchemaError:
    """We look at the tables first, where an official saver's statement would fail."""
    if database == "sqlite":
        return _as_class(error, sqlite3.OperationalError, sqlite_errorcode=1, sqlite_errorname="SQLITE_ERROR")
    import psycopg

    theirs = psycopg.errors.lookup(error.sqlstate) if error.sqlstate else psycopg.ProgrammingError
    return _as_psycopg(error, theirs, sqlstate=error.sqlstate)
