"""Which backend serves a driver, and a server."""

from langgraph_compat.backends.admin import Place
from langgraph_compat.backends.base import Backend
from langgraph_compat.backends.postgres.backend import PostgresBackend
from langgraph_compat.backends.postgres.citus import CitusBackend
from langgraph_compat.backends.sqlite.backend import SqliteBackend

# By SQLAlchemy's name for the driver.
BY_DRIVER: dict[str, type[Backend]] = {
    "psycopg": PostgresBackend,
    "psycopg_async": PostgresBackend,
    "asyncpg": PostgresBackend,
    "pysqlite": SqliteBackend,
    "aiosqlite": SqliteBackend,
}


def at(place: Place, of_driver: type[Backend]) -> type[Backend]:
    return CitusBackend if place.has_citus else of_driver
