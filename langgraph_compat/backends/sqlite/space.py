"""SQLite's files: what they take on the disk, and ridding them of deleted bytes while others write.

Deleted bytes stay in three places: in pages that are still in use, in free pages, and in the WAL. Nothing here opens
the files itself, since closing one would drop every lock that this process holds on it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from langgraph_compat.backends.admin import Stage
from langgraph_compat.db.connection import Connection

_FILLER = "compat_filler"
# How long a checkpoint may keep writers out while it waits for readers.
_READER_WAIT_MS = 100


def _setting(conn: Connection, name: str) -> int:
    return int(conn.execute(f"PRAGMA {name}")[0][0])


@contextmanager
def _set(conn: Connection, name: str, value: int) -> Iterator[None]:
    """The connection may be the application's."""
    before = _setting(conn, name)

    def assign(value: int) -> None:
        conn.execute(f"PRAGMA {name} = {'FAST' if (name, value) == ('secure_delete', 2) else value}")

    assign(value)
    try:
        yield
    finally:
        assign(before)


@contextmanager
def overwriting(conn: Connection) -> Iterator[None]:
    """Many builds leave deleted bytes in pages that stay in use. Zeroing those costs no I/O."""
    if _setting(conn, "secure_delete"):
        yield
    else:
        with _set(conn, "secure_delete", 2):
            yield


def main_file(conn: Connection) -> str:
    return next(str(path) for _, name, path in conn.execute("PRAGMA database_list") if name == "main")


def disk_bytes(conn: Connection) -> int:
    path, size = main_file(conn), 0
    for suffix in ("", "-wal") if path else ():
        with suppress(FileNotFoundError):
            size += os.stat(path + suffix).st_size
    return size or _setting(conn, "page_count") * _setting(conn, "page_size")


def empty_log(conn: Connection) -> bool:
    with conn.outside_transaction():
        conn.execute("PRAGMA wal_checkpoint(PASSIVE)")  # copies most of it without keeping writers out
        with _set(conn, "busy_timeout", _READER_WAIT_MS):
            return not conn.execute("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]


def rewrite(conn: Connection, budget: int = 0) -> bool:
    with conn.outside_transaction():
        conn.execute("VACUUM")
    return True


def _fill_free_pages(conn: Connection, budget: int) -> bool:
    with conn.transaction(), overwriting(conn):
        if not (free := _setting(conn, "freelist_count")):
            return True
        conn.execute(f"CREATE TABLE IF NOT EXISTS {_FILLER} (zeros BLOB)")
        page_size = _setting(conn, "page_size")
        pages = min(free, budget // page_size + 1)
        # A page that is reused keeps whatever is not written over, so this size fills each overflow page to its end.
        conn.execute(f"INSERT INTO {_FILLER} VALUES (zeroblob(?))", [pages * (page_size - 4) + page_size // 4])
        return pages == free


def _drop_filler(conn: Connection, budget: int) -> bool:
    with conn.transaction(), _set(conn, "secure_delete", 2):  # zeros need no zeroing
        if not conn.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [_FILLER]):
            return True
        conn.execute(f"DELETE FROM {_FILLER} WHERE rowid = (SELECT max(rowid) FROM {_FILLER})")
        if is_empty := not conn.execute(f"SELECT 1 FROM {_FILLER} LIMIT 1"):
            conn.execute(f"DROP TABLE {_FILLER}")
        return is_empty


def wiping(conn: Connection, budget: int) -> list[Stage]:
    """Only a rewrite reaches the copies that SQLite leaves in pages in use when it moves rows between them."""
    in_use = (_setting(conn, "page_count") - _setting(conn, "freelist_count")) * _setting(conn, "page_size")
    return [_drop_filler, rewrite] if in_use <= budget else [_fill_free_pages, _drop_filler]
