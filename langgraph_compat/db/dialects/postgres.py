"""Postgres."""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import (
    Double,
    Table,
    TableClause,
    Text,
    any_,
    case,
    cast,
    extract,
    false,
    func,
    select,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql import asyncpg

from langgraph_compat.db import driver_errors, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects import citus_queries, citus_tables, postgres_queries, postgres_reads, postgres_schemas
from langgraph_compat.db.dialects.base import Dialect, Expression, Intent, OnConflict, Place, Row, ServerFeatures
from langgraph_compat.db.sql import constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import RefusedError

# Seconds after which Postgres ends the write transaction of a frozen or vanished client, and frees its locks.
IDLE_WRITER_TIMEOUT = 60.0
_MIGRATION_LOCK = 0x6C67636F6D706174
# A thread can be far larger than the statistics say. A plan that sorts it for each page is quadratic.
_PLAN_BY_INDEX = """
SELECT set_config('enable_sort', 'off', true), set_config('enable_seqscan', 'off', true),
    set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true)"""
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


def isolation(write: bool) -> str:
    """A writer must see what was committed while it waited for a thread's lock."""
    return f"ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ READ ONLY'}"


def _thread_tables(conn: Connection) -> tuple[str]:
    return (sql.json_text([*map(sql.quoted, conn.thread_tables)]),)


class Postgres(Dialect):
    name, title = "postgresql", "Postgres"
    # asyncpg's dialect writes `$1::TYPE`, which psycopg's raw cursor takes too.
    compiler = asyncpg.dialect()  # type: ignore[no-untyped-call]
    writes_table, write_data_column, document_type = "checkpoint_writes", "blob", postgresql.JSONB
    stores_blobs_separately = keeps_sends_on_parent = drops_writes_metadata = True
    js_saver_stores_task_paths = has_migration_ledger = True
    stores_any_text = False
    filters_metadata = has_schemas = is_server = True
    database_owner_may_vacuum = True

    def insert(self, table: Table | TableClause) -> Any:
        return postgresql.insert(table)

    def one_of(self, value: Expression, name: str) -> Expression:
        listed = select(func.json_array_elements_text(postgres_reads.json_param(name))).scalar_subquery()
        return value == any_(func.array(listed))

    def as_text(self, document: Expression) -> Expression:
        return cast(document, Text)

    def stored_size(self, value: Expression) -> Expression:
        return func.coalesce(func.pg_column_size(value), constant(0))

    def now(self) -> Expression:
        return cast(extract("epoch", func.clock_timestamp()), Double)

    def json_text_at(self, document: Expression, *path: str) -> Expression:
        if len(path) == 1:  # as an application's index on one key would spell it
            return document.op("->>", return_type=Text)(constant(f"'{path[0]}'"))
        return document.op("#>>", return_type=Text)(constant("'{" + ",".join(path) + "}'"))

    def may_be_unparsable(self, document: Expression) -> Expression:
        return false()

    def json_contains(self, held: Expression, wanted: Expression) -> Expression:
        return cast(held, postgresql.JSONB).op("@>", is_comparison=True)(cast(wanted, postgresql.JSONB))

    def with_json_flag(self, document: Expression, flag: str, if_has: str) -> Expression:
        flagged = document.op("||")(constant(f"'{{\"{flag}\": true}}'"))
        return case((self.json_text_at(document, if_has).is_not(None), flagged), else_=document)

    def in_byte_order(self, text: Expression) -> Expression:
        return text.collate("C")

    def offsets(self, data: Expression, step: Expression) -> Any:
        # The subquery hides the count from the planner, which would otherwise plan each call anew.
        length = select(func.length(data)).scalar_subquery()
        return func.generate_series(constant(1), length, step).table_valued("at").render_derived()

    def queries(self, conn: Connection) -> postgres_queries.PostgresQueries:
        return postgres_queries.PostgresQueries(conn)

    def begin(self, write: bool) -> str:
        return f"BEGIN {isolation(write)}"

    def limit_idle_time(self, conn: Connection) -> None:
        conn.execute(f"SET LOCAL idle_in_transaction_session_timeout = {IDLE_WRITER_TIMEOUT * 1000:.0f}")

    def plan_by_index(self, conn: Connection) -> None:
        conn.execute(_PLAN_BY_INDEX)

    def insert_rows(self, conn: Connection, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None:
        params = postgres_queries.bulk_params(getattr(conn.tables, table), rows)
        conn.run(postgres_queries.bulk_insert, table, conflict, **params)

    def is_missing_table(self, error: BaseException) -> bool:
        return driver_errors.code(error) in ("42P01", "42703")

    def find_place(self, conn: Connection, schema: str | None) -> Place:
        return postgres_schemas.find(conn, schema)

    def at(self, place: Place) -> Dialect:
        return CITUS if place.has_citus else POSTGRES

    def schema_for(self, conn: Connection, place: Place, given: str | None, intent: Intent) -> str | None:
        return postgres_schemas.schema_for(conn, place, given, intent)

    def schemas_with_strays(self, conn: Connection) -> list[Tables]:
        return postgres_schemas.with_strays(conn)

    def check_no_strays(self, conn: Connection, thread_id: str) -> None:
        postgres_schemas.check_no_strays(conn, thread_id)

    def note_migrated(self, conn: Connection) -> None:
        postgres_schemas.note_migrated(conn)

    def columns(self, conn: Connection, names: Sequence[str]) -> list[Row]:
        return conn.execute(_COLUMNS, (sql.json_text(names), conn.tables.schema))

    def features(self, conn: Connection) -> ServerFeatures:
        names = sql.json_text([table.name for table in conn.tables.official])
        return ServerFeatures(*conn.execute(_FEATURES, (names, conn.tables.schema))[0])

    def tuning(self, table: Table, features: ServerFeatures) -> str | None:
        if table.name == "compat_pieces":
            # Pieces are compressed already, and reading one from the row itself saves a lookup.
            return "ALTER TABLE %(fullname)s SET (toast_tuple_target = 8160)"
        if features.has_lz4 and table.name.startswith("checkpoint"):
            return f"ALTER TABLE %(fullname)s ALTER {'blob' if 'blob' in table.c else 'checkpoint'} SET COMPRESSION lz4"
        return None

    def configure(self, conn: Connection, timeout: float) -> None:
        """It has none."""

    def try_migration_lock(self, conn: Connection) -> bool:
        # Waiting inside the server would deadlock with an official saver's CREATE INDEX CONCURRENTLY.
        [(locked,)] = conn.execute(f"SELECT pg_try_advisory_xact_lock({_MIGRATION_LOCK})")
        if locked and not conn.inherited:
            # A waiting ALTER TABLE holds up every statement behind it.
            conn.execute("SET LOCAL lock_timeout = '2s'")
        return bool(locked)

    def catalog(self, conn: Connection, table: Table, part: str) -> list[Row]:
        return conn.execute(_CATALOG[part], [sql.quoted(table)])

    def placeholder(self, number: int) -> str:
        return f"${number}"

    def unconverted(self, column: str) -> str:
        return f"{column}::text"

    def converted(self, placeholder: str, column_type: str) -> str:
        return f"CAST({placeholder}::text AS {column_type})"

    def disk_bytes(self, conn: Connection) -> int:
        return int(conn.execute(_DISK_BYTES, _thread_tables(conn))[0][0])

    def require_owner(self, conn: Connection) -> None:
        self._require_owner(conn, conn.thread_tables)

    def _require_owner(self, conn: Connection, tables: list[Table]) -> None:
        # Postgres skips, with a mere warning, each table or partition that the role may not vacuum.
        names = sql.json_text([*map(sql.quoted, tables)])
        for table, owner in conn.execute(_NOT_OWNED, (names, self.database_owner_may_vacuum)):
            raise RefusedError(
                f"This role does not own the table {table}, so it cannot give its space back. "
                f"Reclaim space as its owner, {owner!r}."
            )

    def reclaim(self, conn: Connection) -> None:
        tables = conn.thread_tables
        with conn.outside_transaction():
            self._require_owner(conn, tables)  # a role that was set for one transaction has ended with it
            for table in tables:
                conn.execute(f"VACUUM (FULL, ANALYZE) {sql.quoted(table)}")


class Citus(Postgres):
    """A database that has the extension, whether or not these tables are distributed yet."""

    # Each node's database is made separately, and can have another owner.
    database_owner_may_vacuum = False

    def now(self) -> Expression:
        # Citus takes no volatile function in an UPDATE.
        return cast(extract("epoch", func.statement_timestamp()), Double)

    def queries(self, conn: Connection) -> postgres_queries.PostgresQueries:
        return citus_queries.CitusQueries(conn)

    def plan_by_index(self, conn: Connection) -> None:
        # The workers make the plans, and only SET LOCAL reaches them.
        if conn.in_transaction:
            conn.execute("SET LOCAL citus.propagate_set_commands = 'local'")
            for setting in "enable_sort", "enable_seqscan", "jit":
                conn.execute(f"SET LOCAL {setting} = off")

    def insert_rows(self, conn: Connection, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None:
        is_one_thread = all(row[0] == rows[0][0] for row in rows)
        (citus_queries.insert_rows if is_one_thread else super().insert_rows)(conn, table, rows, conflict)

    def end_snapshot(self, conn: Connection, commit: Callable[[], None]) -> None:
        citus_tables.end_snapshot(conn, commit)

    def is_distributed(self, conn: Connection) -> bool:
        return citus_tables.is_distributed(conn)

    def distribution(self, conn: Connection, *, start: bool) -> list[str]:
        return citus_tables.statements(conn, start)

    def disk_bytes(self, conn: Connection) -> int:
        return int(conn.execute(citus_tables.DISK_BYTES, _thread_tables(conn))[0][0])


POSTGRES, CITUS = Postgres(), Citus()
