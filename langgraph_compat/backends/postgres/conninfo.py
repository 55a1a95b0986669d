"""A Postgres address as libpq's parameters. libpq or SQLAlchemy parses it, and asyncpg's options are translated."""

import math
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from sqlalchemy import URL, exc, make_url

from langgraph_compat.db.connector import Location
from langgraph_compat.errors import InvalidInputError

POSTGRES_URL = re.compile(r"postgres(?:ql)?(?P<driver>\+\w+)?://", re.IGNORECASE)
_FORM = "Write it as postgresql://user:password@host:5432/database, with libpq's option names."
_ESCAPE = "In a user name, password or database name, write @ as %40, / as %2F, ? as %3F and % as %25."
# What follows the scheme. A second "@" before the query means that the password was not escaped.
_LIBPQ_PARTS = re.compile(r"((?:[^@/]*@)?[^@?]*)(?:\?(.*))?", re.DOTALL)
_SQLALCHEMY_PARTS = re.compile(r"((?:[^@?]*@)?[^@?]*)(?:\?(.*))?", re.DOTALL)
# SQLAlchemy writes a port beside each host, and a space as "+". libpq could use neither.
_SQLALCHEMY_QUERY = re.compile(r"[?&](host=[\w.-]+(:|%3A)\d|options=[^&]*(-c\+|\+-[c-]))")
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_CACHE_SIZES = ("prepared_statement_cache_size", "statement_cache_size")
# These tune asyncpg itself, which the saver's own connections do not use.
_WITHOUT_EFFECT = (*_CACHE_SIZES, "max_cached_statement_lifetime", "max_cacheable_statement_size", "async_fallback")
_ASYNCPG_OPTIONS = ("ssl", "database", "timeout", "command_timeout", "direct_tls", *_WITHOUT_EFFECT)


class Parameters(dict[str, Any]):
    """libpq's parameters, and whether the address allows prepared statements."""

    may_prepare = True


def parse(target: str | URL) -> Parameters:
    try:
        import psycopg
    except ImportError:
        raise InvalidInputError(
            'Postgres needs psycopg, which is not installed. Install "langgraph-compat[postgres]".'
        ) from None
    # A parser's message quotes the address with its password, so that error is not kept as the context.
    with suppress(psycopg.Error, exc.ArgumentError, ValueError, OverflowError):
        given = _sqlalchemy_parameters(target) if isinstance(target, URL) else _text_parameters(target)
        parameters = Parameters(psycopg.conninfo.conninfo_to_dict(psycopg.conninfo.make_conninfo(**_translated(given))))
        parameters.may_prepare = all(given.get(key) != "0" for key in _CACHE_SIZES)
        if not _is_misread(parameters) and "\0" not in "".join(map(str, given.values())):
            return parameters
    raise InvalidInputError(f"The Postgres address does not parse{_unknown_option(str(target))}. {_FORM} {_ESCAPE}")


def _text_parameters(text: str) -> dict[str, Any]:
    from psycopg.conninfo import conninfo_to_dict

    if not (scheme := POSTGRES_URL.match(text)):
        return conninfo_to_dict(text)
    is_sqlalchemy = scheme["driver"] or _SQLALCHEMY_QUERY.search(text)
    parts = (_SQLALCHEMY_PARTS if is_sqlalchemy else _LIBPQ_PARTS).fullmatch(text, scheme.end())
    # libpq takes `db?password=p@ss` for a login and the host "ss", and would send the password there.
    if parts is None or "password=" in parts[1]:
        raise ValueError("an unescaped @")
    place, query = f"postgresql://{parts[1]}", parts[2] or ""
    if is_sqlalchemy:
        return _sqlalchemy_parameters(make_url(place).update_query_string(query))
    pairs = [pair.partition("=") for pair in query.split("&")]
    of_libpq = "&".join("".join(pair) for pair in pairs if pair[0] not in _ASYNCPG_OPTIONS)
    of_asyncpg = {key: unquote(value) for key, _, value in pairs if key in _ASYNCPG_OPTIONS}
    # The "/" ends libpq's search for a login, which would otherwise go on into the query.
    return conninfo_to_dict(f"{place}{'' if '/' in parts[1] else '/'}?{of_libpq}") | of_asyncpg


def _sqlalchemy_parameters(url: URL) -> dict[str, Any]:
    from sqlalchemy.dialects.postgresql import psycopg

    dialect: Any = psycopg.dialect
    return dict(dialect().create_connect_args(url)[1])


def _translated(given: dict[str, Any]) -> dict[str, Any]:
    """The parameters with libpq's names in place of asyncpg's."""
    parameters = {key: value for key, value in given.items() if key not in _ASYNCPG_OPTIONS}
    if not all(isinstance(value, str | int) for value in given.values()):
        raise ValueError("an option is given twice")
    if ssl := given.get("ssl"):
        parameters.setdefault("sslmode", _SSL_MODES.get(ssl.lower(), ssl.replace("_", "-")))
    if database := given.get("database"):
        parameters["dbname"] = database
    if timeout := given.get("timeout"):
        parameters["connect_timeout"] = math.ceil(float(timeout))
    if timeout := given.get("command_timeout"):
        setting = f"-c statement_timeout={math.ceil(float(timeout) * 1000)}"
        parameters["options"] = f"{setting} {given.get('options', '')}".strip()
    if direct := given.get("direct_tls"):
        parameters["sslnegotiation"] = "direct" if direct.lower() in ("true", "1") else "postgres"
    return parameters


def _is_misread(parameters: Parameters) -> bool:
    """Whether a password may have landed in a part that messages print, as in `app:pw/db` or `host=db;password=pw`."""
    printed = (value for key, value in parameters.items() if key not in ("password", "sslpassword", "options"))
    is_port = re.fullmatch(r"[\d,\s]*", parameters.get("port", ""))
    return not is_port or any(re.search(r";($|.*=)", value) for value in printed)


def _unknown_option(text: str) -> str:
    from psycopg import pq

    known = {*_ASYNCPG_OPTIONS, *(option.keyword.decode() for option in pq.Conninfo.parse(b""))}
    # What precedes the last "@" or follows "password=" can be a part of the password, and is not searched.
    names = re.findall(r"[?&](\w+)=", text.rpartition("@")[2].partition("password=")[0])
    return next((f": libpq has no option {name!r}" for name in names if name not in known), "")


def location_of(params: dict[str, Any]) -> Location:
    """With several hosts, the first. A part with an "@" can hold the end of a password, and is left out."""
    parts = (str(params.get(key) or "").partition(",")[0] for key in ("dbname", "host", "port"))
    database, host, port = ("" if "@" in part else part for part in parts)
    if "@" in str(params.get("dbname")):
        return Location()  # the start of that password was then taken for the port
    return Location(database, host, int(port) if port.isdecimal() else None)
