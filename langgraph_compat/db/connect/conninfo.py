"""A Postgres address to libpq's parameters: as libpq reads it, plus SQLAlchemy's and asyncpg's spellings."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from sqlalchemy import URL

from langgraph_compat.errors import InvalidInputError

POSTGRES_URL = re.compile(r"postgres(?:ql)?(?P<driver>\+\w+)?://", re.IGNORECASE)
_FORM = "Write it as postgresql://user:password@host:5432/database, with libpq's option names."
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>.*)\]|(?P<name>[^:]+)):(?P<port>\d+)")
_HOSTS = r"(?:(?:[\w.%-]+|\[[\w:.%]+\])(?::\d+)?(?:,(?=[\w\[%])|(?=[/?]|$)))+"
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_CACHE_SIZES = ("prepared_statement_cache_size", "statement_cache_size")
# These tune asyncpg itself, which the saver's own connections do not use.
_WITHOUT_EFFECT = (*_CACHE_SIZES, "max_cached_statement_lifetime", "max_cacheable_statement_size", "async_fallback")
_SEMICOLON_KEY = re.compile(
    r"(^|;)\s*(host|server|data ?source|database|dbname|user( ?id|name)?|uid|password|pwd|driver|dsn)\s*=",
    re.IGNORECASE,
)


class Parameters(dict[str, Any]):
    """libpq's parameters, and what the address says beyond them."""

    may_prepare = True


def url_text(url: URL) -> str:
    """`url` with every part escaped. SQLAlchemy writes a space as "+", which libpq keeps as a plus."""

    def escaped(part: object) -> str:
        return quote("" if part is None else str(part), safe="")

    host = f"[{escaped(url.host)}]" if url.host and ":" in url.host else escaped(url.host)
    pairs = (f"{escaped(key)}={escaped(value)}" for key, values in url.normalized_query.items() for value in values)
    login = f"{escaped(url.username)}:{escaped(url.password)}"
    return f"postgresql+url://{login}@{host}:{escaped(url.port)}/{escaped(url.database)}?{'&'.join(pairs)}"


def refuse_semicolons(text: str) -> None:
    """libpq would read `host=db;password=pw` as one host's name, and print it."""
    first, semicolon, rest = text.partition(";")
    in_a_value = re.search(r"(^|\s)(ssl)?password\s*=|=\s*'", first) and re.match(r"\s*[a-z_]+\s*=", first)
    if semicolon and "=" in rest and re.match(r"[\w ]+=", first) and _SEMICOLON_KEY.search(text) and not in_a_value:
        raise InvalidInputError(
            f"The database is a list of keys with semicolons, as .NET and ODBC write them. {_FORM} "
            "To open a SQLite file of this name, put ./ in front."
        )


def parse(target: str) -> Parameters:
    try:
        import psycopg
    except ImportError:
        raise InvalidInputError(
            'Postgres needs psycopg, which is not installed. Install "langgraph-compat[postgres]".'
        ) from None
    hint = ""
    # The driver's message quotes the string, password and all, so it is not kept as the context.
    if found := POSTGRES_URL.match(target.lstrip()):
        text = target.strip()[found.end() :]
        for login, rest in _readings(text):
            with suppress(psycopg.Error, ValueError, OverflowError):
                return _read(login, rest, bool(found["driver"]))
        hint = _unknown_option(text)
    else:
        refuse_semicolons(target)
        with suppress(psycopg.Error, UnicodeError):
            return Parameters(psycopg.conninfo.conninfo_to_dict(target))
    raise InvalidInputError(f"The Postgres connection string does not parse{hint}. {_FORM}")


def _option_names() -> set[str]:
    from psycopg import pq

    ours = {"ssl", "database", "timeout", "command_timeout", "direct_tls", *_WITHOUT_EFFECT}
    return ours | {option.keyword.decode() for option in pq.Conninfo.parse(b"")}


def _unknown_option(text: str) -> str:
    # Only after the last "@", since what is before it can be part of a password.
    names = re.findall(r"[?&](\w+)=", re.split(r"password=", text.rpartition("@")[2])[0])
    return next((f": libpq has no option {name!r}" for name in names if name not in _option_names()), "")


def _readings(text: str) -> Iterator[tuple[str, str]]:
    """Ways to split off the login: libpq's first, then those of a password with an unescaped "@" or "/"."""
    ends = [found.start() for found in re.finditer("@", text)]
    # libpq takes `db:5432?password=p@ss` for a login, and connects to the host "ss".
    query = re.match(rf"{_HOSTS}\?(\w+)=", text)
    if not ends or "/" in text[: ends[0]] or (query and query[1] in _option_names()):
        yield "", text
    else:
        yield text[: ends[0]], text[ends.pop(0) + 1 :]
    for end in ends:
        login, rest = text[:end], text[end + 1 :]
        if re.search(r"[/?]", login.partition(":")[0]):
            return
        # An "@" in a query with a mistake in it must not send the password to the host that seems to follow.
        if query := re.search(rf"(?:^|@){_HOSTS}[^?]*(\?\w+=.*)", login, re.DOTALL):
            has_option = _option_names() & set(re.findall(r"[?&](\w+)=", query[1]))
            if has_option or not re.match(r"[^?&]*(/|:\d)", rest):
                return
        yield login, rest


def _read(login: str, rest: str, of_sqlalchemy: bool) -> Parameters:
    from psycopg.conninfo import conninfo_to_dict

    place, _, query = rest.partition("?")
    hosts, _, database = place.partition("/")
    is_name = re.fullmatch(f"({_HOSTS})?", hosts) and re.fullmatch(r"[\w.%-]+@[\w.%-]+", database)
    if "@" in hosts or ("@" in database and not is_name):
        raise ValueError("the login goes on")
    user, _, password = login.partition(":")
    address = Parameters({key: unquote(value) for key, value in (("user", user), ("password", password)) if value})
    if "\0" in "".join(address.values()):
        raise ValueError("libpq would cut the login short")
    # The empty login keeps libpq from looking for one in the query.
    address.update(conninfo_to_dict(f"postgresql://@{place}"))
    _require_ports(address)
    listed, timeouts = [], []
    for pair in query.removesuffix("&").split("&") if query else ():
        key, value = _option(pair, of_sqlalchemy)
        if key == "host":
            listed.append(value)
        if key in _WITHOUT_EFFECT:
            address.may_prepare &= not (key in _CACHE_SIZES and value == "0")
        elif key == "command_timeout":
            timeouts.append(f"-c statement_timeout={math.ceil(float(value) * 1000)}")
        else:
            key, value = _in_libpq_words(key, value)
            address.update(conninfo_to_dict(f"postgresql://@?{quote(key, safe='')}={quote(value, safe='')}"))
    if timeouts:
        address["options"] = f"{timeouts[-1]} {address.get('options', '')}".strip()
    _list_hosts(address, ",".join(listed).split(","), of_sqlalchemy and len(listed) > 1)
    _require_ports(address)
    return address


def _require_ports(address: Parameters) -> None:
    if not re.fullmatch(r"[\d,\s]*", address.get("port", "")):
        raise ValueError("a part of the password stands where the port belongs")


def _option(pair: str, of_sqlalchemy: bool) -> tuple[str, str]:
    key, value = pair.split("=", 1)
    if re.search(r"%(?![0-9a-fA-F]{2})", pair):
        raise ValueError("a bad escape")
    # SQLAlchemy writes a space as "+". The server would refuse "-c+name", so that is one under any scheme.
    is_spaced = of_sqlalchemy or (key == "options" and re.search(r"-c\+|\+-[c-]", value))
    if key in ("options", "application_name") and is_spaced:
        value = value.replace("+", " ")
    return unquote(key.strip(" ")), unquote(value.strip(" "), errors="strict")


def _in_libpq_words(key: str, value: str) -> tuple[str, str]:
    match key:
        case "ssl":
            return "sslmode", _SSL_MODES.get(value.lower(), value.replace("_", "-"))
        case "database":
            return "dbname", value
        case "timeout":
            return "connect_timeout", str(math.ceil(float(value)))
        case "direct_tls":
            return "sslnegotiation", "direct" if value.lower() in ("true", "1") else "postgres"
    return key, value


def _list_hosts(address: Parameters, hosts: list[str], is_list: bool) -> None:
    """SQLAlchemy spells several hosts as `?host=a:1&host=b:2`, where libpq keeps only the last `host`."""
    matches = [_HOST_AND_PORT.fullmatch(host) for host in hosts]
    if is_list or any(matches):
        names = (found["v6"] or found["name"] if found else host for found, host in zip(matches, hosts, strict=True))
        address["host"] = ",".join(names)
    if any(matches):
        shared = "" if "," in address.get("port", "") else address.get("port", "")
        address["port"] = ",".join(found["port"] if found else shared for found in matches)
