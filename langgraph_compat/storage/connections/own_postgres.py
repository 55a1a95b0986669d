"""A pool of our own for a Postgres URL or libpq connection string."""

import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

from sqlalchemy import QueuePool
from sqlalchemy.util import await_only

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.storage import failures
from langgraph_compat.storage.connections.connector import Connector, Options
from langgraph_compat.storage.connections.engines import pooled_link
from langgraph_compat.storage.connections.runners import ThreadRunner
from langgraph_compat.storage.link import Link

# A server that vanishes without closing its sockets is noticed within about a minute.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives": "1",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
    "fallback_application_name": "langgraph-compat",
}
# The password runs to the last "@", so one with unescaped punctuation is not taken for a host and printed.
_PASSWORD = re.compile(r"(?P<user>[^:/?]*):(?!\d+[/?,][^@]*=)(?P<password>.*)@(?P<rest>[^@]*)", re.DOTALL)


def _parse(target: str) -> dict[str, Any]:
    try:
        import psycopg
    except ImportError:
        raise InvalidInputError(
            'Postgres needs psycopg, which is not installed. Install "langgraph-compat[postgres]".'
        ) from None
    extra: dict[str, Any] = {}
    if found := re.match(r"postgres(?:ql)?(?:\+\w+)?://", target, re.IGNORECASE):
        rest = target[found.end() :]
        if login := _PASSWORD.fullmatch(rest):
            extra = {"user": unquote(login["user"]), "password": unquote(login["password"])}
            rest = login["rest"]
        # SQLAlchemy spells several hosts as `?host=a:1&host=b:2`, and asyncpg spells sslmode as `ssl`.
        if hosts := re.findall(r"[?&]host=([^&]+?)(?::|%3A)(\d+)(?=&|$)", rest):
            extra |= {"host": ",".join(h for h, _ in hosts), "port": ",".join(p for _, p in hosts)}
        target = "postgresql://" + re.sub(r"([?&])ssl=", r"\1sslmode=", rest)
    try:
        return psycopg.conninfo.conninfo_to_dict(target) | {key: item for key, item in extra.items() if item}
    except (psycopg.Error, UnicodeError):
        # The driver's message quotes the string, password and all.
        raise InvalidInputError(
            "The Postgres connection string does not parse. Write it as "
            "postgresql://user:password@host:5432/database, with libpq's option names."
        ) from None


def connect(params: dict[str, Any], is_async: bool = False) -> Any:
    import psycopg

    wait: Callable[[Any], Any] = await_only if is_async else lambda result: result
    kind: Any = psycopg.AsyncConnection if is_async else psycopg.Connection
    connection = wait(kind.connect(**params, autocommit=True, prepare_threshold=None))
    try:
        # A pooler invents the process id that it reports. Behind one, a prepared statement would be
        # looked for in the wrong session.
        if wait(wait(connection.execute("SELECT pg_backend_pid()")).fetchone()) == (connection.info.backend_pid,):
            connection.prepare_threshold = 1
    except BaseException:
        wait(connection.close())
        raise
    return connection


@contextmanager
def connecting(target: str) -> Iterator[dict[str, Any]]:
    """The parameters for `connect`, with our defaults, and with its errors explained."""
    connector = OwnPostgres(target, Options())
    with failures.explaining(connector.description, connector.secrets):
        yield connector.params


def _dispose(pools: dict[int, QueuePool]) -> None:
    # Only this process's own: closing an inherited connection would end the parent's session.
    if pool := pools.pop(os.getpid(), None):
        pool.dispose()


class OwnPostgres(Connector):
    postgres = True
    reconnects = True

    def __init__(self, target: str, options: Options) -> None:
        given = _parse(target)
        self.fails_over = "," in str(given.get("host", "")) + str(given.get("hostaddr", ""))
        primary = {"target_session_attrs": "primary"} if self.fails_over else {}
        self.params = params = _DEFAULTS | primary | given | {"client_encoding": "utf8"}
        self._new_pool = partial(
            QueuePool,
            lambda: connect(params),
            pool_size=options.pool_size,
            max_overflow=0,
            timeout=60,
            use_lifo=True,
            reset_on_return=None,
        )
        self._pools: dict[int, QueuePool] = {}
        weakref.finalize(self, _dispose, self._pools)
        self.runner = ThreadRunner(options.pool_size)
        self.secrets = tuple(str(given[key]) for key in ("password", "sslpassword") if given.get(key))
        place = ":".join(str(given[key]) for key in ("host", "port") if key in given) or "the default host"
        self.description = f"Postgres database {given.get('dbname', '(default)')!r} at {place}"

    def link(self, write: bool) -> AbstractContextManager[Link]:
        pool = self._pools.get(os.getpid()) or self._pools.setdefault(os.getpid(), self._new_pool())
        return pooled_link(pool, "psycopg", write, is_ours=True)

    def close(self) -> None:
        _dispose(self._pools)
