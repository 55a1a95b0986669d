"""Tables that the official savers never look at: transcripts, compact pieces and thread locks."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def key(name: str, kind: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def required(name: str, kind: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def upgrade() -> None:
    found = op.get_context().opts["found"]
    tables = {
        "compat_transcripts": [
            key("checkpoint_ns"),
            key("transcript_id"),
            sa.Column("parent_transcript_id", sa.Text),
            sa.Column("fork_seq", sa.Integer),
        ],
        "compat_transcript_entries": [
            key("checkpoint_ns"),
            key("transcript_id"),
            key("seq", sa.Integer),
            required("message_id"),
            required("type"),
            required("blob", sa.LargeBinary),
        ],
        "compat_pieces": [key("piece_id", sa.LargeBinary), required("data", sa.LargeBinary)],
        "compat_thread_locks": [required("holder"), required("expires_at", sa.Double)],
    }
    for name, columns in tables.items():
        if name in found.columns:
            continue
        table = op.create_table(name, key("thread_id"), *columns, schema=found.tables.schema)
        if tuning := found.tables.backend.admin.tuning(table, op.get_context().opts["features"]):
            op.execute(sa.DDL(tuning).against(table))  # type: ignore[no-untyped-call]
