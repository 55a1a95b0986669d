"""SQLite's catalog, migrations and disk space."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

from sqlalchemy import Table

from langgraph_compat.backends.admin import Admin, Intent, Place, ServerFeatures, Stage
from langgraph_compat.backends.sqlite import space
from langgraph_compat.backends.sqlite.files import no_file_named
from langgraph_compat.db import driver_errors, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Row
from langgraph_compat.errors import InvalidInputError, RefusedError

# The first release with `pragma_table_xinfo`. Upserts came in 3.24, and window functions in 3.25.
OLDEST_SQLITE = (3, 26)
_COLUMNS = """
SELECT wanted.value, found.name, 1, 0, found.pk FROM json_each(?) AS wanted, pragma_table_info(wanted.value) AS found"""
_CATALOG = {
    "columns": """
SELECT name, type, hidden > 1, hidden > 1 OR dflt_value NOT NULL, "notnull" FROM pragma_table_xinfo(?)""",
    "copied columns": """
SELECT a.name FROM pragma_table_info(?1) a
WHERE NOT (a.pk AND (SELECT max(pk) FROM pragma_table_info(?1)) = 1)
AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1) i WHERE i."unique"
    AND (SELECT group_concat(name) FROM pragma_index_info(i.name)) = a.name)
ORDER BY a.cid""",
    "references": """
SELECT m.name || '.' || f.id, '"' || replace(m.name, '"', '""') || '"', f."from",
    coalesce(f."to", (SELECT name FROM pragma_table_info(f."table") WHERE pk = f.seq + 1)), 1
FROM sqlite_master m, pragma_foreign_key_list(m.name) f
WHERE m.type = 'table' AND lower(f."table") = ? AND (SELECT foreign_keys FROM pragma_foreign_keys)
ORDER BY 1""",
    "indexes": "SELECT name, 1 FROM pragma_index_list(?)",
    "delete triggers": """
SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND lower(tbl_name) = ?""",
}


def _require_supported_library(conn: Connection) -> None:
    """The connection is asked, since an application's driver can bring a SQLite of its own."""
    [(version,)] = conn.execute("SELECT sqlite_version()")
    if tuple(map(int, version.split("."))) < OLDEST_SQLITE:
        raise RefusedError(
            f"This Python uses SQLite {version}, and the saver needs {'.'.join(map(str, OLDEST_SQLITE))} or later. "
            "Upgrade the system's SQLite library, or use a Python that brings its own, as those of uv and conda do."
        )


class SqliteAdmin(Admin):
    has_settings = True

    def find_place(self, schema: str | None) -> Place:
        if self.conn.schema_map.get(None) is not None:
            raise InvalidInputError(
                "The engine's schema_translate_map names an attached SQLite database, where the checkpoint tables "
                "cannot be kept. Give each tenant's saver its own file."
            )
        return Place()

    def schema_for(self, place: Place, given: str | None, intent: Intent) -> None:
        return None

    def columns(self, names: Sequence[str]) -> list[Row]:
        _require_supported_library(self.conn)
        return self.conn.execute(_COLUMNS, (sql.json_text(names),))

    def features(self) -> ServerFeatures:
        return ServerFeatures()

    @staticmethod
    def tuning(table: Table, features: ServerFeatures) -> None:
        return None

    def configure(self, timeout: float) -> None:
        """WAL mode, in which readers never block the writer."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                with self.conn.outside_transaction():
                    [(mode,)] = self.conn.execute("PRAGMA journal_mode=WAL")
                break
            except Exception as error:
                if driver_errors.is_denied(error):
                    return
                # SQLite does not apply its busy timeout to this switch.
                if driver_errors.code(error) != "SQLITE_BUSY" or time.monotonic() > deadline:
                    raise
            self.conn.sleep(0.02)
        # `sqlite3.connect("")` gives a temporary database, which has no file name and, unlike ":memory:", a journal.
        if mode == "delete" and not self.conn.execute("PRAGMA database_list")[0][2]:
            raise no_file_named()

    def try_migration_lock(self) -> bool:
        return True  # the write transaction is the lock

    def index_statements(self, name: str, table: Table, definition: str, *, is_broken: bool) -> list[str]:
        return [f'CREATE INDEX IF NOT EXISTS "{name}" ON {sql.quoted(table)} {definition}']

    def catalog(self, table: Table, part: str) -> list[Row]:
        found = self.conn.execute(_CATALOG[part], [table.name])
        if part == "delete triggers":
            return [(name,) for name, source in found if " DELETE ON " in " ".join(source.upper().split())]
        return found

    def placeholder(self, number: int) -> str:
        return "?"

    def unconverted(self, column: str) -> str:
        return f"+{column}"  # an expression has no declared type

    def converted(self, placeholder: str, column_type: str) -> str:
        return placeholder

    def file(self) -> str:
        return space.main_file(self.conn)

    def disk_bytes(self) -> int:
        return space.disk_bytes(self.conn)

    def require_owner(self) -> None:
        """SQLite has no roles."""

    def reclaim(self) -> None:
        space.rewrite(self.conn)

    def overwriting(self) -> AbstractContextManager[None]:
        return space.overwriting(self.conn)

    def wiping(self, budget: int) -> list[Stage]:
        return space.wiping(self.conn, budget)

    def empty_log(self) -> bool:
        return space.empty_log(self.conn)
