"""Spreading the tables over a Citus cluster, by `thread_id`."""

from sqlalchemy import Table

from langgraph_compat.backends.postgres.admin import PostgresAdmin, thread_tables
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import RefusedError, SchemaError

_IS_WORKER = "SELECT groupid <> 0 FROM pg_dist_local_group"
# For each table that exists: whether it has row-level security, a unique index that spans threads and, if it is
# distributed, by what and with whom.
_STATE = """
SELECT name, relrowsecurity, (
        SELECT min(indexrelid::regclass::text) FROM pg_index JOIN pg_attribute ON attrelid = indrelid
        WHERE indrelid = pg_class.oid AND indisunique AND attname = 'thread_id' AND attnum <> ALL (indkey)),
    column_to_column_name(logicalrelid, partkey), colocationid
FROM json_array_elements_text($1::text::json) AS name JOIN pg_class ON pg_class.oid = to_regclass(name)
LEFT JOIN pg_dist_partition ON logicalrelid = pg_class.oid AND partmethod = 'h'"""
# The coordinator's own copy of a distributed table is empty, and a partitioned table has no size of its own.
_DISK_BYTES = """
SELECT sum(CASE WHEN EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = relation)
    THEN citus_total_relation_size(relation) ELSE pg_total_relation_size(relation) END)
FROM json_array_elements_text($1::text::json) AS name LEFT JOIN pg_partition_tree(name::regclass) AS part ON true,
    coalesce(part.relid, name::regclass) AS relation"""


def _literal(table: Table) -> str:
    return "E'" + sql.quoted(table).replace("\\", "\\\\").replace("'", "''") + "'"


def _unless_done(table: Table, call: str, done: str) -> str:
    # Citus leaves the old rows on the coordinator, out of sight, where no delete would ever reach them.
    name = _literal(table)
    return (
        f"SELECT {call}, truncate_local_data_after_distributing_table({name})\n"
        f"WHERE NOT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = {name}::regclass AND {done})"
    )


def _check_suitable(conn: Connection, tables: list[Table]) -> None:
    rows = conn.execute(_STATE, (sql.json_text([*map(sql.quoted, tables)]),))
    first = sql.quoted(conn.tables.checkpoints)
    home = next((group for name, *_, group in rows if name == first), None)
    for name, is_secured, unique, column, group in rows:
        if is_secured:
            raise RefusedError(
                f"The table {name} has row-level security. Workers do not see a session's settings, so a policy "
                "could decide differently there. Nothing was distributed. Give each tenant a schema instead."
            )
        if unique is not None:
            raise RefusedError(
                f"The unique index {unique} lacks thread_id, and a cluster cannot enforce that. Nothing was "
                "distributed. Add thread_id to the index, or drop it."
            )
        if column is not None and (column, group) != ("thread_id", home):
            raise RefusedError(
                f"The table {name} is distributed already, but not by thread_id together with {first}. Nothing was "
                f"changed. Run `SELECT undistribute_table('{name}')`, and then this command again."
            )


class CitusAdmin(PostgresAdmin):
    # Each node's database is made separately, and can have another owner.
    database_owner_may_vacuum = False

    def disk_bytes(self) -> int:
        return int(self.conn.execute(_DISK_BYTES, thread_tables(self.conn))[0][0])

    def is_distributed(self) -> bool:
        names = sql.json_text([sql.quoted(self.conn.tables.checkpoints)])
        return any(column is not None for *_, column, _ in self.conn.execute(_STATE, (names,)))

    def distribution(self, *, start: bool) -> list[str]:
        """Each does nothing to a table that is distributed already."""
        tables = self.conn.tables
        if self.conn.execute(_IS_WORKER)[0][0]:
            # Tables made here would be this node's alone, and Citus drops them when it distributes the real ones.
            raise SchemaError(
                "This server is a Citus worker, and only the coordinator can create or change the checkpoint tables. "
                "Run `langgraph-compat migrate URL --distribute` with the coordinator's address."
            )
        if not (start or self.is_distributed()):
            return []
        by_thread = [*tables.official, *tables.extra, *tables.leases]
        if start:
            _check_suitable(self.conn, by_thread)
        found = []
        for table in by_thread:
            group = "'none'" if table is tables.checkpoints else _literal(tables.checkpoints)
            call = f"create_distributed_table({_literal(table)}, 'thread_id', colocate_with => {group})"
            found.append(_unless_done(table, call, "partmethod = 'h'"))
        # A client that connects through a worker reads the versions there.
        for table in tables.version, tables.ledger:
            found.append(_unless_done(table, f"create_reference_table({_literal(table)})", "repmodel = 't'"))
        return found
