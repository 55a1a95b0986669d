"""The tables as the current schema has them: the official savers' own, and ours beside them."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from sqlalchemy import Column, Double, Integer, LargeBinary, MetaData, Table, Text

if TYPE_CHECKING:
    from langgraph_compat.backends.base import Backend

VERSION_TABLE = "compat_schema_version"
LEDGER_TABLE = "checkpoint_migrations"
LAST_OFFICIAL_MIGRATION = 9
# Comments on the version table. Release 0.1.0 wrote none, and let tenants' rows land in another schema's tables.
CREATED_MARK = "langgraph-compat created these tables"
ADOPTED_MARK = "langgraph-compat adopted these tables"


def _key(*names: str) -> list[Column[Any]]:
    return [Column(name, Text, primary_key=True) for name in names]


def _text(*names: str) -> list[Column[Any]]:
    return [Column(name, Text) for name in names]


class Tables:
    """One database's tables. Column order is the order of the row tuples that `Connection.insert` takes."""

    def __init__(self, backend: type["Backend"], schema: str | None, has_task_path: bool) -> None:
        self.backend, self.dialect = backend, backend.dialect
        self.schema = schema
        # Files of LangGraph.js and of old releases lack the column until they are migrated.
        self.has_task_path = has_task_path
        meta = MetaData(schema=schema)
        self.checkpoints = Table(
            "checkpoints",
            meta,
            *_key("thread_id", "checkpoint_ns", "checkpoint_id"),
            *_text("parent_checkpoint_id", "type"),
            Column("checkpoint", self.dialect.document_type),
            Column("metadata", self.dialect.document_type),
        )
        self.writes = Table(
            backend.writes_table,
            meta,
            *_key("thread_id", "checkpoint_ns", "checkpoint_id"),
            *_text("task_path"),
            *_key("task_id"),
            Column("idx", Integer, primary_key=True),
            *_text("channel", "type"),
            Column(backend.write_data_column, LargeBinary),
        )
        self.write_data = self.writes.c[backend.write_data_column]
        self.blobs = Table(
            "checkpoint_blobs",
            meta,
            *_key("thread_id", "checkpoint_ns", "channel", "version"),
            *_text("type"),
            Column("blob", LargeBinary),
        )
        self.transcripts = Table(
            "compat_transcripts",
            meta,
            *_key("thread_id", "checkpoint_ns", "transcript_id"),
            *_text("parent_transcript_id"),
            Column("fork_seq", Integer),
        )
        self.entries = Table(
            "compat_transcript_entries",
            meta,
            *_key("thread_id", "checkpoint_ns", "transcript_id"),
            Column("seq", Integer, primary_key=True),
            *_text("message_id", "type"),
            Column("blob", LargeBinary),
        )
        self.pieces = Table(
            "compat_pieces",
            meta,
            *_key("thread_id"),
            Column("piece_id", LargeBinary, primary_key=True),
            Column("data", LargeBinary),
        )
        self.locks = Table(
            "compat_thread_locks", meta, *_key("thread_id"), *_text("holder"), Column("expires_at", Double)
        )
        self.runs = Table(
            "compat_runs",
            meta,
            *_key("thread_id", "slot"),
            *_text("token", "kind", "state", "since", "request_key", "metadata"),
            Column("expires_at", Double),
            Column("yields_at", Double),
        )
        self.ledger = Table(LEDGER_TABLE, meta, Column("v", Integer, primary_key=True))
        self.version = Table(VERSION_TABLE, meta, *_key("version_num"))

        # The table, and its column, with the serialized values of checkpoints.
        self.values: Table = getattr(self, backend.values_table)
        self.value_data = self.values.c[backend.value_data_column]
        self.official = [*dict.fromkeys([self.checkpoints, self.writes, self.values])]
        self.extra = [self.transcripts, self.entries, self.pieces]
        # These tables say who works on a thread, and are no part of it.
        self.leases = [self.locks, self.runs]


@lru_cache(maxsize=256)
def tables_for(backend: type["Backend"], schema: str | None, has_task_path: bool = True) -> Tables:
    """Shared between savers, so that a new saver finds its statements already compiled."""
    return Tables(backend, schema, has_task_path)
