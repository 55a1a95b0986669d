"""Deleting the rows in which Postgres holds a channel's versions."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from sqlalchemy import delete

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.tables import Tables


def _delete(tables: Tables) -> Any:
    table = tables.blobs
    versions = tables.dialect.one_of(table.c.version, "versions")
    return delete(table).where(sql.in_namespace(table), table.c.channel == sql.text_param("channel"), versions)


def remove_blobs(conn: Connection, thread_id: str, blobs: Iterable[tuple[str, str, str]]) -> None:
    """Each is a namespace, a channel and a version."""
    for (ns, channel), keys in groupby(sorted(blobs), lambda key: key[:2]):
        conn.run(_delete, thread=thread_id, ns=ns, channel=channel, versions=sql.json_text([key[2] for key in keys]))
