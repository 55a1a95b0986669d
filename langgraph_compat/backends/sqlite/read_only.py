"""Reading a SQLite file that this process may not write, while another process may.

SQLite reads a WAL file through a log beside it. With no writer there is no log, and this process either cannot
make one, or would make one that the file's owner cannot write. The file alone is then the whole database, so it is
read without locks, on a new connection each time, and the read counts only if the file stayed as it was.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from langgraph_compat.db.advice import CHANGED_WHILE_READ


def _may_write(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def has_log(path: Path, suffix: str = "-wal") -> bool:
    return os.path.exists(f"{os.path.realpath(path)}{suffix}")  # SQLite keeps it beside a connection's target


def is_unwritable(path: Path) -> bool:
    return os.path.isfile(path) and not (_may_write(path) and (has_log(path) or _may_write(path.resolve().parent)))


def _version(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _logs(path: Path) -> list[bool]:
    return [has_log(path, suffix) for suffix in ("-wal", "-journal", "-shm")]


@contextmanager
def one_read(path: Path) -> Iterator[str]:
    """The URI to open. Raises `ConnectionError`, which is retried, if a writer may have spoiled the read."""
    version, logs = _version(path), _logs(path)
    is_alone = not any(logs[:2])
    try:
        yield f"{path.as_uri()}?{'immutable=1' if is_alone else 'mode=ro'}"
    except Exception as error:
        # A writer that is just opening or closing the file has a log that cannot be read yet, or any more.
        is_opening = getattr(error, "sqlite_errorname", "") in ("SQLITE_READONLY_RECOVERY", "SQLITE_READONLY_CANTINIT")
        is_opening |= logs[0] and getattr(error, "sqlite_errorname", "") == "SQLITE_CANTOPEN"
        if not is_opening and (version, logs) == (_version(path), _logs(path)):
            raise
        if is_alone or hasattr(error, "sqlite_errorname"):
            raise ConnectionError(CHANGED_WHILE_READ) from None
        raise
    if is_alone and version != _version(path):
        raise ConnectionError(CHANGED_WHILE_READ)
