"""Driver errors: which may pass by themselves, and what to tell the user about the rest."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import exc

from langgraph_compat.errors import CompatError, DatabaseError

_DRIVERS = ("psycopg", "psycopg_pool", "asyncpg", "sqlite3", "aiosqlite")
# libpq gives no SQLSTATE for a refused login, only text.
_REFUSED_LOGIN = (
    "authentication failed",
    "does not exist",
    "no password",
    "pg_hba.conf",
    "no such",
    "denied",
)
# What follows these in a driver's message can be a stored value.
_SQLITE_QUOTE = " with text "
_QUOTES = ("\nDETAIL:", "\nCONTEXT:", _SQLITE_QUOTE)
_READ_ONLY = "The database is read-only. Connect to the primary, or make the file and its folder writable."
_DISK_FULL = "Free some disk space and repeat the call; stored threads are whole."
_NO_TABLE = "A table is missing. Run `langgraph-compat migrate`, or check `schema=`."
_FIXES = {
    "25006": _READ_ONLY,
    "SQLITE_READONLY": _READ_ONLY,
    "53100": _DISK_FULL,
    "SQLITE_FULL": _DISK_FULL,
    "SQLITE_IOERR": "Check the disk and its free space, then repeat the call.",
    "42501": "Grant this role SELECT, INSERT, UPDATE and DELETE on the checkpoint tables.",
    "42P01": _NO_TABLE,
    "25P02": "Roll back the connection's failed transaction first.",
    "42P05": "Behind PgBouncer, pass the URL, or connect with prepare_threshold=None.",
    "26000": "Behind PgBouncer, pass the URL, or connect with prepare_threshold=None.",
    "54000": "Use a shorter id, or store a smaller value.",
    "SQLITE_TOOBIG": "Store a smaller value.",
    "SQLITE_BUSY": "Another writer holds the file. Let it finish, or raise `busy_timeout`.",
    "SQLITE_NOTADB": "Check the path: this file is not a SQLite database.",
    "SQLITE_CORRUPT": "Restore the file from a backup.",
    "SQLITE_CANTOPEN": "Check the path and the permissions of the file and its folder.",
}


def driver_error(error: BaseException) -> BaseException | None:
    """The driver's error that `error` is or wraps. None if it comes from elsewhere."""
    if isinstance(error, CompatError):
        return None
    if isinstance(error, exc.DBAPIError):
        return error.orig
    # SQLAlchemy 2.1 re-raises asyncpg's errors at connection time as classes of its dialect.
    module = type(error).__module__.removeprefix("sqlalchemy.dialects.postgresql.")
    from_driver = module.partition(".")[0] in _DRIVERS
    # asyncpg lets socket errors through, and aiosqlite reports a closed connection as a ValueError.
    closed = isinstance(error, ValueError) and str(error) in ("no active connection", "Connection closed")
    return error if from_driver or closed or isinstance(error, ConnectionError | exc.TimeoutError) else None


def code(error: BaseException | None) -> str:
    """The SQLSTATE, or SQLite's primary result code by name. Empty if there is none."""
    if isinstance(error, sqlite3.Error):
        return "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
    return getattr(error, "sqlstate", None) or ""


def is_disconnect(error: BaseException) -> bool:
    state = code(error)
    if state:
        return state.startswith(("08", "57P0")) or state in ("53300", "25P03")
    if isinstance(error, sqlite3.Error):
        return False
    kind = type(error).__name__
    lost = kind in ("OperationalError", "ConnectionTimeout", "InterfaceError") or isinstance(error, OSError)
    return lost and not any(words in str(error) for words in _REFUSED_LOGIN)


def is_conflict(error: BaseException) -> bool:
    """A deadlock or a serialization failure, which rolled the transaction back."""
    return code(error) in ("40001", "40P01")


def is_denied(error: BaseException | None) -> bool:
    return code(error) in ("42501", "25006", "SQLITE_READONLY")


def spoils_connection(error: BaseException) -> bool:
    """Whether the connection may be broken, in mid-statement, or attached to a demoted server."""
    if not isinstance(error, Exception):
        return not isinstance(error, GeneratorExit)
    cause = driver_error(error)
    return cause is not None and (is_disconnect(cause) or code(cause) == "25006")


def _explained(error: BaseException, database: str, secrets: tuple[str, ...]) -> DatabaseError:
    # Only the first line: the server's detail and context can quote stored values.
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0].partition(_SQLITE_QUOTE)[0]
    for secret in secrets:
        reason = reason.replace(secret, "***")
    if "same thread" in reason:
        fix = "LangGraph saves from other threads: connect with check_same_thread=False."
    elif "no such table" in reason:
        fix = _NO_TABLE
    elif isinstance(error, exc.TimeoutError):
        reason, fix = "every connection stayed busy", "Raise `pool_size`, or look for a stuck transaction."
    else:
        fix = _FIXES.get(code(error), "Check that the database is up and open, and the address and login.")
    return DatabaseError(f"Could not use {database}: {reason.rstrip('.')}. {fix}")


@contextmanager
def explaining(database: str, secrets: tuple[str, ...] = ()) -> Iterator[None]:
    """Turn a driver's error into a `DatabaseError`."""
    try:
        yield
    except Exception as error:
        if (cause := driver_error(error)) is None:
            raise
        # Tracebacks get logged, so a cause that may hold a password or a value is left out of them.
        leaks = any(words in str(cause) for words in (*secrets, *_QUOTES))
        raise _explained(cause, database, secrets) from (None if leaks else cause)
