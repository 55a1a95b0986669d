"""Postgres's catalog, migrations and disk space."""

from collections.abc import Sequence
from zlib import crc32

from sqlalchemy import (
    Table,
)

from langgraph_compat.backends.admin import Admin, Intent, Place, ServerFeatures, Stage
from langgraph_compat.backends.postgres import schemas
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Row
from langgraph_compat.db.tables import LEDGER_TABLE
from langgraph_compat.errors import RefusedError
from langgraph_compat.upgrade import tenant_rows

_MIGRATION_LOCK = 0x6C67636F6D706174
_COLUMNS = """
SELECT name, attname::text, has_table_privilege(attrelid, 'SELECT'), row_security_active(attrelid),
    EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary AND attnum = ANY (indkey))
FROM json_array_elements_text($1::text::json) AS name
JOIN pg_attribute ON attrelid = to_regclass(concat(quote_ident($2::text) || '.', name))
WHERE attnum > 0 AND NOT attisdropped"""
_FEATURES = """
SELECT EXISTS (SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)),
    $2::text IS NULL OR EXISTS (SELECT FROM pg_namespace WHERE nspname = $2::text),
    (SELECT coalesce(sum(pg_relation_size(to_regclass(concat(quote_ident($2::text) || '.', name)))), 0)::bigint
     FROM json_array_elements_text($1::text::json) AS name)"""
# A partitioned table has no size of its own.
_DISK_BYTES = """
SELECT sum(pg_total_relation_size(coalesce(part.relid, name::regclass)))
FROM json_array_elements_text($1::text::json) AS name LEFT JOIN pg_partition_tree(name::regclass) AS part ON true"""
# The database's owner may vacuum any table, and from Postgres 17 so may a role with MAINTAIN.
_NOT_OWNED = """
SELECT relation.oid::regclass::text, pg_get_userbyid(relowner)::text
FROM json_array_elements_text($1::text::json) AS name
LEFT JOIN pg_partition_tree(name::regclass) AS part ON true
JOIN pg_class AS relation ON relation.oid = coalesce(part.relid, name::regclass)
WHERE NOT pg_has_role(relowner, 'USAGE')
    AND NOT (SELECT $2::boolean AND pg_has_role(datdba, 'USAGE') FROM pg_database WHERE datname = current_database())
    AND CASE WHEN current_setting('server_version_num')::int < 170000 THEN true
        ELSE NOT has_table_privilege(relation.oid, 'MAINTAIN') END"""
_CATALOG = {
    "columns": """
SELECT attname::text, format_type(atttypid, atttypmod), attgenerated <> '' OR attidentity = 'a',
    atthasdef OR attidentity <> '', attnotnull
FROM pg_attribute WHERE attrelid = to_regclass($1::text) AND attnum > 0 AND NOT attisdropped ORDER BY attnum""",
    "copied columns": """
SELECT CAST(a.attname AS text) FROM pg_attribute a
LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
WHERE a.attrelid = to_regclass($1::text) AND a.attnum > 0 AND NOT a.attisdropped
AND a.attgenerated = '' AND a.attidentity = ''
AND strpos(coalesce(pg_get_expr(d.adbin, d.adrelid), ''), 'nextval(') = 0
AND NOT EXISTS (SELECT 1 FROM pg_index i
    JOIN pg_attribute t ON t.attrelid = i.indrelid AND t.attname = 'thread_id'
    WHERE i.indrelid = a.attrelid AND i.indisunique
    AND a.attnum = ANY(i.indkey) AND t.attnum <> ALL(i.indkey) AND (a.atthasdef OR i.indnkeyatts = 1))
ORDER BY a.attnum""",
    "references": """
SELECT c.oid::text, c.conrelid::regclass::text, own.attname::text, ours.attname::text,
    has_table_privilege(c.conrelid, 'SELECT') AND NOT row_security_active(c.conrelid)
FROM pg_constraint c, unnest(c.conkey, c.confkey) AS pair(own, ours), pg_attribute own, pg_attribute ours
WHERE c.contype = 'f' AND c.confrelid = to_regclass($1::text) AND NOT (c.confdeltype = 'a' AND c.condeferred)
    AND (own.attrelid, own.attnum) = (c.conrelid, pair.own) AND (ours.attrelid, ours.attnum) = (c.confrelid, pair.ours)
ORDER BY 1""",
    "indexes": """
SELECT relname::text, indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid
WHERE indrelid = to_regclass($1::text)""",
    "partitions": """
SELECT relid::text FROM pg_partition_tree(to_regclass($1::text)) WHERE isleaf AND level > 0""",
    "delete triggers": """
SELECT tgname::text FROM pg_trigger
WHERE tgrelid = to_regclass($1::text) AND NOT tgisinternal AND tgenabled IN ('O', 'A') AND tgtype & 8 <> 0""",
}


def thread_tables(conn: Connection) -> tuple[str]:
    return (sql.json_text([*map(sql.quoted, conn.thread_tables)]),)


def _analyze(conn: Connection, budget: int) -> bool:
    """The planner's statistics hold sample values, which `pg_stats` shows."""
    for table in conn.thread_tables:
        conn.execute(f"ANALYZE {sql.quoted(table)}")
    return True


class PostgresAdmin(Admin):
    left_in_files = (
        "in Postgres's table files until `prune --reclaim` (reclaim_space), which locks the tables while it runs, and "
        "in its WAL and backups until those expire"
    )
    ledgers, has_places = (LEDGER_TABLE,), True
    database_owner_may_vacuum = True

    def find_place(self, schema: str | None) -> Place:
        return schemas.find(self.conn, schema)

    def schema_for(self, place: Place, given: str | None, intent: Intent) -> str | None:
        return schemas.schema_for(self.conn, place, given, intent)

    def check_no_strays(self, thread_id: str) -> None:
        tenant_rows.check_no_strays(self.conn, thread_id)

    def upgrade_rows(self, *, by_owner: bool) -> None:
        tenant_rows.bring_home(self.conn)
        if by_owner:
            tenant_rows.note_migrated(self.conn)

    def columns(self, names: Sequence[str]) -> list[Row]:
        return self.conn.execute(_COLUMNS, (sql.json_text(names), self.conn.tables.schema))

    def features(self) -> ServerFeatures:
        names = sql.json_text([table.name for table in self.conn.tables.official])
        return ServerFeatures(*self.conn.execute(_FEATURES, (names, self.conn.tables.schema))[0])

    @staticmethod
    def tuning(table: Table, features: ServerFeatures) -> str | None:
        if table.name == "compat_pieces":
            # Pieces are compressed already, and reading one from the row itself saves a lookup.
            return "ALTER TABLE %(fullname)s SET (toast_tuple_target = 8160)"
        if features.has_lz4 and table.name.startswith("checkpoint"):
            return f"ALTER TABLE %(fullname)s ALTER {'blob' if 'blob' in table.c else 'checkpoint'} SET COMPRESSION lz4"
        return None

    def try_migration_lock(self) -> bool:
        # Waiting inside the server would deadlock with an official saver's CREATE INDEX CONCURRENTLY.
        [(locked,)] = self.conn.execute(f"SELECT pg_try_advisory_xact_lock({_MIGRATION_LOCK})")
        if locked and not self.conn.inherited:
            # A waiting ALTER TABLE holds up every statement behind it.
            self.conn.execute("SET LOCAL lock_timeout = '2s'")
        return bool(locked)

    def index_statements(self, name: str, table: Table, definition: str, *, is_broken: bool) -> list[str]:
        # A partitioned table's index cannot be built concurrently, but it adopts its partitions' own.
        partitions, quoted = [row[0] for row in self.catalog(table, "partitions")], sql.quoted(table)
        how = "" if partitions else "CONCURRENTLY "
        found = [f'DROP INDEX {how}IF EXISTS {quoted.removesuffix(table.name)}"{name}"'] if is_broken else []
        for partition in partitions:
            own = f"{name}_{crc32(partition.encode()):08x}"
            found.append(f'CREATE INDEX CONCURRENTLY IF NOT EXISTS "{own}" ON {partition} {definition}')
        return [*found, f'CREATE INDEX {how}IF NOT EXISTS "{name}" ON {quoted} {definition}', f"ANALYZE {quoted}"]

    def catalog(self, table: Table, part: str) -> list[Row]:
        return self.conn.execute(_CATALOG[part], [sql.quoted(table)])

    def placeholder(self, number: int) -> str:
        return f"${number}"

    def unconverted(self, column: str) -> str:
        return f"{column}::text"

    def converted(self, placeholder: str, column_type: str) -> str:
        return f"CAST({placeholder}::text AS {column_type})"

    def disk_bytes(self) -> int:
        return int(self.conn.execute(_DISK_BYTES, thread_tables(self.conn))[0][0])

    def require_owner(self) -> None:
        self._require_owner(self.conn.thread_tables)

    def _require_owner(self, tables: list[Table]) -> None:
        # Postgres skips, with a mere warning, each table or partition that the role may not vacuum.
        names = sql.json_text([*map(sql.quoted, tables)])
        for table, owner in self.conn.execute(_NOT_OWNED, (names, self.database_owner_may_vacuum)):
            raise RefusedError(
                f"This role does not own the table {table}, so it cannot give its space back. "
                f"Reclaim space as its owner, {owner!r}."
            )

    def reclaim(self) -> None:
        tables = self.conn.thread_tables
        with self.conn.outside_transaction():
            self._require_owner(tables)  # a role that was set for one transaction has ended with it
            for table in tables:
                self.conn.execute(f"VACUUM (FULL, ANALYZE) {sql.quoted(table)}")

    def wiping(self, budget: int) -> list[Stage]:
        """Only `reclaim` rewrites the tables, since that blocks readers."""
        return [_analyze]
