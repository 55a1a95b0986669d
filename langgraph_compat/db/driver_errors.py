"""Driver errors: which may pass by themselves, and how the rest reach the user."""

import re
import sqlite3
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import exc

from langgraph_compat._util import without_passwords
from langgraph_compat.db import advice, driver_classes
from langgraph_compat.errors import CompatError, DatabaseError

_DRIVERS = ("psycopg", "psycopg_pool", "asyncpg", "sqlite3", "aiosqlite")
_ADAPTERS = ("sqlalchemy.dialects.", "sqlalchemy.connectors.")
_LOST = ("OperationalError", "ConnectionTimeout", "InterfaceError", "TargetServerAttributeNotMatched")
_BY_CLASS = {
    "PoolTimeout": advice.LENT_POOL_BUSY,
    "TooManyRequests": advice.POOL_QUEUE_FULL,
    "PoolClosed": advice.POOL_CLOSED,
    "ClientConfigurationError": advice.BAD_OPTION,
}
_BY_WORDS = {
    advice.CHANGED_WHILE_READ: advice.CHANGED_WHILE_READ,
    "same thread": advice.WRONG_THREAD,
    "connection is closed": advice.CLOSED,
    "closed database": advice.CLOSED,
    "no active connection": advice.CLOSED,
    "Connection closed": advice.CLOSED,
    "another command is already in progress": advice.IN_USE,
    "another operation is in progress": advice.IN_USE,
}
# Citus has no code for a worker that went away during a commit, or for a shard that has just moved.
_WORKER_LOST = re.compile(r"could not commit transaction for shard|failure on connection marked as essential")
_SHARD_MOVED = re.compile(r'relation "\S*(checkpoint|compat_)\w+_\d{6,}" does not exist')
# libpq quotes the part of a connection string that it cannot parse, which can be the password.
_UNPARSED = re.compile(r"connection info string|invalid connection option|percent-encoded|\bURI\b|unexpected spaces")


def _package(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def _unwrapped(error: BaseException) -> BaseException:
    """Takes off SQLAlchemy's wrapper, and the class that its asyncpg dialect puts in between."""
    if isinstance(error, exc.StatementError) and error.orig is not None:
        error = error.orig
    if type(error).__module__.startswith(_ADAPTERS) and error.__cause__ is not None:
        error = error.__cause__
    return error


def _raised_in(error: BaseException, package: str) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(package) for module in modules)


def driver_error(error: BaseException) -> BaseException | None:
    """The driver's error that `error` is or wraps. None if it comes from elsewhere."""
    if isinstance(error, CompatError):
        return None
    if isinstance(error, exc.StatementError) or type(error).__module__.startswith(_ADAPTERS):
        return _unwrapped(error)
    # asyncpg lets socket errors through, and aiosqlite reports a closed connection as a ValueError.
    of_socket = isinstance(error, ConnectionError) or (isinstance(error, OSError) and _raised_in(error, "asyncpg"))
    closed = isinstance(error, ValueError) and str(error) in ("no active connection", "Connection closed")
    return error if _package(error) in _DRIVERS or of_socket or closed or isinstance(error, exc.TimeoutError) else None


def _full_code(error: BaseException) -> str:
    return getattr(error, "sqlite_errorname" if isinstance(error, sqlite3.Error) else "sqlstate", None) or ""


def code(error: BaseException | None) -> str:
    """The SQLSTATE, or SQLite's primary result code by name. Empty if there is none."""
    return "" if error is None else "_".join(_full_code(_unwrapped(error)).split("_")[:2])


def _is_command_timeout(error: BaseException) -> bool:
    is_bare = isinstance(error, TimeoutError) and error.errno is None
    return is_bare and _raised_in(error, "asyncpg.protocol") and not _raised_in(error, "asyncpg.connect_utils")


def _is_of_connection(error: BaseException) -> bool:
    """Whether a connection broke or could not be made. A pooler gives every refusal the code 08P01."""
    if state := code(error):
        return state.startswith("08")
    if isinstance(error, sqlite3.Error) or _is_command_timeout(error):
        return False
    return type(error).__name__ in _LOST or isinstance(error, OSError)


def is_disconnect(error: BaseException) -> bool:
    """Whether a new connection may succeed. False for a login that is refused for good."""
    error = _unwrapped(error)
    if _is_of_connection(error):
        return not advice.is_permanent(str(error))
    if code(error) == "XX000":
        return bool(_WORKER_LOST.search(str(error)))
    return code(error).startswith("57P0") or code(error) in ("53300", "25P03")


def is_conflict(error: BaseException) -> bool:
    """A deadlock, a serialization failure or a shard's move, which rolled the transaction back."""
    return code(error) in ("40001", "40P01") or (code(error) == "42P01" and bool(_SHARD_MOVED.search(str(error))))


def is_serialization_failure(error: BaseException) -> bool:
    return code(error) == "40001"


def lost_migration_race(error: BaseException) -> bool:
    """Another starter, ours or official, made the same object first, or held a lock that we needed."""
    return code(error) in ("23505", "42P07", "42701", "42P06", "42710", "55P03")


def is_denied(error: BaseException | None) -> bool:
    return code(error) in ("42501", "25006", "SQLITE_READONLY")


def spoils_connection(error: BaseException) -> bool:
    """Whether the connection may be broken, in mid-statement, or attached to a demoted server."""
    if not isinstance(error, Exception):
        return not isinstance(error, GeneratorExit)
    if (cause := driver_error(error)) is None:
        return False
    return is_disconnect(cause) or _is_of_connection(cause) or code(cause) in ("25006", "25P04")


def _is_unparsed(error: BaseException) -> bool:
    return _package(error) == "psycopg" and not code(error) and bool(_UNPARSED.search(str(error)))


def _kind(error: BaseException) -> str:
    """The error's own code, or the one that stands in for it in `advice`."""
    if isinstance(error, exc.TimeoutError):
        return advice.POOL_BUSY
    if _is_command_timeout(error):
        return advice.COMMAND_TIMEOUT
    if _is_unparsed(error):
        return advice.BAD_OPTION
    state, text = _full_code(error), str(error)
    if not state:
        by_words = (kind for words, kind in _BY_WORDS.items() if words in text)
        if kind := _BY_CLASS.get(type(error).__name__) or next(by_words, ""):
            return kind
    if _is_of_connection(error):
        return advice.code(text) or advice.UNREACHABLE
    return state or (advice.code(text) if _package(error) == "psycopg" else "")


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].rstrip(".")


def _reason(error: BaseException, secrets: tuple[str, ...]) -> str:
    """The driver's words, without those that can quote a stored value or a password."""
    if _is_unparsed(error):
        return "the connection string does not parse"
    # The server's detail and context, which follow the first line, can quote a row.
    hosts = advice.attempts(str(error)) if _is_of_connection(error) else [("", str(error))]
    lines = (f"{host}: {_first_line(words)}" if host else _first_line(words) for host, words in hosts)
    reason = "; ".join(dict.fromkeys(lines)).partition(" with text ")[0]
    if code(error).startswith("22") and code(error) not in ("22021", "22P05", "22023"):
        reason = re.sub(r"(?<=\s)(b?['\"]|[\[{(<]).*|(?<=: ).*", "...", reason, count=1)
    # A password is masked only where it stands as one. Masking it in a user's or a database's name, which the
    # reader knows, would spell it out.
    for secret in secrets:
        reason = reason.replace(f":{secret}@", ":***@").replace(f"password={secret}", "password=***")
    return without_passwords(reason) or type(error).__name__


def _make_printable(error: BaseException, reason: str) -> None:
    """Tracebacks get logged, so the error keeps its class, code and fields, and prints only `reason`."""
    if isinstance(error, OSError):
        return
    error.args = (reason,)
    if _package(error) == "asyncpg":
        vars(error).update(detail=None, hint=None)  # its `str` appends these
    if isinstance(error, exc.StatementError):
        error.hide_parameters = True
    if not isinstance(error.__cause__, OSError):
        error.__cause__ = None  # which also hides its context


@contextmanager
def translate_errors(database: str, secrets: tuple[str, ...] = (), *, lent: bool = False) -> Iterator[None]:
    """Turn a driver's error into a `DatabaseError`. `lent` says that the application made the connection."""
    try:
        yield
    except Exception as error:
        if (cause := driver_error(error)) is None:
            raise
        kind, reason = _kind(cause), _reason(cause, secrets)
        # The wrapper stays reachable as the context, which some error reporters print.
        for each in (cause, error):
            _make_printable(each, reason)
        if kind == advice.POOL_BUSY:
            reason = "every connection of the pool stayed busy"
        database = without_passwords(database)  # a URL given where a path belongs
        state = f" ({_full_code(cause)})" if code(cause) else ""
        message = f"Could not use {database}: {reason}{state}. {advice.fix_for(kind, reason, lent)}"
        raise driver_classes.like(DatabaseError(message), cause, reason) from cause


def loggable(error: Exception) -> object:
    """A hook of the application may raise anything, and its text may hold anything."""
    return error if isinstance(error, CompatError) else type(error).__name__
