"""The official savers' tables: created, or completed if any release of either language made them."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

# Building an index blocks writers. Past this size the official `setup()` is left to build them
# concurrently, and the ledger stops before them. No statement of ours needs them.
LARGEST_TO_INDEX = 64 * 2**20
BEFORE_INDEXES, LAST_MIGRATION = 5, 9


def required(name: str, kind: Any = sa.Text, default: str | None = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default, autoincrement=False)


def upgrade() -> None:
    options = op.get_context().opts
    found, schema = options["found"], options["found"].tables.schema
    backend, dialect = found.tables.backend, found.tables.dialect

    def create(name: str, *columns: sa.Column[Any], key: tuple[str, ...]) -> None:
        if name in found.columns:
            return
        place = required("thread_id"), required("checkpoint_ns", default="")
        primary_key = sa.PrimaryKeyConstraint("thread_id", "checkpoint_ns", *key)
        table = op.create_table(name, *place, *columns, primary_key, schema=schema)
        if tuning := backend.admin.tuning(table, options["features"]):
            op.execute(sa.DDL(tuning).against(table))  # type: ignore[no-untyped-call]

    lineage = (
        required("checkpoint_id"),
        sa.Column("parent_checkpoint_id", sa.Text),
        sa.Column("type", sa.Text),
    )
    task = required("checkpoint_id"), required("task_id")
    output = required("idx", sa.Integer), required("channel"), sa.Column("type", sa.Text)
    task_path = required("task_path", default="")
    write_key = ("checkpoint_id", "task_id", "idx")
    if found.tables.blobs in found.tables.official:
        documents = required("checkpoint", dialect.document_type), required("metadata", dialect.document_type, "{}")
        create("checkpoints", *lineage, *documents, key=("checkpoint_id",))
        value = required("channel"), required("version"), required("type"), sa.Column("blob", sa.LargeBinary)
        create("checkpoint_blobs", *value, key=("channel", "version"))
        create("checkpoint_writes", *task, *output, required("blob", sa.LargeBinary), task_path, key=write_key)
    else:
        documents = sa.Column("checkpoint", sa.LargeBinary), sa.Column("metadata", sa.LargeBinary)
        create("checkpoints", *lineage, *documents, key=("checkpoint_id",))
        create("writes", *task, task_path, *output, sa.Column("value", sa.LargeBinary), key=write_key)

    if found.tables.writes.name in found.columns and not found.has_task_path:
        op.add_column(found.tables.writes.name, task_path, schema=schema)
    if backend.admin.ledgers:
        complete_ledger(found, options["features"].official_bytes <= LARGEST_TO_INDEX)


def complete_ledger(found: Any, build_indexes: bool) -> None:
    """Do what the official migrations not yet in the ledger would do, and enter them."""
    schema = found.tables.schema
    done = -1 if found.official_migration is None else found.official_migration
    if "checkpoint_migrations" not in found.columns:
        op.create_table("checkpoint_migrations", required("v", sa.Integer), sa.PrimaryKeyConstraint("v"), schema=schema)
    if done < 4 and "checkpoint_blobs" in found.columns:
        op.alter_column("checkpoint_blobs", "blob", nullable=True, schema=schema)
    for number, table in enumerate(("checkpoints", "checkpoint_blobs", "checkpoint_writes"), start=6):
        if build_indexes and (done < number or table not in found.columns):
            op.create_index(f"{table}_thread_id_idx", table, ["thread_id"], schema=schema, if_not_exists=True)
    if missing := range(done + 1, (LAST_MIGRATION if build_indexes else BEFORE_INDEXES) + 1):
        rows = [{"v": number} for number in missing]
        op.execute(found.tables.dialect.insert(found.tables.ledger).values(rows).on_conflict_do_nothing())
