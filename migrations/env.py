"""Renders the revisions as SQL for `langgraph_compat.db.revisions`, which runs them under a lock."""

import sqlalchemy as sa
from alembic import context

from langgraph_compat.db.sql import quoted
from langgraph_compat.db.tables import ADOPTED_MARK, CREATED_MARK, VERSION_TABLE

given = context.config.attributes
if "found" not in given:
    raise SystemExit("These revisions depend on what a database holds. Run `langgraph-compat migrate DB`.")
tables = given["found"].tables

context.configure(
    dialect_name=tables.backend.name,
    dialect_opts={"paramstyle": "named"},  # leaves a "%" in a schema's name alone
    version_table=VERSION_TABLE,
    version_table_schema=tables.schema,
    output_buffer=given["output"],
    literal_binds=True,
    transactional_ddl=False,  # the caller opens the transaction
    found=given["found"],
    features=given["features"],
)
# Alembic's insert of the revision would have a RETURNING clause, which SQLite has only from 3.35.
context.get_context().dialect.insert_returning = False
if not given["features"].has_schema:
    context.execute(sa.schema.CreateSchema(tables.schema))
if given["from_scratch"] and VERSION_TABLE in given["found"].columns:
    context.execute(sa.schema.DropTable(tables.version))
context.run_migrations()
if tables.backend.admin.has_places and VERSION_TABLE not in given["found"].columns:
    mark = ADOPTED_MARK if given["found"].has_official_tables else CREATED_MARK
    given["output"].write(f"COMMENT ON TABLE {quoted(tables.version)} IS '{mark}'")
