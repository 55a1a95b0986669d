"""Every error that this library raises. Each message names the cause and the fix."""

__all__ = [
    "CompatError",
    "DamagedDataError",
    "DatabaseError",
    "InvalidInputError",
    "LockLostError",
    "LockTimeoutError",
    "RefusedError",
    "SchemaError",
    "SerializationError",
]


class CompatError(Exception):
    """The base of every error raised by langgraph-compat."""


# The built-in bases are those that the official savers raise, so existing `except` clauses still match.
class InvalidInputError(CompatError, ValueError, TypeError):
    """An argument or an input file is not usable. Nothing was stored."""


class SerializationError(CompatError, TypeError):
    """A value could not be turned into bytes, or rebuilt from them."""


class DamagedDataError(CompatError, ValueError):
    """Stored data is missing a part, or does not parse."""


class RefusedError(CompatError):
    """The operation would lose or change state, so it was not done."""


class SchemaError(CompatError):
    """The database's tables are absent, foreign, or newer than this release."""


class DatabaseError(CompatError):
    """The database could not be reached, or rejected a statement. The driver's error is the cause."""


class LockTimeoutError(CompatError, TimeoutError):
    """Another holder kept a thread's lock for the whole timeout."""


class LockLostError(CompatError):
    """A thread's lock passed to another holder, so this one may no longer write."""
