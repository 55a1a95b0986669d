"""An Alembic plugin that keeps an application's own migrations from dropping the saver's tables.

Every `import alembic` loads it, through the entry point in pyproject.toml. So it is installed as the top-level module
`langgraph_compat_alembic`, and imports nothing of the package, whose faults must not become Alembic's. Alembic is
only partly imported by then, so its modules are imported where they are used.
"""

import logging
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import sqlalchemy as sa

logger = logging.getLogger("alembic.langgraph_compat")

CONTENT_TABLES = ("compat_pieces", "compat_transcripts", "compat_transcript_entries")
OWN_TABLES = (*CONTENT_TABLES, "compat_thread_locks", "compat_runs", "compat_schema_version", "compat_filler")
# An application may have a table of its own under such a name, so these are told by their columns too.
OFFICIAL_TABLES = {
    "checkpoints": {"thread_id", "checkpoint_ns", "checkpoint"},
    "checkpoint_blobs": {"thread_id", "checkpoint_ns", "channel"},
    "checkpoint_writes": {"thread_id", "checkpoint_ns", "task_id"},
    "writes": {"thread_id", "checkpoint_ns", "task_id"},
    "checkpoint_migrations": {"v"},
}


def _is_savers(table: sa.Table) -> bool:
    columns = OFFICIAL_TABLES.get(table.name)
    return table.name in OWN_TABLES or (columns is not None and columns <= set(table.c.keys()))


def _keep_tables(autogen_context: Any, upgrade_ops: Any, schemas: Any) -> Any:
    """Take the drops of the saver's tables, and of their indexes, out of what autogenerate proposes."""
    from alembic.operations.ops import DropTableOp
    from alembic.util import PriorityDispatchResult

    drops = [op for op in upgrade_ops.ops if isinstance(op, DropTableOp) and _is_savers(op.to_table())]
    kept = [(op.schema, op.table_name) for op in drops]
    upgrade_ops.ops[:] = [
        op for op in upgrade_ops.ops if (getattr(op, "schema", None), getattr(op, "table_name", None)) not in kept
    ]
    for _, name in kept:
        logger.info("Keeping table %r, which belongs to the LangGraph checkpoint saver", name)
    return PriorityDispatchResult.CONTINUE


def _refuse_drop(table: sa.Table, connection: sa.Connection, _ddl_runner: object = None, **_: object) -> None:
    """Stop `op.drop_table` in a revision that was generated without this plugin. `MetaData.drop_all` is let be."""
    if table.name not in CONTENT_TABLES:
        return
    from alembic.ddl.impl import DefaultImpl
    from alembic.util import CommandError

    if isinstance(_ddl_runner, DefaultImpl) and (_ddl_runner.as_sql or _may_have_rows(connection, table)):
        raise CommandError(
            f"This revision drops {table.name}, where langgraph-compat keeps the text of compact threads or "
            "transcripts. Take the compat_* tables out of the revision. If you do mean to delete that text, use "
            f"op.execute('DROP TABLE {table.name}')."
        )


def _may_have_rows(connection: sa.Connection, table: sa.Table) -> bool:
    schema = connection.schema_for_object(table)
    if not sa.inspect(connection).has_table(table.name, schema):
        return False
    if connection.dialect.name == "postgresql":
        # Row-level security hides rows from a SELECT, but not from a DROP.
        name = connection.dialect.identifier_preparer.format_table(sa.table(table.name, schema=schema))
        if connection.scalar(sa.select(sa.func.row_security_active(sa.cast(name, sa.Text)))):
            return True
    return connection.scalar(sa.select(sa.literal_column("1")).select_from(table).limit(1)) is not None


def setup(plugin: Any) -> None:
    from alembic.util import DispatchPriority

    plugin.add_autogenerate_comparator(_keep_tables, "schema", priority=DispatchPriority.LAST)
    sa.event.listen(sa.Table, "before_drop", _refuse_drop)


class _IterableModule(ModuleType):
    """Alembic 1.18.0 to 1.20.0 iterate over what an entry point names. Later releases want the module itself."""

    def __iter__(self) -> Iterator[ModuleType]:
        yield self


sys.modules[__name__].__class__ = _IterableModule
