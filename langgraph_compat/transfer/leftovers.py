"""The plaintext, or the ciphertext under an old key, that encrypting a thread leaves in its database's files."""

import os

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.maintenance import wiping

_ON_A_SERVER = (
    "the threads' earlier values stay in Postgres's table files until `prune --reclaim` (reclaim_space), which locks "
    "the tables while it runs, and in its WAL and backups until those expire"
)


def is_one_file(source: Database, target: Database) -> bool:
    def path_of(db: Database) -> str:
        return "" if db.backend.is_server else db.call(lambda: db.run_without_schema_check(_main_file))

    return bool((one := path_of(source)) and (other := path_of(target)) and os.path.samefile(one, other))


def _main_file(conn: Connection) -> str:
    return next(str(path) for _, name, path in conn.execute("PRAGMA database_list") if name == "main")


def remove(db: Database) -> list[str]:
    """Notes on what remains."""
    db.call(lambda: wiping.wipe(db, "The threads are stored"))
    return [_ON_A_SERVER] if db.backend.is_server else []
