"""Recognising what the user passed as a database."""

import os
import re
import sqlite3
import sys
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from sqlalchemy import URL, Engine, exc, make_url

from langgraph_compat.backends.postgres import conninfo
from langgraph_compat.backends.postgres.connect import PostgresConnector
from langgraph_compat.backends.sqlite.connect import SqliteConnector
from langgraph_compat.backends.sqlite.lent import LentSqliteConnector
from langgraph_compat.db.connector import Connector, Options
from langgraph_compat.db.engine import EngineConnector
from langgraph_compat.errors import InvalidInputError

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

Target: TypeAlias = Union[str, os.PathLike[str], URL, Engine, "AsyncEngine"]

_LIBPQ = re.compile(
    r"(^|\s)(host|hostaddr|port|dbname|user|password|passfile|service|sslmode|application_name|connect_timeout)\s*="
)
_SQLITE_URL = re.compile(r"sqlite(\+\w+)?://")
# A mistyped address must not become a file, nor have its password printed as part of a path.
_ADDRESS = re.compile(
    r"://|:.*@|(password|pwd)\s*=|^\W*(postgres(ql)?(\+\w+)?|jdbc):|^[^/\\]*\b(host|dbname|database|data ?source)\s*=",
    re.IGNORECASE | re.DOTALL,
)
_ACCEPTED = "Pass a postgresql:// or sqlite:/// URL, a libpq connection string, a file path or an engine."


def _is(target: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a package that need not be installed."""
    return module in sys.modules and isinstance(target, getattr(sys.modules[module], name))


def connector_for(target: Any, options: Options) -> Connector:
    if isinstance(target, URL):
        if conninfo.POSTGRES_URL.match(f"{target.drivername}://"):
            return PostgresConnector(target, options)
        target = target.render_as_string(hide_password=False)
    if isinstance(target, str):
        return _from_text(target, options)
    if isinstance(target, os.PathLike):
        require_path(os.fsdecode(target))
        return SqliteConnector(os.fsdecode(target), options)
    if _is(target, "sqlalchemy.ext.asyncio", "AsyncEngine"):
        target = target.sync_engine
    if isinstance(target, Engine):
        return EngineConnector(target, options)
    if isinstance(target, sqlite3.Connection) or _is(target, "aiosqlite", "Connection"):
        return LentSqliteConnector(target)
    is_async_pool = _is(target, "psycopg_pool", "AsyncConnectionPool")
    is_pool = is_async_pool or _is(target, "psycopg_pool", "ConnectionPool")
    if is_pool or _is(target, "psycopg", "BaseConnection"):
        from langgraph_compat.backends.postgres import lent  # psycopg is optional

        return lent.LentPoolConnector(target, is_async_pool, options) if is_pool else lent.LentPsycopgConnector(target)
    raise InvalidInputError(f"A {type(target).__name__} is not a database. {_ACCEPTED}")


def _from_text(target: str, options: Options) -> Connector:
    text = target.strip()
    if not text or "\0" in text:
        raise InvalidInputError(f"The database is an empty string, or holds a NUL. {_ACCEPTED}")
    if conninfo.POSTGRES_URL.match(text) or (_LIBPQ.search(text) and re.match(r"\w+\s*=", text)):
        return PostgresConnector(text, options)
    if _SQLITE_URL.match(text):
        try:
            url = make_url(text)
        except (ValueError, exc.ArgumentError):
            url = None
        if url is None or url.host or url.query:
            raise InvalidInputError(
                "A SQLite URL takes no host or options. Write sqlite:///relative.db or "
                "sqlite:////absolute.db, or pass a file: URI."
            )
        return SqliteConnector(url.database or "", options)
    require_path(target)
    return SqliteConnector(target, options)


def require_path(target: str) -> None:
    """Refuse an address of any other kind, which SQLite would take for a new file's name."""
    folder = os.path.dirname(os.path.expanduser(target))
    is_in_a_folder = os.path.isdir(folder) and not target.startswith("//")  # `//app:pw@db` is in the root folder
    if _ADDRESS.search(target) and not target.lstrip().startswith("file:") and not is_in_a_folder:
        raise InvalidInputError(
            "The database is not a URL of Postgres or SQLite, nor a path in a folder that exists. Take off any quotes "
            f"or `jdbc:` in front, and rewrite a .NET or ODBC string as a URL. {_ACCEPTED}"
        )
