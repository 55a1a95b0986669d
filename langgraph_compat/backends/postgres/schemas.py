"""Which Postgres schema holds a saver's tables. They are all in one: that of `checkpoints`."""

from typing import NamedTuple

from langgraph_compat.backends.admin import Intent, Place
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.tables import CREATED_MARK, tables_for
from langgraph_compat.errors import SchemaError
from langgraph_compat.upgrade import tenant_rows

HAS_CITUS = "to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL"
_PLACE = f"""
SELECT current_schema()::text AS first_schema, nspname::text AS home, current_user::text AS role,
    pg_class.oid::bigint AS checkpoints, row_security_active(pg_class.oid) AS secured,
    to_regclass(quote_ident(nspname) || '.compat_pieces')::oid::bigint AS pieces,
    to_regclass('compat_pieces')::oid::bigint AS pieces_on_path,
    (SELECT bool_and(to_regclass(name) = to_regclass(quote_ident(nspname) || '.' || name))
     FROM unnest(ARRAY['checkpoint_blobs', 'checkpoint_writes']) AS name) AS on_path, {HAS_CITUS} AS has_citus
FROM to_regclass(concat(quote_ident($1::text) || '.', 'checkpoints')) AS found
LEFT JOIN pg_class ON pg_class.oid = found LEFT JOIN pg_namespace ON pg_namespace.oid = relnamespace"""
_ORIGIN = """
SELECT has_table_privilege($2::bigint::oid, 'SELECT') AS readable, version IS NOT NULL AS migrated,
    obj_description(version, 'pg_class') AS mark, has_schema_privilege(current_schema(), 'CREATE') AS may_create
FROM to_regclass(quote_ident($1::text) || '.compat_schema_version') AS version"""


def find(conn: Connection, schema: str | None) -> Place:
    named = conn.schema_map.get(schema, schema)
    return Place(named, *conn.execute(_PLACE, (named,))[0])


def schema_for(conn: Connection, place: Place, given: str | None, intent: Intent) -> str | None:
    if place.named is not None:
        is_mapped = place.named != given
        if is_mapped and (place.pieces is None or tenant_rows.is_unchecked(conn, place.named)):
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
