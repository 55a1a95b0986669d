"""Refusing SQLite's files as an archive's path, without dropping this process's locks on them.

Closing any descriptor of a file releases every POSIX lock that the process holds on it. Another process then takes
itself for the database's last user and removes the WAL, into which this one goes on committing unseen.
"""

import os
import re
import sys
from pathlib import Path

# The first bytes of a database, of its WAL in both byte orders, of its journal and of its WAL index.
_STARTS = (
    b"SQLite format 3\0",
    b"\x37\x7f\x06\x82",
    b"\x37\x7f\x06\x83",
    b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7",
    (3007000).to_bytes(4, sys.byteorder),
)
_COMPANION = re.compile(r"(.+)-(wal|shm|journal)", re.DOTALL)
# One descriptor of each SQLite file that was looked into, by device and inode. It is never closed.
_left_open: dict[tuple[int, int], int] = {}


def is_sqlite_file(path: Path) -> bool:
    """Whether the path leads to a database, or to a file that SQLite keeps beside one or would put there."""
    if (companion := _COMPANION.fullmatch(os.path.realpath(path))) and os.path.isfile(companion[1]):
        return True
    if not path.is_file() or not (status := path.stat()).st_size:
        return False
    if (descriptor := _left_open.pop(key := (status.st_dev, status.st_ino), None)) is None:
        descriptor = os.open(path, os.O_RDONLY)
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(0)
        is_sqlite = file.read(16).startswith(_STARTS)
    if is_sqlite and os.name == "posix":
        _left_open[key] = descriptor
    else:
        os.close(descriptor)
    return is_sqlite
