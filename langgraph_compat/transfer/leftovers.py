"""The plaintext, or the ciphertext under an old key, that encrypting a thread leaves in its database's files."""

import os

from langgraph_compat.db.database import Database
from langgraph_compat.maintenance import wiping


def is_one_file(source: Database, target: Database) -> bool:
    def path_of(db: Database) -> str:
        return db.call(lambda: db.run_without_schema_check(lambda conn: conn.admin.file()))

    return bool((one := path_of(source)) and (other := path_of(target)) and os.path.samefile(one, other))


def remove(db: Database) -> list[str]:
    """Notes on what remains."""
    db.call(lambda: wiping.wipe(db, "The threads are stored"))
    return [f"the threads' earlier values stay {left}"] if (left := db.backend.admin.left_in_files) else []
