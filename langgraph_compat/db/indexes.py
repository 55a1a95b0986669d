"""Indexes for finding threads. Each costs writers a little, so only the owner's `migrate` builds one.

They are on the official tables, so the database keeps them right whoever writes, and they need no schema revision.
"""

import re

from sqlalchemy import case, func

from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects.base import Dialect, Expression
from langgraph_compat.db.sql import constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.wire.records import ERROR, INTERRUPT

# Postgres refuses a row whose index entry is over about 2,700 bytes, which would fail a put.
INDEXED_LENGTH = 200
# Stands for any value, in metadata that the database cannot look into.
UNPARSABLE = "(unparsable)"


def can_index(key: str) -> bool:
    """A statement must spell the key as the index does, so it has to be safe inside SQL."""
    return re.fullmatch(r"[A-Za-z0-9_-]{1,40}", key) is not None


def metadata_text(dialect: Dialect, metadata: Expression, key: str) -> Expression:
    text: Expression = func.substr(dialect.json_text_at(metadata, key), constant(1), constant(INDEXED_LENGTH))
    if dialect.filters_metadata:
        return text
    return case((dialect.may_be_unparsable(metadata), constant(f"'{UNPARSABLE}'")), else_=text)


def is_root_stop(tables: Tables) -> Expression:
    row = tables.writes.c
    return (row.checkpoint_ns == constant("''")) & row.channel.in_([constant(f"'{c}'") for c in (INTERRUPT, ERROR)])


def has_recency(conn: Connection) -> bool:
    return False
