"""Which Postgres schema holds a saver's tables. They are all in one: that of `checkpoints`."""

from typing import NamedTuple

from sqlalchemy import Boolean, Table, Text, bindparam, cast, text

from langgraph_compat.backends.admin import Intent, Place
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Expression
from langgraph_compat.db.tables import CREATED_MARK, Tables, tables_for
from langgraph_compat.errors import SchemaError

HAS_CITUS = "to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL"
_PLACE_PARTS = f"""
SELECT current_schema()::text AS first_schema, nspname::text AS home, current_user::text AS role,
    pg_class.oid::bigint AS checkpoints, row_security_active(pg_class.oid) AS secured,
    to_regclass(quote_ident(nspname) || '.compat_pieces')::oid::bigint AS pieces,
    to_regclass('compat_pieces')::oid::bigint AS pieces_on_path,
    (SELECT bool_and(to_regclass(name) = to_regclass(quote_ident(nspname) || '.' || name))
     FROM unnest(ARRAY['checkpoint_blobs', 'checkpoint_writes']) AS name) AS on_path, {HAS_CITUS} AS has_citus
FROM to_regclass(concat(quote_ident($1::text) || '.', 'checkpoints')) AS found
LEFT JOIN pg_class ON pg_class.oid = found LEFT JOIN pg_namespace ON pg_namespace.oid = relnamespace"""
_PLACE = f"SELECT *, place::text AS spelled FROM ({_PLACE_PARTS}) AS place"
_ORIGIN = """
SELECT has_table_privilege($2::bigint::oid, 'SELECT') AS readable, version IS NOT NULL AS migrated,
    obj_description(version, 'pg_class') AS mark, has_schema_privilege(current_schema(), 'CREATE') AS may_create
FROM to_regclass(quote_ident($1::text) || '.compat_schema_version') AS version"""


# Only tables that release 0.1.0 made can hold strays, whether or not they are on the search path of this role.
_OTHER_SCHEMAS = """
SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = 'compat_pieces' AND nspname <> $1::text
    AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(pg_class.oid, 'SELECT')
    AND (nspname = ANY (current_schemas(false))
        OR obj_description(to_regclass(quote_ident(nspname) || '.compat_schema_version'), 'pg_class') IS NULL)"""
# Schemas that have checkpoints and none of our tables, so that release 0.1.0 may have used these instead.
_GUESTS = """
SELECT nspname::text, has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(pg_class.oid, 'SELECT')
FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = 'checkpoint_blobs' AND relkind IN ('r', 'p')
    AND obj_description(to_regclass(quote_ident($1::text) || '.compat_schema_version'), 'pg_class') IS NULL
    AND has_table_privilege(relowner, to_regclass(quote_ident($1::text) || '.compat_pieces'), 'INSERT')
    AND NOT EXISTS (
        SELECT FROM pg_class AS own WHERE own.relname = 'compat_pieces' AND own.relnamespace = pg_namespace.oid)"""
_CHECKED_MARK = "langgraph-compat migrate checked these tables"
# Whether release 0.1.0 made our tables and `migrate` has not run on them since, and whether this role owns them.
_UNCHECKED = """
SELECT obj_description(oid, 'pg_class') IS NULL
    AND obj_description(to_regclass(quote_ident($1::text) || '.compat_schema_version'), 'pg_class') IS NULL,
    pg_has_role(relowner, 'USAGE')
FROM pg_class WHERE oid = to_regclass(quote_ident($1::text) || '.compat_pieces')"""


def with_strays(conn: Connection) -> list[Tables]:
    return [tables_for(conn.tables.backend, name) for (name,) in conn.execute(_OTHER_SCHEMAS, (conn.tables.schema,))]


def check_no_strays(conn: Connection, thread_id: str) -> None:
    known = conn.hosts_no_strays
    if not conn.has_extra_tables or (known is not None and known.is_set()):
        return
    guests = conn.execute(_GUESTS, (conn.tables.schema,))
    if not guests and (known := conn.hosts_no_strays) is not None:
        known.set()

    def has_rows(table: Table) -> bool:
        statement = f"SELECT 1 FROM {sql.quoted(table)} WHERE thread_id = $1::text LIMIT 1"
        return bool(conn.execute(statement, (thread_id,)))

    if guests and (has_rows(conn.tables.pieces) or has_rows(conn.tables.transcripts)):
        for schema, is_readable in guests:
            if not is_readable or has_rows(tables_for(conn.tables.backend, schema).blobs):
                raise SchemaError(
                    f"Schema {schema!r} may keep parts of its own thread {thread_id!r} in the tables of "
                    f"{conn.tables.schema!r}, as release 0.1.0 did, and they could be lost. Run `langgraph-compat "
                    f"migrate DB --schema {schema}` first."
                )


def note_migrated(conn: Connection) -> None:
    if conn.execute(_UNCHECKED, (conn.tables.schema,)) == [(True, True)]:
        conn.execute(f"COMMENT ON TABLE {sql.quoted(conn.tables.pieces)} IS '{_CHECKED_MARK}'")


def find(conn: Connection, schema: str | None) -> Place:
    named = conn.schema_map.get(schema, schema)
    return Place(named, *conn.execute(_PLACE, (named,))[0])


def has_moved(tables: Tables) -> Expression:
    """Whether `find`, for the parameter `named`, would now give another place than the one that `place` spells."""
    parts = _PLACE_PARTS.replace("$1::text", "CAST(:named AS text)")
    tests = [f"(SELECT place::text FROM ({parts}) AS place) IS DISTINCT FROM :place"]
    if tables.schema is None:
        # A prepared statement keeps the tables that it first found, also once nearer ones are made. So does a literal.
        names = tables.checkpoints.name, tables.pieces.name
        tests += [f"'{name}'::regclass IS DISTINCT FROM to_regclass('{name}')" for name in names]
    moved = text(" OR ".join(tests))
    return cast(moved.bindparams(bindparam("named", type_=Text), bindparam("place", type_=Text)), Boolean)


def schema_for(conn: Connection, place: Place, given: str | None, intent: Intent) -> str | None:
    if place.named is not None:
        is_mapped = place.named != given
        if is_mapped and (place.pieces is None or conn.execute(_UNCHECKED, (place.named,))[0][0]):
            ignoring_map = Place(given, *conn.execute(_PLACE, (given,))[0])
            if ignoring_map.home not in (None, place.named) and _origin(conn, ignoring_map).may_be_shared:
                raise _would_hide(place.named, ignoring_map)
        return place.named
    if place.home is None or place.first_schema is None or place.home == place.first_schema or intent == "follow":
        return place.home or place.first_schema
    origin = _origin(conn, place)
    if not origin.may_create:
        if intent == "first use":
            return place.home
        raise SchemaError(
            f"The search path starts with schema {place.first_schema!r}, where this role may not create the "
            f"checkpoint tables. Run `langgraph-compat migrate DB --schema {place.first_schema}` with a role that "
            f"may. To use the tables in {place.home!r} instead, pass schema={place.home!r}."
        )
    was_used_here = place.has_strays and origin.has_threads
    if was_used_here or origin.may_be_shared or (intent == "first use" and origin.has_threads and not origin.is_new):
        raise _would_hide(place.first_schema, place)
    return place.first_schema


class _Origin(NamedTuple):
    has_threads: bool
    # Release 0.1.0 has served these tables, so their threads may be those of any tenant.
    may_be_shared: bool
    # No official saver had these tables before us.
    is_new: bool
    may_create: bool


def _origin(conn: Connection, place: Place) -> _Origin:
    [(readable, migrated, mark, may_create)] = conn.execute(_ORIGIN, (place.home, place.checkpoints))
    table = sql.quoted(tables_for(conn.tables.backend, place.home).checkpoints)
    has_threads = readable and bool(conn.execute(f"SELECT 1 FROM {table} LIMIT 1"))
    return _Origin(has_threads, has_threads and migrated and mark is None, mark == CREATED_MARK, bool(may_create))


def _would_hide(schema: str, other: Place) -> SchemaError:
    return SchemaError(
        f"This saver's tables belong in schema {schema!r}, but threads of it may have been stored in schema "
        f"{other.home!r}, and would vanish from view. Move them with `langgraph-compat copy DB DB --source-schema "
        f"{other.home} --target-schema {schema} --thread ID`. Then, or if there are none, run "
        f"`langgraph-compat migrate DB --schema {schema}`. To go on using {other.home!r}, pass schema={other.home!r}."
    )
