"""A pool of our own for a Postgres URL or libpq connection string."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL
from sqlalchemy.util import await_only

from langgraph_compat.backends.postgres import conninfo
from langgraph_compat.backends.postgres.backend import PostgresBackend
from langgraph_compat.backends.postgres.pool import Loan, Pool
from langgraph_compat.db import advice, driver_classes, driver_errors
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.connector import Connector, Options
from langgraph_compat.db.runners import ThreadRunner
from langgraph_compat.errors import InvalidInputError

if TYPE_CHECKING:
    from langgraph_compat.backends.postgres.pool import Pooled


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
# libpq reads these when the address leaves an option out, so a default of ours must not hide them.
_VARIABLES = {"connect_timeout": "PGCONNECT_TIMEOUT", "target_session_attrs": "PGTARGETSESSIONATTRS"}
_TLS = ("sslmode", "sslrootcert", "sslcert", "sslkey")
# The parameters that lead to the tables, and hold no secret.
_ADDRESS = ("host", "hostaddr", "port", "dbname", "user", "service", "passfile", "options", *_TLS)
_PLACE = {"host": "PGHOST", "hostaddr": "PGHOSTADDR", "dbname": "PGDATABASE", "service": "PGSERVICE"}
_NO_PLACE = (
    "The Postgres address names no host, database or service, as happens when a variable is not set, so threads "
    "would go to whichever database is this machine's default. Name the one that you mean."
)


class _Params(conninfo.Parameters):
    """libpq's parameters, and what is known of their hosts. A saver that has had a primary never reads a standby."""

    may_use_standby = False
    has_used_standby = False
    only_reads = False


def _host_count(params: dict[str, Any]) -> int:
    return 1 + max(str(params.get(key, "")).count(",") for key in ("host", "hostaddr"))


def connect(params: dict[str, Any], is_async: bool = False) -> Any:
    import psycopg

    known = params if isinstance(params, _Params) else _Params(params)
    wait: Callable[[Any], Any] = await_only if is_async else lambda result: result
    kind: Any = psycopg.AsyncConnection if is_async else psycopg.Connection
    no_primary = None
    try:
        connection = wait(kind.connect(**params, autocommit=True, prepare_threshold=None))
        known.may_use_standby = False
    except psycopg.OperationalError as error:
        if not (known.may_use_standby and advice.standbys(str(error))):
            raise
        no_primary, to_any = error, params | {"target_session_attrs": "any"}
        connection = wait(kind.connect(**to_any, autocommit=True, prepare_threshold=None))

    def ask(question: str) -> Any:
        return wait(wait(connection.execute(question)).fetchone())[0]

    try:
        if no_primary is not None:
            # A silent host may be the primary, restarting with commits that a cut-off standby lacks.
            is_replicas = known.only_reads or advice.standbys(str(no_primary)) >= _host_count(params)
            if not (is_replicas or ask("SELECT EXISTS (SELECT FROM pg_stat_wal_receiver)")):
                raise no_primary
            known.has_used_standby = True
        # A pooler invents the process id that it reports. Behind one, a prepared statement would be
        # looked for in the wrong session.
        if known.may_prepare and ask("SELECT pg_backend_pid()") == connection.info.backend_pid:
            connection.prepare_threshold = 1
    except BaseException:
        wait(connection.close())
        raise
    return connection


def open_pooled(params: dict[str, Any]) -> "Pooled":
    from langgraph_compat.backends.postgres import lent, libpq, pgbouncer  # psycopg is optional

    if (connection := connect(params)).prepare_threshold is None:
        conn = lent.LentPsycopgConnection(connection)
        conn.refuses_begin = pgbouncer.refuses_begin(conn)
        if conn.refuses_begin:
            return conn
    return libpq.PsycopgConnection(connection)


@contextmanager
def connecting(target: str) -> Iterator[dict[str, Any]]:
    """The parameters for `connect`, with our defaults, and with its errors explained."""
    try:
        connector = PostgresConnector(target, Options())
    except InvalidInputError as error:
        import psycopg

        # The official saver fails to parse the one, and tries to connect with the other.
        is_empty = str(error) == _NO_PLACE
        raise driver_classes.like(
            error, (psycopg.OperationalError if is_empty else psycopg.ProgrammingError)()
        ) from None
    with driver_errors.translate_errors(connector.description, connector.secrets):
        yield connector.params


def _dispose(pools: dict[int, Pool]) -> None:
    # Only this process's own: closing an inherited connection would end the parent's session.
    if pool := pools.pop(os.getpid(), None):
        pool.close()


class PostgresConnector(Connector):
    backend = PostgresBackend
    reconnects = True

    def __init__(self, target: str | URL, options: Options) -> None:
        given = conninfo.parse(target)
        if not any(given.get(key) or os.environ.get(variable) for key, variable in _PLACE.items()):
            raise InvalidInputError(_NO_PLACE)
        defaults = _DEFAULTS | ({"target_session_attrs": "primary"} if _host_count(given) > 1 else {})
        defaults = {key: value for key, value in defaults.items() if not os.environ.get(_VARIABLES.get(key, ""))}
        self.params = params = _Params(defaults | given | {"client_encoding": "utf8"})
        params.may_prepare, params.only_reads = given.may_prepare, options.read_only
        params.may_use_standby = "target_session_attrs" in defaults.keys() - given.keys()
        self._new_pool = partial(Pool, partial(open_pooled, params), options.pool_size)
        self._pools: dict[int, Pool] = {}
        weakref.finalize(self, _dispose, self._pools)
        self.runner = ThreadRunner(options.pool_size)
        self.secrets = tuple(str(given[key]) for key in ("password", "sslpassword") if given.get(key))
        place = ":".join(str(given[key]) for key in ("host", "port") if key in given) or "the default host"
        # What precedes an "@" in the name can be the end of a password that was not escaped.
        _, at, name = given.get("dbname", "(default)").rpartition("@")
        self.description = f"Postgres database {'...@' + name if at else name!r} at {place}"
        self.location = conninfo.location_of(given)

    @property
    def argument(self) -> str:
        from psycopg.conninfo import make_conninfo

        return make_conninfo(**{key: self.params[key] for key in _ADDRESS if key in self.params})

    @property
    def fails_over(self) -> bool:  # type: ignore[override]
        wants_primary = self.params.get("target_session_attrs") not in ("standby", "read-only")
        return _host_count(self.params) > 1 and wants_primary and not self.params.has_used_standby

    def _pool(self, write: bool) -> Pool:
        if self.params.has_used_standby and (write or not self.params.may_use_standby):
            # One of the hosts may be the primary by now, and then every call must go there.
            self.params.has_used_standby = False
            _dispose(self._pools)
        return self._pools.get(pid := os.getpid()) or self._pools.setdefault(pid, self._new_pool())

    @contextmanager
    def borrow(self, write: bool) -> Iterator[Connection]:
        pool, loan = self._pool(write), Loan()
        try:
            yield pool.take(loan)
            pool.give_back(loan)
        except BaseException as error:
            pool.give_back(loan, error)
            raise

    def close(self) -> None:
        _dispose(self._pools)
