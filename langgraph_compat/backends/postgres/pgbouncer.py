"""Recognising PgBouncer's statement mode, in which it hangs up on a client that sends BEGIN."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psycopg

from langgraph_compat.db.advice import NO_BLOCKS

if TYPE_CHECKING:
    from langgraph_compat.backends.postgres.lent import LentPsycopgConnection

_refuses: dict[tuple[bytes, ...], bool] = {}


def _address(connection: Any) -> tuple[bytes, ...]:
    pgconn = connection.pgconn
    return pgconn.host, pgconn.port, pgconn.db, pgconn.user


def is_known_to_refuse_begin(connection: Any) -> bool:
    return _refuses.get(_address(connection), False)


def refuses_begin(conn: "LentPsycopgConnection") -> bool:
    """Asked once for each address. Only a BEGIN tells, so it is sent on a connection that may be lost."""
    connection = conn.connection
    if (address := _address(connection)) not in _refuses and connection.autocommit and not conn.inherited:
        # A pooler invents the process id that it reports.
        is_pooled = conn.execute("SELECT pg_backend_pid()")[0][0] != connection.pgconn.backend_pid
        _refuses[address] = is_pooled and _hangs_up(conn)
    return _refuses.get(address, False)


def _hangs_up(conn: "LentPsycopgConnection") -> bool:
    kind: Any = psycopg.AsyncConnection if isinstance(conn.connection, psycopg.AsyncConnection) else psycopg.Connection
    info = conn.connection.info
    settings = {"password": info.password or None, "connect_timeout": 5, "autocommit": True}
    with suppress(psycopg.Error), conn.enter(conn.wait(kind.connect(info.dsn, **settings))) as probe:
        try:
            conn.wait(probe.execute("BEGIN"))
        except psycopg.Error as error:
            return NO_BLOCKS in str(error)
    return False
